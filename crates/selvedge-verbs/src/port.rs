//! The host's usable RDMA ports, best first, each with the address that it should use.

use std::cmp::Reverse;
use std::io;
use std::net::{IpAddr, Ipv6Addr};

use selvedge_discovery::PciAddress;
use selvedge_process::settings;

use crate::ffi;
use crate::objects::{Context, Listing, ProtectionDomain};

/// A queue pair's address names its source by an 8-bit index.
const ADDRESSABLE_GIDS: i32 = 256;

/// How a port's packets are addressed. Two ports can talk only if they agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Network {
    /// By local identifier, within a subnet.
    InfiniBand,
    /// RoCE v2 over IPv4.
    RoceV2Ipv4,
    /// RoCE v2 over IPv6.
    RoceV2Ipv6,
    /// RoCE v1, which does not cross routers.
    RoceV1,
}

/// An entry of a port's address table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    /// Its place in the table.
    pub index: u8,
    /// Its 128 bits.
    pub value: Ipv6Addr,
    /// The kind of packet that it stands for.
    pub network: Network,
}

impl Gid {
    /// The IP address that it stands for on RoCE v2.
    pub fn ip(&self) -> Option<IpAddr> {
        matches!(self.network, Network::RoceV2Ipv4 | Network::RoceV2Ipv6)
            .then(|| self.value.to_canonical())
    }

    /// Lower is better: what can be routed comes first.
    fn rank(&self) -> (bool, Network, u8) {
        let link_local = match self.ip() {
            Some(IpAddr::V4(ip)) => ip.is_link_local(),
            _ => self.value.is_unicast_link_local(),
        };
        (link_local || self.network == Network::RoceV1, self.network, self.index)
    }
}

/// An active port of an InfiniBand or RoCE device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// Such as `mlx5_0`.
    pub device: String,
    /// Ports count from 1.
    pub number: u8,
    /// Its addresses, best first. There is at least one.
    pub gids: Vec<Gid>,
    /// The network interfaces that share it, such as `ib0` or `eth2`.
    pub interfaces: Vec<String>,
    /// The active MTU, in bytes.
    pub mtu: usize,
    /// The link's data rate.
    pub bits_per_second: usize,
    /// The class that its packets get, which on RoCE chooses the lossless queue.
    pub traffic_class: u8,
    /// The device's firmware version.
    pub firmware: String,
    /// Where the device is attached, unless it exists only in software.
    pub pci: Option<PciAddress>,
    /// The share of this thread's CPUs that are on the device's NUMA node, out of 100.
    pub nearness: usize,
}

/// Whether the host has any RDMA device. This loads nothing, where [`ports`] takes milliseconds.
pub fn has_devices() -> bool {
    std::fs::read_dir("/dev/infiniband").is_ok_and(|mut nodes| nodes.next().is_some())
}

/// Every usable port, best first. If there is none, the error says why for each device.
pub fn ports() -> io::Result<Vec<Port>> {
    let none = |reason: String| io::Error::new(io::ErrorKind::NotFound, reason);
    if !has_devices() {
        return Err(none(
            "this host has no RDMA device (/dev/infiniband is empty or absent)".into(),
        ));
    }
    ProtectionDomain::prepare()?;
    let listing = Listing::new()?;
    let wanted = settings::text("FI_VERBS_DEVICE_NAME");
    let (mut ports, mut reasons) = (Vec::new(), Vec::new());
    for (name, transport) in listing.names() {
        let opened = match transport {
            _ if wanted.as_ref().is_some_and(|wanted| !name.starts_with(wanted)) => {
                Err("FI_VERBS_DEVICE_NAME names another device".into())
            }
            ffi::TRANSPORT_IB => listing.open(&name).map_err(|error| error.to_string()),
            ffi::TRANSPORT_IWARP => Err("iWARP is not supported".into()),
            _ => Err("it is neither InfiniBand nor RoCE".into()),
        };
        match opened {
            Err(reason) => reasons.push(format!("{name}: {reason}")),
            Ok(context) => {
                for number in 1..=context.limits.phys_port_cnt {
                    match Port::describe(&context, number) {
                        Ok(port) => ports.push(port),
                        Err(reason) => reasons.push(format!("{name} port {number}: {reason}")),
                    }
                }
            }
        }
    }
    reasons.iter().for_each(|reason| log::info!("not using {reason}"));
    rank(&mut ports);
    match (ports.is_empty(), reasons.is_empty()) {
        (false, _) => Ok(ports),
        (true, false) => Err(none(reasons.join("; "))),
        (true, true) => {
            Err(none("libibverbs finds no device: is ibverbs-providers installed?".into()))
        }
    }
}

