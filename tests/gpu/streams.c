/* Copies in flight: many at once, by the fast way for each kind of memory. */
#include "common.h"

enum { WINDOW = 64 };

static size_t size;

static void send_window(struct node *node, struct buffer all)
{
	for (size_t i = 0; i < WINDOW; i++)
		POST(fi_send(node->ep, all.data + i * size, size, all.desc, PEER, CTX(1)));
}

static void receive_window(struct node *node, struct buffer all)
{
	for (size_t i = 0; i < WINDOW; i++)
		POST(fi_recv(node->ep, all.data + i * size, size, all.desc, FI_ADDR_UNSPEC, CTX(1)));
}

static void await_window(struct node *node)
{
	for (size_t i = 0; i < WINDOW; i++)
		await(node, CTX(1));
}

static void stream(struct process other)
{
	struct node *node = connected_node(other, OPTIONS(0));
	struct buffer all = buffer_new(node, WINDOW * size, is_parent(other));
	if (!is_parent(other))
		receive_window(node, all);
	meet(other);
	if (is_parent(other))
		send_window(node, all);
	meet_without_progress(other);
	await_window(node);
	CHECK_PATTERN(all.data, all.size, 1);
	CHECK(driver_calls("a wait") <= 2 && driver_calls("an open") <= 1);
	meet(other);
	if (route() == BY_IPC && !is_parent(other)) {
		CHECK(size < 32 * KIB || driver_calls("copies in flight") >= WINDOW / 2);
		CHECK(bytes_by(close_for_statistics(), "ipc") >= all.size / 2);
	}
}

TEST_ON(sixty_four_messages_make_at_most_two_waits_and_one_open, "shm,tcp")
{
	static const size_t sizes[] = { 4 * KIB, 64 * KIB, 600 * KIB };
	driver_calls(NULL);
	setenv("FI_HMEM_CUDA_USE_GDRCOPY", "0", 1);
	EACH(one, sizes) {
		note("%zu bytes", size = *one);
		in_two_children(stream);
	}
}

/* The receiver's program makes no call until the sender has finished. */
static void send_unexpected(struct process other)
{
	struct node *node = connected_node(other, OPTIONS(0));
	struct buffer all = buffer_new(node, WINDOW * size, is_parent(other));
	if (is_parent(other)) {
		send_window(node, all);
		await_window(node);
	}
	meet_without_progress(other);
	if (!is_parent(other)) {
		receive_window(node, all);
		await_window(node);
	}
	CHECK_PATTERN(all.data, all.size, 1);
	meet(other);
}

TEST_ON(a_burst_of_short_messages_needs_no_receive, "shm")
{
	setenv("FI_HMEM_CUDA_USE_GDRCOPY", "0", 1);
	size = 2000;
	in_two_processes(send_unexpected);
}

static void send_one_at_a_time(struct process other)
{
	struct node *node = connected_node(other, OPTIONS(0));
	struct buffer data = buffer_new(node, MIDDLING, 0);
	for (unsigned round = 1; round <= 3; round++) {
		fill_pattern(data.data, MIDDLING, is_parent(other) * round);
		if (!is_parent(other))
			POST(fi_recv(node->ep, data.data, MIDDLING, data.desc, FI_ADDR_UNSPEC, CTX(1)));
		meet(other);
		if (is_parent(other))
			POST(fi_send(node->ep, data.data, MIDDLING, data.desc, PEER, CTX(1)));
		await(node, CTX(1));
		CHECK_PATTERN(data.data, MIDDLING, round);
	}
	meet(other);
	const char *log = close_for_statistics();
	CHECK_EQ(bytes_by(log, "relay"), 0);
	CHECK(is_parent(other) || bytes_by(log, "ipc") == 2 * MIDDLING);
}

TEST_ON(a_lone_message_goes_by_ipc_once_its_region_is_reused, "shm") { in_two_children(send_one_at_a_time); }

