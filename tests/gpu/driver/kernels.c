/* One kernel at a time, whatever the module: it takes an address, a value and nanoseconds of patience, spins
 * until the word there has that value or its patience ends, and then writes the value. */
#include "simulated.h"

#include <time.h>

static struct {
	uint64_t *word, value, deadline;
	const struct stream *stream;
	bool fills_gpu;
} kernel;

static uint64_t nanoseconds(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000ULL + time.tv_nsec;
}

static bool is_running(void)
{
	if (kernel.word && (*kernel.word == kernel.value || nanoseconds() > kernel.deadline)) {
		if (*kernel.word != kernel.value)
			simulated_count("a kernel that gave up");
		*kernel.word = kernel.value;
		kernel.word = NULL;
	}
	return kernel.word;
}

bool is_gpu_full(void) { return is_running() && kernel.fills_gpu; }
bool has_kernel(const struct stream *stream) { return is_running() && kernel.stream == stream; }

void await_kernel(void)
{
	if (is_running())
		simulated_count("a wait for a kernel");
	while (is_running())
		simulated_pause();
}

static int drains;

void drain_gpu(void)
{
	drains++;
	await_kernel();
	drains--;
}

void await_drain(void)
{
	while (drains)
		simulated_pause();
}

int cuModuleLoadData(void **module, const char *source)
{
	BEGIN;
	*module = &kernel;
	return SUCCESS;
}

int cuModuleGetFunction(void **function, void *module, const char *name)
{
	BEGIN;
	*function = module;
	return SUCCESS;
}

int cuLaunchKernel(void *function, unsigned blocks, unsigned y, unsigned z, unsigned threads,
		   unsigned thread_y, unsigned thread_z, unsigned shared, struct stream *stream,
		   uint64_t **arguments, void **extra)
{
	BEGIN;
	await_drain();
	REQUIRE(function == &kernel && current_context(__func__) && !is_running());
	kernel.word = (uint64_t *)translate(__func__, *arguments[0], sizeof *kernel.word);
	kernel.value = *arguments[1];
	kernel.deadline = nanoseconds() + *arguments[2];
	kernel.stream = stream;
	kernel.fills_gpu = blocks * threads >= MULTIPROCESSORS * THREADS_ON_EACH;
	return SUCCESS;
}
