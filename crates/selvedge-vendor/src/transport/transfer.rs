//! Zero-copy transfers: what one end exposes, and the reads or writes that the other makes of it.

use std::time::Instant;

use selvedge_ffi::*;
use selvedge_memory::Buffer;
use selvedge_transport::{Direction, LaneId, Offer};

use super::device_endpoint::DeviceEndpoint;
use super::packets::{Context, Purpose};
use super::patience::{self, Wait};
use super::regions::Pinned;
use super::wire::Window;

/// Registers a buffer for the peer. What is not offered goes as packets.
pub fn expose(
    endpoint: &DeviceEndpoint,
    buffer: &Buffer,
    direction: Direction,
) -> Option<(Pinned, Offer)> {
    let access = if direction == Direction::Pull { FI_REMOTE_READ } else { FI_REMOTE_WRITE };
    let pinned = Pinned::new(endpoint, buffer, access)?;
    let (base, key) = pinned.remote()?;
    let offer = Window { base, len: buffer.len() as u64, key }.encode()?;
    Some((pinned, offer))
}

/// One copy, made a piece at a time. It is boxed, because the vendor keeps pointers into it.
pub struct Transfer {
    context: Context,
    pub lane: LaneId,
    peer: fi_addr_t,
    is_write: bool,
    local: iovec,
    descriptor: *mut std::ffi::c_void,
    remote: fi_rma_iov,
    left: usize,
    pub is_posted: bool,
    /// When the engine asked for its memory back.
    pub recalled_at: Option<Instant>,
    refusal: Wait,
    pub pinned: Pinned,
}

// SAFETY: the pointers are to memory that the engine keeps for the copy.
unsafe impl Send for Transfer {}

impl Transfer {
    /// `None` if the offer is malformed or too short, or the buffer cannot be used.
    pub fn new(
        endpoint: &DeviceEndpoint,
        (lane, peer): (LaneId, fi_addr_t),
        token: u32,
        local: &Buffer,
        offer: &[u8],
        direction: Direction,
    ) -> Option<Box<Self>> {
        let Window { base, key, .. } =
            Window::decode(offer, local.len()).filter(|_| !local.is_empty())?;
        let is_write = direction == Direction::Push;
        let pinned = Pinned::new(endpoint, local, if is_write { FI_WRITE } else { FI_READ })?;
        Some(Self::between((lane, peer), token, (pinned, local.len()), (base, key), direction))
    }

    /// One of `len` bytes, between `pinned` and what the vendor calls by this address and key.
    pub fn between(
        (lane, peer): (LaneId, fi_addr_t),
        token: u32,
        (pinned, len): (Pinned, usize),
        (base, key): (u64, u64),
        direction: Direction,
    ) -> Box<Self> {
        let (address, descriptor) = pinned.local();
        Box::new(Self {
            context: Context::new(Purpose::Transfer(token)),
            lane,
            peer,
            is_write: direction == Direction::Push,
            local: iovec { iov_base: address as _, iov_len: 0 },
            descriptor: descriptor as _,
            remote: fi_rma_iov { addr: base, len: 0, key },
            left: len,
            is_posted: false,
            recalled_at: None,
            refusal: Wait::default(),
            pinned,
        })
    }

    /// Starts the next piece unless the provider is busy. False if it refuses, or stays busy.
    pub fn post(&mut self, endpoint: &DeviceEndpoint) -> bool {
        let len = self.left.min(endpoint.max_size);
        (self.local.iov_len, self.remote.len) = (len, len);
        let message = fi_msg_rma {
            msg_iov: &self.local,
            desc: &mut self.descriptor,
            iov_count: 1,
            addr: self.peer,
            rma_iov: &self.remote,
            rma_iov_count: 1,
            context: (&raw mut self.context).cast(),
            data: 0,
        };
        // SAFETY: the transport keeps this value, and the engine the buffer, until the piece has ended.
        let code = unsafe { endpoint.transfer(&message, self.is_write) };
        self.is_posted = code == 0;
        code == 0 || code == -(FI_EAGAIN as isize) && !self.refusal.is_over(patience::REFUSAL)
    }

    /// The posted piece has ended well. True if it was the last.
    pub fn advance(&mut self) -> bool {
        self.refusal.end();
        let len = self.local.iov_len;
        self.local.iov_base = self.local.iov_base.wrapping_byte_add(len);
        (self.remote.addr, self.left, self.is_posted) =
            (self.remote.addr + len as u64, self.left - len, false);
        self.left == 0
    }
}
