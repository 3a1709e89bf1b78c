/* A server under clients that are killed at random, over connections that are reset at random, loses
 * nothing and does not grow. It runs for $SOAK_SECONDS (2), which `make soak` raises.
 */
#include "common.h"

#include <malloc.h>
#include <stdatomic.h>
#include <sys/mman.h>

enum { CLIENTS = 3, LARGEST = 300000, READ_BACK = 100000 };

struct client {
	struct process process;
	fi_addr_t address;
	struct window window;
	uint64_t tag, received;
	double doom;
	bool receiving, reading, dead;
	char in[LARGEST], read[READ_BACK];
};

/* What each client has been told was delivered. */
static _Atomic uint64_t *delivered;
static struct client clients[CLIENTS], *newest;
static uint64_t total, resets;

static size_t size_of(uint64_t number)
{
	return (size_t[]){ 8, 100, 5000, 8, 40000, 1, LARGEST }[number % 7];
}

static void be_a_client(struct process parent)
{
	struct node *node = node_open(OPTIONS(0));
	struct buffer out = buffer_new(node, LARGEST + 256, SEED);
	struct window window = buffer_expose(node, out, FI_REMOTE_READ);
	tell(parent, &window, sizeof window);
	introduce(node, parent);
	for (uint64_t number = 0;; number++) {
		struct iovec range = { out.data + number % 256, size_of(number) };
		struct fi_msg_tagged message = { &range, NULL, 1, PEER, newest->tag, 0, CTX(1), number };
		bool confirmed = number % 5 == 4;
		POST(fi_tsendmsg(node->ep, &message,
				 FI_REMOTE_CQ_DATA | (confirmed ? FI_MATCH_COMPLETE : 0)));
		for (int i = 0; confirmed && i < 5; i++)
			await(node, CTX(1));
		if (confirmed)
			delivered[newest - clients] = number + 1;
	}
}

static void spawn(struct node *node, struct client *client)
{
	static uint64_t generation;
	static unsigned seed = 1;
	newest = client;
	delivered[client - clients] = client->received = client->dead = 0;
	client->tag = ++generation;
	client->process = process_start(be_a_client);
	hear(client->process, &client->window, sizeof client->window);
	client->address = introduce(node, client->process);
	client->doom = now() + rand_r(&seed) % 200 / 1e3;
}

static void handle(struct completion got)
{
	struct client *client = &clients[((char *)got.context - (char *)clients) / sizeof *clients];
	CHECK(!got.err || client->dead);
	if (got.context == client->read) {
		CHECK(client->reading);
		client->reading = false;
		if (!got.err)
			CHECK_PATTERN(client->read, READ_BACK, SEED);
		return;
	}
	CHECK(client->receiving);
	client->receiving = false;
	if (got.err)
		return;
	/* A dead client's last messages may have gaps, where a large one could no longer be fetched. */
	CHECK(got.data == client->received || (client->dead && got.data > client->received &&
					       client->received >= delivered[client - clients]));
	CHECK_EQ(got.len, size_of(got.data));
	CHECK_PATTERN_AT(client->in, got.len, SEED, got.data % 256);
	client->received = got.data + 1;
	total++;
}

static void handle_all(struct node *node)
{
	for (progress(); backlog_size(node);)
		handle(await_outcome(node, ANY_CONTEXT));
}

static void post_receive(struct node *node, struct client *client)
{
	POST(fi_trecv(node->ep, client->in, LARGEST, NULL, FI_ADDR_UNSPEC, client->tag, 0, client->in));
	client->receiving = true;
}

static bool has_message(struct node *node, uint64_t tag)
{
	POST(fi_trecvmsg(node->ep,
			 &(struct fi_msg_tagged){ .addr = FI_ADDR_UNSPEC, .tag = tag, .context = CTX(1) },
			 FI_PEEK));
	return !await_outcome(node, CTX(1)).err;
}

static void bury(struct node *node, struct client *client)
{
	process_kill(client->process);
	client->dead = true;
	/* Once a read has failed, all that the client sent has either arrived or never will. */
	UNTIL(!client->reading)
	handle_all(node);
	client->reading =
		!RETRY(fi_read(node->ep, client->read, 8, NULL, client->address, 0, 0, client->read));
	UNTIL(!client->reading)
	handle_all(node);
	if (client->receiving)
		fi_cancel(&node->ep->fid, client->in);
	for (;; post_receive(node, client)) {
		UNTIL(!client->receiving)
		handle_all(node);
		if (!has_message(node, client->tag))
			break;
	}
	CHECK(client->received >= delivered[client - clients]);
	OK(fi_av_remove(node->av, &client->address, 1, 0));
}

static void reset_now_and_then(void)
{
	static double due;
	static unsigned seed = 2;
	if (now() > due) {
		resets += reset_connections();
		due = now() + rand_r(&seed) % 100 / 1e3;
	}
}

/* Returns how many clients were killed. */
static int run_for(struct node *node, double seconds)
{
	int kills = 0;
	EACH(client, clients)
		spawn(node, client);
	for (double end = now() + seconds; now() < end || !total; handle_all(node))
		EACH(client, clients) {
			reset_now_and_then();
			if (!client->receiving)
				post_receive(node, client);
			if (!client->reading) {
				memset(client->read, 0, READ_BACK);
				POST(fi_read(node->ep, client->read, READ_BACK, NULL, client->address,
					     client->window.address, client->window.key, client->read));
				client->reading = true;
			}
			if (now() > client->doom) {
				double start = now();
				bury(node, client);
				/* Nobody was served meanwhile, so the others get that time back. */
				EACH(other, clients)
					other->doom += now() - start;
				spawn(node, client);
				kills++;
			}
		}
	EACH(client, clients)
		bury(node, client);
	CHECK_QUIET(node);
	return kills + CLIENTS;
}

TEST(random_kills)
{
	double seconds = atof(getenv("SOAK_SECONDS") ?: "2");
	alarm(seconds + 10 * patience);
	enter_private_network();
	delivered = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	CHECK(delivered != MAP_FAILED);
	struct node *node = node_open(OPTIONS(0));
	int kills = run_for(node, seconds / 5), descriptors = open_descriptors();
	size_t heap = mallinfo2().uordblks, resident = resident_bytes();
	kills += run_for(node, seconds * 4 / 5);
	ssize_t heap_growth = mallinfo2().uordblks - heap, growth = resident_bytes() - resident;
	if (getenv("SOAK_SECONDS"))
		printf("%s: %lu messages, %d kills, %lu resets; after the first fifth the heap grew by %zd "
		       "KiB and the "
		       "resident set by %zd KiB\n",
		       provider, total, kills, resets, heap_growth / 1024, growth / 1024);
	CHECK(resets || !on_provider("tcp"));
	CHECK(heap_growth < (ssize_t)MIB && growth < (ssize_t)(8 * MIB));
	CHECK(open_descriptors() <= descriptors + 2);
}
