//! Memory keys that hold all that a peer needs in order to reach a region with one request.
//!
//! The low half is the adapter's own key. The high half, mixed with a number that the domain gives its peers,
//! makes the address by which the adapter knows the region's first byte. So the adapter checks every bit: with
//! a wrong one, or a key of another domain, the address is far outside the region.

/// The adapter has the region.
const REGISTERED: u64 = 1 << 62;
/// It takes the adapter's atomics.
const ATOMIC: u64 = 1 << 61;
/// It does not start a page. Linux demands that the adapter's address lie as far into one, so bits that would be
/// random say how far.
const UNALIGNED: u64 = 1 << 60;
const RANDOM: u64 = UNALIGNED - (1 << 32);
const LARGEST_PAGE: u64 = 64 << 10;
/// The adapter's addresses start above this, clear of the program's own, and no offset reaches it.
const FLOOR: u64 = 1 << 61;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(pub u64);

impl Key {
    /// One for a region that no adapter has.
    pub fn plain(random: u64) -> Self {
        Self(random & (REGISTERED - 1))
    }

    /// The high half of one for a region that starts at `start`.
    pub fn begin(random: u64, (start, page): (usize, usize), takes_atomics: bool) -> Self {
        let (inside, offset) = (page as u64 - 1, (start % page) as u64);
        let place = match offset {
            0 => random & RANDOM,
            _ => random & RANDOM & !(inside << 32) | offset << 32 | UNALIGNED,
        };
        Self(REGISTERED | (u64::from(takes_atomics) * ATOMIC) | place)
    }

    pub fn finish(self, adapters: u32) -> Self {
        Self(self.0 | u64::from(adapters))
    }

    #[inline(always)]
    pub fn is_registered(self) -> bool {
        self.0 >> 62 == 1
    }

    #[inline(always)]
    pub fn takes_atomics(self) -> bool {
        self.0 & ATOMIC != 0
    }

    #[inline(always)]
    pub fn adapters(self) -> u32 {
        self.0 as u32
    }

    /// What the adapter calls the byte at `offset`, in the domain whose number is `space`. A region that starts
    /// a huge page does so there too, which lets the adapter map it as one.
    #[inline(always)]
    pub fn address(self, space: u64, offset: u64) -> Option<u64> {
        let high = self.0 >> 32;
        let mixed = (high ^ space).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 24 << 21;
        let inside = if self.0 & UNALIGNED == 0 { 0 } else { high % LARGEST_PAGE };
        (offset < FLOOR).then(|| FLOOR + mixed + inside + offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RANDOMS: [u64; 3] = [0, u64::MAX, 0x1234_5678_9abc_def0];

    #[test]
    fn the_adapters_address_lies_as_far_into_a_page() {
        for (random, page) in RANDOMS.into_iter().zip([4096, 16 << 10, 64 << 10]) {
            for start in [0, 1, 4095, 4096, 65_535, 0x7fff_1234_5678] {
                let key = Key::begin(random, (start, page), false).finish(u32::MAX);
                assert!(key.is_registered() && !key.takes_atomics() && key.adapters() == u32::MAX);
                assert_eq!(key.address(!random, 0).unwrap() as usize % page, start % page);
            }
            assert!(!Key::plain(random).is_registered());
        }
    }

    #[test]
    fn a_wrong_bit_leads_far_from_the_region() {
        for random in RANDOMS {
            let key = Key::begin(random, (8, 4096), true);
            let address = key.address(random, 0).unwrap();
            for wrong in (32..62).map(|bit| Key(key.0 ^ 1 << bit)) {
                assert!(wrong.address(random, 0).unwrap().abs_diff(address) > 1 << 44);
            }
            assert_eq!(key.address(random, u64::MAX - 7), None);
        }
    }
}
