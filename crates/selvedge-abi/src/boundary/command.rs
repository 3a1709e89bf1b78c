//! The commands of `fi_control`.

use std::ffi::c_void;

use selvedge_ffi::*;

use super::argument::convert;
use super::code::Code;
use super::pointer::{Given, Out, Raw, Reply};

/// A command's number, and null or the argument that it takes.
pub enum Command<'a> {
    Enable,
    Refresh,
    /// The direction whose flags are wanted, and the place for them.
    GetFlags(u64, Out<'a, u64>),
    SetFlags(u64),
    Alias(Given<'a, fi_alias>),
    Backlog(i32),
    Duplicate(Out<'a, *mut fid_nic>),
    GetWaitKind(Out<'a, u32>),
    /// What it points to depends on the kind of wait object.
    GetWait(Raw<'a>),
    GetRawKey(Given<'a, fi_mr_raw_attr>),
    MapRawKey(Given<'a, fi_mr_map_raw>),
    UnmapKey,
    QueueWork(Given<'a, fi_deferred_work>),
    CancelWork(Raw<'a>),
    FlushWork(Option<Given<'a, fi_deferred_work>>),
}

argument!(['a] Command<'a> = |number: i32, argument: *mut c_void| {
    // SAFETY: the type's rule.
    unsafe {
        let flags = || convert(argument.cast::<u64>()).map(|flags: Given<u64>| *flags);
        match number {
            FI_ENABLE => Self::Enable,
            FI_REFRESH => Self::Refresh,
            FI_GETOPSFLAG => Self::GetFlags(flags()?, convert(argument.cast::<u64>())?),
            FI_SETOPSFLAG => Self::SetFlags(flags()?),
            FI_ALIAS => Self::Alias(convert(argument.cast::<fi_alias>())?),
            FI_BACKLOG => Self::Backlog(*convert::<Given<i32>, _>(argument.cast::<i32>())?),
            FI_DUP => Self::Duplicate(convert(argument.cast::<*mut fid_nic>())?),
            FI_GETWAITOBJ => Self::GetWaitKind(convert(argument.cast::<u32>())?),
            FI_GETWAIT => Self::GetWait(convert(argument)?),
            FI_GET_RAW_MR => Self::GetRawKey(convert(argument.cast::<fi_mr_raw_attr>())?),
            FI_MAP_RAW_MR => Self::MapRawKey(convert(argument.cast::<fi_mr_map_raw>())?),
            FI_UNMAP_KEY => Self::UnmapKey,
            FI_QUEUE_WORK => Self::QueueWork(convert(argument.cast::<fi_deferred_work>())?),
            FI_CANCEL_WORK => Self::CancelWork(convert(argument)?),
            FI_FLUSH_WORK => Self::FlushWork(convert(argument.cast::<fi_deferred_work>())?),
            _ => return Err(Code(FI_ENOSYS)),
        }
    }
});

parts! { unsafe impl<'a> fi_alias {
    result(fid) -> Out<'a, *mut fid>;
}}

parts! { unsafe impl<'a> fi_mr_raw_attr {
    key(raw_key, key_size) -> Reply<'a>;
    base(base_addr) -> Out<'a, u64>;
}}

parts! { unsafe impl<'a> fi_mr_map_raw {
    bytes(raw_key, key_size) -> &'a [u8];
    result(key) -> Out<'a, u64>;
}}
