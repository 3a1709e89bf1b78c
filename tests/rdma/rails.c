/* Two equal devices, and TCP behind them. `guest` makes the devices. */
#include "common.h"

enum { SIZE = 1 << 20, WINDOW = 4 };

static struct pair p;
static struct buffer out, in[WINDOW];

static void open_on(const char *devices)
{
	setenv("FI_VERBS_DEVICE_NAME", devices, 1);
	/* Only a failover can end a case in time. */
	setenv("SELVEDGE_PEER_TIMEOUT", "3600", 1);
	p = pair_open(PLAIN());
	out = buffer_new(p.a, SIZE + WINDOW, 1);
	EACH(buffer, in)
		*buffer = buffer_new(p.b, SIZE, 0);
}

static void set_wire(int rail, const char *state)
{
	char command[100];
	snprintf(command, sizeof command, "ip link set wire%d %s", rail, state);
	CHECK_EQ(system(command), 0);
}

static long packets(int rail) { return device_counter(rail ? "rail1" : "rail0", "sent_pkts"); }

/* Unless `victim` is negative, that rail's interface goes down while the messages are on their way. */
static void stream(int victim)
{
	for (int i = 0; i < WINDOW; i++) {
		fill_pattern(in[i].data, SIZE, 0);
		POST(fi_recv(p.b->ep, in[i].data, SIZE, NULL, FI_ADDR_UNSPEC, CTX(1 + i)));
		POST(fi_send(p.a->ep, out.data + i, i % 2 ? SIZE : 100, NULL, PEER, CTX(1 + i)));
		if (i == 1 && victim >= 0)
			set_wire(victim, "down");
	}
	for (int i = 0; i < WINDOW; i++) {
		CHECK_EQ(await(p.b, CTX(1 + i)).len, i % 2 ? SIZE : 100);
		CHECK_PATTERN_AT(in[i].data, i % 2 ? SIZE : 100, 1, i);
		await(p.a, CTX(1 + i));
	}
}

/* Until three rounds in a row put at least half a message on each of these rails, in packets of 4 KiB. */
static void stream_until_carried_by(int first, int last)
{
	int rounds = 0;
	UNTIL(rounds == 3)
	{
		long before[] = { packets(0), packets(1) };
		stream(-1);
		rounds++;
		for (int rail = first; rail <= last; rail++)
			rounds *= packets(rail) - before[rail] >= SIZE / 2 / 4096;
	}
}

TEST_ON(a_stream_uses_both_devices_and_survives_the_loss_of_either, "selvedge")
{
	open_on("rail");
	stream_until_carried_by(0, 1);
	for (int victim = 0; victim < 2; victim++) {
		note("without rail%d", victim);
		stream(victim);
		stream_until_carried_by(!victim, !victim);
		set_wire(victim, "up");
		note("with rail%d again", victim);
		stream_until_carried_by(0, 1);
	}
	node_close_all();
	check_no_leak();
}

TEST_ON(tcp_stands_in_for_a_port_that_is_down, "selvedge")
{
	open_on("rail0");
	stream_until_carried_by(0, 0);
	stream(0);
	stream(-1);
	set_wire(0, "up");
	stream_until_carried_by(0, 0);
}

TEST_ON(and_for_one_whose_packets_are_lost, "selvedge")
{
	open_on("rail0");
	stream_until_carried_by(0, 0);
	/* The dialler's is the newest. Once it has nothing to send, only the other end's retries can tell. */
	progress_for(1.5);
	UNTIL(silence_a_queue_pair());
	exchange_size((struct pair){ p.b, p.a }, 8);
	stream_until_carried_by(0, 0);
}

/* The second send fails while the first awaits its answer. Soft-RoCE in Linux 6.1 then reports neither. */
TEST_ON(and_for_one_whose_requests_never_end, "selvedge")
{
	open_on("rail0");
	stream_until_carried_by(0, 0);
	progress_for(1.5);
	UNTIL(silence_a_queue_pair());
	for (int i = 0; i < 2; i++) {
		POST(fi_recv(p.a->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, CTX(1 + i)));
		POST(fi_send(p.b->ep, NULL, 0, NULL, PEER, CTX(1 + i)));
		if (i == 0)
			set_wire(0, "down");
	}
	for (int i = 0; i < 2; i++) {
		await(p.a, CTX(1 + i));
		await(p.b, CTX(1 + i));
	}
	set_wire(0, "up");
	stream_until_carried_by(0, 0);
}
