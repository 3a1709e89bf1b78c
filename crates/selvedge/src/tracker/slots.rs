//! Each operation's state, from its start until its result is taken.

use std::any::Any;
use std::task::Waker;

use selvedge_engine::{Address, Buffer, Completion, Error, Result, flags};
use slab::Slab;

use super::returned::{Heir, Place, Returned};

/// An operation's context. It is never 0, which is that of whatever no operation of ours caused.
pub(crate) type Key = usize;

/// The memory of an operation whose handle was dropped.
pub(crate) type Holding = Box<dyn Any + Send>;

/// What a receive learns of its message.
#[derive(Clone, Copy)]
pub(crate) struct Receipt {
    pub len: usize,
    pub tag: u64,
    pub source: Address,
    /// Its place in the order of arrival.
    pub serial: u64,
}

impl From<&Completion> for Receipt {
    #[inline(always)]
    fn from(&Completion { len, tag, source, data: serial, .. }: &Completion) -> Self {
        Self { len, tag, source, serial }
    }
}

/// Why an operation failed.
#[derive(Clone, Copy)]
pub(crate) struct Failed {
    pub cause: Error,
    /// That of a message which was too long.
    pub message_len: usize,
}

impl From<Error> for Failed {
    #[inline(always)]
    fn from(cause: Error) -> Self {
        Self { cause, message_len: 0 }
    }
}

pub(crate) type Outcome = Result<Receipt, Failed>;

impl From<Receipt> for Completion {
    fn from(Receipt { len, tag, source, serial }: Receipt) -> Self {
        Self { len, tag, source, data: serial, ..Self::new(0, flags::RECV | flags::TAGGED) }
    }
}

pub(super) enum Slot {
    Running(Option<Waker>),
    Ended(Result<Receipt>),
    /// Its handle was dropped, and this is what the operation is still using.
    Orphaned(#[expect(dead_code, reason = "it is kept only to be dropped later")] Holding),
    /// The same for a receive that a message had matched, with that message's serial if it is known.
    Dropped(Box<(Holding, Buffer, Option<u64>)>),
    /// A receive that is to have a returned message.
    Heir(Box<Heir>),
}

/// What is left to do once the slots are unlocked.
#[derive(Default)]
pub(super) struct Afterwards {
    pub wakers: Vec<Waker>,
    pub discarded: Vec<Slot>,
}

impl Afterwards {
    pub fn finish(self) {
        crate::bell::wake_all(self.wakers);
    }
}

#[derive(Default)]
pub(super) struct Slots {
    slab: Slab<Slot>,
    pub returned: Returned,
}

impl Slots {
    #[inline(always)]
    pub fn open(&mut self) -> Result<Key> {
        if !selvedge_engine::can_grow(&self.slab) {
            return Err(selvedge_engine::NO_MEMORY);
        }
        Ok(self.slab.insert(Slot::Running(None)) + 1)
    }

    #[inline(always)]
    pub fn get(&mut self, key: Key) -> Option<&mut Slot> {
        self.slab.get_mut(key.wrapping_sub(1))
    }

    #[inline(always)]
    pub fn remove(&mut self, key: Key) -> Option<Slot> {
        self.slab.try_remove(key.wrapping_sub(1))
    }

    /// Whether a poll would do more than find the operation still running.
    pub fn has_news(&mut self, key: Key) -> bool {
        match self.slab.get(key.wrapping_sub(1)) {
            Some(Slot::Running(_)) => false,
            Some(Slot::Heir(heir)) => self.returned.has_come(heir.serial),
            _ => true,
        }
    }

    /// Puts an operation in a new state, and has its task woken.
    pub fn change(&mut self, key: Key, state: Slot, later: &mut Afterwards) {
        match self.get(key).map(|slot| std::mem::replace(slot, state)) {
            Some(Slot::Running(waker)) => later.wakers.extend(waker),
            Some(Slot::Heir(heir)) => later.wakers.extend(heir.waker),
            other => later.discarded.extend(other),
        }
    }

    /// Records how an operation ended.
    pub fn file(&mut self, done: &Completion, result: Result, later: &mut Afterwards) {
        let (key, receipt) = (done.context, Receipt::from(done));
        let is_set_aside = result == Err(Error::Truncated) && done.flags & flags::RECV != 0;
        match self.get(key) {
            Some(Slot::Running(_)) if is_set_aside => {
                self.returned.add(receipt, Place::SetAside);
                self.bequeath(receipt.serial, (key, Buffer::default()), later);
            }
            Some(Slot::Running(_)) => {
                self.change(key, Slot::Ended(result.map(|()| receipt)), later);
            }
            Some(Slot::Orphaned(_)) => later.discarded.extend(self.remove(key)),
            Some(Slot::Dropped(_)) => {
                let Some(Slot::Dropped(dropped)) = self.remove(key) else { return };
                let (holding, view, serial) = *dropped;
                let place = match result {
                    Ok(()) => Ok(Place::Buffer(holding, view)),
                    Err(error) => {
                        later.discarded.push(Slot::Orphaned(holding));
                        if is_set_aside { Ok(Place::SetAside) } else { Err(error) }
                    }
                };
                self.settle(serial, receipt, place, later);
            }
            Some(Slot::Ended(_) | Slot::Heir(_)) | None => {}
        }
    }
}
