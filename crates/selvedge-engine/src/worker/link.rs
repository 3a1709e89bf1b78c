//! A link's state, routes to links, and links coming up and going down.

use std::collections::VecDeque;

use selvedge_memory::Target;
use selvedge_protocol::credit::{ReceiveWindow, SendCredit};
use selvedge_protocol::frame::{Header, flag, kind};
use selvedge_protocol::{Fingerprint, Name};
use selvedge_transport::{Event, Fault, LinkId, LinkLimits, Transport};

use super::Worker;
use super::attend::Refusals;
use super::inbound::Cursor;
use super::journal::{Journal, Phase};
use super::ordered::OrderedWrites;
use super::outbound_frame::{OutboundFrame, original_kind};
use super::part::Retirement;
use super::request::LEVELS;
use super::send::MOST_SENDING;
use super::statistics::Counts;
use crate::{ANY, Address, AddressVector, Completion, Error, Failure, Result, flags};

/// Is told that a connected endpoint's link is up, and later why it went down. It is called with the
/// endpoint locked.
pub type Watcher = Box<dyn FnMut(Result<(), Fault>) + Send>;

/// The one peer of a connected endpoint.
#[derive(Default)]
pub(super) enum Connection {
    /// The endpoint reaches many peers, by address.
    #[default]
    None,
    Linked(LinkId, Watcher),
    Ended,
}

pub(super) struct Link {
    /// It is up and nothing waits to be sent, so a frame may go straight out.
    pub clear: bool,
    /// It has a connection.
    pub up: bool,
    /// Present on a link between hosts, once it has been up.
    pub journal: Option<Box<Journal>>,
    /// How many of the peer's numbered frames we have begun to read.
    pub heard: u32,
    pub limits: LinkLimits,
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
    enrols: bool,
    /// `None` while this number is not in use.
    pub name: Option<Name>,
    instance: u64,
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

