"""Builds and launches MPI programs on the MPIs that Selvedge is tested with, for tests and benchmarks."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent
ROOT = SCRIPTS.parent
BUILD = Path(os.environ.get("SELVEDGE_BUILD", ROOT / "target/release"))
# Jobs keep their key here, and find no parameter file of the user's.
HOME = ROOT / "target/tests/home"
NAMES = {"debian": "Debian's Open MPI 4.1", "ompi5": "Open MPI 5", "mpich": "MPICH 5"}


@cache
def conda_prefix(name: str) -> Path:
    return Path(subprocess.check_output([SCRIPTS / "conda-prefix", name], text=True).strip())


@cache
def has_namespaces() -> bool:
    return subprocess.run([SCRIPTS / "loopback-only", "true"], stderr=subprocess.DEVNULL).returncode == 0


@dataclass(frozen=True)
class Mpi:
    name: str

    def tool(self, tool: str) -> Path:
        if self.name == "debian":
            return Path(f"/usr/bin/{tool}.openmpi")
        return conda_prefix(self.name) / "bin" / tool

    def compile(self, source: Path, *libraries: str) -> Path:
        program = ROOT / "target/tests/mpi" / f"{source.stem}-{self.name}"
        if not program.exists() or program.stat().st_mtime < source.stat().st_mtime:
            program.parent.mkdir(parents=True, exist_ok=True)
            flags = ["-O2", "-Wall", "-Werror", "-pthread", "-rdynamic"]
            if self.name == "mpich":
                flags.append(f"-Wl,-rpath,{conda_prefix(self.name)}/lib")
            environment = {**os.environ, "OMPI_CC": "cc", "MPICH_CC": "cc"}
            # Another suite may be running the same program, or building it.
            draft = program.with_suffix(f".{os.getpid()}")
            subprocess.run([self.tool("mpicc"), *flags, "-o", draft, source, *libraries], env=environment, check=True)
            draft.replace(program)
        return program

    def launcher(self, ranks: int, hosts: int, crowded: bool = True) -> list[str]:
        """The launcher's words. With two hosts they must run under `launch`."""
        words = [str(self.tool("mpiexec")), "-n", str(ranks)]
        places = ",".join(f"host{host + 1}:{ranks // hosts}" for host in range(hosts))
        if self.name == "mpich":
            words += ["-genv", "MPIR_CVAR_CH4_PROGRESS_THROTTLE", "1"] if crowded else []
            return words + (["-launcher", "rsh", "-hosts", places] if hosts > 1 else [])
        words += ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        words += ["--mca", "mpi_yield_when_idle", str(int(crowded))]
        return words + (["--host", places] if hosts > 1 else [])


def clean_environment() -> dict[str, str]:
    """The caller's environment without its fabric settings."""
    foreign = ("FI_", "SELVEDGE_", "OMPI_", "PRTE_", "MPIR_", "UCX_", "LD_", "XDG_CACHE_")
    return {name: value for name, value in os.environ.items() if not name.startswith(foreign)}


def launch(
    command: Sequence[str | Path], hosts: int = 1, settings: Mapping[str, str] | None = None, limit: float = 120
) -> subprocess.CompletedProcess[str]:
    """Runs a command on one or two hosts that reach nothing else."""
    HOME.mkdir(parents=True, exist_ok=True)
    wrapper: list[str | Path] = [SCRIPTS / "loopback-only"] if has_namespaces() else []
    if hosts > 1:
        agents = ["OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent", "HYDRA_LAUNCHER_EXEC"]
        exports = " ".join(f"{agent}=$REMOTE_SHELL" for agent in agents)
        wrapper = [SCRIPTS / "two-hosts", "sh", "-c", f'{exports} exec "$@"', "sh"]
    with subprocess.Popen(
        [*wrapper, *command],
        env={**clean_environment(), "HOME": str(HOME), **(settings or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as job:
        try:
            output, errors = job.communicate(timeout=limit)
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as reason:
            # A launcher that is asked to stop takes its ranks with it.
            os.killpg(job.pid, signal.SIGTERM)
            if isinstance(reason, KeyboardInterrupt):
                raise
            output, errors = job.communicate()
            return subprocess.CompletedProcess(command, 124, output, f"{errors}\nTimed out after {limit} s")
    return subprocess.CompletedProcess(command, job.returncode, output, errors)
