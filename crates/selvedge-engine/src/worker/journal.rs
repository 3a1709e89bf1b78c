//! The frames that a link between hosts has sent, kept until the peer has acknowledged them.
//!
//! Short frames are copied, end to end in their wire form. A long one stays in the buffer that it came
//! from for as long as that is ours, which is usually until it has been acknowledged.

use std::collections::VecDeque;
use std::sync::Weak;

use selvedge_memory::{Buffer, Target};
use selvedge_protocol::frame::Header;
use selvedge_transport::{LaneId, Lanes, Mark};

use super::inbound::Cursor;
use super::outbound_frame::{OnSent, OutboundFrame};
use crate::Result;
use crate::bytes::{BufferPool, Bytes};
use crate::region::Exposed;

/// A payload of this size or more is kept by itself.
pub(super) const LONG: usize = 16 << 10;
/// The sizes of runs: the first is for frames that would fit in it four times.
const RUNS: (usize, usize) = (4 << 10, 32 << 10);
/// The same for a link's first frames, since many links never carry more.
const FIRST_RUN: usize = 512;
/// An acknowledgement is asked for after this many frames, or bytes.
const ASK_FRAMES: u32 = 512;
const ASK_BYTES: usize = 256 << 10;
/// The same while long frames are being copied, so that no send waits for the answer.
const ASK_BYTES_OF_COPIES: usize = 1 << 20;
/// With copies of this many bytes kept, a link takes no more. Credit keeps an honest peer below it.
const MOST_COPIED: usize = 24 << 20;
/// The room that [`Lanes::start_short`] gives a frame.
const SHORT: usize = Header::LEN + 32;

/// Whether the wrapping count `count` has got to `target`.
#[inline(always)]
pub(super) fn has_reached(count: u32, target: u32) -> bool {
    count.wrapping_sub(target) as i32 >= 0
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    /// It waits for a new connection.
    Broken,
    /// It has one, and has yet to send `RESUME`.
    Greeting,
    /// It waits for the peer's `RESUME`.
    Resuming,
}

/// Whose memory a long frame's body is.
pub(super) enum Lender {
    /// It has no body, only a copy.
    Nobody,
    Request(u32),
    /// The region with this key, if that is still the same one.
    Region(u64, Weak<Exposed>),
}

pub(super) struct Frame {
    pub header: Header,
    pub lead: Bytes,
    pub body: Buffer,
    pub lender: Lender,
}

