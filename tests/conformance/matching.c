/* Which receive gets which message: tags, sources, peek, claim, discard and cancel. */
#include "common.h"

static const struct buffer nothing;

/* A receiver, and two senders that it knows as 0 and 1. */
struct trio {
	struct node *receiver, *sender[2];
};

static struct trio trio_open(void)
{
	struct options options = OPTIONS(.caps = FI_MSG | FI_TAGGED | FI_DIRECTED_RECV | FI_SOURCE);
	struct trio t = { node_open(options), { node_open(options), node_open(options) } };
	for (int i = 0; i < 2; i++) {
		CHECK_EQ(node_insert(t.receiver, node_name(t.sender[i])), i);
		CHECK_EQ(node_insert(t.sender[i], node_name(t.receiver)), PEER);
	}
	return t;
}

/* Returns when the message waits at the receiver. */
static void deliver(struct trio t, int sender, uint64_t tag, uint64_t data)
{
	POST(fi_tinjectdata(t.sender[sender]->ep, NULL, 0, data, PEER, tag));
	flush(t.sender[sender], PEER, t.receiver);
}

static void post(struct trio t, fi_addr_t from, uint64_t tag, uint64_t ignore, int context)
{
	POST(fi_trecv(t.receiver->ep, NULL, 0, NULL, from, tag, ignore, CTX(context)));
}

TEST(every_tag_bit_counts)
{
	struct trio t = trio_open();
	for (int bit = 0; bit < 64; bit++)
		post(t, FI_ADDR_UNSPEC, 1ull << bit, 0, bit + 1);
	for (int bit = 63; bit >= 0; bit--)
		deliver(t, 0, 1ull << bit, bit);
	for (int bit = 0; bit < 64; bit++)
		CHECK_EQ(await(t.receiver, CTX(bit + 1)).data, bit);
}

TEST(tagged_and_untagged_stay_apart)
{
	struct trio t = trio_open();
	POST(fi_injectdata(t.sender[0]->ep, NULL, 0, 1, PEER));
	deliver(t, 0, 0, 2);
	post(t, FI_ADDR_UNSPEC, 0, ~0ull, 2);
	CHECK_EQ(await(t.receiver, CTX(2)).data, 2);
	POST(fi_recv(t.receiver->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, CTX(1)));
	CHECK_EQ(await(t.receiver, CTX(1)).data, 1);
}

TEST(directed_untagged)
{
	struct trio t = trio_open();
	POST(fi_recv(t.receiver->ep, NULL, 0, NULL, 1, CTX(1)));
	POST(fi_injectdata(t.sender[0]->ep, NULL, 0, 10, PEER));
	flush(t.sender[0], PEER, t.receiver);
	CHECK_EQ(backlog_size(t.receiver), 0);
	POST(fi_injectdata(t.sender[1]->ep, NULL, 0, 11, PEER));
	CHECK_EQ(await(t.receiver, CTX(1)).data, 11);
	POST(fi_recv(t.receiver->ep, NULL, 0, NULL, 0, CTX(2)));
	CHECK_EQ(await(t.receiver, CTX(2)).data, 10);
}

TEST(source_is_ignored_without_the_capability)
{
	struct pair p = pair_open(OPTIONS(.caps = FI_TAGGED));
	POST(fi_trecv(p.b->ep, NULL, 0, NULL, SELF, 1, 0, CTX(1)));
	POST(fi_tinject(p.a->ep, NULL, 0, PEER, 1));
	await(p.b, CTX(1));
}

TEST(unexpected_keep_arrival_order_across_peers)
{
	struct trio t = trio_open();
	const int senders[] = { 1, 0, 0, 1, 1, 0, 1, 0 };
	for (int i = 0; i < COUNT(senders); i++)
		deliver(t, senders[i], 5, i);
	for (int i = 0; i < COUNT(senders); i++) {
		OK(receive_with(t.receiver, nothing, FI_ADDR_UNSPEC, 5, CTX(1), FI_PEEK));
		CHECK_EQ(await(t.receiver, CTX(1)).data, i);
		post(t, FI_ADDR_UNSPEC, 5, 0, 2);
		struct completion got = await(t.receiver, CTX(2));
		CHECK_EQ(got.data, i);
		CHECK_EQ(got.source, senders[i]);
	}
}

