#include "client.h"

#include <sys/socket.h>

void open_domain(struct client *c)
{
	OK(fi_fabric(c->info->fabric_attr, &c->fabric, NULL));
	OK(fi_domain(c->fabric, c->info, &c->domain, NULL));
}

void open_endpoint(struct client *c, struct fi_cq_attr *queue)
{
	OK(fi_av_open(c->domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &c->av, NULL));
	OK(fi_cq_open(c->domain, queue, &c->cq, NULL));
	OK(fi_endpoint(c->domain, c->info, &c->ep, NULL));
	OK(fi_ep_bind(c->ep, &c->av->fid, 0));
}

void connect_client(struct client *c, size_t room_for_name, uint64_t access)
{
	char name[128] = "";
	OK(fi_enable(c->ep));
	OK(fi_getname(&c->ep->fid, name, &room_for_name));
	tell(c->other, name, sizeof name);
	hear(c->other, name, sizeof name);
	CHECK_EQ(fi_av_insert(c->av, name, 1, &c->peer, 0, NULL), 1);

	c->mine = 1 + (getpid() < c->other.pid);
	c->theirs = 3 - c->mine;
	c->heap = memory->allocate(HEAP);
	fill_pattern(c->heap, HEAP, 0);
	fill_pattern(c->heap, LONG, c->mine);
	struct fi_mr_attr attr = { &(struct iovec){ c->heap, HEAP }, 1,
				   access | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE,
				   .iface = FI_HMEM_CUDA };
	OK(fi_mr_regattr(c->domain, &attr, 0, &c->mr));
	if (c->info->domain_attr->mr_mode & FI_MR_ENDPOINT)
		OK(fi_mr_bind(c->mr, &c->ep->fid, 0) ?: fi_mr_enable(c->mr));
	bool virtual = c->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
	c->far = (struct window){ virtual ? (uintptr_t)c->heap : 0, fi_mr_key(c->mr) };
	tell(c->other, &c->far, sizeof c->far);
	hear(c->other, &c->far, sizeof c->far);
}

bool drive(struct client *c)
{
	FAILS(fi_cq_read(c->cq, NULL, 0) ?: -FI_EAGAIN, FI_EAGAIN);
	return false;
}

void barrier(struct client *c)
{
	char token = 0;
	tell(c->other, &token, 1);
	UNTIL(drive(c) || recv(c->other.channel, &token, 1, MSG_DONTWAIT) == 1);
}

void close_client(struct client *c)
{
	struct fid *all[] = { &c->mr->fid, &c->ep->fid,     &c->cq->fid,    (struct fid *)c->counter,
			      &c->av->fid, &c->domain->fid, &c->fabric->fid };
	barrier(c);
	EACH(object, all)
		OK(*object ? fi_close(*object) : 0);
	fi_freeinfo(c->all);
	memory->release(c->heap);
}
