//! The interface that the library chooses, and a real transfer on each provider.

use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;

use super::{Finding, Status};
use crate::fabric::{Library, Offer, Query};
use crate::worker::{Pair, Pattern, Work};

pub fn check(library: &Library, path: &Path) -> Vec<Finding> {
    let offers = match library.offers(&Query::default()) {
        Ok(offers) => offers,
        Err(error) => {
            let finding = Status::Broken.of("providers", format!("{error:#}"));
            return vec![finding.advise("Correct or unset the variable that the reasons name.")];
        }
    };
    let mut findings = vec![interface(&offers)];
    findings.extend(super::rails::check(&offers));
    let mut tried = Vec::new();
    // A provider with only connected endpoints shares its transport with one that is tried.
    for offer in offers.iter().filter(|offer| offer.endpoint != "FI_EP_MSG") {
        if !tried.contains(&&offer.provider) {
            tried.push(&offer.provider);
            findings.push(match transfer(offer, path) {
                Ok(sizes) => Status::Ok.of("transfer", format!("{}: {sizes} each way between two processes", offer.provider)),
                Err(error) => Status::Broken
                    .of("transfer", format!("{}: {error:#}", offer.provider))
                    .advise("Run again with FI_LOG_LEVEL=info for the cause, and check any firewall on this host."),
            });
        }
    }
    findings
}

fn interface(offers: &[Offer]) -> Finding {
    const CHECK: &str = "interface";
    const CHOOSE: &str = "FI_TCP_IFACE=NAME chooses another";
    // The domains of other providers may be adapters, which the variable does not choose.
    let has_tcp = offers.iter().any(|offer| offer.provider == "tcp");
    let offers = offers.iter().filter(|offer| !has_tcp || offer.provider == "tcp");
    let mut places =
        offers.filter_map(|offer| Some((offer.domain.as_str(), offer.address.as_deref()?)));
    let Some((chosen, address)) = places.next() else {
        return Status::Note.of(CHECK, "no provider on offer uses an IP interface");
    };
    if address.parse().is_ok_and(|address: IpAddr| address.is_loopback()) {
        return Status::Warning
            .of(CHECK, format!("{chosen} ({address}), which no other host can reach"))
            .advise(format!("For jobs on several hosts, bring up an interface; {CHOOSE}."));
    }
    let others: std::collections::BTreeSet<_> =
        places.map(|(name, _)| name).filter(|name| *name != chosen).collect();
    let others = Vec::from_iter(others).join(", ");
    let choice = if others.is_empty() { others } else { format!("; {CHOOSE} ({others})") };
    Status::Ok.of(CHECK, format!("{chosen} ({address}){choice}"))
}

fn transfer(offer: &Offer, library: &Path) -> Result<&'static str> {
    let datagrams = offer.endpoint == "FI_EP_DGRAM";
    let (largest, sizes) =
        if datagrams { (1 << 10, "8 B and 1 KiB") } else { (1 << 20, "8 B and 1 MiB") };
    let mut pair = Pair::local(library, None)?;
    pair.open(&offer.provider, datagrams, largest)?;
    for size in [8, largest] {
        pair.time(Work { pattern: Pattern::PingPong, size }, 2)?;
    }
    Ok(sizes)
}
