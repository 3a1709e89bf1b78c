//! One stripe's frames. Either end asks for pieces, and the other answers in order.
//!
//! | Kind | `id` | `tag` | `data` | Payload |
//! |---|---|---|---|---|
//! | `READ` | the length | the offer | the offset | |
//! | `WRITE` | | the offer | the offset | the piece |
//! | `DATA` | | | | the piece that was read |
//! | `DONE` | | a [`Status`] | | |

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use selvedge_memory::{Buffer, MAX_SEGMENTS, Source, Target};
use selvedge_protocol::frame::Status;

use super::pace::Pace;
use crate::{Direction, Fault, Header, LaneId, Transport, kind};

pub(super) const LONGEST_PIECE: usize = 256 << 10;
/// The most pieces that one end has unanswered.
pub(super) const MOST_PIECES: usize = 64;

/// Names a buffer for as long as it is lent. None is used twice, and none is 0.
pub(super) type Serial = u64;

/// The buffers of a lane's copies, and with the way in which the peer may use them, of its offers.
pub(super) type Lent = BTreeMap<Serial, (Buffer, Option<Direction>)>;

/// A part of one of our copies.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    /// Absent once another stripe has taken it over.
    pub copy: Option<Serial>,
    pub offset: usize,
    pub len: usize,
    pub way: Direction,
    /// It is not taken over twice.
    pub is_taken_over: bool,
}

enum Payload {
    Lent(Serial, usize),
    /// What was left to send when the buffer was taken back.
    Kept(Vec<u8>),
}

struct Outgoing {
    header: Header,
    payload: Payload,
    /// How much of the payload has yet to be taken, once the header has been.
    left: Option<usize>,
}

impl Outgoing {
    fn new(header: Header, serial: Serial, offset: usize) -> Self {
        Self { header, payload: Payload::Lent(serial, offset), left: None }
    }

    fn done(is_done: bool) -> Self {
        Self::new(Header::done(0, if is_done { Status::Done } else { Status::Denied }), 0, 0)
    }
}

pub(super) struct Stripe {
    pub lane: LaneId,
    /// Oldest first.
    pub asked: VecDeque<Piece>,
    pub pace: Pace,
    pub used_at: Instant,
    /// Present once it is to be closed.
    pub fault: Option<Fault>,
    output: VecDeque<Outgoing>,
    /// The frame that is being read, and how much of its payload has been.
    input: Option<(Header, usize)>,
}

/// Where in an offer a request's `len` bytes lie, if the peer may use them in that way.
fn locate(lent: &Lent, request: &Header, len: u32, way: Direction) -> Option<usize> {
    let (buffer, _) = lent.get(&request.tag).filter(|(_, allowed)| *allowed == Some(way))?;
    (request.data.checked_add(len.into())? <= buffer.len() as u64).then_some(request.data as usize)
}

impl Stripe {
    pub fn new(lane: LaneId, now: Instant) -> Self {
        let (asked, output) = Default::default();
        Self { lane, asked, pace: Pace::new(now), used_at: now, fault: None, output, input: None }
    }

    pub fn is_idle(&self) -> bool {
        self.asked.is_empty() && self.output.is_empty() && self.input.is_none()
    }

    /// Bytes a second.
    pub fn rate(&self, now: Instant) -> f64 {
        self.pace.rate(self.asked.front().map(|oldest| oldest.len), now)
    }

    /// Asks for `piece` of the peer's `offer`.
    pub fn ask(&mut self, piece: Piece, offer: Serial, now: Instant) {
        let (request, len) = (
            Header { tag: offer, data: piece.offset as u64, ..Header::default() },
            piece.len as u32,
        );
        let header = match piece.way {
            Direction::Pull => Header { kind: kind::READ, id: len, ..request },
            Direction::Push => Header { kind: kind::WRITE, len, ..request },
        };
        self.output.push_back(Outgoing::new(header, piece.copy.unwrap_or(0), piece.offset));
        self.pace.note_request(piece.len, now);
        self.asked.push_back(piece);
    }

    /// Stops sending from a buffer. A frame that has been begun is finished from a copy, so that the peer
    /// never gets a wrong byte.
    pub fn release(&mut self, serial: Serial, buffer: &Buffer) {
        for frame in self.output.iter_mut().filter(|frame| frame.header.len > 0) {
            let offset = match frame.payload {
                Payload::Lent(lender, offset) if lender == serial => offset,
                _ => continue,
            };
            let Some(left) = frame.left else {
                // Each request has its answer, and one for no offer is refused.
                let void = Outgoing::new(Header { kind: kind::WRITE, ..Header::default() }, 0, 0);
                *frame = if frame.header.kind == kind::DATA { Outgoing::done(false) } else { void };
                continue;
            };
            let mut rest = Vec::new();
            match rest.try_reserve_exact(left) {
                Ok(()) => rest.resize(left, 0),
                Err(_) => self.fault = Some(Fault::Reset),
            }
            buffer.read(offset + frame.header.len as usize - left, (&mut rest[..]).into());
            frame.payload = Payload::Kept(rest);
        }
    }

