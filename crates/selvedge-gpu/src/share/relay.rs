//! GPU memory of the visitor's own, which the offering side opens. A buffer that the visitor cannot open
//! passes through it, with one copy by each process.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::exports::Exports;
use super::wire::Wire;
use crate::device::{Block, Site};
use crate::release::Deferred;
use crate::runtime::{REFUSAL_LASTS, Runtime};
use crate::slab::{Loan, Slab};

/// A relay has room for this many of the transfers that it was made for, within these sizes.
const DEPTH: usize = 8;
const SIZES: (usize, usize) = (4 << 20, 128 << 20);
/// Beyond this many bytes in a process, each has the least size.
const BUDGET: usize = 256 << 20;

static ALLOCATED: selvedge_process::PerProcess<AtomicUsize> = selvedge_process::PerProcess::new();

fn allocated() -> &'static AtomicUsize {
    ALLOCATED.get_or_init(AtomicUsize::default)
}

pub struct Memory {
    site: Site,
    block: Deferred<Box<dyn Block>>,
}

impl Drop for Memory {
    fn drop(&mut self) {
        allocated().fetch_sub(self.block.range().len(), Relaxed);
    }
}

pub struct Relay(Arc<Slab<Memory>>);

pub type Slot = Loan<Memory>;

impl Relay {
    pub fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

/// Makes a link's relays, which its exports then keep.
#[derive(Default)]
pub struct Relays {
    /// When one last could not be made as large as was wanted.
    refused: Option<Instant>,
}

impl Relays {
    /// Room for some of `left` bytes of a transfer of `whole`, or `None` until some comes back.
    pub fn lend(
        &mut self,
        runtime: &Runtime,
        (exports, wire): (&mut Exports, &Wire),
        site: Site,
        (left, whole): (usize, usize),
    ) -> io::Result<Option<Slot>> {
        let wanted = (whole.min(SIZES.1) * DEPTH).next_power_of_two().clamp(SIZES.0, SIZES.1);
        let size = largest(exports, site).map_or(0, |(slab, _)| slab.range().len());
        if size < wanted && self.refused.is_none_or(|at| at.elapsed() > REFUSAL_LASTS) {
            let mut add = |len| add(runtime, (&mut *exports, wire), site, len);
            let is_affordable = allocated().load(Relaxed) + wanted <= BUDGET;
            if !(is_affordable && add(wanted).is_ok()) {
                self.refused = Some(Instant::now());
                (size == 0).then(|| add(SIZES.0)).transpose()?;
            }
        }
        let (slab, used) = largest(exports, site).ok_or(io::ErrorKind::OutOfMemory)?;
        *used = Instant::now();
        Ok(slab.lend(left.min(slab.range().len() / DEPTH)))
    }
}

/// The largest relay at `site`, and when it was last used.
fn largest(exports: &mut Exports, site: Site) -> Option<(&Arc<Slab<Memory>>, &mut Instant)> {
    let relays = exports.iter_mut().filter_map(|it| Some((&it.relay.as_ref()?.0, &mut it.used)));
    let relays =
        relays.filter(|(slab, _)| slab.memory.site == site && slab.memory.block.is_alive());
    relays.max_by_key(|(slab, _)| slab.range().len())
}

fn add(
    runtime: &Runtime,
    (exports, wire): (&mut Exports, &Wire),
    site: Site,
    len: usize,
) -> io::Result<()> {
    let block = Deferred::new(runtime.device.allocate(site, len)?);
    let range = block.range();
    allocated().fetch_add(len, Relaxed);
    let relay = Relay(Slab::new(range.clone(), Memory { site, block }));
    exports.add(runtime, wire, range.start, Some(relay))?;
    runtime.keeper.wake();
    Ok(())
}
