//! The orderings that the journal relies on, in pairs.

use std::sync::atomic::Ordering::{self, Acquire, Release};

/// A reader that sees the writer idle sees all that it recorded.
pub const SETTLE: Ordering = Release;
pub const SEE_SETTLED: Ordering = Acquire;
/// A reader that sees an entry counted sees its range.
pub const FINISH: Ordering = Release;
pub const SEE_FINISHED: Ordering = Acquire;
/// A reader that saw any part of an overwrite sees that it was begun.
pub const BEFORE_OVERWRITE: Ordering = Release;
pub const AFTER_REPLAY: Ordering = Acquire;
