/* What a program may count on from its MPI, and loses with the wrong settings: behaviour SECTION...
 *
 * It takes two ranks or more, and each prints "behaviour: done" after MPI_Finalize.
 */
#include <mpi.h>
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define WORLD MPI_COMM_WORLD

static int rank, ranks, last;
static unsigned slept;

static void fail(int line, const char *condition)
{
	fprintf(stderr, "behaviour.c:%d: rank %d: %s is false\n", line, rank, condition);
	MPI_Abort(WORLD, 1);
}

/* The MPI's own calls come here. */
unsigned sleep(unsigned seconds) { return slept += seconds, 0; }

/* A synchronous send, taken by a matched probe into every other element. */
static void matched(void)
{
	enum { MOST = 100000 };
	static int out[MOST], in[2 * MOST];
	for (int count = 10; count <= MOST; count *= 100) {
		MPI_Datatype alternate;
		MPI_Message message;
		MPI_Type_vector(count, 1, 2, MPI_INT, &alternate);
		MPI_Type_commit(&alternate);
		for (int i = 0; i < count; i++)
			out[i] = i + count, in[2 * i] = in[2 * i + 1] = -1;
		if (rank == 0)
			MPI_Ssend(out, count, MPI_INT, last, 0, WORLD);
		if (rank == last) {
			MPI_Mprobe(0, 0, WORLD, &message, MPI_STATUS_IGNORE);
			MPI_Mrecv(in, 1, alternate, &message, MPI_STATUS_IGNORE);
			for (int i = 0; i < count; i++)
				CHECK(in[2 * i] == out[i] && in[2 * i + 1] == -1);
		}
		MPI_Type_free(&alternate);
	}
}

