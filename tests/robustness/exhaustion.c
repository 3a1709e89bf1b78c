/* When a resource runs out there is an error that names it, no spinning, and service again afterwards. */
#include "common.h"

#include <signal.h>
#include <sys/resource.h>

static int lines_in(const char *text)
{
	int lines = 0;
	for (; *text; text++)
		lines += *text == '\n';
	return lines;
}

static size_t forbid_descriptors(void) { return set_limit(RLIMIT_NOFILE, 3); }

TEST(descriptors_when_opening)
{
	capture_log();
	struct node *node;
	int refusals = 0, before = open_descriptors();
	for (int limit = before;; limit++, refusals++) {
		note("a limit of %d", limit);
		size_t old = set_limit(RLIMIT_NOFILE, limit);
		int result = node_try_open(OPTIONS(.wait = FI_WAIT_FD), &node);
		set_limit(RLIMIT_NOFILE, old);
		if (!result)
			break;
		FAILS(result, FI_EMFILE);
		CHECK(limit < before + 50);
	}
	CHECK(refusals);
	struct server server = server_start(node, OPTIONS(0), NULL);
	server_exercise(node, server);
	server_stop(server);
}

TEST(descriptors_when_connecting)
{
	capture_log();
	struct node *node = node_open(OPTIONS(0));
	struct server server = server_start(node, OPTIONS(0), NULL);
	size_t old = forbid_descriptors();
	for (int i = 0; i < 200; i++)
		CHECK_EQ(server_read(node, server, 8), FI_EMFILE);
	set_limit(RLIMIT_NOFILE, old);
	CHECK(lines_in(logged()) < 20);
	server_exercise(node, server);
	server_stop(server);
}

static void call_until_served(struct process parent)
{
	struct node *node = node_open(OPTIONS(0));
	introduce(node, parent);
	meet(parent);
	UNTIL(!RETRY(try_send(node, PEER, NULL, 0, SINK, CTX(1), FI_DELIVERY_COMPLETE)) &&
	      !await_outcome(node, CTX(1)).err)
	usleep(10000);
}

TEST(descriptors_when_accepting)
{
	struct process child = process_start(call_until_served);
	capture_log();
	struct node *node = node_open(OPTIONS(.wait = FI_WAIT_UNSPEC));
	struct fi_cq_tagged_entry entry;
	introduce(node, child);
	POST(fi_trecv(node->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, SINK, 0, CTX(1)));
	FAILS(fi_cq_sread(node->cq, &entry, 1, NULL, 10), FI_EAGAIN);
	size_t old = forbid_descriptors();
	meet(child);
	double cpu = cpu_seconds();
	for (int i = 0; i < 2; i++)
		FAILS(fi_cq_sread(node->cq, &entry, 1, NULL, 300), FI_EAGAIN);
	CHECK(cpu_seconds() - cpu < 0.2);
	set_limit(RLIMIT_NOFILE, old);
	await(node, CTX(1));
	const char *log = logged();
	note("%s", log);
	CHECK(lines_in(log) < 10 && (strstr(log, "descriptor") || strstr(log, "open files")));
	process_join(child);
}

/* A limit on the size of files holds for shared memory too. */
TEST_ON(shared_memory, "shm")
{
	capture_log();
	signal(SIGXFSZ, SIG_IGN);
	struct server server = server_start(NULL, OPTIONS(0), NULL);
	struct node *node;
	size_t old = set_limit(RLIMIT_FSIZE, 4096);
	int error = -node_try_open(OPTIONS(0), &node);
	if (!error) {
		server.address = node_insert(node, server.name);
		error = server_read(node, server, MIB);
	}
	set_limit(RLIMIT_FSIZE, old);
	const char *log = logged();
	note("%s", log);
	CHECK(error && strstr(log, "shared memory"));
	if (!node)
		server.address = node_insert(node = node_open(OPTIONS(0)), server.name);
	server_exercise(node, server);
	server_stop(server);
}

/* Leaves room for 2 MiB more of private memory, and returns the old limit. */
static size_t limit_memory(void)
{
	size_t pages;
	FILE *file = fopen("/proc/self/statm", "r");
	CHECK(file && fscanf(file, "%*u %*u %*u %*u %*u %zu", &pages) == 1);
	fclose(file);
	return set_limit(RLIMIT_DATA, pages * getpagesize() + 2 * MIB);
}

enum { MESSAGES = 200000, SIZE = 200 };

static void send_many(struct process parent)
{
	static char out[SIZE];
	struct node *node = node_open(OPTIONS(0));
	introduce(node, parent);
	fill_pattern(out, SIZE, SEED);
	POST(fi_tinject(node->ep, NULL, 0, PEER, MESSAGES));
	meet(parent);
	for (int i = 0; i < MESSAGES; i++)
		POST(fi_tinject(node->ep, out, SIZE, PEER, i));
	meet(parent);
}

/* The receiver runs out in the middle of a flood. It must neither abort nor lose a message. */
TEST(memory_when_receiving)
{
	struct process child = process_start(send_many);
	capture_log();
	struct node *node = node_open(OPTIONS(0));
	char in[SIZE];
	introduce(node, child);
	POST(fi_trecv(node->ep, NULL, 0, NULL, PEER, MESSAGES, 0, CTX(1)));
	await(node, CTX(1));
	size_t old = limit_memory();
	meet(child);
	const char *log = "";
	UNTIL(*(log = logged()));
	progress_for(0.1);
	set_limit(RLIMIT_DATA, old);
	note("%s", log);
	CHECK(strstr(log, "memory") && lines_in(logged()) < 10);
	for (int i = 0; i < MESSAGES; i++) {
		POST(fi_trecv(node->ep, in, SIZE, NULL, PEER, 0, ~0ull, CTX(1)));
		CHECK_EQ(await(node, CTX(1)).tag, i);
		CHECK_PATTERN(in, SIZE, SEED);
	}
	meet(child);
	process_join(child);
}

TEST(memory_when_posting)
{
	capture_log();
	struct pair p = pair_open(OPTIONS(0));
	pair_connect(p);
	size_t old = limit_memory(), posted = 0;
	ssize_t result;
	while (!(result = fi_trecv(p.b->ep, NULL, 0, NULL, PEER, posted, 0, CTX(1))))
		posted++;
	set_limit(RLIMIT_DATA, old);
	CHECK(result == -FI_ENOMEM || result == -FI_EAGAIN);
	POST(fi_tinject(p.a->ep, NULL, 0, PEER, posted - 1));
	await(p.b, CTX(1));
	pair_connect(p);
}
