/* Driver calls that fail. Each operation still ends once, with the right bytes or with an error.
 * `fail-in-turn` takes the whole conformance suite through each call failing every time. */
#include "common.h"

static const char *const calls[] = {
	"cuPointerGetAttributes",
	"cuPointerSetAttribute",
	"cuCtxGetId",
	"cuCtxPushCurrent_v2",
	"cuCtxPopCurrent_v2",
	"cuThreadExchangeStreamCaptureMode",
	"cuStreamCreate",
	"cuStreamSynchronize",
	"cuStreamDestroy_v2",
	"cuEventCreate",
	"cuEventRecord",
	"cuEventQuery",
	"cuEventDestroy_v2",
	"cuMemHostRegister_v2",
	"cuMemHostUnregister",
	"cuMemcpyHtoDAsync_v2",
	"cuMemcpyDtoHAsync_v2",
	"cuMemcpyDtoDAsync_v2",
	"cuIpcGetMemHandle",
	"cuDeviceGet",
	"cuDeviceGetAttribute",
	"cuMemGetHandleForAddressRange",
	"cuFlushGPUDirectRDMAWrites",
	"ibv_reg_dmabuf_mr",
	"fi_mr_regattr",
	"gdr_open",
	"gdr_close",
	"gdr_driver_get_version",
	"gdr_pin_buffer",
	"gdr_unpin_buffer",
	"gdr_map",
	"gdr_unmap",
	"gdr_get_info_v2",
	"gdr_copy_to_mapping",
	"gdr_copy_from_mapping",
};

/* Whether an operation that was posted with this result ends well. */
static bool ends_well(struct node *node, long posted, void *context)
{
	return posted == 0 && !await_outcome(node, context).err;
}

/* Returns how many operations failed. The receive and the send have no descriptor. */
static int try_everything(struct pair p, struct buffer out, struct buffer in, struct window w)
{
	int failures = 0;
	fill_pattern(out.data, out.size, 1);
	fill_pattern(in.data, in.size, 0);
	long receiving = RETRY(fi_recv(p.b->ep, in.data, in.size, NULL, FI_ADDR_UNSPEC, CTX(1)));
	struct fi_msg message = { &(struct iovec){ out.data, out.size }, NULL, 1, PEER, CTX(2) };
	bool sent = !receiving &&
		    ends_well(p.a, RETRY(fi_sendmsg(p.a->ep, &message, FI_DELIVERY_COMPLETE | FI_COMPLETION)),
			      CTX(2));
	if (!receiving && !sent)
		fi_cancel(&p.b->ep->fid, CTX(1));
	if (ends_well(p.b, receiving, CTX(1)))
		CHECK_PATTERN(in.data, in.size, 1);
	else
		failures++;

	fill_pattern(out.data, out.size, 2);
	if (ends_well(p.a,
		      RETRY(fi_write(p.a->ep, out.data, out.size, out.desc, PEER, w.address, w.key, CTX(3))),
		      CTX(3)))
		CHECK_PATTERN(in.data, in.size, 2);
	else
		failures++;

	fill_pattern(in.data, in.size, 3);
	if (ends_well(p.a,
		      RETRY(fi_read(p.a->ep, out.data, out.size, out.desc, PEER, w.address, w.key, CTX(4))),
		      CTX(4)))
		CHECK_PATTERN(out.data, out.size, 3);
	else
		failures++;

	fill_pattern(in.data, 8, 4);
	long fetching = RETRY(fi_fetch_atomic(p.a->ep, out.data + 8, 1, out.desc, out.data, out.desc, PEER,
					      w.address, w.key, FI_UINT64, FI_SUM, CTX(5)));
	if (ends_well(p.a, fetching, CTX(5)))
		CHECK_PATTERN(out.data, 8, 4);
	else
		failures++;
	/* A connection that was ended reports the messages that it had not confirmed, with no context. */
	struct node *ends[] = { p.a, p.b };
	EACH(node, ends)
		while (backlog_size(*node))
			CHECK(failures && !await_error(*node, ANY_CONTEXT, ANY_ERROR).context);
	return failures;
}

/* Makes every listed call fail `count` times, after `skip` have worked. Says whether the first was reached.
 */
static bool run_with(const char *const *names, size_t how_many, long skip, long count, size_t size,
		     int *failures)
{
	struct pair p = pair_open(OPTIONS(0));
	struct buffer out = buffer_new(p.a, size, 0), in = buffer_new(p.b, size, 0);
	struct window w = buffer_expose(p.b, in, FI_REMOTE_READ | FI_REMOTE_WRITE);
	pair_connect(p);
	for (size_t i = 0; i < how_many; i++)
		driver_fail(names[i], skip, count);
	*failures = try_everything(p, out, in, w);
	node_close_all();
	bool reached = driver_fail(names[0], 0, 0);
	for (size_t i = 1; i < how_many; i++)
		driver_fail(names[i], 0, 0);
	CHECK_EQ(driver_holds("pin") + driver_holds("stream") + driver_holds("event") +
			 driver_holds("pinned host byte"),
		 0);
	return reached;
}

static const size_t sizes[] = { SHORT, MIDDLING, 300000 };

static void fail_each_call_once(void)
{
	int failures, runs = 0;
	EACH(size, sizes)
		EACH(call, calls)
			for (long skip = 0, reached = true; reached; skip += 1 + skip / 3) {
				note("%zu bytes, with %s failing after %ld calls", *size, *call, skip);
				runs += reached = run_with(call, 1, skip, 1, *size, &failures);
				CHECK(reached || !failures);
			}
	CHECK(runs > COUNT(calls));
}

TEST_ON(each_call_fails_once, "shm,selvedge") { fail_each_call_once(); }

TEST_ON(each_call_for_an_adapter_fails_once, "verbs;ofi_rxm")
{
	static const char *const names[] = { "cuDeviceGet", "cuDeviceGetAttribute",
					     "cuMemGetHandleForAddressRange", "cuFlushGPUDirectRDMAWrites",
					     "ibv_reg_dmabuf_mr" };
	int failures;
	EACH(name, names)
		for (long skip = 0; skip < 2; skip++) {
			note("%s failing after %ld calls", *name, skip);
			CHECK(run_with(name, 1, skip, 1, LONG, &failures) && !failures);
		}
}

TEST_ON(each_call_fails_once_without_gdrcopy, "shm,tcp")
{
	setenv("FI_HMEM_CUDA_USE_GDRCOPY", "0", 1);
	fail_each_call_once();
}

TEST(memory_that_cannot_be_told_apart_is_refused)
{
	static const char *const queries[] = { "cuPointerGetAttribute", "cuPointerGetAttributes" };
	int failures;
	CHECK(run_with(queries, 2, 0, 1000, SHORT, &failures) && failures);
}

TEST(a_copy_with_no_way_left_is_an_error)
{
	static const char *const loads[] = { "cuMemcpyDtoHAsync_v2", "gdr_copy_from_mapping" };
	static const char *const stores[] = { "cuMemcpyHtoDAsync_v2", "gdr_copy_to_mapping" };
	setenv("FI_HMEM_DISABLE_P2P", "1", 1);
	int failures;
	EACH(size, sizes) {
		note("%zu bytes", *size);
		CHECK(run_with(loads, 2, 0, 1000, *size, &failures) && failures == 4);
		CHECK(run_with(stores, 2, 0, 1000, *size, &failures) && failures == 4);
	}
}
