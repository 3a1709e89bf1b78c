//! An endpoint's rails, and the ways to a peer that they give.
//!
//! A *rail* is one of the host's interfaces that the endpoint uses. A *way* leads from one of them to one
//! of a peer's addresses.

use std::net::{IpAddr, SocketAddr};

pub use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::Name;

/// The most rails of an endpoint, and the most ways to a peer.
pub const MOST: usize = 16;
/// A way that is this many times slower than the best is kept for failover only.
const TOO_SLOW: u32 = 16;

/// An interface that an endpoint listens on and dials from.
#[derive(Clone, Debug, Default)]
pub struct Rail {
    /// Such as `eth0`.
    pub name: String,
    /// Our address, and its subnet.
    pub address: IpNet,
    /// For a link-local IPv6 address, the interface's index.
    pub scope: u32,
    /// As the adapter reports it, or 0.
    pub megabits: u32,
    /// Another interface is on its subnet, so its sockets must name it.
    pub is_pinned: bool,
}

impl Rail {
    /// The socket address of `ip` and `port` on this rail's link.
    pub fn locate(&self, ip: IpAddr, port: u16) -> SocketAddr {
        let mut address = SocketAddr::new(ip, port);
        if let SocketAddr::V6(address) = &mut address {
            address.set_scope_id(self.scope);
        }
        address
    }
}

/// What a peer is told of a rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RailAddress {
    /// The endpoint listens there, at its name's port.
    pub ip: IpAddr,
    /// See [`Rail::megabits`].
    pub megabits: u32,
}

/// The host's addresses, as one endpoint sees them.
#[derive(Clone, Debug, Default)]
pub struct Rails {
    /// Best first. With none, the kernel routes as it likes.
    pub usable: Vec<Rail>,
    /// Not listened on, but a peer on one of these subnets is dialled.
    pub others: Vec<IpNet>,
    /// The user has excluded these.
    pub ruled_out: Vec<IpNet>,
}

/// One way to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Way {
    /// The index of the rail to leave by. With none, the kernel chooses.
    pub rail: Option<usize>,
    /// The peer's address.
    pub to: SocketAddr,
}

impl Rails {
    /// What peers are told.
    pub fn addresses(&self) -> Vec<RailAddress> {
        let address =
            |rail: &Rail| RailAddress { ip: rail.address.addr(), megabits: rail.megabits };
        self.usable.iter().map(address).collect()
    }

    /// The index of the rail that has this address.
    pub fn find(&self, ip: IpAddr) -> Option<usize> {
        self.usable.iter().position(|rail| rail.address.addr() == ip)
    }

    /// Whether it is one of this host's addresses.
    pub fn is_own(&self, ip: IpAddr) -> bool {
        let mut rest = self.others.iter().chain(&self.ruled_out);
        ip.is_loopback() || self.find(ip).is_some() || rest.any(|it| it.addr() == ip)
    }

    /// Whether it is this host's, or on one of its subnets.
    pub fn is_near(&self, ip: IpAddr) -> bool {
        let mut subnets = self.usable.iter().map(|rail| &rail.address).chain(&self.others);
        self.is_own(ip) || subnets.any(|subnet| subnet.contains(&ip))
    }

    /// The ways to `address` that cross no router.
    fn on_link(&self, address: SocketAddr) -> impl Iterator<Item = Way> {
        let (ip, port) = (address.ip(), address.port());
        let rails = self.usable.iter().enumerate();
        rails
            .filter(move |(_, rail)| rail.address.contains(&ip) && !self.is_own(ip))
            .map(move |(index, rail)| Way { rail: Some(index), to: rail.locate(ip, port) })
    }

    /// The ways to try for a first lane, best first. A name's spare addresses count only on our own
    /// subnets, since a program may have left anything in a socket address's padding.
    pub fn ways_to(&self, name: &Name) -> Vec<Way> {
        let Some(to) = name.address() else { return Vec::new() };
        let (ip, unbound) = (to.ip(), Way { rail: None, to });
        if self.is_own(ip) || self.usable.is_empty() {
            return vec![unbound];
        }
        let is_on = |subnets: &[IpNet]| subnets.iter().any(|subnet| subnet.contains(&ip));
        let mut ways: Vec<_> = self.on_link(to).collect();
        let is_off_link = ways.is_empty();
        ways.extend(name.spares().flat_map(|spare| self.on_link(spare)));
        // A source that was chosen for us may have no way back, so the kernel's own choice comes last.
        let mut may_stray = ways.iter().any(|way| self.rail_of(way).is_some_and(|it| it.is_pinned));
        if is_off_link && !is_on(&self.ruled_out) {
            let is_chosen = self.usable.len() == 1 && !self.others.is_empty();
            let is_bound = !is_on(&self.others) && (is_chosen || !self.ruled_out.is_empty());
            let fits = |&index: &usize| self.usable[index].address.addr().is_ipv4() == ip.is_ipv4();
            let routed: Vec<_> = (0..self.usable.len()).filter(|it| is_bound && fits(it)).collect();
            ways.extend(routed.iter().map(|&index| Way { rail: Some(index), to }));
            ways.extend(routed.is_empty().then_some(unbound));
            may_stray = !routed.is_empty();
        }
        ways.extend((may_stray && self.ruled_out.is_empty()).then_some(unbound));
        ways
    }

