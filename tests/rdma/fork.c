/* A parent forks with registered heap buffers and traffic in flight. The child may do what it likes, and the
 * parent carries on. Each case runs with every kind of fork protection. */
#include "common.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>

/* Long enough for RDMA, and short enough to share the heap's pages with other things. */
enum { SIZE = 60000 };

static struct pair parents;
static char *out, *in;
static void (*child_behaviour)(void), (*handler_behaviour)(void);

static bool reuses_fabric;

static void use_own_endpoints(void)
{
	node_forget_all();
	CHECK_PATTERN(out, SIZE, 2);
	struct pair own = pair_open(PLAIN(.fabric = reuses_fabric ? parents.a->fabric : NULL));
	exchange(own.a, PEER, out, own.b, in, 100, 8);
	exchange(own.a, PEER, out, own.b, in, SIZE, 9);
	node_close_all();
}

static void in_handler(void)
{
	if (handler_behaviour)
		handler_behaviour();
}

static void fork_with_traffic_in_flight(void)
{
	fill_pattern(out, SIZE, 2);
	POST(fi_trecv(parents.b->ep, in, SIZE, NULL, FI_ADDR_UNSPEC, 2, 0, in));
	POST(fi_tsend(parents.a->ep, out, SIZE, NULL, PEER, 2, out));
	pid_t child = OK(fork());
	if (!child) {
		child_behaviour();
		exit(0);
	}
	await(parents.a, out);
	await(parents.b, in);
	CHECK_PATTERN(in, SIZE, 2);
	/* The pages are written while the child may still share them, and again once it has gone. */
	exchange(parents.a, PEER, out, parents.b, in, SIZE, 3);
	int status;
	OK(waitpid(child, &status, 0));
	CHECK_EQ(status, 0);
	exchange(parents.a, PEER, out, parents.b, in, SIZE, 4);
	exchange_size(parents, 100);
}

static void start_parent(void)
{
	/* Installed before the library's own handler can be, so that it runs first in the child. */
	CHECK(!pthread_atfork(NULL, NULL, in_handler));
	out = malloc(SIZE);
	in = malloc(SIZE);
	parents = pair_open(PLAIN());
	exchange(parents.a, PEER, out, parents.b, in, SIZE, 1);
	struct window unused = buffer_expose(parents.b, (struct buffer){ in, SIZE }, FI_REMOTE_WRITE);
	CHECK(unused.mr);
}

static void parent(void)
{
	start_parent();
	fork_with_traffic_in_flight();
}

static void with_each_protection(void (*body)(void), void (*child)(void))
{
	child_behaviour = child;
	for (enum protection protection = 0; protection < PROTECTIONS; protection++)
		with_protection(protection, body);
}

static void do_nothing(void) {}

TEST(child_opens_endpoints) { with_each_protection(parent, use_own_endpoints); }

TEST(child_opens_endpoints_in_its_fork_handler)
{
	/* As Mercury does. */
	reuses_fabric = true;
	handler_behaviour = use_own_endpoints;
	with_each_protection(parent, do_nothing);
}

static void close_inherited(void)
{
	node_close_all();
	use_own_endpoints();
}

TEST(child_closes_what_it_inherited) { with_each_protection(parent, close_inherited); }

static void execute(void)
{
	CHECK_PATTERN(out, SIZE, 2);
	OK(execl("/bin/true", "true", NULL));
}

TEST(child_executes_a_program) { with_each_protection(parent, execute); }

TEST(child_just_exits) { with_each_protection(parent, do_nothing); }

static atomic_int rounds, stopping;

/* Registers and releases without a pause, some of it on the pages of `out`'s neighbours. */
static void *churn(void *neighbour)
{
	struct pair own = pair_open(PLAIN());
	for (; !stopping; rounds++) {
		char *fresh = malloc(150 * KIB);
		exchange(own.a, PEER, neighbour, own.b, fresh, 20000 + rounds % 10 * 4096, 5);
		free(fresh);
	}
	node_close_all();
	return NULL;
}

static void threaded_parent(void)
{
	pthread_t thread;
	start_parent();
	CHECK(!pthread_create(&thread, NULL, churn, malloc(SIZE)));
	for (int forks = 0; forks < 3; forks++) {
		int before = rounds;
		UNTIL(rounds > before);
		fork_with_traffic_in_flight();
	}
	stopping = true;
	CHECK(!pthread_join(thread, NULL));
}

TEST(parent_has_other_threads) { with_each_protection(threaded_parent, use_own_endpoints); }

static void answer_parent(struct process parent)
{
	struct node *own = node_open(PLAIN());
	fi_addr_t address = introduce(own, parent);
	POST(fi_trecv(own->ep, out, SIZE, NULL, FI_ADDR_UNSPEC, 6, 0, out));
	await(own, out);
	POST(fi_tsend(own->ep, out, SIZE, NULL, address, 7, out));
	await(own, out);
	meet(parent);
}

static void talking_parent(void)
{
	start_parent();
	struct process child = process_start(answer_parent);
	fi_addr_t address = introduce(parents.a, child);
	fill_pattern(out, SIZE, 6);
	POST(fi_trecv(parents.a->ep, in, SIZE, NULL, FI_ADDR_UNSPEC, 7, 0, in));
	POST(fi_tsend(parents.a->ep, out, SIZE, NULL, address, 6, out));
	await(parents.a, out);
	await(parents.a, in);
	CHECK_PATTERN(in, SIZE, 6);
	meet(child);
	process_join(child);
}

TEST(child_talks_to_its_parent) { with_each_protection(talking_parent, NULL); }

/* The device's descriptors and the cache's userfaultfd among them. */
TEST(no_descriptor_is_standard_or_outlives_the_last_object)
{
	int before = open_descriptors();
	close(STDIN_FILENO);
	for (int round = 0; round < 3; round++) {
		exchange_size(pair_open(PLAIN()), SIZE);
		UNTIL(fcntl(STDIN_FILENO, F_GETFD) < 0);
		node_close_all();
		CHECK_EQ(open_descriptors(), before - 1);
	}
}
