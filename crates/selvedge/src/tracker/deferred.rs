//! Operations that wait for a peer to catch up, and losses that wait to be told.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use selvedge_engine::{Address, Completion, Error, Result, Sender};

use super::{Key, Tracker};

type Start = Box<dyn FnMut(&Sender, Key) -> Result + Send>;

/// The bits of [`Tracker::arrears`].
const WAITING: u8 = 1;
const LOSSES: u8 = 2;

#[derive(Default)]
pub(super) struct Deferred {
    /// For each peer that is too far behind, the operations that wait their turn.
    waiting: BTreeMap<Address, VecDeque<(Key, Start)>>,
    /// Why messages that had been accepted for a peer may not have reached it.
    losses: BTreeMap<Address, Error>,
}

impl Tracker {
    /// Starts an operation towards `peer` now, or else behind the others that it has refused.
    #[inline(always)]
    pub fn transmit(
        &self,
        peer: Address,
        mut start: impl FnMut(&Sender, Key) -> Result + Send + 'static,
    ) -> Result<Key> {
        self.begin(|key| match self.in_turn(peer, || start(&self.sender, key)) {
            Err(Error::Again) => self.defer(peer, key, Box::new(start)),
            started => started,
        })
    }

    /// Whether an operation can start without a look at what is deferred.
    #[inline(always)]
    pub fn is_keeping_up(&self) -> bool {
        self.arrears.load(Relaxed) == 0
    }

    /// Whether some operation waits for its peer.
    pub(super) fn is_retrying(&self) -> bool {
        self.arrears.load(SeqCst) & WAITING != 0
    }

    /// Gives [`Error::Again`] if `start` would overtake an operation that `peer` has refused, and a
    /// loss if it would follow one that has not been told.
    #[inline(always)]
    pub fn in_turn(&self, peer: Address, start: impl FnOnce() -> Result) -> Result {
        if !self.is_keeping_up() {
            self.check_turn(peer)?;
        }
        start()
    }

    #[cold]
    fn check_turn(&self, peer: Address) -> Result {
        self.change_deferred(|deferred| match deferred.losses.remove(&peer) {
            Some(error) => Err(error),
            None if deferred.waiting.contains_key(&peer) => Err(Error::Again),
            None => Ok(()),
        })?
    }

    fn change_deferred<R>(&self, change: impl FnOnce(&mut Deferred) -> R) -> Result<R> {
        let mut deferred = self.deferred.lock()?;
        let result = change(&mut deferred);
        self.publish(&deferred);
        Ok(result)
    }

    fn publish(&self, Deferred { waiting, losses }: &Deferred) {
        let arrears =
            (u8::from(!waiting.is_empty()) * WAITING) | (u8::from(!losses.is_empty()) * LOSSES);
        // Whoever sleeps without a timeout must start to retry.
        if !self.arrears.swap(arrears, SeqCst) & arrears & WAITING != 0 {
            let _ = self.queue.signal();
        }
    }

    #[cold]
    fn defer(&self, peer: Address, key: Key, start: Start) -> Result {
        self.change_deferred(|deferred| {
            deferred.waiting.entry(peer).or_default().push_back((key, start))
        })
    }

    #[cold]
    pub(super) fn retry(&self) {
        let deferred = self.is_retrying().then(|| self.deferred.try_lock());
        let Some(Some(mut deferred)) = deferred else { return };
        let mut failed = Vec::new();
        deferred.waiting.retain(|_, waiting| {
            while let Some((key, start)) = waiting.front_mut() {
                match start(&self.sender, *key) {
                    Ok(()) => {}
                    Err(Error::Again) => break,
                    Err(error) => failed.push((*key, error)),
                }
                waiting.pop_front();
            }
            !waiting.is_empty()
        });
        self.publish(&deferred);
        drop(deferred);
        for (key, error) in failed {
            let done = Completion::new(key, 0);
            let _ = self.with_slots(|slots, later| slots.file(&done, Err(error), later));
        }
    }

    pub(super) fn note_loss(&self, peer: Address, error: Error) {
        let _ = self.change_deferred(|deferred| deferred.losses.insert(peer, error));
    }

    /// Gives one loss that has not been told, if there is any.
    pub fn tell_loss(&self) -> Result {
        self.change_deferred(|deferred| deferred.losses.pop_first())?
            .map_or(Ok(()), |loss| Err(loss.1))
    }

    /// Forgets what was deferred for `peer`, and gives the keys of those operations.
    pub(super) fn take_deferred(&self, peer: Address) -> Result<Vec<Key>> {
        self.change_deferred(|deferred| {
            deferred.losses.remove(&peer);
            deferred.waiting.remove(&peer).into_iter().flatten().map(|(key, _)| key).collect()
        })
    }
}
