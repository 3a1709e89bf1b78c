//! Bytes on their way to GPU memory.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::task::{Poll, ready};

use selvedge_memory::{Buffer, Source, Target};
use selvedge_process::locked;

use super::detour::Detour;
use super::{Landing, PART, Staged, place_of};
use crate::device::{Host, Site, Way};
use crate::pinned::Bounce;
use crate::runtime::{Runtime, Use};
use crate::statistics::{Path, count};
use crate::transfer::{copy_at_once, is_staged};

const PARTS_IN_FLIGHT: usize = 4;

/// A stretch of a GPU buffer, and pinned memory for it.
struct Part {
    /// All that it has room for.
    buffer: Buffer,
    site: Site,
    bounce: Bounce,
    filled: usize,
}

impl Part {
    fn begin(piece: &Buffer) -> Option<Self> {
        let (runtime, place) = (Runtime::current().ok()?, place_of(piece.segments().first()?)?);
        let site = runtime.register(place, piece.len(), Use::Direct).ok()?.allocation.site;
        let bounce = runtime.pinned.take(&*runtime.device, site, piece.len(), false).ok()?;
        // SAFETY: an upload's buffer stays lent until its parts have ended.
        Some(Self { buffer: unsafe { piece.duplicate() }, site, bounce, filled: 0 })
    }

    fn is_followed_by(&self, piece: &Buffer) -> bool {
        let start = |buffer: &Buffer| buffer.segments().first().map(|it| it.address);
        start(&self.buffer).map(|start| start + self.filled) == start(piece)
    }

    fn launch(self) -> Copy {
        let Self { buffer, site, bounce, filled } = self;
        // SAFETY: as in `begin`.
        let buffer = unsafe { buffer.slice(0, filled).duplicate() };
        let (Ok(runtime), Some(place)) =
            (Runtime::current(), buffer.segments().first().and_then(place_of))
        else {
            return Copy::detour(&buffer, bounce.source());
        };
        match Staged::start(&runtime, (site, Way::ToDevice), (place.address, filled), bounce) {
            Ok(staged) => {
                staged.flight.mark();
                Copy::Staged(buffer, staged)
            }
            Err((_, bounce)) => Copy::detour(&buffer, bounce.source()),
        }
    }
}

enum Copy {
    Staged(Buffer, Staged),
    Detour(Detour),
}

impl Copy {
    fn detour(to: &Buffer, from: Source<'_>) -> Self {
        let mut bytes = vec![0; to.len()];
        Target::from(&mut bytes[..]).copy_from(from);
        Self::Detour(Detour::store(to, bytes))
    }
}

/// The copies that have been started, oldest first. Dropping it waits for them.
#[derive(Default)]
struct Copies {
    flying: VecDeque<Copy>,
    ended: usize,
    has_failed: bool,
}

impl Copies {
    /// Has the CPU copy bytes if it can, and otherwise starts a copy.
    fn place(&mut self, to: &Buffer, from: Source<'_>) {
        match copy_at_once(to, Host::From(from)) {
            Some(has_succeeded) => self.has_failed |= !has_succeeded,
            None => self.flying.push_back(match Part::begin(to) {
                Some(part) => {
                    Part { filled: part.bounce.target().copy_from(from), ..part }.launch()
                }
                None => Copy::detour(to, from),
            }),
        }
    }

    fn reap(&mut self) -> Poll<()> {
        while let Some(copy) = self.flying.front_mut() {
            match copy {
                Copy::Staged(to, staged) if ready!(staged.flight.poll()).is_ok() => {
                    count(Path::Staged, to.len())
                }
                Copy::Staged(to, staged) => {
                    *copy = Copy::detour(to, staged.bounce.source());
                    continue;
                }
                Copy::Detour(detour) => self.has_failed |= ready!(detour.poll()).is_none(),
            }
            self.flying.pop_front();
            self.ended += 1;
        }
        Poll::Ready(())
    }
}

/// It never waits, but to be dropped with a copy in flight for which no [`Landing`] lasts.
#[derive(Default)]
pub struct Upload {
    /// The part that has room for more.
    filling: Option<Part>,
    copies: Arc<Mutex<Copies>>,
    /// It last stopped because too many were in flight.
    is_full: bool,
}

