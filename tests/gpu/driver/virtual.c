/* The virtual-memory API. Each piece of a reservation has an id of its own, and may be replaced alone. */
#include "simulated.h"

enum { ON_DEVICE = 1, READ_WRITE = 3 };
/* Set in the handle of host pages. */
#define IN_HOST (1ULL << 63)

struct location {
	int kind, id;
};

static uint64_t *piece_at(uintptr_t address, size_t size)
{
	struct allocation *one = simulated_find(address);
	REQUIRE(one && one->kind == VIRTUAL && size == PIECE && address % PIECE == 0 &&
		address - one->start < one->size);
	return &one->pieces[(address - one->start) / PIECE];
}

int cuMemAddressReserve(uintptr_t *address, size_t size, size_t alignment, uintptr_t wish, uint64_t flags)
{
	BEGIN;
	REQUIRE(size % PIECE == 0);
	struct allocation *one = allocate(size, PIECE, VIRTUAL);
	*address = one->start -= one->start % PIECE;
	one->pieces = calloc(size / PIECE, sizeof *one->pieces);
	return SUCCESS;
}

int cuMemAddressFree(uintptr_t address, size_t size)
{
	BEGIN_RELEASE;
	struct allocation *one = simulated_find(address);
	REQUIRE(one && one->kind == VIRTUAL && one->start == address && one->size == size);
	free(one->pieces);
	release(one);
	return RELEASED;
}

int cuMemCreate(uint64_t *handle, size_t size, const int *properties, uint64_t flags)
{
	BEGIN;
	*handle = new_id() | (properties[2] == ON_DEVICE ? 0 : IN_HOST);
	return SUCCESS;
}

int cuMemRelease(uint64_t handle) { return SUCCESS; }

int cuMemSetAccess(uintptr_t address, size_t size, const struct location *to, size_t count)
{
	BEGIN;
	REQUIRE(count == 1 && to->kind == ON_DEVICE);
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

int cuMemMap(uintptr_t address, size_t size, size_t offset, uint64_t handle, uint64_t flags)
{
	BEGIN;
	REQUIRE(!*piece_at(address, size));
	*piece_at(address, size) = handle;
	simulated_find(address)->in_host = handle & IN_HOST;
	return SUCCESS;
}

int cuMemUnmap(uintptr_t address, size_t size)
{
	BEGIN_RELEASE;
	REQUIRE(*piece_at(address, size));
	*piece_at(address, size) = 0;
	return RELEASED;
}
