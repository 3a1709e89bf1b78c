//! One connection's output and input.

use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::io::Errno;
use selvedge_memory::{Source, Target};
use selvedge_process::Descriptor;
use selvedge_process::clock::rough_nanos;

use super::acker::Acker;
use super::gather::{Gatherer, Place};
use super::socket;
use super::stage::{Common, STAGE, Stage};
use crate::in_place::Runs;
use crate::{Fault, Header, Mark};

/// From this size up, a payload's own system call costs less than copying it through a stage.
pub(super) const IN_PLACE: usize = 16 << 10;
/// Zeroes between a long frame's header and its payload, which then starts a cache line.
///
/// On Zen 3 the kernel's copy is several times slower when its target is under 32 bytes ahead of its source
/// within a page, and an idle socket's buffer starts a page. So the payload starts clear of the first lines,
/// where large allocations put their data.
const PADDING: usize = 3 * 64 - Header::LEN;
/// Deep in a burst, one system call for three frames pays for copying even these.
const LONGEST_GATHERED: usize = STAGE / 3 - Header::LEN - PADDING;
/// Up to this size, frames in a batch or deep in a burst share segments. Alone, each would end in one that is
/// nearly empty.
const LONGEST_CORKED: usize = 128 << 10;
/// About the most that the kernel passes down in one piece, which costs more than its bytes do.
const SEGMENT: usize = 65_000;
/// What is read ahead of a frame that may be long: its header, and little that must then be copied.
const PREVIEW: usize = 1024;
/// From this length that saves more than its system call costs. A reader that has had to wait makes the copy while
/// the frame's second segment is on its way, so the length is greater for it.
const PREVIEWED: (usize, usize) = (56 << 10, 96 << 10);
/// Reads in one turn, so that a fast writer cannot keep the reader from everything else.
const READS_A_TURN: u8 = 16;

pub(super) struct Lane {
    pub socket: Arc<Descriptor>,
    /// It leads to this very endpoint.
    pub is_own: bool,
    /// See [`crate::Socket::has_spare`].
    pub has_spare: bool,
    output: Stage,
    gatherer: Gatherer,
    /// See [`crate::Transport::note_awaited`].
    pub is_next_awaited: bool,
    /// The kernel sends only full segments.
    pub is_corked: bool,
    /// Bytes that the socket has taken.
    written: Mark,
    /// It is known to have sent them all.
    has_sent_all: bool,
    /// Bytes that a failed write cost.
    dropped: Mark,
    /// The socket is reported writable only once it has sent everything.
    pub awaits_departure: bool,
    /// The socket was full. Nothing is written until it is reported writable.
    pub blocked: bool,
    /// A write failed. What the peer sent before is still read, up to the end of the stream.
    write_fault: Option<Fault>,
    input: Stage,
    /// The start of a header that is not whole yet, kept here so that the stage can be given back.
    partial_header: ([u8; Header::LEN], u8),
    /// Fewer bytes than this are such a start.
    shortest_header: u8,
    /// It is not being read.
    pub is_paused: bool,
    /// What is unread of the current frame's padding, and of its payload.
    padding: usize,
    left: usize,
    /// The length of the last payload. If that was long, the next may be too.
    last_len: usize,
    reads_left: u8,
    /// The last read found nothing.
    was_empty: bool,
    acker: Acker,
    pub fault: Option<Fault>,
    pub listed: Listed,
}

/// Which of the transport's lists hold a lane.
#[derive(Default)]
pub(super) struct Listed {
    pub hot: bool,
    pub unflushed: bool,
    pub timed: bool,
    pub awaits_room: bool,
    pub departing: bool,
}

impl Lane {
    pub fn new(socket: Arc<Descriptor>, is_own: bool) -> Self {
        Self {
            socket,
            is_own,
            has_spare: false,
            output: Stage::default(),
            gatherer: Gatherer::default(),
            is_next_awaited: false,
            is_corked: false,
            written: 0,
            has_sent_all: true,
            dropped: 0,
            awaits_departure: false,
            blocked: false,
            write_fault: None,
            input: Stage::default(),
            partial_header: Default::default(),
            shortest_header: Header::LEN as u8,
            is_paused: false,
            padding: 0,
            left: 0,
            last_len: 0,
            reads_left: 0,
            was_empty: false,
            acker: Acker::default(),
            fault: None,
            listed: Listed::default(),
        }
    }

