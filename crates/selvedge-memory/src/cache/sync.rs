//! The journal's atomics and orderings. Its loom model supplies others, and weakens each in turn.

pub use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering, fence};

pub(super) use super::order;

pub const CAPACITY: usize = 1024;
