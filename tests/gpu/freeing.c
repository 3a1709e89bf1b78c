/* The GPU gets back what the program frees: peers close it, and pins are released. */
#include "common.h"

#define GIB (1024 * MIB)

static size_t free_bytes(void)
{
	size_t available, total;
	CUDA(cuMemGetInfo_v2, &available, &total);
	return available;
}

static void send_from(struct node *node, struct buffer data, unsigned seed)
{
	fill_pattern(data.data, LONG, seed);
	POST(fi_send(node->ep, data.data, LONG, data.desc, PEER, CTX(1)));
	await(node, CTX(1));
}

static void receive(struct node *node, struct buffer data, unsigned seed)
{
	POST(fi_recv(node->ep, data.data, LONG, data.desc, FI_ADDR_UNSPEC, CTX(1)));
	await(node, CTX(1));
	CHECK_PATTERN(data.data, LONG, seed);
}

/* There is room for one buffer and a half. The receiver makes no call while the sender closes and frees. */
static void allocate_send_and_free(struct process other)
{
	struct node *node = connected_node(other, OPTIONS(0));
	struct buffer in = buffer_new(node, LONG, 0);
	size_t size = 8 * GIB;
	if (is_parent(other))
		memory->allocate(free_bytes() - 3 * size / 2);
	for (unsigned round = 1; round <= 4; round++) {
		if (is_parent(other)) {
			struct buffer out = { memory->allocate(size), size };
			struct window w = buffer_expose(node, out, FI_SEND);
			out.desc = fi_mr_desc(w.mr);
			send_from(node, out, round);
			send_from(node, out, round);
			window_close(node, w);
			memory->release(out.data);
		} else {
			receive(node, in, round);
			receive(node, in, round);
			CHECK_EQ(driver_calls("cuIpcOpenMemHandle_v2"), round);
		}
		meet_without_progress(other);
	}
	CHECK_EQ(driver_calls("a free under an importer"), 0);
}

TEST_ON(a_loop_that_allocates_sends_and_frees_has_room, "shm")
{
	driver_calls(NULL);
	in_two_processes(allocate_send_and_free);
}

static void send_from_a_huge_region(struct process other)
{
	struct node *node = connected_node(other, OPTIONS(0));
	struct buffer all = { memory->allocate(20 * GIB), 20 * GIB };
	struct window kept = buffer_expose(node, all, FI_SEND | FI_RECV);
	for (unsigned round = 0; round < 2; round++)
		transfer(node, other, (struct buffer){ all.data, LONG, fi_mr_desc(kept.mr) });
	for (unsigned round = 0; round < 8; round++) {
		/* Another region of the same allocation comes and goes. */
		struct buffer part = { all.data + 2 * round * GIB, LONG };
		struct window passing = buffer_expose(node, part, FI_SEND | FI_RECV);
		part.desc = fi_mr_desc(round % 2 ? kept.mr : passing.mr);
		(is_parent(other) ? send_from : receive)(node, part, round + 1);
		window_close(node, passing);
	}
	CHECK_EQ(driver_calls("cuIpcOpenMemHandle_v2"), !is_parent(other));
	meet(other);
	if (!is_parent(other))
		CHECK_EQ(bytes_by(close_for_statistics(), "ipc"), 9 * LONG);
}

TEST_ON(a_huge_allocation_is_opened_once_while_it_has_a_region, "shm")
{
	driver_calls(NULL);
	in_two_children(send_from_a_huge_region);
}

static void close_the_endpoint_first(struct process other)
{
	struct node *node = connected_node(other, OPTIONS(0));
	struct buffer data = buffer_new(node, LONG, 0);
	transfer(node, other, data);
	transfer(node, other, data);
	if (is_parent(other))
		close_for_statistics();
	meet_without_progress(other);
	CHECK_EQ(driver_calls("a free under an importer") + driver_holds("import"), 0);
}

TEST_ON(peers_close_also_after_the_endpoint_has, "shm")
{
	driver_calls(NULL);
	in_two_children(close_the_endpoint_first);
	CHECK(choose_memory("cuda-virtual"));
	in_two_children(close_the_endpoint_first);
}

/* Neither program makes a call of ours while the imports go. */
static void leave_idle(struct process other)
{
	struct node *node = connected_node(other, OPTIONS(0));
	struct buffer data = { memory->allocate(LONG), LONG };
	size_t before = free_bytes();
	(is_parent(other) ? send_from : receive)(node, data, 1);
	meet(other);
	node->paused = true;
	/* All that stays is where trials go. */
	UNTIL(!driver_holds("import") && free_bytes() + 2 * MIB >= before)
	usleep(1000);
	meet(other);
	node->paused = false;
	(is_parent(other) ? send_from : receive)(node, data, 2);
	meet(other);
}

TEST_ON(what_has_no_region_is_closed_when_idle, "shm")
{
	driver_calls(NULL);
	CHECK(choose_memory("cuda-virtual"));
	in_two_children(leave_idle);
	/* So is a relay, which is then freed. */
	CHECK(choose_memory("cuda"));
	in_two_children(leave_idle);
}

static void free_at_once(struct process other)
{
	struct node *node = connected_node(other, OPTIONS(0));
	struct buffer data = { memory->allocate(LONG), LONG };
	(is_parent(other) ? send_from : receive)(node, data, 1);
	memory->release(data.data);
	CHECK_EQ(driver_calls("a free under an importer"), 0);
	/* The buffer lies across two mappings. */
	CHECK_EQ(driver_calls("an open"), is_parent(other) ? 0 : 2);
	meet(other);
}

TEST_ON(with_no_cache_it_is_closed_before_the_send_completes, "shm")
{
	driver_calls(NULL);
	setenv("FI_MR_CACHE_MAX_COUNT", "0", 1);
	CHECK(choose_memory("cuda-virtual"));
	in_two_processes(free_at_once);
}

TEST_ON(pins_go_with_their_region_or_soon_after_a_free, "shm")
{
	struct pair p = pair_open(OPTIONS(0));
	struct buffer in = buffer_new(p.b, SHORT, 0), out = { memory->allocate(SHORT), SHORT };
	struct window w = buffer_expose(p.a, out, FI_SEND);
	exchange(p, (struct buffer){ out.data, SHORT, fi_mr_desc(w.mr) }, in, 1);
	CHECK_EQ(driver_holds("pin"), 2);
	window_close(p.a, w);
	CHECK_EQ(driver_holds("pin"), 1);
	exchange(p, out, in, 2);
	CHECK_EQ(driver_holds("pin"), 2);
	memory->release(out.data);
	UNTIL(driver_holds("pin") == 1)
	usleep(1000);
}

TEST_ON(cached_pins_make_way_when_the_window_is_full, "shm")
{
	driver_calls(NULL);
	setenv("SIMULATED_GPU_PINS", "3", 1);
	struct pair p = pair_open(OPTIONS(0));
	for (int i = 0; i < 10; i++)
		exchange_size(p, SHORT);
	CHECK_EQ(driver_calls("gdr_copy_to_mapping") + driver_calls("gdr_copy_from_mapping"), 20);
}

TEST_ON(a_refused_pin_is_asked_for_again, "shm")
{
	struct pair p = pair_open(OPTIONS(0));
	struct buffer out = buffer_new(p.a, SHORT, 0), in = buffer_new(p.b, SHORT, 0);
	driver_fail("gdr_map", 0, 2);
	exchange(p, out, in, 1);
	UNTIL(driver_holds("pin") == 2)
	{
		usleep(20000);
		exchange(p, out, in, 2);
	}
}
