"""`selvedge why` on processes that use libfabric directly. tests/mpi/hangs has the MPI jobs."""

import itertools
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

from looking import HOSTILE, LookingCase, records
from support import COMMAND

NOBODY = 65534
CALLER = """import socket, sys
call = socket.socket(socket.AF_UNIX)
call.connect("\\0" + sys.argv[1])
print(len(call.recv(99)))"""
LISTENER = """import os, socket, sys
listener = socket.socket(socket.AF_UNIX)
listener.bind(f"\\0selvedge-inspect-{sys.argv[1]}-{os.getpid()}-0")
listener.listen(0)
print(flush=True)
sys.stdin.read()"""


def unix_sockets() -> str:
    return Path("/proc/net/unix").read_text(errors="replace")


def socket_of(pid: int) -> str:
    names: list[str] = re.findall(rf"@(selvedge-inspect-\d+-{pid}-\w+)", unix_sockets())
    return names[0]


class Why(LookingCase):
    def explained(self, text: str, *words: str) -> str:
        return self.until(lambda: self.output("why", *words), lambda output: text in output)

    def test_a_stopped_process_is_known_by_its_address_on_each_provider(self) -> None:
        for provider in ["selvedge", "tcp", "shm"]:
            job, (first, second) = self.crowd("ring", 2, FI_PROVIDER=provider)
            os.kill(second, signal.SIGSTOP)
            output = self.explained(f"; crowd (pid {first}) waits for it", "--interval", "0.1", job)
            self.assertRegex(output, rf"^cause +crowd \(pid {second} on .*\) is stopped by a signal")
            self.assertNotIn("in a ring", output)

    def test_a_stopped_process_is_still_seen_when_looks_have_filled_its_queue(self) -> None:
        job, (_, second) = self.crowd("ring", 2)
        os.kill(second, signal.SIGSTOP)
        self.explained("is stopped", "--interval", "0.1", job)
        for _ in range(20):
            self.assertIn(
                " 1\n", re.findall(r"selvedge_stopped\{.*\n", self.succeeds("top", "--prometheus", str(second)))[0]
            )
        os.kill(second, signal.SIGCONT)
        self.explained("2 processes wait for each other", "--interval", "0.1", job)

    def test_a_peer_that_died_before_any_contact_is_named(self) -> None:
        job, (first, second) = self.crowd("ring", 2)
        os.kill(second, signal.SIGKILL)
        self.explained(f"nothing listens at its address; crowd (pid {first}) waits for it", job)

    def test_a_wait_is_timed_from_before_the_first_look(self) -> None:
        for way in ["ring", "spin"]:
            job, _ = self.crowd(way, 1)
            self.until(
                partial(self.output, "why", "--interval", "0.1", job),
                lambda output: re.search(r"has waited [1-9]\d* s for tag 1 .*", output) and "for itself" in output,
            )
            os.kill(int(job), signal.SIGKILL)

    def test_the_output_is_bounded_for_256_processes_of_which_some_are_stopped(self) -> None:
        job, pids = self.crowd("ring", 256)
        self.assertIn("and so on through 247 more", self.explained("256 waiting", job))
        for pid in pids[::8]:
            os.kill(pid, signal.SIGSTOP)
        output = self.explained("224 waiting, 32 stopped. Found 32 causes", job)
        self.assertLess(len(output.splitlines()), 40)
        self.assertEqual(self.explained("224 waiting", "--all", job).count("is stopped by a signal"), 32)

    def test_the_output_is_bounded_when_a_million_different_messages_wait(self) -> None:
        job, _ = self.crowd("flood", 2)
        output = self.explained("held back by flow control", job)
        self.assertRegex(output, r"holds 1,0\d\d,\d\d\d messages")
        self.assertLess(len(output), 2000)
        self.assertLess(len(self.output("why", "--json", job)), 20_000)

    def test_traffic_is_no_hang(self) -> None:
        job, _ = self.crowd("stream", 2)
        self.until(lambda: self.succeeds("why", job), lambda output: "2 moving. No cause of a hang" in output)

    def test_a_pid_that_leads_nowhere_is_refused(self) -> None:
        self.assertIn("has a Selvedge endpoint that you can see", self.fails(1, "why", str(os.getpid())))
        self.assertIn("there is no process 4194305", self.fails(1, "why", "4194305"))
        self.assertIn("0.05 to 3600", self.fails(2, "why", "--interval", "nan"))

    def test_names_stay_text(self) -> None:
        job, _ = self.crowd("ring", 2, HOSTILE)
        self.assertIn(r"\u{1b}[2J", output := self.explained("in a ring", job))
        self.assert_plain(output)
        for form in [["why", "--json"], ["top", "--json"], ["top", "--once"], ["top", "--prometheus"]]:
            self.assert_plain(self.succeeds(*form, "--interval", "0.05", job))

    def test_a_forked_child_closes_its_parents_socket_and_answers_on_its_own(self) -> None:
        job, children = self.crowd("forked", 2)
        seen = records(self.succeeds("why", "--json", "--interval", "0.05", job), "processes")
        self.assertCountEqual([process["pid"] for process in seen], [int(job), *children])
        inode = re.findall(rf"(\d+) @{socket_of(int(job))}", unix_sockets())[0]
        for pid in [int(job), *children]:
            files = [os.path.realpath(file) for file in Path(f"/proc/{pid}/fd").iterdir()]
            self.assertEqual(any(file.endswith(f"socket:[{inode}]") for file in files), pid == int(job))

    def test_a_caller_that_reads_nothing_holds_up_no_other(self) -> None:
        job, (pid,) = self.crowd("ring", 1)
        self.enterContext(socket.socket(socket.AF_UNIX)).connect("\0" + socket_of(pid))
        self.explained("1 waiting", job)


