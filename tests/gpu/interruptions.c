/* Resets, deaths and closing, while copies are in flight. */
#include "common.h"

static const size_t sizes[] = { SHORT, MIDDLING, 100000, LONG };

/* Operation 0 is a message, 1 a write and 2 a read. */
static void post_operation(struct pair p, struct buffer near, struct buffer far, struct window w,
			   int operation)
{
	if (operation == 0) {
		POST(fi_recv(p.b->ep, far.data, far.size, far.desc, FI_ADDR_UNSPEC, CTX(2)));
		POST(fi_send(p.a->ep, near.data, near.size, near.desc, PEER, CTX(1)));
	} else if (operation == 1) {
		POST(fi_write(p.a->ep, near.data, near.size, near.desc, PEER, w.address, w.key, CTX(1)));
	} else {
		POST(fi_read(p.a->ep, near.data, near.size, near.desc, PEER, w.address, w.key, CTX(1)));
	}
}

/* After so many polls, the connections are reset. The operation still takes effect, with the right bytes. */
static void reset_midway(struct pair p, struct buffer near, struct buffer far, struct window w, int operation,
			 int polls)
{
	static unsigned seed;
	fill_pattern(operation == 2 ? far.data : near.data, near.size, ++seed);
	post_operation(p, near, far, w, operation);
	while (polls--)
		progress();
	CHECK(reset_connections());
	await(p.a, CTX(1));
	if (operation == 0)
		await(p.b, CTX(2));
	CHECK_PATTERN(operation == 2 ? near.data : far.data, near.size, seed);
	pair_connect(p);
}

TEST_ON(a_reset_loses_nothing, "tcp")
{
	setenv("FI_HMEM_CUDA_USE_GDRCOPY", "0", 1);
	struct pair p = pair_open(OPTIONS(0));
	pair_connect(p);
	EACH(size, sizes) {
		struct buffer near = buffer_new(p.a, *size, 0), far = buffer_new(p.b, *size, 0);
		struct window w = buffer_expose(p.b, far, FI_REMOTE_READ | FI_REMOTE_WRITE);
		for (int step = 0; step < 3 * 8; step++) {
			note("%zu bytes, operation %d, after %d polls", *size, step % 3, step / 3);
			reset_midway(p, near, far, w, step % 3, step / 3);
		}
	}
}

/* Each message holds up the next until it has landed, and the lane's end must wait behind them all. */
TEST_ON(messages_that_have_left_outlive_their_sender, "shm,tcp")
{
	enum { MESSAGES = 8 };
	setenv("FI_HMEM_CUDA_USE_GDRCOPY", "0", 1);
	struct pair p = pair_open(OPTIONS(0));
	struct buffer in = buffer_new(p.b, MESSAGES * SHORT, 0), out = buffer_new(p.a, in.size, 1);
	pair_connect(p);
	p.b->paused = true;
	for (int i = 0; i < MESSAGES; i++) {
		POST(fi_recv(p.b->ep, in.data + i * SHORT, SHORT, in.desc, FI_ADDR_UNSPEC, CTX(2)));
		POST(fi_send(p.a->ep, out.data + i * SHORT, SHORT, out.desc, PEER, CTX(1)));
		await(p.a, CTX(1));
	}
	node_close(p.a);
	p.b->paused = false;
	for (int i = 0; i < MESSAGES; i++)
		await(p.b, CTX(2));
	CHECK_PATTERN(in.data, in.size, 1);
}

static void send_for_ever(struct process parent)
{
	struct node *node = connected_node(parent, OPTIONS(0));
	for (struct buffer out = buffer_new(node, LONG, 1);; await(node, CTX(1)))
		POST(fi_send(node->ep, out.data, LONG, out.desc, PEER, CTX(1)));
}

static void outlive_the_sender(struct process unused)
{
	struct process child = process_start(send_for_ever);
	struct node *node = connected_node(child, OPTIONS(0));
	struct buffer in = buffer_new(node, LONG, 0);
	for (int round = 0; round < 3; round++) {
		POST(fi_recv(node->ep, in.data, LONG, in.desc, FI_ADDR_UNSPEC, CTX(1)));
		progress();
		if (round == 2) {
			process_kill(child);
			fi_cancel(&node->ep->fid, CTX(1));
		}
		if (!take(__FILE__, __LINE__, node, CTX(1), round == 2 ? ANY_OUTCOME : 0).err)
			CHECK_PATTERN(in.data, LONG, 1);
	}
	UNTIL(!driver_holds("import"));
}

TEST_ON(the_memory_of_a_dead_peer_is_closed, "shm")
{
	static const char *const kinds[] = { "cuda", "cuda-virtual", "cuda-pooled" };
	driver_calls(NULL);
	EACH(kind, kinds) {
		CHECK(choose_memory(*kind));
		process_join(process_start(outlive_the_sender));
	}
}

/* One side closes and frees its buffers after so many polls of each, and the other is not polled meanwhile.
 * The simulated driver aborts if a copy touches them afterwards. */
static void close_midway(int operation, bool closes_initiator, int polls)
{
	struct pair p = pair_open(OPTIONS(0));
	pair_connect(p);
	struct buffer near = buffer_new(p.a, LONG, 1), far = buffer_new(p.b, LONG, 2);
	struct window w = buffer_expose(p.b, far, FI_REMOTE_READ | FI_REMOTE_WRITE);
	post_operation(p, near, far, w, operation);
	while (polls--)
		progress();
	node_close(closes_initiator ? p.a : p.b);
	if (!closes_initiator && !await_outcome(p.a, CTX(1)).err && operation == 2)
		CHECK_PATTERN(near.data, LONG, 2);
	if (closes_initiator && operation == 0) {
		fi_cancel(&p.b->ep->fid, CTX(2));
		if (!await_outcome(p.b, CTX(2)).err)
			CHECK_PATTERN(far.data, LONG, 1);
	}
	for (int i = 0; i < 8; i++)
		progress();
	node_close_all();
}

TEST_ON(closing_waits_for_the_copies_in_flight, "shm,tcp")
{
	for (int operation = 0; operation < 3; operation++)
		for (int polls = 0; polls < 8; polls++) {
			note("operation %d, after %d polls", operation, polls);
			close_midway(operation, true, polls);
			close_midway(operation, false, polls);
		}
}
