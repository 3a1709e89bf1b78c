/* Work that the yardstick lacks, on its own footing. Prints nanoseconds per operation.
 *
 *   patterns PROVIDER WORK SIZE
 *
 * Built with -DWITH_UCX, it has only the first two.
 */
#define _GNU_SOURCE
#include <stdbool.h>

#ifndef WITH_UCX
#include <rdma/fi_domain.h>

/* The probe's queue gets a wait object if the work blocks. */
static enum fi_wait_obj wait_object;
#define fi_cq_open(domain, attr, ...) ((attr)->wait_obj = wait_object, fi_cq_open(domain, attr, __VA_ARGS__))
#endif

#define main yardstick_main
#include "yardstick/probe.c"
#undef main

static void send_filled(uint64_t value, uint64_t tag, size_t slot)
{
	fill(arena + slot * size, value);
	post_send(arena + slot * size, size, tag);
}

/* A producer sends as fast as it may, and its consumer has one receive at a time. */
static long one_by_one(void)
{
	enum { COUNT = 1000 };
	for (int i = 0; i < COUNT; i++) {
		leader ? send_filled(++sequence, TAG_DATA, 0) : post_recv(arena, size, TAG_DATA);
		drain();
		if (!leader)
			check_filled(arena, ++sequence);
	}
	(leader ? post_recv : post_send)(ack, 8, TAG_ACK);
	drain();
	return COUNT;
}

/* Both sides send six messages. Then each posts its receives, last first, and polls after each. */
static long late(void)
{
	enum { COUNT = 6 };
	sequence++;
	for (int i = 0; i < COUNT; i++)
		send_filled(sequence, TAG_FIRST_DEEP + i, COUNT + i);
	for (int i = COUNT; i--; progress())
		post_recv(arena + i * size, size, TAG_FIRST_DEEP + i);
	drain();
	for (int i = 0; i < COUNT; i++)
		check_filled(arena + i * size, sequence);
	return COUNT;
}

#ifndef WITH_UCX
/* The two sides take turns to `give` a payload, which the other is to `take` into its second slot. */
static long take_turns(void (*give)(void), void (*take)(void))
{
	enum { TURNS = 100 };
	for (int turn = 0; turn < TURNS; turn++) {
		sequence++;
		if (turn % 2 == leader) {
			fill(arena, sequence);
			give();
		} else {
			take();
			drain();
			check_filled(arena + size, sequence);
		}
	}
	drain();
	return TURNS;
}

static void write_with_data(void)
{
	void *context = size > info->tx_attr->inject_size ? next_context() : NULL;
	POST(context ? fi_writedata(ep, arena, size, desc, 1, peer, remote.addr + size, remote.key, context)
		     : fi_inject_writedata(ep, arena, size, 1, peer, remote.addr + size, remote.key));
}

static void expect_entry(void) { posted++; }
static long write_data(void) { return take_turns(write_with_data, expect_entry); }

static bool peek(void)
{
	struct fi_msg_tagged wanted = { .addr = FI_ADDR_UNSPEC, .tag = TAG_DATA, .context = contexts };
	struct fi_cq_tagged_entry entry;
	ssize_t read;
	POST(fi_trecvmsg(ep, &wanted, FI_PEEK | FI_COMPLETION));
	while ((read = fi_cq_read(cq, &entry, 1)) == -FI_EAGAIN)
		continue;
	if (read < 0)
		OK(fi_cq_readerr(cq, &(struct fi_cq_err_entry){ 0 }, 0));
	return read > 0;
}

static void send_first_slot(void) { post_send(arena, size, TAG_DATA); }

static void peek_and_receive(void)
{
	for (drain(); !peek();)
		progress();
	post_recv(arena + size, size, TAG_DATA);
}

static long peeking(void) { return take_turns(send_first_slot, peek_and_receive); }

static void block(void)
{
	struct fi_cq_tagged_entry entries[16];
	while (completed < posted) {
		ssize_t read = fi_cq_sread(cq, entries, 16, NULL, -1);
		if (read != -FI_EAGAIN) {
			OK(read);
			completed += read;
		}
	}
}

static void send_and_block(void) { send_first_slot(), block(); }
static void receive_and_block(void) { post_recv(arena + size, size, TAG_DATA), block(); }
static long blocking(void) { return take_turns(send_and_block, receive_and_block); }

/* One side starts a window of operations that each have a completion at both ends. */
static long complete_a_window(void (*give)(char *buf), void (*take)(char *buf))
{
	char *end = arena + window * size;
	sequence++;
	if (leader) {
		post_recv(ack, 8, TAG_ACK);
		drain();
		for (char *buf = arena; buf < end; buf += size)
			stamp(buf, size, sequence), give(buf);
		drain();
	} else {
		for (char *buf = arena; buf < end; buf += size)
			take(buf);
		post_send(ack, 8, TAG_ACK);
		drain();
		for (char *buf = arena; buf < end; buf += size)
			check_stamp(buf, size, sequence);
	}
	return window;
}

static void send_for_delivery(char *buf)
{
	struct fi_msg_tagged message = { &(struct iovec){ buf, size }, &desc, 1, peer, TAG_DATA };
	message.context = next_context();
	POST(fi_tsendmsg(ep, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE));
}

static void receive_into(char *buf) { post_recv(buf, size, TAG_DATA); }
static long delivered(void) { return complete_a_window(send_for_delivery, receive_into); }

static void write_and_notify(char *buf)
{
	void *context = next_context();
	POST(fi_writedata(ep, buf, size, desc, 1, peer, remote.addr + (buf - arena), remote.key, context));
}

static void expect_entry_for(char *buf) { expect_entry(); }
static long notified(void) { return complete_a_window(write_and_notify, expect_entry_for); }

static void add_a_window(void)
{
	for (size_t i = 0; i < window; i++) {
		void *context = next_context();
		POST(fi_atomic(ep, arena, size / 8, desc, peer, remote.addr, remote.key, FI_UINT64, FI_SUM,
			       context));
	}
	drain();
}

static long accumulate(void) { return one_sided(add_a_window, 1) * window; }
#endif

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		long (*round)(void);
		enum need need;
	} works[] = {
		{ "one-by-one", one_by_one, MESSAGES }, { "late", late, MESSAGES },
#ifndef WITH_UCX
		{ "write-data", write_data, RMA },      { "peek", peeking, MESSAGES },
		{ "delivered", delivered, MESSAGES },   { "notified", notified, RMA },
		{ "blocking", blocking, MESSAGES },     { "accumulate", accumulate, ATOMICS },
#endif
	};
	if (argc != 4 || (size = strtoul(argv[3], NULL, 0)) < 8 || size % 8)
		die("usage: patterns PROVIDER WORK SIZE (a multiple of 8)");
	for (size_t i = 0; i < sizeof works / sizeof *works; i++) {
		if (strcmp(argv[2], works[i].name))
			continue;
		size_t bytes = size * (window = MAX_WINDOW);
#ifndef WITH_UCX
		wait_object = works[i].round == blocking ? FI_WAIT_UNSPEC : FI_WAIT_NONE;
#endif
		start_pair();
		arena = touched_pages(bytes + 4096), ack = arena + bytes;
		open_endpoint(argv[1], works[i].need, bytes + 4096, 0);
		meet_peer(progress);
		double ns = time_rounds(works[i].round, progress);
		close_endpoint();
		return finish_pair(ns);
	}
	die("no work named %s", argv[2]);
}
