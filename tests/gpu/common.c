#include "common.h"

#include <poll.h>
#include <sys/mman.h>

enum route route(void)
{
	if (on_provider("selvedge"))
		return getenv("SELVEDGE_TRANSPORTS") ? BY_ADAPTER : BY_IPC;
	return on_provider("shm") ? BY_IPC : on_provider("verbs;ofi_rxm") ? BY_ADAPTER : BY_STAGING;
}

bool is_simulated(void) { return cuda_symbol("simulated_calls"); }

static long ask(const char *function, const char *name, long skip_count, long count)
{
	long (*hook)(const char *, long, long) = cuda_symbol(function);
	if (!hook)
		skip("this case needs the simulated driver");
	return hook(name, skip_count, count);
}

long driver_calls(const char *call) { return ask("simulated_calls", call, 0, 0); }
long driver_holds(const char *kind) { return ask("simulated_held", kind, 0, 0); }
long driver_fail(const char *call, long skip, long count) { return ask("simulated_fail", call, skip, count); }
void driver_stall(bool stalls) { ask("simulated_stall", NULL, stalls, 0); }

long costly_calls(void)
{
	static const char *const names[] = { "gdr_pin_buffer",
					     "gdr_map",
					     "cuIpcGetMemHandle",
					     "cuIpcOpenMemHandle_v2",
					     "cuStreamCreate",
					     "cuMemHostRegister_v2",
					     "cuMemGetHandleForAddressRange",
					     "ibv_reg_dmabuf_mr",
					     "nvidia_peermem",
					     "fi_mr_regattr" };
	long total = 0;
	EACH(name, names)
		total += driver_calls(*name);
	return total;
}

void exchange(struct pair p, struct buffer out, struct buffer in, unsigned seed)
{
	fill_pattern(out.data, out.size, seed);
	POST(fi_recv(p.b->ep, in.data, in.size, in.desc, FI_ADDR_UNSPEC, CTX(1)));
	POST(fi_send(p.a->ep, out.data, out.size, out.desc, PEER, CTX(2)));
	await(p.a, CTX(2));
	CHECK_EQ(await(p.b, CTX(1)).len, out.size);
	CHECK_PATTERN(in.data, out.size, seed);
}

void exchange_size(struct pair p, size_t size)
{
	exchange(p, buffer_new(p.a, size, 0), buffer_new(p.b, size, 0), 1);
}

void swap(struct node *node, struct process other, struct buffer out, struct buffer in, unsigned seed)
{
	fill_pattern(out.data, out.size, seed + (getpid() < other.pid));
	POST(fi_recv(node->ep, in.data, in.size, in.desc, FI_ADDR_UNSPEC, CTX(1)));
	meet(other);
	POST(fi_send(node->ep, out.data, out.size, out.desc, PEER, CTX(2)));
	await(node, CTX(1));
	await(node, CTX(2));
	CHECK_PATTERN(in.data, in.size, seed + (getpid() > other.pid));
}

void access_remotely(struct pair p, struct buffer local, struct buffer remote, unsigned seed)
{
	struct window w = buffer_expose(p.b, remote, FI_REMOTE_READ | FI_REMOTE_WRITE);
	fill_pattern(remote.data, remote.size, seed);
	POST(fi_read(p.a->ep, local.data, local.size, local.desc, PEER, w.address, w.key, CTX(3)));
	await(p.a, CTX(3));
	CHECK_PATTERN(local.data, local.size, seed);
	fill_pattern(local.data, local.size, seed + 1);
	POST(fi_write(p.a->ep, local.data, local.size, local.desc, PEER, w.address, w.key, CTX(4)));
	await(p.a, CTX(4));
	CHECK_PATTERN(remote.data, remote.size, seed + 1);

	uint64_t before, after;
	memory->load(&before, remote.data, 8);
	POST(fi_atomic(p.a->ep, local.data, 1, local.desc, PEER, w.address, w.key, FI_UINT64, FI_SUM,
		       CTX(5)));
	await(p.a, CTX(5));
	memory->load(&after, remote.data, 8);
	CHECK_EQ(after, 2 * before);
	window_close(p.b, w);
}

