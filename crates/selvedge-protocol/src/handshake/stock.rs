//! Meeting an endpoint of stock libfabric's `tcp` provider, on the port that serves our own.
//!
//! A dialler that would talk to stock opens with a marked [greeting](crate::greeting). Stock accepts it, and
//! frames follow. Selvedge sees the mark and says `Hello`, so the greeting costs it no round trip.
//!
//! ```text
//! dialler                     acceptor
//!   greeting ----------------->
//!          <-------------------  Hello
//!   Hello, Terms ------------->
//!          <-------------------  Terms
//! ```

use super::host::Result;
use super::steps::{Handshake, Step};
use super::{Driver, HandshakeError, Hello, Host, Identity, Role, STOCK, State, TCP};
use crate::greeting::{self, ACCEPT, Decoded, Greeting, REJECT, REQUEST, Speaker};
use crate::{Fault, Name};

/// The data of a greeting between endpoints that reach their peers by address.
#[derive(Clone, Copy, Default)]
struct Introduction {
    is_firewalled: bool,
    /// Where the dialler listens, at the address that it calls from.
    port: u16,
    /// It tells a new endpoint at an address from the one before.
    pid: u32,
}

impl Introduction {
    /// The first byte is a version, of which 0 has no rendezvous.
    fn encode(self) -> Vec<u8> {
        [&[0, self.is_firewalled.into()][..], &self.port.to_be_bytes(), &self.pid.to_be_bytes()]
            .concat()
    }

    fn decode(data: &[u8]) -> Option<Self> {
        let &[_, features, high, low, a, b, c, d] = data else { return None };
        let (port, pid) = (u16::from_be_bytes([high, low]), u32::from_be_bytes([a, b, c, d]));
        Some(Self { is_firewalled: features & 1 != 0, port, pid })
    }
}

impl Identity {
    /// Why it can have no stock peer, if it cannot.
    pub fn bars_stock(&self) -> Option<&'static str> {
        if !self.key.is_empty() {
            Some("it is stock libfabric, which cannot prove a key")
        } else if !self.transports.contains(&TCP) {
            Some("it is stock libfabric, and this endpoint sends no frames by TCP")
        } else {
            None
        }
    }

    fn introduction(&self) -> Vec<u8> {
        let port = self.name.address().map_or(0, |address| address.port());
        // Stock takes 0 for a peer that has yet to answer.
        let pid = self.instance as u32 | 1;
        Introduction { is_firewalled: self.is_firewalled, port, pid }.encode()
    }
}

impl Handshake {
    /// Ends it with a stock peer, which has this name. One that `may_be_another` is known by its socket.
    fn agree_with_stock(&mut self, name: Name, theirs: Introduction, may_be_another: bool) {
        self.hello = Some(Hello {
            instance: theirs.pid.into(),
            nonce: [0; 16],
            name,
            transports: Vec::new(),
            rails: Vec::new(),
            from: self.channel.addresses.map(|(_, seen)| seen).filter(|_| !may_be_another),
            is_firewalled: theirs.is_firewalled,
        });
        (self.transport, self.step, self.deadline) = (STOCK, Step::Agreed, None);
    }
}

fn refused(reason: &str) -> HandshakeError {
    HandshakeError::Final(Fault::Refused, reason.into())
}

