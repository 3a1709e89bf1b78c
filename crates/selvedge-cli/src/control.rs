//! The connections over which two `selvedge` commands work together.

use std::io::{self, BufRead, ErrorKind, Write};
use std::net::{IpAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub const PORT: &str = "47593";
pub const PATIENCE: Duration = Duration::from_secs(10);

/// Adds the usual port to a host that has none.
pub fn with_port(host: &str) -> String {
    match host.parse() {
        Ok(IpAddr::V6(address)) => format!("[{address}]:{PORT}"),
        _ if host.contains(':') && !host.ends_with(']') => host.into(),
        _ => format!("{host}:{PORT}"),
    }
}

/// Listens at a port on every address, or at one address.
pub fn listen(place: &str) -> Result<TcpListener> {
    let at_port =
        |port| TcpListener::bind(("::", port)).or_else(|_| TcpListener::bind(("0.0.0.0", port)));
    let listener = place.parse().map_or_else(|_| TcpListener::bind(with_port(place)), at_port);
    listener.with_context(|| format!("cannot listen on {place}"))
}

/// The two sides are often started together, so a refusal is retried for a while.
pub fn dial(place: &str) -> io::Result<TcpStream> {
    let addresses: Vec<_> = place.to_socket_addrs()?.collect();
    let start = Instant::now();
    loop {
        let mut failure: io::Error = ErrorKind::AddrNotAvailable.into();
        for address in &addresses {
            match TcpStream::connect_timeout(address, PATIENCE) {
                Ok(stream) => return Ok(stream),
                Err(error) => failure = error,
            }
        }
        if failure.kind() != ErrorKind::ConnectionRefused || start.elapsed() > PATIENCE {
            return Err(failure);
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}

pub fn write_line(mut to: impl Write, message: &impl Serialize) -> Result<()> {
    to.write_all((serde_json::to_string(message)? + "\n").as_bytes())?;
    Ok(to.flush()?)
}

/// `None` when the other side has closed.
pub fn read_line<T: DeserializeOwned>(from: impl BufRead, longest: u64) -> Result<Option<T>> {
    let mut line = String::new();
    if from.take(longest).read_line(&mut line)? == 0 {
        return Ok(None);
    }
    serde_json::from_str(&line).context("the other side is not this version of selvedge")
}
