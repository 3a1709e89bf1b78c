//! Arithmetic for each datatype. Formats that Rust lacks are computed in software.

use std::cmp::Ordering;

use rustc_apfloat::Float;
use rustc_apfloat::ieee::{self, IeeeFloat, Semantics};

#[cfg(target_arch = "x86_64")]
pub(super) type LongDouble = ieee::X87DoubleExtended;
#[cfg(not(target_arch = "x86_64"))]
pub(super) type LongDouble = ieee::Quad;

/// `load` and `store` are given exactly `SIZE` bytes.
pub(super) trait Element: Copy {
    const SIZE: usize;
    fn load(bytes: &[u8]) -> Self;
    fn store(self, bytes: &mut [u8]);
    /// Zero or one.
    fn from_truth(truth: bool) -> Self;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn order(self, other: Self) -> Option<Ordering>;

    fn is_true(self) -> bool {
        self.order(Self::from_truth(false)) != Some(Ordering::Equal)
    }
}

macro_rules! native {
    ($plus:ident, $minus:ident, $times:ident: $($type:ty),*) => {$(
        impl Element for $type {
            const SIZE: usize = size_of::<Self>();
            fn load(bytes: &[u8]) -> Self {
                Self::from_ne_bytes(bytes.try_into().unwrap_or_default())
            }
            fn store(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_ne_bytes());
            }
            fn from_truth(truth: bool) -> Self {
                u8::from(truth) as Self
            }
            fn plus(self, other: Self) -> Self {
                self.$plus(other)
            }
            fn minus(self, other: Self) -> Self {
                self.$minus(other)
            }
            fn times(self, other: Self) -> Self {
                self.$times(other)
            }
            fn order(self, other: Self) -> Option<Ordering> {
                self.partial_cmp(&other)
            }
        }
    )*};
}

use std::ops::{Add, Mul, Sub};
native!(wrapping_add, wrapping_sub, wrapping_mul: i8, u8, i16, u16, i32, u32, i64, u64, i128, u128);
native!(add, sub, mul: f32, f64);

impl<S: Semantics> Element for IeeeFloat<S> {
    const SIZE: usize = (Self::BITS / 8).next_power_of_two();

    fn load(bytes: &[u8]) -> Self {
        let mut wide = [0; 16];
        wide[..Self::BITS / 8].copy_from_slice(&bytes[..Self::BITS / 8]);
        Self::from_bits(u128::from_le_bytes(wide))
    }

    /// Padding is left as it was.
    fn store(self, bytes: &mut [u8]) {
        bytes[..Self::BITS / 8].copy_from_slice(&self.to_bits().to_le_bytes()[..Self::BITS / 8]);
    }

    fn from_truth(truth: bool) -> Self {
        Self::from_u128(truth.into()).value
    }

    fn plus(self, other: Self) -> Self {
        (self + other).value
    }

    fn minus(self, other: Self) -> Self {
        (self - other).value
    }

    fn times(self, other: Self) -> Self {
        (self * other).value
    }

    fn order(self, other: Self) -> Option<Ordering> {
        self.partial_cmp(&other)
    }
}

/// The real part, then the imaginary.
#[derive(Clone, Copy)]
pub(super) struct Complex<T>(T, T);

impl<T: Element> Element for Complex<T> {
    const SIZE: usize = 2 * T::SIZE;

    fn load(bytes: &[u8]) -> Self {
        Self(T::load(&bytes[..T::SIZE]), T::load(&bytes[T::SIZE..]))
    }

    fn store(self, bytes: &mut [u8]) {
        self.0.store(&mut bytes[..T::SIZE]);
        self.1.store(&mut bytes[T::SIZE..]);
    }

    fn from_truth(truth: bool) -> Self {
        Self(T::from_truth(truth), T::from_truth(false))
    }

    fn plus(self, other: Self) -> Self {
        Self(self.0.plus(other.0), self.1.plus(other.1))
    }

    fn minus(self, other: Self) -> Self {
        Self(self.0.minus(other.0), self.1.minus(other.1))
    }

    fn times(self, other: Self) -> Self {
        let real = self.0.times(other.0).minus(self.1.times(other.1));
        Self(real, self.0.times(other.1).plus(self.1.times(other.0)))
    }

    /// Equal, or else unordered.
    fn order(self, other: Self) -> Option<Ordering> {
        let equal = Some(Ordering::Equal);
        equal.filter(|_| self.0.order(other.0) == equal && self.1.order(other.1) == equal)
    }
}
