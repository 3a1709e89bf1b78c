/* GPU support costs nothing until it is used, and says why when it is absent. */
#include "common.h"

#include <dlfcn.h>

TEST(host_traffic_loads_no_driver)
{
	CHECK(choose_memory("host"));
	struct fi_info *all;
	OK(fi_getinfo(API_VERSION, NULL, NULL, 0, NULL, &all));
	fi_freeinfo(all);
	exchange_size(pair_open(OPTIONS(0)), LONG);
	CHECK(!dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD));
}

TEST(no_context_is_created)
{
	struct pair p = pair_open(OPTIONS(0));
	CHECK(p.a->info->caps & FI_HMEM);
	CHECK(choose_memory("host"));
	exchange_size(p, LONG);
	int flags, is_active;
	CUDA(cuDevicePrimaryCtxGetState, 0, &flags, &is_active);
	CHECK(!is_active);
	CHECK(!is_simulated() || !driver_calls("cuDevicePrimaryCtxRetain"));
}

static void check_refusal(const char *variable, const char *value, const char *words)
{
	struct node *node;
	driver_calls(NULL);
	setenv(variable, value, 1);
	FAILS(node_try_open(OPTIONS(0), &node), FI_ENODATA);
	const char *(*reasons)(void) = dlsym(RTLD_DEFAULT, "selvedge_getinfo_reasons");
	note("%s", reasons());
	CHECK(strstr(reasons(), "CUDA") && strstr(reasons(), words));
}

TEST(an_old_driver_is_named) { check_refusal("SIMULATED_GPU_VERSION", "11080", "11.8, and 12.0"); }

TEST(the_variable_that_leaves_cuda_out_is_named) { check_refusal("FI_HMEM", "rocr,ze", "FI_HMEM leaves"); }

TEST(a_driver_that_does_not_start_is_named)
{
	check_refusal("SIMULATED_GPU_FAIL", "cuInit", "cuInit failed");
}

TEST(a_mismatched_gdrcopy_is_named_and_done_without)
{
	driver_calls(NULL);
	setenv("SIMULATED_GDRDRV_MAJOR", "3", 1);
	capture_log();
	exchange_size(pair_open(OPTIONS(0)), SHORT);
	const char *log = captured_log();
	CHECK(strstr(log, "version 2.5") && strstr(log, "version 3.4"));
	CHECK_EQ(driver_calls("gdr_pin_buffer"), 0);
}

TEST(gdrcopy_works_without_its_kernel_module)
{
	driver_calls(NULL);
	setenv("SIMULATED_GDRDRV_MAJOR", "0", 1);
	exchange_size(pair_open(OPTIONS(0)), SHORT);
	CHECK(driver_calls("gdr_copy_to_mapping") && driver_calls("gdr_copy_from_mapping"));
	/* It then pins by calling CUDA. */
	struct node *node = node_open(OPTIONS(.disabled = true));
	FAILS(fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, OPT_CUDA_API_PERMITTED, &(bool){ false },
			sizeof(bool)),
	      FI_EOPNOTSUPP);
}