/* Two neighbours, the second again, and one that holds both. */
static void send_each_region_once(struct process other)
{
	struct node *node = connected_node(other, OPTIONS(0));
	char *data = memory->allocate(2 * MIDDLING);
	struct buffer parts[] = { { data, MIDDLING },
				  { data + MIDDLING, MIDDLING },
				  { data + MIDDLING, MIDDLING },
				  { data, 2 * MIDDLING } };
	struct window regions[4];
	for (size_t i = 0; i < 4; i++)
		regions[i] = buffer_expose(node, parts[i], FI_SEND | FI_RECV);
	for (unsigned i = 0; i < 4; i++) {
		fill_pattern(parts[i].data, MIDDLING, is_parent(other) * (i + 1));
		transfer(node, other, (struct buffer){ parts[i].data, MIDDLING, fi_mr_desc(regions[i].mr) });
		CHECK_PATTERN(parts[i].data, MIDDLING, i + 1);
	}
	meet(other);
	for (size_t i = 0; i < 4; i++)
		window_close(node, regions[i]);
	CHECK_EQ(bytes_by(close_for_statistics(), "ipc"), 0);
	memory->release(data);
}

TEST_ON(regions_that_are_open_together_are_not_taken_for_one_that_is_reused, "shm")
{
	in_two_children(send_each_region_once);
}

static void sleep_for_each(struct process other)
{
	struct node *node = connected_node(other, OPTIONS(.wait = FI_WAIT_UNSPEC));
	struct buffer data = buffer_new(node, 3 * MIB, is_parent(other));
	static const size_t sizes[] = { SHORT, MIDDLING, LONG, 3 * MIB };
	meet(other);
	EACH(one, sizes) {
		struct fi_cq_tagged_entry entry;
		OK(is_parent(other) ? fi_send(node->ep, data.data, *one, data.desc, PEER, NULL)
				    : fi_recv(node->ep, data.data, *one, data.desc, FI_ADDR_UNSPEC, NULL));
		CHECK_EQ(fi_cq_sread(node->cq, &entry, 1, NULL, patience * 1000), 1);
		CHECK_PATTERN(data.data, *one, 1);
	}
	meet(other);
}

TEST_ON(a_program_that_sleeps_hears_of_its_copies, "shm,tcp")
{
	setenv("FI_HMEM_CUDA_USE_GDRCOPY", "0", 1);
	in_two_processes(sleep_for_each);
}

static const struct way {
	const char *memory, *path;
	size_t size;
	int transfers; /* Of three. */
} ways[] = {
	{ "cuda", "ipc", LONG, 2 },
	{ "cuda", "relay", LONG, 1 },
	{ "cuda-undescribed", "ipc", LONG, 2 },
	{ "cuda-virtual", "ipc", 5 * MIB, 3 },
	{ "cuda-virtual-unshared", "relay", LONG, 3 },
	{ "cuda-pooled", "relay", 17 * MIB, 3 },
	{ "cuda-managed", "relay", LONG, 3 },
	{ "cuda-virtual-host", "staged", LONG, 3 },
}, *way;

static void take_the_way(struct process other)
{
	struct node *node = connected_node(other, OPTIONS(0));
	move_every_way(node, other, buffer_new(node, way->size, 0));
	const char *log = close_for_statistics();
	if (!is_parent(other))
		CHECK_EQ(bytes_by(log, way->path), way->transfers * way->size);
}

TEST_ON(each_kind_of_memory_has_its_way, "shm")
{
	for (way = ways; way < ways + COUNT(ways); way++) {
		note("%s", way->memory);
		CHECK(choose_memory(way->memory));
		in_two_children(take_the_way);
	}
}

static void say_why(struct process other)
{
	capture_log();
	struct node *node = connected_node(other, OPTIONS(0));
	move_every_way(node, other, buffer_new(node, LONG, 0));
	move_every_way(node, other, buffer_new(node, LONG, 0));
	node_close_all();
	const char *line = strstr(captured_log(), "goes through a relay");
	CHECK(line && !strstr(line + 1, "goes through a relay"));
	CHECK(!is_parent(other) || strstr(line, "pooled"));
}

TEST_ON(a_slower_way_is_explained_once, "shm")
{
	setenv("FI_LOG_LEVEL", "info", 1);
	CHECK(choose_memory("cuda-pooled"));
	in_two_processes(say_why);
}

static bool is_pinned;
/* How many of a case's transfers go through a relay. */
static int relayed;

