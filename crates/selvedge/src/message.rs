//! Tagged messages.

use std::time::Instant;

use selvedge_engine::{self as engine, ANY, Run, flags};

use crate::alarm::Alarm;
use crate::error::During;
use crate::pending::Receiving;
use crate::tracker::retry_pause;
use crate::{Endpoint, Memory, MemoryMut, Peer, Pending, Result};

/// The longest message that [`Endpoint::inject`] takes.
pub const MAX_INJECT: usize = engine::INJECT_SIZE;

/// Which messages a receive accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Filter {
    from: engine::Address,
    tag: u64,
    ignore: u64,
    is_tethered: bool,
}

impl Filter {
    /// Any tag from any peer.
    pub const ANY: Self = Self { from: ANY, tag: 0, ignore: u64::MAX, is_tethered: false };

    /// This tag from any peer.
    pub const fn tag(tag: u64) -> Self {
        Self { tag, ignore: 0, ..Self::ANY }
    }

    /// Only from `peer`.
    pub const fn from(self, peer: Peer) -> Self {
        Self { from: peer.0, ..self }
    }

    /// Only from `peer`, and only for as long as that is there. Once it has died or left, and what it had
    /// sent has been received, a receive or a probe fails with [`crate::ErrorKind::Disconnected`].
    ///
    /// A peer with no connection is dialled, so the failure may be [`crate::ErrorKind::Unreachable`] too.
    pub const fn from_connected(self, peer: Peer) -> Self {
        Self { from: peer.0, is_tethered: true, ..self }
    }

    /// Lets the tag's `bits` have any value.
    pub const fn ignoring(self, bits: u64) -> Self {
        Self { ignore: self.ignore | bits, ..self }
    }
}

/// A message that has been received.
#[derive(Debug)]
#[non_exhaustive]
pub struct Message<B> {
    /// The buffer, which starts with the message.
    pub buffer: B,
    /// The message's length in bytes.
    pub len: usize,
    /// Its tag.
    pub tag: u64,
    /// Its sender, who need not have been named before. If that has been [forgotten](Endpoint::forget)
    /// since the message came, nothing can be sent to this.
    pub from: Peer,
}

impl<B: MemoryMut> Message<B> {
    const RECEIVING: Receiving<Self> = Receiving {
        finish: |message, done| {
            (message.len, message.tag, message.from) = (done.len, done.tag, Peer(done.source));
        },
        // SAFETY: the promise of whoever calls this.
        lend: Some(|message| unsafe { B::lend(&raw mut (*message).buffer) }),
    };
}

/// What a [probe](Endpoint::probe) learns of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The message's length in bytes.
    pub len: usize,
    /// Its tag.
    pub tag: u64,
    /// Its sender.
    pub from: Peer,
}

impl Envelope {
    const PROBING: Receiving<Self> = Receiving {
        finish: |envelope, done| {
            *envelope = Self { len: done.len, tag: done.tag, from: Peer(done.source) }
        },
        lend: None,
    };

    /// What accepts this message, and no other unless another receive takes it first.
    pub const fn filter(&self) -> Filter {
        Filter::tag(self.tag).from(self.from)
    }
}

impl<B: AsRef<[u8]>> Message<B> {
    /// The part of the buffer that the message filled.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer.as_ref()[..self.len]
    }
}

/// Messages from one endpoint to another are matched in the order in which they were sent.
impl Endpoint {
    /// Sends a copy of up to [`MAX_INJECT`] bytes. If they are lost on the way, the next operation for
    /// that peer fails, or [`Endpoint::flush`] does.
    ///
    /// It blocks while a peer is first contacted, and while it has no room. A task uses
    /// [`Endpoint::inject_async`].
    #[inline(always)]
    pub fn inject(&self, to: Peer, tag: u64, bytes: &[u8]) -> Result<()> {
        let tracker = &self.0.tracker;
        if tracker.is_keeping_up()
            && tracker.sender.try_send::<false>(bytes.into(), (to.0, tag, 0), 0, flags::TAGGED)
        {
            return Ok(());
        }
        self.inject_longer(to, tag, bytes)
    }

    #[inline(never)]
    fn inject_longer(&self, to: Peer, tag: u64, bytes: &[u8]) -> Result<()> {
        let mut refusals = 0_u32;
        while !self.offer(to, tag, bytes)? {
            self.0.tracker.back_off(refusals);
            refusals = refusals.saturating_add(1);
        }
        Ok(())
    }

    #[inline(always)]
    fn offer(&self, to: Peer, tag: u64, bytes: &[u8]) -> Result<bool> {
        let tracker = &self.0.tracker;
        if tracker.is_keeping_up()
            && tracker.sender.try_send::<true>(bytes.into(), (to.0, tag, 0), 0, flags::TAGGED)
        {
            return Ok(true);
        }
        match tracker
            .in_turn(to.0, || tracker.sender.inject(bytes.into(), to.0, tag, 0, flags::TAGGED))
        {
            Err(engine::Error::Again) => Ok(false),
            sent => sent.map(|()| true).during("send"),
        }
    }

    /// As [`Endpoint::inject`], but where that would block it sends nothing and returns false.
    pub fn try_inject(&self, to: Peer, tag: u64, bytes: &[u8]) -> Result<bool> {
        if self.offer(to, tag, bytes)? {
            return Ok(true);
        }
        self.progress();
        self.offer(to, tag, bytes)
    }

