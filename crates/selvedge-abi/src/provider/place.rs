//! Where an endpoint would sit: its addresses, and the interface that names its fabric and domain.

use std::net::SocketAddr;

use selvedge_discovery::{
    Distance, Interface, InterfaceList, Kind, is_selected, rails, resolve, sockaddr, source_for,
};
use selvedge_ffi::*;
use selvedge_process::settings;

use super::query::Query;
use super::table::{Path, Provider};
use crate::info::{Info, Nic, address};
use crate::page;

#[derive(Clone, Debug)]
pub struct Place {
    pub(super) format: u32,
    pub(super) source: Vec<u8>,
    pub(super) destination: Vec<u8>,
    pub(super) fabric: String,
    pub(super) domain: String,
    pub(super) nic: Nic,
}

impl Place {
    pub fn apply(self, info: Info) -> Info {
        Info {
            addr_format: self.format,
            source: self.source,
            destination: self.destination,
            fabric_name: Some(self.fabric),
            domain_name: Some(self.domain),
            nic: Some(self.nic),
            ..info
        }
    }
}

fn wrong_format(hints: &Info) -> String {
    let asked = page::name(ADDRESS_FORMATS, hints.addr_format);
    format!("addr_format asks for {asked}, which it lacks")
}

pub(super) fn is_named(hints: &Info, fabric: &str, domain: &str) -> bool {
    hints.fabric_name.as_ref().is_none_or(|name| name.eq_ignore_ascii_case(fabric))
        && hints.domain_name.as_ref().is_none_or(|name| name.eq_ignore_ascii_case(domain))
}

pub(super) fn asked_names(hints: &Info) -> String {
    let fabric = hints.fabric_name.iter().map(|name| format!("fabric {name}"));
    let domain = hints.domain_name.iter().map(|name| format!("domain {name}"));
    fabric.chain(domain).collect::<Vec<_>>().join(" with ")
}

/// The name that fi_shm(7) makes of a node and a service. Only `fi_shm://` is not yet unique.
pub fn local_name(node: Option<&str>, service: Option<&str>) -> String {
    match (node, service) {
        (Some(node), _) if node.contains("://") => node.to_owned(),
        (Some(node), Some(service)) => format!("fi_ns://{node}:{service}"),
        (None, Some(service)) => format!("fi_ns://{service}"),
        (Some(node), None) => format!("fi_shm://{node}"),
        (None, None) => format!("fi_shm://{:07}", std::process::id()),
    }
}

/// The one place of shared memory.
pub fn local(query: &Query) -> Result<Vec<Place>, String> {
    let hints = &query.hints;
    if !matches!(hints.addr_format, FI_FORMAT_UNSPEC | FI_ADDR_STR) {
        return Err(wrong_format(hints));
    }
    if !is_named(hints, "shm", "shm") {
        return Err(format!("it has no {}", asked_names(hints)));
    }
    let (mut source, mut destination) = (hints.source.clone(), hints.destination.clone());
    if query.has_name() {
        let name =
            address::terminated(&local_name(query.node.as_deref(), query.service.as_deref()));
        *(if query.flags & FI_SOURCE != 0 { &mut source } else { &mut destination }) = name;
    }
    if source.is_empty() {
        source = address::terminated(&local_name(None, None));
    }
    let nic = Nic { name: Some("shm".into()), state: FI_LINK_UP, ..Nic::default() };
    let (fabric, domain) = ("shm".into(), "shm".into());
    Ok(vec![Place { format: FI_ADDR_STR, source, destination, fabric, domain, nic }])
}

/// A local and a remote address, as far as the query names them.
pub type Ends = (Option<SocketAddr>, Option<SocketAddr>);

