//! A tagged ping-pong between two threads: `cargo run --release --example ping_pong`.

use std::time::Instant;

use selvedge::{Endpoint, Filter, Peer, Result};

const ROUNDS: u32 = 500_000;

fn play(endpoint: &Endpoint, peer: Peer) -> Result<()> {
    let mut buffer = vec![0; 8];
    for _ in 0..ROUNDS {
        let ball = endpoint.receive(Filter::tag(1), buffer).wait()?;
        endpoint.inject(peer, 1, ball.bytes())?;
        buffer = ball.buffer;
    }
    Ok(())
}

fn main() -> Result<()> {
    let (ping, pong) = (Endpoint::builder().spin().open()?, Endpoint::builder().spin().open()?);
    let (to_pong, to_ping) = (ping.peer(pong.address())?, pong.peer(ping.address())?);
    let start = Instant::now();
    ping.inject(to_pong, 1, b"the ball")?;
    std::thread::scope(|scope| {
        let partner = scope.spawn(|| play(&pong, to_ping));
        play(&ping, to_pong)?;
        println!("{:?} one way", start.elapsed() / (2 * ROUNDS));
        partner.join().expect("the other thread panicked")
    })
}
