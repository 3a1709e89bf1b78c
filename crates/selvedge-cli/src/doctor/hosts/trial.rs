//! Trying other hosts: a bare TCP call on each rail, and then a message through the library.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use ipnet::IpNet;
use selvedge_discovery::{InterfaceList, interfaces, rails, sockaddr};
use selvedge_ffi::{FI_EP_RDM, FI_TAGGED};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::fabric::log::Capture;
use crate::fabric::{Endpoint, Library, Query};

/// Longer than any frame on the way, so that a path which drops full ones shows.
const MESSAGE: usize = 32 << 10;
const CALL_PATIENCE: Duration = Duration::from_secs(4);
const CALLS_AT_ONCE: usize = 64;

/// What a host tells the others. It holds nothing that depends on the key.
#[derive(Clone, Serialize, Deserialize)]
pub struct Card {
    pub host: String,
    /// The library's file, and the start of its SHA-256.
    pub library: String,
    pub build: String,
    /// Where its key comes from.
    pub key: String,
    pub contact: Result<Contact, String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Contact {
    name: Vec<u8>,
    pub provider: String,
    pub version: String,
    pub address: Option<SocketAddr>,
    /// The one that has that address comes first.
    pub rails: Vec<(String, IpNet)>,
}

/// One host's try at another.
#[derive(Serialize, Deserialize)]
pub struct Trial {
    pub to: usize,
    pub calls: Vec<Call>,
    /// Why the message was not delivered, if it was sent.
    pub failure: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Call {
    pub rail: String,
    pub address: SocketAddr,
    pub failure: Option<String>,
}

pub fn explain(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::TimedOut => "no answer, as when a firewall drops the packets".into(),
        ErrorKind::ConnectionRefused => {
            "refused, by a firewall or by another host with that address".into()
        }
        ErrorKind::PermissionDenied => "forbidden by this host's firewall".into(),
        ErrorKind::HostUnreachable => "the host is unreachable, or a firewall says so".into(),
        ErrorKind::NetworkUnreachable => "there is no route".into(),
        _ => error.to_string(),
    }
}

impl Contact {
    pub fn shares_subnet(&self, with: &IpNet) -> bool {
        self.rails.iter().any(|(_, ours)| ours.contains(&with.addr()))
    }

    /// Its first address, and the others that are on a subnet of the `caller`'s.
    fn calls_from(&self, caller: &Self) -> Vec<Call> {
        let Some(first) = self.address else { return Vec::new() };
        let is_dialled = |net: &IpNet| net.addr() == first.ip() || caller.shares_subnet(net);
        // A link-local address means nothing without the caller's own scope, which the library finds.
        let is_scoped = matches!(first, SocketAddr::V6(it) if it.ip().is_unicast_link_local());
        let rails = self.rails.iter().filter(|(_, net)| is_dialled(net) && !is_scoped);
        let call = |(rail, net): &(String, IpNet)| Call {
            rail: rail.clone(),
            address: (net.addr(), first.port()).into(),
            failure: None,
        };
        rails.map(call).collect()
    }
}

pub struct Prober<'a> {
    pub card: Card,
    endpoint: Option<Endpoint<'a>>,
    log: &'a Capture,
}

fn open(library: &Library) -> Result<(Endpoint<'_>, Contact)> {
    let query =
        Query { capabilities: FI_TAGGED, endpoint: FI_EP_RDM, as_mpi: true, ..Query::default() };
    let offer = library.offers(&query)?.into_iter().next().context("no provider matches")?;
    let endpoint = Endpoint::open(library, &query, MESSAGE)?;
    let name = endpoint.name()?;
    let address = sockaddr::decode(&name).filter(|_| offer.address.is_some());
    let (all, list) = (interfaces()?, InterfaceList::from_settings(InterfaceList::VARIABLES));
    let mut rails = address.map(|first| rails(&all, first.ip(), &list)).unwrap_or_default();
    rails.truncate(offer.rails.len().max(1));
    let rails = rails
        .iter()
        .map(|it| (it.name().into(), IpNet::new_assert(it.address.ip(), it.subnet.prefix_len())));
    let (provider, version) = (offer.provider, offer.version);
    Ok((endpoint, Contact { name, provider, version, address, rails: rails.collect() }))
}

