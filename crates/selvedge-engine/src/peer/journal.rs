//! The frames that have been sent to another host, kept until the peer has acknowledged them.
//!
//! Short frames are copied, end to end in their wire form. A long one stays in the buffer that it came
//! from for as long as that is ours, which is usually until it has been acknowledged.

use std::collections::VecDeque;
use std::task::Poll;

use foldhash::HashMap;
use selvedge_gpu::Landing;
use selvedge_memory::Target;
use selvedge_protocol::frame::{Header, kind};
use selvedge_transport::{Lanes, Mark};

use super::bet::Bet;
use super::frame::Lender;
use super::{Body, Buffers, End, OnSent, OutboundFrame, PeerId};
use crate::Result;
use crate::bytes::{BufferPool, Bytes};
use crate::staging::Staged;

/// A payload of this size or more is kept by itself.
pub(super) const LONG: usize = 16 << 10;
/// The sizes of runs: the first is for frames that would fit in it four times, unless the peer is busy.
const RUNS: (usize, usize) = (4 << 10, 32 << 10);
/// The same for a peer's first frame and its next few, since many peers never carry more.
const FIRST_RUNS: (usize, usize) = (64, 512);
/// An acknowledgement is asked for after this many frames, or bytes.
const ASK_FRAMES: u32 = 1024;
const ASK_BYTES: usize = 256 << 10;
/// The same while long frames are being copied, so that no send waits for the answer.
const ASK_BYTES_OF_COPIES: usize = 1 << 20;
/// A short message acknowledges the peer's frames once in this many bytes. Its reader then takes a slower path.
const ACKING_BYTES: u32 = 8 << 10;
/// No more messages than this are not yet a stream.
pub(super) const FEW: usize = 4;
/// Below this size, lending a buffer and copying it later costs noticeably more than copying it at once.
const COPIED_AT_ONCE: usize = 96 << 10;
/// With copies of this many bytes kept, a sender looks for the last answers as it asks again, since its program
/// may never poll.
const MANY_COPIED: usize = 768 << 10;
/// With copies of this many bytes kept, it takes no more. Credit keeps an honest peer below it.
const MOST_COPIED: usize = 24 << 20;
/// The room that [`Lanes::start_short`] gives a frame.
const SHORT: usize = Header::LEN + 32;

/// Whether the wrapping count `count` has got to `target`.
#[inline(always)]
pub(crate) fn has_reached(count: u32, target: u32) -> bool {
    count.wrapping_sub(target) as i32 >= 0
}

enum Kept {
    /// Frames in their wire form, and how many bytes they are.
    Run(Box<[u8]>, usize),
    /// A frame, and the copy of its body that is being made.
    Long(Header, Bytes, Body, Staged),
}

/// A message that completes once it has left this host, and its buffer is free.
#[derive(Clone, Copy)]
pub(super) struct Leaving {
    pub token: u32,
    /// The count of frames that it ends.
    pub end: u32,
    /// The transport's mark behind it, or `None` once that has been passed.
    pub mark: Option<Mark>,
}

#[derive(Default)]
pub(super) struct Journal {
    /// The run that is being filled, and how much of it is.
    run: Box<[u8]>,
    filled: usize,
    /// Counts of frames: those sent, those that had been when we last asked, and those acknowledged.
    pub sent: u32,
    asked: u32,
    acknowledged: u32,
    /// False if the stream cannot resume, so that nothing is kept.
    pub keeps: bool,
    /// What came before the run, each with the count of frames that it ends.
    older: VecDeque<(u32, Kept)>,
    /// The count of frames before all that is kept.
    first: u32,
    copied: usize,
    /// Bytes sent since we last asked, and how many make us ask.
    unasked: usize,
    ask_bytes: usize,
    /// Bytes of short messages since the last that acknowledged the peer's frames, and how many of those there were.
    acking: (u32, u32),
    pub bet: Bet,
    /// By request, how many frames may be sent again from its buffer, and the count that the last ends.
    loans: HashMap<u32, (u32, u32)>,
    pub leaving: VecDeque<Leaving>,
    /// The peer has asked for an acknowledgement, which goes when this many more rounds have passed.
    pub ack_in: Option<u8>,
    /// It has asked with the frame that this count ends, which may not have been read whole.
    pub asking_frame: Option<u32>,
    pub owes_ask: bool,
    /// `sent`, as the last round of progress found it.
    pub seen: u32,
    /// The same for the last [`Journal::trim`].
    trimmed_at: u32,
    /// The number of the lane, as each end counts them.
    pub lane: u32,
    pub peer_lane: u32,
    /// Breaks since a lane last showed that it works.
    pub breaks: u8,
    /// Whether its peer is listed among those that are unsettled, and those that keep frames.
    pub is_unsettled: bool,
    pub is_timed: bool,
}

