/* The query and calls of NVSHMEM 3.4, with its hints for verbs and for cxi, between two processes.
 *
 * EXPECTED_ADAPTERS lists the adapters that `selvedge` must offer it, as in "cxi0,cxi1".
 */
#include "client.h"

struct flavour {
	uint64_t caps;
	int mr_mode;
	uint64_t op_flags, queue_sides;
	size_t queue_size;
};

static const struct flavour verbs = { 0, FI_MR_VIRT_ADDR, 0, FI_TRANSMIT | FI_RECV, 0 },
			    cxi = { FI_FENCE, FI_MR_ENDPOINT, FI_TRANSMIT_COMPLETE, FI_TRANSMIT, 16 };
static const struct flavour *flavour;

/* Its hints are on the stack, and name no provider. */
static struct fi_info *query(void)
{
	struct fi_domain_attr domain = { .threading = FI_THREAD_COMPLETION,
					 .mr_mode = FI_MR_ALLOCATED | FI_MR_PROV_KEY | flavour->mr_mode };
	struct fid_nic nic = { 0 };
	struct fi_info *all, hints = { .caps = FI_RMA | FI_HMEM | FI_ATOMIC | flavour->caps,
				       .tx_attr = &(struct fi_tx_attr){ 0 },
				       .rx_attr = &(struct fi_rx_attr){ 0 },
				       .ep_attr = &(struct fi_ep_attr){ FI_EP_RDM },
				       .domain_attr = &domain,
				       .fabric_attr = &(struct fi_fabric_attr){ 0 },
				       .nic = &nic };
	if (!on_provider("selvedge"))
		setenv("FI_PROVIDER", provider, 1);
	OK(fi_getinfo(FI_VERSION(1, 5), NULL, NULL, 0, &hints, &all));
	return all;
}

/* It skips some entries, and takes the first for each adapter. Here the two processes choose differently. */
static struct fi_info *choose(struct fi_info *all, bool is_second)
{
	const char *expected = on_provider("selvedge") ? getenv("EXPECTED_ADAPTERS") : NULL;
	struct fi_info *chosen = NULL;
	char names[1000] = "";
	for (struct fi_info *one = all; one; one = one->next) {
		if (!one->nic || one->tx_attr->inject_size < 16 ||
		    !(one->domain_attr->mr_mode & FI_MR_PROV_KEY) ||
		    strstr(names, one->nic->device_attr->name))
			continue;
		snprintf(names + strlen(names), sizeof names - strlen(names), ",%s",
			 one->nic->device_attr->name);
		chosen = !chosen || (expected && is_second) ? one : chosen;
	}
	note("the adapters are %s", names + 1);
	CHECK(chosen && !strcmp(chosen->fabric_attr->prov_name, provider));
	CHECK(!expected || !strcmp(names + 1, expected));
	return chosen;
}

static void start(struct client *c)
{
	c->all = query();
	c->info = choose(c->all, getpid() > c->other.pid);
	open_domain(c);
	/* The endpoint's entry no longer has FI_HMEM or FI_FENCE. */
	c->info->caps = FI_RMA | FI_ATOMIC;
	c->info->ep_attr->tx_ctx_cnt = 0;
	c->info->tx_attr->op_flags = flavour->op_flags;
	open_endpoint(c, &(struct fi_cq_attr){ .size = flavour->queue_size });
	OK(fi_cntr_open(c->domain, &(struct fi_cntr_attr){ FI_CNTR_EVENTS_COMP, FI_WAIT_UNSPEC }, &c->counter,
			NULL));
	OK(fi_ep_bind(c->ep, &c->cq->fid, FI_SELECTIVE_COMPLETION | flavour->queue_sides));
	OK(fi_ep_bind(c->ep, &c->counter->fid, FI_READ | FI_WRITE | FI_SEND));
	connect_client(c, 128, 0);
}

static void quiet(struct client *c, uint64_t submitted)
{
	UNTIL(drive(c) || fi_cntr_read(c->counter) == submitted);
	CHECK_EQ(fi_cntr_readerr(c->counter), 0);
}

