/* What was accepted arrives, in the promised order, or the program is told. */
#include "common.h"

#include <signal.h>
#include <sys/wait.h>

static size_t size;
static int count;
static enum { EXITS, CLOSES } ending;
static bool injects, talks_back;

static void send_and_leave(struct process parent)
{
	struct node *node = node_open(OPTIONS(0));
	struct buffer out = buffer_new(node, size, SEED);
	introduce(node, parent);
	if (talks_back) {
		POST(fi_trecv(node->ep, NULL, 0, NULL, PEER, SINK, 0, CTX(1)));
		await(node, CTX(1));
		progress_for(0.01);
	}
	for (int tag = 0; tag < count; tag++) {
		POST(injects ? fi_tinject(node->ep, out.data, size, PEER, tag)
			     : fi_tsend(node->ep, out.data, size, NULL, PEER, tag, CTX(1)));
	}
	for (int tag = 0; tag < count && !injects; tag++)
		await(node, CTX(1));
	if (ending == EXITS)
		_exit(0);
}

/* With no poll, so that a send may be the first to find the child gone. */
static void talk_until_it_ends(struct node *node, struct process child)
{
	siginfo_t ended = { 0 };
	POST(fi_tinject(node->ep, NULL, 0, PEER, SINK));
	for (double deadline = now() + patience; !ended.si_pid; CHECK(now() < deadline)) {
		OK(waitid(P_PID, child.pid, &ended, WEXITED | WNOHANG | WNOWAIT));
		fi_tinject(node->ep, NULL, 0, PEER, NEVER_RECEIVED);
		for (double next = now() + 20e-6; now() < next;)
			continue;
	}
}

/* No receive is posted until the sender has gone. */
static void outlive_the_sender(void)
{
	struct process child = process_start(send_and_leave);
	struct node *node = node_open(OPTIONS(0));
	struct buffer in = buffer_new(node, size, 0);
	introduce(node, child);
	if (talks_back)
		talk_until_it_ends(node, child);
	process_join(child);
	for (int tag = 0; tag < count; tag++) {
		note("message %d of %d, of %zu bytes", tag, count, size);
		POST(fi_trecv(node->ep, in.data, size, NULL, FI_ADDR_UNSPEC, 0, ~0ull, CTX(1)));
		CHECK_EQ(await(node, CTX(1)).tag, tag);
		CHECK_PATTERN(in.data, size, SEED);
	}
	(talks_back ? node_abandon : node_close)(node);
}

TEST(completed_sends_outlive_their_sender)
{
	for (size = 1, count = 500; size <= 4 * KIB; size *= 64)
		outlive_the_sender();
}

TEST(and_one_that_is_still_being_sent_to)
{
	talks_back = true;
	for (int round = 0; round < 9; round++) {
		size = (size_t[]){ 8, 3000, 16 * KIB }[round % 3], count = 4 << round / 3;
		outlive_the_sender();
	}
}

TEST_ON(a_long_send_that_fits_in_shared_memory_needs_no_receive, OVER_SHM)
{
	setenv("SELVEDGE_SHM_DIRECT", "never", 1);
	size = 128 * KIB, count = 1;
	outlive_the_sender();
}

TEST(first_injects_outlive_their_sender)
{
	injects = true;
	for (size = 1, count = 4; size <= 4 * KIB; size *= 64)
		outlive_the_sender();
}

TEST(closing_delivers_every_inject)
{
	injects = true, ending = CLOSES, size = 4 * KIB, count = 18000;
	outlive_the_sender();
}

TEST(an_inject_to_nobody_is_reported)
{
	struct node *gone = node_open(OPTIONS(0)), *node = node_open(OPTIONS(0));
	fi_addr_t address = node_insert(node, node_name(gone));
	node_close(gone);
	capture_log();
	CHECK(RETRY(fi_tinject(node->ep, NULL, 0, address, SINK)) < 0);
	CHECK_QUIET(node);
}

static void ask_for_fences(struct fi_info *hints) { hints->caps |= FI_FENCE; }

