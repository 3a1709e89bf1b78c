"""`selvedge top`, on a terminal and off it."""

import os
import re
import shlex
import signal
import subprocess
from functools import partial

from looking import HOSTILE, LookingCase, records
from support import COMMAND


class Top(LookingCase):
    def tmux(self, *words: str) -> str:
        server = ["tmux", "-u", "-f", "/dev/null", "-S", str(self.folder / "tmux")]
        return subprocess.check_output([*server, *words], env=self.environment | {"SHELL": "/bin/sh"}, text=True)

    def terminal(self, line: str) -> None:
        """Runs a command line in which `top` is the command, and then shows its status and the terminal's modes."""
        top = f"{shlex.quote(str(COMMAND))} top"
        after = "echo status $?; stty -a | grep -o '.icanon'; exec cat"
        self.tmux("new-session", "-d", "-x", "150", "-y", "24", f"echo before; {line.format(top=top)}; {after}")
        self.addCleanup(self.tmux, "kill-server")

    def shows(self, pattern: str) -> str:
        return self.until(lambda: self.tmux("capture-pane", "-p"), re.compile(pattern, re.MULTILINE).search)

    def test_the_table_follows_a_job_and_gives_the_terminal_back(self) -> None:
        job, (sender, receiver) = self.crowd("stream", 2, HOSTILE)
        self.terminal(f"{{top}} --interval 0.2 {job}")
        screen = self.shows(rf" {sender} +- +\\u\{{1b\}}\[2J\S* +moving +[1-9]\S* +0 +[1-9](.*\n)+.* shm +[1-9]")
        self.assertRegex(screen, r"^2 processes on 1 host\n\nHOST +PID +RANK +COMMAND +STATE +SENT/s")
        self.assertNotIn("before", screen)

        self.tmux("send-keys", "p")
        self.shows(rf"\A.*\n\nPROCESS +PEER(.*\n)+.*pid {sender}\).*pid {receiver}\) +shm")
        self.tmux("send-keys", "p")
        os.kill(receiver, signal.SIGSTOP)
        self.shows(rf" {receiver} .* stopped$")

        self.tmux("resize-window", "-x", "40", "-y", "5")
        self.shows(r"\A2 processes.*\n\nHOST.*\n.*\nq leaves")
        self.tmux("send-keys", "Down", "Down")
        self.shows(r"\AHOST")
        self.tmux("resize-window", "-x", "150", "-y", "24")
        self.tmux("send-keys", "q")
        self.assertNotIn("HOST", self.shows(r"^status 0\n icanon"))

    def test_reports_are_followed_through_a_pipe(self) -> None:
        job, (sender, _) = self.crowd("stream", 2)
        self.terminal(f"{{top}} --json --follow --interval 0.2 {job} | {{top}} --merge -")
        self.shows(rf" {sender} .* moving")
        os.kill(sender, signal.SIGKILL)
        self.shows(r"^1 process on")
        self.tmux("send-keys", "C-c")
        self.shows(r"^before\nstatus 0\n icanon")

    def test_an_error_is_left_on_the_ordinary_screen(self) -> None:
        self.terminal("{top} 4194305")
        self.shows(r"^before\nselvedge: there is no process 4194305\nstatus 1\n icanon")

    def test_rates_agree_with_each_other_on_each_transport(self) -> None:
        for provider in ["shm", "tcp"]:
            job, _ = self.crowd("stream", 2, FI_PROVIDER=provider)
            report = self.until(
                partial(self.succeeds, "top", "--json", "--interval", "0.2", job),
                lambda text: any(each["rates"]["sent"] > 10 for each in records(text, "processes.transports")),
            )
            used = records(report, "processes.transports")
            sending = max(used, key=lambda each: each["rates"]["sent"])
            self.assertEqual(
                (sending["name"], sending["traffic"]["bytes"]), (provider, 1000 * sending["traffic"]["sent"])
            )
            self.assertAlmostEqual(sending["rates"]["bytes"] / sending["rates"]["sent"], 1000, delta=10)

    def test_a_resume_is_counted(self) -> None:
        job, (sender, _) = self.crowd("reset", 2, FI_PROVIDER="tcp")
        row = re.compile(rf"^\S+ +{sender} .* [1-9] +0$", re.MULTILINE)
        self.until(partial(self.succeeds, "top", "--interval", "0.1", job), row.search)

    def test_prometheus_gets_one_well_formed_sample_for_each_series(self) -> None:
        job, (_, receiver) = self.crowd("stream", 2, HOSTILE)
        received = rf'selvedge_messages_received_total\{{.*pid="{receiver}".*transport="shm"\}} [1-9]'
        text = self.until(lambda: self.succeeds("top", "--prometheus", job), re.compile(received).search)
        label = r'[a-z]+="([^"\\]|\\["\\])*"'
        sorts, series = {}, []
        for line in text.splitlines():
            if line.startswith("# TYPE"):
                sorts[line.split()[2]] = line.split()[3]
            elif not line.startswith("# HELP"):
                self.assertRegex(line, rf"^\w+\{{{label}(,{label})*\}} \d+$")
                name = line.partition("{")[0]
                self.assertEqual(sorts[name], "counter" if name.endswith("_total") else "gauge")
                series.append(line.rpartition(" ")[0])
        self.assertEqual(len(series), len(set(series)))
