//! Holds hints against an offer, as fi_getinfo(3) says: refuse what is asked and missing, and cut
//! the offer down to what was asked.

use selvedge_ffi::names::{self, names_in};
use selvedge_ffi::*;

use super::offer::*;
use super::table::{Path, Provider};
use crate::info::Info;
use crate::page;

/// The error is the reason, in words.
type Verdict = Result<(), String>;

const OPERATIONS: u64 = FI_MSG | FI_RMA | FI_TAGGED | FI_ATOMIC | FI_MULTICAST | FI_COLLECTIVE;
const MESSAGE_ROLES: u64 = FI_SEND | FI_RECV;
const MEMORY_ROLES: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
/// These change how a program must behave, so it gets them only by asking.
const ONLY_ON_REQUEST: u64 = FI_SOURCE_ERR | FI_AV_USER_ID | FI_HMEM | FI_TAGGED_DIRECTED_RECV;
/// Secondary capabilities that cost nothing.
const FREE: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM | FI_MULTI_RECV | FI_FENCE;

fn within(what: &str, table: Names<u64>, asked: u64, offered: u64) -> Verdict {
    let missing = asked & !offered;
    if missing == 0 {
        return Ok(());
    }
    let unnamed = table.iter().fold(missing, |rest, (_, bit)| rest & !bit);
    let mut names: Vec<String> = names_in(table, missing).into_iter().map(Into::into).collect();
    names.extend((unnamed != 0).then(|| format!("{unnamed:#x}")));
    Err(format!("{what} asks for {}, which it lacks", names.join(", ")))
}

fn at_most(what: &str, asked: usize, limit: usize) -> Verdict {
    if asked <= limit {
        Ok(())
    } else {
        Err(format!("{what} asks for {asked}, and its limit is {limit}"))
    }
}

/// Takes the asked value of an enumeration, of which every known value is supported.
fn adopt(what: &str, table: Names<u32>, asked: u32, value: &mut u32) -> Verdict {
    names::name_of(table, asked).ok_or_else(|| format!("{what} has the unknown value {asked}"))?;
    if asked != 0 {
        *value = asked;
    }
    Ok(())
}

macro_rules! limits {
    ($what:literal, $asked:expr, $offered:expr, $($field:ident)*) => {
        $(at_most(concat!($what, ".", stringify!($field)), $asked.$field as usize, $offered.$field as usize)?;)*
    };
}

/// The entry that `offer` becomes for a program with these hints and this API version.
pub fn negotiate(mut offer: Info, hints: &Info, api_version: u32) -> Result<Info, String> {
    capabilities(&mut offer, hints)?;
    transmit(&mut offer.tx, &hints.tx)?;
    receive(&mut offer.rx, &hints.rx)?;
    if hints.caps != 0 && !orders_writes_unasked(&offer, hints) {
        let unasked = WRITE_ORDERS & !(hints.tx.msg_order | hints.rx.msg_order);
        offer.tx.msg_order &= !unasked;
        offer.rx.msg_order &= !unasked;
    }
    endpoint(&mut offer, hints)?;
    domain(&mut offer, hints)?;
    offer.domain.mr_mode = registration_mode(hints.domain.mr_mode, offer.caps, api_version)?;
    if offer.domain.mr_mode & FI_MR_PROV_KEY != 0 && pins_regions(&offer) {
        offer.domain.mr_mode |= hints.domain.mr_mode & FI_MR_ALLOCATED;
    }
    offer.fabric.api_version = api_version;
    offer.fabric.fabric = hints.fabric.fabric;
    offer.handle = hints.handle;
    Ok(offer)
}

/// Ordering writes costs speed, so a program that says what it wants gets only that. But where
/// libfabric's provider of the same name orders them unasked, programs may rely on it unawares.
fn orders_writes_unasked(offer: &Info, hints: &Info) -> bool {
    match offer.provider.as_deref().and_then(Provider::named).map(|own| own.path) {
        Some(Path::Tcp | Path::Verbs) => true,
        Some(Path::Shm) => hints.domain.mr_mode & FI_MR_VIRT_ADDR == 0,
        Some(Path::Best | Path::Udp) | None => false,
    }
}