enum Kept {
    /// Frames in their wire form, and how many bytes they are.
    Run(Box<[u8]>, usize),
    Long(Frame),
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

pub(super) struct Journal {
    /// The run that is being filled, and how much of it is.
    run: Box<[u8]>,
    filled: usize,
    /// Counts of frames: those sent, those that had been when we last asked, and those acknowledged.
    pub sent: u32,
    asked: u32,
    acknowledged: u32,
    /// False if the link cannot resume, so that nothing is kept.
    pub keeps: bool,
    pub phase: Phase,
    /// What came before the run, each with the count of frames that it ends.
    older: VecDeque<(u32, Kept)>,
    /// The count of frames before all that is kept.
    first: u32,
    copied: usize,
    /// Bytes sent since we last asked, and how many make us ask.
    unasked: usize,
    ask_bytes: usize,
    pub leaving: VecDeque<Leaving>,
    /// The peer has asked for an acknowledgement, which goes when this many more rounds have passed.
    pub ack_in: Option<u8>,
    pub owes_ask: bool,
    /// `sent`, as the last round of progress found it.
    pub seen: u32,
    /// The number of the connection, as each end counts them.
    pub connection: u32,
    pub peer_connection: u32,
    /// The frame that we were reading when the connection broke.
    pub cut: Option<Cursor>,
    /// Breaks since the link last showed that it works.
    pub breaks: u8,
    /// Whether the worker lists it among those that are leaving, and those that keep frames.
    pub is_leaving: bool,
    pub is_timed: bool,
}

impl Journal {
    pub fn new(keeps: bool) -> Box<Self> {
        Box::new(Self {
            run: Box::default(),
            filled: 0,
            sent: 0,
            asked: 0,
            acknowledged: 0,
            keeps,
            phase: Phase::Open,
            older: VecDeque::new(),
            first: 0,
            copied: 0,
            unasked: 0,
            ask_bytes: ASK_BYTES,
            leaving: VecDeque::new(),
            ack_in: None,
            owes_ask: false,
            seen: 0,
            connection: 0,
            peer_connection: 0,
            cut: None,
            breaks: 0,
            is_leaving: false,
            is_timed: false,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.filled == 0 && self.older.is_empty()
    }

    pub fn has_unasked_frames(&self) -> bool {
        self.asked != self.sent && !self.is_empty()
    }

    /// Whether the next frame, of `len` bytes, is to ask for an acknowledgement.
    #[inline]
    pub fn is_time_to_ask(&self, len: usize) -> bool {
        self.sent.wrapping_sub(self.asked) >= ASK_FRAMES || self.unasked + len >= self.ask_bytes
    }

    pub fn note_asked(&mut self) {
        (self.asked, self.unasked, self.owes_ask) = (self.sent, 0, false);
    }

    /// [`Lanes::start_short`], for a frame that is built where it is to be kept. `IS_AWAITED` is as for
    /// [`Lanes::start_frame`].
    #[inline(always)]
    pub fn start_short<const IS_AWAITED: bool>(
        &mut self,
        (transport, link): (&mut impl Lanes, LaneId),
        header: &Header,
        fill: impl FnOnce(Target<'_>),
    ) -> bool {
        let len = Header::LEN + header.len as usize;
        let mut spare;
        let room = match self.run.get_mut(self.filled..).and_then(<[u8]>::first_chunk_mut::<SHORT>)
        {
            Some(room)
                if self.sent.wrapping_sub(self.asked) < ASK_FRAMES && self.phase == Phase::Open =>
            {
                room
            }
            _ if self.keeps => return false,
            _ => {
                spare = [0; SHORT];
                &mut spare
            }
        };
        room[..Header::LEN].copy_from_slice(&header.encode());
        fill(Target::from(&mut room[Header::LEN..]));
        let is_sent = transport.start_frame(
            link,
            Target::from(&mut room[..]).as_source().take(len),
            IS_AWAITED,
        );
        if is_sent && self.keeps {
            (self.filled, self.sent) = (self.filled + len, self.sent.wrapping_add(1));
        }
        is_sent
    }

    /// Whether it may keep another frame. If that is short, it also makes room for `len` bytes of payload.
    #[inline]
    pub fn admits(&mut self, len: usize, buffer_pool: &mut BufferPool) -> bool {
        let needed = Header::LEN + len;
        if len < LONG && self.run.len() - self.filled >= needed {
            return true;
        }
        if self.copied >= MOST_COPIED || self.older.try_reserve(2).is_err() {
            return false;
        }
        self.close_run(buffer_pool);
        if len < LONG {
            let least = if self.sent < 8 { FIRST_RUN } else { RUNS.0 };
            let size =
                [least, RUNS.0].into_iter().find(|&size| 4 * needed <= size).unwrap_or(RUNS.1);
            // Short of memory, a link still gets one small run, without which it could not even answer.
            let scrap = if self.older.is_empty() && size <= RUNS.0 { size } else { 0 };
            self.run = buffer_pool.take_memory(size).unwrap_or_else(|_| vec![0; scrap].into());
        }
        len >= LONG || !self.run.is_empty()
    }

    fn close_run(&mut self, buffer_pool: &mut BufferPool) {
        let (run, filled) = (std::mem::take(&mut self.run), std::mem::take(&mut self.filled));
        if filled > 0 {
            self.copied += run.len();
            self.older.push_back((self.sent, Kept::Run(run, filled)));
        } else if !run.is_empty() {
            buffer_pool.keep(run);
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

    pub fn keep_long(&mut self, frame: Frame) {
        (self.sent, self.unasked) =
            (self.sent.wrapping_add(1), self.unasked + frame.header.len as usize);
        self.copied += frame.lead.len();
        self.older.push_back((self.sent, Kept::Long(frame)));
    }

    /// Whether the peer has the first `count` frames.
    pub fn is_acknowledged(&self, count: u32) -> bool {
        self.keeps && has_reached(self.acknowledged, count)
    }

    /// Lets go of the first `count` frames, and tells `repaid` of each request that had lent one. False if
    /// there have not been so many.
    pub fn acknowledge(
        &mut self,
        count: u32,
        buffer_pool: &mut BufferPool,
        mut repaid: impl FnMut(u32),
    ) -> bool {
        if !has_reached(self.sent, count) || has_reached(self.acknowledged, count) {
            return has_reached(self.sent, count);
        }
        (self.acknowledged, self.breaks) = (count, 0);
        if count == self.sent {
            self.close_run(buffer_pool);
        }
        while self.older.front().is_some_and(|&(end, _)| has_reached(count, end))
            && let Some((end, kept)) = self.older.pop_front()
        {
            self.first = end;
            match kept {
                Kept::Run(run, _) => {
                    self.copied -= run.len();
                    buffer_pool.keep(run);
                }
                Kept::Long(Frame { lead, lender, .. }) => {
                    self.copied -= lead.len();
                    buffer_pool.give(lead);
                    if let Lender::Request(token) = lender {
                        self.ask_bytes = ASK_BYTES;
                        repaid(token);
                    }
                }
            }
        }
        true
    }

    /// Gives back the memory of its lists, if it keeps nothing.
    pub fn trim(&mut self, buffer_pool: &mut BufferPool) {
        if self.is_empty() && self.leaving.is_empty() {
            self.close_run(buffer_pool);
            (self.older, self.leaving) = Default::default();
        }
    }

    /// Copies the oldest frame that a request which `is_wanted` has lent, and gives that request.
    pub fn copy_loan(
        &mut self,
        buffer_pool: &mut BufferPool,
        is_wanted: impl Fn(u32) -> bool,
    ) -> Result<Option<u32>> {
        let lent = self.older.iter_mut().find_map(|(_, kept)| match kept {
            Kept::Long(frame @ Frame { lender: Lender::Request(_), .. }) => {
                let Lender::Request(token) = frame.lender else { return None };
                is_wanted(token).then_some((token, frame))
            }
            _ => None,
        });
        let Some((token, frame)) = lent else { return Ok(None) };
        let whole = buffer_pool.copy_behind(&frame.lead, &frame.body)?;
        (self.copied, self.ask_bytes) = (self.copied + frame.body.len(), ASK_BYTES_OF_COPIES);
        buffer_pool.give(std::mem::replace(&mut frame.lead, whole));
        (frame.body, frame.lender) = (Buffer::default(), Lender::Nobody);
        Ok(Some(token))
    }

    /// The headers of the frames that have not been acknowledged.
    pub fn headers(&self) -> impl Iterator<Item = Header> {
        let older = self.older.iter().flat_map(|(_, kept)| {
            let (run, long) = match kept {
                Kept::Run(run, filled) => (&run[..*filled], None),
                Kept::Long(frame) => (&[][..], Some(frame.header)),
            };
            frames_of(run).map(|(header, _)| header).chain(long)
        });
        let all = older.chain(frames_of(&self.run[..self.filled]).map(|(header, _)| header));
        all.skip(self.acknowledged.wrapping_sub(self.first) as usize)
    }

    /// Takes out the frames that have not been acknowledged, and numbers the next one `count`.
    pub fn rewind(&mut self, count: u32, buffer_pool: &mut BufferPool) -> Vec<Frame> {
        self.close_run(buffer_pool);
        let mut frames = Vec::new();
        for (_, kept) in self.older.drain(..) {
            match kept {
                Kept::Long(frame) => frames.push(frame),
                Kept::Run(run, filled) => {
                    frames.extend(frames_of(&run[..filled]).map(|(header, payload)| Frame {
                        header,
                        lead: buffer_pool.join(&[payload]),
                        body: Buffer::default(),
                        lender: Lender::Nobody,
                    }));
                    buffer_pool.keep(run);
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

impl Frame {
    /// As a single frame to queue on its link.
    pub fn into_outbound_frame(self, on_sent: OnSent) -> OutboundFrame {
        OutboundFrame::new(self.header, self.lead, self.body, on_sent)
    }
}

fn frames_of(mut run: &[u8]) -> impl Iterator<Item = (Header, &[u8])> {
    std::iter::from_fn(move || {
        let header = Header::decode(run.split_off(..Header::LEN)?.try_into().ok()?);
        Some((header, run.split_off(..header.len as usize)?))
    })
}
