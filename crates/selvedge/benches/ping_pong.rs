//! The yardstick's 8-byte latency through the Rust API, on the same footing: two processes pinned to the
//! first two usable CPUs, and the median of nine slices. Prints nanoseconds one way.

use std::error::Error;
use std::process::Command;
use std::time::Instant;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use selvedge::{Endpoint, Filter, Peer};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const WARM_UP: usize = 4;
const SLICES: usize = 9;
const ROUNDS: u64 = 100_000;
/// Gives the second process the address of the first.
const PARTNER: &str = "PING_PONG_PARTNER";

fn pin_to_usable_cpu(skip: usize) -> Result {
    let (usable, mut one) = (sched_getaffinity(None)?, CpuSet::new());
    let cpu = (0..CpuSet::MAX_CPU).filter(|&cpu| usable.is_set(cpu)).nth(skip);
    one.set(cpu.ok_or("two CPUs are needed")?);
    Ok(sched_setaffinity(None, &one)?)
}

/// Plays one slice, and returns the time of one message.
fn play(endpoint: &Endpoint, peer: Peer, leads: bool) -> Result<f64> {
    let (start, mut buffer) = (Instant::now(), vec![0; 8]);
    for stamp in (0..ROUNDS).map(u64::to_ne_bytes) {
        if leads {
            endpoint.inject(peer, 1, &stamp)?;
        }
        let ball = endpoint.receive(Filter::tag(1), buffer).wait()?;
        assert!(ball.bytes() == stamp, "a message arrived damaged or out of order");
        if !leads {
            endpoint.inject(peer, 1, &stamp)?;
        }
        buffer = ball.buffer;
    }
    Ok(start.elapsed().as_nanos() as f64 / (2 * ROUNDS) as f64)
}

fn follow(endpoint: &Endpoint, address: &str) -> Result {
    pin_to_usable_cpu(0)?;
    let peer = endpoint.peer(address.parse()?)?;
    endpoint.inject(peer, 0, &[])?;
    (0..WARM_UP + SLICES).try_for_each(|_| play(endpoint, peer, false).map(drop))
}

fn lead(endpoint: &Endpoint) -> Result {
    let address = endpoint.address().to_string();
    let mut follower = Command::new(std::env::current_exe()?).env(PARTNER, address).spawn()?;
    pin_to_usable_cpu(1)?;
    let peer = endpoint.receive(Filter::tag(0), Vec::new()).wait()?.from;
    let slices = (0..WARM_UP + SLICES).map(|_| play(endpoint, peer, true));
    let mut times = slices.collect::<Result<Vec<_>>>()?.split_off(WARM_UP);
    times.sort_by(f64::total_cmp);
    println!("{:.1}", times[SLICES / 2]);
    follower.wait()?.success().then_some(()).ok_or("the second process failed".into())
}

fn main() -> Result {
    let endpoint = Endpoint::builder().listen(([127, 0, 0, 1], 0)).spin().open()?;
    match std::env::var(PARTNER) {
        Ok(address) => follow(&endpoint, &address),
        Err(_) => lead(&endpoint),
    }
}
