//! From addresses to peers, and peers coming and going.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use selvedge_protocol::{Fingerprint, Name};
use selvedge_transport::{Fault, Lanes, PeerInfo};

use super::claims::Claims;
use super::journal::Journal;
use super::state::Phase;
use super::{Peer, PeerId, Peers};
use crate::address::{AddressCache, index_of};
use crate::{ANY, Address, AddressVector, Error, Options, Result};

/// Up to this many peers, their table grows sixteenfold.
const MANY: PeerId = 256;

/// How far the lanes of a process have reached.
#[derive(Clone, Copy)]
pub enum Contact {
    /// It has had none.
    None,
    /// To peers on its own host.
    Local,
    /// To another host.
    Remote,
}

static FARTHEST: AtomicU8 = AtomicU8::new(0);

impl Contact {
    /// That of this process, by any endpoint that it has had.
    pub fn so_far() -> Self {
        [Self::None, Self::Local, Self::Remote][usize::from(FARTHEST.load(Relaxed))]
    }
}

/// Is told that a connected endpoint's lane is up, and later why it went down. It is called with the
/// endpoint locked.
pub type Watcher = Box<dyn FnMut(Result<(), Fault>) + Send>;

/// The one peer of a connected endpoint.
#[derive(Default)]
enum Connection {
    /// The endpoint reaches many peers, by address.
    #[default]
    None,
    To(PeerId, Watcher),
    Ended,
}

#[derive(Default)]
pub(super) struct Routes {
    addresses: Option<Arc<AddressVector>>,
    known: AddressCache<PeerId>,
    /// Added to the address vector's version to stamp what is known.
    changes: u32,
    /// The peer that new operations for each name go to.
    pub by_name: HashMap<Fingerprint, PeerId>,
    claims: Claims,
    /// Why a dial that an inject was waiting for has failed, until that is tried again.
    pub unreachable: HashMap<Fingerprint, Error>,
    connection: Connection,
    /// Flushes under way. They refuse new operations, which could keep them from ever ending.
    flushes: u32,
    enrols: bool,
    /// The program learns its callers' names from us.
    names_strangers: bool,
}

impl Routes {
    pub fn new(options: &Options) -> Self {
        let enrols = options.enrol_peers;
        Self { enrols, names_strangers: enrols || options.report_strangers, ..Self::default() }
    }

    #[inline(always)]
    pub fn addresses(&self) -> Option<&AddressVector> {
        self.addresses.as_deref()
    }

    fn note_change(&mut self) {
        self.changes = self.changes.wrapping_add(1);
    }
}

/// What is left to be said of a peer that has been forgotten.
pub(crate) struct Gone {
    pub address: Address,
    /// Messages to it that had completed may not have arrived.
    pub has_unconfirmed_messages: bool,
}

impl<T: Lanes> Peers<T> {
    pub fn set_addresses(&mut self, addresses: Arc<AddressVector>) {
        self.routes.addresses = Some(addresses);
    }

    pub fn has_addresses(&self) -> bool {
        self.routes.addresses.is_some()
    }

    /// The peer at `to`, if it has been found since routes last changed.
    #[inline(always)]
    pub fn known_route(&self, to: Address) -> Option<PeerId> {
        let routes = &self.routes;
        routes.known.get(to, routes.addresses()?.version().wrapping_add(routes.changes))
    }

    /// The peer at `to`, which is dialled if need be.
    #[inline]
    pub fn route(&mut self, to: Address) -> Result<PeerId> {
        self.known_route(to).map_or_else(|| self.find_route(to), Ok)
    }

