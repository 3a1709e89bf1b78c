/* Pins, mappings and handles: made once, never stale, bounded, and released exactly once. The simulated
 * driver aborts on a second release, on a use after one, and on a leak. */
#include "common.h"

#include <pthread.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <sys/wait.h>

static const size_t sizes[] = { SHORT, MIDDLING, LONG };

static void repeat(struct process other)
{
	struct node *node = node_open(OPTIONS(0));
	introduce(node, other);
	EACH(size, sizes) {
		struct buffer out = buffer_new(node, *size, 0), in = buffer_new(node, *size, 0);
		swap(node, other, out, in, 1);
		swap(node, other, out, in, 1);
		long before = costly_calls();
		for (unsigned round = 0; round < 10; round++) {
			out.desc = round % 2 ? NULL : out.desc;
			swap(node, other, out, in, 3 + 2 * round);
		}
		/* TCP cuts a long message anywhere, and a short piece is the first to need a mapping. */
		CHECK(costly_calls() - before <= (*size == LONG && on_provider("tcp") ? 2 : 0));
	}
	CHECK_EQ(driver_calls("cuIpcOpenMemHandle_v2"), route() == BY_IPC ? 2 : 0);
	meet(other);
}

TEST(a_repeated_transfer_pins_and_opens_nothing)
{
	driver_calls(NULL);
	in_two_processes(repeat);
}

static void reallocate(struct process other)
{
	struct node *node = node_open(OPTIONS(0));
	introduce(node, other);
	for (unsigned round = 0; round < 24; round++) {
		/* The addresses come back, both exactly and shifted. */
		size_t size = sizes[round / 8] + round % 8 / 4 * 100000;
		struct buffer spacer = { memory->allocate(1 + round % 4 / 2 * 200000) };
		struct buffer out = { memory->allocate(size), size }, in = { memory->allocate(size), size };
		swap(node, other, out, in, 1 + 2 * round);
		memory->release(spacer.data);
		memory->release(out.data);
		memory->release(in.data);
	}
	meet(other);
}

TEST(a_reused_address_is_never_stale) { in_two_processes(reallocate); }

/* Open MPI keeps a region open when its memory is freed, and registers whatever comes to lie there. */
static void outlive_memory(struct process other)
{
	struct node *node = connected_node(other, OPTIONS(0));
	for (unsigned round = 0; round < 12; round++) {
		size_t size = sizes[round / 4] + round % 4 / 2 * 7000;
		struct buffer out = { memory->allocate(size), size }, in = { memory->allocate(size), size };
		out.desc = fi_mr_desc(buffer_expose(node, out, FI_SEND).mr);
		in.desc = fi_mr_desc(buffer_expose(node, in, FI_RECV).mr);
		for (unsigned again = 0; again < 3; again++)
			swap(node, other, out, in, 1 + 6 * round + 2 * again);
		memory->release(out.data);
		memory->release(in.data);
	}
	UNTIL(!is_simulated() || !driver_holds("import"))
	usleep(1000);
	meet(other);
}

TEST(a_region_may_outlive_its_memory) { in_two_processes(outlive_memory); }

TEST(caches_are_bounded_and_drop_what_was_freed)
{
	enum { BUFFERS = 150 };
	struct pair p = pair_open(OPTIONS(0));
	struct buffer in = buffer_new(p.b, SHORT, 0), out[BUFFERS];
	EACH(one, out) {
		*one = (struct buffer){ memory->allocate(SHORT), SHORT };
		exchange(p, *one, in, 1);
	}
	CHECK_EQ(driver_holds("pin"), 128);
	EACH(one, out)
		memory->release(one->data);
	exchange(p, buffer_new(p.a, SHORT, 0), in, 2);
	CHECK_EQ(driver_holds("pin"), 2);
}

static size_t private_bytes(void)
{
	size_t resident, shared;
	FILE *file = fopen("/proc/self/statm", "r");
	CHECK(file && fscanf(file, "%*u %zu %zu", &resident, &shared) == 2);
	fclose(file);
	return (resident - shared) * getpagesize();
}