struct entry {
	fi_addr_t source;
	uint64_t tag, ignore;
	int number;
};

static bool fits(struct entry receive, struct entry message)
{
	return (receive.source == FI_ADDR_UNSPEC || receive.source == message.source) &&
	       !((receive.tag ^ message.tag) & ~receive.ignore);
}

/* Random receives and messages, beside two plain lists that are searched from the front. */
TEST(agrees_with_a_list)
{
	enum { STEPS = 600 };
	static struct entry lists[2][STEPS];
	const uint64_t masks[] = { 0, 0, 1, 6, 7 };
	int lengths[2] = { 0 };
	unsigned seed = 1;
	struct trio t = trio_open();
	for (int step = 1; step <= STEPS; step++) {
		note("step %d", step);
		bool is_message = rand_r(&seed) % 10 < (step / 100 % 2 ? 8 : 2);
		struct entry new = { rand_r(&seed) % (is_message ? 2 : 3), rand_r(&seed) % 8,
				     masks[rand_r(&seed) % 5], step };
		if (new.source == 2)
			new.source = FI_ADDR_UNSPEC;
		if (is_message)
			deliver(t, new.source, new.tag, step);
		else
			post(t, new.source, new.tag, new.ignore, step);

		struct entry *old = lists[!is_message], *end = old + lengths[!is_message];
		while (old < end && !(is_message ? fits(*old, new) : fits(new, *old)))
			old++;
		if (old == end) {
			lists[is_message][lengths[is_message]++] = new;
			continue;
		}
		struct entry message = is_message ? new : *old, receive = is_message ? *old : new;
		struct completion got = await(t.receiver, ANY_CONTEXT);
		CHECK_EQ(got.context, receive.number);
		CHECK(got.data == message.number && got.tag == message.tag && got.source == message.source);
		memmove(old, old + 1, (end - old - 1) * sizeof *old);
		lengths[!is_message]--;
	}
	CHECK_QUIET(t.receiver);
}

/* They are all there to be read at once, and two of them are awaited. */
TEST(a_run_of_unexpected_messages_passes_over_no_receive)
{
	enum { COUNT = 24, TAGGED = 9, UNTAGGED = 17 };
	struct pair p = pair_open(OPTIONS(0));
	struct buffer out = buffer_new(p.a, COUNT + 8, 1), in = buffer_new(p.b, 8 * COUNT, 0);
	for (int round = 0; round < 3; round++) {
		note("round %d", round);
		fill_pattern(in.data, 8 * COUNT, 0);
		POST(fi_trecv(p.b->ep, in.data + 8 * TAGGED, 8, NULL, FI_ADDR_UNSPEC, 7, 0, CTX(1)));
		POST(fi_recv(p.b->ep, in.data + 8 * UNTAGGED, 8, NULL, FI_ADDR_UNSPEC, CTX(1)));
		for (int i = 0; i < COUNT; i++)
			POST(i == UNTAGGED
				     ? fi_inject(p.a->ep, out.data + i, 8, PEER)
				     : fi_tinject(p.a->ep, out.data + i, 8, PEER, i == TAGGED ? 7 : i < 6));
		await(p.b, CTX(1));
		await(p.b, CTX(1));
		for (int i = 0; i < COUNT; i++) {
			if (i != TAGGED && i != UNTAGGED) {
				POST(fi_trecv(p.b->ep, in.data + 8 * i, 8, NULL, FI_ADDR_UNSPEC, 0, 1,
					      CTX(2)));
				CHECK_EQ(await(p.b, CTX(2)).tag, i < 6);
			}
			CHECK_PATTERN_AT(in.data + 8 * i, 8, 1, i);
		}
	}
	CHECK_QUIET(p.b);
}

