//! An endpoint's operations in flight: starting them in order, and giving each its result.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Waker;
use std::time::Duration;

use selvedge_engine::{
    Address, Completion, CompletionQueue, Endpoint, Error, Receiver, Result, Sender, Sinks,
};
use selvedge_process::Lock;
use slab::Slab;

/// No result tells of a peer's having caught up, so refused operations are retried this often.
const RETRY: Duration = Duration::from_micros(200);

type Start = Box<dyn Fn(&Sender, usize) -> Result + Send>;

/// Polls before a wait with no timeout starts to sleep.
const SPINS: u32 = 256;

/// What a receive learns of its message.
#[derive(Clone, Copy)]
pub(crate) struct Receipt {
    pub len: usize,
    pub tag: u64,
    pub source: Address,
}

impl From<&Completion> for Receipt {
    #[inline(always)]
    fn from(&Completion { len, tag, source, .. }: &Completion) -> Self {
        Self { len, tag, source }
    }
}

enum Slot {
    Running(Option<Waker>),
    Ended(Result<Receipt>),
    /// Its handle was dropped, and this is what the operation is still using.
    Orphaned(
        #[expect(dead_code, reason = "it is kept only to be dropped later")] Box<dyn Any + Send>,
    ),
}

pub(crate) struct Tracker {
    pub sender: Sender,
    pub receiver: Arc<Receiver>,
    queue: Arc<CompletionQueue>,
    /// An operation's context is its key here.
    slots: Lock<Slab<Slot>>,
    /// For each peer that is too far behind, the operations that wait their turn.
    refused: Lock<BTreeMap<Address, VecDeque<(usize, Start)>>>,
    any_refused: AtomicBool,
    has_reactor: AtomicBool,
    stopped: AtomicBool,
}

impl Tracker {
    pub fn new(endpoint: &Endpoint, may_sleep: bool) -> Result<Self> {
        let (queue, receiver) = (CompletionQueue::new(may_sleep), Receiver::new(Sinks::default()));
        let sinks = Sinks { queue: Some(queue.clone()), ..Sinks::default() };
        endpoint.add_receiver(0, &receiver, sinks.clone())?;
        Ok(Self {
            sender: Sender::new(endpoint, sinks)?,
            receiver,
            queue,
            slots: Lock::default(),
            refused: Lock::default(),
            any_refused: AtomicBool::new(false),
            has_reactor: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
        })
    }

    /// Runs `start` with a new operation's key.
    #[inline(always)]
    pub fn begin(&self, start: impl FnOnce(usize) -> Result) -> Result<usize> {
        let key = self.slots.lock()?.insert(Slot::Running(None));
        match start(key) {
            Ok(()) => Ok(key),
            Err(error) => Err(self.abandon(key, error)),
        }
    }

    #[cold]
    fn abandon(&self, key: usize, error: Error) -> Error {
        let _ = self.slots.lock().map(|mut slots| slots.remove(key));
        error
    }

    /// Starts an operation towards `peer` now, or else behind the others that it has refused.
    #[inline(always)]
    pub fn transmit(
        &self,
        peer: Address,
        start: impl Fn(&Sender, usize) -> Result + Send + 'static,
    ) -> Result<usize> {
        self.begin(|key| match self.unless_refusing(peer, || start(&self.sender, key)) {
            Err(Error::Again) => self.defer(peer, key, Box::new(start)),
            started => started,
        })
    }

    /// Whether no peer has refused anything that is still waiting.
    #[inline(always)]
    pub fn is_keeping_up(&self) -> bool {
        !self.any_refused.load(Relaxed)
    }

    /// Gives [`Error::Again`] if `start` would overtake an operation that `peer` has refused.
    #[inline(always)]
    pub fn unless_refusing(&self, peer: Address, start: impl FnOnce() -> Result) -> Result {
        if self.any_refused.load(Relaxed) && self.refused.lock()?.contains_key(&peer) {
            return Err(Error::Again);
        }
        start()
    }

    #[cold]
    fn defer(&self, peer: Address, key: usize, start: Start) -> Result {
        let mut refused = self.refused.lock()?;
        refused.entry(peer).or_default().push_back((key, start));
        // Whoever sleeps without a timeout must start to retry.
        if !self.any_refused.swap(true, SeqCst) {
            let _ = self.queue.signal();
        }
        Ok(())
    }

    #[cold]
    fn retry(&self) {
        let Some(mut refused) = self.refused.try_lock() else { return };
        refused.retain(|_, waiting| {
            while let Some((key, start)) = waiting.front() {
                match start(&self.sender, *key) {
                    Ok(()) => {}
                    Err(Error::Again) => break,
                    Err(error) => {
                        let completion = Completion::new(*key, 0);
                        self.queue.push_failure(selvedge_engine::Failure::new(completion, error));
                    }
                }
                waiting.pop_front();
            }
            !waiting.is_empty()
        });
        self.any_refused.store(!refused.is_empty(), SeqCst);
    }

