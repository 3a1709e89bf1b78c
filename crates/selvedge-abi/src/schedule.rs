//! Operations that wait for a counter: fi_trigger(3).

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use selvedge_engine::{
    Completion, CompletionBindings, Counter, Error, Failure, Place, Reservation,
};
use selvedge_ffi::*;
use selvedge_process::Lock;
use selvedge_process::service::{Client, Registration};

use crate::boundary::{Code, Result};

/// What is to be done once a counter has reached its threshold.
pub struct Work {
    /// What the program cancels it by: its context, or its `fi_deferred_work`.
    pub handle: usize,
    /// Whether it is in the deferred work queue.
    pub is_deferred: bool,
    /// None for a change to a counter.
    pub transfer: Option<Transfer>,
    /// Called again while it gives `FI_EAGAIN`.
    pub run: Box<dyn FnMut() -> Result + Send>,
}

/// Whose operation some work is, and how its failure is reported.
pub struct Transfer {
    /// The endpoint's address. It takes its jobs away as it closes.
    pub endpoint: usize,
    pub bindings: Arc<CompletionBindings>,
    pub completion: Completion,
}

impl Work {
    pub fn endpoint(&self) -> Option<usize> {
        self.transfer.as_ref().map(|transfer| transfer.endpoint)
    }

    pub fn fail(self, error: Error) {
        if let Some(Transfer { bindings, completion, .. }) = self.transfer {
            bindings.fail(Failure::new(completion, error));
        }
    }
}

struct Job {
    /// The counter that it waits for, and its place there.
    counter: Weak<Counter>,
    place: Option<Place>,
    work: Work,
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
    pub fn counter(counter: &Arc<Counter>) -> Self {
        Self::Counter(Arc::as_ptr(counter).addr())
    }
}

impl Job {
    fn keys(&self) -> impl Iterator<Item = By> + use<> {
        let always = [By::Handle(self.work.handle), By::Counter(self.counter.as_ptr().addr())];
        let endpoint = self.work.endpoint().map(By::Endpoint);
        always.into_iter().chain(endpoint).chain(self.work.is_deferred.then_some(By::Deferred))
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
    pub fn add(self: &Arc<Self>, counter: &Arc<Counter>, threshold: u64, work: Work) -> Result {
        let mut jobs = self.jobs.lock()?;
        if jobs.registration.is_none() {
            jobs.registration = Some(Registration::new(Arc::downgrade(self) as _)?);
        }
        if let Some(Transfer { bindings, .. }) = &work.transfer {
            bindings.admit()?;
            let count = (jobs.all.len() + 1).next_power_of_two();
            jobs.reservation.include(bindings)?;
            jobs.reservation.cover(count)?;
        }
        jobs.last_number += 1;
        let (number, schedule) = (jobs.last_number, Arc::downgrade(self));
        jobs.insert(number, Job { counter: Arc::downgrade(counter), place: None, work });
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
            let Some(mut job) = jobs.remove(number) else { continue };
            drop(jobs);
            match (job.work.run)() {
                Ok(()) => {}
                Err(Code(FI_EAGAIN)) => {
                    let mut jobs = self.jobs.lock()?;
                    jobs.insert(number, job);
                    jobs.due.push_front(number);
                    jobs.registration.iter().for_each(Registration::request);
                    return Ok(());
                }
                Err(Code(code)) => job.work.fail(Error::System(code)),
            }
        }
    }

    /// Takes away those of the jobs with this key that `is_chosen` picks. None of them is running when
    /// this returns, and their counters keep nothing of them.
    pub fn withdraw(&self, key: By, is_chosen: impl Fn(&Work) -> bool) -> Result<Vec<Work>> {
        self.withdraw_jobs(key, |job| is_chosen(&job.work))
    }

    fn withdraw_jobs(&self, key: By, is_chosen: impl Fn(&Job) -> bool) -> Result<Vec<Work>> {
        let (_running, mut jobs) = (self.running.lock()?, self.jobs.lock()?);
        let numbers = jobs.index.range((key, 0)..=(key, u64::MAX)).map(|&(_, number)| number);
        let numbers: Vec<u64> = numbers.filter(|number| is_chosen(&jobs.all[number])).collect();
        let chosen: Vec<Job> =
            numbers.into_iter().filter_map(|number| jobs.remove(number)).collect();
        let places = chosen.iter().filter_map(|job| job.counter.upgrade().zip(job.place));
        places.for_each(|(counter, place)| _ = counter.withdraw(place));
        Ok(chosen.into_iter().map(|job| job.work).collect())
    }

    /// Fails what still waits for a counter that is closing.
    pub fn orphan(&self, counter: &Arc<Counter>) {
        let jobs = self.withdraw_jobs(By::counter(counter), |job| {
            job.place.is_some_and(|place| counter.withdraw(place))
        });
        jobs.into_iter().flatten().for_each(|job| job.fail(Error::Cancelled));
    }
}

impl Client for Schedule {
    fn on_ready(&self, _: bool) -> Option<Duration> {
        self.run_due().ok().and(None)
    }
}
