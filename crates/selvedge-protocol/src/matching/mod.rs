//! Which receive takes which message.
//!
//! A message takes the oldest receive that accepts it, and a receive takes the oldest message that it
//! accepts, whoever sent it. Both queues look at their oldest entries first, which is all that most
//! traffic needs. They build a hash index only when that fails, so cost does not grow with depth.

mod chains;
mod list;
mod posted;
mod unexpected;

pub use posted::Posted;
pub use unexpected::Unexpected;

use crate::Fingerprint;

/// An entry's place in a queue, good until it is removed.
pub type Slot = u32;

/// Up to this many entries, a scan beats the index.
const SCAN: usize = 8;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// Its sender.
    pub source: Fingerprint,
    /// Its tag.
    pub tag: u64,
}

/// What a receive accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// One sender, or any.
    pub source: Option<Fingerprint>,
    /// The tag, apart from the ignored bits.
    pub tag: u64,
    /// Bits of the tag that may have any value.
    pub ignore: u64,
}

/// What a pattern looks at. A program uses few of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Class {
    directed: bool,
    ignore: u64,
}

impl Pattern {
    /// Whether a message with this label matches.
    #[inline(always)]
    pub fn accepts(&self, label: Label) -> bool {
        (self.tag ^ label.tag) & !self.ignore == 0
            && self.source.is_none_or(|source| source == label.source)
    }

    #[inline(always)]
    fn class(&self) -> Class {
        Class { directed: self.source.is_some(), ignore: self.ignore }
    }

    /// The same for all patterns that accept the same messages.
    #[inline(always)]
    fn key(&self) -> Self {
        Self { tag: self.tag & !self.ignore, ..*self }
    }
}

impl Class {
    /// The key of this class's patterns that accept `label`.
    #[inline(always)]
    fn key(self, label: Label) -> Pattern {
        let source = self.directed.then_some(label.source);
        Pattern { source, tag: label.tag & !self.ignore, ignore: self.ignore }
    }
}
