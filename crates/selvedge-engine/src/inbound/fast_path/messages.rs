//! Fast paths for messages.

use selvedge_memory::{Run, Source, Target};
use selvedge_protocol::credit::FREE_BYTES;
use selvedge_protocol::frame::flag;
use selvedge_protocol::matching::Label;
use selvedge_transport::{Arrivals, FrameSink, FrameSource, Header, Lanes};

use crate::inbound::Inbound;
use crate::inbound::contexts::Reader;
use crate::peer::{Peer, PeerId, Peers, Receipts};
use crate::receive::{Backlog, Delivery, Envelope, Reach, State};
use crate::{Address, Completion, CompletionBatch};

/// So many unexpected messages in one turn are taken for the start of a run.
const BACKLOG: u32 = 2;

impl Inbound {
    /// The tightest case of [`Inbound::read_messages_in_place`]: each message finds a receive, and
    /// its completion goes straight to the reader of the queue.
    #[inline(always)]
    pub fn read_for_reader(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        batch: &mut CompletionBatch<'_>,
    ) -> bool {
        let (Some((peer, network)), Some(reader)) = (peers.split(id), &self.contexts.reader) else {
            return false;
        };
        if !(peer.is_between_frames() && batch.is_next_for(&reader.queue)) {
            return false;
        }
        let (room, entry_size) = batch.room();
        let (count, is_credit_due) =
            network.read_in_place_with(id, ToReader { peer, reader, room, entry_size });
        batch.advance(count as usize);
        if is_credit_due {
            self.grant_credit(peers, id);
        }
        count > 0
    }

    /// The same for an adapter's sole frame, the oldest receive, and entries of so many words. It says whether credit is due, or
    /// `None` if it is no such message.
    #[inline(always)]
    pub fn read_arrivals<const WORDS: usize>(
        &self,
        peer: &mut Peer,
        arrivals: &mut Arrivals,
        batch: &mut CompletionBatch<'_>,
    ) -> Option<bool> {
        let reader = self.contexts.reader.as_ref()?;
        let can_report = batch.is_next_for(&reader.queue) && !batch.is_full();
        (can_report && peer.is_between_frames()).then_some(())?;
        let (header, payload) = arrivals.frame().filter(|(it, _)| it.is_plain_message())?;
        let mut state = reader.receiver.enter_if_favoured()?;
        let address = address_of::<WORDS>(peer, reader);
        batch.put(fill_entry::<WORDS>(
            &mut state,
            Reach::Oldest,
            (peer, address),
            &header,
            payload,
        )?);
        let len = payload.len();
        arrivals.input = Run::EMPTY;
        if len > FREE_BYTES {
            selvedge_process::cold_path();
            return Some(peer.note_matched(1, len));
        }
        Some(peer.note_matched(1, 0))
    }

    /// Puts messages into the receives that wait for them, or keeps them for later ones, and says whether there
    /// were any.
    #[inline(never)]
    pub(in crate::inbound) fn read_messages_in_place(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        batch: &mut CompletionBatch<'_>,
    ) -> bool {
        let (Some((peer, network)), Some(context)) = (peers.split(id), self.contexts.get(0)) else {
            return false;
        };
        if !peer.is_between_frames() {
            return false;
        }
        let Ok(mut state) = context.receiver.lock() else { return false };
        let address = context.member.sources.as_ref().and_then(|vector| peer.known_as(vector));
        // A message needs its sender's name if that is a stranger, or may be one by the time that it is received.
        let needs_names = self.contexts.reports_strangers;
        if needs_names && address.is_none() {
            return false;
        }
        let may_keep = !needs_names && self.memory_reserve.hold();
        let (bindings, free) = (&context.member.bindings, batch.free());
        let mut receipts = Receipts::default();
        // How many have been held as recent, the last of them, and whether more follow.
        let (mut held, mut last, mut is_run) = (0, (false, 0), false);
        let mut count = network.read_in_place(
            id,
            #[inline(always)]
            |header, payload| {
                is_run = held == BACKLOG;
                let has_room = !receipts.is_full() && !is_run && !batch.is_full();
                if !(header.is_whole_message() && peer.has_credit_for(header.len) && has_room) {
                    return false;
                }
                let envelope = state.numbered(Envelope::of(header, peer.source(), payload.len()));
                match state.deliver::<false>(Reach::Others, &envelope, payload, address) {
                    Delivery::Done(completion, asked) => batch.succeed(bindings, completion, asked),
                    // If the reader has something to see first, it may then post a receive for this one.
                    Delivery::Unexpected
                        if may_keep && header.is_plain_message() && batch.free() == free =>
                    {
                        let (key, mut withhold) = (context.key, || peer.withhold_credit());
                        if state.hold_recent(&envelope, key, payload) {
                            (held, last) = (held + 1, (envelope.is_tagged(), header.tag));
                        } else if !state.hold_copy(envelope, key, payload, &mut withhold) {
                            return false;
                        }
                    }
                    _ => return false,
                }
                peer.take_credit(header.len);
                receipts.add_if(header.has(flag::ACKNOWLEDGE), header.id);
                true
            },
        );
        if is_run {
            let label = Label { source: peer.source(), tag: last.1 };
            let backlog = state.backlog((last.0, label), context.key);
            count += network.read_in_place_with(id, ToBacklog { peer, backlog });
        }
        peer.note_messages(count);
        state.note_results(bindings);
        drop(state);
        if receipts.len() > 0 {
            self.has_held_up = true;
            peers.send_receipts(id, &receipts);
        }
        self.update_window(peers, id);
        count > 0
    }
}

