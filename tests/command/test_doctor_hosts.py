"""`selvedge doctor` between two hosts that are network namespaces."""

import os
import shlex

from mpi_jobs import Mpi, has_namespaces, launch
from support import COMMAND, LIBRARY, Case

DOCTOR = f"{shlex.quote(str(COMMAND))} doctor"


def wall(rule: str) -> str:
    """Shell words that give host2 a firewall, which lets the doctors themselves through."""
    chain = f"type filter hook input priority 0; tcp dport 47593 accept; tcp flags == syn {rule};"
    return f"echo 'table inet wall {{ chain in {{ {chain} }}; }}' | $REMOTE_SHELL host2 nft -f -"


class BetweenHosts(Case):
    def setUp(self) -> None:
        super().setUp()
        if not has_namespaces() and "CI" not in os.environ:
            self.skipTest("network namespaces cannot be made here")

    def run_on_hosts(self, line: str, status: int, rails: str = "full") -> str:
        done = launch(["sh", "-c", line], 2, {"HOME": str(self.folder), "RAILS": rails})
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return done.stdout + done.stderr

    def meet(self, status: int, setup: str = ":", second: str = DOCTOR, rails: str = "full") -> str:
        """host2 listens and host1 calls. Both must find the same."""
        heard = self.folder / "heard"
        listen = f"$REMOTE_SHELL host2 {shlex.quote(second)} --listen >{heard} 2>/dev/null"
        output = self.run_on_hosts(f"{setup}; {listen} & {DOCTOR} --connect host2; s=$?; wait; exit $s", status, rails)
        self.assertEqual(heard.read_text(), output)
        return output

    def test_sound_hosts_meet(self) -> None:
        self.assertRegex(
            self.meet(0, rails="full full"), r"^ok +hosts +host2 and host1 can meet.*\n\n0 broken, 0 warnings"
        )

    def test_a_firewall_is_named_with_its_direction(self) -> None:
        output = self.meet(1, wall("drop"))
        self.assertRegex(output, r"broken +firewall +host1 cannot reach host2: 198.51.100.2:\d+ on link2: no answer")
        self.assertNotIn("host2 cannot", output)

    def test_one_blocked_rail_is_a_warning(self) -> None:
        output = self.meet(0, wall("iifname rail1 reject with tcp reset"), rails="full full")
        self.assertRegex(
            output, r"warning rails +host1 cannot reach host2 on every rail: 10.1.0.2:\d+ on rail1: refused"
        )

    def test_a_missing_rail_is_a_warning(self) -> None:
        output = self.meet(0, second=f"FI_TCP_IFACE=link2 {DOCTOR}", rails="full full")
        self.assertRegex(
            output, r"warning rails +host2 and host1 have different rails: host2 has link2 \S+; host1 has .*rail1"
        )

    def test_addresses_that_lead_nowhere_are_named(self) -> None:
        self.assertRegex(
            self.meet(1, second=f"FI_TCP_IFACE=lo {DOCTOR}"), "broken +addresses +host2 listens only on loopback"
        )
        renumber = "$REMOTE_SHELL host2 'ip address flush rail1; ip address add 10.9.0.2/24 dev rail1'"
        output = self.meet(1, renumber, f"FI_TCP_IFACE=rail1 {DOCTOR}", "full full")
        self.assertRegex(output, r"broken +addresses +host1 cannot reach host2: .*no route\. They share no subnet")

    def test_different_keys_are_named_and_not_shown(self) -> None:
        output = self.meet(1, second=f"SELVEDGE_AUTH_KEY=a-secret-of-host2 {DOCTOR}")
        self.assertRegex(output, r"broken +key +host2 and host1 have different keys: host2's is from SELVEDGE_AUTH_KEY")
        for secret in ["a-secret", (self.folder / ".config/selvedge/job-key").read_text().strip()]:
            self.assertNotIn(secret, output)

    def test_another_build_is_named(self) -> None:
        other = self.write("libfabric.so.1", LIBRARY.read_bytes() + b"\0")
        output = self.meet(0, second=f"{DOCTOR} --library {other}")
        self.assertRegex(
            output, rf"warning library version +host2 and host1 have different libraries: host2 has {other}"
        )

    def test_a_host_that_cannot_be_called_is_named(self) -> None:
        output = self.run_on_hosts(f"{DOCTOR} --connect 10.9.0.2", 1)
        self.assertRegex(output, "broken +meeting +host1 cannot reach 10.9.0.2:47593: there is no route")

    def test_a_launcher_starts_it_and_one_task_reports(self) -> None:
        line = f"{shlex.join(Mpi('debian').launcher(4, 2))} {DOCTOR} --meet host2"
        self.assertEqual(self.run_on_hosts(line, 0).count("host2 and host1 can meet"), 1)
        self.assertIn("--meet needs a launcher", self.fails(1, "doctor", "--meet", "localhost"))
