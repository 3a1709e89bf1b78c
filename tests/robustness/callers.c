/* Callers that cannot be called back: behind NAT, or a firewall. */
#include "cluster.h"

/* Debian's headers are older. */
#define FIREWALL_ADDR (1ULL << 42)
enum { EFIREWALLADDR = 271, OPT_FIREWALL_ADDR = 20 };

#define BOTH "selvedge,tcp"

static struct host next_host;
static char next_letter, heard;

/* Sends its letter, gets it back, and then gets nothing until it is told to end. */
static void ask(struct process parent)
{
	host_enter(next_host);
	struct node *node = node_open(OPTIONS(.node = "10.0.0.2", .service = "5000"));
	char answers[2] = "";
	introduce(node, parent);
	for (int i = 0; i < 2; i++)
		POST(fi_trecv(node->ep, answers + i, 1, NULL, FI_ADDR_UNSPEC, SINK, 0, CTX(2 + i)));
	POST(try_send(node, PEER, &next_letter, 1, SINK, CTX(1), FI_DELIVERY_COMPLETE));
	await(node, CTX(1));
	meet(parent);
	CHECK_EQ(answers[0], next_letter == 'x' ? 0 : (await(node, CTX(2)), next_letter));
	CHECK_QUIET(node);
	meet(parent);
}

/* Starts a client at 10.0.0.2:5000 behind a router of its own, and returns the name that it gives. */
static struct process client_behind_nat(struct node *server, struct host host, char letter,
					struct name *claim)
{
	next_host = host, next_letter = letter;
	struct process client = process_start(ask);
	struct name name = node_name(server);
	tell(client, &name, sizeof name);
	hear(client, claim, sizeof *claim);
	return client;
}

/* Makes this host, which has the server at 192.0.2.100, and two sites. */
static void two_sites(struct host clients[2])
{
	here = host_new();
	on(here,
	   "ip link add lan type bridge && ip address add 192.0.2.100/24 dev lan && ip link set lan up");
	for (int site = 0; site < 2; site++) {
		struct host router = host_new();
		const char *port = site ? "port1" : "port0";
		clients[site] = host_new();
		cable(here, port, NULL, router, "outside", site ? "192.0.2.2/24" : "192.0.2.1/24");
		on(here, "ip link set %s master lan", port);
		cable(router, "inside", "10.0.0.1/24", clients[site], "eth0", "10.0.0.2/24");
		on(clients[site], "ip route add default via 10.0.0.1");
		on(router, "echo 1 >/proc/sys/net/ipv4/ip_forward && nft 'add table ip nat; "
			   "add chain ip nat out { type nat hook postrouting priority 100; }; "
			   "add rule ip nat out oifname outside masquerade'");
	}
	await_link(here, "lan");
	host_enter(here);
}

static void dismiss(struct process client)
{
	meet(client);
	process_join(client);
}

TEST_ON(twins_behind_nat_each_get_their_own_answer, BOTH)
{
	struct host hosts[2];
	struct process clients[2];
	fi_addr_t sources[2];
	char letters[2];
	two_sites(hosts);
	struct node *server = node_open(OPTIONS(.caps = FI_TAGGED | FI_SOURCE | FI_SOURCE_ERR));
	server->paused = true;
	for (int i = 0; i < 2; i++) {
		struct name name;
		struct fi_cq_tagged_entry entry;
		struct fi_cq_err_entry error = { .err_data = name.bytes, .err_data_size = sizeof name.bytes };
		clients[i] = client_behind_nat(server, hosts[i], 'a' + i, &name);
		POST(fi_trecv(server->ep, letters + i, 1, NULL, FI_ADDR_UNSPEC, SINK, 0, CTX(1)));
		FAILS(RETRY(fi_cq_read(server->cq, &entry, 1)), FI_EAVAIL);
		OK(fi_cq_readerr(server->cq, &error, 0));
		CHECK_EQ(error.err, FI_EADDRNOTAVAIL);
		sources[i] = node_insert(server, name);
	}
	server->paused = false;
	for (int i = 0; i < 2; i++) {
		POST(try_send(server, sources[i], letters + i, 1, SINK, CTX(1), FI_DELIVERY_COMPLETE));
		await(server, CTX(1));
	}
	EACH(client, clients)
		meet(*client);
	EACH(client, clients)
		dismiss(*client);
}

