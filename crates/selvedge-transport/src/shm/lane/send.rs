//! Cutting frames into cells and pool pieces, and telling the reader.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use rustix::net::SendFlags;
use selvedge_memory::{Source, Target, has_fast_strings};
use selvedge_process::clock::{rough_nanos, settled_nanos};

use super::{COMPACT, COMPACT_ROOM, HEAD, HEAD_ROOM, LONGEST_RUN, Lane, POOLED, RUN, SPACED};
use crate::Header;
use crate::shm::Common;
use crate::shm::hint::{Hint, LONGEST_HINTED};
use crate::shm::placement::{self, Placement, Trial};
use crate::shm::pool::{self, Shortage};
use crate::shm::ring::{BODY, CELLS, LINE};

/// A reader that is waiting starts sooner on a long frame that comes in pieces, down to this size.
/// Smaller pieces cost more than both cores' copying at once saves.
const SHORTEST_PIECE: usize = 4096;
/// How many frames ahead lines are claimed during a burst.
const WRITE_AHEAD: u32 = 8;
/// The reader's distance is measured once in so many cells of a burst.
const SAMPLED: u32 = 512;
const ROOM_PATIENCE_NS: u64 = 25_000;

impl Lane {
    #[inline(always)]
    pub fn start(
        &mut self,
        common: &mut Common,
        header: &Header,
        payload: &[Source<'_>],
    ) -> Option<usize> {
        if header.len as usize > HEAD_ROOM {
            if let &[source] = payload
                && self.start_whole(common, header, source)
            {
                return Some(source.len());
            }
            return self.start_long(common, *header, payload);
        }
        let sent = self.start_short(
            header,
            #[inline(always)]
            |room| _ = room.gather(payload),
        );
        self.blocked = !sent;
        sent.then_some(header.len as usize)
    }

    /// Sends a frame that fits one cell, whose payload `fill` writes.
    #[inline(always)]
    pub fn start_short(&mut self, header: &Header, fill: impl FnOnce(Target<'_>)) -> bool {
        let Some(body) = self.writer.reserve() else { return false };
        // SAFETY: a reserved body is ours for `BODY` bytes.
        unsafe {
            body.cast::<[u8; Header::LEN]>().write(header.encode());
            fill(Target::from_raw(body.add(Header::LEN), HEAD_ROOM));
        }
        self.writer.publish(HEAD);
        self.follow_cells(1);
        true
    }

    /// Sends a frame that is too long for one cell, if all of it can go at once.
    #[inline(always)]
    pub fn start_whole(
        &mut self,
        common: &mut Common,
        header: &Header,
        source: Source<'_>,
    ) -> bool {
        self.start_compact(header, source)
            || self.start_run::<1>(header, source)
            || self.start_longer(common, *header, source)
    }

    #[inline(always)]
    fn start_compact(&mut self, header: &Header, source: Source<'_>) -> bool {
        let fits = (HEAD_ROOM + 1..=COMPACT_ROOM).contains(&source.len());
        let Some(head) = fits.then(|| header.encode_compact()).flatten() else { return false };
        let Some(body) = self.writer.reserve() else { return false };
        // SAFETY: a reserved body is ours for `BODY` bytes.
        unsafe {
            body.cast::<[u8; Header::COMPACT_LEN]>().write(head);
            Target::from_raw(body.add(Header::COMPACT_LEN), source.len()).copy_short(source);
        }
        self.writer.publish(COMPACT);
        self.blocked = false;
        self.follow_cells(1);
        true
    }

    /// Comes after a frame of so many `cells` has been published. Each branch ends in its only call, which leaves
    /// the usual one more registers.
    #[inline(always)]
    fn follow_cells(&mut self, cells: u32) {
        let count = self.writer.count();
        match self.predictor.written_beyond_few(count.wrapping_sub(cells - 1)) {
            Some(sent) if self.distance.is_far() || count % SAMPLED < cells => {
                self.claim_cells(sent, cells)
            }
            None if cells > 1 => self.open_turn(cells - 1),
            _ => self.notify(),
        }
    }

    /// Comes after a run of `more` further cells that is no part of a burst.
    #[inline(always)]
    fn open_turn(&mut self, more: u32) {
        self.predictor.note_run_written(more);
        self.next_written = Hint::of_run(self.writer.next_run(more), more);
        self.notify();
    }

    #[inline(never)]
    fn start_longer(&mut self, common: &mut Common, header: Header, source: Source<'_>) -> bool {
        if SPACED.contains(&source.len())
            && self.predictor.is_writing_burst(self.writer.count())
            && has_fast_strings()
        {
            return self.start_spaced(common, header, source);
        }
        self.start_run::<LONGEST_RUN>(&header, source)
            || self.start_piece::<false, 0>(common, &header, [], source)
    }

    #[inline(never)]
    fn start_spaced(&mut self, common: &mut Common, header: Header, source: Source<'_>) -> bool {
        self.start_piece::<true, 0>(common, &header, [], source)
    }

    /// A short body is declined, since it has better ways once it is joined to its lead.
    #[inline(always)]
    pub fn start_behind(
        &mut self,
        common: &mut Common,
        header: &Header,
        lead: [u64; 3],
        body: Source<'_>,
    ) -> bool {
        body.len() >= placement::SHORTEST
            && self.start_piece::<false, 3>(common, header, lead, body)
    }

    /// Sends a frame as a run, if that takes `MORE` cells after its head.
    #[inline(always)]
    fn start_run<const MORE: u32>(&mut self, header: &Header, source: Source<'_>) -> bool {
        let start_of = |ahead: u32| HEAD_ROOM + (LINE * (ahead - 1)) as usize;
        if !(start_of(MORE) + 1..=start_of(MORE + 1)).contains(&source.len()) {
            return false;
        }
        let Some(body) = self.writer.reserve_run(MORE) else { return false };
        for ahead in 1..=MORE {
            match source.skip(start_of(ahead)).first() {
                Some(bytes) if self.writer.may_cover(ahead, bytes) => {}
                Some(_) => return false,
                None => self.writer.spoil_stamp(ahead),
            }
        }
        // The head comes last, so that the reader cannot take back its line while the others are on their way.
        // SAFETY: the run is ours, and is long enough.
        unsafe {
            Target::from_raw(body.add(Header::LEN), source.len()).copy_short(source);
            body.cast::<[u8; Header::LEN]>().write(header.encode());
        }
        self.writer.publish_run(RUN, MORE);
        self.blocked = false;
        self.follow_cells(1 + MORE);
        true
    }

    /// Sends a frame whose payload is one piece of the pool, if there is room and it is no trial. Any `lead` ends a
    /// line, so that `source` starts one.
    #[inline(always)]
    fn start_piece<const IS_SPACED: bool, const WORDS: usize>(
        &mut self,
        common: &mut Common,
        header: &Header,
        lead: [u64; WORDS],
        source: Source<'_>,
    ) -> bool {
        let front = size_of_val(&lead).next_multiple_of(LINE as usize);
        let (gap, len) = (front - size_of_val(&lead), front + source.len());
        let Placement { in_memory, is_trial } = self.placement_of(len);
        if len > pool::LONGEST || is_trial {
            return false;
        }
        let Some(body) = self.writer.reserve() else { return false };
        let room = if IS_SPACED { len + pool::OVERSHOOT + LINE as usize } else { len };
        let Ok((offset, target)) = self.allocate(common, room) else { return false };
        target.skip(gap).put_words(lead);
        match IS_SPACED {
            true => target.skip(front).string_from(source),
            false => copy(target.skip(front), source, in_memory),
        };
        // SAFETY: a reserved body is ours for `BODY` bytes.
        unsafe {
            body.cast::<[u8; Header::LEN]>().write(header.encode());
            body.add(Header::LEN)
                .cast::<[u32; 2]>()
                .write([offset + gap as u32, (len - gap) as u32]);
        }
        self.writer.publish(HEAD | POOLED);
        if room <= LONGEST_HINTED {
            self.next_written = Hint::after(target.as_source());
            self.prefetch_pieces();
        } else if !IS_SPACED && target.suits_strings() && !in_memory {
            self.to_prepare = len as u32;
        }
        self.pieces = self.pieces.wrapping_add((len >= placement::SHORTEST).into());
        (self.epoch, self.blocked) = (common.epoch, false);
        self.notify();
        true
    }

    #[inline(always)]
    fn allocate<'a>(
        &mut self,
        common: &'a mut Common,
        want: usize,
    ) -> Result<(u32, Target<'a>), Shortage> {
        let is_in_burst = self.predictor.is_writing_burst(self.writer.count());
        self.leases.allocate(&mut common.pool, &mut self.writer, want, is_in_burst)
    }

    /// Uses the wait for an answer to make ready for another piece like the last.
    #[inline(never)]
    pub(super) fn prepare_piece(&mut self, common: &mut Common) {
        let len = std::mem::take(&mut self.to_prepare) as usize;
        if !self.predictor.is_writing_burst(self.writer.count()) {
            self.leases.prepare(&mut common.pool, &mut self.writer, len);
        }
    }

    /// In a burst to a far core, each frame would wait for its cell's line in turn. This takes several at once, after
    /// one that was `written` as so many cells, and then tells the reader.
    #[inline(never)]
    fn claim_cells(&mut self, sent: u32, written: u32) {
        if self.writer.count() % SAMPLED < written {
            self.sample_distance();
        }
        if self.distance.is_far() {
            // A cell that is still unread is best left with the reader.
            if written == 1 && self.writer.had_room(2 * WRITE_AHEAD + 1) {
                self.writer.prefetch(2 * WRITE_AHEAD);
            }
            if (sent + written - 1) % WRITE_AHEAD < written {
                self.writer.claim(0..WRITE_AHEAD);
                // The reader polls the first, and fetches its neighbour with it.
                self.to_claim = 2..self.writer.count().wrapping_sub(self.idle_at).min(CELLS);
            }
        }
        self.notify();
    }

    #[cold]
    fn sample_distance(&mut self) {
        let (word, last) = self.writer.consumed();
        self.distance.sample(word, last);
        self.writer.look();
    }

    /// Uses the wait for an answer to a burst, a little at a time, to claim the cells of another.
    #[inline(never)]
    pub(super) fn prepare_cells(&mut self) {
        let ahead =
            self.to_claim.start..self.to_claim.end.min(self.to_claim.start + 2 * WRITE_AHEAD);
        if self.writer.has_room(ahead.end) {
            self.to_claim.start = ahead.end;
            self.writer.claim(ahead);
        }
    }

    /// The same for a burst of short pieces. These get only hints: storing to so many lines is slower.
    #[inline(always)]
    fn prefetch_pieces(&self) {
        let prefetch = |ahead| {
            self.writer.prefetch(ahead);
            self.next_written.later(ahead).claim();
        };
        match self.predictor.written_beyond_few(self.writer.count()) {
            None => {}
            Some(0) => (0..=WRITE_AHEAD).for_each(prefetch),
            Some(_) => {
                prefetch(WRITE_AHEAD);
                // A reader that has caught up will have taken some of them back.
                prefetch(1);
            }
        }
    }

    pub fn has_room(&mut self, common: &mut Common, len: usize) -> bool {
        self.leases.reclaim(&mut common.pool, &mut self.writer);
        self.leases.could_hold(&common.pool, len)
            && self.writer.has_room(len.div_ceil(pool::LONGEST) as u32 + 1)
    }

    #[cold]
    pub fn await_room(&mut self) -> bool {
        let start = rough_nanos();
        while !self.writer.look() {
            if rough_nanos().wrapping_sub(start) > ROOM_PATIENCE_NS {
                return false;
            }
            // Each look takes the line from the reader, who must get it back to release more.
            (0..8).for_each(|_| std::hint::spin_loop());
        }
        true
    }

    #[inline(never)]
    fn start_long(
        &mut self,
        common: &mut Common,
        header: Header,
        payload: &[Source<'_>],
    ) -> Option<usize> {
        let before = self.writer.count();
        let taken = self.write(common, Some(&header), payload);
        (self.writer.count() != before).then_some(taken)
    }

    #[inline(always)]
    fn placement_of(&self, len: usize) -> Placement {
        match len {
            ..placement::SHORTEST => Placement::default(),
            _ => Placement::of(self.pieces, self.writer.reader_prefers_memory()),
        }
    }

    #[inline(never)]
    pub fn write(
        &mut self,
        common: &mut Common,
        mut header: Option<&Header>,
        payload: &[Source<'_>],
    ) -> usize {
        let len: usize = payload.iter().map(|source| source.len()).sum();
        // In a burst the reader has work already.
        let alone =
            std::mem::replace(&mut self.epoch, common.epoch) != common.epoch && header.is_some();
        let small = if alone { len.div_ceil(4).next_multiple_of(SHORTEST_PIECE) } else { len };
        let mut done = 0;
        while done < len {
            let Some(body) = self.writer.reserve() else { break };
            let (mut sort, skip) = if header.is_some() { (HEAD, Header::LEN) } else { (0, 0) };
            // SAFETY: a reserved body is ours for `BODY` bytes.
            let room = unsafe { Target::from_raw(body, BODY) };
            let left = len - done;
            let placement = self.placement_of(left);
            let piece =
                if placement.in_memory || placement.is_trial { left } else { small.min(left) };
            let lease = match left {
                ..=HEAD_ROOM => Err(Shortage::Pool),
                _ => self.allocate(common, piece),
            };
            match lease {
                Ok((offset, target)) => {
                    let (start, in_memory) =
                        (placement.is_trial.then(|| begin_trial(target)), placement.in_memory);
                    let count = gather_from(target, payload, done, in_memory);
                    let trial = start.map(|start| {
                        let took = drained_nanos().wrapping_sub(start).try_into();
                        Trial { in_memory, nanoseconds: took.unwrap_or(u32::MAX) }
                    });
                    self.pieces = self.pieces.wrapping_add((left >= placement::SHORTEST).into());
                    let [len, took] = Trial::encode(trial, count as u32);
                    let reference = [offset, len, took].map(u32::to_ne_bytes);
                    room.skip(skip).copy_from(reference.as_flattened().into());
                    done += count;
                    sort |= POOLED;
                }
                Err(Shortage::Pool) => done += gather_from(room.skip(skip), payload, done, false),
                Err(Shortage::Lane) => break,
            }
            if let Some(header) = header.take() {
                room.copy_from(header.encode()[..].into());
            }
            self.writer.publish(sort);
        }
        self.blocked = done < len;
        if done > 0 {
            self.notify();
        }
        done
    }

    /// Publishes any cell at all, as a faulty peer might.
    #[cfg(feature = "fuzzing")]
    pub(in crate::shm) fn forge_cell(&mut self, sort: u32, bytes: &[u8]) {
        let Some(body) = self.writer.reserve() else { return };
        // SAFETY: a reserved body is ours for `BODY` bytes.
        unsafe { Target::from_raw(body, BODY) }.copy_from(bytes.into());
        self.writer.publish(sort);
    }

    #[inline(always)]
    fn notify(&mut self) {
        if self.writer.finds_parked(self.peer_may_sleep) {
            self.ring_bell();
        }
    }

    #[cold]
    pub(super) fn ring_bell(&self) {
        if self.peer_pool.doorbell().ring(self.bell) {
            let _ =
                rustix::net::send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}

/// Copies into `target` what follows the first `skip` bytes of `sources`.
#[inline]
fn gather_from(target: Target<'_>, sources: &[Source<'_>], mut skip: usize, stream: bool) -> usize {
    let mut done = 0;
    for source in sources {
        done += copy(target.skip(done), source.skip(skip), stream);
        skip = skip.saturating_sub(source.len());
    }
    done
}

#[inline(always)]
fn copy(target: Target<'_>, source: Source<'_>, stream: bool) -> usize {
    if stream && !source.is_empty() {
        target.stream_from(source)
    } else {
        target.overwrite_from(source)
    }
}

#[cold]
fn begin_trial(piece: Target<'_>) -> u64 {
    for at in placement::pages(piece.len()) {
        piece.skip(at).copy_volatile_from([0][..].into());
    }
    drained_nanos()
}

/// The time, once every earlier store has been made.
fn drained_nanos() -> u64 {
    fence(SeqCst);
    settled_nanos()
}
