/* When a resource runs out there is an error that names it, no spinning, and service again afterwards. */
#include "common.h"

#include <malloc.h>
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
	size_t old = forbid_descriptors();
	meet(child);
	double cpu = cpu_seconds();
	for (int i = 0; i < 2; i++)
		FAILS(fi_cq_sread(node->cq, &entry, 1, NULL, 300), FI_EAGAIN);
	CHECK(cpu_seconds() - cpu < 0.2);
	set_limit(RLIMIT_NOFILE, old);
	await(node, CTX(1));
	const char *log = await_log("");
	note("%s", log);
	CHECK(lines_in(log) < 10 && (strstr(log, "descriptor") || strstr(log, "open files")));
	process_join(child);
}

static void send_late(struct process parent)
{
	struct node *node = node_open(OPTIONS(0));
	introduce(node, parent);
	for (int i = 0; i < 2; i++) {
		POST(try_send(node, PEER, NULL, 0, i, CTX(1), FI_DELIVERY_COMPLETE));
		await(node, CTX(1));
		meet(parent);
		usleep(200000);
	}
}

TEST(descriptors_when_first_blocking)
{
	struct process child = process_start(send_late);
	struct node *node = node_open(OPTIONS(.wait = FI_WAIT_UNSPEC));
	struct fi_cq_tagged_entry entry;
	introduce(node, child);
	for (int i = 0; i < 2; i++)
		POST(fi_trecv(node->ep, NULL, 0, NULL, PEER, i, 0, CTX(1)));
	await(node, CTX(1));
	node->paused = true;
	meet(child);
	size_t old = forbid_descriptors();
	double cpu = cpu_seconds();
	CHECK_EQ(fi_cq_sread(node->cq, &entry, 1, NULL, -1), 1);
	FAILS(fi_cq_sread(node->cq, &entry, 1, NULL, 300), FI_EAGAIN);
	CHECK(cpu_seconds() - cpu < 0.2);
	OK(fi_cq_signal(node->cq));
	CHECK(fi_cq_sread(node->cq, &entry, 1, NULL, -1) < 0);
	set_limit(RLIMIT_NOFILE, old);
	meet(child);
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
	CHECK(error);
	await_log("shared memory");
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
	await_log("memory");
	progress_for(0.1);
	set_limit(RLIMIT_DATA, old);
	CHECK(lines_in(logged()) < 10);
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

struct hoard {
	size_t old_limit;
	void **blocks;
};

/* Takes all that malloc has but for about `spare` bytes. Every thread must be using the one arena. */
static struct hoard hoard_memory(size_t spare)
{
	void *volatile kept = malloc(spare);
	struct hoard hoard = { limit_memory() };
	for (size_t size = 64 * KIB; size >= 8; size = size > KIB ? size / 2 : size - 8)
		for (void **block; (block = malloc(size)); hoard.blocks = block)
			*block = hoard.blocks;
	free(kept);
	return hoard;
}

static void release_memory(struct hoard hoard)
{
	for (void **next; hoard.blocks; hoard.blocks = next) {
		next = *hoard.blocks;
		free(hoard.blocks);
	}
	set_limit(RLIMIT_DATA, hoard.old_limit);
}

static int open_and_enable(struct node *node)
{
	struct fi_info *info;
	struct fid_cq *cq = NULL;
	struct fid_ep *ep = NULL;
	int error = fi_getinfo(API_VERSION, NULL, NULL, 0, node->info, &info);
	if (error)
		return error;
	error = fi_cq_open(node->domain, &(struct fi_cq_attr){ 0 }, &cq, NULL)
		?: fi_endpoint(node->domain, info, &ep, NULL)
		?: fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV)
		?: fi_ep_bind(ep, &node->av->fid, 0) ?: fi_enable(ep);
	OK(ep ? fi_close(&ep->fid) : 0);
	OK(cq ? fi_close(&cq->fid) : 0);
	fi_freeinfo(info);
	return error;
}

TEST(memory_when_opening)
{
	mallopt(M_ARENA_MAX, 1);
	struct node *node = node_open(OPTIONS(0));
	struct hoard hoard = hoard_memory(0);
	struct fid_mr *mr;
	struct fi_param *parameters;
	CHECK(!fi_dupinfo(node->info));
	FAILS(fi_getparams(&parameters, &(int){ 0 }), FI_ENOMEM);
	FAILS(fi_mr_reg(node->domain, &mr, sizeof mr, FI_REMOTE_READ, 0, 1, 0, &mr, NULL), FI_ENOMEM);
	release_memory(hoard);
	for (size_t spare = 0;; spare += 2 * KIB) {
		note("%zu bytes to spare", spare);
		hoard = hoard_memory(spare);
		fi_freeinfo(fi_dupinfo(node->info));
		int result = open_and_enable(node);
		release_memory(hoard);
		if (!result)
			break;
		FAILS(result, FI_ENOMEM);
		CHECK(spare < 2 * MIB);
	}
}

/* With not a byte left, one peer dies, one calls, one is dialled, and one goes on as before. */
TEST(memory_when_peers_come_and_go)
{
	mallopt(M_ARENA_MAX, 1);
	struct process caller = process_start(call_until_served);
	capture_log();
	struct node *node = node_open(OPTIONS(0));
	introduce(node, caller);
	struct server steady = server_start(node, OPTIONS(0), NULL),
		      doomed = server_start(node, OPTIONS(0), NULL);
	struct server fresh = server_start(node, OPTIONS(0), NULL);
	static char in[100 * KIB];
	server_exercise(node, steady);
	server_exercise(node, doomed);
	POST(fi_trecv(node->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, SINK, 0, CTX(1)));
	POST(try_send(node, doomed.address, in, 8, NEVER_RECEIVED, CTX(2), FI_MATCH_COMPLETE));

	struct hoard hoard = hoard_memory(0);
	process_kill(doomed.process);
	await_error(node, CTX(2), ANY_ERROR);
	meet(caller);
	int error = -RETRY(try_send(node, fresh.address, NULL, 0, NEVER_RECEIVED, CTX(3), 0));
	CHECK_EQ(error ?: await_outcome(node, CTX(3)).err, FI_ENOMEM);
	POST(fi_read(node->ep, in, sizeof in, NULL, steady.address, steady.readable.address,
		     steady.readable.key, in));
	await(node, in);
	CHECK_PATTERN(in, sizeof in, SEED);
	progress_for(0.2);
	release_memory(hoard);

	await(node, CTX(1));
	server_exercise(node, fresh);
	CHECK(lines_in(logged()) < 10);
	process_join(caller);
}
