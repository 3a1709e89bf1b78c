/* What ends a blocking read: a result, whichever thread caused it, a signal handler, or cancellation. */
#include "support.h"

#include <signal.h>
#include <stdatomic.h>

enum { THREADS = 3, LONG = 3 << 20 };

static struct fid_cq *queue;
static struct fid_cntr *counter;
static struct fid_eq *events;
static struct fid_wait *set;

static long read_queue(void) { return fi_cq_sread(queue, &(struct fi_cq_tagged_entry){ 0 }, 1, NULL, -1); }

static long read_queue_from(void)
{
	return fi_cq_sreadfrom(queue, &(struct fi_cq_tagged_entry){ 0 }, 1, &(fi_addr_t){ 0 }, NULL, -1);
}

static uint64_t threshold = 1;

static long wait_for_counter(void) { return fi_cntr_wait(counter, threshold, -1); }
static long wait_for_set(void) { return fi_wait(set, -1); }

static long read_events(void)
{
	return fi_eq_sread(events, &(uint32_t){ 0 }, &(struct fi_eq_entry){ 0 }, sizeof(struct fi_eq_entry),
			   -1, 0);
}

struct reader {
	long (*read)(void);
	pthread_t thread;
	atomic_int id;
	atomic_bool has_returned;
	long result;
};

static void *run_reader(void *argument)
{
	struct reader *reader = argument;
	sigset_t mask;
	reader->id = gettid();
	reader->result = reader->read();
	CHECK(!pthread_sigmask(SIG_BLOCK, NULL, &mask) && !sigismember(&mask, SIGUSR1));
	reader->has_returned = true;
	return NULL;
}

/* The letter that ps shows. */
static char state_of(int thread)
{
	char path[64], state = 0;
	snprintf(path, sizeof path, "/proc/self/task/%d/stat", thread);
	FILE *file = fopen(path, "r");
	if (file && fscanf(file, "%*d %*s %c", &state) + fclose(file) != 1)
		state = 0;
	return state;
}

/* Returns once the thread has been seen asleep, twice. */
static void start_reader(struct reader *reader, long (*read)(void))
{
	*reader = (struct reader){ read };
	CHECK_EQ(pthread_create(&reader->thread, NULL, run_reader, reader), 0);
	for (int seen = 0; seen < 2; seen++) {
		usleep(1000);
		UNTIL(reader->id && state_of(reader->id) == 'S');
	}
}

static long result_of(struct reader *reader)
{
	UNTIL(reader->has_returned);
	CHECK_EQ(pthread_join(reader->thread, NULL), 0);
	return reader->result;
}

static void ignore(int number) {}

static void interrupt(struct reader *reader, int code)
{
	/* Again and again, since one that comes before the read has blocked does not count. */
	UNTIL(reader->has_returned)
	CHECK_EQ(pthread_kill(reader->thread, SIGUSR1), 0);
	FAILS(result_of(reader), code);
}

static void cancel(struct reader *reader, int unused)
{
	void *result;
	CHECK_EQ(pthread_cancel(reader->thread), 0);
	UNTIL(!pthread_tryjoin_np(reader->thread, &result));
	CHECK(result == PTHREAD_CANCELED);
}

/* Several threads block on each kind of object, and the last to come is ended first. */
static void end_each_read(void (*end)(struct reader *, int code))
{
	static const struct {
		long (*read)(void);
		int code;
	} kinds[] = { { read_queue, FI_EAGAIN },
		      { read_queue_from, FI_EAGAIN },
		      { wait_for_counter, FI_EINTR },
		      { read_events, FI_EAGAIN },
		      { wait_for_set, FI_EINTR } };
	struct pair p =
		pair_open(OPTIONS(.wait = FI_WAIT_UNSPEC, .threading = FI_THREAD_SAFE, .counters = true));
	struct reader readers[THREADS];
	pair_connect(p);
	p.a->paused = true;
	queue = p.a->cq;
	counter = p.a->writes;
	events = open_events(p.a->fabric);
	OK(fi_wait_open(p.a->fabric, &(struct fi_wait_attr){ FI_WAIT_UNSPEC }, &set));
	struct fid_cq *member = open_queue(p.a->domain, FI_WAIT_SET, set);
	OK(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = ignore, .sa_flags = SA_RESTART }, NULL));
	EACH(kind, kinds) {
		note("read %td", kind - kinds);
		EACH(reader, readers)
			start_reader(reader, kind->read);
		for (int i = THREADS; i--;) {
			CHECK(!readers[i].has_returned);
			end(&readers[i], kind->code);
		}
	}

	int descriptors = open_descriptors();
	start_reader(readers, read_queue);
	POST(fi_send(p.a->ep, NULL, 0, NULL, PEER, NULL));
	CHECK_EQ(result_of(readers), 1);
	CHECK(open_descriptors() <= descriptors);
	CLOSED(member);
	CLOSED(set);
	CLOSED(events);
}

