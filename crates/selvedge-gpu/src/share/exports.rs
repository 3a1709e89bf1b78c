//! Our memory that the peer may have open. While it has, the GPU cannot get that memory back.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::link::TICK;
use super::relay::Relay;
use super::wire::{Message, Wire, kind};
use crate::device::Key;
use crate::runtime::{Runtime, overlap};

/// Memory that is in no region is taken back once it has not been used for this long.
const IDLE: Duration = Duration::from_secs(1);

pub struct Export {
    pub range: Range<usize>,
    number: u64,
    /// Its allocation's.
    id: u64,
    /// A region has it, and so it stays open while it is idle. It may be freed all the same: Open MPI closes a region
    /// only when it next meets the address.
    is_claimed: bool,
    /// When it was last offered, or found to be still in a region.
    pub used: Instant,
    /// Present if it is ours, which must last until the peer has closed it.
    pub relay: Option<Relay>,
}

impl Export {
    fn is_idle(&self) -> bool {
        self.used.elapsed() > IDLE
    }
}

#[derive(Default)]
pub struct Exports {
    /// By their first address. No two overlap.
    open: BTreeMap<usize, Export>,
    /// Those that have been recalled, until the peer has closed them.
    closing: Vec<Export>,
    count: u64,
    /// When they are next to be looked over.
    expiry: Option<Instant>,
}

impl Exports {
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Export> {
        self.open.values_mut()
    }

    /// Gives the peer the key to the memory at `address`, unless it has that.
    pub fn add(&mut self, runtime: &Runtime, wire: &Wire, address: usize) -> io::Result<()> {
        let allocation = runtime.device.locate(address)?.ok_or(io::ErrorKind::NotFound)?;
        let is_known =
            |(_, it): (_, &Export)| it.range.contains(&address) && it.id == allocation.id;
        if self.open.range(..=address).next_back().is_some_and(is_known) {
            return Ok(());
        }
        let (range, key) = runtime.device.export(&allocation, address)?;
        self.trim(wire, runtime.most_entries.saturating_sub(1));
        let is_claimed = runtime.claims.touch(&range);
        let export = self.give(wire, range, key);
        (export.id, export.is_claimed) = (allocation.id, is_claimed);
        Ok(())
    }

    /// The same for a relay.
    pub fn add_relay(&mut self, wire: &Wire, relay: Relay, key: Key) {
        let export = self.give(wire, relay.range(), key);
        export.relay = Some(relay);
    }

    fn give(&mut self, wire: &Wire, range: Range<usize>, key: Key) -> &mut Export {
        self.recall(wire, |other| overlap(&other.range, &range));
        self.count += 1;
        let (number, address, used) = (self.count, range.start, Instant::now());
        let message = |kind| Message { address, len: range.len(), ..Message::new(kind, number) };
        match key {
            Key::Handle(handle) => wire.send(Message { handle, ..message(kind::HANDLE) }),
            Key::File(file) => wire.send_file(message(kind::FILE), Some(file)),
            Key::Pages(file) => wire.send_file(message(kind::PAGES), Some(file)),
        }
        let export = Export { range, number, id: 0, is_claimed: false, used, relay: None };
        self.expiry = Some(self.expiry.map_or(used + TICK, |at| at.min(used + TICK)));
        self.open.entry(address).or_insert(export)
    }

    /// `range` is about to be offered. This takes back the keys to whatever lay there before.
    pub fn review(&mut self, runtime: &Runtime, wire: &Wire, range: &Range<usize>) {
        let mut stale = Vec::new();
        for (_, export) in self.open.range_mut(..range.end).rev() {
            if export.range.end <= range.start {
                break;
            }
            export.used = Instant::now();
            if !runtime.is_allocated(export.id, export.range.start.max(range.start)) {
                stale.push(export.number);
            }
        }
        if !stale.is_empty() {
            self.recall(wire, |export| stale.contains(&export.number));
        }
    }

    pub fn recall(&mut self, wire: &Wire, mut is_wanted: impl FnMut(&mut Export) -> bool) {
        let chosen = self.open.iter_mut().filter_map(|(&at, it)| is_wanted(it).then_some(at));
        for address in chosen.collect::<Vec<_>>() {
            wire.send(Message { address, ..Message::new(kind::RECALL, 0) });
            self.closing.extend(self.open.remove(&address));
        }
    }

    /// Takes back all but the `most` lately used of those that are in no region.
    pub fn trim(&mut self, wire: &Wire, most: usize) {
        let is_cached = |it: &Export| !it.is_claimed && it.relay.is_none();
        let mut times: Vec<_> =
            self.open.values().filter(|it| is_cached(it)).map(|it| it.used).collect();
        times.sort_unstable();
        if let Some(&newest) = times.iter().nth_back(most) {
            self.recall(wire, |export| is_cached(export) && export.used <= newest);
        }
    }

    /// Takes back those that have been freed, or are idle and in no region. Returns how soon it must be called again.
    pub fn expire(&mut self, runtime: &Runtime, wire: &Wire) -> Option<Duration> {
        if let Some(left) = self.expiry?.checked_duration_since(Instant::now()) {
            return Some(left);
        }
        self.recall(wire, |export| match &export.relay {
            Some(relay) => export.is_idle() && !relay.is_in_use(),
            None if export.is_claimed && !export.is_idle() => false,
            None if !runtime.is_allocated(export.id, export.range.start) => true,
            None if export.is_idle() => {
                export.is_claimed = export.is_claimed || runtime.claims.touch(&export.range);
                export.used = Instant::now();
                !export.is_claimed
            }
            None => false,
        });
        let pause = self.open.values().map(|it| if it.is_claimed { IDLE } else { TICK }).min();
        self.expiry = pause.map(|pause| Instant::now() + pause);
        pause
    }

    /// The peer has closed one, perhaps unasked.
    pub fn note_closed(&mut self, number: u64) {
        self.closing.retain(|export| export.number != number);
        self.open.retain(|_, export| export.number != number);
    }

    pub fn is_closing(&self, is_wanted: impl Fn(&Range<usize>) -> bool) -> bool {
        self.closing.iter().any(|export| is_wanted(&export.range))
    }
}
