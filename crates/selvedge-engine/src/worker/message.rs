//! Matching messages as they come, and the credits that pace them.

use std::sync::Arc;

use selvedge_memory::Target;
use selvedge_protocol::credit::Pressure;
use selvedge_protocol::frame::{Header, Status, flag, word};
use selvedge_transport::{Fault, LaneId, Lanes};

use super::inbound::Cursor;
use super::inbound_transfer::{Destination, InboundTransfer, Stage};
use super::outbound_frame::OnSent;
use super::{Context, Worker};
use crate::bytes::{NO_MEMORY, can_grow};
use crate::receive::{Body, Envelope, Member, Message, NOWHERE, Place};
use crate::{CONTEXT_SHIFT, CompletionBindings, Error, Receiver, Result};

const CONTEXTS: usize = 1 << (64 - CONTEXT_SHIFT);
/// A peer that leaves this many answers unread gets no more credit until it reads them.
const MOST_FRAMES: usize = 8192;

impl<T: Lanes> Worker<T> {
    #[inline(always)]
    pub(super) fn context(&self, index: u16) -> Option<&Context> {
        self.contexts.get(usize::from(index))?.as_ref()
    }

    /// Starts on a message that brings its bytes, and says whether it is all done with.
    pub(super) fn on_message(&mut self, id: LaneId, header: &Header) -> Result<bool, Fault> {
        let link = &mut self.links[id as usize];
        if !link.receive_window.admit(header.len) {
            return Err(Fault::ProtocolViolation);
        }
        link.note_received(self.addresses.as_deref());
        link.heard = link.heard.wrapping_add(1);
        self.place_message(id, *header)
    }

    /// Whether a rendezvous message could be given to a receive, or else be kept.
    pub(super) fn has_memory_for(&mut self, link: LaneId, header: &Header) -> bool {
        let envelope = Envelope::of(header, self.links[link as usize].source, 0);
        let context = self.contexts.get(usize::from(header.context)).and_then(Option::as_ref);
        let state = context.and_then(|context| context.receiver.state.lock().ok());
        can_grow(&self.transfers)
            && state.is_none_or(|mut state| {
                state.make_room_to_match()
                    && (state.has_receive_for(&envelope)
                        || self.memory_reserve.hold() && state.make_room_to_hold(&envelope))
            })
    }

    fn transfer_of(
        &self,
        link: LaneId,
        header: &Header,
        len: usize,
        stage: Stage,
        destination: Destination,
    ) -> InboundTransfer {
        let answered = header.has(flag::ACKNOWLEDGE) || matches!(stage, Stage::Rendezvous(_));
        let name =
            self.links[link as usize].name.as_ref().filter(|_| self.options.report_strangers);
        InboundTransfer {
            answer: answered.then_some(header.id),
            on_match: header.has(flag::ON_MATCH),
            sender: name.cloned().map(Box::new),
            ..InboundTransfer::new(link, header, len, stage, destination)
        }
    }

    /// Makes an inbound transfer for a message of which `got` bytes are in place.
    #[inline(never)]
    fn go_on_with(
        &mut self,
        link: LaneId,
        header: Header,
        (destination, place): (Destination, Place),
        got: usize,
    ) -> bool {
        let len = header.len as usize;
        let transfer = InboundTransfer {
            got,
            place,
            ..self.transfer_of(link, &header, len, Stage::Attached, destination)
        };
        let token = self.transfers.insert(transfer);
        self.fill_transfer(link, token, len - got)
    }

    /// Whether messages for `index` are kept. Those for a context that is not there yet are.
    fn has_room_for(&mut self, index: u16) -> bool {
        if self.context(index).is_none() && usize::from(index) < CONTEXTS && !self.is_closing() {
            let _ = self.join(
                index,
                &Receiver::new(CompletionBindings::default()),
                CompletionBindings::default(),
                true,
            );
        }
        self.context(index).is_some()
    }

