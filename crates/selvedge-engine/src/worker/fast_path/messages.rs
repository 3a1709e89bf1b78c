//! Fast paths for messages.

use std::sync::Arc;

use selvedge_memory::{Source, Target};
use selvedge_protocol::credit::{FREE_BYTES, SendMode};
use selvedge_protocol::frame::{Header, kind};
use selvedge_transport::{FrameSink, FrameSource, LaneId, Lanes};

use crate::receive::{Body, Entry, Envelope, Message, Sort};
use crate::worker::Worker;
use crate::worker::link::Link;
use crate::worker::request::{header_for, send_kind};
use crate::{
    Address, AddressVector, Completion, CompletionBatch, CompletionBindings, CompletionQueue,
    Receiver, flags,
};

/// The first receive context, if a message that it takes has only to be reported to this queue.
pub(in crate::worker) struct Reader {
    receiver: Arc<Receiver>,
    queue: Arc<CompletionQueue>,
    sources: Option<Arc<AddressVector>>,
}

impl<T: Lanes> Worker<T> {
    /// Sends a message and completes it: to `bindings`, or else by way of [`super::Sent`]. Only a
    /// `LONG` one may exceed [`FREE_BYTES`].
    #[inline(always)]
    pub fn send_whole<const LONG: bool>(
        &mut self,
        (sender, bindings): (u32, Option<&CompletionBindings>),
        source: Source<'_>,
        (to, tag, data): (Address, u64, u64),
        context: usize,
        asked: u64,
    ) -> bool {
        let Some(id) = self.known_route(to) else { return false };
        let Some(link) = self.links.get_mut(id as usize) else { return false };
        let len = source.len();
        let header = Header { len: len as u32, ..header_for(kind::MESSAGE, to, tag, data, asked) };
        if !LONG && link.journal.is_some() && asked & flags::COMPLETION != 0 {
            selvedge_process::cold_path();
            return bindings.is_none()
                && self.send_departing((id, sender), &{ header }, source, (context, asked));
        }
        let can_report = asked & flags::COMPLETION == 0
            || bindings.map_or_else(|| self.sent.has_room(), |bindings| !bindings.is_full());
        let is_watched =
            || asked & flags::COMPLETION != 0 || bindings.is_some_and(|it| it.messages.is_some());
        let is_sent = link.completes_at_once(asked, is_watched)
            && can_report
            && if LONG {
                link.send_credit.mode(len, link.limits.eager_limit) == SendMode::Eager
                    && self.transport.start_whole(id, &header, source)
            } else {
                len <= FREE_BYTES
                    && link.start_short(
                        &mut self.transport,
                        id,
                        &header,
                        #[inline(always)]
                        |room| _ = room.copy_from(source),
                    )
            };
        if is_sent {
            link.note_message(len);
            link.send_credit.spend(len);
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

    /// Called whenever the first receive context changes.
    pub(in crate::worker) fn find_reader(&mut self) {
        self.reader = self.context(0).and_then(|context| {
            let (bindings, sources) = (&context.member.bindings, context.member.sources.clone());
            let is_plain = bindings.messages.is_none() && !self.options.report_strangers;
            let queue = bindings.queue.clone().filter(|_| is_plain)?;
            Some(Reader { receiver: context.receiver.clone(), queue, sources })
        });
    }

    /// The tightest case of [`Worker::read_messages_in_place`]: each message finds a receive, and
    /// its completion goes straight to the reader of the queue.
    #[inline(always)]
    pub(in crate::worker) fn read_in_place_for_reader(
        &mut self,
        id: LaneId,
        batch: &mut CompletionBatch<'_>,
    ) -> bool {
        let (Some(link), Some(reader)) = (self.links.get_mut(id as usize), &self.reader) else {
            return false;
        };
        if !(link.is_between_frames() && batch.is_next_for(&reader.queue)) {
            return false;
        }
        let CompletionBatch { room, entry_size, .. } = *batch;
        let (count, is_credit_due) =
            self.transport.read_in_place_with(id, Delivery { link, reader, room, entry_size });
        batch.room = room.skip(count as usize * entry_size);
        if is_credit_due {
            self.grant_credit(id);
        }
        count > 0
    }

    /// Puts messages into the receives that wait for them, or keeps them for later ones, and says
    /// whether there were any.
    #[inline(never)]
    pub(in crate::worker) fn read_messages_in_place(
        &mut self,
        id: LaneId,
        batch: &mut CompletionBatch<'_>,
        may_keep: bool,
    ) -> bool {
        let (Some(link), Some(Some(context))) =
            (self.links.get_mut(id as usize), self.contexts.first())
        else {
            return false;
        };
        if !link.is_between_frames() || self.options.report_strangers {
            return false;
        }
        let Ok(mut state) = context.receiver.state.lock() else { return false };
        let address = context.member.sources.as_ref().and_then(|vector| link.known_as(vector));
        let room = batch.room.len();
        let count = self.transport.read_in_place(
            id,
            #[inline(always)]
            |header, payload| {
                if !header.is_plain_message()
                    || !link.receive_window.would_admit(header.len)
                    || batch.is_full()
                {
                    return false;
                }
                let envelope = state.numbered(Envelope::of(header, link.source, payload.len()));
                let posted = &mut state.queues(envelope.is_tagged()).posted;
                if let Some(slot) = posted.find(envelope.label) {
                    let plain =
                        posted.get(slot).copied().filter(|entry| entry.takes(payload.len()));
                    let Some(plain) = plain else { return false };
                    posted.remove(slot);
                    plain.run.target().take(payload.len()).copy_from(payload);
                    let completion = envelope.completion(plain.context, address);
                    let completion = Completion { buf: plain.run.address(), ..completion };
                    batch.succeed(&context.member.bindings, completion, plain.asked());
                } else if !may_keep || batch.room.len() < room {
                    // The reader has something to see first, and may then post a receive for this one.
                    return false;
                } else {
                    let has_room = self.memory_reserve.hold() && state.make_room_to_hold(&envelope);
                    let Some(Ok(bytes)) = has_room.then(|| state.buffer_pool.copy_of(payload))
                    else {
                        return false;
                    };
                    let message = Message::new(&envelope, context.key, Body::Whole(bytes));
                    state.hold(envelope.label, message, &mut link.receive_window);
                }
                link.receive_window.admit(header.len)
            },
        );
        state.note_results(&context.member.bindings);
        drop(state);
        link.note_read_in_place(count);
        self.update_window(id);
        count > 0
    }
}

/// Picks the loop of [`Worker::read_in_place_for_reader`] for one kind of link and one size of entry.
struct Delivery<'a> {
    link: &'a mut Link,
    reader: &'a Reader,
    room: Target<'a>,
    entry_size: usize,
}

impl FrameSink for Delivery<'_> {
    /// How many messages there were, and whether credit is due.
    type Outcome = (u32, bool);

