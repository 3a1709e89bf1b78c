/* Stands in front of libibverbs, to count calls and make them fail. Everything else is the real library. */
#include "common.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>

const char *const call_names[CALLS] = { "ibv_open_device", "ibv_alloc_pd",   "ibv_create_comp_channel",
					"ibv_create_cq",   "ibv_create_srq", "ibv_reg_mr",
					"ibv_create_qp",   "ibv_modify_qp",  "ibv_query_port" };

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

static bool must_fail(enum call call)
{
	long position = calls[call].made++ - calls[call].from, period = calls[call].period;
	if (position < 0 || (period ? position % period : position) >= calls[call].count)
		return false;
	calls[call].failed++;
	errno = ENOMEM;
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
#define OBJECT(call, make, destroy)                                                                          \
	MAKER(call, make)                                                                                    \
	int destroy(ARGUMENTS)                                                                               \
	{                                                                                                    \
		int status = REAL(destroy)(a, b, c, d, e);                                                   \
		calls[call].alive -= !status;                                                                \
		return status;                                                                               \
	}
#define ACTION(call, name)                                                                                   \
	int name(ARGUMENTS) { return must_fail(call) ? ENOMEM : REAL(name)(a, b, c, d, e); }

OBJECT(OPEN_DEVICE, ibv_open_device, ibv_close_device)
OBJECT(ALLOC_PD, ibv_alloc_pd, ibv_dealloc_pd)
OBJECT(CREATE_CHANNEL, ibv_create_comp_channel, ibv_destroy_comp_channel)
OBJECT(CREATE_CQ, ibv_create_cq, ibv_destroy_cq)
OBJECT(CREATE_SRQ, ibv_create_srq, ibv_destroy_srq)
OBJECT(REG_MR, ibv_reg_mr_iova2, ibv_dereg_mr)
MAKER(CREATE_QP, ibv_create_qp)
ACTION(QUERY_PORT, ibv_query_port)

/* The queue pair that was last modified, for as long as it lives. */
static _Atomic word latest_pair;

int ibv_modify_qp(ARGUMENTS)
{
	latest_pair = a;
	return must_fail(MODIFY_QP) ? ENOMEM : REAL(ibv_modify_qp)(a, b, c, d, e);
}

/* Waits while break_a_queue_pair() may be using one. A lock would be inherited by a forked child. */
static atomic_bool is_breaking;

int ibv_destroy_qp(ARGUMENTS)
{
	atomic_compare_exchange_strong(&latest_pair, &(word){ a }, 0);
	while (is_breaking)
		;
	int status = REAL(ibv_destroy_qp)(a, b, c, d, e);
	calls[CREATE_QP].alive -= !status;
	return status;
}

bool break_a_queue_pair(void)
{
	enum { STATE_ERROR = 6, MASK_STATE = 1 };
	int attributes[64] = { STATE_ERROR };
	is_breaking = true;
	word pair = atomic_exchange(&latest_pair, 0);
	bool is_broken = pair && !(int)REAL(ibv_modify_qp)(pair, (word)attributes, MASK_STATE, 0, 0);
	is_breaking = false;
	return is_broken;
}

bool hide_shared_receive_queues;

int ibv_query_device(ARGUMENTS)
{
	/* The place of max_srq in struct ibv_device_attr, whose header would clash with the definitions here.
	 */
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
