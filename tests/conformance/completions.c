/* fi_cq(3) and fi_cntr(3): formats, growth, selective completion, completion levels and counters. */
#include "common.h"

TEST(every_format)
{
	const struct {
		enum fi_cq_format format;
		size_t size;
	} formats[] = {
		{ FI_CQ_FORMAT_CONTEXT, sizeof(struct fi_cq_entry) },
		{ FI_CQ_FORMAT_MSG, sizeof(struct fi_cq_msg_entry) },
		{ FI_CQ_FORMAT_DATA, sizeof(struct fi_cq_data_entry) },
		{ FI_CQ_FORMAT_TAGGED, sizeof(struct fi_cq_tagged_entry) },
	};
	EACH(f, formats) {
		note("format %d", f->format);
		struct pair p = pair_open(OPTIONS(.format = f->format));
		struct buffer in = buffer_new(p.b, 8, 0);
		for (int i = 0; i < 3; i++)
			POST(fi_tinjectdata(p.a->ep, "abc", 3, 50 + i, PEER, 60 + i));
		flush(p.a, PEER, p.b);
		p.b->paused = true;
		for (int i = 0; i < 3; i++)
			receive_tagged(p.b, in, 60 + i, CTX(i + 1));

		char entries[4 * sizeof(struct fi_cq_tagged_entry)];
		memset(entries, 0x55, sizeof entries);
		for (size_t read = 0; read < 3;)
			read += POST(fi_cq_read(p.b->cq, entries + read * f->size, 3 - read));
		CHECK_EQ(entries[3 * f->size], 0x55);
		for (int i = 0; i < 3; i++) {
			struct fi_cq_tagged_entry wanted = {
				CTX(i + 1), FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA, 3, NULL, 50 + i, 60 + i
			};
			struct fi_cq_tagged_entry got = wanted;
			memcpy(&got, entries + i * f->size, f->size);
			got.buf = NULL; /* Only a multi-receive defines it. */
			CHECK(!memcmp(&got, &wanted, sizeof got));
		}
	}
}

/* Open MPI's queue size is its batch for reading, and no limit on what is outstanding. */
TEST(small_queue_never_overflows)
{
	enum { MESSAGES = 3000 };
	struct pair p = pair_open(OPTIONS(.cq_size = 4));
	for (int i = 0; i < MESSAGES; i++)
		POST(fi_tinject(p.a->ep, NULL, 0, PEER, i));
	flush(p.a, PEER, p.b);
	for (int i = 0; i < MESSAGES; i++)
		OK(fi_trecv(p.b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, i, 0, CTX(i + 1)));
	for (int i = 0; i < MESSAGES; i++)
		CHECK_EQ(await(p.b, ANY_CONTEXT).context, i + 1);
}

/* On a crowded host MPI yields the CPU after each read, so what a read leaves behind waits a time slice. */
TEST_ON(one_read_hears_every_local_peer, "shm")
{
	enum { PEERS = 5 };
	struct node *reader = node_open(OPTIONS(0)), *peers[PEERS];
	struct fi_cq_tagged_entry entries[PEERS + 1];
	EACH(peer, peers) {
		*peer = node_open(OPTIONS(0));
		flush(*peer, node_insert(*peer, node_name(reader)), reader);
	}
	for (int round = 0; round < 2000; round++) {
		EACH(peer, peers) {
			OK(fi_trecv(reader->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, round, 0, peer));
			OK(fi_tinject((*peer)->ep, NULL, 0, PEER, round));
		}
		ssize_t count = POST(fi_cq_read(reader->cq, entries, COUNT(entries)));
		CHECK_EQ(count, PEERS);
	}
}

TEST(an_error_waits_its_turn)
{
	struct node *node = node_open(OPTIONS(0));
	struct fi_cq_tagged_entry entry;
	struct fi_cq_err_entry error = { 0 };
	FAILS(fi_cq_read(node->cq, &entry, 1), FI_EAGAIN);
	FAILS(fi_cq_readerr(node->cq, &error, 0), FI_EAGAIN);
	OK(fi_trecv(node->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 1, 0, CTX(1)));
	OK(fi_cancel(&node->ep->fid, CTX(1)));
	FAILS(fi_cq_read(node->cq, &entry, 1), FI_EAVAIL);
	FAILS(fi_cq_read(node->cq, &entry, 1), FI_EAVAIL);
	CHECK_EQ(fi_cq_readerr(node->cq, &error, 0), 1);
	CHECK(error.op_context == CTX(1) && error.err == FI_ECANCELED);
	char text[100];
	CHECK(*fi_cq_strerror(node->cq, error.prov_errno, error.err_data, text, sizeof text));
	FAILS(fi_cq_read(node->cq, &entry, 1), FI_EAGAIN);
}

