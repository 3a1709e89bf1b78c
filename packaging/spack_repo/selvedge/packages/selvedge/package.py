from pathlib import Path

from spack.package import depends_on, license, requires, version
from spack_repo.builtin.build_systems.makefile import MakefilePackage


class Selvedge(MakefilePackage):  # type: ignore[misc]
    """A drop-in libfabric.so.1 in Rust, and a command that runs MPI jobs on it."""

    # The checkout that holds this recipe.
    git = Path(__file__).resolve().parents[5].as_uri()

    license("MIT OR Apache-2.0")

    version("main", branch="main")

    requires("platform=linux")

    depends_on("c", type="build")
    depends_on("rust@1.90:", type="build")

    sanity_check_is_file = ["bin/selvedge", "lib/selvedge/libfabric.so.1", "lib/selvedge/libselvedge-fi.so"]

    # `make test` installs Debian packages, which `spack install --test` must not do.
    build_time_test_callbacks: list[str] = []

    @property
    def install_targets(self) -> list[str]:
        return ["install", f"PREFIX={self.prefix}"]
