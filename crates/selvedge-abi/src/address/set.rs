//! Address-vector sets: ordered lists of addresses, which name the members of a collective.

use std::collections::HashSet;
use std::sync::Arc;

use selvedge_ffi::*;
use selvedge_process::Lock;

use super::{AddressVector, Members};
use crate::boundary::*;

pub struct AddressSet {
    members: Members,
    address: fi_addr_t,
    pub vector: Held<AddressVector>,
}

identity!(AddressSet, fid_av_set);

impl Kind for AddressSet {
    fn closing(this: &Object<Self>) {
        let _ = this.vector.sets.lock().map(|mut sets| sets.remove(&this.address));
    }
}

impl AddressSet {
    pub fn members(&self) -> Result<Vec<fi_addr_t>> {
        Ok(self.members.lock()?.clone())
    }
}

const PURPOSES: u64 = FI_BARRIER_SET
    | FI_BROADCAST_SET
    | FI_ALLTOALL_SET
    | FI_ALLREDUCE_SET
    | FI_ALLGATHER_SET
    | FI_REDUCE_SCATTER_SET
    | FI_REDUCE_SET
    | FI_SCATTER_SET
    | FI_GATHER_SET;

pub fn open(
    vector: &Object<AddressVector>,
    attr: Given<fi_av_set_attr>,
    result: New<fid_av_set>,
) -> Result {
    static OPS: fi_ops_av_set = table!(fi_ops_av_set {
        set_union,
        intersect: keep::<true>,
        diff: keep::<false>,
        insert,
        remove,
        addr
    });
    only(attr.flags, FI_UNIVERSE | PURPOSES)?;
    require(attr.comm_key_size == 0, FI_ENOSYS)?;
    let mut members = vector.addresses();
    if attr.flags & FI_UNIVERSE == 0 {
        let (start, end) = (attr.start_addr, attr.end_addr);
        let has_both_or_neither = (start == FI_ADDR_NOTAVAIL) == (end == FI_ADDR_NOTAVAIL);
        require(has_both_or_neither && start <= end, FI_EINVAL)?;
        require(attr.stride > 0 || start == end, FI_EINVAL)?;
        members.retain(|address| {
            (start..=end).contains(address) && (address - start) % attr.stride.max(1) == 0
        });
        require(attr.count == 0 || members.len() <= attr.count, FI_EINVAL)?;
    }
    let (members, address) = (Arc::new(Lock::new(members)), super::group_address());
    let set = AddressSet { members: members.clone(), address, vector: vector.hold() };
    result.publish(set, FI_CLASS_AV_SET, |fid| fid_av_set { fid, ops: &OPS })?;
    vector.sets.lock()?.insert(address, members);
    Ok(())
}

fn set_union(Own(set): Own<AddressSet>, other: &Object<AddressSet>) -> Result {
    require(Arc::ptr_eq(&set.vector, &other.vector), FI_EINVAL)?;
    let (other, mut own) = (other.members()?, set.members.lock()?);
    let present: HashSet<_> = own.iter().copied().collect();
    own.extend(other.iter().filter(|address| !present.contains(address)));
    Ok(())
}

/// Keeps the members that the other set has too, or those that it lacks.
fn keep<const IF_SHARED: bool>(Own(set): Own<AddressSet>, other: &Object<AddressSet>) -> Result {
    require(Arc::ptr_eq(&set.vector, &other.vector), FI_EINVAL)?;
    let other: HashSet<_> = other.members()?.into_iter().collect();
    set.members.lock()?.retain(|address| other.contains(address) == IF_SHARED);
    Ok(())
}

fn insert(Own(set): Own<AddressSet>, address: fi_addr_t) -> Result {
    set.vector.name_at(address)?;
    let mut members = set.members.lock()?;
    require(!members.contains(&address), FI_EINVAL).map(|()| members.push(address))
}

fn remove(Own(set): Own<AddressSet>, address: fi_addr_t) -> Result {
    let mut members = set.members.lock()?;
    let index = members.iter().position(|member| *member == address).ok_or(INVALID)?;
    members.remove(index);
    Ok(())
}

fn addr(Own(set): Own<AddressSet>, result: Out<fi_addr_t>) -> Result {
    result.put(set.address)
}
