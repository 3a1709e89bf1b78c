/* No copy holds up its endpoint. The simulated driver counts the waits, and lands a copy only when it is
 * asked. */
#include "common.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/uio.h>

enum { MESSAGES = 16 };

static struct pair connected_without_gdrcopy(void)
{
	driver_calls(NULL);
	setenv("FI_HMEM_CUDA_USE_GDRCOPY", "0", 1);
	struct pair p = pair_open(OPTIONS(.threading = FI_THREAD_SAFE));
	pair_connect(p);
	return p;
}

static void send_before_any_receive(struct pair p, struct buffer out)
{
	for (size_t i = 0; i < MESSAGES; i++)
		POST(fi_send(p.a->ep, out.data + i * MIDDLING, MIDDLING, out.desc, PEER, CTX(1)));
	for (size_t i = 0; i < MESSAGES; i++)
		await(p.a, CTX(1));
	progress_for(0.02);
}

static void receive_all(struct node *node, struct buffer in)
{
	for (size_t i = 0; i < MESSAGES; i++)
		POST(fi_recv(node->ep, in.data + i * MIDDLING, MIDDLING, in.desc, FI_ADDR_UNSPEC, CTX(2)));
}

TEST_ON(none_for_messages_that_came_first, "shm,tcp")
{
	struct pair p = connected_without_gdrcopy();
	struct buffer out = buffer_new(p.a, MESSAGES * MIDDLING, 1), in = buffer_new(p.b, out.size, 0);
	long before = driver_calls("a wait");
	send_before_any_receive(p, out);
	receive_all(p.b, in);
	node_close_endpoint(p.a);
	for (size_t i = 0; i < MESSAGES; i++)
		CHECK_EQ(await(p.b, CTX(2)).len, MIDDLING);
	CHECK_EQ(driver_calls("a wait"), before);
	CHECK_PATTERN(in.data, in.size, 1);
}

TEST_ON(closing_lands_what_was_on_its_way_to_a_receive, "shm,tcp")
{
	struct pair p = connected_without_gdrcopy();
	struct buffer out = buffer_new(p.a, MESSAGES * MIDDLING, 1), in = buffer_new(p.b, out.size, 0);
	send_before_any_receive(p, out);
	receive_all(p.b, in);
	node_close_endpoint(p.b);
	fill_pattern(in.data, in.size, 2);
	node_close(p.a);
	cuda_enter();
	CUDA(cuCtxSynchronize);
	cuda_leave();
	CHECK_PATTERN(in.data, in.size, 2);
}

TEST_ON(none_for_buffers_in_pieces, "shm,tcp")
{
	struct pair p = connected_without_gdrcopy();
	static const size_t sizes[] = { MIDDLING, LONG };
	EACH(size, sizes) {
		struct buffer out = buffer_new(p.a, *size, 1), in = buffer_new(p.b, *size, 0);
		size_t third = *size / 3, half = *size / 2;
		struct iovec from[] = { { out.data, third }, { out.data + third, *size - third } };
		struct iovec to[] = { { in.data, half }, { in.data + half, *size - half } };
		long before = driver_calls("a wait");
		POST(fi_recvv(p.b->ep, to, ((void *[]){ in.desc, in.desc }), 2, FI_ADDR_UNSPEC, CTX(2)));
		POST(fi_sendv(p.a->ep, from, ((void *[]){ out.desc, out.desc }), 2, PEER, CTX(1)));
		await(p.a, CTX(1));
		await(p.b, CTX(2));
		CHECK_EQ(driver_calls("a wait"), before);
		CHECK_PATTERN(in.data, *size, 1);
	}
}

/* Both endpoints serve the same word at once, and a read comes behind each one's sums. */
TEST_ON(none_for_atomics_which_stay_atomic_and_in_order, "shm,tcp")
{
	struct pair p = connected_without_gdrcopy();
	struct buffer word = buffer_new(p.b, 8, 0);
	struct node *nodes[] = { p.a, p.b };
	struct window windows[] = { buffer_expose(p.b, word, FI_REMOTE_READ | FI_REMOTE_WRITE),
				    buffer_expose(p.a, word, FI_REMOTE_READ | FI_REMOTE_WRITE) };
	uint64_t one = 1, old[2][MESSAGES], last[2], seen = 0;
	long before = driver_calls("a wait");
	for (int side = 0; side < 2; side++) {
		struct window w = windows[side];
		for (size_t i = 0; i < MESSAGES; i++)
			POST(fi_fetch_atomic(nodes[side]->ep, &one, 1, NULL, &old[side][i], NULL, PEER,
					     w.address, w.key, FI_UINT64, FI_SUM, CTX(1)));
		POST(fi_read(nodes[side]->ep, &last[side], 8, NULL, PEER, w.address, w.key, CTX(2)));
	}
	for (int side = 0; side < 2; side++) {
		await(nodes[side], CTX(2));
		for (size_t i = 0; i < MESSAGES; i++)
			await(nodes[side], CTX(1));
		for (size_t i = 0; i < MESSAGES; i++) {
			CHECK(old[side][i] < last[side]);
			seen |= 1ULL << old[side][i];
		}
	}
	CHECK_EQ(seen, (1ULL << 2 * MESSAGES) - 1);
	CHECK_EQ(driver_calls("a wait"), before);
}

