"""What the tests of the command share."""

import os
import shlex
import subprocess
import tempfile
import unittest
from pathlib import Path

from mpi_jobs import BUILD, clean_environment

COMMAND = BUILD / "selvedge"
LIBRARY = BUILD / "libfabric.so.1"
STOCK = Path(f"/usr/lib/{os.uname().machine}-linux-gnu/libfabric.so.1")


class Case(unittest.TestCase):
    """Each test has a folder of its own, which is also its home."""

    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.environment = {**clean_environment(), "HOME": str(self.folder), "XDG_CACHE_HOME": ""}

    def start(self, *words: str | Path, **settings: str) -> subprocess.Popen[str]:
        process = subprocess.Popen(
            [COMMAND, *words],
            env={**self.environment, **settings},
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def finish(self, process: subprocess.Popen[str], status: int = 0) -> tuple[str, str]:
        output, errors = process.communicate(timeout=180)
        self.assertEqual(process.returncode, status, output + errors)
        return output, errors

    def succeeds(self, *words: str | Path, **settings: str) -> str:
        """Returns standard output."""
        return self.finish(self.start(*words, **settings))[0]

    def fails(self, status: int, *words: str | Path, **settings: str) -> str:
        """Returns both outputs."""
        return "".join(self.finish(self.start(*words, **settings), status))

    def plan(self, *command: str | Path, **settings: str) -> dict[str, str]:
        """The variables that `run` would set. What it says is left in `self.said`."""
        output, errors = self.finish(self.start("run", "--dry-run", "--", *command, **settings))
        self.said = [line for line in errors.splitlines() if not line.startswith("selvedge: would run")]
        return dict(line.split("=", 1) for line in shlex.split(output))

    def write(self, name: str, content: bytes, mode: int = 0o600) -> Path:
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        file.chmod(mode)
        return file

    def compile(self, name: str, source: str, *flags: str | Path) -> Path:
        file = self.folder / name
        file.parent.mkdir(exist_ok=True)
        subprocess.run(["cc", "-xc", "-", "-xnone", "-o", file, *flags], input=source, text=True, check=True)
        return file
