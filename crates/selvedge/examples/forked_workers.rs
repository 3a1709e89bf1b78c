//! Workers forked from a parent whose endpoint is in use. They share out jobs with a remote counter.
//!
//! `cargo run --release --example forked_workers`

use std::net::SocketAddr;

use fork::Fork;
use selvedge::{Access, Endpoint, Filter, RemoteMemory, Result, Update};

const WORKERS: usize = 4;
const JOBS: u64 = 1000;

fn work(parent: SocketAddr, counter: RemoteMemory) -> Result<()> {
    let endpoint = Endpoint::open()?;
    let (parent, mut sum) = (endpoint.peer(parent)?, 0_u64);
    while let job @ ..JOBS = endpoint.update(parent, counter, 0, Update::Add(1)).wait()? {
        sum += job * job;
    }
    endpoint.inject(parent, 0, &sum.to_le_bytes())
}

fn main() -> std::io::Result<()> {
    let parent = Endpoint::open()?;
    let counter = parent.expose(vec![0; 8], Access::ReadWrite)?;
    for _ in 0..WORKERS {
        if let Fork::Child = fork::fork().map_err(|_| std::io::Error::last_os_error())? {
            // Returning drops the inherited endpoint, which leaves the parent's alone.
            return Ok(work(parent.address(), counter.remote())?);
        }
    }
    let mut total = 0;
    for _ in 0..WORKERS {
        let sum = parent.receive(Filter::ANY, vec![0; 8]).wait()?;
        total += u64::from_le_bytes(sum.bytes().try_into().map_err(std::io::Error::other)?);
    }
    assert_eq!(total, (0..JOBS).map(|job| job * job).sum());
    println!("{WORKERS} workers made {total}");
    Ok(())
}
