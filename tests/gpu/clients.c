/* The queries and calls of NVSHMEM and of the NCCL plugin, between two processes. */
#include "common.h"

#include <sys/socket.h>
#include <sys/uio.h>

struct client {
	struct fi_info *all, *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_cntr *counter;
	struct fid_ep *ep;
	struct fid_mr *mr;
	char *heap;
	struct window far;
	fi_addr_t peer;
	unsigned mine, theirs;
	struct process other;
};

enum { HEAP = 4 << 20, IN = 2 << 20, FLAG = 3 << 20 };

static void open_client(struct client *c, enum fi_cq_format format)
{
	OK(fi_fabric(c->info->fabric_attr, &c->fabric, NULL));
	OK(fi_domain(c->fabric, c->info, &c->domain, NULL));
	OK(fi_av_open(c->domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &c->av, NULL));
	OK(fi_cq_open(c->domain, &(struct fi_cq_attr){ .format = format }, &c->cq, NULL));
	OK(fi_endpoint(c->domain, c->info, &c->ep, NULL));
	OK(fi_ep_bind(c->ep, &c->av->fid, 0));
}

static void connect_client(struct client *c, size_t room_for_name)
{
	char name[128] = "";
	OK(fi_enable(c->ep));
	OK(fi_getname(&c->ep->fid, name, &room_for_name));
	tell(c->other, name, sizeof name);
	hear(c->other, name, sizeof name);
	CHECK_EQ(fi_av_insert(c->av, name, 1, &c->peer, 0, NULL), 1);

	c->mine = 1 + (getpid() < c->other.pid);
	c->theirs = 3 - c->mine;
	c->heap = memory->allocate(HEAP);
	fill_pattern(c->heap, HEAP, 0);
	fill_pattern(c->heap, LONG, c->mine);
	struct fi_mr_attr attr = { &(struct iovec){ c->heap, HEAP }, 1,
				   FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE,
				   .iface = FI_HMEM_CUDA };
	OK(fi_mr_regattr(c->domain, &attr, 0, &c->mr));
	bool virtual = c->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
	c->far = (struct window){ virtual ? (uintptr_t)c->heap : 0, fi_mr_key(c->mr) };
	tell(c->other, &c->far, sizeof c->far);
	hear(c->other, &c->far, sizeof c->far);
}

/* Always false, so that it can drive a wait. */
static bool drive(struct client *c)
{
	FAILS(fi_cq_read(c->cq, NULL, 0) ?: -FI_EAGAIN, FI_EAGAIN);
	return false;
}

static void barrier(struct client *c)
{
	char token = 0;
	tell(c->other, &token, 1);
	UNTIL(drive(c) || recv(c->other.channel, &token, 1, MSG_DONTWAIT) == 1);
}

static void close_client(struct client *c)
{
	struct fid *all[] = { &c->ep->fid, &c->mr->fid,     (struct fid *)c->counter, &c->cq->fid,
			      &c->av->fid, &c->domain->fid, &c->fabric->fid };
	barrier(c);
	EACH(object, all)
		OK(*object ? fi_close(*object) : 0);
	fi_freeinfo(c->all);
	memory->release(c->heap);
}

/* Its hints are on the stack and name no provider; FI_PROVIDER stands in for the user's choice of device. */
static void nvshmem(struct process other)
{
	struct client c = { .other = other };
	struct fid_nic nic = { 0 };
	struct fi_tx_attr tx = { .op_flags = FI_DELIVERY_COMPLETE };
	struct fi_domain_attr domain = { .threading = FI_THREAD_SAFE,
					 .av_type = FI_AV_TABLE,
					 .mr_mode = FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR |
						    FI_MR_HMEM };
	struct fi_info hints = { .caps = FI_RMA | FI_HMEM | FI_ATOMIC,
				 .tx_attr = &tx,
				 .rx_attr = &(struct fi_rx_attr){ 0 },
				 .ep_attr = &(struct fi_ep_attr){ FI_EP_RDM },
				 .domain_attr = &domain,
				 .fabric_attr = &(struct fi_fabric_attr){ 0 },
				 .nic = &nic };
	setenv("FI_PROVIDER", provider, 1);
	OK(fi_getinfo(FI_VERSION(1, 5), NULL, NULL, 0, &hints, &c.all));
	c.info = c.all;
	CHECK(c.info->nic && c.info->nic->device_attr->name && c.info->tx_attr->inject_size >= 16);
	CHECK(c.info->domain_attr->mr_mode & FI_MR_PROV_KEY);
	open_client(&c, FI_CQ_FORMAT_UNSPEC);
	OK(fi_cntr_open(c.domain, &(struct fi_cntr_attr){ FI_CNTR_EVENTS_COMP, FI_WAIT_UNSPEC }, &c.counter,
			NULL));
	OK(fi_ep_bind(c.ep, &c.cq->fid, FI_SELECTIVE_COMPLETION | FI_TRANSMIT | FI_RECV));
	OK(fi_ep_bind(c.ep, &c.counter->fid, FI_READ | FI_WRITE));
	connect_client(&c, 128);

	/* A put, a put of one value from the host, a signal, and a get of what was put. */
	void *desc = fi_mr_desc(c.mr);
	uint64_t value = c.mine, flags[2];
	struct fi_rma_iov far = { c.far.address + IN, LONG, c.far.key };
	struct fi_msg_rma rma = { &(struct iovec){ c.heap, LONG }, &desc, 1, c.peer, &far, 1 };
	POST(fi_writemsg(c.ep, &rma, 0));
	struct fi_rma_iov word = { c.far.address + FLAG, 8, c.far.key };
	POST(fi_writemsg(c.ep,
			 &(struct fi_msg_rma){ &(struct iovec){ &value, 8 }, NULL, 1, c.peer, &word, 1 },
			 FI_INJECT));
	struct fi_rma_ioc signal = { c.far.address + FLAG + 8, 1, c.far.key };
	struct fi_msg_atomic add = {
		&(struct fi_ioc){ &value, 1 }, NULL, 1, c.peer, &signal, 1, FI_UINT64, FI_SUM
	};
	POST(fi_atomicmsg(c.ep, &add, FI_INJECT));
	UNTIL(drive(&c) || fi_cntr_read(c.counter) == 3);
	rma.msg_iov = &(struct iovec){ c.heap + MIB, LONG };
	POST(fi_readmsg(c.ep, &rma, 0));
	POST(fi_fetch_atomicmsg(c.ep, &add, &(struct fi_ioc){ c.heap + FLAG + 16, 1 }, &desc, 1, 0));
	UNTIL(drive(&c) || fi_cntr_read(c.counter) == 5);
	barrier(&c);
	CHECK_PATTERN(c.heap + IN, LONG, c.theirs);
	CHECK_PATTERN(c.heap + MIB, LONG, c.mine);
	memory->load(flags, c.heap + FLAG, 16);
	CHECK(flags[0] == c.theirs && flags[1] == 2 * c.theirs);
	memory->load(flags, c.heap + FLAG + 16, 8);
	CHECK_EQ(flags[0], c.mine);
	close_client(&c);
}

