/* Pools use huge pages when there are some, and a failure at any step of making one leaves nothing behind. */
#include "common.h"

#include <sys/mman.h>

enum { RESERVED = 128, HUGE = 2 << 20 };

static long free_huge_pages(void) { return number_in("/proc/meminfo", "HugePages_Free:"); }

static void reserve(int pages)
{
	FILE *file = fopen("/proc/sys/vm/nr_hugepages", "w");
	CHECK(file && fprintf(file, "%d\n", pages) > 0 && !fclose(file));
}

static void work(void)
{
	struct pair p = pair_open(PLAIN());
	exchange_size(p, 5000);
	exchange_size(p, 200000);
}

static void with_and_without_protection(void (*body)(void))
{
	with_protection(UNPROTECTED, body);
	with_protection(BY_IBV_VARIABLE, body);
}

static void work_on_huge_pages(void)
{
	long before = free_huge_pages();
	work();
	CHECK(free_huge_pages() < before);
	node_close_all();
	CHECK_EQ(free_huge_pages(), before);
}

TEST(reserved) { with_and_without_protection(work_on_huge_pages); }

static void work_with_one_left(void)
{
	map_private((free_huge_pages() - 1) * HUGE, MAP_HUGETLB);
	work();
	work();
}

TEST(used_up) { with_and_without_protection(work_with_one_left); }

TEST(absent)
{
	reserve(0);
	with_and_without_protection(work);
	reserve(RESERVED);
}

static void use_slices(void)
{
	struct pair p = pair_open(PLAIN());
	pair_connect(p);
	char *page = map_private(2 * HUGE, MAP_HUGETLB);
	struct buffer out = { page + 12345, 100000 }, in = { page + HUGE - 777, 100000 };
	CHECK(buffer_expose(p.b, in, FI_REMOTE_WRITE).mr);
	long before = objects_alive(REG_MR);
	exchange(p.a, PEER, out.data, p.b, in.data, out.size, 1);
	/* They were registered, not copied. */
	CHECK(objects_alive(REG_MR) > before);
	OK(madvise(page, 2 * HUGE, MADV_DONTNEED));
	exchange(p.a, PEER, out.data, p.b, in.data, out.size, 2);
}

TEST(a_slice_of_the_programs_own) { with_and_without_protection(use_slices); }

static void fail_each_step_of_opening(void)
{
	node_close(node_open(PLAIN()));
	long huge = free_huge_pages(), descriptors = open_descriptors();
	for (enum call call = 0; call <= REG_MR; call++)
		for (int skip = 0, reached = true; reached; skip++) {
			struct node *node;
			note("%s fails after %d calls", call_names[call], skip);
			make_fail(call, skip, FOR_EVER, 0);
			int result = node_try_open(PLAIN(), &node);
			stop_failing();
			reached = calls_failed(call);
			CHECK(reached ? result < 0 : !result && skip);
			node_close_all();
			check_no_leak();
			CHECK_EQ(free_huge_pages(), huge);
			CHECK_EQ(open_descriptors(), descriptors);
		}
	note("only the huge page cannot be registered");
	make_fail(REG_MR, 0, 1, 2);
	struct pair p = pair_open(PLAIN());
	stop_failing();
	CHECK_EQ(free_huge_pages(), huge);
	exchange_size(p, 5000);
}

TEST_ON(opening_fails_cleanly_at_each_step, "verbs;ofi_rxm")
{
	with_and_without_protection(fail_each_step_of_opening);
}

/* Sends more at once than a new pool has room for, with this many registrations failing. */
static void outgrow_the_pool(int failures)
{
	enum { PEERS = 8, MESSAGES = 14, SIZE = 300 };
	struct node *sender = node_open(PLAIN()), *peers[PEERS];
	struct buffer out = buffer_new(sender, SIZE, 3), in = buffer_new(sender, SIZE, 0);
	EACH(peer, peers) {
		*peer = node_open(PLAIN());
		exchange(sender, node_insert(sender, node_name(*peer)), out.data, *peer, in.data, SIZE, 3);
	}
	long before = calls_made(REG_MR);
	make_fail(REG_MR, 0, failures, 0);
	/* The service thread may free slots in the middle of a burst. */
	for (int bursts = 0; calls_made(REG_MR) == before; bursts++) {
		CHECK(bursts < 50);
		for (int i = 0; i < PEERS * MESSAGES; i++)
			POST(fi_send(sender->ep, out.data, SIZE, NULL, i % PEERS, NULL));
		for (int i = 0; i < PEERS * MESSAGES; i++) {
			fill_pattern(in.data, SIZE, 0);
			POST(fi_recv(peers[i % PEERS]->ep, in.data, SIZE, NULL, FI_ADDR_UNSPEC, NULL));
			await(peers[i % PEERS], NULL);
			await(sender, NULL);
			CHECK_PATTERN(in.data, SIZE, 3);
		}
	}
	stop_failing();
	node_close_all();
	check_no_leak();
}

TEST(growth_fails_cleanly_at_each_step)
{
	long huge = free_huge_pages();
	static const int failures[] = { 0, 1, 2, FOR_EVER };
	EACH(count, failures) {
		note("%d registrations fail", *count);
		outgrow_the_pool(*count);
		CHECK_EQ(free_huge_pages(), huge);
	}
}