impl<H: Host> Driver<'_, H> {
    /// Opens a dial with a greeting if stock may answer it, and says whether it has.
    pub(super) fn open_for_stock(&mut self, dial: &Handshake) -> Result<bool> {
        let identity = &self.all.identity;
        let is_first = !self.all.resumes(dial) && self.all.branch(dial.lane).is_none();
        let may_be_stock = identity.bars_stock().is_none()
            && self.may_hear_greeting(dial)
            && is_first
            && !(dial.is_guessing() || dial.has_proposed());
        may_be_stock.then(|| self.send_greeting(dial, REQUEST)).transpose().map(|it| it.is_some())
    }

    fn send_greeting(&mut self, handshake: &Handshake, kind: u8) -> Result {
        let data = &self.all.identity.introduction();
        self.host
            .send(handshake.lane, &Greeting { kind, speaker: Speaker::Addressed, data }.encode())
    }

    /// Whether nothing has been said yet that rules one out.
    pub(super) fn may_hear_greeting(&self, handshake: &Handshake) -> bool {
        handshake.step == Step::AwaitingHello
            && handshake.transcript.is_empty()
            && self.all.identity.listens
            && handshake.channel.addresses.is_some()
    }

    /// Acts on a greeting if the input starts with one. False means that more must come first.
    pub(super) fn hear_greeting(&mut self, handshake: &mut Handshake) -> Result<bool> {
        while handshake.input.first().is_none_or(|&first| first == greeting::VERSION) {
            let missing = match Greeting::decode(&handshake.input) {
                // No more than the shortest record has.
                Decoded::Missing(_) if handshake.input.is_empty() => 8,
                Decoded::Missing(missing) => missing,
                Decoded::Foreign(reason) => {
                    return Err(HandshakeError::Final(Fault::ProtocolViolation, reason.into()));
                }
                Decoded::Whole(Greeting { kind, speaker, data }) => {
                    let theirs = Introduction::decode(data);
                    handshake.input.clear();
                    return self.on_greeting(handshake, (kind, speaker), theirs).map(|()| true);
                }
            };
            if !self.receive_more(handshake, missing)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn on_greeting(
        &mut self,
        handshake: &mut Handshake,
        (kind, speaker): (u8, Speaker),
        theirs: Option<Introduction>,
    ) -> Result {
        let is_patient = self.now - handshake.began < self.all.identity.peer_timeout;
        match (handshake.role, kind, speaker, theirs, handshake.target.clone()) {
            (Role::Acceptor, REQUEST, Speaker::Addressed, ..) => self.say_hello(handshake),
            (Role::Acceptor, REQUEST, Speaker::Stock, Some(theirs), _) => {
                let outcome = self.admit_stock(handshake, theirs);
                let kind = if outcome.is_ok() { ACCEPT } else { REJECT };
                let sent = self.send_greeting(handshake, kind);
                outcome.and(sent)
            }
            (Role::Dialler, ACCEPT, Speaker::Stock, Some(theirs), Some(name)) => {
                // It sends our own features back.
                handshake.agree_with_stock(
                    name,
                    Introduction { is_firewalled: false, ..theirs },
                    false,
                );
                Ok(())
            }
            // It is dialling us too, or has yet to see the end of an earlier connection.
            (Role::Dialler, REJECT, Speaker::Stock, Some(_), _) if is_patient => {
                Err(HandshakeError::Early)
            }
            (Role::Dialler, REJECT, Speaker::Stock, Some(_), _) => {
                Err(refused("it is stock libfabric, and rejects every call"))
            }
            (role, ..) => {
                if role == Role::Acceptor {
                    let _ = self.send_greeting(handshake, REJECT);
                }
                Err(refused(
                    "it is a connected endpoint, or stock libfabric's ofi_rxm; \
                     of stock's protocols Selvedge speaks only that of plain tcp",
                ))
            }
        }
    }

    /// Stock calls again for as long as its program has something to send, so whatever is in doubt is
    /// rejected. That settles two dials at once, whichever of them stock has chosen.
    fn admit_stock(&mut self, call: &mut Handshake, theirs: Introduction) -> Result {
        self.all.identity.bars_stock().map_or(Ok(()), |reason| Err(refused(reason)))?;
        let (_, seen) = call.channel.addresses.ok_or(HandshakeError::Absent(Fault::Closed))?;
        let mut address = seen;
        address.set_port(theirs.port);
        let name = Name::Ip(address);
        let (fingerprint, instance) = (name.fingerprint(), u64::from(theirs.pid));
        let mut may_be_another = false;
        for lane in &self.all.lanes {
            if let State::Up(remote) = &lane.state
                && remote.transport == STOCK
                && remote.name.fingerprint() == fingerprint
            {
                // Behind NAT two callers can have one name. Otherwise the first has gone, as will show.
                if remote.instance == instance || !theirs.is_firewalled {
                    return Err(HandshakeError::Final(Fault::Closed, "it has a lane".into()));
                }
                may_be_another = true;
            }
        }
        let is_to_it = |dial: &&Handshake| {
            let is_first = !self.all.resumes(dial) && self.all.branch(dial.lane).is_none();
            is_first && dial.target.as_ref().is_some_and(|it| it.fingerprint() == fingerprint)
        };
        let ours = self.all.under_way().find(is_to_it).map(|it| (it.lane, it.is_through()));
        match ours.or_else(|| Some((self.all.dial_queue.find(fingerprint)?, false))) {
            Some((_, true)) => {
                return Err(HandshakeError::Final(Fault::Closed, "we are dialling it".into()));
            }
            Some((lane, false)) => self.replace_dial(lane, call)?,
            None => {}
        }
        call.agree_with_stock(name, theirs, may_be_another);
        Ok(())
    }

    /// Ends the handshake of an adopted channel whose greetings have shown that the peer is stock.
    pub(super) fn adopt_stock(&mut self, handshake: &mut Handshake) -> Result {
        handshake.channel = self.host.channel(handshake.lane)?.unwrap_or_default();
        self.all.identity.bars_stock().map_or(Ok(()), |reason| Err(refused(reason)))?;
        let seen = handshake.channel.addresses.map(|(_, seen)| seen);
        let name = Name::Ip(seen.ok_or(HandshakeError::Absent(Fault::Closed))?);
        handshake.agree_with_stock(name, Introduction::default(), false);
        Ok(())
    }
}
