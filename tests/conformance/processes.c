/* The same traffic between two processes, where no address of one means anything in the other. */
#include "common.h"

static void send_and_access(struct process other)
{
	struct node *node = node_open(OPTIONS(.mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY));
	introduce(node, other);
	unsigned mine = getpid() % 250 + 1, theirs = other.pid % 250 + 1;
	EACH(size, sizes) {
		note("%zu bytes", *size);
		struct buffer out = buffer_new(node, *size, mine), in = buffer_new(node, *size, 0);
		struct buffer exposed = buffer_new(node, *size, mine + 1);
		struct window w = buffer_expose(node, exposed, FI_REMOTE_READ | FI_REMOTE_WRITE);
		tell(other, &w, sizeof w);
		hear(other, &w, sizeof w);

		send_tagged(node, out, PEER, 1, CTX(1));
		receive_tagged(node, in, 1, CTX(2));
		await(node, CTX(1));
		CHECK_EQ(await(node, CTX(2)).len, *size);
		CHECK_PATTERN(in.data, *size, theirs);

		POST(fi_read(node->ep, in.data, *size, in.desc, PEER, w.address, w.key, CTX(3)));
		await(node, CTX(3));
		CHECK_PATTERN(in.data, *size, theirs + 1);
		POST(fi_writedata(node->ep, out.data, *size, out.desc, 5, PEER, w.address, w.key, CTX(4)));
		await(node, CTX(4));
		CHECK_EQ(await(node, NULL).data, 5);
		CHECK_PATTERN(exposed.data, *size, theirs);
	}
	meet(other);
}

TEST(messages_and_rma)
{
	struct process child = process_start(send_and_access);
	send_and_access(child);
	process_join(child);
}

enum { PARTING_WORDS = 300 };

static void inject_and_leave(struct process parent)
{
	struct node *node = node_open(OPTIONS(0));
	introduce(node, parent);
	for (int i = 0; i < PARTING_WORDS; i++)
		POST(fi_tinjectdata(node->ep, (char[64]){ 0 }, 64, i, PEER, 1));
}

/* MPICH has no flush in MPI_Finalize. */
TEST(closing_loses_no_injected_data)
{
	struct process child = process_start(inject_and_leave);
	struct node *node = node_open(OPTIONS(0));
	struct buffer in = buffer_new(node, 64, 0);
	introduce(node, child);
	process_join(child);
	for (int i = 0; i < PARTING_WORDS; i++) {
		receive_tagged(node, in, 1, CTX(1));
		CHECK_EQ(await(node, CTX(1)).data, i);
	}
}

static void inject_and_compute(struct process parent)
{
	struct node *node = node_open(OPTIONS(0));
	introduce(node, parent);
	for (int i = 0; i < 20; i++)
		POST(fi_tinject(node->ep, NULL, 0, PEER, i));
	node->paused = true;
	meet(parent);
}

TEST(injected_data_leaves_without_further_calls)
{
	struct process child = process_start(inject_and_compute);
	struct node *node = node_open(OPTIONS(0));
	introduce(node, child);
	for (int i = 0; i < 20; i++) {
		receive_tagged(node, (struct buffer){ 0 }, i, CTX(1));
		await(node, CTX(1));
	}
	meet(child);
	process_join(child);
}
