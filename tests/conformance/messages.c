/* fi_msg(3) and fi_tagged(3): every way to send and receive, apart from matching. */
#include "common.h"

enum { GUARD = 64 };

/* Sends each size to an odd offset in a buffer that is too large, and checks the bytes around it. */
static void every_size(bool tagged, bool posted_first, fi_addr_t to)
{
	struct pair p = pair_open(OPTIONS(0));
	struct node *target = to == SELF ? p.a : p.b;
	uint64_t kind = tagged ? FI_TAGGED : FI_MSG;
	EACH(size, sizes) {
		note("%zu bytes", *size);
		struct buffer out = buffer_new(p.a, *size, 1), in = buffer_new(target, *size + 3 + GUARD, 2);
		for (int step = 0; step < 2; step++) {
			if (step != posted_first)
				POST(tagged ? fi_trecv(target->ep, in.data + 3, *size + GUARD, in.desc,
						       FI_ADDR_UNSPEC, 9, 0, CTX(1))
					    : fi_recv(target->ep, in.data + 3, *size + GUARD, in.desc,
						      FI_ADDR_UNSPEC, CTX(1)));
			else
				POST(tagged ? fi_tsend(p.a->ep, out.data, *size, out.desc, to, 9, CTX(2))
					    : fi_send(p.a->ep, out.data, *size, out.desc, to, CTX(2)));
			if (!step && !posted_first)
				flush(p.a, to, target);
		}
		struct completion got = await(target, CTX(1));
		CHECK_EQ(got.len, *size);
		CHECK_EQ(got.flags, kind | FI_RECV);
		CHECK(!tagged || got.tag == 9);
		CHECK_EQ(await(p.a, CTX(2)).flags, kind | FI_SEND);
		CHECK_PATTERN(in.data, 3, 2);
		CHECK_PATTERN(in.data + 3, *size, 1);
		CHECK_PATTERN_AT(in.data + 3 + *size, GUARD, 2, 3 + *size);
	}
	CHECK_QUIET(p.a);
	CHECK_QUIET(p.b);
}

TEST(untagged_expected) { every_size(false, true, PEER); }
TEST(untagged_unexpected) { every_size(false, false, PEER); }
TEST(tagged_expected) { every_size(true, true, PEER); }
TEST(tagged_unexpected) { every_size(true, false, PEER); }
TEST(to_self_expected) { every_size(true, true, SELF); }
TEST(to_self_unexpected) { every_size(false, false, SELF); }

TEST(huge)
{
	struct pair p = pair_open(OPTIONS(0));
	struct buffer out = buffer_new(p.a, 17 * MIB + 5, 1), in = buffer_new(p.b, out.size, 0);
	receive_tagged(p.b, in, 1, CTX(1));
	send_tagged(p.a, out, PEER, 1, CTX(2));
	CHECK_EQ(await(p.b, CTX(1)).len, out.size);
	await(p.a, CTX(2));
	CHECK_PATTERN(in.data, in.size, 1);
}

TEST(inject_frees_the_buffer_at_once)
{
	struct pair p = pair_open(OPTIONS(0));
	size_t limit = p.a->info->tx_attr->inject_size, lengths[] = { 0, 1, 40, limit / 2, limit };
	struct buffer model = buffer_new(p.a, limit, 5);
	char out[limit + 1];
	EACH(size, lengths)
		for (int form = 0; form < 4; form++) {
			note("%zu bytes, form %d", *size, form);
			bool tagged = form & 1, with_data = form & 2;
			memory->load(out, model.data, limit);
			POST(form == 0   ? fi_inject(p.a->ep, out, *size, PEER)
			     : form == 1 ? fi_tinject(p.a->ep, out, *size, PEER, 3)
			     : form == 2 ? fi_injectdata(p.a->ep, out, *size, 77, PEER)
					 : fi_tinjectdata(p.a->ep, out, *size, 77, PEER, 3));
			memset(out, 0, limit);
			struct buffer in = buffer_new(p.b, limit, 0);
			POST(tagged ? fi_trecv(p.b->ep, in.data, limit, in.desc, FI_ADDR_UNSPEC, 3, 0, CTX(1))
				    : fi_recv(p.b->ep, in.data, limit, in.desc, FI_ADDR_UNSPEC, CTX(1)));
			struct completion got = await(p.b, CTX(1));
			CHECK_EQ(got.len, *size);
			CHECK_EQ(!!(got.flags & FI_REMOTE_CQ_DATA), with_data);
			CHECK(!with_data || got.data == 77);
			CHECK_PATTERN(in.data, *size, 5);
		}
	CHECK_QUIET(p.a);
}

