//! Makes the C function for a slot of a function table from a safe one. The compiler checks that
//! the parameters take exactly the slot's arguments, and inlines the conversions.

use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};

use selvedge_ffi::{FI_ENOSYS, FI_EOTHER};
use selvedge_process::blocking::{Step, Uncancellable, wait_cancellably};
use selvedge_process::stack::with_room;

use super::argument::Argument;
use super::code::{Code, Result};

const PANICKED: Code = Code(FI_EOTHER);

/// The C function that runs `entry`. Whoever calls it keeps the rules of the entry's parameters.
pub const fn slot<E: Fills<Slot, How> + Copy, Slot, How>(_entry: E) -> Slot {
    E::SLOT
}

/// A function table, with its size, and with [`slot`] applied to each entry point.
macro_rules! table {
    ($table:ident { $($slot:ident $(: $entry:expr)?),* $(,)? }) => {
        $table {
            size: size_of::<$table>(),
            $($slot: $crate::boundary::slot(table!(@ $slot $($entry)?)),)*
        }
    };
    (@ $slot:ident $entry:expr) => { $entry };
    (@ $slot:ident) => { $slot };
}

/// Runs `entry` as its slot would.
///
/// # Safety
/// The arguments keep the rules of its parameters.
pub unsafe fn enter<E: Entry<List, C, How>, List, C, How>(_entry: E, arguments: List) -> C {
    // SAFETY: the caller's promise.
    unsafe { E::enter(arguments) }
}

/// Takes all the arguments that are left.
pub struct Ignored;

impl<List> Argument<List> for Ignored {
    type Rest = ();

    unsafe fn take(_: List) -> Result<(Self, ())> {
        Ok((Self, ()))
    }
}

/// The entry point for a slot that an object has no use for.
pub fn unsupported(_: Ignored) -> Result {
    Err(Code(FI_ENOSYS))
}

/// How a result is returned as the C type `C`.
pub trait Answer<C>: Sized {
    /// Whether this is a control operation. None of those is a cancellation point, or uses much of its
    /// caller's stack.
    const IS_CONTROL: bool = false;

    fn answer(result: Result<Self>) -> C;
}

macro_rules! answers {
    ($($type:ty => $c:ty $(, $flag:ident)?: |$result:ident| $answer:expr;)*) => {$(
        impl Answer<$c> for $type {
            $(const $flag: bool = true;)?

            #[inline(always)]
            fn answer($result: Result<Self>) -> $c {
                $answer
            }
        }
    )*};
}

answers! {
    usize => isize: |result| result.map_or_else(|Code(code)| -(code as isize), |count| count as _);
    usize => i32: |result| <usize as Answer<isize>>::answer(result) as i32;
    () => isize: |result| usize::answer(result.map(|()| 0));
    () => i32, IS_CONTROL: |result| usize::answer(result.map(|()| 0));
    () => (): |_result| ();
    bool => i32: |result| (result == Ok(true)).into();
    u64 => u64: |result| result.unwrap_or(0);
    *const c_char => *const c_char: |result| result.unwrap_or(std::ptr::null());
}

impl<T> Answer<*mut T> for *mut T {
    const IS_CONTROL: bool = true;

    fn answer(result: Result<Self>) -> Self {
        result.unwrap_or(std::ptr::null_mut())
    }
}

/// Runs `body`, and answers `fallback` if it panics.
#[inline(always)]
fn shielded<T>(fallback: T, body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(fallback)
}

/// A list of parameters that takes all of a list of arguments.
pub trait Parameters<List>: Sized {
    /// # Safety
    /// As for [`Argument::take`].
    unsafe fn take_all(list: List) -> Result<Self>;
}

impl Parameters<()> for () {
    #[inline(always)]
    unsafe fn take_all((): ()) -> Result {
        Ok(())
    }
}

