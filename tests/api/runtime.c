/* Symbol versions, text, parameters, logging, and the variables of job scripts. */
#include "support.h"

#include <dlfcn.h>
#include <rdma/fi_ext.h>
#include <stddef.h>
#include <sys/mman.h>

/* A copy that ends where readable memory does. */
static void *at_the_edge(const void *from, size_t size)
{
	size_t page = getpagesize();
	char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	OK(mprotect(pages + page, page, PROT_NONE));
	return memcpy(pages + page - size, from, size);
}

TEST_ONCE(every_symbol_version_reads_only_its_own_layout)
{
	const int minors[] = { 0, 1, 2, 3, 7, 8, 9, 10 };
	EACH(minor, minors) {
		char version[16];
		sprintf(version, "FABRIC_1.%d", *minor);
		note("%s", version);
		__typeof__(fi_getinfo) *getinfo = dlvsym(RTLD_DEFAULT, "fi_getinfo", version);
		__typeof__(fi_dupinfo) *dupinfo = dlvsym(RTLD_DEFAULT, "fi_dupinfo", version);
		__typeof__(fi_freeinfo) *freeinfo = dlvsym(RTLD_DEFAULT, "fi_freeinfo", version);
		CHECK(getinfo && dupinfo && freeinfo);
		struct fi_info *blank = dupinfo(NULL), hints = *blank, *found;
		if (*minor <= 3) {
			size_t domain = *minor == 0  ? offsetof(struct fi_domain_attr, cntr_cnt)
					: *minor < 3 ? offsetof(struct fi_domain_attr, tclass)
						     : sizeof *hints.domain_attr;
			hints.domain_attr = at_the_edge(hints.domain_attr, domain);
		}
		if (*minor > 0 && *minor < 10)
			hints.ep_attr = at_the_edge(hints.ep_attr, sizeof *hints.ep_attr);
		if (*minor < 3)
			hints.tx_attr = at_the_edge(hints.tx_attr, offsetof(struct fi_tx_attr, tclass));
		if (*minor == 0) {
			hints.ep_attr =
				at_the_edge(hints.ep_attr, offsetof(struct fi_ep_attr, auth_key_size));
			hints.fabric_attr =
				at_the_edge(hints.fabric_attr, offsetof(struct fi_fabric_attr, api_version));
		}
		struct fi_info *edge =
			at_the_edge(&hints, *minor < 2 ? offsetof(struct fi_info, nic) : sizeof hints);
		OK(getinfo(FI_VERSION(1, 4), NULL, NULL, 0, edge, &found));
		CHECK(!strcmp(found->fabric_attr->prov_name, "selvedge"));
		CHECK_EQ(found->domain_attr->mr_mode, FI_MR_SCALABLE);
		freeinfo(dupinfo(edge));
		freeinfo(found);
		freeinfo(blank);
	}
}

TEST_ONCE(hints_may_be_on_the_stack_with_a_blank_nic)
{
	struct fid_nic nic = { 0 };
	struct fi_info hints = { .caps = FI_RMA, .nic = &nic }, *found;
	FAILS(fi_getinfo(FI_VERSION(9, 0), NULL, NULL, 0, &hints, &found), FI_ENOSYS);
	OK(fi_getinfo(API_VERSION, NULL, NULL, 0, &hints, &found));
	for (struct fi_info *entry = found; entry; entry = entry->next) {
		struct fi_info *copy = fi_dupinfo(entry);
		CHECK(!entry->nic || (copy->nic != entry->nic &&
				      !strcmp(copy->nic->device_attr->name, entry->domain_attr->name)));
		fi_freeinfo(copy);
	}
	fi_freeinfo(fi_dupinfo(&hints));
	fi_freeinfo(found);
}

/* Sandia OpenSHMEM deals out each distinct `nic` to its ranks as a rail. */
TEST_ONCE(every_nic_is_the_first_entrys)
{
	struct fi_info hints = { .caps = FI_RMA | FI_ATOMIC }, *found;
	OK(fi_getinfo(API_VERSION, NULL, NULL, 0, &hints, &found));
	CHECK_EQ(!found->nic, !strcmp(found->domain_attr->name, "lo"));
	for (struct fi_info *entry = found; entry; entry = entry->next)
		if (entry->nic && strncmp(entry->fabric_attr->prov_name, "verbs", 5))
			CHECK(found->nic &&
			      !strcmp(entry->nic->device_attr->name, found->nic->device_attr->name));
	fi_freeinfo(found);
}

TEST(text)
{
	struct node *node = node_open(OPTIONS());
	char line[64], tiny[5];
	snprintf(line, sizeof line, "        prov_name: %s\n", provider);
	CHECK(strstr(fi_tostr(node->info, FI_TYPE_INFO), line));
	CHECK(!strcmp(fi_tostr(&(uint64_t){ FI_MSG | FI_RMA }, FI_TYPE_CAPS), "FI_MSG, FI_RMA"));
	CHECK(!strcmp(fi_tostr_r(tiny, sizeof tiny, &node->info->ep_attr->type, FI_TYPE_EP_TYPE), "FI_E"));
	CHECK(!fi_tostr(NULL, FI_TYPE_INFO));
	CHECK(!strcmp(fi_strerror(FI_ENODATA), strerror(ENODATA)) && strstr(fi_strerror(FI_ETRUNC), "Trunc"));
}

