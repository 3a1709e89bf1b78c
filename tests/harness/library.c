/* Loads a second libfabric beside the first, so that one process can hold both ends of a mixed pair. */
#include "harness.h"

#include <dlfcn.h>

const char *stock_library;
int stock_turn = -1;

struct library library(bool stock)
{
	if (!stock)
		return (struct library){ fi_getinfo, fi_freeinfo, fi_fabric };
	if (!stock_library)
		skip("--stock names no library");
	void *handle = dlopen(stock_library, RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND);
	if (!handle)
		FAIL("%s", dlerror());
	CHECK(!dlsym(handle, "selvedge_has_provider"));
	return (struct library){ dlsym(handle, "fi_getinfo"), dlsym(handle, "fi_freeinfo"),
				 dlsym(handle, "fi_fabric") };
}
