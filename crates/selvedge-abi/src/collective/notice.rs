//! What members tell each other beside the data of their collectives.

/// Every notice has this tag, and no collective's data has.
pub const TAG: u64 = 1 << 63;

pub type Bytes = [[u8; 8]; 4];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// A step in the joining of the group whose members have this fingerprint.
    Join { membership: u64, step: JoinStep },
    /// A collective has failed, or was cancelled. `is_joined` is false for the group of an address set.
    Abort { identity: u64, is_joined: bool, turn: u64, code: i32 },
}

/// The first member proposes an identity, and the others are named by their ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    pub fn encode(self) -> Bytes {
        let words = match self {
            Self::Abort { identity, is_joined, turn, code } => {
                [is_joined.into(), identity, turn, code as u64]
            }
            Self::Join { membership, step } => match step {
                JoinStep::Hello(rank) => [2, membership, 0, rank as u64],
                JoinStep::Invite(identity) => [3, membership, identity, 0],
                JoinStep::Accept(rank, identity) => [4, membership, identity, rank as u64],
                JoinStep::Leave(rank) => [5, membership, 0, rank as u64],
                JoinStep::Confirm(identity) => [6, membership, identity, 0],
                JoinStep::Fail(identity, code) => [7, membership, identity, code as u64],
            },
        };
        words.map(u64::to_le_bytes)
    }

    /// `bytes` is unchecked input.
    pub fn decode(bytes: Bytes) -> Option<Self> {
        let [kind, subject, value, last] = bytes.map(u64::from_le_bytes);
        let (rank, code) = (last as usize, i32::try_from(last).ok().filter(|&code| code > 0));
        let step = match kind {
            0 | 1 => {
                let is_joined = kind == 1;
                return Some(Self::Abort {
                    identity: subject,
                    is_joined,
                    turn: value,
                    code: code?,
                });
            }
            2 => JoinStep::Hello(rank),
            3 => JoinStep::Invite(value),
            4 => JoinStep::Accept(rank, value),
            5 => JoinStep::Leave(rank),
            6 => JoinStep::Confirm(value),
            7 => JoinStep::Fail(value, code?),
            _ => return None,
        };
        Some(Self::Join { membership: subject, step })
    }
}
