/* Nonsense on a port or in a ring costs that connection and no more. */
#include "common.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>

enum { MOST_DESCRIPTORS = 200 };

struct port {
	struct sockaddr_storage address;
	socklen_t size;
};

static int socket_option(int descriptor, int name)
{
	int value = 0;
	getsockopt(descriptor, SOL_SOCKET, name, &value, &(socklen_t){ sizeof value });
	return value;
}

/* The sockets on which a node that this process then opens listens, whether TCP or Unix. */
static struct node *open_listening(struct port ports[4], int *count)
{
	bool inherited[MOST_DESCRIPTORS];
	for (int descriptor = 0; descriptor < MOST_DESCRIPTORS; descriptor++)
		inherited[descriptor] = socket_option(descriptor, SO_ACCEPTCONN);
	struct node *node = node_open(OPTIONS(0));
	*count = 0;
	for (int descriptor = 0; descriptor < MOST_DESCRIPTORS && *count < 4; descriptor++)
		if (!inherited[descriptor] && socket_option(descriptor, SO_ACCEPTCONN)) {
			struct port *port = &ports[(*count)++];
			port->size = sizeof port->address;
			OK(getsockname(descriptor, (void *)&port->address, &port->size));
			/* The socket for `selvedge why` reads nothing, and is no way in for a peer. */
			*count -= !!memmem(&port->address, port->size, "selvedge-inspect", 16);
		}
	CHECK(*count);
	return node;
}

static int dial(struct port port, const void *bytes, size_t size)
{
	int caller = OK(socket(port.address.ss_family, SOCK_STREAM, 0));
	OK(connect(caller, (void *)&port.address, port.size));
	CHECK_EQ(send(caller, bytes, size, MSG_NOSIGNAL), size);
	return caller;
}

static bool hung_up(int caller)
{
	char answer[1000];
	ssize_t size = recv(caller, answer, sizeof answer, MSG_DONTWAIT);
	return size == 0 || (size < 0 && errno != EAGAIN);
}

static void still_serves(struct node *node)
{
	struct pair p = { node_open(OPTIONS(0)), node };
	node_insert(p.a, node_name(node));
	POST(fi_trecv(node->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 1, 0, CTX(1)));
	POST(fi_tinject(p.a->ep, NULL, 0, PEER, 1));
	await(node, CTX(1));
	node_close(p.a);
}

TEST(in_the_handshake)
{
	/* A handshake record is "SLVG", a version, a spare byte, a 16-bit length and a body. */
#define INPUT(bytes, reason)                                                                                 \
	{                                                                                                    \
		bytes, sizeof bytes - 1, reason                                                              \
	}
	const struct {
		const char *bytes;
		size_t size;
		const char *reason;
	} inputs[] = {
		INPUT("GET / HTTP/1.1\r\n\r\n", "Selvedge"), INPUT("\0\0\0\0\0\0\0\0\0\0\0\0", "Selvedge"),
		INPUT("SLVG\xee\0\0\0", "version"),          INPUT("SLVG\6\0\xff\xff", "malformed"),
		INPUT("SLVG\6\0\2\0ab", "malformed"),        INPUT("SLVG\6\x77\0\0", "malformed"),
		INPUT("SLVG\6\0\x40\0cut short", NULL),
	};
	struct port ports[4];
	int count;
	capture_log();
	for (int which = 0; !which || which < count; which++)
		EACH(input, inputs) {
			struct node *node = open_listening(ports, &count);
			int caller = dial(ports[which], input->bytes, input->size);
			note("port %d, input %td", which, input - inputs);
			if (!input->reason)
				shutdown(caller, SHUT_WR);
			UNTIL(hung_up(caller));
			close(caller);
			if (input->reason)
				await_log(input->reason);
			still_serves(node);
			node_close(node);
			logged();
		}
}

TEST_ON(stalled_callers_block_nobody_and_are_dropped, "selvedge")
{
	enum { CALLERS = 150 };
	struct port ports[4];
	int count, callers[CALLERS];
	capture_log();
	struct node *node = open_listening(ports, &count);
	for (int i = 0; i < CALLERS; i++, progress())
		callers[i] = dial(ports[i % count], "SLVG\6", i % 6);
	still_serves(node);
	patience += 10;
	EACH(caller, callers)
		UNTIL(hung_up(*caller))
	usleep(1000);
	await_log("");
}

