/* Bad arguments and closed peers get an error code, and leave everything else working. */
#include "common.h"

/* libfabric defines nothing at this bit for a data operation. */
#define UNKNOWN_FLAG (1ull << 40)
#define REFUSED(call)                                                                                        \
	({                                                                                                   \
		long refusal_ = (call);                                                                      \
		CHECK(refusal_ < 0 && refusal_ != -FI_EAGAIN);                                               \
	})

static void still_works(struct pair p)
{
	CHECK_QUIET(p.a);
	pair_connect(p);
}

TEST(unknown_address)
{
	struct pair p = pair_open(OPTIONS(0));
	const fi_addr_t addresses[] = { 2, 1000000, 1ull << 40, FI_ADDR_NOTAVAIL };
	uint64_t word = 0;
	EACH(address, addresses) {
		note("address %#lx", *address);
		struct name name = { .size = sizeof name.bytes };
		REFUSED(fi_send(p.a->ep, &word, 8, NULL, *address, NULL));
		REFUSED(fi_inject(p.a->ep, &word, 8, *address));
		REFUSED(fi_tsend(p.a->ep, &word, 8, NULL, *address, 0, NULL));
		REFUSED(fi_tinject(p.a->ep, &word, 8, *address, 0));
		REFUSED(fi_read(p.a->ep, &word, 8, NULL, *address, 0, 0, NULL));
		REFUSED(fi_write(p.a->ep, &word, 8, NULL, *address, 0, 0, NULL));
		REFUSED(fi_atomic(p.a->ep, &word, 1, NULL, *address, 0, 0, FI_UINT64, FI_SUM, NULL));
		REFUSED(fi_av_lookup(p.a->av, *address, name.bytes, &name.size));
		REFUSED(fi_av_remove(p.a->av, (fi_addr_t *)address, 1, 0));
		if (*address != FI_ADDR_UNSPEC)
			REFUSED(fi_trecv(p.a->ep, &word, 8, NULL, *address, 0, 0, NULL));
	}
	still_works(p);
}

TEST(unknown_flag)
{
	struct pair p = pair_open(OPTIONS(0));
	uint64_t word = 0;
	struct iovec local = { &word, 8 };
	struct fi_msg message = { &local, NULL, 1, PEER };
	struct fi_msg_tagged tagged = { &local, NULL, 1, PEER };
	struct fi_msg_rma rma = { &local, NULL, 1, PEER, &(struct fi_rma_iov){ 0, 8, 0 }, 1 };
	struct fi_msg_atomic atomic = { &(struct fi_ioc){ &word, 1 },    NULL, 1,         PEER,
					&(struct fi_rma_ioc){ 0, 1, 0 }, 1,    FI_UINT64, FI_SUM };
	FAILS(fi_sendmsg(p.a->ep, &message, UNKNOWN_FLAG), FI_EBADFLAGS);
	FAILS(fi_recvmsg(p.a->ep, &message, UNKNOWN_FLAG), FI_EBADFLAGS);
	FAILS(fi_tsendmsg(p.a->ep, &tagged, UNKNOWN_FLAG), FI_EBADFLAGS);
	FAILS(fi_trecvmsg(p.a->ep, &tagged, UNKNOWN_FLAG), FI_EBADFLAGS);
	FAILS(fi_writemsg(p.a->ep, &rma, UNKNOWN_FLAG), FI_EBADFLAGS);
	FAILS(fi_readmsg(p.a->ep, &rma, UNKNOWN_FLAG), FI_EBADFLAGS);
	FAILS(fi_atomicmsg(p.a->ep, &atomic, UNKNOWN_FLAG), FI_EBADFLAGS);
	still_works(p);
}

TEST(beyond_the_limits)
{
	struct pair p = pair_open(OPTIONS(0));
	struct fi_tx_attr *limits = p.a->info->tx_attr;
	size_t size = limits->inject_size + 1,
	       count = limits->iov_limit + limits->rma_iov_limit + p.a->info->rx_attr->iov_limit;
	char bytes[size];
	struct iovec local[count];
	struct fi_rma_iov remote[count];
	memset(bytes, 0, size);
	for (size_t i = 0; i < count; i++) {
		local[i] = (struct iovec){ bytes, 1 };
		remote[i] = (struct fi_rma_iov){ 0, 1, 0 };
	}
	REFUSED(fi_inject(p.a->ep, bytes, size, PEER));
	REFUSED(fi_tinject(p.a->ep, bytes, size, PEER, 0));
	REFUSED(fi_inject_write(p.a->ep, bytes, size, PEER, 0, 0));
	REFUSED(send_with(p.a, (struct buffer){ bytes, size }, 0, NULL, FI_INJECT));
	REFUSED(fi_sendv(p.a->ep, local, NULL, count, PEER, NULL));
	REFUSED(fi_trecvv(p.a->ep, local, NULL, count, PEER, 0, 0, NULL));
	REFUSED(fi_readv(p.a->ep, local, NULL, count, PEER, 0, 0, NULL));
	REFUSED(fi_writemsg(
		p.a->ep,
		&(struct fi_msg_rma){ &(struct iovec){ bytes, count }, NULL, 1, PEER, remote, count }, 0));
	local[0].iov_len = local[1].iov_len = SIZE_MAX / 2 + 1;
	REFUSED(fi_sendv(p.a->ep, local, NULL, 2, PEER, NULL));
	REFUSED(fi_atomic(p.a->ep, bytes, SIZE_MAX / 4, NULL, PEER, 0, 0, FI_UINT64, FI_SUM, NULL));
	still_works(p);
}

