//! Joining a group. Members number each other differently, so they know a group by its names.

use std::ffi::c_void;
use std::sync::Arc;

use selvedge_engine::Buffer;
use selvedge_ffi::*;

use super::plan::Plan;
use super::run::{Collectives, Group, Report, Task};
use crate::address::set::AddressSet;
use crate::address::{self, Format};
use crate::boundary::object::{Held, Kind, Object};
use crate::boundary::{INVALID, Result, given, require};
use crate::endpoint::Endpoint;
use crate::queue::events::Subject;

/// FNV-1a, which is the same in every build.
fn hash(start: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(start, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3))
}

fn collectives(endpoint: &Object<Endpoint>) -> Result<&Arc<Collectives>> {
    let root = endpoint.root();
    if let Some(collectives) = root.collectives.get() {
        return Ok(collectives);
    }
    // Two threads that race here would both claim the receive context, and one is refused.
    let made = Collectives::new(root.engine()?);
    made.map(|made| root.collectives.get_or_init(|| made))
        .or_else(|code| root.collectives.get().ok_or(code))
}

/// This endpoint's view of these members, if it is one of them.
fn view(endpoint: &Object<Endpoint>, members: Vec<fi_addr_t>) -> Result<Option<Group>> {
    let (vector, own) = (endpoint.vector()?, endpoint.name()?);
    let mut identity = 0xcbf2_9ce4_8422_2325;
    for &member in &members {
        identity = hash(identity, &Format::Local.encode(&vector.name_at(member)?));
    }
    let rank =
        vector.engine.find(&own).and_then(|own| members.iter().position(|member| *member == own));
    Ok(rank.map(|rank| Group { members, rank, identity }))
}

/// The group at `address`: one that was joined, or the present members of a set.
pub fn find(
    endpoint: &Object<Endpoint>,
    address: fi_addr_t,
) -> Result<(&Arc<Collectives>, Arc<Group>)> {
    let collectives = collectives(endpoint)?;
    if let Some(group) = collectives.groups.lock()?.get(&address) {
        return Ok((collectives, group.clone()));
    }
    let members = endpoint.vector()?.sets.lock()?.get(&address).ok_or(INVALID)?.lock()?.clone();
    Ok((collectives, Arc::new(view(endpoint, members)?.ok_or(INVALID)?)))
}

pub struct Joined {
    address: fi_addr_t,
    endpoint: Held<Endpoint>,
}

identity!(Joined, fid_mc);

impl Kind for Joined {
    fn closing(this: &Object<Self>) {
        if let Some(collectives) = this.endpoint.root().collectives.get() {
            collectives.forget(this.fid() as usize);
            let _ = collectives.groups.lock().map(|mut groups| groups.remove(&this.address));
        }
        let _ = this.endpoint.events().map(|events| events.forget(this.fid() as usize));
    }
}

/// The join is a barrier among the members. One who is not among them has nothing to wait for.
///
/// # Safety
/// `request` and `result` are valid.
pub unsafe fn join(
    endpoint: &Object<Endpoint>,
    request: *const fi_collective_addr,
    result: *mut *mut fid_mc,
    context: *mut c_void,
) -> Result {
    // SAFETY: the caller's promise.
    let set = unsafe { Object::<AddressSet>::checked(given(request)?.set)? };
    let (events, collectives) = (endpoint.events()?, collectives(endpoint)?);
    require(Arc::ptr_eq(&set.vector, &endpoint.vector()?), FI_EINVAL)?;
    let (group, address) = (view(endpoint, set.members()?)?, address::group_address());
    let joined = Joined { address, endpoint: endpoint.hold() };
    // SAFETY: the caller's promise.
    let subject = Subject::of(unsafe {
        Object::publish(joined, FI_CLASS_MC, context, result, |fid| fid_mc {
            fid,
            fi_addr: address,
        })?
    });
    let Some(mut group) = group else {
        events.completed(FI_JOIN_COMPLETE, subject, 0);
        return Ok(());
    };
    let turn =
        *collectives.joins.lock()?.entry(group.identity).and_modify(|turn| *turn += 1).or_default();
    group.identity = hash(group.identity, &turn.to_le_bytes());
    let plan = Plan::new(FI_BARRIER, group.rank, group.members.len(), 0).ok_or(INVALID)?;
    let (group, nothing) = (Arc::new(group), Buffer::default());
    collectives.groups.lock()?.insert(address, group.clone());
    collectives.start(Task {
        group,
        plan,
        input: nothing,
        output: nothing,
        block: 0,
        reduction: None,
        report: Report::Join(events, subject),
    })
}
