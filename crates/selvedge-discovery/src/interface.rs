//! The host's IP addresses, best first.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ipnet::IpNet;
use nix::ifaddrs::{InterfaceAddress, InterfaceAddressIterator, getifaddrs};
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use selvedge_process::settings::List;

use crate::Adapter;

/// How likely an address is to reach the other hosts of a cluster. Earlier is likelier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// An adapter, a bond or VLAN over one, or whatever carries the default route.
    Uplink,
    /// A veth, or another device that exists only in software.
    Virtual,
    /// Most lead only to the host's own containers, and have the same address on every host.
    Bridge,
    Tunnel,
    LinkLocal,
    Loopback,
}

/// One address of a network interface that is up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// The address, with port 0.
    pub address: SocketAddr,
    pub subnet: IpNet,
    pub kind: Kind,
    pub has_default_route: bool,
    pub adapter: Adapter,
}

impl Interface {
    /// The interface's name, such as `eth0`.
    pub fn name(&self) -> &str {
        &self.adapter.name
    }

    /// The subnet, such as `192.0.2.0/24`.
    pub fn network(&self) -> String {
        self.subnet.to_string()
    }

    /// Whether `address` lies in this interface's subnet.
    pub fn contains(&self, address: IpAddr) -> bool {
        self.subnet.contains(&address)
    }

    /// Its speed, or 0 if that is not known. A veth or a bridge reports a made-up one.
    pub fn bits_per_second(&self) -> usize {
        if is_hardware(&self.adapter) { self.adapter.bits_per_second } else { 0 }
    }

    fn matches(&self, pattern: &str) -> bool {
        if let Some(start) = pattern.strip_suffix('*') {
            return self.name().to_lowercase().starts_with(start);
        }
        match pattern.parse().or_else(|_| pattern.parse::<IpAddr>().map(IpNet::from)) {
            Ok(subnet) => subnet.contains(&self.address.ip()),
            Err(_) => self.name().to_lowercase() == pattern,
        }
    }
}

/// Whether a list such as `FI_TCP_IFACE` admits `interface`.
///
/// It is a [`List`] of names (`ib0`, `eth*`), addresses or subnets.
pub fn is_selected(interface: &Interface, list: &str) -> bool {
    List::new(list).admits_by(|pattern| interface.matches(pattern))
}

/// Every address of every interface that is up and has a carrier, best first.
pub fn interfaces() -> io::Result<Vec<Interface>> {
    let default_routes = default_routes();
    let mut adapters = HashMap::new();
    let mut found = Vec::new();
    for entry in list_addresses()? {
        let Some((address, subnet)) = live_address(&entry) else { continue };
        let InterfaceAddress { interface_name: name, flags, .. } = entry;
        let adapter = adapters.entry(name.clone()).or_insert_with(|| Adapter::query(&name)).clone();
        let has_default_route = default_routes.contains(&name);
        let kind = classify(&adapter, flags, address.ip(), has_default_route);
        found.push(Interface { address, subnet, kind, has_default_route, adapter });
    }
    sort(&mut found);
    Ok(found)
}

/// The kernel can refuse for a moment, when many ranks ask at once.
fn list_addresses() -> nix::Result<InterfaceAddressIterator> {
    use nix::errno::Errno::{EAGAIN, EBUSY, ECONNREFUSED, EINTR, ENOBUFS};
    for pause in (0..8).map(|doublings| Duration::from_millis(1 << doublings)) {
        match getifaddrs() {
            Err(EAGAIN | EBUSY | ECONNREFUSED | EINTR | ENOBUFS) => std::thread::sleep(pause),
            outcome => return outcome,
        }
    }
    getifaddrs()
}

fn sort(interfaces: &mut [Interface]) {
    interfaces.sort_by_key(|interface| {
        let speed = interface.bits_per_second();
        (interface.kind, interface.address.is_ipv6(), Reverse(speed), !interface.has_default_route)
    });
}

fn is_hardware(adapter: &Adapter) -> bool {
    match adapter.driver.as_str() {
        "bonding" | "team" | "802.1Q VLAN Support" => true,
        "tun" => false,
        _ => !adapter.bus.is_empty(),
    }
}

fn classify(adapter: &Adapter, flags: InterfaceFlags, address: IpAddr, is_default: bool) -> Kind {
    let is_link_local = match address {
        IpAddr::V4(v4) => v4.is_link_local(),
        IpAddr::V6(v6) => v6.is_unicast_link_local(),
    };
    match adapter.driver.as_str() {
        _ if flags.contains(InterfaceFlags::IFF_LOOPBACK) => Kind::Loopback,
        _ if is_link_local => Kind::LinkLocal,
        _ if flags.contains(InterfaceFlags::IFF_POINTOPOINT) => Kind::Tunnel,
        "tun" | "wireguard" | "vxlan" | "geneve" | "dummy" => Kind::Tunnel,
        _ if is_default || is_hardware(adapter) => Kind::Uplink,
        "bridge" => Kind::Bridge,
        _ => Kind::Virtual,
    }
}

