#include "cluster.h"

#include <fcntl.h>
#include <sched.h>
#include <stdarg.h>

struct host here, there;

static struct host current(void) { return (struct host){ OK(open("/proc/thread-self/ns/net", O_RDONLY)) }; }

struct host host_new(void)
{
	NEED_PRIVATE_NETWORK();
	/* A case waits through timeouts of some seconds, on top of whatever a busy host costs. */
	patience = patience < 60 ? 60 : patience;
	local_address = NULL;
	return current();
}

void host_enter(struct host host) { OK(setns(host.namespace, CLONE_NEWNET)); }

void on(struct host host, const char *format, ...)
{
	char command[900];
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(command, sizeof command, format, arguments);
	va_end(arguments);
	struct host home = current();
	host_enter(host);
	shell("%s", command);
	host_enter(home);
	close(home.namespace);
}

static void plug(struct host host, const char *interface, const char *address)
{
	on(host, "ip link set %s addrgenmode none", interface);
	if (address)
		on(host, "ip address add %s dev %s %s", address, interface,
		   strchr(address, ':') ? "nodad" : "");
	on(host, "ip link set %s up", interface);
}

void await_link(struct host host, const char *interface)
{
	on(host, "until ip link show %s | grep -q 'state UP'; do sleep 0.02; done", interface);
}

void cable(struct host near, const char *interface, const char *address, struct host far,
	   const char *far_interface, const char *far_address)
{
	/* The kernel is slow to report a veth whose two ends have one index. */
	static int index = 100;
	index += 2;
	on(near, "ip link add %s index %d type veth peer name %s index %d netns /proc/self/fd/%d", interface,
	   index, far_interface, index + 1, far.namespace);
	plug(near, interface, address);
	plug(far, far_interface, far_address);
	await_link(near, interface);
	await_link(far, far_interface);
}

void drop(struct host host, const char *match)
{
	on(host,
	   "nft 'add table inet wall; add chain inet wall in { type filter hook input priority 0; }; "
	   "add rule inet wall in %s drop'",
	   match);
}

void stop_dropping(struct host host) { on(host, "nft delete table inet wall"); }

static size_t counter(const char *interface, bool is_sent)
{
	size_t received, sent;
	char line[400], name[20];
	FILE *file = fopen("/proc/thread-self/net/dev", "r");
	CHECK(file);
	while (fgets(line, sizeof line, file))
		if (sscanf(line, " %19[^:]: %zu %*u %*u %*u %*u %*u %*u %*u %zu", name, &received, &sent) ==
			    3 &&
		    !strcmp(name, interface)) {
			fclose(file);
			return is_sent ? sent : received;
		}
	FAIL("there is no %s", interface);
}

size_t bytes_sent(const char *interface) { return counter(interface, true); }
size_t bytes_received(const char *interface) { return counter(interface, false); }

void two_hosts(int rails)
{
	there = host_new();
	here = host_new();
	for (int rail = 0; rail < rails; rail++) {
		char name[20], near[30], far[30];
		sprintf(name, "eth%d", rail);
		sprintf(near, "10.%d.0.1/24", rail);
		sprintf(far, "10.%d.0.2/24", rail);
		cable(here, name, near, there, name, far);
	}
}

void go_there(void) { host_enter(there); }

struct node *client_of(struct server *server, struct options options, struct options servers)
{
	*server = server_start(NULL, servers, go_there);
	struct node *node = node_open(options);
	server->address = node_insert(node, server->name);
	return node;
}
