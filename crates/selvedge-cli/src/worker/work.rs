//! The traffic that is timed. Every message carries a stamp at each end, which its receiver checks.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::fabric::Endpoint;

pub const MAX_SIZE: usize = 1 << 30;
const MAX_WINDOW: usize = 64;
const WINDOW_BYTES: usize = 8 << 20;
const LINE: usize = 64;
/// The arena starts with room for a message that says "ready".
const SIGNAL: Range<usize> = 0..8;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Pattern {
    /// A round is one message each way.
    PingPong,
    /// A round is a window of messages, for which the receiver has posted buffers.
    Stream,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Work {
    pub pattern: Pattern,
    pub size: usize,
}

/// Enough for any work with messages up to `largest`.
pub fn arena_size(largest: usize) -> usize {
    let window = largest.saturating_mul(MAX_WINDOW).min(WINDOW_BYTES);
    window.max(2 * largest) + (MAX_WINDOW + 1) * LINE
}

impl Work {
    pub fn messages_in_round(self) -> usize {
        match self.pattern {
            Pattern::PingPong => 2,
            Pattern::Stream => (WINDOW_BYTES / self.size.max(1)).clamp(2, MAX_WINDOW),
        }
    }

    fn slot(self, index: usize) -> Range<usize> {
        let start = LINE + index * self.size.next_multiple_of(LINE);
        start..start + self.size
    }

    /// Does one side's part, and returns how long `rounds` rounds took.
    pub fn perform(self, endpoint: &mut Endpoint, rounds: u64, leads: bool) -> Result<Duration> {
        // A first round, which is not timed, brings the two sides together.
        let mut start = Instant::now();
        for round in 0..=rounds {
            match self.pattern {
                Pattern::PingPong => self.ping_pong(endpoint, round as u8, leads)?,
                Pattern::Stream if leads => self.send_window(endpoint, round as u8)?,
                Pattern::Stream => self.receive_window(endpoint, round as u8)?,
            }
            if round == 0 {
                start = Instant::now();
            }
        }
        Ok(start.elapsed())
    }

    fn ping_pong(self, endpoint: &mut Endpoint, stamp: u8, leads: bool) -> Result<()> {
        let (outgoing, incoming) = (self.slot(0), self.slot(1));
        endpoint.stamp(&outgoing, stamp);
        if leads {
            endpoint.send(&outgoing)?;
        }
        endpoint.receive(&incoming)?;
        endpoint.drain()?;
        if !leads {
            endpoint.send(&outgoing)?;
        }
        check(endpoint, &incoming, stamp)?;
        endpoint.drain()
    }

    fn send_window(self, endpoint: &mut Endpoint, stamp: u8) -> Result<()> {
        endpoint.receive(&SIGNAL)?;
        endpoint.drain()?;
        for index in 0..self.messages_in_round() {
            endpoint.stamp(&self.slot(index), stamp.wrapping_add(index as u8));
            endpoint.send(&self.slot(index))?;
        }
        endpoint.drain()
    }

    fn receive_window(self, endpoint: &mut Endpoint, stamp: u8) -> Result<()> {
        let mut window = 0..self.messages_in_round();
        window.clone().try_for_each(|index| endpoint.receive(&self.slot(index)))?;
        endpoint.send(&SIGNAL)?;
        endpoint.drain()?;
        window.try_for_each(|index| {
            check(endpoint, &self.slot(index), stamp.wrapping_add(index as u8))
        })
    }
}

fn check(endpoint: &mut Endpoint, message: &Range<usize>, stamp: u8) -> Result<()> {
    ensure!(endpoint.has_stamp(message, stamp), "a message arrived damaged or out of order");
    Ok(())
}
