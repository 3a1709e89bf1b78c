/* An MPI program that checks every byte it receives: check [SECTION...], on two ranks or more.
 *
 * Each rank ends with a line that says which libfabric it had mapped, and how many bytes it sent point to
 * point to ranks on its own host and on others. The caller compares that with the library's statistics.
 */
#include <mpi.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define WORLD MPI_COMM_WORLD

enum { KIB = 1 << 10, MIB = 1 << 20, MAX_RANKS = 64 };

static int rank, ranks, next, previous;
static char hosts[MAX_RANKS][MPI_MAX_PROCESSOR_NAME];
static atomic_ullong sent_near, sent_far, messages_far;

static void fail(int line, const char *condition)
{
	fprintf(stderr, "check.c:%d: rank %d: %s is false\n", line, rank, condition);
	MPI_Abort(WORLD, 1);
}

static unsigned char byte_of(size_t at, unsigned seed)
{
	return (at * 2654435761u + seed * 40503u) >> 13 ^ at ^ seed;
}

static unsigned char *filled(size_t size, unsigned seed)
{
	unsigned char *data = malloc(size + 1);
	CHECK(data);
	for (size_t at = 0; at <= size; at++)
		data[at] = byte_of(at, seed);
	return data;
}

static int holds(const unsigned char *data, size_t size, unsigned seed)
{
	for (size_t at = 0; at < size; at++)
		if (data[at] != byte_of(at, seed))
			return 0;
	return 1;
}

/* Counts a message, and returns where it goes. */
static int to(int destination, size_t size)
{
	if (strcmp(hosts[rank], hosts[destination])) {
		sent_far += size;
		messages_far++;
	} else if (destination != rank) {
		sent_near += size;
	}
	return destination;
}

/* There may be more ranks than cores, and not every MPI yields by itself. */
static void finish(MPI_Request *request, MPI_Status *status)
{
	for (int done = 0; MPI_Test(request, &done, status), !done;)
		sched_yield();
}

static void barrier(void)
{
	MPI_Request request;
	MPI_Ibarrier(WORLD, &request);
	finish(&request, MPI_STATUS_IGNORE);
}

static void exchange(int distance, int size, int tag, int synchronous)
{
	int destination = (rank + distance) % ranks, source = (rank + ranks - distance) % ranks, count;
	unsigned char *out = filled(size, rank + tag), *in = filled(size, 999);
	MPI_Request send, receive;
	MPI_Status status;
	(synchronous ? MPI_Issend : MPI_Isend)(out, size, MPI_BYTE, to(destination, size), tag, WORLD, &send);
	MPI_Irecv(in, size + 1, MPI_BYTE, source, tag, WORLD, &receive);
	finish(&receive, &status);
	finish(&send, MPI_STATUS_IGNORE);
	MPI_Get_count(&status, MPI_BYTE, &count);
	CHECK(count == size && status.MPI_SOURCE == source && status.MPI_TAG == tag);
	CHECK(holds(in, size, source + tag) && in[size] == byte_of(size, 999));
	free(out);
	free(in);
}

static void point_to_point(void)
{
	const int sizes[] = {
		0, 1, 8, 100, 4096, 4097, 16 * KIB + 1, 64 * KIB, 65 * KIB - 64, 65 * KIB, MIB + 1, 16 * MIB
	};
	for (size_t i = 0; i < COUNT(sizes); i++)
		for (int distance = 0; distance < ranks; distance++)
			exchange(distance, sizes[i], i, distance == 1);

	/* A burst arrives in order, before any receive is posted. */
	enum { BURST = 1000 };
	static int values[BURST];
	static MPI_Request requests[BURST];
	for (int i = 0; i < BURST; i++) {
		values[i] = i * ranks + rank;
		MPI_Isend(&values[i], 1, MPI_INT, to(next, sizeof(int)), i % 3, WORLD, &requests[i]);
	}
	barrier();
	for (int i = 0, value; i < BURST; i++) {
		MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, MPI_STATUS_IGNORE);
		CHECK(value == i * ranks + previous);
	}
	MPI_Waitall(BURST, requests, MPI_STATUSES_IGNORE);
	barrier();

	/* Every other element, into consecutive ones. */
	MPI_Datatype alternate;
	static int gathered[BURST / 2];
	MPI_Type_vector(BURST / 2, 1, 2, MPI_INT, &alternate);
	MPI_Type_commit(&alternate);
	MPI_Sendrecv(values, 1, alternate, to(next, sizeof gathered), 0, gathered, BURST / 2, MPI_INT,
		     previous, 0, WORLD, MPI_STATUS_IGNORE);
	for (int i = 0; i < BURST / 2; i++)
		CHECK(gathered[i] == 2 * i * ranks + previous);
	MPI_Type_free(&alternate);

	int cancelled;
	MPI_Status status;
	MPI_Irecv(values, 1, MPI_INT, previous, 777, WORLD, requests);
	MPI_Cancel(requests);
	finish(requests, &status);
	MPI_Test_cancelled(&status, &cancelled);
	CHECK(cancelled);
}

