//! Where a domain's results arrive: completion queues and counters, and ways to watch several.

pub mod completions;
pub mod counter;
pub mod poll;
