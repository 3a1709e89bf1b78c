/* Child processes with a side channel, and what this process uses. */
#include "harness.h"

#include <dirent.h>
#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>

struct process process_start(void (*body)(struct process parent))
{
	int ends[2];
	pid_t parent = getpid();
	OK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
	pid_t child = OK(fork());
	close(ends[!child]);
	if (child)
		return (struct process){ child, ends[1] };
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	node_forget_all();
	body((struct process){ parent, ends[0] });
	node_close_all();
	exit(0);
}

void process_join(struct process process)
{
	int status;
	UNTIL(OK(waitpid(process.pid, &status, WNOHANG)));
	CHECK_EQ(status, 0);
	close(process.channel);
}

void process_kill(struct process process)
{
	int status;
	OK(kill(process.pid, SIGKILL));
	OK(waitpid(process.pid, &status, 0));
	CHECK(!status || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
	close(process.channel);
}

void freeze(struct process process)
{
	OK(kill(process.pid, SIGSTOP));
	OK(waitpid(process.pid, NULL, WUNTRACED));
}

void tell(struct process process, const void *data, size_t size)
{
	CHECK_EQ(send(process.channel, data, size, MSG_NOSIGNAL), size);
}

void hear(struct process process, void *data, size_t size)
{
	for (ssize_t part; size; size -= part, data = (char *)data + part) {
		UNTIL((part = recv(process.channel, data, size, MSG_DONTWAIT)) >= 0 || errno != EAGAIN);
		if (part <= 0)
			FAIL("the other process is gone");
	}
}

void meet(struct process process)
{
	char token = 0;
	tell(process, &token, 1);
	hear(process, &token, 1);
}

fi_addr_t introduce(struct node *node, struct process process)
{
	struct name name = node_name(node);
	tell(process, &name, sizeof name);
	hear(process, &name, sizeof name);
	return node_insert(node, name);
}

size_t resident_bytes(void)
{
	/* Otherwise the kernel may fill in whole huge pages at any moment, with memory that nobody touched.
	 */
	prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
	size_t pages;
	FILE *file = fopen("/proc/self/statm", "r");
	CHECK(file && fscanf(file, "%*u %zu", &pages) == 1);
	fclose(file);
	return pages * getpagesize();
}

int open_descriptors(void)
{
	int count = 0;
	DIR *folder = opendir("/proc/self/fd");
	CHECK(folder);
	for (struct dirent *entry; (entry = readdir(folder));)
		count += entry->d_name[0] != '.';
	closedir(folder);
	return count - 1;
}

double cpu_seconds(void)
{
	struct timespec time;
	clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

int reset_connections(void)
{
	int count = 0;
	for (int fd = 3; fd < 1024; fd++) {
		struct sockaddr_storage peer;
		if (!getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){ sizeof peer }) &&
		    peer.ss_family == AF_INET)
			count += !connect(fd, &(struct sockaddr){ AF_UNSPEC }, sizeof(struct sockaddr));
	}
	return count;
}
