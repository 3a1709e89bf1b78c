//! Reading frames from cells, each of which is checked.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

use selvedge_memory::{Source, Target};
use selvedge_process::clock::settled_nanos;
use selvedge_process::cold_path;

use super::{
    COMPACT, COMPACT_ROOM, HEAD, HEAD_ROOM, LONGEST_RUN, Lane, POOLED, RUN, SPACED, more_cells,
};
use crate::shm::Common;
use crate::shm::hint::Hint;
use crate::shm::placement::{self, Trial};
use crate::shm::ring::{BODY, CELLS};
use crate::{FrameSource, Header};

/// How many cells ahead lines are fetched during a burst.
const READ_AHEAD: u32 = 4;
/// A reader that is behind releases so many cells at once, since its writer is waiting on the line that tells of it.
const RELEASED_TOGETHER: u32 = 8;
/// Stands for a compact head whose header has been copied out in its usual form. No stamp can say so.
const EXPANDED: u32 = u32::MAX;

impl Lane {
    #[inline(always)]
    pub fn is_readable(&self) -> bool {
        self.reader.peek().is_some()
    }

    #[inline(always)]
    pub fn note_longer_turn(&mut self) {
        self.predictor.note_longer_turn();
    }

    /// The first byte of the next cell, which is the kind of a frame that starts there.
    #[inline(always)]
    pub fn upcoming(&self) -> Option<u8> {
        // SAFETY: a published body is readable.
        self.reader.peek().map(|(_, body)| unsafe { body.read_volatile() })
    }

    #[inline(always)]
    pub fn preview(&self) -> Option<Header> {
        match self.reader.peek().filter(|_| !self.hung_up)? {
            (COMPACT, _) => self.open_compact(),
            // SAFETY: the cell has been published.
            (_, body) => Some(unsafe { Self::open_head(body) }.0),
        }
    }

    #[inline(always)]
    pub fn header(&mut self) -> Option<Header> {
        let (sort, body) = self.reader.peek()?;
        let read = self.unreleased();
        if read % 32 == 31 {
            self.reader.release();
        }
        // One ringful a turn, so that a fast writer cannot keep the reader from everything else.
        if read >= CELLS {
            return None;
        }
        // SAFETY: a published body is readable for `BODY` bytes.
        let (header, room) = unsafe { Self::open_head(body) };
        if sort == RUN {
            let piece = self.run(room, header.len);
            self.protocol_violation |= piece.is_none();
            (self.piece, self.more, self.left) = (piece?, more_cells(header.len), 0);
            return Some(header);
        }
        if sort == COMPACT {
            let opened = self.open_compact();
            self.protocol_violation |= opened.is_none();
            let header = opened?;
            (self.piece, self.left) = (self.compact_room().take(header.len as usize), 0);
            return Some(header);
        }
        self.left = header.len as usize;
        self.open_cell(sort ^ HEAD, room).then_some(header)
    }

    /// The kind of frame that the next read in place is to wait for, if it is to.
    #[inline(always)]
    pub fn expect_answer(&mut self, common: &mut Common) -> Option<u8> {
        self.idle_at = self.writer.count();
        if !self.to_claim.is_empty() {
            cold_path();
            self.prepare_cells();
        }
        let kind = self.predictor.expect_answer(self.writer.count())?;
        if self.to_prepare > 0 {
            cold_path();
            self.prepare_piece(common);
        }
        Some(kind)
    }

    /// # Safety
    /// `body` is a published cell's.
    #[inline(always)]
    unsafe fn open_head(body: *const u8) -> (Header, Source<'static>) {
        // SAFETY: the caller's promise.
        unsafe {
            let header = Header::decode(&body.cast::<[u8; Header::LEN]>().read());
            // The compiler may not read it again: the peer could have changed it.
            compiler_fence(SeqCst);
            (header, Source::from_raw(body.add(Header::LEN), HEAD_ROOM))
        }
    }

    /// The header in the next cell, which is a compact head.
    #[inline(always)]
    fn open_compact(&self) -> Option<Header> {
        // SAFETY: a published body is readable for `BODY` bytes.
        let header = Header::decode_compact(&unsafe {
            self.reader.body().cast::<[u8; Header::COMPACT_LEN]>().read()
        });
        // As in `open_head`.
        compiler_fence(SeqCst);
        (HEAD_ROOM + 1..=COMPACT_ROOM).contains(&(header.len as usize)).then_some(header)
    }

