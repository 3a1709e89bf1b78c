"""The secret that closes a job. tests/mpi/job_key.c shows whom it keeps out."""

from support import COMMAND, Case

FILE = ".config/selvedge/job-key"
SHOW = ["run", "--", "printenv", "SELVEDGE_JOB_KEY"]


class JobKey(Case):
    def test_ranks_that_start_at_once_make_one_private_key(self) -> None:
        keys = {self.finish(process)[0] for process in [self.start(*SHOW) for _ in range(8)]}
        file = self.folder / FILE
        self.assertEqual(keys, {file.read_text()})
        self.assertRegex(keys.pop(), "^[0-9a-f]{64}$")
        self.assertEqual((file.stat().st_mode & 0o777, list(file.parent.iterdir())), (0o600, [file]))
        (self.folder / "other").mkdir()
        self.assertNotEqual(self.succeeds(*SHOW, HOME=str(self.folder / "other")), file.read_text())

    def test_it_is_never_shown(self) -> None:
        self.plan("mpirun.openmpi")
        self.assertFalse((self.folder / FILE).exists())
        key = self.succeeds(*SHOW).strip()
        line = f"{COMMAND} run --dry-run mpirun.openmpi 2>&1; fi_info -e; env | grep _MCA_"
        for settings in [{}, {"SELVEDGE_AUTH_KEY": key}]:
            shown = self.succeeds("run", "--", "sh", "-c", line, **settings)
            self.assertIn("SELVEDGE_JOB_KEY", shown)
            self.assertNotIn(key, shown)

    def test_the_file_is_read_as_people_save_it(self) -> None:
        key = b"correct horse battery staple"
        for content in [key, key + b"\r\n", b"\xef\xbb\xbf" + key + b" \n\n"]:
            self.write(FILE, content)
            self.assertEqual(self.succeeds(*SHOW), f"{key.decode()}\n")

    def test_a_file_that_is_no_secret_is_refused(self) -> None:
        for content in [b"", b"short\n", b"x" * 300, b"two lines of some\nlength", ("x" * 20).encode("utf-16")]:
            self.write(FILE, content)
            self.assertIn("job-key: a key is one line", self.fails(1, *SHOW))
        self.write(FILE, b"x" * 20, 0o644)
        self.assertIn("chmod 600", self.fails(1, *SHOW))
        self.succeeds("run", "--", "true", SELVEDGE_AUTH_KEY="the user's own")

    def test_with_no_home_a_host_still_has_one_key(self) -> None:
        self.assertEqual(self.succeeds(*SHOW, HOME="/nowhere"), self.succeeds(*SHOW, HOME="/nowhere"))
