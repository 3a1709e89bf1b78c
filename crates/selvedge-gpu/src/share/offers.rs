//! The side that offers its buffers: it gives out their keys, and copies for a relay.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use selvedge_memory::Segment;

use super::link::{Hold, Link, MOST_QUESTIONS, State};
use super::wire::{Message, Wire, kind, send_with, socket_pair};
use super::{DESCRIPTION, Description, allowed, relay};
use crate::device::{Site, Way};
use crate::queue::{Flight, Round};
use crate::runtime::{Runtime, Session, Use};
use crate::statistics::{Path, count, explain};

#[derive(Clone)]
struct Offered {
    number: u64,
    range: Range<usize>,
    site: Site,
    is_pulled: bool,
}

/// One of the peer's requests to copy for a relay.
struct Errand {
    request: Message,
    flight: Option<Flight>,
    has_stalled: bool,
}

/// Why one has failed, and the kind of message that says so.
struct Refusal {
    answer: u64,
    error: io::Error,
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self { answer: kind::REFUSED, error }
    }
}

#[derive(Default)]
pub(super) struct Offering {
    /// By token.
    offers: Vec<Option<Offered>>,
    errands: VecDeque<Errand>,
}

impl Offering {
    /// The open offer that a request names, and the address in it of the request's bytes.
    fn find(&self, request: &Message) -> Option<(Offered, usize)> {
        let offered = self.offers.get(request.offer[0] as usize)?.clone()?;
        let fits =
            request.len > 0 && request.offset.checked_add(request.len)? <= offered.range.len();
        let address = offered.range.start.wrapping_add(request.offset);
        (offered.number == request.offer[1] && fits).then_some((offered, address))
    }

    /// False if there are too many.
    pub fn queue(&mut self, request: Message) -> bool {
        self.errands.push_back(Errand { request, flight: None, has_stalled: false });
        self.errands.len() < MOST_QUESTIONS
    }

    /// Whether a copy is in flight for an offer that has ended.
    fn is_overstaying(&self) -> bool {
        self.errands.iter().any(|it| it.flight.is_some() && self.find(&it.request).is_none())
    }
}

impl State {
    /// Answers a `WANT`.
    pub(super) fn give_key(&mut self, runtime: &Runtime, wire: &Wire, want: &Message) {
        let mut answer = Message::new(kind::REFUSED, want.number);
        if let Some((_, address)) = self.offering.find(want) {
            match self.exports.add(runtime, wire, address) {
                Ok(()) => answer.kind = kind::DONE,
                Err(error) => {
                    self.explain("a GPU buffer cannot be shared, and goes through a relay", error);
                    let whole = runtime.device.locate(address).ok().flatten().map(|it| it.range);
                    (answer.address, answer.len) = whole.map_or((0, 0), |it| (it.start, it.len()));
                }
            }
        }
        wire.send(answer);
    }

    /// Moves the errands along, and says whether any is left.
    pub(super) fn relay(&mut self, runtime: &Runtime, wire: &Wire) -> bool {
        let (mut errands, mut round) =
            (std::mem::take(&mut self.offering.errands), Round::default());
        let mut may_start = true;
        errands.retain_mut(|Errand { request, flight, has_stalled }| {
            let outcome = match flight {
                Some(flight) => round.poll(flight).map_err(Refusal::from),
                None if may_start => match self.start_errand(runtime, request) {
                    Ok(started) => {
                        (may_start, *flight) = (started.is_some(), started);
                        return true;
                    }
                    Err(refusal) => Poll::Ready(Err(refusal)),
                },
                None => return true,
            };
            let answer = match outcome {
                Poll::Pending
                    if !*has_stalled && flight.as_ref().is_some_and(Flight::is_stalled) =>
                {
                    *has_stalled = true;
                    kind::STALLED
                }
                Poll::Pending => return true,
                Poll::Ready(Ok(())) => {
                    count(Path::Relayed, request.len);
                    kind::DONE
                }
                Poll::Ready(Err(Refusal { answer, error })) => {
                    self.explain(
                        "the peer's relay cannot be used, so GPU bytes are staged",
                        &error,
                    );
                    answer
                }
            };
            wire.send(Message::new(answer, request.number));
            answer == kind::STALLED
        });
        self.offering.errands = errands;
        !self.offering.errands.is_empty()
    }

    /// `None` means that it is to be tried again.
    fn start_errand(
        &mut self,
        runtime: &Runtime,
        request: &Message,
    ) -> Result<Option<Flight>, Refusal> {
        let ended = || io::Error::other("the transfer has ended");
        let (Offered { site, is_pulled, .. }, own) =
            self.offering.find(request).ok_or_else(ended)?;
        let slot = self.imports.reach(runtime, site, request.address);
        let slot = slot.map_err(|error| Refusal { answer: kind::UNREACHABLE, error })?;
        if slot.len < request.len {
            return Err(io::Error::from(io::ErrorKind::InvalidData).into());
        }
        let way = relay::way(slot.is_on_host, is_pulled);
        let queue = runtime.queue(site, way)?;
        if way == Way::OnDevice && !self.admit(runtime, &queue, Some(&slot), request.len)? {
            return Ok(None);
        }
        let (to, from) = if is_pulled { (slot.address, own) } else { (own, slot.address) };
        // SAFETY: the hold keeps the relay open.
        let flight = unsafe { queue.start(to, from, request.len) }?;
        flight.mark();
        self.holds.push_back(Hold {
            flight: flight.clone(),
            _opened: slot.opened,
            is_awaited: false,
        });
        Ok(Some(flight))
    }
}

