/* Which path a transfer takes, and the options that steer it. */
#include "common.h"

#include <sys/uio.h>

static void swap_and_count(struct process other)
{
	struct node *node = node_open(OPTIONS(0));
	introduce(node, other);
	swap(node, other, buffer_new(node, SHORT, 0), buffer_new(node, SHORT, 0), 1);
	struct buffer out = buffer_new(node, LONG, 0), in = buffer_new(node, LONG, 0);
	swap(node, other, out, in, 3);
	swap(node, other, out, in, 5);
	meet(other);
	const char *log = close_for_statistics();
	bool has_gdrcopy = is_simulated() || !access("/dev/gdrdrv", R_OK | W_OK);
	CHECK(bytes_by(log, has_gdrcopy ? "gdrcopy" : "staged") >= 2 * SHORT);
	if (route() == BY_IPC)
		CHECK(bytes_by(log, "relay") == 2 * LONG && bytes_by(log, "ipc") == LONG);
	else if (route() == BY_ADAPTER)
		CHECK(bytes_by(log, "gpudirect") == 4 * LONG &&
		      (!is_simulated() || driver_calls("cuFlushGPUDirectRDMAWrites")));
	else
		CHECK(bytes_by(log, "staged") >= 2 * LONG);
}

TEST(the_best_is_chosen_and_counted)
{
	setenv("SELVEDGE_STATS", "1", 1);
	in_two_processes(swap_and_count);
}

TEST_ON(peer_memory_stands_in_for_dma_buf, "verbs;ofi_rxm")
{
	driver_fail("cuMemGetHandleForAddressRange", 0, 1000);
	exchange_size(pair_open(OPTIONS(0)), LONG);
	CHECK(driver_calls("nvidia_peermem") == 2 && !driver_calls("cuMemcpyDtoHAsync_v2"));
}

TEST_ON(dma_buf_can_be_turned_off, "verbs;ofi_rxm")
{
	driver_calls(NULL);
	setenv("FI_HMEM_CUDA_USE_DMABUF", "0", 1);
	exchange_size(pair_open(OPTIONS(0)), LONG);
	CHECK(driver_calls("nvidia_peermem") == 2 && !driver_calls("cuMemGetHandleForAddressRange"));
}

static int set_option(struct node *node, int name, const void *value, size_t size)
{
	return fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, name, value, size);
}

static struct pair pair_with(int name, const void *value, size_t size)
{
	struct pair p = { node_open(OPTIONS(.disabled = true)), node_open(OPTIONS(.disabled = true)) };
	OK(set_option(p.a, name, value, size) ?: fi_enable(p.a->ep));
	OK(set_option(p.b, name, value, size) ?: fi_enable(p.b->ep));
	node_insert(p.a, node_name(p.b));
	node_insert(p.b, node_name(p.a));
	return p;
}

TEST(peer_to_peer_can_be_turned_off)
{
	setenv("SELVEDGE_STATS", "1", 1);
	struct pair p = pair_with(FI_OPT_FI_HMEM_P2P, &(int){ FI_HMEM_P2P_DISABLED }, sizeof(int));
	int mode;
	OK(fi_getopt(&p.a->ep->fid, FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P, &mode, &(size_t){ sizeof mode }));
	CHECK_EQ(mode, FI_HMEM_P2P_DISABLED);
	FAILS(set_option(p.a, FI_OPT_FI_HMEM_P2P, &(int){ FI_HMEM_P2P_REQUIRED }, sizeof(int)),
	      FI_EOPNOTSUPP);
	FAILS(set_option(p.a, FI_OPT_FI_HMEM_P2P, &(int){ 99 }, sizeof(int)), FI_EINVAL);
	exchange_size(p, LONG);
	access_remotely(p, buffer_new(p.a, LONG, 0), buffer_new(p.b, LONG, 0), 1);
	const char *log = close_for_statistics();
	CHECK_EQ(bytes_by(log, "ipc") + bytes_by(log, "gpudirect"), 0);
}

static long compute_calls(void)
{
	return driver_calls("cuPointerGetAttributes") + driver_calls("cuCtxPushCurrent_v2");
}

TEST(the_compute_api_can_be_forbidden)
{
	driver_calls(NULL);
	struct pair p = pair_with(OPT_CUDA_API_PERMITTED, &(bool){ false }, sizeof(bool));
	static const size_t sizes[] = { SHORT, MIDDLING, 5 * MIB };
	EACH(size, sizes) {
		struct buffer out = buffer_new(p.a, *size, 1), in = buffer_new(p.b, *size, 0);
		struct window w = buffer_expose(p.b, in, FI_REMOTE_WRITE);
		long before = compute_calls();
		exchange(p, out, in, 2);
		fill_pattern(out.data, *size, 3);
		POST(fi_write(p.a->ep, out.data, *size, out.desc, PEER, w.address, w.key, CTX(1)));
		await(p.a, CTX(1));
		CHECK_PATTERN(in.data, *size, 3);
		CHECK_EQ(compute_calls(), before);
	}
}

/* The dma-buf was made at registration, and the adapter's own read stands in for the driver's flush. */
TEST_ON(an_adapter_needs_no_compute_api, "verbs;ofi_rxm")
{
	driver_fail("nvidia_peermem", 0, 1000);
	exchange_size(pair_with(OPT_CUDA_API_PERMITTED, &(bool){ false }, sizeof(bool)), LONG);
	CHECK_EQ(driver_calls("ibv_reg_dmabuf_mr"), 2);
	CHECK(!driver_calls("gdr_copy_from_mapping") && !driver_calls("gdr_copy_to_mapping"));
}

