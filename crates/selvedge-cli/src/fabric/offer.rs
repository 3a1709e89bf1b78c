//! `fi_getinfo`: what is asked, and what is offered.
//!
//! An older library's attributes are shorter than ours, so they are reached through raw pointers, and
//! only at fields that every version has.

use std::ffi::CString;
use std::ptr::{null, null_mut};

use anyhow::{Result, bail, ensure};
use selvedge_discovery::{InterfaceList, interfaces, rails, sockaddr};
use selvedge_ffi::names::{CAPABILITIES, MODES, ORDERS, name_of, names_in};
use selvedge_ffi::*;
use serde::Serialize;

use super::{Library, text};

/// Hints. What is zero or `None` is left open.
#[derive(Clone, Default)]
pub struct Query {
    pub provider: Option<String>,
    pub domain: Option<String>,
    /// A local address.
    pub node: Option<String>,
    pub capabilities: u64,
    pub endpoint: u32,
    /// Asks for one thread, manual progress and, on a reliable endpoint, ordered sends, as MPI does.
    pub as_mpi: bool,
}

/// One entry of the answer.
#[derive(Serialize)]
pub struct Offer {
    pub provider: String,
    /// The file whose code serves it.
    pub library: String,
    pub version: String,
    pub endpoint: &'static str,
    pub fabric: String,
    pub domain: String,
    pub address: Option<String>,
    /// The interfaces that its endpoints use together, if there are several.
    pub rails: Vec<String>,
    pub address_format: &'static str,
    pub protocol: &'static str,
    pub caps: Vec<&'static str>,
    pub mode: Vec<&'static str>,
    pub order: Vec<&'static str>,
    pub inject_size: usize,
    pub max_message_size: usize,
    pub iov_limit: usize,
    pub cq_data_size: usize,
}

/// A list of `fi_info` that belongs to the library's allocator.
pub(super) struct List<'a> {
    library: &'a Library,
    pub(super) first: *mut fi_info,
}

impl Drop for List<'_> {
    fn drop(&mut self) {
        // SAFETY: the list came from this library, or is null.
        unsafe { (self.library.freeinfo)(self.first) }
    }
}

impl Library {
    /// What matches `query`, best first. If nothing does, the error says why.
    pub fn offers(&self, query: &Query) -> Result<Vec<Offer>> {
        let list = self.list(query)?;
        let mut offers = Vec::new();
        let mut entry = list.first;
        while !entry.is_null() {
            // SAFETY: a successful fi_getinfo fills in every entry.
            unsafe {
                let name = (*(*entry).fabric_attr).prov_name;
                let library = match self.has_provider.is_some_and(|has| has(name) == 0) {
                    true => std::env::var("SELVEDGE_VENDOR_LIBRARY")
                        .or_else(|_| std::env::var("SELVEDGE_PROGRAM_LIBRARY"))
                        .unwrap_or_default(),
                    false => self.path.clone(),
                };
                offers.push(describe(entry, library));
                entry = (*entry).next;
            }
        }
        Ok(offers)
    }

    pub(super) fn list(&self, query: &Query) -> Result<List<'_>> {
        let c_string = |text: &Option<String>| text.as_deref().map(CString::new).transpose();
        let (provider, domain, node) =
            (c_string(&query.provider)?, c_string(&query.domain)?, c_string(&query.node)?);
        let mut found = List { library: self, first: null_mut() };
        // SAFETY: fi_dupinfo(NULL) gives zeroed attributes, whose strings fi_freeinfo will free().
        unsafe {
            let hints = List { library: self, first: (self.dupinfo)(null()) };
            let info = hints.first;
            ensure!(!info.is_null(), "out of memory");
            let owned =
                |text: Option<CString>| text.map_or(null_mut(), |text| libc::strdup(text.as_ptr()));
            (*(*info).fabric_attr).prov_name = owned(provider);
            (*(*info).domain_attr).name = owned(domain);
            (*info).caps = query.capabilities;
            (*info).mode = FI_CONTEXT | FI_CONTEXT2;
            (*(*info).ep_attr).r#type = query.endpoint;
            (*(*info).domain_attr).mr_mode =
                FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
            if query.as_mpi {
                (*(*info).domain_attr).threading = FI_THREAD_DOMAIN;
                (*(*info).domain_attr).data_progress = FI_PROGRESS_MANUAL;
                if query.endpoint == FI_EP_RDM {
                    (*(*info).tx_attr).msg_order = FI_ORDER_SAS;
                    (*(*info).rx_attr).msg_order = FI_ORDER_SAS;
                }
            }
            let (node, flags) =
                node.as_ref().map_or((null(), 0), |node| (node.as_ptr(), FI_SOURCE));
            let result =
                (self.getinfo)(self.api_version(), node, null(), flags, info, &mut found.first);
            if result == -FI_ENODATA {
                let reasons = self.reasons.map(|reasons| text(reasons())).unwrap_or_default();
                let lines: String = reasons.lines().map(|line| format!("\n  {line}")).collect();
                bail!("no provider matches{lines}");
            }
            self.check("fi_getinfo", result)?;
        }
        Ok(found)
    }
}

fn rails_of(source: &[u8]) -> Option<Vec<String>> {
    let first = sockaddr::decode(source).filter(|_| sockaddr::is_default(source))?.ip();
    let (all, list) = (interfaces().ok()?, InterfaceList::from_settings(InterfaceList::VARIABLES));
    let rails = rails(&all, first, &list).into_iter();
    Some(rails.map(|rail| format!("{} ({})", rail.name(), rail.address.ip())).collect())
}

/// # Safety
/// `info` must be an entry from `fi_getinfo`.
unsafe fn describe(info: *const fi_info, library: String) -> Offer {
    // SAFETY: such an entry has all its attributes, and an address as long as it says.
    unsafe {
        let fi_info { caps, mode, addr_format, src_addr, src_addrlen, .. } = *info;
        let fi_info { tx_attr, ep_attr, domain_attr, fabric_attr, .. } = *info;
        let version = (*fabric_attr).prov_version;
        let is_ip = !src_addr.is_null() && matches!(addr_format, FI_SOCKADDR_IN | FI_SOCKADDR_IN6);
        let address = is_ip.then(|| std::slice::from_raw_parts(src_addr.cast::<u8>(), src_addrlen));
        Offer {
            provider: text((*fabric_attr).prov_name),
            library,
            version: format!("{}.{}", version >> 16, version & 0xffff),
            endpoint: name_of(ENDPOINT_TYPES, (*ep_attr).r#type).unwrap_or("unknown"),
            fabric: text((*fabric_attr).name),
            domain: text((*domain_attr).name),
            address: address.and_then(sockaddr::decode).map(|socket| socket.ip().to_string()),
            rails: address.and_then(rails_of).unwrap_or_default(),
            address_format: name_of(ADDRESS_FORMATS, addr_format).unwrap_or("unknown"),
            protocol: name_of(PROTOCOLS, (*ep_attr).protocol).unwrap_or("provider-specific"),
            caps: names_in(CAPABILITIES, caps),
            mode: names_in(MODES, mode),
            order: names_in(ORDERS, (*tx_attr).msg_order),
            inject_size: (*tx_attr).inject_size,
            max_message_size: (*ep_attr).max_msg_size,
            iov_limit: (*tx_attr).iov_limit,
            cq_data_size: (*domain_attr).cq_data_size,
        }
    }
}
