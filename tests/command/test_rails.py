"""What info and doctor say of a host's rails."""

import json
import os

from mpi_jobs import has_namespaces, launch
from support import COMMAND, Case

BOTH = ["link1 (198.51.100.1)", "rail1 (10.1.0.1)"]


class Rails(Case):
    def shell(self, script: str, **settings: str) -> str:
        """Runs on a host with two rails, with the command as $0."""
        if not has_namespaces() and "CI" not in os.environ:
            self.skipTest("network namespaces cannot be made here")
        done = launch(["sh", "-c", script, COMMAND], hosts=2, settings={"RAILS": "full full", **settings})
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        return done.stdout

    def test_info_lists_those_that_an_entry_uses(self) -> None:
        def rails(options: str, **settings: str) -> object:
            return json.loads(self.shell(f'"$0" info --json {options}', **settings))[0]["rails"]

        self.assertEqual(rails(""), BOTH)
        self.assertIn(f"rails    {', '.join(BOTH)}", self.shell('"$0" info'))
        self.assertEqual([rails("-d rail1"), rails("-p tcp"), rails("", FI_TCP_IFACE="^rail1")], [[]] * 3)

    def test_doctor_lists_them_and_warns_of_a_shared_subnet(self) -> None:
        share = "echo 0 | tee /proc/sys/net/ipv4/conf/*/arp_ignore >&2; ip address add 198.51.100.9/24 dev rail1"
        findings = json.loads(self.shell(f'{share} && "$0" doctor --json'))["findings"]
        listed, warning = (finding for finding in findings if finding["check"] == "rails")
        self.assertEqual((listed["status"], listed["detail"]), ("ok", ", ".join(BOTH)))
        self.assertEqual(warning["status"], "warning")
        self.assertIn("arp_ignore=1", warning["advice"])
