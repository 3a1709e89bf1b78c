/* Finding a way to a peer, the program's choices of interface and class, and the host's limits. */
#include "cluster.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <ifaddrs.h>
#include <netinet/tcp.h>
#include <sys/resource.h>

#define BOTH "selvedge,tcp"

static void reach_a_server(struct options options)
{
	struct server server;
	server_exercise(client_of(&server, options, OPTIONS(0)), server);
	server_stop(server);
}

/* Gives both hosts an interface on one subnet, with nothing between them. */
static void add_unjoined_subnet(const char *interface, const char *near, const char *far)
{
	struct host switches = host_new();
	cable(here, interface, near, switches, interface, NULL);
	cable(there, interface, far, switches, "far", NULL);
	host_enter(here);
}

TEST_ON(only_the_second_subnet_is_joined, "selvedge")
{
	two_hosts(0);
	add_unjoined_subnet("eth0", "10.0.0.1/24", "10.0.0.2/24");
	cable(here, "eth1", "10.1.0.1/24", there, "eth1", "10.1.0.2/24");
	reach_a_server(OPTIONS(0));
}

TEST_ON(with_no_way_the_error_names_each_address, "selvedge")
{
	two_hosts(0);
	add_unjoined_subnet("eth0", "10.0.0.1/24", "10.0.0.2/24");
	add_unjoined_subnet("eth1", "10.1.0.1/24", "10.1.0.2/24");
	on(here, "for link in eth0 eth1; do echo 100 >/proc/sys/net/ipv4/neigh/$link/retrans_time_ms; done");
	setenv("SELVEDGE_PEER_TIMEOUT", "3600", 1);
	capture_log();
	struct server server;
	struct node *node = client_of(&server, OPTIONS(0), OPTIONS(0));
	CHECK_EQ(server_read(node, server, 8), FI_EHOSTUNREACH);
	const char *log = strstr(await_log("tried"), "tried");
	CHECK(strstr(log, "10.0.0.2:") && strstr(log, "10.1.0.2:") && strstr(log, "from eth1"));
	server_stop(server);
}

TEST_ON(a_name_with_spares_is_a_socket_address_and_survives_a_lookup, BOTH)
{
	two_hosts(3);
	struct node *node = node_open(OPTIONS(0));
	struct name name = node_name(node), found = { sizeof found.bytes };
	CHECK_EQ(name.size, sizeof(struct sockaddr_in));
	CHECK(!memcmp(name.bytes + 4, "\12\0\0\1", 4));
	CHECK(!memcmp(name.bytes + 8, on_provider("tcp") ? "\0\0\0\0\0\0\0\0" : "\12\1\0\1\12\2\0\1", 8));
	OK(fi_av_lookup(node->av, node_insert(node, name), found.bytes, &found.size));
	CHECK(found.size == name.size && !memcmp(found.bytes, name.bytes, name.size));
}

TEST_ON(twin_container_bridges_are_passed_over, BOTH)
{
	two_hosts(0);
	struct host guests = host_new(), hosts[] = { here, there };
	EACH(host, hosts) {
		on(*host,
		   "ip link add docker0 index 2 type bridge && ip address add 172.17.0.1/16 dev docker0");
		cable(*host, "veth0", NULL, guests, host == hosts ? "first" : "second", NULL);
		on(*host, "ip link set veth0 master docker0 && ip link set docker0 up");
		await_link(*host, "docker0");
	}
	cable(here, "eth0", "10.0.0.1/24", there, "eth0", "10.0.0.2/24");
	host_enter(here);
	reach_a_server(OPTIONS(0));
}

/* The two ends of a cable have different indexes, so the peer's scope is of no use. */
TEST_ON(link_local_addresses_are_enough, BOTH)
{
	two_hosts(0);
	cable(here, "eth0", "fe80::1/64", there, "eth0", "fe80::2/64");
	reach_a_server(OPTIONS(0));
	CHECK(bytes_sent("eth0") > MIB);
}

