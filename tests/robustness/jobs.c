/* Seeded jobs of a few ranks that behave as programs do. They mix every kind of operation, compute between
 * calls, block, fork, are stopped, lose connections, and leave as soon as their own work is done.
 * $JOBS says how many to run (12), and $FIRST_JOB which is the first.
 */
#include "cluster.h"

#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { MOST_RANKS = 4, MOST_STEPS = 40, MOST_BURSTS = 8, LONGEST_BURST = 300, ROOM = 3 << 20, RAILS = 3 };
/* The seeds of a burst's bytes lie between these. */
enum { BLANK, SPENT = 250 };

enum kind {
	SEND,
	SEND_PIECES,
	SEND_CONFIRMED,
	SEND_UNTAGGED,
	INJECT,
	MESSAGE_KINDS,
	WRITE = MESSAGE_KINDS,
	WRITE_DATA,
	INJECT_WRITE,
	READ,
	FETCH_ADD,
	KINDS
};
enum receipt { WHOLE, FROM_ANYONE, IN_PIECES, CUT_SHORT, CLAIMED, CANCELLED, RECEIPTS };

/* Like operations from one rank to another, each with a slot of the buffer. Every rank knows them all. */
struct burst {
	enum kind kind;
	enum receipt receipt;
	int from, to, count;
	size_t size;
	uint64_t level;
	unsigned seed;
};

/* One end of a burst. */
struct role {
	bool has_ended[LONGEST_BURST]; /* Its address is an operation's context. */
	struct burst *burst;
	bool is_target;
	_Atomic int posted, completed;
	_Atomic enum { UNSOUGHT, SOUGHT, FOUND } peek;
	struct buffer buffer;
};

static struct {
	struct name names[MOST_RANKS];
	struct window windows[MOST_BURSTS];
	_Atomic int barriers_reached[MOST_RANKS];
} * board;

static struct {
	unsigned seed;
	int ranks, steps;
	enum { POLLS, BLOCKS, USES_DESCRIPTOR } waits;
	bool has_reader, is_automatic, orders_writes, resets, is_stopped;
} job;

static int rank, step, burst_count;
static struct node *node;
static struct burst bursts[MOST_BURSTS];
static struct role roles[2 * MOST_BURSTS];
/* One call in so many is followed by something else. */
static int restlessness;
static _Atomic bool is_over;
/* The state of the choices that one thread makes alone. */
static __thread unsigned whim;

static unsigned below(unsigned *state, unsigned limit) { return (rand_r(state) >> 4) % limit; }
static unsigned scattered(unsigned seed) { return seed * 2654435761u; }
static bool one_in(unsigned chances) { return !below(&whim, chances); }
static bool is_message(struct burst *it) { return it->kind < MESSAGE_KINDS; }
static bool injects(struct burst *it) { return it->kind == INJECT || it->kind == INJECT_WRITE; }
static bool receives(struct role *role) { return role->is_target && is_message(role->burst); }
static bool holds_the_source(struct role *role) { return role->is_target == (role->burst->kind == READ); }
static int number(struct role *role) { return (role - roles) / 2; }
static char *slot(struct role *role, int index) { return role->buffer.data + index * role->burst->size; }

static bool is_ours(struct role *role)
{
	return number(role) < burst_count && (role->is_target ? role->burst->to : role->burst->from) == rank;
}

static size_t length_of(struct role *role)
{
	return role->burst->size / (receives(role) && role->burst->receipt == CUT_SHORT ? 2 : 1);
}

static int posts_of(struct role *role) { return !role->is_target || receives(role) ? role->burst->count : 0; }

static int completions_of(struct role *role)
{
	bool has_any =
		role->is_target ? receives(role) || role->burst->kind == WRITE_DATA : !injects(role->burst);
	return has_any ? role->burst->count : 0;
}

static uint64_t word_at(const char *place)
{
	uint64_t word;
	memory->load(&word, place, sizeof word);
	return word;
}

/* Most jobs repeat their steps, which the library learns from. A rank may be gone before the last one has
 * ended, so that has messages alone. */
