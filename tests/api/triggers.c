/* Triggered operations and deferred work: fi_trigger(3). */
#include "support.h"

#include <rdma/fi_trigger.h>

#define TRIGGERED OPTIONS(.caps = RELIABLE_CAPS | FI_TRIGGER, .counters = true)

static int queue_work(struct node *node, struct fi_deferred_work *work)
{
	return fi_control(&node->domain->fid, FI_QUEUE_WORK, work);
}

TEST(triggers_fire_in_the_order_of_their_thresholds)
{
	struct pair p = pair_open(TRIGGERED);
	struct fid_cntr *gate = open_counter(p.a->domain, FI_WAIT_NONE, NULL);
	struct fi_triggered_context contexts[3];
	int thresholds[] = { 3, 1, 2 }, values[3] = { 0 }, in;
	for (int i = 0; i < 3; i++) {
		contexts[i] = (struct fi_triggered_context){ FI_TRIGGER_THRESHOLD,
							     { .threshold = { gate, thresholds[i] } } };
		struct fi_msg message = { &(struct iovec){ &values[i], sizeof in }, NULL, 1, PEER,
					  &contexts[i] };
		OK(fi_sendmsg(p.a->ep, &message, FI_TRIGGER));
	}
	CHECK_QUIET(p.a);
	memcpy(values, thresholds, sizeof values);
	OK(fi_cntr_add(gate, 3));
	for (int i = 0; i < 3; i++) {
		POST(fi_recv(p.b->ep, &in, sizeof in, NULL, FI_ADDR_UNSPEC, CTX(1)));
		await(p.b, CTX(1));
		CHECK_EQ(in, i + 1);
		await(p.a, &contexts[i]);
	}
	CLOSED(gate);
}

TEST(a_waiting_trigger_can_be_cancelled_or_closed_on)
{
	struct pair p = pair_open(TRIGGERED);
	struct fid_cntr *gate = open_counter(p.a->domain, FI_WAIT_NONE, NULL);
	struct fi_triggered_context contexts[2];
	char in[4];
	EACH(context, contexts) {
		*context =
			(struct fi_triggered_context){ FI_TRIGGER_THRESHOLD, { .threshold = { gate, 1 } } };
		OK(fi_sendmsg(p.a->ep, &(struct fi_msg){ .addr = PEER, .context = context }, FI_TRIGGER));
	}
	OK(fi_cancel(&p.a->ep->fid, &contexts[0]));
	await_error(p.a, &contexts[0], FI_ECANCELED);
	node_close_endpoint(p.a);
	POST(fi_recv(p.b->ep, in, 4, NULL, FI_ADDR_UNSPEC, CTX(1)));
	OK(fi_cntr_add(gate, 1));
	CHECK_QUIET(p.b);
	CLOSED(gate);
}

/* One counter runs a chain: receive, add what came to the peer's memory, then bump another counter. */
TEST(deferred_work_chains_without_completions)
{
	struct pair p = pair_open(TRIGGERED);
	struct fid_cntr *steps = open_counter(p.a->domain, FI_WAIT_NONE, NULL);
	struct fid_cntr *done = open_counter(p.a->domain, FI_WAIT_NONE, NULL);
	struct buffer target = buffer_new(p.b, 8, 0);
	struct window window = buffer_expose(p.b, target, FI_REMOTE_WRITE | FI_REMOTE_READ);
	uint64_t value = 0, old = 1;
	struct iovec part = { &value, 8 };
	struct fi_ioc operand = { &value, 1 }, result = { &old, 1 };
	struct fi_rma_ioc place = { window.address, 1, window.key };
	struct fi_op_tagged receive = { p.a->ep, { &part, NULL, 1, PEER, .tag = 7 } };
	struct fi_op_fetch_atomic add = { p.a->ep,
					  { &operand, NULL, 1, PEER, &place, 1, FI_UINT64, FI_SUM },
					  { &result, NULL, 1 } };
	struct fi_op_cntr finish = { done, 42 };
	struct fi_deferred_work work[] = {
		{ .threshold = 2, steps, NULL, FI_OP_CNTR_ADD, { .cntr = &finish } },
		{ .threshold = 1, steps, steps, FI_OP_FETCH_ATOMIC, { .fetch_atomic = &add } },
		{ .threshold = 0, steps, steps, FI_OP_TRECV, { .tagged = &receive } },
	};
	EACH(item, work)
		OK(queue_work(p.a, item));
	POST(fi_tinject(p.b->ep, &(uint64_t){ 1234 }, 8, PEER, 7));
	UNTIL(fi_cntr_read(done) == 42);
	CHECK(old == 0 && *(uint64_t *)target.data == 1234);
	CHECK_QUIET(p.a);
	CHECK_EQ(fi_cntr_read(p.a->received) + fi_cntr_read(p.a->reads), 0);
	CLOSED(steps);
	CLOSED(done);
}