TEST(reading_nothing_makes_progress)
{
	struct pair p = pair_open(OPTIONS(0));
	struct buffer out = buffer_new(p.a, 100, 1), target = buffer_new(p.b, 100, 0);
	struct window window = buffer_expose(p.b, target, FI_REMOTE_READ);
	pair_connect(p);
	p.b->paused = true;
	POST(fi_read(p.a->ep, out.data, 100, out.desc, PEER, window.address, window.key, CTX(1)));
	UNTIL(backlog_size(p.a))
	fi_cq_read(p.b->cq, NULL, 0);
	await(p.a, CTX(1));
	CHECK_PATTERN(out.data, 100, 0);
}

TEST(a_queue_for_each_direction)
{
	struct node *a = node_open(OPTIONS(0));
	struct fid_ep *ep;
	struct fid_cq *sent, *received;
	struct fi_cq_attr attr = { .format = FI_CQ_FORMAT_CONTEXT };
	OK(fi_cq_open(a->domain, &attr, &sent, NULL));
	OK(fi_cq_open(a->domain, &attr, &received, NULL));
	OK(fi_endpoint(a->domain, a->info, &ep, NULL));
	OK(fi_ep_bind(ep, &a->av->fid, 0));
	OK(fi_ep_bind(ep, &sent->fid, FI_TRANSMIT));
	OK(fi_ep_bind(ep, &received->fid, FI_RECV));
	OK(fi_enable(ep));
	fi_addr_t self = node_insert(a, node_name(&(struct node){ .ep = ep }));

	struct fi_cq_entry entry;
	OK(fi_recv(ep, NULL, 0, NULL, FI_ADDR_UNSPEC, CTX(1)));
	POST((fi_cq_read(sent, NULL, 0), fi_send(ep, NULL, 0, NULL, self, CTX(2))));
	POST(fi_cq_read(sent, &entry, 1));
	CHECK_EQ(entry.op_context, 2);
	POST(fi_cq_read(received, &entry, 1));
	CHECK_EQ(entry.op_context, 1);
	OK(fi_close(&ep->fid));
	OK(fi_close(&sent->fid));
	OK(fi_close(&received->fid));
}

TEST(selective)
{
	struct pair p = pair_open(OPTIONS(.selective = true, .counters = true));
	uint64_t done = 0;
	EACH(size, few_sizes) {
		struct buffer out = buffer_new(p.a, *size, 1), in = buffer_new(p.b, *size, 0);
		receive_tagged(p.b, in, 1, CTX(1));
		send_tagged(p.a, out, PEER, 1, CTX(1));
		done++;
		UNTIL(fi_cntr_read(p.a->sent) == done && fi_cntr_read(p.b->received) == done);
		CHECK_PATTERN(in.data, *size, 1);
		OK(receive_with(p.b, in, PEER, 1, CTX(2), FI_COMPLETION));
		OK(send_with(p.a, out, 1, CTX(2), FI_COMPLETION));
		done++;
		CHECK_EQ(await(p.a, ANY_CONTEXT).context, 2);
		CHECK_EQ(await(p.b, ANY_CONTEXT).context, 2);
	}
	note("errors are always reported");
	receive_tagged(p.b, buffer_new(p.b, 1, 0), 1, CTX(3));
	POST(fi_tinject(p.a->ep, "long", 4, PEER, 1));
	await_error(p.b, CTX(3), FI_ETRUNC);
	CHECK_EQ(fi_cntr_readerr(p.b->received), 1);
	CHECK_EQ(fi_cntr_read(p.b->received), done);
	CHECK_QUIET(p.a);
}

static void complete_by_default(struct fi_info *hints)
{
	hints->tx_attr->op_flags = hints->rx_attr->op_flags = FI_COMPLETION;
}

