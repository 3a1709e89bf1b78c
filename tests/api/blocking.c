/* Sleeping on queues and counters, wait and poll sets, and automatic progress. */
#include "support.h"

#define NAP 0.3

static void send_after_a_nap(struct process parent)
{
	struct node *node = node_open(OPTIONS());
	fi_addr_t peer = introduce(node, parent);
	for (int i = 0; i < 2; i++) {
		meet(parent);
		usleep(NAP * 1e6);
		POST(fi_send(node->ep, "wake", 4, NULL, peer, CTX(1)));
		await(node, CTX(1));
	}
	meet(parent);
}

/* Twice: before the two are connected, and after. */
static void sleep_twice(struct node *node, void (*sleep)(struct node *, int round))
{
	struct process child = process_start(send_after_a_nap);
	introduce(node, child);
	node->paused = true;
	for (int round = 1; round <= 2; round++) {
		char in[4];
		OK(fi_recv(node->ep, in, 4, NULL, FI_ADDR_UNSPEC, CTX(round)));
		meet(child);
		double before = cpu_seconds();
		sleep(node, round);
		CHECK(cpu_seconds() - before < NAP / 3);
		CHECK(!memcmp(in, "wake", 4));
	}
	node->paused = false;
	meet(child);
	process_join(child);
}

static void in_sread(struct node *node, int round)
{
	struct fi_cq_tagged_entry entry;
	CHECK_EQ(fi_cq_sread(node->cq, &entry, 1, NULL, -1), 1);
	CHECK(entry.op_context == CTX(round));
}

static void in_poll(struct node *node, int round)
{
	struct fi_cq_tagged_entry entry;
	int fd;
	OK(fi_control(&node->cq->fid, FI_GETWAIT, &fd));
	while (fi_cq_read(node->cq, &entry, 1) != 1)
		if (fi_trywait(node->fabric, &(struct fid *){ &node->cq->fid }, 1) == 0)
			CHECK(is_readable(fd, MILLISECONDS));
	CHECK(entry.op_context == CTX(round));
}

static struct fid_cntr *counter;
static struct fid_wait *set;

static void in_counter(struct node *node, int round) { OK(fi_cntr_wait(counter, round, MILLISECONDS)); }

static void in_wait_set(struct node *node, int round)
{
	while (fi_cntr_read(counter) < round)
		OK(fi_wait(set, MILLISECONDS));
}

static void with_counter(struct node *node, void (*sleep)(struct node *, int))
{
	counter = open_counter(node->domain, set ? FI_WAIT_SET : FI_WAIT_UNSPEC, set);
	OK(fi_ep_bind(node->ep, &counter->fid, FI_RECV));
	OK(fi_enable(node->ep));
	sleep_twice(node, sleep);
	node_close_endpoint(node);
	if (set)
		FAILS(fi_close(&set->fid), FI_EBUSY);
	CLOSED(counter);
}

TEST(sread_sleeps) { sleep_twice(node_open(OPTIONS(.wait = FI_WAIT_UNSPEC)), in_sread); }
TEST(a_descriptor_sleeps) { sleep_twice(node_open(OPTIONS(.wait = FI_WAIT_FD)), in_poll); }
TEST(a_counter_sleeps) { with_counter(node_open(OPTIONS(.disabled = true)), in_counter); }

TEST(a_wait_set_sleeps)
{
	struct node *node = node_open(OPTIONS(.disabled = true));
	OK(fi_wait_open(node->fabric, &(struct fi_wait_attr){ FI_WAIT_UNSPEC }, &set));
	struct fid_cq *idle = open_queue(node->domain, FI_WAIT_SET, set);
	FAILS(fi_wait(set, 10), FI_ETIMEDOUT);
	with_counter(node, in_wait_set);
	CLOSED(idle);
	CLOSED(set);
}

static void *signal_soon(void *queue)
{
	usleep(20000);
	OK(fi_cq_signal(queue));
	return NULL;
}

TEST(timeouts_and_signals)
{
	struct node *node = node_open(OPTIONS(.wait = FI_WAIT_UNSPEC, .threading = FI_THREAD_SAFE));
	struct fi_cq_tagged_entry entry;
	pthread_t thread;
	double start = now();
	FAILS(fi_cq_sread(node->cq, &entry, 1, NULL, 30), FI_EAGAIN);
	CHECK(now() - start >= 0.029);
	pthread_create(&thread, NULL, signal_soon, node->cq);
	FAILS(fi_cq_sread(node->cq, &entry, 1, NULL, -1), FI_EAGAIN);
	pthread_join(thread, NULL);

	counter = open_counter(node->domain, FI_WAIT_UNSPEC, NULL);
	FAILS(fi_cntr_wait(counter, 1, 10), FI_ETIMEDOUT);
	CLOSED(counter);
}