static unsigned noise_seed;

/* Mostly small numbers, which pass for headers more often than random bytes do. */
static void noise(unsigned char *bytes, size_t size)
{
	int sparseness = noise_seed % 4 * 3;
	for (size_t i = 0; i < size; i++)
		bytes[i] =
			rand_r(&noise_seed) % (sparseness + 1) ? 0 : rand_r(&noise_seed) % (i % 3 ? 256 : 16);
}

static int spoil_sockets(void)
{
	int spoiled = 0;
	unsigned char bytes[4096];
	for (int descriptor = 0; descriptor < MOST_DESCRIPTORS; descriptor++) {
		struct sockaddr_storage peer;
		noise(bytes, sizeof bytes);
		if (descriptor > 2 && !getpeername(descriptor, (void *)&peer, &(socklen_t){ sizeof peer }) &&
		    peer.ss_family == AF_INET)
			spoiled += send(descriptor, bytes, sizeof bytes, MSG_NOSIGNAL) > 0;
	}
	return spoiled;
}

/* A ring is cache lines that start with a stamp. Sparing the stamps makes the reader take the rest for
 * frames. */
static int spoil_rings(void)
{
	enum { LINE = 64, STAMP = 4 };
	int spoiled = 0;
	FILE *maps = fopen("/proc/self/maps", "r");
	unsigned char *start, *end, bytes[LINE];
	size_t spared = noise_seed % 3 ? STAMP : 0, size = LINE - spared;
	/* The library may notice and unmap the ring meanwhile, which a plain store would not survive. */
	int own_memory = OK(open("/proc/self/mem", O_WRONLY));
	for (char line[5000]; fgets(line, sizeof line, maps);)
		if (strstr(line, "selvedge-rings") && sscanf(line, "%p-%p", &start, &end) == 2)
			for (; start < end; start += LINE) {
				noise(bytes, size);
				spoiled += pwrite(own_memory, bytes, size, (uintptr_t)start + spared) > 0;
			}
	close(own_memory);
	fclose(maps);
	return spoiled;
}

/* A proper client at first, whose lane is then overwritten under it while it has work in flight. */
static void go_mad(struct process parent)
{
	static char out[MIB];
	struct node *node = node_open(OPTIONS(0));
	introduce(node, parent);
	POST(try_send(node, PEER, out, 8, SINK, CTX(1), FI_DELIVERY_COMPLETE));
	await(node, CTX(1));
	POST(try_send(node, PEER, out, MIB, NEVER_RECEIVED, CTX(2), 0));
	meet(parent);
	node->paused = true;
	meet(parent);
	for (int i = 0; i < 8; i++)
		fi_tinject(node->ep, out, 30 * i, PEER, NEVER_RECEIVED);
	CHECK(on_provider(OVER_SHM) ? spoil_rings() : spoil_sockets());
	meet(parent);
	pause();
}

TEST(on_an_open_connection)
{
	static char in[8], out[MIB];
	capture_log();
	struct node *node = node_open(OPTIONS(0));
	struct server bystander = server_start(node, OPTIONS(0), NULL);
	server_exercise(node, bystander);
	size_t before = resident_bytes();
	for (int round = 1; round <= 24; round++) {
		note("seed %d", noise_seed = round);
		struct process child = process_start(go_mad);
		fi_addr_t mad = introduce(node, child);
		POST(fi_trecv(node->ep, in, sizeof in, NULL, mad, SINK, 0, CTX(1)));
		await(node, CTX(1));
		bool accepted =
			!RETRY(try_send(node, mad, out, MIB, NEVER_RECEIVED, CTX(2), FI_MATCH_COMPLETE));
		meet(child);
		node->paused = true;
		meet(child);
		meet(child);
		node->paused = false;
		CHECK_EQ(server_read(node, bystander, MIB), 0);
		process_kill(child);
		if (accepted)
			await_outcome(node, CTX(2));
	}
	server_exercise(node, bystander);
	CHECK(resident_bytes() < before + 64 * MIB);
	await_log("");
	server_stop(bystander);
}