impl Journal {
    pub fn new(keeps: bool) -> Box<Self> {
        Box::new(Self { keeps, ask_bytes: ASK_BYTES, ..Self::default() })
    }

    pub fn is_empty(&self) -> bool {
        self.filled == 0 && self.older.is_empty()
    }

    pub fn has_unasked_frames(&self) -> bool {
        self.asked != self.sent && !self.is_empty()
    }

    /// The header that goes on the wire for the next frame, of this [`weight`], which may ask for an acknowledgement.
    #[inline]
    pub fn asking(&self, header: &Header, weight: usize) -> Header {
        let asks = self.sent.wrapping_sub(self.asked) >= ASK_FRAMES
            || self.unasked + weight >= self.ask_bytes;
        Header { kind: header.kind | (u8::from(asks) * kind::ASKING), ..*header }
    }

    /// Counts a short message, and says whether it is to tell the peer that we have `read` so many frames.
    #[inline]
    pub fn acks_in_passing(&mut self, len: usize, read: u32) -> bool {
        let (bytes, told) = (self.acking.0.saturating_add(len as u32), self.acking.1);
        let acks = bytes >= ACKING_BYTES && read != told;
        self.acking = if acks { (0, read) } else { (bytes, told) };
        acks
    }

    /// Counts a message that is lent, and says whether it asks for an acknowledgement in any case.
    pub fn asks_alone(&mut self, len: usize) -> bool {
        self.bet.place(len, self.leaving.len() >= FEW)
    }

    /// Whether a long message will have to be copied in order to complete, as the last one was.
    pub fn expects_copy(&self, len: usize) -> bool {
        self.ask_bytes == ASK_BYTES_OF_COPIES && self.leaving.len() < FEW && len < COPIED_AT_ONCE
    }

    /// Whether an acknowledgement has been asked for, and has not come.
    pub fn awaits_ack(&self) -> bool {
        self.asked != self.acknowledged
    }

    /// Whether acknowledgements may be lying unread, and it is time to look.
    #[inline]
    pub fn is_overdue(&self, sent_kind: u8) -> bool {
        self.copied >= MANY_COPIED && sent_kind & kind::ASKING != 0
    }

    /// Whether `ACK` or `ASK` is due.
    #[inline]
    pub fn is_ack_due(&self) -> bool {
        self.ack_in == Some(0) || self.owes_ask
    }

    pub fn note_asked(&mut self) {
        (self.asked, self.unasked, self.owes_ask) = (self.sent, 0, false);
    }

    /// [`Lanes::start_short`], for a frame that is built where it is to be kept. `IS_AWAITED` is as for
    /// [`Lanes::start_frame`]. It gives where the frame ends.
    #[inline(always)]
    pub fn start_short<const IS_AWAITED: bool>(
        &mut self,
        (network, id): (&mut impl Lanes, PeerId),
        header: &Header,
        fill: impl FnOnce(Target<'_>),
    ) -> Option<End> {
        let len = Header::LEN + header.len as usize;
        // No run is that long, and the sum is then known not to overflow.
        let start = self.filled as u32 as usize;
        let mut spare;
        let room = match self.run.get_mut(start..start + SHORT) {
            Some(room) if self.sent.wrapping_sub(self.asked) < ASK_FRAMES => room,
            _ if self.keeps => return None,
            _ => {
                spare = [0; SHORT];
                &mut spare
            }
        };
        room[..Header::LEN].copy_from_slice(&header.encode());
        fill(Target::from(&mut room[Header::LEN..]));
        let frame = Target::from(&mut room[..]).as_source().take(len);
        let mark = network.start_frame(id, frame, IS_AWAITED)?;
        if self.keeps {
            (self.filled, self.sent) = (self.filled + len, self.sent.wrapping_add(1));
        }
        Some((self.sent, mark))
    }

    /// Whether it may keep another frame. If that is short, it also makes room for `len` bytes of payload.
    #[inline]
    pub fn admits(&mut self, len: usize, pool: &mut BufferPool) -> bool {
        let needed = Header::LEN + len;
        if len < LONG && self.run.len() - self.filled >= needed {
            return true;
        }
        let is_first = len < LONG && self.sent == 0;
        let has_memory = is_first
            || self.older.try_reserve(2).is_ok()
                && (len < LONG || self.loans.try_reserve(1).is_ok());
        if self.copied >= MOST_COPIED || !has_memory {
            return false;
        }
        self.close_run(pool);
        if len < LONG {
            let least = match self.sent.wrapping_sub(self.trimmed_at) {
                _ if self.sent < 8 => FIRST_RUNS.1,
                ..ASK_FRAMES => RUNS.0,
                _ => RUNS.1,
            };
            let fitting = |least| {
                [least, RUNS.0].into_iter().find(|&size| 4 * needed <= size).unwrap_or(RUNS.1)
            };
            // Short of memory, a peer still gets one small run, without which it could not even answer.
            let (size, small) = match is_first && needed <= FIRST_RUNS.0 {
                true => (FIRST_RUNS.0, FIRST_RUNS.0),
                false => (fitting(least), fitting(least.min(RUNS.0))),
            };
            let scrap = if self.older.is_empty() && small <= RUNS.0 { small } else { 0 };
            self.run = pool.take_memory(size).unwrap_or_else(|_| vec![0; scrap].into());
        }
        len >= LONG || !self.run.is_empty()
    }

    fn close_run(&mut self, pool: &mut BufferPool) {
        let (run, filled) = (std::mem::take(&mut self.run), std::mem::take(&mut self.filled));
        if filled > 0 {
            self.copied += run.len();
            self.older.push_back((self.sent, Kept::Run(run, filled)));
        } else if !run.is_empty() {
            pool.keep(run);
        }
    }

    /// Where the payload of the next short frame is kept.
    #[inline]
    pub fn room(&mut self, len: usize) -> Target<'_> {
        Target::from(&mut self.run[self.filled + Header::LEN..][..len])
    }

