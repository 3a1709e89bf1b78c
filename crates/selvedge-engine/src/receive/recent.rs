//! The latest short unexpected messages, end to end in one buffer.
//!
//! Most are received soon and about in order, and then need no entry in the matcher and no memory of their own.
//! A longer search moves them all behind the matcher's, which came earlier.

use selvedge_memory::{Source, Target};
use selvedge_protocol::Fingerprint;
use selvedge_protocol::matching::{Label, Pattern};

use super::Envelope;

/// Above this, the copies cost more than the bookkeeping.
const LONGEST: usize = 2 << 10;
const MOST_BLOCKS: usize = (256 << 10) / BLOCK;
/// A record is whole blocks. The first has its source, its tag, its data, and its member, flags and length in
/// one word. One that is taken before an older one leaves a gap, which has no source.
const BLOCK: usize = 32;
/// The most records and gaps that a receive looks through.
const SEARCHED: usize = 32;

#[inline(always)]
fn blocks_for(len: usize) -> usize {
    (len + 2 * BLOCK - 1) / BLOCK
}

#[inline(always)]
fn words(head: &[u8; BLOCK]) -> [u64; 4] {
    std::array::from_fn(|at| u64::from_ne_bytes(head.as_chunks().0[at]))
}

/// What a search of the recent messages finds.
pub(super) enum Found {
    At(usize),
    Nothing,
    /// There are too many to tell.
    Unsure,
}

#[derive(Default)]
pub(super) struct Recent {
    /// It grows as it is needed.
    blocks: Vec<[u8; BLOCK]>,
    /// Where the oldest record starts, and where the newest ends.
    start: usize,
    end: usize,
    /// How many lie between. The oldest is never one.
    gaps: usize,
}

impl Recent {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.end == 0
    }

    /// Adds a message that has come by `member`, if there is room.
    #[inline(always)]
    pub fn push(&mut self, envelope: &Envelope, member: u32, payload: Source<'_>) -> bool {
        let (len, Label { source, tag }) = (payload.len(), envelope.label);
        let end = self.end + blocks_for(len);
        let Some([head, body @ ..]) = self.blocks.get_mut(self.end..end).filter(|_| len <= LONGEST)
        else {
            return false;
        };
        let rest = u64::from(member) << 32 | u64::from(envelope.flags) << 16 | len as u64;
        Target::from(&mut head[..]).put_words([source.get(), tag, envelope.data, rest]);
        Target::from(body.as_flattened_mut()).copy_short(payload);
        self.end = end;
        true
    }

    /// Makes more room if it may, and that could be of use to a message of `len` bytes.
    pub fn grow(&mut self, len: usize) -> bool {
        let wanted = (2 * self.blocks.len()).max(4 * LONGEST / BLOCK);
        let grows = len <= LONGEST
            && wanted <= MOST_BLOCKS
            && self.blocks.try_reserve(wanted - self.blocks.len()).is_ok();
        if grows {
            self.blocks.resize(wanted, [0; BLOCK]);
        }
        grows
    }

    /// The oldest message, and the member that it came by.
    #[inline(always)]
    pub fn oldest(&self) -> Option<(Envelope, u32, Source<'_>)> {
        self.record_at(self.start)
    }

    /// Every message, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = Envelope> {
        self.places().filter_map(|at| Some(self.record_at(at)?.0))
    }

    /// Where the oldest that `pattern` accepts is.
    #[inline(always)]
    pub fn find(&self, pattern: &Pattern) -> Found {
        for (count, at) in self.places().enumerate() {
            if count == SEARCHED {
                return Found::Unsure;
            }
            if self.record_at(at).is_some_and(|(envelope, ..)| pattern.accepts(envelope.label)) {
                return Found::At(at);
            }
        }
        Found::Nothing
    }

    /// Where each record and gap starts.
    #[inline(always)]
    fn places(&self) -> impl Iterator<Item = usize> {
        let within = |at: usize| Some(at).filter(|&at| at < self.end);
        std::iter::successors(within(self.start), move |&at| {
            within(at + blocks_for(usize::from(words(&self.blocks[at])[3] as u16)))
        })
    }

    #[inline(always)]
    pub fn record_at(&self, at: usize) -> Option<(Envelope, u32, Source<'_>)> {
        let (head, rest) = self.blocks.get(at..self.end)?.split_first()?;
        let [source, tag, data, last] = words(head);
        let (label, len) =
            (Label { source: Fingerprint::new(source)?, tag }, usize::from(last as u16));
        let envelope = Envelope { label, len, data, flags: (last >> 16) as u8 };
        Some((envelope, (last >> 32) as u32, rest.as_flattened().get(..len)?.into()))
    }

    /// Takes out the oldest, which has `len` bytes.
    #[inline(always)]
    pub fn pop(&mut self, len: usize) {
        self.start += blocks_for(len);
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
        } else if self.gaps > 0 {
            self.pass_gaps();
        }
    }

    /// Takes out the one that starts `at` this place.
    #[inline]
    pub fn remove(&mut self, at: usize) {
        self.blocks[at][..8].fill(0);
        self.gaps += 1;
        if at == self.start {
            self.pass_gaps();
        }
    }

    #[cold]
    fn pass_gaps(&mut self) {
        let oldest = self.places().enumerate().find(|&(_, at)| self.record_at(at).is_some());
        let passed = oldest.map_or(self.gaps, |(passed, _)| passed);
        (self.start, self.end) = oldest.map_or((0, 0), |(_, at)| (at, self.end));
        self.gaps -= passed;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_taken_in_any_order_agree_with_a_list() {
        let (mut random, mut recent) = (fastrand::Rng::with_seed(1), Recent::default());
        let mut list: Vec<(u64, Vec<u8>)> = Vec::new();
        while recent.grow(0) {}
        for _ in 0..20_000 {
            let tag = random.u64(..6);
            let pattern = Pattern { source: None, tag, ignore: 0 };
            if random.u8(..5) < 2 {
                let bytes = vec![random.u8(..); random.usize(..100)];
                let label = Label { source: Fingerprint::MIN, tag };
                let envelope = Envelope { label, len: bytes.len(), data: 0, flags: 0 };
                assert!(recent.push(&envelope, 0, bytes[..].into()));
                list.push((tag, bytes));
                continue;
            }
            match (recent.find(&pattern), list.iter().position(|(it, _)| *it == tag)) {
                (Found::At(at), Some(index)) => {
                    let (envelope, _, payload) = recent.record_at(at).unwrap();
                    let mut bytes = vec![0; envelope.len];
                    Target::from(&mut bytes[..]).copy_from(payload);
                    assert_eq!(bytes, list.remove(index).1);
                    recent.remove(at);
                }
                (Found::Unsure, _) => recent.pop(list.remove(0).1.len()),
                (found, index) => assert!(matches!(found, Found::Nothing) && index.is_none()),
            }
            assert!(recent.iter().map(|it| it.label.tag).eq(list.iter().map(|it| it.0)));
            assert_eq!(recent.is_empty(), list.is_empty());
        }
    }
}
