//! Receive contexts: posted receives on one side, unexpected messages on the other.
//!
//! A receiver holds short and whole messages itself. One that is still arriving, or whose bytes are
//! with its sender, is *held* by the worker that it came to, and the receiver keeps only its place.

mod cancel;
mod collect;
mod deliver;
mod hold;
mod inspect;
mod matched;
mod peek;
mod posted;
mod probe;
mod recent;
mod reversible;
mod share;
mod state;
mod tether;
mod unexpected;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

pub(crate) use hold::Backlog;
pub(crate) use matched::{Envelope, Matched};
pub(crate) use posted::{Delivery, Reach};
use posted::{Entry, Sort, Waiting};
pub use reversible::Withdrawal;
use scopeguard::ScopeGuard;
use selvedge_memory::Run;
use selvedge_process::{Guard, Lock};
use selvedge_protocol::matching::Pattern;
pub(crate) use state::{Member, NOWHERE, Place, State};
pub(crate) use unexpected::Body;
use unexpected::Message;

use crate::bytes::Bytes;
use crate::completion::run_due_actions;
use crate::logging::{self, Locked};
use crate::{Address, CompletionBindings, Error, Receive, Result, flags, staging};

const SPECIAL: u64 = flags::MULTI_RECV | flags::PEEK | flags::CLAIM | flags::DISCARD;

/// An endpoint that holds messages for a receiver.
pub(crate) trait Holder: Send + Sync {
    /// Gives the held message `token` to a receive, or with none discards it. If the endpoint has
    /// closed, the receive comes back.
    fn hand_over(&self, token: u32, matched: Option<Matched>) -> Option<Matched>;

    /// The same for a whole message, whose receive is in GPU memory.
    fn store(&self, whole: &mut Whole<'_>, matched: Matched) -> Option<Matched>;
}

/// A message that a receiver has had all of.
pub(crate) struct Whole<'a> {
    receiver: &'a Receiver,
    member: u32,
    pub bytes: Bytes,
}

impl Whole<'_> {
    /// Whether it came by this member of this receiver.
    pub fn is_of(&self, receiver: &Receiver, member: u32) -> bool {
        std::ptr::eq(self.receiver, receiver) && self.member == member
    }
}

/// A message and its receive, to be given to its holder once the receiver's lock is released.
pub(crate) struct HandOver {
    holder: Option<Arc<dyn Holder>>,
    member: u32,
    body: Body,
    matched: Option<Matched>,
}

/// A receive context. It may be added to several endpoints, and takes receives before it has any.
pub struct Receiver {
    state: Lock<State>,
}

impl Receiver {
    /// `bindings` gets what belongs to no one endpoint: peeks and cancellations. If it has no queue,
    /// those go to the first endpoint's.
    pub fn new(bindings: CompletionBindings) -> Arc<Self> {
        Self::with_state(State::new(bindings))
    }

    fn with_state(state: State) -> Arc<Self> {
        let receiver = Arc::new(Self { state: Lock::new(state) });
        logging::defer_under(Arc::downgrade(&receiver) as _);
        receiver
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Result<Guard<'_, State>> {
        Ok(self.state.lock()?)
    }

