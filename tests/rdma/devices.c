/* Cases that read or change the virtual machine's devices. `guest` makes the twins. */
#include "common.h"

static void shell(const char *command) { CHECK_EQ(system(command), 0); }

TEST_ON(a_stream_never_finds_its_receiver_unready, "verbs;ofi_rxm")
{
	enum { MESSAGES = 100000, TURN = 1000 };
	static int numbers[TURN];
	struct pair p = pair_open(PLAIN());
	pair_connect(p);
	long refusals = device_counter("rxe0", "rcvd_rnr_err");
	for (int first = 0; first < MESSAGES; first += TURN) {
		/* The receiver polls only when the sender has sent all that it can. */
		for (int i = 0; i < TURN; i++)
			POST(fi_recv(p.b->ep, &numbers[i], sizeof i, NULL, FI_ADDR_UNSPEC, NULL));
		for (int i = first; i < first + TURN; i++) {
			POST(fi_inject(p.a->ep, &i, sizeof i, PEER));
			if (i % 8 == 0)
				FAILS(fi_cq_read(p.a->cq, &(struct fi_cq_tagged_entry){ 0 }, 1), FI_EAGAIN);
		}
		for (int i = 0; i < TURN; i++) {
			await(p.b, NULL);
			CHECK_EQ(numbers[i], first + i);
		}
	}
	CHECK_EQ(device_counter("rxe0", "rcvd_rnr_err"), refusals);
}

static int class_in_use(void)
{
	pair_connect(pair_open(PLAIN()));
	node_close_all();
	return latest_traffic_class;
}

TEST_ON(packets_get_the_sites_traffic_class, "verbs;ofi_rxm")
{
#define SETTINGS "/sys/kernel/config/rdma_cm/rxe0"
	CHECK_EQ(class_in_use(), 0);
	shell("mount -t configfs none /sys/kernel/config && mkdir " SETTINGS " && echo 106 >" SETTINGS
	      "/ports/1/default_roce_tos");
	int sites = class_in_use();
	setenv("FI_VERBS_TOS", "32", 1);
	int users = class_in_use();
	shell("echo 0 >" SETTINGS "/ports/1/default_roce_tos && rmdir " SETTINGS
	      " && umount /sys/kernel/config");
	CHECK_EQ(sites, 106);
	CHECK_EQ(users, 32);
}

static void ask_for_a_class(struct fi_info *hints) { hints->tx_attr->tclass = fi_tc_dscp_set(26); }

TEST_ON(the_programs_traffic_class_comes_first, "verbs;ofi_rxm")
{
	setenv("FI_VERBS_TOS", "32", 1);
	pair_connect(pair_open(PLAIN(.adjust = ask_for_a_class)));
	CHECK_EQ(latest_traffic_class, 26 << 2);
}

TEST_ON(ranks_spread_over_equal_devices, "selvedge")
{
	setenv("FI_VERBS_DEVICE_NAME", "twin", 1);
	setenv("SELVEDGE_TRANSPORTS", "verbs", 1);
	setenv("SLURM_LOCALID", "0", 1);
	struct node *first = node_open(PLAIN());
	setenv("SLURM_LOCALID", "1", 1);
	struct pair p = { first, node_open(PLAIN()) };
	node_insert(p.a, node_name(p.b));
	node_insert(p.b, node_name(p.a));
	exchange_size(p, 8);
	exchange_size(p, 100000);
	CHECK(device_counter("twin0", "rdma_recvs") > 0 && device_counter("twin1", "rdma_recvs") > 0);
}
