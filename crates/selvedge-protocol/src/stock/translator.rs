//! One connection to a stock peer, shown to the engine as a lane of our own frames.

use std::collections::VecDeque;
use std::ops::Range;

use super::head::{self, Fields, Head, Operation};
use super::{LONGEST, refusal};
use crate::frame::{Access, Header, Span, Status, flag, kind};

/// With this many of the peer's requests unanswered, no more are read.
const MOST_UNANSWERED: usize = 512;

/// Why the connection must end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Breach {
    #[error("it sent a malformed frame")]
    Malformed,
    #[error("it answered a request that was never made")]
    Unasked,
    #[error("it sent 4 GiB or more in one operation")]
    TooLong,
    #[error("it named a key, range or access right that no open region has")]
    Denied,
    #[error("one of its operations failed here")]
    Failed,
}

/// A message or write of the peer's that the engine will end with `DONE`.
struct Served {
    wants_ack: bool,
    is_done: bool,
}

/// What has become of a message that was shown as `RTS`.
#[derive(Clone, Copy, Default)]
enum Deferral {
    #[default]
    None,
    /// Its bytes stay in the socket.
    Waiting,
    /// This `DATA` is the next frame.
    Cleared(Header),
}

pub struct Translator {
    sequence: u8,
    /// Our requests that wait for an acknowledgement, and for a reply.
    unacknowledged: VecDeque<u32>,
    reading: VecDeque<u32>,
    /// What is unsent of the engine's current frame, and after that of the reply which it is part of.
    unsent: usize,
    reply_left: u64,
    acks_due: u64,

    /// The header that is being read, and then the start of the payload that the engine is shown.
    head: [u8; head::LONGEST],
    have: usize,
    prefix: Range<usize>,
    /// The last header that the engine was shown.
    shown: Header,
    deferral: Deferral,
    /// Bytes of a deferred message that nobody has asked for.
    surplus: usize,
    /// In order, and numbered from `first_served`.
    served: VecDeque<Served>,
    first_served: u32,
    /// The lengths of the peer's reads whose replies have not been begun.
    reads: VecDeque<u64>,
}

impl Default for Translator {
    fn default() -> Self {
        Self {
            sequence: 0,
            unacknowledged: VecDeque::new(),
            reading: VecDeque::new(),
            unsent: 0,
            reply_left: 0,
            acks_due: 0,
            head: [0; head::LONGEST],
            have: 0,
            prefix: 0..0,
            shown: Header::default(),
            deferral: Deferral::None,
            surplus: 0,
            served: VecDeque::new(),
            first_served: 0,
            reads: VecDeque::new(),
        }
    }
}

/// From the engine to the peer.
impl Translator {
    /// Acts on a frame that has no like on the wire, and says whether it was one. These may come at any time.
    pub fn take_signal(&mut self, header: &Header) -> Result<bool, Breach> {
        match header.kind {
            kind::MESSAGE | kind::PUT | kind::WRITE | kind::READ | kind::REPLY | kind::ATOMIC => {
                return Ok(false);
            }
            kind::DONE => match Status::decode(header.tag) {
                Status::Done => self.on_done(header.id),
                Status::Denied => return Err(Breach::Denied),
                _ => return Err(Breach::Failed),
            },
            kind::CTS if self.is_deferring(header.id) => {
                let len = self.surplus.min(header.tag as usize);
                let (kind, id) = (kind::DATA, header.data as u32);
                let data = Header { kind, id, len: len as u32, ..Header::default() };
                (self.deferral, self.surplus) = (Deferral::Cleared(data), self.surplus - len);
            }
            _ => {}
        }
        Ok(true)
    }

    fn is_deferring(&self, id: u32) -> bool {
        matches!(self.deferral, Deferral::Waiting) && id == self.shown.id
    }

    fn on_done(&mut self, id: u32) {
        if self.is_deferring(id) {
            self.deferral = Deferral::None;
        }
        if let Some(served) = self.served.get_mut(id.wrapping_sub(self.first_served) as usize) {
            served.is_done = true;
        }
        self.release_acks();
    }

