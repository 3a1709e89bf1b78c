//! An endpoint's operations in flight: starting them in order, and giving each its result.
//!
//! | Module | Job |
//! |---|---|
//! | [`slots`] | Each operation's state, from its start until its result is taken |
//! | [`deferred`] | Operations that wait for a peer to catch up, and losses that wait to be told |
//! | [`departures`] | Peers that have gone, until the program has heard |
//! | [`returned`] | Messages whose receive was dropped |
//! | [`waiting`] | Blocking, and waking futures |

mod deferred;
mod departures;
mod returned;
mod slots;
mod waiting;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::task::Waker;
use std::time::Instant;

use selvedge_engine::{
    Address, Completion, CompletionBindings, CompletionQueue, Endpoint, Error, Receiver, Result,
    Sender, flags,
};
use selvedge_process::Lock;
use slots::{Afterwards, Slot, Slots};
pub(crate) use slots::{Failed, Holding, Key, Outcome, Receipt};
pub(crate) use waiting::retry_pause;

pub(crate) struct Tracker {
    pub sender: Sender,
    pub receiver: Arc<Receiver>,
    queue: Arc<CompletionQueue>,
    slots: Lock<Slots>,
    /// Whether a receive has to look among the returned messages.
    any_returned: AtomicBool,
    deferred: Lock<deferred::Deferred>,
    /// Which of its tables have entries.
    arrears: AtomicU8,
    has_reactor: AtomicBool,
    /// Since when the waking thread has had no callback but for its retries.
    stalled: Lock<Option<Instant>>,
    pub departures: departures::Departures,
}

impl Tracker {
    pub fn new(endpoint: &Endpoint, may_sleep: bool) -> Result<Self> {
        let (queue, receiver) = (CompletionQueue::new(may_sleep), Receiver::reversible());
        let bindings =
            CompletionBindings { queue: Some(queue.clone()), ..CompletionBindings::default() };
        endpoint.add_receiver(0, &receiver, bindings.clone())?;
        endpoint.report_departures(&receiver)?;
        Ok(Self {
            sender: Sender::new(endpoint, bindings)?,
            receiver,
            queue,
            slots: Lock::default(),
            any_returned: AtomicBool::new(false),
            deferred: Lock::default(),
            arrears: AtomicU8::new(0),
            has_reactor: AtomicBool::new(false),
            stalled: Lock::default(),
            departures: departures::Departures::default(),
        })
    }

    /// Runs `start` with a new operation's key.
    #[inline(always)]
    pub fn begin(&self, start: impl FnOnce(Key) -> Result) -> Result<Key> {
        let key = self.slots.lock()?.open()?;
        match start(key) {
            Ok(()) => Ok(key),
            Err(error) => Err(self.unstart(key, error)),
        }
    }

    #[cold]
    fn unstart(&self, key: Key, error: Error) -> Error {
        let _ = self.slots.lock().map(|mut slots| slots.remove(key));
        error
    }

    /// Changes the slots, and then does what may not be done under their lock.
    fn with_slots<R>(&self, change: impl FnOnce(&mut Slots, &mut Afterwards) -> R) -> Result<R> {
        let mut later = Afterwards::default();
        let result = self.slots.lock().map(|mut slots| {
            let result = change(&mut slots, &mut later);
            self.rehome(&mut slots, &mut later);
            result
        });
        // A thread may have found its result in neither the queue nor its slot, and gone to sleep.
        self.queue.wake();
        later.finish();
        Ok(result?)
    }

    /// Makes progress, and puts each result in its operation's slot.
    #[inline(always)]
    pub fn progress(&self) {
        self.progress_for(None);
    }

    /// The same, but a success of `key`'s is returned if it comes, which frees the key.
    #[inline(always)]
    fn progress_for(&self, key: Option<Key>) -> Option<Receipt> {
        if self.arrears.load(Relaxed) != 0 {
            self.retry();
        }
        match self.queue.read_one() {
            Ok(done) if Some(done.context) == key => {
                let waker = self.slots.lock().ok()?.remove(done.context);
                drop(waker);
                return Some(Receipt::from(&done));
            }
            Ok(done) => self.distribute(Some(done)),
            Err(Error::Available) => self.distribute(None),
            Err(_) => {}
        }
        None
    }

