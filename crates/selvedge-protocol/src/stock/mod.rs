//! The frames of stock libfabric's `tcp` provider, from 1.18 on, and their translation to and from ours.
//!
//! Payloads are the same in both, so only headers are translated. A stock peer differs in these ways:
//!
//! | It has no | So |
//! |---|---|
//! | Names for requests | Acknowledgements keep the order of their requests, and so do replies. A reply is one frame |
//! | Credit | Input is paused when too much is unanswered, or a message has no room |
//! | Way to refuse an access | The connection ends |
//! | Atomics, contexts or match completion | See [`refusal`] |

mod head;
mod translator;

pub use head::Head;
pub use translator::{Breach, Translator};

use crate::frame::{Access, Header, Span, flag, kind};

/// The longest message or write either way, and the longest read of ours.
pub const LONGEST: usize = u32::MAX as usize - Access::MAX_SPANS * Span::LEN;

/// What stock lacks, if it cannot take the request that has this header.
pub fn refusal(header: &Header) -> Option<&'static str> {
    match header.kind {
        kind::ATOMIC => Some("atomics"),
        _ if header.context != 0 => Some("collectives, or anything for a named receive context"),
        kind::MESSAGE if header.has(flag::ON_MATCH) => Some("sends with FI_MATCH_COMPLETE"),
        _ => None,
    }
}
