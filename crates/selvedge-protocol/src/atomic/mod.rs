//! What an atomic operation does to one element. The numbering is libfabric's.

mod element;

use element::{Complex, Element, LongDouble};
use rustc_apfloat::ieee::{BFloat, Float8E4M3FN, Float8E5M2, Half};

/// The widest element, in bytes.
pub const MAX_ELEMENT: usize = 32;

macro_rules! numbered {
    ($(#[$about:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident,)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($(#[$doc])* $variant,)* }

        impl $name {
            /// All of them, in order of number.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The one with this number.
            pub fn from_number(number: u32) -> Option<Self> {
                Self::ALL.get(number as usize).copied()
            }
        }
    };
}

numbered! {
    /// An element's type, as C has it on this machine.
    Datatype {
        I8, U8, I16, U16, I32, U32, I64, U64, F32, F64, ComplexF32, ComplexF64, LongDouble,
        ComplexLongDouble, I128, U128, F16, BF16, F8E4M3, F8E5M2,
    }
}

numbered! {
    /// What becomes of the target. A `SwapIf` stores the operand if `compare` stands in that
    /// relation to the target.
    Operation {
        Min, Max, Sum, Product, LogicalOr, LogicalAnd, Or, And, LogicalXor, Xor, Read, Write,
        SwapIfEqual, SwapIfUnequal, SwapIfAtMost, SwapIfLess, SwapIfAtLeast, SwapIfGreater,
        /// Stores the operand's bits where `compare` has ones.
        MaskedSwap,
        /// Subtracts the operand.
        Difference,
    }
}

macro_rules! with_element {
    ($datatype:expr, $function:ident $arguments:tt) => {
        match $datatype {
            Datatype::I8 => $function::<i8>$arguments,
            Datatype::U8 => $function::<u8>$arguments,
            Datatype::I16 => $function::<i16>$arguments,
            Datatype::U16 => $function::<u16>$arguments,
            Datatype::I32 => $function::<i32>$arguments,
            Datatype::U32 => $function::<u32>$arguments,
            Datatype::I64 => $function::<i64>$arguments,
            Datatype::U64 => $function::<u64>$arguments,
            Datatype::F32 => $function::<f32>$arguments,
            Datatype::F64 => $function::<f64>$arguments,
            Datatype::ComplexF32 => $function::<Complex<f32>>$arguments,
            Datatype::ComplexF64 => $function::<Complex<f64>>$arguments,
            Datatype::LongDouble => $function::<LongDouble>$arguments,
            Datatype::ComplexLongDouble => $function::<Complex<LongDouble>>$arguments,
            Datatype::I128 => $function::<i128>$arguments,
            Datatype::U128 => $function::<u128>$arguments,
            Datatype::F16 => $function::<Half>$arguments,
            Datatype::BF16 => $function::<BFloat>$arguments,
            Datatype::F8E4M3 => $function::<Float8E4M3FN>$arguments,
            Datatype::F8E5M2 => $function::<Float8E5M2>$arguments,
        }
    };
}

impl Datatype {
    /// Whether it is one of those for which RDMA adapters have atomics of their own.
    #[inline]
    pub fn is_adapter_word(self) -> bool {
        matches!(self, Self::I64 | Self::U64)
    }

    /// An element's size in bytes, which is a power of two.
    #[inline(always)]
    pub fn size(self) -> usize {
        const fn size<T: Element>() -> u8 {
            T::SIZE as u8
        }
        const SIZES: [u8; Datatype::ALL.len()] = {
            let (mut sizes, mut index) = ([0; Datatype::ALL.len()], 0);
            while index < sizes.len() {
                sizes[index] = with_element!(Datatype::ALL[index], size());
                index += 1;
            }
            sizes
        };
        SIZES[self as usize].into()
    }
}

impl Operation {
    /// Whether it has a meaning for `datatype`: bits need an integer, and order a real number.
    #[inline]
    pub fn applies_to(self, datatype: Datatype) -> bool {
        use Datatype::{ComplexF32, ComplexF64, ComplexLongDouble, I128, U64, U128};
        use Operation::*;
        match self {
            Or | And | Xor | MaskedSwap => {
                datatype as u8 <= U64 as u8 || matches!(datatype, I128 | U128)
            }
            Min | Max | SwapIfAtMost | SwapIfLess | SwapIfAtLeast | SwapIfGreater => {
                !matches!(datatype, ComplexF32 | ComplexF64 | ComplexLongDouble)
            }
            _ => true,
        }
    }

    /// Whether it takes a `compare` value.
    #[inline]
    pub fn compares(self) -> bool {
        (Self::SwapIfEqual as u8..=Self::MaskedSwap as u8).contains(&(self as u8))
    }

    /// How many arrays travel with a request: the operands, then the `compare` values.
    #[inline]
    pub fn arrays(self) -> usize {
        usize::from(self != Self::Read) + usize::from(self.compares())
    }

    /// Updates each whole element of `target`. The other two are as long, or empty if not used.
    #[inline]
    pub fn apply(self, datatype: Datatype, target: &mut [u8], operand: &[u8], compare: &[u8]) {
        fn each<T: Element>(how: Operation, target: &mut [u8], operand: &[u8], compare: &[u8]) {
            let [operands, mut compares] = [operand, compare].map(|all| all.chunks_exact(T::SIZE));
            let pairs = target.chunks_exact_mut(T::SIZE).zip(operands);
            match how {
                // By itself, this loop is vectorized.
                Operation::Sum => {
                    pairs.for_each(|(it, new)| Operation::Sum.update::<T>(it, new, new))
                }
                _ => pairs
                    .for_each(|(it, new)| how.update::<T>(it, new, compares.next().unwrap_or(new))),
            }
        }
        with_element!(datatype, each(self, target, operand, compare));
    }

    /// [`Operation::apply`] to one element, which is the first bytes of each of the three. The
    /// result's other bytes mean nothing, and an element wider than a word is left as it is.
    #[inline(always)]
    pub fn combine(self, datatype: Datatype, target: u64, operand: u64, compare: u64) -> u64 {
        #[inline(never)]
        fn one<T: Element>(how: Operation, target: u64, operand: u64, compare: u64) -> u64 {
            let [mut target, operand, compare] = [target, operand, compare].map(u64::to_ne_bytes);
            if T::SIZE <= size_of::<u64>() {
                let size = T::SIZE;
                how.update::<T>(&mut target[..size], &operand[..size], &compare[..size]);
            }
            u64::from_ne_bytes(target)
        }
        // A carry out of a narrower element lands in bytes that are not looked at.
        let is_integer_sum = self == Self::Sum && datatype as u8 <= Datatype::U64 as u8;
        if is_integer_sum && cfg!(target_endian = "little") {
            return target.wrapping_add(operand);
        }
        with_element!(datatype, one(self, target, operand, compare))
    }

    #[inline(always)]
    fn update<T: Element>(self, target: &mut [u8], operand: &[u8], compare: &[u8]) {
        use std::cmp::Ordering::{Equal, Greater, Less};
        let (old, new) = (T::load(target), T::load(operand));
        let order = || T::load(compare).order(old);
        let truth = T::from_truth;
        let mut bits = |mix: fn(u8, u8, u8) -> u8| {
            for ((target, &operand), &compare) in target.iter_mut().zip(operand).zip(compare) {
                *target = mix(*target, operand, compare);
            }
        };
        let swaps = match self {
            Self::Or => return bits(|old, new, _| old | new),
            Self::And => return bits(|old, new, _| old & new),
            Self::Xor => return bits(|old, new, _| old ^ new),
            Self::MaskedSwap => return bits(|old, new, mask| new & mask | old & !mask),
            Self::Sum => return old.plus(new).store(target),
            Self::Difference => return old.minus(new).store(target),
            Self::Product => return old.times(new).store(target),
            Self::LogicalOr => return truth(old.is_true() || new.is_true()).store(target),
            Self::LogicalAnd => return truth(old.is_true() && new.is_true()).store(target),
            Self::LogicalXor => return truth(old.is_true() != new.is_true()).store(target),
            Self::Read => false,
            Self::Write => true,
            Self::Min => new.order(old) == Some(Less),
            Self::Max => new.order(old) == Some(Greater),
            Self::SwapIfEqual => order() == Some(Equal),
            Self::SwapIfUnequal => order() != Some(Equal),
            Self::SwapIfAtMost => matches!(order(), Some(Less | Equal)),
            Self::SwapIfLess => order() == Some(Less),
            Self::SwapIfAtLeast => matches!(order(), Some(Greater | Equal)),
            Self::SwapIfGreater => order() == Some(Greater),
        };
        if swaps {
            target.copy_from_slice(operand);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_i32(operation: Operation, old: i32, operand: i32, compare: i32) -> i32 {
        let mut target = old.to_ne_bytes();
        operation.apply(Datatype::I32, &mut target, &operand.to_ne_bytes(), &compare.to_ne_bytes());
        i32::from_ne_bytes(target)
    }

    #[test]
    fn each_operation_follows_the_manual() {
        let results: Vec<_> = Operation::ALL.iter().map(|&op| on_i32(op, 12, -6, 5)).collect();
        let expected = [-6, 12, 6, -72, 1, 1, -2, 8, 0, -10, 12, -6, 12, -6, -6, -6, 12, 12, 8, 18];
        assert_eq!(results, expected);
        assert_eq!(on_i32(Operation::Sum, i32::MAX, 1, 0), i32::MIN);
    }

    #[test]
    fn narrow_and_complex_numbers_multiply() {
        let mut half = 0x4200_u16.to_ne_bytes();
        Operation::Product.apply(Datatype::F16, &mut half, &0xc000_u16.to_ne_bytes(), &[]);
        assert_eq!(u16::from_ne_bytes(half), 0xc600, "3 times -2");
        let bytes = |parts: [f32; 2]| parts.map(f32::to_ne_bytes).concat();
        let mut complex = bytes([1.0, 2.0]);
        Operation::Product.apply(Datatype::ComplexF32, &mut complex, &bytes([3.0, 4.0]), &[]);
        assert_eq!(complex, bytes([-5.0, 10.0]));
    }
}