TEST_ON(connecting_to_a_silent_host_times_out, "tcp")
{
	two_hosts(1);
	drop(there, "meta l4proto tcp");
	setenv("SELVEDGE_PEER_TIMEOUT", "1", 1);
	struct node *node = node_open(OPTIONS(0));
	struct fi_info *info = fi_dupinfo(node->info);
	struct fid_eq *eq;
	struct fid_ep *ep;
	info->ep_attr->type = FI_EP_MSG;
	OK(fi_eq_open(node->fabric, &(struct fi_eq_attr){ 0 }, &eq, NULL));
	OK(fi_endpoint(node->domain, info, &ep, NULL));
	OK(fi_ep_bind(ep, &eq->fid, 0));
	OK(fi_ep_bind(ep, &node->cq->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_connect(ep, &(struct sockaddr_in){ AF_INET, htons(5000), { inet_addr("10.0.0.2") } }, NULL, 0));
	struct fi_eq_err_entry error = { 0 };
	UNTIL(fi_eq_readerr(eq, &error, 0) > 0);
	CHECK_EQ(error.err, FI_ETIMEDOUT);
	OK(fi_close(&ep->fid));
	OK(fi_close(&eq->fid));
	fi_freeinfo(info);
}

static void choose_eth1(struct fi_info *hints) { hints->domain_attr->name = strdup("eth1"); }

static void be_read_from_there(struct process parent)
{
	go_there();
	struct node *node = node_open(OPTIONS(0));
	struct server server;
	hear(parent, &server, sizeof server);
	server.address = node_insert(node, server.name);
	CHECK_EQ(server_read(node, server, SERVED), 0);
}

TEST_ON(bytes_leave_by_the_chosen_one_of_two_interfaces_on_a_subnet, BOTH)
{
	two_hosts(0);
	on(there,
	   "ip link add lan type bridge && ip address add 10.0.0.100/24 dev lan && ip link set lan up");
	on(here, "cd /proc/sys/net/ipv4/conf/all && echo 1 >arp_ignore && echo 2 >arp_announce && echo 2 "
		 ">rp_filter");
	cable(here, "eth0", "10.0.0.1/24", there, "port0", NULL);
	cable(here, "eth1", "10.0.0.2/24", there, "port1", NULL);
	on(there, "ip link set port0 master lan && ip link set port1 master lan");
	await_link(there, "lan");

	note("dialling");
	reach_a_server(OPTIONS(.adjust = choose_eth1));
	size_t dialled = bytes_sent("eth1");
	CHECK(dialled > 2 * MIB && bytes_sent("eth0") < 16 * KIB);

	note("accepting");
	struct process reader = process_start(be_read_from_there);
	struct server server = server_start(NULL, OPTIONS(.adjust = choose_eth1), NULL);
	tell(reader, &server, sizeof server);
	process_join(reader);
	server_stop(server);
	CHECK(bytes_sent("eth1") > dialled + SERVED && bytes_sent("eth0") < 16 * KIB);
}

TEST_ON(a_named_domain_is_the_only_rail, "selvedge")
{
	two_hosts(2);
	reach_a_server(OPTIONS(.adjust = choose_eth1));
	CHECK(bytes_sent("eth1") > 2 * MIB && bytes_sent("eth0") < KIB);
}

TEST_ON(a_rail_that_is_ruled_out_is_never_used, BOTH)
{
	two_hosts(3);
	capture_log();
	struct server server = server_start(NULL, OPTIONS(0), go_there);
	setenv("FI_TCP_IFACE", "^eth0", 1);
	struct node *node = node_open(OPTIONS(0));
	server.address = node_insert(node, server.name);
	if (on_provider("selvedge")) {
		server_exercise(node, server);
	} else {
		CHECK_EQ(server_read(node, server, 8), FI_ENETUNREACH);
		await_log("FI_TCP_IFACE");
	}
	server_stop(server);
	CHECK_EQ(bytes_sent("eth0") + bytes_received("eth0"), 0);
}

static void ask_for_a_code_point(struct fi_info *hints) { hints->tx_attr->tclass = fi_tc_dscp_set(26); }
static void ask_for_a_label(struct fi_info *hints) { hints->domain_attr->tclass = FI_TC_BULK_DATA; }

TEST_ON(every_packet_has_its_senders_traffic_class, BOTH)
{
	two_hosts(2);
	drop(there, "meta l4proto tcp ip dscp != 26");
	drop(here, "meta l4proto tcp ip dscp != 10");
	struct server server;
	struct node *node = client_of(&server, OPTIONS(.adjust = ask_for_a_code_point),
				      OPTIONS(.adjust = ask_for_a_label));
	server_exercise(node, server);
	server_stop(server);
}

/* Checks every connection of this process. */
static void check_congestion_control(const char *expected)
{
	int connections = 0;
	for (int fd = 0; fd < 256; fd++) {
		char name[16] = "";
		if (getpeername(fd, &(struct sockaddr){ 0 }, &(socklen_t){ sizeof(struct sockaddr) }) ||
		    getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, &(socklen_t){ sizeof name - 1 }))
			continue;
		note("%s, where %s is expected", name, expected);
		CHECK(!strcmp(name, expected));
		connections++;
	}
	CHECK(connections);
}