    pub(super) fn place_message(&mut self, link: LaneId, header: Header) -> Result<bool, Fault> {
        let (len, mut got, mut place) = (header.len as usize, 0, NOWHERE);
        let envelope = Envelope::of(&header, self.links[link as usize].source, len);
        let is_simple = !self.options.report_strangers;
        let destination = if self.has_room_for(header.context)
            && let Some(context) = &self.contexts[usize::from(header.context)]
            && let Ok(mut state) = context.receiver.state.lock()
        {
            let envelope = state.numbered(envelope);
            if !state.make_room_to_match() {
                Err(NO_MEMORY)
            } else if let Some(matched) = state.take_posted(envelope) {
                let target = matched.buffer.first_target(len).filter(|_| is_simple);
                got = target.map_or(0, |target| self.transport.read(link, target));
                if target.is_some() && got == len {
                    state.finish(Some(context.key), matched, Ok(None));
                    Ok(None)
                } else {
                    Ok(Some(Destination::Receive(matched)))
                }
            } else if self.memory_reserve.hold()
                && can_grow(&self.transfers)
                && state.make_room_to_hold(&envelope)
            {
                state.buffer_pool.take(len).map(|mut bytes| {
                    got = self.transport.read(link, Target::from(&mut bytes[..]));
                    let (body, destination) =
                        if got == len && is_simple && !header.has(flag::ON_MATCH) {
                            (Body::Whole(bytes), None)
                        } else {
                            let token = self.transfers.vacant_key() as u32;
                            (Body::Held { token, len, cost: len }, Some(Destination::Hold(bytes)))
                        };
                    let message = Message::new(&envelope, context.key, body);
                    place = state.hold(
                        envelope.label,
                        message,
                        &mut self.links[link as usize].receive_window,
                    );
                    destination
                })
            } else {
                Err(NO_MEMORY)
            }
        } else {
            Ok(Some(Destination::Discard(Status::Failed, OnSent::Nothing)))
        };
        match destination {
            Err(_) => return self.block_on_memory(link, Cursor::Message(header)),
            Ok(Some(destination)) => {
                return Ok(self.go_on_with(link, header, (destination, place), got));
            }
            Ok(None) if header.has(flag::ACKNOWLEDGE) => {
                self.answer(link, header.id, Status::Done, OnSent::Nothing)
            }
            Ok(None) => {}
        }
        Ok(true)
    }

