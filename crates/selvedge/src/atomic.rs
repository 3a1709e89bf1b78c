//! Atomic updates of a peer's memory.

use selvedge_engine::{Atomic, Buffer, Datatype, Operation, flags};

use crate::{Endpoint, Peer, Pending, RemoteMemory};

mod sealed {
    pub trait Numbered {
        const DATATYPE: super::Datatype;
    }
}

/// A primitive integer or floating-point number.
pub trait Element: sealed::Numbered + Copy + Default + Send + Unpin + 'static {}

macro_rules! elements {
    ($($type:ty: $datatype:ident),*) => {$(
        impl sealed::Numbered for $type {
            const DATATYPE: Datatype = Datatype::$datatype;
        }

        impl Element for $type {}
    )*};
}

elements!(i8: I8, u8: U8, i16: I16, u16: U16, i32: I32, u32: U32, i64: I64, u64: U64);
elements!(i128: I128, u128: U128, f32: F32, f64: F64);

/// What to do to a peer's number. The bitwise updates are for integers only.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Update<T> {
    /// Nothing: it is only read.
    Load,
    /// Replace it.
    Swap(T),
    /// Add to it, wrapping if it is an integer.
    Add(T),
    /// Keep the smaller.
    Min(T),
    /// Keep the larger.
    Max(T),
    /// Bitwise and.
    And(T),
    /// Bitwise or.
    Or(T),
    /// Bitwise exclusive or.
    Xor(T),
    /// Replace it with the second if it equals the first.
    CompareSwap(T, T),
}

impl Endpoint {
    /// Updates the number at `offset` in the peer's memory, and gives the value that it had.
    pub fn update<T: Element>(
        &self,
        Peer(to): Peer,
        memory: RemoteMemory,
        offset: usize,
        update: Update<T>,
    ) -> Pending<'_, T> {
        let none = T::default();
        let (operation, operand, compare) = match update {
            Update::Load => (Operation::Read, none, none),
            Update::Swap(value) => (Operation::Write, value, none),
            Update::Add(value) => (Operation::Sum, value, none),
            Update::Min(value) => (Operation::Min, value, none),
            Update::Max(value) => (Operation::Max, value, none),
            Update::And(value) => (Operation::And, value, none),
            Update::Or(value) => (Operation::Or, value, none),
            Update::Xor(value) => (Operation::Xor, value, none),
            Update::CompareSwap(expected, value) => (Operation::SwapIfEqual, value, expected),
        };
        let (spans, tracker) = (memory.span(offset, size_of::<T>()), &self.0.tracker);
        let mut landing = vec![none];
        // SAFETY: the operation keeps the vector until it has ended, and any bytes are a `T`.
        let mut unsent = Some(unsafe { Buffer::new(landing.as_mut_ptr().cast(), size_of::<T>()) });
        let started = tracker.transmit(to, move |sender, context| {
            // SAFETY: the engine copies these two before the call returns.
            let [operand, compare] = [&operand, &compare].map(|value| unsafe {
                Buffer::new(std::ptr::from_ref(value).cast(), size_of::<T>())
            });
            let (datatype, result, data, flags) =
                (T::DATATYPE, unsent.take(), 0, flags::COMPLETION);
            let mut atomic =
                Atomic { operation, datatype, operand, compare, result, to, data, context, flags };
            sender.atomic(&mut atomic, &spans).inspect_err(|_| unsent = atomic.result)
        });
        Pending::new(self, "update a peer's memory", started, none).fetching(landing)
    }
}