    /// Sends what the lane will take, and says whether it took anything.
    pub fn write(&mut self, lanes: &mut impl Transport, lent: &Lent) -> bool {
        let mut moved = false;
        while let Some(frame) = self.output.front_mut().filter(|_| self.fault.is_none()) {
            let len = frame.header.len as usize;
            let (left, mut sources) = (frame.left.unwrap_or(len), [Source::EMPTY; MAX_SEGMENTS]);
            match &frame.payload {
                Payload::Kept(rest) => sources[0] = rest[rest.len() - left..].into(),
                Payload::Lent(serial, offset) => {
                    lent.get(serial)
                        .inspect(|(buffer, _)| sources = buffer.sources(offset + len - left, left));
                }
            }
            let taken = match frame.left {
                None => lanes.start(self.lane, &frame.header, &sources),
                Some(_) => Some(lanes.resume(self.lane, &sources)).filter(|&taken| taken > 0),
            };
            let Some(taken) = taken else { break };
            (frame.left, moved) = (Some(left - taken), true);
            if taken == left {
                self.output.pop_front();
            }
        }
        moved
    }

    /// Reads as far as the next answer, and gives its piece and whether that was carried. Requests are
    /// served on the way.
    pub fn read(
        &mut self,
        lanes: &mut impl Transport,
        lent: &Lent,
        now: Instant,
    ) -> Option<(Piece, bool)> {
        while self.fault.is_none() {
            let (header, got) =
                self.input.take().or_else(|| Some((lanes.header(self.lane)?, 0)))?;
            if !self.is_in_order(&header) {
                self.fault = Some(Fault::ProtocolViolation);
                break;
            }
            let place = match header.kind {
                kind::WRITE => {
                    locate(lent, &header, header.len, Direction::Push).map(|at| (header.tag, at))
                }
                _ => self.asked.front().and_then(|piece| Some((piece.copy?, piece.offset))),
            };
            let place = place.and_then(|(serial, offset)| Some((&lent.get(&serial)?.0, offset)));
            let got = self.fill(lanes, place, got..header.len as usize);
            if got < header.len as usize {
                self.input = Some((header, got));
                break;
            }
            self.output.push_back(match header.kind {
                kind::WRITE => Outgoing::done(place.is_some()),
                kind::READ => match locate(lent, &header, header.id, Direction::Pull) {
                    Some(offset) => Outgoing::new(
                        Header { kind: kind::DATA, len: header.id, ..Header::default() },
                        header.tag,
                        offset,
                    ),
                    None => Outgoing::done(false),
                },
                _ => {
                    let piece = self.asked.pop_front()?;
                    let is_written =
                        piece.way == Direction::Push && header.tag == Status::Done as u64;
                    let is_carried = header.kind == kind::DATA || is_written;
                    self.pace.note_answer(piece.len, is_carried, now);
                    return Some((piece, is_carried));
                }
            });
        }
        None
    }

    fn is_in_order(&self, header: &Header) -> bool {
        let (len, oldest) = (header.len as usize, self.asked.front());
        let has_room = self.output.len() < 2 * MOST_PIECES;
        match header.kind {
            kind::READ => has_room && len == 0 && header.id as usize <= LONGEST_PIECE,
            kind::WRITE => has_room && len <= LONGEST_PIECE,
            kind::DATA => oldest.is_some_and(|it| (it.way, it.len) == (Direction::Pull, len)),
            kind::DONE => oldest.is_some() && len == 0,
            _ => false,
        }
    }

    /// Reads what has come of this `part` of a payload, and returns how far that got. With no `place` for
    /// the payload, it is thrown away.
    fn fill(
        &self,
        lanes: &mut impl Transport,
        place: Option<(&Buffer, usize)>,
        mut part: std::ops::Range<usize>,
    ) -> usize {
        let mut waste;
        while !part.is_empty() {
            let target = match place {
                Some((buffer, offset)) => buffer.target_at(offset + part.start),
                None => {
                    waste = [0; 1024];
                    Target::from(&mut waste[..])
                }
            };
            let target = target.take(part.len());
            let count = lanes.read(self.lane, target);
            part.start += count;
            if count < target.len() {
                break;
            }
        }
        part.start
    }
}