TEST(deferred_work_can_report_be_cancelled_and_be_flushed)
{
	struct pair p = pair_open(TRIGGERED);
	struct fid_cntr *gate = open_counter(p.a->domain, FI_WAIT_NONE, NULL);
	struct fid *domain = &p.a->domain->fid;
	struct fi_op_msg sends[3];
	struct fi_deferred_work work[3];
	for (int i = 0; i < 3; i++) {
		sends[i] =
			(struct fi_op_msg){ p.a->ep, { .addr = PEER, .context = CTX(i + 1) }, FI_COMPLETION };
		work[i] = (struct fi_deferred_work){
			.threshold = i + 1, gate, NULL, FI_OP_SEND, { .msg = &sends[i] }
		};
		OK(queue_work(p.a, &work[i]));
	}
	OK(fi_control(domain, FI_CANCEL_WORK, &work[0]));
	FAILS(fi_control(domain, FI_CANCEL_WORK, &work[0]), FI_ENOENT);
	OK(fi_cntr_adderr(gate, 2));
	CHECK(await(p.a, ANY_CONTEXT).context == CTX(2));
	OK(fi_control(domain, FI_FLUSH_WORK, NULL));
	OK(fi_cntr_add(gate, 9));
	CHECK_QUIET(p.a);
	work[0].op_type = 99;
	FAILS(queue_work(p.a, &work[0]), FI_ENOSYS);
	CLOSED(gate);
}

static void post_trigger(struct node *node, struct fi_triggered_context *context, struct fid_cntr *gate)
{
	*context = (struct fi_triggered_context){ FI_TRIGGER_THRESHOLD, { .threshold = { gate, 1 } } };
	OK(fi_sendmsg(node->ep, &(struct fi_msg){ .addr = PEER, .context = context }, FI_TRIGGER));
}

TEST(closing_its_counter_fails_a_trigger)
{
	struct pair p = pair_open(TRIGGERED);
	struct fid_cntr *gate = open_counter(p.a->domain, FI_WAIT_NONE, NULL);
	struct fi_triggered_context context;
	post_trigger(p.a, &context, gate);
	CLOSED(gate);
	await_error(p.a, &context, FI_ECANCELED);
}

TEST_ON(cancelled_ones_leave_nothing, "shm")
{
	enum { CROWD = 50000 };
	static struct fi_triggered_context contexts[CROWD];
	struct pair p = pair_open(TRIGGERED);
	struct fid_cntr *gate = open_counter(p.a->domain, FI_WAIT_NONE, NULL);
	size_t before;
	for (int round = 0; round < 3; round++) {
		before = allocated_bytes();
		EACH(context, contexts)
			post_trigger(p.a, context, gate);
		for (int i = CROWD; i--;) {
			OK(fi_cancel(&p.a->ep->fid, &contexts[i]));
			await_error(p.a, &contexts[i], FI_ECANCELED);
		}
	}
	CHECK(allocated_bytes() < before + CROWD);
	CLOSED(gate);
}
