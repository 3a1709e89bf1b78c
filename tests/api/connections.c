/* Connected endpoints: fi_cm(3) and fi_eq(3). */
#include "support.h"

#include <sys/resource.h>

#define CONNECTED_PROVIDERS "tcp,verbs"

struct side {
	struct fid_eq *events;
	struct fid_cq *queue;
	struct fid_ep *ep;
};

struct event {
	struct fi_eq_cm_entry entry;
	char data[256];
};

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_pep *passive;
static struct fid_eq *requests;
static struct name address;
static struct fid_cq *shared_queue;

static void start_listening(void)
{
	struct fi_info *hints = hints_for(OPTIONS(.caps = RELIABLE_CAPS));
	hints->ep_attr->type = FI_EP_MSG;
	OK(fi_getinfo(API_VERSION, local_address, NULL, local_address ? FI_SOURCE : 0, hints, &info));
	fi_freeinfo(hints);
	OK(fi_fabric(info->fabric_attr, &fabric, NULL));
	OK(fi_domain(fabric, info, &domain, NULL));
	OK(fi_passive_ep(fabric, info, &passive, NULL));
	FAILS(fi_listen(passive), FI_ENOEQ);
	OK(fi_pep_bind(passive, &(requests = open_events(fabric))->fid, 0));
	OK(fi_listen(passive));
	address = name_of(&passive->fid);
}

static void finish(void)
{
	if (passive)
		CLOSED(passive);
	CLOSED(requests);
	CLOSED(domain);
	CLOSED(fabric);
	fi_freeinfo(info);
}