    /// Keeps a short frame, whose payload has been put in [`Journal::room`].
    #[inline]
    pub fn keep_short(&mut self, header: &Header) {
        self.run[self.filled..][..Header::LEN].copy_from_slice(&header.encode());
        self.filled += Header::LEN + header.len as usize;
        (self.sent, self.unasked) = (self.sent.wrapping_add(1), self.unasked + header.len as usize);
    }

    /// Keeps a long frame: a copy of its start, and whatever is lent of the rest.
    pub fn keep_long(&mut self, header: Header, lead: Bytes, body: Body) {
        (self.sent, self.unasked) =
            (self.sent.wrapping_add(1), self.unasked + weight(&header, &body));
        self.copied += lead.len();
        if let Lender::Request(token) = body.lender {
            let loans = self.loans.entry(token).or_default();
            *loans = (loans.0 + 1, self.sent);
        }
        self.older.push_back((self.sent, Kept::Long(header, lead, body, Staged::default())));
    }

    #[inline(always)]
    pub fn has_loans(&self) -> bool {
        !self.loans.is_empty()
    }

    /// The count that ends the last frame which the request `token` has lent, if any is still needed.
    #[inline]
    pub fn last_loan(&self, token: u32) -> Option<u32> {
        self.loans.get(&token).map(|&(_, end)| end)
    }

    /// One frame no longer needs the request's buffer.
    pub fn repay(&mut self, token: u32) {
        match self.loans.get_mut(&token) {
            Some((count @ 2.., _)) => *count -= 1,
            _ => _ = self.loans.remove(&token),
        }
    }

    /// Whether the peer has the first `count` frames.
    pub fn is_acknowledged(&self, count: u32) -> bool {
        self.keeps && has_reached(self.acknowledged, count)
    }

    /// Lets go of the first `count` frames. False if there have not been so many.
    pub fn acknowledge(&mut self, count: u32, pool: &mut BufferPool) -> bool {
        if !has_reached(self.sent, count) || has_reached(self.acknowledged, count) {
            return has_reached(self.sent, count);
        }
        (self.acknowledged, self.breaks) = (count, 0);
        if count == self.sent && self.older.is_empty() {
            (self.first, self.filled) = (count, 0);
        }
        if count == self.sent {
            self.close_run(pool);
        }
        while self.older.front().is_some_and(|&(end, _)| has_reached(count, end))
            && let Some((end, kept)) = self.older.pop_front()
        {
            self.first = end;
            match kept {
                Kept::Run(run, _) => {
                    self.copied -= run.len();
                    pool.keep(run);
                }
                Kept::Long(header, lead, body, _) => {
                    if !has_reached(self.asked, end) {
                        self.unasked = self.unasked.saturating_sub(weight(&header, &body));
                    }
                    self.copied -= lead.len();
                    pool.give(lead);
                    if let Lender::Request(token) = body.lender {
                        self.ask_bytes = ASK_BYTES;
                        self.repay(token);
                    }
                }
            }
        }
        if has_reached(count, self.asked) {
            self.asked = count;
        }
        if self.loans.is_empty() {
            self.unasked = self.unasked.min(self.copied + self.filled);
        }
        true
    }

    /// Gives back the memory of its lists, if it keeps nothing and has sent nothing since this was last called.
    /// Says whether to call it again.
    pub fn trim(&mut self, pool: &mut BufferPool) -> bool {
        let is_in_use = std::mem::replace(&mut self.trimmed_at, self.sent) != self.sent;
        if !is_in_use && self.is_empty() && self.leaving.is_empty() && !self.has_loans() {
            self.close_run(pool);
            (self.older, self.leaving, self.loans) = Default::default();
        }
        is_in_use || !self.is_empty()
    }