static void check_still_works(struct node *node)
{
	char out = 7, in = 0;
	POST(fi_trecv(node->ep, &in, 1, NULL, SELF, 5, 0, CTX(5)));
	POST(fi_tinject(node->ep, &out, 1, SELF, 5));
	await(node, CTX(5));
	CHECK_EQ(in, out);
}

static long copies_started(void)
{
	return driver_calls("cuMemcpyHtoDAsync_v2") + driver_calls("cuMemcpyDtoHAsync_v2");
}

static atomic_bool has_closed;

static void *close_region(void *region)
{
	CHECK(!fi_close(region));
	has_closed = true;
	return NULL;
}

/* The access is a write, a read or an atomic. */
static void close_region_in_mid_copy(struct pair p, int access)
{
	static char local[MIDDLING];
	struct buffer far = buffer_new(p.b, MIDDLING, 1);
	struct fid_mr *mr;
	OK(fi_mr_reg(p.b->domain, far.data, far.size, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 999, 0, &mr,
		     NULL));
	long before = copies_started();
	driver_stall(true);
	if (access == 0)
		POST(fi_write(p.a->ep, local, far.size, NULL, PEER, 0, fi_mr_key(mr), CTX(1)));
	else if (access == 1)
		POST(fi_read(p.a->ep, local, far.size, NULL, PEER, 0, fi_mr_key(mr), CTX(1)));
	else
		POST(fi_fetch_atomic(p.a->ep, local, 1, NULL, local + 8, NULL, PEER, 0, fi_mr_key(mr),
				     FI_UINT64, FI_SUM, CTX(1)));
	UNTIL(copies_started() > before);

	pthread_t closer;
	has_closed = false;
	CHECK(!pthread_create(&closer, NULL, close_region, &mr->fid));
	progress_for(0.05);
	check_still_works(p.b);
	CHECK(!has_closed);
	driver_stall(false);
	CHECK(!pthread_join(closer, NULL));
	await_outcome(p.a, CTX(1));
	pair_connect(p);
}

TEST_ON(closing_a_region_waits_with_the_endpoint_unlocked, "shm,tcp")
{
	struct pair p = connected_without_gdrcopy();
	for (int access = 0; access < 3; access++) {
		note("access %d", access);
		close_region_in_mid_copy(p, access);
	}
}

TEST_ON(a_lane_ends_once_its_copies_have_landed, "shm,tcp")
{
	static char out[800];
	struct pair p = connected_without_gdrcopy();
	struct buffer in = buffer_new(p.b, 1600, 1), other = buffer_new(p.b, 800, 2);
	for (int i = 0; i < 2; i++)
		POST(fi_recv(p.b->ep, in.data + i * 800, 800, in.desc, FI_ADDR_UNSPEC, CTX(2)));
	driver_stall(true);
	POST(fi_send(p.b->ep, other.data, other.size, other.desc, PEER, CTX(3)));
	for (int i = 0; i < 2; i++) {
		POST(fi_send(p.a->ep, out, 800, NULL, PEER, CTX(1)));
		await(p.a, CTX(1));
	}
	node_close_endpoint(p.a);
	CHECK_QUIET(p.b);
	check_still_works(p.b);
	driver_stall(false);
	for (int i = 0; i < 2; i++)
		await(p.b, CTX(2));
	await_outcome(p.b, CTX(3));
	CHECK_PATTERN(in.data, 1600, 0);
}

TEST_ON(a_copy_that_cannot_start_holds_up_nothing_else, "shm,tcp")
{
	struct pair p = connected_without_gdrcopy();
	struct buffer out = buffer_new(p.a, 800, 1), in = buffer_new(p.b, 800, 0);
	driver_fail("cuMemcpyDtoHAsync_v2", 0, 1);
	driver_fail("cuMemcpyHtoDAsync_v2", 0, 1);
	driver_stall(true);
	POST(fi_recv(p.b->ep, in.data, in.size, in.desc, FI_ADDR_UNSPEC, CTX(2)));
	POST(fi_send(p.a->ep, out.data, out.size, out.desc, PEER, CTX(1)));
	CHECK_QUIET(p.a);
	check_still_works(p.a);
	driver_stall(false);
	await(p.a, CTX(1));
	await(p.b, CTX(2));
	CHECK_PATTERN(in.data, in.size, 1);
	CHECK_EQ(driver_fail("cuMemcpyDtoHAsync_v2", 0, 0) + driver_fail("cuMemcpyHtoDAsync_v2", 0, 0), 2);
}
