//! Peers' atomics, element by element.

use std::task::Poll;

use selvedge_memory::{Buffer, Target};
use selvedge_protocol::atomic::{Datatype, MAX_ELEMENT, Operation};
use selvedge_protocol::frame::Status;
use selvedge_transport::{Fault, Lanes, Update, Words};

use super::Inbound;
use super::frames::Cursor;
use super::regions::Ask;
use super::serve::CheckedRange;
use crate::bytes::Bytes;
use crate::error::check;
use crate::peer::{PeerId, Peers};
use crate::{Error, MAX_ATOMIC_BYTES};

/// An atomic that has been started, and not answered.
pub(super) struct Serving {
    request: u32,
    range: CheckedRange,
    old: Bytes,
    fetches: bool,
    has_failed: bool,
    /// Its pieces in GPU memory that have not ended, each with its place in `old`.
    updates: Vec<(usize, selvedge_gpu::Update)>,
}

impl Inbound {
    /// Carries out and answers a peer's `request`. `arrays` has the operands, and then what they are
    /// compared with.
    pub(super) fn serve_atomic(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        (id, request): (PeerId, u32),
        (ask, (operation, datatype)): (&Ask, (Operation, Datatype)),
        range: CheckedRange,
        arrays: &[u8],
    ) -> Result<(), Fault> {
        let size = datatype.size();
        check(range.len <= MAX_ATOMIC_BYTES && arrays.len() == range.len * operation.arrays())?;
        check(range.pieces().all(|piece| piece.len & (size - 1) == 0))?;
        let mut old = peers.pool().take(range.len).map_err(Error::into_fault)?;
        let mut has_failed = false;
        let mut apply = |buffer: &Buffer, start: usize, adapter: Option<(&dyn Words, usize)>| {
            let mut done = 0;
            if adapter.is_none() && size <= size_of::<u64>() {
                done = buffer.target_at(0).update_words(&mut old[start..], |at, values| {
                    let place = (start + at, values.len());
                    let [operands, compares] = elements(arrays, range.len, place);
                    operation.apply(datatype, values, operands, compares);
                });
            }
            for offset in (done..buffer.len()).step_by(size) {
                let at = start + offset;
                let [operand, compare] = elements(arrays, range.len, (at, size));
                let old = &mut old[at..at + size];
                let mut change = |value: &mut [u8]| {
                    Target::from(&mut *old).copy_from((&*value).into());
                    operation.apply(datatype, value, operand, compare);
                };
                let target = buffer.target_at(offset).take(size);
                let is_aligned = target.len() == size && target.as_ptr().cast::<u64>().is_aligned();
                let by_adapter = adapter.filter(|_| is_aligned).and_then(|(words, start)| {
                    let addend = operand.try_into().ok().filter(|_| operation == Operation::Sum);
                    update_by(words, (start + offset, target), addend, &mut change)
                });
                has_failed |= by_adapter == Some(false);
                if by_adapter.is_none() && (target.len() < size || !target.update(&mut change)) {
                    self.regions.domain.exclusively(|| {
                        let value = &mut [0; MAX_ELEMENT][..size];
                        buffer.read(offset, (&mut *value).into());
                        change(value);
                        if ask.writes() {
                            buffer.write(offset, (&*value).into());
                        }
                    });
                }
            }
        };
        let (mut start, mut updates) = (0, Vec::new());
        let is_applied = range.pieces().all(|piece| {
            let Some(memory) = self.regions.memory(piece) else { return false };
            let at = start;
            start += piece.len;
            if memory.has_device_memory() {
                let update = update_on_gpu(&memory, (operation, datatype), (arrays, range.len), at);
                return update.map(|update| updates.push((at, update))).is_some();
            }
            let words = self.regions.lease(piece.key).and_then(|lease| lease.words());
            apply(
                &memory,
                at,
                words.filter(|_| datatype.is_adapter_word()).zip(Some(piece.offset)),
            );
            true
        });
        let (has_failed, fetches) = (has_failed || !is_applied, ask.fetches());
        self.finish_atomic(
            peers,
            id,
            Serving { request, range, old, fetches, has_failed, updates },
        );
        Ok(())
    }