TEST(it_cannot_be_forbidden_without_gdrcopy)
{
	setenv("FI_HMEM_CUDA_USE_GDRCOPY", "0", 1);
	struct node *node = node_open(OPTIONS(.disabled = true));
	FAILS(set_option(node, OPT_CUDA_API_PERMITTED, &(bool){ false }, sizeof(bool)), FI_EOPNOTSUPP);
	OK(set_option(node, OPT_CUDA_API_PERMITTED, &(bool){ true }, sizeof(bool)));
}

static size_t overridden;
/* What each copy to the GPU tries to close. */
static struct fid *in_use[2];

static ssize_t copy_from(void *to, size_t size, enum fi_hmem_iface iface, uint64_t device,
			 const struct iovec *from, size_t count, uint64_t offset)
{
	CHECK(iface == FI_HMEM_CUDA && device == 0 && count == 1 && offset + size <= from->iov_len);
	memory->load(to, (char *)from->iov_base + offset, size);
	overridden += size;
	return size;
}

static ssize_t copy_to(enum fi_hmem_iface iface, uint64_t device, const struct iovec *to, size_t count,
		       uint64_t offset, const void *from, size_t size)
{
	CHECK(iface == FI_HMEM_CUDA && device == 0 && count == 1 && offset + size <= to->iov_len);
	EACH(object, in_use)
		if (*object)
			FAILS(fi_close(*object), FI_EBUSY);
	memory->store((char *)to->iov_base + offset, from, size);
	overridden += size;
	return size;
}

TEST(copies_can_be_overridden)
{
	struct pair p = pair_open(OPTIONS(0));
	struct fi_hmem_override_ops ops = { sizeof ops, copy_from };
	FAILS(fi_set_ops(&p.a->domain->fid, FI_SET_OPS_HMEM_OVERRIDE, 0, &ops, NULL), FI_EINVAL);
	ops.copy_to_hmem_iov = copy_to;
	pair_connect(p);
	OK(fi_set_ops(&p.a->domain->fid, FI_SET_OPS_HMEM_OVERRIDE, 0, &ops, NULL));
	exchange_size(p, MIDDLING);
	CHECK_EQ(overridden, MIDDLING);
	exchange_size((struct pair){ p.b, p.a }, MIDDLING);
	CHECK_EQ(overridden, 2 * MIDDLING);
}

TEST(an_override_cannot_close_what_it_is_copying_for)
{
	struct pair p = pair_open(OPTIONS(0));
	struct fi_hmem_override_ops ops = { sizeof ops, copy_from, copy_to };
	pair_connect(p);
	OK(fi_set_ops(&p.b->domain->fid, FI_SET_OPS_HMEM_OVERRIDE, 0, &ops, NULL));
	struct buffer out = buffer_new(p.a, MIDDLING, 1), in = buffer_new(p.b, MIDDLING, 0);
	struct window w = buffer_expose(p.b, in, FI_REMOTE_WRITE);
	in_use[0] = &w.mr->fid, in_use[1] = &p.b->ep->fid;
	POST(fi_write(p.a->ep, out.data, MIDDLING, out.desc, PEER, w.address, w.key, CTX(1)));
	await(p.a, CTX(1));
	CHECK_EQ(overridden, MIDDLING);
	CHECK_PATTERN(in.data, MIDDLING, 1);
	in_use[0] = NULL;
	exchange(p, out, in, 2);
}

TEST(a_dma_buf_can_be_registered)
{
	struct pair p = pair_open(OPTIONS(0));
	struct buffer whole = buffer_new(p.b, 2 * LONG, 0), out = buffer_new(p.a, LONG, 1);
	char *base = whole.data + (-(uintptr_t)whole.data % 4096);
	struct {
		int fd;
		uint64_t offset;
		size_t len;
		void *base_addr;
	} dma_buf = { .offset = 5000, .len = LONG, .base_addr = base };
	int is_supported;
	CUDA(cuDeviceGetAttribute, &is_supported, DMA_BUF_SUPPORTED, 0);
	if (!is_supported)
		skip("this GPU has no dma-buf");
	cuda_enter();
	CUDA(cuMemGetHandleForAddressRange, &dma_buf.fd, base, MIB, 1, 0ULL);
	cuda_leave();
	struct fi_mr_attr attr = { (void *)&dma_buf, 1, FI_RECV | FI_REMOTE_WRITE, .requested_key = 1,
				   .iface = FI_HMEM_CUDA };
	struct fid_mr *mr;
	OK(fi_mr_regattr(p.b->domain, &attr, MR_DMABUF, &mr));
	close(dma_buf.fd);
	POST(fi_write(p.a->ep, out.data, LONG, out.desc, PEER, 0, fi_mr_key(mr), CTX(1)));
	await(p.a, CTX(1));
	CHECK_PATTERN(base + 5000, LONG, 1);
	exchange(p, out, (struct buffer){ base + 5000, LONG, fi_mr_desc(mr) }, 2);
	OK(fi_close(&mr->fid));
}

TEST(bad_requests_are_refused)
{
	struct pair p = pair_open(OPTIONS(0));
	struct buffer data = buffer_new(p.a, MIDDLING, 1);
	struct iovec range = { data.data, 100 * MIB };
	struct fi_mr_attr attr = { &range, 1, FI_SEND, .requested_key = 1, .iface = FI_HMEM_CUDA };
	struct fid_mr *mr;
	FAILS(fi_mr_regattr(p.a->domain, &attr, 0, &mr), FI_EINVAL);
	FAILS(fi_send(p.a->ep, data.data, range.iov_len, NULL, PEER, NULL), FI_EINVAL);
	range.iov_len = MIDDLING;
	attr.iface = FI_HMEM_ROCR;
	CHECK(fi_mr_regattr(p.a->domain, &attr, 0, &mr) < 0);
	exchange_size(p, MIDDLING);
}
