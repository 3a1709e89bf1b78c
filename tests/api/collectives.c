/* fi_collective(3) and fi_av_set(3), among five endpoints that number each other differently. */
#include "support.h"

#include <rdma/fi_collective.h>

enum { SIZE = 5, ROOT = 3 };

static struct member {
	struct node *node;
	struct fid_eq *events;
	struct fid_av_set *set;
	struct fid_mc *group;
	fi_addr_t address, ranks[SIZE];
	uint64_t *in, *out;
} members[SIZE];
static size_t count;

#define RANK(m) ((m)-members)
#define NO_ADDRESSES                                                                                         \
	(&(struct fi_av_set_attr){ .start_addr = FI_ADDR_NOTAVAIL, .end_addr = FI_ADDR_NOTAVAIL })

static uint64_t value(size_t rank, size_t index) { return rank * 1000003 + index; }

static void await_join(struct member *m, struct fid_mc *group)
{
	struct fi_eq_entry entry;
	uint32_t kind;
	OK(fi_eq_sread(m->events, &kind, &entry, sizeof entry, MILLISECONDS, 0));
	CHECK(kind == FI_JOIN_COMPLETE && entry.fid == &group->fid && entry.context == m);
}

static void open_member(struct member *m, const char *node, const char *service)
{
	m->node = node_open(OPTIONS(.caps = FI_MSG | FI_TAGGED | FI_COLLECTIVE, .disabled = true,
				    .node = node, .service = service));
	OK(fi_ep_bind(m->node->ep, &(m->events = open_events(m->node->fabric))->fid, 0));
	OK(fi_enable(m->node->ep));
	m->in = calloc(SIZE * count, 8), m->out = calloc(SIZE * count, 8);
	for (size_t i = 0; i < SIZE * count; i++)
		m->in[i] = value(RANK(m), i);
}

static void learn_names(struct member *m)
{
	for (int i = 0; i < SIZE; i++)
		m->ranks[(i + RANK(m)) % SIZE] =
			node_insert(m->node, node_name(members[(i + RANK(m)) % SIZE].node));
	OK(fi_av_set(m->node->av, NO_ADDRESSES, &m->set, NULL));
	EACH(address, m->ranks)
		OK(fi_av_set_insert(m->set, *address));
}

static void begin_join(struct member *m)
{
	OK(fi_av_set_addr(m->set, &m->address));
	OK(fi_join_collective(m->node->ep, m->address, m->set, 0, &m->group, m));
	m->address = fi_mc_addr(m->group);
}

static void join_all(void)
{
	EACH(m, members)
		begin_join(m);
	EACH(m, members)
		await_join(m, m->group);
}

static void form_group(size_t elements)
{
	count = elements;
	EACH(m, members)
		open_member(m, NULL, NULL);
	EACH(m, members)
		learn_names(m);
	join_all();
}

static void close_member(struct member *m)
{
	CLOSED(m->group);
	CLOSED(m->set);
	node_close_endpoint(m->node);
	CLOSED(m->events);
	free(m->in), free(m->out);
}

static void disband(void)
{
	EACH(m, members)
		close_member(m);
}

