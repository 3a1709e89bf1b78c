//! A copy that goes past the cache to memory.

use crate::{Source, Target};

/// Whether [`Target::stream_from`] differs from an ordinary copy on this processor.
pub const CAN_STREAM: bool = cfg!(target_arch = "x86_64");

impl Target<'_> {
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
    fn every_length_and_alignment_is_copied_exactly() {
        let from: Vec<u8> = (1..=200).collect();
        for (len, start) in (0..200).flat_map(|len| (0..64).map(move |start| (len, start))) {
            let mut to = [0; 300];
            assert_eq!(Target::from(&mut to[start..]).stream_from(from[..len].into()), len);
            assert!(to[start..][..len] == from[..len] && to[start + len] == 0);
        }
    }
}
