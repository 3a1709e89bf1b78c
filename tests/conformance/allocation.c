/* The steady path allocates nothing. This program replaces malloc and its kin with versions that count. */
#include "common.h"

#include <errno.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

static __thread size_t allocations;

void *malloc(size_t size) { return allocations++, __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return allocations++, __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { return allocations++, __libc_realloc(old, size); }

int posix_memalign(void **result, size_t alignment, size_t size)
{
	allocations++;
	return (*result = __libc_memalign(alignment, size)) ? 0 : ENOMEM;
}

static void window_of_messages(struct pair p, struct buffer out, struct buffer in)
{
	enum { WINDOW = 8 };
	for (int i = 0; i < WINDOW; i++)
		receive_tagged(p.b, part_of(in, 0, out.size), i, CTX(1));
	for (int i = WINDOW - 1; i >= 0; i--) {
		send_tagged(p.a, out, PEER, i, CTX(1));
		await(p.a, CTX(1));
		await(p.b, CTX(1));
	}
	POST(fi_recv(p.b->ep, in.data, 8, in.desc, FI_ADDR_UNSPEC, CTX(2)));
	POST(fi_inject(p.a->ep, "injected", 8, PEER));
	await(p.b, CTX(2));
}

TEST(none_in_steady_traffic)
{
	struct pair p = pair_open(OPTIONS(0));
	note("the count sees the library's calls");
	size_t before = allocations;
	fi_freeinfo(fi_allocinfo());
	CHECK(allocations > before);
	EACH(size, few_sizes) {
		note("%zu bytes", *size);
		struct buffer out = buffer_new(p.a, *size, 1), in = buffer_new(p.b, *size, 0);
		/* Pools grow at each new peak of what awaits an acknowledgement. A spell has several of
		 * those. */
		int spells = 0;
		do {
			before = allocations;
			for (int round = 0; round < (*size < KIB ? 200 : 50); round++)
				window_of_messages(p, out, in);
		} while (allocations > before && ++spells < 8);
		CHECK_EQ(allocations - before, 0);
	}
}
