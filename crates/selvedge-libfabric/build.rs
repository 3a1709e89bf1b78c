//! Writes the version script from the list of exports, and names the library.

use std::fmt::Write;
use std::path::PathBuf;

macro_rules! exports {
    ($($version:literal { $($name:ident $at:literal $target:path;)* })*) => {
        const VERSIONS: &[(&str, &[&str])] = &[$(($version, &[$(stringify!($name)),*])),*];
    };
}
include!("src/exports.rs");

fn main() {
    let mut script = String::new();
    let mut parent = "";
    for (version, names) in VERSIONS {
        writeln!(script, "{version} {{ global: {}; }} {parent};", names.join("; ")).unwrap();
        parent = version;
    }
    let path = PathBuf::from(std::env::var_os("OUT_DIR").unwrap()).join("libfabric.map");
    std::fs::write(&path, script).unwrap();
    println!("cargo::rerun-if-changed=src/exports.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,--version-script={}", path.display());
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libfabric.so.1");
    // The service thread and the fork and exit handlers outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // GNU ld refuses named versions beside the anonymous one that rustc passes.
    if std::env::var("TARGET").unwrap() != "x86_64-unknown-linux-gnu" {
        println!("cargo::rustc-cdylib-link-arg=-fuse-ld=lld");
        // Rust's own toolchains carry an lld, which spares the user from installing one.
        let rustc = std::process::Command::new(std::env::var("RUSTC").unwrap())
            .arg("--print=sysroot")
            .output();
        let sysroot = String::from_utf8(rustc.unwrap().stdout).unwrap();
        let host = std::env::var("HOST").unwrap();
        println!("cargo::rustc-cdylib-link-arg=-B{}/lib/rustlib/{host}/bin/gcc-ld", sysroot.trim());
    }
}
