"""selvedge bench. No test here judges a speed."""

import json
import os
from xml.etree import ElementTree

from mpi_jobs import has_namespaces, launch
from support import COMMAND, STOCK, Case

QUICK = ["--time", "2", "--sizes", "1,100K"]


class Bench(Case):
    def test_table_and_no_progress_bar_in_a_pipe(self) -> None:
        table, errors = self.finish(self.start("bench", *QUICK))
        self.assertRegex(table, r"(?s)shm +latency.*100 KiB.*tcp +latency.*100 KiB")
        self.assertEqual(errors, "")

    def test_against_with_json_and_plot(self) -> None:
        report = json.loads(
            self.succeeds("bench", *QUICK, "-p", "tcp", "--against", STOCK, "--json", "--plot", "p.svg")
        )
        self.assertEqual([row["size"] for row in report["results"]], [1, 102400])
        for row in report["results"]:
            self.assertAlmostEqual(row["against"]["latency_ratio"], row["against"]["latency_us"] / row["latency_us"])
        plot = ElementTree.parse(self.folder / "p.svg")
        # Each of the four panels has a legend, and a point for each size.
        texts = [(text.text or "").strip() for text in plot.findall(".//{*}text")]
        self.assertEqual((texts.count("tcp"), len(plot.findall(".//{*}circle"))), (4, 8))
        self.assertIn("Dashed lines are the other library's", texts)

    def test_the_other_library_is_really_another(self) -> None:
        self.assertIn(f"selvedge in {STOCK}", self.fails(1, "bench", *QUICK, "-p", "selvedge", "--against", STOCK))

    def test_bad_sizes(self) -> None:
        for size in ["", "1X", "2G", "-1", "99999999999999999999"]:
            self.assertIn("expected a size", self.fails(2, "bench", f"--sizes={size}"))

    def test_between_two_hosts(self) -> None:
        if not has_namespaces() and "CI" not in os.environ:
            self.skipTest("network namespaces cannot be made here")
        listen = "$REMOTE_SHELL host2 \"'$0' bench --listen\""
        script = f'{listen} & "$0" bench --connect host2 --json {" ".join(QUICK)} && wait $!'
        done = launch(["sh", "-c", script, COMMAND], hosts=2, settings={"SELVEDGE_STATS": "1"}, limit=100)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertEqual([row["provider"] for row in json.loads(done.stdout)["results"]], ["selvedge"] * 2)
        self.assertRegex(done.stderr, "selvedge: tcp sent=[1-9]")
