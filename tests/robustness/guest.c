/* The library leaves the program's descriptors, signals and exit alone. */
#include "common.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/time.h>

static atomic_bool stop;

static void *print_without_pause(void *unused)
{
	while (!stop)
		for (int fd = 0; fd < 3; fd++)
			CHECK(write(fd, "printed\n", 8) < 0 && errno == EBADF);
	return NULL;
}

TEST(closed_standard_descriptors_stay_closed)
{
	struct node *early = node_open(OPTIONS(0));
	struct server server = server_start(early, OPTIONS(0), NULL);
	pthread_t printer;
	int output = OK(dup(STDOUT_FILENO));
	CHECK(stderr = fdopen(dup(STDERR_FILENO), "w"));
	setbuf(stderr, NULL);
	for (int fd = 0; fd < 3; fd++)
		close(fd);
	CHECK_EQ(pthread_create(&printer, NULL, print_without_pause, NULL), 0);

	server_exercise(early, server);
	for (int round = 0; round < 10; round++) {
		struct node *late = node_open(OPTIONS(.wait = FI_WAIT_FD));
		struct server same = server;
		int descriptor;
		same.address = node_insert(late, server.name);
		OK(fi_control(&late->cq->fid, FI_GETWAIT, &descriptor));
		CHECK_EQ(server_read(late, same, 16 * KIB), 0);
		for (int fd = 0; fd < 3; fd++)
			UNTIL(fcntl(fd, F_GETFD) < 0);
		node_close(late);
	}
	stop = true;
	CHECK_EQ(pthread_join(printer, NULL), 0);
	OK(dup2(output, STDOUT_FILENO));
	server_stop(server);
}

static void log_to_nobody(struct process parent)
{
	int ends[2];
	sigset_t pending;
	setenv("FI_LOG_LEVEL", "debug", 1);
	setenv("SELVEDGE_STATS", "1", 1);
	signal(SIGPIPE, SIG_DFL);
	OK(pipe(ends));
	OK(dup2(ends[1], STDERR_FILENO));
	close(ends[0]);
	pair_connect(pair_open(OPTIONS(0)));
	node_close_all();
	OK(sigpending(&pending));
	CHECK(!sigismember(&pending, SIGPIPE));
}

TEST(a_log_without_a_reader_raises_no_signal) { process_join(process_start(log_to_nobody)); }

TEST(no_descriptor_outlives_the_last_object)
{
	int before = open_descriptors();
	for (int round = 0; round < 20; round++) {
		struct options options =
			OPTIONS(.wait = FI_WAIT_FD, .progress = round % 2 ? FI_PROGRESS_AUTO : 0);
		pair_connect(pair_open(options));
		node_close_all();
		CHECK_EQ(open_descriptors(), before);
	}
}

static void leave(int number) { exit(0); }

static int round_number;

static void work_until_the_alarm(struct process parent)
{
	struct pair p = pair_open(OPTIONS(0));
	pair_connect(p);
	signal(SIGALRM, leave);
	OK(setitimer(ITIMER_REAL, &(struct itimerval){ .it_value.tv_usec = 10 + round_number * 97 }, NULL));
	for (;; progress())
		if (round_number % 3 == 1)
			pair_connect(p);
		else if (round_number % 3 == 2)
			node_close(node_open(OPTIONS(0)));
}

TEST(exit_in_a_signal_handler_ends_the_process)
{
	for (round_number = 0; round_number < 24; round_number++)
		process_join(process_start(work_until_the_alarm));
}

static void leave_inside_malloc(struct process parent)
{
	struct node *node = node_open(OPTIONS(0));
	fi_addr_t peer = introduce(node, parent);
	void *volatile block;
	signal(SIGALRM, leave);
	for (int i = 0; i < 100; i++)
		POST(fi_tinject(node->ep, "last", 4, peer, NEVER_RECEIVED));
	OK(setitimer(ITIMER_REAL, &(struct itimerval){ .it_value.tv_usec = 20 }, NULL));
	for (;; free(block))
		block = malloc(50000);
}

TEST(exit_in_a_handler_that_interrupted_malloc)
{
	struct node *node = node_open(OPTIONS(0));
	struct process child = process_start(leave_inside_malloc);
	introduce(node, child);
	process_join(child);
}
