/* What Selvedge adds to a vendor's provider when it uses that as its transport.
 *
 *	SELVEDGE_VENDOR_LIBRARY=... SELVEDGE_VENDOR_PROVIDER=... vendor SIZE [TURNS]
 *
 * Two pinned processes each open one endpoint of the vendor's own and one of ours over the same library. They
 * play tagged ping-pong on each in turns of about a millisecond, so that both meet the same machine. Prints
 * the median one-way nanoseconds of the vendor and of ours, and then the median of the turns' ratios with its
 * 95% confidence interval.
 */
#define _GNU_SOURCE
#include "yardstick/pair.h"

#include <dlfcn.h>
#include <math.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>

struct side {
	struct fi_info *info;
	struct fid_cq *cq;
	struct fid_ep *ep;
	fi_addr_t peer;
	void *desc;
	long pending;
};

static struct side sides[2];
static char *in, *out;
static size_t size;

static void check(const char *call, long result)
{
	if (result < 0)
		die("%s: %s", call, fi_strerror(-result));
}

#define OK(call) check(#call, call)
#define POST(side, call)                                                                                     \
	for (long result; (result = (call)) == -FI_EAGAIN || (check(#call, result), 0);)                     \
	progress(side)

static void progress(struct side *side)
{
	struct fi_cq_tagged_entry entries[16];
	ssize_t count = fi_cq_read(side->cq, entries, 16);
	if (count != -FI_EAGAIN)
		OK(count), side->pending -= count;
}

static void open_side(struct side *side, void *library, const char *provider)
{
	__typeof__(fi_getinfo) *getinfo = dlvsym(library, "fi_getinfo", "FABRIC_1.3");
	__typeof__(fi_fabric) *open_fabric = dlvsym(library, "fi_fabric", "FABRIC_1.1");
	struct fi_info *hints = fi_allocinfo();
	hints->caps = FI_TAGGED;
	hints->mode = FI_CONTEXT | FI_CONTEXT2;
	hints->ep_attr->type = FI_EP_RDM;
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
	hints->domain_attr->threading = FI_THREAD_DOMAIN;
	hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->prov_name = strdup(provider);
	OK(getinfo(FI_VERSION(1, 17), getenv("PROBE_NODE") ?: "127.0.0.1", NULL, FI_SOURCE, hints,
		   &side->info));

	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_mr *mr;
	char name[256] = "";
	OK(open_fabric(side->info->fabric_attr, &fabric, NULL));
	OK(fi_domain(fabric, side->info, &domain, NULL));
	OK(fi_av_open(domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &av, NULL));
	OK(fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_TAGGED }, &side->cq, NULL));
	OK(fi_endpoint(domain, side->info, &side->ep, NULL));
	OK(fi_ep_bind(side->ep, &av->fid, 0));
	OK(fi_ep_bind(side->ep, &side->cq->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_enable(side->ep));
	OK(fi_mr_reg(domain, in, out + size - in, FI_SEND | FI_RECV, 0, 1, 0, &mr, NULL));
	side->desc = fi_mr_desc(mr);
	OK(fi_getname(&side->ep->fid, name, &(size_t){ sizeof name }));
	swap_with_peer(name, sizeof name);
	OK(fi_av_insert(av, name, 1, &side->peer, 0, NULL) - 1);
}

static void send_one(struct side *side)
{
	static struct fi_context2 context;
	if (size <= side->info->tx_attr->inject_size) {
		POST(side, fi_tinject(side->ep, out, size, side->peer, 1));
	} else {
		POST(side, fi_tsend(side->ep, out, size, side->desc, side->peer, 1, &context));
		side->pending++;
	}
}

static void round_trip(struct side *side)
{
	static struct fi_context2 context;
	static uint64_t sequence;
	sequence++;
	memcpy(out + size - 8, &sequence, 8);
	POST(side, fi_trecv(side->ep, in, size, side->desc, FI_ADDR_UNSPEC, 1, 0, &context));
	side->pending++;
	if (leader)
		send_one(side);
	while (side->pending)
		progress(side);
	if (memcmp(in + size - 8, &sequence, 8))
		die("message %lu arrived damaged", sequence);
	if (!leader)
		send_one(side);
	while (side->pending)
		progress(side);
}

static void progress_both(void) { progress(&sides[0]), progress(&sides[1]); }

/* The first round trip brings the two processes into step, and is not timed. */
static double turn(struct side *side)
{
	long trips = 3 + 50 * 4096 / (4096 + size);
	meet_peer(progress_both);
	round_trip(side);
	double start = now_ns();
	for (long i = 0; i < trips; i++)
		round_trip(side);
	return (now_ns() - start) / (2 * trips);
}

int main(int argc, char **argv)
{
	const char *path = getenv("SELVEDGE_VENDOR_LIBRARY"), *provider = getenv("SELVEDGE_VENDOR_PROVIDER");
	int turns = argc > 2 ? atoi(argv[2]) : 1000;
	if (!path || !provider || argc < 2 || (size = strtoul(argv[1], NULL, 0)) < 8 || turns < 10)
		die("usage: SELVEDGE_VENDOR_LIBRARY=... SELVEDGE_VENDOR_PROVIDER=... vendor SIZE [TURNS]");
	setenv("SELVEDGE_TRANSPORTS", "vendor", 1);
	start_pair();
	in = touched_pages(2 * size + 4096);
	out = in + (size + 4095) / 4096 * 4096;
	open_side(&sides[1], RTLD_DEFAULT, "selvedge");
	void *vendor = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
	if (!vendor)
		die("Selvedge has not loaded %s", path);
	open_side(&sides[0], vendor, provider);

	double(*figures)[turns] = calloc(3, sizeof *figures);
	for (int i = -10; i < turns; i++) {
		double time[2];
		alarm(WATCHDOG_S);
		time[i & 1] = turn(&sides[i & 1]);
		time[~i & 1] = turn(&sides[~i & 1]);
		if (i >= 0)
			figures[0][i] = time[0], figures[1][i] = time[1], figures[2][i] = time[1] / time[0];
	}
	meet_peer(progress_both);
	for (int i = 0; i < 3; i++)
		qsort(figures[i], turns, sizeof(double), ascending);
	int middle = turns / 2, margin = ceil(0.98 * sqrt(turns));
	if (leader)
		printf("%.0f %.0f %.3f %.3f %.3f\n", figures[0][middle], figures[1][middle],
		       figures[2][middle], figures[2][middle - margin], figures[2][middle + margin]);
	fflush(stdout);
	_exit(0);
}
