/* Objects may be closed with work in flight, and their buffers are then left alone. */
#include "common.h"

#include <signal.h>

enum { ROUNDS = 12, POISON = 99, IN_FLIGHT = 4 };

static void some_progress(int round)
{
	for (int turn = 0; turn < round * round / 3; turn++)
		progress();
}

/* The server checks that no message with the poison in it arrives as a success. */
TEST(initiator_closes)
{
	static char out[SERVED], in[IN_FLIGHT][SERVED];
	struct node *witness = node_open(OPTIONS(0));
	struct server server = server_start(witness, OPTIONS(0), NULL);
	for (int round = 0; round < ROUNDS; round++) {
		note("round %d", round);
		struct node *node = node_open(OPTIONS(0));
		CHECK_EQ(node_insert(node, server.name), server.address);
		fill_pattern(out, SERVED, SEED);
		if (round % 4)
			CHECK_EQ(server_read(node, server, MIB), 0);
		for (int i = 0; i < IN_FLIGHT; i++) {
			POST(try_send(node, server.address, out, SERVED >> 2 * i, SINK, CTX(1), 0));
			POST(fi_read(node->ep, in[i], SERVED, NULL, server.address, server.readable.address,
				     server.readable.key, CTX(2)));
		}
		some_progress(round);
		node_close_endpoint(node);
		fill_pattern(out, SERVED, POISON);
		EACH(buffer, in)
			fill_pattern(*buffer, SERVED, POISON);
		server_exercise(witness, server);
		EACH(buffer, in)
			CHECK_PATTERN(*buffer, SERVED, POISON);
		node_close(node);
	}
	server_stop(server);
}

/* Sends, writes and reads until the parent has closed something. */
static void bombard(struct process parent)
{
	struct node *node = node_open(OPTIONS(0));
	struct buffer out = buffer_new(node, SERVED, SEED), in = buffer_new(node, SERVED, 0);
	struct window w;
	introduce(node, parent);
	hear(parent, &w, sizeof w);
	for (int round = 0, failed = false; !failed; round++) {
		int accepted = !RETRY(
			try_send(node, PEER, out.data, SERVED, round ? NEVER_RECEIVED : SINK, CTX(1), 0));
		CHECK(accepted || round);
		bool wrote =
			!RETRY(fi_write(node->ep, out.data, SERVED, NULL, PEER, w.address, w.key, CTX(2)));
		bool read = !RETRY(fi_read(node->ep, in.data, SERVED, NULL, PEER, w.address, w.key, CTX(3)));
		if (!round)
			tell(parent, "", 1);
		if (wrote)
			await_outcome(node, CTX(2));
		if (read && !await_outcome(node, CTX(3)).err)
			CHECK_PATTERN(in.data, SERVED, SEED);
		else
			failed = true;
	}
}

static void target_closes(bool whole_endpoint)
{
	for (int round = 0; round < ROUNDS; round++) {
		note("round %d", round);
		struct process child = process_start(bombard);
		struct node *node = node_open(OPTIONS(0));
		struct buffer exposed = buffer_new(node, SERVED, SEED), in = buffer_new(node, SERVED, 0);
		struct window w = buffer_expose(node, exposed, FI_REMOTE_READ | FI_REMOTE_WRITE);
		introduce(node, child);
		POST(fi_trecv(node->ep, in.data, SERVED, NULL, FI_ADDR_UNSPEC, SINK, 0, CTX(1)));
		tell(child, &w, sizeof w);
		hear(child, &(char){ 0 }, 1);
		some_progress(round);
		if (whole_endpoint) {
			node_close_endpoint(node);
			fill_pattern(in.data, SERVED, POISON);
		} else {
			window_close(node, w);
		}
		fill_pattern(exposed.data, SERVED, POISON);
		process_join(child);
		CHECK_PATTERN(exposed.data, SERVED, POISON);
		if (whole_endpoint)
			CHECK_PATTERN(in.data, SERVED, POISON);
		node_close(node);
	}
}

TEST(target_closes_its_endpoint) { target_closes(true); }
TEST(target_closes_its_region) { target_closes(false); }

TEST(address_is_removed)
{
	static char out[SERVED];
	struct node *node = node_open(OPTIONS(0));
	struct server server = server_start(node, OPTIONS(0), NULL);
	fill_pattern(out, SERVED, SEED);
	for (int round = 0; round < ROUNDS; round++) {
		for (int i = 0; i < IN_FLIGHT; i++)
			POST(try_send(node, server.address, out, SERVED >> 4 * i, SINK, CTX(1), 0));
		some_progress(round);
		OK(fi_av_remove(node->av, &server.address, 1, 0));
		for (int i = 0; i < IN_FLIGHT; i++)
			await_outcome(node, CTX(1));
		server.address = node_insert(node, server.name);
	}
	CHECK_QUIET(node);
	server_exercise(node, server);
	server_stop(server);
}

TEST_ON(close_reports_what_a_stopped_peer_never_took, "tcp")
{
	static char out[4096];

	struct node *node = node_open(OPTIONS(0));
	struct server server = server_start(node, OPTIONS(0), NULL);
	fill_pattern(out, sizeof out, SEED);
	CHECK_EQ(server_read(node, server, 8), 0);
	freeze(server.process);
	for (int i = 0; i < 100000 && !fi_tinject(node->ep, out, sizeof out, server.address, SINK); i++)
		;
	double start = now();
	FAILS(fi_close(&node->ep->fid), FI_ETIMEDOUT);
	node->ep = NULL;
	CHECK(now() - start < 10 + patience);
	node_close(node);
	OK(kill(server.process.pid, SIGCONT));
	server_stop(server);
}
