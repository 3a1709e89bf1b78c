//! What each end tells the other about its queue pair, and the route that follows from the two.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use selvedge_process::settings;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Preferences;
use super::access::Reach;
use super::partitions::{OFFERED, Partitions};
use crate::ffi;
use crate::objects::{Context, Route};
use crate::port::{Gid, Network, Port};

/// Queue pair numbers and packet sequence numbers have 24 bits.
const NUMBER_MASK: u32 = (1 << 24) - 1;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct LaneAddress {
    pub gid: [u8; 16],
    space: U64,
    rights: u8,
    number: U32,
    first_packet: U32,
    largest_message: U32,
    lid: U16,
    partition_keys: [U16; OFFERED],
    network: u8,
    mtu: u8,
    reads_issued: u8,
    reads_served: u8,
    needs_global_route: u8,
}

impl LaneAddress {
    /// What its end lets the other's adapter do.
    pub fn reach(&self) -> Reach {
        Reach { space: self.space.get(), rights: self.rights.into() }
    }

    pub fn offer(&mut self, reach: Reach) {
        (self.space, self.rights) = (reach.space.into(), reach.rights as u8);
    }

    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        let sane = |lane_address: &Self| {
            (ffi::MTU_256..=ffi::MTU_4096).contains(&lane_address.mtu.into())
                && lane_address.number.get().max(lane_address.first_packet.get()) <= NUMBER_MASK
                && lane_address.largest_message.get() >= super::buffers::SLOT as u32
        };
        let lane_address = Self::read_from_bytes(bytes).ok().filter(sane);
        lane_address.ok_or_else(|| {
            io::Error::new(io::ErrorKind::InvalidData, "a malformed verbs lane address")
        })
    }
}

/// Of a port's addresses, the one that the handshake has shown to work, or else the best that speaks
/// the peer's kind of packet.
pub fn choose_gid(port: &Port, local: IpAddr, peer: Option<&LaneAddress>) -> io::Result<Gid> {
    let usable =
        || port.gids.iter().filter(|gid| peer.is_none_or(|p| p.network == gid.network as u8));
    let proven = usable().find(|gid| gid.ip() == Some(local.to_canonical()));
    proven.or_else(|| usable().next()).copied().ok_or_else(|| {
        let Port { device, number, .. } = port;
        io::Error::other(format!(
            "{device} port {number} and the peer are on different kinds of network"
        ))
    })
}

/// Our end of a connection that is not yet made.
pub struct Half {
    pub lane_address: LaneAddress,
    gid: Gid,
    port: u8,
    traffic_class: u8,
    is_hasty: bool,
    partitions: Partitions,
}

impl Half {
    /// The port is asked afresh, because its identifier and MTU can change under a running program.
    pub fn new(context: &Context, port: &Port, gid: Gid, number: u32) -> io::Result<Self> {
        let Port { number: port, traffic_class, .. } = *port;
        let attributes = context.port(port)?;
        if attributes.state != ffi::PORT_ACTIVE {
            let reason = format!("{} port {port} is down", context.name);
            return Err(io::Error::new(io::ErrorKind::NetworkDown, reason));
        }
        let partitions = Partitions::of_port(context, port, attributes.pkey_tbl_len);
        let reads = |limit: i32| limit.clamp(0, 16) as u8;
        let lane_address = LaneAddress {
            gid: gid.value.octets(),
            space: 0.into(),
            rights: 0,
            number: number.into(),
            // Random, so that a stray packet of an earlier connection is not taken for ours.
            first_packet: (u32::from_ne_bytes(selvedge_process::random()?) & NUMBER_MASK).into(),
            largest_message: attributes.max_msg_sz.into(),
            lid: attributes.lid.into(),
            partition_keys: partitions.keys.map(U16::new),
            network: gid.network as u8,
            mtu: attributes.active_mtu.min(ffi::MTU_4096) as u8,
            reads_issued: reads(context.limits.max_qp_init_rd_atom),
            reads_served: reads(context.limits.max_qp_rd_atom),
            needs_global_route: attributes.flags & ffi::QPF_GRH_REQUIRED,
        };
        Ok(Self { lane_address, gid, port, traffic_class, is_hasty: false, partitions })
    }

    pub fn prefer(&mut self, preferences: Preferences) {
        self.traffic_class = preferences.traffic_class.unwrap_or(self.traffic_class);
        self.is_hasty = preferences.has_spare;
    }

    /// How long its queue pair retries a request that is not answered.
    pub fn patience(&self) -> Duration {
        Route::patience(self.is_hasty)
    }

