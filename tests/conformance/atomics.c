/* fi_atomic(3): every operation on every datatype, against what C computes. */
#include "common.h"

#include <complex.h>

enum { ELEMENTS = 6, WIDEST = 32 };
enum family { INTEGER, REAL, COMPLEX };

/* Targets, operands and comparands that are equal, lower, higher, zero and negative in turn. */
static const int values[3][ELEMENTS] = { { 5, 0, -3, 7, 0, 12 },
					 { 3, 4, 6, 0, 0, -2 },
					 { 5, 1, -9, 7, -1, 10 } };

#define ORDERED(t, o, c)                                                                                     \
	case FI_MIN:                                                                                         \
		return o < t ? o : t;                                                                        \
	case FI_MAX:                                                                                         \
		return o > t ? o : t;                                                                        \
	case FI_CSWAP_LE:                                                                                    \
		return c <= t ? o : t;                                                                       \
	case FI_CSWAP_LT:                                                                                    \
		return c < t ? o : t;                                                                        \
	case FI_CSWAP_GE:                                                                                    \
		return c >= t ? o : t;                                                                       \
	case FI_CSWAP_GT:                                                                                    \
		return c > t ? o : t;
#define BITWISE(t, o, c)                                                                                     \
	ORDERED(t, o, c)                                                                                     \
	case FI_BOR:                                                                                         \
		return t | o;                                                                                \
	case FI_BAND:                                                                                        \
		return t & o;                                                                                \
	case FI_BXOR:                                                                                        \
		return t ^ o;                                                                                \
	case FI_MSWAP:                                                                                       \
		return (o & c) | (t & ~c);
#define NO_MORE(t, o, c)

/* Defines NAME_make, which gives the operands of element i, and NAME_holds, which judges its outcome. */
#define MODEL(name, type, scale, MORE)                                                                       \
	static type name##_apply(enum fi_op op, type t, type o, type c)                                      \
	{                                                                                                    \
		switch (op) {                                                                                \
			MORE(t, o, c)                                                                        \
		case FI_SUM:                                                                                 \
			return t + o;                                                                        \
		case FI_PROD:                                                                                \
			return t * o;                                                                        \
		case FI_LOR:                                                                                 \
			return t || o;                                                                       \
		case FI_LAND:                                                                                \
			return t && o;                                                                       \
		case FI_LXOR:                                                                                \
			return !t != !o;                                                                     \
		case FI_ATOMIC_WRITE:                                                                        \
			return o;                                                                            \
		case FI_CSWAP:                                                                               \
			return c == t ? o : t;                                                               \
		case FI_CSWAP_NE:                                                                            \
			return c != t ? o : t;                                                               \
		default:                                                                                     \
			return t;                                                                            \
		}                                                                                            \
	}                                                                                                    \
	static type name##_value(int row, int i) { return (type)(values[row][i] * (scale)); }                \
	static void name##_make(void *array, int row, int i) { ((type *)array)[i] = name##_value(row, i); }  \
	static bool name##_holds(const void *array, enum fi_op op, int i)                                    \
	{                                                                                                    \
		return ((const type *)array)[i] ==                                                           \
		       name##_apply(op, name##_value(0, i), name##_value(1, i), name##_value(2, i));         \
	}

#define TYPES(X)                                                                                             \
	X(INT8, int8_t, 9, BITWISE, INTEGER)                                                                 \
	X(UINT8, uint8_t, 9, BITWISE, INTEGER)                                                               \
	X(INT16, int16_t, 101, BITWISE, INTEGER)                                                             \
	X(UINT16, uint16_t, 101, BITWISE, INTEGER)                                                           \
	X(INT32, int32_t, 3001, BITWISE, INTEGER)                                                            \
	X(UINT32, uint32_t, 70001, BITWISE, INTEGER)                                                         \
	X(INT64, int64_t, 100000007ll, BITWISE, INTEGER)                                                     \
	X(UINT64, uint64_t, 50000000021ll, BITWISE, INTEGER)                                                 \
	X(INT128, __int128, (__int128)3 << 56, BITWISE, INTEGER)                                             \
	X(UINT128, unsigned __int128, ((__int128)1 << 70) + 1, BITWISE, INTEGER)                             \
	X(FLOAT, float, 1.25, ORDERED, REAL)                                                                 \
	X(DOUBLE, double, 1.25, ORDERED, REAL)                                                               \
	X(LONG_DOUBLE, long double, 1.25, ORDERED, REAL)                                                     \
	X(FLOAT_COMPLEX, float complex, 1.5 + 2 * I, NO_MORE, COMPLEX)                                       \
	X(DOUBLE_COMPLEX, double complex, 1.5 + 2 * I, NO_MORE, COMPLEX)                                     \
	X(LONG_DOUBLE_COMPLEX, long double complex, 1.5 + 2 * I, NO_MORE, COMPLEX)