    #[inline(always)]
    fn compact_room(&self) -> Source<'static> {
        // SAFETY: it is the rest of a body, in the ring, which outlives the view.
        unsafe { Source::from_raw(self.reader.body().add(Header::COMPACT_LEN), COMPACT_ROOM) }
    }

    /// The bytes that a cell's reference names, and whether they are to be timed.
    #[inline(always)]
    fn pooled(&self, room: Source<'_>) -> Option<(Source<'static>, Option<Trial>)> {
        // SAFETY: the room is aligned, and longer than three words.
        let [offset, rest @ ..] = unsafe { room.as_ptr().cast::<[u32; 3]>().read_volatile() };
        let (trial, len) = Trial::decode(rest);
        Some((self.peer_pool.bytes(offset, len)?, trial))
    }

    /// The `len` bytes of a run's payload, which starts in `room`.
    #[inline(always)]
    fn run(&self, room: Source<'_>, len: u32) -> Option<Source<'static>> {
        let is_sound = len as usize > HEAD_ROOM && self.reader.has_run(more_cells(len));
        // SAFETY: they lie in the ring, which outlives the view.
        is_sound.then(|| unsafe { Source::from_raw(room.as_ptr(), len as usize) })
    }

    /// The peer's turn opens with a run that claims `more` further cells.
    #[inline(always)]
    fn note_opening_run(&mut self, more: u32) {
        let more = more.min(LONGEST_RUN);
        self.reader.prefetch(more);
        self.predictor.note_run_read(more);
        self.next_read = Hint::of_run(self.reader.next_run(more), more);
    }

    /// Makes a cell's payload the current piece. `sort` has been cleared of what was expected.
    #[inline(always)]
    fn open_cell(&mut self, sort: u32, room: Source<'static>) -> bool {
        let piece = match sort {
            0 => Some(room.take(self.left)),
            POOLED => self.pooled(room).and_then(|(piece, trial)| {
                self.trial = trial;
                Some(piece).filter(|piece| piece.len() <= self.left)
            }),
            _ => None,
        };
        let Some(piece) = piece else {
            self.protocol_violation = true;
            return false;
        };
        self.left -= piece.len();
        self.piece = piece;
        if piece.is_empty() {
            self.reader.advance();
        }
        true
    }

    #[inline(always)]
    pub fn read(&mut self, target: Target<'_>) -> usize {
        let count = self.read_piece(target);
        if count == target.len() { count } else { count + self.read_on(target.skip(count)) }
    }

    #[inline(always)]
    fn read_piece(&mut self, target: Target<'_>) -> usize {
        let count = match self.trial {
            Some(trial) if target.len() >= placement::SHORTEST => self.time_copy(trial, target),
            _ => target.copy_from(self.piece),
        };
        self.piece = self.piece.skip(count);
        if count > 0 && self.piece.is_empty() {
            self.reader.skip(1 + std::mem::take(&mut self.more));
        }
        count
    }

    #[cold]
    fn time_copy(&mut self, trial: Trial, target: Target<'_>) -> usize {
        for at in placement::pages(self.piece.len()) {
            target.skip(at).copy_volatile_from(self.piece.skip(at).take(1));
        }
        let start = settled_nanos();
        let count = target.copy_from(self.piece);
        if self.trial.take().is_some() && count >= placement::SHORTEST {
            let took = settled_nanos().wrapping_sub(start);
            self.reader.set_prefers_memory(self.timings.note(trial, count, took));
        }
        count
    }

    #[inline(never)]
    fn read_on(&mut self, target: Target<'_>) -> usize {
        let mut done = 0;
        while done < target.len() {
            let Some((sort, body)) = self.reader.peek() else { break };
            // SAFETY: a published body is readable for `BODY` bytes.
            if !self.open_cell(sort, unsafe { Source::from_raw(body, BODY) }) {
                break;
            }
            let count = self.read_piece(target.skip(done));
            done += count;
            if count == 0 {
                self.protocol_violation = true;
                break;
            } else if count >= 4096 {
                self.reader.release();
            }
        }
        done
    }

    /// How many cells have been passed in this turn.
    #[inline(always)]
    fn unreleased(&self) -> u32 {
        self.reader.count().wrapping_sub(self.drained_at)
    }

    #[inline(always)]
    pub fn finish(&mut self) {
        self.drained_at = self.reader.count();
        self.reader.release();
        if self.peer_may_sleep && self.reader.finds_writer_waiting() {
            self.ring_bell();
        }
    }
}

