//! How an endpoint behaves, whatever its transports.

use crate::{Mpi, flags};

/// How an endpoint behaves, whatever its transport.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// What peers may do to the domain's regions by this endpoint: `REMOTE_READ` and `REMOTE_WRITE`.
    pub remote_access: u64,
    /// Whether later operations must wait for a write that the peer has to come and fetch. It is what
    /// the read-, write- and send-after-write orders cost.
    pub ordered_writes: bool,
    /// Whether completions say who sent a message.
    pub report_sources: bool,
    /// Whether a message from a peer that is not in the address vector completes as a failure.
    pub report_strangers: bool,
    /// Whether every peer that reaches the endpoint is put in the address vector.
    pub enrol_peers: bool,
    /// Whether the service thread makes progress when the program does not.
    pub auto_progress: bool,
    /// Whether a waitable queue or counter may be added after the endpoint is enabled.
    pub may_block: bool,
    /// The MPI that opened it, for those who look at it from outside.
    pub mpi: Option<Mpi>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            remote_access: flags::REMOTE_READ | flags::REMOTE_WRITE,
            ordered_writes: true,
            report_sources: false,
            report_strangers: false,
            enrol_peers: false,
            auto_progress: false,
            may_block: false,
            mpi: None,
        }
    }
}
