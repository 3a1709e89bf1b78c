//! Matching messages as they come, or having their receiver keep them.

use selvedge_memory::{Buffer, Target};
use selvedge_protocol::frame::{Header, Status, flag, word};
use selvedge_transport::Lanes;

use super::Inbound;
use super::transfer::{Destination, Stage, Transfer};
use crate::bytes::{NO_MEMORY, can_grow};
use crate::peer::{Owed, PeerId, Peers};
use crate::receive::{Body, Envelope, Matched, NOWHERE};
use crate::{Result, staging};

/// About what a socket takes without its reader's help.
const BUFFERED: u32 = 128 << 10;

impl Inbound {
    /// [`Inbound::place`], for a rendezvous message whose frame has this payload.
    pub(super) fn on_rts(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        header: &Header,
        payload: &[u8],
    ) -> Result {
        let len = word(payload, 0).unwrap_or(0) as usize;
        can_grow(&self.transfers).then_some(()).ok_or(NO_MEMORY)?;
        peers[id].note_rendezvous(len);
        self.place(peers, id, header, len, payload.get(8..))
    }

    /// Starts on a message of `len` bytes, which follow on the lane unless it comes with an `offer`. It fails
    /// only for lack of memory, and has then changed nothing.
    pub(super) fn place(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        header: &Header,
        len: usize,
        offer: Option<&[u8]>,
    ) -> Result {
        if !self.is_closing {
            self.contexts.provide(header.context);
        }
        let attached = if offer.is_none() { len } else { 0 };
        // Such a message needs no transfer if all of it has come.
        let is_simple = offer.is_none() && !self.contexts.reports_strangers;
        let (mut got, mut place, mut is_fetched) = (0, NOWHERE, false);
        let destination = if let Some((mut state, key)) = self.contexts.lock(header.context) {
            let envelope = state.numbered(Envelope::of(header, peers[id].source(), len));
            if let Some(matched) = state.take_posted(envelope)? {
                let target = matched.buffer.first_target(len).filter(|_| is_simple);
                got = target.map_or(0, |target| peers.network().read(id, target));
                if target.is_some() && got == len {
                    state.finish(Some(key), matched, Ok(None));
                    None
                } else {
                    Some(Destination::Receive(matched))
                }
            } else {
                (self.memory_reserve.hold() && can_grow(&self.transfers))
                    .then_some(())
                    .ok_or(NO_MEMORY)?;
                // A short message from a GPU completes without a receive, as any other would.
                is_fetched = header.has(flag::ON_DEVICE)
                    && offer.is_some()
                    && (1..staging::DIRECT_FROM).contains(&len)
                    && state.pressure().is_none();
                let cost = if is_fetched { len } else { attached };
                let mut bytes = state.make_room_to_hold(&envelope, cost)?;
                if attached > 0 {
                    got = peers.network().read(id, Target::from(&mut bytes[..]));
                }
                let token = self.transfers.vacant_key() as u32;
                let (body, destination) =
                    match got == len && is_simple && !header.has(flag::ON_MATCH) {
                        true => (Body::Whole(bytes), None),
                        false => (Body::Held { token, len, cost }, Some(Destination::Hold(bytes))),
                    };
                place = state.hold(&envelope, key, body, || peers[id].withhold_credit());
                destination
            }
        } else {
            Some(Destination::Discard { status: Status::Failed, owed: Owed::Receipt })
        };
        let answer = (header.has(flag::ACKNOWLEDGE) || offer.is_some()).then_some(header.id);
        self.has_held_up |= answer.is_some() || header.len > BUFFERED;
        let Some(destination) = destination else {
            answer.inspect(|&request| peers.answer(id, request, Status::Done, Owed::Receipt));
            return Ok(());
        };
        let is_held = matches!(destination, Destination::Hold(_));
        let name = peers[id].name().filter(|_| self.contexts.reports_strangers).cloned();
        let token = self.transfers.insert(Transfer {
            answer,
            on_match: header.has(flag::ON_MATCH),
            sender: name.map(Box::new),
            got,
            place,
            ..Transfer::new(peers, id, header, (len, offer), destination)
        });
        match offer {
            None => self.fill_transfer(peers, token, len - got),
            Some(_) if is_fetched => self.ask_for_frames(peers, token),
            Some(_) if is_held => {}
            Some(_) => self.fetch(peers, token),
        }
        Ok(())
    }

    /// Gives a held message to a receive, or with none discards it. If it is gone, the receive comes back.
    pub fn hand_over(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        token: u32,
        matched: Option<Matched>,
    ) -> Option<Matched> {
        let Some(transfer) = self.transfers.get_mut(token as usize) else { return matched };
        let Destination::Hold(bytes) = &mut transfer.destination else { return matched };
        let (mut bytes, context) = (std::mem::take(bytes), transfer.context);
        bytes.truncate(transfer.got);
        let is_lost = matches!(transfer.stage, Stage::Lost(_));
        let buffer =
            matched.as_ref().map(|it| &it.buffer).filter(|_| !is_lost && !bytes.is_empty());
        let is_for_gpu = buffer.is_some_and(Buffer::has_device_memory);
        buffer.filter(|_| !is_for_gpu).map(|buffer| buffer.write(0, bytes[..].into()));
        let discard = Destination::Discard { status: Status::Done, owed: Owed::Receipt };
        transfer.destination = matched.map_or(discard, Destination::Receive);
        match transfer.stage {
            _ if is_for_gpu => self.store_early(peers, token, std::mem::take(&mut bytes)),
            Stage::Rendezvous(_) => self.fetch(peers, token),
            Stage::Whole => self.arrive(peers, token),
            Stage::Lost(error) => self.fail_transfer(token, error),
            Stage::Attached | Stage::CtsSent | Stage::Copying => {}
        }
        if let Some((mut state, _)) = self.contexts.lock(context) {
            state.recycle(bytes);
        }
        self.transfers.trim(1 << 16);
        None
    }
}