    /// Answers an atomic, or else holds up its peer's later frames until a GPU has done with it.
    #[inline]
    pub(super) fn finish_atomic(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
        mut atomic: Serving,
    ) {
        while let Some((at, update)) = atomic.updates.last() {
            match update.poll() {
                Poll::Ready(Some(old)) => atomic.old[*at..][..old.len()].copy_from_slice(old),
                Poll::Ready(None) => atomic.has_failed = true,
                Poll::Pending => {
                    self.scratch.list(id);
                    return self.stop(peers, id, Cursor::Atomic(Box::new(atomic)));
                }
            }
            atomic.updates.pop();
        }
        let Serving { request, range, mut old, fetches, has_failed, .. } = atomic;
        if has_failed {
            return peers.answer(id, request, Status::Failed, range.owed);
        }
        let fetched = fetches.then(|| std::mem::take(&mut old));
        peers.pool().give(old);
        self.finish_access(peers, (id, request), &range, fetched);
    }

    /// Keeps a peer from letting go until a GPU has done with its atomic.
    pub(super) fn await_atomic(&self, peers: &mut Peers<impl Lanes>, id: PeerId) {
        if let Some(Cursor::Atomic(atomic)) =
            self.arrivals.get(id as usize).and_then(|it| it.as_ref()?.cursor.as_ref())
        {
            peers.await_landings(
                id,
                atomic.updates.iter().filter_map(|(_, update)| update.landing()),
            );
        }
    }
}

/// The operand at byte `at` of `arrays`, which have `len` bytes each, and what it is compared with.
#[inline(always)]
fn elements(arrays: &[u8], len: usize, (at, size): (usize, usize)) -> [&[u8]; 2] {
    [at, len + at].map(|at| arrays.get(at..at + size).unwrap_or_default())
}

/// Starts on `memory`, whose operands begin at byte `start` of the arrays.
#[cold]
fn update_on_gpu(
    memory: &Buffer,
    (operation, datatype): (Operation, Datatype),
    (arrays, len): (&[u8], usize),
    start: usize,
) -> Option<selvedge_gpu::Update> {
    let (arrays, size) = (arrays.to_vec(), datatype.size());
    let change = move |copy: &mut [u8]| {
        for (value, at) in copy.chunks_exact_mut(size).zip((start..).step_by(size)) {
            let [operand, compare] = elements(&arrays, len, (at, size));
            operation.apply(datatype, value, operand, compare);
        }
    };
    selvedge_gpu::Update::start(memory, change).ok()
}

/// Has an adapter make the `change` to the integer at `offset`, which is `target`, and says whether it could.
/// `change` is last given the value that it replaced. With `None`, nothing was done.
#[cold]
fn update_by(
    words: &dyn Words,
    (offset, target): (usize, Target<'_>),
    addend: Option<[u8; 8]>,
    change: &mut impl FnMut(&mut [u8]),
) -> Option<bool> {
    let mut changed = |old: u64| {
        let mut value = old.to_ne_bytes();
        change(&mut value);
        u64::from_ne_bytes(value)
    };
    // A sum cannot lose a race, however many peers are adding.
    if let Some(addend) = addend {
        return Some(
            words.update(offset, Update::Add(u64::from_ne_bytes(addend)))?.map(changed).is_ok(),
        );
    }
    // Only a guess, which the adapter confirms.
    let mut compare = target.as_source().to_word();
    loop {
        match words.update(offset, Update::Swap { compare, new: changed(compare) })? {
            Ok(old) if old != compare => compare = old,
            result => return Some(result.is_ok()),
        }
    }
}