    /// Makes progress, and puts each result in its operation's slot.
    #[inline(always)]
    pub fn progress(&self) {
        self.progress_for(None);
    }

    /// The same, but the result for `key` is returned if it comes, which frees the key.
    #[inline(always)]
    fn progress_for(&self, key: Option<usize>) -> Option<Receipt> {
        if self.any_refused.load(Relaxed) {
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
        let mut displaced = Vec::new();
        if let Ok(mut slots) = self.slots.lock() {
            let mut end = |key: usize, result| match slots.get_mut(key) {
                Some(slot @ Slot::Running(None)) => *slot = Slot::Ended(result),
                Some(slot @ Slot::Running(_)) => {
                    displaced.push(std::mem::replace(slot, Slot::Ended(result)))
                }
                _ => displaced.extend(slots.try_remove(key)),
            };
            first.into_iter().for_each(|done| end(done.context, Ok(Receipt::from(&done))));
            while !self.queue.is_empty() {
                if self
                    .queue
                    .take(usize::MAX, |_, done| end(done.context, Ok(done.into())))
                    .is_err()
                {
                    let Ok(failure) = self.queue.read_failure() else { break };
                    end(failure.completion.context, Err(failure.error));
                }
            }
        }
        // A thread may have found its result in neither the queue nor its slot, and gone to sleep.
        self.queue.wake();
        for slot in displaced {
            if let Slot::Running(Some(waker)) = slot {
                waker.wake();
            }
        }
    }

    /// Blocks until an operation has ended, even if the thread cannot sleep.
    #[inline(never)]
    pub fn wait(&self, key: usize) -> Result<Receipt> {
        let mut spins = SPINS;
        loop {
            if let Some(result) = self.poll(key, None) {
                return result;
            }
            if spins > 0 {
                spins -= 1;
            } else if self.pause(Some(key), None).is_err() {
                std::thread::sleep(RETRY);
            }
        }
    }

    /// Makes progress and takes an operation's result, which frees its key. With none yet, `waker` is
    /// woken when it has one.
    #[inline(always)]
    pub fn poll(&self, key: usize, waker: Option<&Waker>) -> Option<Result<Receipt>> {
        if let Some(receipt) = self.progress_for(Some(key)) {
            return Some(Ok(receipt));
        }
        let mut slots = match self.slots.lock() {
            Ok(slots) => slots,
            Err(refused) => return Some(Err(refused.into())),
        };
        match (&mut slots[key], waker) {
            (&mut Slot::Ended(result), _) => {
                slots.remove(key);
                return Some(result);
            }
            (slot, Some(waker)) => {
                // The waker that it replaces may hold the last of something that needs this lock.
                let replaced = std::mem::replace(slot, Slot::Running(Some(waker.clone())));
                drop(slots);
                drop(replaced);
            }
            _ => {}
        }
        None
    }

    /// Keeps `holding` for as long as the operation may use it.
    pub fn orphan(&self, key: usize, holding: Box<dyn Any + Send>) {
        let Ok(mut slots) = self.slots.lock() else { return std::mem::forget(holding) };
        let replaced = match slots[key] {
            Slot::Ended(_) => slots.remove(key),
            _ => std::mem::replace(&mut slots[key], Slot::Orphaned(holding)),
        };
        drop(slots);
        drop(replaced);
    }

    /// Blocks until there may be news for the operation `key`, or for any.
    pub fn pause(&self, key: Option<usize>, timeout: Option<Duration>) -> Result {
        let retrying = self.any_refused.load(SeqCst);
        let timeout = timeout.into_iter().chain(retrying.then_some(RETRY)).min();
        let has_ended =
            |key| self.slots.lock().map_or(true, |slots| matches!(slots[key], Slot::Ended(_)));
        let done = || {
            key.is_some_and(has_ended)
                || self.stopped.load(SeqCst)
                || self.any_refused.load(SeqCst) != retrying
        };
        match self.queue.wait_unless(timeout, done) {
            Err(Error::TimedOut | Error::Interrupted) => Ok(()),
            waited => waited,
        }
    }

    /// Futures need someone to sleep on the network for them, whatever executor they run on.
    pub fn ensure_reactor(self: &Arc<Self>) -> Result {
        if !self.has_reactor.load(Relaxed) && !self.has_reactor.swap(true, SeqCst) {
            let tracker = self.clone();
            selvedge_process::service::spawn("selvedge-wake", move || {
                while !tracker.stopped.load(SeqCst) {
                    if tracker.pause(None, None).is_err() {
                        std::thread::sleep(RETRY);
                    }
                    tracker.progress();
                }
            })
            .inspect_err(|_| self.has_reactor.store(false, SeqCst))?;
        }
        Ok(())
    }

    /// Ends the reactor. The endpoint closes next.
    pub fn stop(&self) {
        self.stopped.store(true, SeqCst);
        if self.has_reactor.load(SeqCst) {
            let _ = self.queue.signal();
        }
    }
}