/* Every rank sends to every other, and takes whatever a probe for anything finds. */
static void probe_all(int size, int matched)
{
	MPI_Request requests[MAX_RANKS];
	unsigned char *out = filled(size + rank, rank);
	uint64_t seen = 1ull << rank;
	for (int peer = 0; peer < ranks; peer++)
		MPI_Isend(out, size + rank, MPI_BYTE, peer == rank ? MPI_PROC_NULL : to(peer, size + rank),
			  rank, WORLD, &requests[peer]);
	for (int others = ranks - 1; others; others--) {
		MPI_Status probed, received;
		MPI_Message message;
		int count, found = 0;
		for (; !found; sched_yield())
			if (matched)
				MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &message, &probed);
			else
				MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &probed);
		int source = probed.MPI_SOURCE;
		MPI_Get_count(&probed, MPI_BYTE, &count);
		CHECK(count == size + source && probed.MPI_TAG == source && !(seen >> source & 1));
		seen |= 1ull << source;
		unsigned char *in = filled(count, 999);
		if (matched)
			MPI_Mrecv(in, count, MPI_BYTE, &message, &received);
		else
			MPI_Recv(in, count, MPI_BYTE, source, source, WORLD, &received);
		CHECK(received.MPI_SOURCE == source && holds(in, count, source));
		free(in);
	}
	for (int peer = 0; peer < ranks; peer++)
		finish(&requests[peer], MPI_STATUS_IGNORE);
	free(out);
	barrier();
}

static void probes(void)
{
	for (int matched = 0; matched < 2; matched++)
		for (int size = 10; size < MIB; size *= 150)
			probe_all(size, matched);
}

static void collectives(void)
{
	for (int count = 1; count < MIB; count *= 400) {
		size_t size = count * sizeof(int64_t);
		unsigned char *data = filled(size, rank);
		MPI_Bcast(data, size, MPI_BYTE, ranks - 1, WORLD);
		CHECK(holds(data, size, ranks - 1));

		int64_t *mine = (int64_t *)data, *all = malloc(size * ranks), *swapped = malloc(size * ranks);
		CHECK(all && swapped);
		for (int i = 0; i < count; i++)
			mine[i] = (int64_t)i * i + rank;
		MPI_Allreduce(mine, all, count, MPI_INT64_T, MPI_SUM, WORLD);
		for (int i = 0; i < count; i++)
			CHECK(all[i] == (int64_t)i * i * ranks + ranks * (ranks - 1) / 2);
		MPI_Allgather(mine, count, MPI_INT64_T, all, count, MPI_INT64_T, WORLD);
		for (int i = 0; i < count * ranks; i++) {
			CHECK(all[i] == (int64_t)(i % count) * (i % count) + i / count);
			all[i] = i * ranks + rank;
		}
		MPI_Alltoall(all, count, MPI_INT64_T, swapped, count, MPI_INT64_T, WORLD);
		for (int i = 0; i < count * ranks; i++)
			CHECK(swapped[i] == (rank * count + i % count) * ranks + i / count);
		free(data);
		free(all);
		free(swapped);
	}
}

/* Rank 0 holds a ticket counter, a sum, and a place that only one rank can win. Frees the window. */
static void atomics(MPI_Win window, int64_t cells[3])
{
	enum { ADDITIONS = 10 };
	int64_t one = 1, none = 0, me = rank + 1, old, totals[2] = { 0 }, tickets = ranks * ADDITIONS;
	memset(cells, 0, 3 * sizeof *cells);
	barrier();
	MPI_Win_lock_all(0, window);
	for (int i = 0; i < ADDITIONS; i++) {
		MPI_Fetch_and_op(&one, &old, MPI_INT64_T, 0, 0, MPI_SUM, window);
		MPI_Accumulate(&me, 1, MPI_INT64_T, 0, 1, 1, MPI_INT64_T, MPI_SUM, window);
		MPI_Win_flush(0, window);
		totals[0] += old;
	}
	/* Open MPI 4.1.4 crashes, on its own transports too, when a rank does this to itself. */
	if (rank != 0)
		MPI_Compare_and_swap(&me, &none, &old, MPI_INT64_T, 0, 2, window);
	MPI_Win_unlock_all(window);
	totals[1] = rank != 0 && old == 0;
	MPI_Allreduce(MPI_IN_PLACE, totals, 2, MPI_INT64_T, MPI_SUM, WORLD);
	CHECK(totals[0] == tickets * (tickets - 1) / 2 && totals[1] == 1);
	MPI_Win_fence(0, window);
	CHECK(rank != 0 || (cells[0] == tickets && cells[1] == ADDITIONS * ranks * (ranks + 1) / 2));
	MPI_Win_free(&window);
}

