//! The exchange that opens a connection: a request, then an acceptance or a rejection, each with some data.
//!
//! It has the form that stock libfabric's `tcp` provider uses, so either end may be stock:
//!
//! | Bytes | Content |
//! |---|---|
//! | 0, 1 | The version, 3, and the kind |
//! | 2 to 4 | The length of the data, big-endian |
//! | 8 to 16 | Our mark, which stock neither reads nor sends back |
//! | 24 to 32 | 1 in the sender's byte order. Stock leaves it out of a rejection |
//!
//! If both ends have marked theirs, our own handshake follows on the same socket.

/// The most data that a greeting carries.
pub const MAX_DATA: usize = 256;

/// The first byte of every greeting, and of no handshake record.
pub const VERSION: u8 = 3;
const HEAD: usize = 32;

pub const REQUEST: u8 = 0;
pub const ACCEPT: u8 = 1;
pub const REJECT: u8 = 6;

/// Whose greeting it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Speaker {
    /// An endpoint of stock libfabric, of any type.
    Stock,
    /// A connected endpoint of Selvedge.
    Connected,
    /// One that reaches its peers by address.
    Addressed,
}

impl Speaker {
    /// It holds the kind, so that a request's mark cannot pass for an answer's.
    fn mark(self, kind: u8) -> [u8; 8] {
        match self {
            Self::Stock => [0; 8],
            ours => [b'S', b'L', b'V', b'G', kind, ours as u8, 0, 0],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting<'a> {
    pub kind: u8,
    pub speaker: Speaker,
    /// No longer than [`MAX_DATA`].
    pub data: &'a [u8],
}

/// What the first bytes from a peer amount to.
#[derive(Debug, PartialEq, Eq)]
pub enum Decoded<'a> {
    /// At least this many more are needed.
    Missing(usize),
    Whole(Greeting<'a>),
    /// With what is wrong.
    Foreign(&'static str),
}

impl<'a> Greeting<'a> {
    /// Stock reads each part with one call, so these bytes are to be sent with one.
    pub fn encode(&self) -> Vec<u8> {
        let (len, mark) = ((self.data.len() as u16).to_be_bytes(), self.speaker.mark(self.kind));
        let parts: [&[u8]; _] =
            [&[VERSION, self.kind], &len, &[0; 4], &mark, &[0; 8], &1_u64.to_le_bytes(), self.data];
        parts.concat()
    }

    pub fn decode(bytes: &'a [u8]) -> Decoded<'a> {
        if !matches!(bytes, [] | [VERSION] | [VERSION, REQUEST | ACCEPT | REJECT, ..]) {
            return Decoded::Foreign("it speaks neither Selvedge's protocol nor that of tcp");
        }
        let Some((head, rest)) = bytes.split_first_chunk::<HEAD>() else {
            return Decoded::Missing(HEAD - bytes.len());
        };
        let (kind, len) = (head[1], usize::from(u16::from_be_bytes([head[2], head[3]])));
        let is_marked = |speaker: &Speaker| head[8..16] == speaker.mark(kind);
        let speaker = [Speaker::Connected, Speaker::Addressed].into_iter().find(is_marked);
        if len > MAX_DATA {
            Decoded::Foreign("its greeting is too long")
        } else if kind != REJECT && head[24..] != 1_u64.to_le_bytes() {
            Decoded::Foreign("it is not little-endian")
        } else if let Some(data) = rest.get(..len) {
            Decoded::Whole(Self { kind, speaker: speaker.unwrap_or(Speaker::Stock), data })
        } else {
            Decoded::Missing(len - rest.len())
        }
    }
}
