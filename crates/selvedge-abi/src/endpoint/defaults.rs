//! What the data path reads on every call. Each value is one relaxed load.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use selvedge_engine::{ANY, Address, CONTEXT_SHIFT};
use selvedge_ffi::*;

use crate::provider::offer::MAX_CONTEXTS;

/// The flags of one direction's operations.
#[derive(Default)]
pub struct Defaults {
    /// The program's `op_flags`.
    asked: AtomicU64,
    /// `FI_COMPLETION`, unless the queue is bound for selective completion.
    forced: AtomicU64,
    both: AtomicU64,
    /// What a send that takes no flags does without.
    spared: u64,
    of_send: AtomicU64,
}

impl Defaults {
    pub fn new(asked: u64, spared: u64) -> Self {
        let defaults = Self { spared, ..Self::default() };
        defaults.set(asked, FI_COMPLETION);
        defaults
    }

    #[inline(always)]
    pub fn of_send(&self) -> u64 {
        self.of_send.load(Relaxed)
    }

    /// For a call that takes no flags.
    #[inline(always)]
    pub fn flags(&self) -> u64 {
        self.both.load(Relaxed)
    }

    #[inline(always)]
    pub fn forced(&self) -> u64 {
        self.forced.load(Relaxed)
    }

    pub fn asked(&self) -> u64 {
        self.asked.load(Relaxed)
    }

    pub fn set(&self, asked: u64, forced: u64) {
        self.asked.store(asked, Relaxed);
        self.forced.store(forced, Relaxed);
        self.both.store(asked | forced, Relaxed);
        self.of_send.store(asked & !self.spared | forced, Relaxed);
    }
}

/// Turns an `fi_addr_t` into the engine's address, whose top byte names the receive context.
pub struct Route {
    context_bits: AtomicU32,
    /// `FI_MSG` and `FI_TAGGED`, for the kinds of receive that heed their source.
    pub directed: u64,
    endpoint_type: u32,
}

impl Route {
    pub fn new(endpoint_type: u32, caps: u64) -> Self {
        let directed = match caps {
            _ if endpoint_type != FI_EP_RDM => 0,
            _ if caps & FI_DIRECTED_RECV != 0 => FI_MSG | FI_TAGGED,
            _ if caps & FI_TAGGED_DIRECTED_RECV != 0 => FI_TAGGED,
            _ => 0,
        };
        Self { context_bits: 0.into(), directed, endpoint_type }
    }

    pub fn set_context_bits(&self, bits: u32) {
        self.context_bits.store(bits, Relaxed);
    }

    pub fn context_bits(&self) -> u32 {
        self.context_bits.load(Relaxed)
    }

    #[inline(always)]
    pub fn to(&self, address: fi_addr_t) -> Address {
        if address >> 32 == 0 { address } else { self.translate(address) }
    }

    /// The source of a receive of this kind.
    #[inline(always)]
    pub fn from(&self, address: fi_addr_t, kind: u64) -> Address {
        if self.directed & kind == 0 || address == FI_ADDR_UNSPEC { ANY } else { self.to(address) }
    }

    #[inline(never)]
    fn translate(&self, address: fi_addr_t) -> Address {
        /// No vector has this index, and it is not `ANY`.
        const UNKNOWN: Address = (1 << CONTEXT_SHIFT) - 1;
        let bits = self.context_bits();
        let (context, index) =
            (address.checked_shr(64 - bits).unwrap_or(0), address & (u64::MAX >> bits));
        match self.endpoint_type {
            // It has its own addresses for groups.
            FI_EP_DGRAM => address,
            FI_EP_MSG => 0,
            _ if index >> 32 == 0 && context < MAX_CONTEXTS as u64 => {
                context << CONTEXT_SHIFT | index
            }
            _ => UNKNOWN,
        }
    }
}
