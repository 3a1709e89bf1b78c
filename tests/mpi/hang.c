/* Jobs that hang, each in its own way, and one that only seems to: hang WAY */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

static int rank;
static char large[4 << 20];

static void send_word(int to, int tag, int word) { MPI_Send(&word, 1, MPI_INT, to, tag, WORLD); }

static int receive_word(int from, int tag)
{
	int word;
	MPI_Recv(&word, 1, MPI_INT, from, tag, WORLD, MPI_STATUS_IGNORE);
	return word;
}

static void announce(void)
{
	MPI_Barrier(WORLD);
	printf("ready %d %d\n", rank, getpid());
	fflush(stdout);
}

/* Four ranks, each of which waits for the next in another way. */
static void ring(void)
{
	MPI_Comm other;
	MPI_Comm_dup(WORLD, &other);
	if (rank == 0)
		MPI_Ssend(large, 1, MPI_CHAR, 1, 10, WORLD);
	if (rank == 1)
		MPI_Send(large, sizeof large, MPI_CHAR, 2, 11, WORLD);
	if (rank == 2)
		MPI_Recv(large, 1, MPI_CHAR, 3, MPI_ANY_TAG, other, MPI_STATUS_IGNORE);
	if (rank == 3)
		receive_word(0, 12);
}

/* Until the file `finish` appears, ranks 0 and 2 play ping-pong, and rank 1 waits for rank 3, which has sent
 * it a message with another tag and is busy. */
static void healthy(void)
{
	if (rank == 3) {
		send_word(1, 2, 22);
		while (access("finish", F_OK))
			usleep(10000);
		send_word(1, 1, 11);
	} else if (rank == 1) {
		if (receive_word(3, 1) != 11 || receive_word(3, 2) != 22)
			abort();
	} else {
		for (int round = 1, ball = 0; ball >= 0; round++) {
			if (rank == 0)
				send_word(2, 0, access("finish", F_OK) ? round : -1);
			ball = receive_word(2 - rank, 0);
			if (ball != round && ball != -1)
				abort();
			if (rank == 2)
				send_word(0, 0, ball);
		}
	}
}

int main(int count, char **words)
{
	const char *way = words[1];
	printf("started %d\n", getpid());
	fflush(stdout);
	MPI_Init(&count, &words);
	MPI_Comm_rank(WORLD, &rank);
	announce();
	if (!strcmp(way, "ring")) {
		ring();
	} else if (!strcmp(way, "healthy") || !strcmp(way, "cut")) {
		healthy();
	} else if (rank == 0) {
		receive_word(1, 4711);
	} else if (!strcmp(way, "tag")) {
		send_word(0, 4712, 0);
	} else if (!strcmp(way, "flood")) {
		for (int sent = 0; sent < 100000; sent++)
			MPI_Send(large, 4000, MPI_CHAR, 0, 1, WORLD);
	} else if (!strcmp(way, "stopped")) {
		raise(SIGSTOP);
	} else {
		pause();
	}
	MPI_Barrier(WORLD);
	return MPI_Finalize();
}
