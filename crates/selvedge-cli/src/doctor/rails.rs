//! The interfaces that the `selvedge` provider uses together.

use selvedge_discovery::{interfaces, is_pinned, shares_subnet};

use super::{Finding, Status};
use crate::fabric::Offer;

const CHECK: &str = "rails";

pub fn check(offers: &[Offer]) -> Vec<Finding> {
    let best = offers.iter().find(|offer| offer.provider == "selvedge");
    let rails = best.map(|offer| match &offer.rails[..] {
        [] => Status::Note.of(CHECK, "only one, so there is no striping or failover"),
        rails => Status::Ok.of(CHECK, rails.join(", ")),
    });
    rails.into_iter().chain(crowded_subnet()).collect()
}

fn crowded_subnet() -> Option<Finding> {
    let all = interfaces().ok()?;
    let loose = all.iter().find(|it| shares_subnet(&all, it) && !is_pinned(&all, it))?;
    let names = all.iter().filter(|it| it.subnet == loose.subnet).map(|it| it.name());
    let names = Vec::from_iter(names).join(" and ");
    let detail = format!("{names} share {}, and answer ARP for each other", loose.network());
    let advice = "For each to carry its own traffic, set net.ipv4.conf.all.arp_ignore=1, \
        arp_announce=2 and rp_filter=2.";
    Some(Status::Warning.of(CHECK, detail).advise(advice))
}
