//! Operations that wait for a counter: fi_trigger(3).

pub mod deferred;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use selvedge_engine::{Completion, Counter, Error, Failure, Sinks};
use selvedge_ffi::*;
use selvedge_process::Lock;
use selvedge_process::service::{Client, Ticket};

use crate::boundary::object::Object;
use crate::boundary::{Code, Result, given, require};
use crate::data::Operation;
use crate::endpoint::{Endpoint, Outlet};

#[allow(clippy::large_enum_variant, reason = "most jobs are transfers")]
pub enum Action {
    /// The endpoint is not held: it takes its jobs away as it closes.
    Transfer {
        endpoint: usize,
        operation: Operation,
        sinks: Arc<Sinks>,
        outlet: Option<Arc<Outlet>>,
    },
    Set(Arc<Counter>, u64),
    Add(Arc<Counter>, u64),
}

pub struct Job {
    /// What the program cancels it by: its context, or its `fi_deferred_work`.
    pub handle: usize,
    /// The address of the counter that it waits for.
    pub counter: usize,
    pub action: Action,
}

impl Job {
    pub fn is_on(&self, own: &Object<Endpoint>) -> bool {
        matches!(self.action, Action::Transfer { endpoint, .. } if endpoint == own.fid() as usize)
    }

    fn run(&self) -> Result {
        match &self.action {
            Action::Set(counter, value) => counter.set(*value),
            Action::Add(counter, value) => counter.add(*value),
            Action::Transfer { endpoint, operation, outlet, .. } => {
                // SAFETY: jobs run under the lock that a closing endpoint takes to withdraw its own.
                let endpoint = unsafe { Object::<Endpoint>::own(*endpoint as *const fid) };
                return endpoint.start(operation, outlet.as_deref());
            }
        }
        Ok(())
    }

    pub fn fail(self, error: Error) {
        if let Action::Transfer { mut operation, sinks, .. } = self.action {
            let completion = Completion::new(operation.marks().1, operation.kind());
            sinks.fail(Failure::new(completion, error));
        }
    }
}

#[derive(Default)]
struct Jobs {
    waiting: HashMap<u64, Job>,
    /// Those whose time has come, in order.
    due: VecDeque<Job>,
    last_number: u64,
    /// Brings the service thread to a job that the engine had no room for.
    ticket: Option<Ticket>,
}

/// One domain's waiting operations.
#[derive(Default)]
pub struct Schedule {
    /// Held while jobs run, which may make more of them due.
    running: Lock<()>,
    jobs: Lock<Jobs>,
}

impl Schedule {
    pub fn new() -> Arc<Self> {
        Arc::default()
    }

    pub fn add(
        self: &Arc<Self>,
        counter: &Arc<Counter>,
        threshold: u64,
        handle: usize,
        action: Action,
    ) -> Result {
        let mut jobs = self.jobs.lock()?;
        if jobs.ticket.is_none() {
            jobs.ticket = Some(Ticket::new(Arc::downgrade(self) as _)?);
        }
        jobs.last_number += 1;
        let (number, schedule) = (jobs.last_number, Arc::downgrade(self));
        jobs.waiting.insert(number, Job { handle, counter: Arc::as_ptr(counter) as usize, action });
        drop(jobs);
        Ok(counter.when(
            threshold,
            Box::new(move || _ = schedule.upgrade().map(|schedule| schedule.release(number))),
        )?)
    }

    fn release(&self, number: u64) -> Result {
        let mut jobs = self.jobs.lock()?;
        let job = jobs.waiting.remove(&number);
        jobs.due.extend(job);
        drop(jobs);
        self.run_due()
    }

    /// Refused from inside a job, whose own loop then goes on to what has become due.
    fn run_due(&self) -> Result {
        let _running = self.running.lock()?;
        loop {
            let Some(job) = self.jobs.lock()?.due.pop_front() else { return Ok(()) };
            match job.run() {
                Ok(()) => {}
                Err(Code(FI_EAGAIN)) => {
                    let mut jobs = self.jobs.lock()?;
                    jobs.due.push_front(job);
                    jobs.ticket.iter().for_each(Ticket::request);
                    return Ok(());
                }
                Err(Code(code)) => job.fail(Error::System(code)),
            }
        }
    }

    /// Takes away the jobs that `is_chosen` picks. None of them is running when this returns.
    pub fn withdraw(&self, is_chosen: impl Fn(&Job) -> bool) -> Result<Vec<Job>> {
        let (_running, mut jobs) = (self.running.lock()?, self.jobs.lock()?);
        let (chosen, rest): (VecDeque<_>, _) = jobs.due.drain(..).partition(&is_chosen);
        jobs.due = rest;
        Ok(chosen
            .into_iter()
            .chain(jobs.waiting.extract_if(|_, job| is_chosen(job)).map(|(_, job)| job))
            .collect())
    }
}

impl Client for Schedule {
    fn visit(&self, _: bool) -> Option<Duration> {
        self.run_due().ok().and(None)
    }

    fn exiting(&self) {}
}

/// Holds back an operation that has `FI_TRIGGER`.
///
/// # Safety
/// Its context is null or a `fi_triggered_context`.
pub unsafe fn trigger(endpoint: &Object<Endpoint>, mut operation: Operation) -> Result {
    let (flags, context) = operation.marks();
    *flags &= !FI_TRIGGER;
    // The buffer is not read until the operation starts, so it cannot be free at once.
    require(*flags & FI_INJECT == 0, FI_EBADFLAGS)?;
    // SAFETY: the caller's promise, and the event type says what the rest holds.
    let (counter, threshold) = unsafe {
        let trigger = given(context as *const fi_triggered_context)?;
        require(trigger.event_type == FI_TRIGGER_THRESHOLD, FI_ENOSYS)?;
        let fi_trigger_threshold { cntr, threshold } =
            trigger.trigger.as_ptr().cast::<fi_trigger_threshold>().read();
        (&Object::<crate::queue::counter::Counter>::checked(cntr)?.engine, threshold as u64)
    };
    let sinks = Arc::new(endpoint.sinks_for(&operation)?);
    let action =
        Action::Transfer { endpoint: endpoint.fid() as usize, operation, sinks, outlet: None };
    endpoint.domain.schedule.add(counter, threshold, context, action)
}
