/* FI_MULTI_RECV: one buffer takes messages until too little of it is left. */
#include "common.h"

static struct pair open_with_minimum(size_t minimum)
{
	struct pair p = pair_open(OPTIONS(.caps = FI_MSG | FI_TAGGED | FI_MULTI_RECV));
	size_t read = 0, size = sizeof read;
	OK(fi_setopt(&p.b->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, sizeof minimum));
	OK(fi_getopt(&p.b->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &read, &size));
	CHECK_EQ(read, minimum);
	return p;
}

static void post_multi(struct node *node, struct buffer in, void *context)
{
	struct iovec range = { in.data, in.size };
	struct fi_msg message = { &range, &in.desc, 1, FI_ADDR_UNSPEC, context };
	POST(fi_recvmsg(node->ep, &message, FI_MULTI_RECV | FI_COMPLETION));
}

/* Takes entries up to the one that releases the buffer, which must come after all the others. */
static void drain(struct node *node, struct buffer in, void *context, size_t size, int first, int count)
{
	unsigned seen = 0;
	for (bool released = false; !released;) {
		struct completion got = await(node, context);
		released = got.flags & FI_MULTI_RECV;
		if (released && !got.len)
			break;
		CHECK_EQ(got.len, size);
		CHECK_EQ((char *)got.buf - in.data, (got.data - first) * size);
		CHECK_PATTERN(got.buf, size, got.data);
		seen |= 1 << (got.data - first);
	}
	CHECK_EQ(seen, (1 << count) - 1);
}

static void fill_two_buffers(bool posted_first)
{
	EACH(size, few_sizes) {
		note("%zu bytes", *size);
		struct pair p = open_with_minimum(*size);
		struct buffer in[2] = { buffer_new(p.b, *size * 7 / 2, 0), buffer_new(p.b, *size * 3, 0) };
		for (int i = 0; posted_first && i < 2; i++)
			post_multi(p.b, in[i], CTX(i + 1));
		for (int i = 1; i <= 6; i++) {
			struct buffer out = buffer_new(p.a, *size, i);
			POST(fi_senddata(p.a->ep, out.data, *size, out.desc, i, PEER, CTX(1)));
		}
		flush(p.a, PEER, p.b);
		for (int i = 0; !posted_first && i < 2; i++)
			post_multi(p.b, in[i], CTX(i + 1));
		drain(p.b, in[0], CTX(1), *size, 1, 3);
		drain(p.b, in[1], CTX(2), *size, 4, 3);
		CHECK_QUIET(p.b);
		node_close_all();
	}
}

TEST(expected) { fill_two_buffers(true); }
TEST(unexpected) { fill_two_buffers(false); }

TEST(released_after_a_slow_message)
{
	struct pair p = open_with_minimum(64);
	struct buffer out = buffer_new(p.a, MIB, 1), in = buffer_new(p.b, MIB + 64, 0);
	post_multi(p.b, in, CTX(1));
	POST(fi_send(p.a->ep, out.data, MIB, out.desc, PEER, CTX(1)));
	POST(fi_send(p.a->ep, out.data, 8, out.desc, PEER, CTX(2)));
	size_t total = 0;
	for (struct completion got = { 0 }; !(got.flags & FI_MULTI_RECV); total += got.len)
		got = await(p.b, CTX(1));
	CHECK_EQ(total, MIB + 8);
	CHECK_PATTERN(in.data, MIB, 1);
	CHECK_PATTERN(in.data + MIB, 8, 1);
}

/* Long enough for the fast paths. Tagged messages come between, and now and then one waits for a buffer. */
TEST(a_steady_stream_fills_buffers_end_to_end)
{
	enum { MINIMUM = 5000, ROOM = 40000, ROUNDS = 600, AT_ONCE = 3 };
	static const size_t sizes[] = { 8, 120, 0, 33, 5000, 48, 700 };
	struct pair p = open_with_minimum(MINIMUM);
	struct buffer out = buffer_new(p.a, MINIMUM, 1), in = buffer_new(p.b, ROOM, 0);
	struct buffer aside = buffer_new(p.b, 8, 0);
	size_t places[AT_ONCE], used = 0, filled = 0;
	post_multi(p.b, in, CTX(1));
	for (int first = 0; first < ROUNDS * AT_ONCE; first += AT_ONCE) {
		receive_tagged(p.b, aside, 1, CTX(2));
		for (int i = 0; i < AT_ONCE; i++) {
			size_t size = sizes[(first + i) % COUNT(sizes)];
			POST(fi_senddata(p.a->ep, out.data, size, out.desc, i, PEER, CTX(1)));
			places[i] = used;
			used = ROOM - used - size < MINIMUM ? 0 : used + size;
		}
		send_tagged(p.a, part_of(out, 0, 8), PEER, 1, CTX(1));
		for (int i = 0; i < AT_ONCE; i++) {
			struct completion got = await(p.b, CTX(1));
			note("message %lu", first + got.data);
			CHECK(got.data < AT_ONCE && got.buf == in.data + places[got.data]);
			CHECK_EQ(got.len, sizes[(first + got.data) % COUNT(sizes)]);
			CHECK_PATTERN(got.buf, got.len, 1);
			filled += got.len;
			if (got.flags & FI_MULTI_RECV) {
				CHECK(ROOM - filled < MINIMUM);
				fill_pattern(in.data, ROOM, 0);
				post_multi(p.b, in, CTX(1));
				filled = 0;
			}
		}
		await(p.b, CTX(2));
		for (int i = 0; i <= AT_ONCE; i++)
			await(p.a, CTX(1));
	}
}

/* Mercury counts a cancelled buffer as finished only if the entry has FI_MULTI_RECV. */
TEST(cancel_releases)
{
	struct pair p = open_with_minimum(16);
	post_multi(p.b, buffer_new(p.b, 1000, 0), CTX(1));
	POST(fi_inject(p.a->ep, "first", 5, PEER));
	CHECK(!(await(p.b, CTX(1)).flags & FI_MULTI_RECV));
	OK(fi_cancel(&p.b->ep->fid, CTX(1)));
	CHECK(await_error(p.b, CTX(1), FI_ECANCELED).flags & FI_MULTI_RECV);
	CHECK_QUIET(p.b);
}
