/* Every accepted operation completes exactly once, whatever becomes of the peer. */
#include "common.h"

#include <sched.h>
#include <signal.h>

enum { OPERATIONS = 48, KINDS = 6 };

static char out[SERVED], in[OPERATIONS][MIB / 2];

static size_t size_of(int number) { return (size_t[]){ 8, 3000, 40000, sizeof *in, 100 }[number % 5]; }

static ssize_t try_operation(struct node *node, struct server s, int number)
{
	size_t size = size_of(number);
	void *context = CTX(number + 1);
	switch (number % KINDS) {
	case 0:
		return try_send(node, s.address, out, size, SINK, context, 0);
	case 1:
		return try_send(node, s.address, out, size, SINK, context, FI_DELIVERY_COMPLETE);
	case 2:
		return try_send(node, s.address, out, size, NEVER_RECEIVED, context, FI_MATCH_COMPLETE);
	case 3:
		return fi_read(node->ep, in[number], size, NULL, s.address, s.readable.address,
			       s.readable.key, context);
	case 4:
		return fi_write(node->ep, out, size, NULL, s.address, s.writable.address, s.writable.key,
				context);
	default:
		return fi_fetch_atomic(node->ep, NULL, 1, NULL, in[number], NULL, s.address,
				       s.readable.address, s.readable.key, FI_UINT64, FI_ATOMIC_READ,
				       context);
	}
}

/* Posts a mixture. Bit i of the result says that operation i was accepted. */
static uint64_t post_mixture(struct node *node, struct server server)
{
	uint64_t accepted = 0;
	fill_pattern(out, sizeof out, SEED);
	for (int i = 0; i < OPERATIONS; i++) {
		memset(in[i], 0, size_of(i));
		accepted |= (uint64_t)!try_operation(node, server, i) << i;
	}
	return accepted;
}

static void collect_mixture(struct node *node, uint64_t accepted)
{
	for (int i = 0; i < OPERATIONS; i++) {
		if (!(accepted >> i & 1))
			continue;
		int error = await_outcome(node, CTX(i + 1)).err;
		CHECK(error || i % KINDS != 2);
		if (!error && i % KINDS == 3)
			CHECK_PATTERN(in[i], size_of(i), SEED);
	}
	CHECK_QUIET(node);
}

static void lose_servers(bool killed)
{
	enum { ROUNDS = 12 };
	int slow = 0;
	struct node *node = node_open(OPTIONS(0));
	struct server bystander = server_start(node, OPTIONS(0), NULL);
	for (int round = 0; round < ROUNDS; round++) {
		note("round %d", round);
		struct server server = server_start(node, OPTIONS(0), NULL);
		if (round % 3)
			CHECK_EQ(server_read(node, server, 8), 0);
		uint64_t accepted = post_mixture(node, server);
		CHECK(accepted);
		for (int turn = 0; turn < round * round * round / 4; turn++)
			progress();
		if (killed)
			process_kill(server.process);
		else
			server_stop(server);
		/* The wait spins, so its processor time is how long it takes on an idle host. */
		double death = cpu_seconds();
		collect_mixture(node, accepted);
		slow += cpu_seconds() - death > 1;
		CHECK_EQ(server_read(node, bystander, MIB), 0);
	}
	/* A busy host may hold up some rounds, but not most. */
	CHECK(slow < ROUNDS / 3);
	server_stop(bystander);
}

TEST(peer_is_killed) { lose_servers(true); }
TEST(peer_closes) { lose_servers(false); }

static void send_for_ever(struct process parent)
{
	struct node *node = node_open(OPTIONS(0));
	fi_addr_t receiver = introduce(node, parent);
	fill_pattern(out, sizeof out, SEED);
	for (int i = 0;; i++) {
		POST(try_send(node, receiver, out, i % 4 ? sizeof *in : size_of(i / 4), SINK, CTX(1), 0));
		if (i >= 8)
			await(node, CTX(1));
	}
}

/* Posts a receive, cancels it after `turns` of progress, and says whether a message came all the same. */
static bool receive_and_cancel(struct node *node, int turns)
{
	memset(in[0], 0, sizeof *in);
	POST(fi_trecv(node->ep, in[0], sizeof *in, NULL, FI_ADDR_UNSPEC, SINK, 0, CTX(1)));
	while (turns-- && !backlog_size(node))
		progress();
	fi_cancel(&node->ep->fid, CTX(1));
	struct completion got = await_outcome(node, CTX(1));
	if (!got.err)
		CHECK_PATTERN(in[0], got.len, SEED);
	if (got.err == FI_ECANCELED)
		CHECK_PATTERN(in[0], sizeof *in, 0);
	return got.err != FI_ECANCELED;
}

TEST(sender_is_killed_and_receives_are_cancelled)
{
	struct node *node = node_open(OPTIONS(0));
	for (int round = 0; round < 8; round++) {
		note("round %d", round);
		struct process sender = process_start(send_for_ever);
		introduce(node, sender);
		int arrived = 0, turns = 0;
		UNTIL((arrived += receive_and_cancel(node, turns++ % 20)) > 3 * round);
		POST(fi_trecv(node->ep, in[1], sizeof *in, NULL, FI_ADDR_UNSPEC, SINK, 0, CTX(2)));
		process_kill(sender);
		while (receive_and_cancel(node, 100))
			;
		fi_cancel(&node->ep->fid, CTX(2));
		await_outcome(node, CTX(2));
		CHECK_QUIET(node);
	}
}

