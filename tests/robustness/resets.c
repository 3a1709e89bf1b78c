/* Between two live endpoints, each operation takes effect once and in order, whatever resets. */
#include "common.h"

enum { ROUNDS = 3000, WINDOW = 16, LARGEST = 300000 };

static bool peer_resets_too;

static size_t size_of(int round)
{
	return round % 97 ? (size_t[]){ 8, 100, 5000, 1, 20000 }[round % 5] : LARGEST;
}

static void receive_in_order(struct process parent)
{
	struct node *node = node_open(OPTIONS(0));
	struct buffer in = buffer_new(node, LARGEST, 0), tally = buffer_new(node, 8, 0);
	struct window windows[] = {
		buffer_expose(node, tally, FI_REMOTE_READ | FI_REMOTE_WRITE),
		buffer_expose(node, buffer_new(node, WINDOW * (LARGEST + 8), 0),
			      FI_REMOTE_READ | FI_REMOTE_WRITE),
	};
	introduce(node, parent);
	tell(parent, windows, sizeof windows);
	for (int round = 0; round < ROUNDS; round++) {
		POST(fi_trecv(node->ep, in.data, LARGEST, NULL, PEER, 0, ~0ull, CTX(1)));
		struct completion got = await(node, CTX(1));
		CHECK_EQ(got.tag, round);
		CHECK_EQ(got.len, size_of(round));
		CHECK_PATTERN_AT(in.data, got.len, SEED, round % 256);
		if (peer_resets_too && round % 131 == 0)
			reset_connections();
	}
	meet(parent);
	CHECK_QUIET(node);
	CHECK_EQ(*(uint64_t *)tally.data, ROUNDS);
}

static void work_through_resets(void)
{
	static char back[WINDOW][LARGEST];
	static uint64_t one = 1, fetched[WINDOW];
	struct process child = process_start(receive_in_order);
	struct node *node = node_open(OPTIONS(.order = FI_ORDER_RAW | FI_ORDER_WAW));
	struct buffer out = buffer_new(node, LARGEST + 512, SEED);
	struct window windows[2], *tally = windows, *slate = windows + 1;
	int resets = 0;
	introduce(node, child);
	hear(child, windows, sizeof windows);
	for (int round = 0; round < ROUNDS + WINDOW; round++) {
		int slot = round % WINDOW, before = round - WINDOW;
		if (before >= 0) {
			note("round %d", before);
			for (int i = 0; i < 3 + (size_of(before) > 100); i++)
				await(node, back[slot]);
			CHECK_EQ(fetched[slot], before);
			CHECK_PATTERN_AT(back[slot], 8, SEED, before % 256);
		}
		if (round >= ROUNDS)
			continue;
		char *data = out.data + round % 256;
		size_t size = size_of(round);
		uint64_t place = slate->address + slot * (LARGEST + 8);
		POST(size > 100 ? fi_tsend(node->ep, data, size, NULL, PEER, round, back[slot])
				: fi_tinject(node->ep, data, size, PEER, round));
		POST(fi_write(node->ep, data, size + 8, NULL, PEER, place, slate->key, back[slot]));
		POST(fi_read(node->ep, back[slot], 8, NULL, PEER, place, slate->key, back[slot]));
		POST(fi_fetch_atomic(node->ep, &one, 1, NULL, &fetched[slot], NULL, PEER, tally->address,
				     tally->key, FI_UINT64, FI_SUM, back[slot]));
		if (round % 53 == 52)
			resets += reset_connections();
	}
	CHECK(resets > 10);
	meet(child);
	CHECK_QUIET(node);
	process_join(child);
}

TEST_ON(seen_by_both_ends, "tcp")
{
	peer_resets_too = true;
	work_through_resets();
}

TEST_ON(seen_by_one_end, "tcp")
{
	NEED_PRIVATE_NETWORK();
	shell("nft 'table inet hush { chain leaving { type filter hook output priority 0; tcp flags & rst != "
	      "0 drop; }; }'");
	work_through_resets();
}

enum { STEPS = 400, SENDS_A_STEP = 2 };
static const size_t step_sizes[] = { 20000, 64 * KIB, 128 * KIB };

static void receive_steps(struct process parent)
{
	struct node *node = node_open(OPTIONS(0));
	struct buffer in = buffer_new(node, LARGEST, 0);
	introduce(node, parent);
	EACH(size, step_sizes)
		for (int count = 0; count < STEPS * SENDS_A_STEP; count++) {
			POST(fi_trecv(node->ep, in.data, LARGEST, NULL, PEER, 0, ~0ull, CTX(1)));
			struct completion got = await(node, CTX(1));
			CHECK(got.tag == count && got.len == *size);
			CHECK_PATTERN(in.data, got.len, SEED + count);
			if (count % 61 == 60)
				reset_connections();
		}
	meet(parent);
	CHECK_QUIET(node);
}

/* Each buffer is written over as soon as its send has completed, so what is sent again must be a copy. */
TEST_ON(after_long_sends_have_completed, "tcp")
{
	struct process child = process_start(receive_steps);
	struct node *node = node_open(OPTIONS(0));
	struct buffer out = buffer_new(node, SENDS_A_STEP * LARGEST, 0);
	introduce(node, child);
	EACH(size, step_sizes)
		for (int first = 0; first < STEPS * SENDS_A_STEP; first += SENDS_A_STEP) {
			for (int i = 0; i < SENDS_A_STEP; i++)
				fill_pattern(out.data + i * LARGEST, *size, SEED + first + i);
			for (int i = 0; i < SENDS_A_STEP; i++)
				POST(fi_tsend(node->ep, out.data + i * LARGEST, *size, NULL, PEER, first + i,
					      CTX(1)));
			for (int i = 0; i < SENDS_A_STEP; i++)
				await(node, CTX(1));
		}
	meet(child);
	CHECK_QUIET(node);
	process_join(child);
}

static void inject_and_compute(struct process parent)
{
	struct node *node = node_open(OPTIONS(0));
	introduce(node, parent);
	POST(try_send(node, PEER, NULL, 0, 0, CTX(1), FI_DELIVERY_COMPLETE));
	await(node, CTX(1));
	meet(parent);
	for (int tag = 1; tag <= 100; tag++)
		POST(fi_tinject(node->ep, &tag, sizeof tag, PEER, tag));
	node->paused = true;
	meet(parent);
	meet(parent);
}

TEST_ON(while_the_sender_computes, "tcp")
{
	struct process child = process_start(inject_and_compute);
	struct node *node = node_open(OPTIONS(0));
	int number;
	introduce(node, child);
	POST(fi_trecv(node->ep, NULL, 0, NULL, PEER, 0, 0, CTX(1)));
	await(node, CTX(1));
	node->paused = true;
	meet(child);
	meet(child);
	CHECK(reset_connections());
	node->paused = false;
	for (int tag = 1; tag <= 100; tag++) {
		POST(fi_trecv(node->ep, &number, sizeof number, NULL, PEER, 0, ~0ull, CTX(1)));
		CHECK_EQ(await(node, CTX(1)).tag, tag);
	}
	meet(child);
	process_join(child);
}
