//! RDMA adapters and GPUs, and the libraries that drive them.

use std::path::{Path, PathBuf};

use libloading::Library;

use super::{Finding, Status, read};

pub fn check() -> Vec<Finding> {
    let mut findings = rdma();
    let cuda = cuda();
    let has_gpu = cuda.status == Status::Ok;
    findings.extend([cuda, gdrcopy(has_gpu)]);
    findings
}

fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

pub fn rdma_devices() -> Vec<PathBuf> {
    entries("/sys/class/infiniband")
}

fn load(name: &str) -> Option<Library> {
    // SAFETY: these are the libraries that Selvedge itself would load.
    unsafe { Library::new(name) }.ok()
}

fn can_open(device: impl AsRef<Path>) -> bool {
    std::fs::File::options().read(true).write(true).open(device).is_ok()
}

fn rdma() -> Vec<Finding> {
    const CHECK: &str = "RDMA";
    let devices = rdma_devices();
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

fn cuda() -> Finding {
    const CHECK: &str = "CUDA";
    let Some(driver) = load("libcuda.so.1") else {
        return Status::Note.of(CHECK, "no driver (libcuda.so.1), so only host memory can be used");
    };
    type Ask = unsafe extern "C" fn(*mut i32) -> i32;
    let (mut version, mut devices) = (0, 0);
    // SAFETY: the types are those of cuda.h. None of these calls makes a context.
    let status = unsafe {
        (|| {
            driver.get::<Ask>(b"cuDriverGetVersion").ok()?(&mut version);
            Some(match driver.get::<unsafe extern "C" fn(u32) -> i32>(b"cuInit").ok()?(0) {
                0 => driver.get::<Ask>(b"cuDeviceGetCount").ok()?(&mut devices),
                error => error,
            })
        })()
    };
    // The driver may have started threads.
    std::mem::forget(driver);
    let version = format!("driver API {}.{}", version / 1000, version % 1000 / 10);
    match status {
        Some(0) => Status::Ok.of(CHECK, format!("{version}, devices: {devices}")),
        _ => Status::Warning
            .of(CHECK, format!("{version}, but it does not start (error {})", status.unwrap_or(-1)))
            .advise("Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."),
    }
}

fn gdrcopy(has_gpu: bool) -> Finding {
    const CHECK: &str = "gdrcopy";
    let Some(library) = load("libgdrapi.so.2") else {
        let finding = Status::Note.of(CHECK, "not installed (libgdrapi.so.2)");
        return if has_gpu {
            finding.advise("Optional: install it for faster small messages in GPU memory.")
        } else {
            finding
        };
    };
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the type is that of gdrapi.h.
    unsafe {
        if let Ok(version) =
            library.get::<unsafe extern "C" fn(*mut i32, *mut i32)>(b"gdr_runtime_get_version")
        {
            version(&mut major, &mut minor);
        }
    }
    if can_open("/dev/gdrdrv") {
        return Status::Ok.of(CHECK, format!("version {major}.{minor}"));
    }
    Status::Warning
        .of(CHECK, format!("version {major}.{minor}, but /dev/gdrdrv cannot be opened"))
        .advise("Load the gdrdrv module, and give this user or container access to its device.")
}
