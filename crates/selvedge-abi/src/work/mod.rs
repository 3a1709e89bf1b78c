//! Operations that wait for a counter: fi_trigger(3).

pub mod deferred;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use selvedge_engine::{
    Completion, CompletionBindings, Counter, Error, Failure, Place, Reservation,
};
use selvedge_ffi::*;
use selvedge_process::Lock;
use selvedge_process::service::{Client, Registration};

use crate::boundary::object::Object;
use crate::boundary::{Code, Result, given, require};
use crate::data::Operation;
use crate::endpoint::{DeferredSender, Endpoint};

#[allow(clippy::large_enum_variant, reason = "most jobs are transfers")]
pub enum Action {
    /// The endpoint is not held: it takes its jobs away as it closes.
    Transfer {
        endpoint: usize,
        operation: Operation,
        bindings: Arc<CompletionBindings>,
        deferred_sender: Option<Arc<DeferredSender>>,
    },
    Set(Arc<Counter>, u64),
    Add(Arc<Counter>, u64),
}

pub struct Job {
    /// What the program cancels it by: its context, or its `fi_deferred_work`.
    handle: usize,
    /// The counter that it waits for, and its place there.
    counter: Weak<Counter>,
    place: Option<Place>,
    action: Action,
}

/// A way to find jobs without looking at the rest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum By {
    Handle(usize),
    Endpoint(usize),
    Counter(usize),
    /// Every job that is in the deferred work queue.
    Deferred,
}

impl By {
    pub fn endpoint(endpoint: &Object<Endpoint>) -> Self {
        Self::Endpoint(endpoint.fid() as usize)
    }

    pub fn counter(counter: &Arc<Counter>) -> Self {
        Self::Counter(Arc::as_ptr(counter).addr())
    }
}

impl Job {
    pub fn is_on(&self, own: &Object<Endpoint>) -> bool {
        self.keys().any(|key| key == By::endpoint(own))
    }

    pub fn is_deferred(&self) -> bool {
        !matches!(self.action, Action::Transfer { deferred_sender: None, .. })
    }

    fn keys(&self) -> impl Iterator<Item = By> + use<> {
        let endpoint = match self.action {
            Action::Transfer { endpoint, .. } => Some(By::Endpoint(endpoint)),
            Action::Set(..) | Action::Add(..) => None,
        };
        let always = [By::Handle(self.handle), By::Counter(self.counter.as_ptr().addr())];
        always.into_iter().chain(endpoint).chain(self.is_deferred().then_some(By::Deferred))
    }

    fn run(&self) -> Result {
        match &self.action {
            Action::Set(counter, value) => counter.set(*value),
            Action::Add(counter, value) => counter.add(*value),
            Action::Transfer { endpoint, operation, deferred_sender, .. } => {
                // SAFETY: jobs run under the lock that a closing endpoint takes to withdraw its own.
                let endpoint = unsafe { Object::<Endpoint>::own(*endpoint as *const fid) };
                return endpoint.start(operation, deferred_sender.as_deref());
            }
        }
        Ok(())
    }

    pub fn fail(self, error: Error) {
        if let Action::Transfer { mut operation, bindings, .. } = self.action {
            let completion = Completion::new(operation.marks().1, operation.kind());
            bindings.fail(Failure::new(completion, error));
        }
    }
}

#[derive(Default)]
struct Jobs {
    all: BTreeMap<u64, Job>,
    index: BTreeSet<(By, u64)>,
    /// Those whose time has come, in order. Some may have been withdrawn since.
    due: VecDeque<u64>,
    /// Room for their failures.
    reservation: Reservation,
    last_number: u64,
    /// Brings the service thread to a job that the engine had no room for.
    registration: Option<Registration>,
}

impl Jobs {
    fn insert(&mut self, number: u64, job: Job) {
        self.index.extend(job.keys().map(|key| (key, number)));
        self.all.insert(number, job);
    }

    fn remove(&mut self, number: u64) -> Option<Job> {
        let job = self.all.remove(&number)?;
        job.keys().for_each(|key| _ = self.index.remove(&(key, number)));
        Some(job)
    }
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
        if jobs.registration.is_none() {
            jobs.registration = Some(Registration::new(Arc::downgrade(self) as _)?);
        }
        if let Action::Transfer { bindings, .. } = &action {
            bindings.admit()?;
            let count = (jobs.all.len() + 1).next_power_of_two();
            jobs.reservation.include(bindings)?;
            jobs.reservation.cover(count)?;
        }
        jobs.last_number += 1;
        let (number, schedule) = (jobs.last_number, Arc::downgrade(self));
        jobs.insert(number, Job { handle, counter: Arc::downgrade(counter), place: None, action });
        drop(jobs);
        let release = move || _ = schedule.upgrade().map(|schedule| schedule.release(number));
        let placed = counter.when(threshold, Box::new(release));
        let mut jobs = self.jobs.lock()?;
        let place = placed.inspect_err(|_| drop(jobs.remove(number)))?;
        match jobs.all.get_mut(&number) {
            Some(job) => job.place = Some(place),
            None => _ = counter.withdraw(place),
        }
        Ok(())
    }

    fn release(&self, number: u64) -> Result {
        self.jobs.lock()?.due.push_back(number);
        self.run_due()
    }

    /// Refused from inside a job, whose own loop then goes on to what has become due.
    fn run_due(&self) -> Result {
        let _running = self.running.lock()?;
        loop {
            let mut jobs = self.jobs.lock()?;
            let Some(number) = jobs.due.pop_front() else { return Ok(()) };
            let Some(job) = jobs.remove(number) else { continue };
            drop(jobs);
            match job.run() {
                Ok(()) => {}
                Err(Code(FI_EAGAIN)) => {
                    let mut jobs = self.jobs.lock()?;
                    jobs.insert(number, job);
                    jobs.due.push_front(number);
                    jobs.registration.iter().for_each(Registration::request);
                    return Ok(());
                }
                Err(Code(code)) => job.fail(Error::System(code)),
            }
        }
    }

    /// Takes away those of the jobs with this key that `is_chosen` picks. None of them is running when
    /// this returns, and their counters keep nothing of them.
    pub fn withdraw(&self, key: By, is_chosen: impl Fn(&Job) -> bool) -> Result<Vec<Job>> {
        let (_running, mut jobs) = (self.running.lock()?, self.jobs.lock()?);
        let numbers = jobs.index.range((key, 0)..=(key, u64::MAX)).map(|&(_, number)| number);
        let numbers: Vec<u64> = numbers.filter(|number| is_chosen(&jobs.all[number])).collect();
        let chosen: Vec<Job> =
            numbers.into_iter().filter_map(|number| jobs.remove(number)).collect();
        for (counter, place) in chosen.iter().filter_map(|job| job.counter.upgrade().zip(job.place))
        {
            counter.withdraw(place);
        }
        Ok(chosen)
    }

    /// Fails what still waits for a counter that is closing.
    pub fn orphan(&self, counter: &Arc<Counter>) {
        let jobs = self.withdraw(By::counter(counter), |job| {
            job.place.is_some_and(|place| counter.withdraw(place))
        });
        jobs.into_iter().flatten().for_each(|job| job.fail(Error::Cancelled));
    }
}

impl Client for Schedule {
    fn on_ready(&self, _: bool) -> Option<Duration> {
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
    let bindings = Arc::new(endpoint.bindings_for(&operation)?);
    let action = Action::Transfer {
        endpoint: endpoint.fid() as usize,
        operation,
        bindings,
        deferred_sender: None,
    };
    endpoint.domain.schedule.add(counter, threshold, context, action)
}