/// One lane's offers of GPU buffers. It is kept until they [have let go](Offers::have_let_go).
pub struct Offers {
    link: Arc<Link>,
    /// Numbers offers and questions.
    count: u64,
    /// Our `SETTLE` that has yet to be answered.
    settling: Option<u64>,
    /// Since when the peer has had memory to close, if imports are not to outlast their operations.
    closing_since: Option<Instant>,
    runtime: Arc<Session>,
}

impl Offers {
    /// Makes a link, and sends the peer its end with one byte on the lane's `socket`.
    pub fn open(socket: impl AsFd) -> Option<Self> {
        let open = || {
            let (runtime, [ours, theirs]) = (Runtime::current()?, socket_pair()?);
            let link = Link::open(&runtime, ours)?;
            let offers = Self { link, count: 0, settling: None, closing_since: None, runtime };
            send_with(socket, &[0], Some(&theirs))?;
            io::Result::Ok(offers)
        };
        open()
            .inspect_err(|error| explain("GPU buffers cannot be offered, and are staged", error))
            .ok()
    }

    /// Lets the peer copy from a marked piece if it `is_pulled`, or else to it. `token` is small.
    pub fn offer(
        &mut self,
        token: u32,
        piece: Segment,
        is_pulled: bool,
    ) -> Option<[u8; DESCRIPTION]> {
        let (place, runtime) = (allowed(piece)?, &self.runtime);
        let allocation = &runtime.register(place, piece.len, Use::Direct).ok()?.allocation;
        if !allocation.resident && allocation.site.context == 0 {
            explain("a GPU buffer is staged", "its pages are the host's");
            return None;
        }
        self.count += 1;
        let (number, range) = (self.count, place.address..place.address + piece.len);
        // Closing a handle drains the peer's GPU. So it gets one only for a region that lasts, and not for memory
        // that is registered for one transfer, or that may be freed without our hearing of it.
        let may_open = !allocation.shareable || runtime.claims.note_sent(&range);
        self.link.with(|State { is_ended, exports, offering: Offering { offers, .. }, .. }| {
            (!*is_ended).then_some(())?;
            exports.review(runtime, &self.link.wire, &range);
            offers.resize(offers.len().max(token as usize + 1), None);
            offers[token as usize] =
                Some(Offered { number, range, site: allocation.site, is_pulled });
            let (address, len, messages) = (place.address, piece.len, self.link.wire.count());
            Some(zerocopy::transmute!(Description {
                address,
                len,
                token,
                may_open: may_open.into(),
                number,
                messages
            }))
        })
    }

    pub fn withdraw(&mut self, token: u32) {
        self.link.with(|State { offering, exports, .. }| {
            offering.offers.get_mut(token as usize).map(Option::take);
            if self.runtime.most_entries == 0 {
                exports.trim(&self.link.wire, 0);
                self.closing_since.get_or_insert_with(Instant::now);
            }
        });
    }

    /// Answers the peer, sooner than the keeper's thread would.
    pub fn help(&self) {
        let has_news = self.link.with(|state| {
            let has_news = self.link.read(&self.runtime, state);
            state.relay(&self.runtime, &self.link.wire);
            has_news
        });
        if has_news {
            self.runtime.keeper.wake();
        }
    }

    /// Ends every offer, once the peer has been told to start no copy for any. If it `is_copying`, it is
    /// asked to say when those that it has started are over.
    pub fn revoke(&mut self, is_copying: bool) {
        self.link.with(|state| state.offering.offers.clear());
        if is_copying {
            self.count += 1;
            self.settling = Some(self.count);
            self.link.wire.send(Message::new(kind::SETTLE, self.count));
            self.runtime.keeper.wake();
        }
    }

    /// Whether neither side's copies touch the buffer of an offer that has ended.
    pub fn have_let_go(&mut self, is_peer_copying: impl Fn() -> bool) -> bool {
        self.closing_since.take_if(|since| self.link.has_closed_all(*since));
        self.settling.take_if(|number| {
            let is_answered = |state: &mut State| {
                state.answers.drain(..).any(|it| it.number == *number) || state.is_ended
            };
            !is_peer_copying() || self.link.with(is_answered)
        });
        let is_overstaying = self.link.with(|state| state.offering.is_overstaying());
        if is_overstaying {
            self.help();
        }
        !is_overstaying && self.settling.is_none() && self.closing_since.is_none()
    }
}

impl Drop for Offers {
    fn drop(&mut self) {
        self.revoke(false);
        self.link.retire(&self.runtime);
    }
}
