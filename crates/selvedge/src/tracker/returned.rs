//! Messages whose receive was dropped after they had matched it.
//!
//! Each stays in that receive's buffer until another receive, its *heir*, accepts it and takes its
//! result. Until then the heir can be dropped in turn, and nothing has been copied or lost.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Waker;

use selvedge_engine::{ANY, Address, Buffer, Error, Receive, Result, Withdrawal, flags, staging};

use super::slots::{Afterwards, Slot, Slots};
use super::{Failed, Holding, Key, Outcome, Receipt, Tracker};

pub(super) enum Place {
    /// On its way into the dropped receive's buffer.
    Arriving,
    Buffer(Holding, Buffer),
    /// With the engine, since it was too long for its receive.
    SetAside,
}

struct Message {
    receipt: Receipt,
    place: Place,
    heir: Option<Key>,
}

pub(super) struct Heir {
    pub serial: u64,
    pub waker: Option<Waker>,
    view: Buffer,
}

#[derive(Default)]
pub(super) struct Returned {
    /// By serial.
    messages: BTreeMap<u64, Message>,
    /// Those that a receive which is already waiting may accept.
    fresh: Vec<u64>,
    /// Dropped receives whose result some thread has read from the queue, and has yet to file.
    unfiled: usize,
}

impl Returned {
    pub fn add(&mut self, receipt: Receipt, place: Place) {
        self.messages.insert(receipt.serial, Message { receipt, place, heir: None });
        self.fresh.push(receipt.serial);
    }

    pub fn has_come(&self, serial: u64) -> bool {
        self.messages.get(&serial).is_none_or(|message| !matches!(message.place, Place::Arriving))
    }

    /// The peer's number may be given to another.
    pub fn disown(&mut self, peer: Address) {
        let theirs = self.messages.values_mut().filter(|message| message.receipt.source == peer);
        theirs.for_each(|message| message.receipt.source = ANY);
    }

    /// The serial of the oldest that `receive` could take at once, and before it the oldest of each
    /// sender that is still arriving. A stalled sender must not keep the others' messages waiting.
    fn candidates(&self, receive: &Receive) -> (Option<u64>, Vec<(Address, u64)>) {
        let mut arriving = Vec::new();
        for (&serial, Message { receipt, place, heir }) in &self.messages {
            let is_accepted = (receive.tag ^ receipt.tag) & !receive.ignore == 0
                && [ANY, receipt.source].contains(&receive.from);
            if heir.is_some() || !is_accepted || arriving.iter().any(|&(s, _)| s == receipt.source)
            {
                continue;
            }
            match place {
                Place::Arriving => arriving.push((receipt.source, serial)),
                _ => return (Some(serial), arriving),
            }
        }
        (None, arriving)
    }
}

impl Slots {
    pub fn bequeath(&mut self, serial: u64, (key, view): (Key, Buffer), later: &mut Afterwards) {
        if let Some(message) = self.returned.messages.get_mut(&serial) {
            message.heir = Some(key);
            self.change(key, Slot::Heir(Box::new(Heir { serial, waker: None, view })), later);
        }
    }

    /// Records where a dropped receive's message has ended up. `known` is its serial if it is listed.
    pub fn settle(
        &mut self,
        known: Option<u64>,
        receipt: Receipt,
        place: Result<Place>,
        later: &mut Afterwards,
    ) {
        let messages = &mut self.returned.messages;
        match (known, place) {
            (None, place) => {
                self.returned.unfiled -= 1;
                place.into_iter().for_each(|place| self.returned.add(receipt, place));
            }
            (Some(serial), Ok(place)) => {
                let Some(message) = messages.get_mut(&serial) else { return };
                message.place = place;
                if let Some(Slot::Heir(heir)) = message.heir.and_then(|heir| self.get(heir)) {
                    later.wakers.extend(heir.waker.take());
                }
            }
            (Some(serial), Err(error)) => {
                if let Some(heir) = messages.remove(&serial).and_then(|message| message.heir) {
                    self.change(heir, Slot::Ended(Err(error)), later);
                }
            }
        }
    }
}

