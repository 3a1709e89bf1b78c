//! Peers' atomics, element by element.

use selvedge_memory::{Buffer, Target};
use selvedge_protocol::atomic::{Datatype, MAX_ELEMENT, Operation};
use selvedge_protocol::frame::Status;
use selvedge_transport::{Fault, Lanes, Update, Words};

use super::Inbound;
use super::regions::Ask;
use super::serve::CheckedRange;
use crate::error::check;
use crate::peer::{PeerId, Peers};
use crate::{Error, MAX_ATOMIC_BYTES, staging};

impl Inbound {
    /// Carries out and answers a peer's `request`. `arrays` has the operands, and then what they are
    /// compared with.
    pub(super) fn serve_atomic(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        (id, request): (PeerId, u32),
        (ask, (operation, datatype)): (&Ask, (Operation, Datatype)),
        range: &CheckedRange,
        arrays: &[u8],
    ) -> Result<(), Fault> {
        let size = datatype.size();
        check(range.len <= MAX_ATOMIC_BYTES && arrays.len() == range.len * operation.arrays())?;
        check(range.pieces().all(|piece| piece.len & (size - 1) == 0))?;
        let mut old = peers.pool().take(range.len).map_err(Error::into_fault)?;
        let (mut at, mut has_failed) = (0, false);
        let mut apply = |buffer: &Buffer, adapter: Option<(&dyn Words, usize)>| {
            for offset in (0..buffer.len()).step_by(size) {
                let element = |array: usize| {
                    arrays.get(array * range.len + at..).and_then(|rest| rest.get(..size))
                };
                let (operand, compare) = (element(0).unwrap_or(&[]), element(1).unwrap_or(&[]));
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
                at += size;
            }
        };
        let is_applied = range.pieces().all(|piece| {
            let words = self.regions.lease(piece.key).and_then(|lease| lease.words());
            let adapter = words.filter(|_| datatype.is_adapter_word()).zip(Some(piece.offset));
            let memory = self.regions.memory(piece);
            memory.is_some_and(|it| staging::update(&it, |it| apply(it, adapter)).is_ok())
        });
        if has_failed || !is_applied {
            peers.answer(id, request, Status::Failed, range.owed);
            return Ok(());
        }
        let fetched = ask.fetches().then(|| std::mem::take(&mut old));
        peers.pool().give(old);
        self.finish_access(peers, (id, request), range, fetched);
        Ok(())
    }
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
