//! Short cuts for messages.

use std::sync::Arc;

use selvedge_memory::{Source, Target};
use selvedge_protocol::credit::{FREE_BYTES, Manner};
use selvedge_protocol::frame::{Header, kind};
use selvedge_transport::{Inlet, LinkId, Skimmer, Transport};

use crate::receive::{Body, Entry, Envelope, Message, Sort};
use crate::worker::Worker;
use crate::worker::link::Link;
use crate::worker::request::{header_for, send_kind};
use crate::{Address, AddressVector, Completion, CompletionQueue, Outlet, Receiver, Sinks, flags};

/// The first receive context, if a message that it takes has only to be reported to this queue.
pub(in crate::worker) struct Reader {
    receiver: Arc<Receiver>,
    queue: Arc<CompletionQueue>,
    sources: Option<Arc<AddressVector>>,
}

impl<T: Transport> Worker<T> {
    /// Sends a message and completes it: to `sinks`, or else by way of [`super::Sent`]. Only a `LONG` one
    /// may exceed [`FREE_BYTES`].
    #[inline(always)]
    pub fn send_whole<const LONG: bool>(
        &mut self,
        sinks: Option<&Sinks>,
        source: Source<'_>,
        (to, tag, data): (Address, u64, u64),
        context: usize,
        asked: u64,
    ) -> bool {
        let Some(id) = self.known_route(to) else { return false };
        let Some(link) = self.links.get_mut(id as usize) else { return false };
        let len = source.len();
        let header = Header { len: len as u32, ..header_for(kind::MESSAGE, to, tag, data, asked) };
        let can_report = asked & flags::COMPLETION == 0
            || sinks.map_or_else(|| self.sent.has_room(), |sinks| !sinks.is_full());
        let is_watched =
            || asked & flags::COMPLETION != 0 || sinks.is_some_and(|it| it.messages.is_some());
        let is_sent = link.completes_at_once(asked, is_watched)
            && can_report
            && if LONG {
                link.allowance.manner(len, link.traits.eager_limit) == Manner::Eager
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
            link.allowance.spend(len);
            match sinks {
                Some(sinks) => sinks.succeed(Completion::new(context, send_kind(asked)), asked),
                None if asked & flags::COMPLETION != 0 => self.sent.push(context, send_kind(asked)),
                None => {}
            }
        }
        is_sent
    }

    /// Called whenever the first receive context changes.
    pub(in crate::worker) fn find_reader(&mut self) {
        self.reader = self.context(0).and_then(|context| {
            let (sinks, sources) = (&context.member.sinks, context.member.sources.clone());
            let is_plain = sinks.messages.is_none() && !self.options.report_strangers;
            let queue = sinks.queue.clone().filter(|_| is_plain)?;
            Some(Reader { receiver: context.receiver.clone(), queue, sources })
        });
    }

    /// The tightest case of [`Worker::skim_messages`]: each message finds a receive, and its completion
    /// goes straight to the reader of the queue.
    #[inline(always)]
    pub(in crate::worker) fn skim_for_reader(
        &mut self,
        id: LinkId,
        outlet: &mut Outlet<'_>,
    ) -> bool {
        let (Some(link), Some(reader)) = (self.links.get_mut(id as usize), &self.reader) else {
            return false;
        };
        if !(link.is_between_frames() && outlet.is_next_for(&reader.queue)) {
            return false;
        }
        let Outlet { room, entry_size, .. } = *outlet;
        let (count, is_credit_due) =
            self.transport.skim_with(id, Delivery { link, reader, room, entry_size });
        outlet.room = room.skip(count as usize * entry_size);
        if is_credit_due {
            self.grant_credit(id);
        }
        count > 0
    }

    /// Puts messages into the receives that wait for them, or keeps them for later ones, and says
    /// whether there were any.
    #[inline(never)]
    pub(in crate::worker) fn skim_messages(
        &mut self,
        id: LinkId,
        outlet: &mut Outlet<'_>,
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
        let room = outlet.room.len();
        let count = self.transport.skim(
            id,
            #[inline(always)]
            |header, payload| {
                if !header.is_plain_message()
                    || !link.account.would_admit(header.len)
                    || outlet.is_full()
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
                    outlet.succeed(&context.member.sinks, completion, plain.asked());
                } else if !may_keep || outlet.room.len() < room {
                    // The reader has something to see first, and may then post a receive for this one.
                    return false;
                } else {
                    let has_room = self.cushion.hold() && state.make_room_to_hold(&envelope);
                    let Some(Ok(bytes)) = has_room.then(|| state.spares.copy_of(payload)) else {
                        return false;
                    };
                    let message = Message::new(&envelope, context.key, Body::Whole(bytes));
                    state.hold(envelope.label, message, &mut link.account);
                }
                link.account.admit(header.len)
            },
        );
        state.note_results(&context.member.sinks);
        drop(state);
        link.note_skimmed(count);
        self.settle_account(id);
        count > 0
    }
}

/// Picks the loop of [`Worker::skim_for_reader`] for one kind of link and one size of entry.
struct Delivery<'a> {
    link: &'a mut Link,
    reader: &'a Reader,
    room: Target<'a>,
    entry_size: usize,
}

impl Skimmer for Delivery<'_> {
    /// How many messages there were, and whether credit is due.
    type Outcome = (u32, bool);

    #[inline(always)]
    fn run(self, inlet: impl Inlet) -> (u32, bool) {
        let Self { link, reader, room, entry_size } = self;
        match entry_size {
            8 => deliver::<1>(link, reader, room, inlet),
            24 => deliver::<3>(link, reader, room, inlet),
            40 => deliver::<5>(link, reader, room, inlet),
            48 => deliver::<6>(link, reader, room, inlet),
            56 => deliver::<7>(link, reader, room, inlet),
            _ => (0, false),
        }
    }
}

#[inline(never)]
fn deliver<const WORDS: usize>(
    link: &mut Link,
    reader: &Reader,
    mut room: Target<'_>,
    inlet: impl Inlet,
) -> (u32, bool) {
    let Some(mut state) = reader.receiver.state.enter_if_favoured() else { return (0, false) };
    let sources = reader.sources.as_ref().filter(|_| 8 * WORDS == size_of::<Completion>());
    let (address, mut bytes) = (sources.and_then(|vector| link.known_as(vector)), 0);
    let count = inlet.skim(
        #[inline(always)]
        |header, payload| {
            if !header.is_plain_message() || room.len() < 8 * WORDS {
                selvedge_process::seldom();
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
    link.note_skimmed(count);
    (count, link.account.admit_matched(count, bytes))
}