    /// Copies the oldest frame that a request which `is_wanted` has lent, if any, and returns how many bytes.
    pub fn copy_loan(
        &mut self,
        requests: &impl Buffers,
        pool: &mut BufferPool,
        is_wanted: impl Fn(u32) -> bool,
    ) -> Result<Poll<Option<usize>>> {
        let lent = self.older.iter_mut().find_map(|(_, kept)| {
            let Kept::Long(_, lead, body, staged) = kept else { return None };
            let Lender::Request(token) = body.lender else { return None };
            is_wanted(token).then_some((token, lead, body, staged))
        });
        let Some((token, lead, body, staged)) = lent else { return Ok(Poll::Ready(None)) };
        let whole = body.lend(requests, body.len, |body| staged.copy_behind(lead, body, pool))?;
        let Some(whole) = whole else { return Ok(Poll::Pending) };
        *staged = Staged::default();
        (self.copied, self.ask_bytes) = (self.copied + body.len, ASK_BYTES_OF_COPIES);
        pool.give(std::mem::replace(lead, whole));
        let len = std::mem::take(body).len;
        self.repay(token);
        Ok(Poll::Ready(Some(len)))
    }

    /// The copies that [`Journal::copy_loan`] is waiting for.
    pub fn landings(&mut self) -> impl Iterator<Item = Landing> {
        let staged = self.older.iter_mut().filter_map(|(_, kept)| match kept {
            Kept::Long(.., staged) => Some(staged),
            Kept::Run(..) => None,
        });
        staged.flat_map(Staged::landings)
    }

    /// The headers of the frames that have not been acknowledged.
    pub fn headers(&self) -> impl Iterator<Item = Header> {
        let older = self.older.iter().flat_map(|(_, kept)| {
            let (run, long) = match kept {
                Kept::Run(run, filled) => (&run[..*filled], None),
                Kept::Long(header, ..) => (&[][..], Some(*header)),
            };
            frames_of(run).map(|(header, _)| header).chain(long)
        });
        let all = older.chain(frames_of(&self.run[..self.filled]).map(|(header, _)| header));
        all.skip(self.acknowledged.wrapping_sub(self.first) as usize)
    }

    /// Takes out the frames that have not been acknowledged, and numbers the next one `count`.
    pub fn rewind(&mut self, count: u32, pool: &mut BufferPool) -> VecDeque<OutboundFrame> {
        self.close_run(pool);
        let mut frames = VecDeque::new();
        let mut add = |header, lead, body| {
            frames.push_back(OutboundFrame::new(header, lead, body, OnSent::Nothing));
        };
        for (_, kept) in self.older.drain(..) {
            match kept {
                Kept::Long(header, lead, body, _) => add(header, lead, body),
                Kept::Run(run, filled) => {
                    for (header, payload) in frames_of(&run[..filled]) {
                        add(header, pool.join(&[payload]), Body::default());
                    }
                    pool.keep(run);
                }
            }
        }
        frames.drain(..self.acknowledged.wrapping_sub(self.first) as usize);
        (self.first, self.acknowledged, self.sent, self.copied) = (count, count, count, 0);
        self.note_asked();
        frames
    }

    /// How many frames have been acknowledged.
    pub fn acknowledged(&self) -> u32 {
        self.acknowledged
    }
}

/// How far a long frame brings on the next request for an acknowledgement. One that lies in a region holds
/// nothing up, and counts only for its entry.
pub(super) fn weight(header: &Header, body: &Body) -> usize {
    if matches!(body.lender, Lender::Region(_)) { LONG / 4 } else { header.len as usize }
}

fn frames_of(mut run: &[u8]) -> impl Iterator<Item = (Header, &[u8])> {
    std::iter::from_fn(move || {
        let header = Header::decode(run.split_off(..Header::LEN)?.try_into().ok()?);
        Some((header, run.split_off(..header.len as usize)?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of 20 messages of 1 KiB acknowledge the peer's frames, if so many had been `read` before each.
    fn acking(read: impl Fn(u32) -> u32) -> Vec<u32> {
        let mut journal = Journal::new(true);
        (1..=20).filter(|&count| journal.acks_in_passing(1 << 10, read(count))).collect()
    }

    #[test]
    fn short_messages_acknowledge_now_and_then_and_only_what_is_new() {
        assert_eq!(acking(|count| count), [8, 16]);
        assert_eq!(acking(|_| 0), []);
        assert_eq!(acking(|count| u32::from(count > 10)), [11]);
    }
}