    #[inline(always)]
    fn run(self, source: impl FrameSource) -> (u32, bool) {
        let Self { link, reader, room, entry_size } = self;
        match entry_size {
            8 => deliver::<1>(link, reader, room, source),
            24 => deliver::<3>(link, reader, room, source),
            40 => deliver::<5>(link, reader, room, source),
            48 => deliver::<6>(link, reader, room, source),
            56 => deliver::<7>(link, reader, room, source),
            _ => (0, false),
        }
    }
}

#[inline(never)]
fn deliver<const WORDS: usize>(
    link: &mut Link,
    reader: &Reader,
    mut room: Target<'_>,
    source: impl FrameSource,
) -> (u32, bool) {
    let Some(mut state) = reader.receiver.state.enter_if_favoured() else { return (0, false) };
    let sources = reader.sources.as_ref().filter(|_| 8 * WORDS == size_of::<Completion>());
    let (address, mut bytes) = (sources.and_then(|vector| link.known_as(vector)), 0);
    let count = source.read_in_place(
        #[inline(always)]
        |header, payload| {
            if !header.is_plain_message() || room.len() < 8 * WORDS {
                selvedge_process::cold_path();
                return false;
            }
            let mut envelope = Envelope::of(header, link.source, payload.len());
            // Only a reader of whole completions has a reversible receiver.
            if 8 * WORDS == size_of::<Completion>() {
                envelope = state.numbered(envelope);
            }
            let taken = state.queues(envelope.is_tagged()).posted.take(
                envelope.label,
                #[inline(always)]
                |&Entry { run, context, sort }| {
                    let is_plain = sort == Sort::Reported && run.target().len() >= envelope.len;
                    is_plain.then_some((run, context))
                },
            );
            let Some((run, context)) = taken else { return false };
            let completion =
                Completion { buf: run.address(), ..envelope.completion(context, address) };
            room.put_words(completion.words::<WORDS>());
            room = room.skip(8 * WORDS);
            if run.target().copy_from(payload) > FREE_BYTES {
                bytes += payload.len();
            }
            true
        },
    );
    link.note_read_in_place(count);
    (count, link.receive_window.admit_matched(count, bytes))
}
