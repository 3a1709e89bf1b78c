//! Finds a vendor's libfabric for a network that Selvedge does not drive itself.

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use super::Settings;
use crate::loader;

const VARIABLE: &str = "SELVEDGE_VENDOR_LIBRARY";
/// `psm3` is left out: it offers itself on verbs devices and plain Ethernet, which Selvedge drives.
const PROVIDERS: [&str; 4] = ["cxi", "efa", "opx", "psm2"];
/// Kernel drivers, and the networks that they mean.
const DRIVERS: [(&str, &str); 3] = [("cxi", "Slingshot"), ("efa", "EFA"), ("hfi1", "Omni-Path")];

/// Names the libfabric that `command` would have loaded, if that one offers such a network.
pub fn choose(command: &[OsString], settings: &mut Settings) {
    if env::var_os(VARIABLE).is_some() {
        return;
    }
    let network = vendor_network();
    let linked = |word: &OsString| {
        let program = loader::find_program(word).filter(|file| is_executable(file))?;
        loader::libfabric_among(loader::libraries(&program, &Settings::new()).ok()?)
    };
    // Asking takes a good part of a second, which the distribution's own library is worth only when
    // there is an adapter to ask about.
    let of_system = |path: &PathBuf| {
        ["/lib", "/lib64", "/usr/lib", "/usr/lib64"].iter().any(|top| path.starts_with(top))
    };
    let library = command.iter().rev().find_map(linked).or_else(loader::default_libfabric);
    let library = library
        .filter(|path| (network.is_some() || !of_system(path)) && offers_vendor_network(path));
    match (library.and_then(|path| std::path::absolute(path).ok()), network) {
        (Some(library), _) => drop(settings.insert(VARIABLE.into(), library.into())),
        (None, Some(network)) => eprintln!(
            "selvedge: this host has a {network} adapter, but no libfabric that drives it was found, so it \
             goes unused. Set {VARIABLE} to the vendor's libfabric.so.1, or to nothing to silence this."
        ),
        (None, None) => {}
    }
}

fn is_executable(file: &Path) -> bool {
    let mut magic = [0; 4];
    file.metadata().is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
        && fs::File::open(file).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && magic == *b"\x7fELF"
}

/// The name of such a network, if this host has an adapter for one.
fn vendor_network() -> Option<&'static str> {
    let devices = ["/sys/class/cxi", "/sys/class/infiniband"].into_iter().flat_map(fs::read_dir);
    devices.flatten().flatten().find_map(|device| {
        let driver = fs::read_link(device.path().join("device/driver")).ok()?;
        let driver = driver.file_name()?.to_str()?;
        DRIVERS.iter().find(|(name, _)| driver.starts_with(name)).map(|(_, network)| *network)
    })
}

/// Asks in another process: a library's start-up code may change signal handlers and more.
fn offers_vendor_network(library: &Path) -> bool {
    let ask = || {
        let mut command = Command::new(env::current_exe().ok()?);
        command.args(["info", "--json", "--library"]).arg(library);
        let answer = command
            .env("FI_PROVIDER", PROVIDERS.join(","))
            .env_remove("LD_PRELOAD")
            .output()
            .ok()?;
        serde_json::from_slice::<Vec<serde_json::Value>>(&answer.stdout).ok()
    };
    ask().into_iter().flatten().any(|offer| PROVIDERS.iter().any(|name| offer["provider"] == *name))
}