impl Tracker {
    #[inline(always)]
    pub fn has_returned(&self) -> bool {
        self.any_returned.load(Relaxed)
    }

    /// Gives messages that have just been returned to receives that are already waiting.
    pub(super) fn rehome(&self, slots: &mut Slots, later: &mut Afterwards) {
        let Returned { messages, unfiled, fresh } = &mut slots.returned;
        let any = !messages.is_empty() || *unfiled > 0;
        // Before the engine is asked: a receive that is posted after that looks at the flag again.
        if self.has_returned() != any {
            self.any_returned.store(any, SeqCst);
        }
        fresh.sort_unstable();
        for serial in std::mem::take(fresh) {
            let Some(&Message { receipt, heir: None, .. }) = slots.returned.messages.get(&serial)
            else {
                continue;
            };
            match self.receiver.withdraw_for(receipt.source, receipt.tag) {
                Some(heir) => slots.bequeath(serial, heir, later),
                None => self.receiver.show_to_probes(receipt.into()),
            }
        }
    }

    /// Starts a probe, which sees returned messages too. None is returned meanwhile.
    pub fn probe(&self, receive: &Receive, is_tethered: bool) -> Result {
        self.await_filing()?;
        self.patiently(|| {
            let slots = self.slots.lock()?;
            let (ready, arriving) = slots.returned.candidates(receive);
            let serial = ready.or(arriving.first().map(|&(_, serial)| serial));
            let returned = serial.and_then(|serial| slots.returned.messages.get(&serial));
            self.receiver.probe(
                receive,
                is_tethered,
                returned.map(|message| message.receipt.into()),
            )
        })
    }

    /// Waits for dropped receives' results that have been read from the queue.
    fn await_filing(&self) -> Result {
        // The thread that has such a result files it at once, unless it is this one, in its logger.
        while self.slots.lock()?.returned.unfiled > 0 && !log::is_inside_logger() {
            std::thread::yield_now();
            self.distribute(None);
        }
        Ok(())
    }

    /// Call if a message may have been returned while a receive was being posted.
    #[cold]
    pub fn rehome_all(&self) {
        let _ = self.with_slots(|Slots { returned, .. }, _| {
            returned.fresh.extend(returned.messages.keys());
        });
    }

    /// Ends a receive whose handle is being dropped. `view` is the buffer that `holding` owns.
    pub fn give_up(&self, key: Key, holding: Holding, view: Buffer) {
        let mut holding = std::mem::ManuallyDrop::new(Some(holding));
        let is_unfiled = self.with_slots(|slots, later| {
            let Some(holding) = holding.take() else { return false };
            let serial = match slots.get(key) {
                Some(Slot::Running(_)) => match self.receiver.withdraw(key) {
                    Ok(Withdrawal::Unmatched) => None,
                    Ok(Withdrawal::Arriving(message)) => {
                        slots.returned.add(Receipt::from(&message), Place::Arriving);
                        Some(Some(message.data))
                    }
                    Ok(Withdrawal::Finished) | Err(_) => Some(None),
                },
                _ => None,
            };
            if let Some(serial) = serial {
                slots.returned.unfiled += usize::from(serial.is_none());
                let dropped = Slot::Dropped(Box::new((holding, view, serial)));
                later.discarded.extend(slots.get(key).map(|s| std::mem::replace(s, dropped)));
                return serial.is_none();
            }
            match slots.remove(key) {
                Some(Slot::Ended(Ok(receipt))) => {
                    slots.returned.add(receipt, Place::Buffer(holding, view));
                    return false;
                }
                Some(Slot::Heir(heir)) => {
                    slots.returned.messages.entry(heir.serial).and_modify(|it| it.heir = None);
                    slots.returned.fresh.push(heir.serial);
                    later.discarded.push(Slot::Heir(heir));
                }
                other => later.discarded.extend(other),
            }
            later.discarded.push(Slot::Orphaned(holding));
            false
        });
        if is_unfiled == Ok(true) {
            self.distribute(None);
        }
    }

