/* fi_av(3) and endpoint names. */
#include "common.h"

#include <netinet/in.h>

static void exchange(struct node *from, fi_addr_t address, struct node *to)
{
	struct buffer out = buffer_new(from, 100, 1), in = buffer_new(to, 100, 0);
	receive_tagged(to, in, 1, CTX(1));
	send_tagged(from, out, address, 1, CTX(2));
	await(to, CTX(1));
	await(from, CTX(2));
	CHECK_PATTERN(in.data, 100, 1);
}

static void insert_look_up_and_remove(enum fi_av_type type)
{
	enum { PEERS = 5 };
	struct node *node = node_open(OPTIONS(.av_type = type)), *peers[PEERS];
	fi_addr_t addresses[PEERS];
	for (int i = 0; i < PEERS; i++) {
		peers[i] = node_open(OPTIONS(0));
		addresses[i] = node_insert(node, node_name(peers[i]));
		CHECK(type == FI_AV_MAP || addresses[i] == i);
	}
	for (int i = 0; i < PEERS; i++) {
		struct name found = { .size = sizeof found.bytes }, name = node_name(peers[i]);
		OK(fi_av_lookup(node->av, addresses[i], found.bytes, &found.size));
		CHECK(found.size == name.size && !memcmp(found.bytes, name.bytes, name.size));
		char text[200];
		size_t room = sizeof text;
		CHECK(strstr(fi_av_straddr(node->av, name.bytes, text, &room), "://"));
		exchange(node, addresses[i], peers[i]);
	}
	OK(fi_av_remove(node->av, &addresses[1], 1, 0));
	CHECK(fi_tinject(node->ep, NULL, 0, addresses[1], 1) < 0);
	exchange(node, addresses[2], peers[2]);

	note("a freed slot leads to its new owner");
	struct node *late = node_open(OPTIONS(0));
	exchange(node, node_insert(node, node_name(late)), late);
	exchange(node, node_insert(node, node_name(peers[1])), peers[1]);
}

TEST(table) { insert_look_up_and_remove(FI_AV_TABLE); }
TEST(map) { insert_look_up_and_remove(FI_AV_MAP); }

TEST(name_is_short_and_tells_its_size)
{
	struct node *node = node_open(OPTIONS(0));
	char byte;
	size_t size = 1;
	FAILS(fi_getname(&node->ep->fid, &byte, &size), FI_ETOOSMALL);
	CHECK_EQ(size, node_name(node).size);
	CHECK(size <= 56);
	size = 0;
	FAILS(fi_getname(&node->ep->fid, NULL, &size), FI_ETOOSMALL);
	CHECK_EQ(size, node_name(node).size);
}

TEST_ON(many_in_one_call, "selvedge,tcp,tcp;ofi_rxm")
{
	enum { NAMES = 3000 };
	static struct sockaddr_in names[NAMES];
	static fi_addr_t addresses[NAMES];
	struct options options = OPTIONS(.node = "127.0.0.1");
	struct node *a = node_open(options), *b = node_open(options);
	for (int i = 0; i < NAMES; i++)
		names[i] = (struct sockaddr_in){ AF_INET, htons(1), { htonl(INADDR_LOOPBACK + 1 + i) } };
	memcpy(&names[NAMES - 1], node_name(b).bytes, sizeof *names);
	CHECK_EQ(fi_av_insert(a->av, names, NAMES, addresses, 0, NULL), NAMES);
	CHECK_EQ(addresses[NAMES - 1], NAMES - 1);
	exchange(a, NAMES - 1, b);
}

TEST_ON(by_node_and_service, "selvedge,tcp,tcp;ofi_rxm")
{
	struct options options = OPTIONS(.node = "127.0.0.1");
	struct node *a = node_open(options), *b = node_open(options);
	struct name name = node_name(b);
	char port[8];
	fi_addr_t address;
	snprintf(port, sizeof port, "%d", ntohs(((struct sockaddr_in *)name.bytes)->sin_port));
	CHECK_EQ(fi_av_insertsvc(a->av, "127.0.0.1", port, &address, 0, NULL), 1);
	exchange(a, address, b);
}

TEST_ON(ipv6, "selvedge,tcp,tcp;ofi_rxm")
{
	struct sockaddr_in6 loopback = { .sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT };
	int probe = socket(AF_INET6, SOCK_STREAM, 0);
	if (bind(probe, (void *)&loopback, sizeof loopback))
		skip("the host has no IPv6 loopback address");
	close(probe);
	struct pair p = pair_open(OPTIONS(.node = "::1"));
	CHECK_EQ(p.a->info->addr_format, FI_SOCKADDR_IN6);
	CHECK_EQ(node_name(p.a).size, sizeof loopback);
	exchange(p.a, PEER, p.b);
	exchange(p.b, PEER, p.a);
}

/* Mercury parses these itself. */
TEST_ON(shm_names_are_strings, "shm")
{
	struct node *node = node_open(OPTIONS(0));
	CHECK_EQ(node->info->addr_format, FI_ADDR_STR);
	CHECK(!strncmp(node_name(node).bytes, "fi_shm://", 9));
}
