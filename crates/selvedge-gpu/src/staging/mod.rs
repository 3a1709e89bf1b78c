//! Copies between GPU memory and pinned memory, which a lane writes from and reads into.

mod detour;
mod download;
mod upload;

use std::io::Result;
use std::task::Poll;
use std::time::Duration;

pub use download::Download;
use selvedge_memory::Segment;
use selvedge_process::blocking;
pub use upload::{Store, Upload};

use crate::address::Marked;
use crate::device::{Host, Site, Way};
use crate::pinned::Bounce;
use crate::queue::Flight;
use crate::runtime::Runtime;

/// Copies that touch a buffer which is being taken back. While this lasts, their owner can be dropped at once.
#[must_use]
pub struct Landing(Box<dyn FnMut() -> bool + Send>);

impl Landing {
    pub(crate) fn new(is_over: impl FnMut() -> bool + Send + 'static) -> Self {
        Self(Box::new(is_over))
    }

    /// Whether they have ended. Dropping it sooner may wait for them.
    pub fn is_over(&mut self) -> bool {
        (self.0)()
    }
}

/// The GPU works on one part while the CPU works on the next.
const PART: usize = 256 << 10;

/// Pinned memory and its copy. Dropping it waits for that, after which the GPU touches neither end.
pub(crate) struct Staged {
    pub flight: Flight,
    pub bounce: Bounce,
}

impl Staged {
    /// Starts to copy `len` bytes between `bounce` and `address`.
    pub fn start(
        runtime: &Runtime,
        (site, way): (Site, Way),
        (address, len): (usize, usize),
        bounce: Bounce,
    ) -> std::result::Result<Self, (std::io::Error, Bounce)> {
        let (host, len) = (bounce.address(), len.min(bounce.source().len()));
        let (to, from) = if way == Way::ToHost { (host, address) } else { (address, host) };
        // SAFETY: the result keeps the pinned memory until the copy has ended.
        match runtime.queue(site, way).and_then(|queue| unsafe { queue.start(to, from, len) }) {
            Ok(flight) => Ok(Self { flight, bounce }),
            Err(error) => Err((error, bounce)),
        }
    }

    /// Starts to fill new pinned memory from `address`.
    pub fn fetch(
        runtime: &Runtime,
        site: Site,
        from: (usize, usize),
        will_wait: bool,
    ) -> Result<Self> {
        let bounce = runtime.pinned.take(&*runtime.device, site, from.1, will_wait)?;
        Self::start(runtime, (site, Way::ToHost), from, bounce).map_err(|(error, _)| error)
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let _ = self.flight.wait();
    }
}

/// Where a piece of a buffer is, if the driver may copy it.
fn place_of(piece: &Segment) -> Option<Marked> {
    piece.is_device().then(|| Marked::decode(piece.address)).filter(|it| it.policy.may_stage())
}

/// Sleeps until work that has nothing to block on has ended.
pub(crate) fn await_end<T>(mut poll: impl FnMut() -> Poll<T>) {
    while poll().is_pending() {
        blocking::sleep(Duration::from_micros(20));
    }
}

/// Copies between `host` and `address`, and waits.
pub(crate) fn stage(runtime: &Runtime, site: Site, address: usize, host: Host<'_>) -> Result<()> {
    for offset in (0..host.size()).step_by(PART) {
        let part = host.part(offset, PART);
        let place = (address + offset, part.size());
        match part {
            Host::Into(target) => {
                let staged = Staged::fetch(runtime, site, place, true)?;
                staged.flight.wait()?;
                target.copy_from(staged.bounce.source());
            }
            Host::From(source) => {
                let bounce = runtime.pinned.take(&*runtime.device, site, source.len(), true)?;
                bounce.target().copy_from(source);
                let staged = Staged::start(runtime, (site, Way::ToDevice), place, bounce);
                staged.map_err(|(error, _)| error)?.flight.wait()?;
            }
        }
    }
    Ok(())
}
