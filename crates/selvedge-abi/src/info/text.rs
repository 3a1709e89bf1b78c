//! The text of an `fi_info` and of each part of it.

use std::fmt::{self, Display, Formatter};

use selvedge_ffi::names::*;
use selvedge_ffi::*;

use super::{Info, address};
use crate::page::{Page, bits, name, protocol};

impl Display for Info {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        out.write_str(&Page::titled("fi_info", |page| whole(page, self)))
    }
}

fn whole(page: &mut Page, info: &Info) {
    page.bits("caps", CAPABILITIES, info.caps);
    page.bits("mode", MODES, info.mode);
    page.field("addr_format", name(ADDRESS_FORMATS, info.addr_format));
    page.field("src_addrlen", info.source.len());
    page.field("dest_addrlen", info.destination.len());
    page.string("src_addr", &address::to_text(info.addr_format, &info.source));
    page.string("dest_addr", &address::to_text(info.addr_format, &info.destination));
    page.pointer("handle", info.handle);
    for part in [transmit, receive, endpoint, domain, fabric] {
        part(page, info);
    }
    match &info.nic {
        Some(adapter) => adapter.print(page),
        None => page.field("nic", "(nil)"),
    }
}

pub fn transmit(page: &mut Page, Info { tx, .. }: &Info) {
    page.section("fi_tx_attr", |page| {
        page.bits("caps", CAPABILITIES, tx.caps);
        page.bits("mode", MODES, tx.mode);
        page.bits("op_flags", OPERATION_FLAGS, tx.op_flags);
        page.bits("msg_order", ORDERS, tx.msg_order);
        numbers!(page, tx, inject_size size iov_limit rma_iov_limit);
        page.hex("tclass", tx.tclass);
    });
}

pub fn receive(page: &mut Page, Info { rx, .. }: &Info) {
    page.section("fi_rx_attr", |page| {
        page.bits("caps", CAPABILITIES, rx.caps);
        page.bits("mode", MODES, rx.mode);
        page.bits("op_flags", OPERATION_FLAGS, rx.op_flags);
        page.bits("msg_order", ORDERS, rx.msg_order);
        numbers!(page, rx, size iov_limit);
    });
}

pub fn endpoint(page: &mut Page, Info { endpoint, .. }: &Info) {
    page.section("fi_ep_attr", |page| {
        page.field("type", name(ENDPOINT_TYPES, endpoint.r#type));
        page.field("protocol", protocol(endpoint.protocol));
        numbers!(page, endpoint, protocol_version max_msg_size msg_prefix_size);
        numbers!(page, endpoint, max_order_raw_size max_order_war_size max_order_waw_size);
        page.field("mem_tag_format", format_args!("{:#018x}", endpoint.mem_tag_format));
        for (label, count) in
            [("tx_ctx_cnt", endpoint.tx_ctx_cnt), ("rx_ctx_cnt", endpoint.rx_ctx_cnt)]
        {
            match count {
                FI_SHARED_CONTEXT => page.field(label, "FI_SHARED_CONTEXT"),
                count => page.field(label, count),
            }
        }
        numbers!(page, endpoint, auth_key_size);
    });
}

pub fn domain(page: &mut Page, Info { domain, domain_name, .. }: &Info) {
    page.section("fi_domain_attr", |page| {
        page.pointer("domain", domain.domain);
        page.string("name", domain_name);
        page.field("threading", name(THREADING_LEVELS, domain.threading));
        page.field("progress", name(PROGRESS_MODELS, domain.data_progress));
        page.field("resource_mgmt", name(RESOURCE_MANAGEMENT, domain.resource_mgmt));
        page.field("av_type", name(AV_TYPES, domain.av_type));
        page.field("mr_mode", format_args!("[ {} ]", bits(REGISTRATION_MODES, domain.mr_mode)));
        numbers!(page, domain, mr_key_size cq_data_size cq_cnt ep_cnt tx_ctx_cnt rx_ctx_cnt);
        numbers!(page, domain, max_ep_tx_ctx max_ep_rx_ctx max_ep_stx_ctx max_ep_srx_ctx);
        numbers!(page, domain, cntr_cnt mr_iov_limit);
        page.bits("caps", CAPABILITIES, domain.caps);
        page.bits("mode", MODES, domain.mode);
        numbers!(page, domain, auth_key_size max_err_data mr_cnt);
        page.hex("tclass", domain.tclass);
        numbers!(page, domain, max_ep_auth_key max_group_id max_cntr_value max_err_cntr_value);
    });
}

pub fn fabric(page: &mut Page, info: &Info) {
    let dotted = |version: u32| format!("{}.{}", version >> 16, version & 0xffff);
    page.section("fi_fabric_attr", |page| {
        page.string("name", &info.fabric_name);
        page.string("prov_name", &info.provider);
        page.field("prov_version", dotted(info.fabric.prov_version));
        page.field("api_version", dotted(info.fabric.api_version));
    });
}
