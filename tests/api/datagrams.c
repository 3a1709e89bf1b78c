/* The udp provider, against plain sockets. */
#include "support.h"

static void as_datagram(struct fi_info *hints)
{
	hints->ep_attr->type = FI_EP_DGRAM;
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = 0;
}

#define DATAGRAM(more, ...)                                                                                  \
	OPTIONS(.provider = "udp", .node = "127.0.0.1", .adjust = as_datagram, .caps = FI_MSG | (more),      \
		__VA_ARGS__)

static int plain_socket(struct name *name)
{
	int fd = socket(AF_INET, SOCK_DGRAM, 0);
	struct sockaddr_in any = loopback(0);
	socklen_t size = name->size = sizeof any;
	OK(bind(fd, (void *)&any, size));
	OK(getsockname(fd, (void *)name->bytes, &size));
	return fd;
}

static void send_plain(int fd, struct node *to, const char *text)
{
	struct name name = node_name(to);
	OK(sendto(fd, text, strlen(text), 0, (void *)name.bytes, name.size));
}

TEST_ONCE(the_wire_holds_only_the_payload)
{
	struct name name;
	char in[16];
	int fd = plain_socket(&name);
	struct node *node = node_open(DATAGRAM(FI_SOURCE));
	fi_addr_t peer = node_insert(node, name);
	struct iovec parts[] = { { "ab", 2 }, { "cde", 3 } };
	POST(fi_sendv(node->ep, parts, NULL, 2, peer, CTX(1)));
	await(node, CTX(1));
	CHECK(recv(fd, in, sizeof in, 0) == 5 && !memcmp(in, "abcde", 5));

	send_plain(fd, node, "reply");
	POST(fi_recv(node->ep, in, sizeof in, NULL, FI_ADDR_UNSPEC, CTX(2)));
	struct completion got = await(node, CTX(2));
	CHECK(got.len == 5 && got.source == peer && got.flags == (FI_RECV | FI_MSG) &&
	      !memcmp(in, "reply", 5));
	close(fd);
}

TEST_ONCE(truncation_cancel_and_size)
{
	static char large[65508];
	struct name name;
	int fd = plain_socket(&name);
	struct node *node = node_open(DATAGRAM(0));
	POST(fi_recv(node->ep, large, 3, NULL, FI_ADDR_UNSPEC, CTX(1)));
	POST(fi_recv(node->ep, large, 3, NULL, FI_ADDR_UNSPEC, CTX(2)));
	send_plain(fd, node, "too long");
	CHECK_EQ(await_error(node, CTX(1), FI_ETRUNC).olen, 5);
	OK(fi_cancel(&node->ep->fid, CTX(2)));
	await_error(node, CTX(2), FI_ECANCELED);
	FAILS(fi_send(node->ep, large, sizeof large, NULL, node_insert(node, name), NULL), FI_EMSGSIZE);
	FAILS(fi_tsend(node->ep, large, 1, NULL, 0, 0, NULL), FI_ENOSYS);
	close(fd);
}

TEST_ONCE(sleeps_until_a_datagram_has_a_buffer)
{
	struct name name;
	struct fi_cq_tagged_entry entry;
	char in[8];
	int fd = plain_socket(&name), wait;
	struct node *node = node_open(DATAGRAM(0, .wait = FI_WAIT_FD));
	struct fid *queue = &node->cq->fid;
	OK(fi_control(queue, FI_GETWAIT, &wait));
	send_plain(fd, node, "early");
	OK(RETRY(fi_trywait(node->fabric, &queue, 1)));
	CHECK(!is_readable(wait, 20));
	for (int i = 0; i < 2; i++)
		OK(fi_recv(node->ep, in, sizeof in, NULL, FI_ADDR_UNSPEC, NULL));
	CHECK_EQ(fi_cq_sread(node->cq, &entry, 1, NULL, MILLISECONDS), 1);
	OK(RETRY(fi_trywait(node->fabric, &queue, 1)));
	send_plain(fd, node, "late");
	CHECK(is_readable(wait, MILLISECONDS));
	CHECK_EQ(next_entry(node->cq).len, 4);
	close(fd);
}

TEST_ONCE(multicast_reaches_every_member_until_it_leaves)
{
	struct sockaddr_in group = { AF_INET, htons(20000 + getpid() % 10000), { inet_addr("239.255.0.7") } };
	struct member {
		struct node *node;
		struct fid_eq *events;
		struct fid_mc *membership;
		char in[8];
	} members[3];
	EACH(m, members) {
		struct fi_eq_entry entry;
		uint32_t kind;
		m->node = node_open(DATAGRAM(FI_MULTICAST, .disabled = true));
		OK(fi_ep_bind(m->node->ep, &(m->events = open_events(m->node->fabric))->fid, 0));
		OK(fi_enable(m->node->ep));
		OK(fi_join(m->node->ep, &group, 0, &m->membership, m));
		OK(fi_eq_sread(m->events, &kind, &entry, sizeof entry, MILLISECONDS, 0));
		CHECK(kind == FI_JOIN_COMPLETE && entry.fid == &m->membership->fid && entry.context == m);
		POST(fi_recv(m->node->ep, m->in, sizeof m->in, NULL, FI_ADDR_UNSPEC, CTX(1)));
	}
	CLOSED(members[2].membership);
	struct iovec part = { "all", 4 };
	struct fi_msg message = { &part, NULL, 1, fi_mc_addr(members[0].membership), CTX(2) };
	POST(fi_sendmsg(members[0].node->ep, &message, FI_MULTICAST));
	await(members[0].node, CTX(2));
	for (int i = 0; i < 2; i++) {
		CHECK(await(members[i].node, CTX(1)).len == 4 && !strcmp(members[i].in, "all"));
		FAILS(fi_close(&members[i].node->ep->fid), FI_EBUSY);
		CLOSED(members[i].membership);
	}
	CHECK_QUIET(members[2].node);
	EACH(m, members) {
		node_close_endpoint(m->node);
		CLOSED(m->events);
	}
}

TEST_ONCE(an_unread_queue_refuses_more_and_loses_nothing)
{
	struct node *node = node_open(DATAGRAM(0));
	fi_addr_t self = node_insert(node, node_name(node));
	long cancelled = 0, result;
	for (; !(result = fi_recv(node->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, CTX(1))); cancelled++)
		CHECK(cancelled < 1 << 20 && !fi_cancel(&node->ep->fid, CTX(1)));
	FAILS(result, FI_EAGAIN);
	FAILS(fi_send(node->ep, NULL, 0, NULL, self, NULL), FI_EAGAIN);
	while (cancelled--)
		CHECK_EQ(fi_cq_readerr(node->cq, &(struct fi_cq_err_entry){ 0 }, 0), 1);
	OK(fi_send(node->ep, NULL, 0, NULL, self, CTX(2)));
	await(node, CTX(2));
}