    pub(super) fn on_rts(
        &mut self,
        id: LaneId,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Fault> {
        let link = &mut self.links[id as usize];
        let len = word(payload, 0)
            .filter(|_| link.receive_window.admit(0))
            .ok_or(Fault::ProtocolViolation)? as usize;
        if len <= link.limits.eager_limit {
            link.receive_window.note_cramped();
        }
        link.note_received(self.addresses.as_deref());
        let mut place = NOWHERE;
        let envelope = Envelope::of(header, link.source, len);
        let destination = if self.has_room_for(header.context)
            && let Some(context) = &self.contexts[usize::from(header.context)]
            && let Ok(mut state) = context.receiver.state.lock()
        {
            let envelope = state.numbered(envelope);
            state.take_posted(envelope).map(Destination::Receive).unwrap_or_else(|| {
                let body = Body::Held { token: self.transfers.vacant_key() as u32, len, cost: 0 };
                let message = Message::new(&envelope, context.key, body);
                place = state.hold(
                    envelope.label,
                    message,
                    &mut self.links[id as usize].receive_window,
                );
                Destination::Hold(Default::default())
            })
        } else {
            Destination::Discard(Status::Failed, OnSent::Nothing)
        };
        let held = matches!(destination, Destination::Hold(_));
        let stage = Stage::Rendezvous(self.buffer_pool.join(&[&payload[8..]]));
        let token = self.transfers.insert(InboundTransfer {
            place,
            ..self.transfer_of(id, header, len, stage, destination)
        });
        if !held {
            self.fetch(token);
        }
        Ok(())
    }

    /// That of the context which is worst off.
    fn pressure(&self) -> Pressure {
        let states = self.contexts.iter().flatten().filter_map(|c| c.receiver.state.lock().ok());
        states.fold(Pressure::default(), |pressure, state| pressure.or(state.pressure()))
    }

    #[inline(never)]
    pub(super) fn grant_credit(&mut self, link: LaneId) {
        let pressure = self.pressure();
        self.last_pressure = self.last_pressure.or(pressure);
        if !self.grant_under(link, pressure) && !self.links[link as usize].credit_withheld {
            self.links[link as usize].credit_withheld = true;
            self.credit_withheld.push(link);
            self.ensure_callbacks();
        }
    }

    /// Gives what credit can be given, and says whether that was all of it.
    fn grant_under(&mut self, id: LaneId, pressure: Pressure) -> bool {
        let link = &mut self.links[id as usize];
        if link.frames.len() > MOST_FRAMES {
            return false;
        }
        if let Some(credit) = link.receive_window.grant(pressure, &mut self.window_pool) {
            self.signal(id, credit, OnSent::Nothing);
        }
        pressure.is_none()
    }

    /// Receives may have made room since credit was kept back.
    pub(super) fn release_withheld_credit(&mut self) {
        if self.credit_withheld.is_empty() {
            return;
        }
        let pressure = self.pressure();
        if std::mem::replace(&mut self.last_pressure, pressure) == pressure && !pressure.is_none() {
            return;
        }
        let mut credit_withheld = std::mem::take(&mut self.credit_withheld);
        credit_withheld.retain(|&id| {
            self.links[id as usize].credit_withheld = !self.grant_under(id, pressure);
            self.links[id as usize].credit_withheld
        });
        self.credit_withheld = credit_withheld;
    }

    /// Makes `receiver` the receive context `index`. It gets the messages that came for it early.
    pub fn add_receiver(
        &mut self,
        index: u16,
        receiver: &Arc<Receiver>,
        bindings: CompletionBindings,
    ) -> Result {
        if usize::from(index) >= CONTEXTS || self.context(index).is_some_and(|c| !c.provisional) {
            return Err(Error::State);
        }
        let mut early = Vec::new();
        if let Some(context) = self.context(index) {
            early = context.receiver.state.lock()?.extract(|_| true);
        }
        let key = self.join(index, receiver, bindings, false)?;
        for (label, message) in early {
            let (message, mut state) = (Message { member: key, ..message }, receiver.state.lock()?);
            match (state.take_posted(message.envelope(label)), message.body) {
                (None, body) => {
                    let token =
                        if let Body::Held { token, .. } = body { Some(token) } else { None };
                    let place = state.add_unexpected(label, Message { body, ..message });
                    token
                        .into_iter()
                        .for_each(|token| self.transfers[token as usize].place = place);
                }
                (matched, Body::Whole(bytes)) => state.fill(key, matched, bytes),
                (matched, Body::Held { token, .. }) => {
                    drop(state);
                    self.deliver(token, matched);
                }
            }
        }
        Ok(())
    }

    fn join(
        &mut self,
        index: u16,
        receiver: &Arc<Receiver>,
        bindings: CompletionBindings,
        provisional: bool,
    ) -> Result<u32> {
        let sources = self.addresses.clone().filter(|_| self.options.report_sources);
        let member = Member { bindings, holder: self.as_holder.clone(), sources };
        let mut state = receiver.state.lock()?;
        state.reservation.include(&member.bindings)?;
        let key = state.members.insert(member.clone()) as u32;
        state.addresses = state.addresses.take().or_else(|| self.addresses.clone());
        if self.contexts.len() <= usize::from(index) {
            self.contexts.resize_with(usize::from(index) + 1, || None);
        }
        let receiver = receiver.clone();
        self.contexts[usize::from(index)] = Some(Context { receiver, key, member, provisional });
        self.find_reader();
        Ok(key)
    }

    /// Tells the contexts which address vector their peers are in.
    pub(super) fn introduce_addresses(&mut self) -> Result {
        for context in self.contexts.iter_mut().flatten() {
            context.member.sources = self.addresses.clone().filter(|_| self.options.report_sources);
            let mut state = context.receiver.state.lock()?;
            state.members[context.key as usize] = context.member.clone();
            state.addresses = state.addresses.take().or_else(|| self.addresses.clone());
        }
        self.find_reader();
        Ok(())
    }

    /// Parts from a receive context. Nothing touches its buffers afterwards. A receive that was under
    /// way is reported as cancelled if the receiver has other endpoints or a queue of its own.
    pub fn remove_receiver(&mut self, index: u16) {
        let Some(Some(context)) = self.contexts.get(usize::from(index)) else { return };
        if let Ok(mut state) = context.receiver.state.lock() {
            state.part_with(context.key);
        }
        let ours = self.transfers.iter().filter(|(_, transfer)| {
            transfer.context == index
                && matches!(transfer.destination, Destination::Hold(_) | Destination::Receive(_))
        });
        for token in ours.map(|(token, _)| token as u32).collect::<Vec<_>>() {
            self.divert(token, Status::Failed);
        }
        self.contexts[usize::from(index)] = None;
        self.find_reader();
    }
}
