//! GPU bytes on their way to the host.

use std::sync::{Arc, Mutex};
use std::task::{Poll, ready};

use selvedge_memory::{Buffer, MAX_SEGMENTS, Segment, Source};
use selvedge_process::locked;

use super::Landing;
use super::detour::Detour;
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
            let place = piece.is_device().then(|| Marked::decode(piece.address))?;
            let registration =
                place.policy.may_stage().then(|| runtime.register(place, piece.len, Use::Direct));
            Some((place.address, registration?.ok()?.allocation.site))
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
    Flying(Flying),
    Landed(Flying),
    Detour(Detour),
    /// The CPU has read them.
    Read,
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
        let is_for_gpu = |it: &Segment| {
            let place = Marked::decode(it.address);
            it.is_device()
                && Runtime::current()
                    .is_ok_and(|runtime| is_staged(&runtime, place, it.len, Way::ToHost))
        };
        if matches!(self.stage, Stage::Idle) && buffer.segments().iter().any(is_for_gpu) {
            self.stage = Flying::start(buffer).map_or(Stage::Idle, Stage::Flying);
        }
    }

    /// Goes on with `buffer`, by whichever way works, and says in the end whether one has.
    pub fn poll(&mut self, buffer: &Buffer) -> Poll<bool> {
        self.start(buffer);
        if let Stage::Idle = self.stage {
            self.read.resize(buffer.len().max(self.read.len()), 0);
            self.stage =
                match copy_at_once(buffer, Host::Into((&mut self.read[..buffer.len()]).into())) {
                    Some(true) => Stage::Read,
                    Some(false) => return Poll::Ready(false),
                    None => Flying::start(buffer)
                        .map_or_else(|| Stage::Detour(Detour::load(buffer)), Stage::Flying),
                };
        }
        if let Stage::Flying(flying) = &self.stage {
            self.stage = match (ready!(flying.poll()), std::mem::take(&mut self.stage)) {
                (true, Stage::Flying(flying)) => Stage::Landed(flying),
                _ => Stage::Detour(Detour::load(buffer)),
            };
        }
        match &self.stage {
            Stage::Detour(detour) => detour.poll().map(|bytes| bytes.is_some()),
            _ => Poll::Ready(true),
        }
    }

    /// The bytes and perhaps more, once they have come.
    pub fn bytes(&self) -> Option<Source<'_>> {
        match &self.stage {
            Stage::Landed(flying) => Some(flying.bounce.source()),
            Stage::Read => Some(self.read[..].into()),
            Stage::Detour(detour) => match detour.poll() {
                Poll::Ready(bytes) => bytes.map(Source::from),
                Poll::Pending => None,
            },
            Stage::Idle | Stage::Flying(_) => None,
        }
    }

    /// The copies that read its buffer now, if any do.
    pub fn landing(&mut self) -> Option<Landing> {
        let mut heir = || self.heir.get_or_insert_default().clone();
        match &self.stage {
            Stage::Flying(flying) if flying.poll().is_pending() => {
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
