/* Buffers in CUDA memory, for --memory. The driver is whichever libcuda.so.1 is found, real or simulated. */
#include "cuda.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>

static void *driver, *context;

void *cuda_symbol(const char *name)
{
	if (!driver && !(driver = dlopen("libcuda.so.1", RTLD_NOW)))
		FAIL("%s", dlerror());
	return dlsym(driver, name);
}

static void start(void)
{
	CUDA(cuInit, 0);
	CUDA(cuDevicePrimaryCtxRetain, &context, 0);
}

/* Between these calls no context is current, so the library must bring its own, and take it away again. */
void cuda_enter(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	void *current;
	pthread_once(&once, start);
	CUDA(cuCtxGetCurrent, &current);
	CHECK(!current);
	CUDA(cuCtxSetCurrent, context);
}

void cuda_leave(void)
{
	CUDA(cuCtxSynchronize, 0);
	CUDA(cuCtxSetCurrent, NULL);
}

#define ALLOCATOR(name, call)                                                                                \
	static void *name(size_t size)                                                                       \
	{                                                                                                    \
		void *data;                                                                                  \
		cuda_enter();                                                                                \
		call;                                                                                        \
		cuda_leave();                                                                                \
		return data;                                                                                 \
	}
ALLOCATOR(allocate, CUDA(cuMemAlloc_v2, &data, size))
ALLOCATOR(allocate_pooled, CUDA(cuMemAllocAsync, &data, size, NULL))
ALLOCATOR(allocate_managed, CUDA(cuMemAllocManaged, &data, size, 1))

static void release(void *data)
{
	cuda_enter();
	CUDA(cuMemFree_v2, data);
	cuda_leave();
}

/* The virtual-memory API, as NCCL and PyTorch use it: one reservation, mapped a piece at a time. The buffer
 * lies across a join, and the piece before it holds the reservation's size. */
enum { PIECE = 2 << 20, LEAD = 4096 };

enum { ON_GPU = 1, ON_HOST_NODE = 3, AS_FILE = 1 };

static void *map_pieces(size_t size, int place, int handle_types)
{
	/* Pinned memory on GPU 0 or host node 0, which that GPU alone may read and write. */
	const int kind[8] = { 1, handle_types, place, 0 }, rights[3] = { 1, 0, 3 };
	size_t reserved = PIECE + (size + PIECE - 1) / PIECE * PIECE;
	char *start;
	cuda_enter();
	CUDA(cuMemAddressReserve, &start, reserved, (size_t)0, NULL, 0ULL);
	for (size_t offset = 0; offset < reserved; offset += PIECE) {
		uint64_t handle;
		CUDA(cuMemCreate, &handle, (size_t)PIECE, kind, 0ULL);
		CUDA(cuMemMap, start + offset, (size_t)PIECE, (size_t)0, handle, 0ULL);
		CUDA(cuMemRelease, handle);
	}
	CUDA(cuMemSetAccess, start, reserved, rights, (size_t)1);
	CUDA(cuMemcpy, start, &reserved, sizeof reserved);
	cuda_leave();
	return start + PIECE - LEAD;
}

static void *allocate_virtual(size_t size) { return map_pieces(size, ON_GPU, AS_FILE); }
static void *allocate_unshared(size_t size) { return map_pieces(size, ON_GPU, 0); }
static void *allocate_virtual_host(size_t size) { return map_pieces(size, ON_HOST_NODE, 0); }

static void release_virtual(void *data)
{
	char *start = (char *)data + LEAD - PIECE;
	size_t reserved;
	cuda_enter();
	CUDA(cuMemcpy, &reserved, start, sizeof reserved);
	for (size_t offset = 0; offset < reserved; offset += PIECE)
		CUDA(cuMemUnmap, start + offset, (size_t)PIECE);
	CUDA(cuMemAddressFree, start, reserved);
	cuda_leave();
}

/* Either side may be in host memory. */
static void copy(void *to, const void *from, size_t size)
{
	cuda_enter();
	CUDA(cuMemcpy, to, from, size);
	cuda_leave();
}

/* Host buffers are marked by an odd address, which no CUDA allocation has. */
static void *allocate_either(size_t size)
{
	static atomic_uint count;
	return 0x2d >> count++ % 7 & 1 ? allocate(size) : (char *)malloc(size + 1) + 1;
}

static void release_either(void *data) { (uintptr_t) data % 2 ? free((char *)data - 1) : release(data); }

__attribute__((constructor)) static void register_cuda(void)
{
	static const struct memory kinds[] = {
		{ "cuda", FI_HMEM_CUDA, allocate, release, copy, copy },
		{ "cuda-undescribed", FI_HMEM_CUDA, allocate, release, copy, copy, .undescribed = true },
		{ "cuda-mixed", FI_HMEM_CUDA, allocate_either, release_either, copy, copy },
		{ "cuda-pooled", FI_HMEM_CUDA, allocate_pooled, release, copy, copy },
		{ "cuda-managed", FI_HMEM_CUDA, allocate_managed, release, copy, copy },
		{ "cuda-virtual", FI_HMEM_CUDA, allocate_virtual, release_virtual, copy, copy },
		{ "cuda-virtual-unshared", FI_HMEM_CUDA, allocate_unshared, release_virtual, copy, copy },
		{ "cuda-virtual-host", FI_HMEM_CUDA, allocate_virtual_host, release_virtual, copy, copy },
	};
	EACH(kind, kinds)
		register_memory(kind);
}
