/* Reads, writes and atomics that the adapter carries out, with no work at the target. */
#include "common.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#define BOTH_WAYS (FI_REMOTE_READ | FI_REMOTE_WRITE)
#define KEYED                                                                                                \
	OPTIONS(.mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY,                               \
		.order = FI_ORDER_WAW | FI_ORDER_RAW | FI_ORDER_SAW)

/* Some releases of Soft-RoCE take no more than PORT_LIMIT in one request. */
enum { LONG = 64 << 10, PORT_LIMIT = 8 << 20, LONGEST = 16 << 20 };

/* A connected pair, and eight words that b exposes. */
struct scene {
	struct node *a, *b;
	volatile uint64_t *words;
	struct window window;
};

static struct scene set_scene(void)
{
	watch_requests = true;
	struct pair p = pair_open(KEYED);
	struct buffer words = buffer_new(p.b, 64, 0);
	pair_connect(p);
	return (struct scene){ p.a, p.b, (uint64_t *)words.data, buffer_expose(p.b, words, BOTH_WAYS) };
}

static void put(struct scene s, int word, const uint64_t *value, void *context)
{
	POST(fi_write(s.a->ep, value, 8, NULL, PEER, 8 * word, s.window.key, context));
}

static void get(struct scene s, int word, uint64_t *value, void *context)
{
	POST(fi_read(s.a->ep, value, 8, NULL, PEER, 8 * word, s.window.key, context));
}

static const uint64_t one = 1, two = 2;

/* Fetches too, if there is an `old`. */
static void add_one(struct scene s, int word, uint64_t *old, void *context)
{
	if (old)
		POST(fi_fetch_atomic(s.a->ep, &one, 1, NULL, old, NULL, PEER, 8 * word, s.window.key,
				     FI_UINT64, FI_SUM, context));
	else
		POST(fi_atomic(s.a->ep, &one, 1, NULL, PEER, 8 * word, s.window.key, FI_UINT64, FI_SUM,
			       context));
}

