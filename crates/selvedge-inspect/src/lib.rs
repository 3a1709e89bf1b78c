//! What a running process tells `selvedge why` and `selvedge top`. Plain data, and no I/O.
//!
//! A process that has an endpoint listens on one abstract Unix socket, named by [`socket_name`]. It answers
//! a caller of its own user with one [`Snapshot`], and hangs up. The caller sends nothing.

#![forbid(unsafe_code)]

mod snapshot;

pub use snapshot::*;

/// Raised whenever a type of the snapshot changes.
const VERSION: u8 = 1;

/// The name of a process's socket. The `nonce` keeps anyone else from taking it first.
pub fn socket_name(user: u32, pid: u32, nonce: u64) -> String {
    format!("selvedge-inspect-{user}-{pid}-{nonce:016x}")
}

/// The pid that a name claims, if it is one of `user`'s.
pub fn claimed_pid(name: &str, user: u32) -> Option<u32> {
    let rest = name.strip_prefix("selvedge-inspect-")?.strip_prefix(&format!("{user}-"))?;
    rest.split_once('-')?.0.parse().ok()
}

/// Why an answer is no snapshot.
#[derive(Debug, PartialEq, Eq)]
pub enum Unreadable {
    OtherVersion,
    CutShort,
}

impl Snapshot {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, vec![VERSION]).unwrap_or_default()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        match bytes {
            [VERSION, rest @ ..] => postcard::from_bytes(rest).map_err(|_| Unreadable::CutShort),
            [] => Err(Unreadable::CutShort),
            _ => Err(Unreadable::OtherVersion),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_answer_of_this_version_is_read() {
        let endpoint = Endpoint { peers: vec![Peer::default()], ..Endpoint::default() };
        let mut bytes = Snapshot { endpoints: vec![endpoint], ..Snapshot::default() }.encode();
        assert_eq!(Snapshot::decode(&bytes).unwrap().endpoints[0].peers.len(), 1);
        for len in 0..bytes.len() {
            assert_eq!(Snapshot::decode(&bytes[..len]).err(), Some(Unreadable::CutShort));
        }
        bytes[0] += 1;
        assert_eq!(Snapshot::decode(&bytes).err(), Some(Unreadable::OtherVersion));
    }

    #[test]
    fn a_name_belongs_to_one_user() {
        let name = socket_name(100, 42, 7);
        assert_eq!([100, 10, 1000].map(|user| claimed_pid(&name, user)), [Some(42), None, None]);
    }
}
