/* Processes for `why` and `top` to look at: crowd WAY COUNT [NAME]
 *
 * It prints their pids, one a line, when all have their endpoints. They end with it. Each waits for tag 1
 * from the next, asleep unless it is told otherwise.
 *
 *   ring     just that
 *   spin     they poll
 *   meshed   each has first sent a message to every other
 *   forked   their parent has an endpoint already
 *   stream   the first sends the second a message of 1,000 bytes every millisecond, which that receives
 *   reset    the same, and the first resets its TCP connection after 50
 *   flood    the first sends the second messages with a new tag each, for as long as it can
 */
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_tagged.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#define OK(call)                                                                                             \
	((call) < 0 ? fprintf(stderr, "%s failed\n", #call), kill(leader, SIGKILL), exit(1) : (void)0)

struct shared {
	atomic_int named, ready;
	char names[][128];
};

static pid_t leader;
static struct fid_ep *endpoint;
static struct fid_cq *queue;
static struct fid_av *addresses;
static char bytes[1000];

static void open_endpoint(enum fi_wait_obj wait)
{
	struct fi_info *hints = fi_allocinfo(), *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	hints->caps = FI_TAGGED | FI_DIRECTED_RECV;
	hints->ep_attr->type = FI_EP_RDM;
	OK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
	OK(fi_fabric(info->fabric_attr, &fabric, NULL));
	OK(fi_domain(fabric, info, &domain, NULL));
	OK(fi_av_open(domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &addresses, NULL));
	OK(fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_CONTEXT, .wait_obj = wait },
		      &queue, NULL));
	OK(fi_endpoint(domain, info, &endpoint, NULL));
	OK(fi_ep_bind(endpoint, &addresses->fid, 0));
	OK(fi_ep_bind(endpoint, &queue->fid, FI_SEND | FI_RECV));
	OK(fi_enable(endpoint));
}

static void inject(fi_addr_t to, uint64_t tag, size_t len)
{
	struct fi_cq_entry entry;
	while (fi_tinject(endpoint, bytes, len, to, tag) == -FI_EAGAIN)
		fi_cq_sread(queue, &entry, 1, NULL, 1);
}

static void reset_connections(void)
{
	struct sockaddr peer;
	for (int descriptor = 3; descriptor < 64; descriptor++)
		if (!getpeername(descriptor, &peer, &(socklen_t){ sizeof peer }) && peer.sa_family == AF_INET)
			OK(connect(descriptor, &(struct sockaddr){ AF_UNSPEC }, sizeof peer));
}

static void await(atomic_int *arrived, int count)
{
	while (*arrived < count)
		usleep(20000);
}

static void take_part(const char *way, int own, int count, struct shared *shared)
{
	struct fi_cq_entry entry;
	size_t len = sizeof shared->names[own];
	int spins = !strcmp(way, "spin"), resets = !strcmp(way, "reset"),
	    streams = resets || !strcmp(way, "stream");
	open_endpoint(spins ? FI_WAIT_NONE : FI_WAIT_UNSPEC);
	OK(fi_getname(&endpoint->fid, shared->names[own], &len));
	shared->named++;
	await(&shared->named, count);
	for (int other = 0; other < count; other++)
		OK(fi_av_insert(addresses, shared->names[other], 1, NULL, 0, NULL));
	for (int step = 1; step < count && !strcmp(way, "meshed"); step++)
		inject((own + step) % count, 2, 8);
	shared->ready++;
	for (uint64_t tag = 2; own == 0 && !strcmp(way, "flood"); tag++)
		inject(1, tag, 8);
	for (int sent = 1; own == 0 && streams; sent++, usleep(1000)) {
		inject(1, 1, sizeof bytes);
		if (resets && sent == 50)
			reset_connections();
	}
	for (;;) {
		OK(fi_trecv(endpoint, bytes, sizeof bytes, NULL, (own + 1) % count, 1, 0, NULL));
		while ((spins ? fi_cq_read(queue, &entry, 1) : fi_cq_sread(queue, &entry, 1, NULL, -1)) != 1)
			;
	}
}

int main(int words, char **word)
{
	int count = atoi(word[2]), pids[count];
	struct shared *shared = mmap(NULL, sizeof *shared + count * sizeof shared->names[0],
				     PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	leader = getpid();
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	if (!strcmp(word[1], "forked"))
		open_endpoint(FI_WAIT_NONE);
	if (words > 3)
		prctl(PR_SET_NAME, word[3]);
	for (int own = 0; own < count; own++) {
		OK(pids[own] = fork());
		if (!pids[own]) {
			prctl(PR_SET_PDEATHSIG, SIGKILL);
			take_part(word[1], own, count, shared);
		}
	}
	await(&shared->ready, count);
	for (int own = 0; own < count; own++)
		printf("%d\n", pids[own]);
	fflush(stdout);
	pause();
}
