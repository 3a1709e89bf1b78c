/* The hot paths, for callgrind to count. Each case calls batch() again and again; `run` reads the counts. */
#include "harness.h"

enum { BATCHES = 60, OPERATIONS = 100 };

static struct pair p;
static struct buffer out, in;
static struct window window;
static size_t size;
static uint64_t more_caps;

/* Reads `count` completions from `node`, and drives the other one while there are none. */
static void complete(struct node *node, struct node *other, int count)
{
	struct fi_cq_tagged_entry entries[16];
	while (count) {
		ssize_t read = fi_cq_read(node->cq, entries, COUNT(entries));
		if (read == -FI_EAGAIN)
			fi_cq_read(other->cq, entries, COUNT(entries));
		else
			count -= check_result(__FILE__, __LINE__, "fi_cq_read", read);
	}
}

__attribute__((noipa)) void batch(void (*operation)(void))
{
	for (int i = 0; i < OPERATIONS; i++)
		operation();
}

static void count(void (*operation)(void), size_t bytes)
{
	p = pair_open(OPTIONS(.caps = FI_TAGGED | FI_RMA | FI_ATOMIC | more_caps));
	size = bytes, out = buffer_new(p.a, size + 8, 1), in = buffer_new(p.b, size + 4096, 0);
	/* A long copy takes its way by where its target lies in a page, which must not depend on the heap. */
	in.data += -(uintptr_t)in.data % 4096, in.size = size;
	window = buffer_expose(p.b, in, FI_REMOTE_READ | FI_REMOTE_WRITE);
	out.desc = fi_mr_desc(buffer_expose(p.a, out, FI_SEND).mr), in.desc = fi_mr_desc(window.mr);
	pair_connect(p);
	for (int i = 0; i < BATCHES; i++)
		batch(operation);
}

