/* One of two processes that open their objects as a real client does, and expose a heap on the GPU. */
#pragma once

#include "common.h"

#include <sys/uio.h>

struct client {
	struct fi_info *all, *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_cntr *counter;
	struct fid_ep *ep;
	struct fid_mr *mr;
	char *heap;
	struct window far;
	fi_addr_t peer;
	unsigned mine, theirs;
	struct process other;
};

enum { HEAP = 4 << 20, IN = 2 << 20, FLAG = 3 << 20 };

void open_domain(struct client *);
void open_endpoint(struct client *, struct fi_cq_attr *);
/* Enables the endpoint and registers the heap, for RMA and `access`. Its start has the pattern of `mine`. */
void connect_client(struct client *, size_t room_for_name, uint64_t access);
/* Always false, so that it can drive a wait. */
bool drive(struct client *);
void barrier(struct client *);
void close_client(struct client *);
