/* Buffers in the chosen kind of memory, their registrations, and the patterns that fill them. */
#include "harness.h"

#include <stdatomic.h>
#include <sys/uio.h>

enum { CHUNK = 16384 };

struct owned {
	void *data;
	struct fid_mr *mr;
	struct owned *next;
};

static void copy(void *to, const void *from, size_t size) { memcpy(to, from, size); }

static const struct memory host = { "host", FI_HMEM_SYSTEM, malloc, free, copy, copy };
static const struct memory *kinds[12] = { &host };
const struct memory *memory = &host;

void register_memory(const struct memory *kind)
{
	EACH(slot, kinds)
		if (!*slot) {
			*slot = kind;
			return;
		}
	FAIL("too many kinds of memory");
}

bool choose_memory(const char *name)
{
	EACH(slot, kinds)
		if (*slot && !strcmp((*slot)->name, name))
			return (memory = *slot);
	return false;
}

static void own(struct node *node, void *data, struct fid_mr *mr)
{
	struct owned *owned = malloc(sizeof *owned);
	CHECK(owned);
	*owned = (struct owned){ data, mr, node->owned };
	node->owned = owned;
}

static struct fid_mr *register_buffer(struct node *node, struct buffer buffer, uint64_t access)
{
	static atomic_ulong next_key = 0x1000;
	struct iovec range = { buffer.data, buffer.size ?: 1 };
	struct fi_mr_attr attr = { .mr_iov = &range,
				   .iov_count = 1,
				   .access = access,
				   .requested_key = next_key += 16,
				   .iface = memory->iface };
	struct fid_mr *mr;
	OK(fi_mr_regattr(node->domain, &attr, 0, &mr));
	own(node, NULL, mr);
	return mr;
}

struct buffer buffer_new(struct node *node, size_t size, unsigned seed)
{
	struct buffer buffer = { memory->allocate(size ?: 1), size };
	CHECK(buffer.data);
	own(node, buffer.data, NULL);
	fill_pattern(buffer.data, size, seed);
	if (memory->iface != FI_HMEM_SYSTEM && !memory->undescribed)
		buffer.desc =
			fi_mr_desc(register_buffer(node, buffer, FI_SEND | FI_RECV | FI_READ | FI_WRITE));
	return buffer;
}

struct window buffer_expose(struct node *node, struct buffer buffer, uint64_t access)
{
	struct fid_mr *mr = register_buffer(node, buffer, access);
	bool virtual = node->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
	return (struct window){ virtual ? (uintptr_t)buffer.data : 0, fi_mr_key(mr), mr };
}

void window_close(struct node *node, struct window window)
{
	OK(fi_close(&window.mr->fid));
	for (struct owned *owned = node->owned; owned; owned = owned->next)
		if (owned->mr == window.mr)
			owned->mr = NULL;
}

void buffer_release_all(struct node *node)
{
	for (struct owned *owned; (owned = node->owned); free(owned)) {
		node->owned = owned->next;
		if (owned->mr)
			OK(fi_close(&owned->mr->fid));
		if (owned->data)
			memory->release(owned->data);
	}
}

/* Makes up to CHUNK bytes of a pattern, a word at a time, and returns where in `words` they start. */
static const unsigned char *make_pattern(uint64_t *words, size_t size, unsigned seed, size_t offset)
{
	uint64_t step = seed ? 0x9e3779b97f4a7c15 : 0,
		 mask = (seed & 0xff) * 0x0101010101010101 + (seed >> 8);
	uint64_t word = (offset / 8 + 1) * step;
	for (size_t i = 0; i < size / 8 + 2; i++, word += step)
		words[i] = word ^ mask;
	return (unsigned char *)words + offset % 8;
}

void fill_pattern(void *data, size_t size, unsigned seed)
{
	uint64_t words[CHUNK / 8 + 2];
	for (size_t done = 0; done < size; done += CHUNK) {
		size_t part = size - done < CHUNK ? size - done : CHUNK;
		memory->store((char *)data + done, make_pattern(words, part, seed, done), part);
	}
}

size_t pattern_extent(const void *data, size_t size, unsigned seed, size_t offset)
{
	uint64_t words[CHUNK / 8 + 2];
	unsigned char got[CHUNK];
	for (size_t done = 0; done < size; done += CHUNK) {
		size_t part = size - done < CHUNK ? size - done : CHUNK, at = 0;
		const unsigned char *wanted = make_pattern(words, part, seed, offset + done);
		memory->load(got, (const char *)data + done, part);
		if (!memcmp(got, wanted, part))
			continue;
		while (got[at] == wanted[at])
			at++;
		return done + at;
	}
	return size;
}

void check_pattern(const char *file, int line, const void *data, size_t size, unsigned seed, size_t offset)
{
	size_t at = pattern_extent(data, size, seed, offset);
	if (at == size)
		return;
	uint64_t words[2];
	unsigned char got;
	memory->load(&got, (const char *)data + at, 1);
	fail_at(file, line, "byte %zu of %zu is %#x, where pattern %u has %#x", at, size, got, seed,
		*make_pattern(words, 1, seed, offset + at));
}
