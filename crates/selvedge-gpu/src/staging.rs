//! Copies between GPU memory and pinned memory, which a lane writes from and reads into.

use std::collections::VecDeque;
use std::io::Result;
use std::task::{Poll, ready};

use selvedge_memory::{Buffer, MAX_SEGMENTS, Segment, Source, Target};

use crate::address::Marked;
use crate::device::{Host, Site, Way};
use crate::pinned::Bounce;
use crate::queue::Flight;
use crate::runtime::{Runtime, Use};
use crate::statistics::{Path, count};
use crate::transfer::{copy_piece, is_staged, load, store};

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

/// A piece's place, if the driver is to copy it this `way`.
fn staged_place(runtime: &Runtime, piece: Segment, way: Way) -> Option<Marked> {
    let place = Marked::decode(piece.address);
    (piece.is_device() && is_staged(runtime, place, piece.len, way)).then_some(place)
}

/// GPU bytes on their way to the host. Once it has been dropped, their buffer is not read.
pub struct Download {
    flights: [Option<Flight>; MAX_SEGMENTS],
    bounce: Bounce,
}

impl Download {
    /// Starts on all of `buffer`, or returns `None` if that is a job for [`crate::load`].
    pub fn start(buffer: &Buffer) -> Option<Self> {
        let runtime = Runtime::current().ok()?;
        let locate = |&piece: &Segment| {
            let place = staged_place(&runtime, piece, Way::ToHost)?;
            Some((place, runtime.register(place, piece.len, Use::Direct).ok()?.allocation.site))
        };
        let places: [_; MAX_SEGMENTS] =
            std::array::from_fn(|index| buffer.segments().get(index).and_then(locate));
        let &(_, site) = places.iter().flatten().next()?;
        let bounce = runtime.pinned.take(&*runtime.device, site, buffer.len(), false).ok()?;
        let (mut download, mut offset) = (Self { flights: Default::default(), bounce }, 0);
        for ((piece, place), flight) in
            buffer.segments().iter().zip(places).zip(&mut download.flights)
        {
            if let Some((place, site)) = place {
                let (queue, to) =
                    (runtime.queue(site, Way::ToHost).ok()?, download.bounce.address());
                // SAFETY: the download keeps the pinned memory until its copies have ended.
                flight
                    .insert(unsafe { queue.start(to + offset, place.address, piece.len) }.ok()?)
                    .mark();
                count(Path::Staged, piece.len);
            } else {
                load(buffer, offset, download.bounce.target().skip(offset).take(piece.len)).ok()?;
            }
            offset += piece.len;
        }
        Some(download)
    }

    /// Whether they have come. After a failure, [`crate::load`] may have another way.
    pub fn poll(&self) -> Poll<Result<()>> {
        for flight in self.flights.iter().flatten() {
            ready!(flight.poll())?;
        }
        Poll::Ready(Ok(()))
    }

    /// The bytes, once they have.
    pub fn bytes(&self) -> Source<'_> {
        self.bounce.source()
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        self.flights.iter().flatten().for_each(|flight| _ = flight.wait());
    }
}

/// An [`Upload`] of bytes that are all at hand.
#[derive(Default)]
pub struct Store {
    upload: Upload,
    done: usize,
    has_failed: bool,
}

impl Store {
    /// Goes on copying `source` to the start of `buffer`, and says in the end whether it could. Each call is
    /// given the same two.
    pub fn poll(&mut self, buffer: &Buffer, source: Source<'_>) -> Poll<bool> {
        while let Some(piece) = buffer.slice(self.done, source.len() - self.done).segments().first()
        {
            let (part, mut rest) = (buffer.slice(self.done, piece.len), source.skip(self.done));
            let read = |room: Target<'_>| {
                let count = room.copy_from(rest);
                rest = rest.skip(count);
                count
            };
            let count = self.upload.fill(&part, read).unwrap_or_else(|| {
                self.has_failed |= store(&part, 0, source.skip(self.done)).is_err();
                piece.len
            });
            self.done += count;
            if count < piece.len {
                return Poll::Pending;
            }
        }
        self.has_failed |= !ready!(self.upload.poll());
        Poll::Ready(!self.has_failed)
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
    /// Takes the bytes for a `buffer` of one piece from `read` until that gives too few, or too many are in flight, and
    /// returns how many. `None` means that this is a job for [`crate::store`]. The buffer stays lent until
    /// [`Upload::poll`] is ready or [`Upload::wait`] has returned.
    pub fn fill(
        &mut self,
        buffer: &Buffer,
        mut read: impl FnMut(Target<'_>) -> usize,
    ) -> Option<usize> {
        let _ = self.reap();
        let runtime = Runtime::current().ok()?;
        let &[piece] = buffer.segments() else { return None };
        let (start, mut done) = (staged_place(&runtime, piece, Way::ToDevice)?, 0);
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