static void be_stopped(struct process parent)
{
	struct node *node = node_open(KEYED);
	struct buffer memory = buffer_new(node, LONGEST + 16, 1);
	introduce(node, parent);
	POST(fi_recv(node->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
	await(node, NULL);
	struct window window = buffer_expose(node, memory, BOTH_WAYS);
	*(uint64_t *)memory.data = 40;
	tell(parent, &window, sizeof window);
	meet(parent);
	CHECK_EQ(*(uint64_t *)memory.data, 7);
	CHECK_PATTERN(memory.data + 11, LONGEST, 2);
}

TEST(a_stopped_target_is_served_with_one_request_each)
{
	const size_t sizes[] = { 8, 100, 4096, 8192, 8193, LONG, MIB, LONGEST };
	struct process target = process_start(be_stopped);
	watch_requests = true;
	struct node *node = node_open(KEYED);
	struct buffer out = buffer_new(node, LONGEST, 2), in = buffer_new(node, LONGEST, 0);
	fi_addr_t to = introduce(node, target);
	struct window w;
	int status;
	POST(fi_inject(node->ep, NULL, 0, to));
	hear(target, &w, sizeof w);
	OK(kill(target.pid, SIGSTOP));
	CHECK(waitpid(target.pid, &status, WUNTRACED) == target.pid && WIFSTOPPED(status));

	EACH(size, sizes) {
		note("%zu bytes", *size);
		long writes = requests_posted(WRITES), reads = requests_posted(READS);
		POST(fi_write(node->ep, out.data, *size, NULL, to, w.address + 11, w.key, CTX(1)));
		POST(fi_read(node->ep, in.data, *size, NULL, to, w.address + 11, w.key, CTX(2)));
		await(node, CTX(1));
		await(node, CTX(2));
		CHECK_PATTERN(in.data, *size, 2);
		CHECK(requests_posted(WRITES) - writes <= 1 + (*size > PORT_LIMIT));
		CHECK(requests_posted(READS) - reads <= 1 + (*size > PORT_LIMIT));
	}
	uint64_t old[3], start = 30, expected = 32, seven = 7;
	POST(fi_inject_write(node->ep, &start, 8, to, w.address, w.key));
	POST(fi_fetch_atomic(node->ep, &two, 1, NULL, &old[0], NULL, to, w.address, w.key, FI_UINT64, FI_SUM,
			     CTX(3)));
	for (int i = 1; i < 3; i++)
		POST(fi_compare_atomic(node->ep, &seven, 1, NULL, &expected, NULL, &old[i], NULL, to,
				       w.address, w.key, FI_INT64, FI_CSWAP, CTX(3)));
	for (int i = 0; i < 3; i++)
		await(node, CTX(3));
	CHECK(old[0] == 30 && old[1] == 32 && old[2] == 7);
	CHECK_EQ(requests_posted(ATOMICS), 3);
	OK(kill(target.pid, SIGCONT));
	meet(target);
	process_join(target);
}

static void write_at_random(void)
{
	enum { SIZE = 1 << 30, WRITE_COUNT = 10000, WINDOW = 50, STRAY = 16 };
	watch_requests = true;
	struct pair p = pair_open(KEYED);
	char *memory = map_private(SIZE, 0);
	struct buffer out = buffer_new(p.a, LONG, 1);
	/* Only for speed. */
	madvise(memory, SIZE, MADV_HUGEPAGE);
	pair_connect(p);
	long before = calls_made(REG_MR);
	struct window w = buffer_expose(p.b, (struct buffer){ memory, SIZE }, FI_REMOTE_WRITE);
	void *descriptor = fi_mr_desc(buffer_expose(p.a, out, FI_WRITE).mr);
	CHECK_EQ(calls_made(REG_MR), before + 2);

	long others = requests_posted(OTHERS);
	size_t offset = 0, size = 0;
	for (int i = 1; i <= WRITE_COUNT; i++) {
		offset = random() % (SIZE - LONG), size = i % WINDOW ? 8 + i % 3 * 250 : LONG;
		POST(fi_write(p.a->ep, out.data, size, descriptor, PEER, w.address + offset, w.key, NULL));
		for (int left = i % WINDOW ? 0 : WINDOW; left; left--)
			await(p.a, NULL);
	}
	CHECK_PATTERN(memory + offset, size, 1);
	CHECK_EQ(calls_made(REG_MR), before + 2);
	CHECK_EQ(requests_posted(WRITES), WRITE_COUNT);
	/* The frames that made the connection are acknowledged some time later. */
	CHECK(requests_posted(READS) == 0 && requests_posted(OTHERS) - others <= STRAY);
	node_close_all();
	check_no_leak();
}

TEST(a_region_is_registered_once) { write_at_random(); }

TEST(a_region_is_registered_once_with_no_cache)
{
	setenv("FI_MR_CACHE_MAX_COUNT", "0", 1);
	write_at_random();
}

TEST(a_refusal_fails_only_that_operation)
{
	struct scene s = set_scene();
	/* Another domain's, on the same device. */
	uint64_t foreign = buffer_expose(s.a, (struct buffer){ (char *)s.words, 64 }, BOTH_WAYS).key;
	uint64_t key = s.window.key, old[2], round = 0;
	uint64_t wrong_keys[] = { key ^ 1, key ^ 1ull << 35, key ^ 1ull << 50, key ^ 1ull << 60, foreign };
	EACH(wrong, wrong_keys) {
		note("key %td", wrong - wrong_keys);
		long writes = requests_posted(WRITES);
		add_one(s, 0, &old[0], CTX(1));
		POST(fi_write(s.a->ep, &two, 8, NULL, PEER, 16, *wrong, CTX(2)));
		add_one(s, 0, &old[1], CTX(3));
		put(s, 1, &round, CTX(4));
		exchange_size((struct pair){ s.a, s.b }, 8);
		CHECK_EQ(s.words[1], round);
		await(s.a, CTX(1));
		await_error(s.a, CTX(2), FI_EACCES);
		await(s.a, CTX(3));
		await(s.a, CTX(4));
		CHECK(requests_posted(WRITES) > writes);
		CHECK(old[0] == 2 * round && old[1] == 2 * round + 1);
		round++;
	}
	for (int word = 2; word < 8; word++)
		CHECK_EQ(s.words[word], 0);
}

TEST(a_write_in_parts_that_overruns_changes_nothing)
{
	enum { SIZE = PORT_LIMIT + 4096 };
	struct scene s = set_scene();
	struct buffer out = buffer_new(s.a, SIZE, 1), remote = buffer_new(s.b, SIZE, 2);
	struct window w = buffer_expose(s.b, remote, BOTH_WAYS);
	POST(fi_write(s.a->ep, out.data, SIZE, NULL, PEER, w.address + 1, w.key, CTX(1)));
	await_error(s.a, CTX(1), FI_EACCES);
	CHECK(requests_posted(WRITES));
	CHECK_PATTERN(remote.data, SIZE, 2);
}

TEST(the_adapters_key_ends_with_its_region)
{
	struct scene s = set_scene();
	put(s, 0, &one, NULL);
	await(s.a, NULL);
	long alive = objects_alive(REG_MR);
	window_close(s.b, s.window);
	CHECK_EQ(objects_alive(REG_MR), alive - 1);
	put(s, 0, &two, NULL);
	await_error(s.a, NULL, FI_EACCES);
	CHECK(requests_posted(WRITES) == 2 && s.words[0] == 1);
}

/* An adapter has them unasked. */
static void use_memory_windows(void) { setenv("SELVEDGE_VERBS_WINDOWS", "1", 1); }

TEST(the_adapters_key_ends_with_its_transfer)
{
	use_memory_windows();
	struct scene s = set_scene();
	char *secret = map_private(LONG, 0), *out = map_private(LONG, 0), *in = map_private(LONG, 0);
	exchange(s.a, PEER, secret, s.b, in, LONG, 1);
	long pairs = calls_made(CREATE_QP);
	CHECK(first_read.key);
	/* The sender's adapter refuses the old key, and the message then comes as frames. */
	misdirected_read = first_read;
	exchange(s.a, PEER, out, s.b, in, LONG, 2);
	CHECK(!misdirected_read.key && calls_made(CREATE_QP) > pairs);
}

/* One that has had requests of many packets and of none, which both ends must count alike. */
static struct scene set_used_scene(void)
{
	use_memory_windows();
	struct scene s = set_scene();
	struct buffer out = buffer_new(s.a, LONG + 1, 1);
	struct window w = buffer_expose(s.b, buffer_new(s.b, LONG + 1, 0), BOTH_WAYS);
	exchange_size((struct pair){ s.a, s.b }, 5000);
	exchange_size((struct pair){ s.a, s.b }, LONG + 1);
	POST(fi_write(s.a->ep, out.data, LONG + 1, NULL, PEER, w.address, w.key, NULL));
	await(s.a, NULL);
	return s;
}

TEST(what_a_broken_queue_pair_never_sent_goes_again_in_order)
{
	struct scene s = set_used_scene();
	struct buffer out = buffer_new(s.a, LONG, 1), remote = buffer_new(s.b, LONG, 0);
	struct window w = buffer_expose(s.b, remote, BOTH_WAYS);
	uint64_t old, seen;
	wire = MUTE;
	put(s, 0, &two, CTX(1));
	add_one(s, 0, &old, CTX(1));
	POST(fi_write(s.a->ep, out.data, LONG, NULL, PEER, w.address, w.key, CTX(1)));
	POST(fi_inject(s.a->ep, NULL, 0, PEER));
	CHECK(requests_posted(WRITES) == 3 && requests_posted(ATOMICS) == 1 && s.words[0] == 0);
	wire = CUT;
	get(s, 0, &seen, CTX(1));
	POST(fi_recv(s.b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
	await(s.b, NULL);
	CHECK_PATTERN(remote.data, LONG, 1);
	for (int i = 0; i < 4; i++)
		await(s.a, CTX(1));
	CHECK(old == 2 && seen == 3 && s.words[0] == 3);
}

/* The target sees four operations and acts on one, but their answers are lost. Each that fetches nothing is
 * to end with `error`. */
static void lose_the_answers(int error)
{
	struct scene s = set_used_scene();
	uint64_t old, seen = 0;
	s.words[3] = 9;
	completions = HELD;
	get(s, 3, &seen, CTX(1));
	add_one(s, 1, &old, CTX(2));
	add_one(s, 2, NULL, CTX(3));
	put(s, 0, &one, CTX(4));
	UNTIL(s.words[0] == 1);
	s.words[0] = 0;
	long pairs = calls_made(CREATE_QP);
	completions = LOST;
	await(s.a, CTX(1));
	await_error(s.a, CTX(2), FI_ECONNRESET);
	await_error(s.a, CTX(3), error);
	await_error(s.a, CTX(4), error);
	exchange_size((struct pair){ s.a, s.b }, 8);
	CHECK(calls_made(CREATE_QP) > pairs);
	CHECK(seen == 9 && s.words[0] == 0 && s.words[1] == 1 && s.words[2] == 1);
}

TEST(what_took_effect_is_not_done_again) { lose_the_answers(0); }

TEST(what_may_have_taken_effect_is_reported)
{
	make_fail(QUERY_QP, 0, FOR_EVER, 0);
	lose_the_answers(FI_ECONNRESET);
}

/* Soft-RoCE's atomics, like most adapters', do not exclude the processor's. */
TEST(other_atomics_on_the_same_integers_go_through_the_adapter)
{
	struct scene s = set_scene();
	uint64_t operands[] = { 6, 6 }, old[2];
	s.words[0] = 3, s.words[1] = 10;
	POST(fi_fetch_atomic(s.a->ep, operands, 2, NULL, old, NULL, PEER, 0, s.window.key, FI_UINT64, FI_SUM,
			     NULL));
	POST(fi_atomic(s.a->ep, operands, 1, NULL, PEER, 0, s.window.key, FI_UINT64, FI_BXOR, NULL));
	await(s.a, NULL);
	await(s.a, NULL);
	CHECK(old[0] == 3 && old[1] == 10 && s.words[0] == (9 ^ 6) && s.words[1] == 16);
	CHECK_EQ(requests_posted(ATOMICS), 3);
}

TEST(an_access_does_not_overtake_a_frame)
{
	struct scene s = set_scene();
	uint64_t seen;
	POST(fi_inject_writedata(s.a->ep, &one, 8, 5, PEER, 0, s.window.key));
	put(s, 0, &two, CTX(1));
	get(s, 0, &seen, CTX(2));
	CHECK_EQ(await(s.b, NULL).data, 5);
	await(s.a, CTX(1));
	await(s.a, CTX(2));
	CHECK(seen == 2 && s.words[0] == 2);
}

TEST(closing_delivers_injects_and_ends_the_rest)
{
	struct scene s = set_scene();
	uint64_t seen;
	get(s, 0, &seen, NULL);
	for (uint64_t i = 1; i <= 100; i++)
		POST(fi_inject_write(s.a->ep, &i, 8, PEER, 8, s.window.key));
	get(s, 0, &seen, NULL);
	node_close(s.a);
	CHECK(s.words[1] == 100 && requests_posted(WRITES) == 100);
	node_close_all();
	check_no_leak();
}

TEST(a_counter_that_is_bound_late_misses_nothing)
{
	struct scene s = set_scene();
	struct fid_cntr *counter;
	OK(fi_cntr_open(s.b->domain, &(struct fi_cntr_attr){ 0 }, &counter, NULL));
	OK(fi_mr_bind(s.window.mr, &counter->fid, FI_REMOTE_WRITE));
	for (int i = 0; i < 3; i++) {
		put(s, i, &one, NULL);
		await(s.a, NULL);
	}
	CHECK(fi_cntr_read(counter) == 3 && requests_posted(WRITES) == 1);
	window_close(s.b, s.window);
	OK(fi_close(&counter->fid));
}

TEST(a_region_over_the_lock_limit_is_reached_by_frames)
{
	become_nobody(5 * MIB);
	struct scene s = set_scene();
	struct buffer remote = buffer_new(s.b, 4 * MIB, 0);
	s.window = buffer_expose(s.b, remote, BOTH_WAYS);
	put(s, 1, &two, NULL);
	await(s.a, NULL);
	CHECK(((uint64_t *)remote.data)[1] == 2 && requests_posted(WRITES) == 0);
}