    /// [`Transport::start_short`], on any link that has no queued frames.
    #[inline(always)]
    pub fn start_short(
        &mut self,
        transport: &mut impl Transport,
        id: LinkId,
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
    fn unconfirmed_messages(&self) -> usize {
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

    fn new(name: Option<Name>) -> Self {
        Self {
            clear: false,
            up: false,
            limits: LinkLimits {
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

impl<T: Transport> Worker<T> {
    /// The link to `to`, if one has been found since routes last changed.
    #[inline(always)]
    pub(super) fn known_route(&self, to: Address) -> Option<LinkId> {
        self.routes.get(to, self.addresses.as_ref()?.version().wrapping_add(self.reroutings))
    }

    /// The link to `to`, which is dialled if there is none.
    #[inline]
    pub(super) fn route(&mut self, to: Address) -> Result<LinkId> {
        self.known_route(to).map_or_else(|| self.find_route(to), Ok)
    }

    #[cold]
    fn find_route(&mut self, to: Address) -> Result<LinkId> {
        let addresses = self.addresses.clone().ok_or(Error::State)?;
        let stamp = addresses.version().wrapping_add(self.reroutings);
        let link = match self.connection {
            Connection::Linked(link, _) if crate::address::index_of(to) == 0 => link,
            Connection::Linked(link, _) => return Ok(link),
            Connection::Ended => return Err(Error::NotConnected),
            Connection::None => {
                let name = addresses.lookup(to).ok_or(Error::UnknownAddress)?;
                match self.by_name.get(&name.fingerprint()) {
                    Some(&link) => {
                        self.cancel_retirement(link);
                        link
                    }
                    None => {
                        self.attention.has_work = true;
                        let link = self.transport.dial(&name)?;
                        self.by_name.insert(name.fingerprint(), link);
                        self.open_link(link, name);
                        link
                    }
                }
            }
        };
        self.routes.set(to, stamp, link);
        Ok(link)
    }

    fn open_link(&mut self, link: LinkId, name: Name) {
        if self.links.len() <= link as usize {
            self.links.resize_with(link as usize + 1, || Link::new(None));
        }
        self.links[link as usize] = Link::new(Some(name));
    }

    /// Refuses operations until [`Worker::connect`].
    pub fn await_connection(&mut self) {
        self.connection = Connection::Ended;
    }

    /// Makes `link`, which is on its way up, the only one.
    pub fn connect(&mut self, link: LinkId, name: Name, watcher: Watcher) {
        self.open_link(link, name);
        self.connection = Connection::Linked(link, watcher);
    }

    /// Ends a connected endpoint's link. Its watcher is not told.
    pub fn disconnect(&mut self) {
        if let Connection::Linked(link, _) = self.connection {
            self.connection = Connection::Ended;
            self.cut(link, Error::Cancelled);
        }
    }

    /// The link to `peer`, if there is one.
    pub(super) fn link_to(&self, peer: Address) -> Option<LinkId> {
        if let Connection::Linked(link, _) = self.connection {
            return Some(link);
        }
        self.by_name.get(&self.addresses.as_ref()?.lookup(peer)?.fingerprint()).copied()
    }

    pub(super) fn link_up(&mut self, id: LinkId) {
        let Some(peer) = self.transport.peer(id) else { return };
        if self.links.get(id as usize).is_none_or(|link| link.name.is_none()) {
            self.open_link(id, peer.name);
        }
        let link = &mut self.links[id as usize];
        (link.up, link.limits, link.instance) = (true, peer.limits, peer.instance);
        if let Some(journal) = &mut link.journal {
            journal.phase = Phase::Greeting;
            self.send_acknowledgements(id);
            return self.note_leaving(id);
        }
        link.journal = (!peer.limits.delivers_at_once).then(|| Journal::new(peer.can_resume));
        (link.is_dialled, link.enrols) = (peer.is_dialled, self.options.enrol_peers);
        // One that was forgotten while it was being dialled stays so.
        if let Some(addresses) = self.addresses.as_ref().filter(|_| link.retirement.is_none()) {
            link.known_as(addresses);
        }
        self.unreachable.remove(&link.source);
        // A name keeps its link, and so its order, unless another endpoint has taken the name.
        let current = self.by_name.entry(link.source).or_insert(id);
        let rival = &self.links[*current as usize];
        if (rival.up || rival.journal.is_some()) && rival.instance != peer.instance {
            *current = id;
            self.reroutings = self.reroutings.wrapping_add(1);
        }
        if let Connection::Linked(_, watcher) = &mut self.connection {
            watcher(Ok(()));
        }
        self.grant_credit(id);
        // This also has it give back the queue in which its first requests waited.
        if !self.links[id as usize].queued.is_empty() {
            self.note_backlog(id);
            self.pump(id);
        }
    }

    pub(super) fn link_down(&mut self, link: LinkId, fault: Fault) {
        if self.links.get(link as usize).is_some_and(|link| link.journal.is_some()) {
            self.settle_link(link, true);
            if self.suspend(link, fault) {
                return;
            }
        }
        self.cut(link, Error::Link(fault));
        if let Connection::Linked(_, watcher) = &mut self.connection {
            watcher(Err(fault));
            self.connection = Connection::Ended;
        }
    }

    /// Closes a link, and fails everything that was on it. The next operation for its peer dials again.
    pub(super) fn cut(&mut self, id: LinkId, error: Error) {
        self.leave_fast_paths();
        self.transport.close(id);
        self.forget_link(id, error);
    }

    /// Drops the events of a connection that has gone.
    pub(super) fn drop_events(&mut self, id: LinkId) {
        let transfers = &self.transfers;
        self.events.retain(|event| match *event {
            Event::Readable(link) | Event::Up(link) | Event::Down(link, _) => link != id,
            Event::Copied(token, _) => transfers.get(token as usize).is_some_and(|a| a.link != id),
        });
    }

    /// The rest of [`Worker::cut`], once the transport has closed the link.
    pub(super) fn forget_link(&mut self, id: LinkId, error: Error) {
        self.drop_events(id);
        let Some(link) = self.links.get_mut(id as usize) else { return };
        let link = std::mem::replace(link, Link::new(None));
        self.leaving.retain(|&other| other != id);
        self.timer.links.retain(|&other| other != id);
        self.suspended.retain(|&other| other != id);
        self.retired.retain(|&other| other != id);
        self.held_back.retain(|&(other, ..)| other != id);
        self.backlog.retain(|&other| other != id);
        self.credit_withheld.retain(|&other| other != id);
        self.blocked_on_memory.retain(|&other| other != id);
        self.window_pool += link.receive_window.borrowed();
        self.statistics.add(link.limits.name, &link.counts);
        self.reroutings = self.reroutings.wrapping_add(1);
        if self.by_name.get(&link.source) == Some(&id) {
            let is_spare = |other: &Link| other.up && other.source == link.source;
            match self.links.iter().position(is_spare) {
                Some(spare) => self.by_name.insert(link.source, spare as LinkId),
                None => self.by_name.remove(&link.source),
            };
        }
        let address = self.addresses.as_ref().and_then(|vector| vector.source_of(link.source));
        if link.inject_waits && address.is_some() && !link.up && link.journal.is_none() {
            self.unreachable.insert(link.source, error);
        }
        // A peer that has closed or died would raise this at the end of every job.
        if error != Error::Link(Fault::Closed) && link.unconfirmed_messages() > 0 {
            self.report_loss(address.unwrap_or(ANY), error);
        }
        self.fail_requests(id, error, address.unwrap_or(ANY));
        self.fail_transfers(id, error);
    }

    /// Tells each queue once that messages to `peer` which had completed may not have arrived.
    fn report_loss(&mut self, peer: Address, error: Error) {
        log::warn!("messages that had been sent may not have arrived: {error}");
        self.attention.loss = Some(error);
        if self.is_closing() {
            return;
        }
        let (mut told, completion) =
            (Vec::new(), Completion { source: peer, ..Completion::new(0, flags::SEND) });
        for (_, bindings) in &self.senders {
            let Some(queue) = &bindings.queue else {
                bindings.fail(Failure::new(completion, error));
                continue;
            };
            if !told.contains(&std::sync::Arc::as_ptr(queue)) {
                told.push(std::sync::Arc::as_ptr(queue));
                queue.push_failure(Failure::new(completion, error));
            }
        }
    }
}
