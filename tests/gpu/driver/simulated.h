/* A strict stand-in for NVIDIA's driver, built as libcuda.so.1 and libgdrapi.so.2, for tests only.
 *
 * Its device memory faults when the CPU touches it, its copies take time, and its kernels run until they
 * see a word. Memory that another process has open stays taken after a free. A breach of the driver's
 * contract aborts the process, and so does a leak at exit.
 *
 *	SIMULATED_GPU_FAIL=NAME,...   these calls always fail
 *	SIMULATED_GPU_VERSION=N       what cuDriverGetVersion says (12090); cuCtxSetFlags needs 12010
 *	SIMULATED_GPU_KERNEL=1        a kernel that never ends is on the default stream
 *	SIMULATED_GPU_CONFINED=1      no other process's GPU memory can be opened
 *	SIMULATED_GPU_LOOKS=N         how often a stream is asked about before a copy lands (3)
 *	SIMULATED_GPU_MAY_LEAK=1      for programs that leave their own streams to the exit
 *	SIMULATED_GPU_PINS=N          how many pins of gdrcopy's there is room for
 *	SIMULATED_GDRDRV_MAJOR=N      gdrcopy's kernel module (2); 0 is none, and 2.6's dma-buf backend
 *	SIMULATED_GDRCOPY_MINOR=N     the version of gdrcopy beside a module (5)
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { GPU_PAGE = 64 << 10, PIECE = 2 << 20, GPUS = 2, MULTIPROCESSORS = 132, THREADS_ON_EACH = 2048 };
enum {
	SUCCESS,
	INVALID_VALUE,
	OUT_OF_MEMORY,
	NOT_INITIALIZED,
	INVALID_CONTEXT = 201,
	ALREADY_MAPPED = 208,
	NOT_READY = 600,
	NOT_SUPPORTED = 801,
	UNKNOWN = 999
};

/* rules.c */

_Noreturn void simulated_breach(const char *call, const char *rule);
#define REQUIRE(condition) ((condition) ? (void)0 : simulated_breach(__func__, #condition))

/* Takes the driver's lock and counts the call. Says whether the call is to fail. */
bool simulated_enter(const char *call);
void simulated_leave(const bool *);
#define ENTER __attribute__((cleanup(simulated_leave))) const bool failing = simulated_enter(__func__)
/* The start of most calls. One that releases something does so even if it is to report failure. */
#define BEGIN                                                                                                \
	ENTER;                                                                                               \
	if (!simulated_is_started())                                                                         \
		return NOT_INITIALIZED;                                                                      \
	if (failing)                                                                                         \
	return UNKNOWN
#define BEGIN_RELEASE                                                                                        \
	ENTER;                                                                                               \
	REQUIRE(simulated_is_started())
#define RELEASED (failing ? UNKNOWN : SUCCESS)

/* Lets other threads call for a moment. */
void simulated_pause(void);
/* These count, or keep the highest value of, what simulated_calls reports beside calls: "a wait", "an open",
 * "a wait for a kernel", "a kernel that gave up", "a free under an importer" and "copies in flight". */
void simulated_count(const char *event);
void simulated_peak(const char *what, long now);

/* False before cuInit, and for ever in a child that was forked after it. */
bool simulated_is_started(void);
/* Counts things that must be released before exit. */
void simulated_hold(const char *kind, int change);
int simulated_setting(const char *variable, int otherwise);

/* For the cases. */
long simulated_calls(const char *call);
long simulated_held(const char *kind);
/* After `skip` more calls, `count` fail. Returns how many failed under the rule before. */
long simulated_fail(const char *call, long skip, long count);

/* contexts.c */

struct context {
	int ordinal, references;
	unsigned flags;
};
enum { BLOCKING_SYNC = 0x04, MAP_HOST = 0x08, CONTEXT_SYNC_MEMOPS = 0x80 };
/* This thread's, which it must have. */
struct context *current_context(const char *call);

/* copies.c */

struct copy {
	uintptr_t to, from;
	size_t size;
};
int perform(const char *call, struct copy);
void finish_default_stream(void);
bool is_default_stream_busy(void);

struct pinned {
	uintptr_t start;
	size_t size;
	uint64_t id;
	struct context *context;
};
const struct pinned *pinned_at(uintptr_t address);

/* streams.c */

struct stream;
/* For the cases: while it `stalls`, no copy on a stream lands. */
long simulated_stall(const char *unused, long stalls);
int enqueue(const char *call, struct stream *, struct copy);

/* kernels.c */

bool is_gpu_full(void);
/* NULL is the default stream. */
bool has_kernel(const struct stream *);
/* Other threads may call meanwhile. */
void await_kernel(void);
/* The same, as a free, an unpin or a close by IPC waits. Until it returns, other threads can neither start
 * nor ask about a copy or a kernel. */
void drain_gpu(void);
void await_drain(void);

/* memory.c */

enum kind { PLAIN, POOLED, MANAGED, VIRTUAL, IMPORTED, PINNED };

/* The page before an allocation's own, which every process that maps it can see. A free wipes its id. */
struct label {
	uint64_t id;
	atomic_int importers;
};

/* What a handle of the virtual-memory API stands for. */
struct physical {
	uint64_t id;
	size_t size;
	int references, handle_types;
	bool in_host;
	uintptr_t address; /* Where it is mapped, or 0. */
	/* Of another process's: its label, its memory file, and the bytes' place there. */
	struct label *label;
	int file;
	size_t offset;
};

struct allocation {
	uintptr_t pages, start; /* `start` is not aligned, as CUDA's are not. */
	size_t size, pages_size;
	uint64_t id;
	struct physical **pieces; /* Of a reservation: what is mapped at each PIECE. */
	enum kind kind;
	struct context *context;
	bool prepared;    /* CU_POINTER_ATTRIBUTE_SYNC_MEMOPS has been asked for. */
	bool synchronous; /* It was granted. */
	bool in_host;     /* Of a reservation: its pages are the host's, though the CPU has no access. */
	int open_to;      /* The GPU that has. */
	bool open_to_cpu; /* It has after all. */
	char *backing;    /* Where the bytes at `pages` really are. */
	size_t offset;    /* The same, in the memory file. */
	struct {
		int process, opens;
		uint64_t id;
		uintptr_t pages;
	} origin;
	struct allocation *next;
};

int simulated_memory_file(void);
/* Another process's, or -1 if that has gone. */
int open_memory_file(int process, int file);
struct physical *physical_at(const struct allocation *, uintptr_t address);
/* The allocation whose pages hold this address, or NULL. */
struct allocation *simulated_find(uintptr_t address);
struct allocation *place(size_t size, size_t skew, enum kind);
struct allocation *allocate(size_t size, size_t skew, enum kind);
void release(struct allocation *);
uint64_t new_id(void);
void unplace(struct allocation *);
/* Where the CPU finds these device bytes, which must all be allocated. */
char *translate(const char *call, uintptr_t address, size_t size);
/* The same for an adapter, in a call that is counted and may fail. `dma_buf` is its file for them, or -1. */
char *simulated_reach(const char *call, uintptr_t address, size_t size, int dma_buf, uint64_t offset);
bool is_device_address(uintptr_t address);
/* The same, but for host pages that are open to the CPU. */
bool is_gpu_only(uintptr_t address);
static inline bool is_alive(const char *backing) { return ((const struct label *)(backing - GPU_PAGE))->id; }