/// Hosts often have a slow RoCE port for management beside their fabric. Ranks on different sockets
/// must still choose the same network, so nearness only decides among equals.
fn rank(ports: &mut [Port]) {
    ports.sort_by_key(|port| (merit(port), port.device.clone()));
}

/// Lower is better.
fn merit(port: &Port) -> impl Ord + use<> {
    let (unroutable, network, _) = port.gids[0].rank();
    let unconfigured = unroutable && network != Network::InfiniBand;
    let speed = Reverse(port.bits_per_second);
    (port.pci.is_none(), unconfigured, speed, network, Reverse(port.nearness))
}

/// This process's number among its job's ranks on this host, if a launcher has said.
pub(crate) fn local_rank() -> Option<usize> {
    let variables =
        ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "PALS_LOCAL_RANKID", "SLURM_LOCALID"];
    variables.into_iter().find_map(settings::number)
}

/// This rank's port and the next of its equals, if the host has several devices and that has an equal.
pub fn twin_ports() -> Option<[Port; 2]> {
    let nodes = std::fs::read_dir("/dev/infiniband").ok()?.flatten();
    nodes.filter(|node| node.file_name().as_encoded_bytes().starts_with(b"uverbs")).nth(1)?;
    let ports = ports().ok()?;
    let mut dealt = deal(local_rank().unwrap_or(0), &ports).into_iter().cloned();
    Some([dealt.next()?, dealt.next()?])
}

pub(crate) fn port_for(local_rank: usize, ports: &[Port]) -> &Port {
    deal(local_rank, ports)[0]
}

/// The first of `ports` and its equals, starting with this rank's. On InfiniBand those must be in one subnet.
fn deal(local_rank: usize, ports: &[Port]) -> Vec<&Port> {
    let class = |port: &Port| {
        let Gid { network, value, .. } = port.gids[0];
        (merit(port), (network == Network::InfiniBand).then_some(value.to_bits() >> 64))
    };
    let mut equals: Vec<_> = ports.iter().filter(|port| class(port) == class(&ports[0])).collect();
    // By the sum of the rank's digits, since launchers often give one socket every second or fourth rank.
    let base = equals.len().max(2);
    let digits =
        std::iter::successors(Some(local_rank), |rest| (*rest >= base).then_some(rest / base));
    let first = digits.map(|rest| rest % base).sum::<usize>() % equals.len();
    equals.rotate_left(first);
    equals
}

impl Port {
    /// Reads the address table again if an entry has changed, as when an interface was restarted.
    pub(crate) fn check_addresses(&mut self, context: &Context) {
        let unchanged = |gid: &Gid| {
            let entry = context.gid(self.number, gid.index.into());
            entry.is_some_and(|entry| gid_of(&entry, gid.network != Network::InfiniBand) == *gid)
        };
        if !self.gids.iter().all(unchanged)
            && let Ok(now) = Self::describe(context, self.number)
        {
            *self = now;
        }
    }