static void open_plugin(struct client *c, uint64_t caps, enum fi_threading threading,
			enum fi_cq_format format)
{
	struct fi_info *hints = fi_allocinfo();
	hints->caps = caps | FI_HMEM | FI_LOCAL_COMM | FI_REMOTE_COMM;
	hints->mode = FI_CONTEXT | FI_CONTEXT2;
	hints->ep_attr->type = FI_EP_RDM;
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = caps & FI_TAGGED ? FI_ORDER_SAS : 0;
	hints->domain_attr->threading = threading;
	hints->domain_attr->cq_data_size = caps & FI_TAGGED ? 0 : 4;
	hints->domain_attr->mr_mode =
		FI_MR_LOCAL | FI_MR_HMEM | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->prov_name = strdup(provider);
	OK(fi_getinfo(FI_VERSION(1, 18), NULL, NULL, 0, hints, &c->all));
	fi_freeinfo(hints);
	c->info = c->all;
	open_client(c, format);
	OK(fi_ep_bind(c->ep, &c->cq->fid, FI_TRANSMIT | FI_RECV));
	int shared = fi_setopt(&c->ep->fid, FI_OPT_ENDPOINT, OPT_SHARED_MEMORY_PERMITTED, &(bool){ false },
			       sizeof(bool));
	CHECK(!shared || shared == -FI_EOPNOTSUPP || shared == -FI_ENOPROTOOPT);
	int api = fi_setopt(&c->ep->fid, FI_OPT_ENDPOINT, OPT_CUDA_API_PERMITTED, &(bool){ false },
			    sizeof(bool));
	if (api == -FI_EOPNOTSUPP && !cuda_symbol("simulated_calls"))
		skip("the plugin needs gdrcopy");
	OK(api);
	connect_client(c, 56);
}

/* Waits for `count` completions, and returns the queue data among them. */
static uint64_t reap(struct client *c, int count)
{
	uint64_t data = 0;
	for (ssize_t got; count--;) {
		struct fi_cq_tagged_entry entry = { 0 };
		UNTIL((got = fi_cq_read(c->cq, &entry, 1)) != -FI_EAGAIN);
		CHECK_EQ(got, 1);
		data |= entry.flags & FI_REMOTE_CQ_DATA ? entry.data : 0;
	}
	return data;
}

static void plugin_send_receive(struct process other)
{
	struct client c = { .other = other };
	struct fi_context2 contexts[2];
	uint64_t tag = 1ULL << 40, flushed = 0;
	open_plugin(&c, FI_MSG | FI_TAGGED | FI_RMA | FI_READ | FI_REMOTE_READ, FI_THREAD_SAFE,
		    FI_CQ_FORMAT_TAGGED);
	POST(fi_trecv(c.ep, c.heap + IN, LONG, fi_mr_desc(c.mr), FI_ADDR_UNSPEC, tag, 0, contexts));
	POST(fi_tsend(c.ep, c.heap, LONG, fi_mr_desc(c.mr), c.peer, tag, contexts + 1));
	reap(&c, 2);
	CHECK_PATTERN(c.heap + IN, LONG, c.theirs);
	/* Its flush is a short read from GPU memory into the host's. */
	POST(fi_read(c.ep, &flushed, 8, NULL, c.peer, c.far.address, c.far.key, contexts));
	reap(&c, 1);
	CHECK(flushed);
	close_client(&c);
}

static void plugin_rdma(struct process other)
{
	struct client c = { .other = other };
	struct fi_context2 context;
	open_plugin(&c, FI_MSG | FI_RMA, FI_THREAD_COMPLETION, FI_CQ_FORMAT_DATA);
	POST(fi_writedata(c.ep, c.heap, LONG, fi_mr_desc(c.mr), c.mine, c.peer, c.far.address + IN, c.far.key,
			  &context));
	CHECK_EQ(reap(&c, 2), c.theirs);
	CHECK_PATTERN(c.heap + IN, LONG, c.theirs);
	close_client(&c);
}

TEST(nvshmem) { in_two_processes(nvshmem); }

TEST_ON(nccl_plugin_send_receive, "selvedge,tcp,verbs;ofi_rxm") { in_two_processes(plugin_send_receive); }

TEST_ON(nccl_plugin_rdma, "selvedge,tcp,verbs;ofi_rxm") { in_two_processes(plugin_rdma); }
