/* The yardstick's probe with no library: the least that its work could cost.
 *
 * A message is copied into a slot of a shared ring, or written to a socket, and copied out. Nothing is
 * checked or queued, no slot waits for room, and a tag indexes a table. It is for messages under 1 MiB, and
 * on a socket for short ones.
 */
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <sys/uio.h>

enum { LINE = 64, TAG_READ = 3, TAG_ADD = 4, TAG_REPLY = 5, QUEUE = 2 * MAX_WINDOW };

struct slot {
	_Atomic uint32_t number;
	uint16_t tag;
	uint16_t is_long;
	char bytes[];
};

/* The receives that are posted for one tag, or the messages that have come before them. */
static struct queue {
	uint32_t receives, messages;
	void *items[QUEUE];
} queues[TAG_REPLY + 1];
static void *deep_receives[MAX_POSTED];

static char *outbound, *inbound, *peer_arena;
static size_t payload, stride, slots, bytes_read;
static uint32_t sent, received;
static int stream = -1, is_away;
static pid_t peer;

static struct slot *slot_at(char *ring, uint32_t number)
{
	return (void *)(ring + (number & (slots - 1)) * stride);
}

static void put(const void *buf, size_t size, uint64_t tag)
{
	struct slot *slot = slot_at(outbound, sent);
	memcpy(slot->bytes, buf, size);
	slot->tag = tag, slot->is_long = size > 8;
	atomic_store_explicit(&slot->number, ++sent, memory_order_release);
	if (stream >= 0 && send(stream, slot, stride, 0) != (ssize_t)stride)
		die("the socket failed");
}

static void deliver(void *buf, const struct slot *slot)
{
	memcpy(buf, slot->bytes, slot->is_long ? payload : 8);
	completed++;
}

static struct slot *next_slot(void)
{
	struct slot *slot = slot_at(inbound, received);
	if (stream >= 0) {
		ssize_t count = recv(stream, (char *)slot + bytes_read, stride - bytes_read, MSG_DONTWAIT);
		if (count <= 0 || (bytes_read = (bytes_read + count) % stride))
			return NULL;
	}
	return atomic_load_explicit(&slot->number, memory_order_acquire) == received + 1 ? received++,
	       slot                                                                      : NULL;
}

static void take(struct slot *slot)
{
	if (slot->tag >= TAG_FIRST_DEEP) {
		deliver(deep_receives[slot->tag - TAG_FIRST_DEEP], slot);
	} else if (slot->tag == TAG_READ) {
		put(arena, payload, TAG_REPLY);
	} else if (slot->tag == TAG_ADD) {
		put(arena, 8, TAG_REPLY);
		*(uint64_t *)arena += *(uint64_t *)slot->bytes;
	} else {
		struct queue *queue = &queues[slot->tag];
		if ((int32_t)(queue->receives - queue->messages) > 0)
			deliver(queue->items[queue->messages++ % QUEUE], slot);
		else
			queue->items[queue->messages++ % QUEUE] = slot;
	}
}

static void progress(void)
{
	struct slot *slot = next_slot();
	if (slot)
		take(slot);
}

static void post_recv(void *buf, size_t size, uint64_t tag)
{
	posted++;
	if (tag >= TAG_FIRST_DEEP) {
		deep_receives[tag - TAG_FIRST_DEEP] = buf;
		return;
	}
	struct queue *queue = &queues[tag];
	if ((int32_t)(queue->messages - queue->receives) > 0)
		deliver(buf, queue->items[queue->receives++ % QUEUE]);
	else
		queue->items[queue->receives++ % QUEUE] = buf;
}

static void post_send(void *buf, size_t size, uint64_t tag) { put(buf, size, tag); }

static void post_read(void *buf, size_t size)
{
	struct iovec local = { buf, size }, remote = { peer_arena, size };
	if (!is_away)
		post_recv(buf, size, TAG_REPLY), put(buf, 8, TAG_READ);
	else if (process_vm_readv(peer, &local, 1, &remote, 1, 0) != (ssize_t)size)
		die("cross-process copy is denied");
}

static void post_fetch_add(uint64_t *operand, uint64_t *result)
{
	post_recv(result, 8, TAG_REPLY);
	put(operand, 8, TAG_ADD);
}

static void post_write(void *buf, size_t size, size_t offset) { die("writes have no floor"); }
static void fence(void) {}

static long swap(long value) { return swap_with_peer(&value, sizeof value), value; }

static void connect_sockets(void)
{
	struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) }, { 0 } };
	int own = socket(AF_INET, SOCK_STREAM, 0);
	if (leader && (bind(own, (void *)&address, sizeof address) || listen(own, 1) ||
		       getsockname(own, (void *)&address, &(socklen_t){ sizeof address })))
		die("cannot listen on loopback");
	address.sin_port = swap(address.sin_port);
	stream = leader ? accept(own, NULL, NULL) : connect(own, (void *)&address, sizeof address) ? -1 : own;
	if (setsockopt(stream, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)))
		die("cannot connect over loopback");
	outbound = touched_pages(slots * stride), inbound = touched_pages(slots * stride);
}

static char *map_ring(int file)
{
	char *ring = mmap(NULL, slots * stride, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0);
	if (ring == MAP_FAILED)
		die("cannot map a ring");
	return ring;
}

static void share_rings(void)
{
	char path[64];
	int own = memfd_create("ring", 0);
	if (ftruncate(own, slots * stride))
		die("cannot make a ring");
	snprintf(path, sizeof path, "/proc/%d/fd/%ld", peer, swap(own));
	outbound = map_ring(own), inbound = map_ring(open(path, O_RDWR));
}

/* The provider is `shm`, `tcp`, or `away` for reads by cross-process copy. */
static void open_endpoint(const char *provider, enum need need, size_t bytes, size_t depth)
{
	payload = (bytes - 4096 - 256) / (depth ? depth : MAX_WINDOW);
	stride = (sizeof(struct slot) + payload + LINE - 1) / LINE * LINE;
	for (slots = QUEUE; slots < 2 * depth;)
		slots *= 2;
	peer = swap(getpid()), peer_arena = (char *)swap((long)arena), is_away = !strcmp(provider, "away");
	prctl(PR_SET_PTRACER, peer);
	strcmp(provider, "tcp") ? share_rings() : connect_sockets();
}

static void close_endpoint(void) {}
