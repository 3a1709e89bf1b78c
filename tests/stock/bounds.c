/* A stock peer needs no credit, and its bytes are unchecked. */
#include "pair.h"

#include <errno.h>
#include <netinet/in.h>
#include <sys/socket.h>

TEST(a_message_too_long_to_hold_waits_for_its_receive)
{
	struct mixed m = mixed_open();
	struct buffer out = buffer_new(m.stock, 96 * MIB, 3), in = buffer_new(m.ours, out.size, 0);
	const size_t rooms[] = { out.size, 1000, 0 };
	pass_message(m.stock, PEER, m.ours, PEER);
	EACH(room, rooms) {
		note("a receive of %zu bytes", *room);
		size_t before = resident_bytes();
		POST(send_with(m.stock, PEER, out, 1, CTX(1), FI_DELIVERY_COMPLETE));
		POST(send_with(m.stock, PEER, (struct buffer){ out.data, 10 }, 2, CTX(2), 0));
		struct fi_msg_tagged peek = { .addr = PEER, .tag = 1, .context = CTX(3) };
		struct completion found;
		UNTIL((OK(fi_trecvmsg(m.ours->ep, &peek, FI_PEEK | FI_COMPLETION)),
		       !(found = await_outcome(m.ours, CTX(3))).err));
		CHECK_EQ(found.len, out.size);
		/* The other way stays open. */
		POST(fi_tsend(m.ours->ep, NULL, 0, NULL, PEER, 7, CTX(7)));
		await(m.ours, CTX(7));
		CHECK_QUIET(m.stock);
		CHECK(resident_bytes() < before + 16 * MIB);
		POST(fi_trecv(m.ours->ep, in.data, *room, NULL, PEER, 1, 0, CTX(4)));
		await_error(m.ours, CTX(4), *room < out.size ? FI_ETRUNC : 0);
		CHECK_PATTERN(in.data, *room, 3);
		POST(fi_trecv(m.ours->ep, in.data, 10, NULL, PEER, 2, 0, CTX(5)));
		CHECK_EQ(await(m.ours, CTX(5)).len, 10);
		await(m.stock, CTX(1));
		await(m.stock, CTX(2));
	}
}

TEST(a_flood_stops_at_the_ceiling_costs_no_cpu_and_loses_nothing)
{
	enum { MESSAGES = 3000 };
	struct node *ours = node_open(OPTIONS(.wait = FI_WAIT_UNSPEC));
	struct mixed m = introduce_pair(ours, node_open(STOCK()));
	struct buffer out = buffer_new(m.stock, 64 * KIB, 3), in = buffer_new(m.ours, out.size, 0);
	pass_message(m.stock, PEER, m.ours, PEER);
	size_t before = resident_bytes();
	for (int i = 0; i < MESSAGES; i++)
		POST(send_with(m.stock, PEER, out, i, CTX(1), 0));
	UNTIL(backlog_size(m.stock) >= 80 * MIB / out.size - 20);
	progress_for(0.2);
	CHECK(backlog_size(m.stock) < MESSAGES);
	CHECK(resident_bytes() < before + 150 * MIB);
	double spent = cpu_seconds();
	FAILS(fi_cq_sread(m.ours->cq, &(struct fi_cq_tagged_entry){ 0 }, 1, NULL, 500), FI_EAGAIN);
	CHECK(cpu_seconds() - spent < 0.25);
	for (int i = 0; i < MESSAGES; i++) {
		POST(fi_trecv(m.ours->ep, in.data, in.size, NULL, PEER, 0, ~0ull, CTX(2)));
		CHECK_EQ(await(m.ours, CTX(2)).tag, i);
		CHECK_PATTERN_AT(in.data + in.size - 64, 64, 3, in.size - 64);
	}
}

TEST(replies_go_whole_and_in_order_however_many_are_asked_for)
{
	enum { READS = 3000, LONG = 7 << 20 };
	struct mixed m = mixed_open();
	struct buffer source = buffer_new(m.ours, 2 * LONG, 3), in = buffer_new(m.stock, source.size, 0);
	struct buffer words = buffer_new(m.stock, 8 * READS, 0), note = buffer_new(m.ours, 100, 1);
	struct window window = buffer_expose(m.ours, source, FI_REMOTE_READ);
	pass_message(m.stock, PEER, m.ours, PEER);
	m.stock->paused = true;
	struct fi_rma_iov halves[] = { { window.address + LONG, LONG, window.key },
				       { window.address, LONG, window.key } };
	struct fi_msg_rma read = { .msg_iov = &(struct iovec){ in.data, in.size },
				   .iov_count = 1,
				   .addr = PEER,
				   .rma_iov = halves,
				   .rma_iov_count = 2,
				   .context = CTX(1) };
	OK(fi_readmsg(m.stock->ep, &read, FI_COMPLETION));
	for (int i = 0; i < READS; i++)
		OK(fi_read(m.stock->ep, words.data + 8 * i, 8, NULL, PEER, window.address + 8 * i, window.key,
			   CTX(2)));
	progress_for(0.05);
	POST(send_with(m.ours, PEER, note, 1, CTX(3), FI_DELIVERY_COMPLETE));
	m.stock->paused = false;
	await(m.stock, CTX(1));
	for (int i = 0; i < READS; i++)
		await(m.stock, CTX(2));
	await(m.ours, CTX(3));
	CHECK_PATTERN_AT(in.data, LONG, 3, LONG);
	CHECK_PATTERN(in.data + LONG, LONG, 3);
	CHECK_PATTERN(words.data, words.size, 3);
}

