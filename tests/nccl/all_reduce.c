/* An all-reduce by the real NCCL, between two processes that it takes to be on different hosts, so that its
 * bytes go through the aws-ofi-nccl plug-in and this library. tests/gpu/hardware runs it. */
#include "cuda.h"

#include <dlfcn.h>

enum { NUMBERS = 1 << 20, NCCL_INT32 = 2, NCCL_SUM = 0 };

struct unique_id {
	char bytes[128];
};

static void *nccl;

#define NCCL(name, ...) CHECK_EQ(((int (*)())dlsym(nccl, #name))(__VA_ARGS__), 0)

static void all_reduce(struct process other)
{
	static int32_t numbers[NUMBERS];
	int rank = other.pid != getppid();
	struct unique_id id;
	void *communicator;
	setenv("NCCL_HOSTID", rank ? "second" : "first", 1);
	CHECK((nccl = dlopen("libnccl.so.2", RTLD_NOW | RTLD_GLOBAL)));
	for (int i = 0; i < NUMBERS; i++)
		numbers[i] = (rank + 1) * i;
	char *data = memory->allocate(sizeof numbers);
	memory->store(data, numbers, sizeof numbers);
	cuda_enter();
	if (rank) {
		NCCL(ncclGetUniqueId, &id);
		tell(other, &id, sizeof id);
	} else {
		hear(other, &id, sizeof id);
	}
	NCCL(ncclCommInitRank, &communicator, 2, id, rank);
	NCCL(ncclAllReduce, data, data, (size_t)NUMBERS, NCCL_INT32, NCCL_SUM, communicator, NULL);
	CUDA(cuCtxSynchronize, 0);
	NCCL(ncclCommDestroy, communicator);
	cuda_leave();
	memory->load(numbers, data, sizeof numbers);
	for (int i = 0; i < NUMBERS; i++)
		CHECK_EQ(numbers[i], 3 * i);
}

TEST_ONCE(an_all_reduce_gives_the_right_sums)
{
	/* With a network named, NCCL fails rather than fall back on its own sockets. */
	CHECK(getenv("NCCL_NET") && getenv("NCCL_NET_PLUGIN"));
	struct process child = process_start(all_reduce);
	all_reduce(child);
	process_join(child);
}