TEST(a_signal_ends_the_read_of_the_thread_that_it_reaches) { end_each_read(interrupt); }
TEST(a_blocked_thread_can_be_cancelled) { end_each_read(cancel); }

static struct window flooded;
static atomic_bool is_flooding;
static atomic_long writes;

static void *flood(void *node)
{
	while (is_flooding)
		writes += !fi_inject_write(((struct node *)node)->ep, "", 1, PEER, flooded.address,
					   flooded.key);
	return NULL;
}

TEST(a_read_that_is_busy_serving_a_peer_can_be_interrupted_or_cancelled)
{
	void (*const ends[])(struct reader *, int) = { interrupt, cancel };
	struct pair p = pair_open(OPTIONS(.wait = FI_WAIT_UNSPEC, .threading = FI_THREAD_SAFE));
	flooded = buffer_expose(p.a, buffer_new(p.a, 8, 0), FI_REMOTE_WRITE);
	pair_connect(p);
	p.a->paused = is_flooding = true;
	queue = p.a->cq;
	OK(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = ignore }, NULL));
	pthread_t writer;
	CHECK_EQ(pthread_create(&writer, NULL, flood, p.b), 0);
	EACH(end, ends) {
		struct reader reader = { read_queue };
		CHECK_EQ(pthread_create(&reader.thread, NULL, run_reader, &reader), 0);
		UNTIL(reader.id);
		long before = writes;
		UNTIL(writes > before + 10000);
		(*end)(&reader, FI_EAGAIN);
	}
	is_flooding = p.a->paused = false;
	CHECK_EQ(pthread_join(writer, NULL), 0);
}

enum operation { SEND, RECEIVE_WHAT_HAS_COME, WRITE, READ, FETCH_ATOMIC, OPERATIONS };

/* One thread sleeps, and another starts an operation and makes no further call on that endpoint. */
static void wake_by_each_operation(bool on_counter)
{
	static const size_t sizes[] = { 8, 40 * KIB, LONG };
	struct pair p =
		pair_open(OPTIONS(.wait = FI_WAIT_UNSPEC, .threading = FI_THREAD_SAFE, .counters = true));
	struct buffer near = buffer_new(p.a, LONG, 1), far = buffer_new(p.b, LONG, 2);
	struct window w = buffer_expose(p.b, far, FI_REMOTE_READ | FI_REMOTE_WRITE);
	struct fid_cntr *counters[] = { p.a->sent, p.a->received, p.a->writes, p.a->reads, p.a->reads };
	struct reader reader;
	queue = p.a->cq;
	EACH(size, sizes)
		for (enum operation operation = 0; operation < OPERATIONS; operation++) {
			note("operation %d, of %zu bytes", operation, *size);
			if (operation == SEND)
				POST(fi_recv(p.b->ep, far.data, *size, NULL, FI_ADDR_UNSPEC, CTX(2)));
			if (operation == RECEIVE_WHAT_HAS_COME)
				POST(fi_send(p.b->ep, far.data, *size, NULL, PEER, CTX(2)));
			progress_for(0.003);
			p.a->paused = true;
			counter = counters[operation];
			threshold = fi_cntr_read(counter) + 1;
			start_reader(&reader, on_counter ? wait_for_counter : read_queue);
			struct fid_ep *ep = p.a->ep;
			if (operation == SEND)
				POST(fi_send(ep, near.data, *size, NULL, PEER, CTX(1)));
			else if (operation == RECEIVE_WHAT_HAS_COME)
				POST(fi_recv(ep, near.data, *size, NULL, FI_ADDR_UNSPEC, CTX(1)));
			else if (operation == WRITE)
				POST(fi_write(ep, near.data, *size, NULL, PEER, w.address, w.key, CTX(1)));
			else if (operation == READ)
				POST(fi_read(ep, near.data, *size, NULL, PEER, w.address, w.key, CTX(1)));
			else
				POST(fi_fetch_atomic(ep, near.data, *size == 8 ? 1 : 100, NULL,
						     near.data + KIB, NULL, PEER, w.address, w.key, FI_UINT64,
						     FI_SUM, CTX(1)));
			CHECK_EQ(result_of(&reader), !on_counter);
			p.a->paused = false;
			if (on_counter)
				await(p.a, CTX(1));
			if (operation <= RECEIVE_WHAT_HAS_COME)
				await(p.b, CTX(2));
		}
}

