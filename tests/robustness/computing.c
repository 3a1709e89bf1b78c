/* A program that computes, and makes no call to the library, is served and has its sends leave. */
#include "common.h"

#include <signal.h>
#include <sys/resource.h>

enum { SIZE = 2 << 20, OLD = 3, SECRET = 4, WRITTEN = 5 };
enum order { CLOSE = 1, COUNT_SWITCHES, END };

struct offer {
	struct window both, readable, writable;
};

/* Makes no call until it is told something. */
static char compute(struct process parent)
{
	char order;
	CHECK_EQ(read(parent.channel, &order, 1), 1);
	return order;
}

static long context_switches(void)
{
	struct rusage usage;
	OK(getrusage(RUSAGE_SELF, &usage));
	return usage.ru_nvcsw;
}

/* Each region has bytes on both sides that no peer may see. */
static void target(struct process parent)
{
	struct node *node = node_open(OPTIONS(.order = FI_ORDER_RAW));
	struct buffer whole = buffer_new(node, 3 * SIZE, SECRET), inner = { whole.data + SIZE, SIZE };
	fill_pattern(inner.data, SIZE, OLD);
	struct offer offer = { buffer_expose(node, inner, FI_REMOTE_READ | FI_REMOTE_WRITE),
			       buffer_expose(node, inner, FI_REMOTE_READ),
			       buffer_expose(node, inner, FI_REMOTE_WRITE) };
	introduce(node, parent);
	tell(parent, &offer, sizeof offer);
	for (char order; (order = compute(parent)) != END;) {
		if (order == CLOSE) {
			window_close(node, offer.both);
			fill_pattern(inner.data, SIZE, SECRET);
		}
		tell(parent, &(long){ context_switches() }, sizeof(long));
	}
	CHECK_PATTERN(whole.data, SIZE, SECRET);
	CHECK_PATTERN_AT(inner.data + SIZE, SIZE, SECRET, 2 * SIZE);
}

static struct node *node;
static struct process child;
static struct offer offer;
static struct buffer in;

static void start(void)
{
	node = node_open(OPTIONS(.order = FI_ORDER_RAW));
	child = process_start(target);
	introduce(node, child);
	hear(child, &offer, sizeof offer);
	in = buffer_new(node, SIZE, 0);
}

static long command(char order)
{
	long answer = 0;
	tell(child, &order, 1);
	if (order == END)
		process_join(child);
	else
		hear(child, &answer, sizeof answer);
	return answer;
}

static int read_at(struct window window, int64_t offset, size_t size)
{
	memset(in.data, 0, size);
	POST(fi_read(node->ep, in.data, size, in.desc, PEER, window.address + offset, window.key, CTX(1)));
	return await_outcome(node, CTX(1)).err;
}

/* Over shared memory, the reader is then allowed to read by itself. */
static void read_for_a_while(struct window window)
{
	for (int i = 0; i < 2000; i++) {
		CHECK_EQ(read_at(window, i, 8), 0);
		CHECK_PATTERN_AT(in.data, 8, OLD, i);
	}
}

TEST(reads_writes_and_atomics_are_served)
{
	const size_t sizes[] = { 8, 200, 4096, 65536, 65537, SIZE };
	start();
	read_for_a_while(offer.both);
	EACH(size, sizes) {
		note("%zu bytes", *size);
		struct buffer out = buffer_new(node, *size, WRITTEN + size - sizes);
		POST(fi_write(node->ep, out.data, *size, out.desc, PEER, offer.both.address, offer.both.key,
			      CTX(2)));
		CHECK_EQ(read_at(offer.both, 0, *size), 0);
		CHECK_PATTERN(in.data, *size, WRITTEN + size - sizes);
		await(node, CTX(2));
	}
	uint64_t one = 1, first = *(uint64_t *)in.data, old;
	for (int i = 0; i < 100; i++) {
		POST(fi_fetch_atomic(node->ep, &one, 1, NULL, &old, NULL, PEER, offer.both.address,
				     offer.both.key, FI_UINT64, FI_SUM, CTX(3)));
		await(node, CTX(3));
		CHECK_EQ(old, first + i);
	}
	command(END);
}

