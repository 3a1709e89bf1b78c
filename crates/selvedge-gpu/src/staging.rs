//! Copies between GPU memory and pinned memory, which a lane writes from and reads into.

use std::collections::VecDeque;
use std::io::Result;
use std::task::{Poll, ready};

use selvedge_memory::{Buffer, Source, Target};

use crate::address::Marked;
use crate::device::{Host, Site, Way};
use crate::pinned::Bounce;
use crate::queue::Flight;
use crate::runtime::{Runtime, Use};
use crate::statistics::{Path, count};
use crate::transfer::{copy_piece, is_staged};

/// The GPU works on one part while the CPU works on the next.
const PART: usize = 256 << 10;
const PARTS_IN_FLIGHT: usize = 4;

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

/// A buffer's place, if it is one piece that the driver is to copy this `way`.
fn staged_place(runtime: &Runtime, buffer: &Buffer, way: Way) -> Option<Marked> {
    let &[piece] = buffer.segments() else { return None };
    let place = Marked::decode(piece.address);
    (piece.is_device() && is_staged(runtime, place, piece.len, way)).then_some(place)
}

/// GPU bytes on their way to the host. Once it has been dropped, their buffer is not read.
pub struct Download(Staged);

impl Download {
    /// Starts on all of `buffer`, or returns `None` if that is a job for [`crate::load`].
    pub fn start(buffer: &Buffer) -> Option<Self> {
        let (runtime, len) = (Runtime::current().ok()?, buffer.len());
        let place = staged_place(&runtime, buffer, Way::ToHost)?;
        let site = runtime.register(place, len, Use::Direct).ok()?.allocation.site;
        let staged = Staged::fetch(&runtime, site, (place.address, len), false).ok()?;
        staged.flight.mark();
        count(Path::Staged, len);
        Some(Self(staged))
    }

    /// Whether they have come. After a failure, [`crate::load`] may have another way.
    pub fn poll(&self) -> Poll<Result<()>> {
        self.0.flight.poll()
    }

    /// The bytes, once they have.
    pub fn bytes(&self) -> Source<'_> {
        self.0.bounce.source()
    }
}

/// A stretch of a GPU buffer.
#[derive(Clone, Copy)]
struct Part {
    place: Marked,
    site: Site,
    len: usize,
}

/// Bytes on their way to GPU memory. Once it has been dropped, no buffer is written.
#[derive(Default)]
pub struct Upload {
    /// The part that has room for more.
    filling: Option<(Part, Bounce)>,
    flying: VecDeque<(Part, Staged)>,
    /// It last stopped for lack of pinned memory.
    is_full: bool,
    has_failed: bool,
}

impl Upload {
    /// Takes the bytes for `buffer` from `read` until that gives too few, or too many are in flight, and
    /// returns how many. `None` means that this is a job for [`crate::store`]. The buffer stays lent until
    /// [`Upload::poll`] is ready or [`Upload::wait`] has returned.
    pub fn fill(
        &mut self,
        buffer: &Buffer,
        mut read: impl FnMut(Target<'_>) -> usize,
    ) -> Option<usize> {
        let _ = self.reap();
        let runtime = Runtime::current().ok()?;
        let (start, mut done) = (staged_place(&runtime, buffer, Way::ToDevice)?, 0);
        if self.filling.as_ref().is_some_and(|(it, _)| it.place.address + it.len != start.address) {
            self.launch();
        }
        while done < buffer.len() {
            if self.filling.is_none() && self.flying.len() < PARTS_IN_FLIGHT {
                let place = Marked { address: start.address + done, ..start };
                self.filling = begin_part(&runtime, place, PART.min(buffer.len() - done)).ok();
            }
            let Some((part, bounce)) = &mut self.filling else {
                self.is_full = done > 0 || !self.flying.is_empty();
                return self.is_full.then_some(done);
            };
            let room = bounce.target().skip(part.len).take(buffer.len() - done);
            let (wanted, count) = (room.len(), read(room));
            (part.len, done) = (part.len + count, done + count);
            if count < wanted {
                break;
            }
            self.launch();
        }
        Some(done)
    }

    fn launch(&mut self) {
        let Some((part, bounce)) = self.filling.take().filter(|(it, _)| it.len > 0) else { return };
        let Ok(runtime) = Runtime::current() else { return self.has_failed = true };
        let (route, to) = ((part.site, Way::ToDevice), (part.place.address, part.len));
        match Staged::start(&runtime, route, to, bounce) {
            Ok(staged) => {
                staged.flight.mark();
                self.flying.push_back((part, staged));
            }
            Err((_, bounce)) => self.store_otherwise(part, &bounce),
        }
    }

    fn store_otherwise(&mut self, part: Part, bounce: &Bounce) {
        self.has_failed |=
            copy_piece(part.place, Host::From(bounce.source().take(part.len))).is_err();
    }

    fn reap(&mut self) -> Poll<()> {
        self.is_full = false;
        while let Some((_, staged)) = self.flying.front() {
            let result = ready!(staged.flight.poll());
            match (result, self.flying.pop_front()) {
                (Ok(()), Some((part, _))) => count(Path::Staged, part.len),
                (Err(_), Some((part, staged))) => self.store_otherwise(part, &staged.bounce),
                (_, None) => {}
            }
        }
        Poll::Ready(())
    }

    /// Whether it needs another call even if there is nothing more to read.
    pub fn is_busy(&self) -> bool {
        self.is_full || !self.flying.is_empty()
    }

    /// Whether all that it has taken is in place, once that is known. It is then as new.
    pub fn poll(&mut self) -> Poll<bool> {
        self.launch();
        ready!(self.reap());
        Poll::Ready(!std::mem::take(&mut self.has_failed))
    }

    /// Waits until [`Upload::poll`] would be ready.
    pub fn wait(&mut self) {
        self.launch();
        self.flying.iter().rev().for_each(|(_, staged)| _ = staged.flight.wait());
        let _ = self.reap();
    }
}

fn begin_part(runtime: &Runtime, place: Marked, len: usize) -> Result<(Part, Bounce)> {
    let site = runtime.register(place, len, Use::Direct)?.allocation.site;
    Ok((Part { place, site, len: 0 }, runtime.pinned.take(&*runtime.device, site, len, false)?))
}
