//! Sends, receives, exposes and reads buffers in GPU memory, and checks every byte.

#![forbid(unsafe_code)]

use std::error::Error;

use selvedge::{Access, Endpoint, Filter, GpuBuffer};

fn main() -> Result<(), Box<dyn Error>> {
    GpuBuffer::availability()?;
    let open = || Endpoint::builder().listen(([127, 0, 0, 1], 0)).background_progress().open();
    let (here, there) = (open()?, open()?);
    let peer = here.peer(there.address())?;

    for len in [0, 100, 20_000, 3 << 20] {
        let bytes: Vec<u8> = (0..len).map(|index| (index % 251) as u8).collect();
        let mut outgoing = GpuBuffer::new(0, len)?;
        outgoing.write_at(0, &bytes)?;

        let receiving = there.receive(Filter::tag(1), GpuBuffer::new(0, len)?);
        here.send(peer, 1, outgoing).wait()?;
        let exposed = there.expose(receiving.wait()?.buffer, Access::Read)?;
        let fetched = here.read(peer, exposed.remote(), 0, GpuBuffer::new(0, len)?).wait()?;

        let (mut at_peer, mut back) = (vec![0; len], vec![0; len]);
        exposed.read_at(0, &mut at_peer)?;
        fetched.read_at(0, &mut back)?;
        assert!(at_peer == bytes && back == bytes);
        assert!(fetched.read_at(1, &mut back).is_err() || len == 0);
    }
    println!("GPU buffers went there and back");
    Ok(())
}
