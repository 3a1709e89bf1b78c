/* What a libfabric costs as a job grows, on the yardstick's own footing. Prints one number.
 *
 *   scaling PROVIDER idle PEERS        ns one way for 8 bytes, beside idle connected peers
 *   scaling PROVIDER idle-tcp PEERS    the same, with the idle peers connected by TCP
 *   scaling PROVIDER posted DEPTH      ns to match a message against a queue of receives
 *   scaling PROVIDER unexpected DEPTH  ns to match a receive against a queue of messages
 *   scaling PROVIDER peer-bytes PEERS  resident bytes for each idle connected peer
 *   scaling PROVIDER entry-bytes COUNT resident bytes for each address that is never contacted
 *   scaling PROVIDER start 1           ns from fi_getinfo to an enabled endpoint, in a new process
 */
#define _GNU_SOURCE
#include "yardstick/pair.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/resource.h>

enum { MAX_POSTED = 1 << 17, TAG_DATA = 1, TAG_IDLE = 2, TAG_FIRST_DEEP = 16, NAME_SIZE = 256 };
enum need { MESSAGES, RMA, ORDERED_RMA, ATOMICS };

static char *arena;
static uint64_t posted, completed;
static long amount;

#include "yardstick/with-libfabric.h"

static void drain(void)
{
	while (completed < posted)
		progress();
}

static double resident_bytes(void)
{
	long pages;
	FILE *file = fopen("/proc/self/statm", "r");
	if (!file || fscanf(file, "%*d %ld", &pages) != 1)
		die("cannot read /proc/self/statm");
	fclose(file);
	return (double)pages * getpagesize();
}

/* Opens an endpoint with nobody on the other end of the channel: it is its own peer. */
static void open_alone(const char *provider)
{
	int loop[2];
	char path[40];
	if (pipe(loop) || sprintf(path, "/proc/self/fd/%d", loop[0]) < 0 ||
	    (channel = open(path, O_RDWR)) < 0)
		die("cannot make a pipe");
	open_endpoint(provider, MESSAGES, 4096, 0);
	close(loop[0]), close(loop[1]), close(channel);
}

/* A new process opens `amount` endpoints that each send one message here, and then sleeps. */
static void connect_idle_peers(const char *provider, int by_tcp)
{
	char name[NAME_SIZE] = { 0 }, text[2 * NAME_SIZE + 1], count[20];
	OK(fi_getname(&ep->fid, name, &(size_t){ sizeof name }));
	for (int i = 0; i < NAME_SIZE; i++)
		sprintf(text + 2 * i, "%02hhx", name[i]);
	sprintf(count, "%ld", amount);
	if (!fork()) {
		prctl(PR_SET_PDEATHSIG, SIGTERM);
		if (by_tcp)
			setenv("SELVEDGE_TRANSPORTS", "tcp", 1);
		execl("/proc/self/exe", "scaling", provider, "be-idle", count, text, NULL);
		die("cannot start the idle peers");
	}
	for (long i = 0; i <= amount; i++) {
		post_recv(arena, 8, TAG_IDLE);
		while (completed < posted)
			progress(), sched_yield();
	}
}

static _Noreturn void be_idle(const char *provider, const char *text)
{
	char name[NAME_SIZE];
	for (int i = 0; i < NAME_SIZE; i++)
		sscanf(text + 2 * i, "%2hhx", &name[i]);
	for (long i = 0; i < amount; i++) {
		open_alone(provider);
		if (fi_av_insert(av, name, 1, &peer, 0, NULL) != 1)
			die("fi_av_insert failed");
		for (int last = 0; last <= (i == amount - 1); last++) {
			struct fi_msg_tagged message = {
				&(struct iovec){ arena, 8 }, &desc, 1, peer, TAG_IDLE, 0, next_context()
			};
			POST(fi_tsendmsg(ep, &message, FI_TRANSMIT_COMPLETE));
			while (completed < posted)
				progress(), sched_yield();
		}
	}
	for (;;)
		pause();
}

