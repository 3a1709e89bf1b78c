//! Datagram endpoints. A message is one UDP datagram with nothing added, so any socket can be a peer.

mod multicast;
mod wire;

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{self, SocketType};
use selvedge_engine::{
    AddressVector, Attachment, Completion, CompletionBindings, Error, Failure, Name, Progress,
    Receive, Reservation, Result, Send, Sleeper,
};
use selvedge_ffi::*;
use selvedge_process::service::{Client, Registration};
use selvedge_process::{Descriptor, Lock};

use crate::operation::Operation;
use crate::provider::offer::{DATAGRAM_SIZE, INJECT_SIZE};
use crate::{boundary, socket};

struct Enabled {
    vector: Arc<AddressVector>,
    transmit: CompletionBindings,
    receive: CompletionBindings,
    /// Room for the results of posted receives.
    reservation: Reservation,
    caps: u64,
    /// With automatic progress.
    registration: Option<Registration>,
}

struct Membership {
    group: SocketAddr,
    /// The socket that hears it, if it has one of its own.
    socket: Option<Descriptor>,
    /// Whether it was the endpoint's own socket that joined.
    shares_socket: bool,
}

struct State {
    socket: Descriptor,
    groups: HashMap<fi_addr_t, Membership>,
    posted: VecDeque<Receive>,
    /// Those that watch our sockets. They do so only while there is a buffer for what comes.
    sleepers: Vec<Arc<Sleeper>>,
    enabled: Option<Enabled>,
}

pub struct Datagrams {
    pub address: SocketAddr,
    /// Empty once the endpoint has closed.
    state: Lock<Option<State>>,
    attachments: Lock<Vec<Attachment>>,
}

impl Datagrams {
    pub fn open(address: SocketAddr, traffic_class: Option<u8>) -> std::io::Result<Arc<Self>> {
        let socket = socket::open(address, SocketType::DGRAM)?;
        socket::set_traffic_class(&socket, traffic_class);
        net::bind(&socket, &address)?;
        let address = socket::local_address(&socket)?;
        let (groups, posted, sleepers) = Default::default();
        let state = State { socket, groups, posted, sleepers, enabled: None };
        Ok(Arc::new(Self { address, state: Lock::new(Some(state)), attachments: Lock::default() }))
    }

    fn with<T>(&self, work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        work(self.state.lock()?.as_mut().ok_or(Error::State)?)
    }

    pub fn enable(
        self: &Arc<Self>,
        vector: Arc<AddressVector>,
        transmit: CompletionBindings,
        receive: CompletionBindings,
        caps: u64,
        is_automatic: bool,
    ) -> boundary::Result {
        *self.attachments.lock()? = receive.attach(&(self.clone() as _))?;
        let registration =
            is_automatic.then(|| Registration::new(Arc::downgrade(self) as _)).transpose()?;
        let mut reservation = Reservation::default();
        reservation.include(&receive)?;
        Ok(self.with(|state| {
            registration.iter().try_for_each(|registration| registration.watch(&state.socket))?;
            state.enabled =
                Some(Enabled { vector, transmit, receive, reservation, caps, registration });
            Ok(())
        })?)
    }

    pub fn stop(&self) {
        let _ = self.attachments.lock().map(|mut attachments| attachments.clear());
        let _ = self.state.lock().map(|mut state| state.take());
    }

    pub fn start(&self, operation: &mut Operation) -> Result {
        const LACKING: u64 = FI_TAGGED | FI_REMOTE_CQ_DATA;
        self.with(|state| match operation {
            _ if state.enabled.is_none() => Err(Error::State),
            Operation::Send(send) if send.flags & LACKING == 0 => state.send(send),
            Operation::Receive(receive) if receive.flags & LACKING == 0 => state.post(receive),
            _ => Err(Error::System(FI_ENOSYS)),
        })
    }

    pub fn cancel(&self, context: usize) {
        let _ = self.with(|state| {
            // From both ends, since a program cancels its receives in order or in reverse.
            let len = state.posted.len();
            let mut indexes = (0..len.div_ceil(2)).flat_map(|index| [index, len - 1 - index]);
            let index = indexes.find(|&index| state.posted[index].context == context);
            index.and_then(|index| state.posted.remove(index)).ok_or(Error::NoMessage)?;
            let failure =
                Failure::new(Completion::new(context, FI_RECV | FI_MSG), Error::Cancelled);
            state.enabled.as_ref().map(|enabled| enabled.receive.fail(failure)).ok_or(Error::State)
        });
    }
}

