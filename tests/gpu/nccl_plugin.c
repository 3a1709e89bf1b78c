/* The queries and calls of the NCCL plugin, between two processes. */
#include "client.h"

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
	open_domain(c);
	open_endpoint(c, &(struct fi_cq_attr){ .format = format });
	OK(fi_ep_bind(c->ep, &c->cq->fid, FI_TRANSMIT | FI_RECV));
	int shared = fi_setopt(&c->ep->fid, FI_OPT_ENDPOINT, OPT_SHARED_MEMORY_PERMITTED, &(bool){ false },
			       sizeof(bool));
	CHECK(!shared || shared == -FI_EOPNOTSUPP || shared == -FI_ENOPROTOOPT);
	int api = fi_setopt(&c->ep->fid, FI_OPT_ENDPOINT, OPT_CUDA_API_PERMITTED, &(bool){ false },
			    sizeof(bool));
	if (api == -FI_EOPNOTSUPP && !is_simulated())
		skip("the plugin needs gdrcopy");
	OK(api);
	connect_client(c, 56, FI_SEND | FI_RECV);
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
	open_plugin(&c, FI_MSG | FI_TAGGED | FI_RMA | FI_READ, FI_THREAD_SAFE, FI_CQ_FORMAT_TAGGED);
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

/* It registers whole host pages, which may reach past either end of an allocation. */
TEST_ON(regions_are_rounded_out_to_pages, "selvedge,tcp,verbs;ofi_rxm")
{
	static const size_t sizes[] = { SHORT, LONG };
	size_t page = getpagesize();
	struct pair p = pair_open(OPTIONS(0));
	EACH(size, sizes) {
		struct buffer in = buffer_new(p.b, *size, 0), out = { memory->allocate(*size), *size };
		uintptr_t start = (uintptr_t)out.data & -page,
			  end = ((uintptr_t)out.data + *size + page - 1) & -page;
		struct fi_mr_attr attributes = { &(struct iovec){ (void *)start, end - start }, 1,
						 FI_SEND | FI_REMOTE_READ, .requested_key = 99,
						 .iface = FI_HMEM_CUDA };
		struct fid_mr *mr;
		OK(fi_mr_regattr(p.a->domain, &attributes, 0, &mr));
		out.desc = fi_mr_desc(mr);
		exchange(p, out, in, 1);
		fill_pattern(out.data, *size, 2);
		uint64_t base = p.a->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? 0 : start;
		POST(fi_read(p.b->ep, in.data, *size, in.desc, PEER, (uintptr_t)out.data - base,
			     fi_mr_key(mr), CTX(1)));
		await(p.b, CTX(1));
		CHECK_PATTERN(in.data, *size, 2);
		OK(fi_close(&mr->fid));
		memory->release(out.data);
	}
}

TEST_ON(send_receive, "selvedge,tcp,verbs;ofi_rxm") { in_two_processes(plugin_send_receive); }

TEST_ON(rdma, "selvedge,tcp,verbs;ofi_rxm") { in_two_processes(plugin_rdma); }
