/* Device memory. Addresses lie in a reservation that faults, and are used again as soon as they are free. The
 * bytes lie in one sparse file, in which no place is ever used twice. */
#include "simulated.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define ADDRESSES ((size_t)64 << 30)
#define CAPACITY ((size_t)48 << 30)
#define FILE_SIZE ((size_t)512 << 30)

enum {
	CONTEXT = 1,
	MEMORY_TYPE,
	SYNC_MEMOPS = 6,
	BUFFER_ID,
	IS_MANAGED,
	ORDINAL,
	IPC_CAPABLE,
	RANGE_START,
	RANGE_SIZE,
	ALLOWED_HANDLE_TYPES = 14,
	POOL = 17,
	MAPPING_SIZE,
	MAPPING_START
};

static uintptr_t addresses;
static char *whole_file;
static int file;
static size_t file_used;
static uint64_t last_id;
static struct allocation *allocations; /* In order of address. */

/* Freed memory that another process had open. */
static struct kept {
	const struct label *label;
	size_t size;
	struct kept *next;
} * kept;

/* It waits for the first allocation, so that a program with none can run under valgrind. */
static void start_memory(void)
{
	void *reserved = mmap(NULL, ADDRESSES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	file = memfd_create("simulated GPU", MFD_CLOEXEC);
	REQUIRE(reserved != MAP_FAILED && !ftruncate(file, FILE_SIZE));
	whole_file = mmap(NULL, FILE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file, 0);
	REQUIRE(whole_file != MAP_FAILED && !madvise(whole_file, FILE_SIZE, MADV_DONTDUMP));
	addresses = ((uintptr_t)reserved + GPU_PAGE - 1) & -(uintptr_t)GPU_PAGE;
}

int simulated_memory_file(void) { return file; }

int open_memory_file(int process, int file)
{
	char path[40];
	snprintf(path, sizeof path, "/proc/%d/fd/%d", process, file);
	return open(path, O_RDWR | O_CLOEXEC);
}

bool is_device_address(uintptr_t address) { return addresses && address - addresses < ADDRESSES; }

struct allocation *simulated_find(uintptr_t address)
{
	struct allocation *one = is_device_address(address) ? allocations : NULL;
	while (one && address - one->pages >= one->pages_size)
		one = one->next;
	return one;
}

bool is_gpu_only(uintptr_t address)
{
	const struct allocation *one = simulated_find(address);
	return is_device_address(address) && !(one && one->open_to_cpu);
}

struct physical *physical_at(const struct allocation *one, uintptr_t address)
{
	return one->pieces && address - one->start < one->size ? one->pieces[(address - one->start) / PIECE]
							       : NULL;
}

static uint64_t id_at(const struct allocation *one, uintptr_t address)
{
	return !one->pieces ? one->id : physical_at(one, address) ? physical_at(one, address)->id : 0;
}

static struct allocation *holding(uintptr_t address)
{
	struct allocation *one = simulated_find(address);
	return one && address - one->start < one->size && id_at(one, address) ? one : NULL;
}

char *translate(const char *call, uintptr_t address, size_t size)
{
	struct allocation *one = holding(address);
	if (!one || size > one->start + one->size - address || (size && !holding(address + size - 1)))
		simulated_breach(call, "bytes inside one allocation");
	if (!is_alive(one->backing))
		simulated_breach(call, "memory that its owner has not freed");
	return one->backing + (address - one->pages);
}

char *simulated_reach(const char *call, uintptr_t address, size_t size, int dma_buf, uint64_t offset)
{
	bool failing = simulated_enter(call);
	struct allocation *one = simulated_find(address);
	REQUIRE(one && one->kind != MANAGED && !one->in_host &&
		size <= one->pages + one->pages_size - address);
	size_t inside = address - one->pages;
	REQUIRE(dma_buf < 0 || lseek(dma_buf, 0, SEEK_CUR) + offset == one->offset + inside);
	char *backing = failing ? NULL : one->backing + inside;
	simulated_leave(NULL);
	errno = EOPNOTSUPP;
	return backing;
}

uint64_t new_id(void) { return ++last_id; }

struct allocation *place(size_t size, size_t skew, enum kind kind)
{
	if (!addresses)
		start_memory();
	struct allocation *one = calloc(1, sizeof *one), **link = &allocations;
	*one = (struct allocation){ addresses, .size = size, .id = new_id(), .kind = kind };
	one->pages_size = (skew + size + GPU_PAGE - 1) & -(size_t)GPU_PAGE;
	for (; *link && (*link)->pages < one->pages + one->pages_size; link = &(*link)->next)
		one->pages = (*link)->pages + (*link)->pages_size;
	REQUIRE(is_device_address(one->pages + one->pages_size + GPU_PAGE));
	one->start = one->pages + skew;
	one->context = current_context("an allocation");
	one->next = *link;
	return *link = one;
}

void unplace(struct allocation *one)
{
	struct allocation **link = &allocations;
	while (*link != one)
		link = &(*link)->next;
	*link = one->next;
	free(one);
}

struct allocation *allocate(size_t size, size_t skew, enum kind kind)
{
	struct allocation *one = place(size, skew, kind);
	one->offset = file_used + GPU_PAGE;
	file_used = one->offset + one->pages_size;
	REQUIRE(size && file_used <= FILE_SIZE);
	one->backing = whole_file + one->offset;
	((struct label *)(one->backing - GPU_PAGE))->id = one->id;
	return one;
}

void release(struct allocation *one)
{
	struct label *label = (struct label *)(one->backing - GPU_PAGE);
	size_t spared = label->importers ? GPU_PAGE : 0;
	label->id = 0;
	if (spared) {
		struct kept *more = malloc(sizeof *more);
		*more = (struct kept){ label, one->size, kept };
		kept = more;
		simulated_count("a free under an importer");
	}
	REQUIRE(!fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, one->offset - GPU_PAGE + spared,
			   one->pages_size + GPU_PAGE - spared));
	unplace(one);
}

