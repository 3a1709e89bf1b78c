//! Fills the slots of a function table that an object has no use for.

use selvedge_ffi::FI_ENOSYS;

/// A function pointer with a version that ignores its arguments and returns `-FI_ENOSYS`.
pub trait Unsupported {
    const SLOT: Self;
}

/// The function for a slot that answers `-FI_ENOSYS`.
pub const fn unsupported<F: Unsupported>() -> F {
    F::SLOT
}

macro_rules! arities {
    () => {};
    ($first:ident $($rest:ident)*) => {
        arities!(@ i32, $first $($rest)*);
        arities!(@ isize, $first $($rest)*);
        arities!($($rest)*);
    };
    (@ $result:ty, $($argument:ident)*) => {
        impl<$($argument),*> Unsupported for unsafe extern "C" fn($($argument),*) -> $result {
            const SLOT: Self = {
                extern "C" fn refuse<$($argument),*>($(_: $argument),*) -> $result {
                    -FI_ENOSYS as $result
                }
                refuse::<$($argument),*>
            };
        }
    };
}
arities!(A B C D E F G H I J K L M N O P);
