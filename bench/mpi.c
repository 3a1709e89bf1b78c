/* What an MPI program sees: mpi TEST... prints "TEST NANOSECONDS" for each, the median time of one operation.
 *
 *   ping-pong  8 bytes one way, between ranks 0 and 1
 *   rate       8 bytes, in windows of 64
 *   bandwidth  1 MiB, in windows of 8
 *   allreduce  one double, among all ranks
 *   alltoall   1 KiB to each rank
 *   halo       128 KiB each way, with 100 us of computing between MPI_Isend and MPI_Waitall
 *   passive    a lock, an 8-byte put and get, and an unlock, by rank 0 at rank 1
 *   step       300 us of computing, and then an allreduce
 *
 * Ping-pong and halo take another size after a colon. Each slice of time follows a pause, as it would in a
 * program.
 */
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

enum { MIB = 1 << 20, WARM_UP = 4, SLICES = 9, PAUSE_US = 8000, MAX_WINDOW = 64 };

static int rank, asked_size;
static char out[8 * MIB], in[8 * MIB];
static MPI_Win window = MPI_WIN_NULL;

/* Each returns how many operations it stands for. */
static int ping_pong(void)
{
	int size = asked_size ? asked_size : 8;
	for (int turn = 0; rank < 2 && turn < 2; turn++)
		if (turn == rank)
			MPI_Send(out, size, MPI_BYTE, !rank, 0, WORLD);
		else
			MPI_Recv(in, size, MPI_BYTE, !rank, 0, WORLD, MPI_STATUS_IGNORE);
	return 2;
}

static int stream(int size, int count)
{
	MPI_Request requests[MAX_WINDOW];
	MPI_Status statuses[MAX_WINDOW];
	if (rank > 1)
		return count;
	if (rank == 0)
		MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, WORLD, MPI_STATUS_IGNORE);
	for (int i = 0; i < count; i++)
		if (rank == 0)
			MPI_Isend(out + i * size, size, MPI_BYTE, 1, 0, WORLD, &requests[i]);
		else
			MPI_Irecv(in + i * size, size, MPI_BYTE, 0, 0, WORLD, &requests[i]);
	if (rank == 1)
		MPI_Send(NULL, 0, MPI_BYTE, 0, 1, WORLD);
	MPI_Waitall(count, requests, statuses);
	return count;
}

static int rate(void) { return stream(8, MAX_WINDOW); }
static int bandwidth(void) { return stream(MIB, 8); }
static int allreduce(void)
{
	return MPI_Allreduce(&(double){ 1 }, &(double){ 0 }, 1, MPI_DOUBLE, MPI_SUM, WORLD), 1;
}
static int alltoall(void) { return MPI_Alltoall(out, 1024, MPI_BYTE, in, 1024, MPI_BYTE, WORLD), 1; }

static void compute(double seconds)
{
	for (double end = MPI_Wtime() + seconds; MPI_Wtime() < end;)
		;
}

static int step(void) { return compute(300e-6), allreduce(); }

static int halo(void)
{
	int size = asked_size ? asked_size : MIB / 8;
	MPI_Request requests[2];
	MPI_Status statuses[2];
	if (rank > 1)
		return 1;
	MPI_Irecv(in, size, MPI_BYTE, !rank, 0, WORLD, &requests[0]);
	MPI_Isend(out, size, MPI_BYTE, !rank, 0, WORLD, &requests[1]);
	compute(100e-6);
	MPI_Waitall(2, requests, statuses);
	return 1;
}

static int passive(void)
{
	if (window == MPI_WIN_NULL)
		MPI_Win_create(in, 4096, 1, MPI_INFO_NULL, WORLD, &window);
	if (rank == 0) {
		MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window);
		MPI_Put(out, 8, MPI_BYTE, 1, 0, 8, MPI_BYTE, window);
		MPI_Get(out + 64, 8, MPI_BYTE, 1, 64, 8, MPI_BYTE, window);
		MPI_Win_unlock(1, window);
	}
	return 1;
}

static int ascending(const void *a, const void *b)
{
	return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static double nanoseconds(int (*round)(void))
{
	double each[WARM_UP + SLICES];
	long rounds = 1;
	for (int slice = 0; slice < WARM_UP + SLICES; slice++) {
		long operations = 0;
		usleep(PAUSE_US);
		MPI_Barrier(WORLD);
		double start = MPI_Wtime();
		for (long i = 0; i < rounds; i++)
			operations += round();
		MPI_Barrier(WORLD);
		double elapsed = MPI_Wtime() - start;
		each[slice] = elapsed / operations;
		if (slice < WARM_UP)
			rounds = 2 + rounds * (0.02 / elapsed);
		MPI_Bcast(&rounds, 1, MPI_LONG, 0, WORLD);
	}
	qsort(each + WARM_UP, SLICES, sizeof *each, ascending);
	return each[WARM_UP + SLICES / 2] * 1e9;
}

/* Spreads the ranks over the first two usable CPUs. A launcher would give both namespaces the same one. */
static void pin(void)
{
	cpu_set_t usable, one;
	sched_getaffinity(0, sizeof usable, &usable);
	CPU_ZERO(&one);
	for (int cpu = 0, skip = rank % 2; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &usable) && skip-- == 0)
			CPU_SET(cpu, &one);
	sched_setaffinity(0, sizeof one, &one);
}

int main(int argc, char **argv)
{
	const struct {
		const char *name;
		int (*round)(void);
	} tests[] = { { "ping-pong", ping_pong }, { "rate", rate },         { "bandwidth", bandwidth },
		      { "allreduce", allreduce }, { "alltoall", alltoall }, { "halo", halo },
		      { "passive", passive },     { "step", step } };
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(WORLD, &rank);
	pin();
	memset(out, 1, sizeof out);
	for (int word = 1; word < argc; word++) {
		char name[16] = "";
		asked_size = 0;
		sscanf(argv[word], "%15[^:]:%d", name, &asked_size);
		for (size_t i = 0; i < sizeof tests / sizeof *tests; i++)
			if (!strcmp(name, tests[i].name) && (size_t)asked_size <= sizeof in) {
				double time = nanoseconds(tests[i].round);
				if (!rank)
					printf("%s %.1f\n", argv[word], time);
			}
	}
	if (window != MPI_WIN_NULL)
		MPI_Win_free(&window);
	return MPI_Finalize();
}
