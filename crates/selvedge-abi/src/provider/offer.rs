//! The most that each type of endpoint can do.

use selvedge_ffi::*;

use super::table::{Path, Provider};
use crate::info::Info;

pub const INJECT_SIZE: usize = 4096;
pub const ATOMIC_SIZE: usize = 4096;
pub const IOV_LIMIT: usize = 4;
/// The engine has one more, which collectives use.
pub const MAX_CONTEXTS: usize = 255;
pub const CM_DATA_SIZE: usize = selvedge_transport::connection::MAX_DATA;
pub const MAX_AUTH_KEY: usize = 256;
/// What fits in one IPv4 packet, fragments allowed.
pub const DATAGRAM_SIZE: usize = 65_507;
/// Queues grow as needed, so their sizes are only advice, and any size up to this is granted.
pub const MAX_QUEUE: usize = 1 << 24;
/// For counts of objects that only memory and descriptors limit.
const PLENTY: usize = 1 << 20;

pub const TRANSMIT_CAPS: u64 = FI_MSG
    | FI_RMA
    | FI_TAGGED
    | FI_ATOMIC
    | FI_MULTICAST
    | FI_COLLECTIVE
    | FI_NAMED_RX_CTX
    | FI_HMEM
    | FI_SEND
    | FI_READ
    | FI_WRITE
    | FI_TRIGGER
    | FI_FENCE;
pub const RECEIVE_CAPS: u64 = FI_MSG
    | FI_RMA
    | FI_TAGGED
    | FI_ATOMIC
    | FI_COLLECTIVE
    | FI_HMEM
    | FI_DIRECTED_RECV
    | FI_TAGGED_DIRECTED_RECV
    | FI_EXACT_DIRECTED_RECV
    | FI_RECV
    | FI_REMOTE_READ
    | FI_REMOTE_WRITE
    | FI_SOURCE
    | FI_SOURCE_ERR
    | FI_RMA_EVENT
    | FI_MULTI_RECV
    | FI_TAGGED_MULTI_RECV
    | FI_TRIGGER;
pub const DOMAIN_CAPS: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM | FI_SHARED_AV | FI_AV_USER_ID;

pub const TRANSMIT_DEFAULTS: u64 = FI_COMPLETION
    | FI_INJECT
    | FI_INJECT_COMPLETE
    | FI_TRANSMIT_COMPLETE
    | FI_DELIVERY_COMPLETE
    | FI_MATCH_COMPLETE
    | FI_MULTICAST;
pub const RECEIVE_DEFAULTS: u64 = FI_COMPLETION | FI_MULTI_RECV;

const RELIABLE: u64 = FI_MSG
    | FI_TAGGED
    | FI_RMA
    | FI_ATOMIC
    | FI_SEND
    | FI_RECV
    | FI_READ
    | FI_WRITE
    | FI_REMOTE_READ
    | FI_REMOTE_WRITE
    | FI_MULTI_RECV
    | FI_RMA_EVENT
    | FI_TRIGGER
    | FI_FENCE;
const ADDRESSED: u64 = FI_SOURCE | FI_SOURCE_ERR | FI_SHARED_AV | FI_AV_USER_ID;
const ORDERS: u64 = FI_ORDER_SAS
    | FI_ORDER_RAR
    | FI_ORDER_RAS
    | FI_ORDER_RAW
    | FI_ORDER_WAS
    | FI_ORDER_WAW
    | FI_ORDER_SAW
    | FI_ORDER_RMA_RAR
    | FI_ORDER_RMA_RAW
    | FI_ORDER_RMA_WAW
    | FI_ORDER_ATOMIC_RAR
    | FI_ORDER_ATOMIC_RAW
    | FI_ORDER_ATOMIC_WAR
    | FI_ORDER_ATOMIC_WAW;

/// The orders that keep large writes from overlapping what follows them.
pub const WRITE_ORDERS: u64 =
    FI_ORDER_RAW | FI_ORDER_WAW | FI_ORDER_SAW | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAW;

/// Selvedge's own version, as `prov_version`.
pub fn provider_version() -> u32 {
    let part = |text: &str| text.parse().unwrap_or(0);
    version(part(env!("CARGO_PKG_VERSION_MAJOR")), part(env!("CARGO_PKG_VERSION_MINOR")))
}