TEST(a_poll_set_names_what_has_news)
{
	struct pair p = pair_open(OPTIONS(.counters = true));
	struct fid_poll *polled;
	void *contexts[4];
	char in[4];
	p.b->paused = true;
	p.b->cq->fid.context = CTX(1);
	p.b->received->fid.context = CTX(2);
	OK(fi_poll_open(p.b->domain, &(struct fi_poll_attr){ 0 }, &polled));
	OK(fi_poll_add(polled, &p.b->cq->fid, 0));
	OK(fi_poll_add(polled, &p.b->received->fid, 0));
	CHECK_EQ(fi_poll(polled, contexts, 4), 0);
	POST(fi_recv(p.b->ep, in, 4, NULL, FI_ADDR_UNSPEC, NULL));
	POST(fi_inject(p.a->ep, "news", 4, PEER));
	uintptr_t seen = 0;
	UNTIL(seen == 3)
	for (int count = OK(fi_poll(polled, contexts, 4)); count--;)
		seen |= (uintptr_t)contexts[count];
	next_entry(p.b->cq);
	CHECK_EQ(fi_poll(polled, contexts, 4), 0);
	OK(fi_poll_del(polled, &p.b->cq->fid, 0));
	FAILS(fi_poll_del(polled, &p.b->cq->fid, 0), FI_ENOENT);
	CLOSED(polled);
}

TEST(automatic_progress_serves_a_target_that_makes_no_call)
{
	struct pair p = pair_open(OPTIONS(.progress = FI_PROGRESS_AUTO, .threading = FI_THREAD_SAFE));
	struct buffer out = buffer_new(p.a, MIB, 3), target = buffer_new(p.b, MIB, 0);
	struct buffer back = buffer_new(p.a, MIB, 0);
	struct window window = buffer_expose(p.b, target, FI_REMOTE_READ | FI_REMOTE_WRITE);
	CHECK_EQ(p.b->info->domain_attr->data_progress, FI_PROGRESS_AUTO);
	p.b->paused = true;
	POST(fi_write(p.a->ep, out.data, MIB, out.desc, PEER, window.address, window.key, CTX(1)));
	await(p.a, CTX(1));
	POST(fi_read(p.a->ep, back.data, MIB, back.desc, PEER, window.address, window.key, CTX(2)));
	await(p.a, CTX(2));
	CHECK_PATTERN(back.data, MIB, 3);
}

/* A read that has a result leaves the unmatched message behind it for the next. Nobody may sleep on that. */
TEST(a_message_behind_a_result_is_not_slept_on)
{
	struct pair p = pair_open(OPTIONS(.wait = FI_WAIT_UNSPEC));
	struct fi_cq_tagged_entry entries[4];
	pair_connect(p);
	p.a->paused = true;
	for (int round = 0; round < 20; round++) {
		POST(fi_trecv(p.a->ep, NULL, 0, NULL, PEER, 1, 0, CTX(1)));
		POST(fi_tinject(p.b->ep, NULL, 0, PEER, 1));
		POST(fi_tinject(p.b->ep, NULL, 0, PEER, 2));
		progress_for(0.002);
		CHECK_EQ(fi_cq_sread(p.a->cq, entries, COUNT(entries), NULL, 1000 * patience), 1);
		POST(fi_trecv(p.a->ep, NULL, 0, NULL, PEER, 2, 0, CTX(2)));
		if (fi_trywait(p.a->fabric, &(struct fid *){ &p.a->cq->fid }, 1) == 0) {
			int descriptor;
			OK(fi_control(&p.a->cq->fid, FI_GETWAIT, &descriptor));
			CHECK_EQ(poll(&(struct pollfd){ descriptor, POLLIN }, 1, 1000 * patience), 1);
		}
		CHECK_EQ(fi_cq_sread(p.a->cq, entries, COUNT(entries), NULL, 1000 * patience), 1);
		CHECK_EQ(entries[0].tag, 2);
	}
}
