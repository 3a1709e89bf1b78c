//! `fi_tostr`. Scripts parse this text, so it keeps libfabric's field names and layout.

mod attributes;

use std::ffi::c_void;
use std::mem::offset_of;

use selvedge_ffi::names::*;
use selvedge_ffi::*;

use crate::boundary::{prefix, text};
use crate::info::{Info, Nic, text as info};
use crate::page::{Page, bits, log_word, name, protocol};

/// The text for a value of type `kind`, or `None` for a null pointer.
///
/// # Safety
/// `data` is null or points to a value of that type, whose structures have `layout`.
pub unsafe fn any(data: *const c_void, kind: u32, layout: Layout) -> Option<String> {
    if kind == FI_TYPE_VERSION {
        return Some(format!("{}.{}.0", API_VERSION >> 16, API_VERSION & 0xffff));
    }
    if data.is_null() {
        return None;
    }
    // SAFETY: the caller's promise.
    unsafe {
        let word = || data.cast::<u32>().read_unaligned();
        let named = |table| name(table, word()).to_owned();
        let mask = |table| bits(table, data.cast::<u64>().read_unaligned());
        let part = |entry: fi_info, print: fn(&mut Page, &Info)| {
            Page::of(|page| print(page, &Info::read(&entry, layout)))
        };
        let (attr, none) = (data.cast_mut(), fi_info::ZERO);
        Some(match kind {
            FI_TYPE_INFO => Info::read(data.cast(), layout).to_string(),
            FI_TYPE_TX_ATTR => part(fi_info { tx_attr: attr.cast(), ..none }, info::transmit),
            FI_TYPE_RX_ATTR => part(fi_info { rx_attr: attr.cast(), ..none }, info::receive),
            FI_TYPE_EP_ATTR => part(fi_info { ep_attr: attr.cast(), ..none }, info::endpoint),
            FI_TYPE_DOMAIN_ATTR => part(fi_info { domain_attr: attr.cast(), ..none }, info::domain),
            FI_TYPE_FABRIC_ATTR => part(fi_info { fabric_attr: attr.cast(), ..none }, info::fabric),
            FI_TYPE_CAPS => mask(CAPABILITIES),
            FI_TYPE_OP_FLAGS => mask(OPERATION_FLAGS),
            FI_TYPE_MSG_ORDER => mask(ORDERS),
            FI_TYPE_MODE => mask(MODES),
            FI_TYPE_CQ_EVENT_FLAGS => mask(COMPLETION_FLAGS),
            FI_TYPE_MR_MODE => bits(REGISTRATION_MODES, word() as i32),
            FI_TYPE_PROTOCOL => protocol(word()).to_owned(),
            FI_TYPE_EP_TYPE => named(ENDPOINT_TYPES),
            FI_TYPE_ADDR_FORMAT => named(ADDRESS_FORMATS),
            FI_TYPE_THREADING => named(THREADING_LEVELS),
            FI_TYPE_PROGRESS => named(PROGRESS_MODELS),
            FI_TYPE_AV_TYPE => named(AV_TYPES),
            FI_TYPE_ATOMIC_TYPE => named(DATATYPES),
            FI_TYPE_ATOMIC_OP => named(ATOMIC_OPERATIONS),
            FI_TYPE_EQ_EVENT => named(EVENTS),
            FI_TYPE_OP_TYPE => named(DEFERRED_OPERATIONS),
            FI_TYPE_COLLECTIVE_OP => named(COLLECTIVES),
            FI_TYPE_HMEM_IFACE => named(MEMORY_INTERFACES),
            FI_TYPE_CQ_FORMAT => named(CQ_FORMATS),
            FI_TYPE_CQ_WAIT_COND => named(CQ_CONDITIONS),
            FI_TYPE_WAIT_OBJ => named(WAIT_OBJECTS),
            FI_TYPE_LOG_LEVEL => log_word(LOG_LEVELS, word()),
            FI_TYPE_LOG_SUBSYS => log_word(LOG_SUBSYSTEMS, word()),
            FI_TYPE_FID => match (*data.cast::<fid>()).fclass {
                FI_CLASS_NIC => Page::of(|page| Nic::read(&*data.cast()).print(page)),
                class => format!("{} {data:p}", name(CLASSES, class)),
            },
            FI_TYPE_AV_ATTR => {
                let attr = prefix(data.cast::<fi_av_attr>(), usize::MAX);
                attributes::address_vector(&attr, &text(attr.name))
            }
            FI_TYPE_CQ_ATTR => attributes::queue(&prefix(data.cast(), usize::MAX)),
            FI_TYPE_CNTR_ATTR => attributes::counter(&prefix(data.cast(), usize::MAX)),
            FI_TYPE_MR_ATTR => {
                attributes::region(&prefix(data.cast(), offset_of!(fi_mr_attr, hmem_data)))
            }
            FI_TYPE_CQ_ERR_ENTRY => {
                attributes::failure(&prefix(data.cast(), offset_of!(fi_cq_err_entry, src_addr)))
            }
            _ => "Unknown type".to_owned(),
        })
    }
}
