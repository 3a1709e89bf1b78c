//! Connecting two hosts. The caller opens a connection for each library, and the listener puts a
//! worker behind each. A caller never names a file to load.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::control::{self, PATIENCE, dial, with_port};
use crate::worker::{Pair, Worker, start_on};

const GREETING: &[u8] = b"selvedge bench 1";

/// Swaps greetings, and returns how many libraries the other side has.
fn greet(stream: &mut TcpStream, libraries: usize) -> Result<usize> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(&[GREETING, &[libraries as u8]].concat())?;
    let mut heard = [0; GREETING.len() + 1];
    let greeted = stream.read_exact(&mut heard).is_ok() && heard.starts_with(GREETING);
    ensure!(greeted, "the other side is not this version of selvedge bench");
    stream.set_read_timeout(None)?;
    Ok(heard[GREETING.len()].into())
}

pub fn listen(place: &str, libraries: &[&Path]) -> Result<()> {
    let listener = control::listen(place)?;
    eprintln!("selvedge: waiting on {} for `selvedge bench --connect`", listener.local_addr()?);
    let mut workers = Vec::new();
    loop {
        let (mut stream, caller) = listener.accept()?;
        match greet(&mut stream, libraries.len()) {
            Err(error) => eprintln!("selvedge: ignoring {caller}: {error}"),
            Ok(wanted) => {
                let has_enough = wanted <= libraries.len();
                ensure!(has_enough, "{caller} gave --against, so this side needs it too");
                workers.push(start_on(stream.into(), libraries[workers.len()])?);
                if workers.len() >= wanted {
                    break;
                }
            }
        }
    }
    for mut worker in workers {
        ensure!(worker.wait()?.success(), "a worker process failed");
    }
    Ok(())
}

pub fn connect(host: &str, libraries: &[&Path], node: Option<String>) -> Result<Vec<Pair>> {
    let place = with_port(host);
    let pair = |library: &&Path| {
        let mut stream = dial(&place)
            .with_context(|| format!("cannot reach `selvedge bench --listen` at {place}"))?;
        let offered = greet(&mut stream, libraries.len())?;
        ensure!(offered >= libraries.len(), "give --against to the listening side too");
        let address = node.clone().unwrap_or(stream.local_addr()?.ip().to_canonical().to_string());
        let mut local = Worker::local(library, Some(address))?;
        local.any_rail = node.is_none();
        Ok(Pair([local, Worker::remote(stream)?]))
    };
    libraries.iter().map(pair).collect()
}