static long round_latency(void)
{
	for (int i = 0; i < 100; i++) {
		if (leader)
			post_send(arena + 64, 8, TAG_DATA);
		post_recv(arena, 8, TAG_DATA);
		drain();
		if (!leader)
			post_send(arena + 64, 8, TAG_DATA);
		drain();
	}
	return 200;
}

static void signal_peer(int sending)
{
	uint64_t before = completed;
	(sending ? post_send : post_recv)(arena, 8, TAG_DATA);
	while (!sending && completed == before)
		progress();
}

/* Each match is with the far end of the queue. */
static long round_matching(int receives_first)
{
	if (receives_first && leader)
		signal_peer(0);
	if (!receives_first && !leader)
		signal_peer(0);
	for (long i = 0; i < amount; i++)
		if (leader)
			post_send(arena, 8, TAG_FIRST_DEEP + i);
		else
			post_recv(arena, 8, TAG_FIRST_DEEP + amount - 1 - i);
	if (leader != receives_first)
		signal_peer(1);
	drain();
	if (!receives_first)
		signal_peer(!leader);
	return amount;
}

static long round_posted(void) { return round_matching(1); }
static long round_unexpected(void) { return round_matching(0); }

static double entry_bytes(const char *provider)
{
	open_alone(provider);
	double before = resident_bytes();
	for (long i = 0; i < amount; i++) {
		union {
			struct sockaddr_in ip;
			char text[NAME_SIZE];
		} name = { { AF_INET, htons(1), { htonl(INADDR_LOOPBACK + 1 + i) } } };
		if (info->addr_format == FI_ADDR_STR)
			sprintf(name.text, "fi_shm://%ld:0:0", i);
		if (fi_av_insert(av, &name, 1, NULL, 0, NULL) != 1)
			die("fi_av_insert failed at entry %ld", i);
	}
	return (resident_bytes() - before) / amount;
}

static double peer_bytes(const char *provider)
{
	long peers = amount;
	open_alone(provider);
	/* The first peer pays for what all share, and the first reading for its own code. */
	resident_bytes();
	amount = 1;
	connect_idle_peers(provider, 0);
	double before = resident_bytes();
	amount = peers;
	connect_idle_peers(provider, 0);
	return (resident_bytes() - before) / amount;
}

static double start_ns(const char *provider)
{
	double start = now_ns();
	open_alone(provider);
	return now_ns() - start;
}

int main(int argc, char **argv)
{
	if (argc < 4 || (amount = atol(argv[3])) < 0)
		die("usage: scaling PROVIDER idle|idle-tcp|posted|unexpected|peer-bytes|entry-bytes|start "
		    "NUMBER");
	const char *provider = argv[1], *test = argv[2];
	struct rlimit files;
	getrlimit(RLIMIT_NOFILE, &files);
	setrlimit(RLIMIT_NOFILE, &(struct rlimit){ files.rlim_max, files.rlim_max });
	arena = touched_pages(4096);
	alarm(WATCHDOG_S);
	if (argc == 5 && !strcmp(test, "be-idle"))
		be_idle(provider, argv[4]);
	double (*alone)(const char *) = !strcmp(test, "entry-bytes")  ? entry_bytes
					: !strcmp(test, "peer-bytes") ? peer_bytes
					: !strcmp(test, "start")      ? start_ns
								      : NULL;
	if (alone) {
		printf("%.1f\n", alone(provider));
		close_endpoint();
		return 0;
	}

	long (*round)(void) = !strcmp(test, "posted")       ? round_posted
			      : !strcmp(test, "unexpected") ? round_unexpected
			      : !strncmp(test, "idle", 4)   ? round_latency
							    : NULL;
	if (!round || amount > MAX_POSTED)
		die("no test named %s with %ld", test, amount);
	start_pair();
	open_endpoint(provider, MESSAGES, 4096, 0);
	if (round == round_latency && amount)
		connect_idle_peers(provider, !strcmp(test, "idle-tcp"));
	meet_peer(progress);
	double ns = time_rounds(round, progress);
	close_endpoint();
	return finish_pair(ns);
}
