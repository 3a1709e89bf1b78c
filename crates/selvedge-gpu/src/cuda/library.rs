//! Loading a vendor's library, which is then never unloaded.

/// Declares a table of C functions, and `load`, which fills it from the named library.
macro_rules! library {
    (
        $table:ident = $file:literal;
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
                // SAFETY: the library's initialisers need nothing of us, and each type is that of the
                // function's declaration in the vendor's header.
                unsafe {
                    let library = libloading::Library::new($file).map_err(|error| error.to_string())?;
                    let library = std::mem::ManuallyDrop::new(library);
                    let old = |name| format!("{} is too old: it lacks {name}", $file);
                    Ok(Self {
                        $($name: *library
                            .get(stringify!($name).as_bytes())
                            .map_err(|_| old(stringify!($name)))?,)*
                        $($late: library.get(stringify!($late).as_bytes()).ok().map(|found| *found),)*
                    })
                }
            }
        }
    };
}

pub(super) use library;
