/* Starting and cancelling one operation, beside a crowd of others that wait. */
#include "harness.h"

#include <rdma/fi_collective.h>
#include <rdma/fi_trigger.h>

enum { BATCHES = 10, CROWD = 5000 };

void batch(void (*operation)(void));

static struct pair p;
static struct fid_cntr *gate;
static fi_addr_t group;
static struct fi_triggered_context contexts[CROWD + 1];
static void (*start)(struct fi_triggered_context *);

static void start_trigger(struct fi_triggered_context *context)
{
	*context = (struct fi_triggered_context){ FI_TRIGGER_THRESHOLD, { .threshold = { gate, 1 } } };
	OK(fi_sendmsg(p.a->ep, &(struct fi_msg){ .addr = PEER, .context = context }, FI_TRIGGER));
}

static void start_broadcast(struct fi_triggered_context *context)
{
	static char byte;
	OK(fi_broadcast(p.a->ep, &byte, 1, NULL, group, PEER, FI_UINT8, 0, context));
}

static void start_and_cancel(void)
{
	start(&contexts[CROWD]);
	OK(fi_cancel(&p.a->ep->fid, &contexts[CROWD]));
	CHECK_EQ(fi_cq_readerr(p.a->cq, &(struct fi_cq_err_entry){ 0 }, 0), 1);
}

static void count(void (*starter)(struct fi_triggered_context *))
{
	start = starter;
	pair_connect(p);
	for (int i = 0; i < CROWD; i++)
		start(&contexts[i]);
	for (int i = 0; i < BATCHES; i++, progress_for(0.001))
		batch(start_and_cancel);
	node_close_endpoint(p.a);
}

TEST(trigger_in_a_crowd)
{
	p = pair_open(OPTIONS(.caps = FI_MSG | FI_TRIGGER));
	OK(fi_cntr_open(p.a->domain, &(struct fi_cntr_attr){ 0 }, &gate, NULL));
	count(start_trigger);
	OK(fi_close(&gate->fid));
}

TEST(collective_in_a_crowd)
{
	struct fi_av_set_attr both = { .count = 2, .start_addr = PEER, .end_addr = SELF, .stride = 1 };
	struct fid_av_set *set;
	p = pair_open(OPTIONS(.caps = FI_MSG | FI_COLLECTIVE));
	OK(fi_av_set(p.a->av, &both, &set, NULL));
	OK(fi_av_set_addr(set, &group));
	count(start_broadcast);
	OK(fi_close(&set->fid));
}
