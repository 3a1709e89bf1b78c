//! The handshake's records, and the proof of the key.
//!
//! A record is `SLVG`, a version byte, a spare byte, a 16-bit length and a body in `postcard`'s form.
//! That prefix never changes, so that any two versions can tell each other apart.

use std::net::SocketAddr;

use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::Name;
use crate::rails::RailAddress;

const MAGIC: [u8; 4] = *b"SLVG";
/// The version of the handshake, the frames and the shared-memory layout together.
pub const VERSION: u8 = 6;
/// The bytes before a record's body.
const PREFIX_LEN: usize = 8;
const MAX_BODY: usize = 8192;

/// Why bytes are not a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    /// They do not start as ours do.
    #[error("the peer does not speak Selvedge's protocol")]
    Stranger,
    /// They are of another version.
    #[error("the peer speaks wire version {0} and we speak {VERSION}")]
    Version(u8),
    /// The body is too long, too short or nonsense.
    #[error("the peer's handshake is malformed")]
    Body,
}

/// Why a lane was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// Both ends dialled at once, and the other lane is to be kept.
    #[error("the two endpoints already have a lane")]
    Duplicate,
    /// The proofs differ.
    #[error(
        "the two endpoints have different keys; give both the same auth_key or SELVEDGE_AUTH_KEY, \
         or for an MPI job copy ~/.config/selvedge/job-key to every host"
    )]
    Key,
    /// One end wants a transport that the other lacks.
    #[error("the two endpoints have no transport in common")]
    Transport,
    /// The refuser could not read our record.
    #[error("the peer could not read our handshake")]
    Unreadable,
    /// The refuser has yet to let go of an earlier connection. The caller tries again soon.
    #[error("the peer still has an earlier connection")]
    Early,
    /// The refuser has no lane with the token that was to be resumed.
    #[error("the peer has given up the lane")]
    Forgotten,
}

/// Who is speaking.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    /// Random for each opened endpoint, so that a restart at the same name shows.
    pub instance: u64,
    /// Random for each handshake.
    pub nonce: [u8; 16],
    /// Where the speaker listens.
    pub name: Name,
    /// The transports that it can use on this lane, best first.
    pub transports: Vec<String>,
    /// Every address at which it listens.
    pub rails: Vec<RailAddress>,
    /// Its end of this connection as it sees it, which shows whether addresses are translated.
    pub from: Option<SocketAddr>,
    /// It says that no call can reach it.
    pub is_firewalled: bool,
}

/// A proof of the key, and the transport to use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// An HMAC of both `Hello`s.
    pub proof: [u8; 32],
    /// The dialler wants this lane even if there is another.
    pub insist: bool,
    /// Present for a lane that can outlive its connection.
    pub resumption: Option<Resumption>,
    /// Present if the connection is to be a further one of a lane that is up.
    pub branching: Option<Branching>,
    /// The transport's name.
    pub transport: String,
    /// Whatever that transport needs to reach the speaker.
    pub lane_address: Vec<u8>,
}

/// Which lane a connection is to carry on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resumption {
    /// What the first dialler derived from its first `Hello`s. The other end flips its lowest bit.
    pub token: u64,
    /// How many connections the lane has had. It shows up a call that a later one has overtaken.
    /// With none, the speaker has never had the lane up, though the other end may have.
    pub connections: u32,
}

/// Which lane a connection is to be a branch of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Branching {
    /// See [`Resumption::token`].
    pub token: u64,
    /// It ends with its handshake. Otherwise it is a stripe.
    pub is_probe: bool,
}

/// One step of the handshake.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Record {
    /// The first record each way.
    Hello(Hello),
    /// The second record each way.
    Terms(Terms),
    /// Whether the dialler's transport could use the acceptor's lane address. If not, frames go by TCP.
    /// The acceptor says it back.
    Go(bool),
    /// The last record.
    Refuse(Refusal),
}

impl Record {
    /// The wire form, prefix included.
    pub fn encode(&self) -> Vec<u8> {
        let body = postcard::to_allocvec(self).expect("every length is known");
        [&MAGIC[..], &[VERSION, 0], &(body.len() as u16).to_le_bytes(), &body].concat()
    }

    /// How many more bytes must follow `bytes` before they are a whole record. Reading no more than
    /// that leaves the frames behind it in the socket.
    pub fn missing(bytes: &[u8]) -> Result<usize, Malformed> {
        if !bytes.iter().zip(MAGIC).all(|(&byte, magic)| byte == magic) {
            return Err(Malformed::Stranger);
        }
        let Some(&[.., version, _, low, high]) = bytes.first_chunk::<PREFIX_LEN>() else {
            return Ok(PREFIX_LEN - bytes.len());
        };
        match usize::from(u16::from_le_bytes([low, high])) {
            _ if version != VERSION => Err(Malformed::Version(version)),
            len @ ..=MAX_BODY => (PREFIX_LEN + len).checked_sub(bytes.len()).ok_or(Malformed::Body),
            _ => Err(Malformed::Body),
        }
    }

