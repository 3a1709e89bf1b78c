//! Buffers whose content shows who wrote them, and whether anyone did so too late.

use selvedge_engine::{Buffer, Segment};

const POISON: u8 = 0xee;

pub fn pattern(id: u64, len: usize) -> Vec<u8> {
    let word =
        |index: u64| ((id << 24) + index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes();
    let mut bytes: Vec<u8> = (0..len.div_ceil(8) as u64).flat_map(word).collect();
    bytes.truncate(len);
    bytes
}

/// Never freed before the run ends, so that a late write is seen and harms nothing.
pub struct Memory {
    bytes: *mut [u8],
    poisoned: bool,
}

impl Memory {
    pub fn new(content: Vec<u8>) -> Self {
        Self { bytes: Box::into_raw(content.into()), poisoned: false }
    }

    pub fn address(&self) -> usize {
        self.bytes.cast::<u8>().expose_provenance()
    }

    /// In one piece, or cut at `cut`.
    pub fn buffer(&self, cut: Option<usize>) -> Buffer {
        let (address, len) = (self.address(), self.bytes.len());
        let cut = cut.map_or(len, |cut| cut % (len + 1));
        let pieces =
            [Segment { address, len: cut }, Segment { address: address + cut, len: len - cut }];
        // SAFETY: the memory outlives every endpoint.
        unsafe { Buffer::from_segments(pieces) }.unwrap()
    }

    pub fn content(&self) -> &[u8] {
        // SAFETY: the engine runs on this thread, and is not running now.
        unsafe { &*self.bytes }
    }

    /// The engine has given it back.
    pub fn poison(&mut self) {
        // SAFETY: as above.
        unsafe { &mut *self.bytes }.fill(POISON);
        self.poisoned = true;
    }

    pub fn is_untouched(&self) -> bool {
        !self.poisoned || self.content().iter().fold(0, |all, byte| all | byte ^ POISON) == 0
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: it came from a box.
        drop(unsafe { Box::from_raw(self.bytes) });
    }
}
