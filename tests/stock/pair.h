/* What the cases share: an endpoint of ours and one of stock libfabric, which know each other as PEER. */
#pragma once

#include "harness.h"

#define STOCK(...) OPTIONS(.stock = true, .provider = "tcp", __VA_ARGS__)

struct mixed {
	struct node *ours, *stock;
};

static inline struct mixed introduce_pair(struct node *ours, struct node *stock)
{
	CHECK_EQ(node_insert(ours, node_name(stock)), PEER);
	CHECK_EQ(node_insert(stock, node_name(ours)), PEER);
	return (struct mixed){ ours, stock };
}

static inline struct mixed mixed_open(void)
{
	struct node *ours = node_open(OPTIONS(0));
	return introduce_pair(ours, node_open(STOCK()));
}

static inline ssize_t send_with(struct node *from, fi_addr_t to, struct buffer out, uint64_t tag,
				void *context, uint64_t flags)
{
	struct iovec piece = { out.data, out.size };
	struct fi_msg_tagged message = {
		.msg_iov = &piece, .iov_count = 1, .addr = to, .tag = tag, .context = context
	};
	return fi_tsendmsg(from->ep, &message, FI_COMPLETION | flags);
}

/* One message arrives whole, at a receive that takes it from `source` alone. */
static inline void pass_message(struct node *from, fi_addr_t destination, struct node *to, fi_addr_t source)
{
	struct buffer out = buffer_new(from, 1000, 5), in = buffer_new(to, 1000, 0);
	POST(fi_trecv(to->ep, in.data, in.size, NULL, source, 99, 0, CTX(99)));
	POST(send_with(from, destination, out, 99, CTX(98), FI_DELIVERY_COMPLETE));
	await(from, CTX(98));
	await(to, CTX(99));
	CHECK_PATTERN(in.data, in.size, 5);
}
