//! Ways to store bytes that another core will read.

use crate::{Source, Target};

/// Whether [`Target::stream_from`] differs from an ordinary copy on this processor.
pub const CAN_STREAM: bool = cfg!(target_arch = "x86_64");

/// A string instruction takes whole lines from another core's cache without fetching them first, as
/// ordinary stores must. From this length on, that repays its slow start.
const SHORTEST_STRING: usize = 1024;

/// Whether this processor copies quickly by a string instruction.
#[inline(always)]
pub fn has_fast_strings() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::is_x86_feature_detected!("ermsb");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

impl Target<'_> {
    /// Whether string instructions are the quick way to fill this.
    #[inline(always)]
    pub fn suits_strings(self) -> bool {
        self.len() >= SHORTEST_STRING && has_fast_strings()
    }

    /// [`Target::copy_from`], into lines that another core may hold. The two must not overlap.
    #[inline(always)]
    pub fn overwrite_from(self, source: Source<'_>) -> usize {
        match self.take(source.len()).suits_strings() {
            true => self.string_from(source),
            false => self.copy_from(source),
        }
    }

    /// The same by a string instruction at any length, where there is one.
    #[inline(always)]
    pub fn string_from(self, source: Source<'_>) -> usize {
        let count = self.len().min(source.len());
        #[cfg(target_arch = "x86_64")]
        // SAFETY: both views hold `count` bytes.
        unsafe {
            std::arch::asm!(
                "rep movsb",
                inout("rdi") self.as_ptr() => _, inout("rsi") source.as_ptr() => _,
                inout("rcx") count => _, options(nostack, preserves_flags),
            );
        }
        #[cfg(not(target_arch = "x86_64"))]
        self.copy_from(source);
        count
    }

    /// Takes these lines from other cores, so that a later copy need not. Their bytes may be lost.
    pub fn seize(self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the view holds that many bytes.
        unsafe {
            std::arch::asm!(
                "rep stosb",
                inout("rdi") self.as_ptr() => _, inout("rcx") self.len() => _, in("al") 0_u8,
                options(nostack, preserves_flags),
            );
        }
    }

    /// [`Target::copy_from`], for bytes that only a distant core will read. The two must not overlap.
    pub fn stream_from(self, source: Source<'_>) -> usize {
        let (count, mut done) = (self.len().min(source.len()), 0);
        #[cfg(target_arch = "x86_64")]
        if self.as_ptr().addr().is_multiple_of(64) {
            use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};
            // SAFETY: both views hold each line, and the target is aligned. The fence orders these
            // stores before any that follow, which they otherwise are not.
            unsafe {
                while done + 64 <= count {
                    let line = source.as_ptr().add(done).cast::<[__m128i; 4]>().read_unaligned();
                    let to = self.as_ptr().add(done).cast::<__m128i>();
                    (0..4).for_each(|part| _mm_stream_si128(to.add(part), line[part]));
                    done += 64;
                }
                _mm_sfence();
            }
        }
        done += self.skip(done).copy_from(source.take(count).skip(done));
        done
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_touch_only_their_own_bytes() {
        let from: Vec<u8> = (0..1200).map(|index| (index % 255 + 1) as u8).collect();
        for (len, room) in [(1023, 1100), (1024, 1100), (1200, 1100), (1100, 1023)] {
            let (mut to, count) = ([0; 1300], len.min(room));
            let target = Target::from(&mut to[7..][..room]);
            assert_eq!(target.overwrite_from(from[..len].into()), count);
            assert!(to[7..][..count] == from[..count] && to[6] == 0 && to[7 + count] == 0);
            to.fill(1);
            Target::from(&mut to[7..][..room]).seize();
            assert!(to[6] == 1 && to[7 + room] == 1);
        }
    }

    #[test]
    fn every_length_and_alignment_is_copied_exactly() {
        let from: Vec<u8> = (1..=200).collect();
        for (len, start) in (0..200).flat_map(|len| (0..64).map(move |start| (len, start))) {
            let mut to = [0; 300];
            assert_eq!(Target::from(&mut to[start..]).stream_from(from[..len].into()), len);
            assert!(to[start..][..len] == from[..len] && to[start + len] == 0);
        }
    }
}
