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
    if unsafe { Library::open("libibverbs.so.1", Lookup::Private) }.is_err() {
        let advice = "Install rdma-core (on Debian: ibverbs-providers and librdmacm1).";
        findings.push(warning("libibverbs.so.1 is missing, so the devices go unused", advice));
    }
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
