//! Memory of our own that copies pass through, lent in runs of equal units.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

const UNITS: usize = u64::BITS as usize;

/// `T` keeps the memory.
pub struct Slab<T> {
    range: Range<usize>,
    /// A bit for each unit that is lent.
    lent: AtomicU64,
    pub memory: T,
}

impl<T> Slab<T> {
    pub fn new(range: Range<usize>, memory: T) -> Arc<Self> {
        Arc::new(Self { range, lent: AtomicU64::new(0), memory })
    }

    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// The first run that has room for `len` bytes, which is not 0.
    pub fn lend(self: &Arc<Self>, len: usize) -> Option<Loan<T>> {
        let unit = self.range.len() / UNITS;
        let spare = UNITS.checked_sub(len.div_ceil(unit).max(1))?;
        let run =
            |lent: u64| (0..=spare).map(|at| u64::MAX >> spare << at).find(|it| it & lent == 0);
        let before = self.lent.fetch_update(AcqRel, Acquire, |lent| Some(lent | run(lent)?));
        let units = run(before.ok()?)?;
        let address = self.range.start + unit * units.trailing_zeros() as usize;
        Some(Loan { slab: self.clone(), units, address, len })
    }
}

/// Part of a slab, which nobody else has until this is dropped.
pub struct Loan<T> {
    slab: Arc<Slab<T>>,
    units: u64,
    pub address: usize,
    pub len: usize,
}

impl<T> Loan<T> {
    pub fn memory(&self) -> &T {
        &self.slab.memory
    }
}

impl<T> Drop for Loan<T> {
    fn drop(&mut self) {
        self.slab.lent.fetch_and(!self.units, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loans_never_overlap_and_come_back() {
        let slab = Slab::new(1000..1640, ());
        assert!(slab.lend(641).is_none());
        let mut loans = Vec::from([1, 15, 600].map(|len| slab.lend(len).unwrap()));
        assert!(loans.iter().map(|loan| loan.address).eq([1000, 1010, 1030]));
        assert!(slab.lend(11).is_none());
        loans.remove(1);
        assert_eq!(slab.lend(20).unwrap().address, 1010);
        loans.clear();
        assert_eq!(slab.lend(640).unwrap().address, 1000);
    }
}
