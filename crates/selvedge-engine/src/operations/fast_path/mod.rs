//! Fast paths for operations that go out in one piece, and need nothing unusual.
//!
//! Each either does the whole job or changes nothing, and then the general path does it. They keep
//! values in registers: copying a structure through the stack can stall behind the store to a ring,
//! which is itself waiting for the peer's cache.

mod access;
mod answers;
mod departures;
mod joined;
mod sent;

pub use access::Short;
pub(super) use departures::Departures;
use selvedge_memory::Source;
use selvedge_protocol::credit::FREE_BYTES;
use selvedge_protocol::frame::{Header, kind};
use selvedge_transport::Lanes;
pub(super) use sent::Sent;

use super::Operations;
use super::request::{header_for, send_kind};
use crate::peer::Peers;
use crate::{Address, Completion, CompletionBatch, CompletionBindings, flags};

impl Operations {
    /// Sends a message and completes it: to `bindings`, or else by way of [`Sent`]. Only a `LONG` one may
    /// exceed [`FREE_BYTES`].
    #[inline(always)]
    pub fn send_whole<const LONG: bool>(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        (sender, bindings): (u32, Option<&CompletionBindings>),
        (source, (to, tag, data)): (Source<'_>, (Address, u64, u64)),
        (context, asked): (usize, u64),
    ) -> bool {
        let Some(id) = peers.known_route(to) else { return false };
        let Some((peer, network)) = peers.split(id) else { return false };
        let len = source.len();
        let header = Header { len: len as u32, ..header_for(kind::MESSAGE, to, tag, data, asked) };
        if !LONG && peer.is_remote() && asked & flags::COMPLETION != 0 {
            selvedge_process::cold_path();
            let (to, message) = ((peer, network, id), (&header, source));
            return len <= FREE_BYTES
                && bindings.is_none()
                && self.send_departing(to, sender, message, (context, asked));
        }
        let can_report = asked & flags::COMPLETION == 0
            || bindings.map_or_else(|| self.sent.has_room(), |bindings| !bindings.is_full());
        let is_watched =
            || asked & flags::COMPLETION != 0 || bindings.is_some_and(|it| it.messages.is_some());
        let fits = || if LONG { len > FREE_BYTES && peer.is_eager(len) } else { len <= FREE_BYTES };
        if !(peer.completes_at_once(asked, is_watched) && can_report && fits()) {
            return false;
        }
        let (is_sent, peer) = if !LONG {
            let is_sent = peer.start_short(
                (network, id),
                &header,
                #[inline(always)]
                |room| _ = room.copy_from(source),
            );
            (is_sent, peer)
        } else if peer.is_remote() {
            selvedge_process::cold_path();
            (peers.start_whole(id, &header, source), &mut peers[id])
        } else {
            (network.start_whole(id, &header, source), peer)
        };
        if is_sent {
            peer.note_message_sent(len);
            match bindings {
                Some(bindings) => {
                    bindings.succeed(Completion::new(context, send_kind(asked)), asked)
                }
                None if asked & flags::COMPLETION != 0 => self.sent.push(context, send_kind(asked)),
                None => {}
            }
        }
        is_sent
    }

    /// Reports the sends that the fast path has completed. Call it before anything else can complete.
    #[inline(always)]
    pub fn report_sent(&mut self, batch: &mut CompletionBatch<'_>) {
        self.sent.report(batch);
    }

    /// Hands on all that the fast paths have kept. Call it before anything else can complete or fail.
    #[inline(always)]
    pub fn leave_fast_paths(&mut self, peers: &mut Peers<impl Lanes>) {
        self.sent.flush();
        if self.departures() > 0 {
            self.file_departures(peers);
        }
    }
}
