//! `fi_info` as plain data, and its conversions to and from the C allocator's lists.

pub mod address;
mod entry;
pub mod format;
mod list;
mod nic;
pub mod text;

pub use entry::Info;
pub use format::Format;
pub use list::List;
pub use nic::Nic;
