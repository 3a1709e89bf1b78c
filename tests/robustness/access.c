/* Who may reach an endpoint. Wrong keys, ranges and rights are in the conformance suite (rma.c). */
#include "common.h"

#include <arpa/inet.h>
#include <linux/if_ether.h>

TEST(chosen_keys_cannot_be_guessed)
{
	enum { KEYS = 256 };
	struct node *node = node_open(OPTIONS(.mr_mode = FI_MR_PROV_KEY));
	struct buffer buffer = buffer_new(node, 8, 0);
	CHECK(node->info->domain_attr->mr_mode & FI_MR_PROV_KEY);
	int flips[63] = { 0 };
	for (uint64_t i = 0, previous = 0; i < KEYS; i++) {
		uint64_t key = buffer_expose(node, buffer, FI_REMOTE_READ).key;
		for (int bit = 0; bit < 63; bit++)
			flips[bit] += (key ^ previous) >> bit & 1;
		previous = key;
	}
	/* Eight standard deviations. */
	EACH(count, flips)
		CHECK(*count > KEYS / 4 && *count < 3 * KEYS / 4);
}

static void tell_a_key(struct process parent)
{
	struct node *node = node_open(OPTIONS(.mr_mode = FI_MR_PROV_KEY));
	uint64_t key = buffer_expose(node, buffer_new(node, 8, 0), FI_REMOTE_READ).key;
	tell(parent, &key, sizeof key);
}

TEST_ONCE(forked_twins_choose_different_keys)
{
	struct node *node = node_open(OPTIONS(.mr_mode = FI_MR_PROV_KEY));
	buffer_expose(node, buffer_new(node, 8, 0), FI_REMOTE_READ);
	uint64_t keys[2];
	EACH(key, keys) {
		struct process child = process_start(tell_a_key);
		hear(child, key, sizeof *key);
		process_join(child);
	}
	CHECK(keys[0] != keys[1]);
}

/* The combined provider may still serve the stranger, as it would one from another host. */
TEST_ON(another_user_cannot_attach_to_shared_memory, OVER_SHM)
{
	capture_log();
	struct server server = server_start(NULL, OPTIONS(0), NULL);
	become_nobody();
	struct node *node = node_open(OPTIONS(0));
	server.address = node_insert(node, server.name);
	int mappings = mappings_named("selvedge-rings");
	CHECK(server_read(node, server, 8) || !on_provider("shm"));
	CHECK_EQ(mappings_named("selvedge-rings"), mappings);
	server_stop(server);
}

static const char *auth_key;

static void with_auth_key(struct fi_info *hints)
{
	if (auth_key) {
		hints->ep_attr->auth_key = (uint8_t *)strdup(auth_key);
		hints->ep_attr->auth_key_size = strlen(auth_key);
	}
}

static struct options holding(const char *key, bool in_environment)
{
	unsetenv("SELVEDGE_AUTH_KEY");
	if (key && in_environment)
		setenv("SELVEDGE_AUTH_KEY", key, 1);
	auth_key = in_environment ? NULL : key;
	return OPTIONS(.adjust = with_auth_key);
}

static void only_the_key_opens(bool in_environment)
{
	const char *keys[] = { NULL, "open barley", "open sesame" };
	capture_log();
	for (int own = 0; own < 3; own += 2) {
		struct server server = server_start(NULL, holding(keys[own], in_environment), NULL);
		for (int tried = 0; tried < 3; tried++) {
			note("key %d against key %d", tried, own);
			struct node *node = node_open(holding(keys[tried], in_environment));
			server.address = node_insert(node, server.name);
			CHECK_EQ(server_read(node, server, 8) == 0, tried == own);
			node_close(node);
		}
		server_stop(server);
	}
	CHECK(!strstr(await_log("key"), "sesame"));
	CHECK(!strstr(logged(), "sesame"));
}

TEST(auth_key) { only_the_key_opens(false); }
TEST(job_key) { only_the_key_opens(true); }

TEST_ON(key_never_crosses_the_wire, "tcp")
{
	static char packet[1 << 17];
	NEED_PRIVATE_NETWORK();
	int tap = OK(socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK, htons(ETH_P_ALL)));
	struct pair p = pair_open(holding("open sesame", true));
	POST(fi_trecv(p.b->ep, packet, 100, NULL, PEER, 0, 0, CTX(1)));
	POST(fi_tinject(p.a->ep, "in the clear", 12, PEER, 0));
	await(p.b, CTX(1));
	bool tap_works = false;
	for (ssize_t size; (size = read(tap, packet, sizeof packet)) > 0;) {
		tap_works |= memmem(packet, size, "in the clear", 12) != NULL;
		CHECK(!memmem(packet, size, "sesame", 6));
	}
	CHECK(tap_works);
}
