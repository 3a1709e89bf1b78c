/* How an endpoint of ours and one of stock libfabric come to have a connection, or do not. */
#include "pair.h"

#include <arpa/inet.h>

static int add_to(struct node *from, fi_addr_t to, struct window window)
{
	static const uint64_t one = 1;
	POST(fi_atomic(from->ep, &one, 1, NULL, to, window.address, window.key, FI_UINT64, FI_SUM, CTX(1)));
	return await_outcome(from, CTX(1)).err;
}

TEST(one_port_serves_both_kinds_and_our_own_keep_their_atomics)
{
	struct mixed m = mixed_open();
	struct node *other = node_open(OPTIONS(0));
	fi_addr_t to_other = node_insert(m.ours, node_name(other));
	node_insert(other, node_name(m.ours));
	pass_message(m.stock, PEER, m.ours, PEER);
	pass_message(other, PEER, m.ours, to_other);
	pass_message(m.ours, PEER, m.stock, PEER);
	pass_message(m.ours, to_other, other, PEER);
	struct window word = buffer_expose(m.ours, buffer_new(m.ours, 8, 0), FI_REMOTE_WRITE);
	CHECK_EQ(add_to(other, PEER, word), 0);
}

TEST(what_stock_lacks_fails_alone)
{
	struct mixed m = mixed_open();
	struct buffer word = buffer_new(m.stock, 8, 0), out = buffer_new(m.ours, 8, 1);
	struct window window = buffer_expose(m.stock, word, FI_REMOTE_WRITE);
	/* The first is accepted before anyone knows what the peer is. */
	for (int round = 0; round < 2; round++) {
		CHECK_EQ(add_to(m.ours, PEER, window), FI_EOPNOTSUPP);
		POST(send_with(m.ours, PEER, out, 1, CTX(2), FI_MATCH_COMPLETE));
		await_error(m.ours, CTX(2), FI_EOPNOTSUPP);
		POST(send_with(m.ours, PEER, (struct buffer){ out.data, 5ul << 30 }, 1, CTX(3), 0));
		await_error(m.ours, CTX(3), FI_EMSGSIZE);
		pass_message(m.ours, PEER, m.stock, PEER);
	}
	CHECK_PATTERN(word.data, 8, 0);
}

TEST(both_dial_at_once)
{
	for (int round = 0; round < 40; round++) {
		/* Each has the higher port in some rounds, and is the quicker in some. */
		struct mixed m = mixed_open();
		POST(fi_trecv(m.ours->ep, NULL, 0, NULL, PEER, 1, 0, CTX(1)));
		POST(fi_trecv(m.stock->ep, NULL, 0, NULL, PEER, 1, 0, CTX(1)));
		long first = round % 2 ? fi_tsend(m.stock->ep, NULL, 0, NULL, PEER, 1, CTX(2)) : -FI_EAGAIN;
		usleep(round / 2 * 20);
		POST(fi_tsend(m.ours->ep, NULL, 0, NULL, PEER, 1, CTX(2)));
		if (first == -FI_EAGAIN)
			POST(fi_tsend(m.stock->ep, NULL, 0, NULL, PEER, 1, CTX(2)));
		for (int context = 1; context <= 2; context++) {
			await(m.ours, CTX(context));
			await(m.stock, CTX(context));
		}
		node_close_all();
	}
}

static struct options at_port_of(struct node *node, struct options options)
{
	static char port[8];
	sprintf(port, "%u", ntohs(((struct sockaddr_in *)node_name(node).bytes)->sin_port));
	options.service = port;
	return options;
}

TEST(either_is_replaced_by_the_other_at_its_port)
{
	struct node *clients[] = { node_open(OPTIONS(0)), node_open(STOCK()) };
	struct node *server = node_open(STOCK());
	EACH(client, clients)
		node_insert(*client, node_name(server));
	for (int round = 0; round < 4; round++) {
		EACH(client, clients) {
			note("round %d, client %td", round, client - clients);
			fi_addr_t address = node_insert(server, node_name(*client));
			pass_message(*client, PEER, server, address);
			pass_message(server, address, *client, PEER);
		}
		struct options next = at_port_of(server, round % 2 ? STOCK() : OPTIONS(0));
		int before = open_descriptors();
		node_close(server);
		UNTIL(open_descriptors() < before);
		progress_for(0.1);
		server = node_open(next);
	}
}

static void with_key(struct fi_info *hints)
{
	hints->ep_attr->auth_key = (uint8_t *)strdup("secret");
	hints->ep_attr->auth_key_size = 6;
}

TEST(an_endpoint_with_a_key_neither_dials_nor_accepts_stock)
{
	struct node *ours = node_open(OPTIONS(.adjust = with_key));
	struct mixed m = introduce_pair(ours, node_open(STOCK()));
	POST(fi_trecv(m.ours->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 1, 0, CTX(1)));
	POST(fi_trecv(m.stock->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 1, 0, CTX(1)));
	POST(fi_tsend(m.ours->ep, NULL, 0, NULL, PEER, 1, CTX(2)));
	await_error(m.ours, CTX(2), ANY_ERROR);
	for (int i = 0; i < 20; i++, progress_for(0.005))
		FAILS(fi_tinject(m.stock->ep, NULL, 0, PEER, 1), FI_EAGAIN);
	CHECK_QUIET(m.ours);
	CHECK_QUIET(m.stock);
}

TEST(stocks_rxm_is_refused)
{
	struct node *ours = node_open(OPTIONS(0));
	struct mixed m = introduce_pair(ours, node_open(OPTIONS(.stock = true, .provider = "tcp;ofi_rxm")));
	POST(fi_tsend(m.ours->ep, NULL, 0, NULL, PEER, 1, CTX(1)));
	await_error(m.ours, CTX(1), FI_EACCES);
	for (int i = 0; i < 20; i++, progress_for(0.005))
		CHECK(fi_tinject(m.stock->ep, NULL, 0, PEER, 1) < 0);
	CHECK_QUIET(m.ours);
}
