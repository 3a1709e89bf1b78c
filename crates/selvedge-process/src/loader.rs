//! Loading a system library at run time, so that hosts without it still work. None is ever unloaded.

use std::mem::ManuallyDrop;

use libloading::os::unix::{self, RTLD_LAZY, RTLD_LOCAL, RTLD_NOW};

/// How a library's functions are found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// In the library alone.
    Private,
    /// As if the program were linked with it, so that a tool which wraps it sees our calls too.
    Linked,
}

/// What [`library!`](crate::library!) fills its table from.
pub struct Library(ManuallyDrop<unix::Library>, Lookup);

impl Library {
    /// # Safety
    /// The library's initialisers need nothing of us.
    pub unsafe fn open(file: &str, lookup: Lookup) -> Result<Self, String> {
        let binding = if lookup == Lookup::Linked { RTLD_NOW } else { RTLD_LAZY };
        // SAFETY: the caller's promise.
        let library = unsafe { unix::Library::open(Some(file), binding | RTLD_LOCAL) };
        Ok(Self(ManuallyDrop::new(library.map_err(|error| error.to_string())?), lookup))
    }

    /// # Safety
    /// `T` is the symbol's type.
    pub unsafe fn find<T: Copy>(&self, name: &str) -> Option<T> {
        // SAFETY: the caller's promise.
        let look = |library: &unix::Library| unsafe { library.get::<T>(name.as_bytes()) }.ok();
        let wrapper = (self.1 == Lookup::Linked).then(|| look(&unix::Library::this())).flatten();
        wrapper.or_else(|| look(&self.0)).map(|symbol| *symbol)
    }
}

/// Declares a table of C functions, and `load`, which fills it from the named library by a [`Lookup`].
/// Each type must be that of the function's declaration in the library's header.
#[macro_export]
macro_rules! library {
    (
        $table:ident = $file:literal, $lookup:ident;
        required { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }
        optional { $($late:ident($($late_argument:ty),*) -> $late_result:ty;)* }
    ) => {
        #[allow(non_snake_case)]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $late: Option<unsafe extern "C" fn($($late_argument),*) -> $late_result>,)*
        }

        impl $table {
            fn load() -> Result<Self, String> {
                use $crate::loader::{Library, Lookup};
                let old = |name| format!("{} is too old: it lacks {name}", $file);
                // SAFETY: the library's initialisers need nothing of us, and each type is that of the
                // function's declaration in its header.
                unsafe {
                    let library = Library::open($file, Lookup::$lookup)?;
                    Ok(Self {
                        $($name: library.find(stringify!($name)).ok_or_else(|| old(stringify!($name)))?,)*
                        $($late: library.find(stringify!($late)),)*
                    })
                }
            }
        }
    };
}
