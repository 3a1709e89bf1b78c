/* fi_rma(3) and fi_mr(3): reads, writes, and what the target checks. */
#include "common.h"

#define BOTH_WAYS (FI_REMOTE_READ | FI_REMOTE_WRITE)

static ssize_t write_with(struct node *node, struct buffer out, uint64_t address, uint64_t key,
			  uint64_t flags)
{
	struct iovec local = { out.data, out.size };
	struct fi_rma_iov remote = { address, out.size, key };
	struct fi_msg_rma message = { &local, &out.desc, 1, PEER, &remote, 1, CTX(1), 0xda7a };
	return RETRY(fi_writemsg(node->ep, &message, flags));
}

static void every_size(int mr_mode, fi_addr_t to)
{
	struct pair p = pair_open(OPTIONS(.mr_mode = mr_mode));
	struct node *target = to == SELF ? p.a : p.b;
	EACH(size, sizes) {
		note("%zu bytes", *size);
		struct buffer out = buffer_new(p.a, *size, 1), in = buffer_new(p.a, *size + 5, 3);
		struct buffer remote = buffer_new(target, *size + 10, 2);
		struct window w = buffer_expose(target, remote, BOTH_WAYS);
		POST(fi_read(p.a->ep, in.data, *size, in.desc, to, w.address + 5, w.key, CTX(1)));
		CHECK_EQ(await(p.a, CTX(1)).flags, FI_RMA | FI_READ);
		CHECK_PATTERN_AT(in.data, *size, 2, 5);
		CHECK_PATTERN_AT(in.data + *size, 5, 3, *size);

		POST(fi_write(p.a->ep, out.data, *size, out.desc, to, w.address + 5, w.key, CTX(2)));
		CHECK_EQ(await(p.a, CTX(2)).flags, FI_RMA | FI_WRITE);
		flush(p.a, to, target);
		CHECK_PATTERN(remote.data, 5, 2);
		CHECK_PATTERN(remote.data + 5, *size, 1);
		CHECK_PATTERN_AT(remote.data + 5 + *size, 5, 2, 5 + *size);
	}
	CHECK_QUIET(p.b);
}

TEST(by_offset) { every_size(0, PEER); }
TEST(by_virtual_address) { every_size(FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY, PEER); }
TEST(to_self) { every_size(0, SELF); }

TEST(delivery_level_means_visible)
{
	struct pair p = pair_open(OPTIONS(0));
	EACH(size, few_sizes) {
		struct buffer remote = buffer_new(p.b, *size, 0);
		struct window w = buffer_expose(p.b, remote, FI_REMOTE_WRITE);
		OK(write_with(p.a, buffer_new(p.a, *size, 1), w.address, w.key, FI_DELIVERY_COMPLETE));
		await(p.a, CTX(1));
		CHECK_PATTERN(remote.data, *size, 1);
	}
}

