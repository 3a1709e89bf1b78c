"""What selvedge run sets for each MPI. The jobs in tests/mpi show that the settings work."""

import json
import os
import shutil
from pathlib import Path

from support import COMMAND, LIBRARY, Case

MPIRUN = "mpirun.openmpi"
ATOMICS = "OMPI_SELVEDGE_BTL_ATOMICS"
UNUSED = "^selvedge: this job's messages will not use Selvedge: [^\n]*"


class Settings(Case):
    def parameters(self, *command: str | Path, **settings: str) -> dict[str, str]:
        plan = self.plan(*command or [MPIRUN], **settings)
        ours = {name: value for name, value in plan.items() if name.startswith(("OMPI_MCA_", ATOMICS))}
        return {name.removeprefix("OMPI_MCA_"): value for name, value in ours.items()}

    def says_unused(self, reason: str) -> None:
        self.assertRegex("\n".join(self.said), f"{UNUSED}{reason}[^\n]*$")

    def open_mpi(self, version: str, *components: str) -> Path:
        """The launcher of an Open MPI that is no more than its description."""
        lines = [f"ompi:version:full:{version}", *(f"mca:{name}:version:api" for name in components)]
        self.write(f"{version}/ompi_info", "\necho ".join(["#!/bin/sh", *lines]).encode(), 0o700)
        return self.write(f"{version}/mpirun", b"#!/bin/sh\n", 0o700)

    def test_the_sites_file_is_overridden(self) -> None:
        found = self.parameters()
        self.assertEqual((found["pml"], found["btl"], self.said), ("ob1", "^tcp,uct,openib,usnic", []))

    def test_the_version_decides_whether_windows_use_the_btl(self) -> None:
        for version, atomics in [("4.1.4", "0"), ("4.1.10rc1", None), ("5.0.0", None)]:
            launcher = self.open_mpi(version, "btl:ofi")
            script = self.write("job", f"#!/bin/sh\n# {MPIRUN}\ntime {launcher} app\n".encode(), 0o700)
            for found in [self.parameters("nice", launcher), self.parameters(script)]:
                self.assertEqual((found["btl_ofi_mode"], found.get(ATOMICS)), ("2", atomics))
                self.assertEqual("osc_rdma_acc_use_amo" in found, version == "4.1.10rc1")

    def test_an_early_version_keeps_the_mode_that_was_asked_for(self) -> None:
        found = self.parameters(self.open_mpi("4.1.4", "btl:ofi"), OMPI_MCA_btl_ofi_mode="2")
        self.assertNotIn(ATOMICS, found)

    def test_a_debugging_build_of_an_early_version_has_no_rma(self) -> None:
        launcher = self.open_mpi("4.1.4", "btl:ofi")
        with open(launcher.with_name("ompi_info"), "a") as tool:
            tool.write("\necho option:debug:yes")
        self.assertEqual(self.parameters(launcher)["btl_ofi_mode"], "1")

    def test_an_answer_is_kept_until_what_it_came_from_changes(self) -> None:
        launcher, file = self.open_mpi("4.1.6", "btl:ofi"), self.write("params", b"")
        tool, calls = launcher.with_name("ompi_info"), self.write("calls", b"")
        with open(tool, "a") as script:
            script.write(f"\necho mca:mca:base:param:mca_base_param_files:value:{file},{file}2\necho >>{calls}")

        def times_asked(*settled: Path, **settings: str) -> int:
            calls.write_text("")
            for path in settled:
                os.utime(path, (1, 1))
            for _ in range(2):
                self.assertEqual(self.parameters(launcher, **settings)["btl_ofi_mode"], "2")
            return len(calls.read_text())

        self.assertEqual([times_asked(tool, file), times_asked()], [1, 0])
        self.assertEqual([times_asked(file), times_asked(tool), times_asked(self.write("params2", b""))], [1, 1, 1])
        (entry,) = file.parent.glob("**/.cache/selvedge/*")
        entry.write_text("{")
        self.assertEqual([times_asked(), times_asked(OPAL_PREFIX="/opt")], [1, 1])
        os.utime(file, (1 << 32, 1 << 32))
        self.assertEqual(times_asked(), 2)

    def test_only_version_5s_launcher_gets_described_buffers(self) -> None:
        name, launcher = "PMIX_MCA_bfrops_base_default_type", self.open_mpi("5.0.11", "btl:ofi")
        self.assertEqual(self.plan(launcher)[name], "2")
        self.assertNotIn(name, self.plan(self.open_mpi("4.1.6", "btl:ofi")))
        for settings in [{name: "1"}, {"PMIX_RANK": "0"}, {"OMPI_MCA_btl": "self,tcp"}]:
            self.assertNotIn(name, self.plan(launcher, **settings))

    def test_a_parameter_file_is_read_as_open_mpi_reads_it(self) -> None:
        forms = [b"osc = sm\n", b"\xef\xbb\xbfosc = sm\r\n", b'# caf\xe9\n--mca pml ob1 -mca osc "sm"\n']
        for content in [*forms, b"/*\nosc = sm\n*/\n"]:
            self.write(".openmpi/mca-params.conf", content)
            self.assertEqual("osc" not in self.parameters(), content in forms, content)

    def test_the_tagged_path_is_there_for_the_asking(self) -> None:
        self.assertEqual(self.parameters(OMPI_MCA_pml="cm")["mtl"], "ofi")
        self.assertEqual(self.parameters(MPIRUN, "--mca", "mtl", "ofi")["pml"], "cm")
        self.assertEqual(self.parameters(FI_PROVIDER="cxi")["pml"], "cm")
        self.assertEqual(self.parameters(OMPI_MCA_mtl_ofi_provider_include="efa")["pml"], "cm")

    def test_a_list_of_what_to_leave_out_is_narrowed(self) -> None:
        found = self.parameters(OMPI_MCA_pml="^ucx", OMPI_MCA_btl="^openib,smcuda")
        self.assertEqual((found["pml"], found["btl"]), ("ob1", "^smcuda,tcp,uct,openib,usnic"))

    def test_a_setting_that_leaves_selvedge_out_is_kept_and_named(self) -> None:
        for name, value in [("pml", "ucx"), ("mtl", "psm2"), ("btl", "self,tcp"), ("btl_ofi_mode", "0")]:
            found = self.parameters(**{f"OMPI_MCA_{name}": value})
            self.assertFalse({"pml", "btl", name} & set(found))
            self.says_unused(f"{name}={value}")
        self.parameters(OMPI_MCA_btl="tcp\n\x1b[2J")
        self.says_unused(r"btl=\$'tcp\\n\\x1b")

    def test_an_open_mpi_without_libfabric_is_left_alone(self) -> None:
        self.assertFalse({"pml", "btl"} & set(self.parameters(self.open_mpi("4.1.6"))))
        self.says_unused("--with-ofi")

    def test_an_mpich_is_told_to_use_libfabric_only_if_it_can(self) -> None:
        for kind, flags in [("ucx", []), ("ofi", ["-Wl,--no-as-needed", "-lfabric"])]:
            mpi = self.compile(f"{kind}/libmpi.so.12", "int MPI_Init;", "-shared", "-fPIC", *flags)
            app = self.compile(
                f"{kind}/app",
                "int main(void) {}",
                "-Wl,--no-as-needed",
                f"-L{mpi.parent}",
                "-l:libmpi.so.12",
                f"-Wl,-rpath,{mpi.parent}",
            )
            self.assertEqual("MPIR_CVAR_CH4_NETMOD" in self.plan("srun", app), kind == "ofi")
            self.assertEqual(len(self.said), kind == "ucx")
        self.assertNotIn("MPIR_CVAR_CH4_NETMOD", self.plan(app, MPICH_CH4_NETMOD="ucx"))
        self.says_unused("MPICH_CH4_NETMOD=ucx")
        self.plan(app, MPICH_CH4_NETMOD="ucx", PMI_RANK="1")
        self.assertEqual(self.said, [])

    def test_open_mpi_gets_the_provider_list_in_its_own_form(self) -> None:
        self.assertEqual(self.parameters(FI_PROVIDER=" TCP, shm,")["opal_common_ofi_provider_include"], "tcp,shm")
        self.assertEqual(self.parameters(FI_PROVIDER=" ^ Shm")["opal_common_ofi_provider_exclude"], "shm")
        plan = self.plan(MPIRUN, FI_PROVIDER="verbs")
        self.assertEqual((plan["FI_PROVIDER"], plan["SELVEDGE_TRANSPORTS"]), ("verbs,selvedge", "verbs"))

    def test_open_mpis_choice_of_interface_holds_for_selvedge_alone(self) -> None:
        self.write(".openmpi/mca-params.conf", b"btl_tcp_if_include = lo\n")
        offers = json.loads(self.succeeds("run", "--", COMMAND, "info", "--json"))
        self.assertEqual({offer["domain"] for offer in offers if offer["provider"] == "selvedge"}, {"lo"})
        self.assertNotIn("FI_TCP_IFACE", self.plan(MPIRUN))
        self.assertNotIn("FI_SELVEDGE_IFACE", self.plan(MPIRUN, FI_TCP_IFACE="eth0"))

    def test_the_users_own_agent_still_starts_each_rank(self) -> None:
        job = ["--allow-run-as-root", "-n", "1", "sh", "-c", 'echo "$OWN $LD_PRELOAD"']
        expected, agent = f"yes {LIBRARY}\n", "env OWN=yes"
        self.assertEqual(self.succeeds("run", "--", MPIRUN, *job, OMPI_MCA_orte_fork_agent=agent), expected)
        without = ["-x", "LD_PRELOAD=", "--mca", "orte_fork_agent", agent]
        self.assertEqual(self.succeeds("run", "--", MPIRUN, *without, *job), expected)
        self.write(".openmpi/mca-params.conf", f"orte_fork_agent = {agent}\n".encode())
        self.assertEqual(self.succeeds("run", "--", MPIRUN, *job), expected)

    def test_a_command_in_a_folder_with_a_space_can_be_the_agent(self) -> None:
        (self.folder / "a b").mkdir()
        command = shutil.copy(COMMAND, self.folder / "a b")
        job = [MPIRUN, "--allow-run-as-root", "-x", "LD_PRELOAD=", "-n", "1", "printenv", "LD_PRELOAD"]
        self.assertEqual(self.succeeds("run", "--", command, "--library", LIBRARY, "run", "--", *job), f"{LIBRARY}\n")
