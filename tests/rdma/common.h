/* What the RDMA cases share. They run as root in the virtual machine, on its Soft-RoCE device. */
#pragma once

#include "harness.h"

/* The calls into libibverbs that spy.c counts, and can make fail. */
enum call {
	OPEN_DEVICE,
	ALLOC_PD,
	CREATE_CHANNEL,
	CREATE_CQ,
	CREATE_SRQ,
	REG_MR,
	CREATE_QP,
	MODIFY_QP,
	QUERY_PORT,
	QUERY_QP,
	CALLS
};
extern const char *const call_names[CALLS];
enum { FOR_EVER = 1 << 30 };

long calls_made(enum call);
long calls_failed(enum call);
/* Objects that this call has made, and that have not been destroyed. */
long objects_alive(enum call);
/* After `skip` more calls, `count` fail. That repeats every `period` calls, unless it is 0. */
void make_fail(enum call, int skip, int count, int period);
void stop_failing(void);
/* Moves the newest queue pair to the error state, if there is one. */
bool break_a_queue_pair(void);
/* The errno of calls that are made to fail. */
extern int failure_code;
/* Makes the newest queue pair deaf, with no word to its owner, if there is one. */
bool silence_a_queue_pair(void);
/* Queue pairs that are connected meanwhile give up on a silent peer in a fraction of a second. */
extern bool hasten_retries;
/* That of the queue pair that was last connected. */
extern _Atomic int latest_traffic_class;
/* Unless it is 0, it stands for the port's partition key. */
extern uint16_t false_partition_key;
/* Has the device report, for this many halted queue pairs, that they have taken their last receive. */
extern _Atomic int last_receive_events;
/* The most seconds that have passed between a queue pair's halt and its destruction. */
extern _Atomic double longest_halt;
/* Makes the device look like one that has none. */
extern bool hide_shared_receive_queues;
/* Devices that are opened meanwhile have their requests counted, and heed `completions` and `wire`. */
extern bool watch_requests;
/* OTHERS are sends, and writes of no bytes. */
enum request { WRITES, READS, ATOMICS, OTHERS, REQUESTS };
long requests_posted(enum request);
/* Completions can be left on their queues. With LOST, that of the next read is turned into an error, as if
 * the answers had stopped coming. */
extern _Atomic enum completions { DELIVERED, HELD, LOST } completions;
/* With MUTE, the next queue pair to post a write sends nothing from then on. With CUT, its driver refuses. */
extern _Atomic enum wire { WHOLE, MUTE, CUT } wire;
/* Where the first read went. If the other has a key, the next read goes there instead. */
extern struct remote {
	uint64_t address;
	uint32_t key;
} first_read, misdirected_read;
/* Nothing of libibverbs' is left, and no page is pinned. */
void check_no_leak(void);

/* The ways in which a program turns on verbs' fork protection. */
enum protection { UNPROTECTED, BY_IBV_VARIABLE, BY_RDMAV_VARIABLE, BY_ANOTHER_LIBRARY, PROTECTIONS };
/* Runs `body` in a fresh process, which has done that before its first call to libfabric. */
void with_protection(enum protection, void (*body)(void));

/* Hints that libfabric's own verbs provider accepts too. */
#define PLAIN(...)                                                                                           \
	OPTIONS(.caps = FI_MSG | FI_TAGGED | FI_RMA,                                                         \
		.mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY, __VA_ARGS__)

/* Sends `size` bytes of the pattern of `seed` from `out` to `in`, and checks them. */
void exchange(struct node *from, fi_addr_t address, void *out, struct node *to, void *in, size_t size,
	      unsigned seed);
/* The same between a pair, with buffers of its own. */
void exchange_size(struct pair, size_t size);
void *map_private(size_t size, int more_flags);
/* The number after `label` in a file such as /proc/meminfo. */
long number_in(const char *file, const char *label);
/* One of the hardware counters of a device's first port. */
long device_counter(const char *device, const char *name);
/* Becomes a user with no privilege, who may lock this many bytes. */
void become_nobody(size_t lockable);
