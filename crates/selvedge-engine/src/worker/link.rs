//! What the engine knows of one link.

use std::collections::VecDeque;

use selvedge_memory::Target;
use selvedge_protocol::credit::{ReceiveWindow, SendCredit};
use selvedge_protocol::frame::{Header, flag, kind};
use selvedge_protocol::{Fingerprint, Name};
use selvedge_transport::{LaneId, LaneLimits, Lanes};

use super::attend::Refusals;
use super::inbound::Cursor;
use super::journal::{Journal, Phase};
use super::ordered::OrderedWrites;
use super::outbound_frame::{OutboundFrame, original_kind};
use super::part::Retirement;
use super::request::LEVELS;
use super::send::MOST_SENDING;
use super::statistics::Counts;
use crate::{Address, AddressVector, flags};

pub(super) struct Link {
    /// It is up and nothing waits to be sent, so a frame may go straight out.
    pub clear: bool,
    /// It has a connection.
    pub up: bool,
    /// Present on a link between hosts, once it has been up.
    pub journal: Option<Box<Journal>>,
    /// How many of the peer's numbered frames we have begun to read.
    pub heard: u32,
    pub limits: LaneLimits,
    pub send_credit: SendCredit,
    pub receive_window: ReceiveWindow,
    /// The peer as the matcher knows it.
    pub source: Fingerprint,
    /// What completions call it, as of one version of the address vector.
    address: Option<(u32, Address)>,
    pub counts: Counts,
    pub cursor: Cursor,
    /// Frames that are ready to go. Only the first can be partly sent.
    pub frames: VecDeque<OutboundFrame>,
    /// Requests that have yet to become frames, in the order in which they were accepted.
    pub queued: VecDeque<u32>,
    /// A request is among the queued frames.
    pub launching: bool,
    /// One-sided requests that the peer has not answered, and those that later requests must wait for.
    pub unanswered: u32,
    pub barriers: u32,
    /// Messages that have been launched and are not complete, and requests that hold a copy of a payload.
    pub sending: u32,
    pub copies: u32,
    pub writes: OrderedWrites,
    /// The peer's one-sided requests that we have not answered.
    pub serving: u32,
    pub in_backlog: bool,
    /// Its last turn left a message unread.
    pub put_off: bool,
    pub credit_withheld: bool,
    /// An inject was refused, and whether the link has taken anything since.
    pub inject_waits: bool,
    pub has_moved: bool,
    pub refusals: Option<Refusals>,
    /// It is to go down, and must not resume.
    pub is_doomed: bool,
    pub is_dialled: bool,
    /// Present once its address has been removed, and the number of our last proposal to part.
    pub retirement: Option<Retirement>,
    pub proposal: u32,
    /// We have agreed to the peer's closing it, and start nothing on it.
    pub is_parting: bool,
    /// Whether its peer is put in the address vector when it is missed there.
    pub enrols: bool,
    /// `None` while this number is not in use.
    pub name: Option<Name>,
    pub instance: u64,
}

impl Link {
    #[inline(always)]
    pub fn is_between_frames(&self) -> bool {
        self.up && matches!(self.cursor, Cursor::Between)
    }

    /// Whether numbered frames can be written.
    #[inline]
    pub fn is_writable(&self) -> bool {
        self.up && self.journal.as_ref().is_none_or(|journal| journal.phase == Phase::Open)
    }

    /// Whether `ACK` or `ASK` is due.
    #[inline]
    pub fn is_ack_or_ask_due(&self) -> bool {
        self.journal.as_ref().is_some_and(|journal| journal.ack_in == Some(0) || journal.owes_ask)
    }

    /// Whether nothing of ours is in flight on it, and we owe the peer nothing.
    pub fn is_idle(&self) -> bool {
        let is_empty = self.frames.is_empty() && self.queued.is_empty();
        self.is_writable() && is_empty && self.unanswered + self.sending + self.serving == 0
    }

    /// Whether an operation with these flags must wait for the earlier ones to complete.
    #[inline(always)]
    pub fn is_fenced(&self, asked: u64) -> bool {
        asked & flags::FENCE != 0 && self.unanswered + self.sending > 0
    }

    /// Works out [`Link::clear`].
    #[inline]
    pub fn review_clearance(&mut self) {
        self.clear = self.frames.is_empty()
            && self.queued.is_empty()
            && self.is_writable()
            && self.send_credit.is_open
            && self.barriers == 0
            && !self.is_parting;
    }