    /// The longest request that both ports take.
    pub fn largest_message(&self, peer: &LaneAddress) -> u32 {
        self.lane_address.largest_message.get().min(peer.largest_message.get()).min(1 << 30)
    }

    pub fn route(&self, peer: &LaneAddress) -> io::Result<Route> {
        let ours = &self.lane_address;
        if peer.network != ours.network {
            return Err(io::Error::other("the peer answered for another kind of RDMA network"));
        }
        let mut path =
            ffi::Path { port_num: self.port, dlid: peer.lid.get(), ..Default::default() };
        path.sl = settings::number::<u8>("SELVEDGE_VERBS_SERVICE_LEVEL").unwrap_or(0).min(15);
        // Within one InfiniBand subnet the local identifier is enough, and saves 40 bytes a packet.
        let local = self.gid.network == Network::InfiniBand
            && ours.gid[..8] == peer.gid[..8]
            && ours.needs_global_route | peer.needs_global_route == 0;
        if !local {
            path.is_global = 1;
            path.grh = ffi::GlobalRoute {
                dgid: zerocopy::transmute!(peer.gid),
                flow_label: 0,
                sgid_index: self.gid.index,
                hop_limit: 64,
                traffic_class: self.traffic_class,
            };
        }
        Ok(Route {
            is_hasty: self.is_hasty,
            path,
            partition: self.partitions.choose(peer.partition_keys.map(U16::get))?,
            mtu: ours.mtu.min(peer.mtu).into(),
            peer_number: peer.number.get(),
            first_sent: ours.first_packet.get(),
            first_received: peer.first_packet.get(),
            reads_issued: ours.reads_issued.min(peer.reads_served),
            reads_served: ours.reads_served.min(peer.reads_issued),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn half(value: &str, network: Network, mtu: u8) -> Half {
        let gid = Gid { index: 3, value: value.parse().unwrap(), network };
        let partitions = Partitions::of_table([0xffff].into_iter(), None);
        let lane_address = LaneAddress {
            gid: gid.value.octets(),
            space: 0.into(),
            rights: 0,
            number: 17.into(),
            first_packet: 5.into(),
            largest_message: (1 << 31).into(),
            lid: 9.into(),
            partition_keys: partitions.keys.map(U16::new),
            network: network as u8,
            mtu,
            reads_issued: 16,
            reads_served: mtu,
            needs_global_route: 0,
        };
        Half { lane_address, gid, port: 2, traffic_class: 0, is_hasty: false, partitions }
    }

    #[test]
    fn infiniband_goes_by_local_identifier_only_within_a_subnet() {
        let ours = half("fe80::1", Network::InfiniBand, 5);
        let mut peer = half("fe80::2", Network::InfiniBand, 4).lane_address;
        let route = ours.route(&peer).unwrap();
        assert_eq!((route.path.is_global, route.path.dlid, route.path.port_num), (0, 9, 2));
        assert_eq!((route.mtu, route.reads_issued, route.reads_served), (4, 4, 5));
        peer.needs_global_route = 1;
        assert_eq!(ours.route(&peer).unwrap().path.is_global, 1);
        let far = half("fec0::2", Network::InfiniBand, 5).lane_address;
        assert_eq!(ours.route(&far).unwrap().path.is_global, 1);
    }

    #[test]
    fn roce_always_has_a_global_route_and_never_meets_infiniband() {
        let ours = half("::ffff:192.0.2.1", Network::RoceV2Ipv4, 3);
        let peer = half("::ffff:192.0.2.2", Network::RoceV2Ipv4, 3).lane_address;
        let path = ours.route(&peer).unwrap().path;
        assert_eq!((path.is_global, path.grh.sgid_index), (1, 3));
        assert_eq!(path.grh.dgid.as_bytes(), peer.gid);
        assert!(ours.route(&half("fe80::2", Network::InfiniBand, 5).lane_address).is_err());
    }

    #[test]
    fn malformed_lane_addresses_are_refused() {
        let good = half("fe80::1", Network::InfiniBand, 5).lane_address;
        assert!(LaneAddress::decode(good.as_bytes()).is_ok());
        assert!(LaneAddress::decode(&good.as_bytes()[1..]).is_err());
        let (huge, tiny) = ((1 << 24).into(), 64.into());
        for bad in [
            LaneAddress { mtu: 0, ..good },
            LaneAddress { number: huge, ..good },
            LaneAddress { largest_message: tiny, ..good },
        ] {
            assert!(LaneAddress::decode(bad.as_bytes()).is_err());
        }
    }
}
