/* The library takes fast paths once one thread has made many calls, so these cases run for long enough to
 * meet them, and mix in what each fast path must leave to the general path. */
#include "common.h"

enum { ROUNDS = 1500 };

static const size_t mixed_sizes[] = { 8, 0, 32, 33, 1, 600, 8, 4096, 8, 5000, 24 };

/* Every third message comes before its receive, and every seventh is too long for it. */
static void exchange(struct pair p, struct buffer out, struct buffer in, int round, enum fi_cq_format format)
{
	size_t size = mixed_sizes[round % COUNT(mixed_sizes)];
	size_t room = round % 7 == 0 && size ? size - 1 : in.size;
	bool tagged = round % 2, has_data = round % 5 == 0, early = round % 3 == 0;
	note("round %d, %zu bytes", round, size);
	fill_pattern(out.data, size, round);
	for (int step = 0; step < 2; step++) {
		if (step == early && tagged)
			POST(fi_trecv(p.b->ep, in.data, room, in.desc, FI_ADDR_UNSPEC, round, 0, CTX(2)));
		else if (step == early)
			POST(fi_recv(p.b->ep, in.data, room, in.desc, FI_ADDR_UNSPEC, CTX(2)));
		else if (tagged && has_data)
			POST(fi_tsenddata(p.a->ep, out.data, size, out.desc, ~round, PEER, round, CTX(1)));
		else if (tagged)
			POST(fi_tsend(p.a->ep, out.data, size, out.desc, PEER, round, CTX(1)));
		else if (has_data)
			POST(fi_senddata(p.a->ep, out.data, size, out.desc, ~round, PEER, CTX(1)));
		else
			POST(fi_send(p.a->ep, out.data, size, out.desc, PEER, CTX(1)));
		progress();
	}
	await(p.a, CTX(1));
	struct completion got = room < size ? await_error(p.b, CTX(2), FI_ETRUNC) : await(p.b, CTX(2));
	CHECK_PATTERN(in.data, room < size ? room : size, round);
	if (format == FI_CQ_FORMAT_CONTEXT || room < size)
		return;
	CHECK_EQ(got.len, size);
	CHECK_EQ(got.flags, FI_RECV | (tagged ? FI_TAGGED : FI_MSG) | (has_data ? FI_REMOTE_CQ_DATA : 0));
	if (format != FI_CQ_FORMAT_MSG && has_data)
		CHECK_EQ(got.data, ~round);
	if (format == FI_CQ_FORMAT_TAGGED && tagged)
		CHECK_EQ(got.tag, round);
}

TEST(messages_of_every_kind_in_every_format)
{
	static const enum fi_cq_format formats[] = { FI_CQ_FORMAT_CONTEXT, FI_CQ_FORMAT_MSG,
						     FI_CQ_FORMAT_DATA, FI_CQ_FORMAT_TAGGED };
	EACH(format, formats) {
		struct pair p = pair_open(OPTIONS(.format = *format));
		struct buffer outs[] = { buffer_new(p.a, 5000, 1), buffer_new(p.b, 5000, 1) };
		struct buffer ins[] = { buffer_new(p.b, 5000, 0), buffer_new(p.a, 5000, 0) };
		for (int round = 0; round < ROUNDS; round++) {
			int way = round / 4 % 2;
			exchange(way ? (struct pair){ p.b, p.a } : p, outs[way], ins[way], round, *format);
		}
		node_close_all();
	}
}