static void plan(void)
{
	unsigned state = scattered(job.seed * MOST_STEPS + (job.seed % 3 ? step / 20 : step));
	bool has_untagged = false;
	burst_count = 1 + below(&state, 1 + below(&state, MOST_BURSTS));
	for (struct burst *it = bursts; it < bursts + burst_count; it++) {
		it->kind = below(&state, step == job.steps - 1 ? MESSAGE_KINDS : KINDS);
		it->receipt = below(&state, 2) ? WHOLE : below(&state, RECEIPTS);
		it->from = below(&state, job.ranks);
		it->to = (it->from + (below(&state, 16) ? 1 + below(&state, job.ranks - 1) : 0)) % job.ranks;
		size_t most = (size_t)8 << below(&state, injects(it) ? 10 : 19);
		it->size = most - (below(&state, 2) ? below(&state, most / 2) : 0);
		it->size = it->kind == FETCH_ADD ? 16 : it->size;
		it->count = 1 + below(&state, 1 + below(&state, below(&state, 2) ? 8 : LONGEST_BURST));
		it->count = it->count * it->size > ROOM ? ROOM / it->size : it->count;
		uint64_t levels[] = { FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE, FI_MATCH_COMPLETE };
		it->level = levels[below(&state, COUNT(levels))];
		it->seed = 1 + (step * MOST_BURSTS + (it - bursts)) % (SPENT - 1);
		/* Nothing would tell two untagged bursts apart. */
		if (it->kind == SEND_UNTAGGED && has_untagged)
			it->kind = SEND;
		has_untagged |= it->kind == SEND_UNTAGGED;
	}
}

static void describe(const char *stage)
{
	char text[MOST_BURSTS * 60], *end = text;
	for (struct burst *it = bursts; it < bursts + burst_count; it++)
		end += sprintf(end, "; %d of kind %d/%d, %zu bytes, %d to %d", it->count, it->kind,
			       it->receipt, it->size, it->from, it->to);
	note("job %u, rank %d %s step %d%s", job.seed, rank, stage, step, text);
}

static void prepare(struct role *role)
{
	struct burst *it = role->burst;
	role->posted = role->completed = role->peek = 0;
	memset(role->has_ended, 0, sizeof role->has_ended);
	if (!role->buffer.data)
		role->buffer = buffer_new(node, ROOM, BLANK);
	bool is_filled = holds_the_source(role) && it->kind != FETCH_ADD;
	fill_pattern(role->buffer.data, it->count * it->size, is_filled ? it->seed : BLANK);
	if (role->is_target && !is_message(it))
		board->windows[number(role)] =
			buffer_expose(node, role->buffer, FI_REMOTE_READ | FI_REMOTE_WRITE);
}

static void cut_in_three(struct iovec *pieces, char *data, size_t size)
{
	size_t first = below(&whim, size), second = below(&whim, size - first);
	pieces[0] = (struct iovec){ data, first };
	pieces[1] = (struct iovec){ data + first, second };
	pieces[2] = (struct iovec){ data + first + second, size - first - second };
}

static ssize_t initiate(struct role *role, char *data, void *context)
{
	struct burst *it = role->burst;
	struct fid_ep *ep = node->ep;
	struct window far = board->windows[number(role)];
	uint64_t tag = number(role) << 16 | role->posted, at = far.address + role->posted * it->size;
	void *desc = role->buffer.desc, *descs[] = { desc, desc, desc };
	struct iovec pieces[3];
	static char injected[4 * KIB];
	cut_in_three(pieces, data, it->size);
	if (injects(it))
		memory->load(injected, data, it->size);
	switch (it->kind) {
	case SEND:
		return fi_tsend(ep, data, it->size, desc, it->to, tag, context);
	case SEND_PIECES:
		return fi_tsendv(ep, pieces, descs, 3, it->to, tag, context);
	case SEND_CONFIRMED:
		return fi_tsendmsg(ep, &(struct fi_msg_tagged){ pieces, descs, 3, it->to, tag, 0, context },
				   it->level);
	case SEND_UNTAGGED:
		return fi_send(ep, data, it->size, desc, it->to, context);
	case INJECT:
		return fi_tinject(ep, injected, it->size, it->to, tag);
	case WRITE:
		if (it->receipt == IN_PIECES)
			return fi_writev(ep, pieces, descs, 3, it->to, at, far.key, context);
		return fi_write(ep, data, it->size, desc, it->to, at, far.key, context);
	case WRITE_DATA:
		return fi_writedata(ep, data, it->size, desc, tag, it->to, at, far.key, context);
	case INJECT_WRITE:
		return fi_inject_write(ep, injected, it->size, it->to, at, far.key);
	case READ:
		if (it->receipt == IN_PIECES)
			return fi_readv(ep, pieces, descs, 3, it->to, at, far.key, context);
		return fi_read(ep, data, it->size, desc, it->to, at, far.key, context);
	default:
		memory->store(data, &(uint64_t){ 1 }, 8);
		return fi_fetch_atomic(ep, data, 1, desc, data + 8, desc, it->to, far.address, far.key,
				       FI_UINT64, FI_SUM, context);
	}
}

