/* Assertions, and waiting with a deadline. */
#include "harness.h"

#include <stdarg.h>
#include <time.h>

static __thread char latest_note[600];

void note(const char *format, ...)
{
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(latest_note, sizeof latest_note, format, arguments);
	va_end(arguments);
}

void fail_at(const char *file, int line, const char *format, ...)
{
	char text[1000];
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(text, sizeof text, format, arguments);
	va_end(arguments);
	fprintf(stderr, "%s:%d: %s%s%s\n", file, line, latest_note, *latest_note ? ": " : "", text);
	_exit(1);
}

void check_equal(const char *file, int line, const char *text, long long got, long long wanted)
{
	if (got != wanted)
		fail_at(file, line, "%s is %lld (%#llx), not %lld (%#llx)", text, got, got, wanted, wanted);
}

long check_result(const char *file, int line, const char *text, long result)
{
	if (result < 0)
		fail_at(file, line, "%s returned %ld (%s)", text, result, fi_strerror(-result));
	return result;
}

void check_error(const char *file, int line, const char *text, long result, int wanted)
{
	if (result != -wanted)
		fail_at(file, line, "%s returned %ld (%s), not %d (%s)", text, result,
			fi_strerror(result < 0 ? -result : 0), -wanted, fi_strerror(wanted));
}

double now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

bool keep_waiting(const char *file, int line, const char *text, double deadline)
{
	if (now() > deadline)
		fail_at(file, line, "gave up after %g s of waiting for %s", patience, text);
	progress();
	return true;
}
