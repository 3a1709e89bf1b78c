//! Reads, writes and atomics that an adapter carries out with no help from the peer's program.

use std::io;

use selvedge_memory::{Source, Target};

use crate::Mark;

/// What peers may do to a region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rights {
    /// Read.
    pub read: bool,
    /// Write.
    pub write: bool,
}

/// An atomic on one aligned 64-bit integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update {
    /// Adds this.
    Add(u64),
    /// Stores `new` if the integer equals `compare`.
    Swap {
        /// What is expected.
        compare: u64,
        /// What replaces it.
        new: u64,
    },
}

/// What an [`Access`] does, and to which of our memory.
#[derive(Clone, Copy)]
pub enum Work<'a> {
    /// A source of up to 4096 bytes is copied within the call.
    Write(Source<'a>),
    /// With where the bytes go.
    Read(Target<'a>),
    /// With where the old value goes, which may be empty.
    Update(Update, Target<'a>),
}

/// One operation on one range of a peer's region. It is never empty.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    /// As the program gave it, unchecked.
    pub address: u64,
    /// The same.
    pub key: u64,
    /// What the program calls the region that holds our memory. It is only a number, and may be any.
    pub descriptor: usize,
    /// What is done.
    pub work: Work<'a>,
}

/// What became of [`crate::OneSided::access`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Posting {
    /// It has taken effect once the peer's [`Aftermath::received`] reaches this mark, or it has a later frame. With
    /// a mark of 0, only its completion tells.
    Posted(Mark),
    /// There is no room for it until after a poll.
    Busy,
    /// It must go as frames.
    Declined,
}

/// What is known of the accesses on a connection that has ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Aftermath {
    /// How many of ours completed.
    pub completed: u32,
    /// The peer's adapter refused the next, or something before it. So none of the rest took effect.
    pub is_refused: bool,
    /// How far our adapter got with the peer's, or 0 if it cannot tell.
    pub received: Mark,
}

/// A region on which an adapter carries out atomics that do not exclude the processor's.
pub trait Words: Send + Sync {
    /// Has the adapter update the integer at `offset`, and waits for its old value. `None` means that the
    /// adapter no longer reaches the region.
    fn update(&self, offset: usize, update: Update) -> Option<io::Result<u64>>;
}
