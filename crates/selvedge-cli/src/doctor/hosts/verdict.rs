//! From the hosts' cards and trials to findings.

use std::collections::HashSet;

use super::trial::{Call, Card, Contact, Trial};
use crate::doctor::{Finding, Status};
use crate::why::count;

/// Beyond this many findings of one check, the rest are counted.
const MOST_ALIKE: usize = 50;

/// One task for each host, unless all are on one.
pub fn participants(cards: &[Card]) -> Vec<usize> {
    let mut hosts = HashSet::new();
    let place = |at: usize| {
        (&cards[at].host, cards[at].contact.as_ref().ok().and_then(|it| Some(it.address?.ip())))
    };
    let firsts: Vec<_> = (0..cards.len()).filter(|&at| hosts.insert(place(at))).collect();
    if firsts.len() > 1 { firsts } else { (0..cards.len().min(2)).collect() }
}

#[derive(Clone, Copy)]
struct Side<'a> {
    card: &'a Card,
    contact: &'a Contact,
    /// Its try at the other side.
    trial: Option<&'a Trial>,
}

fn list<T>(items: impl IntoIterator<Item = T>, describe: impl Fn(T) -> String) -> String {
    Vec::from_iter(items.into_iter().map(describe)).join("; ")
}

fn rails_of(side: Side<'_>) -> String {
    let rails =
        Vec::from_iter(side.contact.rails.iter().map(|(name, net)| format!("{name} ({net})")));
    format!("{} has {}", side.card.host, rails.join(", "))
}

fn judge_calls(from: Side<'_>, to: Side<'_>) -> Option<Finding> {
    let (trial, here, there) = (from.trial?, &from.card.host, &to.card.host);
    let failed = trial.calls.iter().filter_map(|call| Some((call, call.failure.as_ref()?)));
    let failed =
        list(failed, |(Call { rail, address, .. }, why)| format!("{address} on {rail}: {why}"));
    let is_adjacent = to.contact.rails.iter().any(|(_, net)| from.contact.shares_subnet(net));
    Some(match trial.is_shut_out() {
        false if failed.is_empty() => return None,
        false => Status::Warning
            .of("rails", format!("{here} cannot reach {there} on every rail: {failed}"))
            .advise("Jobs use the other rails. Mend this one, or leave it out with FI_TCP_IFACE."),
        true if is_adjacent => Status::Broken
            .of("firewall", format!("{here} cannot reach {there}: {failed}"))
            .advise("Allow TCP between the two. FI_TCP_PORT_LOW_RANGE and FI_TCP_PORT_HIGH_RANGE bound the ports."),
        true => Status::Broken
            .of("addresses", format!("{here} cannot reach {there}: {failed}. They share no subnet: {}", list([from, to], rails_of)))
            .advise("Name an interface that joins them in FI_TCP_IFACE, or check the route and its firewall."),
    })
}

