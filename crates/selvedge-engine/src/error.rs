//! What can go wrong, and libfabric's number for it.

use std::io;

use selvedge_ffi as ffi;
use selvedge_process::Refused;
use selvedge_protocol::frame::Status;
use selvedge_transport::Fault;

/// The result of a call.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// Why a call or an operation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("not now; make progress and try again")]
    Again,
    #[error("the next entry in the queue is a failure")]
    Available,
    #[error("the time ran out")]
    TimedOut,
    #[error("the wait was interrupted")]
    Interrupted,
    #[error("that address is not in the address vector")]
    UnknownAddress,
    #[error("the peer is behind a firewall, and has no connection to us")]
    Firewalled,
    #[error("several peers behind NAT claim that address")]
    Ambiguous,
    #[error("the local and remote lengths differ, or there are too many pieces")]
    Lengths,
    #[error("the data is too long for this kind of operation")]
    TooLong,
    #[error("those flags cannot be used together")]
    Flags,
    #[error("that operation is not offered for that datatype or by that peer")]
    Unsupported,
    #[error("the endpoint is not enabled, or has been closed")]
    State,
    #[error("the endpoint is not connected")]
    NotConnected,
    #[error("the object belongs to the process that forked this one; open a new one")]
    Inherited,
    #[error("the library was called from inside one of its own calls")]
    Reentered,
    #[error("another region has that key")]
    KeyInUse,
    #[error("no such message or receive is waiting")]
    NoMessage,
    #[error("the message is longer than the receive buffer")]
    Truncated,
    #[error("the operation was cancelled")]
    Cancelled,
    #[error("the peer has no open region with that key, range and access right")]
    Denied,
    #[error("the peer could not finish the operation")]
    Remote,
    #[error("Selvedge met a fault of its own, and has closed the endpoint")]
    Panicked,
    #[error("{0}")]
    Peer(Fault),
    #[error("{}", io::Error::from_raw_os_error(*.0))]
    System(i32),
}

impl Error {
    /// libfabric's code, positive.
    #[inline]
    pub fn code(self) -> i32 {
        match self {
            Self::Again => ffi::FI_EAGAIN,
            Self::Available => ffi::FI_EAVAIL,
            Self::TimedOut | Self::Peer(Fault::TimedOut | Fault::Silent) => ffi::FI_ETIMEDOUT,
            Self::Interrupted => ffi::FI_EINTR,
            Self::UnknownAddress | Self::Lengths => ffi::FI_EINVAL,
            Self::Firewalled => ffi::FI_EFIREWALLADDR,
            Self::Ambiguous => ffi::FI_EADDRINUSE,
            Self::TooLong => ffi::FI_EMSGSIZE,
            Self::Flags => ffi::FI_EBADFLAGS,
            Self::Unsupported => ffi::FI_EOPNOTSUPP,
            Self::State | Self::Inherited => ffi::FI_EOPBADSTATE,
            Self::NotConnected => ffi::FI_ENOTCONN,
            Self::Reentered => ffi::FI_EBUSY,
            Self::KeyInUse => ffi::FI_ENOKEY,
            Self::NoMessage => ffi::FI_ENOMSG,
            Self::Truncated => ffi::FI_ETRUNC,
            Self::Cancelled => ffi::FI_ECANCELED,
            Self::Denied | Self::Peer(Fault::Refused) => ffi::FI_EACCES,
            Self::Panicked => ffi::FI_EOTHER,
            Self::Remote => ffi::FI_EREMOTEIO,
            Self::Peer(Fault::Closed | Fault::Reset | Fault::Forgotten) => ffi::FI_ECONNRESET,
            Self::Peer(Fault::Unreachable) => ffi::FI_ECONNREFUSED,
            Self::Peer(Fault::ProtocolViolation) => ffi::FI_EPROTO,
            Self::Peer(Fault::System(errno)) | Self::System(errno) => errno,
        }
    }

    /// As the reason why a peer's stream cannot go on.
    pub(crate) fn into_fault(self) -> Fault {
        Fault::System(self.code())
    }

    pub(crate) fn check(status: Status) -> Result {
        match status {
            Status::Done => Ok(()),
            Status::Denied => Err(Self::Denied),
            Status::Unsupported => Err(Self::Unsupported),
            Status::Failed => Err(Self::Remote),
        }
    }
}

/// Holds a peer to the protocol.
#[inline(always)]
pub(crate) fn check(is_kept: bool) -> Result<(), Fault> {
    is_kept.then_some(()).ok_or(Fault::ProtocolViolation)
}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        match refused {
            Refused::Inherited => Self::Inherited,
            Refused::Reentered => Self::Reentered,
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::System(error.raw_os_error().unwrap_or_else(|| {
            log::warn!("{error}");
            if error.kind() == io::ErrorKind::OutOfMemory { ffi::FI_ENOMEM } else { ffi::FI_EIO }
        }))
    }
}
