//! What the 64 bits of a tag mean to the MPI that made it.
//!
//! | MPI | Its tag | Communicator | Protocol |
//! |---|---|---|---|
//! | Open MPI 4 and 5 | Bits 0 to 31, negative in a collective | From bit 34 | Bit 32: synchronous; bit 33: an acknowledgement |
//! | MPICH 5 | Bits 0 to 30 | Bits 35 to 50; bit 31 is set in a collective | Bit 51: an acknowledgement; bits 52 and 53: its own traffic; bits 54 and 55: synchronous, rendezvous |
//!
//! Both put the sender's rank in the completion data, as they do on any provider that has room for it.

use std::fmt;

use selvedge_inspect::Mpi;

use crate::look::report::Endpoint;

const OPEN_MPI_PROTOCOL: u64 = 3 << 32;
const MPICH_TAG: u64 = (1 << 31) - 1;
/// The protocol bits that a receive ignores.
const MPICH_MODES: u64 = 3 << 54;

#[derive(Clone, Copy)]
pub enum Layout {
    Plain,
    OpenMpi,
    Mpich,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Meaning {
    Untagged,
    Plain {
        tag: u64,
        ignore: u64,
    },
    /// With no tag, it is `MPI_ANY_TAG`. Communicator 0 is `MPI_COMM_WORLD`.
    Program {
        tag: Option<u64>,
        communicator: u64,
    },
    Collective {
        communicator: u64,
    },
    /// The answer to a send that ends only when it has been received.
    Acknowledgement {
        tag: u64,
        communicator: u64,
    },
    Internal,
}

impl Layout {
    /// Another version or setting of an MPI ignores other bits, and its tags are then shown as they are.
    pub fn of(endpoint: &Endpoint) -> Self {
        let fits =
            |is_known: fn(u64) -> bool| endpoint.receives.iter().all(|it| is_known(it.ignore));
        match endpoint.mpi {
            Some(Mpi::OpenMpiTagged) if fits(|it| it & !OPEN_MPI_PROTOCOL < 1 << 32) => {
                Self::OpenMpi
            }
            Some(Mpi::Mpich) if fits(|it| [0, MPICH_MODES].contains(&(it & !MPICH_TAG))) => {
                Self::Mpich
            }
            _ => Self::Plain,
        }
    }

    pub fn decode(self, bits: Option<u64>, ignore: u64) -> Meaning {
        let Some(bits) = bits else { return Meaning::Untagged };
        let (communicator, is_collective, is_acknowledgement) = match self {
            Self::Plain => return Meaning::Plain { tag: bits & !ignore, ignore },
            Self::Mpich if bits & 3 << 52 != 0 => return Meaning::Internal,
            Self::Mpich => (bits >> 35 & 0xffff, bits & 1 << 31 != 0, bits & 1 << 51 != 0),
            Self::OpenMpi => (bits >> 34, bits & 1 << 31 != 0, bits & 1 << 33 != 0),
        };
        let tag = bits & MPICH_TAG;
        match (is_collective, is_acknowledgement) {
            (true, _) => Meaning::Collective { communicator },
            (_, true) => Meaning::Acknowledgement { tag, communicator },
            _ => Meaning::Program { tag: (ignore & MPICH_TAG == 0).then_some(tag), communicator },
        }
    }
}

impl Meaning {
    /// Whether the program chose it.
    pub fn is_the_programs(self) -> bool {
        matches!(self, Self::Plain { .. } | Self::Program { .. } | Self::Untagged)
    }
}

fn number(value: u64) -> String {
    if value < 1 << 32 { value.to_string() } else { format!("{value:#x}") }
}

/// It follows "a message with".
impl fmt::Display for Meaning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let communicator = match *self {
            Self::Untagged => return write!(f, "no tag"),
            Self::Internal => return write!(f, "a tag of the MPI's own"),
            Self::Plain { ignore: u64::MAX, .. } => return write!(f, "any tag"),
            Self::Plain { tag, ignore: 0 } => return write!(f, "tag {}", number(tag)),
            Self::Plain { tag, ignore } => {
                return write!(f, "tag {} (ignoring {ignore:#x})", number(tag));
            }
            Self::Program { tag: None, communicator } => {
                write!(f, "any tag").map(|()| communicator)
            }
            Self::Program { tag: Some(tag), communicator }
            | Self::Acknowledgement { tag, communicator } => {
                write!(f, "tag {tag}").map(|()| communicator)
            }
            Self::Collective { communicator } => {
                write!(f, "a collective's tag").map(|()| communicator)
            }
        };
        match communicator? {
            0 => Ok(()),
            communicator => write!(f, " in communicator {communicator}"),
        }
    }
}