/* Every read here has a result of its own, which lets an unexpected message stay where it is for a while. */
TEST_ON(a_message_behind_an_unexpected_one_reaches_a_busy_receiver, "selvedge,shm,tcp")
{
	enum { BACKLOG = 3000, EARLY = 1, STRAY, URGENT };
	struct pair p = pair_open(OPTIONS(.caps = FI_TAGGED));
	for (int i = 0; i < BACKLOG; i++)
		POST(fi_tinject(p.a->ep, NULL, 0, PEER, EARLY));
	flush(p.a, PEER, p.b);
	receive_tagged(p.b, nothing, URGENT, CTX(URGENT));
	p.b->paused = true;
	POST(fi_tinject(p.a->ep, NULL, 0, PEER, STRAY));
	send_tagged(p.a, nothing, PEER, URGENT, CTX(URGENT));
	await(p.a, CTX(URGENT));
	for (int i = 0; i < BACKLOG; i++) {
		struct fi_cq_tagged_entry entries[4];
		receive_tagged(p.b, nothing, EARLY, CTX(EARLY));
		for (ssize_t count = OK(fi_cq_read(p.b->cq, entries, COUNT(entries))); count--;)
			if (entries[count].op_context == CTX(URGENT))
				return;
	}
	FAIL("it waited for the whole backlog");
}

TEST(sender_is_inserted_after_its_message)
{
	struct options options = OPTIONS(.caps = FI_TAGGED | FI_DIRECTED_RECV | FI_SOURCE);
	struct node *a = node_open(options), *b = node_open(options);
	node_insert(a, node_name(b));
	POST(fi_tinject(a->ep, NULL, 0, PEER, 1));
	POST(fi_tinject(a->ep, NULL, 0, PEER, 2));
	OK(receive_with(b, nothing, FI_ADDR_UNSPEC, 2, CTX(2), 0));
	CHECK_EQ(await(b, CTX(2)).source, FI_ADDR_NOTAVAIL);
	fi_addr_t sender = node_insert(b, node_name(a));
	OK(receive_with(b, nothing, sender, 1, CTX(1), 0));
	CHECK_EQ(await(b, CTX(1)).source, sender);
}

TEST(peek_describes_and_leaves)
{
	struct pair p = pair_open(OPTIONS(0));
	EACH(size, few_sizes) {
		struct buffer out = buffer_new(p.a, *size, 1), in = buffer_new(p.b, *size, 0);
		OK(receive_with(p.b, nothing, FI_ADDR_UNSPEC, 7, CTX(1), FI_PEEK));
		await_error(p.b, CTX(1), FI_ENOMSG);
		OK(send_with(p.a, out, 7, CTX(1), FI_REMOTE_CQ_DATA));
		flush(p.a, PEER, p.b);
		OK(receive_with(p.b, nothing, SELF, 7, CTX(1), FI_PEEK));
		await_error(p.b, CTX(1), FI_ENOMSG);
		for (int again = 0; again < 2; again++) {
			OK(receive_with(p.b, nothing, PEER, 7, CTX(2), FI_PEEK));
			struct completion got = await(p.b, CTX(2));
			CHECK(got.len == *size && got.tag == 7 && got.data == 0xda7a);
			CHECK(got.flags & FI_REMOTE_CQ_DATA);
		}
		receive_tagged(p.b, in, 7, CTX(3));
		await(p.b, CTX(3));
		await(p.a, CTX(1));
		CHECK_PATTERN(in.data, *size, 1);
	}
}

