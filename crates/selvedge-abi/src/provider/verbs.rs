//! Where the verbs providers sit.
//!
//! A domain is an RDMA port. An endpoint's address is an IP address, at which peers meet it: the
//! port's own if it has one, and otherwise any that the host has.

use selvedge_discovery::Interface;
use selvedge_ffi::*;
use selvedge_selection::domain_name;
use selvedge_verbs::{Network, Port};

use super::place::{self, Ends, Place};
use super::table::Provider;
use crate::info::{Info, Nic};

fn fabric_name(port: &Port) -> String {
    let subnet = port.gids.iter().min_by_key(|gid| gid.index).map(|gid| gid.value.to_bits() >> 64);
    format!("IB-{:#x}", subnet.unwrap_or(0))
}

fn nic(port: &Port) -> Nic {
    let identifier = |name| port.pci.and_then(|pci| pci.attribute(name));
    let infiniband = port.gids[0].network == Network::InfiniBand;
    Nic {
        name: Some(port.device.clone()),
        device_id: identifier("device"),
        device_version: identifier("revision"),
        vendor_id: identifier("vendor"),
        firmware: Some(port.firmware.clone()),
        pci: port.pci,
        address: Some(port.gids[0].value.to_string()),
        mtu: port.mtu,
        bits_per_second: port.bits_per_second,
        state: FI_LINK_UP,
        network: Some(if infiniband { "InfiniBand" } else { "Ethernet" }.into()),
        ..Nic::default()
    }
}

/// The places of a verbs provider, best first.
pub fn places(
    provider: &Provider,
    hints: &Info,
    ends: &[Ends],
    (ports, interfaces): (&[Port], &[Interface]),
) -> Result<Vec<Place>, String> {
    let unnamed = Info { fabric_name: None, domain_name: None, ..hints.clone() };
    let named: Vec<_> =
        ports.iter().filter(|p| place::is_named(hints, &fabric_name(p), &domain_name(p))).collect();
    if named.is_empty() {
        let present = ports.iter().map(domain_name).collect::<Vec<_>>().join(", ");
        return Err(format!("it has no {}; this host has [{present}]", place::asked_names(hints)));
    }
    let own = |port: &Port| {
        let mut own = interfaces.to_vec();
        own.retain(|interface| port.interfaces.iter().any(|name| name == interface.name()));
        place::networked(provider, &unnamed, ends, &own).ok()
    };
    let mut found: Vec<_> = named.iter().map(|&port| (port, own(port))).collect();
    // An address or an interface that the user chose also chooses the port that it is on.
    let chosen = ends.iter().any(|&(source, _)| source.is_some_and(|s| !s.ip().is_unspecified()))
        || provider.interface_variables.iter().any(|name| std::env::var_os(name).is_some());
    if chosen && found.iter().any(|(_, places)| places.is_some()) {
        found.retain(|(_, places)| places.is_some());
    }
    // Open MPI deals the entries out among a host's ranks, so a lesser network is given only by name.
    let class = |port: &Port| (port.gids[0].network, port.bits_per_second);
    let best = class(found[0].0);
    let mut places = Vec::new();
    for (port, own) in found.into_iter().filter(|(port, _)| class(port) == best) {
        let any = || place::networked(provider, &unnamed, ends, interfaces);
        let first = own.map_or_else(any, Ok)?.swap_remove(0);
        places.push(Place {
            fabric: fabric_name(port),
            domain: domain_name(port),
            nic: nic(port),
            ..first
        });
    }
    place::sort_by_gpu(hints, &mut places);
    Ok(places)
}