impl<List, First: Argument<List>, Rest: Parameters<First::Rest>> Parameters<List>
    for (First, Rest)
{
    #[inline(always)]
    unsafe fn take_all(list: List) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { First::take(list).and_then(|(first, rest)| Ok((first, Rest::take_all(rest)?))) }
    }
}

/// A function whose parameters are the list `P`.
pub trait Function<P>: Copy {
    type Output;

    fn call(self, parameters: P) -> Self::Output;

    /// # Safety
    /// The arguments keep the rules of the parameters, and a value of this type has been seen.
    #[inline(always)]
    unsafe fn run<List>(list: List) -> Result<Self::Output>
    where
        P: Parameters<List>,
    {
        const { assert!(size_of::<Self>() == 0, "an entry point captures nothing") };
        // SAFETY: the caller's promise. A value that is `Copy` and has no bytes can be made anew.
        let (function, parameters) = unsafe { (std::mem::zeroed::<Self>(), P::take_all(list)?) };
        Ok(function.call(parameters))
    }
}

/// An entry point that takes a `List` of arguments and returns a `C`. `How` only tells the
/// implementations apart.
pub trait Entry<List, C, How> {
    /// # Safety
    /// As for [`Function::run`].
    unsafe fn enter(list: List) -> C;
}

impl<F, P, List, T, C> Entry<List, C, (P,)> for F
where
    F: Function<P, Output = Result<T>>,
    P: Parameters<List>,
    T: Answer<C>,
{
    #[inline(always)]
    unsafe fn enter(list: List) -> C {
        let _uncancellable = T::IS_CONTROL.then(Uncancellable::new);
        // SAFETY: the caller's promise.
        let run = || T::answer(unsafe { F::run(list) }.flatten());
        match T::IS_CONTROL {
            true => with_room(|| shielded(T::answer(Err(PANICKED)), run)),
            false => shielded(T::answer(Err(PANICKED)), run),
        }
    }
}

/// A fast path, which says whether it has done the job, and the entry point for when it has not.
/// That is jumped to with the arguments untouched, so a fast path saves no register and builds
/// nothing for what follows.
#[derive(Clone, Copy)]
pub struct OrElse<Fast, Next>(pub Fast, pub Next);

impl<F, P, Next, How, List> Entry<List, isize, (P, How)> for OrElse<F, Next>
where
    F: Function<P, Output = bool>,
    P: Parameters<List>,
    Next: Entry<List, isize, How>,
    List: Jump + Copy,
{
    #[inline(always)]
    unsafe fn enter(list: List) -> isize {
        // SAFETY: the caller's promise, which holds for both.
        unsafe {
            match shielded(
                None,
                #[inline(always)]
                || Some(F::run(list).unwrap_or(false)),
            ) {
                Some(true) => 0,
                Some(false) => {
                    selvedge_process::cold_path();
                    list.jump::<Next, How>()
                }
                None => usize::answer(Err(PANICKED)),
            }
        }
    }
}

/// A test of the arguments, the entry point for when it holds, and the one for when it does not. Either is jumped
/// to, so tables can share an entry point's code.
#[derive(Clone, Copy)]
pub struct Either<Test, Yes, No>(pub Test, pub Yes, pub No);

impl<T, P, Yes, No, One, Other, List> Entry<List, isize, (P, One, Other)> for Either<T, Yes, No>
where
    T: Function<P, Output = bool>,
    P: Parameters<List>,
    Yes: Entry<List, isize, One>,
    No: Entry<List, isize, Other>,
    List: Jump + Copy,
{
    #[inline(always)]
    unsafe fn enter(list: List) -> isize {
        // SAFETY: the caller's promise, which holds for all three.
        unsafe {
            match shielded(
                false,
                #[inline(always)]
                || T::run(list).unwrap_or(false),
            ) {
                true => list.jump::<Yes, One>(),
                false => list.jump::<No, Other>(),
            }
        }
    }
}

/// What a blocking entry point returns: the step that its wait repeats until it has a count. The
/// argument says whether a signal handler has run.
pub trait Steps: FnMut(bool) -> Step<Result<usize>> {}

