//! A link's state, routes to links, and links coming up and going down.

use std::collections::VecDeque;

use selvedge_protocol::credit::{Account, Allowance};
use selvedge_protocol::{Fingerprint, Name};
use selvedge_transport::{Event, Fault, LinkId, Traits, Transport};

use super::Worker;
use super::inbound::Cursor;
use super::outbound::Parcel;
use super::request::LEVELS;
use super::statistics::Counts;
use crate::{Address, AddressVector, Error, Result, flags};

/// Hears that a connected endpoint's link is up, and later why it went down. It is called with the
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
    pub up: bool,
    pub traits: Traits,
    pub allowance: Allowance,
    pub account: Account,
    /// The peer as the matcher knows it.
    pub source: Fingerprint,
    /// What completions call it, as of one version of the address vector.
    address: Option<(u32, Address)>,
    pub counts: Counts,
    pub cursor: Cursor,
    /// Frames that are ready to go. Only the first can be partly sent.
    pub parcels: VecDeque<Parcel>,
    /// Requests that have yet to become parcels, in the order in which they were accepted.
    pub queued: VecDeque<u32>,
    /// A request is among the parcels.
    pub launching: bool,
    /// One-sided requests that the peer has not answered, and one that later requests must wait for.
    pub unanswered: u32,
    pub barrier: Option<u32>,
    /// The peer's one-sided requests that we have not answered.
    pub serving: u32,
    pub in_backlog: bool,
    /// Its last turn left a message unread.
    pub put_off: bool,
    pub starved: bool,
    /// `None` while this number is not in use.
    pub name: Option<Name>,
    instance: u64,
}

impl Link {
    #[inline(always)]
    pub fn is_between_frames(&self) -> bool {
        self.up && matches!(self.cursor, Cursor::Between)
    }

    /// Whether a message with these flags may go straight out, and is complete once it has.
    #[inline(always)]
    pub fn completes_at_once(&self, asked: u64) -> bool {
        let is_plain = match asked & (LEVELS | flags::FENCE) {
            0 => true,
            flags::TRANSMIT_COMPLETE => self.traits.delivers_at_once,
            _ => false,
        };
        is_plain && self.clear && self.allowance.messages > 0
    }

    /// Accounts for a message that has been accepted.
    #[inline(always)]
    pub fn note_message(&mut self, len: usize) {
        self.allowance.messages -= 1;
        self.counts.sent += 1;
        self.counts.bytes += len as u64;
    }

    #[inline]
    pub fn known_as(&mut self, vector: &AddressVector) -> Option<Address> {
        let version = vector.version();
        if self.address.is_none_or(|(stamp, _)| stamp != version) {
            self.address = vector.source_of(self.source).map(|address| (version, address));
        }
        self.address.map(|(_, address)| address)
    }

    fn new(name: Option<Name>) -> Self {
        Self {
            clear: false,
            up: false,
            traits: Traits { name: "", eager_limit: 0, direct_from: 0, delivers_at_once: false },
            allowance: Allowance::default(),
            account: Account::default(),
            source: name.as_ref().map_or(Fingerprint::MIN, Name::fingerprint),
            address: None,
            counts: Counts::default(),
            cursor: Cursor::Between,
            parcels: VecDeque::new(),
            queued: VecDeque::new(),
            launching: false,
            unanswered: 0,
            barrier: None,
            serving: 0,
            in_backlog: false,
            put_off: false,
            starved: false,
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
                    Some(&link) => link,
                    None => {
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

    pub fn abandon_peer(&mut self, peer: Address) {
        let name = self.addresses.as_ref().and_then(|addresses| addresses.lookup(peer));
        if let Some(&link) = name.and_then(|name| self.by_name.get(&name.fingerprint())) {
            self.cut(link, Error::Cancelled);
        }
    }

    pub(super) fn link_up(&mut self, id: LinkId) {
        let Some(peer) = self.transport.peer(id) else { return };
        if self.links.get(id as usize).is_none_or(|link| link.name.is_none()) {
            self.open_link(id, peer.name);
        }
        let link = &mut self.links[id as usize];
        (link.up, link.traits, link.instance) = (true, peer.traits, peer.instance);
        if let (Some(addresses), Some(name), true) =
            (&self.addresses, &link.name, self.options.enrol_peers)
        {
            let _ = addresses.enrol(name);
        }
        // A name keeps its link, and so its order, unless another endpoint has taken the name.
        let current = self.by_name.entry(link.source).or_insert(id);
        let rival = &self.links[*current as usize];
        if rival.up && rival.instance != peer.instance {
            *current = id;
            self.reroutings = self.reroutings.wrapping_add(1);
        }
        if let Connection::Linked(_, watcher) = &mut self.connection {
            watcher(Ok(()));
        }
        // This also has it give back the queue in which its first requests waited.
        self.note_backlog(id);
        self.pump(id);
    }

    pub(super) fn link_down(&mut self, link: LinkId, fault: Fault) {
        self.cut(link, Error::Link(fault));
        if let Connection::Linked(_, watcher) = &mut self.connection {
            watcher(Err(fault));
            self.connection = Connection::Ended;
        }
    }

    /// Closes a link, and fails everything that was on it. The next operation for its peer dials again.
    pub(super) fn cut(&mut self, id: LinkId, error: Error) {
        self.transport.close(id);
        let arrivals = &self.arrivals;
        self.events.retain(|event| match *event {
            Event::Readable(link) | Event::Up(link) | Event::Down(link, _) => link != id,
            Event::Copied(token, _) => arrivals.get(token as usize).is_some_and(|a| a.link != id),
        });
        let Some(link) = self.links.get_mut(id as usize) else { return };
        let link = std::mem::replace(link, Link::new(None));
        self.backlog.retain(|&other| other != id);
        self.starved.retain(|&other| other != id);
        self.hungry.retain(|&other| other != id);
        self.window_pool += link.account.borrowed();
        self.statistics.add(link.traits.name, &link.counts);
        self.reroutings = self.reroutings.wrapping_add(1);
        if self.by_name.get(&link.source) == Some(&id) {
            let is_spare = |other: &Link| other.up && other.source == link.source;
            match self.links.iter().position(is_spare) {
                Some(spare) => self.by_name.insert(link.source, spare as LinkId),
                None => self.by_name.remove(&link.source),
            };
        }
        let lost = self.fail_requests(id, error);
        if let Some(name) = link.name.filter(|_| lost > 0) {
            log::warn!("{lost} injected operations for {name} have failed: {error}");
        }
        self.fail_arrivals(id, error);
    }
}