    /// Whether a message with these flags may go straight out, and is complete once it has. Between
    /// hosts that takes longer, so it goes only for a message that nobody `is_watching`.
    #[inline(always)]
    pub fn completes_at_once(&self, asked: u64, is_watching: impl FnOnce() -> bool) -> bool {
        let is_plain = match self.journal {
            None => asked & (LEVELS | flags::FENCE) & !flags::TRANSMIT_COMPLETE == 0,
            Some(_) => asked & flags::FENCE == 0 && !is_watching(),
        };
        is_plain && self.clear && self.send_credit.messages > 0
    }

    /// Whether such a message may go straight out, even if it completes only once it has left.
    #[inline(always)]
    pub fn leaves_at_once(&self, asked: u64, is_watching: impl FnOnce() -> bool) -> bool {
        self.completes_at_once(asked, || {
            (asked & LEVELS != 0 || self.sending >= MOST_SENDING) && is_watching()
        })
    }

    /// [`Lanes::start_short`], on any link that has no queued frames.
    #[inline(always)]
    pub fn start_short(
        &mut self,
        transport: &mut impl Lanes,
        id: LaneId,
        header: &Header,
        fill: impl FnOnce(Target<'_>),
    ) -> bool {
        match &mut self.journal {
            None => transport.start_short(id, header, fill),
            Some(journal) => {
                selvedge_process::cold_path();
                journal.start_short::<false>((transport, id), header, fill)
            }
        }
    }

    /// How many of its messages have completed and may not have arrived.
    pub fn unconfirmed_messages(&self) -> usize {
        let Some(journal) = self.journal.as_ref().filter(|_| !self.is_parting) else { return 0 };
        let is_plain =
            |it: &Header| original_kind(it) == kind::MESSAGE && !it.has(flag::ACKNOWLEDGE);
        let replays = self.frames.iter().filter(|it| it.is_replay()).map(|it| it.header);
        journal
            .headers()
            .chain(replays)
            .filter(is_plain)
            .count()
            .saturating_sub(journal.leaving.len())
    }

    /// Accounts for a message that has been accepted.
    #[inline(always)]
    pub fn note_message(&mut self, len: usize) {
        self.send_credit.messages -= 1;
        self.counts.sent += 1;
        self.counts.bytes += len as u64;
    }

    /// Counts messages that have taken a fast path.
    #[inline(always)]
    pub fn note_read_in_place(&mut self, count: u32) {
        (self.counts.received, self.heard) =
            (self.counts.received + u64::from(count), self.heard.wrapping_add(count));
    }

    /// Counts a message that takes the general path.
    #[inline]
    pub fn note_received(&mut self, vector: Option<&AddressVector>) {
        self.counts.received += 1;
        if let Some(vector) = vector.filter(|_| self.enrols) {
            self.known_as(vector);
        }
    }

    #[inline]
    pub fn known_as(&mut self, vector: &AddressVector) -> Option<Address> {
        let version = vector.version();
        if self.address.is_none_or(|(stamp, _)| stamp != version) {
            self.find_in(vector, version);
        }
        self.address.map(|(_, address)| address)
    }

    #[cold]
    fn find_in(&mut self, vector: &AddressVector, version: u32) {
        let enrol = || vector.enrol(self.name.as_ref().filter(|_| self.enrols)?).ok();
        self.address =
            vector.source_of(self.source).or_else(enrol).map(|address| (version, address));
    }

    pub fn new(name: Option<Name>) -> Self {
        Self {
            clear: false,
            up: false,
            limits: LaneLimits {
                name: "",
                eager_limit: 0,
                direct_from: 0,
                delivers_at_once: false,
                copies_in_order: false,
            },
            journal: None,
            heard: 0,
            send_credit: SendCredit::default(),
            receive_window: ReceiveWindow::default(),
            source: name.as_ref().map_or(Fingerprint::MIN, Name::fingerprint),
            address: None,
            counts: Counts::default(),
            cursor: Cursor::Between,
            frames: VecDeque::new(),
            queued: VecDeque::new(),
            launching: false,
            unanswered: 0,
            barriers: 0,
            sending: 0,
            copies: 0,
            writes: OrderedWrites::default(),
            inject_waits: false,
            has_moved: false,
            refusals: None,
            is_doomed: false,
            is_dialled: false,
            retirement: None,
            proposal: 0,
            is_parting: false,
            enrols: false,
            serving: 0,
            in_backlog: false,
            put_off: false,
            credit_withheld: false,
            name,
            instance: 0,
        }
    }
}