/* The receives of a burst are all alike, so only their order gives each its own message. */
static ssize_t receive(struct role *role, char *data, void *context)
{
	struct burst *it = role->burst;
	void *desc = role->buffer.desc, *descs[] = { desc, desc, desc };
	struct iovec pieces[3];
	cut_in_three(pieces, data, it->size);
	fi_addr_t from = it->receipt == FROM_ANYONE ? FI_ADDR_UNSPEC : it->from;
	struct fi_msg_tagged wanted = { pieces, descs, 3, from, number(role) << 16, 0xffff, context };
	if ((it->receipt == CLAIMED || it->receipt == CANCELLED) && role->completed < role->posted)
		return -FI_EAGAIN;
	if (it->kind == SEND_UNTAGGED)
		return fi_recv(node->ep, data, length_of(role), desc, from, context);
	if (it->receipt == IN_PIECES)
		return fi_trecvmsg(node->ep, &wanted, 0);
	if (it->receipt != CLAIMED)
		return fi_trecv(node->ep, data, length_of(role), desc, from, wanted.tag, 0xffff, context);
	if (role->peek == FOUND) {
		role->peek = UNSOUGHT;
		return OK(fi_trecvmsg(node->ep, &wanted, FI_CLAIM));
	}
	if (role->peek == UNSOUGHT) {
		role->peek = SOUGHT;
		OK(fi_trecvmsg(node->ep, &wanted, FI_PEEK | FI_CLAIM));
	}
	return -FI_EAGAIN;
}

static void stray(void)
{
	/* A dial that is reset again and again may fail. */
	static int last_reset = -1;
	if (!one_in(restlessness))
		return;
	unsigned choice = below(&whim, 64);
	if (choice == 0) {
		if (!OK(fork()))
			_exit(0);
	} else if (choice < 8 && job.resets && last_reset < step) {
		reset_connections();
		last_reset = step;
	} else if (choice < 16) {
		usleep(below(&whim, 3000));
	} else {
		for (double end = now() + below(&whim, 1 << below(&whim, 10)) / 1e6; now() < end;)
			continue;
	}
}

static bool post(struct role *role)
{
	int index = role->posted;
	ssize_t result =
		(role->is_target ? receive : initiate)(role, slot(role, index), &role->has_ended[index]);
	if (result == -FI_EAGAIN)
		return false;
	OK(result);
	role->posted++;
	if (role->is_target && role->burst->receipt == CANCELLED && one_in(2)) {
		stray();
		fi_cancel(&node->ep->fid, &role->has_ended[index]);
	}
	return true;
}

/* A slot is the program's again once its operation has completed, so this overwrites it. */
static void complete(struct fi_cq_err_entry entry)
{
	CHECK(entry.op_context || !entry.err);
	bool *context = entry.op_context ?: &roles[2 * (entry.data >> 16) + 1].has_ended[entry.data & 0xffff];
	struct role *role = &roles[((char *)context - (char *)roles) / sizeof *roles];
	struct burst *it = role->burst;
	int index = context - role->has_ended;
	if (role->peek == SOUGHT) {
		CHECK(entry.err ? entry.err == FI_ENOMSG : entry.len == it->size);
		role->peek = entry.err ? UNSOUGHT : FOUND;
		return;
	}
	if (receives(role) && it->receipt == CANCELLED && entry.err == FI_ECANCELED) {
		role->posted--;
		return;
	}
	if (entry.err != (length_of(role) < it->size ? FI_ETRUNC : 0))
		FAIL("operation %d of burst %d, at its %s: %s", index, number(role),
		     role->is_target ? "target" : "initiator", fi_strerror(entry.err));
	CHECK(is_ours(role) && !*context);
	if (receives(role)) {
		CHECK_EQ(entry.len, length_of(role));
		CHECK(it->kind == SEND_UNTAGGED || entry.tag == (number(role) << 16 | index));
	}
	if (it->kind == FETCH_ADD)
		CHECK_EQ(word_at(slot(role, index) + 8), index);
	else if (!holds_the_source(role))
		CHECK_PATTERN_AT(slot(role, index), length_of(role), it->seed, index * it->size);
	fill_pattern(slot(role, index), it->size, SPENT);
	*context = true;
	role->completed++;
}