/* Every member makes the call. Then, on those that `has_result`, the first `blocks` must be `expected`. */
#define COLLECTIVE(call, has_result, blocks, expected)                                                       \
	do {                                                                                                 \
		note(#call);                                                                                 \
		EACH(m, members) {                                                                           \
			memset(m->out, 0, SIZE *count * 8);                                                  \
			POST(call);                                                                          \
		}                                                                                            \
		EACH(m, members) {                                                                           \
			CHECK(await(m->node, m).flags &FI_COLLECTIVE);                                       \
			for (size_t i = 0; (has_result) && i < (blocks)*count; i++)                          \
				CHECK_EQ(m->out[i], expected);                                               \
		}                                                                                            \
	} while (0)
#define DATA m->node->ep, m->in, count, NULL, m->out, NULL, m->address
#define SUM(index) (value(0 + 1 + 2 + 3 + 4, 0) + SIZE * (index))

static void every_collective(size_t elements)
{
	form_group(elements);
	COLLECTIVE(fi_broadcast(m->node->ep, RANK(m) == ROOT ? m->in : m->out, count, NULL, m->address,
				m->ranks[ROOT], FI_UINT64, 0, m),
		   RANK(m) != ROOT, 1, value(ROOT, i));
	COLLECTIVE(fi_reduce(DATA, m->ranks[ROOT], FI_UINT64, FI_MAX, 0, m), RANK(m) == ROOT, 1,
		   value(SIZE - 1, i));
	COLLECTIVE(fi_allreduce(DATA, FI_UINT64, FI_SUM, 0, m), true, 1, SUM(i));
	COLLECTIVE(fi_reduce_scatter(DATA, FI_UINT64, FI_SUM, 0, m), true, 1, SUM(RANK(m) * count + i));
	COLLECTIVE(fi_scatter(DATA, m->ranks[ROOT], FI_UINT64, 0, m), true, 1,
		   value(ROOT, RANK(m) * count + i));
	COLLECTIVE(fi_gather(DATA, m->ranks[ROOT], FI_UINT64, 0, m), RANK(m) == ROOT, SIZE,
		   value(i / count, i % count));
	COLLECTIVE(fi_allgather(DATA, FI_UINT64, 0, m), true, SIZE, value(i / count, i % count));
	COLLECTIVE(fi_alltoall(DATA, FI_UINT64, 0, m), true, SIZE,
		   value(i / count, RANK(m) * count + i % count));
	disband();
}

TEST(small) { every_collective(3); }
TEST(large) { every_collective(40000); }

TEST(a_barrier_waits_for_the_last_and_takes_no_receive)
{
	char in[8];
	form_group(1);
	POST(fi_trecv(members[1].node->ep, in, 8, NULL, FI_ADDR_UNSPEC, 0, ~0ULL, CTX(9)));
	for (int round = 1; round <= 2; round++)
		for (int i = 1; i < SIZE; i++)
			POST(fi_barrier(members[i].node->ep, members[i].address, CTX(round)));
	EACH(m, members)
		CHECK_QUIET(m->node);
	for (int round = 1; round <= 2; round++) {
		POST(fi_barrier(members[0].node->ep, members[0].address, CTX(round)));
		EACH(m, members)
			CHECK(await(m->node, ANY_CONTEXT).context == CTX(round));
	}
	disband();
}

TEST(a_subgroup_runs_beside_its_parent)
{
	struct fid_mc *odd[SIZE];
	form_group(1);
	for (struct member *m = members + 1; m < members + SIZE; m += 2) {
		struct fid_av_set *even, *set;
		OK(fi_av_set(m->node->av, NO_ADDRESSES, &even, NULL));
		OK(fi_av_set(m->node->av, NO_ADDRESSES, &set, NULL));
		for (int rank = 0; rank < SIZE; rank += 2)
			OK(fi_av_set_insert(even, m->ranks[rank]));
		OK(fi_av_set_union(set, m->set));
		OK(fi_av_set_diff(set, even));
		OK(fi_av_set_intersect(set, m->set));
		FAILS(fi_av_set_remove(set, m->ranks[0]), FI_EINVAL);
		OK(fi_join_collective(m->node->ep, m->address, set, 0, &odd[RANK(m)], m));
		CLOSED(even);
		CLOSED(set);
	}
	for (struct member *m = members + 1; m < members + SIZE; m += 2) {
		await_join(m, odd[RANK(m)]);
		POST(fi_allreduce(m->node->ep, m->in, 1, NULL, m->in + 1, NULL, fi_mc_addr(odd[RANK(m)]),
				  FI_UINT64, FI_SUM, 0, CTX(1)));
	}
	COLLECTIVE(fi_allreduce(DATA, FI_UINT64, FI_SUM, 0, m), true, 1, SUM(i));
	for (struct member *m = members + 1; m < members + SIZE; m += 2) {
		await(m->node, CTX(1));
		CHECK_EQ(m->in[1], value(1 + 3, 0));
		CLOSED(odd[RANK(m)]);
	}
	disband();
}

TEST(one_that_waits_for_a_lost_member_can_be_cancelled)
{
	struct member *m = members;
	form_group(1);
	POST(fi_broadcast(m->node->ep, m->out, 1, NULL, m->address, m->ranks[ROOT], FI_UINT64, 0, CTX(1)));
	CHECK_QUIET(m->node);
	OK(fi_cancel(&m->node->ep->fid, CTX(1)));
	await_error(m->node, CTX(1), FI_ECANCELED);
	CHECK_QUIET(m->node);
	disband();
}

#define SUM_AT_ALL COLLECTIVE(fi_allreduce(DATA, FI_UINT64, FI_SUM, 0, m), true, 1, SUM(i))

/* The first `starters` begin with other data, and one of them cancels. The rest never begin. */
static void cancel_and_repeat(size_t elements)
{
	form_group(elements);
	for (int starters = 1; starters < SIZE; starters++) {
		struct member *last = members + starters - 1;
		for (struct member *m = members; m <= last; m++)
			POST(fi_alltoall(m->node->ep, m->out, count, NULL, m->out, NULL, m->address,
					 FI_UINT64, 0, CTX(1)));
		progress_for(0.01);
		OK(fi_cancel(&last->node->ep->fid, CTX(1)));
		for (struct member *m = members; m <= last; m++)
			await_error(m->node, CTX(1), FI_ECANCELED);
		EACH(m, members)
			CHECK_QUIET(m->node);
		COLLECTIVE(fi_alltoall(DATA, FI_UINT64, 0, m), true, SIZE,
			   value(i / count, RANK(m) * count + i % count));
	}
	disband();
}

TEST(a_short_one_that_was_cancelled_can_be_done_again) { cancel_and_repeat(3); }
TEST(so_can_a_long_one) { cancel_and_repeat(200000); }

TEST(a_long_send_to_a_member_that_takes_no_part_is_withdrawn)
{
	struct pair p = pair_open(OPTIONS(.caps = FI_MSG | FI_COLLECTIVE));
	struct fi_av_set_attr both = { .count = 2, .start_addr = PEER, .end_addr = SELF, .stride = 1 };
	struct buffer out = buffer_new(p.a, 4 * MIB, 1), in = buffer_new(p.b, 4 * MIB, 0);
	struct fid_av_set *sets[2];
	fi_addr_t groups[2];
	pair_connect(p);
	OK(fi_av_set(p.a->av, &both, &sets[0], NULL) ?: fi_av_set_addr(sets[0], &groups[0]));
	POST(fi_broadcast(p.a->ep, out.data, out.size, NULL, groups[0], SELF, FI_UINT8, 0, CTX(1)));
	CHECK_QUIET(p.a);
	OK(fi_cancel(&p.a->ep->fid, CTX(1)));
	await_error(p.a, CTX(1), FI_ECANCELED);
	CHECK_QUIET(p.b);

	OK(fi_av_set(p.b->av, NO_ADDRESSES, &sets[1], NULL) ?: fi_av_set_addr(sets[1], &groups[1]));
	OK(fi_av_set_insert(sets[1], SELF) ?: fi_av_set_insert(sets[1], PEER));
	fill_pattern(out.data, out.size, 2);
	POST(fi_broadcast(p.b->ep, in.data, in.size, NULL, groups[1], PEER, FI_UINT8, 0, CTX(2)));
	POST(fi_broadcast(p.a->ep, out.data, out.size, NULL, groups[0], SELF, FI_UINT8, 0, CTX(2)));
	await(p.a, CTX(2));
	await(p.b, CTX(2));
	CHECK_PATTERN(in.data, in.size, 2);
	EACH(set, sets)
		CLOSED(*set);
}

TEST(one_members_failure_is_everyones)
{
	form_group(4);
	EACH(m, members)
		POST(fi_allreduce(m->node->ep, m->in, RANK(m) == 1 ? 3 : 4, NULL, m->out, NULL, m->address,
				  FI_UINT64, FI_SUM, 0, m));
	EACH(m, members)
		await_error(m->node, m, FI_ETRUNC);
	SUM_AT_ALL;
	disband();
}

TEST_ON(a_member_that_restarts_can_join_again, "selvedge,tcp")
{
	form_group(3);
	for (struct member *lost = members; lost < members + 2; lost++) {
		struct name name = node_name(lost->node);
		struct sockaddr_in address;
		char port[8];
		memcpy(&address, name.bytes, sizeof address);
		snprintf(port, sizeof port, "%d", ntohs(address.sin_port));
		SUM_AT_ALL;
		close_member(lost);
		node_close(lost->node);
		progress_for(0.05);
		open_member(lost, inet_ntoa(address.sin_addr), port);
		learn_names(lost);
		EACH(m, members)
			if (m != lost)
				CLOSED(m->group);
		join_all();
	}
	SUM_AT_ALL;
	disband();
}

TEST(a_join_that_was_given_up_can_be_done_again)
{
	form_group(3);
	for (int quitter = 0; quitter < 2; quitter++) {
		struct member *late = members + SIZE - 1;
		EACH(m, members)
			CLOSED(m->group);
		for (struct member *m = members; m < late; m++)
			begin_join(m);
		progress_for(0.02);
		CLOSED(members[quitter].group);
		progress_for(0.02);
		begin_join(late);
		progress_for(0.02);
		EACH(m, members)
			if (RANK(m) != quitter)
				FAILS(fi_barrier(m->node->ep, m->address, NULL), FI_EAGAIN);
		begin_join(members + quitter);
		EACH(m, members)
			await_join(m, m->group);
		SUM_AT_ALL;
	}
	disband();
}

TEST_ON(cancelled_ones_leave_nothing, "shm")
{
	/* Pools grow at each new peak, by up to a round's worth. What is left behind grows in every round. */
	enum { CROWD = 2000, WARM_UP = 3, ROUNDS = 20 };
	struct member *m = members;
	size_t before = 0;
	form_group(3);
	for (int round = -WARM_UP; round < ROUNDS; round++) {
		if (!round)
			before = allocated_bytes();
		for (int i = 1; i <= CROWD; i++)
			POST(fi_barrier(m->node->ep, m->address, CTX(i)));
		for (int i = CROWD; i; i--) {
			OK(fi_cancel(&m->node->ep->fid, CTX(i)));
			await_error(m->node, CTX(i), FI_ECANCELED);
		}
		progress_for(0.1);
		SUM_AT_ALL;
	}
	note("%zu bytes, and then %zu", before, allocated_bytes());
	CHECK(allocated_bytes() < before + 10 * CROWD * ROUNDS);
	disband();
}

TEST(what_is_not_supported_is_refused)
{
	struct member *m = members;
	struct fi_collective_attr attr = { .op = FI_SUM, .datatype = FI_DOUBLE };
	form_group(1);
	OK(fi_query_collective(m->node->domain, FI_ALLREDUCE, &attr, 0));
	CHECK(attr.datatype_attr.size == sizeof(double) && attr.max_members >= SIZE);
	attr.op = FI_BXOR;
	FAILS(fi_query_collective(m->node->domain, FI_ALLREDUCE, &attr, 0), FI_EOPNOTSUPP);
	FAILS(fi_allreduce(DATA, FI_DOUBLE, FI_BXOR, 0, NULL), FI_EOPNOTSUPP);
	FAILS(fi_reduce(DATA, 99, FI_UINT64, FI_SUM, 0, NULL), FI_EINVAL);
	FAILS(fi_allgather(m->node->ep, m->in, 1, NULL, NULL, NULL, m->address, FI_UINT64, 0, NULL),
	      FI_EINVAL);
	FAILS(fi_barrier(m->node->ep, 12345, NULL), FI_EINVAL);
	disband();
}