TEST(selective_with_default_flags)
{
	struct pair p = pair_open(OPTIONS(.selective = true, .adjust = complete_by_default));
	struct buffer out = buffer_new(p.a, 8, 1), in = buffer_new(p.b, 8, 0);
	receive_tagged(p.b, in, 1, CTX(1));
	send_tagged(p.a, out, PEER, 1, CTX(1));
	await(p.a, CTX(1));
	await(p.b, CTX(1));
	note("the flags of a call replace the defaults");
	OK(receive_with(p.b, in, PEER, 1, CTX(2), 0));
	OK(send_with(p.a, out, 1, CTX(2), 0));
	flush(p.a, PEER, p.b);
	CHECK_QUIET(p.a);
	CHECK_QUIET(p.b);
}

TEST(every_level_completes)
{
	struct pair p = pair_open(OPTIONS(0));
	const uint64_t levels[] = { FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE,
				    FI_MATCH_COMPLETE };
	EACH(level, levels)
		EACH(size, few_sizes) {
			note("%zu bytes, flag %#lx", *size, *level);
			struct buffer out = buffer_new(p.a, *size, 1), in = buffer_new(p.b, *size, 0);
			receive_tagged(p.b, in, 1, CTX(1));
			OK(send_with(p.a, out, 1, CTX(1), *level));
			await(p.a, CTX(1));
			if (*level == FI_DELIVERY_COMPLETE)
				CHECK_PATTERN(in.data, *size, 1);
			fill_pattern(out.data, *size, 2);
			await(p.b, CTX(1));
			CHECK_PATTERN(in.data, *size, 1);
		}
}

TEST(match_level_waits_for_the_receive)
{
	struct pair p = pair_open(OPTIONS(0));
	OK(send_with(p.a, buffer_new(p.a, 8, 1), 1, CTX(1), FI_MATCH_COMPLETE));
	flush(p.a, PEER, p.b);
	CHECK_QUIET(p.a);
	receive_tagged(p.b, buffer_new(p.b, 8, 0), 1, CTX(1));
	await(p.a, CTX(1));
	await(p.b, CTX(1));
}

TEST(counter_arithmetic)
{
	struct fid_cntr *counter = node_open(OPTIONS(.counters = true))->sent;
	CHECK_EQ(fi_cntr_read(counter), 0);
	OK(fi_cntr_add(counter, 5));
	OK(fi_cntr_add(counter, 1ull << 40));
	CHECK_EQ(fi_cntr_read(counter), (1ull << 40) + 5);
	OK(fi_cntr_set(counter, 3));
	OK(fi_cntr_wait(counter, 3, 0));
	FAILS(fi_cntr_wait(counter, 4, 10), FI_ETIMEDOUT);
	OK(fi_cntr_adderr(counter, 2));
	CHECK_EQ(fi_cntr_readerr(counter), 2);
	OK(fi_cntr_seterr(counter, 0));
	CHECK(fi_cntr_readerr(counter) == 0 && fi_cntr_read(counter) == 3);
}

/* MPICH waits for its RMA this way. */
TEST(counters_alone_drive_and_count_each_kind)
{
	struct pair p = pair_open(OPTIONS(.selective = true, .counters = true));
	struct buffer local = buffer_new(p.a, 64, 1), remote = buffer_new(p.b, 64, 0);
	struct window w = buffer_expose(p.b, remote, FI_REMOTE_READ | FI_REMOTE_WRITE);
	POST(fi_inject(p.a->ep, "x", 1, PEER));
	p.a->paused = true;
	POST(fi_write(p.a->ep, local.data, 8, local.desc, PEER, w.address, w.key, NULL));
	POST(fi_inject_write(p.a->ep, "y", 1, PEER, w.address + 8, w.key));
	POST(fi_read(p.a->ep, local.data + 16, 8, local.desc, PEER, w.address + 16, w.key, NULL));
	POST(fi_atomic(p.a->ep, local.data, 1, local.desc, PEER, w.address + 24, w.key, FI_UINT64, FI_SUM,
		       NULL));
	POST(fi_fetch_atomic(p.a->ep, local.data, 1, local.desc, local.data + 32, local.desc, PEER,
			     w.address + 32, w.key, FI_UINT64, FI_SUM, NULL));
	UNTIL(fi_cntr_read(p.a->sent) == 1 && fi_cntr_read(p.a->writes) == 3 &&
	      fi_cntr_read(p.a->reads) == 2);
	CHECK_EQ(fi_cntr_read(p.a->received), 0);
	p.a->paused = false;
	CHECK_QUIET(p.a);
}