TEST(null_pointers)
{
	struct pair p = pair_open(OPTIONS(0));
	struct fid_cq *cq;
	struct fid_ep *ep;
	struct fid_mr *mr;
	REFUSED(fi_send(p.a->ep, NULL, 8, NULL, PEER, NULL));
	REFUSED(fi_tinject(p.a->ep, NULL, 8, PEER, 0));
	REFUSED(fi_trecv(p.a->ep, NULL, 8, NULL, PEER, 0, 0, NULL));
	REFUSED(fi_sendv(p.a->ep, NULL, NULL, 1, PEER, NULL));
	REFUSED(fi_sendmsg(p.a->ep, NULL, 0));
	REFUSED(fi_trecvmsg(p.a->ep, NULL, 0));
	REFUSED(fi_readmsg(p.a->ep, NULL, 0));
	REFUSED(fi_atomicmsg(p.a->ep, NULL, 0));
	REFUSED(fi_getname(&p.a->ep->fid, NULL, NULL));
	REFUSED(fi_av_insert(p.a->av, NULL, 1, NULL, 0, NULL));
	REFUSED(fi_cq_open(p.a->domain, NULL, &cq, NULL));
	REFUSED(fi_endpoint(p.a->domain, NULL, &ep, NULL));
	REFUSED(fi_mr_regattr(p.a->domain, NULL, 0, &mr));
	still_works(p);
}

TEST(senseless_values)
{
	struct pair p = pair_open(OPTIONS(0));
	uint64_t word = 0;
	struct fid_cq *cq;
	struct fid_av *av;
	struct fi_context never_peeked;
	fi_addr_t address = 0;
	REFUSED(fi_atomic(p.a->ep, &word, 1, NULL, PEER, 0, 0, 99, FI_SUM, NULL));
	REFUSED(fi_atomic(p.a->ep, &word, 1, NULL, PEER, 0, 0, FI_UINT64, 99, NULL));
	REFUSED(fi_atomic(p.a->ep, &word, 1, NULL, PEER, 0, 0, FI_DOUBLE, FI_BXOR, NULL));
	REFUSED(fi_atomic(p.a->ep, &word, 1, NULL, PEER, 0, 0, FI_UINT64, FI_CSWAP, NULL));
	REFUSED(fi_cq_open(p.a->domain, &(struct fi_cq_attr){ .format = 99 }, &cq, NULL));
	REFUSED(fi_av_open(p.a->domain, &(struct fi_av_attr){ .type = 99 }, &av, NULL));
	REFUSED(fi_control(&p.a->ep->fid, 9999, NULL));
	FAILS(fi_setopt(&p.a->ep->fid, FI_OPT_ENDPOINT, 9999, &word, sizeof word), FI_ENOPROTOOPT);
	CHECK(fi_av_insert(p.a->av, (char[128]){ 0 }, 1, &address, 0, NULL) <= 0);
	if (receive_with(p.a, (struct buffer){ 0 }, PEER, 0, &never_peeked, FI_CLAIM) == 0)
		await_error(p.a, &never_peeked, ANY_ERROR);
	still_works(p);
}

TEST(wrong_state)
{
	struct node *node = node_open(OPTIONS(.disabled = true));
	FAILS(fi_send(node->ep, NULL, 0, NULL, 0, NULL), FI_EOPBADSTATE);
	OK(fi_enable(node->ep));
	REFUSED(fi_ep_bind(node->ep, &node->cq->fid, FI_RECV));

	struct fid_ep *bare;
	OK(fi_endpoint(node->domain, node->info, &bare, NULL));
	REFUSED(fi_enable(bare));
	REFUSED(fi_ep_bind(bare, &node->fabric->fid, 0));
	OK(fi_close(&bare->fid));
}

TEST(objects_in_use_are_busy)
{
	struct pair p = pair_open(OPTIONS(.counters = true));
	struct fid *in_use[] = { &p.a->cq->fid, &p.a->av->fid, &p.a->sent->fid, &p.a->domain->fid,
				 &p.a->fabric->fid };
	EACH(object, in_use)
		FAILS(fi_close(*object), FI_EBUSY);
	still_works(p);
}

/* The refusal may come from the call or in the queue. */
static void must_fail(struct node *node, ssize_t posted)
{
	if (!posted)
		await_error(node, CTX(1), ANY_ERROR);
}

static void peer_is_closed(bool connected)
{
	struct pair p = pair_open(OPTIONS(0));
	struct buffer small = buffer_new(p.a, 8, 1), large = buffer_new(p.a, MIB, 1);
	if (connected)
		pair_connect(p);
	node_close(p.b);
	must_fail(p.a, RETRY(fi_read(p.a->ep, small.data, 8, small.desc, PEER, 0, 1, CTX(1))));
	must_fail(p.a, send_with(p.a, small, 1, CTX(1), FI_TRANSMIT_COMPLETE));
	must_fail(p.a, send_with(p.a, small, 1, CTX(1), FI_DELIVERY_COMPLETE));
	must_fail(p.a, send_with(p.a, large, 1, CTX(1), 0));
	CHECK_QUIET(p.a);
	flush(p.a, SELF, p.a);
}

TEST(peer_closed_before_first_contact) { peer_is_closed(false); }
TEST(peer_closed_later) { peer_is_closed(true); }

TEST(peer_closes_on_a_waiting_send)
{
	struct pair p = pair_open(OPTIONS(0));
	OK(send_with(p.a, buffer_new(p.a, MIB, 1), 1, CTX(1), FI_MATCH_COMPLETE));
	flush(p.a, PEER, p.b);
	node_close(p.b);
	await_error(p.a, CTX(1), ANY_ERROR);
}
