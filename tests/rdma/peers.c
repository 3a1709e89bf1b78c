/* Peers that die, fall behind or lose their port, and transfers beyond the device's limits. */
#include "common.h"

#include <poll.h>

enum { LONG = 256 << 10 };

static void stand_still(struct process parent)
{
	struct node *node = node_open(PLAIN());
	introduce(node, parent);
	struct window window =
		buffer_expose(node, buffer_new(node, LONG, 1), FI_REMOTE_READ | FI_REMOTE_WRITE);
	POST(fi_recv(node->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
	await(node, NULL);
	tell(parent, &window, sizeof window);
	pause();
}

TEST(a_killed_peer_fails_its_operations)
{
	struct process victim = process_start(stand_still);
	struct pair p = pair_open(PLAIN());
	struct buffer data = buffer_new(p.a, LONG, 2);
	struct window window;
	fi_addr_t address = introduce(p.a, victim);
	POST(fi_inject(p.a->ep, NULL, 0, address));
	hear(victim, &window, sizeof window);
	POST(fi_send(p.a->ep, data.data, LONG, NULL, address, CTX(1)));
	process_kill(victim);
	POST(fi_read(p.a->ep, data.data, LONG, NULL, address, window.address, window.key, CTX(2)));
	POST(fi_write(p.a->ep, data.data, LONG, NULL, address, window.address, window.key, CTX(3)));
	for (int i = 1; i <= 3; i++)
		await_error(p.a, CTX(i), ANY_ERROR);
	exchange_size(p, LONG);
}

TEST(a_broken_queue_pair_loses_nothing)
{
	enum { ROUNDS = 8, MESSAGES = 30 };
	const size_t sizes[] = { 8, 4000, 100, LONG, 12000 };
	struct pair p = pair_open(PLAIN());
	struct buffer out = buffer_new(p.a, LONG + MESSAGES, 1), in = buffer_new(p.b, LONG, 0);
	struct buffer slate = buffer_new(p.b, LONG, 0);
	struct window window = buffer_expose(p.b, slate, FI_REMOTE_WRITE);
	pair_connect(p);
	for (int round = 0; round < ROUNDS; round++) {
		for (int i = 0; i < MESSAGES; i++) {
			POST(fi_tsend(p.a->ep, out.data + i, sizes[i % COUNT(sizes)], NULL, PEER, i, CTX(1)));
			if (round % 2 && i == 3 * round)
				CHECK(break_a_queue_pair());
		}
		POST(fi_write(p.a->ep, out.data + round, LONG, NULL, PEER, window.address, window.key,
			      CTX(1)));
		for (int i = 0; i < MESSAGES; i++) {
			note("round %d, message %d", round, i);
			POST(fi_trecv(p.b->ep, in.data, LONG, NULL, FI_ADDR_UNSPEC, 0, ~0ull, CTX(2)));
			if (round % 2 == 0 && i == 3 * round)
				CHECK(break_a_queue_pair());
			CHECK_EQ(await(p.b, CTX(2)).tag, i);
			CHECK_PATTERN_AT(in.data, sizes[i % COUNT(sizes)], 1, i);
		}
		for (int i = 0; i <= MESSAGES; i++)
			await(p.a, CTX(1));
		CHECK_PATTERN_AT(slate.data, LONG, 1, round);
		exchange_size(p, 8);
	}
	CHECK(calls_made(CREATE_QP) >= 2 * ROUNDS);
	CHECK_QUIET(p.a);
	node_close_all();
	check_no_leak();
}

TEST_ON(a_queue_pair_whose_retries_run_out_loses_nothing, "verbs;ofi_rxm")
{
	hasten_retries = true;
	struct pair p = pair_open(PLAIN());
	pair_connect(p);
	hasten_retries = false;
	/* The dialler's is the newest, so the other end is the one to find no answer. */
	UNTIL(silence_a_queue_pair());
	exchange_size((struct pair){ p.b, p.a }, 8);
	CHECK(calls_made(CREATE_QP) >= 4);
}

static void outrun_the_receiver(void)
{
	enum { MESSAGES = 400, SIZE = 4000 };
	struct pair p = pair_open(PLAIN());
	struct buffer out = buffer_new(p.a, SIZE + MESSAGES, 1), in = buffer_new(p.b, SIZE, 0);
	pair_connect(p);
	p.b->paused = true;
	for (int i = 0; i < MESSAGES; i++) {
		POST(fi_send(p.a->ep, out.data + i, SIZE, NULL, PEER, NULL));
		progress();
	}
	progress_for(0.3);
	p.b->paused = false;
	for (int i = 0; i < MESSAGES; i++) {
		POST(fi_recv(p.b->ep, in.data, SIZE, NULL, FI_ADDR_UNSPEC, NULL));
		await(p.b, NULL);
		CHECK_PATTERN_AT(in.data, SIZE, 1, i);
	}
}

TEST(a_receiver_with_no_buffers_left_loses_nothing) { outrun_the_receiver(); }

TEST_ON(a_device_needs_no_shared_receive_queue, "verbs;ofi_rxm")
{
	hide_shared_receive_queues = true;
	outrun_the_receiver();
	exchange_size(pair_open(PLAIN()), LONG);
	CHECK_EQ(calls_made(CREATE_SRQ), 0);
	node_close_all();
	check_no_leak();
}

TEST(a_burst_leaves_while_the_sender_computes)
{
	enum { MESSAGES = 100 };
	struct pair p = pair_open(PLAIN());
	pair_connect(p);
	p.a->paused = true;
	for (int i = 0; i < MESSAGES; i++)
		OK(fi_inject(p.a->ep, &i, sizeof i, PEER));
	for (int i = 0, got; i < MESSAGES; i++) {
		POST(fi_recv(p.b->ep, &got, sizeof got, NULL, FI_ADDR_UNSPEC, NULL));
		await(p.b, NULL);
		CHECK_EQ(got, i);
	}
}

TEST(a_sleeper_is_woken_by_the_device)
{
	struct pair p = pair_open(PLAIN(.wait = FI_WAIT_FD));
	struct pollfd wait = { .events = POLLIN };
	struct fid *queue = &p.b->cq->fid;
	pair_connect(p);
	OK(fi_control(queue, FI_GETWAIT, &wait.fd));
	for (int round = 0; round < 3; round++) {
		POST(fi_recv(p.b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
		progress_for(0.05);
		UNTIL(fi_trywait(p.b->fabric, &queue, 1) == 0);
		CHECK_EQ(poll(&wait, 1, 50), 0);
		OK(fi_inject(p.a->ep, NULL, 0, PEER));
		CHECK_EQ(poll(&wait, 1, patience * 1000), 1);
		await(p.b, NULL);
	}
}

TEST_ON(a_message_over_the_ports_limit_is_split, "verbs;ofi_rxm")
{
	enum { SIZE = (9 << 20) + 5 };
	struct pair p = pair_open(PLAIN());
	exchange(p.a, PEER, malloc(SIZE), p.b, malloc(SIZE), SIZE, 1);
}

static void set_port(const char *state)
{
	char command[100];
	snprintf(command, sizeof command, "ip link set rdma0 %s", state);
	CHECK_EQ(system(command), 0);
}

TEST_ON(a_port_goes_down_and_comes_back, "verbs;ofi_rxm")
{
	struct pair old = pair_open(PLAIN()), fresh = pair_open(PLAIN());
	struct node *refused;
	pair_connect(old);
	set_port("down");
	int result = node_try_open(PLAIN(), &refused);
	POST(fi_send(fresh.a->ep, "", 1, NULL, PEER, CTX(1)));
	struct completion outcome = await_outcome(fresh.a, CTX(1));
	set_port("up");
	FAILS(result, FI_ENODATA);
	CHECK(outcome.err);
	UNTIL(!node_try_open(PLAIN(), &refused));
	exchange_size(old, LONG);
	exchange_size(fresh, LONG);
}
