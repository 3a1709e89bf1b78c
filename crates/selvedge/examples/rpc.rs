//! An RPC server on tokio. A request carries only a handle, and the server moves the bulk data itself.
//!
//! `cargo run --release --example rpc`

use selvedge::{Access, Endpoint, Filter, Peer, RemoteMemory, Result};

const REQUEST: u64 = 1;
const REPLY: u64 = 2;
/// A request names its own length, so a server sets a limit.
const LARGEST: usize = 64 << 20;

async fn serve(server: Endpoint) -> Result<()> {
    loop {
        let request = server.receive(Filter::tag(REQUEST), vec![0; 16]).await?;
        let Ok(handle) = request.bytes().try_into().map(RemoteMemory::from_bytes) else { continue };
        let server = server.clone();
        tokio::spawn(async move {
            let done =
                handle.len() <= LARGEST && shout(&server, request.from, handle).await.is_ok();
            server.inject(request.from, REPLY, &[done.into()])
        });
    }
}

/// Turns the client's text to upper case, in place.
async fn shout(server: &Endpoint, client: Peer, handle: RemoteMemory) -> Result<()> {
    let mut text = server.read(client, handle, 0, vec![0; handle.len()]).await?;
    text.make_ascii_uppercase();
    server.write(client, handle, 0, text).await.map(drop)
}

async fn call(address: std::net::SocketAddr, text: Vec<u8>) -> Result<Option<Vec<u8>>> {
    let client = Endpoint::open()?;
    let (server, bulk) = (client.peer(address)?, client.expose(text, Access::ReadWrite)?);
    client.deliver(server, REQUEST, bulk.remote().to_bytes().to_vec()).await?;
    let reply = client.receive(Filter::tag(REPLY).from(server), vec![0]).await?;
    Ok((reply.bytes() == [1]).then(|| bulk.into_inner()))
}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let server = Endpoint::open()?;
    let calls = [1, 1000, 1_000_000]
        .map(|count| (count, tokio::spawn(call(server.address(), b"weft ".repeat(count)))));
    tokio::spawn(serve(server));
    for (count, call) in calls {
        assert!(call.await?? == Some(b"WEFT ".repeat(count)));
        println!("{} bytes went there and back", 5 * count);
    }
    Ok(())
}