/// Everything that `provider` offers on endpoints of type `kind`, with no address yet.
pub fn offer(provider: &Provider, kind: u32, protocol: u32) -> Info {
    let reach = FI_LOCAL_COMM | if provider.path == Path::Shm { 0 } else { FI_REMOTE_COMM };
    let caps = reach
        | match kind {
            FI_EP_DGRAM => FI_MSG | FI_SEND | FI_RECV | FI_MULTICAST | ADDRESSED,
            FI_EP_MSG => RELIABLE,
            _ => {
                RELIABLE
                    | ADDRESSED
                    | FI_DIRECTED_RECV
                    | FI_TAGGED_DIRECTED_RECV
                    | FI_NAMED_RX_CTX
                    | FI_COLLECTIVE
            }
        };
    let is_reliable = kind != FI_EP_DGRAM;
    let if_reliable = |value: usize| if is_reliable { value } else { 0 };
    let msg_order = if is_reliable { ORDERS } else { 0 };
    let contexts = if kind == FI_EP_RDM { MAX_CONTEXTS } else { 1 };
    Info {
        caps,
        tx: fi_tx_attr {
            caps: caps & TRANSMIT_CAPS,
            msg_order,
            inject_size: INJECT_SIZE,
            size: 1024,
            iov_limit: IOV_LIMIT,
            rma_iov_limit: if_reliable(IOV_LIMIT),
            ..Zeroed::ZERO
        },
        rx: fi_rx_attr {
            caps: caps & RECEIVE_CAPS,
            msg_order,
            size: 1024,
            iov_limit: IOV_LIMIT,
            ..Zeroed::ZERO
        },
        endpoint: fi_ep_attr {
            r#type: kind,
            protocol,
            protocol_version: 1,
            max_msg_size: if is_reliable { usize::MAX } else { DATAGRAM_SIZE },
            max_order_raw_size: if_reliable(usize::MAX),
            max_order_war_size: if_reliable(ATOMIC_SIZE),
            max_order_waw_size: if_reliable(usize::MAX),
            mem_tag_format: if is_reliable { 0xaaaa_aaaa_aaaa_aaaa } else { 0 },
            tx_ctx_cnt: 1,
            rx_ctx_cnt: 1,
            ..Zeroed::ZERO
        },
        domain: fi_domain_attr {
            threading: FI_THREAD_SAFE,
            control_progress: FI_PROGRESS_AUTO,
            data_progress: FI_PROGRESS_MANUAL,
            resource_mgmt: FI_RM_ENABLED,
            mr_key_size: 8,
            cq_data_size: if_reliable(8),
            cq_cnt: PLENTY,
            ep_cnt: PLENTY,
            tx_ctx_cnt: MAX_CONTEXTS,
            rx_ctx_cnt: MAX_CONTEXTS,
            max_ep_tx_ctx: contexts,
            max_ep_rx_ctx: contexts,
            max_ep_stx_ctx: if_reliable(PLENTY),
            max_ep_srx_ctx: if_reliable(PLENTY),
            cntr_cnt: PLENTY,
            mr_iov_limit: IOV_LIMIT,
            caps: caps & DOMAIN_CAPS,
            max_err_data: CM_DATA_SIZE,
            mr_cnt: u32::MAX as usize,
            max_cntr_value: u64::MAX,
            max_err_cntr_value: u64::MAX,
            ..Zeroed::ZERO
        },
        fabric: fi_fabric_attr { prov_version: provider_version(), ..Zeroed::ZERO },
        provider: Some(provider.name.to_owned()),
        ..Info::default()
    }
}

/// Adds `FI_HMEM` to a reliable offer if the hints ask for it, which is what loads the GPU's driver.
pub fn with_gpu_memory(mut offer: Info, hints: &Info) -> Result<Info, String> {
    let asked = (hints.caps | hints.tx.caps | hints.rx.caps) & FI_HMEM != 0;
    if asked && offer.endpoint.r#type != FI_EP_DGRAM {
        selvedge_gpu::availability()
            .map_err(|reason| format!("FI_HMEM is asked for, and {reason}"))?;
        // Collectives reduce on the CPU.
        for caps in [&mut offer.caps, &mut offer.tx.caps, &mut offer.rx.caps] {
            *caps = *caps & !FI_COLLECTIVE | FI_HMEM;
        }
    }
    Ok(offer)
}
