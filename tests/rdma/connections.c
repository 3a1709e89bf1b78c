/* Making connections: all at once, from both ends, and with each step failing. */
#include "common.h"

#include <errno.h>
#include <malloc.h>

enum { CROWD = 32 };

static struct node *nodes[CROWD];

static void open_crowd(int count)
{
	for (int i = 0; i < count; i++)
		nodes[i] = node_open(PLAIN());
	for (int i = 0; i < count * count; i++)
		node_insert(nodes[i / count], node_name(nodes[i % count]));
}

/* Everyone sends to everyone else, and again after each reported failure. Returns how many those were. */
static int all_to_all(int count)
{
	static int numbers[CROWD], heard[CROWD][CROWD];
	int failures = 0, owed = 2 * count * (count - 1);
	memset(heard, -1, sizeof heard);
	for (int from = 0; from < count; from++)
		for (int to = 0; to < count; to++)
			if (to != from) {
				numbers[from] = from;
				POST(fi_trecv(nodes[to]->ep, &heard[to][from], sizeof(int), NULL,
					      FI_ADDR_UNSPEC, from, 0, nodes));
				POST(fi_tsend(nodes[from]->ep, &numbers[from], sizeof(int), NULL, to, from,
					      CTX(to)));
			}
	while (owed) {
		int at = 0;
		UNTIL(({
			for (at = 0; at < count && !backlog_size(nodes[at]); at++)
				;
			at < count;
		}));
		struct completion done = await_outcome(nodes[at], ANY_CONTEXT);
		if (!done.err) {
			owed--;
			continue;
		}
		CHECK(done.context != nodes && ++failures < count * count);
		POST(fi_tsend(nodes[at]->ep, &numbers[at], sizeof(int), NULL, (uintptr_t)done.context, at,
			      done.context));
	}
	for (int i = 0; i < count * count; i++)
		CHECK_EQ(heard[i / count][i % count], i / count == i % count ? -1 : i % count);
	return failures;
}

TEST_ON(storm_with_failures_at_every_step, "verbs;ofi_rxm")
{
	/* Each of some hundreds of failures would be logged. */
	setenv("FI_LOG_SUBSYS", "^core", 1);
	open_crowd(CROWD);
	/* Making a queue pair is tried with four sizes of inline data. */
	make_fail(CREATE_QP, 5, 4, 61);
	make_fail(MODIFY_QP, 7, 1, 47);
	make_fail(QUERY_PORT, 3, 1, 37);
	all_to_all(CROWD);
	CHECK(calls_failed(CREATE_QP) && calls_failed(MODIFY_QP) && calls_failed(QUERY_PORT));
	stop_failing();
	CHECK_EQ(all_to_all(CROWD), 0);
	progress_for(0.1);
	CHECK_EQ(objects_alive(CREATE_QP), CROWD * (CROWD - 1));
	node_close_all();
	check_no_leak();
}

TEST(peers_that_dial_each_other_keep_one_connection)
{
	for (int round = 0; round < 8; round++) {
		open_crowd(2);
		CHECK_EQ(all_to_all(2), 0);
		UNTIL(objects_alive(CREATE_QP) == 2);
		node_close_all();
	}
}

TEST(a_failed_step_costs_only_that_attempt)
{
	struct pair bystanders = pair_open(PLAIN());
	pair_connect(bystanders);
	char out[8], in[8];
	for (enum call call = CREATE_QP; call <= QUERY_PORT; call++)
		for (int skip = 0, reached = true; reached; skip++) {
			struct node *caller = node_open(PLAIN());
			note("%s fails after %d calls", call_names[call], skip);
			make_fail(call, skip, call == CREATE_QP ? 4 : 1, 0);
			exchange(caller, node_insert(caller, node_name(bystanders.b)), out, bystanders.b, in,
				 8, 1);
			stop_failing();
			reached = calls_failed(call);
			CHECK(reached || skip >= 2);
			exchange_size(bystanders, 8);
			node_close(caller);
			UNTIL(objects_alive(CREATE_QP) == 2);
		}
}

TEST(a_lasting_failure_is_reported_or_gets_around_by_tcp)
{
	struct pair p = pair_open(PLAIN());
	/* As at the limit of an RDMA cgroup. It must not pass for a reason to wait. */
	failure_code = EAGAIN;
	make_fail(MODIFY_QP, 0, FOR_EVER, 0);
	if (on_provider("verbs;ofi_rxm")) {
		POST(fi_send(p.a->ep, "", 1, NULL, PEER, CTX(1)));
		await_error(p.a, CTX(1), ANY_ERROR);
		stop_failing();
	}
	exchange_size(p, 100000);
	CHECK(calls_failed(MODIFY_QP));
}

TEST_ON(limited_members_of_a_partition_are_told_so, "verbs;ofi_rxm")
{
	false_partition_key = 0x7fff;
	struct pair p = pair_open(PLAIN());
	POST(fi_send(p.a->ep, "", 1, NULL, PEER, CTX(1)));
	await_error(p.a, CTX(1), ANY_ERROR);
	false_partition_key = 0;
	exchange_size(p, 8);
}

TEST_ON(a_closing_queue_pair_is_kept_until_its_last_receive, "verbs;ofi_rxm")
{
	struct pair p = pair_open(PLAIN());
	pair_connect(p);
	/* The first event shows that the device has them. The second never comes, and is waited for. */
	last_receive_events = 1;
	node_close(p.a);
	UNTIL(objects_alive(CREATE_QP) == 0);
	CHECK(last_receive_events == 0 && longest_halt >= 0.1);
}

TEST(an_idle_connection_holds_at_most_16_kib)
{
	enum { FEW = 4, MANY = 16, ENDS = MANY * (MANY - 1) - FEW * (FEW - 1) };
	char out[8], in[8];
	open_crowd(MANY);
	/* Code, threads and each endpoint's own queues are paid for before the count starts. */
	all_to_all(FEW);
	for (int i = 0; i < MANY; i++)
		exchange(nodes[i], i, out, nodes[i], in, 8, 1);
	malloc_trim(0);
	size_t before = resident_bytes();
	all_to_all(MANY);
	progress_for(0.1);
	malloc_trim(0);
	size_t each = (resident_bytes() - before) / ENDS;
	printf("     an idle connection holds %zu bytes at each end\n", each);
	CHECK(each <= 16 * KIB);
}
