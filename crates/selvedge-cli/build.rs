//! Builds the shared library so that a release build of the command can carry it.
//!
//! `cargo install` installs nothing but executables, and stable Cargo cannot depend on a `cdylib`, so
//! this runs Cargo again. Debug builds carry nothing, and nor do those of the Makefile, which sets
//! `SELVEDGE_CARRY_LIBRARY=0` and puts the library beside the command.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    let variable = |name| env::var(name).expect("Cargo sets this for build scripts");
    let out = PathBuf::from(variable("OUT_DIR"));
    let carried = out.join("carried");
    println!("cargo::rerun-if-env-changed=SELVEDGE_CARRY_LIBRARY");
    let declined = env::var("SELVEDGE_CARRY_LIBRARY").is_ok_and(|value| value == "0");
    if declined || variable("PROFILE") != "release" {
        std::fs::write(carried, []).expect("cannot write in OUT_DIR");
        return;
    }

    for source in ["..", "../../Cargo.toml", "../../Cargo.lock"] {
        println!("cargo::rerun-if-changed={source}");
    }
    let target = variable("TARGET");
    let status = Command::new(variable("CARGO"))
        .args(["build", "--release", "--package", "selvedge-libfabric"])
        .args(["--target", &target, "--target-dir"])
        .arg(out.join("target"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cannot run Cargo");
    assert!(status.success(), "cannot build libfabric.so.1");
    let built = out.join("target").join(target).join("release/libfabric.so");
    std::fs::copy(built, carried).expect("cannot copy libfabric.so.1");
}