static void reap(bool may_sleep)
{
	struct fi_cq_tagged_entry got[16];
	size_t room = one_in(2) ? 1 : 1 + below(&whim, COUNT(got));
	if (may_sleep && job.waits == USES_DESCRIPTOR) {
		struct pollfd queue = { .events = POLLIN };
		OK(fi_control(&node->cq->fid, FI_GETWAIT, &queue.fd));
		if (!fi_trywait(node->fabric, &(struct fid *){ &node->cq->fid }, 1) && !is_over)
			poll(&queue, 1, 1000 * patience);
	}
	ssize_t count = may_sleep && job.waits == BLOCKS
				? fi_cq_sread(node->cq, got, room, NULL, 1000 * patience)
				: fi_cq_read(node->cq, got, room);
	struct fi_cq_err_entry entry = { 0 };
	if (count == -FI_EAVAIL) {
		CHECK_EQ(fi_cq_readerr(node->cq, &entry, 0), 1);
		complete(entry);
	} else if (count != -FI_EAGAIN) {
		for (int i = 0; i < OK(count); i++) {
			memcpy(&entry, &got[i], sizeof *got);
			complete(entry);
		}
	}
}

static void *read_the_queue(void *unused)
{
	note("job %u, the reader of rank %d", job.seed, rank);
	for (whim = job.seed; !is_over;)
		reap(true);
	return NULL;
}

/* A rank that is done need not call the library again for the others' sake. */
static void idle(bool is_away, double deadline)
{
	CHECK(now() < deadline);
	if (is_away || job.has_reader)
		usleep(20);
	else
		reap(false);
}

static void await_the_others(bool is_away)
{
	double deadline = now() + 2 * patience;
	int reached = ++board->barriers_reached[rank];
	for (int other = 0; other < job.ranks; other++)
		while (board->barriers_reached[other] < reached)
			idle(is_away, deadline);
}

static void work(void)
{
	for (double deadline = now() + patience;;) {
		struct role *unposted[COUNT(roles)];
		int choices = 0, owed = 0;
		EACH(role, roles)
			if (is_ours(role)) {
				owed += completions_of(role) - role->completed;
				if (role->posted < posts_of(role))
					unposted[choices++] = role;
			}
		/* A read that had to time out has missed a wake-up, even if it then found its completion. */
		CHECK(now() < deadline);
		if (!choices && !owed)
			return;
		bool is_stuck = !choices;
		for (struct role *role = choices ? unposted[below(&whim, choices)] : NULL; !is_stuck;) {
			is_stuck = !post(role);
			stray();
			if (role->posted == posts_of(role) || one_in(16))
				break;
		}
		if (job.has_reader && is_stuck) {
			sched_yield();
		} else if (!job.has_reader && (is_stuck || one_in(4))) {
			reap(!choices);
			stray();
		}
	}
}

/* Nothing tells the target of a plain write that it has landed. */
static bool has_landed(struct role *role)
{
	struct burst *it = role->burst;
	return pattern_extent(role->buffer.data, it->count * it->size, it->seed, 0) == it->count * it->size;
}

static void inspect(struct role *role, bool is_away)
{
	struct burst *it = role->burst;
	if (role->is_target && (it->kind == WRITE || it->kind == INJECT_WRITE))
		for (double deadline = now() + patience; !has_landed(role);)
			idle(is_away, deadline);
	if (role->is_target && it->kind == FETCH_ADD)
		CHECK_EQ(word_at(role->buffer.data), it->count);
	if (role->is_target && !is_message(it))
		window_close(node, board->windows[number(role)]);
	for (int i = 0; i < completions_of(role); i++)
		CHECK_PATTERN(slot(role, i), it->size, SPENT);
}

