/* GPUs, their primary contexts, and each thread's stack of current ones. */
#include "simulated.h"

enum {
	MULTIPROCESSOR_COUNT = 16,
	PCI_BUS = 33,
	PCI_DEVICE = 34,
	THREADS_PER_MULTIPROCESSOR = 39,
	PCI_DOMAIN = 50,
	FLUSH_OPTIONS = 117,
	WRITES_ORDERING = 118,
	DMA_BUF_SUPPORTED = 124,
	HOST_NODE = 134
};

static struct context primary[GPUS] = { { 0, 0, BLOCKING_SYNC }, { 1, 0, BLOCKING_SYNC } };
static __thread struct context *stack[8];
static __thread int depth, capture_mode;

struct context *current_context(const char *call)
{
	if (!depth || !stack[depth - 1]->references)
		simulated_breach(call, "a current context");
	return stack[depth - 1];
}

int cuDeviceGetCount(int *count)
{
	BEGIN;
	*count = GPUS;
	return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal)
{
	BEGIN;
	*device = ordinal;
	return ordinal >= 0 && ordinal < GPUS ? SUCCESS : INVALID_VALUE;
}

/* These GPUs need a flush before they see what an adapter wrote. */
int cuDeviceGetAttribute(int *value, int attribute, int device)
{
	BEGIN;
	if (attribute == MULTIPROCESSOR_COUNT || attribute == THREADS_PER_MULTIPROCESSOR) {
		*value = attribute == MULTIPROCESSOR_COUNT ? MULTIPROCESSORS : THREADS_ON_EACH;
		return SUCCESS;
	}
	if (attribute == PCI_DOMAIN || attribute == PCI_BUS || attribute == PCI_DEVICE) {
		*value = attribute == PCI_BUS ? 0x80 + device : 0;
		return SUCCESS;
	}
	if (attribute == HOST_NODE) {
		*value = -1;
		return SUCCESS;
	}
	REQUIRE(attribute == FLUSH_OPTIONS || attribute == WRITES_ORDERING || attribute == DMA_BUF_SUPPORTED);
	*value = attribute != WRITES_ORDERING;
	return SUCCESS;
}

int cuDevicePrimaryCtxRetain(struct context **context, int device)
{
	ENTER;
	/* The first reference is the program's own, which is never made to fail. */
	if (!simulated_is_started() || (failing && primary[device].references))
		return UNKNOWN;
	*context = &primary[device];
	primary[device].references++;
	simulated_hold("context", 1);
	return SUCCESS;
}

int cuDevicePrimaryCtxRelease_v2(int device)
{
	BEGIN_RELEASE;
	/* The program's own reference is never given up. */
	REQUIRE(--primary[device].references > 0);
	simulated_hold("context", -1);
	return RELEASED;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active)
{
	BEGIN;
	*flags = 0;
	*is_active = primary[device].references > 0;
	return SUCCESS;
}

int cuCtxGetId(struct context *context, uint64_t *id)
{
	BEGIN;
	*id = context->ordinal + 1;
	return SUCCESS;
}

int cuCtxPushCurrent_v2(struct context *context)
{
	BEGIN;
	REQUIRE(context >= primary && context < primary + GPUS && context->references && depth < 8);
	stack[depth++] = context;
	return SUCCESS;
}

int cuCtxPopCurrent_v2(struct context **context)
{
	BEGIN_RELEASE;
	REQUIRE(depth > 0);
	*context = stack[--depth];
	REQUIRE(depth || !capture_mode);
	return RELEASED;
}

/* The harness calls it too, so it is never made to fail. */
int cuCtxGetCurrent(struct context **context)
{
	*context = depth ? stack[depth - 1] : NULL;
	return SUCCESS;
}

int cuCtxSetCurrent(struct context *context)
{
	BEGIN;
	REQUIRE(depth <= 1);
	stack[0] = context;
	depth = context != NULL;
	return SUCCESS;
}

int cuCtxSynchronize(void)
{
	BEGIN;
	await_kernel();
	finish_default_stream();
	return SUCCESS;
}

int cuCtxGetDevice(int *device)
{
	BEGIN;
	if (!depth)
		return INVALID_CONTEXT;
	*device = current_context(__func__)->ordinal;
	return SUCCESS;
}

int cuCtxGetFlags(unsigned *flags)
{
	BEGIN;
	*flags = current_context(__func__)->flags | MAP_HOST;
	return SUCCESS;
}

/* It overwrites every flag, and the program's own must survive. */
int cuCtxSetFlags(unsigned flags)
{
	BEGIN;
	if (simulated_setting("SIMULATED_GPU_VERSION", 12090) < 12010)
		return NOT_SUPPORTED;
	REQUIRE(flags == (BLOCKING_SYNC | CONTEXT_SYNC_MEMOPS));
	current_context(__func__)->flags = flags;
	return SUCCESS;
}

int cuThreadExchangeStreamCaptureMode(int *mode)
{
	ENTER;
	int before = capture_mode;
	if (failing && !before)
		return UNKNOWN;
	capture_mode = *mode;
	*mode = before;
	return SUCCESS;
}

int cuFlushGPUDirectRDMAWrites(int target, int scope)
{
	BEGIN;
	REQUIRE(current_context(__func__) && target == 0 && (scope == 100 || scope == 200));
	return SUCCESS;
}