    /// Files `first` and whatever else is in the queue.
    #[inline(never)]
    fn distribute(&self, first: Option<Completion>) {
        let (mut losses, mut has_departures) = (Vec::new(), false);
        let _ = self.with_slots(|slots, later| {
            first.into_iter().for_each(|done| slots.file(&done, Ok(()), later));
            while !self.queue.is_empty() {
                let file = |_, done: &Completion| slots.file(done, Ok(()), later);
                if self.queue.take(usize::MAX, file).is_err() {
                    let Ok(failure) = self.queue.read_failure() else { break };
                    let (done, error) = (failure.completion, failure.error);
                    slots.file(&done, Err(error), later);
                    if done.context == 0 && done.flags & flags::SEND != 0 {
                        losses.push((done.source, error));
                    } else if done.context == 0 && done.flags & flags::RECV != 0 {
                        self.departures.add(done.source, error);
                        has_departures = true;
                    }
                }
            }
        });
        losses.into_iter().for_each(|(peer, error)| self.note_loss(peer, error));
        if has_departures {
            self.departures.bell.ring();
        }
    }

    /// Makes progress and takes an operation's result, which frees its key. With none yet, `waker` is
    /// woken when it has one.
    #[inline(always)]
    pub fn poll(&self, key: Key, waker: Option<&Waker>) -> Option<Outcome> {
        self.progress_for(Some(key)).map(Ok).or_else(|| self.collect(key, waker))
    }

    /// As [`Tracker::poll`], for a result that was put by earlier.
    #[inline(always)]
    fn collect(&self, key: Key, waker: Option<&Waker>) -> Option<Outcome> {
        // A waker is the program's own code, so none is cloned or dropped under the lock.
        let mut waker = waker.cloned();
        let mut slots = match self.slots.lock() {
            Ok(slots) => slots,
            Err(refused) => return Some(Err(Error::from(refused).into())),
        };
        match slots.get(key)? {
            &mut Slot::Ended(result) => {
                slots.remove(key);
                return Some(result.map_err(Failed::from));
            }
            Slot::Running(known) if waker.is_some() => std::mem::swap(known, &mut waker),
            Slot::Heir(heir) => {
                if waker.is_some() {
                    std::mem::swap(&mut heir.waker, &mut waker);
                }
                drop(slots);
                return self.inherit(key);
            }
            _ => {}
        }
        None
    }

    /// Makes progress, and says whether [`Tracker::poll`] would now give a result.
    pub fn is_done(&self, key: Key) -> bool {
        self.progress();
        self.redeem(key);
        self.has_news(key)
    }

    fn has_news(&self, key: Key) -> bool {
        self.slots.lock().map_or(true, |mut slots| slots.has_news(key))
    }

    /// Keeps `holding` for as long as the operation, which is no receive, may use it.
    pub fn orphan(&self, key: Key, holding: Holding) {
        let Ok(mut slots) = self.slots.lock() else { return std::mem::forget(holding) };
        let replaced = match slots.get(key) {
            Some(slot @ Slot::Running(_)) => Some(std::mem::replace(slot, Slot::Orphaned(holding))),
            _ => slots.remove(key),
        };
        drop(slots);
        drop(replaced);
    }

    /// Ends all that waits for a peer here, once the engine has done so for its own part.
    pub fn forget(&self, peer: Address) -> Result {
        let waiting = self.take_deferred(peer)?;
        self.distribute(None);
        self.with_slots(|slots, later| {
            for key in waiting {
                slots.file(&Completion::new(key, 0), Err(Error::Cancelled), later);
            }
            slots.returned.disown(peer);
            self.departures.remove(peer);
        })
    }
}
