"""selvedge run."""

import shlex
import shutil
import signal

from mpi_jobs import BUILD
from support import COMMAND, LIBRARY, Case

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
    def plan(self, *command: str, **settings: str) -> dict[str, str]:
        lines = shlex.split(self.succeeds("run", "--dry-run", "--", *command, **settings))
        return dict(line.split("=", 1) for line in lines)

    def test_dry_run_prints_what_a_run_sets(self) -> None:
        plan = self.plan("touch", "started")
        self.assertFalse((self.folder / "started").exists())
        self.assertEqual(plan["LD_PRELOAD"], str(LIBRARY))
        self.assertFalse([name for name in plan if "NOLOCAL" in name])
        actual = self.succeeds("run", "--", "env").splitlines()
        for name, value in plan.items():
            self.assertIn(f"{name}={value}", actual)

    def test_settings_of_the_user_are_kept(self) -> None:
        own = {"OMPI_MCA_pml": "ob1", "MPICH_CH4_NETMOD": "ucx", "LD_PRELOAD": "libm.so.6", "LD_LIBRARY_PATH": "/x"}
        (self.folder / ".openmpi").mkdir()
        (self.folder / ".openmpi/mca-params.conf").write_text("btl = self,tcp\n# osc = sm\n")
        plan = self.plan(**own)
        self.assertLessEqual({"OMPI_MCA_mtl", "OMPI_MCA_osc"}, set(plan))
        self.assertFalse({"OMPI_MCA_pml", "OMPI_MCA_btl", "MPIR_CVAR_CH4_NETMOD"} & set(plan))
        self.assertEqual(plan["LD_PRELOAD"], f"libm.so.6:{LIBRARY}")
        self.assertEqual(plan["LD_LIBRARY_PATH"], f"{BUILD}:/x")

    def test_a_parameter_file_is_read_as_open_mpi_reads_it(self) -> None:
        (self.folder / ".openmpi").mkdir()
        (self.folder / ".openmpi/mca-params.conf").write_bytes(
            b'# caf\xe9\r\n--mca  pml ob1\r\n-mca btl "self,tcp"\r\n'
        )
        plan = self.plan()
        self.assertIn("OMPI_MCA_osc", plan)
        self.assertFalse({"OMPI_MCA_pml", "OMPI_MCA_btl"} & set(plan))

    def test_running_twice_changes_nothing_more(self) -> None:
        self.assertEqual(self.succeeds("run", "--", COMMAND, "run", "--", "env"), self.succeeds("run", "--", "env"))

    def test_an_existing_forwarding_list_is_extended(self) -> None:
        plan = self.plan("mpirun.openmpi", "app", OMPI_MCA_mca_base_env_list="A=1")
        self.assertEqual(plan["OMPI_MCA_mca_base_env_list"], "LD_PRELOAD;LD_LIBRARY_PATH;A=1")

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
            found = self.plan("mpirun", "-n", "2", str(program)).get("SELVEDGE_VENDOR_LIBRARY")
            self.assertEqual(found, str(library) if provider == "cxi" else None)
            self.assertNotIn("SELVEDGE_VENDOR_LIBRARY", self.plan(str(program), SELVEDGE_VENDOR_LIBRARY=""))