TEST(inject_flag_completes)
{
	struct pair p = pair_open(OPTIONS(0));
	struct buffer out = buffer_new(p.a, p.a->info->tx_attr->inject_size, 1),
		      in = buffer_new(p.b, out.size, 0);
	OK(send_with(p.a, out, 1, CTX(1), FI_INJECT | FI_COMPLETION));
	fill_pattern(out.data, out.size, 2);
	receive_tagged(p.b, in, 1, CTX(2));
	await(p.a, CTX(1));
	await(p.b, CTX(2));
	CHECK_PATTERN(in.data, in.size, 1);
}

TEST(cq_data)
{
	struct pair p = pair_open(OPTIONS(0));
	const uint64_t data = 0xfedcba9876543210;
	CHECK_EQ(p.a->info->domain_attr->cq_data_size, 8);
	EACH(size, few_sizes) {
		struct buffer out = buffer_new(p.a, *size, 1), in = buffer_new(p.b, *size, 0);
		POST(fi_senddata(p.a->ep, out.data, *size, out.desc, data, PEER, CTX(1)));
		POST(fi_recv(p.b->ep, in.data, *size, in.desc, FI_ADDR_UNSPEC, CTX(1)));
		struct completion got = await(p.b, CTX(1));
		CHECK_EQ(got.flags, FI_MSG | FI_RECV | FI_REMOTE_CQ_DATA);
		CHECK_EQ(got.data, data);

		receive_tagged(p.b, in, ~0ull, CTX(2));
		POST(fi_tsenddata(p.a->ep, out.data, *size, out.desc, ~data, PEER, ~0ull, CTX(2)));
		got = await(p.b, CTX(2));
		CHECK_EQ(got.flags, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA);
		CHECK_EQ(got.data, ~data);
		CHECK_EQ(got.tag, ~0ull);
		await(p.a, CTX(1));
		await(p.a, CTX(2));
	}
}

/* The two sides cut the message at different places, and lay the pieces out backwards. */
TEST(iovecs)
{
	struct pair p = pair_open(OPTIONS(0));
	CHECK(p.a->info->tx_attr->iov_limit >= 4 && p.b->info->rx_attr->iov_limit >= 4);
	EACH(size, few_sizes)
		for (int form = 0; form < 4; form++) {
			note("%zu bytes, form %d", *size, form);
			size_t n = *size, sent[] = { 0, 1, 1, n / 2, n },
			       taken[] = { 0, n / 3, n - 2, n - 1, n };
			struct buffer out = buffer_new(p.a, n, 1), in = buffer_new(p.b, n, 0);
			struct iovec from[4], to[4];
			void *from_desc[4], *to_desc[4];
			for (int i = 0; i < 4; i++) {
				from[i] = (struct iovec){ out.data + sent[i], sent[i + 1] - sent[i] };
				to[i] = (struct iovec){ in.data + n - taken[i + 1], taken[i + 1] - taken[i] };
				from_desc[i] = out.desc, to_desc[i] = in.desc;
			}
			POST(form & 1 ? fi_tsendv(p.a->ep, from, from_desc, 4, PEER, 1, CTX(1))
				      : fi_sendv(p.a->ep, from, from_desc, 4, PEER, CTX(1)));
			if (form & 2)
				flush(p.a, PEER, p.b);
			POST(form & 1 ? fi_trecvv(p.b->ep, to, to_desc, 4, FI_ADDR_UNSPEC, 1, 0, CTX(1))
				      : fi_recvv(p.b->ep, to, to_desc, 4, FI_ADDR_UNSPEC, CTX(1)));
			CHECK_EQ(await(p.b, CTX(1)).len, n);
			await(p.a, CTX(1));
			for (int i = 0; i < 4; i++)
				CHECK_PATTERN_AT(to[i].iov_base, to[i].iov_len, 1, taken[i]);
		}
}

