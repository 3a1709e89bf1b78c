/* A local peer that is stopped inside a cross-process copy holds up only the call that needs that memory
 * back. */
#include "common.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

enum { LONG = 32 << 20 };
#define SHARED OPTIONS(.threading = FI_THREAD_SAFE)

static bool stops_in_copy;
/* Otherwise this process could make the whole copy before its peer has had a turn to help. */
static atomic_bool copies_slowly;

/* The library's calls come here, since the program's symbols are found first. */
#define STOPPING(name)                                                                                       \
	ssize_t name(pid_t pid, const struct iovec *ours, unsigned long our_count,                           \
		     const struct iovec *theirs, unsigned long their_count, unsigned long flags)             \
	{                                                                                                    \
		if (stops_in_copy && pid != getpid() && ours->iov_len >= 4 * KIB) {                          \
			stops_in_copy = false;                                                               \
			raise(SIGSTOP);                                                                      \
		}                                                                                            \
		if (copies_slowly)                                                                           \
			usleep(10000);                                                                       \
		return syscall(SYS_##name, pid, ours, our_count, theirs, their_count, flags);                \
	}
STOPPING(process_vm_readv)
STOPPING(process_vm_writev)

/* Polls seldom, which leaves the copying to the peer. */
static void await_stop(struct process peer)
{
	int status = 0;
	UNTIL(OK(waitpid(peer.pid, &status, WUNTRACED | WNOHANG)) || usleep(20000));
	CHECK(WIFSTOPPED(status));
	copies_slowly = false;
}

struct closer {
	struct fid *fid;
	atomic_bool has_returned;
	pthread_t thread;
};

static void *run_closer(void *argument)
{
	struct closer *closer = argument;
	CHECK_EQ(fi_close(closer->fid), 0);
	closer->has_returned = true;
	return NULL;
}

/* Another peer is served for as long as the close waits. */
static void close_beside_traffic(struct closer *closer, struct node *node, struct server other)
{
	CHECK_EQ(pthread_create(&closer->thread, NULL, run_closer, closer), 0);
	progress_for(0.05);
	server_exercise(node, other);
	CHECK(!closer->has_returned);
}

static void write_and_stop(struct process parent)
{
	struct node *node = node_open(SHARED);
	fi_addr_t target = introduce(node, parent);
	struct buffer out = buffer_new(node, LONG, 1);
	struct window window;
	hear(parent, &window, sizeof window);
	stops_in_copy = true;
	POST(fi_write(node->ep, out.data, LONG, out.desc, target, window.address, window.key, CTX(1)));
	await_outcome(node, CTX(1));
}

TEST_ON(closing_a_region_waits_alone, OVER_SHM)
{
	setenv("SELVEDGE_SHM_DIRECT", "always", 1);
	struct node *node = node_open(SHARED);
	struct server other = server_start(node, SHARED, NULL);
	struct process peer = process_start(write_and_stop);
	introduce(node, peer);
	struct buffer exposed = buffer_new(node, LONG, 0);
	struct fid_mr *region;
	OK(fi_mr_reg(node->domain, exposed.data, LONG, FI_REMOTE_WRITE, 0, 99, 0, &region, NULL));
	bool is_virtual = node->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
	struct window window = { is_virtual ? (uintptr_t)exposed.data : 0, fi_mr_key(region) };
	copies_slowly = true;
	tell(peer, &window, sizeof window);
	await_stop(peer);

	struct closer closer = { &region->fid };
	close_beside_traffic(&closer, node, other);
	OK(kill(peer.pid, SIGCONT));
	CHECK_EQ(pthread_join(closer.thread, NULL), 0);
	fill_pattern(exposed.data, LONG, 2);
	process_join(peer);
	CHECK_PATTERN(exposed.data, LONG, 2);
	server_stop(other);
}

static void receive_and_stop(struct process parent)
{
	struct node *node = node_open(SHARED);
	introduce(node, parent);
	struct buffer in = buffer_new(node, LONG, 0);
	stops_in_copy = true;
	POST(fi_recv(node->ep, in.data, LONG, in.desc, FI_ADDR_UNSPEC, CTX(1)));
	await_outcome(node, CTX(1));
}

TEST_ON(closing_an_endpoint_waits_until_the_peer_dies, OVER_SHM)
{
	setenv("SELVEDGE_SHM_DIRECT", "always", 1);
	struct node *node = node_open(SHARED);
	struct process peer = process_start(receive_and_stop);
	fi_addr_t receiver = introduce(node, peer);
	struct buffer out = buffer_new(node, LONG, 1);
	POST(fi_send(node->ep, out.data, LONG, out.desc, receiver, CTX(1)));
	await_stop(peer);

	struct closer closer = { &node->ep->fid };
	node->ep = NULL;
	CHECK_EQ(pthread_create(&closer.thread, NULL, run_closer, &closer), 0);
	progress_for(0.2);
	CHECK(!closer.has_returned);
	process_kill(peer);
	CHECK_EQ(pthread_join(closer.thread, NULL), 0);
}