    #[cold]
    fn find_route(&mut self, to: Address) -> Result<PeerId> {
        let addresses = self.routes.addresses.clone().ok_or(Error::State)?;
        let stamp = addresses.version().wrapping_add(self.routes.changes);
        let id = match self.routes.connection {
            Connection::Ended => return Err(Error::NotConnected),
            _ if self.routes.flushes > 0 => return Err(Error::Again),
            Connection::To(id, _) if index_of(to) == 0 => id,
            Connection::To(id, _) => return Ok(id),
            Connection::None => {
                let name = addresses.lookup(to).ok_or(Error::UnknownAddress)?;
                let found = self.named(name.fingerprint());
                if let Some(id) =
                    found.inspect_err(|error| log::warn!("not sending to {name}: {error}"))?
                {
                    self.cancel_retirement(id);
                    id
                } else if addresses.is_firewalled(to) {
                    return Err(Error::Firewalled);
                } else {
                    self.has_work = true;
                    let id = self.network.dial(&name)?;
                    self.routes.by_name.insert(name.fingerprint(), id);
                    self.add(id, name);
                    id
                }
            }
        };
        self.routes.known.set(to, stamp, id);
        Ok(id)
    }

    /// The peer that has `name`, or else the one that claims it.
    fn named(&self, name: Fingerprint) -> Result<Option<PeerId>> {
        match self.routes.by_name.get(&name) {
            Some(&id) if self[id].claim != Some(name) => Ok(Some(id)),
            holder => Ok(self.routes.claims.claimant(name)?.map(|id| *holder.unwrap_or(&id))),
        }
    }

    /// What a caller is known as. One whose name may be another's too goes by where it calls from, unless
    /// that would hide it from a program that knows it by that name, or can learn no other.
    fn name_of_caller(&self, info: &PeerInfo) -> Name {
        let (routes, claim) = (&self.routes, info.name.fingerprint());
        let is_taken =
            routes.by_name.get(&claim).is_some_and(|&it| self[it].instance != info.instance);
        let is_listed = || routes.addresses().is_some_and(|it| it.source_of(claim).is_some());
        let seen_as = info.seen_as.filter(|_| is_taken || routes.names_strangers && !is_listed());
        seen_as.map_or_else(|| info.name.clone(), Name::Ip)
    }

    /// The peer at `to`, if there is one.
    pub fn find(&self, to: Address) -> Option<PeerId> {
        if let Connection::To(id, _) = self.routes.connection {
            return Some(id);
        }
        self.named(self.routes.addresses()?.lookup(to)?.fingerprint()).ok()?
    }

    /// Fails, once, if the dial that an inject for `to` was waiting for has failed.
    #[inline]
    pub fn take_dial_failure(&mut self, to: Address) -> Result {
        let routes = &mut self.routes;
        let name = || routes.addresses.as_ref()?.lookup(to);
        let name = (!routes.unreachable.is_empty()).then(name).flatten();
        name.and_then(|name| routes.unreachable.remove(&name.fingerprint())).map_or(Ok(()), Err)
    }

    /// Refuses new operations from the start of a flush until its end.
    pub fn note_flush(&mut self, is_start: bool) {
        self.routes.flushes =
            self.routes.flushes.wrapping_add_signed(if is_start { 1 } else { -1 });
        self.routes.note_change();
    }

    fn add(&mut self, id: PeerId, name: Name) {
        if id as usize >= self.table.capacity() && id < MANY {
            // Room that is never touched costs nothing, and each step would leave the last one's pages behind.
            self.table.reserve(self.table.len() * 15);
        }
        self.table.resize_with(self.table.len().max(id as usize + 1), Peer::default);
        self[id] = Peer::new(name);
    }

    /// Makes the peer on `id`, whose lane is on its way up, the only one.
    pub fn connect(&mut self, id: PeerId, name: Name, watcher: Watcher) {
        self.add(id, name);
        self.routes.connection = Connection::To(id, watcher);
    }

    /// Refuses operations until [`Peers::connect`], and gives the peer and the watcher that there were.
    pub fn end_connection(&mut self) -> Option<(PeerId, Watcher)> {
        let before = std::mem::replace(&mut self.routes.connection, Connection::Ended);
        if let Connection::To(id, watcher) = before { Some((id, watcher)) } else { None }
    }

    pub fn is_connected(&self) -> bool {
        matches!(self.routes.connection, Connection::To(..))
    }

