/* Who can reach a rank. Each starts a stranger, which is this program without the job's key.
 *
 * The ports that MPI opened must refuse it. An endpoint that the rank opens itself, as a storage client or
 * server does, must not. Each rank then prints "job_key: done".
 */
#include <arpa/inet.h>
#include <mpi.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))

enum { ACCEPTED = 10, REFUSED };

extern char **environ;
static struct fid_av *av;
static struct fid_cq *cq;
static struct fid_ep *ep;

static void fail(int line, const char *condition)
{
	fprintf(stderr, "job_key.c:%d: %s is false\n", line, condition);
	exit(1);
}

static void open_endpoint(void)
{
	struct fi_info *hints = fi_allocinfo(), *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	hints->caps = FI_MSG;
	hints->addr_format = FI_SOCKADDR_IN;
	hints->ep_attr->type = FI_EP_RDM;
	hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
	hints->fabric_attr->prov_name = strdup("tcp");
	CHECK(!fi_getinfo(FI_VERSION(1, 9), NULL, NULL, 0, hints, &info));
	CHECK(!fi_fabric(info->fabric_attr, &fabric, NULL) && !fi_domain(fabric, info, &domain, NULL));
	CHECK(!fi_av_open(domain, &(struct fi_av_attr){ 0 }, &av, NULL));
	CHECK(!fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_CONTEXT }, &cq, NULL));
	CHECK(!fi_endpoint(domain, info, &ep, NULL) && !fi_ep_bind(ep, &av->fid, 0));
	CHECK(!fi_ep_bind(ep, &cq->fid, FI_SEND | FI_RECV) && !fi_enable(ep));
}

static int stranger(const char *host, const char *port)
{
	struct sockaddr_in address = { AF_INET, htons(atoi(port)), { inet_addr(host) } };
	struct fi_cq_err_entry entry = { 0 };
	fi_addr_t peer;
	ssize_t result;
	unsetenv("SELVEDGE_JOB_KEY");
	open_endpoint();
	CHECK(fi_av_insert(av, &address, 1, &peer, 0, NULL) == 1 && !fi_send(ep, "", 1, NULL, peer, &peer));
	while ((result = fi_cq_read(cq, &entry, 1)) == -FI_EAGAIN)
		usleep(1000);
	CHECK(result == 1 || (fi_cq_readerr(cq, &entry, 0) == 1 && entry.err == FI_EACCES));
	return result == 1 ? ACCEPTED : REFUSED;
}

static int dial(struct sockaddr_in address)
{
	char port[8], *words[] = { "stranger", inet_ntoa(address.sin_addr), port, NULL };
	int status;
	pid_t child;
	sprintf(port, "%d", ntohs(address.sin_port));
	CHECK(!posix_spawn(&child, "/proc/self/exe", NULL, NULL, words, environ));
	for (; !waitpid(child, &status, WNOHANG); usleep(1000)) {
		MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &(int){ 0 }, MPI_STATUS_IGNORE);
		if (cq)
			fi_cq_read(cq, &(struct fi_cq_entry){ 0 }, 1);
	}
	CHECK(WIFEXITED(status));
	return WEXITSTATUS(status);
}

int main(int argc, char **argv)
{
	if (argc == 3)
		return stranger(argv[1], argv[2]);
	MPI_Init(&argc, &argv);
	struct sockaddr_in address;
	int ports = 0;
	for (int descriptor = 0, listens; descriptor < 1000; descriptor++)
		if (!getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens,
				&(socklen_t){ sizeof listens }) &&
		    listens && !getsockname(descriptor, (void *)&address, &(socklen_t){ sizeof address }) &&
		    address.sin_family == AF_INET) {
#ifdef MPICH
			/* Its launcher's own port is left open in the ranks. */
			if (!address.sin_addr.s_addr)
				continue;
#endif
			CHECK(address.sin_addr.s_addr && dial(address) == REFUSED);
			ports++;
		}
	CHECK(ports);

	char byte;
	open_endpoint();
	CHECK(!fi_getname(&ep->fid, &address, &(size_t){ sizeof address }));
	CHECK(!fi_recv(ep, &byte, 1, NULL, FI_ADDR_UNSPEC, &byte) && dial(address) == ACCEPTED);
	MPI_Finalize();
	puts("job_key: done");
}