TEST(no_iovec_at_all)
{
	struct pair p = pair_open(OPTIONS(0));
	struct fi_msg message = { .addr = PEER, .context = CTX(1), .data = 5 };
	POST(fi_recvmsg(p.b->ep, &message, 0));
	POST(fi_sendmsg(p.a->ep, &message, FI_REMOTE_CQ_DATA));
	struct completion got = await(p.b, CTX(1));
	CHECK(got.len == 0 && got.data == 5);
	await(p.a, CTX(1));
}

TEST(truncation)
{
	struct pair p = pair_open(OPTIONS(0));
	EACH(size, sizes)
		for (int form = 0; *size && form < 4; form++) {
			size_t room = form & 2 ? *size - 1 : *size / 3;
			note("%zu bytes into %zu, form %d", *size, room, form);
			struct buffer out = buffer_new(p.a, *size, 1), in = buffer_new(p.b, *size, 2);
			struct buffer next = buffer_new(p.a, 100, 3), after = buffer_new(p.b, 100, 0);
			if (form & 1)
				receive_tagged(p.b, part_of(in, 0, room), 4, CTX(1));
			send_tagged(p.a, out, PEER, 4, CTX(1));
			send_tagged(p.a, next, PEER, 4, CTX(2));
			flush(p.a, PEER, p.b);
			if (!(form & 1))
				receive_tagged(p.b, part_of(in, 0, room), 4, CTX(1));
			receive_tagged(p.b, after, 4, CTX(2));

			struct completion got = await_error(p.b, CTX(1), FI_ETRUNC);
			CHECK_EQ(got.len, room);
			CHECK_EQ(got.olen, *size - room);
			CHECK_EQ(got.tag, 4);
			CHECK_EQ(got.flags, FI_TAGGED | FI_RECV);
			CHECK_PATTERN(in.data, room, 1);
			CHECK_PATTERN_AT(in.data + room, *size - room, 2, room);
			await(p.b, CTX(2));
			CHECK_PATTERN(after.data, 100, 3);
			await(p.a, CTX(1));
			await(p.a, CTX(2));
			buffer_release_all(p.a);
			buffer_release_all(p.b);
		}
}

TEST(order_holds_across_sizes)
{
	enum { MESSAGES = 120 };
	struct pair p = pair_open(OPTIONS(0));
	struct buffer out = buffer_new(p.a, 100000, 1), in[MESSAGES];
	const size_t lengths[] = { 70000, 1, 5000, 30, 17000 };
	for (int i = 0; i < MESSAGES; i++) {
		in[i] = buffer_new(p.b, lengths[i % 5], 0);
		send_tagged(p.a, part_of(out, i, in[i].size), PEER, 0, CTX(i + 1));
		if (i % 2)
			receive_tagged(p.b, in[i / 2], 0, CTX(i / 2 + 1));
	}
	for (int i = MESSAGES / 2; i < MESSAGES; i++)
		receive_tagged(p.b, in[i], 0, CTX(i + 1));
	for (int i = 0; i < MESSAGES; i++) {
		CHECK_EQ(await(p.b, CTX(i + 1)).len, in[i].size);
		CHECK_PATTERN_AT(in[i].data, in[i].size, 1, i);
		await(p.a, CTX(i + 1));
	}
}

