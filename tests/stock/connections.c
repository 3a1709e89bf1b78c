/* Connected endpoints, with stock libfabric at one end. */
#include "pair.h"

struct end {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_eq *events;
	struct fid_cq *queue;
	struct fid_ep *ep;
};

struct event {
	struct fi_eq_cm_entry entry;
	char data[256];
};

static struct end server, client;
static struct fid_pep *passive;

static struct end open_end(bool stock)
{
	struct end end = { 0 };
	struct fi_info *hints = hints_for(OPTIONS(.caps = FI_MSG | FI_RMA, .provider = "tcp"));
	hints->ep_attr->type = FI_EP_MSG;
	OK(library(stock).getinfo(API_VERSION, local_address, NULL, FI_SOURCE, hints, &end.info));
	OK(library(stock).fabric(end.info->fabric_attr, &end.fabric, NULL));
	OK(fi_domain(end.fabric, end.info, &end.domain, NULL));
	OK(fi_eq_open(end.fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_UNSPEC }, &end.events, NULL));
	OK(fi_cq_open(end.domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_DATA }, &end.queue, NULL));
	return end;
}

static void open_endpoint(struct end *end, struct fi_info *info)
{
	OK(fi_endpoint(end->domain, info, &end->ep, NULL));
	OK(fi_ep_bind(end->ep, &end->events->fid, 0));
	OK(fi_ep_bind(end->ep, &end->queue->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_enable(end->ep));
}

/* Stock moves only while its program reads a queue. */
static void drive(void)
{
	const struct end *ends[] = { &server, &client };
	EACH(end, ends) {
		fi_cq_read((*end)->queue, NULL, 0);
		fi_eq_read((*end)->events, &(uint32_t){ 0 }, &(struct event){ 0 }, sizeof(struct event),
			   FI_PEEK);
	}
}

static struct fi_info *expect(struct end *end, uint32_t kind, const char *text)
{
	struct event event;
	uint32_t got;
	size_t size = POST((drive(), fi_eq_read(end->events, &got, &event, sizeof event, 0)));
	/* Stock gives some events the size of the buffer. */
	CHECK(size == sizeof event.entry + strlen(text) || size == sizeof event);
	CHECK_EQ(got, kind);
	CHECK(!memcmp(event.entry.data, text, strlen(text)));
	return event.entry.info;
}

static void expect_error(struct end *end, int code, const char *text)
{
	struct fi_eq_err_entry error = { 0 };
	struct event event;
	FAILS(RETRY((drive(), fi_eq_read(end->events, &(uint32_t){ 0 }, &event, sizeof event, 0))),
	      FI_EAVAIL);
	OK(fi_eq_readerr(end->events, &error, 0));
	CHECK_EQ(error.err, code);
	CHECK_EQ(error.err_data_size, strlen(text));
	CHECK(!*text || !memcmp(error.err_data, text, strlen(text)));
}

static struct fi_cq_data_entry complete(struct end *end)
{
	struct fi_cq_data_entry entry;
	POST((drive(), fi_cq_read(end->queue, &entry, 1)));
	return entry;
}

static struct fi_info *dial(bool is_server_stock)
{
	struct name name = { .size = sizeof name.bytes };
	server = open_end(is_server_stock);
	client = open_end(!is_server_stock);
	OK(fi_passive_ep(server.fabric, server.info, &passive, NULL));
	OK(fi_pep_bind(passive, &server.events->fid, 0));
	OK(fi_listen(passive));
	OK(fi_getname(&passive->fid, name.bytes, &name.size));
	open_endpoint(&client, client.info);
	OK(fi_connect(client.ep, name.bytes, "hello", 5));
	return expect(&server, FI_CONNREQ, "hello");
}

static void transfer(struct end *from, struct end *to)
{
	static char out[3 << 20], in[sizeof out];
	struct fid_mr *region;
	fill_pattern(out, sizeof out, 1);
	POST(fi_recv(to->ep, in, sizeof in, NULL, 0, NULL));
	POST(fi_senddata(from->ep, out, sizeof out, NULL, 77, 0, NULL));
	complete(from);
	CHECK_EQ(complete(to).data, 77);
	CHECK_PATTERN(in, sizeof in, 1);

	OK(fi_mr_reg(to->domain, in, sizeof in, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 5, 0, &region, NULL));
	fill_pattern(out, sizeof out, 2);
	POST(fi_writedata(from->ep, out, sizeof out, NULL, 78, 0, 0, 5, NULL));
	complete(from);
	CHECK_EQ(complete(to).data, 78);
	memset(out, 0, sizeof out);
	POST(fi_read(from->ep, out, sizeof out, NULL, 0, 0, 5, NULL));
	complete(from);
	CHECK_PATTERN(out, sizeof out, 2);
	OK(fi_close(&region->fid));
}

TEST_ONCE(accepted_used_and_shut_down)
{
	for (int round = 0; round < 4; round++) {
		open_endpoint(&server, dial(round % 2));
		OK(fi_accept(server.ep, "welcome", 7));
		expect(&client, FI_CONNECTED, "welcome");
		expect(&server, FI_CONNECTED, "");
		transfer(&client, &server);
		transfer(&server, &client);
		OK(fi_shutdown((round / 2 ? server : client).ep, 0));
		expect(round / 2 ? &client : &server, FI_SHUTDOWN, "");
	}
}

TEST_ONCE(we_are_connected_before_stock_is)
{
	for (int round = 0; round < 10; round++) {
		open_endpoint(&server, dial(false));
		OK(fi_accept(server.ep, NULL, 0));
		struct event event;
		uint32_t kind;
		while (fi_eq_read(client.events, &kind, &event, sizeof event, 0) == -FI_EAGAIN)
			;
		OK(fi_eq_read(server.events, &kind, &event, sizeof event, 0));
		CHECK_EQ(kind, FI_CONNECTED);
	}
}

TEST_ONCE(rejected_with_data)
{
	for (int is_server_stock = 0; is_server_stock < 2; is_server_stock++) {
		fid_t request = dial(is_server_stock)->handle;
		OK(fi_reject(passive, request, "not now", 7));
		expect_error(&client, FI_ECONNREFUSED, "not now");
	}
}

TEST_ONCE(a_key_keeps_stock_out)
{
	setenv("SELVEDGE_AUTH_KEY", "secret", 1);
	open_endpoint(&server, dial(false));
	FAILS(fi_accept(server.ep, "welcome", 7), FI_EACCES);
	expect_error(&client, FI_ECONNREFUSED, "");

	open_endpoint(&server, dial(true));
	OK(fi_accept(server.ep, "welcome", 7));
	expect_error(&client, FI_EACCES, "");
}