void in_two_processes(void (*body)(struct process))
{
	struct process child = process_start(body);
	body(child);
	process_join(child);
}

static void (*pair_body)(struct process);

static void run_and_close(struct process other)
{
	pair_body(other);
	close_for_statistics();
}

static void start_pair(struct process parent)
{
	setenv("SELVEDGE_STATS", "1", 1);
	in_two_processes(run_and_close);
}

void in_two_children(void (*body)(struct process))
{
	pair_body = body;
	process_join(process_start(start_pair));
}

bool is_parent(struct process other) { return other.pid != getppid(); }

struct node *connected_node(struct process other, struct options options)
{
	struct node *node = node_open(options);
	char greeting = 0, answer;
	introduce(node, other);
	POST(fi_recv(node->ep, &answer, 1, NULL, FI_ADDR_UNSPEC, CTX(1)));
	POST(fi_send(node->ep, &greeting, 1, NULL, PEER, CTX(2)));
	await(node, CTX(1));
	await(node, CTX(2));
	meet(other);
	return node;
}

void meet_without_progress(struct process other)
{
	char token = 0;
	tell(other, &token, 1);
	CHECK_EQ(poll(&(struct pollfd){ other.channel, POLLIN }, 1, patience * 1000), 1);
	CHECK_EQ(read(other.channel, &token, 1), 1);
}

void transfer(struct node *node, struct process other, struct buffer data)
{
	POST(is_parent(other) ? fi_send(node->ep, data.data, data.size, data.desc, PEER, CTX(1))
			      : fi_recv(node->ep, data.data, data.size, data.desc, FI_ADDR_UNSPEC, CTX(1)));
	await(node, CTX(1));
}

void move_every_way(struct node *node, struct process other, struct buffer data)
{
	struct window w = { 0 };
	bool is_initiator = is_parent(other);
	/* The initiator's bytes lie in one region, whether or not it has the descriptor. */
	if (!is_initiator || !data.desc)
		w = buffer_expose(node, data, FI_REMOTE_READ | FI_REMOTE_WRITE);
	tell(other, &w, sizeof w);
	hear(other, &w, sizeof w);
	for (unsigned seed = 1; seed <= 3; seed++) {
		if (is_initiator == (seed < 3))
			fill_pattern(data.data, data.size, seed);
		meet(other);
		if (seed == 1 && !is_initiator)
			POST(fi_recv(node->ep, data.data, data.size, data.desc, FI_ADDR_UNSPEC, CTX(1)));
		if (seed == 1 && is_initiator)
			POST(fi_send(node->ep, data.data, data.size, data.desc, PEER, CTX(1)));
		if (seed == 2 && is_initiator)
			POST(fi_write(node->ep, data.data, data.size, data.desc, PEER, w.address, w.key,
				      CTX(1)));
		if (seed == 3 && is_initiator)
			POST(fi_read(node->ep, data.data, data.size, data.desc, PEER, w.address, w.key,
				     CTX(1)));
		if (seed == 1 || is_initiator)
			await(node, CTX(1));
		meet(other);
		CHECK_PATTERN(data.data, data.size, seed);
	}
	meet(other);
}

const char *close_for_statistics(void)
{
	capture_log();
	node_close_all();
	return captured_log();
}

long bytes_by(const char *log, const char *path)
{
	const char *line = strstr(log, "gpu bytes:"), *found = line ? strstr(line, path) : NULL;
	CHECK(found);
	return atol(found + strlen(path) + 1);
}

static int capture, console;

void capture_log(void)
{
	capture = OK(memfd_create("log", 0));
	console = OK(dup(2));
	OK(dup2(capture, 2));
}

const char *captured_log(void)
{
	static char log[8192];
	OK(dup2(console, 2));
	log[OK(pread(capture, log, sizeof log - 1, 0))] = 0;
	note("%s", log);
	return log;
}
