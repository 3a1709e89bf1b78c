//! The C layouts and constants of libfabric 2.6, under their C names.
//!
//! Programs reach a provider through inline functions that index these structures, so every offset
//! here is part of the binary interface. Each declaration also records its own size, offsets or
//! value in [`facts`], which the tests compare with what a C compiler makes of libfabric's headers.
//!
//! C enumerations are plain integers, because a caller can pass any value. A union is declared as
//! the member that Selvedge uses. The slots of a function table cannot be null.

#![allow(non_camel_case_types)]

#[macro_use]
mod declare;

mod codes;
mod enumerations;
mod flags;
mod info;
mod layout;
pub mod names;
mod objects;
mod operations;
mod tables;

pub use codes::*;
pub use declare::{Fact, Names, Zeroed};
pub use enumerations::*;
pub use flags::*;
pub use info::*;
pub use layout::Layout;
pub use libc::iovec;
pub use objects::*;
pub use operations::*;
pub use tables::*;

/// A peer's place in an address vector.
pub type fi_addr_t = u64;

/// Packs an API version as `FI_VERSION` does.
pub const fn version(major: u16, minor: u16) -> u32 {
    (major as u32) << 16 | minor as u32
}

/// The API version that these declarations describe.
pub const API_VERSION: u32 = version(2, 6);

/// Every size, offset and value that this crate declares.
pub fn facts() -> impl Iterator<Item = Fact> {
    let modules = [
        codes::FACTS,
        enumerations::FACTS,
        flags::FACTS,
        info::FACTS,
        objects::FACTS,
        operations::FACTS,
        tables::FACTS,
    ];
    modules.into_iter().flatten().copied()
}
