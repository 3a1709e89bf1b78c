/* What the cases for docs/guarantees.md share: a peer to work against, and ways to upset the host. */
#pragma once

#include "harness.h"

#define OVER_IP "selvedge,tcp,tcp;ofi_rxm"
#define OVER_SHM "selvedge,shm"

/* server.c: a process that offers two buffers for RMA, and checks every message sent to it with SINK. */

enum { SERVED = 2 << 20, SEED = 7, SINK = 1, NEVER_RECEIVED = 2 };

struct server {
	struct process process;
	struct name name;
	struct window readable, writable; /* The first holds the pattern of SEED. */
	fi_addr_t address;
};

/* `prepare`, if given, runs first in the new process. The server goes into the client's address vector. */
struct server server_start(struct node *client, struct options, void (*prepare)(void));
/* Has it close its endpoint and exit. */
void server_stop(struct server);
/* Reads from it, and returns the error if that fails. */
int server_read(struct node *client, struct server, size_t size);
/* Small and large messages, reads and writes all work. */
void server_exercise(struct node *client, struct server);
/* Options for an endpoint with this name. They last until the next call. */
struct options named(struct name);
ssize_t try_send(struct node *, fi_addr_t, const void *data, size_t size, uint64_t tag, void *context,
		 uint64_t flags);

/* host.c */

/* Moves this process to a new network namespace with loopback up. False if that is not allowed. */
bool enter_private_network(void);
#define NEED_PRIVATE_NETWORK() (enter_private_network() ? (void)0 : skip("no network namespace can be made"))
void shell(const char *format, ...) __attribute__((format(printf, 1, 2)));
void become_nobody(void);
/* Sets a soft limit, and returns the old one. */
size_t set_limit(int resource, size_t value);
/* How many of this process's mappings have this in their name. */
int mappings_named(const char *part);
/* From here on, what the library logs is kept for logged(), which returns what is new since it last did. */
void capture_log(void);
const char *logged(void);
/* The same, once that holds `part`. The service thread writes a line after the effect that it tells of. */
const char *await_log(const char *part);
