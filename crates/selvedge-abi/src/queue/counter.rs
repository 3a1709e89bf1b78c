//! Counters.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use selvedge_ffi::*;

use crate::boundary::*;
use crate::domain::Domain;
use crate::wait::{self, Waitable, Waiting};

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

    fn control(this: &Object<Self>, command: Command) -> Result {
        this.waiting.control(command)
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

parts! { unsafe impl<'a> fi_cntr_attr {
    wait_set(wait_set) -> Fid<'a>;
}}

pub fn open(domain: &Object<Domain>, attr: Given<fi_cntr_attr>, result: New<fid_cntr>) -> Result {
    only(attr.flags, 0)?;
    require(attr.events == FI_CNTR_EVENTS_COMP, FI_ENOSYS)?;
    domain.has_sleepers.fetch_or(attr.wait_obj != FI_WAIT_NONE, Relaxed);
    let engine = selvedge_engine::Counter::new(attr.wait_obj != FI_WAIT_NONE);
    let waiting = Waiting::new(attr.wait_obj, attr.wait_set()?, engine.clone())?;
    let counter = Counter { engine, waiting, domain: domain.hold() };
    result.publish(counter, FI_CLASS_CNTR, |fid| fid_cntr { fid, ops: &OPS })
}

#[allow(clippy::unit_arg, reason = "a change cannot fail")]
static OPS: fi_ops_cntr = table!(fi_ops_cntr {
    read: |Own(counter): Own<Counter>| Ok(counter.engine.read()),
    readerr: |Own(counter): Own<Counter>| Ok(counter.engine.errors()),
    add: |counter: &Object<Counter>, value: u64| Ok(counter.engine.add(value)),
    set: |counter: &Object<Counter>, value: u64| Ok(counter.engine.set(value)),
    adderr: |counter: &Object<Counter>, value: u64| Ok(counter.engine.add_errors(value)),
    seterr: |counter: &Object<Counter>, value: u64| Ok(counter.engine.set_errors(value)),
    wait,
});

/// Works without a wait object too, by polling, because fabtests and others rely on that.
fn wait(Own(counter): Own<Counter>, threshold: u64, timeout: i32) -> Result<impl Steps> {
    let mut step = counter.engine.waiting(threshold, wait::timeout(timeout));
    Ok(move |signalled| step(signalled).map_break(|end| Ok(end.map(|()| 0)?)))
}
