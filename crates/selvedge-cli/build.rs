//! Builds the library and the plug-in, so that a release build of the command can carry them.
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
    let carried = ["libfabric.so", "libselvedge_plugin.so"];
    println!("cargo::rerun-if-env-changed=SELVEDGE_CARRY_LIBRARY");
    let declined = env::var("SELVEDGE_CARRY_LIBRARY").is_ok_and(|value| value == "0");
    if declined || variable("PROFILE") != "release" {
        for file in carried {
            std::fs::write(out.join(file), []).expect("cannot write in OUT_DIR");
        }
        return;
    }

    for source in ["..", "../../Cargo.toml", "../../Cargo.lock"] {
        println!("cargo::rerun-if-changed={source}");
    }
    let target = variable("TARGET");
    let status = Command::new(variable("CARGO"))
        .args([
            "build",
            "--release",
            "--package",
            "selvedge-libfabric",
            "--package",
            "selvedge-plugin",
        ])
        .args(["--target", &target, "--target-dir"])
        .arg(out.join("target"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cannot run Cargo");
    assert!(status.success(), "cannot build libfabric.so.1");
    let built = out.join("target").join(target).join("release");
    for file in carried {
        std::fs::copy(built.join(file), out.join(file)).expect("cannot copy what was built");
    }
}
