//! The connections between the leader and the others, which carry lines of JSON.

use std::io::{BufReader, ErrorKind};
use std::net::{TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use selvedge_process::launcher;
use serde::de::DeserializeOwned;

use super::trial::{Card, Trial, explain};
use crate::control::{self, PATIENCE, write_line};
use crate::doctor::{Finding, Status};

/// Enough for the cards, or the findings, of thousands of hosts.
const LONGEST_LINE: u64 = 64 << 20;
/// How long the leader waits for the next task to call. One that cannot has said why by then.
const GATHERING: Duration = Duration::from_secs(25);
/// How long a host may take over its trials, and the others to arrive.
const SITTING: Duration = Duration::from_secs(900);

struct Channel(BufReader<TcpStream>);

impl Channel {
    fn read<T: DeserializeOwned>(&mut self, patience: Duration) -> Result<T> {
        self.0.get_ref().set_read_timeout(Some(patience))?;
        control::read_line(&mut self.0, LONGEST_LINE)?.context("the other side hung up")
    }

    fn write(&self, message: &impl serde::Serialize) -> Result<()> {
        self.0.get_ref().set_write_timeout(Some(PATIENCE))?;
        write_line(self.0.get_ref(), message)
    }
}

pub struct Meeting {
    /// The leader's comes first.
    pub cards: Vec<Card>,
    pub own: usize,
    /// Tasks that never called the leader.
    pub absent: usize,
    /// To the others in the order of their cards, or else to the leader.
    channels: Vec<Channel>,
}

impl Meeting {
    pub fn leads(&self) -> bool {
        self.own == 0
    }

    pub fn await_one(place: &str, card: &Card) -> Result<Self> {
        let listener = control::listen(place)?;
        let address = listener.local_addr()?;
        crate::fabric::log::tell(&format!(
            "selvedge: waiting on {address} for `selvedge doctor --connect`"
        ));
        Self::lead(&listener, 2, None, card)
    }

    /// The first task on `host` to take the port leads.
    pub fn at(host: &str, size: usize, card: &Card) -> Result<Result<Self, Finding>> {
        let place = control::with_port(host);
        let mut addresses = place.to_socket_addrs().into_iter().flatten();
        let here = addresses.find(|address| UdpSocket::bind((address.ip(), 0)).is_ok());
        match here.and_then(|address| control::listen(&address.port().to_string()).ok()) {
            Some(listener) => Self::lead(&listener, size, Some(GATHERING), card).map(Ok),
            None => Ok(Self::join(host, card)),
        }
    }

    fn lead(
        listener: &TcpListener,
        size: usize,
        patience: Option<Duration>,
        card: &Card,
    ) -> Result<Self> {
        let (mut cards, mut channels) = (vec![card.clone()], Vec::new());
        let mut last_call = Instant::now();
        while cards.len() < size {
            let left = patience
                .and_then(|it| Timespec::try_from(it.saturating_sub(last_call.elapsed())).ok());
            let mut files = [PollFd::new(listener, PollFlags::IN)];
            if rustix::io::retry_on_intr(|| poll(&mut files, left.as_ref()))? == 0 {
                break;
            }
            let (stream, caller) = listener.accept()?;
            let mut channel = Channel(BufReader::new(stream));
            match channel.read(PATIENCE) {
                Ok(card) => {
                    cards.push(card);
                    channels.push(channel);
                    last_call = Instant::now();
                }
                Err(error) => {
                    crate::fabric::log::tell(&format!("selvedge: ignoring {caller}: {error}"))
                }
            }
        }
        // One that has gone by now is found out when its trials are due.
        (1_usize..).zip(&channels).for_each(|(own, channel)| _ = channel.write(&(own, &cards)));
        Ok(Self { absent: size - cards.len(), cards, own: 0, channels })
    }

    pub fn join(host: &str, card: &Card) -> Result<Self, Finding> {
        let (place, here) = (control::with_port(host), launcher::host());
        let stream = control::dial(&place).map_err(|error| {
            let (cause, advice) = match error.kind() {
                ErrorKind::ConnectionRefused => (
                    "the call is refused".into(),
                    "Start `selvedge doctor` there too, and let its firewall accept this port.",
                ),
                _ => (
                    explain(&error),
                    "Check the host's name, the routes and the firewalls between the two.",
                ),
            };
            Status::Broken
                .of("meeting", format!("{here} cannot reach {place}: {cause}"))
                .advise(advice)
        })?;
        let mut channel = Channel(BufReader::new(stream));
        let mut enter = || {
            channel.write(card)?;
            let (own, cards): (usize, Vec<Card>) = channel.read(SITTING)?;
            ensure!((1..cards.len()).contains(&own), "its answer makes no sense");
            Ok((own, cards))
        };
        let (own, cards) = enter().map_err(|error: anyhow::Error| {
            let detail = format!("{here} and {place} cannot work together: {error}");
            Status::Broken
                .of("meeting", detail)
                .advise("Run the same version of `selvedge doctor` on both.")
        })?;
        Ok(Self { cards, own, absent: 0, channels: vec![channel] })
    }

    /// Hands in this host's trials, and gives the findings. Only the leader calls `judge`.
    pub fn conclude(
        &mut self,
        own: Vec<Trial>,
        judge: impl FnOnce(&[Option<Vec<Trial>>]) -> Vec<Finding>,
    ) -> Result<Vec<Finding>> {
        if !self.leads() {
            let leader = &mut self.channels[0];
            return leader
                .write(&own)
                .and_then(|()| leader.read(SITTING))
                .context("the leading host is lost");
        }
        let others = self.channels.iter_mut().map(|channel| channel.read(SITTING).ok());
        let findings = judge(&Vec::from_iter(std::iter::once(Some(own)).chain(others)));
        self.channels.iter().for_each(|channel| _ = channel.write(&findings));
        Ok(findings)
    }
}
