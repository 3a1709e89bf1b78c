//! Memory that someone else may be touching: the program's buffers, and pages shared with a peer.
//!
//! Such memory is never made into a slice. A [`Buffer`] keeps pointers and lengths, and bytes move
//! between the [`Source`] and [`Target`] views that it lends.

mod buffer;
pub mod cache;
mod mapping;
pub mod pool;
mod prefetch;
mod registrar;
mod run;
mod stream;
mod update;
mod view;

pub use buffer::{Buffer, MAX_SEGMENTS, Segment, Slice};
pub use mapping::{Mapping, SharedMapping};
pub use prefetch::{prefetch, prefetch_for_write};
pub use registrar::{Access, Registrar};
pub use run::Run;
pub use stream::{CAN_STREAM, has_fast_strings};
pub use view::{Source, Target};
