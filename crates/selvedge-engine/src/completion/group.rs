//! Any number of drivers as one. Beyond a few, idle ones are *parked*: they are armed as if for a
//! sleep, and not polled until they have work. So a poll costs what the busy ones do.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use selvedge_process::Lock;
use selvedge_process::clock::rough_nanos;
use slab::Slab;

use super::parking::Parking;
use super::{CompletionBatch, Progress, Sleeper};
use crate::Result;

/// Up to this many are simply polled. Being able to sleep slows an endpoint a little.
const FEW: usize = 4;
/// A driver that has had no work between two reviews is parked.
const REVIEW_NS: u64 = 1_000_000;
/// How often the kernel is asked about parked drivers.
const ASK_NS: u64 = 4_000;

/// Drivers that are polled, and slept on, together.
#[derive(Default)]
pub struct Group {
    members: Lock<Members>,
    len: AtomicUsize,
}

struct Member {
    driver: Arc<dyn Progress>,
    /// How many times it has been added.
    uses: usize,
    /// Where it is in [`Members::polled`], unless it is parked.
    place: Option<usize>,
    /// Made when it is first parked.
    sleeper: Option<Arc<Sleeper>>,
}

struct Polled {
    driver: Arc<dyn Progress>,
    key: usize,
    has_worked: bool,
}

#[derive(Default)]
struct Members {
    polled: Vec<Polled>,
    all: Slab<Member>,
    keys: HashMap<usize, usize>,
    /// Those that have been armed, each with whether it watches the parking's descriptor.
    sleepers: Vec<(Arc<Sleeper>, bool)>,
    parking: Option<Arc<Parking>>,
    asked: u64,
    reviewed: u64,
    scratch: Vec<usize>,
}

fn identity(driver: &Arc<dyn Progress>) -> usize {
    Arc::as_ptr(driver).addr()
}

impl Group {
    /// Whether it has so many drivers that they must be able to sleep, or else be polled for ever.
    pub fn is_crowded(&self) -> bool {
        self.len.load(Relaxed) > FEW
    }

    /// Adds a driver, which stays until it has been removed as many times.
    pub fn add(&self, driver: &Arc<dyn Progress>) -> Result {
        self.update(driver, true, |_| ())
    }

    /// Undoes [`Group::add`].
    pub fn remove(&self, driver: &Arc<dyn Progress>) -> Result {
        self.update(driver, false, |_| ())
    }

    /// Adds or removes, and before any other change tells `note` of the only driver, if there is one.
    pub(super) fn update(
        &self,
        driver: &Arc<dyn Progress>,
        is_added: bool,
        note: impl FnOnce(Option<&Arc<dyn Progress>>),
    ) -> Result {
        let members = &mut *self.members.lock()?;
        let change = if is_added { Members::add } else { Members::remove };
        change(members, driver);
        self.len.store(members.all.len(), Relaxed);
        note(members.polled.first().filter(|_| members.all.len() == 1).map(|only| &only.driver));
        Ok(())
    }
}

impl Progress for Group {
    fn progress(&self) -> bool {
        self.progress_into(&mut CompletionBatch::none())
    }

    fn progress_into(&self, batch: &mut CompletionBatch<'_>) -> bool {
        let Some(mut members) = self.members.try_lock() else {
            // The thread that is polling may have lost its CPU to this one.
            std::thread::yield_now();
            return false;
        };
        if members.all.len() > FEW {
            members.tend();
        }
        members.polled.iter_mut().fold(false, |is_busy, polled| {
            let has_worked = polled.driver.progress_into(batch);
            polled.has_worked |= has_worked;
            is_busy | has_worked
        })
    }

    fn arm(&self, sleeper: &Arc<Sleeper>) -> bool {
        let Ok(mut members) = self.members.lock() else { return false };
        let Members { polled, sleepers, parking, .. } = &mut *members;
        let known = sleepers.iter().position(|(known, _)| Arc::ptr_eq(known, sleeper));
        let index = known.unwrap_or_else(|| {
            sleepers.push((sleeper.clone(), false));
            sleepers.len() - 1
        });
        let watches = &mut sleepers[index].1;
        let hears_the_parked = parking.as_ref().is_none_or(|parking| {
            *watches = *watches || sleeper.watch(parking.alarm.epoll.as_fd()).is_ok();
            *watches
        });
        hears_the_parked && polled.iter().all(|polled| polled.driver.arm(sleeper))
    }