TEST(a_fence_waits_for_a_long_send)
{
	struct pair p = pair_open(OPTIONS(.adjust = ask_for_fences));
	struct buffer out = buffer_new(p.a, 8 * MIB, SEED), in = buffer_new(p.b, 8 * MIB, 0);
	POST(fi_trecv(p.b->ep, NULL, 0, NULL, PEER, 2, 0, CTX(2)));
	POST(fi_tsend(p.a->ep, out.data, out.size, NULL, PEER, 1, CTX(1)));
	POST(try_send(p.a, PEER, NULL, 0, 2, CTX(2), FI_FENCE));
	CHECK_QUIET(p.b);
	POST(fi_trecv(p.b->ep, in.data, in.size, NULL, PEER, 1, 0, CTX(1)));
	await(p.b, CTX(2));
	CHECK_PATTERN(in.data, in.size, SEED);
}

TEST(overlapping_writes_land_in_order)
{
	const size_t sizes[] = { 4 * MIB, 3 * MIB, 40000, 2 * MIB, 100, MIB, 8 };
	struct pair p = pair_open(OPTIONS(.order = FI_ORDER_WAW));
	struct buffer slate = buffer_new(p.b, 4 * MIB, 0);
	struct window w = buffer_expose(p.b, slate, FI_REMOTE_WRITE);
	char *expected = calloc(1, slate.size);
	EACH(len, sizes) {
		struct buffer out = buffer_new(p.a, *len, 1 + len - sizes);
		memcpy(expected, out.data, *len);
		POST(fi_write(p.a->ep, out.data, *len, NULL, PEER, w.address, w.key, CTX(1)));
	}
	EACH(len, sizes)
		await(p.a, CTX(1));
	CHECK(!memcmp(slate.data, expected, slate.size));
	free(expected);
}

static void ask_for_two_contexts(struct fi_info *hints) { hints->ep_attr->tx_ctx_cnt = 2; }

TEST(closing_a_context_leaves_the_others_alone)
{
	struct node *node = node_open(OPTIONS(0));
	struct server server = server_start(node, OPTIONS(0), NULL);
	struct fi_info *hints = hints_for(OPTIONS(.adjust = ask_for_two_contexts)), *info;
	struct fid_ep *scalable, *contexts[2];
	OK(fi_getinfo(API_VERSION, local_address, NULL, FI_SOURCE, hints, &info));
	OK(fi_scalable_ep(node->domain, info, &scalable, NULL));
	OK(fi_scalable_ep_bind(scalable, &node->av->fid, 0));
	EACH(context, contexts) {
		OK(fi_tx_context(scalable, context - contexts, NULL, context, NULL));
		OK(fi_ep_bind(*context, &node->cq->fid, FI_TRANSMIT));
		OK(fi_enable(*context));
	}
	OK(fi_enable(scalable));
	struct buffer out = buffer_new(node, SERVED, SEED), taken_back = buffer_new(node, SERVED, SEED);
	POST(fi_tsend(contexts[0], out.data, 8, NULL, server.address, SINK, CTX(1)));
	await(node, CTX(1));
	freeze(server.process);
	for (int i = 0; i < 8; i++) {
		POST(fi_tsend(contexts[0], out.data, SERVED >> i, NULL, server.address, SINK, CTX(1)));
		POST(fi_tsend(contexts[1], taken_back.data, SERVED, NULL, server.address, SINK, CTX(2)));
	}
	OK(fi_close(&contexts[1]->fid));
	/* The server checks every message that it is given. */
	fill_pattern(taken_back.data, SERVED, SEED + 1);
	OK(kill(server.process.pid, SIGCONT));
	for (int i = 0; i < 8; i++)
		await(node, CTX(1));
	server_exercise(node, server);
	OK(fi_close(&contexts[0]->fid));
	OK(fi_close(&scalable->fid));
	server_stop(server);
	fi_freeinfo(hints);
	fi_freeinfo(info);
}
