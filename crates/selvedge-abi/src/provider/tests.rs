use selvedge_ffi::*;

use super::*;
use crate::info::{Info, address};

fn ask(change: impl FnOnce(&mut Query)) -> Survey {
    let mut query = Query { providers: None, ..Query::default() };
    change(&mut query);
    survey(&query)
}

fn names(survey: &Survey) -> Vec<&str> {
    let mut names: Vec<_> =
        survey.entries.iter().filter_map(|entry| entry.provider.as_deref()).collect();
    names.dedup();
    names
}

fn reason<'a>(survey: &'a Survey, provider: &str) -> &'a str {
    &survey.declined.iter().find(|declined| declined.provider == provider).unwrap().reason
}

#[test]
fn selvedge_comes_first_and_aliases_only_by_name() {
    let all = ask(|_| ());
    assert_eq!(names(&all)[0], "selvedge");
    assert!(!names(&all).contains(&"sockets"));
    assert!(all.entries.iter().all(|entry| !entry.source.is_empty()));
    assert_eq!(names(&ask(|query| query.providers = Some("sockets".into()))), ["sockets"]);
    assert_eq!(names(&ask(|query| query.hints.provider = Some("net".into()))), ["net"]);
}

#[test]
fn every_entry_is_accepted_as_hints() {
    for entry in ask(|_| ()).entries {
        let again = ask(|query| query.hints = entry.clone());
        assert_eq!(again.entries.first().map(Info::to_string), Some(entry.to_string()));
    }
}

#[test]
fn refusals_name_their_cause() {
    let misspelt = ask(|query| query.providers = Some("tpc".into()));
    assert!(misspelt.entries.is_empty());
    assert_eq!(reason(&misspelt, "tpc"), "no such provider; did you mean tcp?");
    assert_eq!(reason(&misspelt, "shm"), "left out by FI_PROVIDER=tpc");
    let remote = ask(|query| query.hints.caps = FI_TAGGED | FI_REMOTE_COMM);
    assert!(reason(&remote, "shm").contains("FI_REMOTE_COMM"));
    assert!(reason(&remote, "udp").contains("FI_TAGGED"));
    let nowhere = ask(|query| query.hints.domain_name = Some("nowhere0".into()));
    assert!(
        reason(&nowhere, "tcp").contains("nowhere0")
            && reason(&nowhere, "tcp").contains("lo 127.0.0.1")
    );
}

#[test]
fn only_the_primary_capabilities_that_were_asked_for_are_granted() {
    let entry = &ask(|query| query.hints.caps = FI_RMA | FI_WRITE).entries[0];
    assert_eq!(entry.caps & (FI_MSG | FI_ATOMIC | FI_READ | FI_REMOTE_WRITE | FI_DIRECTED_RECV), 0);
    assert_eq!(ask(|_| ()).entries[0].caps & (FI_SOURCE_ERR | FI_AV_USER_ID), 0);
}

#[test]
fn a_node_is_the_destination_unless_it_is_called_the_source() {
    let first = |node: Option<&str>, flags| {
        let survey = ask(|query| {
            (query.node, query.service, query.flags) =
                (node.map(Into::into), Some("4711".into()), flags)
        });
        let entry = survey.entries[0].clone();
        (
            address::to_text(entry.addr_format, &entry.source).unwrap(),
            address::to_text(entry.addr_format, &entry.destination),
        )
    };
    let spelt = |address: &str| format!("fi_sockaddr_in://{address}");
    assert_eq!(first(Some("127.0.0.1"), 0), (spelt("127.0.0.1:0"), Some(spelt("127.0.0.1:4711"))));
    assert_eq!(first(Some("127.0.0.2"), FI_SOURCE), (spelt("127.0.0.2:4711"), None));
    assert_eq!(first(None, FI_SOURCE), (spelt("0.0.0.0:4711"), None));
}

#[test]
fn we_choose_keys_when_allowed_unless_remote_access_is_counted() {
    let mode = |caps| {
        let hints =
            |query: &mut Query| (query.hints.caps, query.hints.domain.mr_mode) = (caps, !0 << 2);
        ask(hints).entries[0].domain.mr_mode & !FI_MR_ALLOCATED
    };
    assert_eq!((mode(FI_RMA), mode(FI_RMA | FI_RMA_EVENT)), (FI_MR_PROV_KEY, 0));
}

#[test]
fn a_stock_name_orders_writes_where_stock_does() {
    let is_ordered = |name, mr_mode| {
        let provider = Provider::named(name).unwrap();
        let (kind, protocol) = provider.endpoints[0];
        let mut hints = Info { caps: FI_MSG | FI_RMA, ..Info::default() };
        hints.domain.mr_mode = mr_mode;
        let entry =
            negotiate::negotiate(offer::offer(provider, kind, protocol), &hints, API_VERSION);
        entry.unwrap().tx.msg_order & offer::WRITE_ORDERS == offer::WRITE_ORDERS
    };
    for name in ["tcp", "tcp;ofi_rxm", "sockets", "verbs", "verbs;ofi_rxm"] {
        assert!(is_ordered(name, 0) && is_ordered(name, FI_MR_VIRT_ADDR), "{name}");
    }
    assert!(is_ordered("shm", 0) && !is_ordered("shm", FI_MR_VIRT_ADDR));
    assert!(!is_ordered("selvedge", 0));
}