impl FrameSource for &mut Lane {
    #[inline(always)]
    fn read_in_place(self, mut take: impl FnMut(&Header, Source<'_>) -> bool) -> u32 {
        let mut cell = self.reader.peek();
        if cell.is_none() {
            cell = self.predictor.wait(
                #[inline(always)]
                || {
                    if !self.next_read.is_empty() {
                        cold_path();
                        self.next_read.fetch();
                    }
                    self.reader.peek()
                },
            );
        }
        let Some((mut sort, mut body)) = cell else { return 0 };
        self.next_read.clear();
        // The peer has answered, so we may well be about to answer it.
        let (first, is_answer) =
            (self.reader.count(), self.predictor.written_since(self.writer.count()) > 0);
        if is_answer && self.predictor.is_far {
            self.writer.prefetch_next();
        }
        // SAFETY: a published body is readable.
        self.predictor.note_input(self.writer.count(), first, unsafe { body.read_volatile() });
        if self.predictor.in_burst && sort & POOLED == 0 {
            self.predictor.keep_distance(first);
        }
        // In an exchange the peer has claimed the next cell, and a look would take that back for nothing.
        let (mut frames, is_lone) = (0, is_answer && self.predictor.was_lone());
        let mut expanded;
        // A ringful at most, since none of it is released until the end.
        loop {
            // Reading ahead would otherwise only take lines that the writer needs.
            if self.predictor.is_behind {
                self.reader.prefetch(READ_AHEAD);
            }
            // SAFETY: a published body is readable for `BODY` bytes, and so is the expanded one.
            let (header, room) = unsafe { Lane::open_head(body) };
            let (len, mut more) = (header.len as usize, 0);
            let payload = if sort == HEAD && len <= HEAD_ROOM {
                room.take(len)
            } else if sort == RUN {
                cold_path();
                // Its second line can be on its way while it is matched.
                self.reader.prefetch(1);
                if frames == 0 {
                    // So can another run's, if one may follow.
                    if !is_lone {
                        (2..4).for_each(|ahead| self.reader.prefetch(ahead));
                    }
                    if is_answer {
                        self.note_opening_run(more_cells(header.len));
                    }
                }
                // Runs soon fill the ring, and its writer should not have to wait until it is empty.
                if self.reader.count().wrapping_sub(first) >= CELLS / 3 {
                    self.predictor.is_behind = true;
                    break;
                }
                let Some(run) = self.run(room, header.len) else { break };
                more = more_cells(header.len);
                run
            } else if sort == COMPACT {
                cold_path();
                // Going round again keeps the usual header in its registers.
                let Some(header) = self.open_compact() else { break };
                expanded = [0; BODY];
                expanded[..Header::LEN].copy_from_slice(&header.encode());
                (sort, body) = (EXPANDED, expanded.as_ptr());
                continue;
            } else if sort == EXPANDED {
                cold_path();
                self.compact_room().take(len)
            } else {
                cold_path();
                match self.pooled(room).filter(|_| sort == HEAD | POOLED) {
                    Some((piece, None)) if piece.len() == len => {
                        if !self.predictor.in_burst {
                            // These can be on their way while the frame is matched.
                            Hint::start_of(piece).fetch();
                            self.next_read = Hint::after(piece);
                        } else if self.predictor.is_behind {
                            Hint::after(piece).later(READ_AHEAD - 1).fetch();
                        } else if len < SPACED.end {
                            Hint::start_of(piece).fetch();
                        }
                        piece
                    }
                    _ => break,
                }
            };
            if !take(&header, payload) {
                self.predictor.is_behind = self.predictor.in_burst;
                break;
            }
            self.reader.skip(1 + more);
            frames += 1;
            let Some(next) = (!is_lone).then(|| self.reader.peek()).flatten() else {
                self.predictor.is_behind = false;
                break;
            };
            (sort, body) = next;
        }
        if frames > 0 {
            if !self.predictor.is_behind || self.unreleased() >= RELEASED_TOGETHER {
                self.finish();
            }
            if is_answer {
                self.writer.prefetch_next();
                if !self.next_written.is_empty() {
                    cold_path();
                    self.next_written.claim();
                    self.next_written.clear();
                }
            }
        }
        frames
    }
}
