//! RDMA adapters, and the library that drives them.

use std::path::{Path, PathBuf};

use selvedge_process::loader::{Library, Lookup};

use super::{Finding, Status, read};

fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

pub fn devices() -> Vec<PathBuf> {
    entries("/sys/class/infiniband")
}

/// See ibv_is_fork_initialized(3).
fn fork(verbs: &Library) -> Finding {
    const CHECK: &str = "RDMA and fork";
    const UNNEEDED: i32 = 2;
    // SAFETY: that is the function's type, and it takes no argument.
    let state = unsafe {
        verbs.find::<unsafe extern "C" fn() -> i32>("ibv_is_fork_initialized").map(|call| call())
    };
    let is_protected = ["IBV_FORK_SAFE", "RDMAV_FORK_SAFE"].map(std::env::var_os) != [None, None];
    match state {
        Some(UNNEEDED) => Status::Ok.of(CHECK, "a forked child gets copies of pinned pages"),
        _ if is_protected => Status::Note.of(CHECK, "a forked child will lack the registered pages"),
        _ => Status::Warning
            .of(CHECK, "pinned pages may not survive a fork, so long messages are copied, and RMA is not one-sided")
            .advise("Use Linux 5.13 and rdma-core 35 or later, or set IBV_FORK_SAFE=1."),
    }
}

pub fn check() -> Vec<Finding> {
    const CHECK: &str = "RDMA";
    let devices = devices();
    if devices.is_empty() {
        return vec![Status::Note.of(CHECK, "no device, so traffic between hosts uses TCP")];
    }
    let name = |path: &Path| path.file_name().unwrap_or_default().display().to_string();
    let warning = |detail: &str, advice| Status::Warning.of(CHECK, detail).advise(advice);
    let mut findings = Vec::new();
    for device in &devices {
        for port in entries(device.join("ports")) {
            let field = |file| read(port.join(file)).unwrap_or("unknown".into());
            let state = field("state");
            let state = state.rsplit(' ').next().unwrap_or_default();
            let (place, link) =
                (format!("{} port {}", name(device), name(&port)), field("link_layer"));
            let detail = format!("{place}: {state}, {link}, {}", field("rate"));
            findings.push(match state {
                "ACTIVE" => Status::Ok.of(CHECK, detail),
                "INIT" => warning(&detail, "Start a subnet manager, such as opensm."),
                _ => warning(&detail, "If it should be up, check its cable and its interface."),
            });
        }
    }
    // SAFETY: Selvedge itself would load it.
    findings.push(match unsafe { Library::open("libibverbs.so.1", Lookup::Private) } {
        Ok(verbs) => fork(&verbs),
        Err(_) => {
            let advice = "Install rdma-core (on Debian: ibverbs-providers and librdmacm1).";
            warning("libibverbs.so.1 is missing, so the devices go unused", advice)
        }
    });
    let can_open = |node| std::fs::File::options().read(true).write(true).open(node).is_ok();
    let nodes = entries("/dev/infiniband");
    if !nodes.iter().any(|node| name(node).starts_with("uverbs") && can_open(node)) {
        findings.push(warning(
            "no /dev/infiniband/uverbs* can be opened, so the devices go unused",
            "Load ib_uverbs, and give this user or container access to /dev/infiniband.",
        ));
    }
    findings
}
