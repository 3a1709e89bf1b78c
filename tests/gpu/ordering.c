/* A transfer comes after the program's own blocking copies, though they may return before their bytes land.
 */
#include "common.h"

static const char *const kinds[] = { "cuda", "cuda-undescribed", "cuda-pooled", "cuda-virtual",
				     "cuda-virtual-host" };
static const size_t sizes[] = { SHORT, MIDDLING, LONG };

static void copy_and_do_not_wait(void *to, const void *from, size_t size)
{
	cuda_enter();
	CUDA(cuMemcpyDtoD_v2, to, from, size);
	CUDA(cuCtxSetCurrent, NULL);
}

/* The first copy is made before the library has seen the buffer, and the second after. */
static void send_what_was_copied(struct process parent)
{
	struct pair p = pair_open(OPTIONS(0));
	EACH(size, sizes) {
		char *source = memory->allocate(*size), *out = memory->allocate(*size), *in = malloc(*size);
		for (unsigned seed = 1; seed <= 2; seed++) {
			note("%zu bytes of %s, copy %u", *size, memory->name, seed);
			fill_pattern(source, *size, seed);
			copy_and_do_not_wait(out, source, *size);
			POST(fi_recv(p.b->ep, in, *size, NULL, FI_ADDR_UNSPEC, CTX(1)));
			POST(fi_send(p.a->ep, out, *size, NULL, PEER, CTX(2)));
			await(p.a, CTX(2));
			await(p.b, CTX(1));
			CHECK_PATTERN(in, *size, seed);
		}

		/* Nor may a copy land on top of a later message. */
		char *fresh = memory->allocate(*size);
		fill_pattern(source, *size, 3);
		copy_and_do_not_wait(fresh, source, *size);
		POST(fi_recv(p.b->ep, fresh, *size, NULL, FI_ADDR_UNSPEC, CTX(1)));
		POST(fi_send(p.a->ep, in, *size, NULL, PEER, CTX(2)));
		await(p.a, CTX(2));
		await(p.b, CTX(1));
		CHECK_PATTERN(fresh, *size, 2);
		free(in);
	}
}

/* Each has a process of its own, because a context keeps its flags. */
static void with_each_kind(void)
{
	EACH(kind, kinds) {
		CHECK(choose_memory(*kind));
		process_join(process_start(send_what_was_copied));
	}
}

TEST(a_blocking_copy_comes_first) { with_each_kind(); }

TEST(also_before_cuda_12_1)
{
	driver_calls(NULL);
	setenv("SIMULATED_GPU_VERSION", "12000", 1);
	with_each_kind();
}

TEST_ON(before_cuda_12_1_peers_get_only_memory_that_can_be_ordered, "shm")
{
	driver_calls(NULL);
	setenv("SIMULATED_GPU_VERSION", "12000", 1);
	capture_log();
	struct node *node = node_open(OPTIONS(0));
	struct fid_mr *mr;
	buffer_expose(node, buffer_new(node, SHORT, 0), FI_REMOTE_READ);
	CHECK(choose_memory("cuda-pooled"));
	void *pooled = memory->allocate(SHORT);
	FAILS(fi_mr_reg(node->domain, pooled, SHORT, FI_REMOTE_READ, 0, 99, 0, &mr, NULL), FI_EOPNOTSUPP);
	CHECK(strstr(captured_log(), "before CUDA 12.1"));
	OK(fi_mr_reg(node->domain, pooled, SHORT, FI_SEND, 0, 99, 0, &mr, NULL));
	OK(fi_close(&mr->fid));
	CHECK(choose_memory("cuda"));
}

TEST_ON(registered_memory_waits_for_no_kernel, "shm,tcp")
{
	static const char *const registered[] = { "cuda", "cuda-pooled", "cuda-virtual" };
	driver_calls(NULL);
	EACH(kind, registered) {
		CHECK(choose_memory(*kind));
		struct pair p = pair_open(OPTIONS(0));
		struct buffer out = buffer_new(p.a, LONG, 0), in = buffer_new(p.b, LONG, 0);
		long before = driver_calls("cuStreamQuery");
		exchange(p, out, in, 1);
		out.size = in.size = SHORT;
		exchange(p, out, in, 2);
		CHECK_EQ(driver_calls("cuStreamQuery"), before);
		node_close_all();
	}
}

TEST_ON(a_kernel_that_waits_for_the_message_is_given_up_on, "shm")
{
	driver_calls(NULL);
	setenv("SIMULATED_GPU_KERNEL", "1", 1);
	capture_log();
	struct pair p = pair_open(OPTIONS(0));
	EACH(size, sizes)
		exchange_size(p, *size);
	const char *warning = strstr(captured_log(), "default stream has been busy");
	CHECK(warning && !strstr(warning + 1, "default stream has been busy"));
}

TEST_ON(host_pages_may_be_open_to_another_gpu_alone, "shm")
{
	const int rights[3] = { 1, 1, 3 };
	void *second;
	driver_calls(NULL);
	CHECK(choose_memory("cuda-virtual-host"));
	struct pair p = pair_open(OPTIONS(0));
	char *out = memory->allocate(MIDDLING), in[MIDDLING];
	fill_pattern(out, MIDDLING, 1);
	CUDA(cuDevicePrimaryCtxRetain, &second, 1);
	CUDA(cuMemSetAccess, out, (size_t)MIDDLING, rights, (size_t)1);
	POST(fi_recv(p.b->ep, in, MIDDLING, NULL, FI_ADDR_UNSPEC, CTX(1)));
	POST(fi_send(p.a->ep, out, MIDDLING, NULL, PEER, CTX(2)));
	await(p.a, CTX(2));
	await(p.b, CTX(1));
	CHECK_PATTERN(in, MIDDLING, 1);
}