    /// As [`Endpoint::inject`], but it never blocks. If the future is dropped before it ends, nothing is sent.
    pub async fn inject_async(&self, to: Peer, tag: u64, bytes: &[u8]) -> Result<()> {
        if self.try_inject(to, tag, bytes)? {
            return Ok(());
        }
        self.0.tracker.ensure_reactor().during("start a thread")?;
        let (alarm, start) = (Alarm::new().during("start a thread")?, Instant::now());
        loop {
            alarm.wait(alarm.rings(), Some(retry_pause(start.elapsed()))).await.during("send")?;
            if self.try_inject(to, tag, bytes)? {
                return Ok(());
            }
        }
    }

    /// Sends all of `buffer`, and gives it back once it is no longer needed.
    #[inline]
    pub fn send<B: Memory>(&self, to: Peer, tag: u64, buffer: B) -> Pending<'_, B> {
        self.send_with(to, tag, buffer, 0)
    }

    /// As [`Endpoint::send`], but it ends only when the peer has the whole message.
    pub fn deliver<B: Memory>(&self, to: Peer, tag: u64, buffer: B) -> Pending<'_, B> {
        self.send_with(to, tag, buffer, flags::DELIVERY_COMPLETE)
    }

    #[inline(always)]
    fn send_with<B: Memory>(&self, to: Peer, tag: u64, held: B, level: u64) -> Pending<'_, B> {
        let flags = flags::TAGGED | flags::COMPLETION | level;
        Pending::lending(
            self,
            "send",
            (held, B::IS_INLINE),
            #[inline(always)]
            |held| {
                // SAFETY: the operation keeps the memory until it has ended, and only reads it.
                let mut buffer = unsafe { B::lend(held) };
                self.0.tracker.transmit(to.0, move |sender, context| {
                    let quick =
                        |bytes| sender.try_send::<false>(bytes, (to.0, tag, 0), context, flags);
                    if buffer.as_source().is_some_and(quick) {
                        return Ok(());
                    }
                    let mut send =
                        engine::Send { to: to.0, tag, context, flags, ..Default::default() };
                    std::mem::swap(&mut send.buffer, &mut buffer);
                    send_longer(sender, &mut send).inspect_err(|_| buffer = send.buffer)
                })
            },
        )
    }

    /// Receives into `buffer` the oldest message that `filter` accepts, now or when it comes.
    #[inline(always)]
    pub fn receive<B: MemoryMut>(&self, filter: Filter, buffer: B) -> Pending<'_, Message<B>> {
        let message = Message { buffer, len: 0, tag: 0, from: Peer(ANY) };
        let pending = Pending::lending(
            self,
            "receive",
            (message, B::IS_INLINE),
            #[inline(always)]
            |message| {
                self.0.tracker.begin(
                    #[inline(always)]
                    |context| {
                        // SAFETY: the operation keeps the memory until it has ended.
                        self.post(filter, unsafe { B::lend(&raw mut (*message).buffer) }, context)
                    },
                )
            },
        );
        pending.receiving(&Message::RECEIVING)
    }

    #[inline(always)]
    fn post(&self, filter: Filter, mut buffer: engine::Buffer, context: usize) -> engine::Result {
        let (Filter { from, tag, ignore, is_tethered }, tracker) = (filter, &self.0.tracker);
        let (label, flags) = (
            (Some(from).filter(|&from| from != ANY), tag, ignore),
            flags::TAGGED | flags::COMPLETION,
        );
        let post = |run| tracker.receiver.try_post(run, label, context, flags);
        if is_tethered || tracker.has_returned() || !Run::offer(&mut buffer, post) {
            return self.post_slowly(
                &mut engine::Receive { buffer, from, tag, ignore, context, flags },
                is_tethered,
            );
        }
        if tracker.has_returned() {
            tracker.rehome_all();
        }
        Ok(())
    }

    #[inline(never)]
    fn post_slowly(&self, receive: &mut engine::Receive, is_tethered: bool) -> engine::Result {
        let tracker = &self.0.tracker;
        if tracker.has_returned() && tracker.patiently(|| tracker.receive_returned(receive))? {
            return Ok(());
        }
        let post =
            if is_tethered { engine::Receiver::post_tethered } else { engine::Receiver::post };
        tracker.patiently(|| post(&tracker.receiver, receive))?;
        if tracker.has_returned() {
            tracker.rehome_all();
        }
        self.track(receive.from, is_tethered);
        Ok(())
    }

    /// It cannot fail the operation, which has started. An endpoint that refuses this has ended them all.
    fn track(&self, peer: engine::Address, is_tethered: bool) {
        let _ = is_tethered.then(|| self.0.engine.track(peer));
    }

    /// Describes the oldest message that `filter` accepts and no receive has matched, now or when it comes. The
    /// message stays where it is. To look without waiting, ask [`Pending::is_done`].
    pub fn probe(
        &self,
        Filter { from, tag, ignore, is_tethered }: Filter,
    ) -> Pending<'_, Envelope> {
        let started = self.0.tracker.begin(|context| {
            let receive = engine::Receive {
                from,
                tag,
                ignore,
                context,
                flags: flags::TAGGED,
                ..Default::default()
            };
            self.0.tracker.probe(&receive, is_tethered).map(|()| self.track(from, is_tethered))
        });
        Pending::new(self, "probe", started, Envelope { len: 0, tag: 0, from: Peer(ANY) })
            .receiving(&Envelope::PROBING)
    }
}

#[inline(never)]
fn send_longer(sender: &engine::Sender, send: &mut engine::Send) -> engine::Result {
    let quick =
        |bytes| sender.try_send::<true>(bytes, (send.to, send.tag, 0), send.context, send.flags);
    if send.buffer.as_source().is_some_and(quick) { Ok(()) } else { sender.send(send) }
}
