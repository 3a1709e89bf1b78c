//! Yama, the security module that by default lets a process be traced only by its ancestors.

/// Lets this user's other processes copy from and to this one, and so also trace it, where only Yama's
/// `ptrace_scope` of 1 forbids that.
pub fn allow_cross_process_copy() {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    if scope.is_ok_and(|scope| scope.trim() == "1") {
        let _ = rustix::process::set_ptracer(rustix::process::PTracer::Any);
    }
}
