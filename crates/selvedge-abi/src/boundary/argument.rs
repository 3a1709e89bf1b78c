//! How parameters are made from C's arguments. One parameter may take several, so that a pointer
//! never parts from its length.

use super::code::Result;

/// `list!(a, b; end)` is `(a, (b, end))`, as a type, a value or a pattern.
macro_rules! list {
    (; $end:tt) => { $end };
    ($first:tt $(, $more:tt)*; $end:tt) => { ($first, list!($($more),*; $end)) };
}

/// A parameter that is made from the first few of a `List` of C values.
pub trait Argument<List>: Sized {
    type Rest;

    /// # Safety
    /// The values keep the rule that this type's documentation gives, for as long as it lives.
    unsafe fn take(list: List) -> Result<(Self, Self::Rest)>;
}

/// Implements [`Argument`]: `[generics] Type = |C values| conversion`.
macro_rules! argument {
    ([$($($generic:tt)+)?] $type:ty = |$($name:ident: $c:ty),+| $conversion:expr) => {
        impl<$($($generic)+,)? Rest> $crate::boundary::Argument<list!($($c),+; Rest)> for $type {
            type Rest = Rest;

            #[inline(always)]
            unsafe fn take(
                list!($($name),+; rest): list!($($c),+; Rest),
            ) -> $crate::boundary::Result<(Self, Rest)> {
                Ok(($conversion, rest))
            }
        }
    };
}

/// Declares the pointers inside a `Given` structure as an entry point declares its parameters.
/// Each becomes a method, which converts the fields in parentheses. It is `unsafe` because nothing
/// checks the declaration against the manual page.
macro_rules! parts {
    (unsafe impl<$life:lifetime> $structure:ty { $($name:ident($($field:ident),+) -> $type:ty;)+ }) => {
        impl<$life> $crate::boundary::Given<$life, $structure> {$(
            #[inline(always)]
            pub fn $name(&self) -> $crate::boundary::Result<$type> {
                let fields = list!($({ self.$field }),+; ());
                // SAFETY: a given structure is well formed.
                unsafe { $crate::boundary::Argument::take(fields) }.map(|(part, ())| part)
            }
        )+}
    };
}

/// The parameter that one C value makes.
///
/// # Safety
/// As for [`Argument::take`].
#[inline(always)]
pub unsafe fn convert<A: Argument<(C, ()), Rest = ()>, C>(value: C) -> Result<A> {
    // SAFETY: the caller's promise.
    unsafe { A::take((value, ())) }.map(|(parameter, ())| parameter)
}

/// A C pointer, whether or not it is `const`.
pub trait Pointer {
    type To;
    fn cast<T>(self) -> *mut T;
}

impl<To> Pointer for *const To {
    type To = To;

    #[inline(always)]
    fn cast<T>(self) -> *mut T {
        self as _
    }
}

impl<To> Pointer for *mut To {
    type To = To;

    #[inline(always)]
    fn cast<T>(self) -> *mut T {
        self as _
    }
}

argument!([] i32 = |number: i32| number);
argument!([] u32 = |number: u32| number);
argument!([] u64 = |number: u64| number);
argument!([] usize = |number: usize| number);

/// A parameter that only some calls of a family have. For the others its type is `()`, which takes
/// no argument.
pub trait Optional: Copy {
    const IS_GIVEN: bool = true;

    /// Zero if it is not given.
    fn value(self) -> u64;

    #[inline(always)]
    fn given(self) -> Option<u64> {
        Self::IS_GIVEN.then(|| self.value())
    }
}

impl<List> Argument<List> for () {
    type Rest = List;

    #[inline(always)]
    unsafe fn take(list: List) -> Result<((), List)> {
        Ok(((), list))
    }
}

impl Optional for () {
    const IS_GIVEN: bool = false;

    #[inline(always)]
    fn value(self) -> u64 {
        0
    }
}

impl Optional for u32 {
    #[inline(always)]
    fn value(self) -> u64 {
        self.into()
    }
}

impl Optional for u64 {
    #[inline(always)]
    fn value(self) -> u64 {
        self
    }
}