/* Each process has a GPU's worth to itself. */
static size_t free_bytes(void)
{
	size_t taken = 0;
	for (struct allocation *one = allocations; one; one = one->next)
		taken += one->kind == IMPORTED ? 0 : one->size;
	for (struct kept *one = kept; one; one = one->next)
		taken += one->label->importers ? one->size : 0;
	return taken < CAPACITY ? CAPACITY - taken : 0;
}

int cuMemGetInfo_v2(size_t *available, size_t *total)
{
	BEGIN;
	*available = free_bytes();
	*total = CAPACITY;
	return SUCCESS;
}

static int allocate_askew(uintptr_t *address, size_t size, enum kind kind)
{
	if (size > free_bytes())
		return OUT_OF_MEMORY;
	*address = allocate(size, 512 * (size % 7 + 1), kind)->start;
	return SUCCESS;
}

int cuMemAlloc_v2(uintptr_t *address, size_t size)
{
	BEGIN;
	return allocate_askew(address, size, PLAIN);
}

int cuMemAllocAsync(uintptr_t *address, size_t size, void *stream)
{
	BEGIN;
	return allocate_askew(address, size, POOLED);
}

int cuMemAllocManaged(uintptr_t *address, size_t size, unsigned flags)
{
	BEGIN;
	return allocate_askew(address, size, MANAGED);
}

int cuMemFree_v2(uintptr_t address)
{
	BEGIN_RELEASE;
	drain_gpu();
	struct allocation *one = holding(address);
	REQUIRE(one && one->start == address && one->kind != IMPORTED && one->kind != VIRTUAL);
	release(one);
	return RELEASED;
}