class Users(LookingCase):
    def setUp(self) -> None:
        super().setUp()
        try:
            subprocess.run(["true"], user=NOBODY, check=True)
        except OSError:
            self.skipTest("only root can act as another user")

    def test_a_process_tells_another_user_nothing(self) -> None:
        job, (pid,) = self.crowd("ring", 1)
        words = ["/usr/bin/python3", "-c", CALLER, socket_of(pid)]
        self.assertGreater(int(subprocess.check_output(words)), 0)
        self.assertEqual(int(subprocess.check_output(words, user=NOBODY, cwd="/")), 0)
        self.folder.chmod(0o755)
        theirs = subprocess.run(
            [shutil.copy(COMMAND, self.folder), "why", job], user=NOBODY, capture_output=True, text=True
        )
        self.assertIn("it must be yours", theirs.stderr)

    def test_another_users_socket_is_not_believed_whatever_its_name(self) -> None:
        for user, is_seen in [(os.geteuid(), True), (NOBODY, False)]:
            words = ["/usr/bin/python3", "-c", LISTENER, str(os.geteuid())]
            with subprocess.Popen(words, user=user, cwd="/", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as mock:
                assert mock.stdout
                mock.stdout.readline()
                # The second look finds its queue full.
                for _ in range(2):
                    self.assertEqual(
                        "did not answer" in self.output("why", "--interval", "0.05", str(mock.pid)), is_seen
                    )


class Merging(LookingCase):
    def setUp(self) -> None:
        super().setUp()
        _, pids = self.crowd("ring", 2)
        self.reports = [
            self.until(
                partial(self.succeeds, "why", "--json", "--interval", "0.05", str(pid)),
                lambda text: records(text, "processes")[0]["state"] == "waiting",
            )
            for pid in pids
        ]

    def merged(self, content: bytes) -> str:
        return self.fails(1, "why", "--merge", self.write("reports", content))

    def test_reports_survive_launchers_and_editors(self) -> None:
        self.assertFalse(any(finding["is_cause"] for report in self.reports for finding in records(report, "findings")))
        self.assertLess(max(len(line) for report in self.reports for line in report.splitlines()), 1000)
        both = "".join(self.reports)
        clean = self.merged(both.encode())
        self.assertIn("2 processes wait for each other", clean)
        mixed = itertools.zip_longest(*(report.splitlines() for report in self.reports), fillvalue="")
        labelled = "".join(f"[1,0]<stdout>:{one}\n1: {other}\nWarning: {{x\n" for one, other in mixed)
        indented = subprocess.check_output([sys.executable, "-m", "json.tool"], input=self.reports[1], text=True)
        for form in ["\ufeff" + both.replace("\n", "\r\n"), labelled, both + both, self.reports[0] + indented]:
            self.assertEqual(self.merged(form.encode()), clean)
        self.assertEqual(self.merged(b"\xff\x00 motd\n" + both.encode()), clean)
        files = [self.write(str(at), report.encode()) for at, report in enumerate(self.reports)]
        self.assertEqual(self.fails(1, "why", "--merge", *files), clean)
        self.assertEqual(self.merged(self.succeeds("why", "--json", "--merge", *files).encode()), clean)

    def test_a_ring_with_a_message_on_its_way_is_only_slow(self) -> None:
        _, pids = self.crowd("meshed", 2)
        report = self.until(
            partial(self.succeeds, "why", "--json", "--interval", "0.05", *map(str, pids)),
            lambda text: any(finding["kind"] == "ring" for finding in records(text, "findings")),
        )
        unread = self.write("reports", report.replace('"sent":1}', '"sent":2}').encode())
        self.assertIn("No cause of a hang", self.succeeds("why", "--merge", unread))

    def test_a_damaged_report_is_refused_with_the_cause(self) -> None:
        report = self.reports[0]
        cases = {
            b"": "holds nothing that `selvedge why --json`",
            report.encode("utf-16"): "save it as UTF-8",
            report.replace('"processes",', '"proc\nesses",').encode(): "records; if the launcher cuts lines",
            report.replace('report":"1-', 'report":"9-').encode(): "another version",
            report.replace('"waiting"', '"\\u001b"').encode(): "a report is damaged",
        }
        for content, cause in cases.items():
            self.assertIn(cause, said := self.merged(content))
            self.assert_plain(said)
