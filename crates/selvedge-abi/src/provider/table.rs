//! The providers. They share one engine, and differ in name, reach and endpoint types.

use selvedge_discovery::InterfaceList;
use selvedge_ffi::*;
use selvedge_selection::{Kind, Selection};

/// What carries a provider's traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// Shared memory on this host, and the best network to the rest.
    Best,
    Shm,
    Tcp,
    Udp,
    /// RDMA, even on one host. Peers meet over TCP, which then carries no frames.
    Verbs,
}

impl Path {
    /// The transports that it may have. UDP has none.
    pub fn selection(self) -> Option<Selection<'static>> {
        let only = match self {
            Self::Best => None,
            Self::Shm => Some(Kind::Shm),
            Self::Tcp => Some(Kind::Tcp),
            Self::Verbs => Some(Kind::Verbs),
            Self::Udp => return None,
        };
        Some(Selection { only, ..Selection::default() })
    }
}

#[derive(Debug)]
pub struct Provider {
    pub name: &'static str,
    pub path: Path,
    /// Each endpoint type with its `protocol`. Mercury checks that these are libfabric's.
    pub endpoints: &'static [(u32, u32)],
    /// Offered only to those who ask for it by name.
    pub is_alias: bool,
    /// The variables that choose its interfaces. The first that is set counts.
    pub interface_variables: &'static [&'static str],
}

/// In the range that libfabric leaves to providers.
const PROTOCOL_SELVEDGE: u32 = 1 << 31 | 0x5e1;

const TCP: Provider = Provider {
    name: "tcp",
    path: Path::Tcp,
    endpoints: &[(FI_EP_RDM, FI_PROTO_XNET), (FI_EP_MSG, FI_PROTO_SOCK_TCP)],
    is_alias: false,
    interface_variables: &["FI_TCP_IFACE"],
};

const VERBS: Provider = Provider {
    name: "verbs;ofi_rxm",
    path: Path::Verbs,
    endpoints: &[(FI_EP_RDM, FI_PROTO_RXM)],
    interface_variables: &["FI_VERBS_IFACE"],
    ..TCP
};

/// Best first.
pub static PROVIDERS: &[Provider] = &[
    Provider {
        name: "selvedge",
        path: Path::Best,
        endpoints: &[(FI_EP_RDM, PROTOCOL_SELVEDGE)],
        interface_variables: InterfaceList::VARIABLES,
        ..TCP
    },
    VERBS,
    Provider { name: "verbs", endpoints: &[(FI_EP_MSG, FI_PROTO_RDMA_CM_IB_RC)], ..VERBS },
    TCP,
    Provider { name: "tcp;ofi_rxm", endpoints: &[(FI_EP_RDM, FI_PROTO_RXM)], ..TCP },
    Provider {
        name: "shm",
        path: Path::Shm,
        endpoints: &[(FI_EP_RDM, FI_PROTO_SHM)],
        is_alias: false,
        interface_variables: &[],
    },
    Provider {
        name: "udp",
        path: Path::Udp,
        endpoints: &[(FI_EP_DGRAM, FI_PROTO_UDP)],
        is_alias: false,
        interface_variables: &["FI_UDP_IFACE"],
    },
    Provider {
        name: "sockets",
        endpoints: &[(FI_EP_RDM, FI_PROTO_SOCK_TCP), (FI_EP_MSG, FI_PROTO_SOCK_TCP)],
        is_alias: true,
        interface_variables: &["FI_SOCKETS_IFACE", "FI_TCP_IFACE"],
        ..TCP
    },
    Provider {
        name: "net",
        is_alias: true,
        interface_variables: &["FI_NET_IFACE", "FI_TCP_IFACE"],
        ..TCP
    },
];

impl Provider {
    pub fn named(name: &str) -> Option<&'static Self> {
        PROVIDERS.iter().find(|provider| provider.name.eq_ignore_ascii_case(name))
    }

    pub fn has(&self, endpoint_type: u32) -> bool {
        self.endpoints.iter().any(|(kind, _)| *kind == endpoint_type)
    }
}
