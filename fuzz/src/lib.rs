//! Each target feeds arbitrary bytes to one family of decoders, and panics if a promise is broken.
//!
//! `fuzz/run` drives them with libFuzzer. An input that once broke something goes in
//! `findings/TARGET-NAME`, and the tests replay it.

mod c_api;
mod frames;
mod handshake;
mod stock;

use selvedge_protocol::greeting::{Decoded, Greeting};
use selvedge_protocol::handshake::Record;

/// The target with this name.
pub fn target(name: &str) -> Option<fn(&[u8])> {
    Some(match name {
        "frames" => frames::frames,
        "handshakes" => handshakes,
        "dials" => handshake::handshake,
        "stock" => stock::frames,
        "rings" => selvedge_transport::fuzzing::ring,
        "streams" => selvedge_transport::fuzzing::stream,
        "addresses" => c_api::addresses,
        "variables" => c_api::variables,
        _ => return None,
    })
}

/// What is accepted must survive being sent on.
fn handshakes(stream: &[u8]) {
    greeting(stream);
    records(stream);
    selvedge_verbs::fuzz_lane_addresses(stream);
    selvedge_vendor::fuzz_lane_addresses(stream);
}

/// Reads a greeting as a socket would give it.
fn greeting(stream: &[u8]) {
    let mut have = 0;
    while let Some(decoded) = stream.get(..have).map(Greeting::decode) {
        match decoded {
            Decoded::Missing(missing @ 1..=256) => have += missing,
            Decoded::Missing(_) => panic!("a peer sized a read"),
            Decoded::Whole(whole) => {
                return assert_eq!(Greeting::decode(&whole.encode()), Decoded::Whole(whole));
            }
            Decoded::Foreign(_) => return,
        }
    }
}

/// Reads the records of a lane's handshake likewise.
fn records(mut stream: &[u8]) {
    let mut have = 0;
    while let Some(Ok(missing)) = stream.get(..have).map(Record::missing) {
        assert!(have + missing < 16 << 10, "a peer sized an allocation");
        have += missing;
        if missing == 0 {
            let Ok(record) = Record::decode(&stream[..have]) else { return };
            assert_eq!(Record::decode(&record.encode()), Ok(record));
            (stream, have) = (&stream[have..], 0);
        }
    }
}
