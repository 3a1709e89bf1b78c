/* The virtual-memory API. Each mapping in a reservation has an id of its own, and may be replaced alone. */
#include "simulated.h"

#include <sys/mman.h>
#include <unistd.h>

enum { ON_DEVICE = 1, READ_WRITE = 3, AS_FILE = 1 };

struct location {
	int kind, id;
};

struct properties {
	int type, handle_types;
	struct location location;
};

/* What an exported file holds: where the bytes and their label lie in the owner's memory file. */
struct exported {
	int process, file;
	size_t label, offset, size;
};

static struct physical **piece_at(uintptr_t address, size_t size)
{
	struct allocation *one = simulated_find(address);
	REQUIRE(one && one->kind == VIRTUAL && size && (size | address) % PIECE == 0 &&
		address - one->start + size <= one->size);
	return &one->pieces[(address - one->start) / PIECE];
}

static struct physical *new_physical(size_t size)
{
	struct physical *physical = malloc(sizeof *physical);
	*physical = (struct physical){ new_id(), size, .references = 1, .file = -1 };
	return physical;
}

static void let_go(struct physical *physical)
{
	REQUIRE(physical->references > 0);
	if (--physical->references)
		return;
	if (physical->label) {
		physical->label->importers--;
		munmap(physical->label, GPU_PAGE);
		close(physical->file);
		simulated_hold("import", -1);
	}
	free(physical);
}

/* Shows other bytes of a memory file where the CPU finds those at `address`. */
static void show(uintptr_t address, size_t size, int file, size_t offset)
{
	struct allocation *one = simulated_find(address);
	REQUIRE(mmap(one->backing + (address - one->pages), size, PROT_READ | PROT_WRITE,
		     MAP_SHARED | MAP_FIXED | MAP_NORESERVE, file, offset) != MAP_FAILED);
}

static size_t offset_of(uintptr_t address)
{
	struct allocation *one = simulated_find(address);
	return one->offset + (address - one->pages);
}

int cuMemAddressReserve(uintptr_t *address, size_t size, size_t alignment, uintptr_t wish, uint64_t flags)
{
	BEGIN;
	REQUIRE(size % PIECE == 0);
	struct allocation *one = allocate(size, PIECE, VIRTUAL);
	*address = one->start -= one->start % PIECE;
	one->pieces = calloc(size / PIECE, sizeof *one->pieces);
	one->open_to = -1;
	return SUCCESS;
}

int cuMemAddressFree(uintptr_t address, size_t size)
{
	BEGIN_RELEASE;
	struct allocation *one = simulated_find(address);
	REQUIRE(one && one->kind == VIRTUAL && one->start == address && one->size == size);
	for (size_t i = 0; i < size / PIECE; i++)
		REQUIRE(!one->pieces[i]);
	free(one->pieces);
	release(one);
	return RELEASED;
}

int cuMemCreate(struct physical **handle, size_t size, const struct properties *properties, uint64_t flags)
{
	BEGIN;
	*handle = new_physical(size);
	(*handle)->in_host = properties->location.kind != ON_DEVICE;
	(*handle)->handle_types = properties->handle_types;
	simulated_hold("handle", 1);
	return SUCCESS;
}

int cuMemRelease(struct physical *handle)
{
	BEGIN_RELEASE;
	let_go(handle);
	simulated_hold("handle", -1);
	return RELEASED;
}

int cuMemRetainAllocationHandle(struct physical **handle, uintptr_t address)
{
	BEGIN;
	struct allocation *one = simulated_find(address);
	if (!one || !(*handle = physical_at(one, address)))
		return INVALID_VALUE;
	(*handle)->references++;
	simulated_hold("handle", 1);
	return SUCCESS;
}

int cuMemExportToShareableHandle(int *file, struct physical *handle, int type, uint64_t flags)
{
	BEGIN;
	REQUIRE(type == AS_FILE && !flags && handle->address);
	if (!(handle->handle_types & AS_FILE))
		return INVALID_VALUE;
	struct exported exported = { getpid(), simulated_memory_file(),
				     simulated_find(handle->address)->offset - GPU_PAGE,
				     offset_of(handle->address), handle->size };
	*file = memfd_create("simulated export", 0);
	return write(*file, &exported, sizeof exported) == sizeof exported ? SUCCESS : OUT_OF_MEMORY;
}

int cuMemImportFromShareableHandle(struct physical **handle, intptr_t file, int type)
{
	BEGIN;
	struct exported exported;
	REQUIRE(type == AS_FILE && pread(file, &exported, sizeof exported, 0) == sizeof exported);
	int memory_file = open_memory_file(exported.process, exported.file);
	if (memory_file < 0)
		return INVALID_VALUE;
	struct physical *physical = *handle = new_physical(exported.size);
	physical->label =
		mmap(NULL, GPU_PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, memory_file, exported.label);
	REQUIRE(physical->label != MAP_FAILED);
	physical->label->importers++;
	physical->file = memory_file;
	physical->offset = exported.offset;
	simulated_count("an open");
	simulated_hold("import", 1);
	simulated_hold("handle", 1);
	return SUCCESS;
}

int cuMemSetAccess(uintptr_t address, size_t size, const struct location *to, size_t count)
{
	BEGIN;
	REQUIRE(count == 1 && to->kind == ON_DEVICE && ((const int *)to)[2] == READ_WRITE);
	simulated_find(address)->open_to = to->id;
	return SUCCESS;
}

int cuMemGetAccess(uint64_t *rights, const struct location *of, uintptr_t address)
{
	BEGIN;
	struct allocation *one = simulated_find(address);
	REQUIRE(one && one->kind == VIRTUAL && of->kind == ON_DEVICE && of->id < GPUS);
	*rights = one->open_to == of->id ? READ_WRITE : 0;
	return SUCCESS;
}

int cuMemMap(uintptr_t address, size_t size, size_t offset, struct physical *handle, uint64_t flags)
{
	BEGIN;
	REQUIRE(!offset && !flags && size == handle->size && !handle->address);
	struct physical **pieces = piece_at(address, size);
	for (size_t i = 0; i < size / PIECE; i++) {
		REQUIRE(!pieces[i]);
		pieces[i] = handle;
	}
	handle->references++;
	handle->address = address;
	simulated_find(address)->in_host = handle->in_host;
	if (handle->label)
		show(address, size, handle->file, handle->offset);
	return SUCCESS;
}

int cuMemUnmap(uintptr_t address, size_t size)
{
	BEGIN_RELEASE;
	await_kernel();
	struct physical **pieces = piece_at(address, size), *physical = *pieces;
	REQUIRE(physical && physical->address == address && physical->size == size);
	memset(pieces, 0, size / PIECE * sizeof *pieces);
	if (physical->label)
		show(address, size, simulated_memory_file(), offset_of(address));
	physical->address = 0;
	let_go(physical);
	return RELEASED;
}
