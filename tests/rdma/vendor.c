/* Another libfabric's `verbs;ofi_rxm` as the vendor's provider. `guest` names it. */
#include "common.h"

#include <poll.h>

enum { ROUNDS = 4 };

/* Sends to each endpoint that it is introduced to, until it is told that this one has closed. */
static void flood(struct process parent)
{
	struct node *node = node_open(PLAIN());
	for (int round = 0; round < ROUNDS; round++) {
		fi_addr_t address = introduce(node, parent);
		while (!poll(&(struct pollfd){ parent.channel, POLLIN }, 1, 0)) {
			fi_inject(node->ep, NULL, 0, address);
			progress();
		}
		meet(parent);
	}
	/* Closing it would report the messages that came too late. */
	node_forget_all();
}

TEST_ON(an_endpoint_closes_while_packets_arrive, "selvedge")
{
	struct process sender = process_start(flood);
	for (int round = 0; round < ROUNDS; round++) {
		struct node *node = node_open(PLAIN());
		introduce(node, sender);
		POST(fi_recv(node->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
		await(node, NULL);
		node_close(node);
		meet(sender);
	}
	process_join(sender);
}

static void send_and_leave(struct process parent)
{
	for (int round = 0; round < 2 * ROUNDS; round++) {
		struct node *node = node_open(PLAIN());
		POST(fi_send(node->ep, NULL, 0, NULL, introduce(node, parent), NULL));
		await(node, NULL);
		node_close(node);
		meet(parent);
	}
}

TEST_ON(a_peer_leaves_as_soon_as_it_has_connected, "selvedge")
{
	struct process leaver = process_start(send_and_leave);
	struct node *node = node_open(PLAIN());
	node->paused = true;
	for (int round = 0; round < 2 * ROUNDS; round++) {
		fi_addr_t address = introduce(node, leaver);
		while (!poll(&(struct pollfd){ leaver.channel, POLLIN }, 1, 0))
			fi_inject(node->ep, NULL, 0, address);
		meet(leaver);
	}
	process_join(leaver);
	node_forget_all();
}
