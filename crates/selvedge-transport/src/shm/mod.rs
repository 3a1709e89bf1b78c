//! Lanes through shared memory.
//!
//! Each pair of endpoints shares two small [`ring`]s. Each endpoint also has one [`pool`] for longer
//! payloads, which starts with its [`doorbell`]. Large buffers can be copied [`direct`]ly between the
//! two processes. A peer may write anything to any of this memory at any time, so every value is
//! copied out once and then checked.

mod direct;
mod doorbell;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod lane;
mod placement;
mod pool;
mod predictor;
mod remote;
mod ring;

use std::io;

use selvedge_process::Descriptor;

use crate::{LaneId, LaneLimits};
pub(crate) use lane::{Lane, Parts};
use pool::Pool;

/// What all of an endpoint's shared-memory lanes have in common.
pub(crate) struct Shm {
    pool: Pool,
    /// Whether this endpoint ever blocks. Only then do its peers pay for a fence with each frame.
    pub may_sleep: bool,
    /// Counts polls, so that a lane can tell the first frame of a burst.
    pub epoch: u32,
    pub direct: direct::Shared,
}

/// What an endpoint tells a peer in the handshake.
pub(crate) struct LaneAddress {
    may_sleep: bool,
    /// Its own number for the lane, which is the bit to ring on its doorbell.
    lane: LaneId,
    cookie: remote::Cookie,
}

impl Shm {
    pub const NAME: &str = "shm";

    pub fn new() -> io::Result<Self> {
        Ok(Self { pool: Pool::new()?, may_sleep: false, epoch: 1, direct: direct::Shared::new()? })
    }

    pub fn limits(&self) -> LaneLimits {
        let direct_from = if self.direct.pays() { 32 << 10 } else { usize::MAX };
        LaneLimits {
            name: Self::NAME,
            eager_limit: 32 << 10,
            direct_from,
            delivers_at_once: true,
            copies_in_order: true,
        }
    }

    /// The file that a peer maps to read our payloads and ring our doorbell.
    pub fn pool_file(&self) -> &Descriptor {
        self.pool.file()
    }

    #[inline(always)]
    pub fn doorbell(&self) -> &doorbell::Doorbell {
        self.pool.doorbell()
    }

    pub fn lane_address(&self, lane: LaneId) -> Vec<u8> {
        let cookie = self.direct.cookie();
        let words = [self.may_sleep.into(), lane.into(), cookie.address, cookie.value];
        words.iter().flat_map(|word: &u64| word.to_le_bytes()).collect()
    }
}

impl LaneAddress {
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let word = |index: usize| selvedge_protocol::frame::word(bytes, 8 * index);
        let cookie = remote::Cookie { address: word(2)?, value: word(3)? };
        Some(Self { may_sleep: word(0)? != 0, lane: word(1)? as LaneId, cookie })
    }
}