/* Each piece is followed by a byte that belongs to neither end. */
TEST(messages_in_pieces)
{
	static const size_t sizes[] = { 8, 33, 600, 1024, 1025, 2047, 2048, 2049, 9000 };
	struct pair p = pair_open(OPTIONS(0));
	struct buffer out = buffer_new(p.a, 9002, 1), in = buffer_new(p.b, 9002, 0);
	for (int round = 0; round < ROUNDS; round++) {
		size_t size = sizes[round % COUNT(sizes)], cut = 1 + round % 6,
		       room = size - (round % 11 == 0);
		note("round %d, %zu bytes", round, size);
		fill_pattern(out.data, size + 1, round + 1);
		fill_pattern(in.data, size + 2, 0);
		struct iovec from[] = { { out.data, cut }, { out.data + cut + 1, size - cut } };
		struct iovec to[] = { { in.data, cut }, { in.data + cut + 1, room - cut } };
		POST(fi_trecvv(p.b->ep, to, (void *[]){ in.desc, in.desc }, 2, FI_ADDR_UNSPEC, 1, 0, CTX(2)));
		void *descs[] = { out.desc, out.desc };
		struct fi_msg_tagged message = { from, descs, 2, PEER, 1, 0, CTX(1) };
		POST(round % 5 < 3 ? fi_tsendv(p.a->ep, from, descs, 2, PEER, 1, CTX(1))
				   : fi_tsendmsg(p.a->ep, &message, FI_COMPLETION));
		await(p.a, CTX(1));
		if (room < size)
			await_error(p.b, CTX(2), FI_ETRUNC);
		else
			CHECK_EQ(await(p.b, CTX(2)).len, size);
		CHECK_PATTERN(in.data, cut, round + 1);
		CHECK_PATTERN_AT(in.data + cut + 1, room - cut, round + 1, cut + 1);
		CHECK_PATTERN(in.data + cut, 1, 0);
		CHECK_PATTERN(in.data + room + 1, 1, 0);
	}
}

/* The first piece is sometimes empty, and sometimes left out. */
TEST(writes_in_pieces)
{
	static const size_t sizes[] = { 8, 33, 600, 1024, 1025 };
	struct pair p = pair_open(OPTIONS(0));
	struct buffer out = buffer_new(p.a, 2048, 1), back = buffer_new(p.a, 2048, 0);
	struct window window = buffer_expose(p.b, buffer_new(p.b, 2048, 0), FI_REMOTE_READ | FI_REMOTE_WRITE);
	for (int round = 0; round < ROUNDS; round++) {
		size_t size = sizes[round % COUNT(sizes)], cut = round % 7, skipped = round % 21 == 0;
		note("round %d, %zu bytes", round, size);
		fill_pattern(out.data, size + 1, round + 1);
		struct iovec from[] = { { out.data, cut }, { out.data + cut + 1, size - cut } };
		void *descs[] = { out.desc, out.desc };
		struct fi_rma_iov range = { window.address, size, window.key };
		struct fi_msg_rma message = { from + skipped, descs, 2 - skipped, PEER, &range, 1, CTX(1) };
		POST(round % 2 ? fi_writemsg(p.a->ep, &message, FI_COMPLETION)
			       : fi_writev(p.a->ep, from + skipped, descs, 2 - skipped, PEER, window.address,
					   window.key, CTX(1)));
		await(p.a, CTX(1));
		POST(fi_readv(p.a->ep, &(struct iovec){ back.data, size }, &back.desc, 1, PEER,
			      window.address, window.key, CTX(2)));
		await(p.a, CTX(2));
		CHECK_PATTERN(back.data, cut, round + 1);
		CHECK_PATTERN_AT(back.data + cut, size - cut, round + 1, cut + 1);
	}
}

TEST(writes_with_data_of_middling_sizes)
{
	static const size_t sizes[] = { 40, 41, 1023, 1024, 1025, 4096 };
	struct pair p = pair_open(OPTIONS(0));
	struct buffer out = buffer_new(p.a, 4096, 1), in = buffer_new(p.b, 4097, 0);
	struct window window = buffer_expose(p.b, in, FI_REMOTE_WRITE);
	for (int round = 0; round < ROUNDS; round++) {
		size_t size = sizes[round % COUNT(sizes)];
		note("round %d, %zu bytes", round, size);
		fill_pattern(out.data, size, round + 1);
		fill_pattern(in.data, size + 1, 0);
		POST(fi_writedata(p.a->ep, out.data, size, out.desc, round, PEER, window.address, window.key,
				  CTX(1)));
		CHECK_EQ(await(p.b, NULL).data, round);
		CHECK_PATTERN(in.data, size, round + 1);
		CHECK_PATTERN(in.data + size, 1, 0);
		await(p.a, CTX(1));
	}
}