/// The entry's IP address and subnet, if it has them and its interface is up and has a carrier.
fn live_address(entry: &InterfaceAddress) -> Option<(SocketAddr, IpNet)> {
    let ip = |address: SockaddrStorage| {
        let v4 = address.as_sockaddr_in().map(|&v4| SocketAddr::V4(v4.into()));
        v4.or_else(|| address.as_sockaddr_in6().map(|&v6| SocketAddr::V6(v6.into())))
    };
    entry.flags.contains(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING).then_some(())?;
    let (address, mask) = (ip(entry.address?)?, ip(entry.netmask?)?);
    Some((address, IpNet::with_netmask(address.ip(), mask.ip()).ok()?.trunc()))
}

/// The names of the interfaces that carry a default route.
fn default_routes() -> Vec<String> {
    let mut names = Vec::new();
    for (file, name, prefix) in [("route", 0, 7), ("ipv6_route", 9, 1)] {
        let table = std::fs::read_to_string(format!("/proc/thread-self/net/{file}"));
        for line in table.unwrap_or_default().lines() {
            let columns: Vec<&str> = line.split_whitespace().collect();
            if columns.get(prefix).is_some_and(|mask| mask.bytes().all(|digit| digit == b'0')) {
                names.extend(columns.get(name).map(|name| name.to_string()));
            }
        }
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::InterfaceList;

    fn interface(
        name: &str,
        driver: &str,
        gigabits: usize,
        address: &str,
        default: bool,
    ) -> Interface {
        let bus = if driver.starts_with("mlx") { "0000:3b:00.0" } else { "" };
        let adapter = Adapter {
            name: name.into(),
            driver: driver.into(),
            bus: bus.into(),
            bits_per_second: gigabits * 1_000_000_000,
            ..Adapter::default()
        };
        let address = SocketAddr::new(address.parse().unwrap(), 0);
        let flags =
            if name == "lo" { InterfaceFlags::IFF_LOOPBACK } else { InterfaceFlags::empty() };
        let subnet = IpNet::new(address.ip(), 24).unwrap().trunc();
        let kind = classify(&adapter, flags, address.ip(), default);
        Interface { address, subnet, kind, has_default_route: default, adapter }
    }

    fn order(mut interfaces: Vec<Interface>) -> String {
        sort(&mut interfaces);
        interfaces.iter().map(Interface::name).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn adapters_come_before_software_devices_and_faster_ones_first() {
        let host = vec![
            interface("lo", "", 0, "127.0.0.1", false),
            interface("veth1", "veth", 10, "fe80::1", false),
            interface("wg0", "wireguard", 0, "10.9.0.1", true),
            interface("docker0", "bridge", 10, "172.17.0.1", false),
            interface("eth0", "mlx4", 1, "192.0.2.1", true),
            interface("ib0", "mlx5", 100, "10.1.0.1", false),
        ];
        assert_eq!(order(host), "ib0 eth0 docker0 wg0 veth1 lo");
    }

    #[test]
    fn a_container_prefers_its_default_route() {
        let container = vec![
            interface("docker0", "bridge", 10, "172.17.0.1", false),
            interface("eth0", "veth", 10, "192.0.2.1", true),
        ];
        assert_eq!(order(container), "eth0 docker0");
    }

    #[test]
    fn a_bridge_is_neither_first_nor_a_rail_unless_it_is_listed() {
        let mut host = vec![
            interface("docker0", "bridge", 10, "172.17.0.1", false),
            interface("eth0", "veth", 10, "192.0.2.1", false),
            interface("eth0", "veth", 10, "192.0.2.9", false),
            interface("eth1", "veth", 10, "198.51.100.1", false),
            interface("eth2", "veth", 10, "2001:db8::1", false),
            interface("wg0", "wireguard", 0, "10.9.0.1", false),
        ];
        sort(&mut host);
        let rails = |list: Option<&str>| {
            let found =
                crate::rails(&host, host[0].address.ip(), &InterfaceList(list.map(Into::into)));
            found.iter().map(|rail| rail.name()).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(rails(None), "eth0 eth1");
        assert_eq!(rails(Some("^eth1")), "eth0");
        assert_eq!(rails(Some("eth0,docker0")), "eth0 docker0");
    }

    #[test]
    fn lists_select_by_name_prefix_address_and_subnet() {
        let eth = interface("eth1", "mlx5", 1, "192.0.2.9", false);
        assert_eq!(eth.network(), "192.0.2.0/24");
        for list in ["eth1", "ib0, eth*", "ETH1,", "192.0.2.9", "192.0.0.0/16", "^lo,docker0"] {
            assert!(is_selected(&eth, list), "{list}");
        }
        for list in ["eth", "eth10", "192.0.2.8", "10.0.0.0/8", "::/0", "^eth*", " ^ Eth*, "] {
            assert!(!is_selected(&eth, list), "{list}");
        }
    }

    #[test]
    fn this_host_has_loopback() {
        let found = interfaces().unwrap();
        let loopback = found.iter().find(|interface| interface.kind == Kind::Loopback).unwrap();
        assert_eq!(loopback.network(), "127.0.0.0/8");
    }
}