    fn describe(context: &Context, number: u8) -> Result<Self, String> {
        let attributes = context.port(number).map_err(|error| error.to_string())?;
        if attributes.state != ffi::PORT_ACTIVE {
            return Err("it is not active (is its cable in, and a subnet manager running?)".into());
        }
        let ethernet = attributes.link_layer == ffi::LINK_LAYER_ETHERNET;
        let forced = settings::number::<u8>("FI_VERBS_GID_IDX");
        let table = if ethernet { attributes.gid_tbl_len.min(ADDRESSABLE_GIDS) as u32 } else { 1 };
        let entries = match forced {
            Some(index) => Vec::from_iter(context.gid(number, index.into())),
            None => context.gids(number, table),
        };
        let mut gids: Vec<_> = entries.iter().map(|entry| gid_of(entry, ethernet)).collect();
        gids.sort_by_key(Gid::rank);
        if gids.is_empty() {
            return Err(match forced {
                Some(index) => format!("FI_VERBS_GID_IDX={index} names no address"),
                None => "it has no address".into(),
            });
        }
        let folder = format!("/sys/class/infiniband/{}/device", context.name);
        let mut interfaces: Vec<_> = if ethernet {
            entries.iter().filter_map(|entry| interface_name(entry.ndev_ifindex)).collect()
        } else {
            ipoib_interfaces(&folder, number)
        };
        interfaces.sort();
        interfaces.dedup();
        let bus = std::fs::read_link(&folder).ok();
        Ok(Self {
            device: context.name.clone(),
            number,
            gids,
            interfaces,
            mtu: 128 << attributes.active_mtu.min(ffi::MTU_4096),
            bits_per_second: data_rate(attributes.active_width, attributes.active_speed),
            traffic_class: settings::number("FI_VERBS_TOS")
                .or_else(|| ethernet.then(|| sites_class(&context.name, number))?)
                .unwrap_or(0),
            firmware: ffi::text(&context.limits.fw_ver),
            pci: bus.and_then(|bus| PciAddress::parse(bus.file_name()?.to_str()?)),
            nearness: nearness(&folder).unwrap_or(0),
        })
    }
}

fn gid_of(entry: &ffi::GidEntry, ethernet: bool) -> Gid {
    let bytes: [u8; 16] = zerocopy::transmute!(entry.gid);
    let value = Ipv6Addr::from(bytes);
    let network = match (ethernet, entry.gid_type == ffi::GID_TYPE_ROCE_V2) {
        (false, _) => Network::InfiniBand,
        (true, false) => Network::RoceV1,
        (true, true) if value.to_ipv4_mapped().is_some() => Network::RoceV2Ipv4,
        (true, true) => Network::RoceV2Ipv6,
    };
    Gid { index: entry.gid_index as u8, value, network }
}

/// The class that an administrator has given a port: in NVIDIA's driver, or for the kernel's connection
/// manager.
fn sites_class(device: &str, port: u8) -> Option<u8> {
    let read = |file: String, prefix| {
        std::fs::read_to_string(file).ok()?.lines().next()?.strip_prefix(prefix)?.parse().ok()
    };
    read(format!("/sys/class/infiniband/{device}/tc/{port}/traffic_class"), "Global tclass=")
        .or_else(|| {
            read(format!("/sys/kernel/config/rdma_cm/{device}/ports/{port}/default_roce_tos"), "")
        })
}

fn interface_name(index: u32) -> Option<String> {
    nix::net::if_::if_indextoname(index).ok()?.into_string().ok().filter(|name| !name.is_empty())
}

