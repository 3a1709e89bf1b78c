"""selvedge info, and what all commands have in common."""

import json
import os
import re
import subprocess

from support import COMMAND, LIBRARY, Case


class Info(Case):
    def test_the_combined_provider_comes_first(self) -> None:
        offers = json.loads(self.succeeds("info", "--json"))
        self.assertEqual((offers[0]["provider"], offers[0]["library"]), ("selvedge", str(LIBRARY)))
        self.assertLessEqual({"shm", "tcp", "tcp;ofi_rxm"}, {offer["provider"] for offer in offers})

    def test_filters(self) -> None:
        offers = json.loads(self.succeeds("info", "--json", "-p", "shm", "--caps", "FI_TAGGED,rma", "-t", "rdm"))
        self.assertEqual({offer["provider"] for offer in offers}, {"shm"})
        self.assertLessEqual({"FI_TAGGED", "FI_RMA"}, set(offers[0]["caps"]))
        self.assertNotIn("FI_ATOMIC", offers[0]["caps"])

    def test_each_provider_says_why_it_declined(self) -> None:
        reasons = self.fails(1, "info", "--caps", "FI_TAGGED", "--endpoint", "dgram")
        for provider in ["selvedge", "shm", "tcp", "udp"]:
            self.assertRegex(reasons, rf"(?m)^  {provider}: \S")
        self.assertEqual(json.loads(self.finish(self.start("info", "--json", "-p", "none"), 1)[0]), [])

    def test_gpu_memory_with_no_gpu_names_cuda(self) -> None:
        self.assertIn("CUDA is not usable", self.fails(1, "info", "--caps", "FI_HMEM", CUDA_VISIBLE_DEVICES=""))

    def test_slips_get_a_suggestion(self) -> None:
        self.assertRegex(self.fails(1, "info", "--provider", "selvege"), "(?i)did you mean .?selvedge")
        self.assertIn("did you mean FI_TAGGED", self.fails(2, "info", "--caps", "FI_TAGED"))


class Manners(Case):
    def test_version_manual_and_completions(self) -> None:
        self.assertRegex(self.succeeds("--version"), r"^selvedge \d+\.\d+\.\d+\n$")
        self.assertIn(".TH selvedge 1", self.succeeds("manual"))
        script = self.succeeds("completions", "bash")
        self.assertIn("--dry-run", script)
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)

    def test_colour_only_on_a_terminal_that_allows_it(self) -> None:
        def on_terminal(**settings: str) -> str:
            words = ["script", "--quiet", "--command", f"'{COMMAND}' info", "/dev/null"]
            environment = {"PATH": self.environment["PATH"], "TERM": "xterm", **settings}
            return subprocess.check_output(words, env=environment, stdin=subprocess.DEVNULL, text=True)

        self.assertIn("\x1b[", on_terminal())
        self.assertNotIn("\x1b[", on_terminal(NO_COLOR="1"))
        self.assertNotIn("\x1b[", self.succeeds("info"))

    def test_a_closed_pipe_is_no_error(self) -> None:
        for words in [["info"], ["completions", "bash"], ["manual"]]:
            process = self.start(*words)
            assert process.stdout and process.stderr
            process.stdout.close()
            self.assertEqual(process.stderr.read(), "")

    def test_a_wrong_library_is_named(self) -> None:
        (self.folder / "empty").touch()
        for library in ["missing", "empty"]:
            self.assertIn(library, self.fails(1, "info", "--library", library))

    def test_log_lines_name_the_host_and_the_rank(self) -> None:
        host = re.escape(os.uname().nodename)
        for variables, place in [({}, host), ({"PMI_RANK": "7"}, f"{host},rank=7")]:
            errors = self.finish(self.start("info", FI_LOG_LEVEL="loud\x1b[2J", **variables))[1]
            self.assertRegex(errors, rf"^libfabric:\d+:\d+:{place}:core:.*=loud\\u\{{1b\}}\[2J")
