//! `fi_join`: a multicast group for a datagram endpoint, or a collective's for a reliable one.

use std::sync::{Arc, OnceLock};

use selvedge_engine::Name;
use selvedge_ffi::*;

use crate::address::group_address;
use crate::address::set::AddressSet;
use crate::boundary::*;
use crate::endpoint::{Endpoint, Role};
use crate::events::Subject;

struct Joined {
    address: fi_addr_t,
    /// That of a collective's join, if this endpoint is a member.
    number: OnceLock<usize>,
    endpoint: Held<Endpoint>,
}

identity!(Joined, fid_mc);

impl Kind for Joined {
    fn closing(this: &Object<Self>) {
        let Self { address, number, endpoint } = &**this;
        if let Some((collectives, &number)) = endpoint.root().collectives.get().zip(number.get()) {
            collectives.leave(*address, number);
        }
        endpoint.datagrams.get().inspect(|datagrams| datagrams.leave(*address));
        let _ = endpoint.events().map(|events| events.forget(this.address()));
    }
}

parts! { unsafe impl<'a> fi_collective_addr {
    set(set) -> &'a Object<AddressSet>;
}}

/// A collective's join ends once every member has begun it. One who is not among them has nothing
/// to wait for.
pub fn join(this: &Object<Endpoint>, group: Raw, flags: u64, result: New<fid_mc>) -> Result {
    require(!group.is_null(), FI_EINVAL).and(result.0.check())?;
    only(flags, FI_COLLECTIVE | FI_MULTICAST | FI_SEND | FI_RECV)?;
    let (this, address) = (this.base(), group_address());
    let is_collective = match this.role {
        Role::Datagram if flags & FI_COLLECTIVE == 0 => false,
        Role::Reliable | Role::Scalable | Role::Transmit(_) if flags & FI_COLLECTIVE != 0 => true,
        _ => return Err(Code(FI_ENOSYS)),
    };
    let events = this.events()?;
    let membership = if is_collective {
        // SAFETY: with `FI_COLLECTIVE`, this is what the program passes.
        let request: Given<_> = unsafe { convert(group.as_ptr().cast::<fi_collective_addr>())? };
        let (set, collectives) = (request.set()?, this.collectives()?);
        require(Arc::ptr_eq(&set.vector, &this.vector()?), FI_EINVAL)?;
        let random = u64::from_ne_bytes(selvedge_process::random()?);
        this.view(set.members()?)?.map(|group| (collectives, group, random))
    } else {
        let datagrams = this.datagrams.get().ok_or(Code(FI_EOPBADSTATE))?;
        // SAFETY: without that flag, it passes a name in the domain's format.
        let name = unsafe { this.domain.names().read(group) }.next().flatten();
        let Some(Name::Ip(group)) = name else { return Err(INVALID) };
        datagrams.join(address, group, flags).map(|()| None)?
    };
    let joined = Joined { address, number: OnceLock::new(), endpoint: this.hold() };
    let joined =
        result.publish_at(joined, FI_CLASS_MC, |fid, _| fid_mc { fid, fi_addr: address })?;
    let subject = Subject::of(joined);
    let Some((collectives, group, random)) = membership else {
        events.completed(FI_JOIN_COMPLETE, subject, 0);
        return Ok(());
    };
    match collectives.join(group, address, random, (events.clone(), subject)) {
        Ok(number) => _ = joined.number.set(number),
        Err(Code(code)) => events.failed(subject, code, &[]),
    }
    Ok(())
}
