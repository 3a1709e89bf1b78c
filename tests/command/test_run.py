"""selvedge run."""

import json
import os
import resource
import shutil
import signal

from mpi_jobs import BUILD, has_namespaces
from support import COMMAND, LIBRARY, STOCK, Case

VENDOR = r"""
#include <rdma/fabric.h>
#include <stdlib.h>
#include <string.h>
uint32_t fi_version(void) { return FI_VERSION(1, 17); }
struct fi_info *fi_dupinfo(const struct fi_info *old)
{
    struct fi_info *info = calloc(1, 1000);
    info->tx_attr = calloc(1, 1000), info->rx_attr = calloc(1, 1000), info->ep_attr = calloc(1, 1000);
    info->domain_attr = calloc(1, 1000), info->fabric_attr = calloc(1, 1000);
    return info;
}
int fi_getinfo(uint32_t v, const char *n, const char *s, uint64_t f, const struct fi_info *h, struct fi_info **info)
{
    (*info = fi_dupinfo(NULL))->fabric_attr->prov_name = strdup(PROVIDER);
    return 0;
}
void fi_freeinfo(struct fi_info *info) {}
"""
UNUSED = ["fi_fabric", "fi_strerror", "fi_getparams", "fi_freeparams"]


class Run(Case):
    def test_dry_run_prints_what_a_run_sets(self) -> None:
        plan = self.plan("touch", "started")
        self.assertFalse((self.folder / "started").exists())
        self.assertEqual(plan["LD_PRELOAD"], str(LIBRARY))
        self.assertFalse([name for name in plan if "NOLOCAL" in name])
        actual = self.succeeds("run", "--", "env").splitlines()
        for name, value in plan.items():
            self.assertIn(f"{name}={value}", actual)

    def test_the_users_libraries_are_kept(self) -> None:
        plan = self.plan(LD_PRELOAD="libm.so.6", LD_LIBRARY_PATH="/x")
        self.assertEqual(plan["LD_PRELOAD"], f"libm.so.6:{LIBRARY}")
        self.assertEqual(plan["LD_LIBRARY_PATH"], f"{BUILD}:/x")

    def test_running_twice_changes_nothing_more(self) -> None:
        self.assertEqual(self.succeeds("run", "--", COMMAND, "run", "--", "env"), self.succeeds("run", "--", "env"))

    def test_soft_limits_are_raised(self) -> None:
        line = f"ulimit -Sn 100; exec {COMMAND} run -- sh -c 'ulimit -Sn'"
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        self.assertEqual(int(self.succeeds("run", "--", "sh", "-c", line)), min(hard, 1 << 20))

    def test_an_argument_that_is_a_pipe_is_left_unread(self) -> None:
        os.mkfifo(self.folder / "pipe", 0o700)
        self.assertEqual(self.succeeds("run", "--", "echo", "./pipe"), "./pipe\n")

    def test_intels_providers_are_replaced_unless_its_library_is_named(self) -> None:
        self.assertEqual(self.plan(FI_PROVIDER="MLX, tcp")["FI_PROVIDER"], "selvedge,tcp")
        self.assertRegex("\n".join(self.said), "^selvedge: FI_PROVIDER=mlx .*$")
        self.assertEqual(self.plan(I_MPI_OFI_PROVIDER="psm3")["I_MPI_OFI_PROVIDER"], "selvedge")
        self.assertNotIn("FI_PROVIDER", self.plan(FI_PROVIDER="psm3", SELVEDGE_VENDOR_LIBRARY=str(STOCK)))

    def test_arguments_and_status_pass_through(self) -> None:
        self.assertEqual(self.fails(7, "run", "sh", "-c", 'echo "$@"; exit 7', "sh", "--help", "a b"), "--help a b\n")
        self.assertIn("no-such-program", self.fails(127, "run", "--", "no-such-program"))

    def test_signals_pass_through(self) -> None:
        process = self.start("run", "--", "sh", "-c", "echo ready; exec sleep 100")
        assert process.stdout
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        self.finish(process, -signal.SIGTERM)

    def test_a_library_in_a_folder_with_a_space(self) -> None:
        (self.folder / "a b").mkdir()
        shutil.copy(LIBRARY, self.folder / "a b")
        self.assertIn("libfabric.so.1", self.succeeds("--library", "a b", "run", "--", "cat", "/proc/self/maps"))

    def test_the_programs_own_libfabric_is_used_for_a_vendor_network(self) -> None:
        stubs = "".join(f'int stub_{name} __asm__("{name}");' for name in UNUSED)
        for provider in ["cxi", "tcp"]:
            flags = ["-shared", "-fPIC", "-Wl,-soname,libfabric.so.1", f'-DPROVIDER="{provider}"']
            library = self.compile(f"{provider}/libfabric.so.1", VENDOR + stubs, *flags)
            source = "int fi_version(void); int main(void) { return !fi_version(); }"
            program = self.compile(f"{provider}/app", source, library, f"-Wl,-rpath,{library.parent}")
            plan = self.plan("srun", "-n", "2", program)
            variable = "SELVEDGE_VENDOR_LIBRARY" if provider == "cxi" else "SELVEDGE_PROGRAM_LIBRARY"
            ours = {name: plan[name] for name in plan if name.startswith("SELVEDGE")}
            self.assertEqual(ours, {variable: str(library)})
            self.assertNotIn("SELVEDGE_VENDOR_LIBRARY", self.plan(str(program), SELVEDGE_VENDOR_LIBRARY=""))

    def test_a_rank_loads_the_programs_libfabric_only_beside_an_adapter(self) -> None:
        if not has_namespaces():
            self.assertNotIn("CI", os.environ)
            self.skipTest("namespaces cannot be made here")
        unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
        adapter = "mount -t tmpfs none /sys/class; cd /sys/class; mkdir -p cxi/0/device; ln -s cxi cxi/0/device/driver"
        info = f"{COMMAND} info --json --provider 'udp;ofi_rxd'"
        self.assertIn("[]", self.fails(1, "run", "--", *unshare, f"mount -t tmpfs none /sys/class; {info}"))
        offers = json.loads(self.succeeds("run", "--", *unshare, f"{adapter}; {info}"))
        self.assertTrue(STOCK.samefile(offers[0]["library"]))
