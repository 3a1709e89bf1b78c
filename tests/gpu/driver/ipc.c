/* One process's allocations, opened in another. */
#include "simulated.h"

#include <sys/mman.h>
#include <unistd.h>

struct handle {
	int process, file;
	uint64_t id, offset, pages, pages_size, skew, size, check;
};
_Static_assert(sizeof(struct handle) == 64, "CUipcMemHandle");

static struct allocation *imports[4096];

static uint64_t check_of(struct handle handle) { return ~(handle.id ^ handle.offset ^ handle.size); }

int cuIpcGetMemHandle(struct handle *handle, uintptr_t address)
{
	BEGIN;
	struct allocation *one = simulated_find(address);
	REQUIRE(one && one->start == address && one->kind == PLAIN);
	REQUIRE(current_context(__func__) == one->context);
	*handle =
		(struct handle){ getpid(),        simulated_memory_file(), one->id,  one->offset, one->pages,
				 one->pages_size, one->start - one->pages, one->size };
	handle->check = check_of(*handle);
	return SUCCESS;
}

int cuIpcOpenMemHandle_v2(uintptr_t *address, struct handle handle, unsigned flags)
{
	BEGIN;
	REQUIRE(handle.check == check_of(handle) && handle.process != getpid() && flags == 1);
	if (simulated_setting("SIMULATED_GPU_CONFINED", 0))
		return INVALID_VALUE;
	struct allocation **vacant = NULL;
	for (struct allocation **slot = imports; slot < imports + 4096; slot++) {
		struct allocation *one = *slot;
		vacant = vacant ?: one ? NULL : slot;
		if (!one || one->origin.process != handle.process)
			continue;
		if (one->origin.id == handle.id && one->context == current_context(__func__)) {
			one->origin.opens++;
			simulated_hold("import", 1);
			*address = one->start;
			return SUCCESS;
		}
		if (one->origin.id != handle.id && one->origin.pages < handle.pages + handle.pages_size &&
		    handle.pages < one->origin.pages + one->pages_size)
			return ALREADY_MAPPED;
	}
	int file = open_memory_file(handle.process, handle.file);
	if (file < 0)
		return INVALID_VALUE;
	char *label = mmap(NULL, GPU_PAGE + handle.pages_size, PROT_READ | PROT_WRITE, MAP_SHARED, file,
			   handle.offset - GPU_PAGE);
	close(file);
	REQUIRE(vacant && label != MAP_FAILED && is_alive(label + GPU_PAGE));
	struct allocation *one = *vacant = place(handle.size, handle.skew, IMPORTED);
	one->backing = label + GPU_PAGE;
	((struct label *)label)->importers++;
	simulated_count("an open");
	one->origin = (__typeof__(one->origin)){ handle.process, 1, handle.id, handle.pages };
	simulated_hold("import", 1);
	*address = one->start;
	return SUCCESS;
}

int cuIpcCloseMemHandle(uintptr_t address)
{
	BEGIN_RELEASE;
	drain_gpu();
	struct allocation *one = simulated_find(address), **slot = imports;
	REQUIRE(one && one->start == address && one->kind == IMPORTED);
	REQUIRE(current_context(__func__) == one->context);
	simulated_hold("import", -1);
	if (!--one->origin.opens) {
		while (*slot != one)
			slot++;
		*slot = NULL;
		((struct label *)(one->backing - GPU_PAGE))->importers--;
		munmap(one->backing - GPU_PAGE, GPU_PAGE + one->pages_size);
		unplace(one);
	}
	return RELEASED;
}