static uint64_t word_at(struct client *c, int index)
{
	uint64_t word;
	memory->load(&word, c->heap + FLAG + 8 * index, 8);
	return word;
}

/* Operands are on the stack, and results go to the heap. */
static void atomics(struct client *c)
{
	void *desc = fi_mr_desc(c->mr);
	uint64_t value = c->mine, expected = 2 * c->mine;
	struct fi_rma_ioc far = { c->far.address + FLAG + 8, 1, c->far.key };
	struct fi_msg_atomic message = {
		&(struct fi_ioc){ &value, 1 }, NULL, 1, c->peer, &far, 1, FI_UINT64, FI_SUM
	};
	struct fi_ioc results[] = { { c->heap + FLAG + 16, 1 },
				    { c->heap + FLAG + 24, 1 },
				    { c->heap + FLAG + 32, 1 } };
	uint64_t done = fi_cntr_read(c->counter);
	POST(fi_atomicmsg(c->ep, &message, FI_INJECT));
	quiet(c, done + 1);
	POST(fi_fetch_atomicmsg(c->ep, &message, &results[0], &desc, 1, FI_INJECT));
	quiet(c, done + 2);
	message.op = FI_CSWAP, value = 77;
	POST(fi_compare_atomicmsg(c->ep, &message, &(struct fi_ioc){ &expected, 1 }, NULL, 1, &results[1],
				  &desc, 1, FI_INJECT));
	quiet(c, done + 3);
	/* A plain fetch has no operand at all. */
	message.op = FI_ATOMIC_READ, message.msg_iov = NULL, message.iov_count = 0;
	POST(fi_fetch_atomicmsg(c->ep, &message, &results[2], &desc, 1, FI_INJECT));
	quiet(c, done + 4);
	CHECK(word_at(c, 2) == c->mine && word_at(c, 3) == 2 * c->mine && word_at(c, 4) == 77);
}

static void run(struct process other)
{
	struct client c = { .other = other };
	start(&c);

	/* A put, a put of one value from the host, and a get of what was put. */
	void *desc = fi_mr_desc(c.mr);
	uint64_t value = c.mine;
	POST(fi_write(c.ep, c.heap, LONG, desc, c.peer, c.far.address + IN, c.far.key, NULL));
	struct fi_rma_iov word = { c.far.address + FLAG, 8, c.far.key };
	struct fi_msg_rma rma = { &(struct iovec){ &value, 8 }, NULL, 1, c.peer, &word, 1 };
	POST(fi_writemsg(c.ep, &rma, FI_INJECT));
	quiet(&c, 2);
	/* Its check that writes have landed is a short read. */
	rma.msg_iov = &(struct iovec){ c.heap + FLAG + 40, 8 }, rma.desc = &desc;
	POST(fi_readmsg(c.ep, &rma, FI_DELIVERY_COMPLETE | flavour->caps));
	quiet(&c, 3);
	POST(fi_read(c.ep, c.heap + MIB, LONG, desc, c.peer, c.far.address + IN, c.far.key, NULL));
	quiet(&c, 4);
	atomics(&c);
	barrier(&c);
	CHECK_PATTERN(c.heap + IN, LONG, c.theirs);
	CHECK_PATTERN(c.heap + MIB, LONG, c.mine);
	CHECK(word_at(&c, 0) == c.theirs && word_at(&c, 1) == 77 && word_at(&c, 5) == c.mine);
	/* The stand-in for cxi counts the openings of each adapter as calls. */
	if (!strncmp(c.info->domain_attr->name, "cxi", 3))
		CHECK(driver_calls(c.info->domain_attr->name) == 1 && driver_calls("fi_mr_regattr"));
	close_client(&c);
}

TEST(verbs_hints)
{
	flavour = &verbs;
	in_two_processes(run);
}

TEST(cxi_hints)
{
	flavour = &cxi;
	in_two_processes(run);
}