#define DEFINE(name, type, scale, more, family) MODEL(name, type, scale, more)
#define DESCRIBE(name, type, scale, more, family)                                                            \
	{ #name, FI_##name, sizeof(type), family, name##_make, name##_holds },
TYPES(DEFINE)

static const struct type {
	const char *name;
	enum fi_datatype datatype;
	size_t size;
	enum family family;
	void (*make)(void *, int, int);
	bool (*holds)(const void *, enum fi_op, int);
} types[] = { TYPES(DESCRIBE) };

static bool has_meaning(const struct type *type, enum fi_op op)
{
	if (op == FI_BOR || op == FI_BAND || op == FI_BXOR || op == FI_MSWAP)
		return type->family == INTEGER;
	if (op == FI_MIN || op == FI_MAX || (op >= FI_CSWAP_LE && op <= FI_CSWAP_GT))
		return type->family != COMPLEX;
	return true;
}

enum form { PLAIN, FETCH, COMPARE };

static void every_pairing(enum form form, enum fi_op first, enum fi_op last)
{
	struct pair p = pair_open(OPTIONS(.order = FI_ORDER_SAW));
	struct fid_ep *ep = p.a->ep;
	_Alignas(16) char host[ELEMENTS * WIDEST] = { 0 };
	struct buffer rows[3] = { buffer_new(p.b, sizeof host, 0), buffer_new(p.a, sizeof host, 0),
				  buffer_new(p.a, sizeof host, 0) };
	struct buffer target = rows[0], operand = rows[1], compare = rows[2],
		      result = buffer_new(p.a, sizeof host, 0);
	struct window w = buffer_expose(p.b, target, FI_REMOTE_READ | FI_REMOTE_WRITE);
	EACH(type, types)
		for (enum fi_op op = first; op <= last; op++) {
			note("%s on %s", fi_tostr(&op, FI_TYPE_ATOMIC_OP), type->name);
			size_t most = 0;
			int valid = form == PLAIN   ? fi_atomicvalid(ep, type->datatype, op, &most)
				    : form == FETCH ? fi_fetch_atomicvalid(ep, type->datatype, op, &most)
						    : fi_compare_atomicvalid(ep, type->datatype, op, &most);
			if (!has_meaning(type, op) || (form == PLAIN && op == FI_ATOMIC_READ)) {
				FAILS(valid, FI_EOPNOTSUPP);
				continue;
			}
			CHECK(valid == 0 && most >= ELEMENTS);
			for (int row = 0; row < 3; row++) {
				for (int i = 0; i < ELEMENTS; i++)
					type->make(host, row, i);
				memory->store(rows[row].data, host, sizeof host);
			}
			fill_pattern(result.data, result.size, 1);
			POST(form == PLAIN ? fi_atomic(ep, operand.data, ELEMENTS, operand.desc, PEER,
						       w.address, w.key, type->datatype, op, CTX(1))
			     : form == FETCH
				     ? fi_fetch_atomic(ep, operand.data, ELEMENTS, operand.desc, result.data,
						       result.desc, PEER, w.address, w.key, type->datatype,
						       op, CTX(1))
				     : fi_compare_atomic(ep, operand.data, ELEMENTS, operand.desc,
							 compare.data, compare.desc, result.data, result.desc,
							 PEER, w.address, w.key, type->datatype, op, CTX(1)));
			CHECK_EQ(await(p.a, CTX(1)).flags, FI_ATOMIC | (form == PLAIN ? FI_WRITE : FI_READ));
			flush(p.a, PEER, p.b);
			memory->load(host, target.data, sizeof host);
			for (int i = 0; i < ELEMENTS; i++)
				if (!type->holds(host, op, i))
					FAIL("element %d of the target is wrong", i);
			memory->load(host, result.data, sizeof host);
			for (int i = 0; form != PLAIN && i < ELEMENTS; i++)
				if (!type->holds(host, FI_ATOMIC_READ, i))
					FAIL("element %d of the result is wrong", i);
		}
}

TEST(plain) { every_pairing(PLAIN, FI_MIN, FI_ATOMIC_WRITE); }
TEST(fetch) { every_pairing(FETCH, FI_MIN, FI_ATOMIC_WRITE); }
TEST(compare) { every_pairing(COMPARE, FI_CSWAP, FI_MSWAP); }

/* The cases below are about the calls and not the memory, so they use the host's. */
static struct window expose(struct node *node, void *data, size_t size, struct fid_mr **mr)
{
	OK(fi_mr_reg(node->domain, data, size, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 7, 0, mr, NULL));
	return (struct window){ 0, fi_mr_key(*mr), *mr };
}

TEST(in_the_order_that_mpich_needs)
{
	enum { ROUNDS = 200 };
	struct pair p = pair_open(OPTIONS(.order = FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW |
						   FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW));
	struct fi_ep_attr *attr = p.a->info->ep_attr;
	CHECK(attr->max_order_raw_size >= 8 && attr->max_order_war_size >= 8 &&
	      attr->max_order_waw_size >= 8);
	uint64_t target = 0, one = 1, seen[ROUNDS][2];
	struct fid_mr *mr;
	struct window w = expose(p.b, &target, 8, &mr);
	for (uint64_t i = 0; i < ROUNDS; i++) {
		uint64_t value = 10 * i;
		POST(fi_inject_atomic(p.a->ep, &value, 1, PEER, 0, w.key, FI_UINT64, FI_ATOMIC_WRITE));
		POST(fi_fetch_atomic(p.a->ep, &one, 1, NULL, &seen[i][0], NULL, PEER, 0, w.key, FI_UINT64,
				     FI_SUM, CTX(1)));
		POST(fi_fetch_atomic(p.a->ep, NULL, 1, NULL, &seen[i][1], NULL, PEER, 0, w.key, FI_UINT64,
				     FI_ATOMIC_READ, CTX(1)));
	}
	for (int i = 0; i < 2 * ROUNDS; i++)
		await(p.a, CTX(1));
	for (int i = 0; i < ROUNDS; i++)
		CHECK(seen[i][0] == 10 * i && seen[i][1] == 10 * i + 1);
	CHECK_QUIET(p.a);
	OK(fi_close(&mr->fid));
}

TEST(vector_and_message_forms)
{
	struct pair p = pair_open(OPTIONS(0));
	struct fid_ep *ep = p.a->ep;
	int32_t target[4] = { 0 }, operand[4] = { 1, 2, 3, 4 }, compare[4] = { 4, 0, 12, 0 }, result[4];
	struct fid_mr *mr;
	uint64_t key = expose(p.b, target, sizeof target, &mr).key;
	struct fi_ioc operands[] = { { operand, 1 }, { operand + 1, 3 } },
		      results[] = { { result, 3 }, { result + 3, 1 } };
	struct fi_ioc compares[] = { { compare, 2 }, { compare + 2, 2 } };
	struct fi_rma_ioc ranges[] = { { 0, 2, key }, { 8, 2, key } };
	struct fi_msg_atomic message = { operands, NULL, 2, PEER, ranges, 2, FI_INT32, FI_SUM, CTX(1) };
#define EXPECT(array, ...) CHECK(!memcmp(array, (int32_t[]){ __VA_ARGS__ }, 16))

	POST(fi_atomicv(ep, operands, NULL, 2, PEER, 0, key, FI_INT32, FI_SUM, CTX(1)));
	await(p.a, CTX(1));
	POST(fi_atomicmsg(ep, &message, FI_DELIVERY_COMPLETE));
	await(p.a, CTX(1));
	EXPECT(target, 2, 4, 6, 8);
	POST(fi_fetch_atomicv(ep, operands, NULL, 2, results, NULL, 2, PEER, 0, key, FI_INT32, FI_SUM,
			      CTX(1)));
	await(p.a, CTX(1));
	EXPECT(result, 2, 4, 6, 8);
	POST(fi_fetch_atomicmsg(ep, &message, results, NULL, 2, 0));
	await(p.a, CTX(1));
	EXPECT(result, 3, 6, 9, 12);
	POST(fi_compare_atomicv(ep, operands, NULL, 2, compares, NULL, 2, results, NULL, 2, PEER, 0, key,
				FI_INT32, FI_CSWAP, CTX(1)));
	await(p.a, CTX(1));
	EXPECT(target, 1, 8, 3, 16);
	message.op = FI_CSWAP_LT;
	POST(fi_compare_atomicmsg(ep, &message, compares, NULL, 2, results, NULL, 2, 0));
	await(p.a, CTX(1));
	EXPECT(result, 1, 8, 3, 16);
	EXPECT(target, 1, 2, 3, 4);
	OK(fi_close(&mr->fid));
}

TEST(the_largest_count_and_no_more)
{
	struct pair p = pair_open(OPTIONS(0));
	struct fi_atomic_attr attr;
	size_t most;
	OK(fi_compare_atomicvalid(p.a->ep, FI_UINT32, FI_CSWAP, &most));
	OK(fi_query_atomic(p.a->domain, FI_UINT32, FI_CSWAP, &attr, FI_COMPARE_ATOMIC));
	CHECK(attr.count == most && attr.size == 4);
	size_t size = 4 * most;
	struct buffer target = buffer_new(p.b, size + 4, 1), operand = buffer_new(p.a, size + 4, 2);
	struct buffer compare = buffer_new(p.a, size + 4, 1), result = buffer_new(p.a, size + 4, 0);
	struct window w = buffer_expose(p.b, target, FI_REMOTE_READ | FI_REMOTE_WRITE);
	for (size_t count = most + 1; count >= most; count--) {
		ssize_t posted = RETRY(fi_compare_atomic(
			p.a->ep, operand.data, count, operand.desc, compare.data, compare.desc, result.data,
			result.desc, PEER, w.address, w.key, FI_UINT32, FI_CSWAP, CTX(1)));
		CHECK(count == most ? posted == 0 : posted == -FI_EMSGSIZE || posted == -FI_EINVAL);
	}
	await(p.a, CTX(1));
	CHECK_PATTERN(result.data, size, 1);
	CHECK_PATTERN(target.data, size, 2);
}