static void message(void)
{
	CHECK(!fi_trecv(p.b->ep, in.data, size, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
	CHECK(!fi_tinject(p.a->ep, out.data, size, PEER, 1));
	fi_cq_read(p.a->cq, NULL, 0);
	complete(p.b, p.a, 1);
}

static void described(void)
{
	CHECK(!fi_trecv(p.b->ep, in.data, size, in.desc, FI_ADDR_UNSPEC, 1, 0, NULL));
	CHECK(!fi_tsend(p.a->ep, out.data, size, out.desc, PEER, 1, NULL));
	complete(p.a, p.b, 1);
	complete(p.b, p.a, 1);
}

/* Eight messages, which arrive before their receives are posted. */
static void burst(void)
{
	for (int i = 0; i < 8; i++)
		CHECK(!fi_tinject(p.a->ep, out.data, size, PEER, 1));
	fi_cq_read(p.b->cq, &(struct fi_cq_tagged_entry){ 0 }, 1);
	for (int i = 0; i < 8; i++)
		CHECK(!fi_trecv(p.b->ep, in.data, size, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
	complete(p.b, p.a, 8);
	fi_cq_read(p.a->cq, NULL, 0);
}

/* It arrives before its receive is posted. */
static void unexpected(void)
{
	CHECK(!fi_tinject(p.a->ep, out.data, size, PEER, 1));
	fi_cq_read(p.b->cq, &(struct fi_cq_tagged_entry){ 0 }, 1);
	CHECK(!fi_trecv(p.b->ep, in.data, size, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
	complete(p.b, p.a, 1);
	fi_cq_read(p.a->cq, NULL, 0);
}

/* Eight such, which are received last first. */
static void reversed(void)
{
	for (int i = 0; i < 8; i++)
		CHECK(!fi_tinject(p.a->ep, out.data, size, PEER, i));
	fi_cq_read(p.b->cq, &(struct fi_cq_tagged_entry){ 0 }, 1);
	for (int i = 8; i--;)
		CHECK(!fi_trecv(p.b->ep, in.data, size, NULL, FI_ADDR_UNSPEC, i, 0, NULL));
	complete(p.b, p.a, 8);
	fi_cq_read(p.a->cq, NULL, 0);
}

/* Eight messages wait in the lane, and the receiver asks for one at a time. */
static void one_by_one(void)
{
	for (int i = 0; i < 8; i++)
		CHECK(!fi_tinject(p.a->ep, out.data, size, PEER, 1));
	for (int i = 0; i < 8; i++) {
		CHECK(!fi_trecv(p.b->ep, in.data, size, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
		complete(p.b, p.a, 1);
	}
	fi_cq_read(p.a->cq, NULL, 0);
}

static void delivered(void)
{
	struct fi_msg_tagged all = { &(struct iovec){ out.data, size }, NULL, 1, PEER, 1 };
	CHECK(!fi_trecv(p.b->ep, in.data, size, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
	CHECK(!fi_tsendmsg(p.a->ep, &all, FI_DELIVERY_COMPLETE | FI_COMPLETION));
	complete(p.b, p.a, 1);
	complete(p.a, p.b, 1);
}

static void in_pieces(void)
{
	struct iovec to[] = { { in.data, 8 }, { in.data + 16, size - 16 } };
	struct iovec from[] = { { out.data, 8 }, { out.data + 16, size - 16 } };
	CHECK(!fi_trecvv(p.b->ep, to, NULL, 2, FI_ADDR_UNSPEC, 1, 0, NULL));
	CHECK(!fi_tsendv(p.a->ep, from, NULL, 2, PEER, 1, NULL));
	complete(p.a, p.b, 1);
	complete(p.b, p.a, 1);
}

/* One buffer takes them all. */
static void multi_receive(void)
{
	static char shared[BATCHES * OPERATIONS * 256];
	static bool is_posted;
	struct fi_msg all = { &(struct iovec){ shared, sizeof shared }, NULL, 1, FI_ADDR_UNSPEC };
	CHECK(is_posted || !fi_recvmsg(p.b->ep, &all, FI_MULTI_RECV | FI_COMPLETION));
	is_posted = true;
	CHECK(!fi_inject(p.a->ep, out.data, size, PEER));
	fi_cq_read(p.a->cq, NULL, 0);
	complete(p.b, p.a, 1);
}

static void inject_write(void)
{
	CHECK(!fi_inject_write(p.a->ep, out.data, size, PEER, window.address, window.key));
	fi_cq_read(p.a->cq, NULL, 0);
	fi_cq_read(p.b->cq, NULL, 0);
}

static void write_bytes(void)
{
	CHECK(!fi_write(p.a->ep, out.data, size, NULL, PEER, window.address, window.key, NULL));
	complete(p.a, p.b, 1);
}

/* Sixteen, which are answered together. */
static void writes(void)
{
	for (int i = 0; i < 16; i++)
		CHECK(!fi_write(p.a->ep, out.data, size, NULL, PEER, window.address, window.key, NULL));
	complete(p.a, p.b, 16);
}

static void write_with_data(void)
{
	CHECK(!fi_inject_writedata(p.a->ep, out.data, size, 1, PEER, window.address, window.key));
	fi_cq_read(p.a->cq, NULL, 0);
	complete(p.b, p.a, 1);
}

/* The target polls whatever happens: one that never did would have its memory read directly. */
static void read_bytes(void)
{
	struct fi_cq_tagged_entry entries[16];
	CHECK(!fi_read(p.a->ep, out.data, size, NULL, PEER, window.address, window.key, NULL));
	bool is_done = fi_cq_read(p.a->cq, entries, COUNT(entries)) == 1;
	fi_cq_read(p.b->cq, entries, COUNT(entries));
	complete(p.a, p.b, !is_done);
}

static void fetch_add(void)
{
	CHECK(!fi_fetch_atomic(p.a->ep, out.data, 1, NULL, out.data + 8, NULL, PEER, window.address,
			       window.key, FI_UINT64, FI_SUM, NULL));
	complete(p.a, p.b, 1);
}

static void compare_swap(void)
{
	CHECK(!fi_compare_atomic(p.a->ep, out.data, 1, NULL, out.data, NULL, out.data + 8, NULL, PEER,
				 window.address, window.key, FI_UINT64, FI_CSWAP, NULL));
	complete(p.a, p.b, 1);
}

static void accumulate(void)
{
	CHECK(!fi_atomic(p.a->ep, out.data, size / 8, NULL, PEER, window.address, window.key, FI_UINT64,
			 FI_SUM, NULL));
	complete(p.a, p.b, 1);
}

TEST(message_8) { count(message, 8); }
TEST(message_48) { count(message, 48); }
TEST(message_64) { count(message, 64); }
TEST(message_4096) { count(message, 4096); }
TEST(described_plain) { count(described, 8); }
TEST(described_hmem) { more_caps = FI_HMEM, count(described, 8); }
TEST(unexpected_64) { count(unexpected, 64); }
TEST(burst_64) { count(burst, 64); }
TEST(burst_512) { count(burst, 512); }
TEST(reversed_64) { count(reversed, 64); }
TEST(one_by_one_512) { count(one_by_one, 512); }
TEST(multi_receive_128) { more_caps = FI_MSG | FI_MULTI_RECV, count(multi_receive, 128); }
TEST(in_pieces_128) { count(in_pieces, 128); }
TEST(in_pieces_4096) { count(in_pieces, 4096); }
TEST(delivered_8) { count(delivered, 8); }
TEST(inject_write_8) { count(inject_write, 8); }
TEST(write_200) { count(write_bytes, 200); }
TEST(writes_8) { count(writes, 8); }
TEST(write_data_8) { count(write_with_data, 8); }
TEST(read_8) { count(read_bytes, 8); }
TEST(read_200) { count(read_bytes, 200); }
TEST(fetch_add) { count(fetch_add, 8); }
TEST(compare_swap) { count(compare_swap, 8); }
TEST(accumulate_1024) { count(accumulate, 1024); }