/// An IP-over-InfiniBand interface says which port it is on, counting from 0.
fn ipoib_interfaces(folder: &str, port: u8) -> Vec<String> {
    let interfaces = std::fs::read_dir(format!("{folder}/net")).into_iter().flatten().flatten();
    let on_port = |interface: &std::fs::DirEntry| {
        let text = std::fs::read_to_string(interface.path().join("dev_port")).unwrap_or_default();
        text.trim().parse() == Ok(port - 1)
    };
    interfaces.filter(on_port).filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// Width and speed are each one bit of a mask.
fn data_rate(width: u8, speed: u8) -> usize {
    let lanes = [1, 4, 8, 12, 2].get(width.trailing_zeros() as usize);
    let megabits = [2_000, 4_000, 8_000, 10_000, 14_000, 25_000, 50_000, 100_000];
    lanes.unwrap_or(&1) * megabits.get(speed.trailing_zeros() as usize).unwrap_or(&0) * 1_000_000
}

fn nearness(folder: &str) -> Option<usize> {
    let list = std::fs::read_to_string(format!("{folder}/local_cpulist")).ok()?;
    let ours = rustix::thread::sched_getaffinity(None).ok()?;
    let near = cpus(&list).filter(|&cpu| cpu < rustix::thread::CpuSet::MAX_CPU && ours.is_set(cpu));
    (near.count() * 100).checked_div(ours.count() as usize)
}

/// Reads a list such as `0-3,8`.
fn cpus(list: &str) -> impl Iterator<Item = usize> {
    let ranges = list.trim().split(',').filter_map(|part| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    });
    ranges.flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gid(index: u8, value: &str, network: Network) -> Gid {
        Gid { index, value: value.parse().unwrap(), network }
    }

    fn port(device: &str, gid: Gid, speed: u8, nearness: usize) -> Port {
        Port {
            device: device.into(),
            number: 1,
            gids: vec![gid],
            interfaces: Vec::new(),
            mtu: 4096,
            bits_per_second: data_rate(2, speed),
            traffic_class: 0,
            firmware: String::new(),
            pci: PciAddress::parse("0000:3b:00.0").filter(|_| device != "software"),
            nearness,
        }
    }

    #[test]
    fn a_routable_version_2_address_comes_first() {
        let mut table = [
            gid(0, "fe80::1", Network::RoceV1),
            gid(1, "fe80::1", Network::RoceV2Ipv6),
            gid(2, "::ffff:192.0.2.1", Network::RoceV1),
            gid(3, "::ffff:169.254.0.1", Network::RoceV2Ipv4),
            gid(4, "2001:db8::1", Network::RoceV2Ipv6),
            gid(5, "::ffff:192.0.2.1", Network::RoceV2Ipv4),
        ];
        table.sort_by_key(Gid::rank);
        assert_eq!(table.map(|gid| gid.index), [5, 4, 3, 1, 0, 2]);
    }

    #[test]
    fn the_nearest_of_the_fastest_ports_wins() {
        let fabric = gid(0, "fe80::2", Network::InfiniBand);
        let roce = gid(3, "::ffff:192.0.2.1", Network::RoceV2Ipv4);
        let mut ports = [
            port("software", roce, 128, 100),
            port("no address", gid(1, "fe80::1", Network::RoceV2Ipv6), 128, 100),
            port("management", roce, 4, 100),
            port("far", fabric, 64, 0),
            port("near", fabric, 64, 100),
        ];
        rank(&mut ports);
        assert_eq!(ports[0].bits_per_second, 200_000_000_000);
        let names = ports.map(|port| port.device);
        assert_eq!(names, ["near", "far", "management", "no address", "software"]);
    }

    #[test]
    fn ranks_share_only_the_ports_that_are_as_good_as_the_best() {
        let on = |subnet| gid(0, subnet, Network::InfiniBand);
        let mut ports = [
            port("a", on("fe80::1"), 64, 100),
            port("another subnet", on("fec0::1"), 64, 100),
            port("b", on("fe80::2"), 64, 100),
            port("far", on("fe80::3"), 64, 0),
            port("slow", on("fe80::4"), 32, 100),
        ];
        rank(&mut ports);
        let dealt =
            |ranks: [usize; 4], ports| ranks.map(|rank| &*port_for(rank, ports).device).concat();
        assert_eq!(dealt([0, 1, 2, 3], &ports[..]), "abba");
        assert_eq!(dealt([0, 2, 4, 6], &ports[..]), "abba");
        assert_eq!(dealt([0, 1, 2, 3], &ports[..1]), "aaaa");
    }

    #[test]
    fn cpu_lists_parse() {
        assert_eq!(cpus("0-2,8\n").collect::<Vec<_>>(), [0, 1, 2, 8]);
        assert_eq!(cpus("\n").count(), 0);
    }
}
