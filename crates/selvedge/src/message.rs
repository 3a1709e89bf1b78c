//! Tagged messages.

use selvedge_engine::{self as engine, ANY, Run, flags};

use crate::error::During;
use crate::pending::Receiving;
use crate::tracker::Tracker;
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
}

impl Filter {
    /// Any tag from any peer.
    pub const ANY: Self = Self { from: ANY, tag: 0, ignore: u64::MAX };

    /// This tag from any peer.
    pub const fn tag(tag: u64) -> Self {
        Self { from: ANY, tag, ignore: 0 }
    }

    /// Only from `peer`.
    pub const fn from(self, peer: Peer) -> Self {
        Self { from: peer.0, ..self }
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
        lend: |message| unsafe { message.buffer.lend() },
    };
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
    /// It blocks while a peer is first contacted, and while it has no room.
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
        let tracker = &self.0.tracker;
        if tracker.is_keeping_up()
            && tracker.sender.try_send::<true>(bytes.into(), (to.0, tag, 0), 0, flags::TAGGED)
        {
            return Ok(());
        }
        let inject = || tracker.sender.inject(bytes.into(), to.0, tag, 0, flags::TAGGED);
        let mut refusals = 0_u32;
        loop {
            match tracker.in_turn(to.0, inject) {
                Err(engine::Error::Again) => tracker.back_off(refusals),
                sent => return sent.during("send"),
            }
            refusals = refusals.saturating_add(1);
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
    fn send_with<B: Memory>(&self, to: Peer, tag: u64, mut held: B, level: u64) -> Pending<'_, B> {
        // SAFETY: the operation keeps the memory until it has ended, and only reads it.
        let (mut buffer, flags) =
            (unsafe { held.lend() }, flags::TAGGED | flags::COMPLETION | level);
        let started = self.0.tracker.transmit(to.0, move |sender, context| {
            let quick = |bytes| sender.try_send::<false>(bytes, (to.0, tag, 0), context, flags);
            if buffer.as_source().is_some_and(quick) {
                return Ok(());
            }
            let mut send = engine::Send { to: to.0, tag, context, flags, ..Default::default() };
            std::mem::swap(&mut send.buffer, &mut buffer);
            send_longer(sender, &mut send).inspect_err(|_| buffer = send.buffer)
        });
        Pending::new(self, "send", started, held)
    }

    /// Receives into `buffer` the oldest message that `filter` accepts, now or when it comes.
    #[inline(always)]
    pub fn receive<B: MemoryMut>(&self, filter: Filter, mut buffer: B) -> Pending<'_, Message<B>> {
        let (Filter { from, tag, ignore }, tracker) = (filter, &self.0.tracker);
        let started = tracker.begin(
            #[inline(always)]
            |context| {
                // SAFETY: the operation keeps the memory until it has ended.
                let (mut buffer, flags) =
                    (unsafe { buffer.lend() }, flags::TAGGED | flags::COMPLETION);
                let label = (Some(from).filter(|&from| from != ANY), tag, ignore);
                let post = |run| tracker.receiver.try_post(run, label, context, flags);
                if tracker.has_returned() || !Run::offer(&mut buffer, post) {
                    let mut receive = engine::Receive { buffer, from, tag, ignore, context, flags };
                    return receive_slowly(tracker, &mut receive);
                }
                if tracker.has_returned() {
                    tracker.rehome_all();
                }
                Ok(())
            },
        );
        let message = Message { buffer, len: 0, tag: 0, from: Peer(ANY) };
        Pending::new(self, "receive", started, message).receiving(&Message::RECEIVING)
    }
}

#[inline(never)]
fn receive_slowly(tracker: &Tracker, receive: &mut engine::Receive) -> engine::Result {
    if tracker.has_returned() && tracker.patiently(|| tracker.receive_returned(receive))? {
        return Ok(());
    }
    tracker.patiently(|| tracker.receiver.post(receive))?;
    if tracker.has_returned() {
        tracker.rehome_all();
    }
    Ok(())
}

#[inline(never)]
fn send_longer(sender: &engine::Sender, send: &mut engine::Send) -> engine::Result {
    let quick =
        |bytes| sender.try_send::<true>(bytes, (send.to, send.tag, 0), send.context, send.flags);
    if send.buffer.as_source().is_some_and(quick) { Ok(()) } else { sender.send(send) }
}