static void take_a_step(void)
{
	if (step % 10 == 0)
		restlessness = 2 << below(&whim, 12);
	bool is_away = one_in(restlessness < 100 ? 2 : 20);
	plan();
	describe("in");
	EACH(role, roles)
		if (is_ours(role))
			prepare(role);
	await_the_others(is_away);
	work();
	if (step == job.steps - 1)
		return;
	describe("after");
	await_the_others(is_away);
	EACH(role, roles)
		if (is_ours(role))
			inspect(role, is_away);
	await_the_others(is_away);
}

static _Noreturn void take_part(void)
{
	whim = scattered(job.seed * MOST_RANKS + rank);
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	signal(SIGCHLD, SIG_IGN);
	node = node_open(OPTIONS(.wait = job.waits == POLLS ? FI_WAIT_NONE : FI_WAIT_FD,
				 .threading = job.has_reader ? FI_THREAD_SAFE : FI_THREAD_DOMAIN,
				 .progress = job.is_automatic ? FI_PROGRESS_AUTO : FI_PROGRESS_MANUAL,
				 .order = FI_ORDER_ATOMIC_RAW | (job.orders_writes ? FI_ORDER_WAW : 0)));
	board->names[rank] = node_name(node);
	await_the_others(true);
	for (int peer = 0; peer < job.ranks; peer++)
		node_insert(node, board->names[peer]);
	EACH(role, roles)
		*role = (struct role){ .burst = &bursts[number(role)], .is_target = (role - roles) % 2 };
	pthread_t reader;
	CHECK(!job.has_reader || !pthread_create(&reader, NULL, read_the_queue, NULL));
	for (step = 0; step < job.steps; step++)
		take_a_step();
	is_over = true;
	if (job.has_reader && job.waits != POLLS)
		OK(fi_cq_signal(node->cq));
	CHECK(!job.has_reader || !pthread_join(reader, NULL));
	/* The simulated GPU driver demands that everything be released. */
	if (one_in(2) || memory->iface != FI_HMEM_SYSTEM)
		node_close(node);
	exit(0);
}

static void stop_for_a_moment(pid_t victim)
{
	OK(kill(victim, SIGSTOP));
	usleep(below(&whim, 5000));
	OK(kill(victim, SIGCONT));
}

static void cut_a_rail(void)
{
	int rail = below(&whim, RAILS);
	on(here, "ip link set eth%d down", rail);
	usleep(below(&whim, 300000));
	on(here, "ip link set eth%d up", rail);
}

static void run_job(unsigned seed, bool has_rails)
{
	whim = scattered(job.seed = seed);
	job.ranks = 2 + below(&whim, 1 + below(&whim, MOST_RANKS - 1));
	job.steps = one_in(2) ? 1 + below(&whim, 3) : MOST_STEPS;
	job.waits = one_in(2) ? POLLS : one_in(4) ? USES_DESCRIPTOR : BLOCKS;
	job.has_reader = one_in(4);
	job.is_automatic = one_in(6);
	job.orders_writes = one_in(5);
	/* It would reach a vendor's own sockets too, and `ofi_rxm` does not always recover from that. */
	job.resets = one_in(3) && !getenv("SELVEDGE_VENDOR_LIBRARY");
	job.is_stopped = one_in(4);
	memset(board, 0, sizeof *board);
	note("job %u", seed);

	pid_t ranks[MOST_RANKS];
	for (rank = 0; rank < job.ranks; rank++)
		if (!(ranks[rank] = OK(fork()))) {
			if (has_rails && rank % 2)
				go_there();
			take_part();
		}
	for (int left = job.ranks, status; left; usleep(below(&whim, 20000))) {
		pid_t *victim = &ranks[below(&whim, job.ranks)];
		if (*victim && OK(waitpid(*victim, &status, WNOHANG))) {
			CHECK_EQ(status, 0);
			*victim = 0, left--;
		} else if (*victim && job.is_stopped) {
			stop_for_a_moment(*victim);
		} else if (has_rails && one_in(4)) {
			cut_a_rail();
		}
	}
}

static void run_jobs(bool has_rails)
{
	int first = atoi(getenv("FIRST_JOB") ?: "0"), count = atoi(getenv("JOBS") ?: "12");
	board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	CHECK(board != MAP_FAILED);
	for (int seed = first; seed < first + count; seed++) {
		alarm(10 * patience);
		run_job(seed, has_rails);
	}
}

TEST(on_one_host) { run_jobs(false); }

TEST_ON(on_rails_that_fail, "selvedge")
{
	two_hosts(RAILS);
	run_jobs(true);
}