/* Between hosts, a send of up to 64 KiB needs nothing of its receiver, as on the MPI's own TCP transport. */
static void eager(void)
{
	enum { MOST = 60 << 10 };
	static char data[MOST];
	int pid = getpid();
	for (int size = MOST / 12; (rank == 0 || rank == last) && size <= MOST; size *= 12) {
		memset(data, rank ? 0 : size / 1024, size);
		if (rank == 0) {
			MPI_Send(NULL, 0, MPI_BYTE, last, 0, WORLD);
			MPI_Recv(&pid, 1, MPI_INT, last, 0, WORLD, MPI_STATUS_IGNORE);
			CHECK(!kill(pid, SIGSTOP));
			MPI_Send(data, size, MPI_BYTE, last, 0, WORLD);
			CHECK(!kill(pid, SIGCONT));
		} else {
			MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
			MPI_Send(&pid, 1, MPI_INT, 0, 0, WORLD);
			MPI_Recv(data, size, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
			CHECK(data[0] == size / 1024 && data[size - 1] == size / 1024);
		}
	}
}

static volatile sig_atomic_t is_signalled;
static void note_signal(int number) { is_signalled = number; }

/* The last step has one send where the others had two, and its sender then stays out of MPI until that has
 * arrived. */
static void steps(void)
{
	enum { STEPS = 200 };
	int pid = getpid(), number;
	signal(SIGUSR1, note_signal);
	MPI_Bcast(&pid, 1, MPI_INT, 0, WORLD);
	for (int i = 0; i <= 2 * STEPS; i++)
		if (rank == 0) {
			MPI_Send(&i, 1, MPI_INT, last, 0, WORLD);
			if (i % 2)
				MPI_Recv(NULL, 0, MPI_BYTE, last, 0, WORLD, MPI_STATUS_IGNORE);
		} else if (rank == last) {
			MPI_Recv(&number, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
			CHECK(number == i);
			if (i % 2)
				MPI_Send(NULL, 0, MPI_BYTE, 0, 0, WORLD);
		}
	CHECK(rank != last || !kill(pid, SIGUSR1));
	while (rank == 0 && !is_signalled)
		usleep(1000);
}

/* A long message follows each spell of polling in vain, and is then tested for only now and then. */
static void lulls(void)
{
	enum { LONG = 1 << 20 };
	static char data[LONG];
	for (int round = 1; (rank == 0 || rank == last) && round <= 3; round++) {
		MPI_Request request;
		for (double end = MPI_Wtime() + 0.1; MPI_Wtime() < end;)
			MPI_Iprobe(MPI_ANY_SOURCE, 99, WORLD, &(int){ 0 }, MPI_STATUS_IGNORE);
		if (rank == 0)
			MPI_Isend(memset(data, round, LONG), LONG, MPI_BYTE, last, 0, WORLD, &request);
		else
			MPI_Irecv(data, LONG, MPI_BYTE, 0, 0, WORLD, &request);
		for (int is_done = 0; !is_done; usleep(1000))
			MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
		CHECK(data[0] == round && data[LONG - 1] == round);
	}
}

static long peak_kib(void)
{
	struct rusage usage;
	CHECK(!getrusage(RUSAGE_SELF, &usage));
	return usage.ru_maxrss;
}

/* The sender of a long strided message makes no copy of the whole. */
static void lean(void)
{
	enum { KIB = 1 << 10, BLOCKS = 96 * KIB };
	if (rank != 0 && rank != last)
		return;
	char *data = malloc((size_t)BLOCKS * (KIB + 8));
	MPI_Datatype gapped;
	CHECK(data);
	memset(data, rank + 1, (size_t)BLOCKS * (KIB + 8));
	MPI_Type_vector(BLOCKS, KIB, KIB + 8, MPI_BYTE, &gapped);
	MPI_Type_commit(&gapped);
	long before = peak_kib();
	if (rank == 0)
		MPI_Send(data, 1, gapped, last, 3, WORLD);
	else
		MPI_Recv(data, 1, gapped, 0, 3, WORLD, MPI_STATUS_IGNORE);
	CHECK(rank != 0 || peak_kib() - before < BLOCKS * 2 / 3);
	for (size_t block = 0; block < BLOCKS; block++)
		CHECK(data[block * (KIB + 8) + KIB - 1] == 1 && data[block * (KIB + 8) + KIB] == rank + 1);
	MPI_Type_free(&gapped);
	free(data);
}

/* A send is either cancelled or received. */
static void cancel(void)
{
	int value = 7, cancelled = 0;
	MPI_Request request;
	MPI_Status status;
	if (rank == 0) {
		MPI_Isend(&value, 1, MPI_INT, last, 1, WORLD, &request);
		MPI_Cancel(&request);
		MPI_Wait(&request, &status);
		MPI_Test_cancelled(&status, &cancelled);
	}
	MPI_Bcast(&cancelled, 1, MPI_INT, 0, WORLD);
	if (rank == last && !cancelled) {
		value = 0;
		MPI_Recv(&value, 1, MPI_INT, 0, 1, WORLD, MPI_STATUS_IGNORE);
		CHECK(value == 7);
	}
}

/* MPI_Finalize does not mind a window that was never freed. */
static void forget(void)
{
	static long word;
	MPI_Win_create(&word, sizeof word, 1, MPI_INFO_NULL, WORLD, &(MPI_Win){ MPI_WIN_NULL });
}

static long fetch(MPI_Win window, int target, MPI_Aint place)
{
	long seen = 0;
	MPI_Win_lock(MPI_LOCK_SHARED, target, 0, window);
	MPI_Get(&seen, 1, MPI_LONG, target, place, 1, MPI_LONG, window);
	MPI_Win_unlock(target, window);
	return seen;
}

/* As a coarray with an allocatable component does. */
static void dynamic(void)
{
	static long cell;
	MPI_Aint place;
	MPI_Win window;
	cell = 40 + rank;
	MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
	MPI_Win_attach(window, &cell, sizeof cell);
	MPI_Get_address(&cell, &place);
	MPI_Bcast(&place, 1, MPI_AINT, last, WORLD);
	CHECK(fetch(window, last, place) == 40 + last);
	MPI_Barrier(WORLD);
	MPI_Win_detach(window, &cell);
	MPI_Win_free(&window);
}

/* As a coarray's lock does, in a program that has threads. The target is in a barrier meanwhile. */
static void swap(void)
{
	static int cell;
	int mine = rank + 1, none = 0, old = -1, winners;
	MPI_Win window;
	MPI_Win_create(&cell, sizeof cell, 1, MPI_INFO_NULL, WORLD, &window);
	if (rank != 0) {
		MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
		MPI_Compare_and_swap(&mine, &none, &old, MPI_INT, 0, 0, window);
		MPI_Win_unlock(0, window);
	}
	MPI_Barrier(WORLD);
	MPI_Allreduce(&(int){ old == 0 }, &winners, 1, MPI_INT, MPI_SUM, WORLD);
	CHECK(winners == 1);
	MPI_Win_free(&window);
}

/* The target stays out of MPI until the origin's epoch is over, and learns of that through a file. */
static void passive_among(MPI_Comm among)
{
	static long cell = 42;
	char flag[] = "/tmp/selvedge-epoch-XXXXXX";
	int me, size;
	MPI_Win window;
	MPI_Comm_rank(among, &me);
	MPI_Comm_size(among, &size);
	CHECK(size > 1);
	MPI_Win_create(&cell, sizeof cell, 1, MPI_INFO_NULL, among, &window);
	CHECK(me || (!close(mkstemp(flag)) && !truncate(flag, 1)));
	MPI_Bcast(flag, sizeof flag, MPI_CHAR, 0, among);
	/* The target empties the file as it leaves MPI, and the origin removes it. */
	for (struct stat found; me == 0 && !stat(flag, &found) && found.st_size;)
		MPI_Iprobe(MPI_ANY_SOURCE, 99, among, &(int){ 0 }, MPI_STATUS_IGNORE);
	CHECK(me || (fetch(window, size - 1, 0) == 42 && !unlink(flag)));
	CHECK(me != size - 1 || !truncate(flag, 0));
	while (me == size - 1 && !access(flag, F_OK))
		usleep(1000);
	MPI_Win_free(&window);
}

static void passive(void) { passive_among(WORLD); }

static void passive_on_host(void)
{
	MPI_Comm host;
	MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
	passive_among(host);
	MPI_Comm_free(&host);
}

/* The first rank and the last swap their numbers over a communicator that joins them. */
static void greet(MPI_Comm *other)
{
	int theirs = -1;
	MPI_Sendrecv(&rank, 1, MPI_INT, 0, 4, &theirs, 1, MPI_INT, 0, 4, *other, MPI_STATUS_IGNORE);
	CHECK(theirs == last - rank);
	MPI_Comm_free(other);
}

static void port(void)
{
	char name[MPI_MAX_PORT_NAME] = "";
	MPI_Comm other;
	if (rank == 0)
		MPI_Open_port(MPI_INFO_NULL, name);
	MPI_Bcast(name, sizeof name, MPI_CHAR, 0, WORLD);
	if (rank == 0) {
		MPI_Comm_accept(name, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other);
		MPI_Close_port(name);
	} else if (rank == last) {
		MPI_Comm_connect(name, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other);
	} else {
		return;
	}
	greet(&other);
}

/* The hosts of these tests share their files, so a Unix socket reaches from one to the other. */
static void join(void)
{
	struct sockaddr_un place = { AF_UNIX, "/tmp/selvedge-join-XXXXXX" };
	int end = socket(AF_UNIX, SOCK_STREAM, 0);
	MPI_Comm other;
	if (rank == 0) {
		CHECK(!close(mkstemp(place.sun_path)) && !unlink(place.sun_path));
		CHECK(!bind(end, (struct sockaddr *)&place, sizeof place) && !listen(end, 1));
	}
	MPI_Bcast(&place, sizeof place, MPI_BYTE, 0, WORLD);
	if (rank == 0) {
		int listener = end;
		end = accept(listener, NULL, NULL);
		CHECK(end >= 0 && !close(listener) && !unlink(place.sun_path));
	}
	CHECK(rank != last || !connect(end, (struct sockaddr *)&place, sizeof place));
	if (rank == 0 || rank == last) {
		MPI_Comm_join(end, &other);
		greet(&other);
	}
	close(end);
}

static void limits(void)
{
	struct rlimit descriptors, locked;
	CHECK(!getrlimit(RLIMIT_NOFILE, &descriptors) && !getrlimit(RLIMIT_MEMLOCK, &locked));
	CHECK(descriptors.rlim_cur == descriptors.rlim_max || descriptors.rlim_cur >= 1 << 20);
	CHECK(locked.rlim_cur == locked.rlim_max);
}

/* Each of the first host's two links is cut in turn, in the middle of an all-to-all. */
static void cuts(void)
{
	enum { EACH = 1 << 18, ROUNDS = 12 };
	const char *commands[ROUNDS] = { [3] = "ip link set link1 down",
					 [6] = "ip link set link1 up && ip link set rail1 down",
					 [9] = "ip link set rail1 up" };
	int *out = malloc(sizeof(int[ranks][EACH])), *in = malloc(sizeof(int[ranks][EACH])), sum;
	CHECK(out && in);
	for (int round = 0; round < ROUNDS; round++) {
		MPI_Request request;
		for (int i = 0; i < ranks * EACH; i++)
			out[i] = (round * ranks + rank) << 22 | i;
		MPI_Ialltoall(out, EACH, MPI_INT, in, EACH, MPI_INT, WORLD, &request);
		if (rank == 0 && commands[round])
			CHECK(!system(commands[round]));
		MPI_Wait(&request, MPI_STATUS_IGNORE);
		for (int i = 0; i < ranks * EACH; i++)
			CHECK(in[i] == ((round * ranks + i / EACH) << 22 | (rank * EACH + i % EACH)));
		MPI_Allreduce(&round, &sum, 1, MPI_INT, MPI_SUM, WORLD);
		CHECK(sum == round * ranks);
	}
	free(out);
	free(in);
}

/* The last rank dies, and the others carry on. It comes last among the sections. */
static void survive(void)
{
#ifdef MPIX_ERR_PROC_FAILED
	int one = 1, sum, class;
	MPI_Comm survivors;
	MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
	MPI_Barrier(WORLD);
	if (rank == last)
		raise(SIGKILL);
	MPI_Error_class(MPI_Ssend(&one, 1, MPI_INT, last, 2, WORLD), &class);
	CHECK(class == MPIX_ERR_PROC_FAILED);
	CHECK(MPIX_Comm_shrink(WORLD, &survivors) == MPI_SUCCESS);
	MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, survivors);
	CHECK(sum == ranks - 1);
#else
	fail(__LINE__, "this MPI tolerates faults");
#endif
}

int main(int argc, char **argv)
{
	const struct {
		const char *name;
		void (*run)(void);
	} sections[] = {
		{ "matched", matched }, { "eager", eager },
		{ "cancel", cancel },   { "lean", lean },
		{ "dynamic", dynamic }, { "swap", swap },
		{ "passive", passive }, { "passive-on-host", passive_on_host },
		{ "port", port },       { "join", join },
		{ "limits", limits },   { "cuts", cuts },
		{ "survive", survive }, { "forget", forget },
		{ "steps", steps },     { "lulls", lulls },
	};
	MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &(int){ 0 });
	MPI_Comm_rank(WORLD, &rank);
	MPI_Comm_size(WORLD, &ranks);
	last = ranks - 1;
	int done = 0;
	for (int word = 1; word < argc; word++)
		for (size_t i = 0; i < COUNT(sections); i++)
			if (!strcmp(argv[word], sections[i].name))
				sections[i].run(), done++;
	CHECK(last && done == argc - 1);
	slept = 0;
	MPI_Finalize();
	puts(slept ? "MPI_Finalize slept" : "behaviour: done");
}