/* Open MPI passes address 0 with FI_CLAIM, whoever the sender is. */
TEST(claim_goes_by_context_alone)
{
	struct trio t = trio_open();
	EACH(size, few_sizes) {
		struct fi_context claims[2];
		for (int i = 0; i < 2; i++)
			send_tagged(t.sender[1], buffer_new(t.sender[1], *size, i + 1), PEER, 7, CTX(i + 1));
		flush(t.sender[1], PEER, t.receiver);
		for (int i = 0; i < 2; i++) {
			OK(receive_with(t.receiver, nothing, FI_ADDR_UNSPEC, 7, &claims[i],
					FI_PEEK | FI_CLAIM));
			CHECK_EQ(await(t.receiver, &claims[i]).len, *size);
		}
		OK(receive_with(t.receiver, nothing, FI_ADDR_UNSPEC, 7, CTX(9), FI_PEEK));
		await_error(t.receiver, CTX(9), FI_ENOMSG);
		for (int i = 1; i >= 0; i--) {
			struct buffer in = buffer_new(t.receiver, *size, 0);
			OK(receive_with(t.receiver, in, 0, 0, &claims[i], FI_CLAIM));
			struct completion got = await(t.receiver, &claims[i]);
			CHECK(got.len == *size && got.tag == 7);
			CHECK_PATTERN(in.data, *size, i + 1);
		}
		await(t.sender[1], CTX(1));
		await(t.sender[1], CTX(2));
	}
}

TEST(discard)
{
	struct pair p = pair_open(OPTIONS(0));
	EACH(size, few_sizes) {
		struct fi_context claim;
		for (int i = 1; i <= 3; i++)
			send_tagged(p.a, buffer_new(p.a, *size, i), PEER, 7, CTX(i));
		flush(p.a, PEER, p.b);
		OK(receive_with(p.b, nothing, PEER, 7, &claim, FI_PEEK | FI_DISCARD));
		await(p.b, &claim);
		OK(receive_with(p.b, nothing, PEER, 7, &claim, FI_PEEK | FI_CLAIM));
		await(p.b, &claim);
		OK(receive_with(p.b, nothing, PEER, 7, &claim, FI_CLAIM | FI_DISCARD));
		await(p.b, &claim);
		struct buffer in = buffer_new(p.b, *size, 0);
		receive_tagged(p.b, in, 7, CTX(1));
		await(p.b, CTX(1));
		CHECK_PATTERN(in.data, *size, 3);
		for (int i = 1; i <= 3; i++)
			await(p.a, CTX(i));
	}
}

TEST(cancel)
{
	struct trio t = trio_open();
	for (int i = 1; i <= 3; i++)
		post(t, FI_ADDR_UNSPEC, 4, 0, i);
	POST(fi_recv(t.receiver->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, CTX(4)));
	OK(fi_cancel(&t.receiver->ep->fid, CTX(2)));
	OK(fi_cancel(&t.receiver->ep->fid, CTX(4)));
	CHECK_EQ(await_error(t.receiver, CTX(2), FI_ECANCELED).flags, FI_TAGGED | FI_RECV);
	CHECK_EQ(await_error(t.receiver, CTX(4), FI_ECANCELED).flags, FI_MSG | FI_RECV);
	deliver(t, 0, 4, 1);
	deliver(t, 0, 4, 3);
	CHECK_EQ(await(t.receiver, CTX(1)).data, 1);
	CHECK_EQ(await(t.receiver, CTX(3)).data, 3);

	/* Too late, and never posted: fi_endpoint(3) wants no entry for either. */
	for (int context = 1; context <= 9; context += 8) {
		ssize_t result = fi_cancel(&t.receiver->ep->fid, CTX(context));
		CHECK(result == 0 || result == -FI_ENOENT);
	}
	CHECK_QUIET(t.receiver);
}

/* MPICH carries a rank's accumulates on its own window this way, and mpi4py's mutex counts on the order. */
TEST_ON(a_message_to_oneself_precedes_a_later_one_from_a_peer, "tcp")
{
	struct pair p = pair_open(OPTIONS(0));
	pair_connect(p);
	for (int round = 0; round < 20; round++) {
		note("round %d", round);
		for (int i = 0; i < 3; i++)
			POST(fi_trecv(p.a->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 0, ~0ull, CTX(1)));
		POST(fi_tinject(p.a->ep, NULL, 0, SELF, 0));
		POST(fi_tinject(p.a->ep, NULL, 0, SELF, 1));
		POST(fi_tinject(p.b->ep, NULL, 0, PEER, 2));
		for (int i = 0; i < 3; i++) {
			uint64_t tag = await(p.a, CTX(1)).tag;
			/* The first round makes the connection. */
			CHECK(!round || tag == (uint64_t)i);
		}
	}
}
