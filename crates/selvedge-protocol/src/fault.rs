//! Why a lane ends.

/// Why a lane went down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("the peer closed its endpoint or died")]
    Closed,
    /// The peer may well live.
    #[error("the connection was reset")]
    Reset,
    #[error("the connection broke, and the peer has given it up")]
    Forgotten,
    #[error("nobody listens at that address")]
    Unreachable,
    #[error("the peer's host is silent (SELVEDGE_PEER_TIMEOUT)")]
    TimedOut,
    /// The peer may be within reach over another.
    #[error("its rail is silent")]
    Silent,
    /// It has another key, user, version or set of transports.
    #[error("the peer refused us")]
    Refused,
    #[error("the peer broke the protocol")]
    ProtocolViolation,
    /// A system call or a device failed with this `errno`.
    #[error("{}", std::io::Error::from_raw_os_error(*.0))]
    System(i32),
}
