//! Address-vector sets: ordered lists of addresses, which name the members of a collective.

use std::ffi::c_void;
use std::sync::Arc;

use selvedge_ffi::*;
use selvedge_process::Lock;

use super::AddressVector;
use crate::boundary::object::{Held, Kind, Object};
use crate::boundary::{INVALID, Result, given, only, put, require, status};

pub type Members = Arc<Lock<Vec<fi_addr_t>>>;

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

pub unsafe extern "C" fn open(
    vector: *mut fid_av,
    attr: *mut fi_av_set_attr,
    result: *mut *mut fid_av_set,
    context: *mut c_void,
) -> i32 {
    static OPS: fi_ops_av_set = fi_ops_av_set {
        size: size_of::<fi_ops_av_set>(),
        set_union,
        intersect,
        diff,
        insert,
        remove,
        addr,
    };
    // SAFETY: the contract of fi_av_set(3).
    status(|| unsafe {
        let (vector, attr) = (Object::<AddressVector>::checked(vector)?, given(attr)?);
        only(attr.flags, FI_UNIVERSE | PURPOSES)?;
        require(attr.comm_key_size == 0, FI_ENOSYS)?;
        let mut members = vector.addresses();
        if attr.flags & FI_UNIVERSE == 0 {
            let (start, end) = (attr.start_addr, attr.end_addr);
            require(
                (start == FI_ADDR_NOTAVAIL) == (end == FI_ADDR_NOTAVAIL) && start <= end,
                FI_EINVAL,
            )?;
            require(attr.stride > 0 || start == end, FI_EINVAL)?;
            members.retain(|address| {
                (start..=end).contains(address) && (address - start) % attr.stride.max(1) == 0
            });
            require(attr.count == 0 || members.len() <= attr.count, FI_EINVAL)?;
        }
        let set = AddressSet {
            members: Arc::new(Lock::new(members)),
            address: super::group_address(),
            vector: vector.hold(),
        };
        let set = Object::publish(set, FI_CLASS_AV_SET, context, result, |fid| fid_av_set {
            fid,
            ops: &OPS,
        })?;
        vector.sets.lock()?.insert(set.address, set.members.clone());
        Ok(())
    })
}

unsafe fn combine(
    set: *mut fid_av_set,
    other: *const fid_av_set,
    change: fn(&mut Vec<fi_addr_t>, &[fi_addr_t]),
) -> i32 {
    status(|| {
        // SAFETY: the contract of fi_av_set(3).
        let (set, other) =
            unsafe { (Object::<AddressSet>::own(set), Object::<AddressSet>::checked(other)?) };
        require(Arc::ptr_eq(&set.vector, &other.vector), FI_EINVAL)?;
        let other = other.members()?;
        change(&mut *set.members.lock()?, &other);
        Ok(())
    })
}

fn lookup(addresses: &[fi_addr_t]) -> std::collections::HashSet<fi_addr_t> {
    addresses.iter().copied().collect()
}

unsafe extern "C" fn set_union(set: *mut fid_av_set, other: *const fid_av_set) -> i32 {
    // SAFETY: the contract of fi_av_set(3).
    unsafe {
        combine(set, other, |own, other| {
            let present = lookup(own);
            own.extend(other.iter().filter(|address| !present.contains(address)));
        })
    }
}

unsafe extern "C" fn intersect(set: *mut fid_av_set, other: *const fid_av_set) -> i32 {
    // SAFETY: the contract of fi_av_set(3).
    unsafe {
        combine(set, other, |own, other| {
            let other = lookup(other);
            own.retain(|address| other.contains(address));
        })
    }
}

unsafe extern "C" fn diff(set: *mut fid_av_set, other: *const fid_av_set) -> i32 {
    // SAFETY: the contract of fi_av_set(3).
    unsafe {
        combine(set, other, |own, other| {
            let other = lookup(other);
            own.retain(|address| !other.contains(address));
        })
    }
}

unsafe extern "C" fn insert(set: *mut fid_av_set, address: fi_addr_t) -> i32 {
    status(|| {
        // SAFETY: the contract of fi_av_set(3).
        let set = unsafe { Object::<AddressSet>::own(set) };
        set.vector.name_at(address)?;
        let mut members = set.members.lock()?;
        require(!members.contains(&address), FI_EINVAL)?;
        members.push(address);
        Ok(())
    })
}

unsafe extern "C" fn remove(set: *mut fid_av_set, address: fi_addr_t) -> i32 {
    status(|| {
        // SAFETY: the contract of fi_av_set(3).
        let mut members = unsafe { Object::<AddressSet>::own(set) }.members.lock()?;
        let index = members.iter().position(|member| *member == address).ok_or(INVALID)?;
        members.remove(index);
        Ok(())
    })
}

unsafe extern "C" fn addr(set: *mut fid_av_set, result: *mut fi_addr_t) -> i32 {
    // SAFETY: the contract of fi_av_set(3).
    status(|| unsafe { put(result, Object::<AddressSet>::own(set).address) })
}
