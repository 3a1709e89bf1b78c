//! `fi_getinfo`: which providers can serve a request, and why the others cannot.

mod adapters;
mod filter;
mod negotiate;
pub mod offer;
pub mod place;
mod query;
mod rails;
mod survey;
mod table;
#[cfg(test)]
mod tests;
mod vendor;
mod verbs;

pub use filter::Filter;
pub use query::{Query, Survey};
pub use survey::survey;
pub use table::{Path, Provider};