static struct side open_side(struct fi_info *from)
{
	struct side side = { open_events(fabric), shared_queue ?: open_queue(domain, FI_WAIT_UNSPEC, NULL) };
	OK(fi_endpoint(domain, from, &side.ep, CTX(77)));
	OK(fi_ep_bind(side.ep, &side.events->fid, 0));
	OK(fi_ep_bind(side.ep, &side.queue->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_enable(side.ep));
	return side;
}

static void close_side(struct side side)
{
	CLOSED(side.ep);
	if (!shared_queue)
		CLOSED(side.queue);
	CLOSED(side.events);
}

/* Waits for an event, which must carry `text`. Returns its fi_info. */
static struct fi_info *expect(struct fid_eq *events, uint32_t kind, struct fid *about, const char *text)
{
	struct event event;
	uint32_t got;
	CHECK_EQ(fi_eq_sread(events, &got, &event, sizeof event, MILLISECONDS, 0),
		 sizeof event.entry + strlen(text));
	CHECK_EQ(got, kind);
	CHECK(event.entry.fid == about && !memcmp(event.entry.data, text, strlen(text)));
	return event.entry.info;
}

static void expect_refusal(struct side side, const char *text)
{
	struct event event;
	struct fi_eq_err_entry error = { 0 };
	FAILS(fi_eq_sread(side.events, &(uint32_t){ 0 }, &event, sizeof event, MILLISECONDS, 0), FI_EAVAIL);
	CHECK_EQ(fi_eq_readerr(side.events, &error, 0), sizeof error);
	CHECK_EQ(error.err, FI_ECONNREFUSED);
	CHECK(error.fid == &side.ep->fid && error.context == CTX(77));
	CHECK_EQ(error.err_data_size, strlen(text));
	CHECK(!*text || !memcmp(error.err_data, text, strlen(text)));
}

static struct fi_info *dial(struct side *client)
{
	*client = open_side(info);
	OK(fi_connect(client->ep, address.bytes, "hello", 5));
	return expect(requests, FI_CONNREQ, &passive->fid, "hello");
}

static void establish(struct side *client, struct side *server)
{
	struct fi_info *request = dial(client);
	*server = open_side(request);
	OK(fi_accept(server->ep, "welcome", 7));
	FAILS(fi_accept(server->ep, NULL, 0), FI_EOPBADSTATE);
	FAILS(fi_reject(passive, request->handle, NULL, 0), FI_EINVAL);
	fi_freeinfo(request);
	expect(client->events, FI_CONNECTED, &client->ep->fid, "welcome");
	expect(server->events, FI_CONNECTED, &server->ep->fid, "");
}

/* The next entry of one side, while the other makes progress too. */
static struct fi_cq_tagged_entry completion(struct side side, struct side other)
{
	struct fi_cq_tagged_entry entry;
	CHECK_EQ(RETRY((fi_cq_read(other.queue, NULL, 0), fi_cq_read(side.queue, &entry, 1))), 1);
	return entry;
}

TEST_ON(carries_messages_and_rma, CONNECTED_PROVIDERS)
{
	static char out[MIB], in[MIB];
	struct side client, server;
	struct fid_mr *region;
	struct name peer = { .size = sizeof peer.bytes };
	start_listening();
	establish(&client, &server);
	OK(fi_getpeer(server.ep, peer.bytes, &peer.size));
	CHECK(!memcmp(peer.bytes, name_of(&client.ep->fid).bytes, peer.size));

	fill_pattern(out, MIB, 1);
	POST(fi_trecv(server.ep, in, MIB, NULL, 99, 5, 0, CTX(1)));
	POST(fi_tsend(client.ep, out, MIB, NULL, FI_ADDR_UNSPEC, 5, CTX(2)));
	CHECK_EQ(completion(server, client).len, MIB);
	CHECK(completion(client, server).op_context == CTX(2));
	CHECK_PATTERN(in, MIB, 1);

	fill_pattern(out, MIB, 2);
	OK(fi_mr_reg(domain, out, MIB, FI_REMOTE_READ, 0, 7, 0, &region, NULL));
	POST(fi_read(server.ep, in, MIB, NULL, 0, 0, fi_mr_key(region), CTX(3)));
	CHECK(completion(server, client).op_context == CTX(3));
	CHECK_PATTERN(in, MIB, 2);
	CLOSED(region);
	close_side(client);
	close_side(server);
	finish();
}

TEST_ON(shutdown_reaches_both_ends_once, CONNECTED_PROVIDERS)
{
	struct side client, server;
	struct event event;
	start_listening();
	establish(&client, &server);
	OK(fi_shutdown(client.ep, 0));
	expect(client.events, FI_SHUTDOWN, &client.ep->fid, "");
	expect(server.events, FI_SHUTDOWN, &server.ep->fid, "");
	OK(fi_shutdown(server.ep, 0));
	FAILS(fi_eq_sread(server.events, &(uint32_t){ 0 }, &event, sizeof event, 20, 0), FI_EAGAIN);
	FAILS(fi_send(client.ep, "x", 1, NULL, 0, NULL), FI_ENOTCONN);
	close_side(client);
	close_side(server);
	finish();
}

TEST_ON(closing_is_a_shutdown_to_the_peer, CONNECTED_PROVIDERS)
{
	struct side client, server;
	char in[4];
	start_listening();
	establish(&client, &server);
	POST(fi_recv(client.ep, in, 4, NULL, 0, CTX(1)));
	POST(fi_inject(server.ep, "last", 4, 0));
	close_side(server);
	expect(client.events, FI_SHUTDOWN, &client.ep->fid, "");
	CHECK_EQ(next_entry(client.queue).len, 4);
	close_side(client);
	finish();
}

TEST_ON(a_spent_request_is_an_error, CONNECTED_PROVIDERS)
{
	struct side client;
	struct fid_ep *late;
	start_listening();
	struct fi_info *request = dial(&client);
	OK(fi_reject(passive, request->handle, "full", 4));
	expect_refusal(client, "full");
	FAILS(fi_reject(passive, request->handle, NULL, 0), FI_EINVAL);
	FAILS(fi_endpoint(domain, request, &late, NULL), FI_EINVAL);
	FAILS(fi_close(request->handle), FI_EINVAL);
	fi_freeinfo(request);
	close_side(client);
	finish();
}

/* The order of calls after a failed accept, which in libfabric reads freed memory. */
TEST_ON(rejecting_after_the_endpoint_closed, CONNECTED_PROVIDERS)
{
	struct side client, server;
	start_listening();
	struct fi_info *request = dial(&client);
	server = open_side(request);
	FAILS(fi_accept(server.ep, &(struct event){ 0 }, 257), FI_EINVAL);
	close_side(server);
	FAILS(fi_reject(passive, request->handle, NULL, 0), FI_EINVAL);
	expect_refusal(client, "");
	fi_freeinfo(request);
	close_side(client);

	establish(&client, &server);
	close_side(client);
	close_side(server);
	finish();
}

TEST_ON(a_closed_listener_refuses_and_leaves_no_event, CONNECTED_PROVIDERS)
{
	struct event event;
	start_listening();
	struct side early = open_side(info), late = open_side(info);
	OK(fi_connect(early.ep, address.bytes, NULL, 0));
	OK(fi_eq_sread(requests, &(uint32_t){ 0 }, &event, sizeof event, MILLISECONDS, FI_PEEK));
	CLOSED(passive);
	passive = NULL;
	FAILS(fi_eq_read(requests, &(uint32_t){ 0 }, &event, sizeof event, 0), FI_EAGAIN);
	expect_refusal(early, "");
	OK(fi_connect(late.ep, address.bytes, NULL, 0));
	expect_refusal(late, "");
	close_side(early);
	close_side(late);
	finish();
}

TEST_ON(strangers_cost_only_their_own_sockets, CONNECTED_PROVIDERS)
{
	struct side client, server;
	start_listening();
	int silent = socket(AF_INET, SOCK_STREAM, 0), babbler = socket(AF_INET, SOCK_STREAM, 0);
	OK(connect(silent, (void *)address.bytes, address.size));
	OK(connect(babbler, (void *)address.bytes, address.size));
	OK(write(babbler, "GET / HTTP/1.1\r\n\r\n", 18));
	CHECK(is_readable(babbler, MILLISECONDS) && read(babbler, &(char){ 0 }, 1) <= 0);
	establish(&client, &server);
	close(silent);
	close(babbler);
	close_side(client);
	close_side(server);
	finish();
}

TEST_ON(many_dial_at_once, CONNECTED_PROVIDERS)
{
	struct side clients[24], servers[24];
	start_listening();
	EACH(client, clients)
		OK(fi_connect((*client = open_side(info)).ep, address.bytes, NULL, 0));
	EACH(server, servers) {
		struct fi_info *request = expect(requests, FI_CONNREQ, &passive->fid, "");
		OK(fi_accept((*server = open_side(request)).ep, NULL, 0));
		fi_freeinfo(request);
	}
	EACH(client, clients)
		expect(client->events, FI_CONNECTED, &client->ep->fid, "");
	for (size_t i = 0; i < COUNT(clients); i++) {
		close_side(clients[i]);
		close_side(servers[i]);
	}
	finish();
}

TEST_ON(a_crowd_of_mute_callers_gives_way, CONNECTED_PROVIDERS)
{
	struct side client, server;
	int mute[300];
	start_listening();
	EACH(caller, mute)
		OK(connect(*caller = OK(socket(AF_INET, SOCK_STREAM, 0)), (void *)address.bytes,
			   address.size));
	establish(&client, &server);
	/* The newest would have gone too, had the listener only waited for them all to time out. */
	CHECK(is_readable(mute[0], MILLISECONDS) && !is_readable(mute[COUNT(mute) - 1], 0));
	EACH(caller, mute)
		close(*caller);
	close_side(client);
	close_side(server);
	finish();
}

TEST_ON(a_caller_waits_while_there_are_no_descriptors, CONNECTED_PROVIDERS)
{
	struct rlimit old;
	start_listening();
	int caller = OK(socket(AF_INET, SOCK_STREAM, 0)), log[2], terminal = OK(dup(STDERR_FILENO));
	OK(pipe(log));
	OK(dup2(log[1], STDERR_FILENO));
	OK(getrlimit(RLIMIT_NOFILE, &old));
	OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 3, old.rlim_max }));
	OK(connect(caller, (void *)address.bytes, address.size));
	OK(write(caller, "GET / HTTP/1.1\r\n\r\n", 18));
	bool warned = is_readable(log[0], MILLISECONDS), served = is_readable(caller, 200);
	char text[1000] = "";
	OK(warned ? read(log[0], text, sizeof text - 1) : 0);
	OK(setrlimit(RLIMIT_NOFILE, &old));
	OK(dup2(terminal, STDERR_FILENO));
	CHECK(!served && strstr(text, "open files") && strchr(text, '\n') == strrchr(text, '\n'));
	CHECK(is_readable(caller, MILLISECONDS));
	finish();
}

/* Beyond a few, idle ones are not polled, and must be heard all the same. */
TEST_ON(many_idle_ones_share_a_queue, CONNECTED_PROVIDERS)
{
	enum { PAIRS = 12 };
	struct side clients[PAIRS], servers[PAIRS];
	start_listening();
	shared_queue = open_queue(domain, FI_WAIT_NONE, NULL);
	for (int i = 0; i < PAIRS; i++)
		establish(&clients[i], &servers[i]);
	for (int i = PAIRS; i--;) {
		char in[4];
		OK(fi_recv(servers[i].ep, in, 4, NULL, 0, CTX(1)));
		for (double end = now() + 0.005; now() < end;)
			FAILS(fi_cq_read(shared_queue, &(struct fi_cq_tagged_entry){ 0 }, 1), FI_EAGAIN);
		OK(fi_send(clients[i].ep, "wake", 4, NULL, 0, CTX(2)));
		CHECK_EQ((uintptr_t)next_entry(shared_queue).op_context +
				 (uintptr_t)next_entry(shared_queue).op_context,
			 3);
		CHECK(!memcmp(in, "wake", 4));
		close_side(clients[i]);
		close_side(servers[i]);
	}
	CLOSED(shared_queue);
	finish();
}
