#include "common.h"

#include <arpa/inet.h>
#include <poll.h>

enum { POSTED = 4 };

static struct options server_options;
static void (*server_prepare)(void);

static void post_sink(struct node *node, struct buffer *in)
{
	POST(fi_trecv(node->ep, in->data, in->size, NULL, FI_ADDR_UNSPEC, SINK, 0, in));
}

static void serve(struct process parent)
{
	if (server_prepare)
		server_prepare();
	struct node *node = node_open(server_options);
	struct server self = {
		.name = node_name(node),
		.readable = buffer_expose(node, buffer_new(node, SERVED, SEED), FI_REMOTE_READ),
		.writable = buffer_expose(node, buffer_new(node, SERVED, 0), FI_REMOTE_WRITE),
	};
	struct buffer sinks[POSTED];
	EACH(in, sinks) {
		*in = buffer_new(node, SERVED, 0);
		post_sink(node, in);
	}
	tell(parent, &self, sizeof self);
	while (!poll(&(struct pollfd){ parent.channel, POLLIN }, 1, 0)) {
		for (progress(); backlog_size(node);) {
			struct completion got = await_outcome(node, ANY_CONTEXT);
			struct buffer *in = got.context;
			/* A message may fail with its sender, but is never wrong. */
			if (!got.err)
				CHECK_PATTERN(in->data, got.len, SEED);
			fill_pattern(in->data, got.err ? in->size : got.len, 0);
			post_sink(node, in);
		}
	}
}

struct server server_start(struct node *client, struct options options, void (*prepare)(void))
{
	server_options = options, server_prepare = prepare;
	struct process process = process_start(serve);
	struct server server;
	hear(process, &server, sizeof server);
	server.process = process;
	if (client)
		server.address = node_insert(client, server.name);
	return server;
}

void server_stop(struct server server)
{
	tell(server.process, "", 1);
	process_join(server.process);
}

ssize_t try_send(struct node *node, fi_addr_t to, const void *data, size_t size, uint64_t tag, void *context,
		 uint64_t flags)
{
	struct iovec range = { (void *)data, size };
	return fi_tsendmsg(node->ep, &(struct fi_msg_tagged){ &range, NULL, 1, to, tag, 0, context }, flags);
}

int server_read(struct node *client, struct server server, size_t size)
{
	char *in = calloc(1, size);
	CHECK(in);
	int error = -RETRY(fi_read(client->ep, in, size, NULL, server.address, server.readable.address,
				   server.readable.key, in));
	if (!error && !(error = await_outcome(client, in).err))
		CHECK_PATTERN(in, size, SEED);
	free(in);
	return error;
}

void server_exercise(struct node *client, struct server server)
{
	static char out[MIB];
	fill_pattern(out, MIB, SEED);
	for (size_t size = 4; size <= MIB; size *= 64) {
		CHECK_EQ(server_read(client, server, size), 0);
		POST(try_send(client, server.address, out, size, SINK, out, FI_DELIVERY_COMPLETE));
		await(client, out);
		POST(fi_write(client->ep, out, size, NULL, server.address, server.writable.address,
			      server.writable.key, out));
		await(client, out);
	}
}

struct options named(struct name name)
{
	static char node[sizeof name.bytes], service[8];
	if (on_provider("shm"))
		return OPTIONS(.node = strcpy(node, name.bytes));
	struct sockaddr_in address;
	memcpy(&address, name.bytes, sizeof address);
	snprintf(service, sizeof service, "%d", ntohs(address.sin_port));
	return OPTIONS(.node = strcpy(node, inet_ntoa(address.sin_addr)), .service = service);
}
