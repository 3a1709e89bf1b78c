//! Lanes through shared memory.
//!
//! Each pair of endpoints shares two small [`ring`]s. Each endpoint also has one [`pool`] for longer
//! payloads, which starts with its [`doorbell`]. Large buffers can be copied [`direct`]ly between the
//! two processes. A peer may write anything to any of this memory at any time, so every value is
//! copied out once and then checked.

mod direct;
mod distance;
mod doorbell;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod gpu;
mod hint;
mod lane;
mod placement;
mod polling;
mod pool;
mod predictor;
mod remote;
mod ring;
mod transport;
mod vigil;

use std::collections::BTreeMap;
use std::io;
use std::time::Instant;

use lane::{Lane, Parts};
use pool::Pool;
use selvedge_process::Descriptor;

use crate::{LaneId, LaneTable};

/// An endpoint's shared-memory lanes.
#[derive(Default)]
pub(crate) struct Shm {
    lanes: LaneTable<Lane>,
    /// Absent in an endpoint that is to have no such lane.
    common: Option<Common>,
    /// Lanes whose rings are polled.
    hot: Vec<LaneId>,
    /// Calls of `poll_ready` in a row that have found a ring ready.
    streak: u32,
    /// One has done so since the network last cleared this.
    pub in_use: bool,
    /// The last poll saw something that `poll_ready` would not: a copy or a hang-up.
    pub is_busy: bool,
    /// It has been armed, and not swept since.
    is_asleep: bool,
    /// When to look again at rings that were parked for a sleep, while their writers use no fence.
    recheck: Option<Instant>,
    /// The lane that the last sweep looked at.
    swept: LaneId,
    /// Room for the lanes that have rung the doorbell.
    rung: Vec<LaneId>,
    /// Lanes that have closed, and have yet to let go of our memory.
    closed: Vec<(LaneId, Box<Lane>)>,
    /// The memory of lanes that are being made, and at the acceptor the rings' file.
    halves: BTreeMap<LaneId, (Parts, Option<Descriptor>)>,
}

/// What all of its lanes use.
struct Common {
    pool: Pool,
    /// Whether this endpoint ever blocks. Only then do its peers pay for a fence with each frame.
    may_sleep: bool,
    /// Counts polls, so that a lane can tell the first frame of a burst.
    epoch: u32,
    direct: direct::Shared,
}

/// What an endpoint tells a peer in the handshake.
struct LaneAddress {
    may_sleep: bool,
    /// Its own number for the lane, which is the bit to ring on its doorbell.
    lane: LaneId,
    cookie: remote::Cookie,
}

impl Shm {
    pub fn new() -> io::Result<Self> {
        let (hot, rung) = (Vec::with_capacity(8), Vec::with_capacity(8));
        Ok(Self { common: Some(Common::new()?), hot, rung, ..Self::default() })
    }

    pub fn set_away(&self, is_away: bool) {
        self.common.iter().for_each(|common| common.pool.doorbell().set_away(is_away));
    }

    #[inline(always)]
    pub fn has(&self, id: LaneId) -> bool {
        self.lanes.get(id).is_some()
    }

    /// Whether it has the lane, and has no fault to report on it.
    #[inline(always)]
    pub fn is_healthy(&self, id: LaneId) -> bool {
        self.lanes.get(id).is_some_and(|lane| !(lane.protocol_violation | lane.hung_up))
    }

    #[inline(always)]
    fn lane(&mut self, id: LaneId) -> Option<(&mut Lane, &mut Common)> {
        Some((self.lanes.get_mut(id)?, self.common.as_mut()?))
    }
}

impl Common {
    fn new() -> io::Result<Self> {
        Ok(Self { pool: Pool::new()?, may_sleep: false, epoch: 1, direct: direct::Shared::new()? })
    }

    fn lane_address(&self, lane: LaneId) -> Vec<u8> {
        let cookie = self.direct.cookie();
        let words = [self.may_sleep.into(), lane.into(), cookie.address, cookie.value];
        words.iter().flat_map(|word: &u64| word.to_le_bytes()).collect()
    }
}

impl LaneAddress {
    fn decode(bytes: &[u8]) -> Option<Self> {
        let word = |index: usize| selvedge_protocol::frame::word(bytes, 8 * index);
        let cookie = remote::Cookie { address: word(2)?, value: word(3)? };
        Some(Self { may_sleep: word(0)? != 0, lane: word(1)? as LaneId, cookie })
    }
}