TEST(a_bad_key_fails_either_way_changes_nothing_and_the_pair_goes_on)
{
	struct mixed m = mixed_open();
	const struct pair ways[] = { { m.stock, m.ours }, { m.ours, m.stock } };
	EACH(way, ways) {
		struct buffer out = buffer_new(way->a, 100, 1), target = buffer_new(way->b, 100, 2);
		struct window window = buffer_expose(way->b, target, FI_REMOTE_READ);
		struct fi_msg_rma write = { .msg_iov = &(struct iovec){ out.data, 100 },
					    .iov_count = 1,
					    .addr = PEER,
					    .rma_iov =
						    &(struct fi_rma_iov){ window.address, 100, window.key },
					    .rma_iov_count = 1,
					    .context = CTX(1) };
		POST(fi_writemsg(way->a->ep, &write, FI_COMPLETION | FI_DELIVERY_COMPLETE));
		await_error(way->a, CTX(1), ANY_ERROR);
		POST(fi_read(way->a->ep, out.data, 100, NULL, PEER, window.address + 1, window.key, CTX(2)));
		await_error(way->a, CTX(2), ANY_ERROR);
		CHECK_PATTERN(target.data, 100, 2);
		pass_message(way->a, PEER, way->b, PEER);
	}
}

static bool has_hung_up(int caller)
{
	char bytes[64];
	ssize_t got = recv(caller, bytes, sizeof bytes, MSG_DONTWAIT);
	return !got || (got < 0 && errno != EAGAIN);
}

TEST(a_bad_frame_ends_only_its_connection)
{
	/* The version, operation, flags, detail, spans and header size; then the size of the frame. */
	const struct {
		uint8_t start[8];
		uint64_t size, rest[15];
	} frames[] = {
		{ { 4, 0, 0, 0, 0, 0, 16 }, 16 },           /* another version */
		{ { 3, 9, 0, 0, 0, 0, 16 }, 16 },           /* no such operation */
		{ { 3, 5, 0, 0, 0, 0, 32 }, 32 },           /* a rendezvous, which was not agreed */
		{ { 3, 0, 0, 0, 0, 0, 255 }, 255 },         /* too long a header */
		{ { 3, 0, 0, 0, 0, 0, 8 }, 8 },             /* too short a header */
		{ { 3, 0, 0, 0, 0, 0, 16 }, 15 },           /* a frame shorter than its header */
		{ { 3, 1, 1, 0, 0, 0, 24 }, 24 },           /* no room for the tag */
		{ { 3, 0, 0, 0, 0, 0, 16 }, ~0ull },        /* too long a message */
		{ { 3, 0, 0, 0, 2, 0, 16 }, 16 },           /* an acknowledgement of nothing */
		{ { 3, 3, 0, 0, 0, 0, 16 }, 24 },           /* a reply to nothing */
		{ { 3, 2, 0, 0, 0, 200, 120 }, 120 },       /* too many spans */
		{ { 3, 4, 0, 0, 0, 1, 40 }, 48, { 0, 9 } }, /* a write that is not as long as its span */
	};
	const uint8_t greeting[40] = { 3, 0, 0, 8, [24] = 1, [35] = 1, [39] = 1 };
	struct mixed m = mixed_open();
	EACH(frame, frames) {
		note("frame %td", frame - frames);
		int caller = OK(socket(AF_INET, SOCK_STREAM, 0));
		OK(connect(caller, (void *)node_name(m.ours).bytes, sizeof(struct sockaddr_in)));
		CHECK_EQ(send(caller, greeting, sizeof greeting, 0), sizeof greeting);
		uint8_t answer[40];
		CHECK_EQ(recv(caller, answer, sizeof answer, MSG_WAITALL), sizeof answer);
		CHECK_EQ(answer[1], 1);
		CHECK_EQ(send(caller, frame, sizeof *frame, 0), sizeof *frame);
		UNTIL(has_hung_up(caller));
		close(caller);
		pass_message(m.stock, PEER, m.ours, PEER);
	}
}
