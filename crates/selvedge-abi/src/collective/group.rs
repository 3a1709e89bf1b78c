//! Joining a group. Members number each other differently, so they know a group by its names.

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

use selvedge_ffi::*;

use super::notice;
use super::run::Collectives;
use crate::address::set::AddressSet;
use crate::address::{self, Format};
use crate::boundary::object::{Held, Kind, Object};
use crate::boundary::{Code, INVALID, Result, given, require};
use crate::endpoint::Endpoint;
use crate::queue::events::Subject;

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
    Ok(rank.map(|rank| Group { members, rank, identity, is_joined: false }))
}

/// The group at `address`: one that was joined, or the present members of a set.
pub fn find(
    endpoint: &Object<Endpoint>,
    address: fi_addr_t,
) -> Result<(&Arc<Collectives>, Arc<Group>)> {
    let collectives = collectives(endpoint)?;
    if let Some(group) = collectives.joined(address)? {
        return Ok((collectives, group));
    }
    let members = endpoint.vector()?.sets.lock()?.get(&address).ok_or(INVALID)?.lock()?.clone();
    Ok((collectives, Arc::new(view(endpoint, members)?.ok_or(INVALID)?)))
}

pub struct Joined {
    address: fi_addr_t,
    /// That of its join, if this endpoint is a member.
    number: OnceLock<usize>,
    endpoint: Held<Endpoint>,
}

identity!(Joined, fid_mc);

impl Kind for Joined {
    fn closing(this: &Object<Self>) {
        if let Some((collectives, &number)) =
            this.endpoint.root().collectives.get().zip(this.number.get())
        {
            collectives.leave(this.address, number);
        }
        let _ = this.endpoint.events().map(|events| events.forget(this.fid() as usize));
    }
}

/// The join ends once every member has begun it. One who is not among them has nothing to wait for.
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
    let random = u64::from_ne_bytes(selvedge_process::random()?);
    let joined = Joined { address, number: OnceLock::new(), endpoint: endpoint.hold() };
    // SAFETY: the caller's promise.
    let joined = unsafe {
        Object::publish(joined, FI_CLASS_MC, context, result, |fid| fid_mc {
            fid,
            fi_addr: address,
        })?
    };
    let subject = Subject::of(joined);
    match group.map(|group| collectives.join(group, address, random, (events.clone(), subject))) {
        None => events.completed(FI_JOIN_COMPLETE, subject, 0),
        Some(Ok(number)) => _ = joined.number.set(number),
        Some(Err(Code(code))) => events.failed(subject, code, &[]),
    }
    Ok(())
}
