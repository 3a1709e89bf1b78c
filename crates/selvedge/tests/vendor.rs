//! The vendor transport, with Debian's libfabric standing in for a vendor's.

mod common;

use std::env;
use std::path::Path;
use std::process::Command;

use common::*;
use selvedge::*;

const NAME: &str = "the_vendor_library_carries_the_traffic";
/// Set in the process that moves the traffic, since settings and statistics belong to a process.
const CASE: &str = "VENDOR_TEST_CASE";

fn exchange(here: &Endpoint, peer: Peer, there: &Endpoint) {
    for len in [8, 1 << 20] {
        let arrival = there.receive(Filter::tag(1), vec![0; len]);
        finish(here.send(peer, 1, bytes(len))).unwrap();
        let message = finish(arrival).unwrap();
        let echo = here.receive(Filter::tag(2), vec![0; len]);
        finish(there.send(message.from, 2, message.buffer)).unwrap();
        assert!(finish(echo).unwrap().bytes() == bytes(len));
    }
}

fn play(case: &str) {
    let mut builder = local().without(Transport::Shm).background_progress();
    if case == "without" {
        builder = builder.without(Transport::Vendor);
    }
    if case == "connections" {
        let listener = builder.clone().listener("127.0.0.1:0").unwrap();
        let address = listener.address().unwrap();
        let server = std::thread::spawn(move || listener.accept().unwrap());
        let client = builder.connect(address).unwrap();
        exchange(&client, client.other_end(), &server.join().unwrap());
    } else {
        let [here, there] = [(); 2].map(|()| builder.clone().open().unwrap());
        exchange(&here, here.peer(there.address()).unwrap(), &there);
    }
}

#[test]
fn the_vendor_library_carries_the_traffic() {
    if let Ok(case) = env::var(CASE) {
        return play(&case);
    }
    let library = format!("/usr/lib/{}-linux-gnu/libfabric.so.1", env::consts::ARCH);
    if !Path::new(&library).exists() {
        assert!(env::var_os("CI").is_none(), "{library} is missing");
        return eprintln!("skipped: {library} is missing");
    }
    for (case, transport) in
        [("endpoints", "vendor"), ("connections", "vendor"), ("without", "tcp")]
    {
        let run = Command::new(env::current_exe().unwrap())
            .args(["--exact", NAME, "--nocapture"])
            .envs([(CASE, case), ("SELVEDGE_STATS", "1"), ("SELVEDGE_VENDOR_LIBRARY", &library)])
            .env("SELVEDGE_VENDOR_PROVIDER", "tcp;ofi_rxm")
            .env_remove("SELVEDGE_TRANSPORTS")
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&run.stderr);
        let carried = format!("selvedge: {transport} sent=2 received=2 ");
        assert!(run.status.success() && report.matches(&carried).count() == 2, "{case}: {report}");
    }
}
