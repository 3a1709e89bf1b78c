//! The names of the bits in each kind of mask, and conversions between names and values.

use crate::*;

pub const CAPABILITIES: Names<u64> = names! {
    FI_MSG, FI_RMA, FI_TAGGED, FI_ATOMIC, FI_MULTICAST, FI_COLLECTIVE, FI_READ, FI_WRITE, FI_RECV,
    FI_SEND, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_MULTI_RECV, FI_REMOTE_CQ_DATA, FI_TRIGGER,
    FI_FENCE, FI_AV_USER_ID, FI_PEER, FI_TAGGED_DIRECTED_RECV, FI_TAGGED_MULTI_RECV, FI_HMEM,
    FI_EXACT_DIRECTED_RECV, FI_RMA_PMEM, FI_SOURCE_ERR, FI_LOCAL_COMM, FI_REMOTE_COMM, FI_SHARED_AV,
    FI_RMA_EVENT, FI_SOURCE, FI_NAMED_RX_CTX, FI_DIRECTED_RECV,
};

pub const OPERATION_FLAGS: Names<u64> = names! {
    FI_MULTICAST, FI_MULTI_RECV, FI_REMOTE_CQ_DATA, FI_MORE, FI_PEEK, FI_TRIGGER, FI_FENCE,
    FI_COMPLETION, FI_INJECT, FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE,
    FI_MATCH_COMPLETE, FI_COMMIT_COMPLETE, FI_AFFINITY, FI_CLAIM, FI_DISCARD,
};

pub const COMPLETION_FLAGS: Names<u64> = names! {
    FI_SEND, FI_RECV, FI_RMA, FI_ATOMIC, FI_MSG, FI_TAGGED, FI_MULTICAST, FI_COLLECTIVE, FI_READ,
    FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_REMOTE_CQ_DATA, FI_MULTI_RECV, FI_MORE, FI_CLAIM,
};

pub const MODES: Names<u64> = names! {
    FI_CONTEXT, FI_MSG_PREFIX, FI_ASYNC_IOV, FI_RX_CQ_DATA, FI_LOCAL_MR, FI_CONTEXT2,
};

pub const ORDERS: Names<u64> = names! {
    FI_ORDER_RAR, FI_ORDER_RAW, FI_ORDER_RAS, FI_ORDER_WAR, FI_ORDER_WAW, FI_ORDER_WAS,
    FI_ORDER_SAR, FI_ORDER_SAW, FI_ORDER_SAS, FI_ORDER_DATA, FI_ORDER_RMA_RAR, FI_ORDER_RMA_RAW,
    FI_ORDER_RMA_WAR, FI_ORDER_RMA_WAW, FI_ORDER_ATOMIC_RAR, FI_ORDER_ATOMIC_RAW,
    FI_ORDER_ATOMIC_WAR, FI_ORDER_ATOMIC_WAW,
};

pub const REGISTRATION_MODES: Names<i32> = names! {
    FI_MR_BASIC, FI_MR_SCALABLE, FI_MR_LOCAL, FI_MR_RAW, FI_MR_VIRT_ADDR, FI_MR_ALLOCATED,
    FI_MR_PROV_KEY, FI_MR_MMU_NOTIFY, FI_MR_RMA_EVENT, FI_MR_ENDPOINT, FI_MR_HMEM, FI_MR_COLLECTIVE,
};

/// The name of an enumeration's value.
pub fn name_of<T: PartialEq>(table: Names<T>, value: T) -> Option<&'static str> {
    table.iter().find(|(_, known)| *known == value).map(|(name, _)| *name)
}

/// The value that has this name, in either case.
pub fn value_of<T: Copy>(table: Names<T>, name: &str) -> Option<T> {
    table.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, value)| *value)
}

/// The names of the bits set in `mask`, leaving out bits that have none.
pub fn names_in<T>(table: Names<T>, mask: T) -> Vec<&'static str>
where
    T: Copy + PartialEq + std::ops::BitAnd<Output = T>,
{
    table.iter().filter(|(_, bit)| mask & *bit == *bit).map(|(name, _)| *name).collect()
}
