/* A small harness for black-box tests of libfabric.so.1.
 *
 * Every .c file in a folder of tests/ is linked with this harness into target/tests/FOLDER. Each case runs in
 * a process of its own, once for each provider named on the command line; `--help` lists the options.
 *
 *	TEST(hello)
 *	{
 *		struct pair p = pair_open(OPTIONS(.caps = FI_MSG));
 *		struct buffer out = buffer_new(p.a, 100, 7), in = buffer_new(p.b, 100, 0);
 *		POST(fi_recv(p.b->ep, in.data, 100, in.desc, FI_ADDR_UNSPEC, CTX(1)));
 *		POST(fi_send(p.a->ep, out.data, 100, out.desc, PEER, CTX(2)));
 *		await(p.a, CTX(2));
 *		CHECK_EQ(await(p.b, CTX(1)).len, 100);
 *		CHECK_PATTERN(in.data, 100, 7);
 *	}
 *
 * Nodes that are still open when a case returns are closed, and that must succeed.
 */
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define API_VERSION FI_VERSION(1, 17)
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define EACH(item, array) for (__typeof__(&*(array)) item = (array); item < (array) + COUNT(array); item++)
#define CTX(number) ((void *)(uintptr_t)(number))

/* Cases (runner.c) */

struct test_case {
	const char *file, *name;
	const char *providers; /* A list with commas; NULL for every provider. */
	bool once;
	void (*run)(void);
};
void register_case(struct test_case);

#define DEFINE_CASE(name, providers, once)                                                                   \
	static void test_##name(void);                                                                       \
	__attribute__((constructor)) static void register_##name(void)                                       \
	{                                                                                                    \
		register_case((struct test_case){ __FILE__, #name, providers, once, test_##name });          \
	}                                                                                                    \
	static void test_##name(void)
#define TEST(name) DEFINE_CASE(name, NULL, false)
/* A case that has a meaning only on some providers. */
#define TEST_ON(name, providers) DEFINE_CASE(name, providers, false)
/* A case that does not depend on the provider. */
#define TEST_ONCE(name) DEFINE_CASE(name, NULL, true)

extern const char *provider;      /* The one under test. */
extern const char *local_address; /* --node; NULL lets the library choose. */
extern int default_mr_mode;       /* --provider-keys */
extern const char *stock_library; /* --stock */
extern int stock_turn;            /* --mixed; negative without it. */
extern double patience;           /* Seconds that a wait may take before the case fails. */
bool on_provider(const char *list);
/* Ends the case because the host lacks something. It is reported, and is a failure with --strict. */
_Noreturn void skip(const char *reason);

/* Checks (check.c) */

_Noreturn void fail_at(const char *file, int line, const char *format, ...)
	__attribute__((format(printf, 3, 4)));
/* Says what the case is doing; the latest note is printed if it fails. */
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));
void check_equal(const char *file, int line, const char *text, long long got, long long wanted);
long check_result(const char *file, int line, const char *text, long result);
void check_error(const char *file, int line, const char *text, long result, int wanted);
double now(void);
/* Progresses every node of this thread, and fails once `deadline` has passed. Always true. */
bool keep_waiting(const char *file, int line, const char *text, double deadline);

/* With --stack, a call whose name starts with fi_ may take only so much stack (stack.c). */
extern size_t stack_limit;
void stack_paint(const char *call);
void stack_check(const char *file, int line, const char *call);
#define GAUGED(call, text)                                                                                   \
	({                                                                                                   \
		if (stack_limit)                                                                             \
			stack_paint(text);                                                                   \
		long long gauged_ = (long long)(call);                                                       \
		if (stack_limit)                                                                             \
			stack_check(__FILE__, __LINE__, text);                                               \
		gauged_;                                                                                     \
	})
#define FI(call) GAUGED(call, #call)

