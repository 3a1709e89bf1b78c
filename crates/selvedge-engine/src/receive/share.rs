//! Multi-receive buffers, which messages share until too little is left.

use std::sync::Arc;

use selvedge_memory::{Buffer, Run, Source, prefetch_for_write};
use slab::Slab;

use super::{Envelope, Matched, State, Waiting};
use crate::{CompletionBindings, Failure, Reservation};

/// The most bytes that are fetched for the next message.
const AHEAD: usize = 1024;

/// A multi-receive buffer. Whichever of its messages ends last says that it is free.
pub(super) struct Share {
    min_room: usize,
    pub unfinished: usize,
    pub full: bool,
    pub cancellation: Option<(Failure, Option<Arc<CompletionBindings>>)>,
}

impl Share {
    /// It is given back early if a queue is full, since it could take any number of empty messages.
    #[inline]
    fn stays_with(&self, room: usize, reservation: &Reservation) -> bool {
        room >= self.min_room && !reservation.is_full()
    }

    /// Copies a message to the start of what is left of its `buffer`, if that is one piece and then has room for more.
    #[inline]
    pub fn append(
        &self,
        buffer: &mut Buffer,
        payload: Source<'_>,
        reservation: &Reservation,
    ) -> Option<()> {
        let len = payload.len();
        self.stays_with(buffer.len().checked_sub(len)?, reservation).then_some(())?;
        Run::split_from(buffer, len)?.target().copy_short(payload);
        // Such a buffer is seldom in the cache, and the next message is likely to be as long.
        for offset in (0..=len.min(AHEAD)).step_by(64) {
            prefetch_for_write(std::ptr::without_provenance(
                buffer.address().wrapping_add(offset + 63),
            ));
        }
        Some(())
    }
}

impl State {
    pub fn open_share(&mut self) -> u32 {
        let min_room = self.min_multi_receive.max(1);
        self.shares.insert(Share { min_room, unfinished: 0, full: false, cancellation: None })
            as u32
    }
}

/// Gives a message its part of a receive, which is all of any other kind, and says whether there is room for more.
#[inline]
pub(super) fn carve(
    shares: &mut Slab<Share>,
    waiting: &mut Waiting,
    envelope: Envelope,
    reservation: &Reservation,
) -> (Matched, bool) {
    let &mut Waiting { context, flags, share, .. } = waiting;
    let buffer = waiting.buffer.split_to(if share.is_some() { envelope.len } else { usize::MAX });
    let mut has_room = false;
    if let Some(share) = share.map(|key| &mut shares[key as usize]) {
        has_room = share.stays_with(waiting.buffer.len(), reservation);
        share.unfinished += 1;
        share.full = !has_room;
    }
    (
        Matched { buffer, envelope, context, flags, share, bindings: waiting.bindings.clone() },
        has_room,
    )
}