    /// A lane has come up. This says whether it is its peer's first.
    pub fn lane_up(&mut self, id: PeerId) -> bool {
        let Some(info) = self.network.peer(id) else { return false };
        if self.get(id).is_none() {
            self.add(id, self.name_of_caller(&info));
        }
        let peer = &mut self[id];
        (peer.limits, peer.instance) = (info.limits, info.instance);
        if peer.phase != Phase::Dialling {
            if peer.phase == Phase::Broken {
                self.greet(id);
            }
            return false;
        }
        peer.journal = (!info.limits.delivers_at_once).then(|| Journal::new(info.can_resume));
        let contact = if peer.is_remote() { Contact::Remote } else { Contact::Local };
        FARTHEST.fetch_max(contact as u8, Relaxed);
        (peer.phase, peer.is_reading) = (Phase::Open, !info.is_resumed);
        (peer.is_dialled, peer.is_firewalled) = (info.is_dialled, info.is_firewalled);
        peer.renew_credit_if_stock();
        // Only the peer had it up when it broke.
        if info.is_resumed {
            self.suspended.push(id);
            self.greet(id);
        }
        let (peer, routes) = (&mut self.table[id as usize], &mut self.routes);
        (peer.enrols, peer.claim) = (routes.enrols, info.seen_as.map(|_| info.name.fingerprint()));
        if let Some(claim) = peer.claim {
            routes.claims.add(claim, id, info.instance);
        }
        // One that was removed while it was being dialled stays so.
        if let Some(addresses) = routes.addresses().filter(|_| peer.retirement.is_none()) {
            peer.known_as(addresses);
        }
        routes.unreachable.remove(&peer.source());
        // A name keeps its peer, and so its order, unless another endpoint has taken the name.
        let (source, claim) = (peer.source(), peer.claim);
        let current = routes.by_name.entry(source).or_insert(id);
        let rival = &self.table[*current as usize];
        if rival.phase != Phase::Dialling && rival.instance != info.instance {
            *current = id;
            routes.note_change();
        }
        // What was routed by a claim may be wrong now.
        if routes.claims.claimant(claim.unwrap_or(source)) != Ok(None) {
            routes.note_change();
        }
        if let Connection::To(_, watcher) = &mut routes.connection {
            watcher(Ok(()));
        }
        // This also has it give back the queue in which its first requests waited.
        if self[id].has_backlog() {
            self.note_backlog(id);
        }
        true
    }

    /// Opens a new lane with `RESUME`.
    fn greet(&mut self, id: PeerId) {
        self[id].phase = Phase::Greeting;
        self.send_acknowledgements(id);
        self.note_unsettled(id);
    }

    /// Forgets a peer whose lane has been closed. The next operation for its name dials again.
    pub fn remove(&mut self, id: PeerId, error: Error) -> Option<Gone> {
        self.forget_lane(id);
        let peer = std::mem::take(self.table.get_mut(id as usize)?);
        let (journals, withheld) = (&mut self.timer.journals, &mut self.credit_withheld);
        for list in
            [&mut self.unsettled, &mut self.suspended, &mut self.backlog, journals, withheld]
        {
            list.retain(|&other| other != id);
        }
        self.retired.retain(|&other| other != id);
        self.window_pool += peer.receive_window.borrowed();
        self.statistics.add(peer.limits.name, &peer.counts);
        let (routes, source) = (&mut self.routes, peer.source());
        routes.note_change();
        peer.claim.inspect(|&claim| routes.claims.remove(claim, id));
        routes
            .addresses()
            .filter(|_| peer.is_firewalled)
            .inspect(|it| _ = it.set_firewalled(source));
        if routes.by_name.get(&source) == Some(&id) {
            match self.table.iter().position(|it| it.has_lane() && it.source() == source) {
                Some(spare) => routes.by_name.insert(source, spare as PeerId),
                None => routes.by_name.remove(&source),
            };
        }
        let address = routes.addresses().and_then(|vector| vector.source_of(source));
        if peer.order.inject_waits && address.is_some() && peer.phase == Phase::Dialling {
            routes.unreachable.insert(source, error);
        }
        let has_unconfirmed_messages = peer.has_unconfirmed_messages();
        Some(Gone { address: address.unwrap_or(ANY), has_unconfirmed_messages })
    }
}
