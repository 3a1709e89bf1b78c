/* Scalable endpoints, shared contexts, aliases and endpoint options. */
#include "support.h"

TEST(each_context_of_a_scalable_endpoint_has_its_own_messages)
{
	enum { CONTEXTS = 3, BITS = 2 };
	struct node *node = node_open(OPTIONS(.caps = FI_MSG | FI_NAMED_RX_CTX | FI_DIRECTED_RECV));
	struct fid_ep *scalable, *tx[CONTEXTS], *rx[CONTEXTS], *extra;
	struct fid_cq *sent = open_queue(node->domain, FI_WAIT_NONE, NULL), *received[CONTEXTS];
	struct fid_av *av;
	fi_addr_t self;
	node->info->ep_attr->tx_ctx_cnt = node->info->ep_attr->rx_ctx_cnt = CONTEXTS;
	OK(fi_av_open(node->domain, &(struct fi_av_attr){ .rx_ctx_bits = BITS }, &av, NULL));
	OK(fi_scalable_ep(node->domain, node->info, &scalable, NULL));
	OK(fi_scalable_ep_bind(scalable, &av->fid, 0));
	OK(fi_enable(scalable));
	for (int i = 0; i < CONTEXTS; i++) {
		OK(fi_tx_context(scalable, i, NULL, &tx[i], NULL));
		OK(fi_rx_context(scalable, i, NULL, &rx[i], NULL));
		OK(fi_ep_bind(tx[i], &sent->fid, FI_TRANSMIT));
		OK(fi_ep_bind(rx[i], &(received[i] = open_queue(node->domain, FI_WAIT_NONE, NULL))->fid,
			      FI_RECV));
		OK(fi_enable(tx[i]));
		OK(fi_enable(rx[i]));
	}
	FAILS(fi_rx_context(scalable, CONTEXTS, NULL, &extra, NULL), FI_EINVAL);
	FAILS(fi_close(&scalable->fid), FI_EBUSY);
	CHECK_EQ(fi_av_insert(av, name_of(&scalable->fid).bytes, 1, &self, 0, NULL), 1);
	for (int i = 0; i < CONTEXTS; i++)
		POST(fi_inject(tx[(i + 1) % CONTEXTS], &i, sizeof i, fi_rx_addr(self, i, BITS)));
	for (int i = CONTEXTS, in; i--;) {
		POST(fi_recv(rx[i], &in, sizeof in, NULL, fi_rx_addr(self, i, BITS), NULL));
		next_entry(received[i]);
		CHECK_EQ(in, i);
	}
	for (int i = 0; i < CONTEXTS; i++) {
		CLOSED(tx[i]);
		CLOSED(rx[i]);
		CLOSED(received[i]);
	}
	CLOSED(scalable);
	CLOSED(sent);
	CLOSED(av);
}

TEST(endpoints_share_receives_and_keep_their_own_queues)
{
	struct node *node = node_open(OPTIONS(.caps = FI_MSG)), *sender = node_open(OPTIONS(.caps = FI_MSG));
	struct fid_ep *shared, *eps[2];
	struct fid_stx *transmit;
	struct fid_cq *queues[2];
	int in[2];
	node->info->ep_attr->tx_ctx_cnt = node->info->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
	OK(fi_srx_context(node->domain, node->info->rx_attr, &shared, NULL));
	OK(fi_stx_context(node->domain, node->info->tx_attr, &transmit, NULL));
	for (int i = 0; i < 2; i++) {
		POST(fi_recv(shared, &in[i], sizeof *in, NULL, FI_ADDR_UNSPEC, CTX(i + 1)));
		OK(fi_endpoint(node->domain, node->info, &eps[i], NULL));
		OK(fi_ep_bind(eps[i], &node->av->fid, 0));
		OK(fi_ep_bind(eps[i], &shared->fid, 0));
		OK(fi_ep_bind(eps[i], &transmit->fid, 0));
		queues[i] = open_queue(node->domain, FI_WAIT_NONE, NULL);
		OK(fi_ep_bind(eps[i], &queues[i]->fid, FI_TRANSMIT | FI_RECV));
		OK(fi_enable(eps[i]));
	}
	FAILS(fi_close(&shared->fid), FI_EBUSY);
	FAILS(fi_close(&transmit->fid), FI_EBUSY);
	for (int i = 2; i--;) {
		POST(fi_inject(sender->ep, &i, sizeof i, node_insert(sender, name_of(&eps[i]->fid))));
		CHECK(next_entry(queues[i]).op_context == CTX(2 - i));
		CHECK_EQ(in[1 - i], i);
		CLOSED(eps[i]);
		CLOSED(queues[i]);
	}
	CLOSED(shared);
	CLOSED(transmit);
}

