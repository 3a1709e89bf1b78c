/* The virtual-memory API. Each mapping in a reservation has an id of its own, and may be replaced alone. */
#include "simulated.h"

#include <sys/mman.h>
#include <unistd.h>

enum { ON_DEVICE = 1, ON_HOST_NODE = 3, READ_WRITE = 3, AS_FILE = 1 };

struct location {
	int kind, id;
};

struct access {
	struct location location;
	int rights;
};

struct properties {
	int type, handle_types;
	struct location location;
};

/* What an exported file holds: where the bytes and their label lie in the owner's memory file. */
struct exported {
	int process, file;
	size_t label, offset, size;
	bool in_host;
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
	REQUIRE(properties->location.id >= 0);
	if (properties->location.kind != ON_DEVICE && properties->handle_types &&
	    simulated_setting("SIMULATED_GPU_VERSION", 12090) < 12020)
		return INVALID_VALUE;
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
	struct exported exported = { getpid(),
				     simulated_memory_file(),
				     simulated_find(handle->address)->offset - GPU_PAGE,
				     offset_of(handle->address),
				     handle->size,
				     handle->in_host };
	*file = memfd_create("simulated export", 0);
	return write(*file, &exported, sizeof exported) == sizeof exported ? SUCCESS : OUT_OF_MEMORY;
}

int cuMemImportFromShareableHandle(struct physical **handle, intptr_t file, int type)
{
	BEGIN;
	struct exported exported;
	REQUIRE(type == AS_FILE && pread(file, &exported, sizeof exported, 0) == sizeof exported);
	if (!exported.in_host && simulated_setting("SIMULATED_GPU_CONFINED", 0))
		return INVALID_VALUE;
	int memory_file = open_memory_file(exported.process, exported.file);
	if (memory_file < 0)
		return INVALID_VALUE;
	struct physical *physical = *handle = new_physical(exported.size);
	physical->label =
		mmap(NULL, GPU_PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, memory_file, exported.label);
	REQUIRE(physical->label != MAP_FAILED);
	physical->label->importers++;
	physical->in_host = exported.in_host;
	physical->file = memory_file;
	physical->offset = exported.offset;
	simulated_count("an open");
	simulated_hold("import", 1);
	simulated_hold("handle", 1);
	return SUCCESS;
}

int cuMemSetAccess(uintptr_t address, size_t size, const struct access *users, size_t count)
{
	BEGIN;
	struct allocation *one = simulated_find(address);
	for (const struct access *user = users; user < users + count; user++) {
		REQUIRE(user->rights == READ_WRITE);
		if (user->location.kind == ON_DEVICE) {
			one->open_to = user->location.id;
			continue;
		}
		REQUIRE(user->location.kind == ON_HOST_NODE && one->in_host);
		const struct physical *physical = *piece_at(address, size);
		REQUIRE(mmap((void *)address, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
			     physical->label ? physical->file : simulated_memory_file(),
			     physical->label ? physical->offset : offset_of(address)) != MAP_FAILED);
		one->open_to_cpu = true;
	}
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
	struct physical **pieces = piece_at(address, size), *physical = *pieces;
	REQUIRE(physical && physical->address == address && physical->size == size);
	memset(pieces, 0, size / PIECE * sizeof *pieces);
	if (physical->label)
		show(address, size, simulated_memory_file(), offset_of(address));
	if (physical->in_host)
		REQUIRE(mmap((void *)address, size, PROT_NONE,
			     MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) != MAP_FAILED);
	physical->address = 0;
	let_go(physical);
	return RELEASED;
}
