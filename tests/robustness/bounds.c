/* Nobody grows for being ahead of a peer, and what a peer cost comes back with its address. */
#include "common.h"

static char out[4 * KIB];

static ssize_t try_kind(struct node *node, struct server s, int kind)
{
	switch (kind) {
	case 0:
		return fi_tinject(node->ep, out, sizeof out, s.address, NEVER_RECEIVED);
	case 1:
		return try_send(node, s.address, out, sizeof out, NEVER_RECEIVED, NULL, FI_INJECT);
	case 2:
		return fi_inject_write(node->ep, out, sizeof out, s.address, s.writable.address,
				       s.writable.key);
	default:
		return fi_inject_atomic(node->ep, out, 1, s.address, s.writable.address, s.writable.key,
					FI_UINT64, FI_SUM);
	}
}

TEST(a_sender_that_outruns_its_peer_is_refused)
{
	capture_log();
	for (int kind = 0; kind < 4; kind++) {
		struct node *node = node_open(OPTIONS(.selective = kind != 1));
		struct server server = server_start(node, OPTIONS(0), NULL);
		POST(try_kind(node, server, kind));
		freeze(server.process);
		size_t before = resident_bytes();
		for (int refusals = 0; refusals < 2000;) {
			ssize_t result = try_kind(node, server, kind);
			CHECK(!result || result == -FI_EAGAIN);
			refusals = result ? refusals + 1 : 0;
			note("kind %d", kind);
			CHECK(refusals != 1 || resident_bytes() < before + 64 * MIB);
		}
		process_kill(server.process);
		/* The close tells of the injects that are lost, unless the queue has done so already. */
		int closed = fi_close(&node->ep->fid);
		node->ep = NULL;
		CHECK(!closed || closed == -FI_ECONNRESET);
	}
}

/* This one wait spans all of the child's work, so only the limit on the whole case applies. */
static void hear_when_done(struct process child, uint64_t *count)
{
	patience *= 10;
	hear(child, count, sizeof *count);
	patience /= 10;
}

static void write_with_data(struct process parent)
{
	struct node *node = node_open(OPTIONS(0));
	struct window w;
	uint64_t accepted = 0;
	introduce(node, parent);
	hear(parent, &w, sizeof w);
	for (double last = now(); now() < last + 1 || !accepted;) {
		CHECK(accepted < 1 << 20);
		if (!fi_inject_writedata(node->ep, out, 8, accepted, PEER, w.address, w.key))
			accepted++, last = now();
		else
			progress();
	}
	tell(parent, &accepted, sizeof accepted);
	meet(parent);
}

static void ask_for_queue_data(struct fi_info *hints) { hints->domain_attr->cq_data_size = 8; }

TEST(an_unread_queue_holds_its_initiators_back)
{
	struct process child = process_start(write_with_data);
	capture_log();
	struct node *node = node_open(OPTIONS(.progress = FI_PROGRESS_AUTO, .adjust = ask_for_queue_data));
	struct window w = buffer_expose(node, buffer_new(node, 8, 0), FI_REMOTE_WRITE);
	uint64_t accepted;
	introduce(node, child);
	node->paused = true;
	tell(child, &w, sizeof w);
	hear_when_done(child, &accepted);
	node->paused = false;
	for (uint64_t i = 0; i < accepted; i++)
		CHECK_EQ(await(node, ANY_CONTEXT).data, i);
	meet(child);
	process_join(child);
}

static struct name receiver;

static void come_inject_and_go(struct process parent)
{
	uint64_t total = 0;
	for (int refused = 0; refused < 20;) {
		struct node *node = node_open(OPTIONS(0));
		fi_addr_t address = node_insert(node, receiver);
		uint64_t before = total;
		for (double last = now(); now() < last + 0.05 && total < before + 1000;)
			if (!fi_tinject(node->ep, out, sizeof out, address, total))
				total++, last = now();
			else
				progress();
		refused += total == before;
		CHECK(total * sizeof out < 128 * MIB);
		node_close(node);
	}
	tell(parent, &total, sizeof total);
}

TEST(the_ceiling_holds_while_senders_come_and_go)
{
	struct node *node = node_open(OPTIONS(0));
	uint64_t total;
	receiver = node_name(node);
	struct process child = process_start(come_inject_and_go);
	hear_when_done(child, &total);
	process_join(child);
	for (uint64_t tag = 0; tag < total; tag++) {
		POST(fi_trecv(node->ep, out, sizeof out, NULL, FI_ADDR_UNSPEC, tag, 0, CTX(1)));
		await(node, CTX(1));
	}
}

TEST(removing_an_address_releases_its_connection)
{
	struct node *node = node_open(OPTIONS(0));
	struct server first = server_start(node, OPTIONS(0), NULL), servers[5];
	server_exercise(node, first);
	EACH(server, servers)
		*server = server_start(node, OPTIONS(0), NULL);
	int descriptors = open_descriptors();
	for (int round = 0; round < 2; round++) {
		EACH(server, servers) {
			server_exercise(node, *server);
			OK(fi_av_remove(node->av, &server->address, 1, 0));
		}
		/* One may be kept for waking a peer. */
		UNTIL(open_descriptors() <= descriptors + 1);
		EACH(server, servers)
			server->address = node_insert(node, server->name);
	}
	EACH(server, servers)
		server_stop(*server);
	server_stop(first);
}
