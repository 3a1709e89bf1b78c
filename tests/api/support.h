/* Helpers for cases that need more objects than a harness node has. */
#pragma once

#include "harness.h"

#include <arpa/inet.h>
#include <malloc.h>
#include <poll.h>
#include <pthread.h>

#define RELIABLE_CAPS (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC)
#define CLOSED(object) OK(fi_close(&(object)->fid))
#define MILLISECONDS ((int)(patience * 1000))

static inline struct fid_cq *open_queue(struct fid_domain *domain, enum fi_wait_obj wait,
					struct fid_wait *set)
{
	struct fi_cq_attr attr = { .format = FI_CQ_FORMAT_TAGGED, .wait_obj = wait, .wait_set = set };
	struct fid_cq *queue;
	OK(fi_cq_open(domain, &attr, &queue, &queue));
	queue->fid.context = queue;
	return queue;
}

static inline struct fid_cntr *open_counter(struct fid_domain *domain, enum fi_wait_obj wait,
					    struct fid_wait *set)
{
	struct fi_cntr_attr attr = { .wait_obj = wait, .wait_set = set };
	struct fid_cntr *counter;
	OK(fi_cntr_open(domain, &attr, &counter, NULL));
	counter->fid.context = counter;
	return counter;
}

static inline struct fid_eq *open_events(struct fid_fabric *fabric)
{
	struct fi_eq_attr attr = { .wait_obj = FI_WAIT_FD };
	struct fid_eq *events;
	OK(fi_eq_open(fabric, &attr, &events, NULL));
	return events;
}

/* The next entry of a queue that no node reads. */
static inline struct fi_cq_tagged_entry next_entry(struct fid_cq *queue)
{
	struct fi_cq_tagged_entry entry;
	CHECK_EQ(RETRY(fi_cq_read(queue, &entry, 1)), 1);
	return entry;
}

static inline struct fi_cq_err_entry next_error(struct fid_cq *queue)
{
	struct fi_cq_tagged_entry entry;
	struct fi_cq_err_entry error = { 0 };
	FAILS(RETRY(fi_cq_read(queue, &entry, 1)), FI_EAVAIL);
	CHECK_EQ(fi_cq_readerr(queue, &error, 0), 1);
	return error;
}

static inline struct name name_of(struct fid *endpoint)
{
	struct name name = { .size = sizeof name.bytes };
	OK(fi_getname(endpoint, name.bytes, &name.size));
	return name;
}

static inline bool is_readable(int fd, int milliseconds)
{
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, milliseconds) == 1;
}

static inline struct sockaddr_in loopback(uint16_t port)
{
	return (struct sockaddr_in){ AF_INET, htons(port), { htonl(INADDR_LOOPBACK) } };
}

/* Enables nodes that were opened disabled, and makes them each other's PEER. */
static inline void enable_pair(struct pair p)
{
	OK(fi_enable(p.a->ep));
	OK(fi_enable(p.b->ep));
	CHECK_EQ(node_insert(p.a, node_name(p.b)), PEER);
	CHECK_EQ(node_insert(p.b, node_name(p.a)), PEER);
}

static inline size_t allocated_bytes(void) { return mallinfo2().uordblks + mallinfo2().hblkhd; }
