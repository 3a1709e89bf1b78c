/* No transfer waits for a kernel, which may be spinning for that very transfer. */
#include "common.h"

#define CU_AS(type, name, ...) CUDA(name, __VA_ARGS__)
#include "../../bench/yardstick-gpu/spin.h"

static void *stream;

/* Starts a kernel that ends once the words at `offset` are the same. It has more patience than a case. */
static void spin_for(char *word, size_t offset, bool fills_gpu, const char *expected)
{
	uint64_t value;
	memory->load(&value, expected + offset, sizeof value);
	cuda_enter();
	CUDA(cuStreamCreate, &stream, 1);
	launch_spin(word + offset, value, 3 * patience * 1e9, stream, fills_gpu);
	CUDA(cuCtxSetCurrent, NULL);
}

static bool is_spinning(void)
{
	cuda_enter();
	int status = ((int (*)(void *))cuda_symbol("cuStreamQuery"))(stream);
	CUDA(cuCtxSetCurrent, NULL);
	return status;
}

static void join_kernel(void)
{
	UNTIL(!is_spinning());
	cuda_enter();
	CUDA(cuStreamDestroy_v2, stream);
	cuda_leave();
}

/* Ends a kernel that spins for `flag` to be as `raised` is. */
static void raise_flag(struct buffer flag, struct buffer raised)
{
	uint64_t value;
	CHECK(is_spinning());
	cuda_enter();
	CUDA(cuMemcpy, &value, raised.data, sizeof value);
	CUDA(cuMemcpy, flag.data, &value, sizeof value);
	cuda_leave();
	join_kernel();
}

static void with_kinds(void (*body)(struct process))
{
	static const char *const kinds[] = { "cuda", "cuda-virtual", "cuda-pooled" };
	EACH(kind, kinds) {
		note("%s", *kind);
		CHECK(choose_memory(*kind));
		in_two_children(body);
	}
}

/* Both kernels fill the GPU, and end only when their programs have seen the completions. */
static void complete_beside_kernels(struct process other)
{
	struct node *node = connected_node(other, OPTIONS(0));
	struct buffer data = buffer_new(node, LONG, 1), flag = buffer_new(node, 8, 0),
		      raised = buffer_new(node, 8, 1);
	transfer(node, other, data);
	fill_pattern(data.data, LONG, 2 * is_parent(other));
	spin_for(flag.data, 0, true, raised.data);
	meet(other);
	transfer(node, other, data);
	meet(other);
	raise_flag(flag, raised);
	CHECK_PATTERN(data.data, LONG, 2);
	meet(other);
}

TEST_ON(a_message_completes_while_kernels_fill_the_gpu, "shm,tcp") { with_kinds(complete_beside_kernels); }

/* With no memory for a trial, the copy itself is caught behind the kernel. A relay is allocated before that.
 */
static void be_caught(struct process other)
{
	struct node *node = connected_node(other, OPTIONS(0));
	struct buffer data = buffer_new(node, LONG, is_parent(other)), expected = buffer_new(node, LONG, 1);
	driver_fail("cuMemCreate", strcmp(memory->name, "cuda-virtual") != 0, 1000);
	if (!is_parent(other))
		spin_for(data.data, LONG - 8, true, expected.data);
	meet(other);
	transfer(node, other, data);
	if (!is_parent(other))
		join_kernel();
	/* The buffer is the program's again, so the late copy must have landed. */
	CHECK_PATTERN(data.data, LONG, 1);
	fill_pattern(data.data, LONG, 3);
	meet(other);
	progress_for(0.01);
	CHECK_PATTERN(data.data, LONG, 3);
	CHECK(bytes_by(close_for_statistics(), "staged") >= LONG / 2);
}

TEST_ON(a_copy_that_does_not_start_is_staged_too, "shm")
{
	driver_calls(NULL);
	with_kinds(be_caught);
}

/* The target's copy is caught, and its kernel ends only once the reader has the bytes. */
static void be_caught_serving(struct process other)
{
	struct node *node = connected_node(other, OPTIONS(0));
	struct buffer data = buffer_new(node, LONG, is_parent(other)), flag = buffer_new(node, 8, 0);
	struct window window;
	uint64_t word;
	if (is_parent(other)) {
		window = buffer_expose(node, data, FI_REMOTE_READ);
		driver_fail("cuMemCreate", strcmp(memory->name, "cuda-virtual") != 0, 1000);
		spin_for(flag.data, 0, true, data.data);
		tell(other, &window, sizeof window);
		meet(other);
		hear(other, &word, sizeof word);
		memory->store(flag.data, &word, sizeof word);
		join_kernel();
	} else {
		hear(other, &window, sizeof window);
		POST(fi_read(node->ep, data.data, LONG, data.desc, PEER, window.address, window.key, CTX(1)));
		UNTIL((memory->load(&word, data.data + LONG - 8, sizeof word), word));
		meet(other);
		CHECK_EQ(backlog_size(node), 0);
		memory->load(&word, data.data, sizeof word);
		tell(other, &word, sizeof word);
		await(node, CTX(1));
		CHECK_PATTERN(data.data, LONG, 1);
		fill_pattern(data.data, LONG, 3);
		progress_for(0.01);
		CHECK_PATTERN(data.data, LONG, 3);
	}
	meet(other);
}

