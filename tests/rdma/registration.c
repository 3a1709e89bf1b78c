/* The registration cache: never stale, never stuck, within its bounds, and free when it hits. */
#include "common.h"

#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>

enum { THREADS = 4, ROUNDS = 20, ROOM = 512 << 10, LONG = 64 << 10 };

/* Puts other pages behind a buffer, if it can at the same address. */
static char *replace(char *buffer, unsigned way)
{
	switch (way % 4) {
	case 0:
		OK(munmap(buffer, ROOM));
		buffer = mmap(buffer, ROOM, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		break;
	case 1:
		buffer = mmap(buffer, ROOM, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED,
			      -1, 0);
		break;
	case 2:
		buffer = mremap(map_private(ROOM, 0), ROOM, ROOM, MREMAP_MAYMOVE | MREMAP_FIXED, buffer);
		break;
	default:
		OK(madvise(buffer, ROOM, MADV_DONTNEED));
	}
	CHECK(buffer != MAP_FAILED);
	return buffer;
}

static void write_remotely(struct pair p, char *out, char *in, size_t size, unsigned seed)
{
	struct window window = buffer_expose(p.b, (struct buffer){ in, size }, FI_REMOTE_WRITE);
	struct fi_rma_iov far = { window.address, size, window.key };
	struct fi_msg_rma message = { &(struct iovec){ out, size }, NULL, 1, PEER, &far, 1, out };
	fill_pattern(out, size, seed);
	POST(fi_writemsg(p.a->ep, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE));
	await(p.a, out);
	CHECK_PATTERN(in, size, seed);
	window_close(p.b, window);
}

static void *churn(void *number)
{
	struct pair p = pair_open(PLAIN());
	char *out = map_private(ROOM, 0), *in = map_private(ROOM, 0);
	for (unsigned round = 0, seed = (uintptr_t)number * 1000 + 1; round < ROUNDS; round++, seed += 4) {
		size_t size = (ROOM - 100) >> round % 5, offset = round % 3 * 50;
		exchange(p.a, PEER, out + offset, p.b, in, size, seed);
		out = replace(out, round);
		in = replace(in, round + (uintptr_t)number);
		exchange(p.a, PEER, out + offset, p.b, in, size, seed + 1);
		char *heap = malloc(size);
		write_remotely(p, round % 2 ? heap : out, round % 2 ? in : heap, size, seed + 2);
		free(heap);
	}
	node_close_all();
	return NULL;
}

static void churn_in_threads(void)
{
	pthread_t threads[THREADS];
	/* Freed memory goes back to the kernel at once, by each of the allocator's three ways. */
	mallopt(M_MMAP_THRESHOLD, 200 << 10);
	mallopt(M_TRIM_THRESHOLD, 0);
	mallopt(M_TOP_PAD, 0);
	EACH(thread, threads)
		CHECK(!pthread_create(thread, NULL, churn, CTX(thread - threads)));
	churn(CTX(THREADS));
	EACH(thread, threads)
		CHECK(!pthread_join(*thread, NULL));
	CHECK(calls_made(REG_MR) > THREADS * ROUNDS);
}

TEST(threads_replace_their_pages) { with_protection(UNPROTECTED, churn_in_threads); }

TEST(threads_replace_their_pages_with_fork_protection) { with_protection(BY_IBV_VARIABLE, churn_in_threads); }

/* Sends from and to each of `count` buffers twice, and returns the registrations that the second round made.
 */
static long registrations_when_repeated(struct pair p, int count)
{
	char *out = map_private(count * LONG, 0), *in = map_private(count * LONG, 0);
	long before = 0;
	for (int round = 0; round < 2; round++) {
		before = calls_made(REG_MR);
		for (int i = 0; i < count; i++)
			exchange(p.a, PEER, out + i * LONG, p.b, in + i * LONG, LONG, round + 1);
		CHECK(round || calls_made(REG_MR) > before);
	}
	return calls_made(REG_MR) - before;
}

TEST(a_hit_calls_no_device) { CHECK_EQ(registrations_when_repeated(pair_open(PLAIN()), 8), 0); }

TEST(a_user_without_privilege_has_a_cache)
{
	become_nobody(8 * MIB);
	CHECK_EQ(registrations_when_repeated(pair_open(PLAIN()), 8), 0);
}

static void check_bound(const char *variable, const char *value, long most_kept)
{
	setenv(variable, value, 1);
	struct pair p = pair_open(PLAIN());
	pair_connect(p);
	long pools = objects_alive(REG_MR);
	CHECK_EQ(registrations_when_repeated(p, 8), 16);
	UNTIL(objects_alive(REG_MR) - pools == most_kept);
}

TEST(count_is_bounded) { check_bound("FI_MR_CACHE_MAX_COUNT", "3", 3); }

TEST(size_is_bounded) { check_bound("FI_MR_CACHE_MAX_SIZE", "300000", 4); }

TEST(cache_can_be_disabled) { check_bound("FI_MR_CACHE_MONITOR", "disabled", 0); }

TEST(pages_replaced_through_a_file_are_not_stale)
{
	struct pair p = pair_open(PLAIN());
	int file = OK(memfd_create("shared", 0));
	OK(ftruncate(file, 2 * LONG));
	char *shared = mmap(NULL, 2 * LONG, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	for (unsigned seed = 1; seed < 4; seed++) {
		exchange(p.a, PEER, shared, p.b, shared + LONG, LONG, seed);
		OK(fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 2 * LONG));
	}
}

TEST(read_only_memory_can_be_sent)
{
	struct pair p = pair_open(PLAIN());
	char *out = map_private(LONG, 0), *in = malloc(LONG);
	fill_pattern(out, LONG, 1);
	OK(mprotect(out, LONG, PROT_READ));
	POST(fi_recv(p.b->ep, in, LONG, NULL, FI_ADDR_UNSPEC, in));
	POST(fi_send(p.a->ep, out, LONG, NULL, PEER, out));
	await(p.a, out);
	await(p.b, in);
	CHECK_PATTERN(in, LONG, 1);
}

TEST(freed_memory_does_not_stay_pinned)
{
	struct pair p = pair_open(PLAIN());
	pair_connect(p);
	long pools = objects_alive(REG_MR);
	char *both = map_private(2 * LONG, 0);
	exchange(p.a, PEER, both, p.b, both + LONG, LONG, 1);
	CHECK(objects_alive(REG_MR) > pools);
	OK(munmap(both, 2 * LONG));
	UNTIL(objects_alive(REG_MR) == pools);
}

TEST(a_buffer_over_the_lock_limit_is_copied)
{
	become_nobody(5 * MIB);
	exchange_size(pair_open(PLAIN()), 2 * MIB);
}

TEST_ON(a_low_lock_limit_is_explained, "verbs;ofi_rxm")
{
	char log[4096] = "";
	struct node *node;
	become_nobody(64 * KIB);
	int capture = OK(memfd_create("log", 0)), console = OK(dup(2));
	OK(dup2(capture, 2));
	int result = node_try_open(PLAIN(), &node);
	OK(dup2(console, 2));
	FAILS(result, FI_ENOMEM);
	OK(pread(capture, log, sizeof log - 1, 0));
	note("%s", log);
	CHECK(strstr(log, "`ulimit -l` is 64 KiB") && strstr(log, "needs at least 2048 KiB"));
	check_no_leak();
}
