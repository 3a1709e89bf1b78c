//! Limits and kernel features.

use std::io::Error;

use rustix::process::{Resource, getrlimit};

use super::{Finding, Status, read};

const ELSEWHERE: &str = "Ranks have their own hosts' hard limits, which `srun selvedge doctor` shows. \
    Slurm's --propagate=NONE keeps this shell's soft limits from them.";

pub fn check(has_rdma: bool) -> Vec<Finding> {
    // A rank under `selvedge run` does the same.
    selvedge_process::limits::raise();
    // What only RDMA needs is no cause for a warning on a host without it.
    let lack = if has_rdma { Status::Warning } else { Status::Note };
    vec![locked_memory(lack), descriptors(), huge_pages(), cross_process_copy(), userfaultfd(lack)]
}

fn locked_memory(lack: Status) -> Finding {
    const CHECK: &str = "locked memory";
    match getrlimit(Resource::Memlock).current {
        None => Status::Ok.of(CHECK, "unlimited"),
        Some(bytes) => lack
            .of(CHECK, format!("limited to {} KiB, which only RDMA draws on", bytes >> 10))
            .advise(format!("For RDMA, set memlock to unlimited in /etc/security/limits.conf and for the batch daemon.\n{ELSEWHERE}")),
    }
}

fn descriptors() -> Finding {
    const CHECK: &str = "descriptors";
    let most = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let detail = format!("a rank may have {most}; each peer in contact takes one");
    match most {
        1024.. => Status::Ok.of(CHECK, detail),
        _ => Status::Warning.of(CHECK, detail).advise(format!(
            "Raise the hard limit (`ulimit -Hn`) above the number of ranks.\n{ELSEWHERE}"
        )),
    }
}

fn huge_pages() -> Finding {
    const CHECK: &str = "huge pages";
    let memory = read("/proc/meminfo").unwrap_or_default();
    let field =
        |name| memory.lines().find_map(|line| line.strip_prefix(name)).map_or("0", str::trim);
    match field("HugePages_Free:") {
        "0" => Status::Note
            .of(CHECK, "none free, so RDMA pools would use small pages")
            .advise("Optional: reserve some with `sysctl vm.nr_hugepages=N`."),
        free => Status::Ok.of(CHECK, format!("{free} free, of {} each", field("Hugepagesize:"))),
    }
}

/// Has a child read this process, which is what Yama forbids between ranks.
fn try_cross_process_copy() -> Result<(), Error> {
    let (source, mut copy) = (7u8, 0u8);
    let range = |byte: *const u8| libc::iovec { iov_base: byte.cast_mut().cast(), iov_len: 1 };
    let (remote, local) = (range(&source), range(&raw mut copy));
    let mut status = 0;
    // SAFETY: the child makes only system calls, on its own copy of these variables.
    unsafe {
        let parent = libc::getpid();
        match libc::fork() {
            0 if libc::process_vm_readv(parent, &local, 1, &remote, 1, 0) == 1 => libc::_exit(0),
            0 => libc::_exit(*libc::__errno_location()),
            -1 => return Err(Error::last_os_error()),
            child => libc::waitpid(child, &mut status, 0),
        };
    }
    match status {
        0 => Ok(()),
        _ if libc::WIFEXITED(status) => Err(Error::from_raw_os_error(libc::WEXITSTATUS(status))),
        _ => Err(Error::other("a seccomp filter kills the caller")),
    }
}

fn cross_process_copy() -> Finding {
    const CHECK: &str = "cross-process copy";
    // An endpoint does the same.
    selvedge_process::yama::allow_cross_process_copy();
    let Err(error) = try_cross_process_copy() else {
        return Status::Ok.of(CHECK, "allowed");
    };
    let advice = match read("/proc/sys/kernel/yama/ptrace_scope").as_deref() {
        None | Some("0" | "1") => {
            "Allow process_vm_readv and process_vm_writev in the container's seccomp profile."
        }
        Some(_) => "An administrator can allow it with `sysctl kernel.yama.ptrace_scope=1`.",
    };
    Status::Warning
        .of(CHECK, format!("denied, so large local messages are copied twice: {error}"))
        .advise(advice)
}

fn userfaultfd(lack: Status) -> Finding {
    const CHECK: &str = "userfaultfd";
    const USER_MODE_ONLY: i32 = 1;
    // SAFETY: the call takes only flags, and the descriptor is closed at once.
    let opens = |flags: i32| unsafe {
        let descriptor = libc::syscall(libc::SYS_userfaultfd, flags);
        descriptor >= 0 && libc::close(descriptor as i32) == 0
    };
    if opens(USER_MODE_ONLY) || opens(0) {
        return Status::Ok.of(CHECK, "available to the registration cache");
    }
    let error = Error::last_os_error();
    lack.of(CHECK, format!("unavailable, so RDMA registrations are not cached: {error}"))
        .advise("For RDMA, use Linux 5.11 or later, and allow userfaultfd in any seccomp profile.")
}
