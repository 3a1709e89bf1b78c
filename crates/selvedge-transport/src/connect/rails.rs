//! An endpoint's rails: finding them on the host, holding sockets to them, and counting what they carry.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;

use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::{BindToDevice, IpBindAddressNoPort};
use selvedge_discovery::{Interface, InterfaceList, Kind};
use selvedge_protocol::rails::{self, IpNet, Rail, Rails};

/// Which interfaces an endpoint may use.
#[derive(Clone, Debug, Default)]
pub struct RailChoice {
    /// Nobody chose the address that it listens at, so it uses the host's other rails too.
    pub is_open: bool,
    /// What the user allows.
    pub list: InterfaceList,
}

impl RailChoice {
    /// The rails of an endpoint that listens at `ip`.
    pub(crate) fn find(&self, ip: IpAddr) -> io::Result<Rails> {
        if ip.is_loopback() || ip.is_unspecified() && !self.is_open {
            return Ok(Rails::default());
        }
        let all = selvedge_discovery::interfaces()?;
        let mut chosen = selvedge_discovery::rails(&all, ip, &self.list);
        chosen.retain(|rail| self.is_open || rail.address.ip() == ip);
        chosen.truncate(rails::MOST);
        let address = |it: &Interface| IpNet::new_assert(it.address.ip(), it.subnet.prefix_len());
        let rail = |it: &&Interface| Rail {
            name: it.name().into(),
            address: address(it),
            scope: if let SocketAddr::V6(address) = it.address { address.scope_id() } else { 0 },
            megabits: (it.bits_per_second() / 1_000_000) as u32,
            is_pinned: selvedge_discovery::is_pinned(&all, it),
        };
        let rest = all.iter().filter(|it| it.kind != Kind::Loopback && !chosen.contains(it));
        let (others, ruled_out): (Vec<_>, Vec<_>) = rest
            .filter(|it| it.address.is_ipv4() == ip.is_ipv4())
            .partition(|it| self.list.admits(it));
        Ok(Rails {
            usable: chosen.iter().map(rail).collect(),
            others: others.into_iter().map(address).collect(),
            ruled_out: ruled_out.into_iter().map(address).collect(),
        })
    }
}

/// Has a socket that is about to connect leave from `rail`. Its port is chosen as it connects, so that one
/// port serves many peers.
pub(super) fn leave_from(socket: impl AsFd, rail: &Rail) -> rustix::io::Result<()> {
    let _ = setsockopt(&socket, IpBindAddressNoPort, &true);
    rustix::net::bind(socket, &rail.locate(rail.address.addr(), 0))
}

/// Keeps a connection to `peer` on `rail`, where the routing table would not. Before Linux 5.7 that takes
/// a privilege, and the table decides.
pub(super) fn pin(socket: impl AsFd, rail: &Rail, peer: IpAddr) {
    if rail.is_pinned && rail.address.contains(&peer) {
        let _ = setsockopt(&socket, BindToDevice, &rail.name.clone().into());
    }
}

/// What TCP has carried on one rail.
#[derive(Clone, Debug, Default)]
pub struct RailTraffic {
    /// The interface.
    pub name: String,
    /// Bytes that peers' hosts have acknowledged.
    pub sent: u64,
    /// Bytes that have arrived.
    pub received: u64,
}
