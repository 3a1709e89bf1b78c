//! What failed, and what to try.

use std::io;

use selvedge_engine::{self as engine, Fault};

use crate::tracker::Failed;

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure. It prints as what was being done, why it failed, and what to try.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {action}: {cause}{}{}", self.detail(), self.advice())]
pub struct Error {
    action: &'static str,
    cause: engine::Error,
    /// That of a message which was too long.
    message_len: usize,
}

/// The sorts of [`Error`] that a program may want to handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Nobody listens at the peer's address.
    Unreachable,
    /// The peer closed, died or fell silent.
    Disconnected,
    /// The peer has another key, or no open region allows the access.
    Denied,
    /// The message was longer than the buffer.
    Truncated,
    /// The receive was cancelled before a message matched it, or the peer was forgotten.
    Cancelled,
    /// The time given ran out.
    TimedOut,
    /// An argument makes no sense.
    InvalidInput,
    /// The endpoint belongs to the process that forked this one.
    Inherited,
    /// Anything else, such as a shortage of memory or descriptors.
    Other,
}

impl Error {
    pub(crate) fn new(action: &'static str, cause: impl Into<engine::Error>) -> Self {
        Self { action, cause: cause.into(), message_len: 0 }
    }

    #[inline(always)]
    pub(crate) fn of_operation(
        action: &'static str,
        Failed { cause, message_len }: Failed,
    ) -> Self {
        Self { action, cause, message_len }
    }

    /// The whole length of the message, if it is [`ErrorKind::Truncated`].
    pub fn message_len(&self) -> Option<usize> {
        (self.cause == engine::Error::Truncated).then_some(self.message_len)
    }

    fn detail(&self) -> String {
        self.message_len().map(|len| format!(" (it had {len} bytes)")).unwrap_or_default()
    }

    pub(crate) fn is_hang_up(&self) -> bool {
        self.cause == engine::Error::System(rustix::io::Errno::NOTCONN.raw_os_error())
    }

    /// Its sort.
    pub fn kind(&self) -> ErrorKind {
        use engine::Error::*;
        match self.cause {
            Peer(Fault::Unreachable) => ErrorKind::Unreachable,
            Peer(Fault::Refused) | Denied => ErrorKind::Denied,
            Peer(_) | NotConnected | Remote => ErrorKind::Disconnected,
            Truncated => ErrorKind::Truncated,
            Cancelled => ErrorKind::Cancelled,
            TimedOut => ErrorKind::TimedOut,
            UnknownAddress | Lengths | TooLong | Flags | Unsupported => ErrorKind::InvalidInput,
            Inherited => ErrorKind::Inherited,
            System(errno) => match io::Error::from_raw_os_error(errno).kind() {
                io::ErrorKind::ConnectionRefused => ErrorKind::Unreachable,
                _ => ErrorKind::Other,
            },
            _ => ErrorKind::Other,
        }
    }

    fn advice(&self) -> &'static str {
        use engine::Error::*;
        match self.cause {
            Peer(Fault::Unreachable) => "; check that the peer is running and its port is open",
            Peer(Fault::Refused) => "; give both ends the same key and a transport in common",
            Peer(Fault::Closed | Fault::Reset | Fault::Forgotten) => {
                "; a later operation dials it again"
            }
            Denied => "; check the offset and length, and that the peer still exposes the memory",
            Truncated => "; receive into a longer buffer, or `probe` first",
            TooLong => "; use `send`, which takes any length",
            UnknownAddress => "; use a `Peer` that this endpoint made and has not forgotten",
            System(_) => "; `selvedge doctor` checks the host",
            _ => "",
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::Unreachable => io::ErrorKind::ConnectionRefused,
            ErrorKind::Disconnected => io::ErrorKind::ConnectionReset,
            ErrorKind::Denied => io::ErrorKind::PermissionDenied,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// Says what was being done when a lower layer failed.
pub(crate) trait During<T> {
    fn during(self, action: &'static str) -> Result<T>;
}

impl<T, E: Into<engine::Error>> During<T> for std::result::Result<T, E> {
    #[inline(always)]
    fn during(self, action: &'static str) -> Result<T> {
        self.map_err(|cause| Error::new(action, cause))
    }
}
