//! Copies between the GPU buffers of two processes on one host.
//!
//! One side makes [`Offers`], and the other's [`Visitor`] copies. Beside their lane they have a [`Link`], on which
//! the visitor asks for the keys to memory, and the owner takes them back.
//!
//! | Module | Job |
//! |---|---|
//! | [`wire`] | The socket and its messages |
//! | [`link`] | One end's state, and what each message does to it |
//! | [`exports`], [`imports`] | Our memory that the peer may have open, and the peer's that we may |
//! | [`offers`] | The offering side, and its part in a relay |
//! | [`visitor`] | The copying side |
//! | [`relay`] | Memory of the visitor's, for buffers that it cannot open |

mod exports;
mod imports;
mod link;
mod offers;
mod relay;
mod visitor;
mod wire;

pub(crate) use link::{Link, recall};
pub use offers::Offers;
use selvedge_memory::{Buffer, Segment};
pub use visitor::{Progress, Visitor};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::address::Marked;
use crate::runtime::Runtime;

/// The length of what describes an offer.
pub const DESCRIPTION: usize = size_of::<Description>();

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Description {
    /// Where the buffer lies in its own process.
    address: usize,
    len: usize,
    /// The offer's place among those that are open.
    token: u32,
    /// Nonzero if the visitor may ask for the key to it. Otherwise it uses one that it has, or a relay.
    may_open: u32,
    /// No other offer has had this one.
    number: u64,
    /// How many messages had been sent on the link. They may take back keys to what was at this address.
    messages: u64,
}

fn allowed(piece: Segment) -> Option<Marked> {
    let place = Marked::decode(piece.address);
    (piece.is_device() && !place.policy.no_api && !place.policy.no_peer_to_peer).then_some(place)
}

/// Whether a buffer is one piece of GPU memory that another process is allowed to reach.
pub fn is_allowed(buffer: &Buffer) -> bool {
    matches!(*buffer.segments(), [piece] if allowed(piece).is_some())
}

/// The same, and whether it lies in a region that is being used again, and so is worth opening.
pub fn is_reused(buffer: &Buffer) -> bool {
    let ([piece], Ok(runtime)) = (buffer.segments(), Runtime::current()) else { return false };
    allowed(*piece)
        .is_some_and(|it| runtime.claims.is_reused(&(it.address..it.address + piece.len)))
}
