/* Every threading level, and threads that share an endpoint or keep their own. */
#include "common.h"

#include <pthread.h>
#include <stdatomic.h>

enum { THREADS = 3, ROUNDS = 100 };

static void run_threads(void *(*body)(void *))
{
	pthread_t threads[THREADS];
	for (int i = 0; i < THREADS; i++)
		CHECK_EQ(pthread_create(&threads[i], NULL, body, CTX(i)), 0);
	EACH(thread, threads)
		CHECK_EQ(pthread_join(*thread, NULL), 0);
}

/* MPICH aborts unless it reads back the level that it asked for. */
TEST(every_level_is_granted)
{
	for (enum fi_threading level = FI_THREAD_SAFE; level <= FI_THREAD_ENDPOINT; level++) {
		struct pair p = pair_open(OPTIONS(.threading = level));
		CHECK_EQ(p.a->info->domain_attr->threading, level);
		pair_connect(p);
	}
}

static void *own_pair(void *index)
{
	struct pair p = pair_open(OPTIONS(0));
	struct buffer out = buffer_new(p.a, 20000, 1 + (uintptr_t)index), in = buffer_new(p.b, 20000, 0);
	for (int i = 0; i < ROUNDS; i++) {
		receive_tagged(p.b, in, i, CTX(1));
		send_tagged(p.a, part_of(out, i, 150 * i), PEER, i, CTX(1));
		await(p.a, CTX(1));
		CHECK_PATTERN_AT(in.data, await(p.b, CTX(1)).len, 1 + (uintptr_t)index, i);
	}
	node_close_all();
	return NULL;
}

TEST(each_with_its_own_endpoints) { run_threads(own_pair); }

static _Alignas(8) uint16_t sums[1001];

static void *add_to_all(void *unused)
{
	struct pair p = pair_open(OPTIONS(0));
	struct fid_mr *mr;
	OK(fi_mr_reg(p.b->domain, sums, sizeof sums, FI_REMOTE_WRITE, 0, 7, 0, &mr, NULL));
	uint16_t ones[COUNT(sums)];
	EACH(one, ones)
		*one = 1;
	for (int i = 0; i < 10 * ROUNDS; i++) {
		POST(fi_atomic(p.a->ep, ones, COUNT(ones), NULL, PEER, 0, fi_mr_key(mr), FI_UINT16, FI_SUM,
			       CTX(1)));
		await(p.a, CTX(1));
	}
	OK(fi_close(&mr->fid));
	node_close_all();
	return NULL;
}

TEST_ON(long_atomics_by_separate_domains_lose_no_update, "shm,tcp")
{
	run_threads(add_to_all);
	EACH(sum, sums)
		CHECK_EQ(*sum, THREADS * 10 * ROUNDS);
}

static struct pair shared;
static struct buffer outs[THREADS], ins[THREADS];
static uint64_t total;

/* Any thread may read any thread's completion, so a context is a count of what is outstanding. */
static void reap(void)
{
	struct fi_cq_tagged_entry entries[4];
	struct fid_cq *queues[] = { shared.a->cq, shared.b->cq };
	EACH(cq, queues) {
		ssize_t count = fi_cq_read(*cq, entries, 4);
		CHECK(count > 0 || count == -FI_EAGAIN);
		while (count-- > 0)
			CHECK(atomic_fetch_sub((atomic_int *)entries[count].op_context, 1) > 0);
	}
}

static void *shared_pair(void *argument)
{
	uintptr_t index = (uintptr_t)argument;
	struct buffer out = outs[index], in = ins[index];
	uint64_t one = 1, old;
	for (int i = 0; i < ROUNDS; i++) {
		size_t size = few_sizes[i % 10 ? i % 3 : 3];
		atomic_int outstanding = 3;
		POST((reap(),
		      fi_tsend(shared.a->ep, out.data + i, size, out.desc, PEER, index, &outstanding)));
		POST((reap(), fi_trecv(shared.b->ep, in.data, size, in.desc, PEER, index, 0, &outstanding)));
		POST((reap(),
		      fi_fetch_atomic(index % 2 ? shared.a->ep : shared.b->ep, &one, 1, NULL, &old, NULL,
				      index % 2 ? PEER : SELF, 0, 1, FI_UINT64, FI_SUM, &outstanding)));
		UNTIL(!outstanding)
		reap();
		CHECK_PATTERN_AT(in.data, size, index + 1, i);
	}
	return NULL;
}

TEST(all_on_one_endpoint)
{
	struct fid_mr *mr;
	shared = pair_open(OPTIONS(.threading = FI_THREAD_SAFE));
	OK(fi_mr_reg(shared.b->domain, &total, 8, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 1, 0, &mr, NULL));
	for (int i = 0; i < THREADS; i++) {
		outs[i] = buffer_new(shared.a, few_sizes[3] + ROUNDS, i + 1);
		ins[i] = buffer_new(shared.b, few_sizes[3], 0);
	}
	run_threads(shared_pair);
	CHECK_EQ(total, THREADS * ROUNDS);
	OK(fi_close(&mr->fid));
}
