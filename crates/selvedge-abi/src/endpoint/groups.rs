//! An endpoint's groups. Members number each other differently, so they know a group by its names.

use std::sync::Arc;

use selvedge_ffi::*;

use super::Endpoint;
use crate::boundary::{INVALID, Object, Result};
use crate::collective::{Collectives, Group};
use crate::info::Format;

/// FNV-1a, which is the same in every build.
fn hash(start: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(start, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3))
}

impl Object<Endpoint> {
    pub fn collectives(&self) -> Result<&Arc<Collectives>> {
        let root = self.root();
        if let Some(collectives) = root.collectives.get() {
            return Ok(collectives);
        }
        // Two threads that race here would both claim the receive context, and one is refused.
        let made = Collectives::new(root.engine()?);
        made.map(|made| root.collectives.get_or_init(|| made))
            .or_else(|code| root.collectives.get().ok_or(code))
    }

    /// This endpoint's view of these members, if it is one of them.
    pub fn view(&self, members: Vec<fi_addr_t>) -> Result<Option<Group>> {
        let (vector, own) = (self.vector()?, self.name()?);
        let mut identity = 0xcbf2_9ce4_8422_2325;
        for &member in &members {
            identity = hash(identity, &Format::Local.encode(&vector.name_at(member)?));
        }
        let own = vector.engine.find(&own);
        let rank = members.iter().position(|member| Some(*member) == own);
        Ok(rank.map(|rank| Group { members, rank, identity, is_joined: false }))
    }

    /// The group at `address`: one that was joined, or the present members of a set.
    pub fn group(&self, address: fi_addr_t) -> Result<(&Arc<Collectives>, Arc<Group>)> {
        let collectives = self.collectives()?;
        if let Some(group) = collectives.joined(address)? {
            return Ok((collectives, group));
        }
        let members = self.vector()?.sets.lock()?.get(&address).ok_or(INVALID)?.lock()?.clone();
        Ok((collectives, Arc::new(self.view(members)?.ok_or(INVALID)?)))
    }
}