    /// Gives `receive` its message, if a returned one has a say in which that is. Otherwise it returns
    /// false, and the receive is to be posted as usual.
    #[cold]
    pub fn receive_returned(&self, receive: &mut Receive) -> Result<bool> {
        self.await_filing()?;
        let (ready, arriving) = self.slots.lock()?.returned.candidates(receive);
        if ready.is_none() && arriving.is_empty() {
            return Ok(false);
        }
        let is_in_order = |from, serial| !arriving.iter().any(|&(s, at)| s == from && at < serial);
        if self.receiver.take_older(receive, ready.unwrap_or(u64::MAX), is_in_order)? {
            return Ok(true);
        }
        self.with_slots(|slots, later| {
            let (ready, arriving) = slots.returned.candidates(receive);
            let serial = ready.or(arriving.first().map(|&(_, serial)| serial));
            let Some(serial) = serial else { return false };
            let heir = (receive.context, std::mem::take(&mut receive.buffer));
            slots.bequeath(serial, heir, later);
            true
        })
    }

    /// If `key` is the heir of a message that was set aside, and has room for it, starts to fetch it.
    pub(super) fn redeem(&self, key: Key) {
        let Ok(mut slots) = self.slots.lock() else { return };
        let Some(Slot::Heir(heir)) = slots.get(key) else { return };
        let (serial, room) = (heir.serial, heir.view.len());
        let fits = |message: &Message| {
            matches!(message.place, Place::SetAside) && message.receipt.len <= room
        };
        if !slots.returned.messages.get(&serial).is_some_and(fits) {
            return;
        }
        slots.returned.messages.remove(&serial);
        let Some(slot) = slots.get(key) else { return };
        let Slot::Heir(heir) = slot else { return };
        let buffer = std::mem::take(&mut heir.view);
        *slot = Slot::Running(heir.waker.take());
        drop(slots);
        let flags = flags::TAGGED | flags::COMPLETION;
        let mut receive = Receive { buffer, context: key, flags, ..Receive::default() };
        let started = self.patiently(|| self.receiver.redeem(serial, Some(&mut receive)));
        let _ = self.with_slots(|slots, later| {
            started.unwrap_or_else(|error| slots.change(key, Slot::Ended(Err(error)), later));
        });
    }

    /// [`Tracker::poll`], for an heir.
    #[cold]
    pub(super) fn inherit(&self, key: Key) -> Option<Outcome> {
        self.redeem(key);
        let taken = self.with_slots(|slots, later| {
            let Slot::Heir(heir) = slots.get(key)? else { return None };
            let (serial, room) = (heir.serial, heir.view.len());
            // It may have been set aside since `redeem` looked, and then the task has been woken.
            let is_final = |message: &Message| match message.place {
                Place::Arriving => false,
                Place::Buffer(..) => true,
                Place::SetAside => message.receipt.len > room,
            };
            slots.returned.messages.get(&serial).filter(|message| is_final(message))?;
            let Slot::Heir(mut heir) = slots.remove(key)? else { return None };
            let view = std::mem::take(&mut heir.view);
            later.discarded.push(Slot::Heir(heir));
            Some((slots.returned.messages.remove(&serial)?, view))
        });
        let (Message { receipt, place, .. }, view) = taken.ok()??;
        let result = match place {
            Place::Buffer(_holding, from) if receipt.len <= view.len() => {
                staging::copy(&from.slice(0, receipt.len), &view).map(|()| receipt)
            }
            Place::SetAside => {
                self.receiver.redeem(receipt.serial, None).and(Err(Error::Truncated))
            }
            _ => Err(Error::Truncated),
        };
        Some(result.map_err(|cause| Failed { cause, message_len: receipt.len }))
    }

    /// Repeats a call on the receiver for as long as the queue is too full for it.
    pub fn patiently<R>(&self, mut call: impl FnMut() -> Result<R>) -> Result<R> {
        loop {
            match call() {
                Err(Error::Again) => self.distribute(None),
                result => return result,
            }
        }
    }
}
