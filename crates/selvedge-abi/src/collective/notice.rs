//! What members tell each other beside the data of their collectives.

use serde::{Deserialize, Serialize};

/// Every notice has this tag, and no collective's data has.
pub const TAG: u64 = 1 << 63;

/// No notice is longer, in `postcard`'s form.
pub const LONGEST: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    /// A step in the joining of the group whose members have this fingerprint.
    Join { membership: u64, step: JoinStep },
    /// A collective has failed, or was cancelled. `is_joined` is false for the group of an address set.
    Abort { identity: u64, is_joined: bool, turn: u64, code: i32 },
}

/// The first member proposes an identity, and the others are named by their ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JoinStep {
    /// This member has begun to join, and has heard nothing so far.
    Hello(usize),
    Invite(u64),
    Accept(usize, u64),
    /// This member no longer wants to join.
    Leave(usize),
    Confirm(u64),
    Fail(u64, i32),
}

impl Notice {
    pub fn encode(self) -> Vec<u8> {
        postcard::to_allocvec(&self).unwrap_or_default()
    }

    /// `bytes` is unchecked input.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        match postcard::take_from_bytes(bytes).ok()? {
            (Self::Abort { code: ..=0, .. }, _) => None,
            (Self::Join { step: JoinStep::Fail(_, ..=0), .. }, _) => None,
            (notice, rest) => rest.is_empty().then_some(notice),
        }
    }
}