impl State {
    fn sockets(&self) -> impl Iterator<Item = &Descriptor> {
        self.groups.values().filter_map(|joined| joined.socket.as_ref()).chain([&self.socket])
    }

    fn send(&self, send: &Send) -> Result {
        let enabled = self.enabled.as_ref().ok_or(Error::State)?;
        let longest = if send.flags & FI_INJECT != 0 { INJECT_SIZE } else { DATAGRAM_SIZE };
        if send.buffer.len() > longest {
            return Err(Error::TooLong);
        }
        let peer = (send.to >> 32 == 0).then(|| enabled.vector.lookup(send.to)).flatten();
        let group = self.groups.get(&send.to).map(|joined| Name::Ip(joined.group));
        let Some(Name::Ip(to)) = group.or(peer) else { return Err(Error::UnknownAddress) };
        enabled.transmit.admit()?;
        wire::send(&self.socket, &send.buffer, to)?;
        enabled.transmit.succeed(Completion::new(send.context, FI_SEND | FI_MSG), send.flags);
        Ok(())
    }

    fn post(&mut self, receive: &mut Receive) -> Result {
        if receive.flags & (FI_MULTI_RECV | FI_PEEK | FI_CLAIM | FI_DISCARD) != 0 {
            return Err(Error::Flags);
        }
        let enabled = self.enabled.as_mut().ok_or(Error::State)?;
        enabled.receive.admit()?;
        enabled.reservation.cover((self.posted.len() + 1).next_power_of_two())?;
        self.posted.push_back(std::mem::take(receive));
        if self.posted.len() == 1 {
            let waiting = self.sleepers.iter().filter(|sleeper| sleeper.is_waiting());
            waiting.for_each(|sleeper| self.watch(sleeper));
            let registration = self.enabled.iter().flat_map(|enabled| &enabled.registration);
            registration.for_each(Registration::request);
        }
        Ok(())
    }

    fn watch(&self, sleeper: &Sleeper) {
        for socket in self.sockets() {
            if self.posted.is_empty() {
                sleeper.unwatch(socket.as_fd())
            } else {
                _ = sleeper.watch(socket.as_fd())
            }
        }
    }

    /// Fills the oldest receive, if a datagram is there for it.
    fn receive(&mut self) -> Option<()> {
        let (receive, enabled) = (self.posted.front()?, self.enabled.as_ref()?);
        let (len, from) =
            self.sockets().find_map(|socket| wire::receive(socket, &receive.buffer))?;
        let from = Name::Ip(from);
        let source =
            (enabled.caps & FI_SOURCE != 0).then(|| enabled.vector.source_of(from.fingerprint()));
        let completion = Completion {
            len: len.min(receive.buffer.len()),
            buf: receive.buffer.address(),
            source: source.flatten().unwrap_or(FI_ADDR_NOTAVAIL),
            ..Completion::new(receive.context, FI_RECV | FI_MSG)
        };
        if len > completion.len {
            let failure = Failure::new(completion, Error::Truncated);
            enabled.receive.fail(Failure { overflow: len - completion.len, ..failure });
        } else if source == Some(None) && enabled.caps & FI_SOURCE_ERR != 0 {
            let failure = Failure::new(completion, Error::System(FI_EADDRNOTAVAIL));
            enabled.receive.fail(Failure { source_name: Some(from), ..failure });
        } else {
            enabled.receive.succeed(completion, receive.flags);
        }
        self.posted.pop_front().map(drop)
    }
}

impl Progress for Datagrams {
    fn progress(&self) -> bool {
        self.with(|state| Ok(std::iter::from_fn(|| state.receive()).count() > 0)) == Ok(true)
    }

    fn arm(&self, sleeper: &Arc<Sleeper>) -> bool {
        let _ = self.with(|state| {
            if !state.sleepers.iter().any(|known| Arc::ptr_eq(known, sleeper)) {
                state.sleepers.push(sleeper.clone());
            }
            state.watch(sleeper);
            Ok(())
        });
        true
    }

    fn forget(&self, sleeper: &Arc<Sleeper>) {
        let _ = self.with(|state| {
            state.sleepers.retain(|known| !Arc::ptr_eq(known, sleeper));
            state.sockets().for_each(|socket| sleeper.unwatch(socket.as_fd()));
            Ok(())
        });
    }
}

impl Client for Datagrams {
    fn on_ready(&self, _: bool) -> Option<Duration> {
        self.progress();
        None
    }
}
