/* What a receiver holds is bounded, and what a peer cost comes back when it leaves. */
#include "common.h"

#include <malloc.h>

enum { MILLION = 1000000, MOST_MESSAGES = 20 * MILLION };
#define EARLY (1ull << 40)
/* The figure in docs/guarantees.md, with room for the allocator. */
#define CEILING (320 * MIB)

/* Sends until the receiver has plainly stopped giving credit, though it goes on answering reads. */
static void flood(struct process parent)
{
	static char out[MIB];
	struct node *node = node_open(OPTIONS(.selective = true));
	struct window w;
	uint64_t word, sent = 0;
	fill_pattern(out, MIB, SEED);
	introduce(node, parent);
	hear(parent, &w, sizeof w);
	POST(try_send(node, PEER, out, MIB, EARLY, CTX(1), FI_COMPLETION));
	for (int refusals = 0; refusals < 20;) {
		CHECK(sent < MOST_MESSAGES);
		ssize_t result = try_send(node, PEER, out, 8, sent, NULL, 0);
		if (!result) {
			sent++, refusals = 0;
			continue;
		}
		FAILS(result, FI_EAGAIN);
		struct fi_msg_rma read = { &(struct iovec){ &word, 8 },
					   NULL,
					   1,
					   PEER,
					   &(struct fi_rma_iov){ w.address, 8, w.key },
					   1,
					   CTX(2) };
		POST(fi_readmsg(node->ep, &read, FI_COMPLETION));
		await(node, CTX(2));
		refusals++;
	}
	tell(parent, &sent, sizeof sent);
	await(node, CTX(1));
	POST(try_send(node, PEER, out, 8, sent, NULL, 0));
	meet(parent);
}

TEST(flood_of_small_messages_levels_off)
{
	const size_t size = 8;
	patience *= 3;
	struct process child = process_start(flood);
	struct node *node = node_open(OPTIONS(0));
	struct buffer in = buffer_new(node, MIB, 0);
	struct window w = buffer_expose(node, in, FI_REMOTE_READ);
	uint64_t held;
	introduce(node, child);
	size_t before = resident_bytes();
	tell(child, &w, sizeof w);
	hear(child, &held, sizeof held);
	size_t cost = resident_bytes() - before;
	note("%lu messages in %zu MiB", held, cost / MIB);
	CHECK(cost < CEILING && cost < held * (size + 200) + 16 * MIB);
	CHECK(held >= MILLION);

	POST(fi_trecv(node->ep, in.data, MIB, NULL, PEER, EARLY, 0, CTX(1)));
	await(node, CTX(1));
	CHECK_PATTERN(in.data, MIB, SEED);
	/* The last one was refused at first. */
	for (uint64_t i = 0; i <= held; i++) {
		POST(fi_trecv(node->ep, in.data, size, NULL, FI_ADDR_UNSPEC, 0, ~0ull, CTX(1)));
		CHECK_EQ(await(node, CTX(1)).tag, i);
	}
	CHECK_PATTERN(in.data, size, SEED);
	meet(child);
	process_join(child);
}

static void send_640_mebibytes(struct process parent)
{
	static char out[16 * KIB];
	struct node *node = node_open(OPTIONS(.selective = true));
	fill_pattern(out, sizeof out, SEED);
	introduce(node, parent);
	for (int i = 0; i < 1 << 16; i++)
		POST(try_send(node, PEER, out, sizeof out >> i % 2 * 2, i, NULL, 0));
	meet(parent);
	meet(parent);
}

TEST(large_unexpected_messages_wait_at_the_sender)
{
	struct process child = process_start(send_640_mebibytes);
	struct node *node = node_open(OPTIONS(0));
	struct buffer in = buffer_new(node, 16 * KIB, 0);
	size_t before = resident_bytes();
	introduce(node, child);
	meet(child);
	for (int i = (1 << 16) - 1; i >= 0; i -= i > 100 ? 97 : 1) {
		POST(fi_trecv(node->ep, in.data, in.size, NULL, PEER, i, 0, CTX(1)));
		CHECK_PATTERN(in.data, await(node, CTX(1)).len, SEED);
	}
	note("%zu MiB", (resident_bytes() - before) / MIB);
	CHECK(resident_bytes() - before < CEILING / 2);
	process_kill(child);
}

enum { CLIENTS = 10000, WARM_UP = 200, STRETCH = 1000 };
static struct name server_name;

static void come_and_go(struct process parent)
{
	for (int i = 0; i < WARM_UP + CLIENTS; i++) {
		if (i == WARM_UP)
			meet(parent), meet(parent);
		struct node *node = node_open(OPTIONS(0));
		struct name name = node_name(node);
		POST(try_send(node, node_insert(node, server_name), &name, sizeof name, SINK, CTX(1),
			      FI_TRANSMIT_COMPLETE));
		await(node, CTX(1));
		node_close(node);
	}
}

static size_t heap_bytes(void) { return mallinfo2().uordblks + mallinfo2().hblkhd; }

TEST_ON(ten_thousand_clients_leave_nothing, "selvedge,tcp")
{
	/* So many closed connections would use up the host's ports for a minute. */
	NEED_PRIVATE_NETWORK();
	struct node *node = node_open(OPTIONS(0));
	server_name = node_name(node);
	struct process child = process_start(come_and_go);
	int descriptors = open_descriptors(), mappings = mappings_named("/memfd:");
	size_t heap = 0, resident = 0, last_heap = 0;
	/* A leak shows in every stretch. Tables grow only when more clients overlap than before, and malloc's
	 * cache of free chunks, which it counts as in use, only until that is full. */
	int level_stretches = 0;
	for (int i = 0; i < WARM_UP + CLIENTS; i++) {
		if (i == WARM_UP) {
			meet(child);
			heap = last_heap = heap_bytes(), resident = resident_bytes();
			meet(child);
		} else if (i > WARM_UP && (i - WARM_UP) % STRETCH == 0) {
			level_stretches += heap_bytes() < last_heap + 12 * STRETCH;
			last_heap = heap_bytes();
		}
		struct name name;
		POST(fi_trecv(node->ep, &name, sizeof name, NULL, FI_ADDR_UNSPEC, SINK, 0, CTX(1)));
		await(node, CTX(1));
		if (i % 2) {
			fi_addr_t address = node_insert(node, name);
			OK(fi_av_remove(node->av, &address, 1, 0));
		}
	}
	process_join(child);
	/* The first peer brings a few things into being that the endpoint then keeps. */
	UNTIL(open_descriptors() <= descriptors + 4 && mappings_named("/memfd:") <= mappings + 1);
	note("the heap grew by %zd and the resident set by %zd", heap_bytes() - heap,
	     resident_bytes() - resident);
	/* TCP keeps up to 16 buffers of 64 KiB, as many as it has once needed together. */
	size_t spares = on_provider("tcp") ? MIB : 0;
	CHECK(level_stretches >= 2);
	CHECK(heap_bytes() < heap + spares + 512 * KIB && resident_bytes() < resident + 2 * MIB);
}
