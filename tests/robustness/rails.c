/* Several rails to one peer: striping, failover and return. What a rail carried is checked, never how fast.
 */
#include "cluster.h"

#include <netinet/tcp.h>

static char out[SERVED];

static void transfer(struct node *node, struct server server, char kind, size_t size)
{
	if (!out[1])
		fill_pattern(out, SERVED, SEED);
	if (kind == 'r')
		return CHECK_EQ(server_read(node, server, size), 0);
	if (kind == 's')
		POST(try_send(node, server.address, out, size, SINK, out, FI_DELIVERY_COMPLETE));
	else
		POST(fi_write(node->ep, out, size, NULL, server.address, server.writable.address,
			      server.writable.key, out));
	await(node, out);
}

static size_t carried(const char *rail) { return bytes_sent(rail) + bytes_received(rail); }

static int count(const char *text, const char *part)
{
	int found = 0;
	for (; (text = strstr(text, part)); text++)
		found++;
	return found;
}

/* Those of this host that are established. */
static int connections(void)
{
	int found = 0;
	unsigned state;
	FILE *table = fopen("/proc/thread-self/net/tcp", "r");
	CHECK(table);
	for (char line[300]; fgets(line, sizeof line, table);)
		found += sscanf(line, "%*s %*s %*s %x", &state) == 1 && state == TCP_ESTABLISHED;
	fclose(table);
	return found;
}

TEST_ON(long_messages_reads_and_writes_use_every_rail, "selvedge")
{
	const char *rails[] = { "eth0", "eth1", "eth2", "eth3" };
	two_hosts(COUNT(rails));
	struct server server;
	struct node *node = client_of(&server, OPTIONS(0), OPTIONS(0));
	for (const char *kind = "srw"; *kind; kind++)
		EACH(rail, rails) {
			note("%c on %s", *kind, *rail);
			size_t before = carried(*rail);
			UNTIL(carried(*rail) > before + MIB)
			transfer(node, server, *kind, SERVED);
		}
	server_stop(server);
}

TEST_ON(extra_connections_last_only_while_they_are_used, "selvedge")
{
	two_hosts(2);
	struct server server;
	struct node *node = client_of(&server, OPTIONS(0), OPTIONS(0));
	for (const char *kind = "srw"; *kind; kind++)
		transfer(node, server, *kind, 100 * KIB);
	UNTIL(connections() == 1);
	CHECK_EQ(carried("eth1"), 0);
	UNTIL(carried("eth1") > MIB)
	transfer(node, server, 'r', SERVED);
	UNTIL(connections() == 1)
	usleep(10000);
	transfer(node, server, 's', SERVED);
	server_stop(server);
}

static void expose_and_compute(struct process parent)
{
	go_there();
	struct node *node = node_open(OPTIONS(0));
	struct window window =
		buffer_expose(node, buffer_new(node, SERVED, 0), FI_REMOTE_READ | FI_REMOTE_WRITE);
	introduce(node, parent);
	tell(parent, &window, sizeof window);
	CHECK_EQ(read(parent.channel, &(char){ 0 }, 1), 1);
}

TEST_ON(stripes_move_between_a_sleeper_and_a_program_that_computes, "selvedge")
{
	static char in[SERVED];
	struct window window;
	struct fi_cq_tagged_entry entry;
	two_hosts(2);
	struct process target = process_start(expose_and_compute);
	struct node *node = node_open(OPTIONS(.wait = FI_WAIT_UNSPEC));
	introduce(node, target);
	hear(target, &window, sizeof window);
	node->paused = true;
	for (unsigned seed = 1; seed < 10 || carried("eth1") < MIB; seed++) {
		CHECK(seed < 1000);
		fill_pattern(out, SERVED, seed);
		OK(fi_write(node->ep, out, SERVED, NULL, PEER, window.address, window.key, NULL));
		CHECK_EQ(fi_cq_sread(node->cq, &entry, 1, NULL, 1000 * patience), 1);
		OK(fi_read(node->ep, in, SERVED, NULL, PEER, window.address, window.key, NULL));
		CHECK_EQ(fi_cq_sread(node->cq, &entry, 1, NULL, 1000 * patience), 1);
		CHECK_PATTERN(in, SERVED, seed);
	}
	tell(target, "", 1);
	process_join(target);
}

TEST_ON(a_slow_rail_gets_a_small_share, "selvedge")
{
	two_hosts(2);
	on(here, "tc qdisc add dev eth0 root tbf rate 1mbit burst 16kb latency 1s");
	struct server server;
	struct node *node = client_of(&server, OPTIONS(0), OPTIONS(0));
	UNTIL(bytes_sent("eth1") > 64 * MIB)
	transfer(node, server, 's', SERVED);
	CHECK(bytes_sent("eth0") < 8 * MIB);
	server_stop(server);
}

enum { MESSAGES = 300, WINDOW = 6, LONGEST = 700 * KIB };