/// Opens an endpoint as a rank under `selvedge run` would. Call it before the process has other threads.
pub fn with_prober<R>(path: &Path, work: impl FnOnce(&mut Prober<'_>) -> Result<R>) -> Result<R> {
    let (source, key) = crate::run::job_key::in_force()?;
    // SAFETY: there is no other thread yet.
    unsafe {
        std::env::set_var("SELVEDGE_AUTH_KEY", key);
        std::env::set_var("SELVEDGE_PEER_TIMEOUT", "10");
    }
    selvedge_process::limits::raise();
    let (log, library) = (Capture::start()?, Library::load(path));
    let opened = library.as_ref().map_err(|error| format!("{error:#}"));
    let opened = opened.and_then(|library| open(library).map_err(|error| format!("{error:#}")));
    let (endpoint, contact) = match opened {
        Ok((endpoint, contact)) => (Some(endpoint), Ok(contact)),
        Err(error) => (None, Err(error)),
    };
    let digest = Sha256::digest(std::fs::read(path).unwrap_or_default());
    let card = Card {
        host: selvedge_process::launcher::host(),
        library: path.display().to_string(),
        build: digest[..4].iter().map(|byte| format!("{byte:02x}")).collect(),
        key: source.into(),
        contact,
    };
    work(&mut Prober { card, endpoint, log: &log })
}

fn make(calls: Vec<&mut Call>) {
    let mut calls = calls.into_iter().peekable();
    while calls.peek().is_some() {
        std::thread::scope(|scope| {
            for call in calls.by_ref().take(CALLS_AT_ONCE) {
                scope.spawn(move || {
                    call.failure = TcpStream::connect_timeout(&call.address, CALL_PATIENCE)
                        .err()
                        .map(|it| explain(&it));
                });
            }
        });
    }
}

impl Prober<'_> {
    /// Takes other hosts' messages for as long as `work` runs.
    pub fn serve_while<R: Send>(&mut self, work: impl FnOnce() -> R + Send) -> R {
        std::thread::scope(|scope| {
            let worker = scope.spawn(work);
            while !worker.is_finished() {
                let _ = self.endpoint.as_mut().map(Endpoint::progress);
                std::thread::sleep(Duration::from_millis(1));
            }
            worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    pub fn try_all(&mut self, cards: &[Card], others: &[usize]) -> Vec<Trial> {
        let Ok(own) = self.card.contact.clone() else { return Vec::new() };
        let is_usable = |&to: &usize| Some((to, cards[to].contact.as_ref().ok()?));
        let others = others.iter().filter_map(is_usable);
        let others: Vec<_> =
            others.filter(|(to, it)| !is_out_of_reach(&self.card, &cards[*to], it)).collect();
        let mut trials = Vec::from_iter(others.iter().map(|&(to, it)| Trial {
            to,
            calls: it.calls_from(&own),
            failure: None,
        }));
        self.serve_while(|| make(trials.iter_mut().flat_map(|trial| &mut trial.calls).collect()));
        for (trial, (_, contact)) in
            trials.iter_mut().zip(others).filter(|(it, _)| !it.is_shut_out())
        {
            let Some(endpoint) = &mut self.endpoint else { break };
            let sent = endpoint
                .connect(contact.name.clone())
                .and_then(|()| endpoint.deliver(&(0..MESSAGE)));
            // The library's warning has the reason, where its error code has only the sort.
            let reason = || self.log.last_warning_about(&contact.address?.to_string());
            trial.failure = sent.err().map(|error| reason().unwrap_or(format!("{error:#}")));
        }
        trials
    }
}

/// Another host's loopback address would lead to this one.
fn is_out_of_reach(own: &Card, other: &Card, theirs: &Contact) -> bool {
    own.host != other.host && theirs.address.is_some_and(|it| it.ip().is_loopback())
}

impl Trial {
    pub fn is_shut_out(&self) -> bool {
        !self.calls.is_empty() && self.calls.iter().all(|call| call.failure.is_some())
    }
}