/* The later of two is claimed, and every fifth is too long for its receive. */
TEST(claimed_messages_are_kept_from_other_receives)
{
	static const size_t sizes[] = { 8, 39, 600, 3000 };
	struct pair p = pair_open(OPTIONS(0));
	struct buffer out = buffer_new(p.a, 3000, 1), in = buffer_new(p.b, 3000, 0), none = { 0 };
	for (int round = 0; round < ROUNDS / 3; round++) {
		size_t size = sizes[round % COUNT(sizes)], room = size - (round % 5 == 0);
		note("round %d, %zu bytes", round, size);
		for (int tag = 1; tag <= 3; tag++) {
			fill_pattern(out.data, size, round + tag);
			send_tagged(p.a, part_of(out, 0, size), PEER, 1 + (tag > 1), CTX(1));
			await(p.a, CTX(1));
		}
		flush(p.a, PEER, p.b);
		OK(receive_with(p.b, none, FI_ADDR_UNSPEC, 2, CTX(2), FI_PEEK | FI_CLAIM | FI_COMPLETION));
		CHECK_EQ(await(p.b, CTX(2)).len, size);
		for (int tag = 1; tag <= 3; tag += 2) {
			receive_tagged(p.b, in, 1 + (tag > 1), CTX(3));
			await(p.b, CTX(3));
			CHECK_PATTERN(in.data, size, round + tag);
		}
		OK(receive_with(p.b, part_of(in, 0, room), FI_ADDR_UNSPEC, 2, CTX(2),
				FI_CLAIM | FI_COMPLETION));
		if (room < size)
			await_error(p.b, CTX(2), FI_ETRUNC);
		else
			CHECK_EQ(await(p.b, CTX(2)).len, size);
		CHECK_PATTERN(in.data, room, round + 2);
	}
}

TEST(receives_taken_in_any_order_behind_one_that_waits)
{
	enum { WINDOW = 48 };
	struct pair p = pair_open(OPTIONS(0));
	struct buffer in = buffer_new(p.b, WINDOW * 8, 0), last = buffer_new(p.b, 8, 0);
	receive_tagged(p.b, last, WINDOW, CTX(WINDOW + 1));
	for (uint64_t round = 0; round < ROUNDS / 20; round++) {
		for (uint64_t tag = 0; tag < WINDOW; tag++)
			receive_tagged(p.b, part_of(in, tag * 8, 8), tag, CTX(tag + 1));
		for (uint64_t i = 0; i < WINDOW; i++) {
			uint64_t tag = (round + i * 11) % WINDOW, word = round << 32 | tag;
			POST(fi_tinject(p.a->ep, &word, 8, PEER, tag));
		}
		for (uint64_t i = 0; i < WINDOW; i++) {
			uint64_t tag = (round + i * 11) % WINDOW, word;
			CHECK_EQ(await(p.b, ANY_CONTEXT).context, CTX(tag + 1));
			memory->load(&word, in.data + tag * 8, 8);
			CHECK_EQ(word, round << 32 | tag);
		}
	}
	OK(fi_cancel(&p.b->ep->fid, CTX(WINDOW + 1)));
	await_error(p.b, CTX(WINDOW + 1), FI_ECANCELED);
}

TEST(short_and_long_sends_complete_in_order_and_outlive_their_endpoint)
{
	enum { WINDOW = 100 };
	struct pair p = pair_open(OPTIONS(0));
	struct buffer out = buffer_new(p.a, 64, 1), in = buffer_new(p.b, 64, 0);
	pair_connect(p);
	for (int round = ROUNDS / WINDOW; round >= 0; round--) {
		for (int i = 1; i <= WINDOW; i++)
			receive_tagged(p.b, in, 1, CTX(i));
		for (int i = 1; i <= WINDOW; i++)
			send_tagged(p.a, part_of(out, 0, i % 70 ? 8 : 64), PEER, 1, CTX(i));
		/* What has arrived has been sent, whether or not the sender's queue has been read. */
		p.a->paused = !round;
		for (int i = 1; i <= WINDOW; i++)
			await(p.b, CTX(i));
		if (!round)
			node_close_endpoint(p.a);
		p.a->paused = false;
		for (int i = 1; i <= WINDOW; i++)
			CHECK_EQ(await(p.a, ANY_CONTEXT).context, CTX(i));
	}
}