/// The loop for a run of short unexpected messages.
struct ToBacklog<'a> {
    peer: &'a mut Peer,
    backlog: Backlog<'a>,
}

impl FrameSink for ToBacklog<'_> {
    type Outcome = u32;

    #[inline(never)]
    fn run(self, source: impl FrameSource) -> u32 {
        let Self { peer, mut backlog } = self;
        source.read_in_place(
            #[inline(always)]
            |header, payload| {
                let is_held = header.is_plain_message()
                    && peer.has_credit_for(header.len)
                    && backlog.hold(header, payload);
                if !is_held {
                    selvedge_process::cold_path();
                    return false;
                }
                peer.take_credit(header.len);
                true
            },
        )
    }
}

/// Picks the loop of [`Inbound::read_for_reader`] for one kind of lane and one size of entry.
struct ToReader<'a> {
    peer: &'a mut Peer,
    reader: &'a Reader,
    room: Target<'a>,
    entry_size: usize,
}

impl FrameSink for ToReader<'_> {
    /// How many messages there were, and whether credit is due.
    type Outcome = (u32, bool);

    #[inline(always)]
    fn run(self, source: impl FrameSource) -> (u32, bool) {
        let Self { peer, reader, room, entry_size } = self;
        match entry_size {
            8 => read_entries::<1>(peer, reader, room, source),
            24 => read_entries::<3>(peer, reader, room, source),
            40 => read_entries::<5>(peer, reader, room, source),
            48 => read_entries::<6>(peer, reader, room, source),
            56 => read_entries::<7>(peer, reader, room, source),
            _ => (0, false),
        }
    }
}

#[inline(never)]
fn read_entries<const WORDS: usize>(
    peer: &mut Peer,
    reader: &Reader,
    room: Target<'_>,
    source: impl FrameSource,
) -> (u32, bool) {
    let Some(mut state) = reader.receiver.enter_if_favoured() else { return (0, false) };
    if state.has_others() {
        selvedge_process::cold_path();
        return fill_entries_among_others::<WORDS>(&mut state, peer, reader, room, source);
    }
    fill_entries::<WORDS>(&mut state, Reach::Plain, (peer, reader), room, source)
}

#[inline(never)]
fn fill_entries_among_others<const WORDS: usize>(
    state: &mut State,
    peer: &mut Peer,
    reader: &Reader,
    room: Target<'_>,
    source: impl FrameSource,
) -> (u32, bool) {
    fill_entries::<WORDS>(state, Reach::Others, (peer, reader), room, source)
}

#[inline(always)]
fn fill_entries<const WORDS: usize>(
    state: &mut State,
    reach: Reach,
    (peer, reader): (&mut Peer, &Reader),
    mut room: Target<'_>,
    source: impl FrameSource,
) -> (u32, bool) {
    let (address, mut bytes) = (address_of::<WORDS>(peer, reader), 0);
    let count = source.read_in_place(
        #[inline(always)]
        |header, payload| {
            if !header.is_plain_message() || room.len() < 8 * WORDS {
                selvedge_process::cold_path();
                return false;
            }
            let Some(completion) =
                fill_entry::<WORDS>(state, reach, (peer, address), header, payload)
            else {
                return false;
            };
            room.put_words(completion.words::<WORDS>());
            room = room.skip(8 * WORDS);
            if payload.len() > FREE_BYTES {
                bytes += payload.len();
            }
            true
        },
    );
    (count, peer.note_matched(count, bytes))
}

/// A peer's address, if the reader's entries have room for it.
#[inline(always)]
fn address_of<const WORDS: usize>(peer: &mut Peer, reader: &Reader) -> Option<Address> {
    peer.known_as(reader.sources.as_ref().filter(|_| 8 * WORDS == size_of::<Completion>())?)
}

/// Delivers a message to a receive that is reported, and gives its completion.
#[inline(always)]
fn fill_entry<const WORDS: usize>(
    state: &mut State,
    reach: Reach,
    (peer, address): (&Peer, Option<Address>),
    header: &Header,
    payload: Source<'_>,
) -> Option<Completion> {
    let mut envelope = Envelope::of(header, peer.source(), payload.len());
    // Only a reader of whole completions has a reversible receiver.
    if 8 * WORDS == size_of::<Completion>() {
        envelope = state.numbered(envelope);
    }
    match state.deliver::<true>(reach, &envelope, payload, address) {
        Delivery::Done(completion, _) => Some(completion),
        _ => None,
    }
}
