//! Multicast groups.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;

use rustix::net::{self, SocketType, sockopt};
use selvedge_engine::Error;
use selvedge_ffi::*;
use selvedge_process::Descriptor;

use super::{Datagrams, Membership};
use crate::boundary::*;
use crate::socket;

/// The index of the interface that has this address, or 0 to let the kernel choose.
fn interface_index(socket: &Descriptor, local: SocketAddr) -> u32 {
    let interfaces = selvedge_discovery::interfaces().unwrap_or_default();
    let own = interfaces.iter().find(|interface| interface.address.ip() == local.ip());
    own.and_then(|own| net::netdevice::name_to_index(socket, own.name()).ok()).unwrap_or(0)
}

fn subscribe(socket: &Descriptor, group: IpAddr, local: SocketAddr, joins: bool) -> Result {
    use IpAddr::{V4, V6};
    let index = || interface_index(socket, local);
    Ok(match (group, local.ip()) {
        (V4(group), V4(own)) if joins => sockopt::set_ip_add_membership(socket, &group, &own),
        (V4(group), V4(own)) => sockopt::set_ip_drop_membership(socket, &group, &own),
        (V6(group), _) if joins => sockopt::set_ipv6_add_membership(socket, &group, index()),
        (V6(group), _) => sockopt::set_ipv6_drop_membership(socket, &group, index()),
        _ => return Err(INVALID),
    }?)
}

impl Datagrams {
    /// A socket bound to one address hears no group, so each group gets its own, on the group's port.
    fn listen_to(&self, mut group: SocketAddr) -> Result<Descriptor> {
        let socket = socket::open(group, SocketType::DGRAM)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        if let SocketAddr::V6(group) = &mut group {
            group.set_scope_id(interface_index(&socket, self.address));
        }
        net::bind(&socket, &group)?;
        subscribe(&socket, group.ip(), self.address, true)?;
        Ok(socket)
    }

    /// Sends to groups by the endpoint's own interface.
    fn aim(&self, socket: &Descriptor) -> Result {
        Ok(match self.address.ip() {
            IpAddr::V4(own) => sockopt::set_ip_multicast_if(socket, &own),
            IpAddr::V6(_) => {
                sockopt::set_ipv6_multicast_if(socket, interface_index(socket, self.address))
            }
        }?)
    }

    /// Makes `address` stand for `group`, and unless `flags` is only for sending, listens to it.
    pub fn join(&self, address: fi_addr_t, group: SocketAddr, flags: u64) -> Result {
        let local = self.address;
        require(group.ip().is_multicast() && group.is_ipv4() == local.is_ipv4(), FI_EINVAL)?;
        let listens = flags & (FI_SEND | FI_RECV) != FI_SEND;
        let shares_socket = listens && local.ip().is_unspecified() && local.port() == group.port();
        let socket = (listens && !shares_socket).then(|| self.listen_to(group)).transpose()?;
        let mut state = self.state.lock()?;
        let state = state.as_mut().ok_or(Code(FI_EOPBADSTATE))?;
        let enabled = state.enabled.as_ref().ok_or(Code(FI_EOPBADSTATE))?;
        self.aim(&state.socket)?;
        if shares_socket {
            subscribe(&state.socket, group.ip(), local, true)?;
        }
        if let Some((registration, socket)) = enabled.registration.as_ref().zip(socket.as_ref()) {
            registration.watch(socket.as_fd())?;
        }
        state.groups.insert(address, Membership { group, socket, shares_socket });
        state.sleepers.iter().for_each(|sleeper| state.watch(sleeper));
        Ok(())
    }

    pub fn leave(&self, address: fi_addr_t) {
        let _ = self.with(|state| {
            let left = state.groups.remove(&address).ok_or(Error::State)?;
            let unsubscribe = || subscribe(&state.socket, left.group.ip(), self.address, false);
            Ok(left.shares_socket.then(unsubscribe))
        });
    }
}
