/* Cross-process copy under Yama, which `guest` turns on in the virtual machine's kernel. */
#include "common.h"

#include <sys/uio.h>

static const int witness = 7;
static bool is_expected;

static void read_the_parent(struct process parent)
{
	int copy = 0;
	struct iovec here = { &copy, sizeof copy }, there = { (void *)&witness, sizeof copy };
	CHECK_EQ(process_vm_readv(getppid(), &here, 1, &there, 1, 0) > 0 && copy == witness, is_expected);
}

static void check_after_opening(bool is_allowed)
{
	node_open(OPTIONS(.provider = "shm"));
	is_expected = is_allowed;
	process_join(process_start(read_the_parent));
}

TEST_ONCE(an_endpoint_lets_its_user_copy_unless_told_not_to)
{
	become_nobody(0);
	setenv("SELVEDGE_SHM_DIRECT", "never", 1);
	check_after_opening(false);
	unsetenv("SELVEDGE_SHM_DIRECT");
	check_after_opening(true);
}
