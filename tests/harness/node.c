/* Opens endpoints, drives them, and keeps their completions until a case asks for them. */
#include "harness.h"

#include <sched.h>

static __thread struct node *nodes;
static _Atomic int opened_count;

struct fi_info *hints_for(struct options options)
{
	struct fi_info *hints = fi_allocinfo();
	CHECK(hints);
	hints->caps = options.caps ?: FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV;
	hints->ep_attr->type = FI_EP_RDM;
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS | options.order;
	hints->domain_attr->threading = options.threading ?: FI_THREAD_DOMAIN;
	hints->domain_attr->data_progress = options.progress ?: FI_PROGRESS_MANUAL;
	hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
	hints->domain_attr->mr_mode = options.mr_mode ?: default_mr_mode;
	hints->fabric_attr->prov_name = strdup(options.provider ?: provider);
	if (memory->iface != FI_HMEM_SYSTEM) {
		hints->caps |= FI_HMEM;
		hints->domain_attr->mr_mode |= FI_MR_HMEM;
	}
	if (options.adjust)
		options.adjust(hints);
	return hints;
}

static int bind_counter(struct node *node, struct fid_cntr **counter, uint64_t events)
{
	struct fi_cntr_attr attr = { .events = FI_CNTR_EVENTS_COMP, .wait_obj = FI_WAIT_UNSPEC };
	return fi_cntr_open(node->domain, &attr, counter, NULL)
		       ?: fi_ep_bind(node->ep, &(*counter)->fid, events);
}

static int open_objects(struct node *node, struct options options)
{
	struct fi_av_attr av = { .type = options.av_type ?: FI_AV_TABLE };
	struct fi_cq_attr cq = { .format = options.format ?: FI_CQ_FORMAT_TAGGED,
				 .size = options.cq_size,
				 .wait_obj = options.wait };
	uint64_t sides = FI_TRANSMIT | FI_RECV | (options.selective ? FI_SELECTIVE_COMPLETION : 0);
	int result;
	node->fabric = options.fabric;
	node->borrows_fabric = options.fabric != NULL;
	if ((!node->fabric &&
	     (result = GAUGED(library(node->is_stock).fabric(node->info->fabric_attr, &node->fabric, NULL),
			      "fi_fabric"))) ||
	    (result = FI(fi_domain(node->fabric, node->info, &node->domain, NULL))) ||
	    (result = FI(fi_av_open(node->domain, &av, &node->av, NULL))) ||
	    (result = FI(fi_cq_open(node->domain, &cq, &node->cq, NULL))) ||
	    (result = FI(fi_endpoint(node->domain, node->info, &node->ep, NULL))) ||
	    (result = FI(fi_ep_bind(node->ep, &node->av->fid, 0))) ||
	    (result = FI(fi_ep_bind(node->ep, &node->cq->fid, sides))))
		return result;
	if (options.counters && ((result = bind_counter(node, &node->sent, FI_SEND)) ||
				 (result = bind_counter(node, &node->received, FI_RECV)) ||
				 (result = bind_counter(node, &node->reads, FI_READ)) ||
				 (result = bind_counter(node, &node->writes, FI_WRITE))))
		return result;
	return options.disabled ? 0 : FI(fi_enable(node->ep));
}

int node_try_open(struct options options, struct node **opened)
{
	struct node *node = calloc(1, sizeof *node);
	CHECK(node);
	node->next = nodes;
	nodes = node;

	struct fi_info *hints = hints_for(options);
	node->is_stock = options.stock || stock_turn == 2 || opened_count++ % 2 == stock_turn;
	if (node->is_stock)
		hints->caps &= ~FI_ATOMIC;
	bool by_name = !strcmp(hints->fabric_attr->prov_name, "shm");
	const char *address = options.node ?: by_name ? NULL : local_address;
	uint64_t flags = address || options.service ? FI_SOURCE : 0;
	int result = library(node->is_stock)
			     .getinfo(API_VERSION, address, options.service, flags, hints, &node->info);
	fi_freeinfo(hints);
	if (result || (result = open_objects(node, options)))
		node_close(node);
	*opened = result ? NULL : node;
	return result;
}

struct node *node_open(struct options options)
{
	struct node *node;
	OK(node_try_open(options, &node));
	return node;
}

#define CLOSE(object) ((object) ? OK(fi_close(&(object)->fid)) : 0, (object) = NULL)

void node_close_endpoint(struct node *node) { CLOSE(node->ep); }

void node_close(struct node *node)
{
	for (struct node **link = &nodes; *link; link = &(*link)->next)
		if (*link == node) {
			*link = node->next;
			break;
		}
	CLOSE(node->ep);
	buffer_release_all(node);
	CLOSE(node->sent);
	CLOSE(node->received);
	CLOSE(node->reads);
	CLOSE(node->writes);
	CLOSE(node->cq);
	CLOSE(node->av);
	CLOSE(node->domain);
	if (!node->borrows_fabric)
		CLOSE(node->fabric);
	library(node->is_stock).freeinfo(node->info);
	free(node->backlog);
	free(node);
}

