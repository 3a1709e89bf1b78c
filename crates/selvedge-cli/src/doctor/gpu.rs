//! The CUDA driver and gdrcopy.

use super::{Finding, Status, read};

selvedge_process::library! {
    Cuda = "libcuda.so.1", Private;
    required {
        cuInit(u32) -> i32;
        cuDriverGetVersion(&mut i32) -> i32;
        cuDeviceGetCount(&mut i32) -> i32;
    }
    optional {}
}

selvedge_process::library! {
    Gdrcopy = "libgdrapi.so.2", Private;
    required {
        gdr_runtime_get_version(&mut i32, &mut i32);
    }
    optional {
        gdr_open() -> usize;
        gdr_close(usize) -> i32;
        gdr_driver_get_version(usize, &mut i32, &mut i32) -> i32;
    }
}

/// The oldest driver that the library accepts.
const OLDEST_CUDA: i32 = 12_000;

pub fn check() -> Vec<Finding> {
    let cuda = cuda();
    let has_gpu = cuda.status == Status::Ok;
    vec![cuda, gdrcopy(has_gpu)]
}

fn cuda() -> Finding {
    const CHECK: &str = "CUDA";
    let Ok(driver) = Cuda::load() else {
        return Status::Note.of(CHECK, "no driver (libcuda.so.1), so only host memory can be used");
    };
    let (mut version, mut devices) = (0, 0);
    // SAFETY: each call writes at most one integer, and none makes a context.
    let status = unsafe {
        (driver.cuDriverGetVersion)(&mut version);
        match (driver.cuInit)(0) {
            0 => (driver.cuDeviceGetCount)(&mut devices),
            error => error,
        }
    };
    let [have, need] = [version, OLDEST_CUDA].map(|v| format!("{}.{}", v / 1000, v % 1000 / 10));
    match status {
        0 if version < OLDEST_CUDA => Status::Warning
            .of(CHECK, format!("driver API {have}, and GPU memory needs {need} or later"))
            .advise("Install a newer NVIDIA driver."),
        0 => Status::Ok.of(CHECK, format!("driver API {have}, devices: {devices}")),
        error => Status::Warning
            .of(CHECK, format!("driver API {have}, but it does not start (error {error})"))
            .advise("Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."),
    }
}

/// `None` if the library cannot reach the module, or will not work with it.
fn module_version(gdrcopy: &Gdrcopy) -> Option<(i32, i32)> {
    let (ask, close, mut version) = (gdrcopy.gdr_driver_get_version?, gdrcopy.gdr_close?, (0, 0));
    // SAFETY: the session is open while it is used.
    unsafe {
        let session = gdrcopy.gdr_open?();
        let status = (session != 0).then(|| ask(session, &mut version.0, &mut version.1))?;
        close(session);
        (status == 0).then_some(version)
    }
}

fn gdrcopy(has_gpu: bool) -> Finding {
    const CHECK: &str = "gdrcopy";
    let Ok(library) = Gdrcopy::load() else {
        let advice =
            has_gpu.then(|| "Optional: install it for faster small messages in GPU memory.".into());
        return Finding { advice, ..Status::Note.of(CHECK, "not installed (libgdrapi.so.2)") };
    };
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the call writes two integers.
    unsafe { (library.gdr_runtime_get_version)(&mut major, &mut minor) };
    let ours = format!("library {major}.{minor}");
    if !has_gpu {
        return Status::Note.of(CHECK, format!("{ours}, with no GPU to use it on"));
    }
    let module = module_version(&library);
    let loaded = module.map(|(major, minor)| format!("{major}.{minor}"));
    let loaded = loaded.or_else(|| read("/sys/module/gdrdrv/version"));
    let detail = format!("{ours}, kernel module {}", loaded.as_deref().unwrap_or("not found"));
    match module {
        Some((theirs, _)) if theirs == major => Status::Ok.of(CHECK, detail),
        _ => Status::Warning
            .of(CHECK, detail + ", so it goes unused")
            .advise("Load the gdrdrv module of the library's version, and give this user or container access to /dev/gdrdrv."),
    }
}