static struct fi_provider ours = { .name = "probe" };
static char logged[4096];

static int always(const struct fi_provider *source, enum fi_log_level level, enum fi_log_subsys part,
		  uint64_t flags)
{
	return 1;
}

static void record(const struct fi_provider *source, enum fi_log_level level, enum fi_log_subsys part,
		   const char *function, int line, const char *text)
{
	snprintf(logged + strlen(logged), sizeof logged - strlen(logged), "%s/%d %s", source->name, level,
		 text);
}

static struct fid_logging logging = { .ops = &(struct fi_ops_log){ .enabled = always, .log = record } };

TEST_ONCE(a_program_can_take_the_log)
{
	struct fi_info *found;
	OK(fi_import_log(API_VERSION, 0, &logging));
	fi_log(&ours, FI_LOG_INFO, FI_LOG_CORE, "f", 1, "%d %s %.1f %ld %.1f\n", 1, "two", 3.0, 4L, 5.0);
	CHECK(!strcmp(logged, "probe/2 1 two 3.0 4 5.0\n"));
	setenv("FI_PROVIDER", "tpc", 1);
	FAILS(fi_getinfo(API_VERSION, NULL, NULL, 0, NULL, &found), FI_ENODATA);
	CHECK(strstr(logged, "did you mean tcp?"));
	CLOSED(&logging);
	CHECK(!fi_log_enabled(&ours, FI_LOG_DEBUG, FI_LOG_CORE));
	FAILS(fi_open(API_VERSION, "mr_cache", NULL, 0, 0, &(struct fid *){ NULL }, NULL), FI_ENOSYS);
}

TEST_ONCE(the_level_and_the_provider_list_filter_the_log)
{
	setenv("FI_LOG_LEVEL", "Info", 1);
	setenv("FI_LOG_PROV", "^tcp", 1);
	CHECK(fi_log_enabled(&ours, FI_LOG_INFO, FI_LOG_CQ) &&
	      !fi_log_enabled(&ours, FI_LOG_DEBUG, FI_LOG_CQ));
	CHECK(!fi_log_enabled(&(struct fi_provider){ .name = "tcp" }, FI_LOG_WARN, FI_LOG_CQ));
	uint64_t due = 0;
	CHECK(fi_log_ready(&ours, FI_LOG_WARN, FI_LOG_CQ, &due) && due > 0);
	due += 3600 * 1000;
	CHECK(!fi_log_ready(&ours, FI_LOG_WARN, FI_LOG_CQ, &due));
}

TEST_ONCE(parameters)
{
	struct fi_param *all;
	int value, count, listed = 0;
	OK(fi_import_log(API_VERSION, 0, &logging));
	FAILS(fi_param_get_int(&ours, "depth", &value), FI_ENOENT);
	OK(fi_param_define(&ours, "depth", FI_PARAM_INT, "%d %d %d %s", 1, 2, 3, "four"));
	FAILS(fi_param_get_int(&ours, "depth", &value), FI_ENODATA);
	setenv("FI_PROBE_DEPTH", "deep", 1);
	FAILS(fi_param_get_int(&ours, "depth", &value), FI_EINVAL);
	CHECK(strstr(logged, "FI_PROBE_DEPTH=deep"));
	setenv("FI_PROBE_DEPTH", "0x10", 1);
	OK(fi_param_get_int(&ours, "depth", &value));
	CHECK_EQ(value, 16);
	OK(fi_getparams(&all, &count));
	for (int i = 0; i < count; i++)
		listed += !strcmp(all[i].name, "FI_PROBE_DEPTH") && !strcmp(all[i].help_string, "1 2 3 four");
	CHECK_EQ(listed, 1);
	fi_freeparams(all);
}

TEST_ONCE(job_script_variables)
{
	struct fi_info *found;
	setenv("FI_PROVIDER", "^selvedge,shm,udp,verbs,ofi_rxm", 1);
	setenv("FI_TCP_IFACE", "lo", 1);
	setenv("FI_UNIVERSE_SIZE", "nonsense", 1);
	setenv("FI_OFI_RXM_USE_SRX", "1", 1);
	OK(fi_getinfo(API_VERSION, NULL, NULL, 0, NULL, &found));
	for (struct fi_info *entry = found; entry; entry = entry->next)
		CHECK(!strcmp(entry->fabric_attr->prov_name, "tcp") &&
		      !strcmp(entry->domain_attr->name, "lo"));
	fi_freeinfo(found);

	OK(fi_import_log(API_VERSION, 0, &logging));
	setenv("FI_TCP_IFACE", "absent0", 1);
	FAILS(fi_getinfo(API_VERSION, NULL, NULL, 0, NULL, &found), FI_ENODATA);
	CHECK(strstr(logged, "FI_TCP_IFACE=absent0") && strstr(logged, "lo 127.0.0.1"));
}
