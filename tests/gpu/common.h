/* What the GPU cases share. They run with --memory cuda. */
#pragma once

#include "cuda.h"

/* Newer than Debian's headers. */
enum { OPT_CUDA_API_PERMITTED = 10, OPT_SHARED_MEMORY_PERMITTED = 11 };
#define MR_DMABUF (1ULL << 40)
enum { DMA_BUF_SUPPORTED = 124 };

/* One size for gdrcopy, one for staging, and one for the direct paths. */
enum { SHORT = 100, MIDDLING = 12000, LONG = 700000 };

/* How long GPU buffers travel under this provider and SELVEDGE_TRANSPORTS. */
enum route { BY_IPC, BY_ADAPTER, BY_STAGING };
enum route route(void);

bool is_simulated(void);
/* These ask the simulated driver, and skip the case on a real one. A NULL call stands for all of them. */
long driver_calls(const char *call);
long driver_holds(const char *kind);
long driver_fail(const char *call, long skip, long count);
void driver_stall(bool stalls);
/* Calls that pin, open or export something. */
long costly_calls(void);

/* Sends the pattern of `seed` from `out` to `in`, and checks it. */
void exchange(struct pair, struct buffer out, struct buffer in, unsigned seed);
void exchange_size(struct pair, size_t size);
/* Both processes call it: each sends `out` to the other, which has posted `in`. */
void swap(struct node *, struct process other, struct buffer out, struct buffer in, unsigned seed);
/* Reads and writes all of a buffer of the peer's, and adds to its first word. */
void access_remotely(struct pair, struct buffer local, struct buffer remote, unsigned seed);
/* Runs `body` here and in a child, each with the other as its argument. */
void in_two_processes(void (*body)(struct process));
/* The same in two new processes with statistics on, so that the driver starts afresh each time. */
void in_two_children(void (*body)(struct process));
bool is_parent(struct process other);
/* Both processes call these. A host message has gone each way between the nodes. */
struct node *connected_node(struct process other, struct options);
void meet_without_progress(struct process other);
/* The parent sends all of `data` to the child. A region's second transfer is the first that can go by IPC. */
void transfer(struct node *, struct process other, struct buffer data);
/* The parent sends, writes and reads all of the child's `data`, from and to its own. */
void move_every_way(struct node *, struct process other, struct buffer data);

/* Closes every node, and returns what that prints. With SELVEDGE_STATS, it has the bytes that took each path.
 */
const char *close_for_statistics(void);
long bytes_by(const char *log, const char *path);

/* What is written to standard error between the two calls. */
void capture_log(void);
const char *captured_log(void);