/// The IP addresses that the query names. A name may resolve to several.
pub fn ends(query: &Query) -> Result<Vec<Ends>, String> {
    let (hints, format) = (&query.hints, query.hints.addr_format);
    let known = [
        FI_FORMAT_UNSPEC,
        FI_SOCKADDR,
        FI_SOCKADDR_IN,
        FI_SOCKADDR_IN6,
        FI_SOCKADDR_IP,
        FI_ADDR_STR,
    ];
    if !known.contains(&format) {
        return Err(wrong_format(hints));
    }
    let hinted = |what: &str, bytes: &[u8]| match address::decode_socket(format, bytes) {
        None if !bytes.is_empty() => Err(format!("{what} is not an IP address")),
        address => Ok(address),
    };
    let names_source = query.flags & FI_SOURCE != 0;
    let mut all = Vec::new();
    if query.has_name() {
        let other = if names_source {
            hinted("dest_addr", &hints.destination)?
        } else {
            hinted("src_addr", &hints.source)?
        };
        let numeric = query.flags & FI_NUMERICHOST != 0;
        for named in
            addresses_of(query.node.as_deref(), query.service.as_deref(), numeric, names_source)?
        {
            all.push(if names_source { (Some(named), other) } else { (other, Some(named)) });
        }
    } else {
        all.push((hinted("src_addr", &hints.source)?, hinted("dest_addr", &hints.destination)?));
    }
    all.retain(|&(source, destination)| {
        source.into_iter().chain(destination).all(|end| address::fits(format, end))
            && source.zip(destination).is_none_or(|(a, b)| a.is_ipv4() == b.is_ipv4())
    });
    if all.is_empty() {
        return Err("the addresses and addr_format do not agree on IPv4 or IPv6".into());
    }
    Ok(all)
}

/// The addresses of a node and a service. Without a node: any address here, or loopback for a peer.
pub fn addresses_of(
    node: Option<&str>,
    service: Option<&str>,
    numeric: bool,
    is_source: bool,
) -> Result<Vec<SocketAddr>, String> {
    let resolved = |node| resolve(node, service, numeric).map_err(|error| error.to_string());
    match node {
        Some(text) if text.contains("://") => address::socket_from_text(text)
            .map(|one| vec![one])
            .ok_or(format!("{text} is not an IP address")),
        None if !is_source => Ok([resolved(Some("127.0.0.1"))?, resolved(Some("::1"))?].concat()),
        node => resolved(node),
    }
}

/// The places of an IP provider, best first.
pub fn networked(
    provider: &Provider,
    hints: &Info,
    ends: &[Ends],
    interfaces: &[Interface],
) -> Result<Vec<Place>, String> {
    let list =
        provider.interface_variables.iter().find_map(|name| Some((name, settings::text(name)?)));
    let is_listed =
        |interface: &Interface| list.as_ref().is_none_or(|(_, list)| is_selected(interface, list));
    let has_name = |interface: &Interface| is_named(hints, &interface.network(), interface.name());
    let is_steered = list.is_some() || hints.fabric_name.is_some() || hints.domain_name.is_some();
    let mut places = Vec::new();
    for &(source, destination) in ends {
        let mut add = |interface: &Interface, source: SocketAddr| {
            let format = match hints.addr_format {
                FI_FORMAT_UNSPEC => address::format_of(source),
                format => format,
            };
            places.push(Place {
                format,
                source: address::encode_socket(format, source),
                destination: destination
                    .map(|d| address::encode_socket(format, d))
                    .unwrap_or_default(),
                fabric: interface.network(),
                domain: interface.name().to_owned(),
                nic: Nic::from(&interface.adapter),
            });
        };
        // An address that the program gives outranks the variables.
        if let Some(source) = source.filter(|source| !source.ip().is_unspecified()) {
            owner(interfaces, source)
                .filter(|i| has_name(i))
                .inspect(|interface| add(interface, source));
            continue;
        }
        let mut usable: Vec<&Interface> = interfaces
            .iter()
            .filter(|interface| is_listed(interface) && has_name(interface))
            .filter(|interface| address::fits(hints.addr_format, interface.address))
            .filter(|interface| {
                source
                    .or(destination)
                    .is_none_or(|end| end.is_ipv4() == interface.address.is_ipv4())
            })
            .collect();
        if let Some(destination) = destination {
            let route = source_for(destination).ok().map(|route| route.ip());
            usable.sort_by_key(|interface| Some(interface.address.ip()) != route);
            usable.truncate(usize::from(route.is_some() || is_steered));
        } else if !is_steered {
            if let Some((any, best)) = source.zip(usable.first()) {
                add(best, any);
                continue;
            }
            keep_the_likeliest(&mut usable, provider, hints);
        }
        for interface in usable {
            let mut address = interface.address;
            address.set_port(source.map_or(0, |source| source.port()));
            add(interface, address);
        }
    }
    if !places.is_empty() {
        return Ok(places);
    }
    let mut wishes = vec![asked_names(hints)];
    wishes.extend(list.map(|(name, list)| format!("{name}={list}")));
    wishes.extend(ends[0].0.map(|source| format!("source {}", source.ip())));
    wishes.extend(ends[0].1.map(|destination| format!("destination {}", destination.ip())));
    wishes.extend(
        (hints.addr_format != 0).then(|| page::name(ADDRESS_FORMATS, hints.addr_format).into()),
    );
    wishes.retain(|wish| !wish.is_empty());
    let present = interfaces
        .iter()
        .map(|interface| format!("{} {}", interface.name(), interface.address.ip()));
    Err(format!(
        "no interface fits [{}]; this host has [{}]",
        wishes.join(", "),
        present.collect::<Vec<_>>().join(", ")
    ))
}

