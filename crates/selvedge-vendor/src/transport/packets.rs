//! The registered slots in which a lane's bytes travel, one message of the vendor's to each.

use std::ffi::c_void;

use selvedge_ffi::fi_context2;
use selvedge_memory::pool::Pool;
use selvedge_memory::{Source, Target};

use super::device_endpoint::DeviceEndpoint;
use super::lane::Arrived;
use super::regions::Region;

/// The longest message. Providers commonly send this much without a rendezvous of their own.
pub const PACKET: usize = 16 * 1024;
/// A packet starts with its lane's cookie and its number on that lane.
pub const PREFIX: usize = 12;
/// Past this many slots, senders wait for some to come back.
const MAX_SLOTS: usize = 2048;
/// A slot starts with its [`Context`].
const RESERVED: usize = 128;

#[derive(Clone, Copy)]
pub enum Purpose {
    Receive(u32),
    /// The slot, and the cookie of the lane that sent it.
    Send(u32, u64),
    /// The engine's token for a copy.
    Transfer(u32),
}

/// What the vendor hands back when an operation ends. It may scribble on the start.
#[repr(C)]
pub struct Context {
    reserved: fi_context2,
    pub purpose: Purpose,
}

const _: () = assert!(size_of::<Context>() <= RESERVED);

impl Context {
    pub fn new(purpose: Purpose) -> Self {
        Self { reserved: selvedge_ffi::Zeroed::ZERO, purpose }
    }
}

pub struct Packets(Pool<Option<Region>>);

impl Packets {
    pub fn new() -> Self {
        Self(Pool::new(RESERVED + PACKET))
    }

    #[inline]
    pub fn take(&mut self, endpoint: &DeviceEndpoint) -> Option<u32> {
        if self.0.available() == 0 && self.0.capacity() < MAX_SLOTS {
            let _ = self.0.grow(endpoint).inspect_err(|error| {
                log::warn!("cannot register buffers for the vendor's provider: {error}")
            });
        }
        self.0.take()
    }

    #[inline]
    pub fn give_back(&mut self, slot: u32) {
        self.0.give_back(slot);
    }

    /// The packet's address and descriptor.
    #[inline]
    pub fn locate(&self, slot: u32) -> (usize, usize) {
        let (start, region) = self.0.locate(slot);
        (start + RESERVED, region.as_ref().map_or(0, |region| region.descriptor))
    }

    /// Prepares the context of a slot that has no operation under way.
    #[inline]
    pub fn context(&mut self, slot: u32, purpose: Purpose) -> *mut c_void {
        let context = self.0.locate(slot).0 as *mut Context;
        // SAFETY: the slot is aligned, and reserves room for it.
        unsafe { context.write(Context::new(purpose)) };
        context.cast()
    }

    #[inline]
    pub fn source(&self, slot: u32) -> Source<'_> {
        // SAFETY: the pool keeps the slot mapped.
        unsafe { Source::from_raw(self.locate(slot).0 as _, PACKET) }
    }

    #[inline]
    pub fn unread(&self, packet: &Arrived) -> Source<'_> {
        self.source(packet.slot).take(packet.end).skip(packet.start)
    }

    #[inline]
    pub fn target(&self, slot: u32) -> Target<'_> {
        // SAFETY: the pool keeps the slot mapped.
        unsafe { Target::from_raw(self.locate(slot).0 as _, PACKET) }
    }
}
