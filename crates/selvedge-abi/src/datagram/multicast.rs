//! Multicast groups.

use std::ffi::c_void;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;

use rustix::net::{self, SocketType, sockopt};
use selvedge_engine::{Error, Name};
use selvedge_ffi::*;
use selvedge_process::Descriptor;

use super::Datagrams;
use crate::boundary::object::{Held, Kind, Object};
use crate::boundary::{Code, INVALID, Result, require};
use crate::endpoint::Endpoint;
use crate::queue::events::Subject;
use crate::{address, socket};

pub struct Membership {
    address: fi_addr_t,
    /// Whether it was the endpoint's own socket that joined.
    shares_socket: bool,
    endpoint: Held<Endpoint>,
}

identity!(Membership, fid_mc);

impl Kind for Membership {
    fn closing(this: &Object<Self>) {
        let _ = this.endpoint.events().map(|events| events.forget(this.fid() as usize));
        let Some(datagrams) = this.endpoint.datagrams.get() else { return };
        let _ = datagrams.with(|state| {
            let (group, _) = state.groups.remove(&this.address).ok_or(Error::State)?;
            Ok(this
                .shares_socket
                .then(|| subscribe(&state.socket, group.ip(), datagrams.address, false)))
        });
    }
}

/// The index of the interface that has this address, or 0 to let the kernel choose.
fn interface_index(local: SocketAddr) -> u32 {
    let interfaces = selvedge_discovery::interfaces().unwrap_or_default();
    let name = interfaces
        .iter()
        .find(|interface| interface.address.ip() == local.ip())
        .and_then(|own| std::ffi::CString::new(own.name()).ok());
    // SAFETY: the name is terminated.
    name.map_or(0, |name| unsafe { libc::if_nametoindex(name.as_ptr()) })
}

fn subscribe(socket: &Descriptor, group: IpAddr, local: SocketAddr, joins: bool) -> Result {
    Ok(match (group, local.ip(), joins) {
        (IpAddr::V4(group), IpAddr::V4(own), true) => {
            sockopt::set_ip_add_membership(socket, &group, &own)
        }
        (IpAddr::V4(group), IpAddr::V4(own), false) => {
            sockopt::set_ip_drop_membership(socket, &group, &own)
        }
        (IpAddr::V6(group), _, true) => {
            sockopt::set_ipv6_add_membership(socket, &group, interface_index(local))
        }
        (IpAddr::V6(group), _, false) => {
            sockopt::set_ipv6_drop_membership(socket, &group, interface_index(local))
        }
        _ => return Err(INVALID),
    }?)
}

impl Datagrams {
    /// A socket bound to one address hears no group, so each group gets its own, on the group's port.
    fn listen_to(&self, mut group: SocketAddr) -> Result<Descriptor> {
        let socket = socket::open(group, SocketType::DGRAM)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        if let SocketAddr::V6(group) = &mut group {
            group.set_scope_id(interface_index(self.address));
        }
        net::bind(&socket, &group)?;
        subscribe(&socket, group.ip(), self.address, true)?;
        Ok(socket)
    }

    /// Sends to groups by the endpoint's own interface.
    fn aim(&self, socket: &Descriptor) -> Result {
        Ok(match self.address.ip() {
            IpAddr::V4(own) => sockopt::set_ip_multicast_if(socket, &own),
            IpAddr::V6(_) => sockopt::set_ipv6_multicast_if(socket, interface_index(self.address)),
        }?)
    }
}

/// # Safety
/// `group` points to an address, and `result` is valid.
pub unsafe fn join(
    endpoint: &Object<Endpoint>,
    group: *const c_void,
    flags: u64,
    result: *mut *mut fid_mc,
    context: *mut c_void,
) -> Result {
    let (events, format) = (endpoint.events()?, endpoint.domain.names());
    let datagrams = endpoint.datagrams.get().ok_or(Code(FI_EOPBADSTATE))?;
    // SAFETY: the caller's promise.
    let Some(Name::Ip(group)) = format.decode(unsafe { format.bytes_at(group) }) else {
        return Err(INVALID);
    };
    require(
        group.ip().is_multicast() && group.is_ipv4() == datagrams.address.is_ipv4(),
        FI_EINVAL,
    )?;
    let listens = flags & (FI_SEND | FI_RECV) != FI_SEND;
    let shares_socket = listens
        && datagrams.address.ip().is_unspecified()
        && datagrams.address.port() == group.port();
    let own = (listens && !shares_socket).then(|| datagrams.listen_to(group)).transpose()?;
    let address = address::group_address();
    {
        let mut state = datagrams.state.lock()?;
        let state =
            state.as_mut().filter(|state| state.enabled.is_some()).ok_or(Code(FI_EOPBADSTATE))?;
        datagrams.aim(&state.socket)?;
        if shares_socket {
            subscribe(&state.socket, group.ip(), datagrams.address, true)?;
        }
        let registration = state.enabled.as_ref().and_then(|enabled| enabled.registration.as_ref());
        registration
            .zip(own.as_ref())
            .map(|(registration, own)| registration.watch(own.as_fd()))
            .transpose()?;
        state.groups.insert(address, (group, own));
        state.sleepers.iter().for_each(|sleeper| state.watch(sleeper));
    }
    let membership = Membership { address, shares_socket, endpoint: endpoint.hold() };
    // SAFETY: the caller's promise.
    let membership = unsafe {
        Object::publish(membership, FI_CLASS_MC, context, result, |fid| fid_mc {
            fid,
            fi_addr: address,
        })?
    };
    events.completed(FI_JOIN_COMPLETE, Subject::of(membership), 0);
    Ok(())
}