TEST_ON(so_is_one_that_answers_a_read, "shm")
{
	driver_calls(NULL);
	with_kinds(be_caught_serving);
}

/* The sender's copy into the relay is caught, and its kernel ends only once the receiver has the bytes. */
static void be_caught_sending(struct process other)
{
	struct node *node = connected_node(other, OPTIONS(0));
	struct buffer data = buffer_new(node, LONG, is_parent(other)), flag = buffer_new(node, 8, 0);
	uint64_t last;
	if (is_parent(other)) {
		driver_fail("cuMemCreate", 0, 1000);
		spin_for(flag.data, 0, true, data.data);
		POST(fi_send(node->ep, data.data, LONG, data.desc, PEER, CTX(1)));
		meet(other);
		CHECK_EQ(backlog_size(node), 0);
		hear(other, &last, sizeof last);
		memory->store(flag.data, &last, sizeof last);
		join_kernel();
	} else {
		POST(fi_recv(node->ep, data.data, LONG, data.desc, FI_ADDR_UNSPEC, CTX(1)));
		UNTIL((memory->load(&last, data.data + LONG - 8, sizeof last), last));
		meet(other);
		memory->load(&last, data.data, sizeof last);
		tell(other, &last, sizeof last);
	}
	await(node, CTX(1));
	CHECK_PATTERN(data.data, LONG, 1);
	meet(other);
}

TEST_ON(so_is_one_into_a_relay, "shm")
{
	driver_calls(NULL);
	CHECK(choose_memory("cuda-pooled"));
	in_two_processes(be_caught_sending);
}

static bool registers_each;

/* As an MPI library does that keeps no regions. */
static void transfer_once(struct node *node, struct process other, struct buffer data)
{
	if (!registers_each)
		return transfer(node, other, data);
	struct window region = buffer_expose(node, data, FI_SEND | FI_RECV);
	data.desc = fi_mr_desc(region.mr);
	transfer(node, other, data);
	window_close(node, region);
}

/* The sender frees what it has sent, and sends from new memory, while the receiver's kernel spins for that.
 */
static void reuse_an_address(struct process other)
{
	struct node *node = connected_node(other, OPTIONS(0));
	struct buffer data = { memory->allocate(LONG), LONG }, expected = buffer_new(node, LONG, 2);
	fill_pattern(data.data, LONG, 1);
	transfer_once(node, other, data);
	if (!is_parent(other))
		spin_for(data.data, LONG - 8, false, expected.data);
	meet(other);
	transfer_once(node, other, (struct buffer){ data.data, LONG / 2 });
	if (is_parent(other)) {
		memory->release(data.data);
		fill_pattern(data.data = memory->allocate(LONG), LONG, 2);
	}
	transfer_once(node, other, data);
	if (!is_parent(other))
		join_kernel();
	CHECK_PATTERN(data.data, LONG, 2);
	meet(other);
	memory->release(data.data);
}

TEST_ON(closing_an_import_holds_up_no_message, "shm")
{
	with_kinds(reuse_an_address);
	registers_each = true;
	with_kinds(reuse_an_address);
}

/* Imports and relays, on the GPU and on the host, are let go while both processes' kernels run. */
static void idle_beside_kernels(struct process other)
{
	struct node *node = connected_node(other, OPTIONS(0));
	struct buffer flag = buffer_new(node, 8, 0), raised = buffer_new(node, 8, 1);
	struct buffer data = { memory->allocate(LONG), LONG }, host = { malloc(LONG), LONG };
	for (int round = 0; round < 2; round++) {
		transfer(node, other, data);
		transfer(node, other, is_parent(other) ? data : host);
		if (round == 0) {
			spin_for(flag.data, 0, false, raised.data);
			progress_for(1.2);
		}
	}
	raise_flag(flag, raised);
	meet(other);
	memory->release(data.data);
	free(host.data);
}

TEST_ON(nor_does_letting_go_of_what_is_idle, "shm") { with_kinds(idle_beside_kernels); }
