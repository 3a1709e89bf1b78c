//! Providers that only the vendor's library has. Their entries are copied; their objects are its own.

use std::ffi::CString;

use selvedge_ffi::*;
use selvedge_process::settings;
use selvedge_vendor::{Choice, Library};

use super::filter::Filter;
use super::query::{Declined, Query, Survey};
use super::table::Provider;
use crate::info::{Info, List};

fn is_ours(name: &str) -> bool {
    Provider::named(name).is_some()
}

fn ask(library: &'static Library, query: &Query) -> Vec<Info> {
    let terminated =
        |text: &Option<String>| text.as_deref().and_then(|text| CString::new(text).ok());
    let (node, service) = (terminated(&query.node), terminated(&query.service));
    // Blank hints would say that the program can live with no mode bit at all.
    let hints = if query.has_hints { std::slice::from_ref(&query.hints) } else { &[] };
    let Ok(hints) = List::new(hints, Layout::ABI_1_10) else { return Vec::new() };
    // SAFETY: the hints are ours, and the entries have the library's layout.
    unsafe {
        let entries = library.get_info(
            query.api_version,
            node.as_deref(),
            service.as_deref(),
            query.flags,
            hints.as_ptr(),
        );
        let entries = entries.iter().flat_map(|entries| entries.iter());
        entries.map(|entry| Info::read(entry, library.layout)).collect()
    }
}

/// Whether the vendor's providers for its hardware come before `selvedge`. They match tags in the
/// adapter, and save our microsecond. And a program that asks for their domain expects their options.
fn goes_first(query: &Query, filter: &Filter) -> bool {
    let is_ours_named = filter.wanted().iter().any(|name| name == "selvedge")
        || settings::text("SELVEDGE_VENDOR_PROVIDER").is_some();
    !is_ours_named && (query.hints.caps & FI_TAGGED != 0 || query.hints.domain_name.is_some())
}

/// Adds the vendor's entries, and gives the names of its providers.
pub fn extend(survey: &mut Survey, query: &Query, filter: &Filter) -> Vec<String> {
    let wants_only_ours =
        !filter.wanted().is_empty() && filter.wanted().iter().all(|name| is_ours(name));
    if wants_only_ours || query.hints.provider.as_deref() == Some("selvedge") {
        return Vec::new();
    }
    let decline = |reason| Declined { provider: "vendor".into(), reason, is_mistake: false };
    let library = match Library::get() {
        None => return Vec::new(),
        Some(Ok(library)) => library,
        Some(Err(reason)) => {
            survey.declined.push(decline(reason.into()));
            return Vec::new();
        }
    };
    let before = survey.entries.len();
    let is_wanted = |name: &str| !is_ours(name) && filter.admits(name);
    survey.entries.extend(
        ask(library, query)
            .into_iter()
            .filter(|entry| entry.provider.as_deref().is_some_and(is_wanted)),
    );
    if survey.entries.len() == before {
        survey.declined.push(decline(format!(
            "no provider that only {} has fits; FI_LOG_LEVEL=info makes it say why",
            library.path
        )));
    }
    if goes_first(query, filter) {
        survey
            .entries
            .sort_by_key(|entry| !entry.provider.as_deref().is_some_and(Choice::is_for_hardware));
    }
    let names =
        ask(library, &Query { flags: FI_PROV_ATTR_ONLY, has_hints: false, ..Query::default() });
    names
        .into_iter()
        .filter_map(|entry| entry.provider)
        .filter(|name| !is_ours(name) && !name.starts_with("ofi_hook"))
        .collect()
}
