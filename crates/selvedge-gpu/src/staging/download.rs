//! GPU bytes on their way to the host.

use std::sync::{Arc, Mutex};
use std::task::{Poll, ready};

use selvedge_memory::{Buffer, MAX_SEGMENTS, Segment, Source};
use selvedge_process::locked;

use super::detour::Detour;
use super::{Landing, place_of};
use crate::address::Marked;
use crate::device::{Host, Way};
use crate::pinned::Bounce;
use crate::queue::Flight;
use crate::runtime::{Runtime, Use};
use crate::statistics::{Path, count};
use crate::transfer::{copy_at_once, is_staged};

/// A buffer's pieces on their way to pinned memory. Dropping it waits for them.
struct Flying {
    flights: [Option<Flight>; MAX_SEGMENTS],
    bounce: Bounce,
    /// Every piece has been started.
    is_whole: bool,
}

impl Flying {
    fn start(buffer: &Buffer) -> Option<Self> {
        let runtime = Runtime::current().ok()?;
        let locate = |piece: &Segment| {
            let place = place_of(piece)?;
            let registration = runtime.register(place, piece.len, Use::Direct).ok()?;
            runtime.claims.note_sent(&(place.address..place.address + piece.len));
            Some((place.address, registration.allocation.site))
        };
        let places: [_; MAX_SEGMENTS] =
            std::array::from_fn(|index| buffer.segments().get(index).and_then(locate));
        let &(_, site) = places.iter().flatten().next()?;
        let bounce = runtime.pinned.take(&*runtime.device, site, buffer.len(), false).ok()?;
        let (mut flying, mut offset) =
            (Self { flights: Default::default(), bounce, is_whole: false }, 0);
        let mut pieces = buffer.segments().iter().zip(places).zip(&mut flying.flights);
        flying.is_whole = pieces.all(|((piece, place), flight)| {
            let at = offset;
            offset += piece.len;
            let to = Host::Into(flying.bounce.target().skip(at).take(piece.len));
            copy_at_once(&buffer.slice(at, piece.len), to).unwrap_or_else(|| {
                *flight = place.and_then(|(from, site)| {
                    let queue = runtime.queue(site, Way::ToHost).ok()?;
                    // SAFETY: the result keeps the pinned memory until its copies have ended.
                    unsafe { queue.start(flying.bounce.address() + at, from, piece.len) }.ok()
                });
                flight
                    .as_ref()
                    .map(Flight::mark)
                    .inspect(|()| count(Path::Staged, piece.len))
                    .is_some()
            })
        });
        Some(flying)
    }

    /// Whether all have succeeded, once all have ended.
    fn poll(&self) -> Poll<bool> {
        let mut has_succeeded = self.is_whole;
        for flight in self.flights.iter().flatten() {
            has_succeeded &= ready!(flight.poll()).is_ok();
        }
        Poll::Ready(has_succeeded)
    }
}

impl Drop for Flying {
    fn drop(&mut self) {
        self.flights.iter().flatten().for_each(|flight| _ = flight.wait());
    }
}

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    /// With whether it has landed.
    Flying(Flying, bool),
    Detour(Detour),
    /// The CPU has read them.
    Read,
}

impl Stage {
    fn flying(buffer: &Buffer) -> Option<Self> {
        Some(Self::Flying(Flying::start(buffer)?, false))
    }
}

fn is_for_gpu(buffer: &Buffer) -> bool {
    buffer.segments().iter().filter(|it| it.is_device()).any(|it| {
        let place = Marked::decode(it.address);
        Runtime::current().is_ok_and(|runtime| is_staged(&runtime, place, it.len, Way::ToHost))
    })
}

/// It never waits, but to be dropped or cleared with a copy in flight for which no [`Landing`] lasts.
#[derive(Default)]
pub struct Download {
    stage: Stage,
    read: Vec<u8>,
    /// Where a [`Landing`] takes over the stage.
    heir: Option<Arc<Mutex<Stage>>>,
}

impl Download {
    /// Starts on `buffer` ahead of need, if that is work for the GPU and has not been started.
    pub fn start(&mut self, buffer: &Buffer) {
        if matches!(self.stage, Stage::Idle) && is_for_gpu(buffer) {
            self.stage = Stage::flying(buffer).unwrap_or_default();
        }
    }

    /// Goes on with `buffer`, by whichever way works, and says in the end whether one has.
    pub fn poll(&mut self, buffer: &Buffer) -> Poll<bool> {
        let detour = || Stage::Detour(Detour::load(buffer));
        if let Stage::Idle = self.stage {
            let read = || {
                self.read.resize(buffer.len().max(self.read.len()), 0);
                copy_at_once(buffer, Host::Into((&mut self.read[..buffer.len()]).into()))
            };
            self.stage = match (!is_for_gpu(buffer)).then(read).flatten() {
                Some(true) => Stage::Read,
                Some(false) => return Poll::Ready(false),
                None => Stage::flying(buffer).unwrap_or_else(detour),
            };
        }
        if let Stage::Flying(flying, has_landed @ false) = &mut self.stage {
            *has_landed = ready!(flying.poll());
            if !*has_landed {
                self.stage = detour();
            }
        }
        match &self.stage {
            Stage::Detour(detour) => detour.poll().map(|bytes| bytes.is_some()),
            _ => Poll::Ready(true),
        }
    }

    /// The bytes and perhaps more, once they have come.
    pub fn bytes(&self) -> Option<Source<'_>> {
        match &self.stage {
            Stage::Flying(flying, true) => Some(flying.bounce.source()),
            Stage::Read => Some(self.read[..].into()),
            Stage::Detour(detour) => match detour.poll() {
                Poll::Ready(bytes) => bytes.map(Source::from),
                Poll::Pending => None,
            },
            Stage::Idle | Stage::Flying(_, false) => None,
        }
    }

    /// The copies that read its buffer now, if any do.
    pub fn landing(&mut self) -> Option<Landing> {
        let mut heir = || self.heir.get_or_insert_default().clone();
        match &self.stage {
            Stage::Flying(flying, false) if flying.poll().is_pending() => {
                let (flights, heir) = (flying.flights.clone(), heir());
                Some(Landing::new(move || {
                    let _kept = &heir;
                    flights.iter().flatten().all(|flight| flight.poll().is_ready())
                }))
            }
            Stage::Detour(detour) if detour.poll().is_pending() => {
                let (has_ended, heir) = (detour.watch(), heir());
                Some(Landing::new(move || {
                    let _kept = &heir;
                    has_ended()
                }))
            }
            _ => None,
        }
    }

    /// Makes it ready for another buffer.
    pub fn clear(&mut self) {
        let stage = std::mem::take(&mut self.stage);
        if let Some(heir) = self.heir.take() {
            *locked(&heir) = stage;
        }
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        self.clear();
    }
}