static size_t size_of(unsigned number) { return (size_t[]){ 8, 3000, LONGEST, 100, 70 * KIB }[number % 5]; }

static void receive_in_order(struct process parent)
{
	go_there();
	struct node *node = node_open(OPTIONS(0));
	struct buffer in = buffer_new(node, LONGEST, 0);
	introduce(node, parent);
	for (unsigned number = 1; number <= MESSAGES; number++) {
		note("message %u", number);
		POST(fi_trecv(node->ep, in.data, in.size, NULL, PEER, SINK, 0, CTX(1)));
		CHECK_EQ(await(node, CTX(1)).len, size_of(number));
		CHECK_PATTERN(in.data, size_of(number), number);
	}
	POST(fi_trecv(node->ep, in.data, in.size, NULL, PEER, SINK, 0, CTX(1)));
	meet(parent);
	CHECK_QUIET(node);
}

/* `upset` has the first rail fail, and later brings it back and has the second fail. */
static void stream_through(void (*upset)(int rail))
{
	two_hosts(2);
	/* Only a failover can end it in time. */
	setenv("SELVEDGE_PEER_TIMEOUT", "3600", 1);
	capture_log();
	struct process receiver = process_start(receive_in_order);
	struct node *node = node_open(OPTIONS(0));
	struct buffer buffers[WINDOW];
	EACH(buffer, buffers)
		*buffer = buffer_new(node, LONGEST, 0);
	introduce(node, receiver);
	for (unsigned number = 1; number <= MESSAGES + WINDOW; number++) {
		char *data = buffers[number % WINDOW].data;
		if (number > WINDOW)
			await(node, data);
		if (number == MESSAGES / 3 || number == 2 * MESSAGES / 3)
			upset(number > MESSAGES / 3);
		if (number > MESSAGES)
			continue;
		fill_pattern(data, size_of(number), number);
		POST(try_send(node, PEER, data, size_of(number), SINK, data, 0));
	}
	meet(receiver);
	process_join(receiver);
}

static void pull_our_cable(int rail)
{
	on(here, "ip link set eth%d up && ip link set eth%d down", !rail, rail);
}

static void drop_what_arrives_there(int rail)
{
	if (rail)
		stop_dropping(there);
	drop(there, rail ? "iifname eth1" : "iifname eth0");
}

TEST_ON(a_stream_survives_each_link_going_down, "selvedge") { stream_through(pull_our_cable); }
TEST_ON(a_stream_survives_each_rail_falling_silent, "selvedge") { stream_through(drop_what_arrives_there); }

static void go_there_in_silence(void)
{
	go_there();
	capture_log();
}

TEST_ON(one_warning_tells_of_an_outage_and_the_rail_is_used_again, "selvedge")
{
	two_hosts(2);
	struct server server = server_start(NULL, OPTIONS(0), go_there_in_silence);
	capture_log();
	struct node *node = node_open(OPTIONS(0));
	server.address = node_insert(node, server.name);
	transfer(node, server, 's', 8);
	drop(there, "iifname eth0");
	server_exercise(node, server);
	const char *log = await_log("from eth0 has failed");
	note("%s", log);
	CHECK(count(log, "\n") == 1 && count(log, "from eth0 has failed") == 1);
	stop_dropping(there);
	for (size_t size = 64 * KIB; size <= SERVED; size *= 32) {
		note("transfers of %zu bytes", size);
		size_t before = bytes_sent("eth0");
		UNTIL(bytes_sent("eth0") > before + MIB)
		{
			transfer(node, server, 's', size);
			usleep(1000);
		}
	}
	server_stop(server);
}

TEST_ON(a_peer_that_dies_with_stripes_open_fails_its_operations, "selvedge")
{
	two_hosts(2);
	capture_log();
	struct server server;
	struct node *node = client_of(&server, OPTIONS(0), OPTIONS(0));
	transfer(node, server, 'w', SERVED);
	freeze(server.process);
	POST(fi_write(node->ep, out, SERVED, NULL, server.address, server.writable.address,
		      server.writable.key, out));
	process_kill(server.process);
	await_error(node, out, ANY_ERROR);
}

TEST_ON(statistics_show_what_each_rail_carried, "selvedge")
{
	two_hosts(2);
	struct server server;
	struct node *node = client_of(&server, OPTIONS(0), OPTIONS(0));
	UNTIL(bytes_received("eth0") > 4 * MIB && bytes_received("eth1") > 4 * MIB)
	transfer(node, server, 'r', SERVED);
	capture_log();
	setenv("SELVEDGE_STATS", "1", 1);
	node_close(node);
	const char *log = logged();
	note("%s", log);
	for (int rail = 0; rail < 2; rail++) {
		size_t sent, received;
		const char *name = rail ? "eth1" : "eth0", *line = strstr(log, name);
		CHECK(line && sscanf(line, "%*s out=%zu in=%zu", &sent, &received) == 2);
		CHECK(sent < MIB && received > 2 * MIB && received <= bytes_received(name));
	}
	server_stop(server);
}
