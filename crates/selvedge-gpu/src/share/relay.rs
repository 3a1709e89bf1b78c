//! Memory of the visitor's own, which the offering side opens. A buffer that the visitor cannot open passes
//! through it, with one copy by each process. It is on the GPU if both can reach that, and otherwise on the host.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::exports::Exports;
use super::link::State;
use super::wire::Wire;
use crate::device::{Block, Site, Way};
use crate::release::Deferred;
use crate::runtime::{REFUSAL_LASTS, Runtime};
use crate::slab::{Loan, Slab};

/// A relay has room for this many of the transfers that it was made for, within these sizes.
const DEPTH: usize = 8;
const SIZES: (usize, usize) = (4 << 20, 128 << 20);
/// Beyond this many bytes in a process, each has the least size.
const BUDGET: usize = 256 << 20;
/// The size of one on the host.
const ON_HOST: usize = 8 << 20;
/// How long the host stands in for a GPU that the peer cannot reach. Each new attempt has a transfer staged.
const RETRY: Duration = Duration::from_secs(60);

static ALLOCATED: selvedge_process::PerProcess<AtomicUsize> = selvedge_process::PerProcess::new();

fn allocated() -> &'static AtomicUsize {
    ALLOCATED.get_or_init(AtomicUsize::default)
}

pub struct Memory {
    site: Site,
    pub is_on_host: bool,
    block: Deferred<Box<dyn Block>>,
}

impl Drop for Memory {
    fn drop(&mut self) {
        if !self.is_on_host {
            allocated().fetch_sub(self.block.range().len(), Relaxed);
        }
    }
}

pub struct Relay(Arc<Slab<Memory>>);

pub type Slot = Loan<Memory>;

impl Relay {
    pub fn range(&self) -> Range<usize> {
        self.0.range()
    }

    pub fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

/// The way of a copy between a GPU buffer and a relay, which it `fills` or empties.
pub fn way(is_on_host: bool, fills: bool) -> Way {
    match (is_on_host, fills) {
        (false, _) => Way::OnDevice,
        (true, true) => Way::ToHost,
        (true, false) => Way::ToDevice,
    }
}

/// Makes a link's relays, which its exports then keep.
#[derive(Default)]
pub struct Relays {
    /// When one on the GPU last could not be made as large as was wanted, and when one on the host could not be had.
    refused: Option<Instant>,
    refused_on_host: Option<Instant>,
    /// When the peer last could not open our GPU's memory, as when each process is confined to its own GPU.
    unreachable: Option<Instant>,
}

impl Relays {
    /// Room for some of `left` bytes of a transfer of `whole`, or `None` until some comes back. The transfer's
    /// own buffer may be `on_host`.
    pub fn lend(
        &mut self,
        runtime: &Runtime,
        (state, wire): (&mut State, &Wire),
        (site, on_host): (Site, bool),
        (left, whole): (usize, usize),
    ) -> io::Result<Option<Slot>> {
        let mut on_host = on_host || self.unreachable.is_some_and(|at| at.elapsed() < RETRY);
        if !on_host && let Err(error) = self.grow(runtime, (&mut state.exports, wire), site, whole)
        {
            state.explain("a relay is on the host", error);
            on_host = true;
        }
        if on_host {
            self.open_on_host(runtime, (&mut state.exports, wire), site)?;
        }
        let (slab, used) =
            largest(&mut state.exports, (site, on_host)).ok_or(io::ErrorKind::OutOfMemory)?;
        *used = Instant::now();
        Ok(slab.lend(left.min(slab.range().len() / DEPTH)))
    }

    /// Makes sure of a relay on the GPU, and if it can of one that suits a transfer of `len` bytes.
    fn grow(
        &mut self,
        runtime: &Runtime,
        (exports, wire): (&mut Exports, &Wire),
        site: Site,
        len: usize,
    ) -> io::Result<()> {
        let wanted = (len.min(SIZES.1) * DEPTH).next_power_of_two().clamp(SIZES.0, SIZES.1);
        let size = largest(exports, (site, false)).map_or(0, |(slab, _)| slab.range().len());
        if size >= wanted || is_recent(self.refused) {
            return (size > 0)
                .then_some(())
                .ok_or_else(|| io::Error::other("the GPU has refused one"));
        }
        let mut add = |len| add(runtime, (&mut *exports, wire), (site, false), len);
        let is_affordable = allocated().load(Relaxed) + wanted <= BUDGET;
        if !(is_affordable && add(wanted).is_ok()) {
            self.refused = Some(Instant::now());
            (size == 0).then(|| add(SIZES.0)).transpose()?;
        }
        Ok(())
    }

    fn open_on_host(
        &mut self,
        runtime: &Runtime,
        (exports, wire): (&mut Exports, &Wire),
        site: Site,
    ) -> io::Result<()> {
        if is_recent(self.refused_on_host) {
            return Err(io::Error::other("no relay can be had"));
        } else if largest(exports, (site, true)).is_none() {
            add(runtime, (exports, wire), (site, true), ON_HOST)
                .inspect_err(|_| self.refused_on_host = Some(Instant::now()))?;
        }
        Ok(())
    }

    /// The peer could not open the relay that this is in.
    pub fn note_unreachable(&mut self, slot: &Slot) {
        match slot.memory().is_on_host {
            true => self.refused_on_host = Some(Instant::now()),
            false => self.unreachable = Some(Instant::now()),
        }
    }
}

fn is_recent(refusal: Option<Instant>) -> bool {
    refusal.is_some_and(|at| at.elapsed() <= REFUSAL_LASTS)
}

/// The largest relay for a site, on the host or not, and when it was last used.
fn largest(
    exports: &mut Exports,
    place: (Site, bool),
) -> Option<(&Arc<Slab<Memory>>, &mut Instant)> {
    let relays = exports.iter_mut().filter_map(|it| Some((&it.relay.as_ref()?.0, &mut it.used)));
    let is_there = |it: &Memory| (it.site, it.is_on_host) == place && it.block.is_alive();
    relays.filter(|(slab, _)| is_there(&slab.memory)).max_by_key(|(slab, _)| slab.range().len())
}

fn add(
    runtime: &Runtime,
    (exports, wire): (&mut Exports, &Wire),
    (site, is_on_host): (Site, bool),
    len: usize,
) -> io::Result<()> {
    let (block, key) = runtime.device.allocate_own(site, len, is_on_host)?;
    if !is_on_host {
        allocated().fetch_add(len, Relaxed);
    }
    let slab = Slab::new(block.range(), Memory { site, is_on_host, block: Deferred::new(block) });
    exports.add_relay(wire, Relay(slab), key);
    runtime.keeper.wake();
    Ok(())
}
