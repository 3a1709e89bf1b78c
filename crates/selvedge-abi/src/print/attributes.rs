//! The text of the attributes and entries that objects take.

use selvedge_ffi::names::*;
use selvedge_ffi::*;

use crate::page::{Page, name};

pub fn address_vector(attr: &fi_av_attr, shared_name: &Option<String>) -> String {
    Page::titled("fi_av_attr", |page| {
        page.field("type", name(AV_TYPES, attr.r#type));
        numbers!(page, attr, rx_ctx_bits count ep_per_node);
        page.string("name", shared_name);
        page.pointer("map_addr", attr.map_addr);
        page.hex("flags", attr.flags);
    })
}

pub fn queue(attr: &fi_cq_attr) -> String {
    Page::titled("fi_cq_attr", |page| {
        page.field("size", attr.size);
        page.hex("flags", attr.flags);
        page.field("format", name(CQ_FORMATS, attr.format));
        page.field("wait_obj", name(WAIT_OBJECTS, attr.wait_obj));
        page.field("signaling_vector", attr.signaling_vector);
        page.field("wait_cond", name(CQ_CONDITIONS, attr.wait_cond));
    })
}

pub fn counter(attr: &fi_cntr_attr) -> String {
    Page::titled("fi_cntr_attr", |page| {
        page.field("events", name(COUNTED_EVENTS, attr.events));
        page.field("wait_obj", name(WAIT_OBJECTS, attr.wait_obj));
        page.hex("flags", attr.flags);
    })
}

pub fn region(attr: &fi_mr_attr) -> String {
    Page::titled("fi_mr_attr", |page| {
        page.pointer("mr_iov", attr.mr_iov);
        page.field("iov_count", attr.iov_count);
        page.bits("access", CAPABILITIES, attr.access);
        numbers!(page, attr, offset requested_key);
        page.pointer("context", attr.context);
        page.field("auth_key_size", attr.auth_key_size);
        page.field("iface", name(MEMORY_INTERFACES, attr.iface));
    })
}

pub fn failure(entry: &fi_cq_err_entry) -> String {
    Page::titled("fi_cq_err_entry", |page| {
        page.pointer("op_context", entry.op_context);
        page.bits("flags", COMPLETION_FLAGS, entry.flags);
        page.field("len", entry.len);
        page.pointer("buf", entry.buf);
        page.field("data", entry.data);
        page.hex("tag", entry.tag);
        numbers!(page, entry, olen err prov_errno);
        page.pointer("err_data", entry.err_data);
        page.field("err_data_size", entry.err_data_size);
    })
}