    /// Stock expects no acknowledgement before it has sent the whole frame.
    fn release_acks(&mut self) {
        while self.served.len() > usize::from(self.surplus > 0)
            && let Some(&Served { wants_ack, is_done: true }) = self.served.front()
        {
            self.served.pop_front();
            self.first_served = self.first_served.wrapping_add(1);
            self.acks_due += u64::from(wants_ack);
        }
    }

    /// What goes before the payload of any other frame. `None` if it cannot go, or not now.
    pub fn head_for(&self, header: &Header) -> Option<Head> {
        (self.unsent == 0 && refusal(header).is_none()).then_some(())?;
        if self.reply_left > 0 {
            return (header.kind == kind::REPLY).then(Head::default);
        }
        let (len, spans) = (u64::from(header.len), || Some(Access::decode(header.tag)?.spans));
        let data = header.has(flag::DATA).then_some(header.data);
        let (operation, data, len) = match header.kind {
            kind::MESSAGE if header.has(flag::TAGGED) => (Operation::Tagged(header.tag), data, len),
            kind::MESSAGE => (Operation::Message, data, len),
            kind::PUT => (Operation::Write(1), None, len),
            kind::WRITE => {
                let lead = u64::from(spans()?) * Span::LEN as u64;
                (Operation::Write(spans()?), data, len.checked_sub(lead)?)
            }
            kind::READ => (Operation::Read(spans()?), None, 0),
            _ => (Operation::Reply, None, *self.reads.front()?),
        };
        let mut head =
            Fields { operation, data, wants_ack: wants_ack(header), len }.encode(self.sequence);
        if header.kind == kind::PUT {
            let Span { address, len, key } = header.as_write().1;
            [address, len, key].into_iter().for_each(|word| head.add(word));
        }
        Some(head)
    }

    /// The frame has been begun.
    pub fn note_started(&mut self, header: &Header) {
        self.sequence = self.sequence.wrapping_add(u8::from(self.reply_left == 0));
        self.unsent = header.len as usize;
        match header.kind {
            kind::READ => self.reading.push_back(header.id),
            kind::REPLY => {
                if self.reply_left == 0 {
                    self.reply_left = self.reads.pop_front().unwrap_or(0);
                }
                self.reply_left = self.reply_left.saturating_sub(header.len.into());
            }
            _ => self.unacknowledged.extend(wants_ack(header).then_some(header.id)),
        }
    }

    /// So many more bytes of its payload have been taken.
    pub fn note_taken(&mut self, count: usize) {
        self.unsent -= count.min(self.unsent);
    }

    /// Offers `send` the acknowledgements that are due, until it refuses one.
    pub fn send_acks(&mut self, mut send: impl FnMut(&[u8]) -> bool) {
        while self.owes_acks() && send(Fields::default().encode(self.sequence).bytes()) {
            (self.acks_due, self.sequence) = (self.acks_due - 1, self.sequence.wrapping_add(1));
        }
    }

    /// Whether one could go now.
    pub fn owes_acks(&self) -> bool {
        self.acks_due > 0 && self.unsent == 0 && self.reply_left == 0
    }
}

fn wants_ack(header: &Header) -> bool {
    header.kind == kind::WRITE
        || matches!(header.kind, kind::MESSAGE | kind::PUT) && header.has(flag::ACKNOWLEDGE)
}

/// From the peer to the engine.
impl Translator {
    /// Whether nothing is to be read until the engine has answered something.
    pub fn is_paused(&self) -> bool {
        match self.deferral {
            Deferral::Waiting => true,
            Deferral::Cleared(_) => false,
            Deferral::None => {
                self.surplus == 0 && self.served.len() + self.reads.len() >= MOST_UNANSWERED
            }
        }
    }