static void one_sided(void)
{
	enum { SIZE = MIB + 8 };
	unsigned char *exposed = filled(SIZE, rank), *out = filled(SIZE, rank + 100), *in = filled(SIZE, 999);
	MPI_Win window;
	MPI_Win_create(exposed, SIZE, 1, MPI_INFO_NULL, WORLD, &window);
	MPI_Win_fence(0, window);
	MPI_Get(in, 8, MPI_BYTE, next, 0, 8, MPI_BYTE, window);
	MPI_Get(in + 8, MIB, MPI_BYTE, next, 8, MIB, MPI_BYTE, window);
	MPI_Win_fence(0, window);
	CHECK(holds(in, SIZE, next));
	MPI_Put(out, 8, MPI_BYTE, next, 0, 8, MPI_BYTE, window);
	MPI_Put(out + 8, MIB, MPI_BYTE, next, 8, MIB, MPI_BYTE, window);
	MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
	CHECK(holds(exposed, SIZE, previous + 100));
	MPI_Win_free(&window);

	int64_t *cells = (int64_t *)exposed;
	MPI_Win_create(cells, 3 * sizeof *cells, sizeof *cells, MPI_INFO_NULL, WORLD, &window);
	atomics(window, cells);
	MPI_Win_allocate(3 * sizeof *cells, sizeof *cells, MPI_INFO_NULL, WORLD, &cells, &window);
	atomics(window, cells);
	free(exposed);
	free(out);
	free(in);
}

static void *one_thread(void *tag)
{
	for (int round = 0; round < 24; round++)
		exchange(1 + round % (ranks - 1), 7 << round % 16, (intptr_t)tag, 0);
	return NULL;
}

static void threads(void)
{
	pthread_t all[3];
	for (size_t i = 0; i < COUNT(all); i++)
		CHECK(!pthread_create(&all[i], NULL, one_thread, (void *)(100 + i)));
	for (size_t i = 0; i < COUNT(all); i++)
		CHECK(!pthread_join(all[i], NULL));
}

/* The one libfabric in this process, apart from a vendor's that it was told to load. */
static void find_library(char *path)
{
	char line[5000], *vendor = realpath(getenv("SELVEDGE_VENDOR_LIBRARY") ?: "", NULL);
	FILE *maps = fopen("/proc/self/maps", "r");
	CHECK(maps);
	for (*path = 0; fgets(line, sizeof line, maps);)
		if (strstr(line, "/libfabric.so") && !(vendor && strstr(line, vendor))) {
			line[strcspn(line, "\n")] = 0;
			CHECK(!*path || !strcmp(path, strchr(line, '/')));
			strcpy(path, strchr(line, '/'));
		}
	fclose(maps);
	free(vendor);
}

static int wanted(const char *section, char **arguments)
{
	for (char **argument = arguments; *argument; argument++)
		if (!strcmp(*argument, section))
			return 1;
	return !*arguments;
}

int main(int argc, char **argv)
{
	const struct {
		const char *name;
		void (*run)(void);
	} sections[] = {
		{ "point-to-point", point_to_point }, { "probes", probes },   { "collectives", collectives },
		{ "one-sided", one_sided },           { "threads", threads },
	};
	int level = wanted("threads", argv + 1) ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, granted, length,
	    done = 0;
	MPI_Init_thread(&argc, &argv, level, &granted);
	MPI_Comm_rank(WORLD, &rank);
	MPI_Comm_size(WORLD, &ranks);
	CHECK(granted >= level && ranks >= 2 && ranks <= MAX_RANKS);
	next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
	MPI_Get_processor_name(hosts[rank], &length);
	MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, hosts, sizeof *hosts, MPI_CHAR, WORLD);

	for (size_t i = 0; i < COUNT(sections); i++)
		if (wanted(sections[i].name, argv + 1)) {
			sections[i].run();
			barrier();
			done++;
		}
	CHECK(done == (argc > 1 ? argc - 1 : COUNT(sections)));

	MPI_Comm host;
	int sharing;
	char library[5000];
	MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
	MPI_Comm_size(host, &sharing);
	MPI_Comm_free(&host);
	find_library(library);
	printf("check: rank=%d sharing=%d near=%llu far=%llu messages_far=%llu library=%s\n", rank, sharing,
	       sent_near, sent_far, messages_far, library);
	fflush(stdout);
	return MPI_Finalize();
}
