/* Preloaded, this lets Soft-RoCE reach simulated GPU memory as an adapter reaches the real thing: it
 * registers the bytes where they really are, under their device addresses. */
#include "simulated.h"

#include <dlfcn.h>

static void *register_at(void *domain, void *bytes, size_t size, uint64_t address, unsigned access)
{
	void *(*real)(void *, void *, size_t, uint64_t, unsigned) =
		dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_reg_mr_iova2");
	return real(domain, bytes, size, address, access);
}

void *ibv_reg_dmabuf_mr(void *domain, uint64_t offset, size_t size, uint64_t address, int file, int access)
{
	char *backing = simulated_reach(__func__, address, size, file, offset);
	return backing ? register_at(domain, backing, size, address, access) : NULL;
}

void *ibv_reg_mr(void *domain, char *start, size_t size, int access)
{
	uintptr_t address = (uintptr_t)start;
	if (simulated_is_started() && is_device_address(address))
		start = simulated_reach("nvidia_peermem", address, size, -1, 0);
	return start ? register_at(domain, start, size, address, access) : NULL;
}