    /// The next frame, once the engine has read the last one's payload. `read` gives what has arrived.
    pub fn header(
        &mut self,
        mut read: impl FnMut(&mut [u8]) -> usize,
    ) -> Result<Option<Header>, Breach> {
        if let Deferral::Cleared(data) = self.deferral {
            self.deferral = Deferral::None;
            return Ok(Some(data));
        }
        while !self.is_paused() {
            let size = Fields::size(&self.head[..self.have]).ok_or(Breach::Malformed)?;
            if self.have == size {
                self.have = 0;
                self.shown = self.translate(size)?;
                return Ok(Some(self.shown));
            }
            let is_surplus = self.surplus > 0;
            let end = if is_surplus { self.surplus.min(head::LONGEST) } else { size };
            match read(&mut self.head[self.have..end]) {
                0 => break,
                count if is_surplus => {
                    self.surplus -= count;
                    self.release_acks();
                }
                count => self.have += count,
            }
        }
        Ok(None)
    }

    fn translate(&mut self, size: usize) -> Result<Header, Breach> {
        let (Fields { operation, data, wants_ack, len }, spans) =
            Fields::decode(&self.head[..size]).ok_or(Breach::Malformed)?;
        (len <= LONGEST as u64).then_some(()).ok_or(Breach::TooLong)?;
        let spanned = self.head[spans.clone()].chunks_exact(Span::LEN).filter_map(Span::decode);
        let spanned = spanned.fold(0_u64, |sum, span| sum.saturating_add(span.len));
        let mut header = Header {
            flags: u8::from(data.is_some()) * flag::DATA,
            len: len as u32 + spans.len() as u32,
            data: data.unwrap_or(0),
            ..Header::default()
        };
        self.prefix = spans;
        let access = |spans| Access { spans, ..Access::default() }.encode();
        Ok(match operation {
            Operation::Ack if len == 0 => {
                Header::done(self.unacknowledged.pop_front().ok_or(Breach::Unasked)?, Status::Done)
            }
            Operation::Reply => {
                Header::whole_reply(self.reading.pop_front().ok_or(Breach::Unasked)?, len as u32)
            }
            Operation::Message | Operation::Tagged(_) => {
                if let Operation::Tagged(tag) = operation {
                    (header.flags, header.tag) = (header.flags | flag::TAGGED, tag);
                }
                if wants_ack {
                    (header.flags, header.id) =
                        (header.flags | flag::ACKNOWLEDGE, self.serve(true));
                }
                Header { kind: kind::MESSAGE, ..header }
            }
            Operation::Write(spans) if len == spanned => Header {
                kind: kind::WRITE,
                tag: access(spans),
                id: self.serve(wants_ack),
                ..header
            },
            Operation::Read(spans) if len == 0 => {
                self.reads.push_back(spanned);
                // It needs no number: replies keep their order, and a failure ends the connection.
                Header { kind: kind::READ, tag: access(spans), ..header }
            }
            _ => return Err(Breach::Malformed),
        })
    }

    fn serve(&mut self, wants_ack: bool) -> u32 {
        self.served.push_back(Served { wants_ack, is_done: false });
        self.first_served.wrapping_add(self.served.len() as u32 - 1)
    }

    /// Shows the `MESSAGE` that was just given as `RTS` instead. Its bytes, and all behind them, stay unread
    /// until the engine answers that.
    pub fn defer(&mut self) -> Header {
        let message = self.shown;
        let id = if message.has(flag::ACKNOWLEDGE) { message.id } else { self.serve(false) };
        self.head[..8].copy_from_slice(&u64::from(message.len).to_le_bytes());
        (self.prefix, self.surplus, self.deferral) =
            (0..8, message.len as usize, Deferral::Waiting);
        self.shown = Header { kind: kind::RTS, id, len: 8, ..message };
        self.shown
    }

    /// Up to `most` bytes with which the current frame's payload starts. The rest of it is in the socket.
    pub fn take_prefix(&mut self, most: usize) -> &[u8] {
        let start = self.prefix.start;
        self.prefix.start += most.min(self.prefix.len());
        &self.head[start..self.prefix.start]
    }
}