TEST(both_start_at_once)
{
	EACH(size, few_sizes) {
		struct pair p = pair_open(OPTIONS(0));
		struct node *nodes[] = { p.a, p.b };
		struct buffer in[2][3];
		for (int turn = 0; turn < 3; turn++)
			for (int i = 0; i < 2; i++)
				send_tagged(nodes[i], buffer_new(nodes[i], *size, 10 * i + turn + 1), PEER, 0,
					    CTX(1));
		for (int turn = 0; turn < 3; turn++)
			for (int i = 0; i < 2; i++) {
				receive_tagged(nodes[i], in[i][turn] = buffer_new(nodes[i], *size, 0), 0,
					       CTX(2));
				await(nodes[i], CTX(2));
				await(nodes[!i], CTX(1));
				CHECK_PATTERN(in[i][turn].data, *size, 10 * !i + turn + 1);
			}
	}
}

TEST(thousands_before_any_receive)
{
	enum { MESSAGES = 5000 };
	struct pair p = pair_open(OPTIONS(0));
	struct buffer in = buffer_new(p.b, sizeof(int), 0);
	for (int i = 0; i < MESSAGES; i++)
		POST(fi_tinject(p.a->ep, &i, sizeof i, PEER, i % 7));
	for (int i = 0, got; i < MESSAGES; i++) {
		POST(fi_trecv(p.b->ep, in.data, in.size, in.desc, FI_ADDR_UNSPEC, 0, ~0ull, CTX(1)));
		CHECK_EQ(await(p.b, CTX(1)).tag, i % 7);
		memory->load(&got, in.data, sizeof got);
		CHECK_EQ(got, i);
	}
}

TEST(more_flag_holds_nothing_back)
{
	struct pair p = pair_open(OPTIONS(0));
	struct buffer out = buffer_new(p.a, 8, 1), in = buffer_new(p.b, 8, 0);
	for (int i = 0; i < 4; i++) {
		OK(receive_with(p.b, in, FI_ADDR_UNSPEC, i, CTX(i + 1), i < 3 ? FI_MORE : 0));
		OK(send_with(p.a, out, i, CTX(i + 1), i < 3 ? FI_MORE : 0));
	}
	for (int i = 0; i < 4; i++) {
		await(p.a, CTX(i + 1));
		await(p.b, CTX(i + 1));
	}
}

/* Bursts of short frames are packed in other ways than single ones, and kept in other ways while unexpected.
 */
TEST(every_short_size_in_a_burst)
{
	enum { LONGEST = 300 };
	enum { EXPECTED, IN_ORDER, HALF_REVERSED, WAYS };
	struct pair p = pair_open(OPTIONS(0));
	struct buffer out = buffer_new(p.a, LONGEST, 1);
	for (int round = 0; round < 3 * WAYS; round++) {
		int way = round % WAYS;
		struct buffer in = buffer_new(p.b, LONGEST * LONGEST, 0);
		for (size_t size = 0; way != EXPECTED && size < LONGEST; size++)
			send_tagged(p.a, part_of(out, 0, size), PEER, size, CTX(1));
		flush(p.a, PEER, p.b);
		for (size_t i = 0; i < LONGEST; i++) {
			size_t size = way == HALF_REVERSED && i >= LONGEST / 2 ? LONGEST * 3 / 2 - 1 - i : i;
			receive_tagged(p.b, part_of(in, size * LONGEST, LONGEST), size, CTX(size + 1));
		}
		for (size_t size = 0; way == EXPECTED && size < LONGEST; size++)
			send_tagged(p.a, part_of(out, 0, size), PEER, size, CTX(1));
		for (size_t size = 0; size < LONGEST; size++) {
			note("round %d, %zu bytes", round, size);
			await(p.a, CTX(1));
			CHECK_EQ(await(p.b, CTX(size + 1)).len, size);
			CHECK_PATTERN(in.data + size * LONGEST, size, 1);
			CHECK_PATTERN(in.data + size * LONGEST + size, LONGEST - size, 0);
		}
	}
}
