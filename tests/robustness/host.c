#include "common.h"

#include <fcntl.h>
#include <grp.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

void shell(const char *format, ...)
{
	char command[1000] = "PATH=$PATH:/usr/sbin:/sbin; ";
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(command + strlen(command), sizeof command - strlen(command), format, arguments);
	va_end(arguments);
	if (system(command))
		FAIL("`%s` failed", command);
}

bool enter_private_network(void)
{
	if (unshare(CLONE_NEWNET))
		return false;
	shell("ip link set lo up");
	return true;
}

void become_nobody(void)
{
	enum { NOBODY = 65534 };
	if (setgroups(0, NULL) || setgid(NOBODY) || setuid(NOBODY))
		skip("changing user takes root");
	/* A change of user resets both, which a program started by that user would have. */
	prctl(PR_SET_DUMPABLE, 1);
	prctl(PR_SET_PDEATHSIG, SIGKILL);
}

size_t set_limit(int resource, size_t value)
{
	struct rlimit old;
	OK(getrlimit(resource, &old));
	OK(setrlimit(resource, &(struct rlimit){ value, old.rlim_max }));
	return old.rlim_cur;
}

int mappings_named(const char *part)
{
	int count = 0;
	FILE *maps = fopen("/proc/self/maps", "r");
	CHECK(maps);
	for (char line[5000]; fgets(line, sizeof line, maps);)
		count += strstr(line, part) != NULL;
	fclose(maps);
	return count;
}

static int log_pipe;

void capture_log(void)
{
	int ends[2];
	setenv("FI_LOG_LEVEL", "warn", 1);
	OK(pipe2(ends, O_NONBLOCK));
	log_pipe = ends[0];
	/* The library writes to the descriptor; failed checks go on reaching the terminal through the stream.
	 */
	CHECK(stderr = fdopen(dup(STDERR_FILENO), "w"));
	setbuf(stderr, NULL);
	OK(dup2(ends[1], STDERR_FILENO));
	close(ends[1]);
}

const char *logged(void)
{
	static char text[1 << 16];
	ssize_t size = read(log_pipe, text, sizeof text - 1);
	text[size > 0 ? size : 0] = 0;
	return text;
}

const char *await_log(const char *part)
{
	static char text[1 << 16];
	*text = 0;
	for (double deadline = now() + patience;; progress()) {
		strncat(text, logged(), sizeof text - 1 - strlen(text));
		if (*text && strstr(text, part))
			return text;
		if (now() > deadline)
			FAIL("the log does not say \"%s\": %s", part, text);
	}
}
