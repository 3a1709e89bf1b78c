//! The memory windows through which a lane's peer reaches what it has been offered.
//!
//! A cached registration is of whole pages and outlives its transfer, so it gives peers nothing. Each offer has a
//! window on its own bytes, which is bound ahead of the frame that names it and is invalidated as the offer ends.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use selvedge_memory::Segment;

use super::buffers::Buffers;
use crate::objects::{Region, Window};

/// An endpoint keeps this many for use again, since making one is slow.
const MOST_SPARE: usize = 1024;

/// A request that concerns the window with this key, and sends no packet.
#[derive(Clone, Copy)]
pub enum Command {
    Bind(u32),
    Invalidate(u32),
}

/// It must be dropped before its queue pair, which its windows refer to.
#[derive(Default)]
pub struct Loans {
    by_key: HashMap<u32, Window>,
    /// Those that wait for room on the send queue, and those that are on it.
    pub waiting: VecDeque<Command>,
    posted: VecDeque<Command>,
}

impl Loans {
    /// Gives the key by which the peer will reach `piece` of `region`, with verbs' `rights`.
    pub fn lend(
        &mut self,
        buffers: &mut Buffers,
        (region, piece): (&Arc<Region>, Segment),
        rights: u32,
    ) -> Option<u32> {
        let make = || {
            Window::new(buffers.device.domain()).inspect_err(|error| log::debug!("{error}")).ok()
        };
        let mut window = buffers.spare_windows.pop().or_else(make)?;
        let key = window.aim(region.clone(), piece, rights);
        self.by_key.insert(key, window);
        self.waiting.push_back(Command::Bind(key));
        Some(key)
    }

    /// Ends the loan that has this key, if there is one.
    pub fn recall(&mut self, key: u32) {
        self.waiting.extend(self.by_key.contains_key(&key).then_some(Command::Invalidate(key)));
    }

    pub fn window(&mut self, key: u32) -> Option<&mut Window> {
        self.by_key.get_mut(&key)
    }

    /// The first that waits has been posted.
    pub fn note_posted(&mut self) {
        self.posted.extend(self.waiting.pop_front());
    }

    /// The oldest that was posted has ended. Unless it `has_succeeded`, its window's state is unknown.
    pub fn retire(&mut self, buffers: &mut Buffers, has_succeeded: bool) {
        if let Some(Command::Invalidate(key)) = self.posted.pop_front()
            && let Some(mut window) = self.by_key.remove(&key)
            && has_succeeded
            && buffers.spare_windows.len() < MOST_SPARE
        {
            window.release();
            buffers.spare_windows.push(window);
        }
    }
}
