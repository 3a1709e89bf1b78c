/* Hosts that are network namespaces, and the cables between them. They reach nothing else. */
#pragma once

#include "common.h"

struct host {
	int namespace;
};

/* Makes a host, and moves this process to it. */
struct host host_new(void);
/* It must come before this process opens a node. */
void host_enter(struct host);
void on(struct host, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Joins two hosts, and returns once the link is up. An address has its prefix length, or is NULL. */
void cable(struct host, const char *interface, const char *address, struct host, const char *far_interface,
	   const char *far_address);
void await_link(struct host, const char *interface);
/* Has a host drop the arriving packets that match an nftables expression, or stop that. */
void drop(struct host, const char *match);
void stop_dropping(struct host);
/* By an interface of this process's host. */
size_t bytes_sent(const char *interface);
size_t bytes_received(const char *interface);

/* This process's host, and another. `ethN` is 10.N.0.1/24 on the first, and 10.N.0.2/24 on the second. */
extern struct host here, there;
void two_hosts(int rails);
void go_there(void);
/* Opens a node with a server on the other host. */
struct node *client_of(struct server *, struct options, struct options servers);
