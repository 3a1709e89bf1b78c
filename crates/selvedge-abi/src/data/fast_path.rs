//! The engine's fast paths, tried before anything else is worked out.

use std::ffi::c_void;

use selvedge_engine::{Datatype, Operation, Run, Source, Span, Word};
use selvedge_ffi::*;
use selvedge_process::cold_path;

use super::Context;
use crate::endpoint::Endpoint;

/// Defines an entry point that returns 0 if a fast path succeeds, and otherwise jumps to the next
/// with its arguments untouched. The last is the general path. So a fast path saves no register and
/// builds nothing for those that follow. `send(…)` stands for the two that messages have.
macro_rules! entry {
    (fn $name:ident $arguments:tt |$ep:ident| send $message:tt, $general:expr) => {
        entry! {
            fn $name $arguments
            |$ep| $ep.try_send::<false> $message, $ep.try_send::<true> $message, $general
        }
    };
    (fn $name:ident($head:ident, $($argument:ident: $type:ty),*) |$ep:ident| $general:expr) => {
        #[inline(never)]
        unsafe extern "C" fn $name($head: *mut fid_ep, $($argument: $type),*) -> isize {
            // SAFETY: the contract of the call's manual page.
            posted(|| unsafe {
                let $ep = endpoint($head);
                $general
            })
        }
    };
    (fn $name:ident($head:ident, $($argument:ident: $type:ty),*) |$ep:ident| $quick:expr, $($rest:expr),+) => {
        #[inline(never)]
        unsafe extern "C" fn $name($head: *mut fid_ep, $($argument: $type),*) -> isize {
            entry! { fn next($head, $($argument: $type),*) |$ep| $($rest),+ }
            // SAFETY: the contract of the call's manual page.
            unsafe {
                let $ep = endpoint($head);
                match $crate::boundary::shielded(None, #[inline(always)] || Some($quick)) {
                    Some(true) => 0,
                    Some(false) => {
                        selvedge_process::cold_path();
                        next($head, $($argument),*)
                    }
                    None => -(FI_EOTHER as isize),
                }
            }
        }
    };
}

/// The flags of a call that takes none: `defaults`, with the kind that the call's own name gives. The
/// compiler then knows those bits.
#[inline(always)]
pub(super) fn flags_of(defaults: u64, kind: u64) -> u64 {
    defaults & !(FI_MSG | FI_TAGGED | FI_REMOTE_CQ_DATA) | kind
}

/// # Safety
/// For each of these: the memory is valid as the call that they stand for requires.
impl Endpoint {
    #[inline(always)]
    fn is_plain(&self, start: *const c_void, flags: u64) -> bool {
        if self.gpu.is_some() || start.is_null() || flags & FI_TRIGGER != 0 {
            cold_path();
            return false;
        }
        true
    }

    #[inline(always)]
    pub(super) unsafe fn try_send<const LONG: bool>(
        &self,
        (start, len): (*const c_void, usize),
        (to, tag, data): (fi_addr_t, u64, u64),
        context: Context,
        flags: u64,
    ) -> bool {
        let Some(sender) =
            self.sender.get().filter(|_| self.is_plain(start, flags) && to >> 32 == 0)
        else {
            return false;
        };
        // SAFETY: the caller's promise.
        sender.try_send::<LONG>(
            unsafe { Source::from_raw(start.cast(), len) },
            (to, tag, data),
            context as usize,
            flags,
        )
    }

    #[inline(always)]
    pub(super) unsafe fn try_receive(
        &self,
        (start, len): (*const c_void, usize),
        (from, tag, ignore): (fi_addr_t, u64, u64),
        context: Context,
        flags: u64,
    ) -> bool {
        let Some(receiver) = self.receiver.get().filter(|_| self.is_plain(start, flags)) else {
            return false;
        };
        let from = match from {
            FI_ADDR_UNSPEC => None,
            _ if self.route.directed & flags == 0 => None,
            ..=0xffff_ffff => Some(from),
            _ => return false,
        };
        // SAFETY: the caller's promise.
        receiver.try_post(
            unsafe { Run::new(start.cast(), len) },
            (from, tag, ignore),
            context as usize,
            flags,
        )
    }

    /// One element, whose old value goes to `result`.
    #[inline(always)]
    pub(super) unsafe fn try_fetch(
        &self,
        (operand, result): (*const c_void, *const c_void),
        (to, address, key, datatype, op): (fi_addr_t, u64, u64, u32, u32),
        context: Context,
    ) -> bool {
        let (flags, update) = (
            self.transmit.flags(),
            Operation::from_number(op).zip(Datatype::from_number(datatype)),
        );
        let is_plain = self.is_plain(result, flags) && !operand.is_null() && to >> 32 == 0;
        let (Some(sender), Some((_, datatype)), true) = (self.sender.get(), update, is_plain)
        else {
            return false;
        };
        let (len, context) = (datatype.size(), context as usize);
        // SAFETY: the caller's promise.
        let (operand, result) = unsafe {
            let operand =
                Source::from_raw(operand.cast(), if op == FI_ATOMIC_READ { 0 } else { len });
            (operand, Some(Run::new(result.cast(), len)))
        };
        let span = Span { address, len: len as u64, key };
        sender.try_word(&Word { update, operand, result, to, span, context, flags })
    }
}