TEST(any_operation_wakes_a_queues_reader) { wake_by_each_operation(false); }
TEST(any_operation_wakes_a_counters_reader) { wake_by_each_operation(true); }

TEST(one_threads_look_does_not_take_anothers_wake_up)
{
	struct node *node = node_open(OPTIONS(.threading = FI_THREAD_SAFE));
	struct reader reader;
	counter = open_counter(node->domain, FI_WAIT_FD, NULL);
	for (threshold = 1; threshold <= 30; threshold++) {
		start_reader(&reader, wait_for_counter);
		OK(fi_cntr_add(counter, 1));
		UNTIL(!fi_trywait(node->fabric, &(struct fid *){ &counter->fid }, 1));
		CHECK_EQ(result_of(&reader), 0);
	}
	CLOSED(counter);
}

/* Beyond a few, a queue does not poll its idle endpoints. */
TEST(any_of_many_idle_endpoints_wakes_the_reader)
{
	struct node *host = node_open(OPTIONS(.threading = FI_THREAD_SAFE)), *peer = node_open(OPTIONS(0));
	struct buffer out = buffer_new(peer, LONG, 1), in = buffer_new(host, LONG, 0);
	struct fid_ep *endpoints[10];
	fi_addr_t back = node_insert(host, node_name(peer));
	struct reader reader;
	queue = open_queue(host->domain, FI_WAIT_UNSPEC, NULL);
	EACH(ep, endpoints) {
		OK(fi_endpoint(host->domain, host->info, ep, NULL));
		OK(fi_ep_bind(*ep, &host->av->fid, 0));
		OK(fi_ep_bind(*ep, &queue->fid, FI_TRANSMIT | FI_RECV));
		OK(fi_enable(*ep));
		CHECK_EQ(node_insert(peer, name_of(&(*ep)->fid)), ep - endpoints);
	}
	for (int round = 0; round < 3; round++)
		EACH(ep, endpoints) {
			size_t size = round ? LONG : 8;
			note("round %d, endpoint %td", round, ep - endpoints);
			for (double end = now() + 0.004; now() < end;)
				FAILS(fi_cq_read(queue, &(struct fi_cq_tagged_entry){ 0 }, 1), FI_EAGAIN);
			start_reader(&reader, read_queue);
			if (round < 2) {
				POST(fi_recv(*ep, in.data, size, NULL, FI_ADDR_UNSPEC, NULL));
				POST(fi_send(peer->ep, out.data, size, NULL, ep - endpoints, CTX(1)));
			} else {
				POST(fi_recv(peer->ep, out.data, size, NULL, FI_ADDR_UNSPEC, CTX(1)));
				POST(fi_send(*ep, in.data, size, NULL, back, NULL));
			}
			CHECK_EQ(result_of(&reader), 1);
			await(peer, CTX(1));
			if (round == 2)
				CLOSED(*ep);
		}
	CHECK_PATTERN(in.data, LONG, 1);
	CLOSED(queue);
}