TEST(a_read_follows_an_injected_write)
{
	start();
	read_for_a_while(offer.both);
	for (uint64_t i = 1; i < 2000; i++) {
		POST(fi_inject_write(node->ep, &i, 8, PEER, offer.both.address, offer.both.key));
		CHECK_EQ(read_at(offer.both, 0, 8), 0);
		CHECK_EQ(*(uint64_t *)in.data, i);
	}
	command(END);
}

TEST(key_range_and_rights_are_checked)
{
	start();
	struct window guessed = { offer.readable.address, offer.readable.key ^ 1ull << 40 };
	const struct {
		struct window window;
		int64_t offset;
	} attempts[] = {
		{ offer.readable, -1 }, { offer.readable, SIZE - 7 }, { offer.writable, 0 }, { guessed, 0 }
	};
	EACH(attempt, attempts) {
		note("attempt %td", attempt - attempts);
		read_for_a_while(offer.readable);
		CHECK(read_at(attempt->window, attempt->offset, 8));
		CHECK_PATTERN(in.data, 8, 0);
	}
	POST(fi_inject_write(node->ep, in.data, 8, PEER, offer.readable.address, offer.readable.key));
	await_error(node, NULL, ANY_ERROR);
	read_for_a_while(offer.readable);
	command(END);
}

TEST(a_closed_region_is_never_read)
{
	start();
	read_for_a_while(offer.both);
	char order = CLOSE;
	tell(child, &order, 1);
	UNTIL(read_at(offer.both, 0, 4096))
	CHECK_PATTERN(in.data, 4096, OLD);
	hear(child, &(long){ 0 }, sizeof(long));
	for (int i = 0; i < 200; i++) {
		CHECK(read_at(offer.both, 0, 4096));
		CHECK_PATTERN(in.data, 4096, 0);
	}
	command(END);
}

/* A thread that looked now and then would go to sleep again each time. */
TEST(an_idle_target_comes_to_rest)
{
	start();
	read_for_a_while(offer.both);
	long before;
	UNTIL((before = command(COUNT_SWITCHES), usleep(300000), command(COUNT_SWITCHES) - before <= 2));
	command(END);
}

enum { LONG_SEND = 24 << 20 };

static void sender(struct process parent)
{
	struct node *node = node_open(OPTIONS(.caps = FI_TAGGED));
	struct buffer out = buffer_new(node, LONG_SEND, OLD);
	introduce(node, parent);
	POST(fi_tinject(node->ep, NULL, 0, PEER, 0));
	meet(parent);
	for (size_t size = LONG_SEND; size; size /= 16)
		OK(fi_tsend(node->ep, out.data, size, out.desc, PEER, 1, CTX(1)));
	tell(parent, "", 1);
	compute(parent);
}

TEST(sends_leave_for_receives_that_come_later)
{
	node = node_open(OPTIONS(.caps = FI_TAGGED));
	child = process_start(sender);
	introduce(node, child);
	POST(fi_trecv(node->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 0, 0, CTX(1)));
	await(node, CTX(1));
	meet(child);
	hear(child, &(char){ 0 }, 1);
	progress_for(0.1);
	for (size_t size = LONG_SEND; size; size /= 16) {
		in = buffer_new(node, size, 0);
		POST(fi_trecv(node->ep, in.data, size, in.desc, FI_ADDR_UNSPEC, 1, 0, CTX(1)));
		CHECK_EQ(await(node, CTX(1)).len, size);
		CHECK_PATTERN(in.data, size, OLD);
	}
	command(END);
}

enum { STEPS = 100, SENDS_A_STEP = 3 };
static size_t step_size;
static bool ends_with_inject;

/* Its last step is shorter than those before have led the library to expect. */
static void stepper(struct process parent)
{
	struct node *node = node_open(OPTIONS(.caps = FI_TAGGED));
	struct buffer out = buffer_new(node, step_size, OLD);
	introduce(node, parent);
	for (int step = 0; step < STEPS; step++) {
		for (int i = 0; i < SENDS_A_STEP; i++)
			POST(fi_tsend(node->ep, out.data, step_size, out.desc, PEER, 0, CTX(1)));
		for (int i = 0; i < SENDS_A_STEP; i++)
			await(node, CTX(1));
	}
	if (ends_with_inject) {
		POST(fi_tinject(node->ep, out.data, step_size, PEER, 0));
		_exit(0);
	}
	POST(fi_tsend(node->ep, out.data, step_size, out.desc, PEER, 0, CTX(1)));
	compute(parent);
}

