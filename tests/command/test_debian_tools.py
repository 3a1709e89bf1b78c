"""Debian's own fi_info and fi_pingpong, unmodified, under selvedge run."""

import socket
import time
from pathlib import Path

from support import Case

ENDPOINTS = [
    ("selvedge", "rdm", "tagged"),
    ("shm", "rdm", "msg"),
    ("tcp", "rdm", "tagged"),
    ("tcp;ofi_rxm", "rdm", "msg"),
    ("tcp", "msg", "msg"),
    ("udp", "dgram", "msg"),
]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class DebianTools(Case):
    def test_fi_info(self) -> None:
        self.assertIn("selvedge:", self.succeeds("run", "fi_info", "--list"))
        self.assertIn("SELVEDGE_STATS", self.succeeds("run", "fi_info", "--env"))
        for provider, endpoint, _ in ENDPOINTS:
            kind = f"FI_EP_{endpoint.upper()}"
            listing = self.succeeds("run", "fi_info", "--verbose", "--provider", provider, "--ep_type", kind)
            self.assertIn(f"prov_name: {provider}\n", listing)
            self.assertIn(f"type: {kind}\n", listing)

    def test_fi_pingpong(self) -> None:
        for provider, endpoint, mode in ENDPOINTS:
            with self.subTest(provider=provider, endpoint=endpoint):
                port = free_port()
                size = "1000" if endpoint == "dgram" else "70000"
                words = ["run", "fi_pingpong", "-c", "-I", "20", "-S", size, "-p", provider, "-e", endpoint, "-m", mode]
                server = self.start(*words, "-B", str(port))
                while f":{port:04X} 00000000:0000 0A" not in Path("/proc/net/tcp").read_text():
                    self.assertIsNone(server.poll())
                    time.sleep(0.01)
                self.assertRegex(self.succeeds(*words, "-P", str(port), "127.0.0.1"), r"20 +=20")
                self.finish(server)
