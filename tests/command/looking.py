"""What the tests of `why` and `top` share."""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from mpi_jobs import BUILD
from support import Case

PATIENCE = 120
# It would clear the screen, were it not escaped.
HOSTILE = '\x1b[2J"\\\x07\u009b'
FOLDER = tempfile.TemporaryDirectory()

T = TypeVar("T")
Record = dict[str, Any]


@cache
def crowd_program() -> Path:
    program = Path(FOLDER.name, "crowd")
    source = Path(__file__).with_name("crowd.c")
    subprocess.run(["cc", "-O1", "-Wall", "-Werror", "-o", program, source, "-lfabric"], check=True)
    return program


def records(text: str, kind: str) -> list[Record]:
    return [record for record in json.loads(text) if record["record"] == kind]


class LookingCase(Case):
    def crowd(self, way: str, count: int, *name: str, **settings: str) -> tuple[str, list[int]]:
        """Starts crowd.c, and gives its pid and its children's."""
        environment = {**self.environment, "LD_LIBRARY_PATH": str(BUILD), **settings}
        words = [str(crowd_program()), way, str(count), *name]
        process = self.enterContext(subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, text=True))
        self.addCleanup(process.kill)
        assert process.stdout
        return str(process.pid), [int(process.stdout.readline()) for _ in range(count)]

    def output(self, *words: str | Path) -> str:
        """Standard output, whatever the status."""
        return self.start(*words).communicate(timeout=PATIENCE)[0]

    def until(self, look: Callable[[], T], is_wanted: Callable[[T], object]) -> T:
        deadline = time.monotonic() + PATIENCE
        while not is_wanted(seen := look()):
            self.assertLess(time.monotonic(), deadline, seen)
            time.sleep(0.05)
        return seen

    def assert_plain(self, text: str) -> None:
        self.assertEqual([each for each in text if not each.isprintable() and each != "\n"], [])