    /// The other end, for the log.
    pub fn peer(&self) -> String {
        let address = crate::socket::peer_address(&self.socket);
        address.map_or_else(|_| "an unknown address".into(), |address| address.to_string())
    }

    pub fn close(&mut self, common: &mut Common) {
        common.take_back(&mut self.output);
        common.take_back(&mut self.input);
    }
}

/// Sending.
impl Lane {
    /// Whether bytes are waiting for a flush or for room.
    #[inline(always)]
    pub fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    #[inline]
    pub fn start(
        &mut self,
        common: &mut Common,
        header: &Header,
        payload: &[Source<'_>],
    ) -> Option<usize> {
        let len = header.len as usize;
        let padding = if len < IN_PLACE { 0 } else { PADDING };
        self.start_behind(common, (&header.encode(), padding), len, payload)
    }

    /// Starts on a `payload` of `len` bytes, which goes behind a `head` and some zeroes.
    #[inline(always)]
    pub fn start_behind(
        &mut self,
        common: &mut Common,
        (head, padding): (&[u8], usize),
        len: usize,
        payload: &[Source<'_>],
    ) -> Option<usize> {
        let place = self.place(common);
        let is_deep = (IN_PLACE..=LONGEST_CORKED).contains(&len)
            && self.gatherer.is_deep_in_burst(common.epoch);
        let shares_segment = match place {
            Place::Within(count) => usize::from(count) * (len + PADDING) <= SEGMENT,
            _ => false,
        };
        let is_staged = len < IN_PLACE || len <= LONGEST_GATHERED && is_deep || shares_segment;
        if !self.make_room(common, head.len() + padding + usize::from(is_staged) * len) {
            return None;
        }
        let room = Target::from(&mut self.output.memory[self.output.end..]);
        room.copy_from(head.into());
        self.output.end += head.len();
        if padding > 0 {
            self.output.end += room.skip(head.len()).copy_from([0; PADDING][..padding].into());
        }
        if !is_staged {
            let corks = self.gatherer.corks(is_deep);
            let taken = match (place, payload) {
                (Place::Within(_), &[whole]) if !corks && len <= LONGEST_CORKED => {
                    self.write_segments(common, whole)
                }
                _ => self.write(common, payload, corks),
            };
            // While the peer reads, rather than when the program comes back for its completions.
            if place == Place::Last && len <= LONGEST_CORKED {
                self.departed(common);
            }
            return Some(taken);
        }
        self.output.end += room.skip(head.len() + padding).take(len).gather(payload);
        self.flush_unless_in_burst(common, place);
        Some(len)
    }

    #[inline(always)]
    fn place(&mut self, common: &Common) -> Place {
        match std::mem::take(&mut self.is_next_awaited) {
            true => self.gatherer.place(common.epoch, rough_nanos),
            false => Place::Unknown,
        }
    }

    /// Takes a short frame in its wire form, or nothing.
    #[inline]
    pub fn start_frame(&mut self, common: &mut Common, frame: Source<'_>) -> bool {
        let (place, has_room) = (self.place(common), self.make_room(common, frame.len()));
        if has_room {
            self.output.end +=
                Target::from(&mut self.output.memory[self.output.end..]).copy_from(frame);
            self.flush_unless_in_burst(common, place);
        }
        has_room
    }

    #[inline(always)]
    fn make_room(&mut self, common: &mut Common, len: usize) -> bool {
        if self.output.end + len > STAGE {
            self.flush(common);
        }
        if self.output.end + len > STAGE || self.write_fault.is_some() {
            return false;
        }
        if self.output.memory.is_empty() {
            common.lend(&mut self.output);
            self.gatherer.note_first(rough_nanos());
        }
        true
    }

    #[inline(always)]
    fn flush_unless_in_burst(&mut self, common: &mut Common, place: Place) {
        // A reader that is behind on long frames answers them all at the end of its round.
        if self.reads_left > 0 && (IN_PLACE..=2 * LONGEST_CORKED).contains(&self.last_len) {
            return;
        }
        if !self.gatherer.gathers(common.epoch, place) {
            self.flush(common);
        }
    }

    /// Sends what has been gathered.
    pub fn end_burst(&mut self, common: &mut Common) {
        self.gatherer.end_burst(rough_nanos());
        self.flush(common);
        self.set_corked(false);
    }

    #[inline(always)]
    fn set_corked(&mut self, is_corked: bool) {
        if std::mem::replace(&mut self.is_corked, is_corked) != is_corked {
            socket::set_corked(&self.socket, is_corked);
        }
    }

    pub fn taken(&self) -> Mark {
        self.written.wrapping_add(self.dropped).wrapping_add(self.output.bytes().len() as Mark)
    }

    pub fn departed(&mut self, common: &Common) -> Mark {
        let unsent =
            if self.has_sent_all || common.shares_fate { 0 } else { socket::unsent(&self.socket) };
        self.has_sent_all = unsent == 0;
        self.written.wrapping_sub(unsent as Mark)
    }

    pub fn resume(&mut self, common: &mut Common, payload: &[Source<'_>]) -> usize {
        self.write(common, payload, false)
    }

    fn write(&mut self, common: &mut Common, payload: &[Source<'_>], corks: bool) -> usize {
        if self.blocked || self.write_fault.is_some() {
            return 0;
        }
        self.set_corked(self.is_corked || corks);
        let staged = self.output.bytes();
        let wanted = staged.len() + payload.iter().map(|source| source.len()).sum::<usize>();
        let sent = socket::send_many(self.socket.as_fd(), staged, payload);
        let taken = self.sent(common, sent, wanted);
        self.set_corked(corks && !self.blocked);
        taken
    }

    /// [`Lane::write`], before another frame that is expected. An end that would leave a segment nearly empty is
    /// staged, and shares that frame's.
    fn write_segments(&mut self, common: &mut Common, payload: Source<'_>) -> usize {
        let end = (self.output.bytes().len() + payload.len()) % SEGMENT;
        let first = payload.len() - if end < IN_PLACE.min(payload.len()) { end } else { 0 };
        let taken = self.write(common, &[payload.take(first)], false);
        if taken < first || first == payload.len() {
            return taken;
        }
        common.lend(&mut self.output);
        self.output.end += Target::from(&mut self.output.memory[..]).copy_from(payload.skip(first));
        payload.len()
    }

    pub fn flush(&mut self, common: &mut Common) {
        if self.has_output() && !self.blocked {
            let staged = self.output.bytes();
            self.sent(common, socket::send(self.socket.as_fd(), staged), staged.len());
            self.set_corked(false);
        }
    }

    /// Accounts for a write that began with the staged bytes, and returns how far beyond them it got.
    fn sent(&mut self, common: &mut Common, sent: Result<usize, Errno>, wanted: usize) -> usize {
        let count = match sent {
            Ok(count) => count,
            Err(Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM) => 0,
            Err(errno) => {
                self.write_fault = Some(socket::fault_of(errno));
                let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
                self.dropped = self.output.bytes().len() as Mark;
                common.take_back(&mut self.output);
                return 0;
            }
        };
        (self.blocked, self.has_sent_all) = (count < wanted, false);
        self.acker.note_write(count);
        self.written = self.written.wrapping_add(count as Mark);
        self.gatherer.note_write(rough_nanos());
        let staged = self.output.bytes().len();
        if count < staged {
            self.output.start += count;
        } else {
            common.take_back(&mut self.output);
        }
        count.saturating_sub(staged)
    }

    /// Whether the peer's host has every byte.
    pub fn is_drained(&self) -> bool {
        self.write_fault.is_none()
            && !self.has_output()
            && socket::unacknowledged(&self.socket) == 0
    }
}

/// Receiving.
impl Lane {
    pub fn has_input(&self) -> bool {
        !self.input.is_empty() || self.fault.is_some()
    }

    /// Starts a turn, and says whether the engine has anything to see.
    #[inline]
    pub fn begin(&mut self, common: &mut Common) -> bool {
        self.reads_left = READS_A_TURN;
        if self.left >= IN_PLACE
            || !self.input.is_empty()
            || self.refill(common)
            || self.fault.is_some()
        {
            return true;
        }
        if self.left == 0 && self.acker.take_due() {
            socket::acknowledge_now(&self.socket);
        }
        self.finish(common);
        false
    }

    /// One read, into `target` and then `rest`. A short one shows that the socket is empty, and ends the turn.
    #[inline(always)]
    fn receive(&mut self, target: Target<'_>, rest: Target<'_>) -> usize {
        let Some(reads_left) = self.reads_left.checked_sub(1) else { return 0 };
        let received = match rest.is_empty() {
            true => socket::receive(self.socket.as_fd(), target),
            false => socket::receive_two(self.socket.as_fd(), [target, rest]),
        };
        let count = match received {
            Ok(0) => {
                self.fault = self.write_fault.or(Some(Fault::Closed));
                0
            }
            Ok(count) => count,
            Err(Errno::AGAIN | Errno::INTR) => 0,
            Err(errno) => {
                self.fault = Some(socket::fault_of(errno));
                0
            }
        };
        self.was_empty = count == 0;
        self.reads_left = if count < target.len() + rest.len() { 0 } else { reads_left };
        count
    }

    fn refill(&mut self, common: &mut Common) -> bool {
        if self.reads_left == 0 {
            return false;
        }
        common.lend(&mut self.input);
        let mut input = std::mem::take(&mut self.input);
        if let count @ 1.. = usize::from(std::mem::take(&mut self.partial_header.1)) {
            input.memory[..count].copy_from_slice(&self.partial_header.0[..count]);
            (input.start, input.end) = (0, count);
        }
        input.compact();
        let previewed = if self.was_empty { PREVIEWED.1 } else { PREVIEWED.0 };
        let reach = if self.last_len >= previewed { self.left + PREVIEW } else { STAGE };
        let room = Target::from(&mut input.memory[input.end..]).take(reach);
        let count = self.receive(room, Target::EMPTY);
        input.end += count;
        self.input = input;
        count > 0
    }

    /// Moves past `passed` bytes of whole frames, and gives the input that has been read after them.
    #[inline(always)]
    pub fn arrived(&mut self, passed: usize) -> Source<'_> {
        self.input.start += passed;
        if passed > 0 {
            self.last_len = 0;
        }
        self.input.bytes().into()
    }

    #[inline]
    pub fn header(&mut self, common: &mut Common) -> Option<Header> {
        if self.input.bytes().len() < Header::LEN && !self.refill(common) {
            return None;
        }
        let header = Header::decode(self.input.bytes().first_chunk()?);
        self.input.start += Header::LEN;
        self.expect(header.len as usize);
        self.padding = if self.left < IN_PLACE { 0 } else { PADDING };
        Some(header)
    }

    /// A payload of `len` bytes comes next.
    #[inline(always)]
    pub fn expect(&mut self, len: usize) {
        (self.left, self.last_len) = (len, len);
        if len >= IN_PLACE {
            self.acker.note_long_frame(len);
        }
    }

    /// So many bytes of it have come another way.
    pub fn pass(&mut self, count: usize) {
        self.left = self.left.saturating_sub(count);
    }

    /// For a reader that takes its headers by [`Lane::read`].
    pub fn keep_all_input(&mut self) {
        self.shortest_header = 1;
    }

    #[inline]
    pub fn read(&mut self, common: &mut Common, target: Target<'_>) -> usize {
        while self.padding > 0 {
            let count = self.input.bytes().len().min(self.padding);
            self.input.start += count;
            self.padding -= count;
            if self.padding > 0 && !self.refill(common) {
                return 0;
            }
        }
        let mut done = 0;
        loop {
            let count = target.skip(done).copy_from(self.input.bytes().into());
            self.input.start += count;
            self.left = self.left.saturating_sub(count);
            done += count;
            if target.len() - done >= IN_PLACE {
                return done + self.read_in_place(common, target.skip(done));
            }
            if done == target.len() || !self.refill(common) {
                return done;
            }
        }
    }

    /// Reads payload past the stage, which is empty. The same call brings the start of the next frame.
    fn read_in_place(&mut self, common: &mut Common, target: Target<'_>) -> usize {
        common.lend(&mut self.input);
        let mut input = std::mem::take(&mut self.input);
        let preview = if target.len() == self.left { PREVIEW } else { 0 };
        let total = self.receive(target, Target::from(&mut input.memory[..]).take(preview));
        let count = total.min(target.len());
        (input.start, input.end) = (0, total - count);
        (self.input, self.left) = (input, self.left.saturating_sub(count));
        count
    }

    /// The stage is kept only for an engine that has left a header or some payload in it.
    #[inline]
    pub fn finish(&mut self, common: &mut Common) {
        self.reads_left = 0;
        if self.input.bytes().len() >= if self.left > 0 { 1 } else { self.shortest_header.into() } {
            return;
        }
        if !self.input.is_empty() {
            self.partial_header.1 = Target::from(&mut self.partial_header.0[..])
                .copy_from(self.input.bytes().into()) as u8;
        }
        common.take_back(&mut self.input);
    }
}

impl Runs for &mut Lane {
    const LONGEST: usize = IN_PLACE - 1;

    #[inline(always)]
    fn arrived(&mut self, passed: usize) -> Source<'_> {
        Lane::arrived(self, passed)
    }
}