/* As Mercury does, the server inserts the name that its client gives it. */
TEST_ON(a_claimed_name_serves_only_while_one_caller_claims_it, BOTH)
{
	struct host hosts[2];
	struct name name;
	two_sites(hosts);
	capture_log();
	struct node *server = node_open(OPTIONS(0));
	struct process first = client_behind_nat(server, hosts[0], 'a', &name);
	fi_addr_t claimed = node_insert(server, name);
	POST(fi_trecv(server->ep, &heard, 1, NULL, claimed, SINK, 0, CTX(1)));
	await(server, CTX(1));
	POST(try_send(server, claimed, "a", 1, SINK, CTX(1), FI_DELIVERY_COMPLETE));
	await(server, CTX(1));
	meet(first);

	struct process second = client_behind_nat(server, hosts[1], 'x', &name);
	meet(second);
	FAILS(RETRY(try_send(server, claimed, "?", 1, SINK, CTX(1), 0)), FI_EADDRINUSE);
	await_log("several peers behind NAT");
	dismiss(first);
	dismiss(second);
}

static int firewall_option(struct node *node)
{
	int value = -1;
	OK(fi_getopt(&node->ep->fid, FI_OPT_ENDPOINT, OPT_FIREWALL_ADDR, &value, &(size_t){ sizeof value }));
	return value;
}

static void ask_from_behind_a_firewall(struct process parent)
{
	setenv("FI_TCP_FIREWALL_ADDR", "1", 1);
	CHECK_EQ(firewall_option(node_open(OPTIONS(0))), 1);
	node_close_all();
	ask(parent);
}

static void meet_a_firewalled_client(uint64_t flags)
{
	two_hosts(1);
	drop(there, "tcp flags & (syn | ack) == syn");
	next_host = there, next_letter = 'a';
	struct process client = process_start(ask_from_behind_a_firewall);
	struct node *server = node_open(OPTIONS(0)), *stranger = node_open(OPTIONS(0));
	struct name name = node_name(server);
	CHECK_EQ(firewall_option(server), 0);
	tell(client, &name, sizeof name);
	hear(client, &name, sizeof name);
	CHECK_EQ(fi_av_insert(server->av, name.bytes, 1, NULL, flags, NULL), 1);
	CHECK_EQ(fi_av_insert(stranger->av, name.bytes, 1, NULL, FIREWALL_ADDR, NULL), 1);
	FAILS(RETRY(try_send(stranger, PEER, "?", 1, SINK, CTX(1), 0)), EFIREWALLADDR);

	POST(fi_trecv(server->ep, &heard, 1, NULL, PEER, SINK, 0, CTX(1)));
	await(server, CTX(1));
	POST(try_send(server, PEER, "a", 1, SINK, CTX(1), FI_DELIVERY_COMPLETE));
	await(server, CTX(1));
	meet(client);
	/* From here on a dial would be refused, and so give another error. */
	stop_dropping(there);
	dismiss(client);
	ssize_t result;
	UNTIL((result = try_send(server, PEER, "?", 1, SINK, CTX(1), FI_DELIVERY_COMPLETE)) == -EFIREWALLADDR)
	if (!result)
		await_error(server, CTX(1), ANY_ERROR);
}

TEST_ON(an_address_behind_a_firewall_is_never_dialled, BOTH) { meet_a_firewalled_client(FIREWALL_ADDR); }
TEST_ON(nor_is_a_caller_that_says_it_is_behind_one, BOTH) { meet_a_firewalled_client(0); }
