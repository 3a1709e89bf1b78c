/* Stands in front of libibverbs, to count calls and make them fail. Everything else is the real library. */
#include "common.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>

const char *const call_names[CALLS] = { "ibv_open_device", "ibv_alloc_pd",   "ibv_create_comp_channel",
					"ibv_create_cq",   "ibv_create_srq", "ibv_reg_mr",
					"ibv_create_qp",   "ibv_modify_qp",  "ibv_query_port",
					"ibv_query_qp" };

static struct {
	atomic_long made, failed, alive, from, count, period;
} calls[CALLS];

long calls_made(enum call call) { return calls[call].made; }
long calls_failed(enum call call) { return calls[call].failed; }
long objects_alive(enum call call) { return calls[call].alive; }

void make_fail(enum call call, int skip, int count, int period)
{
	calls[call].from = calls[call].made + skip;
	calls[call].period = period;
	calls[call].failed = 0;
	calls[call].count = count;
}

void stop_failing(void)
{
	EACH(call, calls)
		call->count = 0;
}

void check_no_leak(void)
{
	for (enum call call = 0; call < CALLS; call++)
		UNTIL(objects_alive(call) == 0);
	CHECK_EQ(number_in("/proc/self/status", "VmPin:"), 0);
}

int failure_code = ENOMEM;

static bool must_fail(enum call call)
{
	long position = calls[call].made++ - calls[call].from, period = calls[call].period;
	if (position < 0 || (period ? position % period : position) >= calls[call].count)
		return false;
	calls[call].failed++;
	errno = failure_code;
	return true;
}

/* Every argument and result is a pointer or an integer, so one type serves for all. */
typedef intptr_t word;
typedef word function(word, word, word, word, word);
#define ARGUMENTS word a, word b, word c, word d, word e
#define REAL(name)                                                                                           \
	({                                                                                                   \
		static function *_Atomic real;                                                               \
		if (!real)                                                                                   \
			real = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), #name);                            \
		real;                                                                                        \
	})

#define MAKER(call, name)                                                                                    \
	word name(ARGUMENTS)                                                                                 \
	{                                                                                                    \
		word object = must_fail(call) ? 0 : REAL(name)(a, b, c, d, e);                               \
		calls[call].alive += object != 0;                                                            \
		return object;                                                                               \
	}
#define DESTROYER(call, destroy)                                                                             \
	int destroy(ARGUMENTS)                                                                               \
	{                                                                                                    \
		int status = REAL(destroy)(a, b, c, d, e);                                                   \
		calls[call].alive -= !status;                                                                \
		return status;                                                                               \
	}
#define OBJECT(call, make, destroy) MAKER(call, make) DESTROYER(call, destroy)
#define ACTION(call, name)                                                                                   \
	int name(ARGUMENTS) { return must_fail(call) ? failure_code : REAL(name)(a, b, c, d, e); }

DESTROYER(OPEN_DEVICE, ibv_close_device)
OBJECT(ALLOC_PD, ibv_alloc_pd, ibv_dealloc_pd)
OBJECT(CREATE_CHANNEL, ibv_create_comp_channel, ibv_destroy_comp_channel)
OBJECT(CREATE_CQ, ibv_create_cq, ibv_destroy_cq)
OBJECT(CREATE_SRQ, ibv_create_srq, ibv_destroy_srq)
OBJECT(REG_MR, ibv_reg_mr_iova2, ibv_dereg_mr)
MAKER(CREATE_QP, ibv_create_qp)
ACTION(QUERY_PORT, ibv_query_port)
ACTION(QUERY_QP, ibv_query_qp)

/* The starts of struct ibv_send_wr and struct ibv_wc, and values from verbs.h. */
struct work_request {
	word id, next, pieces;
	int piece_count, opcode, flags, immediate;
	uint64_t address;
	uint32_t key;
};
struct work_completion {
	word id;
	int status, opcode, rest[8];
};
enum { WR_WRITE = 0, WR_READ = 4, WR_SWAP = 5, WR_ADD = 6, WC_READ = 2, WC_FLUSHED = 5 };
/* Places in struct ibv_context, in words. */
enum { POLL_CQ = 12, POST_SEND = 26 };

bool watch_requests;
_Atomic enum completions completions;
_Atomic enum wire wire;
struct remote first_read, misdirected_read;
static _Atomic word muted_pair;
static atomic_long posted[REQUESTS];
static int (*real_post)(word, struct work_request *, word), (*real_poll)(word, int, struct work_completion *);

long requests_posted(enum request request) { return posted[request]; }

static int post(word pair, struct work_request *request, word refused)
{
	int opcode = request->piece_count ? request->opcode : -1;
	CHECK(!request->next);
	posted[opcode == WR_WRITE                      ? WRITES
	       : opcode == WR_READ                     ? READS
	       : opcode == WR_SWAP || opcode == WR_ADD ? ATOMICS
						       : OTHERS]++;
	if (opcode == WR_READ && !first_read.key)
		first_read = (struct remote){ request->address, request->key };
	if (opcode == WR_READ && misdirected_read.key)
		request->address = misdirected_read.address, request->key = misdirected_read.key,
		misdirected_read.key = 0;
	if (wire == MUTE && opcode == WR_WRITE)
		muted_pair = pair;
	if (pair == muted_pair)
		return wire == CUT ? EINVAL : 0;
	return real_post(pair, request, refused);
}

