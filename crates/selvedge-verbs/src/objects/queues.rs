//! The completion queue and the shared receive queue that all of an endpoint's connections use.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr;

use super::{Alarm, Owned, ProtectionDomain, QueuePair, set_nonblocking};
use crate::failure::{check, while_pinning};
use crate::ffi;

/// Fields are dropped in order, which here is children first.
pub struct Queues {
    pub(super) receives: Option<Owned<ffi::Srq>>,
    pub(super) completions: Owned<ffi::Cq>,
    channel: Owned<ffi::Channel>,
    poll: unsafe extern "C" fn(*mut ffi::Cq, i32, *mut ffi::Completion) -> i32,
    /// Raised if either queue breaks.
    pub alarm: Box<Alarm>,
    pub domain: ProtectionDomain,
}

impl Queues {
    /// With no `receives`, there is no shared receive queue.
    pub fn new(
        domain: ProtectionDomain,
        receives: Option<u32>,
        completions: u32,
    ) -> io::Result<Self> {
        let (verbs, context) = (domain.context().verbs, domain.context().raw.pointer);
        let alarm = Box::<Alarm>::default();
        // SAFETY: the context is open.
        let create = || unsafe { (verbs.ibv_create_comp_channel)(context) };
        let channel =
            Owned::new("ibv_create_comp_channel", verbs.ibv_destroy_comp_channel, create)?;

        let (size, tag) = (completions as i32, alarm.as_context());
        // SAFETY: the context, the channel and the alarm all outlive the queue.
        let create = || unsafe { (verbs.ibv_create_cq)(context, size, tag, channel.pointer, 0) };
        let completions = Owned::new("ibv_create_cq", verbs.ibv_destroy_cq, create)
            .map_err(|error| while_pinning(completions as usize * 64, error))?;

        let shared = |receives: u32| {
            let attr = ffi::SrqLimits { max_wr: receives, max_sge: 1, srq_limit: 0 };
            let mut setup = ffi::SrqSetup { srq_context: tag, attr };
            // SAFETY: the domain and the alarm outlive the queue.
            let create = || unsafe { (verbs.ibv_create_srq)(domain.pointer(), &mut setup) };
            Owned::new("ibv_create_srq", verbs.ibv_destroy_srq, create)
                .map_err(|error| while_pinning(receives as usize * 64, error))
        };
        let receives = receives.map(shared).transpose()?;

        let poll = domain.context().raw.get().ops.poll_cq;
        let queues = Self { receives, completions, channel, poll, alarm, domain };
        set_nonblocking(queues.wait_fd())?;
        Ok(queues)
    }

    #[inline(always)]
    pub(super) fn operations(&self) -> &ffi::Operations {
        &self.domain.context().raw.get().ops
    }

    /// Takes as many completions as there are, and as fit. `None` if the queue has broken.
    #[inline(always)]
    pub fn poll<'a>(
        &self,
        room: &'a mut [MaybeUninit<ffi::Completion>],
    ) -> Option<&'a [ffi::Completion]> {
        let (queue, start) = (self.completions.pointer, room.as_mut_ptr().cast());
        // SAFETY: the driver writes at most `room.len()` entries, and says how many.
        unsafe {
            let count = (self.poll)(queue, room.len() as i32, start);
            Some(std::slice::from_raw_parts(start, usize::try_from(count).ok()?))
        }
    }

    /// Whether connections share one receive queue. If not, each has its own.
    pub fn is_shared(&self) -> bool {
        self.receives.is_some()
    }

    /// Posts the pieces that the first `N` slots number, each with that as its id, to the shared queue or else to
    /// `own`. On failure, says how many were taken.
    ///
    /// # Safety
    /// Each piece is registered, and stays so until it completes or its queue is dropped.
    #[inline(always)]
    pub unsafe fn post_receives<const N: usize>(
        &self,
        own: Option<&QueuePair>,
        (slots, pieces): (&[u32], &[ffi::Piece]),
    ) -> Result<(), usize> {
        let mut chain = [const { MaybeUninit::<ffi::ReceiveRequest>::uninit() }; N];
        let (first, mut count) = (chain.as_mut_ptr().cast::<ffi::ReceiveRequest>(), 0);
        // SAFETY: at most `N` entries are written, and each points only at its piece, which the driver only
        // reads, and at the next.
        unsafe {
            for &slot in &slots[..slots.len().min(N)] {
                let (wr_id, piece) = (slot.into(), &pieces[slot as usize]);
                let (sg_list, next) = (ptr::from_ref(piece).cast_mut(), first.add(count + 1));
                first.add(count).write(ffi::ReceiveRequest { wr_id, next, sg_list, num_sge: 1 });
                count += 1;
            }
            let Some(last) = count.checked_sub(1) else { return Ok(()) };
            (*first.add(last)).next = ptr::null_mut();
            let (mut refused, driver) = (ptr::null_mut(), self.operations());
            let status = match (&self.receives, own) {
                (Some(shared), _) => driver
                    .post_srq_recv
                    .map_or(-1, |post| post(shared.pointer, first, &mut refused)),
                (None, Some(pair)) => (driver.post_recv)(pair.raw.pointer, first, &mut refused),
                (None, None) => -1,
            };
            if status == 0 {
                return Ok(());
            }
            Err((0..count).position(|n| first.add(n) == refused).unwrap_or(0))
        }
    }

    /// Readable once a completion follows [`Queues::arm`].
    pub fn wait_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open for as long as the channel.
        unsafe { BorrowedFd::borrow_raw(self.channel.get().fd) }
    }

    /// Makes the descriptor unreadable again.
    pub fn quiet(&self) {
        let verbs = self.domain.context().verbs;
        let (mut queue, mut tag) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and each event is acknowledged at once.
        unsafe {
            while (verbs.ibv_get_cq_event)(self.channel.pointer, &mut queue, &mut tag) == 0 {
                (verbs.ibv_ack_cq_events)(queue, 1);
            }
        }
    }

    /// Asks to be woken by the next completion. Poll again after this: one that is already queued
    /// wakes nobody.
    pub fn arm(&self) -> io::Result<()> {
        self.quiet();
        // SAFETY: the queue is alive.
        let status = unsafe { (self.operations().req_notify_cq)(self.completions.pointer, 0) };
        check("ibv_req_notify_cq", status)
    }
}