static void receive_steps(size_t size, bool injects)
{
	step_size = size, ends_with_inject = injects;
	child = process_start(stepper);
	node = node_open(OPTIONS(.caps = FI_TAGGED));
	introduce(node, child);
	in = buffer_new(node, size, 0);
	for (int i = 0; i <= STEPS * SENDS_A_STEP; i++) {
		POST(fi_trecv(node->ep, in.data, size, in.desc, FI_ADDR_UNSPEC, 0, 0, CTX(1)));
		CHECK_EQ(await(node, CTX(1)).len, size);
		CHECK_PATTERN(in.data, size, OLD);
	}
	if (!injects)
		tell(child, "", 1);
	process_join(child);
	node_close(node);
}

TEST_ON(a_batch_that_ends_early_still_leaves, "tcp")
{
	receive_steps(8, false);
	receive_steps(200, false);
	receive_steps(20 * KIB, false);
	receive_steps(64 * KIB, false);
	receive_steps(128 * KIB, false);
	receive_steps(8, true);
}

enum { INJECTED = 4096, BATCH = 16, BATCHES = 1024 };

static void injector(struct process parent)
{
	struct node *node = node_open(OPTIONS(.caps = FI_TAGGED));
	char message[INJECTED] = { 0 };
	size_t before = 0;
	introduce(node, parent);
	for (int i = 0; i < BATCH * BATCHES; i++) {
		POST(fi_tinject(node->ep, message, INJECTED, PEER, 0));
		if (i % BATCH == BATCH - 1)
			compute(parent);
		if (i == BATCH)
			before = resident_bytes();
	}
	CHECK(resident_bytes() < before + 6 * MIB);
}

TEST_ON(a_sender_that_only_injects_keeps_few_copies, "tcp")
{
	node = node_open(OPTIONS(.caps = FI_TAGGED));
	child = process_start(injector);
	introduce(node, child);
	in = buffer_new(node, INJECTED, 0);
	for (int i = 0; i < BATCH * BATCHES; i++) {
		POST(fi_trecv(node->ep, in.data, INJECTED, in.desc, FI_ADDR_UNSPEC, 0, 0, CTX(1)));
		await(node, CTX(1));
		if (i % BATCH == BATCH - 1)
			tell(child, "", 1);
	}
	process_join(child);
}

enum { FITFUL_SENDS = 600, LONGEST_PAUSE_NS = 6000 };

static size_t fitful_size(int i) { return 65537 + i * 7919 % 500000; }

/* Pauses for about as long as its receiver waits to see whether it polls, and never polls after its last
 * send. */
static void fitful_sender(struct process parent)
{
	struct node *node = node_open(OPTIONS(.caps = FI_TAGGED));
	struct buffer out = buffer_new(node, SIZE, 0);
	introduce(node, parent);
	for (int i = 0; i <= FITFUL_SENDS; i++) {
		fill_pattern(out.data, fitful_size(i), i + 1);
		POST(fi_tsend(node->ep, out.data, fitful_size(i), out.desc, PEER, i, CTX(1)));
		for (double end = now() + i * 61 % LONGEST_PAUSE_NS * 1e-9; now() < end;)
			;
		if (i < FITFUL_SENDS)
			await(node, CTX(1));
	}
	tell(parent, "", 1);
	compute(parent);
}

TEST_ON(long_messages_arrive_from_a_sender_that_pauses_or_is_stopped, OVER_SHM)
{
	node = node_open(OPTIONS(.caps = FI_TAGGED));
	child = process_start(fitful_sender);
	introduce(node, child);
	in = buffer_new(node, SIZE, 0);
	for (int i = 0; i <= FITFUL_SENDS; i++) {
		if (i == FITFUL_SENDS) {
			hear(child, &(char){ 0 }, 1);
			freeze(child);
		}
		POST(fi_trecv(node->ep, in.data, SIZE, in.desc, FI_ADDR_UNSPEC, i, 0, CTX(1)));
		CHECK_EQ(await(node, CTX(1)).len, fitful_size(i));
		CHECK_PATTERN(in.data, fitful_size(i), i + 1);
	}
	OK(kill(child.pid, SIGCONT));
	command(END);
}