static void dial_and_expect(const char *congestion_control)
{
	struct server server;
	CHECK_EQ(server_read(client_of(&server, OPTIONS(0), OPTIONS(0)), server, 8), 0);
	check_congestion_control(congestion_control);
	server_stop(server);
}

static void use_bbr_here(void)
{
	FILE *choice = fopen("/proc/sys/net/ipv4/tcp_congestion_control", "w");
	if (!choice || fputs("bbr", choice) < 0 || fclose(choice))
		skip("this kernel does not let a namespace choose BBR");
}

TEST_ON(bbr_is_kept_off_a_subnet, BOTH)
{
	two_hosts(1);
	use_bbr_here();
	dial_and_expect("reno");
}

TEST_ON(bbr_is_used_where_a_route_names_it, BOTH)
{
	two_hosts(1);
	use_bbr_here();
	on(here, "ip route add 10.0.0.2 dev eth0 congctl bbr");
	dial_and_expect("bbr");
}

TEST_ON(bbr_is_used_beyond_the_subnet, BOTH)
{
	two_hosts(0);
	use_bbr_here();
	cable(here, "eth0", "10.0.0.1/24", there, "eth0", "10.1.0.2/24");
	on(here, "ip route add default via 10.1.0.2 dev eth0 onlink");
	on(there, "ip route add default via 10.0.0.1 dev eth0 onlink");
	dial_and_expect("bbr");
}

TEST_ON(peers_raise_the_soft_limit_on_descriptors, BOTH)
{
	enum { PEERS = 100, SOFT = 64 };
	two_hosts(1);
	/* One server under many names. */
	on(there, "for last in $(seq 3 %d); do echo address add 10.0.0.$last/24 dev eth0; done | ip -batch -",
	   PEERS + 2);
	struct server server = server_start(NULL, OPTIONS(.node = "0.0.0.0"), go_there);
	struct node *node = node_open(OPTIONS(0));
	set_limit(RLIMIT_NOFILE, SOFT);
	for (int i = 0; i < PEERS; i++) {
		server.name.bytes[7] = 3 + i;
		server.address = node_insert(node, server.name);
		CHECK_EQ(server_read(node, server, 8), 0);
	}
	CHECK(open_descriptors() > PEERS);
	server_stop(server);
}

static int lists_to_refuse;

int getifaddrs(struct ifaddrs **list)
{
	int (*real)(struct ifaddrs **) = dlsym(RTLD_NEXT, "getifaddrs");
	if (!lists_to_refuse)
		return real(list);
	lists_to_refuse--;
	errno = ECONNREFUSED;
	return -1;
}

TEST_ON(a_refused_list_of_interfaces_is_asked_for_again, BOTH)
{
	lists_to_refuse = 3;
	node_open(OPTIONS(0));
	CHECK_EQ(lists_to_refuse, 0);
}