TEST(a_narrow_sum_wraps_and_leaves_its_neighbours_alone)
{
	static const enum fi_datatype types[] = { FI_UINT8, FI_INT16, FI_UINT32, FI_INT64 };
	struct pair p = pair_open(OPTIONS(0));
	struct buffer target = buffer_new(p.b, 24, 3), local = buffer_new(p.a, 16, 0);
	struct window window = buffer_expose(p.b, target, FI_REMOTE_READ | FI_REMOTE_WRITE);
	char expected[24], got[24];
	memory->load(expected, target.data, 24);
	for (uint64_t round = 0; round < ROUNDS; round++) {
		size_t size = 1 << round % 4;
		uint64_t operand = round * 0x9e3779b97f4a7c15, old = 0, fetched = 0;
		memory->store(local.data, &operand, 8);
		POST(fi_fetch_atomic(p.a->ep, local.data, 1, local.desc, local.data + 8, local.desc, PEER,
				     window.address + 8, window.key, types[round % 4], FI_SUM, CTX(1)));
		await(p.a, CTX(1));
		memory->load(&fetched, local.data + 8, size);
		memcpy(&old, expected + 8, size);
		CHECK_EQ(fetched, old);
		old += operand;
		memcpy(expected + 8, &old, size);
	}
	memory->load(got, target.data, 24);
	CHECK(!memcmp(got, expected, 24));
}

enum { SPAN = 1024 };

/* By each kind of call that fetches nothing. */
static void update_many(struct node *node, struct buffer operands, size_t count, struct window at,
			enum fi_datatype type, enum fi_op op, int call)
{
	struct fi_ioc piece = { operands.data, count };
	struct fi_rma_ioc range = { at.address, count, at.key };
	struct fi_msg_atomic message = { &piece, &operands.desc, 1, PEER, &range, 1, type, op, CTX(1) };
	if (call == 0)
		POST(fi_atomic(node->ep, operands.data, count, operands.desc, PEER, at.address, at.key, type,
			       op, CTX(1)));
	else if (call == 1)
		POST(fi_atomicv(node->ep, &piece, &operands.desc, 1, PEER, at.address, at.key, type, op,
				CTX(1)));
	else
		POST(fi_atomicmsg(node->ep, &message, FI_COMPLETION));
	await(node, CTX(1));
}

/* They start and end both on and off the borders of words. */
TEST(atomics_of_many_elements_change_those_alone)
{
	static const enum fi_datatype types[] = { FI_UINT8, FI_UINT16, FI_UINT32, FI_UINT64 };
	static const size_t counts[] = { 2, 3, 8, 33, 64, 1, 100 };
	struct pair p = pair_open(OPTIONS(0));
	struct buffer target = buffer_new(p.b, SPAN, 3), local = buffer_new(p.a, SPAN, 0);
	struct window window = buffer_expose(p.b, target, FI_REMOTE_READ | FI_REMOTE_WRITE);
	char expected[SPAN], operands[SPAN], got[SPAN];
	memory->load(expected, target.data, SPAN);
	for (int round = 0; round < ROUNDS; round++) {
		size_t size = 1 << round % 4, count = counts[round % COUNT(counts)],
		       start = round % 5 ? 8 : size;
		enum fi_op op = round % 11 < 7 ? FI_SUM : FI_BXOR;
		note("round %d, %zu elements of %zu bytes", round, count, size);
		fill_pattern(local.data, SPAN, round + 1);
		memory->load(operands, local.data, SPAN);
		struct window at = window;
		at.address += start;
		update_many(p.a, local, count, at, types[round % 4], op, round % 3);
		for (size_t offset = 0; offset < count * size; offset += size) {
			uint64_t value = 0, operand = 0;
			memcpy(&value, expected + start + offset, size);
			memcpy(&operand, operands + offset, size);
			value = op == FI_SUM ? value + operand : value ^ operand;
			memcpy(expected + start + offset, &value, size);
		}
		memory->load(got, target.data, SPAN);
		CHECK(!memcmp(got, expected, SPAN));
	}
}
