//! RDMA adapters, and the library that drives them.

use std::path::{Path, PathBuf};

use super::{Finding, Status, load, read};

fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

pub fn devices() -> Vec<PathBuf> {
    entries("/sys/class/infiniband")
}

fn can_open(device: impl AsRef<Path>) -> bool {
    std::fs::File::options().read(true).write(true).open(device).is_ok()
}

pub fn check() -> Vec<Finding> {
    const CHECK: &str = "RDMA";
    let devices = devices();
    if devices.is_empty() {
        return vec![Status::Note.of(CHECK, "no device, so traffic between hosts uses TCP")];
    }
    let name = |path: &Path| path.file_name().unwrap_or_default().display().to_string();
    let mut findings = Vec::new();
    for device in &devices {
        for port in entries(device.join("ports")) {
            let field = |file| read(port.join(file)).unwrap_or("unknown".into());
            let state = field("state");
            let state = state.rsplit(' ').next().unwrap_or_default();
            let detail = format!(
                "{} port {}: {state}, {}, {}",
                name(device),
                name(&port),
                field("link_layer"),
                field("rate")
            );
            findings.push(match state {
                "ACTIVE" => Status::Ok.of(CHECK, detail),
                "INIT" => Status::Warning
                    .of(CHECK, detail)
                    .advise("Start a subnet manager, such as opensm."),
                _ => Status::Warning
                    .of(CHECK, detail)
                    .advise("If it should be up, check its cable and its interface."),
            });
        }
    }
    if load("libibverbs.so.1").is_none() {
        let finding =
            Status::Warning.of(CHECK, "libibverbs.so.1 is missing, so the devices go unused");
        findings.push(
            finding.advise("Install rdma-core (on Debian: ibverbs-providers and librdmacm1)."),
        );
    }
    if !entries("/dev/infiniband")
        .iter()
        .any(|node| name(node).starts_with("uverbs") && can_open(node))
    {
        let finding = Status::Warning
            .of(CHECK, "no /dev/infiniband/uverbs* can be opened, so the devices go unused");
        findings.push(
            finding.advise(
                "Load ib_uverbs, and give this user or container access to /dev/infiniband.",
            ),
        );
    }
    findings
}
