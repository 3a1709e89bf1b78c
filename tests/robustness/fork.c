/* Fork is safe at any moment. */
#include "common.h"

#include <pthread.h>
#include <stdatomic.h>

static atomic_bool stop;
static atomic_int rounds;
static struct pair inherited;

static void transfer(struct pair p, size_t size)
{
	struct buffer out = buffer_new(p.a, size, SEED), in = buffer_new(p.b, size, 0);
	buffer_expose(p.b, in, FI_REMOTE_READ);
	POST(fi_trecv(p.b->ep, in.data, size, NULL, PEER, 1, 0, CTX(1)));
	POST(try_send(p.a, PEER, out.data, size, 1, CTX(1), 0));
	await(p.a, CTX(1));
	await(p.b, CTX(1));
	CHECK_PATTERN(in.data, size, SEED);
	buffer_release_all(p.a);
	buffer_release_all(p.b);
}

static void *stay_busy(void *reopening)
{
	for (struct pair p = { 0 }; !stop; rounds++) {
		if (!p.a || reopening) {
			node_close_all();
			p = pair_open(OPTIONS(.threading = FI_THREAD_SAFE));
		}
		transfer(p, 8 << rounds % 16);
	}
	node_close_all();
	return NULL;
}

static void start_afresh(struct process parent)
{
	transfer(pair_open(OPTIONS(0)), 100000);
	if (getpid() % 2) {
		node_close(inherited.a);
		node_close(inherited.b);
	}
}

TEST(in_a_busy_threaded_process)
{
	pthread_t threads[2];
	inherited = pair_open(OPTIONS(0));
	for (int i = 0; i < 2; i++)
		CHECK_EQ(pthread_create(&threads[i], NULL, stay_busy, CTX(i)), 0);
	for (int i = 0; i < 30; i++) {
		int before = rounds;
		UNTIL(rounds != before);
		process_join(process_start(start_afresh));
		transfer(inherited, 100000);
	}
	stop = true;
	EACH(thread, threads)
		CHECK_EQ(pthread_join(*thread, NULL), 0);
}

static struct node *reborn;

/* What Mercury does when DAOS starts a second class in a child: it has one fabric for the whole process. */
static void open_on_inherited_fabric(void)
{
	node_forget_all();
	reborn = node_open(OPTIONS(.fabric = inherited.a->fabric, .wait = FI_WAIT_FD));
}

static void write_to_parent(struct process parent)
{
	struct fid_fabric *fabric = reborn->fabric;
	struct fi_cq_tagged_entry entry;
	struct fid_wait *set;
	struct fid_eq *events;
	OK(fi_wait_open(fabric, &(struct fi_wait_attr){ FI_WAIT_UNSPEC }, &set));
	OK(fi_eq_open(fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_FD }, &events, NULL));
	UNTIL(!fi_trywait(fabric, (struct fid *[]){ &reborn->cq->fid, &set->fid, &events->fid }, 3));
	FAILS(fi_trywait(fabric, &(struct fid *){ &inherited.a->cq->fid }, 1), FI_EOPBADSTATE);
	POST(try_send(reborn, introduce(reborn, parent), "child", 6, 5, CTX(1), FI_DELIVERY_COMPLETE));
	CHECK_EQ(fi_cq_sread(reborn->cq, &entry, 1, NULL, patience * 1000), 1);
	OK(fi_close(&set->fid) ?: fi_close(&events->fid));
	node_close(reborn);
	node_close(inherited.a);
}

TEST(child_opens_a_domain_on_its_parents_fabric)
{
	char text[6];
	/* Installed before the library's own handler can be, so that it runs first in the child. */
	CHECK_EQ(pthread_atfork(NULL, NULL, open_on_inherited_fabric), 0);
	inherited = pair_open(OPTIONS(0));
	struct process child = process_start(write_to_parent);
	introduce(inherited.a, child);
	POST(fi_trecv(inherited.a->ep, text, sizeof text, NULL, FI_ADDR_UNSPEC, 5, 0, CTX(1)));
	await(inherited.a, CTX(1));
	CHECK(!strcmp(text, "child"));
	process_join(child);
	transfer(inherited, 100000);
}

static void accept_then_fork(struct process parent)
{
	struct node *node = node_open(OPTIONS(0));
	introduce(node, parent);
	meet(parent);
	/* The end of the case ends this grandchild. */
	if (!OK(fork()))
		pause();
	meet(parent);
	pause();
}

TEST(lingering_child_does_not_hide_a_death)
{
	struct process child = process_start(accept_then_fork);
	struct node *node = node_open(OPTIONS(0));
	introduce(node, child);
	POST(try_send(node, PEER, NULL, 0, NEVER_RECEIVED, CTX(1), FI_MATCH_COMPLETE));
	POST(try_send(node, PEER, NULL, 0, NEVER_RECEIVED, CTX(2), FI_TRANSMIT_COMPLETE));
	await(node, CTX(2));
	meet(child);
	meet(child);
	process_kill(child);
	await_error(node, CTX(1), ANY_ERROR);
}
