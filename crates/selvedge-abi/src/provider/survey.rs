//! Asks each provider for its entries, and notes why it has none.

use std::cell::LazyCell;

use selvedge_ffi::*;

use super::filter::{self, Filter};
use super::query::{Declined, Query, Survey};
use super::table::{PROVIDERS, Path, Provider};
use super::{adapters, negotiate, offer, place, rails, vendor, verbs};
use crate::info::Info;
use crate::page;

/// Asks every provider.
pub fn survey(query: &Query) -> Survey {
    let list = query.providers.as_deref().unwrap_or_default();
    let (filter, hint) = (Filter::new(list), query.hints.provider.as_deref());
    let mut survey = Survey::default();
    let asked =
        filter.wanted().iter().map(|name| (&**name, true)).chain(hint.map(|name| (name, false)));
    let network = LazyCell::new(|| {
        let interfaces = selvedge_discovery::interfaces()
            .map_err(|error| format!("cannot list interfaces: {error}"))?;
        Ok::<_, String>((place::ends(query)?, interfaces))
    });
    let ports = LazyCell::new(|| selvedge_verbs::ports().map_err(|error| error.to_string()));
    let mut has_adapters = false;
    for provider in PROVIDERS {
        if provider.is_alias
            && !asked.clone().any(|(name, _)| name.eq_ignore_ascii_case(provider.name))
        {
            continue;
        }
        let mut is_mistake = false;
        let entries = match hint {
            _ if !filter.admits(provider.name) => Err(format!("left out by FI_PROVIDER={list}")),
            Some(hint) if !filter::selects(hint, provider.name) => {
                Err(format!("prov_name asks for {hint}"))
            }
            _ if query.flags & FI_PROV_ATTR_ONLY != 0 => Ok(vec![name_only(provider)]),
            _ => offers(provider, query).and_then(|offers| {
                let places = if provider.path == Path::Shm {
                    place::local(query)?
                } else if provider.path == Path::Verbs {
                    let (ports, (ends, interfaces)) = (ports.as_ref()?, network.as_ref()?);
                    verbs::places(provider, &query.hints, ends, (ports, interfaces))?
                } else {
                    let (ends, interfaces) = network.as_ref()?;
                    let fast = (provider.path == Path::Best)
                        .then(|| adapters::places(provider, &query.hints, (ends, interfaces)))
                        .flatten();
                    has_adapters |= fast.is_some();
                    let mut places = fast
                        .map_or_else(
                            || place::networked(provider, &query.hints, ends, interfaces),
                            Ok,
                        )
                        .inspect_err(|reason| is_mistake = reason.contains("_IFACE="))?;
                    if provider.path == Path::Best {
                        place::open_rails(&mut places, &query.hints, ends, interfaces);
                    }
                    places
                };
                let placed = |offer: &Info| {
                    places
                        .iter()
                        .map(|place| place.clone().apply(offer.clone()))
                        .collect::<Vec<_>>()
                };
                Ok(offers.iter().flat_map(placed).collect())
            }),
        };
        match entries {
            Ok(entries) => survey.entries.extend(entries),
            Err(reason) => survey.declined.push(Declined {
                provider: provider.name.into(),
                reason,
                is_mistake,
            }),
        }
    }
    let vendors = vendor::extend(&mut survey, query, &filter);
    if has_adapters && query.hints.caps & FI_HMEM != 0 && asked.clone().next().is_none() {
        adapters::leave_out_the_rest(&mut survey);
    }
    // NVSHMEM asks for `FI_HMEM`, and skips every entry that has no `nic`.
    if query.hints.caps & FI_HMEM == 0 {
        rails::keep_only_rails(&mut survey.entries, |name| {
            let (_, interfaces) = network.as_ref().ok()?;
            interfaces.iter().filter(|one| one.name() == name).map(|one| one.kind).min()
        });
    }
    let known: Vec<&str> = PROVIDERS
        .iter()
        .map(|provider| provider.name)
        .chain(vendors.iter().map(String::as_str))
        .collect();
    survey
        .declined
        .splice(..0, asked.filter_map(|(name, is_mistake)| unknown(name, is_mistake, &known)));
    survey
}

/// Says so if `name` selects no provider at all.
fn unknown(name: &str, is_mistake: bool, known: &[&str]) -> Option<Declined> {
    let names = known.iter().copied();
    let is_known = |layer| names.clone().any(|known| filter::selects(layer, known));
    if name.split(';').all(is_known) {
        return None;
    }
    let reason = match filter::nearest(name, names.clone()) {
        Some(nearest) => format!("no such provider; did you mean {nearest}?"),
        None => format!("no such provider; there are {}", names.collect::<Vec<_>>().join(", ")),
    };
    Some(Declined { provider: name.into(), reason, is_mistake })
}

fn name_only(provider: &Provider) -> Info {
    let fabric = fi_fabric_attr { prov_version: offer::provider_version(), ..Zeroed::ZERO };
    Info { provider: Some(provider.name.into()), fabric, ..Info::default() }
}

/// What each of the provider's endpoint types makes of the hints, or the first one's refusal.
fn offers(provider: &Provider, query: &Query) -> Result<Vec<Info>, String> {
    let asked = query.hints.endpoint.r#type;
    let (mut offers, mut refusal) = (Vec::new(), None);
    for &(kind, protocol) in
        provider.endpoints.iter().filter(|(kind, _)| asked == FI_EP_UNSPEC || asked == *kind)
    {
        let offer = offer::with_gpu_memory(offer::offer(provider, kind, protocol), &query.hints);
        match offer.and_then(|offer| negotiate::negotiate(offer, &query.hints, query.api_version)) {
            Ok(offer) => offers.push(offer),
            Err(reason) => _ = refusal.get_or_insert(reason),
        }
    }
    if offers.is_empty() {
        return Err(refusal.unwrap_or_else(|| {
            format!("it has no {} endpoints", page::name(ENDPOINT_TYPES, asked))
        }));
    }
    Ok(offers)
}