TEST(write_with_data_tells_the_target)
{
	struct pair p = pair_open(OPTIONS(0));
	EACH(size, few_sizes) {
		struct buffer out = buffer_new(p.a, *size, 1), remote = buffer_new(p.b, *size, 0);
		struct window w = buffer_expose(p.b, remote, FI_REMOTE_WRITE);
		POST(fi_writedata(p.a->ep, out.data, *size, out.desc, ~*size, PEER, w.address, w.key,
				  CTX(1)));
		struct completion got = await(p.b, NULL);
		CHECK_EQ(got.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
		CHECK_EQ(got.data, ~*size);
		CHECK_PATTERN(remote.data, *size, 1);
		await(p.a, CTX(1));
	}
}

TEST(inject)
{
	struct pair p = pair_open(OPTIONS(.order = FI_ORDER_WAW));
	size_t size = p.a->info->tx_attr->inject_size;
	struct buffer remote = buffer_new(p.b, 2 * size, 0);
	struct window w = buffer_expose(p.b, remote, FI_REMOTE_WRITE);
	char out[size];
	memory->load(out, buffer_new(p.a, size, 1).data, size);
	POST(fi_inject_write(p.a->ep, out, size, PEER, w.address, w.key));
	POST(fi_inject_writedata(p.a->ep, out, size, 9, PEER, w.address + size, w.key));
	memset(out, 0, size);
	CHECK_EQ(await(p.b, NULL).data, 9);
	CHECK_PATTERN(remote.data, size, 1);
	CHECK_PATTERN(remote.data + size, size, 1);
	CHECK_QUIET(p.a);
}

TEST(several_ranges_on_each_side)
{
	struct pair p = pair_open(OPTIONS(0));
	EACH(size, few_sizes) {
		note("%zu bytes", *size);
		size_t n = *size, cut = n / 3;
		struct buffer out = buffer_new(p.a, n, 1), in = buffer_new(p.a, n, 0);
		struct buffer first = buffer_new(p.b, cut, 0), second = buffer_new(p.b, n - cut, 0);
		struct window w1 = buffer_expose(p.b, first, BOTH_WAYS),
			      w2 = buffer_expose(p.b, second, BOTH_WAYS);
		struct fi_rma_iov remote[] = { { w1.address, cut, w1.key }, { w2.address, n - cut, w2.key } };
		struct iovec from[] = { { out.data, 1 }, { out.data + 1, n - 2 }, { out.data + n - 1, 1 } };
		struct iovec to[] = { { in.data + n / 2, n / 2 }, { in.data, n / 2 } };
		void *from_desc[] = { out.desc, out.desc, out.desc }, *to_desc[] = { in.desc, in.desc };

		POST(fi_writemsg(p.a->ep, &(struct fi_msg_rma){ from, from_desc, 3, PEER, remote, 2, CTX(1) },
				 FI_DELIVERY_COMPLETE));
		await(p.a, CTX(1));
		CHECK_PATTERN(first.data, cut, 1);
		CHECK_PATTERN_AT(second.data, n - cut, 1, cut);
		POST(fi_readmsg(p.a->ep, &(struct fi_msg_rma){ to, to_desc, 2, PEER, remote, 2, CTX(2) }, 0));
		await(p.a, CTX(2));
		CHECK_PATTERN(in.data + n / 2, n / 2, 1);
		CHECK_PATTERN_AT(in.data, n / 2, 1, n / 2);

		struct buffer whole = buffer_new(p.b, n, 0);
		struct window w = buffer_expose(p.b, whole, BOTH_WAYS);
		fill_pattern(in.data, n, 0);
		POST(fi_writev(p.a->ep, from, from_desc, 3, PEER, w.address, w.key, CTX(3)));
		await(p.a, CTX(3));
		POST(fi_readv(p.a->ep, to, to_desc, 2, PEER, w.address, w.key, CTX(4)));
		await(p.a, CTX(4));
		CHECK_PATTERN(whole.data, n, 1);
		CHECK_PATTERN_AT(in.data, n / 2, 1, n / 2);
	}
}

/* A large write, then a small write over its end, a read and a send, with no waiting between them. */
TEST(order)
{
	struct pair p = pair_open(OPTIONS(.order = FI_ORDER_WAW | FI_ORDER_RAW | FI_ORDER_SAW));
	EACH(size, few_sizes) {
		note("%zu bytes", *size);
		size_t n = *size;
		struct buffer large = buffer_new(p.a, n, 1), small = buffer_new(p.a, 4, 2),
			      in = buffer_new(p.a, 8, 0);
		struct buffer remote = buffer_new(p.b, n, 0);
		struct window w = buffer_expose(p.b, remote, BOTH_WAYS);
		POST(fi_write(p.a->ep, large.data, n, large.desc, PEER, w.address, w.key, CTX(1)));
		POST(fi_write(p.a->ep, small.data, 4, small.desc, PEER, w.address + n - 4, w.key, CTX(2)));
		POST(fi_read(p.a->ep, in.data, 8, in.desc, PEER, w.address + n - 8, w.key, CTX(3)));
		flush(p.a, PEER, p.b);
		CHECK_PATTERN(remote.data, n - 4, 1);
		CHECK_PATTERN(remote.data + n - 4, 4, 2);
		for (int i = 1; i <= 3; i++)
			await(p.a, CTX(i));
		CHECK_PATTERN_AT(in.data, 4, 1, n - 8);
		CHECK_PATTERN(in.data + 4, 4, 2);
	}
}

TEST(target_checks_key_range_and_access)
{
	struct pair p = pair_open(OPTIONS(0));
	EACH(size, few_sizes) {
		size_t n = *size;
		struct buffer local = buffer_new(p.a, n, 1), remote = buffer_new(p.b, n + 16, 2);
		struct buffer inner = part_of(remote, 8, n);
		struct window w = buffer_expose(p.b, inner, BOTH_WAYS),
			      closed = buffer_expose(p.b, inner, BOTH_WAYS);
		struct window readable = buffer_expose(p.b, inner, FI_REMOTE_READ);
		struct window writable = buffer_expose(p.b, inner, FI_REMOTE_WRITE);
		struct window private = buffer_expose(p.b, inner, FI_SEND | FI_RECV | FI_READ | FI_WRITE);

		note("a region that worked before it was closed");
		POST(fi_read(p.a->ep, local.data, n, local.desc, PEER, closed.address, closed.key, CTX(1)));
		await(p.a, CTX(1));
		fill_pattern(local.data, n, 1);
		window_close(p.b, closed);

		const struct {
			uint64_t address, read_key, write_key;
		} attempts[] = {
			{ w.address, w.key + 1, w.key + 1 },
			{ w.address, w.key ^ 1ull << 63, w.key ^ 1ull << 63 },
			{ w.address + 8, w.key, w.key },
			{ w.address - 8, w.key, w.key },
			{ -n + 8, w.key, w.key },
			{ w.address, writable.key, readable.key },
			{ w.address, private.key, private.key },
			{ w.address, closed.key, closed.key },
		};
		EACH(bad, attempts) {
			if (n == 8 && bad->address == -n + 8)
				continue;
			note("%zu bytes, attempt %td", n, bad - attempts);
			OK(write_with(p.a, local, bad->address, bad->write_key, FI_DELIVERY_COMPLETE));
			await_error(p.a, CTX(1), ANY_ERROR);
			POST(fi_read(p.a->ep, local.data, n, local.desc, PEER, bad->address, bad->read_key,
				     CTX(2)));
			await_error(p.a, CTX(2), ANY_ERROR);
			POST(fi_fetch_atomic(p.a->ep, local.data, 1, local.desc, local.data, local.desc, PEER,
					     bad->address + (bad->address == w.address + 8 ? n - 8 : 0),
					     bad->write_key, FI_UINT64, FI_SUM, CTX(3)));
			await_error(p.a, CTX(3), ANY_ERROR);
		}
		CHECK_PATTERN(remote.data, remote.size, 2);
		CHECK_PATTERN(local.data, n, 1);

		note("the pair still works");
		OK(write_with(p.a, local, w.address, w.key, FI_DELIVERY_COMPLETE));
		await(p.a, CTX(1));
		CHECK_PATTERN(inner.data, n, 1);
	}
	CHECK_QUIET(p.b);
}

TEST(one_bad_range_stops_the_whole_write)
{
	struct pair p = pair_open(OPTIONS(0));
	struct buffer out = buffer_new(p.a, 16, 1), remote = buffer_new(p.b, 16, 2);
	struct window w = buffer_expose(p.b, remote, BOTH_WAYS);
	struct fi_rma_iov ranges[] = { { w.address, 8, w.key }, { w.address + 8, 8, w.key + 1 } };
	struct iovec local = { out.data, 16 };
	POST(fi_writemsg(p.a->ep, &(struct fi_msg_rma){ &local, &out.desc, 1, PEER, ranges, 2, CTX(1) },
			 FI_DELIVERY_COMPLETE));
	await_error(p.a, CTX(1), ANY_ERROR);
	CHECK_PATTERN(remote.data, 16, 2);
}

TEST(requested_keys)
{
	struct node *node = node_open(OPTIONS(0));
	const uint64_t key = 0xfedcba9876543210;
	struct fid_mr *mr, *twin;
	char bytes[8];
	CHECK_EQ(node->info->domain_attr->mr_key_size, 8);
	OK(fi_mr_reg(node->domain, bytes, 8, BOTH_WAYS, 0, key, 0, &mr, NULL));
	CHECK_EQ(fi_mr_key(mr), key);
	FAILS(fi_mr_reg(node->domain, bytes, 8, BOTH_WAYS, 0, key, 0, &twin, NULL), FI_ENOKEY);
	OK(fi_close(&mr->fid));
	OK(fi_mr_regv(node->domain, &(struct iovec){ bytes, 8 }, 1, BOTH_WAYS, 0, key, 0, &mr, NULL));
	OK(fi_close(&mr->fid));
}

/* MPICH does this for dynamic windows. */
TEST(the_whole_address_space)
{
	struct pair p = pair_open(OPTIONS(0));
	struct fid_mr *mr;
	uint64_t target = 5, source = 6, old = 0;
	OK(fi_mr_reg(p.b->domain, NULL, SIZE_MAX, BOTH_WAYS, 0, 42, 0, &mr, NULL));
	POST(fi_read(p.a->ep, &old, 8, NULL, PEER, (uintptr_t)&target, 42, CTX(1)));
	await(p.a, CTX(1));
	OK(write_with(p.a, (struct buffer){ (char *)&source, 8 }, (uintptr_t)&target, 42,
		      FI_DELIVERY_COMPLETE));
	await(p.a, CTX(1));
	CHECK(old == 5 && target == 6);
	OK(fi_close(&mr->fid));
}

/* Bursts of short frames are packed in other ways than single ones. */
TEST(every_short_size_in_a_burst)
{
	enum { LONGEST = 300 };
	struct pair p = pair_open(OPTIONS(.order = FI_ORDER_SAW));
	struct buffer out = buffer_new(p.a, LONGEST, 1);
	char copy[LONGEST];
	fill_pattern(copy, LONGEST, 1);
	for (int injects = 0; injects < 2; injects++) {
		struct buffer remote = buffer_new(p.b, LONGEST * LONGEST, 0);
		struct window w = buffer_expose(p.b, remote, FI_REMOTE_WRITE);
		size_t longest = injects && p.a->info->tx_attr->inject_size < LONGEST
					 ? p.a->info->tx_attr->inject_size
					 : LONGEST;
		for (size_t size = 0; size < longest; size++) {
			uint64_t at = w.address + size * LONGEST;
			POST(injects ? fi_inject_write(p.a->ep, copy, size, PEER, at, w.key)
				     : fi_write(p.a->ep, out.data, size, out.desc, PEER, at, w.key, CTX(1)));
		}
		flush(p.a, PEER, p.b);
		for (size_t size = 0; size < longest; size++) {
			note("%zu bytes", size);
			if (!injects)
				await(p.a, CTX(1));
			CHECK_PATTERN(remote.data + size * LONGEST, size, 1);
			CHECK_PATTERN(remote.data + size * LONGEST + size, LONGEST - size, 0);
		}
	}
}

/* More than may go without an answer, and in every way of packing a frame. */
TEST(a_burst_of_injected_writes_with_data_is_reported_in_order)
{
	enum { WRITES = 600 };
	struct pair p = pair_open(OPTIONS(.order = FI_ORDER_WAW));
	size_t longest = p.a->info->tx_attr->inject_size < 300 ? p.a->info->tx_attr->inject_size : 300;
	struct buffer remote = buffer_new(p.b, WRITES * longest, 0);
	struct window w = buffer_expose(p.b, remote, FI_REMOTE_WRITE);
	char out[longest];
	fill_pattern(out, longest, 1);
	pair_connect(p);
	for (size_t i = 0; i < WRITES; i++)
		POST(fi_inject_writedata(p.a->ep, out, i % longest, ~i, PEER, w.address + i * longest,
					 w.key));
	for (size_t i = 0; i < WRITES; i++) {
		note("write %zu", i);
		struct completion got = await(p.b, NULL);
		CHECK(got.data == ~i && got.len == i % longest);
		CHECK_PATTERN(remote.data + i * longest, got.len, 1);
		CHECK_PATTERN(remote.data + i * longest + got.len, longest - got.len, 0);
	}
	CHECK_QUIET(p.a);
}

/* The target takes each burst in at once, so it can answer many together. */
TEST(each_write_of_a_burst_gets_its_own_result)
{
	struct pair p = pair_open(OPTIONS(0));
	struct buffer out = buffer_new(p.a, 8, 1), remote = buffer_new(p.b, 8 * 40, 0);
	struct window w = buffer_expose(p.b, remote, FI_REMOTE_WRITE);
	pair_connect(p);
	for (int count = 1; count <= 40; count++) {
		int refused = count % 2 ? count / 3 : -1;
		note("%d writes", count);
		fill_pattern(remote.data, remote.size, 0);
		for (int i = 0; i < count; i++)
			POST(fi_write(p.a->ep, out.data, 8, out.desc, PEER, w.address + 8 * i,
				      w.key + (i == refused), CTX(1 + i)));
		for (int i = 0; i < count; i++) {
			await_error(p.a, CTX(1 + i), i == refused ? ANY_ERROR : 0);
			CHECK_PATTERN(remote.data + 8 * i, 8, i != refused);
		}
		CHECK_EQ(backlog_size(p.a), 0);
	}
}

TEST(a_refused_inject_is_reported)
{
	struct pair p = pair_open(OPTIONS(0));
	struct buffer remote = buffer_new(p.b, 8, 2);
	struct window w = buffer_expose(p.b, remote, FI_REMOTE_READ);
	pair_connect(p);
	for (int i = 0; i < 3000; i++) {
		POST(i % 2 ? fi_inject_write(p.a->ep, "refused", 8, PEER, w.address, w.key)
			   : fi_inject_writedata(p.a->ep, "refused", 8, i, PEER, w.address, w.key));
		await_error(p.a, NULL, ANY_ERROR);
	}
	CHECK_PATTERN(remote.data, 8, 2);
	CHECK_QUIET(p.a);
	CHECK_QUIET(p.b);
}