static void receive_on_host(struct process other)
{
	struct node *node = connected_node(other, OPTIONS(0));
	struct buffer data = buffer_new(node, size, 1);
	if (is_parent(other)) {
		transfer(node, other, data);
		transfer(node, other, data);
		return;
	}
	char *pages = aligned_alloc(4096, size + 4096), *in = pages + 24;
	cuda_enter();
	if (is_pinned)
		CUDA(cuMemHostRegister_v2, pages, size + 4096, 0);
	cuda_leave();
	for (int round = 0; round < 2; round++) {
		memset(in, 0, size);
		transfer(node, other, (struct buffer){ in, size });
		CHECK_PATTERN(in, size, 1);
	}
	/* A direct copy takes the program's pin or one of ours, and a relay takes none. */
	CHECK(!is_simulated() ||
	      (driver_calls("cuMemHostRegister_v2") == (relayed < 2) && !driver_calls("a wait")));
	const char *log = close_for_statistics();
	CHECK_EQ(bytes_by(log, "relay"), relayed * size);
	CHECK_EQ(bytes_by(log, "ipc"), (2 - relayed) * size);
	cuda_enter();
	if (is_pinned)
		CUDA(cuMemHostUnregister, pages);
	cuda_leave();
}

TEST_ON(a_host_buffer_is_filled_straight_from_the_peer, "shm")
{
	size = 5 * MIB, relayed = 1;
	in_two_children(receive_on_host);
	is_pinned = true;
	in_two_children(receive_on_host);
}

TEST_ON(a_host_buffer_is_filled_from_a_relay_if_need_be, "shm")
{
	CHECK(choose_memory("cuda-pooled"));
	size = 21 * MIB, relayed = 2;
	in_two_children(receive_on_host);
}

/* Each process can open nothing of the other's GPU, as when a scheduler confines each to its own. */
static void be_confined(struct process other)
{
	struct node *node = connected_node(other, OPTIONS(0));
	struct buffer data = buffer_new(node, 21 * MIB, 0);
	move_every_way(node, other, data);
	move_every_way(node, other, data);
	CHECK_EQ(bytes_by(close_for_statistics(), "relay"), relayed * data.size);
}

TEST_ON(confined_gpus_share_pinned_pages_after_the_first_transfer, "shm")
{
	driver_calls(NULL);
	setenv("SIMULATED_GPU_CONFINED", "1", 1);
	relayed = 5;
	in_two_children(be_confined);
	/* This driver has no host pages to share. */
	setenv("SIMULATED_GPU_VERSION", "12010", 1);
	relayed = 0;
	in_two_children(be_confined);
}

static const struct refusal {
	const char *memory, *call, *path;
} refusals[] = {
	{ "cuda", "cuIpcGetMemHandle", "relay" },
	{ "cuda", "cuIpcOpenMemHandle_v2", "relay" },
	{ "cuda", "cuMemCreate", "ipc" },
	{ "cuda", "cuEventRecord", "ipc" },
	{ "cuda-pooled", "cuMemCreate", "staged" },
	{ "cuda-pooled", "cuMemcpyAsync", "gdrcopy" },
	{ "cuda-virtual", "cuMemRetainAllocationHandle", "staged" },
	{ "cuda-virtual", "cuMemExportToShareableHandle", "staged" },
	{ "cuda-virtual", "cuMemImportFromShareableHandle", "staged" },
	{ "cuda-virtual", "cuMemAddressReserve", "staged" },
	{ "cuda-virtual", "cuMemMap", "staged" },
	{ "cuda-virtual", "cuMemSetAccess", "staged" },
}, *refusal;

static void be_refused(struct process other)
{
	struct node *node = connected_node(other, OPTIONS(0));
	struct buffer data = buffer_new(node, LONG, 0);
	driver_fail(refusal->call, 0, 1 << 30);
	move_every_way(node, other, data);
	const char *log = close_for_statistics();
	CHECK(bytes_by(log, refusal->path) >= (is_parent(other) ? 0 : 2 * LONG));
}

TEST_ON(a_refusal_leads_to_the_next_way, "shm")
{
	driver_calls(NULL);
	for (refusal = refusals; refusal < refusals + COUNT(refusals); refusal++) {
		note("%s, with %s failing", refusal->memory, refusal->call);
		CHECK(choose_memory(refusal->memory));
		in_two_children(be_refused);
	}
}
