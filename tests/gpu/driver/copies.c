/* Copies, streams and pinned host memory. An asynchronous copy does nothing until its stream is waited for.
 */
#include "simulated.h"

enum { STREAMS = 256, PENDING = 8, PINS = 256 };

struct copy {
	uintptr_t to, from;
	size_t size;
};

static struct stream {
	struct context *context;
	struct copy pending[PENDING];
	int count;
} streams[STREAMS];

static struct copy pins[PINS];

static char *resolve(const char *call, uintptr_t address, size_t size)
{
	return is_device_address(address) ? translate(call, address, size) : (char *)address;
}

static int perform(const char *call, struct copy copy)
{
	memmove(resolve(call, copy.to, copy.size), resolve(call, copy.from, copy.size), copy.size);
	return SUCCESS;
}

static void check_stream(const char *call, const struct stream *stream)
{
	if (stream < streams || stream >= streams + STREAMS || stream->context != current_context(call))
		simulated_breach(call, "a live stream of the current context, and not the default one");
}

static bool is_in_host(uintptr_t address)
{
	const struct allocation *one = simulated_find(address);
	REQUIRE(!one || !one->in_host || one->open_to == current_context(__func__)->ordinal);
	return one && one->in_host;
}

static int enqueue(const char *call, struct stream *stream, struct copy copy, bool to_device,
		   bool from_device)
{
	check_stream(call, stream);
	if (is_device_address(copy.to) != to_device || is_device_address(copy.from) != from_device ||
	    is_in_host(copy.to) || is_in_host(copy.from))
		simulated_breach(call, "the kinds of memory that its name says");
	REQUIRE(stream->count < PENDING);
	stream->pending[stream->count++] = copy;
	return SUCCESS;
}

/* The default stream: a blocking copy that has returned, and how often it has been found unfinished. */
static struct copy unfinished;
static int queries;

void finish_default_stream(void)
{
	if (unfinished.size)
		perform(__func__, unfinished);
	unfinished.size = queries = 0;
}

/* It returns before the bytes have moved, unless SYNC_MEMOPS covers them. */
int cuMemcpyDtoD_v2(uintptr_t to, uintptr_t from, size_t size)
{
	BEGIN;
	finish_default_stream();
	unfinished = (struct copy){ to, from, size };
	if (current_context(__func__)->flags & CONTEXT_SYNC_MEMOPS || simulated_find(to)->synchronous ||
	    simulated_find(from)->synchronous)
		finish_default_stream();
	return SUCCESS;
}

int cuStreamQuery(struct stream *stream)
{
	BEGIN;
	REQUIRE(!stream && current_context(__func__));
	if (simulated_setting("SIMULATED_GPU_KERNEL", 0) || (unfinished.size && ++queries < 3))
		return NOT_READY;
	finish_default_stream();
	return SUCCESS;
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
	check_stream(__func__, stream);
	is_in_host(to), is_in_host(from);
	REQUIRE(stream->count < PENDING);
	stream->pending[stream->count++] = (struct copy){ to, from, size };
	return SUCCESS;
}

int cuMemcpy(uintptr_t to, uintptr_t from, size_t size)
{
	BEGIN;
	REQUIRE(current_context(__func__));
	finish_default_stream();
	return perform(__func__, (struct copy){ to, from, size });
}

int cuMemcpyHtoDAsync_v2(uintptr_t to, uintptr_t from, size_t size, struct stream *stream)
{
	BEGIN;
	return enqueue(__func__, stream, (struct copy){ to, from, size }, true, false);
}

int cuMemcpyDtoHAsync_v2(uintptr_t to, uintptr_t from, size_t size, struct stream *stream)
{
	BEGIN;
	return enqueue(__func__, stream, (struct copy){ to, from, size }, false, true);
}

int cuMemcpyDtoDAsync_v2(uintptr_t to, uintptr_t from, size_t size, struct stream *stream)
{
	BEGIN;
	return enqueue(__func__, stream, (struct copy){ to, from, size }, true, true);
}

int cuStreamCreate(struct stream **created, unsigned flags)
{
	BEGIN;
	struct stream *stream = streams;
	while (stream->context)
		REQUIRE(++stream < streams + STREAMS);
	const unsigned non_blocking = 1;
	REQUIRE(flags == non_blocking);
	stream->context = current_context(__func__);
	simulated_hold("stream", 1);
	*created = stream;
	return SUCCESS;
}

/* A wait that fails reports a copy that failed: the stream is empty, and the bytes have not moved. */
int cuStreamSynchronize(struct stream *stream)
{
	BEGIN_RELEASE;
	check_stream(__func__, stream);
	for (int i = 0; i < stream->count && !failing; i++)
		perform(__func__, stream->pending[i]);
	stream->count = 0;
	return RELEASED;
}

int cuStreamDestroy_v2(struct stream *stream)
{
	BEGIN_RELEASE;
	check_stream(__func__, stream);
	REQUIRE(!stream->count);
	stream->context = NULL;
	simulated_hold("stream", -1);
	return RELEASED;
}

int cuMemHostRegister_v2(uintptr_t start, size_t size, unsigned flags)
{
	BEGIN;
	struct copy *pin = pins;
	while (pin->size)
		REQUIRE(++pin < pins + PINS);
	REQUIRE(current_context(__func__) && !is_device_address(start) && size);
	*pin = (struct copy){ .to = start, .size = size };
	simulated_hold("pinned host byte", size);
	return SUCCESS;
}

int cuMemHostUnregister(uintptr_t start)
{
	BEGIN_RELEASE;
	struct copy *pin = pins;
	while (!pin->size || pin->to != start)
		REQUIRE(++pin < pins + PINS);
	REQUIRE(current_context(__func__));
	simulated_hold("pinned host byte", -pin->size);
	pin->size = 0;
	return RELEASED;
}