impl<S: FnMut(bool) -> Step<Result<usize>>> Steps for S {}

/// Runs a blocking entry point. `pthread_cancel` can end the wait, and unwinds through the C
/// function, which Rust allows only if it is `"C-unwind"`.
///
/// # Safety
/// As for [`Function::run`], and the caller is such a function, with nothing to drop.
unsafe fn block<F, P, List, S>(list: List) -> Result<usize>
where
    F: Function<P, Output = Result<S>>,
    P: Parameters<List>,
    S: Steps,
{
    // SAFETY: the caller's promise. The step is moved, and stops its panics.
    unsafe {
        let mut step = shielded(Err(PANICKED), || F::run(list).flatten())?;
        wait_cancellably(move |signalled| shielded(Step::Break(Err(PANICKED)), || step(signalled)))
    }
}

/// A list of arguments that can be passed on as C passed them.
pub trait Jump: Sized {
    /// # Safety
    /// As for [`Function::run`].
    unsafe fn jump<E: Entry<Self, isize, How>, How>(self) -> isize;
}

/// An entry point that can fill a slot of this type.
pub trait Fills<Slot, How> {
    const SLOT: Slot;
}

/// What must be written once for each number of arguments.
macro_rules! arities {
    () => {};
    (@ $($A:ident)*) => {
        #[allow(non_snake_case)]
        const _: () = {
            type List<$($A),*> = list!($($A),*; ());

            impl<F: Copy + Fn($($A),*) -> T, T, $($A),*> Function<List<$($A),*>> for F {
                type Output = T;

                #[inline(always)]
                fn call(self, list!($($A),*; ()): List<$($A),*>) -> T {
                    self($($A),*)
                }
            }

            #[inline(never)]
            unsafe extern "C" fn plain<E, How, C, $($A),*>($($A: $A),*) -> C
            where
                E: Entry<List<$($A),*>, C, How>,
            {
                // SAFETY: the contract of `slot`, which was given an `E`.
                unsafe { E::enter(list!($($A),*; ())) }
            }

            impl<E, How, C, $($A),*> Fills<unsafe extern "C" fn($($A),*) -> C, How> for E
            where
                E: Entry<List<$($A),*>, C, How>,
            {
                const SLOT: unsafe extern "C" fn($($A),*) -> C = plain::<E, How, C, $($A),*>;
            }

            impl<$($A),*> Jump for List<$($A),*> {
                #[inline(always)]
                unsafe fn jump<E: Entry<Self, isize, How>, How>(self) -> isize {
                    let list!($($A),*; ()) = self;
                    // SAFETY: the caller's promise.
                    unsafe { plain::<E, How, isize, $($A),*>($($A),*) }
                }
            }

            unsafe extern "C-unwind" fn blocking<F, P, S, C, $($A),*>($($A: $A),*) -> C
            where
                F: Function<P, Output = Result<S>>,
                P: Parameters<List<$($A),*>>,
                S: Steps,
                usize: Answer<C>,
            {
                // SAFETY: the contract of `slot`, which was given an `F`.
                usize::answer(unsafe { block::<F, P, _, S>(list!($($A),*; ())) })
            }

            impl<F, P, S, C, $($A),*> Fills<unsafe extern "C-unwind" fn($($A),*) -> C, P> for F
            where
                F: Function<P, Output = Result<S>>,
                P: Parameters<List<$($A),*>>,
                S: Steps,
                usize: Answer<C>,
            {
                const SLOT: unsafe extern "C-unwind" fn($($A),*) -> C =
                    blocking::<F, P, S, C, $($A),*>;
            }
        };
    };
    ($first:ident $($rest:ident)*) => {
        arities!(@ $first $($rest)*);
        arities!($($rest)*);
    };
}
arities!(A1 A2 A3 A4 A5 A6 A7 A8 A9 A10 A11 A12 A13 A14 A15 A16);