TEST(an_alias_has_its_own_default_flags)
{
	struct pair p = pair_open(OPTIONS(.selective = true));
	struct fid_ep *alias = NULL;
	uint64_t flags = FI_TRANSMIT;
	OK(fi_ep_alias(p.a->ep, &alias, FI_TRANSMIT | FI_COMPLETION));
	POST(fi_send(p.a->ep, "quiet", 5, NULL, PEER, CTX(1)));
	POST(fi_send(alias, "loud", 4, NULL, PEER, CTX(2)));
	CHECK(await(p.a, ANY_CONTEXT).context == CTX(2));
	FAILS(fi_close(&p.a->ep->fid), FI_EBUSY);
	CLOSED(alias);

	OK(fi_control(&p.a->ep->fid, FI_GETOPSFLAG, &flags));
	CHECK_EQ(flags, 0);
	OK(fi_control(&p.a->ep->fid, FI_SETOPSFLAG, &(uint64_t){ FI_TRANSMIT | FI_COMPLETION }));
	POST(fi_send(p.a->ep, "loud", 4, NULL, PEER, CTX(3)));
	CHECK(await(p.a, ANY_CONTEXT).context == CTX(3));
}

/* Options that came after the headers that these tests build with. */
enum { CUDA_API_PERMITTED = 10, SHARED_MEMORY_PERMITTED, MAX_MSG_SIZE, INJECT_RMA_SIZE = 18 };

TEST(options)
{
	struct node *node = node_open(OPTIONS(.disabled = true));
	struct fid *ep = &node->ep->fid;
	size_t value = 4321, size = sizeof value;
	OK(fi_setopt(ep, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &value, size));
	value = 0;
	OK(fi_getopt(ep, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &value, &size));
	CHECK_EQ(value, 4321);
	OK(fi_getopt(ep, FI_OPT_ENDPOINT, INJECT_RMA_SIZE, &value, &size));
	CHECK_EQ(value, node->info->tx_attr->inject_size);
	value++;
	FAILS(fi_setopt(ep, FI_OPT_ENDPOINT, INJECT_RMA_SIZE, &value, size), FI_EINVAL);
	OK(fi_setopt(ep, FI_OPT_ENDPOINT, MAX_MSG_SIZE, &value, size));
	FAILS(fi_setopt(ep, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &value, 1), FI_EINVAL);
	FAILS(fi_getopt(ep, FI_OPT_ENDPOINT, 9999, &value, &size), FI_ENOPROTOOPT);
	OK(fi_setopt(ep, FI_OPT_ENDPOINT, CUDA_API_PERMITTED, &(bool){ false }, sizeof(bool)));
	CHECK_EQ(fi_setopt(ep, FI_OPT_ENDPOINT, SHARED_MEMORY_PERMITTED, &(bool){ false }, sizeof(bool)),
		 on_provider("shm") ? -FI_EOPNOTSUPP : 0);
	OK(fi_enable(node->ep));
}

TEST_ON(a_name_can_be_chosen_and_the_port_range_is_kept, "selvedge,tcp")
{
	struct sockaddr_in wanted = loopback(0);
	setenv("FI_TCP_PORT_LOW_RANGE", "23450", 1);
	setenv("FI_TCP_PORT_HIGH_RANGE", "23499", 1);
	struct node *node = node_open(OPTIONS(.disabled = true));
	OK(fi_setname(&node->ep->fid, &wanted, sizeof wanted));
	OK(fi_enable(node->ep));
	memcpy(&wanted, node_name(node).bytes, sizeof wanted);
	CHECK_EQ(ntohl(wanted.sin_addr.s_addr), INADDR_LOOPBACK);
	CHECK(ntohs(wanted.sin_port) >= 23450 && ntohs(wanted.sin_port) <= 23499);
	FAILS(fi_setname(&node->ep->fid, &wanted, sizeof wanted), FI_EOPBADSTATE);
}

TEST(a_null_receive_buffer_holds_an_empty_message_and_no_more)
{
	struct pair p = pair_open(OPTIONS());
	for (size_t size = 0; size < 2; size++) {
		POST(fi_recv(p.b->ep, NULL, 1024, NULL, FI_ADDR_UNSPEC, CTX(1)));
		POST(fi_inject(p.a->ep, "x", size, PEER));
		await_error(p.b, CTX(1), size ? FI_ETRUNC : 0);
	}
}

/* Mercury ignores any other error on an operation that it has cancelled, and waits for ever. */
TEST(a_cancelled_send_to_a_closed_peer_fails_as_cancelled)
{
	for (int has_failed = 0; has_failed < 2; has_failed++) {
		struct pair p = pair_open(OPTIONS());
		node_close(p.b);
		OK(fi_send(p.a->ep, "lost", 4, NULL, PEER, CTX(1)));
		if (has_failed) {
			p.a->paused = true;
			UNTIL(fi_cq_read(p.a->cq, NULL, 0) == -FI_EAVAIL);
			p.a->paused = false;
		}
		OK(fi_cancel(&p.a->ep->fid, CTX(1)));
		await_error(p.a, CTX(1), FI_ECANCELED);
	}
}
