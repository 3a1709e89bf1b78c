/* Streams and events. A copy takes time: it lands when its stream is waited for, or has been asked about
 * three times. One within GPU memory needs the GPU's cores, and does not land while a kernel fills them. */
#include "simulated.h"

enum { STREAMS = 256, PENDING = 1024, EVENTS = 1024 };

static struct stream {
	struct context *context;
	struct {
		struct copy copy;
		unsigned long due;
	} pending[PENDING];
	unsigned long started, landed, looks;
} streams[STREAMS];

static struct event {
	struct context *context;
	struct stream *stream;
	unsigned long position;
} events[EVENTS];

static bool is_stalled;

long simulated_stall(const char *unused, long stalls)
{
	ENTER;
	is_stalled = stalls;
	return failing;
}

static void check_stream(const char *call, const struct stream *stream)
{
	await_drain();
	if (stream < streams || stream >= streams + STREAMS || stream->context != current_context(call))
		simulated_breach(call, "a live stream of the current context, and not the default one");
}

/* Lands the oldest copy if the GPU can, and says whether it did. */
static bool land_one(const char *call, struct stream *stream)
{
	struct copy copy = stream->pending[stream->landed % PENDING].copy;
	if (is_stalled || has_kernel(stream) ||
	    (is_gpu_only(copy.to) && is_gpu_only(copy.from) && is_gpu_full()))
		return false;
	perform(call, copy);
	stream->landed++;
	return true;
}

static void look(const char *call, struct stream *stream)
{
	stream->looks++;
	while (stream->landed < stream->started &&
	       stream->pending[stream->landed % PENDING].due <= stream->looks && land_one(call, stream))
		;
}

static void drain(const char *call, struct stream *stream)
{
	simulated_count("a wait");
	while (stream->landed < stream->started || has_kernel(stream))
		if (is_stalled)
			simulated_pause();
		else if (has_kernel(stream) || !land_one(call, stream))
			await_kernel();
}

int enqueue(const char *call, struct stream *stream, struct copy copy)
{
	check_stream(call, stream);
	while (stream->started - stream->landed == PENDING)
		drain(call, stream);
	stream->pending[stream->started % PENDING].copy = copy;
	stream->pending[stream->started++ % PENDING].due =
		stream->looks + simulated_setting("SIMULATED_GPU_LOOKS", 3);
	simulated_peak("copies in flight", stream->started - stream->landed);
	return SUCCESS;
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

int cuStreamQuery(struct stream *stream)
{
	BEGIN;
	if (!stream)
		return current_context(__func__) && is_default_stream_busy() ? NOT_READY : SUCCESS;
	check_stream(__func__, stream);
	look(__func__, stream);
	return stream->landed < stream->started || has_kernel(stream) ? NOT_READY : SUCCESS;
}

/* A wait that fails reports a copy that failed: the stream is empty, and the bytes have not moved. */
int cuStreamSynchronize(struct stream *stream)
{
	BEGIN_RELEASE;
	check_stream(__func__, stream);
	if (failing)
		stream->landed = stream->started;
	drain(__func__, stream);
	return RELEASED;
}

int cuStreamDestroy_v2(struct stream *stream)
{
	BEGIN_RELEASE;
	check_stream(__func__, stream);
	REQUIRE(stream->landed == stream->started);
	stream->context = NULL;
	simulated_hold("stream", -1);
	return RELEASED;
}

static void check_event(const char *call, const struct event *event)
{
	await_drain();
	if (event < events || event >= events + EVENTS || event->context != current_context(call))
		simulated_breach(call, "a live event of the current context");
}

int cuEventCreate(struct event **created, unsigned flags)
{
	BEGIN;
	struct event *event = events;
	while (event->context)
		REQUIRE(++event < events + EVENTS);
	const unsigned disable_timing = 2;
	REQUIRE(flags == disable_timing);
	*(*created = event) = (struct event){ current_context(__func__) };
	simulated_hold("event", 1);
	return SUCCESS;
}

int cuEventRecord(struct event *event, struct stream *stream)
{
	BEGIN;
	check_event(__func__, event);
	check_stream(__func__, stream);
	*event = (struct event){ event->context, stream, stream->started };
	return SUCCESS;
}

int cuEventQuery(struct event *event)
{
	BEGIN;
	check_event(__func__, event);
	if (event->stream)
		look(__func__, event->stream);
	return event->stream && event->stream->landed < event->position ? NOT_READY : SUCCESS;
}

int cuEventDestroy_v2(struct event *event)
{
	BEGIN_RELEASE;
	check_event(__func__, event);
	event->context = NULL;
	simulated_hold("event", -1);
	return RELEASED;
}