/// Whether an adapter could serve its regions, if the program kept their pages in place.
fn pins_regions(offer: &Info) -> bool {
    let provider = offer.provider.as_deref().and_then(Provider::named);
    provider.and_then(|own| own.path.selection()).is_some_and(|it| it.may_be_one_sided())
}

/// What a request for `asked` is given out of `offered`.
fn granted(asked: u64, offered: u64) -> u64 {
    let mut caps = asked | FREE;
    if asked & OPERATIONS == 0 {
        caps |= if asked == 0 { !ONLY_ON_REQUEST } else { OPERATIONS & !FI_COLLECTIVE };
    }
    if caps & (FI_MSG | FI_TAGGED | FI_MULTICAST | FI_COLLECTIVE) != 0 && asked & MESSAGE_ROLES == 0
    {
        caps |= MESSAGE_ROLES;
    }
    if caps & (FI_RMA | FI_ATOMIC) != 0 && asked & MEMORY_ROLES == 0 {
        caps |= MEMORY_ROLES;
    }
    caps & offered
}

fn capabilities(offer: &mut Info, hints: &Info) -> Verdict {
    // Once a capability, and still asked for by older programs.
    let implied = if offer.domain.cq_data_size > 0 { FI_REMOTE_CQ_DATA } else { 0 };
    let (offered, table) = (offer.caps | implied, names::CAPABILITIES);
    within("caps", table, hints.caps, offered)?;
    within("tx_attr.caps", table, hints.tx.caps, offered)?;
    within("rx_attr.caps", table, hints.rx.caps, offered)?;
    within("domain_attr.caps", table, hints.domain.caps, offered)?;
    let narrowed = |asked, caps| if asked == 0 { caps } else { granted(asked, caps) };
    offer.caps = granted(hints.caps, offered & (!implied | hints.caps));
    offer.caps |= hints.tx.caps | hints.rx.caps | hints.domain.caps;
    offer.tx.caps = narrowed(hints.tx.caps, offer.caps) & TRANSMIT_CAPS;
    offer.rx.caps = narrowed(hints.rx.caps, offer.caps) & RECEIVE_CAPS;
    offer.domain.caps = offer.caps & DOMAIN_CAPS | hints.domain.caps;
    Ok(())
}

fn transmit(offer: &mut fi_tx_attr, asked: &fi_tx_attr) -> Verdict {
    within("tx_attr.op_flags", names::OPERATION_FLAGS, asked.op_flags, TRANSMIT_DEFAULTS)?;
    within("tx_attr.msg_order", names::ORDERS, asked.msg_order, offer.msg_order)?;
    within("tx_attr.comp_order", names::ORDERS, asked.comp_order, 0)?;
    limits!("tx_attr", asked, offer, inject_size iov_limit rma_iov_limit);
    at_most("tx_attr.size", asked.size, MAX_QUEUE)?;
    (offer.op_flags, offer.tclass) = (asked.op_flags, asked.tclass);
    offer.size = offer.size.max(asked.size);
    Ok(())
}

fn receive(offer: &mut fi_rx_attr, asked: &fi_rx_attr) -> Verdict {
    within("rx_attr.op_flags", names::OPERATION_FLAGS, asked.op_flags, RECEIVE_DEFAULTS)?;
    within("rx_attr.msg_order", names::ORDERS, asked.msg_order, offer.msg_order)?;
    within("rx_attr.comp_order", names::ORDERS, asked.comp_order, 0)?;
    limits!("rx_attr", asked, offer, iov_limit);
    at_most("rx_attr.size", asked.size, MAX_QUEUE)?;
    (offer.op_flags, offer.total_buffered_recv) = (asked.op_flags, asked.total_buffered_recv);
    offer.size = offer.size.max(asked.size);
    Ok(())
}

