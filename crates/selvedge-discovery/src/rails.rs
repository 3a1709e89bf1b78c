//! Which of the host's interfaces an endpoint uses together.

use std::net::IpAddr;

use selvedge_process::settings::{self, List};

use crate::{Interface, Kind, is_selected};

/// What a variable such as `FI_TCP_IFACE` says, if one is set.
#[derive(Clone, Debug, Default)]
pub struct InterfaceList(pub Option<String>);

impl InterfaceList {
    /// The variables of the `selvedge` provider and the Rust API.
    pub const VARIABLES: &[&str] = &["FI_SELVEDGE_IFACE", "FI_TCP_IFACE"];

    /// The first of `variables` that is set.
    pub fn from_settings(variables: &[&str]) -> Self {
        Self(variables.iter().find_map(|name| settings::text(name)))
    }

    pub fn admits(&self, interface: &Interface) -> bool {
        self.0.as_ref().is_none_or(|list| is_selected(interface, list))
    }

    /// Whether it says what to use, and not what to leave out.
    fn is_inclusive(&self) -> bool {
        self.0.as_ref().is_some_and(|list| !List::new(list).wanted().is_empty())
    }
}

/// The rails of an endpoint at `first`, or at any address, best first: one address of that family on each
/// interface that is likely to reach other hosts, or that `list` asks for.
pub fn rails<'a>(all: &'a [Interface], first: IpAddr, list: &InterfaceList) -> Vec<&'a Interface> {
    let mut rails = Vec::from_iter(all.iter().find(|interface| interface.address.ip() == first));
    let is_link_local = rails.first().is_some_and(|first| first.kind == Kind::LinkLocal);
    for interface in all.iter().filter(|it| it.address.is_ipv4() == first.is_ipv4()) {
        let is_likely = match interface.kind {
            Kind::Uplink | Kind::Virtual => true,
            Kind::Bridge | Kind::Tunnel => list.is_inclusive(),
            Kind::LinkLocal => is_link_local,
            Kind::Loopback => false,
        };
        let is_new = rails.iter().all(|rail| rail.name() != interface.name());
        rails.extend((is_likely && is_new && list.admits(interface)).then_some(interface));
    }
    rails
}

/// Whether another interface is on the same subnet, so that the routing table does not tell them apart.
pub fn shares_subnet(all: &[Interface], interface: &Interface) -> bool {
    let is_rival = |it: &Interface| it.subnet == interface.subnet && it.name() != interface.name();
    interface.kind != Kind::LinkLocal && all.iter().any(is_rival)
}

/// Whether its sockets should be bound to the interface. Such a socket takes only what arrives there, so
/// that is safe only if no other interface answers ARP for its address.
pub fn is_pinned(all: &[Interface], interface: &Interface) -> bool {
    let ignores_others = |name: &str| {
        let setting = std::fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{name}/arp_ignore"));
        setting.is_ok_and(|value| matches!(value.trim(), "1" | "2"))
    };
    let mut rivals = all.iter().filter(|it| it.subnet == interface.subnet);
    shares_subnet(all, interface)
        && (interface.address.is_ipv6()
            || ignores_others("all")
            || rivals.all(|it| ignores_others(it.name())))
}
