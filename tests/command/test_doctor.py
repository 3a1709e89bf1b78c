"""selvedge doctor."""

import json
import re
import subprocess
from pathlib import Path

from mpi_jobs import ROOT
from support import STOCK, Case

USER = "int fi_version(void); int main(void) { return !fi_version(); }"
PROVIDER = "int fi_version(void) { return 1; } int fi_getinfo(void) { return 1; }"


class Doctor(Case):
    def findings(self, *words: str | Path, status: int = 0, **settings: str) -> str:
        """A line for each finding: its check, status, detail and advice."""
        report = json.loads(self.finish(self.start("doctor", "--json", *words, **settings), status)[0])
        self.assertEqual(report["ok"], not status)
        line = "{check}: {status}: {detail} -> {advice}"
        return "\n".join(line.format(**finding).replace("\n", " ") for finding in report["findings"])

    def test_a_healthy_host_ends_with_transfers(self) -> None:
        findings = self.findings()
        for check in ["RDMA", "locked memory", "descriptors", "huge pages", "cross-process copy", "userfaultfd"]:
            self.assertIn(f"{check}: ", findings)
        for provider in ["selvedge", "shm", "tcp", "tcp;ofi_rxm", "udp"]:
            self.assertIn(f"transfer: ok: {provider}: ", findings)

    def test_variables(self) -> None:
        findings = self.findings(SELVEDGE_STAT="1", FI_OFI_RXM_USE_SRX="1", SELVEDGE_AUTH_KEY="sesame")
        self.assertIn("SELVEDGE_STAT has no effect -> Did you mean SELVEDGE_STATS?", findings)
        self.assertIn("warning: FI_OFI_RXM_USE_SRX has no effect", findings)
        self.assertIn("in effect: SELVEDGE_AUTH_KEY", findings)
        self.assertNotIn("sesame", findings)

    def test_every_documented_variable_is_known(self) -> None:
        table = "".join(re.findall(r"(?m)^\| `.*?\|", (ROOT / "docs/variables.md").read_text()))
        listed = re.findall(r"(?m)^# (\w+):", self.succeeds("run", "fi_info", "--env"))
        self.assertEqual(sorted(re.findall(r"`(\w+)`", table)), sorted(listed))

    def test_gpu_versions(self) -> None:
        subprocess.run([ROOT / "tests/gpu/driver/build", self.folder], check=True)
        driver = {"LD_LIBRARY_PATH": str(self.folder), "FI_PROVIDER": "shm"}
        findings = self.findings(status=0, **driver)
        self.assertIn("CUDA: ok: driver API 12.9, devices: 2", findings)
        self.assertIn("gdrcopy: ok: library 2.5, kernel module 2.4", findings)
        findings = self.findings(status=0, SIMULATED_GDRDRV_MAJOR="3", **driver)
        self.assertIn("gdrcopy: warning: library 2.5, kernel module 3.4", findings)
        findings = self.findings(status=0, SIMULATED_GPU_VERSION="10020", **driver)
        self.assertIn("CUDA: warning: driver API 10.2, and GPU memory needs 12.0", findings)

    def test_what_stops_a_job_is_broken(self) -> None:
        self.assertIn("providers: broken", self.findings(status=1, FI_PROVIDER="tpc"))
        self.assertIn("transfer: broken: shm", self.findings(status=1, SELVEDGE_SHM_DIR="missing"))
        self.assertIn("program: broken", self.findings("./missing", status=1))

    def test_an_mpi_program(self) -> None:
        source = "int MPI_Finalize(void); int main(void) { return MPI_Finalize(); }"
        findings = self.findings(self.compile("app", source, "-l:libmpi.so.40"))
        self.assertIn("MPI: ok: Open MPI", findings)
        self.assertIn(f"by itself: {STOCK.resolve()}", findings)
        self.assertRegex(findings, "symbol versions: ok: .*FABRIC_1.3")

    def other_libfabric(self, name: str, version: str) -> Path:
        (self.folder / "versions").write_text(version + " { global: *; };")
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{name},--version-script,{self.folder}/versions"]
        return self.compile(f"lib/{name}", PROVIDER, *flags)

    def test_an_rpath_that_wins(self) -> None:
        library = self.other_libfabric("libfabric.so.1", "FABRIC_1.0")
        for tags, verdict in [("disable", "warning"), ("enable", "ok")]:
            program = self.compile("app", USER, library, f"-Wl,--{tags}-new-dtags,-rpath,{library.parent}")
            self.assertIn(f"RPATH: {verdict}", self.findings(program))

    def test_a_symbol_version_from_the_future(self) -> None:
        program = self.compile("app", USER, self.other_libfabric("libfabric.so.1", "FABRIC_9.9"))
        self.assertIn("missing from Selvedge: fi_version@FABRIC_9.9", self.findings(program, status=1))

    def test_two_copies(self) -> None:
        library = self.other_libfabric("libfabric-bundled.so", "FABRIC_1.0")
        program = self.compile("app", USER, library, f"-Wl,-rpath,{library.parent}")
        self.assertRegex(self.findings(program, status=1), "copies: broken: .*libfabric-bundled.so")
