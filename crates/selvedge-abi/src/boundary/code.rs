//! Error codes.

use selvedge_ffi::*;

/// One of libfabric's error codes, positive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(pub i32);

pub type Result<T = ()> = std::result::Result<T, Code>;

pub const INVALID: Code = Code(FI_EINVAL);

/// Fails with `code` unless `holds`.
#[inline(always)]
pub fn require(holds: bool, code: i32) -> Result {
    if holds { Ok(()) } else { Err(Code(code)) }
}

/// Refuses flags beyond those `known`.
#[inline(always)]
pub fn only(flags: u64, known: u64) -> Result {
    require(flags & !known == 0, FI_EBADFLAGS)
}

impl From<std::io::Error> for Code {
    fn from(error: std::io::Error) -> Self {
        Self(error.raw_os_error().unwrap_or(FI_EOTHER))
    }
}

impl From<rustix::io::Errno> for Code {
    fn from(error: rustix::io::Errno) -> Self {
        Self(error.raw_os_error())
    }
}

impl From<selvedge_process::Refused> for Code {
    #[inline]
    fn from(_: selvedge_process::Refused) -> Self {
        Self(FI_EOPBADSTATE)
    }
}

impl From<selvedge_engine::Error> for Code {
    #[inline]
    fn from(error: selvedge_engine::Error) -> Self {
        Self(error.code())
    }
}
