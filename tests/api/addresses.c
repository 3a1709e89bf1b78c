/* Named address vectors, and the source of a completion. */
#include "support.h"

#include <signal.h>

static char shared_name[64];

static int open_named(struct node *node, uint64_t flags, struct fid_av **av)
{
	struct fi_av_attr attr = { .type = FI_AV_TABLE, .name = shared_name, .flags = flags };
	return fi_av_open(node->domain, &attr, av, NULL);
}

static void send_through_the_shared_vector(struct process parent)
{
	struct node *node = node_open(OPTIONS(.caps = FI_MSG | FI_SHARED_AV));
	struct fid_av *av;
	struct fid_ep *ep;
	OK(open_named(node, FI_READ, &av));
	FAILS(fi_av_insert(av, node_name(node).bytes, 1, NULL, 0, NULL), FI_EACCES);
	OK(fi_endpoint(node->domain, node->info, &ep, NULL));
	OK(fi_ep_bind(ep, &av->fid, 0));
	OK(fi_ep_bind(ep, &node->cq->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_enable(ep));
	meet(parent);
	fi_addr_t peer;
	hear(parent, &peer, sizeof peer);
	POST(fi_send(ep, "shared", 7, NULL, peer, CTX(1)));
	await(node, CTX(1));
	meet(parent);
	CLOSED(ep);
	CLOSED(av);
}

TEST(a_named_vector_shows_later_inserts_to_another_process)
{
	struct node *node = node_open(OPTIONS(.caps = FI_MSG | FI_SHARED_AV)), *other = node_open(OPTIONS());
	struct fid_av *av;
	fi_addr_t self;
	char in[8];
	snprintf(shared_name, sizeof shared_name, "test/%d", getpid());
	FAILS(open_named(node, FI_READ, &av), FI_ENOENT);
	OK(open_named(node, 0, &av));
	CHECK_EQ(fi_av_insert(av, node_name(other).bytes, 1, NULL, 0, NULL), 1);
	struct process child = process_start(send_through_the_shared_vector);
	meet(child);
	CHECK_EQ(fi_av_insert(av, node_name(node).bytes, 1, &self, 0, NULL), 1);
	tell(child, &self, sizeof self);
	POST(fi_recv(node->ep, in, sizeof in, NULL, FI_ADDR_UNSPEC, CTX(1)));
	CHECK(await(node, CTX(1)).len == 7 && !strcmp(in, "shared"));
	meet(child);
	process_join(child);
	CLOSED(av);
	FAILS(open_named(node, FI_READ, &av), FI_ENOENT);
}

static void fill_and_linger(struct process parent)
{
	struct node *node = node_open(OPTIONS());
	struct fid_av *av;
	OK(open_named(node, 0, &av));
	CHECK_EQ(fi_av_insert(av, node_name(node).bytes, 1, NULL, 0, NULL), 1);
	meet(parent);
	pause();
}

static void outlive_the_creator(void)
{
	struct node *node = node_open(OPTIONS());
	struct name name = { .size = sizeof name.bytes };
	struct fid_av *first, *av;
	snprintf(shared_name, sizeof shared_name, "test-%d", getpid());
	struct process child = process_start(fill_and_linger);
	meet(child);
	OK(open_named(node, FI_READ, &first));
	process_kill(child);
	OK(open_named(node, FI_READ, &av));
	OK(fi_av_lookup(av, 0, name.bytes, &name.size));
	CLOSED(first);
	CLOSED(av);

	note("every user has been killed");
	child = process_start(fill_and_linger);
	meet(child);
	process_kill(child);
	OK(open_named(node, 0, &av));
	FAILS(fi_av_lookup(av, 0, name.bytes, &name.size), FI_EINVAL);
	CLOSED(av);
}

TEST(a_named_vector_lasts_as_long_as_any_user) { outlive_the_creator(); }

TEST(a_named_vector_in_a_directory_does_too)
{
	char folder[] = "/tmp/selvedge-test-XXXXXX";
	CHECK(mkdtemp(folder));
	setenv("SELVEDGE_SHM_DIR", folder, 1);
	outlive_the_creator();
	node_close_all();
	char command[128];
	snprintf(command, sizeof command, "! ls %1$s | grep -e -av- && rm -r %1$s", folder);
	CHECK_EQ(system(command), 0);
}

TEST(an_unknown_source_is_an_error_that_names_it)
{
	struct node *server = node_open(OPTIONS(.caps = FI_MSG | FI_SOURCE | FI_SOURCE_ERR));
	struct node *client = node_open(OPTIONS(.caps = FI_MSG));
	fi_addr_t to = node_insert(client, node_name(server)), from;
	char in[4];
	server->paused = true;
	POST(fi_recv(server->ep, in, 4, NULL, FI_ADDR_UNSPEC, CTX(1)));
	POST(fi_inject(client->ep, "who", 4, to));
	struct fi_cq_err_entry error = next_error(server->cq);
	CHECK(error.err == FI_EADDRNOTAVAIL && error.len == 4 && !strcmp(in, "who"));
	CHECK_EQ(error.err_data_size, node_name(client).size);
	CHECK(!memcmp(error.err_data, node_name(client).bytes, error.err_data_size));
	CHECK_EQ(fi_av_insert(server->av, error.err_data, 1, &from, 0, NULL), 1);
	server->paused = false;
	POST(fi_recv(server->ep, in, 4, NULL, FI_ADDR_UNSPEC, CTX(2)));
	POST(fi_inject(client->ep, "me", 3, to));
	CHECK_EQ(await(server, CTX(2)).source, from);
}

TEST(a_user_id_stands_for_the_source)
{
	struct node *server = node_open(OPTIONS(.caps = FI_MSG | FI_SOURCE | FI_AV_USER_ID));
	struct node *client = node_open(OPTIONS(.caps = FI_MSG));
	fi_addr_t address = 4711;
	char in[4];
	CHECK_EQ(fi_av_insert(server->av, node_name(client).bytes, 1, &address, FI_AV_USER_ID, NULL), 1);
	CHECK_EQ(address, 0);
	POST(fi_recv(server->ep, in, 4, NULL, FI_ADDR_UNSPEC, CTX(1)));
	POST(fi_inject(client->ep, "me", 3, node_insert(client, node_name(server))));
	CHECK_EQ(await(server, CTX(1)).source, 4711);
}

TEST_ON(symmetric_inserts_count_through_nodes_and_ports, "selvedge,tcp")
{
	struct node *node = node_open(OPTIONS());
	struct sockaddr_in last;
	fi_addr_t addresses[6];
	CHECK_EQ(fi_av_insertsym(node->av, "127.0.0.255", 2, "5000", 3, addresses, 0, NULL), 6);
	OK(fi_av_lookup(node->av, addresses[5], &last, &(size_t){ sizeof last }));
	CHECK(last.sin_addr.s_addr == inet_addr("127.0.1.0") && last.sin_port == htons(5002));
}