TEST_ON(staging_is_bounded, "tcp,shm")
{
	enum { SIZE = 24 << 20 };
	setenv("FI_HMEM_DISABLE_P2P", "1", 1);
	struct pair p = pair_open(OPTIONS(0));
	struct buffer out = buffer_new(p.a, SIZE, 1), in = buffer_new(p.b, SIZE, 0);
	struct window w = buffer_expose(p.b, in, FI_REMOTE_READ | FI_REMOTE_WRITE);
	exchange_size(p, SHORT);
	size_t before = private_bytes();
	for (int step = 0; step < 3; step++) {
		fill_pattern(step == 1 ? out.data : in.data, SIZE, 0);
		if (step == 0)
			POST(fi_write(p.a->ep, out.data, SIZE, out.desc, PEER, w.address, w.key, NULL));
		if (step == 1)
			POST(fi_read(p.a->ep, out.data, SIZE, out.desc, PEER, w.address, w.key, NULL));
		if (step == 2) {
			POST(fi_send(p.a->ep, out.data, SIZE, out.desc, PEER, NULL));
			POST(fi_recv(p.b->ep, in.data, SIZE, in.desc, FI_ADDR_UNSPEC, NULL));
		}
		UNTIL(backlog_size(p.a))
		CHECK(private_bytes() < before + 4 * MIB);
		await(p.a, NULL);
	}
	await(p.b, NULL);
	CHECK_PATTERN(in.data, SIZE, 1);
	CHECK(!is_simulated() || driver_holds("pinned host byte") <= 2 * MIB);
}

enum { THREADS = 6, AREAS = 5, SLICE = 40000 };
static char *areas[AREAS];

/* Registers whole areas, which every thread does, and moves bytes only within slices of its own. */
static void *race(void *number)
{
	uintptr_t me = (uintptr_t)number;
	struct pair p = pair_open(OPTIONS(0));
	for (unsigned round = 0; round < 120; round++) {
		char *area = areas[(round + me * (round / 7)) % AREAS];
		size_t size = round % 4 ? SHORT : SLICE;
		struct buffer out = { area + 2 * me * SLICE, size }, in = { out.data + SLICE, size };
		struct window overlapping =
			buffer_expose(p.a, (struct buffer){ area, (2 * me + 2) * SLICE }, FI_SEND);
		out.desc = round % 3 ? fi_mr_desc(overlapping.mr) : NULL;
		if (round % 2)
			exchange(p, out, in, round);
		else
			access_remotely(p, out, in, round);
		window_close(p.a, overlapping);
	}
	node_close_all();
	return NULL;
}

TEST(threads_race_to_release_while_the_cache_evicts)
{
	pthread_t threads[THREADS];
	setenv("FI_MR_CACHE_MAX_COUNT", "2", 1);
	EACH(area, areas)
		*area = memory->allocate(2 * THREADS * SLICE);
	EACH(thread, threads)
		CHECK(!pthread_create(thread, NULL, race, CTX(thread - threads)));
	EACH(thread, threads)
		CHECK(!pthread_join(*thread, NULL));
	if (is_simulated()) {
		CHECK(driver_calls("gdr_pin_buffer") > 10 * AREAS);
		CHECK_EQ(driver_calls("gdr_unpin_buffer"), driver_calls("gdr_pin_buffer"));
	}
}

TEST(a_forked_child_leaves_the_handles_alone)
{
	struct pair p = pair_open(OPTIONS(0));
	struct buffer out = buffer_new(p.a, LONG, 0), in = buffer_new(p.b, LONG, 0);
	struct window w = buffer_expose(p.a, out, FI_REMOTE_READ);
	exchange_size(p, SHORT);
	exchange(p, out, in, 1);
	pid_t child = OK(fork());
	if (!child) {
		/* The harness would free the GPU buffers, which a child must not do either. */
		static struct memory leaking;
		leaking = *memory;
		leaking.release = (void (*)(void *))getpid;
		memory = &leaking;
		window_close(p.a, w);
		node_close_all();
		CHECK(choose_memory("host"));
		exchange_size(pair_open(OPTIONS(0)), LONG);
		node_close_all();
		exit(0);
	}
	int status;
	OK(waitpid(child, &status, 0));
	CHECK_EQ(status, 0);
	exchange(p, out, in, 2);
	exchange_size(p, SHORT);
}