    /// Reads exactly one whole record.
    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        if Self::missing(bytes)? > 0 {
            return Err(Malformed::Body);
        }
        match postcard::take_from_bytes(&bytes[PREFIX_LEN..]) {
            Ok((record, [])) => Ok(record),
            _ => Err(Malformed::Body),
        }
    }
}

/// Which end of a handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It opens the connection.
    Dialler,
    /// It answers.
    Acceptor,
}

/// Both `Hello`s in the order in which they crossed the wire. A proof holds for these alone, so it
/// cannot be replayed, and it tells nothing of the key.
#[derive(Debug, Default)]
pub struct Transcript(Vec<u8>);

impl Transcript {
    /// Adds a `Hello`.
    pub fn add(&mut self, record: &[u8]) {
        self.0.extend(record);
    }

    /// Whether neither end has said `Hello`.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What a dialler may call its lane.
    pub fn token(&self) -> u64 {
        crate::frame::word(&Sha256::digest(&self.0), 0).unwrap_or(0)
    }

    /// What the end in `role` sends to show that it has `key`.
    pub fn prove(&self, key: &[u8], role: Role) -> [u8; 32] {
        self.mac(key, role).finalize().into_bytes().into()
    }

    /// Checks the proof from the end in `role`, in constant time.
    pub fn verify(&self, key: &[u8], role: Role, proof: &[u8; 32]) -> bool {
        self.mac(key, role).verify_slice(proof).is_ok()
    }

    fn mac(&self, key: &[u8], role: Role) -> Hmac<Sha256> {
        // HMAC pads a key with zeroes, so its length is hashed too.
        Hmac::<Sha256>::new_from_slice(key)
            .expect("HMAC takes a key of any length")
            .chain_update((key.len() as u64).to_le_bytes())
            .chain_update([role as u8])
            .chain_update(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hello(name: Name) -> Record {
        let transports = vec!["verbs".into(), "tcp".into()];
        let rails = vec![RailAddress { ip: [192, 0, 2, 1].into(), megabits: 100 }];
        let (from, is_firewalled) = ("192.0.2.1:9".parse().ok(), true);
        Record::Hello(Hello {
            instance: 7,
            nonce: [3; 16],
            name,
            transports,
            rails,
            from,
            is_firewalled,
        })
    }

    #[test]
    fn records_survive_the_wire_and_no_part_of_one_passes_for_whole() {
        let (transport, resumption) = ("shm".into(), Some(Resumption { token: 5, connections: 2 }));
        let (branching, lane_address) = (Some(Branching { token: 6, is_probe: true }), vec![1]);
        let terms =
            Terms { proof: [9; 32], insist: true, resumption, branching, transport, lane_address };
        for record in [
            hello(Name::Ip("[fe80::1%2]:80".parse().unwrap())),
            hello(Name::Multihomed("192.0.2.1:7".parse().unwrap(), [9.into(), 0.into()])),
            hello(Name::Local("fi_shm://a".into())),
            Record::Terms(terms),
            Record::Go(true),
            Record::Refuse(Refusal::Key),
        ] {
            let bytes = record.encode();
            assert_eq!(Record::decode(&bytes), Ok(record));
            for len in 0..bytes.len() {
                assert!((1..=bytes.len() - len).contains(&Record::missing(&bytes[..len]).unwrap()));
                assert_eq!(Record::decode(&bytes[..len]), Err(Malformed::Body));
            }
        }
    }

    #[test]
    fn strangers_and_other_versions_are_told_apart() {
        assert_eq!(Record::missing(b"G"), Err(Malformed::Stranger));
        assert_eq!(Record::missing(b"SLVG\x09\0\0\0"), Err(Malformed::Version(9)));
        assert_eq!(Record::missing(b"SLVG\x06\0\xff\xff"), Err(Malformed::Body));
    }

    #[test]
    fn a_proof_holds_for_one_key_role_and_transcript() {
        let mut transcript = Transcript::default();
        transcript.add(b"greetings");
        let proof = transcript.prove(b"key", Role::Dialler);
        assert!(transcript.verify(b"key", Role::Dialler, &proof));
        assert!(!transcript.verify(b"key\0", Role::Dialler, &proof));
        assert!(!transcript.verify(b"key", Role::Acceptor, &proof));
        assert!(!Transcript::default().verify(b"key", Role::Dialler, &proof));
    }
}
