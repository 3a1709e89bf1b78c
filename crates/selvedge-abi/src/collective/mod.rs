//! Collectives and the joining of their groups, as tagged messages on an engine's endpoint.

mod agreement;
mod notice;
mod plan;
mod run;
mod task;
mod turns;

pub use plan::{Area, Plan};
pub use run::Collectives;
use selvedge_engine::CONTEXT_SHIFT;
use selvedge_ffi::*;
pub use task::Task;

use crate::provider::offer::MAX_CONTEXTS;

/// The receive context of collectives, which programs cannot name.
pub const CONTEXT: u16 = MAX_CONTEXTS as u16;

/// Where a member's collectives are sent.
pub fn address_of(member: fi_addr_t) -> fi_addr_t {
    u64::from(CONTEXT) << CONTEXT_SHIFT | member
}

/// One member's view of a group.
pub struct Group {
    pub members: Vec<fi_addr_t>,
    pub rank: usize,
    /// The same at every member. It is agreed in a join, and is otherwise a fingerprint of their names.
    pub identity: u64,
    pub is_joined: bool,
}

impl Group {
    /// The tag of the messages of one collective.
    pub fn tag(identity: u64, turn: u64) -> u64 {
        identity.wrapping_add(turn.wrapping_mul(0x9e37_79b9_7f4a_7c15)) & !notice::TAG
    }
}