static int poll_queue(word queue, int room, struct work_completion *entries)
{
	enum completions fate = completions;
	int count = fate == HELD ? 0 : real_poll(queue, room, entries);
	for (int i = 0; i < count && fate == LOST; i++)
		if (!entries[i].status && entries[i].opcode == WC_READ)
			entries[i].status = WC_FLUSHED, completions = DELIVERED;
	return count;
}

word ibv_open_device(ARGUMENTS)
{
	void **context = must_fail(OPEN_DEVICE) ? NULL : (void **)REAL(ibv_open_device)(a, b, c, d, e);
	calls[OPEN_DEVICE].alive += context != NULL;
	if (context && watch_requests) {
		real_post = context[POST_SEND], real_poll = context[POLL_CQ];
		context[POST_SEND] = post, context[POLL_CQ] = poll_queue;
	}
	return (word)context;
}

/* The queue pair that was last modified, for as long as it lives. */
static _Atomic word latest_pair;

/* Values from verbs.h, which would clash with the definitions here, and places in struct ibv_qp_attr. */
enum { STATE_RESET = 0, STATE_RECEIVING = 2, STATE_SENDING = 3, STATE_ERROR = 6, MASK_STATE = 1 };
enum { EVENT_LAST_RECEIVE = 16, TRAFFIC_CLASS = 78, TIMEOUT = 130 };
struct event {
	word pair;
	int type;
};

bool hasten_retries;
_Atomic int latest_traffic_class, last_receive_events;
_Atomic double longest_halt;
static __thread double halted_at;
/* The queue pair whose event this thread is to find. */
static __thread word unreported;

int ibv_modify_qp(ARGUMENTS)
{
	int state = *(int *)b;
	latest_pair = a;
	if (state == STATE_RECEIVING)
		latest_traffic_class = ((uint8_t *)b)[TRAFFIC_CLASS];
	if (state == STATE_SENDING && hasten_retries)
		((uint8_t *)b)[TIMEOUT] = 12;
	if (state == STATE_ERROR)
		halted_at = now();
	if (state == STATE_ERROR && last_receive_events > 0) {
		last_receive_events--;
		unreported = a;
	}
	return must_fail(MODIFY_QP) ? failure_code : REAL(ibv_modify_qp)(a, b, c, d, e);
}

static __thread bool is_false_event;

int ibv_get_async_event(ARGUMENTS)
{
	if (!(is_false_event = unreported))
		return REAL(ibv_get_async_event)(a, b, c, d, e);
	*(struct event *)b = (struct event){ unreported, EVENT_LAST_RECEIVE };
	return unreported = 0;
}

void ibv_ack_async_event(ARGUMENTS)
{
	if (!is_false_event)
		REAL(ibv_ack_async_event)(a, b, c, d, e);
}

uint16_t false_partition_key;

int ibv_query_pkey(ARGUMENTS)
{
	int status = REAL(ibv_query_pkey)(a, b, c, d, e);
	if (false_partition_key)
		*(uint16_t *)d = htobe16(false_partition_key);
	return status;
}

/* Waits while move_latest_pair() may be using one. A lock would be inherited by a forked child. */
static atomic_bool is_breaking;

int ibv_destroy_qp(ARGUMENTS)
{
	atomic_compare_exchange_strong(&latest_pair, &(word){ a }, 0);
	atomic_compare_exchange_strong(&muted_pair, &(word){ a }, 0);
	while (is_breaking)
		;
	CHECK(unreported != a);
	if (halted_at && now() - halted_at > longest_halt)
		longest_halt = now() - halted_at;
	halted_at = 0;
	int status = REAL(ibv_destroy_qp)(a, b, c, d, e);
	calls[CREATE_QP].alive -= !status;
	return status;
}

static bool move_latest_pair(int state)
{
	int attributes[64] = { state };
	is_breaking = true;
	word pair = atomic_exchange(&latest_pair, 0);
	bool is_broken = pair && !(int)REAL(ibv_modify_qp)(pair, (word)attributes, MASK_STATE, 0, 0);
	is_breaking = false;
	return is_broken;
}

bool break_a_queue_pair(void) { return move_latest_pair(STATE_ERROR); }
bool silence_a_queue_pair(void) { return move_latest_pair(STATE_RESET); }

bool hide_shared_receive_queues;

int ibv_query_device(ARGUMENTS)
{
	/* Its place in struct ibv_device_attr. */
	enum { MAX_SRQ = 212 };
	int status = REAL(ibv_query_device)(a, b, c, d, e);
	if (hide_shared_receive_queues)
		*(int *)(b + MAX_SRQ) = 0;
	return status;
}

word ibv_reg_mr(word domain, word start, word size, word access)
{
	return ibv_reg_mr_iova2(domain, start, size, start, access);
}