TEST(everything_is_cancelled)
{
	struct node *node = node_open(OPTIONS(0));
	struct server server = server_start(node, OPTIONS(0), NULL);
	uint64_t accepted = post_mixture(node, server);
	for (int i = 0; i < OPERATIONS; i++, progress())
		fi_cancel(&node->ep->fid, CTX(i + 1));
	server_exercise(node, server);
	server_stop(server);
	collect_mixture(node, accepted);
}

/* Long enough for the timeout to pass twice, with every buffer between the two full. */
TEST(stopped_peer_is_not_dead)
{
	enum { WRITES = 16 };
	setenv("SELVEDGE_PEER_TIMEOUT", "1", 1);
	struct node *node = node_open(OPTIONS(0));
	struct server s[2] = { server_start(node, OPTIONS(0), NULL), server_start(node, OPTIONS(0), NULL) };
	CHECK_EQ(server_read(node, s[0], 8), 0);
	int accepted = 0;
	EACH(server, s) {
		freeze(server->process);
		for (int i = 0; i < WRITES; i++)
			accepted += !fi_write(node->ep, out, SERVED, NULL, server->address,
					      server->writable.address, server->writable.key, CTX(1));
	}
	for (double end = now() + 2.5; now() < end; usleep(1000))
		progress();
	EACH(server, s)
		OK(kill(server->process.pid, SIGCONT));
	CHECK(accepted);
	while (accepted--)
		await(node, CTX(1));
	EACH(server, s) {
		server_exercise(node, *server);
		server_stop(*server);
	}
}

TEST(restarted_peer_is_reachable_at_its_old_address)
{
	struct node *node = node_open(OPTIONS(0)), *usurper;
	struct server server = server_start(node, OPTIONS(0), NULL);
	fi_addr_t address = server.address;
	for (int round = 0; round < 4; round++) {
		note("round %d", round);
		server_exercise(node, server);
		FAILS(node_try_open(named(server.name), &usurper), FI_EADDRINUSE);
		uint64_t accepted = round % 2 ? post_mixture(node, server) : 0;
		process_kill(server.process);
		if (round == 2)
			CHECK(server_read(node, server, 8));
		collect_mixture(node, accepted);
		server = server_start(NULL, named(server.name), NULL);
		server.address = address;
	}
	server_exercise(node, server);
	server_stop(server);
}

static void move_to_second_host(void)
{
	OK(unshare(CLONE_NEWNET));
	shell("ip link add far type veth peer name near netns %d && ip address add 198.51.100.2/24 dev far "
	      "&& ip link set far up && ip link set lo up",
	      getppid());
	shell("nsenter --target %d --net sh -c 'ip address add 198.51.100.1/24 dev near && ip link set near "
	      "up'",
	      getppid());
	shell("until ip link show far | grep -q 'state UP'; do sleep 0.05; done");
}

TEST_ON(silent_partition_times_out, OVER_IP)
{
	enum { TIMEOUT = 2 };
	NEED_PRIVATE_NETWORK();
	setenv("SELVEDGE_PEER_TIMEOUT", "2", 1);
	struct server server = server_start(NULL, OPTIONS(.node = "198.51.100.2"), move_to_second_host);
	shell("until ip link show near | grep -q 'state UP'; do sleep 0.05; done");
	/* One client has data on the way when the link goes; the other only waits for an answer. */
	struct node *busy = node_open(OPTIONS(.node = "198.51.100.1")),
		    *waiting = node_open(OPTIONS(.node = "198.51.100.1"));
	server.address = node_insert(busy, server.name);
	CHECK_EQ(node_insert(waiting, server.name), server.address);
	POST(try_send(waiting, server.address, out, 8, NEVER_RECEIVED, CTX(1), FI_MATCH_COMPLETE));
	server_exercise(waiting, server);
	double heard = now();
	server_exercise(busy, server);

	shell("nsenter --target %d --net nft 'table inet cut { chain arriving { type filter hook input "
	      "priority 0; policy drop; }; }'",
	      server.process.pid);
	uint64_t accepted = post_mixture(busy, server);
	note("the sends that had left, and so completed, are reported as one loss");
	CHECK_EQ(await_error(busy, NULL, ANY_ERROR).flags, FI_SEND);
	collect_mixture(busy, accepted);
	await_error(waiting, CTX(1), ANY_ERROR);
	/* It was not the default timeout, which is longer than a wait's patience. */
	note("after %.1f s", now() - heard);
	CHECK(now() - heard > TIMEOUT / 2);

	note("a first contact, too");
	CHECK(server_read(busy, server, 8));
	shell("nsenter --target %d --net nft delete table inet cut", server.process.pid);
	UNTIL(!server_read(busy, server, 8));
	server_exercise(busy, server);
	server_stop(server);
}

/* Dials on one host take turns, and those to stopped peers never end theirs. */
TEST(stopped_peers_do_not_hold_up_a_dial)
{
	struct node *node = node_open(OPTIONS(0));
	struct server stopped[6], running = server_start(node, OPTIONS(0), NULL);
	EACH(server, stopped) {
		*server = server_start(node, OPTIONS(0), NULL);
		freeze(server->process);
	}
	EACH(server, stopped)
		POST(try_send(node, server->address, NULL, 0, SINK, server, FI_DELIVERY_COMPLETE));
	CHECK_EQ(server_read(node, running, 8), 0);
	EACH(server, stopped) {
		OK(kill(server->process.pid, SIGCONT));
		await(node, server);
	}
}
