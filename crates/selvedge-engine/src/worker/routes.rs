//! Routes to links, and links coming up and going down.

use selvedge_protocol::Name;
use selvedge_transport::{Event, Fault, LaneId, Lanes};

use super::Worker;
use super::journal::{Journal, Phase};
use super::link::Link;
use crate::{ANY, Address, Completion, Error, Failure, Result, flags};

/// Is told that a connected endpoint's link is up, and later why it went down. It is called with the
/// endpoint locked.
pub type Watcher = Box<dyn FnMut(Result<(), Fault>) + Send>;

/// The one peer of a connected endpoint.
#[derive(Default)]
pub(super) enum Connection {
    /// The endpoint reaches many peers, by address.
    #[default]
    None,
    Linked(LaneId, Watcher),
    Ended,
}

impl<T: Lanes> Worker<T> {
    /// The link to `to`, if one has been found since routes last changed.
    #[inline(always)]
    pub(super) fn known_route(&self, to: Address) -> Option<LaneId> {
        self.routes.get(to, self.addresses.as_ref()?.version().wrapping_add(self.reroutings))
    }

    /// The link to `to`, which is dialled if there is none.
    #[inline]
    pub(super) fn route(&mut self, to: Address) -> Result<LaneId> {
        self.known_route(to).map_or_else(|| self.find_route(to), Ok)
    }

    #[cold]
    fn find_route(&mut self, to: Address) -> Result<LaneId> {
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

    fn open_link(&mut self, link: LaneId, name: Name) {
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
    pub fn connect(&mut self, link: LaneId, name: Name, watcher: Watcher) {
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
    pub(super) fn link_to(&self, peer: Address) -> Option<LaneId> {
        if let Connection::Linked(link, _) = self.connection {
            return Some(link);
        }
        self.by_name.get(&self.addresses.as_ref()?.lookup(peer)?.fingerprint()).copied()
    }

    pub(super) fn link_up(&mut self, id: LaneId) {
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

    pub(super) fn link_down(&mut self, link: LaneId, fault: Fault) {
        if self.links.get(link as usize).is_some_and(|link| link.journal.is_some()) {
            self.settle_link(link, true);
            if self.suspend(link, fault) {
                return;
            }
        }
        self.cut(link, Error::Peer(fault));
        if let Connection::Linked(_, watcher) = &mut self.connection {
            watcher(Err(fault));
            self.connection = Connection::Ended;
        }
    }

    /// Closes a link, and fails everything that was on it. The next operation for its peer dials again.
    pub(super) fn cut(&mut self, id: LaneId, error: Error) {
        self.leave_fast_paths();
        self.transport.close(id);
        self.forget_link(id, error);
    }

    /// Drops the events of a connection that has gone.
    pub(super) fn drop_events(&mut self, id: LaneId) {
        let transfers = &self.transfers;
        self.events.retain(|event| match *event {
            Event::Readable(link) | Event::Up(link) | Event::Down(link, _) => link != id,
            Event::Copied(token, _) => transfers.get(token as usize).is_some_and(|a| a.link != id),
        });
    }

    /// The rest of [`Worker::cut`], once the transport has closed the link.
    pub(super) fn forget_link(&mut self, id: LaneId, error: Error) {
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
                Some(spare) => self.by_name.insert(link.source, spare as LaneId),
                None => self.by_name.remove(&link.source),
            };
        }
        let address = self.addresses.as_ref().and_then(|vector| vector.source_of(link.source));
        if link.inject_waits && address.is_some() && !link.up && link.journal.is_none() {
            self.unreachable.insert(link.source, error);
        }
        // A peer that has closed or died would raise this at the end of every job.
        if error != Error::Peer(Fault::Closed) && link.unconfirmed_messages() > 0 {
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
