/* What a short message, read or write costs. `guest` runs this under callgrind, and divides the count by
 * ROUNDS. */
#include "common.h"

#include <valgrind/callgrind.h>

enum { WARM_UP = 3000, ROUNDS = 1000 };

/* Soft-RoCE delivers a message to oneself before the first poll, so no waiting is counted. */
static inline __attribute__((always_inline)) void rounds(struct node *node, fi_addr_t self, int count,
							 bool injects)
{
	struct fid_ep *ep = node->ep;
	struct fid_cq *cq = node->cq;
	struct fi_cq_msg_entry entries[2];
	for (uint64_t out = count, in = 0; out; out--) {
		CHECK(!fi_recv(ep, &in, 8, NULL, FI_ADDR_UNSPEC, &in));
		CHECK(!(injects ? fi_inject(ep, &out, 8, self) : fi_send(ep, &out, 8, NULL, self, &out)));
		for (ssize_t left = 2 - injects, got; (got = fi_cq_read(cq, entries, 2)) != left;
		     left -= got > 0 ? got : 0)
			CHECK(got > 0 || got == -FI_EAGAIN);
		CHECK(in == out);
	}
}

__attribute__((optimize("O2"))) static void sends(struct node *node, fi_addr_t self, int count)
{
	rounds(node, self, count, false);
}

__attribute__((optimize("O2"))) static void injects(struct node *node, fi_addr_t self, int count)
{
	rounds(node, self, count, true);
}

static void count(void (*messages)(struct node *, fi_addr_t, int))
{
	struct node *node = node_open(PLAIN(.format = FI_CQ_FORMAT_MSG));
	fi_addr_t self = node_insert(node, node_name(node));
	char out[8], in[8];
	exchange(node, self, out, node, in, 8, 1);
	/* The message did go through the device. */
	CHECK(calls_made(MODIFY_QP));
	messages(node, self, WARM_UP);
	CALLGRIND_START_INSTRUMENTATION;
	messages(node, self, ROUNDS);
	CALLGRIND_STOP_INSTRUMENTATION;
}

TEST(inject) { count(injects); }
TEST(send) { count(sends); }

/* It answers these before the first poll too. */
__attribute__((optimize("O2"))) static void accesses(struct node *node, fi_addr_t self, struct window w,
						     void *descriptor, uint64_t *word, int count, bool writes)
{
	struct fid_ep *ep = node->ep;
	struct fid_cq *cq = node->cq;
	struct fi_cq_msg_entry entry;
	for (ssize_t got; count; count--) {
		CHECK(!(writes ? fi_write(ep, word, 8, descriptor, self, w.address, w.key, word)
			       : fi_read(ep, word, 8, descriptor, self, w.address, w.key, word)));
		while ((got = fi_cq_read(cq, &entry, 1)) != 1)
			CHECK(got == -FI_EAGAIN);
	}
}

/* libfabric's own verbs provider can run it too. */
static void count_accesses(bool writes)
{
	struct node *node = node_open(
		OPTIONS(.caps = FI_MSG | FI_RMA, .format = FI_CQ_FORMAT_MSG,
			.mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY));
	fi_addr_t self = node_insert(node, node_name(node));
	struct buffer near = buffer_new(node, 8, 1), far = buffer_new(node, 8, 2);
	struct window w = buffer_expose(node, far, FI_REMOTE_READ | FI_REMOTE_WRITE);
	void *descriptor = fi_mr_desc(buffer_expose(node, near, FI_READ | FI_WRITE).mr);
	POST(fi_write(node->ep, near.data, 1, descriptor, self, w.address, w.key, NULL));
	await(node, NULL);
	fill_pattern(far.data, 8, 2);
	accesses(node, self, w, descriptor, (uint64_t *)near.data, WARM_UP, writes);
	CALLGRIND_START_INSTRUMENTATION;
	accesses(node, self, w, descriptor, (uint64_t *)near.data, ROUNDS, writes);
	CALLGRIND_STOP_INSTRUMENTATION;
	CHECK_PATTERN(writes ? far.data : near.data, 8, writes ? 1 : 2);
}

TEST(read) { count_accesses(false); }
TEST(write) { count_accesses(true); }
