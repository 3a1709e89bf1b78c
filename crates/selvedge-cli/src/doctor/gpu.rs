//! The CUDA driver and gdrcopy.

use libloading::Library;

use super::{Finding, Status, load, read};

/// The oldest driver that the library accepts.
const OLDEST_CUDA: i32 = 11_000;

pub fn check() -> Vec<Finding> {
    let cuda = cuda();
    let has_gpu = cuda.status == Status::Ok;
    vec![cuda, gdrcopy(has_gpu)]
}

/// The driver's version, and how many GPUs it has or the error with which it fails to start.
fn start_cuda(driver: &Library) -> Option<(i32, Result<i32, i32>)> {
    type Ask = unsafe extern "C" fn(*mut i32) -> i32;
    let (mut version, mut devices) = (0, 0);
    // SAFETY: the types are those of cuda.h. None of these calls makes a context.
    let status = unsafe {
        driver.get::<Ask>(b"cuDriverGetVersion").ok()?(&mut version);
        match driver.get::<unsafe extern "C" fn(u32) -> i32>(b"cuInit").ok()?(0) {
            0 => driver.get::<Ask>(b"cuDeviceGetCount").ok()?(&mut devices),
            error => error,
        }
    };
    Some((version, if status == 0 { Ok(devices) } else { Err(status) }))
}

fn cuda() -> Finding {
    const CHECK: &str = "CUDA";
    let Some((version, devices)) = load("libcuda.so.1").and_then(|driver| start_cuda(&driver))
    else {
        return Status::Note.of(CHECK, "no driver (libcuda.so.1), so only host memory can be used");
    };
    let [have, need] = [version, OLDEST_CUDA].map(|v| format!("{}.{}", v / 1000, v % 1000 / 10));
    match devices {
        Ok(_) if version < OLDEST_CUDA => Status::Warning
            .of(CHECK, format!("driver API {have}, and GPU memory needs {need} or later"))
            .advise("Install a newer NVIDIA driver."),
        Ok(devices) => Status::Ok.of(CHECK, format!("driver API {have}, devices: {devices}")),
        Err(error) => Status::Warning
            .of(CHECK, format!("driver API {have}, but it does not start (error {error})"))
            .advise("Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."),
    }
}

type Version = (i32, i32);

fn library_version(gdrcopy: &Library) -> Option<Version> {
    type Ask = unsafe extern "C" fn(*mut i32, *mut i32);
    let mut version = (0, 0);
    // SAFETY: the type is that of gdrapi.h.
    unsafe { gdrcopy.get::<Ask>(b"gdr_runtime_get_version").ok()?(&mut version.0, &mut version.1) };
    Some(version)
}

/// `None` if the library cannot reach the module, or will not work with it.
fn module_version(gdrcopy: &Library) -> Option<Version> {
    type Ask = unsafe extern "C" fn(usize, *mut i32, *mut i32) -> i32;
    let mut version = (0, 0);
    // SAFETY: the types are those of gdrapi.h, and the session is open while it is used.
    unsafe {
        let ask = gdrcopy.get::<Ask>(b"gdr_driver_get_version").ok()?;
        let close = gdrcopy.get::<unsafe extern "C" fn(usize) -> i32>(b"gdr_close").ok()?;
        let session = gdrcopy.get::<unsafe extern "C" fn() -> usize>(b"gdr_open").ok()?();
        let status = (session != 0).then(|| ask(session, &mut version.0, &mut version.1))?;
        close(session);
        (status == 0).then_some(version)
    }
}

fn gdrcopy(has_gpu: bool) -> Finding {
    const CHECK: &str = "gdrcopy";
    let library = load("libgdrapi.so.2");
    let Some((library, (major, minor))) =
        library.and_then(|own| library_version(&own).map(|version| (own, version)))
    else {
        let advice =
            has_gpu.then(|| "Optional: install it for faster small messages in GPU memory.".into());
        return Finding { advice, ..Status::Note.of(CHECK, "not installed (libgdrapi.so.2)") };
    };
    if !has_gpu {
        return Status::Note
            .of(CHECK, format!("library {major}.{minor}, with no GPU to use it on"));
    }
    let module = module_version(&library);
    let loaded = module
        .map(|(major, minor)| format!("{major}.{minor}"))
        .or_else(|| read("/sys/module/gdrdrv/version"));
    let detail = format!(
        "library {major}.{minor}, kernel module {}",
        loaded.as_deref().unwrap_or("not found")
    );
    match module {
        Some((theirs, _)) if theirs == major => Status::Ok.of(CHECK, detail),
        _ => Status::Warning
            .of(CHECK, detail + ", so it goes unused")
            .advise("Load the gdrdrv module of the library's version, and give this user or container access to /dev/gdrdrv."),
    }
}
