/* Preloaded, this lets Soft-RoCE reach simulated GPU memory as an adapter reaches the real thing: it
 * registers the bytes where they really are, under their device addresses. */
#include "simulated.h"

#include <dlfcn.h>
#include <errno.h>
#include <unistd.h>

static void *register_at(void *domain, void *bytes, size_t size, uint64_t address, unsigned access)
{
	void *(*real)(void *, void *, size_t, uint64_t, unsigned) =
		dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_reg_mr_iova2");
	return real(domain, bytes, size, address, access);
}

static char *backing_of(const char *call, uintptr_t address, size_t size, int dma_buf, uint64_t offset)
{
	bool failing = simulated_enter(call);
	struct allocation *one = simulated_find(address);
	REQUIRE(one && one->kind != MANAGED && size <= one->pages + one->pages_size - address);
	size_t inside = address - one->pages;
	REQUIRE(dma_buf < 0 || lseek(dma_buf, 0, SEEK_CUR) + offset == one->offset + inside);
	char *backing = failing ? NULL : one->backing + inside;
	simulated_leave(NULL);
	errno = EOPNOTSUPP;
	return backing;
}

void *ibv_reg_dmabuf_mr(void *domain, uint64_t offset, size_t size, uint64_t address, int file, int access)
{
	char *backing = backing_of(__func__, address, size, file, offset);
	return backing ? register_at(domain, backing, size, address, access) : NULL;
}

void *ibv_reg_mr(void *domain, char *start, size_t size, int access)
{
	uintptr_t address = (uintptr_t)start;
	if (simulated_is_started() && is_device_address(address))
		start = backing_of("nvidia_peermem", address, size, -1, 0);
	return start ? register_at(domain, start, size, address, access) : NULL;
}
