/* Short forms of the calls that most cases make. */
#pragma once

#include "harness.h"

/* Both sides of the usual switches between protocols. */
static const size_t sizes[] = { 0,    1,    8,     35,    36,    37,    64,    255,           1024,   4095,
				4096, 4097, 16384, 16385, 65535, 65536, 65537, 256 * KIB + 1, MIB + 3 };
/* One size for each protocol. */
static const size_t few_sizes[] = { 8, 3000, 20000, 300000 };

static inline void send_tagged(struct node *from, struct buffer out, fi_addr_t to, uint64_t tag,
			       void *context)
{
	POST(fi_tsend(from->ep, out.data, out.size, out.desc, to, tag, context));
}

static inline void receive_tagged(struct node *node, struct buffer in, uint64_t tag, void *context)
{
	POST(fi_trecv(node->ep, in.data, in.size, in.desc, FI_ADDR_UNSPEC, tag, 0, context));
}

static inline ssize_t send_with(struct node *from, struct buffer out, uint64_t tag, void *context,
				uint64_t flags)
{
	struct iovec range = { out.data, out.size };
	struct fi_msg_tagged message = { &range, &out.desc, 1, PEER, tag, 0, context, 0xda7a };
	return RETRY(fi_tsendmsg(from->ep, &message, flags));
}

static inline ssize_t receive_with(struct node *node, struct buffer in, fi_addr_t from, uint64_t tag,
				   void *context, uint64_t flags)
{
	struct iovec range = { in.data, in.size };
	struct fi_msg_tagged message = { &range, &in.desc, in.data != NULL, from, tag, 0, context };
	return RETRY(fi_trecvmsg(node->ep, &message, flags));
}

/* Returns once what `from` has sent to `to` so far has arrived: a message sent after it is in order. */
static inline void flush(struct node *from, fi_addr_t address, struct node *to)
{
	OK(receive_with(to, (struct buffer){ 0 }, FI_ADDR_UNSPEC, 0xf1a5, from, FI_COMPLETION));
	POST(fi_tinject(from->ep, NULL, 0, address, 0xf1a5));
	await(to, from);
}

static inline struct buffer part_of(struct buffer whole, size_t offset, size_t size)
{
	return (struct buffer){ whole.data + offset, size, whole.desc };
}
