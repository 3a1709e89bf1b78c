//! Macros that declare a C item and record its facts in one step, so that none escapes the tests.

/// Something about libfabric's headers that a C compiler can confirm.
#[derive(Clone, Copy, Debug)]
pub enum Fact {
    /// A constant and its value.
    Value(&'static str, u64),
    /// A structure and its size.
    Size(&'static str, usize),
    /// A structure, one of its fields, and that field's offset.
    Offset(&'static str, &'static str, usize),
}

/// Constants beside their C names, for printing and parsing.
pub type Names<T> = &'static [(&'static str, T)];

/// A structure for which all-zero bytes are a valid value, which means "unspecified".
///
/// # Safety
/// Every field must be an integer, a raw pointer, an optional function or such a structure.
pub unsafe trait Zeroed: Copy {
    /// The value with nothing specified.
    // SAFETY: the implementer promises that zero bytes are valid.
    const ZERO: Self = unsafe { std::mem::zeroed() };
}

macro_rules! names {
    ($($name:ident),* $(,)?) => { &[$((stringify!($name), $name)),*] };
}

macro_rules! constants {
    ($($kind:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $kind = $value;)*)*
        pub(crate) const FACTS: &[crate::Fact] =
            &[$($(crate::Fact::Value(stringify!($name), $name as u64),)*)*];
    };
}

/// Constants that count up from zero, each group with a table of its names.
macro_rules! enumerations {
    ($($(#[$doc:meta])* $table:ident: $kind:ty { $($name:ident $(= $value:expr)?),* $(,)? })*) => {
        $(
            $(pub const $name: $kind = order::$table::$name as $kind;)*
            $(#[$doc])*
            pub const $table: crate::Names<$kind> = names![$($name),*];
        )*
        #[allow(clippy::upper_case_acronyms)]
        mod order {
            $(pub enum $table { $($name $(= $value)?),* })*
        }
        pub(crate) const FACTS: &[crate::Fact] =
            &[$($(crate::Fact::Value(stringify!($name), $name as u64),)*)*];
    };
}

macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $kind:ty,)* })*) => {
        $(
            $(#[$doc])*
            #[repr(C)]
            #[derive(Clone, Copy, Debug)]
            pub struct $name { $(pub $field: $kind,)* }
        )*
        pub(crate) const FACTS: &[crate::Fact] = &[$(
            crate::Fact::Size(stringify!($name), size_of::<$name>()),
            $(crate::Fact::Offset(
                stringify!($name),
                stringify!($field),
                std::mem::offset_of!($name, $field),
            ),)*
        )*];
    };
}

macro_rules! structures {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $kind:ty,)* })*) => {
        layouts! { $($(#[$doc])* $name { $($field: $kind,)* })* }
        $(
            // SAFETY: only function tables hold fields that cannot be zero, and `tables!` declares those.
            unsafe impl crate::Zeroed for $name {}

            impl Default for $name {
                fn default() -> Self {
                    crate::Zeroed::ZERO
                }
            }
        )*
    };
}

/// `pthread_cancel` unwinds through a slot that is marked `cancellable`.
macro_rules! tables {
    (@ cancellable $($signature:tt)*) => { unsafe extern "C-unwind" fn $($signature)* };
    (@ $($signature:tt)*) => { unsafe extern "C" fn $($signature)* };
    ($($(#[$doc:meta])* $name:ident {
        $($slot:ident($($argument:ty),*) -> $result:ty $(, $mark:ident)?;)*
    })*) => {
        layouts! {$(
            $(#[$doc])*
            $name {
                size: usize,
                $($slot: tables!(@ $($mark)? ($($argument),*) -> $result),)*
            }
        )*}
    };
}
