/* Unprivileged processes on one host, each in contact with all the others.
 * There are 64 unless $CROWD_RANKS says otherwise, as in `make test-crowd`.
 */
#include "common.h"

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

enum { MOST_RANKS = 512 };

static int ranks;

static struct {
	pthread_barrier_t everyone;
	struct name names[MOST_RANKS];
} * board;

/* Sleeps for completions, and returns how many there were. */
static int reap(struct node *node, int milliseconds)
{
	struct fi_cq_tagged_entry entries[64];
	struct fi_cq_err_entry failure = { 0 };
	ssize_t count = fi_cq_sread(node->cq, entries, COUNT(entries), NULL, milliseconds);
	if (count == -FI_EAVAIL && fi_cq_readerr(node->cq, &failure, 0) == 1)
		FAIL("an operation failed: %s", fi_strerror(failure.err));
	return count == -FI_EAGAIN ? 0 : OK(count);
}

static void take_part(int rank)
{
	static int out[MOST_RANKS], in[MOST_RANKS];
	struct node *node = node_open(OPTIONS(.wait = FI_WAIT_UNSPEC));
	board->names[rank] = node_name(node);
	pthread_barrier_wait(&board->everyone);
	for (int peer = 0; peer < ranks; peer++) {
		CHECK_EQ(node_insert(node, board->names[peer]), peer);
		OK(fi_trecv(node->ep, &in[peer], sizeof *in, NULL, peer, 0, 0, CTX(1)));
	}
	int completed = 0;
	for (int step = 0; step < ranks; step++) {
		int peer = (rank + step) % ranks, result;
		out[peer] = rank * ranks + peer;
		while ((result = try_send(node, peer, &out[peer], sizeof *out, 0, CTX(2), 0)) == -FI_EAGAIN)
			completed += reap(node, 100);
		OK(result);
	}
	while (completed < 2 * ranks)
		completed += reap(node, -1);
	for (int peer = 0; peer < ranks; peer++)
		CHECK_EQ(in[peer], peer * ranks + rank);
	pthread_barrier_wait(&board->everyone);
	CHECK_EQ(reap(node, 0), 0);
	node_close(node);
}

TEST(all_to_all)
{
	ranks = atoi(getenv("CROWD_RANKS") ?: "64");
	/* Every pair takes a millisecond of CPU, and a host may have only two. */
	alarm(60 * patience);
	CHECK(ranks > 0 && ranks <= MOST_RANKS);

	enter_private_network();
	/* An ordinary user is root in the tests' namespace, but has no privilege that bears on these limits.
	 */
	if (!system("grep -q '^ *0 *0 ' /proc/self/uid_map") && geteuid() == 0)
		become_nobody();
	set_limit(RLIMIT_NOFILE, 1024);
	board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pthread_barrierattr_t shared;
	CHECK(board != MAP_FAILED && !pthread_barrierattr_init(&shared));
	pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
	pthread_barrier_init(&board->everyone, &shared, ranks);
	for (int rank = 0; rank < ranks; rank++)
		if (!OK(fork())) {
			prctl(PR_SET_PDEATHSIG, SIGKILL);
			take_part(rank);
			_exit(0);
		}
	for (int rank = 0, status; rank < ranks; rank++) {
		OK(wait(&status));
		CHECK_EQ(status, 0);
	}
}