#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s is false", #condition))
#define CHECK_EQ(got, wanted) check_equal(__FILE__, __LINE__, #got, GAUGED(got, #got), (long long)(wanted))
/* The call must not return a negative number. Yields its result. */
#define OK(call) check_result(__FILE__, __LINE__, #call, GAUGED(call, #call))
/* The call must return -code. */
#define FAILS(call, code) check_error(__FILE__, __LINE__, #call, GAUGED(call, #call), code)
#define UNTIL(condition)                                                                                     \
	for (double deadline_ = now() + patience;                                                            \
	     !(condition) && keep_waiting(__FILE__, __LINE__, #condition, deadline_);)
/* Repeats the call, with progress, while it returns -FI_EAGAIN. Yields its result. */
#define RETRY(call) RETRY_GAUGED(GAUGED(call, #call))
#define RETRY_GAUGED(call)                                                                                   \
	({                                                                                                   \
		long result_ = (call);                                                                       \
		if (result_ == -FI_EAGAIN)                                                                   \
			for (double deadline_ = now() + patience; (result_ = (call)) == -FI_EAGAIN;)         \
				keep_waiting(__FILE__, __LINE__, "room for an operation", deadline_);        \
		result_;                                                                                     \
	})
#define POST(call) check_result(__FILE__, __LINE__, #call, RETRY_GAUGED(GAUGED(call, #call)))

/* The calls that differ between two libraries in one process (library.c). */

struct library {
	__typeof__(fi_getinfo) *getinfo;
	__typeof__(fi_freeinfo) *freeinfo;
	__typeof__(fi_fabric) *fabric;
};
/* `stock_library`, or else the one that the program is linked with. */
struct library library(bool stock);

/* Nodes (node.c): an RDM endpoint with a fabric, domain, address vector and completion queue of its own. */

/* A zero field means the default. */
struct options {
	uint64_t caps;              /* Messages, tags, RMA and atomics, with FI_DIRECTED_RECV. */
	const char *provider;       /* The one under test. */
	const char *node, *service; /* `local_address`, any port. */
	enum fi_cq_format format;   /* FI_CQ_FORMAT_TAGGED */
	size_t cq_size;
	enum fi_wait_obj wait;       /* FI_WAIT_NONE */
	enum fi_av_type av_type;     /* FI_AV_TABLE */
	enum fi_threading threading; /* FI_THREAD_DOMAIN */
	enum fi_progress progress;   /* FI_PROGRESS_MANUAL */
	uint64_t order;              /* Besides FI_ORDER_SAS. */
	int mr_mode;
	bool selective;            /* Binds the queue with FI_SELECTIVE_COMPLETION. */
	bool counters;             /* Binds `sent`, `received`, `reads` and `writes`. */
	bool stock;                /* On `stock_library`, and so without atomics. */
	bool disabled;             /* Leaves fi_enable to the case. */
	struct fid_fabric *fabric; /* One that is open already, and that the node leaves open. */
	void (*adjust)(struct fi_info *hints);
};
#define OPTIONS(...) ((struct options){ __VA_ARGS__ })

/* An entry of either kind from a completion queue: `err` is 0 for a success. */
struct completion {
	void *context, *buf;
	uint64_t flags, data, tag;
	size_t len, olen;
	int err;
	fi_addr_t source;
};

struct name {
	size_t size;
	char bytes[128];
};

struct node {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	struct fid_cntr *sent, *received, *reads, *writes;
	bool paused; /* progress() leaves it alone. */

	bool is_stock, borrows_fabric;
	struct completion *backlog; /* Read from the queue, and not yet taken by the case. */
	size_t first, end, room;
	struct owned *owned;
	struct node *next;
};

/* In a pair, each node knows the other as PEER and itself as SELF. */
enum { PEER, SELF };
struct pair {
	struct node *a, *b;
};

struct fi_info *hints_for(struct options);
/* Returns 0 or the first error, having closed what it opened. */
int node_try_open(struct options, struct node **);
struct node *node_open(struct options);
void node_close(struct node *);
void node_close_endpoint(struct node *);
/* For one that has injected to a peer that is gone, which fi_close may report. */
void node_abandon(struct node *);
void node_close_all(void);
/* Lets go of inherited nodes, in a child process. */
void node_forget_all(void);
struct name node_name(struct node *);
fi_addr_t node_insert(struct node *, struct name);
struct pair pair_open(struct options);
/* Sends a message each way, so that the two are connected. */
void pair_connect(struct pair);

/* Moves what the queues of this thread's nodes hold to their backlogs; yields the CPU if there was nothing.
 */
void progress(void);
void progress_for(double seconds);
size_t backlog_size(const struct node *);
#define ANY_CONTEXT ((void *)-1)
struct completion take(const char *file, int line, struct node *, void *context, int err);
#define ANY_OUTCOME (-1)
#define ANY_ERROR (-2)
/* Wait for the oldest completion with this context (or ANY_CONTEXT), and check how it ended. */
#define await(node, context) take(__FILE__, __LINE__, node, context, 0)
#define await_error(node, context, err) take(__FILE__, __LINE__, node, context, err)
#define await_outcome(node, context) take(__FILE__, __LINE__, node, context, ANY_OUTCOME)
/* Nothing more completes on the node within a short while. */
#define CHECK_QUIET(node) (progress_for(0.02), CHECK_EQ(backlog_size(node), 0))

/* Buffers (buffer.c). Cases touch them only through these calls, so that they can be in device memory. */

struct memory {
	const char *name; /* For --memory. */
	enum fi_hmem_iface
		iface; /* Unless FI_HMEM_SYSTEM, nodes ask for FI_HMEM and buffers are registered. */
	void *(*allocate)(size_t);
	void (*release)(void *);
	void (*store)(void *to, const void *host, size_t);
	void (*load)(void *host, const void *from, size_t);
	bool undescribed; /* Operations are given no descriptor. */
};
/* Call from a constructor. */
void register_memory(const struct memory *);
bool choose_memory(const char *name);
extern const struct memory *memory;

struct buffer {
	char *data;
	size_t size;
	void *desc;
};
/* Where a peer finds an exposed buffer. */
struct window {
	uint64_t address, key;
	struct fid_mr *mr;
};

/* Holds the pattern of `seed`, and lasts until the node closes. */
struct buffer buffer_new(struct node *, size_t size, unsigned seed);
struct window buffer_expose(struct node *, struct buffer, uint64_t access);
void window_close(struct node *, struct window);
void buffer_release_all(struct node *);
/* The pattern of a seed differs at every offset from that of its neighbours; that of 0 is all zeros. */
void fill_pattern(void *data, size_t size, unsigned seed);
/* How many bytes there are before the first that is not the pattern's. */
size_t pattern_extent(const void *data, size_t size, unsigned seed, size_t offset);
void check_pattern(const char *file, int line, const void *data, size_t size, unsigned seed, size_t offset);
#define CHECK_PATTERN(data, size, seed) check_pattern(__FILE__, __LINE__, data, size, seed, 0)
/* `data` holds the part of the pattern that starts at `offset`. */
#define CHECK_PATTERN_AT(data, size, seed, offset) check_pattern(__FILE__, __LINE__, data, size, seed, offset)

/* Other processes (process.c) */

struct process {
	pid_t pid;
	int channel;
};
/* Forks. The child runs `body` with its parent as the argument, closes its nodes and exits. */
struct process process_start(void (*body)(struct process parent));
/* Progresses until the process has ended, which it must do with status 0. */
void process_join(struct process);
void process_kill(struct process);
/* Returns once the process has stopped. */
void freeze(struct process);
void tell(struct process, const void *data, size_t size);
/* Progresses until the other process has told `size` bytes. */
void hear(struct process, void *data, size_t size);
/* A barrier for the two, with progress. */
void meet(struct process);
/* Both call it: swaps names and inserts the other's. */
fi_addr_t introduce(struct node *, struct process);
/* Resets this process's TCP connections, as a firewall might, and returns how many there were. */
int reset_connections(void);
size_t resident_bytes(void);
int open_descriptors(void);
double cpu_seconds(void);
