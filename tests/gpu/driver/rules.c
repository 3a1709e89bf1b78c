/* The lock, the counts, injected failures, and start-up. */
#include "simulated.h"

#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

struct tally {
	const char *name;
	long count, fail_from, fail_count, failed;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct tally calls[128], held[16];
static pid_t owner;

void simulated_breach(const char *call, const char *rule)
{
	fprintf(stderr, "simulated GPU: %s requires %s\n", call, rule);
	abort();
}

static struct tally *tally(struct tally *list, const char *name)
{
	while (list->name && strcmp(list->name, name))
		list++;
	list->name = list->name ?: name;
	return list;
}

static bool is_listed(const char *list, const char *name)
{
	for (size_t length; list && *list; list += length + (list[length] == ','))
		if ((length = strcspn(list, ",")) == strlen(name) && !strncmp(list, name, length))
			return true;
	return false;
}

bool simulated_enter(const char *name)
{
	pthread_mutex_lock(&lock);
	struct tally *call = tally(calls, name);
	long position = call->count++ - call->fail_from;
	bool failing = (position >= 0 && position < call->fail_count) ||
		       is_listed(getenv("SIMULATED_GPU_FAIL"), name);
	call->failed += failing;
	return failing;
}

void simulated_leave(const bool *unused) { pthread_mutex_unlock(&lock); }

void simulated_pause(void)
{
	pthread_mutex_unlock(&lock);
	usleep(200);
	pthread_mutex_lock(&lock);
}

void simulated_count(const char *event) { tally(calls, event)->count++; }

void simulated_peak(const char *what, long now)
{
	struct tally *peak = tally(calls, what);
	peak->count = now > peak->count ? now : peak->count;
}

bool simulated_is_started(void) { return owner == getpid(); }

void simulated_hold(const char *kind, int change) { tally(held, kind)->count += change; }

int simulated_setting(const char *variable, int otherwise)
{
	return getenv(variable) ? atoi(getenv(variable)) : otherwise;
}

long simulated_calls(const char *name)
{
	pthread_mutex_lock(&lock);
	long count = name ? tally(calls, name)->count : 0;
	for (struct tally *call = calls; !name && call->name; call++)
		count += call->count;
	pthread_mutex_unlock(&lock);
	return count;
}

long simulated_held(const char *kind)
{
	pthread_mutex_lock(&lock);
	long count = tally(held, kind)->count;
	pthread_mutex_unlock(&lock);
	return count;
}

long simulated_fail(const char *name, long skip, long count)
{
	pthread_mutex_lock(&lock);
	struct tally *call = tally(calls, name);
	long failed = call->failed;
	*call = (struct tally){ call->name, call->count, call->count + skip, count };
	pthread_mutex_unlock(&lock);
	return failed;
}

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void drop_lock(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void guard_forks(void)
{
	pthread_atfork(take_lock, drop_lock, drop_lock);
}

__attribute__((destructor)) static void check_leaks(void)
{
	bool is_checked = simulated_is_started() && !simulated_setting("SIMULATED_GPU_MAY_LEAK", 0);
	for (struct tally *kind = held; is_checked && kind->name; kind++)
		if (kind->count && strcmp(kind->name, "context"))
			simulated_breach("exit", ({
						 static char rule[80];
						 snprintf(rule, sizeof rule, "the release of %ld of: %s",
							  kind->count, kind->name);
						 rule;
					 }));
}

int cuInit(unsigned flags)
{
	ENTER;
	REQUIRE(!flags);
	if (!owner && !failing)
		owner = getpid();
	return failing ? UNKNOWN : simulated_is_started() ? SUCCESS : NOT_INITIALIZED;
}

int cuDriverGetVersion(int *version)
{
	ENTER;
	*version = simulated_setting("SIMULATED_GPU_VERSION", 12090);
	return failing ? UNKNOWN : SUCCESS;
}

int cuGetErrorName(int status, const char **name)
{
	ENTER;
	if (failing)
		return UNKNOWN;
	*name = status == NOT_INITIALIZED ? "CUDA_ERROR_NOT_INITIALIZED" : "CUDA_ERROR_SIMULATED";
	return SUCCESS;
}