    #[inline(always)]
    pub(crate) fn enter_if_favoured(&self) -> Option<Guard<'_, State>> {
        self.state.enter_if_favoured()
    }

    /// Runs `work`. A panic may leave the queues half changed, and so shuts the receiver.
    #[inline(always)]
    fn enter<R>(&self, work: impl FnOnce() -> R) -> R {
        let guard = scopeguard::guard(self, |receiver| {
            let _ = std::panic::catch_unwind(AssertUnwindSafe(|| receiver.shut()));
        });
        let result = work();
        ScopeGuard::into_inner(guard);
        run_due_actions();
        result
    }

    /// A multi-receive buffer posted from now on is given back once it has less room than this.
    pub fn set_min_multi_receive(&self, bytes: usize) -> Result {
        self.state.lock()?.min_multi_receive = bytes;
        Ok(())
    }

    /// See [`Receiver::set_min_multi_receive`].
    pub fn min_multi_receive(&self) -> Result<usize> {
        Ok(self.state.lock()?.min_multi_receive)
    }

    /// Posts a receive if that takes nothing but adding it to the queue, or giving it the oldest unexpected
    /// message, and otherwise returns false. The arguments are those of a [`Receive`].
    #[inline(always)]
    pub fn try_post(
        &self,
        run: Run,
        (from, tag, ignore): (Option<Address>, u64, u64),
        context: usize,
        flags: u64,
    ) -> bool {
        if flags & SPECIAL != 0 {
            return false;
        }
        let Some(mut state) = self.state.enter_if_favoured().filter(|state| !state.is_wary) else {
            return false;
        };
        let source = match from {
            None => None,
            Some(from) => match state.known_source(from) {
                None => return false,
                known => known,
            },
        };
        let tagged = flags & flags::TAGGED != 0;
        let (tag, ignore) = if tagged { (tag, ignore) } else { (0, 0) };
        let (pattern, entry) = (Pattern { source, tag, ignore }, Entry::plain(run, context, flags));
        let queues = state.queues(tagged);
        if !queues.unexpected.is_empty() {
            return false;
        }
        if queues.recent.is_empty() {
            return queues.posted.push(pattern, entry);
        }
        state.collect_recent_plainly(tagged, &pattern, entry)
    }

    #[inline(always)]
    fn post_plain(&self, run: Run, receive: &Receive) -> Result<bool> {
        let mut state = self.state.lock()?;
        if state.is_wary {
            return Ok(false);
        }
        let (pattern, tagged) = (state.pattern(receive)?, receive.flags & flags::TAGGED != 0);
        Ok(state.post_plain(tagged, pattern, Entry::plain(run, receive.context, receive.flags)))
    }

    /// Posts a receive, or with `PEEK` or `CLAIM` looks for a message that has already come.
    #[inline(never)]
    pub fn post(&self, receive: &mut Receive) -> Result {
        if receive.flags & SPECIAL == 0 && receive.buffer.is_contiguous() {
            let mut buffer = std::mem::take(&mut receive.buffer);
            if Run::offer(&mut buffer, |run| {
                self.enter(|| self.post_plain(run, receive)) == Ok(true)
            }) {
                return Ok(());
            }
            receive.buffer = buffer;
        }
        self.post_reporting(receive, None)
    }

    /// As [`Receiver::post`], and with `bindings` the result goes there instead.
    #[inline(never)]
    pub fn post_reporting(
        &self,
        receive: &mut Receive,
        bindings: Option<Arc<CompletionBindings>>,
    ) -> Result {
        self.enter(|| match receive.flags & (flags::PEEK | flags::CLAIM | flags::DISCARD) {
            0 => self.seek_or_wait(receive, bindings),
            _ if receive.flags & flags::MULTI_RECV != 0 => Err(Error::Flags),
            flags::DISCARD => Err(Error::Flags),
            special if special & flags::PEEK != 0 => self.peek(receive),
            _ => self.collect_claimed(receive.context, receive, bindings),
        })
    }

    fn seek_or_wait(
        &self,
        receive: &mut Receive,
        bindings: Option<Arc<CompletionBindings>>,
    ) -> Result {
        let mut state = self.state.lock()?;
        let (pattern, tagged) = (state.pattern(receive)?, receive.flags & flags::TAGGED != 0);
        state.admit(tagged)?;
        let mut waiting = Waiting::new(receive, bindings);
        if receive.flags & flags::MULTI_RECV != 0 {
            waiting.share = Some(state.open_share());
        }
        // Held messages are handed over with the lock released. No other receive can have come between
        // for this thread, and no order is promised between threads.
        while let Some(found) = state.take_unexpected(tagged, &pattern) {
            let (has_room, held) = state.give(&mut waiting, found);
            if let Some(held) = held {
                drop(state);
                self.hand_over(held);
                if !has_room {
                    return Ok(());
                }
                state = self.state.lock()?;
                state.file_recent(tagged)?;
            } else if !has_room {
                return Ok(());
            }
        }
        if state.is_shut && waiting.share.is_none() {
            return Err(Error::NotConnected);
        }
        state.add_posted(tagged, pattern, waiting)
    }

    fn hand_over(&self, HandOver { holder, member, body, mut matched }: HandOver) {
        let (member, result) = match body {
            Body::Held { token, .. } => {
                holder.inspect(|holder| matched = holder.hand_over(token, matched.take()));
                (None, Err(Error::Cancelled))
            }
            Body::Whole(bytes) => {
                let mut whole = Whole { receiver: self, member, bytes };
                holder.inspect(|holder| {
                    matched = matched.take().and_then(|it| holder.store(&mut whole, it))
                });
                let write = |it: &Matched| staging::write(&it.buffer, 0, whole.bytes[..].into());
                (Some(member), matched.as_ref().map_or(Ok(0), write).map(|_| None))
            }
        };
        if let Some(matched) = matched
            && let Ok(mut state) = self.state.lock()
        {
            state.finish(member, matched, result);
        }
    }

    /// Fails the oldest waiting receive that has this context, or gives [`Error::NoMessage`].
    pub fn cancel(&self, context: usize) -> Result {
        self.enter(|| self.state.lock()?.cancel(context).then_some(()).ok_or(Error::NoMessage))
    }

    /// Fails every waiting receive, and refuses later ones that find no message. It may be called from
    /// a [`crate::Watcher`].
    pub fn shut(&self) -> Result {
        let mut state = self.state.lock()?;
        (state.is_shut, state.is_wary) = (true, true);
        state.fail_all_tethered();
        state.cancel_all();
        Ok(())
    }

    /// Whether the caller is a callback from a copy into one of its buffers.
    pub fn is_calling_back(&self) -> bool {
        self.is_held_here()
    }

    /// [`Receiver::shut`], unless it serves several endpoints.
    pub(crate) fn shut_if_alone(&self) {
        if self.state.lock().is_ok_and(|state| state.members.len() == 1) {
            let _ = self.shut();
        }
    }

    /// Fails every waiting receive that accepts only `peer`'s messages.
    pub fn cancel_from(&self, peer: Address) -> Result {
        self.enter(|| self.state.lock()?.cancel_from(peer))
    }

    /// Fails every waiting receive.
    pub fn cancel_all(&self) -> Result {
        self.enter(|| Ok(self.state.lock().map(|mut state| state.cancel_all())?))
    }
}

impl Locked for Receiver {
    fn is_held_here(&self) -> bool {
        self.state.is_held_here()
    }
}
