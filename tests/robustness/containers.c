/* The restrictions that containers bring, and leaving no trace on the host. */
#include "common.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

static void deny_cross_process_copy(void)
{
	struct sock_filter program[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
	};
	OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	OK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC,
		   &(struct sock_fprog){ COUNT(program), program }));
}

/* `midway`, if given, runs here after the connection has carried traffic. */
static void work_over_shared_memory(void (*in_server)(void), void (*midway)(void))
{
	setenv("SELVEDGE_SHM_DIRECT", "always", 1);
	struct server server = server_start(NULL, OPTIONS(0), in_server);
	struct node *node = node_open(OPTIONS(0));
	server.address = node_insert(node, server.name);
	server_exercise(node, server);
	CHECK(mappings_named("selvedge-rings"));
	if (midway)
		midway();
	for (int i = 0; i < 3; i++)
		server_exercise(node, server);
	server_stop(server);
}

TEST_ON(copy_denied_to_both, OVER_SHM)
{
	deny_cross_process_copy();
	work_over_shared_memory(NULL, NULL);
}

TEST_ON(copy_denied_to_one, OVER_SHM) { work_over_shared_memory(deny_cross_process_copy, NULL); }
TEST_ON(copy_denied_later, OVER_SHM) { work_over_shared_memory(NULL, deny_cross_process_copy); }

static uid_t outer_user;

/* Goes on as process 1 of new pid and user namespaces, while the caller waits outside. */
static void enter_container(void)
{
	OK(unshare(CLONE_NEWUSER | CLONE_NEWPID));
	FILE *map = fopen("/proc/self/uid_map", "w");
	CHECK(map && fprintf(map, "1000 %d 1", outer_user) > 0 && !fclose(map));
	int status;
	pid_t inside = OK(fork());
	if (inside) {
		OK(waitpid(inside, &status, 0));
		_exit(status != 0);
	}
	prctl(PR_SET_PDEATHSIG, SIGKILL);
}

static void need_user_namespaces(void)
{
	outer_user = geteuid();
	if (system("unshare --map-root-user --pid --fork true 2>/dev/null"))
		skip("no user namespace can be made");
}

TEST_ON(server_in_its_own_namespaces, OVER_SHM)
{
	need_user_namespaces();
	work_over_shared_memory(enter_container, NULL);
}

/* Each has process id 1, so a copy aimed at the peer's own idea of its id would hit the caller itself. */
TEST_ON(both_in_their_own_namespaces, OVER_SHM)
{
	need_user_namespaces();
	setenv("SELVEDGE_SHM_DIRECT", "always", 1);
	struct server server = server_start(NULL, OPTIONS(0), enter_container);
	enter_container();
	struct node *node = node_open(OPTIONS(0));
	server.address = node_insert(node, server.name);
	for (int i = 0; i < 3; i++)
		server_exercise(node, server);
	CHECK(mappings_named("selvedge-rings"));
	/* The server cannot be waited for from in here. One that had found a wrong byte would be gone. */
	CHECK_EQ(server_read(node, server, 8), 0);
}

static void leave_the_network(void) { CHECK(enter_private_network()); }

TEST_ON(no_network_in_common, "shm")
{
	char folder[] = "/tmp/selvedge-test-XXXXXX";
	NEED_PRIVATE_NETWORK();
	CHECK(mkdtemp(folder));
	setenv("SELVEDGE_SHM_DIR", folder, 1);
	work_over_shared_memory(leave_the_network, NULL);
	node_close_all();
	OK(rmdir(folder));
}

#define SCRATCH_FOLDERS "/dev/shm /tmp /run /var/tmp"

/* Gives this process empty folders of one page each. The library must be loaded already. */
static void shrink_scratch_folders(void)
{
	if (unshare(CLONE_NEWNS) || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL))
		skip("no mount namespace can be made");
	shell("for folder in " SCRATCH_FOLDERS
	      "; do mount -n -t tmpfs -o size=4k tiny $folder || exit; done");
}

TEST_ON(tiny_dev_shm, OVER_SHM)
{
	shrink_scratch_folders();
	work_over_shared_memory(NULL, NULL);
}

static void share_an_address_vector(void)
{
	struct node *node = node_open(OPTIONS(0));
	struct fid_av *av;
	OK(fi_av_open(node->domain, &(struct fi_av_attr){ .name = "shared" }, &av, NULL));
	CHECK_EQ(fi_av_insert(av, node_name(node).bytes, 1, NULL, 0, NULL), 1);
}

TEST(nothing_is_left_after_a_kill)
{
	shrink_scratch_folders();
	NEED_PRIVATE_NETWORK();
	OK(unshare(CLONE_NEWIPC));
	struct node *node = node_open(OPTIONS(0));
	struct server server = server_start(node, OPTIONS(0), share_an_address_vector);
	server_exercise(node, server);
	process_kill(server.process);
	node_close(node);
	CHECK_EQ(mappings_named("/memfd:"), 0);
	shell("! { find " SCRATCH_FOLDERS
	      " -mindepth 1; ss -Hxl; ss -Htl; tail -n +2 /proc/sysvipc/shm; } | grep .");
}

TEST(signal_handlers_are_left_alone)
{
	signal(SIGPIPE, SIG_DFL);
	struct node *node = node_open(OPTIONS(.progress = FI_PROGRESS_AUTO, .threading = FI_THREAD_SAFE));
	struct server server = server_start(node, OPTIONS(0), NULL);
	server_exercise(node, server);
	process_kill(server.process);
	CHECK(server_read(node, server, 8));
	/* A handler does not survive exec, so any that there is now was installed here. */
	for (int number = 1; number < NSIG; number++) {
		struct sigaction action = { 0 };
		note("signal %d", number);
		sigaction(number, NULL, &action);
		CHECK(action.sa_handler == SIG_DFL || (action.sa_handler == SIG_IGN && number != SIGPIPE));
	}
}
