//! Counters.

use std::ffi::c_void;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use selvedge_ffi::*;

use super::wait::{self, Waitable, Waiting, cancellable};
use crate::boundary::object::{Held, Kind, Object};
use crate::boundary::{Result, given, only, require, shielded, status};
use crate::domain::Domain;

pub struct Counter {
    pub engine: Arc<selvedge_engine::Counter>,
    pub waiting: Waiting,
    pub domain: Held<Domain>,
}

identity!(Counter, fid_cntr);

impl Kind for Counter {
    fn closing(this: &Object<Self>) {
        this.domain.schedule.orphan(&this.engine);
    }

    unsafe fn control(this: &Object<Self>, command: i32, argument: *mut c_void) -> Result {
        // SAFETY: the caller's promise.
        unsafe { this.waiting.control(command, argument) }
    }
}

impl Waitable for selvedge_engine::Counter {
    fn descriptor(&self) -> Result<RawFd> {
        Ok(self.wait_fd()?)
    }

    fn try_wait(&self) -> Result {
        Ok(self.try_wait()?)
    }
}

impl Counter {
    /// Makes progress, and gives the successes and the errors.
    pub fn values(&self) -> (u64, u64) {
        (self.engine.read(), self.engine.peek().1)
    }
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cntr_attr,
    result: *mut *mut fid_cntr,
    context: *mut c_void,
) -> i32 {
    // SAFETY: the contract of fi_cntr(3).
    status(|| unsafe {
        let (domain, attr) = (Object::<Domain>::checked(domain)?.hold(), given(attr)?);
        only(attr.flags, 0)?;
        require(attr.events == FI_CNTR_EVENTS_COMP, FI_ENOSYS)?;
        domain.has_sleepers.fetch_or(attr.wait_obj != FI_WAIT_NONE, Relaxed);
        let engine = selvedge_engine::Counter::new(attr.wait_obj != FI_WAIT_NONE);
        let waiting = Waiting::new(attr.wait_obj, attr.wait_set, engine.clone())?;
        Object::publish(
            Counter { engine, waiting, domain },
            FI_CLASS_CNTR,
            context,
            result,
            |fid| fid_cntr { fid, ops: &OPS },
        )
        .map(drop)
    })
}

static OPS: fi_ops_cntr = fi_ops_cntr {
    size: size_of::<fi_ops_cntr>(),
    read,
    readerr,
    add,
    set,
    wait: cancellable!(wait, _ _ _),
    adderr,
    seterr,
};

macro_rules! readers {
    ($($slot:ident => $method:ident),*) => {$(
        unsafe extern "C" fn $slot(counter: *mut fid_cntr) -> u64 {
            // SAFETY: the contract of fi_cntr(3).
            shielded(0, || unsafe { Object::<Counter>::own(counter) }.engine.$method())
        }
    )*};
}
readers!(read => read, readerr => errors);

macro_rules! writers {
    ($($slot:ident => $method:ident),*) => {$(
        unsafe extern "C" fn $slot(counter: *mut fid_cntr, value: u64) -> i32 {
            // SAFETY: the contract of fi_cntr(3).
            status(|| unsafe { Object::<Counter>::checked(counter) }.map(|counter| counter.engine.$method(value)))
        }
    )*};
}
writers!(add => add, set => set, adderr => add_errors, seterr => set_errors);

/// Works without a wait object too, by polling, because fabtests and others rely on that.
unsafe extern "C-unwind" fn wait(counter: *mut fid_cntr, threshold: u64, timeout: i32) -> i32 {
    // SAFETY: the contract of fi_cntr(3).
    let counter = unsafe { Object::<Counter>::own(counter) };
    let mut step = counter.engine.waiting(threshold, wait::timeout(timeout));
    // SAFETY: the steps are moved, and all else is a reference.
    unsafe {
        wait::blocked(move |signalled| step(signalled).map_break(|end| Ok(end.map(|()| 0)?))) as i32
    }
}
