/* Measures how much stack each libfabric call takes, by painting the stack below its caller. */
#include "harness.h"

enum { PAINTED = 48 << 10, MARGIN = 256, PAINT = 0xa5 };

size_t stack_limit;
static __thread unsigned char *top;

static bool is_gauged(const char *call) { return !strncmp(call, "fi_", 3); }

__attribute__((noinline)) void stack_paint(const char *call)
{
	top = __builtin_frame_address(0);
	if (is_gauged(call))
		memset(top - PAINTED, PAINT, PAINTED - MARGIN);
}

__attribute__((noinline)) void stack_check(const char *file, int line, const char *call)
{
	const unsigned char *deepest = top - PAINTED;
	static unsigned char paint[PAINTED];
	if (!is_gauged(call))
		return;
	if (!paint[PAINTED - 1])
		memset(paint, PAINT, PAINTED);
	if (!memcmp(deepest, paint, PAINTED - stack_limit))
		return;
	while (*deepest == PAINT)
		deepest++;
	fail_at(file, line, "%s took %td bytes of stack", call, top - deepest);
}