void node_abandon(struct node *node)
{
	fi_close(&node->ep->fid);
	node->ep = NULL;
	node_close(node);
}

void node_close_all(void)
{
	while (nodes)
		node_close(nodes);
}

void node_forget_all(void)
{
	/* Still reachable, so that a leak checker does not blame the child for them. */
	static struct node *inherited;
	struct node **last = &inherited;
	while (*last)
		last = &(*last)->next;
	*last = nodes;
	nodes = NULL;
	opened_count = 1;
}

struct name node_name(struct node *node)
{
	struct name name = { .size = sizeof name.bytes };
	OK(fi_getname(&node->ep->fid, name.bytes, &name.size));
	return name;
}

fi_addr_t node_insert(struct node *node, struct name name)
{
	fi_addr_t address = FI_ADDR_NOTAVAIL;
	CHECK_EQ(fi_av_insert(node->av, name.bytes, 1, &address, 0, NULL), 1);
	return address;
}

struct pair pair_open(struct options options)
{
	struct pair p = { node_open(options), node_open(options) };
	CHECK_EQ(node_insert(p.a, node_name(p.b)), PEER);
	CHECK_EQ(node_insert(p.a, node_name(p.a)), SELF);
	CHECK_EQ(node_insert(p.b, node_name(p.a)), PEER);
	CHECK_EQ(node_insert(p.b, node_name(p.b)), SELF);
	return p;
}

static void greet(struct node *from, struct node *to)
{
	struct fi_msg_tagged message = { .addr = FI_ADDR_UNSPEC, .tag = 0x9ee7, .context = to };
	POST(fi_trecvmsg(to->ep, &message, FI_COMPLETION));
	POST(fi_tinject(from->ep, NULL, 0, PEER, message.tag));
	await(to, to);
}

void pair_connect(struct pair p)
{
	greet(p.a, p.b);
	greet(p.b, p.a);
}

size_t backlog_size(const struct node *node) { return node->end - node->first; }

static void keep(struct node *node, struct completion completion)
{
	if (node->first == node->end)
		node->first = node->end = 0;
	if (node->end == node->room) {
		node->room = 2 * node->room + 256;
		CHECK(node->backlog = realloc(node->backlog, node->room * sizeof completion));
	}
	node->backlog[node->end++] = completion;
}

static bool read_one(struct node *node)
{
	/* The entry of every format is a prefix of an error entry. */
	struct fi_cq_err_entry entry = { 0 };
	fi_addr_t source = FI_ADDR_NOTAVAIL;
	ssize_t result = node->info->caps & FI_SOURCE ? FI(fi_cq_readfrom(node->cq, &entry, 1, &source))
						      : FI(fi_cq_read(node->cq, &entry, 1));
	if (result == -FI_EAGAIN)
		return false;
	if (result == -FI_EAVAIL) {
		CHECK_EQ(fi_cq_readerr(node->cq, &entry, 0), 1);
		CHECK(entry.err > 0);
	} else {
		CHECK_EQ(result, 1);
	}
	keep(node, (struct completion){ entry.op_context, entry.buf, entry.flags, entry.data, entry.tag,
					entry.len, entry.olen, entry.err, source });
	return true;
}

void progress(void)
{
	bool idle = true;
	for (struct node *node = nodes; node; node = node->next)
		for (int i = 0; i < 64 && node->cq && !node->paused && read_one(node); i++)
			idle = false;
	/* A yield costs a whole time slice on a busy host, and the work is often in this very thread. */
	static __thread unsigned idle_turns;
	idle_turns = idle ? idle_turns + 1 : 0;
	if (idle_turns % 16 == 15)
		sched_yield();
}

void progress_for(double seconds)
{
	double end = now() + seconds;
	for (int turns = 0; turns < 20 || now() < end; turns++)
		progress();
}

static bool remove_from_backlog(struct node *node, void *context, struct completion *found)
{
	struct completion *oldest = node->backlog + node->first;
	for (size_t i = 0; i < backlog_size(node); i++)
		if (context == ANY_CONTEXT || oldest[i].context == context) {
			*found = oldest[i];
			memmove(oldest + 1, oldest, i * sizeof *oldest);
			node->first++;
			return true;
		}
	return false;
}

struct completion take(const char *file, int line, struct node *node, void *context, int err)
{
	struct completion found;
	for (double deadline = now() + patience; !remove_from_backlog(node, context, &found);)
		keep_waiting(file, line, "a completion", deadline);
	if (err == ANY_ERROR ? !found.err : err != ANY_OUTCOME && found.err != err)
		fail_at(file, line, "operation %p ended with %d (%s), not %s", found.context, found.err,
			fi_strerror(found.err), err == ANY_ERROR ? "an error" : fi_strerror(err));
	return found;
}