fn libraries(sides: [Side<'_>; 2]) -> String {
    list(sides, |Side { card, contact, .. }| {
        format!(
            "{} has {} (version {}, build {})",
            card.host, card.library, contact.version, card.build
        )
    })
}

fn judge_transfer(sides: [Side<'_>; 2], pair: &str) -> Option<Finding> {
    const SAME: &str = "Install the same Selvedge on both.";
    let reason = sides.iter().find_map(|side| side.trial?.failure.as_ref());
    let differ = sides[0].card.build != sides[1].card.build;
    Some(match reason {
        Some(reason) if reason.contains("different keys") => {
            let sources =
                list(sides, |side| format!("{}'s is from {}", side.card.host, side.card.key));
            Status::Broken.of("key", format!("{pair} have different keys: {sources}")).advise(
                "Give both the same SELVEDGE_AUTH_KEY, copy ~/.config/selvedge/job-key to every host, \
                 or put `selvedge run` around the launcher.",
            )
        }
        Some(reason) if differ => Status::Broken
            .of("library version", format!("{pair} cannot meet: {reason}. {}", libraries(sides)))
            .advise(SAME),
        Some(reason) => {
            Status::Broken.of("transfer", format!("{pair} cannot meet: {reason}")).advise(
                "Give both the same FI_ and SELVEDGE_ variables, and check that their MTUs agree.",
            )
        }
        None if differ => Status::Warning
            .of("library version", format!("{pair} have different libraries: {}", libraries(sides)))
            .advise(SAME),
        None => return None,
    })
}

fn judge_pair(sides @ [one, other]: [Side<'_>; 2]) -> Vec<Finding> {
    let pair = format!("{} and {}", one.card.host, other.card.host);
    let uneven = (one.contact.rails.len() != other.contact.rails.len()).then(|| {
        Status::Warning
            .of("rails", format!("{pair} have different rails: {}", list(sides, rails_of)))
            .advise("Bring up the interface that is missing, or choose the same ones with FI_TCP_IFACE.")
    });
    let findings =
        [judge_calls(one, other), judge_calls(other, one), judge_transfer(sides, &pair), uneven];
    findings.into_iter().flatten().collect()
}

/// What rules out a host, whichever the other is.
fn judge_host(card: &Card, has_reported: bool, is_alone: bool) -> Option<Finding> {
    let host = &card.host;
    Some(match &card.contact {
        Err(error) => Status::Broken
            .of("endpoint", format!("{host} cannot open one: {error}"))
            .advise("Run `selvedge doctor` on that host."),
        Ok(_) if !has_reported => {
            Status::Broken.of("meeting", format!("{host} left before it had reported"))
        }
        Ok(contact) if !is_alone && contact.address.is_some_and(|it| it.ip().is_loopback()) => {
            Status::Broken
                .of(
                    "addresses",
                    format!("{host} listens only on loopback, which no other host can reach"),
                )
                .advise("Bring up an interface there, or correct FI_TCP_IFACE.")
        }
        Ok(_) => return None,
    })
}

/// `trials` has each card's, unless that host was lost.
pub fn judge(cards: &[Card], trials: &[Option<Vec<Trial>>]) -> Vec<Finding> {
    let (mut findings, mut sound) = (Vec::new(), Vec::new());
    let (all, is_alone) =
        (participants(cards), cards.iter().all(|card| card.host == cards[0].host));
    for &at in &all {
        let finding = judge_host(&cards[at], trials[at].is_some(), is_alone);
        sound.extend(
            cards[at]
                .contact
                .as_ref()
                .ok()
                .filter(|_| finding.is_none())
                .map(|contact| (at, contact)),
        );
        findings.extend(finding);
    }
    let side = |(at, contact): (usize, _), to| Side {
        card: &cards[at],
        contact,
        trial: trials[at].iter().flatten().find(|it| it.to == to),
    };
    let mut met = 0;
    for (place, &one) in sound.iter().enumerate() {
        for &other in &sound[place + 1..] {
            let found = judge_pair([side(one, other.0), side(other, one.0)]);
            met += usize::from(found.iter().all(|finding| finding.status != Status::Broken));
            findings.extend(found);
        }
    }
    findings.sort_by(|one, other| (other.status, &one.check).cmp(&(one.status, &other.check)));
    let mut findings = abridge(&findings);
    if let Some((_, contact)) = sound.first().filter(|_| met > 0) {
        let who = match all[..] {
            [one, other] => format!("{} and {}", cards[one].host, cards[other].host),
            _ => format!(
                "{met} of the {} among {}",
                count((all.len() * (all.len() - 1) / 2) as u64, "pair"),
                count(all.len() as u64, "host")
            ),
        };
        findings.push(Status::Ok.of(
            "hosts",
            format!("{who} can meet, and delivered a message each way on {}", contact.provider),
        ));
    }
    for finding in &mut findings {
        finding.detail = selvedge_log::escaped(&finding.detail);
    }
    findings
}

fn abridge(sorted: &[Finding]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for alike in
        sorted.chunk_by(|one, other| (one.status, &one.check) == (other.status, &other.check))
    {
        findings.extend(alike.iter().take(MOST_ALIKE).cloned());
        let detail = format!("and {} more like these", alike.len().saturating_sub(MOST_ALIKE));
        findings.extend((alike.len() > MOST_ALIKE).then(|| Finding {
            detail,
            advice: None,
            ..alike[0].clone()
        }));
    }
    findings
}
