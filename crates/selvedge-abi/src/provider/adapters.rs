//! `selvedge` on a host with fast adapters. It has an entry for each, so that a program can choose
//! the one beside its GPU or its cores.

use selvedge_discovery::Interface;
use selvedge_ffi::*;
use selvedge_selection::Kind;
use selvedge_vendor::Choice;

use super::place::{self, Ends, Place};
use super::query::{Declined, Survey};
use super::table::Provider;
use super::verbs;
use crate::info::Info;

/// `None` if there are none that the hints allow. RDMA ports are listed only for `FI_HMEM`, since
/// that opens each device; other programs get the best port.
pub fn places(
    provider: &Provider,
    hints: &Info,
    (ends, interfaces): (&[Ends], &[Interface]),
) -> Option<Vec<Place>> {
    let ports = || {
        let is_wanted = hints.caps & FI_HMEM != 0 && Kind::Verbs.is_allowed();
        let ports = is_wanted.then(selvedge_verbs::ports)?.ok()?;
        verbs::places(provider, hints, ends, (&ports, interfaces)).ok()
    };
    let Some(choice) = Kind::Vendor.is_allowed().then(Choice::get).flatten() else {
        return ports();
    };
    let entries = choice.adapters()?;
    // Peers meet over IP, whichever adapter then carries their traffic.
    let unnamed = Info { fabric_name: None, domain_name: None, ..hints.clone() };
    let over_tcp = place::networked(provider, &unnamed, ends, interfaces).ok()?.swap_remove(0);
    let mut places: Vec<Place> = Vec::new();
    for entry in entries.iter() {
        // SAFETY: the entry has its library's layout, and lasts while the list is held.
        let entry = unsafe { Info::read(entry, choice.library.layout) };
        let (fabric, domain, mut nic) = (entry.fabric_name?, entry.domain_name?, entry.nic?);
        nic.foreign = None;
        let is_new = places.iter().all(|known| known.nic.name != nic.name);
        if is_new && place::is_named(hints, &fabric, &domain) {
            places.push(Place { fabric, domain, nic, ..over_tcp.clone() });
        }
    }
    place::sort_by_gpu(hints, &mut places);
    Some(places).filter(|places| !places.is_empty())
}

/// Leaves only the entries that are on one of `selvedge`'s adapters. NVSHMEM names no provider, looks
/// up the adapter of every entry among the kernel's RDMA or Slingshot devices, and stops if one is
/// not there.
pub fn leave_out_the_rest(survey: &mut Survey) {
    let adapter = |entry: &Info| entry.nic.as_ref().and_then(|nic| nic.name.clone());
    let is_ours = |entry: &&Info| entry.provider.as_deref() == Some("selvedge");
    let adapters: Vec<_> = survey.entries.iter().filter(is_ours).map(adapter).collect();
    let others = survey.entries.extract_if(.., |entry| !adapters.contains(&adapter(entry)));
    let mut providers: Vec<_> = others.filter_map(|entry| entry.provider).collect();
    providers.dedup();
    survey.declined.extend(providers.into_iter().map(|provider| Declined {
        provider,
        reason: "this host has faster adapters, so it serves FI_HMEM only when it is named".into(),
        is_mistake: false,
    }));
}
