//! Keeping the logger away from held locks. It may close a region or post a receive, as any code may.

use std::sync::Weak;

use selvedge_process::{Lock, PerProcess};

use crate::completion::run_when_unlocked;

/// Something with a lock under which lines are raised. Whoever releases it runs the due actions.
pub(crate) trait Locked: Send + Sync {
    fn is_held_here(&self) -> bool;
}

/// Asking each of them when a line is raised costs the data path nothing.
static LOCKS: PerProcess<Lock<Vec<Weak<dyn Locked>>>> = PerProcess::new();

/// Puts off lines that are raised while `object` is locked.
pub(crate) fn defer_under(object: Weak<dyn Locked>) {
    log::set_gate(gate);
    if let Ok(mut locks) = LOCKS.get_or_init(Lock::default).lock() {
        if locks.len() == locks.capacity() {
            locks.retain(|other| other.strong_count() > 0);
        }
        locks.push(object);
    }
}

fn gate(line: log::Line) {
    let is_held = |object: &Weak<dyn Locked>| object.upgrade().is_some_and(|o| o.is_held_here());
    if LOCKS.get().is_some_and(|locks| locks.lock().is_ok_and(|locks| locks.iter().any(is_held))) {
        run_when_unlocked(Box::new(move || line.write()));
    } else {
        line.write();
    }
}
