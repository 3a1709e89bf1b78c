/* Raw keys, counted remote access, and fences. */
#include "support.h"

TEST(a_raw_key_maps_to_a_working_key)
{
	struct pair p = pair_open(OPTIONS());
	struct buffer out = buffer_new(p.a, 64, 1), target = buffer_new(p.b, 64, 0);
	struct window window = buffer_expose(p.b, target, FI_REMOTE_WRITE);
	uint8_t raw[32];
	uint64_t base, key;
	size_t size = 0;
	FAILS(fi_mr_raw_attr(window.mr, &base, raw, &size, 0), FI_ETOOSMALL);
	CHECK_EQ(size, p.b->info->domain_attr->mr_key_size);
	OK(fi_mr_raw_attr(window.mr, &base, raw, &size, 0));
	FAILS(fi_mr_map_raw(p.a->domain, base, raw, size - 1, &key, 0), FI_EINVAL);
	OK(fi_mr_map_raw(p.a->domain, base, raw, size, &key, 0));
	POST(fi_write(p.a->ep, out.data, 64, out.desc, PEER, base, key, CTX(1)));
	await(p.a, CTX(1));
	POST(fi_read(p.a->ep, out.data, 0, out.desc, PEER, base, key, CTX(2)));
	await_outcome(p.a, CTX(2));
	CHECK_PATTERN(target.data, 64, 1);
	OK(fi_mr_unmap_key(p.a->domain, key));
}

TEST(remote_access_is_counted_by_endpoint_and_by_region)
{
	struct options options = OPTIONS(.caps = RELIABLE_CAPS | FI_RMA_EVENT, .disabled = true);
	struct pair p = { node_open(options), node_open(options) };
	struct fid_cntr *counters[3];
	EACH(counter, counters)
		*counter = open_counter(p.b->domain, FI_WAIT_NONE, NULL);
	OK(fi_ep_bind(p.b->ep, &counters[0]->fid, FI_REMOTE_WRITE));
	OK(fi_ep_bind(p.b->ep, &counters[1]->fid, FI_REMOTE_READ));
	enable_pair(p);
	struct buffer local = buffer_new(p.a, 8, 1);
	struct window watched = buffer_expose(p.b, buffer_new(p.b, 8, 0), FI_REMOTE_WRITE | FI_REMOTE_READ);
	struct window other = buffer_expose(p.b, buffer_new(p.b, 8, 0), FI_REMOTE_WRITE);
	OK(fi_mr_bind(watched.mr, &counters[2]->fid, FI_REMOTE_WRITE));
	OK(fi_mr_enable(watched.mr));
	POST(fi_write(p.a->ep, local.data, 8, local.desc, PEER, watched.address, watched.key, CTX(1)));
	POST(fi_write(p.a->ep, local.data, 8, local.desc, PEER, other.address, other.key, CTX(2)));
	POST(fi_read(p.a->ep, local.data, 8, local.desc, PEER, watched.address, watched.key, CTX(3)));
	await(p.a, CTX(3));
	UNTIL(fi_cntr_read(counters[1]) == 1);
	CHECK_EQ(fi_cntr_read(counters[0]), 2);
	CHECK_EQ(fi_cntr_read(counters[2]), 1);
	node_close_endpoint(p.b);
	window_close(p.b, watched);
	EACH(counter, counters)
		CLOSED(*counter);
}

/* Without the fence the write could land first: writes are not ordered after reads. */
TEST(a_fenced_write_waits_for_an_earlier_read)
{
	struct pair p = pair_open(OPTIONS(.caps = RELIABLE_CAPS | FI_FENCE));
	struct buffer in = buffer_new(p.a, 4 * MIB, 0), out = buffer_new(p.a, 8, 9);
	struct window window =
		buffer_expose(p.b, buffer_new(p.b, 4 * MIB, 5), FI_REMOTE_READ | FI_REMOTE_WRITE);
	struct iovec part = { out.data, 8 };
	struct fi_rma_iov end = { window.address + 4 * MIB - 8, 8, window.key };
	struct fi_msg_rma write = { &part, &out.desc, 1, PEER, &end, 1, CTX(2) };
	POST(fi_read(p.a->ep, in.data, 4 * MIB, in.desc, PEER, window.address, window.key, CTX(1)));
	POST(fi_writemsg(p.a->ep, &write, FI_FENCE));
	await(p.a, CTX(1));
	await(p.a, CTX(2));
	CHECK_PATTERN(in.data, 4 * MIB, 5);
}

TEST(a_counter_bound_only_to_a_region_makes_progress)
{
	struct pair p = pair_open(OPTIONS(.caps = RELIABLE_CAPS | FI_RMA_EVENT));
	struct fid_cntr *counter = open_counter(p.b->domain, FI_WAIT_NONE, NULL);
	struct window window = buffer_expose(p.b, buffer_new(p.b, 8, 0), FI_REMOTE_WRITE);
	OK(fi_mr_bind(window.mr, &counter->fid, FI_REMOTE_WRITE));
	pair_connect(p);
	p.b->paused = true;
	POST(fi_inject_write(p.a->ep, "counted", 8, PEER, window.address, window.key));
	UNTIL(fi_cntr_read(counter) == 1);
	FAILS(fi_close(&counter->fid), FI_EBUSY);
	window_close(p.b, window);
	CLOSED(counter);
}