/// Has `selvedge`'s places use every rail, unless the program has named an interface or an address.
pub fn open_rails(places: &mut [Place], hints: &Info, ends: &[Ends], interfaces: &[Interface]) {
    let is_given = |(source, _): &Ends| source.is_some_and(|it| !it.ip().is_unspecified());
    let is_named = hints.fabric_name.is_some() || hints.domain_name.is_some();
    // Programs ask again with an entry that they were given.
    if (is_named || ends.iter().any(is_given)) && !sockaddr::is_default(&hints.source) {
        return;
    }
    let list = InterfaceList::from_settings(InterfaceList::VARIABLES);
    for place in places {
        let source = sockaddr::decode(&place.source).filter(|source| !source.ip().is_loopback());
        if source.is_some_and(|source| rails(interfaces, source.ip(), &list).len() > 1) {
            sockaddr::mark_as_default(&mut place.source);
        }
    }
}

/// The interface that has this address. All of loopback's subnet is local.
fn owner(interfaces: &[Interface], address: SocketAddr) -> Option<&Interface> {
    let exact = interfaces.iter().find(|interface| interface.address.ip() == address.ip());
    exact.or_else(|| {
        interfaces.iter().find(|i| i.kind == Kind::Loopback && i.contains(address.ip()))
    })
}

/// Open MPI deals a provider's entries out among the ranks of a host, so an entry that cannot reach
/// other hosts would strand a rank. Those that are left out can still be had by name.
fn keep_the_likeliest(usable: &mut Vec<&Interface>, provider: &Provider, hints: &Info) {
    if provider.path == Path::Best {
        usable.truncate(1);
    } else if hints.caps & FI_REMOTE_COMM != 0 {
        let best = usable.first().map(|interface| interface.kind);
        usable.retain(|interface| Some(interface.kind) == best);
    }
}

/// For GPU memory, puts first the adapters that are nearest to the program's GPU. Equals keep their order.
pub fn sort_by_gpu(hints: &Info, places: &mut [Place]) {
    if let Some(gpu) =
        (hints.caps & FI_HMEM != 0 && places.len() > 1).then(selvedge_gpu::location).flatten()
    {
        let distance = |place: &Place| place.nic.pci?.distance_to(gpu);
        places.sort_by_cached_key(|place| distance(place).unwrap_or(Distance::Socket));
    }
}