fn endpoint(info: &mut Info, hints: &Info) -> Verdict {
    let (offer, asked, domain) = (&mut info.endpoint, &hints.endpoint, &info.domain);
    if asked.protocol != FI_PROTO_UNSPEC && asked.protocol != offer.protocol {
        let (asked, own) = (page::protocol(asked.protocol), page::protocol(offer.protocol));
        return Err(format!("ep_attr.protocol asks for {asked}, and its own is {own}"));
    }
    limits!("ep_attr", asked, offer, protocol_version max_msg_size);
    limits!("ep_attr", asked, offer, max_order_raw_size max_order_war_size max_order_waw_size);
    let contexts = |what, asked, own, shared| match asked {
        FI_SHARED_CONTEXT if shared == 0 => {
            Err(format!("{what} asks for a shared context, which it lacks"))
        }
        FI_SHARED_CONTEXT => Ok(asked),
        _ => at_most(what, asked, own).map(|()| asked.max(1)),
    };
    offer.tx_ctx_cnt = contexts(
        "ep_attr.tx_ctx_cnt",
        asked.tx_ctx_cnt,
        domain.max_ep_tx_ctx,
        domain.max_ep_stx_ctx,
    )?;
    offer.rx_ctx_cnt = contexts(
        "ep_attr.rx_ctx_cnt",
        asked.rx_ctx_cnt,
        domain.max_ep_rx_ctx,
        domain.max_ep_srx_ctx,
    )?;
    // All 64 bits match under any mask, so every format can be served.
    if asked.mem_tag_format != 0 && offer.mem_tag_format != 0 {
        offer.mem_tag_format = asked.mem_tag_format;
    }
    let key_limit = if offer.r#type == FI_EP_DGRAM { 0 } else { MAX_AUTH_KEY };
    at_most("ep_attr.auth_key_size", asked.auth_key_size, key_limit)?;
    at_most("domain_attr.auth_key_size", hints.domain.auth_key_size, key_limit)?;
    offer.auth_key_size = asked.auth_key_size;
    info.endpoint_key = hints.endpoint_key.clone();
    Ok(())
}

fn domain(info: &mut Info, hints: &Info) -> Verdict {
    let (offer, asked) = (&mut info.domain, &hints.domain);
    adopt("domain_attr.threading", THREADING_LEVELS, asked.threading, &mut offer.threading)?;
    adopt(
        "domain_attr.control_progress",
        PROGRESS_MODELS,
        asked.control_progress,
        &mut offer.control_progress,
    )?;
    adopt("domain_attr.progress", PROGRESS_MODELS, asked.data_progress, &mut offer.data_progress)?;
    adopt(
        "domain_attr.resource_mgmt",
        RESOURCE_MANAGEMENT,
        asked.resource_mgmt,
        &mut offer.resource_mgmt,
    )?;
    adopt("domain_attr.av_type", AV_TYPES, asked.av_type, &mut offer.av_type)?;
    limits!("domain_attr", asked, offer, cq_data_size cq_cnt ep_cnt cntr_cnt mr_iov_limit mr_cnt);
    limits!("domain_attr", asked, offer, max_ep_tx_ctx max_ep_rx_ctx max_ep_stx_ctx max_ep_srx_ctx);
    limits!("domain_attr", asked, offer, max_ep_auth_key max_group_id max_xpu_ctx_cnt);
    offer.tx_ctx_cnt = offer.tx_ctx_cnt.max(asked.tx_ctx_cnt.min(offer.ep_cnt));
    offer.rx_ctx_cnt = offer.rx_ctx_cnt.max(asked.rx_ctx_cnt.min(offer.ep_cnt));
    (offer.domain, offer.tclass) = (asked.domain, asked.tclass);
    offer.auth_key_size = asked.auth_key_size;
    info.domain_key = hints.domain_key.clone();
    Ok(())
}

/// We need no mode, so the bits that a program can live with are cleared, with these exceptions.
fn registration_mode(asked: i32, caps: u64, api_version: u32) -> Result<i32, String> {
    match asked {
        // fi_mr(3): the two old modes are demands.
        FI_MR_BASIC | FI_MR_SCALABLE => Ok(asked),
        0 if api_version < version(1, 5) => Ok(FI_MR_SCALABLE),
        _ if api_version < version(1, 5) => Err("mr_mode has bits that came with API 1.5".into()),
        // Our keys cannot be guessed, while programs that choose their own mostly count. And NVSHMEM
        // skips every entry that would let it choose.
        _ if caps & FI_HMEM != 0 => Ok(asked & (FI_MR_PROV_KEY | FI_MR_HMEM)),
        // Programs that count remote access tend to agree on keys without exchanging them, and some
        // do so whatever they offer here, because libfabric's tcp and shm never take the offer up.
        _ if caps & FI_RMA_EVENT != 0 => Ok(0),
        _ => Ok(asked & FI_MR_PROV_KEY),
    }
}
