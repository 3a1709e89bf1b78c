/* The virtual-memory API. Each piece of a reservation has an id of its own, and may be replaced alone. */
#include "simulated.h"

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

int cuMemCreate(uint64_t *handle, size_t size, const void *properties, uint64_t flags)
{
	BEGIN;
	*handle = new_id();
	return SUCCESS;
}

int cuMemRelease(uint64_t handle) { return SUCCESS; }

int cuMemSetAccess(uintptr_t address, size_t size, const void *rights, size_t count) { return SUCCESS; }

int cuMemMap(uintptr_t address, size_t size, size_t offset, uint64_t handle, uint64_t flags)
{
	BEGIN;
	REQUIRE(!*piece_at(address, size));
	*piece_at(address, size) = handle;
	return SUCCESS;
}

int cuMemUnmap(uintptr_t address, size_t size)
{
	BEGIN_RELEASE;
	REQUIRE(*piece_at(address, size));
	*piece_at(address, size) = 0;
	return RELEASED;
}
