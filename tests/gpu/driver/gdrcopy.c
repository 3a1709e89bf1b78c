/* libgdrapi.so.2. Handles are never freed here, so that any use of one after its release is caught. */
#include "simulated.h"

#include <errno.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

struct session {
	bool open;
	int pins;
};

struct pin {
	struct session *session;
	bool pinned;
	uintptr_t address;
	size_t size, offset;
	const char *backing;
	char *mapping;
	atomic_int copies;
};

struct info {
	uint64_t address, mapped_size;
	uint32_t page_size;
	uint64_t cycles;
	uint32_t cycles_per_ms, mapped, mapping_type;
};

static atomic_int inside;

static void step_out(const int *unused) { inside--; }

/* The real library has no lock. The yield gives a second caller the chance to be caught. */
#define ALONE                                                                                                \
	__attribute__((cleanup(step_out))) const int others = inside++;                                      \
	REQUIRE(!others);                                                                                    \
	sched_yield();                                                                                       \
	BEGIN_RELEASE
#define STATUS (failing ? EIO : 0)

static bool has_module(void) { return simulated_setting("SIMULATED_GDRDRV_MAJOR", 2); }

void gdr_runtime_get_version(int *major, int *minor)
{
	*major = 2;
	*minor = has_module() ? simulated_setting("SIMULATED_GDRCOPY_MINOR", 5) : 6;
}

struct session *gdr_open(void)
{
	ALONE;
	if (failing)
		return NULL;
	struct session *session = calloc(1, sizeof *session);
	session->open = true;
	simulated_hold("session", 1);
	return session;
}

int gdr_driver_get_version(struct session *session, int *major, int *minor)
{
	ALONE;
	REQUIRE(session->open && has_module());
	*major = simulated_setting("SIMULATED_GDRDRV_MAJOR", 2);
	*minor = 4;
	return STATUS;
}

int gdr_get_attribute(struct session *session, int attribute, int *value)
{
	ALONE;
	const int using_dma_buf_mmap = 3;
	REQUIRE(session->open && attribute == using_dma_buf_mmap);
	*value = !has_module();
	return STATUS;
}

int gdr_close(struct session *session)
{
	ALONE;
	REQUIRE(session->open && !session->pins);
	session->open = false;
	simulated_hold("session", -1);
	return STATUS;
}

int gdr_pin_buffer(struct session *session, uintptr_t address, size_t size, uint64_t token, uint32_t space,
		   struct pin **made)
{
	ALONE;
	struct allocation *one = simulated_find(address);
	REQUIRE(session->open && one && size <= one->pages + one->pages_size - address);
	REQUIRE(one->kind != MANAGED && one->kind != IMPORTED && !one->in_host);
	REQUIRE(has_module() || current_context(__func__) == one->context);
	/* A caller that could not enter a context could not prepare the memory either. */
	REQUIRE(one->prepared || one->kind != PLAIN || getenv("SIMULATED_GPU_FAIL"));
	if (failing || session->pins >= simulated_setting("SIMULATED_GPU_PINS", 1 << 20))
		return ENOMEM;
	*made = malloc(sizeof **made);
	**made = (struct pin){ session,     true, address, size, one->offset + (address - one->pages),
			       one->backing };
	session->pins++;
	simulated_hold("pin", 1);
	return 0;
}

int gdr_unpin_buffer(struct session *session, struct pin *pin)
{
	ALONE;
	REQUIRE(session->open && pin->session == session && pin->pinned && !pin->mapping);
	pin->pinned = false;
	session->pins--;
	simulated_hold("pin", -1);
	return STATUS;
}

int gdr_get_info_v2(struct session *session, struct pin *pin, struct info *info)
{
	ALONE;
	REQUIRE(session->open && pin->pinned);
	*info = (struct info){ pin->address, pin->size, GPU_PAGE, .mapped = pin->mapping != NULL };
	return STATUS;
}

int gdr_map(struct session *session, struct pin *pin, char **mapping, size_t size)
{
	ALONE;
	REQUIRE(session->open && pin->pinned && !pin->mapping);
	REQUIRE(pin->address % (has_module() ? GPU_PAGE : getpagesize()) == 0 && size == pin->size);
	if (!failing)
		*mapping = pin->mapping = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED,
					       simulated_memory_file(), pin->offset);
	return STATUS;
}

int gdr_unmap(struct session *session, struct pin *pin, char *mapping, size_t size)
{
	ALONE;
	REQUIRE(session->open && pin->pinned && mapping && mapping == pin->mapping && size == pin->size);
	REQUIRE(!pin->copies);
	munmap(mapping, size);
	pin->mapping = NULL;
	return STATUS;
}

/* The bytes move with the driver's lock released, so that a release can race with them. */
static int copy(const char *call, struct pin *pin, const char *mapped, void *to, const void *from,
		size_t size)
{
	bool failing = simulated_enter(call);
	REQUIRE(simulated_is_started() && pin->pinned && pin->mapping && is_alive(pin->backing));
	REQUIRE(mapped >= pin->mapping && size <= (size_t)(pin->mapping + pin->size - mapped));
	pin->copies++;
	simulated_leave(NULL);
	if (!failing)
		memcpy(to, from, size);
	pin->copies--;
	return STATUS;
}

int gdr_copy_to_mapping(struct pin *pin, char *to, const void *from, size_t size)
{
	return copy(__func__, pin, to, to, from, size);
}

int gdr_copy_from_mapping(struct pin *pin, void *to, const char *from, size_t size)
{
	return copy(__func__, pin, from, to, from, size);
}