    /// The ways to a peer that has `theirs` and listens at `port`, each with whether it is worth a stripe.
    /// No two of those share a rail at either end.
    pub(crate) fn pair(&self, theirs: &[RailAddress], port: u16) -> Vec<(Way, bool)> {
        let mut ways: Vec<(Way, u32)> = Vec::new();
        for far in theirs.iter().take(MOST) {
            ways.extend(self.on_link((far.ip, port).into()).map(|way| {
                let near = self.rail_of(&way).map_or(0, |rail| rail.megabits);
                (way, near.min(far.megabits))
            }));
        }
        let best = ways.iter().map(|&(_, speed)| speed).max().unwrap_or(0);
        let mut paired: Vec<(Way, bool)> = Vec::new();
        for (way, speed) in ways {
            let is_rival = |&(it, stripes): &(Way, bool)| {
                stripes && (it.rail == way.rail || it.to.ip() == way.to.ip())
            };
            let is_fast = speed == 0 || speed >= best / TOO_SLOW;
            paired.push((way, is_fast && !paired.iter().any(is_rival)));
        }
        paired.sort_by_key(|&(_, stripes)| !stripes);
        paired.truncate(MOST);
        paired
    }

    /// The rail that `way` leaves by.
    pub fn rail_of(&self, way: &Way) -> Option<&Rail> {
        self.usable.get(way.rail?)
    }

    /// A way, for the log.
    pub(crate) fn describe(&self, way: &Way) -> String {
        let rail = self.rail_of(way).map(|rail| format!(" from {}", rail.name));
        format!("{}{}", way.to, rail.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rails(usable: &[(&str, u32)], others: &[&str], ruled_out: &[&str]) -> Rails {
        let rail = |(index, &(address, megabits)): (usize, &(&str, u32))| Rail {
            name: format!("eth{index}"),
            address: address.parse().unwrap(),
            scope: 7,
            megabits,
            is_pinned: false,
        };
        let subnets = |texts: &[&str]| texts.iter().map(|text| text.parse().unwrap()).collect();
        let usable = usable.iter().enumerate().map(rail).collect();
        Rails { usable, others: subnets(others), ruled_out: subnets(ruled_out) }
    }

    fn ways(rails: &Rails, first: &str, spare: &str) -> Vec<String> {
        let name = match first.parse().unwrap() {
            SocketAddr::V4(first) => Name::Multihomed(first, [spare.parse().unwrap(), 0.into()]),
            first => Name::Ip(first),
        };
        rails.ways_to(&name).iter().map(|way| rails.describe(way)).collect()
    }

    #[test]
    fn a_spare_address_is_tried_only_on_a_subnet_of_ours() {
        let host = rails(&[("10.0.0.1/24", 0), ("10.1.0.1/24", 0)], &[], &[]);
        let both = ["10.0.0.2:7 from eth0", "10.1.0.2:7 from eth1"];
        assert_eq!(ways(&host, "10.0.0.2:7", "10.1.0.2"), both);
        assert_eq!(ways(&host, "10.0.0.2:7", "10.2.0.2"), both[..1]);
        assert_eq!(ways(&host, "10.9.0.2:7", "10.1.0.2"), [both[1], "10.9.0.2:7"]);
        assert_eq!(ways(&host, "10.0.0.1:7", "10.1.0.1"), ["10.0.0.1:7"]);
    }

    #[test]
    fn a_chosen_rail_comes_first_and_one_that_is_ruled_out_never() {
        let chosen = rails(&[("10.0.0.1/24", 0)], &["10.1.0.1/24"], &[]);
        assert_eq!(ways(&chosen, "10.9.0.2:7", "0.0.0.0"), ["10.9.0.2:7 from eth0", "10.9.0.2:7"]);
        assert_eq!(ways(&chosen, "10.1.0.2:7", "0.0.0.0"), ["10.1.0.2:7"]);
        let listed = rails(&[("10.0.0.1/24", 0)], &[], &["10.1.0.1/24"]);
        assert_eq!(ways(&listed, "10.9.0.2:7", "0.0.0.0"), ["10.9.0.2:7 from eth0"]);
        assert_eq!(ways(&listed, "10.1.0.2:7", "10.0.0.2"), ["10.0.0.2:7 from eth0"]);
        assert!(ways(&listed, "10.1.0.2:7", "0.0.0.0").is_empty());
    }

    #[test]
    fn a_link_local_address_gets_our_own_scope() {
        let host = rails(&[("fe80::1/64", 0)], &[], &[]);
        assert_eq!(ways(&host, "[fe80::2%99]:7", ""), ["[fe80::2%7]:7 from eth0"]);
    }

    #[test]
    fn stripes_share_no_rail_and_leave_out_a_far_slower_one() {
        let host = |last: u8| {
            let addresses =
                [(0, last), (0, last + 1), (1, last)].map(|(a, b)| format!("10.{a}.0.{b}/24"));
            let speeds = [100_000, 100_000, 1000];
            rails(&[0, 1, 2].map(|index| (&*addresses[index], speeds[index])), &[], &[])
        };
        let (ours, theirs) = (host(1), host(5));
        let paired = ours.pair(&theirs.addresses(), 7);
        let stripes = paired.iter().filter(|it| it.1).map(|it| ours.describe(&it.0));
        assert_eq!(Vec::from_iter(stripes), ["10.0.0.5:7 from eth0", "10.0.0.6:7 from eth1"]);
        assert_eq!(paired.len(), 5);
    }
}
