/* What a short message costs. `guest` runs this under callgrind, and divides the count by ROUNDS. */
#include "common.h"

#include <valgrind/callgrind.h>

enum { WARM_UP = 1200, ROUNDS = 1000 };

/* Soft-RoCE delivers a message to oneself before the first poll, so no waiting is counted. */
__attribute__((optimize("O2"))) static void rounds(struct node *node, fi_addr_t self, int count, bool injects)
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

static void count(bool injects)
{
	struct node *node = node_open(PLAIN(.format = FI_CQ_FORMAT_MSG));
	fi_addr_t self = node_insert(node, node_name(node));
	char out[8], in[8];
	exchange(node, self, out, node, in, 8, 1);
	/* The message did go through the device. */
	CHECK(calls_made(MODIFY_QP));
	rounds(node, self, WARM_UP, injects);
	CALLGRIND_START_INSTRUMENTATION;
	rounds(node, self, ROUNDS, injects);
	CALLGRIND_STOP_INSTRUMENTATION;
}

TEST(inject) { count(true); }
TEST(send) { count(false); }
