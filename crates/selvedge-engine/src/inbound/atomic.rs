//! Peers' atomics, element by element.

use selvedge_memory::{Buffer, Target};
use selvedge_protocol::atomic::{Datatype, MAX_ELEMENT, Operation};
use selvedge_protocol::frame::Status;
use selvedge_transport::{Fault, Lanes};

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
        let mut at = 0;
        let mut apply = |buffer: &Buffer| {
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
                if target.len() < size || !target.update(&mut change) {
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
        let mut memory = range.pieces().map(|piece| self.regions.memory(piece));
        if !memory.all(|it| it.is_some_and(|it| staging::update(&it, &mut apply).is_ok())) {
            peers.answer(id, request, Status::Failed, range.owed);
            return Ok(());
        }
        drop(memory);
        let fetched = ask.fetches().then(|| std::mem::take(&mut old));
        peers.pool().give(old);
        self.finish_access(peers, (id, request), range, fetched);
        Ok(())
    }
}