impl Upload {
    /// Takes the bytes for a buffer of one `piece` from `read`, until that gives too few or too many are in flight,
    /// and returns how many. The buffer stays lent until [`Upload::poll`] is ready, or a later [`Landing`] is over.
    /// Bytes that need no pinned memory, or can have none, pass through `room`.
    pub fn fill(
        &mut self,
        piece: &Buffer,
        room: &mut Vec<u8>,
        mut read: impl FnMut(Target<'_>) -> usize,
    ) -> usize {
        if self.filling.as_ref().is_some_and(|part| !part.is_followed_by(piece)) {
            self.launch();
        }
        let (copies, mut done) = (&mut *locked(&self.copies), 0);
        let (_, runtime) = (copies.reap(), Runtime::current());
        let is_for_gpu =
            piece.segments().first().and_then(place_of).zip(runtime.ok()).is_some_and(
                |(place, runtime)| is_staged(&runtime, place, piece.len(), Way::ToDevice),
            );
        self.is_full = false;
        while done < piece.len() {
            let next = piece.slice(done, PART);
            if self.filling.is_none() {
                self.is_full = copies.flying.len() >= PARTS_IN_FLIGHT;
                self.filling = (is_for_gpu && !self.is_full).then(|| Part::begin(&next)).flatten();
                self.is_full |= is_for_gpu && self.filling.is_none() && !copies.flying.is_empty();
            }
            let (wanted, count) = match &mut self.filling {
                Some(part) => {
                    let room = part.bounce.target().skip(part.filled).take(piece.len() - done);
                    let count = read(room);
                    part.filled += count;
                    (room.len(), count)
                }
                None if self.is_full => break,
                None => {
                    room.resize(room.len().max(next.len()), 0);
                    let count = read((&mut room[..next.len()]).into());
                    copies.place(&next.slice(0, count), room[..count].into());
                    (next.len(), count)
                }
            };
            done += count;
            if count < wanted {
                break;
            }
            copies.flying.extend(self.filling.take().map(Part::launch));
        }
        done
    }

    fn launch(&mut self) {
        let part = self.filling.take().filter(|part| part.filled > 0);
        locked(&self.copies).flying.extend(part.map(Part::launch));
    }

    /// Whether it needs another call even if there is nothing more to read.
    pub fn is_busy(&self) -> bool {
        self.is_full || !locked(&self.copies).flying.is_empty()
    }

    /// Whether all that it has taken is in place, once that is known. It is then as new.
    pub fn poll(&mut self) -> Poll<bool> {
        self.launch();
        self.is_full = false;
        let mut copies = locked(&self.copies);
        ready!(copies.reap());
        Poll::Ready(!std::mem::take(&mut copies.has_failed))
    }

    /// The copies of all that it has taken, unless they have ended.
    pub fn landing(&mut self) -> Option<Landing> {
        self.launch();
        let mut copies = locked(&self.copies);
        copies.reap().is_pending().then_some(())?;
        let (end, copies) = (copies.ended + copies.flying.len(), self.copies.clone());
        Some(Landing::new(move || {
            let mut copies = locked(&copies);
            copies.reap().is_ready() || copies.ended >= end
        }))
    }
}

/// An [`Upload`] of bytes that are all at hand.
#[derive(Default)]
pub struct Store {
    upload: Upload,
    room: Vec<u8>,
    done: usize,
}

impl Store {
    /// Goes on copying `source` to the start of `buffer`, and says in the end whether it could. Each call is
    /// given the same two.
    pub fn poll(&mut self, buffer: &Buffer, source: Source<'_>) -> Poll<bool> {
        while let Some(piece) = buffer.slice(self.done, source.len() - self.done).segments().first()
        {
            let (part, mut rest) = (buffer.slice(self.done, piece.len), source.skip(self.done));
            let count = self.upload.fill(&part, &mut self.room, |room| {
                let count = room.copy_from(rest);
                rest = rest.skip(count);
                count
            });
            self.done += count;
            if count < piece.len {
                return Poll::Pending;
            }
        }
        self.upload.poll()
    }

    /// See [`Upload::landing`].
    pub fn landing(&mut self) -> Option<Landing> {
        self.upload.landing()
    }
}
