#include "common.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>

static enum protection chosen;
static void (*protected_body)(void);

static void protect_and_run(struct process parent)
{
	note("protection %d", chosen);
	if (chosen == BY_IBV_VARIABLE)
		setenv("IBV_FORK_SAFE", "1", 1);
	if (chosen == BY_RDMAV_VARIABLE)
		setenv("RDMAV_FORK_SAFE", "1", 1);
	if (chosen == BY_ANOTHER_LIBRARY) {
		int (*fork_init)(void) = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_fork_init");
		CHECK(fork_init && !fork_init());
	}
	protected_body();
}

void with_protection(enum protection protection, void (*body)(void))
{
	chosen = protection;
	protected_body = body;
	note("protection %d", chosen);
	struct process process = process_start(protect_and_run);
	/* Sleeps until it ends, since polling would take one of the two CPUs. */
	char nothing;
	CHECK_EQ(read(process.channel, &nothing, 1), 0);
	process_join(process);
}

void exchange(struct node *from, fi_addr_t address, void *out, struct node *to, void *in, size_t size,
	      unsigned seed)
{
	fill_pattern(out, size, seed);
	POST(fi_trecv(to->ep, in, size, NULL, FI_ADDR_UNSPEC, seed, 0, in));
	POST(fi_tsend(from->ep, out, size, NULL, address, seed, out));
	await(from, out);
	CHECK_EQ(await(to, in).len, size);
	CHECK_PATTERN(in, size, seed);
}

void exchange_size(struct pair p, size_t size)
{
	char *out = malloc(size), *in = malloc(size);
	exchange(p.a, PEER, out, p.b, in, size, 1);
	exchange(p.b, PEER, in, p.a, out, size, 2);
	free(out);
	free(in);
}

void *map_private(size_t size, int more_flags)
{
	void *start =
		mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | more_flags, -1, 0);
	CHECK(start != MAP_FAILED);
	return start;
}

long number_in(const char *name, const char *label)
{
	char text[8192] = "";
	FILE *file = fopen(name, "r");
	CHECK(file && fread(text, 1, sizeof text - 1, file));
	fclose(file);
	CHECK(strstr(text, label));
	return atol(strstr(text, label) + strlen(label));
}

void become_nobody(size_t lockable)
{
	OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ lockable, lockable }));
	OK(setuid(65534));
	OK(prctl(PR_SET_DUMPABLE, 1));
}

long device_counter(const char *device, const char *name)
{
	char file[200];
	snprintf(file, sizeof file, "/sys/class/infiniband/%s/ports/1/hw_counters/%s", device, name);
	/* The kernel reuses a reading for 10 ms. */
	usleep(20000);
	return number_in(file, "");
}