    fn forget(&self, sleeper: &Arc<Sleeper>) {
        let Ok(mut members) = self.members.lock() else { return };
        members.sleepers.retain(|(known, _)| !Arc::ptr_eq(known, sleeper));
        members.all.iter().for_each(|(_, member)| member.driver.forget(sleeper));
        members.parking.iter().for_each(|parking| sleeper.unwatch(parking.alarm.epoll.as_fd()));
    }
}

impl Members {
    fn add(&mut self, driver: &Arc<dyn Progress>) {
        let new = || Member { driver: driver.clone(), uses: 0, place: None, sleeper: None };
        let key = *self.keys.entry(identity(driver)).or_insert_with(|| self.all.insert(new()));
        self.all[key].uses += 1;
        self.poll_from_now_on(key);
    }

    fn remove(&mut self, driver: &Arc<dyn Progress>) {
        let Some(&key) = self.keys.get(&identity(driver)) else { return };
        self.all[key].uses -= 1;
        if self.all[key].uses > 0 {
            return;
        }
        self.stop_polling(key);
        self.keys.remove(&identity(driver));
        let own = self.all.remove(key).sleeper;
        self.sleepers.iter().map(|(known, _)| known).chain(&own).for_each(|one| driver.forget(one));
        if self.all.len() == FEW {
            self.end_parking();
        }
    }

    fn end_parking(&mut self) {
        let Some(parking) = self.parking.take() else { return };
        for key in self.keys.values().copied().collect::<Vec<_>>() {
            self.poll_from_now_on(key);
            let Member { driver, sleeper, .. } = &mut self.all[key];
            sleeper.take().iter().for_each(|own| driver.forget(own));
        }
        for (sleeper, watches) in &mut self.sleepers {
            sleeper.unwatch(parking.alarm.epoll.as_fd());
            *watches = false;
        }
    }

    fn poll_from_now_on(&mut self, key: usize) {
        let Some(member) = self.all.get_mut(key).filter(|member| member.place.is_none()) else {
            return;
        };
        member.place = Some(self.polled.len());
        member.sleeper.iter().for_each(|own| own.stop_waiting());
        self.polled.push(Polled { driver: member.driver.clone(), key, has_worked: true });
        // Whoever is asleep armed only those that were polled then.
        for (sleeper, _) in &self.sleepers {
            if sleeper.is_waiting() && !member.driver.arm(sleeper) {
                sleeper.wake();
            }
        }
    }

    fn stop_polling(&mut self, key: usize) {
        let Some(place) = self.all[key].place.take() else { return };
        self.polled.swap_remove(place);
        if let Some(moved) = self.polled.get(place) {
            self.all[moved.key].place = Some(place);
        }
    }

    fn tend(&mut self) {
        let now = rough_nanos();
        if let Some(parking) = &self.parking
            && (parking.has_news() || now.wrapping_sub(self.asked) >= ASK_NS)
        {
            self.asked = now;
            parking.collect(&mut self.scratch);
            while let Some(key) = self.scratch.pop() {
                self.poll_from_now_on(key);
            }
        }
        if now.wrapping_sub(self.reviewed) >= REVIEW_NS {
            self.park_the_idle();
            self.reviewed = rough_nanos();
        }
    }

    #[cold]
    fn park_the_idle(&mut self) {
        for place in (0..self.polled.len()).rev() {
            if std::mem::take(&mut self.polled[place].has_worked) {
                continue;
            }
            if self.parking.is_none() {
                self.parking = Parking::new().ok();
            }
            // Without descriptors, all are polled.
            let (Some(parking), key) = (&self.parking, self.polled[place].key) else { return };
            let Member { driver, sleeper, .. } = &mut self.all[key];
            let sleeper = sleeper.get_or_insert_with(|| Sleeper::parking(parking.clone(), key));
            sleeper.begin_waiting();
            if driver.arm(sleeper) { self.stop_polling(key) } else { sleeper.stop_waiting() }
        }
    }
}