static int describe(unsigned count, const int *attributes, void **values, uintptr_t address)
{
	const struct pinned *pin = pinned_at(address);
	const struct allocation *found = holding(address), *around = simulated_find(address);
	struct allocation other = { .kind = POOLED };
	if (pin) {
		other = (struct allocation){ .start = pin->start,
					     .size = pin->size,
					     .id = pin->id,
					     .kind = PINNED,
					     .context = pin->context };
		found = around = &other;
	}
	const struct allocation *one = found ?: &other;
	const struct physical *physical = physical_at(one, address);
	around = around && address - around->start < around->size ? around : NULL;
	for (unsigned i = 0; i < count; i++)
		switch (attributes[i]) {
		case CONTEXT:
			*(void **)values[i] =
				one->kind == POOLED || one->kind == VIRTUAL ? NULL : one->context;
			break;
		case MEMORY_TYPE:
			*(unsigned *)values[i] = !found ? 0 : one->in_host || pin ? 1 : 2;
			break;
		case SYNC_MEMOPS:
			*(unsigned *)values[i] = one->synchronous;
			break;
		case BUFFER_ID:
			*(uint64_t *)values[i] = id_at(one, address);
			break;
		case IS_MANAGED:
			*(unsigned *)values[i] = one->kind == MANAGED;
			break;
		case ORDINAL:
			*(int *)values[i] = found && !one->in_host ? one->context->ordinal : -2;
			break;
		case IPC_CAPABLE:
			*(unsigned *)values[i] = one->kind == PLAIN;
			break;
		/* These two are not written for host memory, and are for a gap in a reservation. */
		case RANGE_START:
			if (around)
				*(uintptr_t *)values[i] = around->start;
			break;
		case RANGE_SIZE:
			if (around)
				*(size_t *)values[i] = around->size;
			break;
		case ALLOWED_HANDLE_TYPES:
			*(unsigned *)values[i] = physical ? physical->handle_types : 0;
			break;
		case POOL:
			*(const void **)values[i] = found && one->kind == POOLED ? &allocations : NULL;
			break;
		case MAPPING_SIZE:
			*(size_t *)values[i] = physical ? physical->size : one->pages_size;
			break;
		case MAPPING_START:
			*(uintptr_t *)values[i] = physical ? physical->address : one->pages;
			break;
		default:
			simulated_breach(__func__, "an attribute that it knows");
		}
	return SUCCESS;
}

int cuPointerGetAttributes(unsigned count, const int *attributes, void **values, uintptr_t address)
{
	BEGIN;
	return describe(count, attributes, values, address);
}

int cuPointerGetAttribute(void *value, int attribute, uintptr_t address)
{
	BEGIN;
	return holding(address) ? describe(1, &attribute, &value, address) : INVALID_VALUE;
}

int cuPointerSetAttribute(const unsigned *value, int attribute, uintptr_t address)
{
	ENTER;
	struct allocation *one = simulated_find(address);
	REQUIRE(one && attribute == SYNC_MEMOPS && *value == 1);
	one->prepared = true;
	if (failing || !holding(address))
		return failing ? UNKNOWN : INVALID_VALUE;
	one->synchronous = one->kind != VIRTUAL && one->kind != POOLED;
	return one->synchronous ? SUCCESS : NOT_SUPPORTED;
}

int cuMemGetAddressRange_v2(uintptr_t *start, size_t *size, uintptr_t address)
{
	BEGIN;
	struct allocation *one = holding(address);
	REQUIRE(current_context(__func__) && one);
	*start = one->start;
	*size = one->size;
	return SUCCESS;
}

/* The "dma-buf" is the memory file, opened again and positioned at the range. adapter.c understands it. */
int cuMemGetHandleForAddressRange(int *handle, uintptr_t address, size_t size, int type, uint64_t flags)
{
	BEGIN;
	char path[40];
	struct allocation *one = simulated_find(address);
	REQUIRE(one && one->kind != MANAGED && !one->in_host && type == 1 && !flags);
	REQUIRE(current_context(__func__) == one->context);
	REQUIRE((address | size) % getpagesize() == 0 && size <= one->pages + one->pages_size - address);
	snprintf(path, sizeof path, "/proc/self/fd/%d", file);
	*handle = open(path, O_RDWR | O_CLOEXEC);
	REQUIRE(lseek(*handle, one->offset + (address - one->pages), SEEK_SET) > 0);
	return SUCCESS;
}
