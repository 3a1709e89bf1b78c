/* Copies, the default stream, and pinned host memory. */
#include "simulated.h"

enum { PINS = 256 };

static struct pinned pins[PINS];
static int pins_used;

static char *resolve(const char *call, uintptr_t address, size_t size)
{
	return is_device_address(address) ? translate(call, address, size) : (char *)address;
}

int perform(const char *call, struct copy copy)
{
	memmove(resolve(call, copy.to, copy.size), resolve(call, copy.from, copy.size), copy.size);
	return SUCCESS;
}

static void check_access(const char *call, uintptr_t address)
{
	const struct allocation *one = simulated_find(address);
	if (one && one->kind == VIRTUAL && one->open_to != current_context(call)->ordinal)
		simulated_breach(call, "virtual memory that is open to this GPU");
}

static int start_copy(const char *call, struct stream *stream, struct copy copy, bool to_device,
		      bool from_device)
{
	if (is_gpu_only(copy.to) != to_device || is_gpu_only(copy.from) != from_device)
		simulated_breach(call, "the kinds of memory that its name says");
	check_access(call, copy.to);
	check_access(call, copy.from);
	return enqueue(call, stream, copy);
}

/* The default stream: a blocking copy that has returned, and how often it has been found unfinished. */
static struct copy unfinished;
static int queries;

void finish_default_stream(void)
{
	if (has_kernel(NULL))
		await_kernel();
	if (unfinished.size)
		perform(__func__, unfinished);
	unfinished.size = queries = 0;
}

/* It returns before the bytes have moved, unless SYNC_MEMOPS covers them. */
int cuMemcpyDtoD_v2(uintptr_t to, uintptr_t from, size_t size)
{
	BEGIN;
	if (unfinished.size)
		finish_default_stream();
	unfinished = (struct copy){ to, from, size };
	if (current_context(__func__)->flags & CONTEXT_SYNC_MEMOPS || simulated_find(to)->synchronous ||
	    simulated_find(from)->synchronous)
		finish_default_stream();
	return SUCCESS;
}

bool is_default_stream_busy(void)
{
	if (simulated_setting("SIMULATED_GPU_KERNEL", 0) || has_kernel(NULL) ||
	    (unfinished.size && ++queries < 3))
		return true;
	finish_default_stream();
	return false;
}

int cuStreamIsCapturing(struct stream *stream, int *status)
{
	BEGIN;
	REQUIRE(!stream && current_context(__func__));
	*status = 0;
	return SUCCESS;
}

int cuMemcpyAsync(uintptr_t to, uintptr_t from, size_t size, struct stream *stream)
{
	BEGIN;
	return start_copy(__func__, stream, (struct copy){ to, from, size }, is_gpu_only(to),
			  is_gpu_only(from));
}

int cuMemcpy(uintptr_t to, uintptr_t from, size_t size)
{
	BEGIN;
	REQUIRE(current_context(__func__));
	await_drain();
	finish_default_stream();
	return perform(__func__, (struct copy){ to, from, size });
}

int cuMemcpyHtoDAsync_v2(uintptr_t to, uintptr_t from, size_t size, struct stream *stream)
{
	BEGIN;
	return start_copy(__func__, stream, (struct copy){ to, from, size }, true, false);
}

int cuMemcpyDtoHAsync_v2(uintptr_t to, uintptr_t from, size_t size, struct stream *stream)
{
	BEGIN;
	return start_copy(__func__, stream, (struct copy){ to, from, size }, false, true);
}

int cuMemcpyDtoDAsync_v2(uintptr_t to, uintptr_t from, size_t size, struct stream *stream)
{
	BEGIN;
	return start_copy(__func__, stream, (struct copy){ to, from, size }, true, true);
}

const struct pinned *pinned_at(uintptr_t address)
{
	for (struct pinned *pin = pins; pin < pins + pins_used; pin++)
		if (address - pin->start < pin->size)
			return pin;
	return NULL;
}

int cuMemHostRegister_v2(uintptr_t start, size_t size, unsigned flags)
{
	BEGIN;
	struct pinned *pin = pins;
	while (pin->size)
		REQUIRE(++pin < pins + PINS);
	REQUIRE(!is_device_address(start) && size && !pinned_at(start));
	*pin = (struct pinned){ start, size, new_id(), current_context(__func__) };
	pins_used += pin == pins + pins_used;
	simulated_hold("pinned host byte", size);
	return SUCCESS;
}

int cuMemHostUnregister(uintptr_t start)
{
	BEGIN_RELEASE;
	drain_gpu();
	struct pinned *pin = (struct pinned *)pinned_at(start);
	REQUIRE(pin && pin->start == start && current_context(__func__));
	simulated_hold("pinned host byte", -pin->size);
	pin->size = 0;
	return RELEASED;
}
