//! One descriptor that tells which of many idle drivers has work.

use std::io;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};

use rustix::event::{Timespec, epoll};
use selvedge_process::locked;

use super::sleeper::Alarm;

const BATCH: usize = 64;

pub(super) struct Parking {
    pub alarm: Alarm,
    /// Drivers that have woken their sleepers themselves.
    woken: Mutex<Vec<usize>>,
    has_news: AtomicBool,
}

impl Parking {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { alarm: Alarm::new()?, woken: Mutex::default(), has_news: false.into() }))
    }

    pub fn wake(&self, key: usize) {
        locked(&self.woken).push(key);
        self.has_news.store(true, SeqCst);
        self.alarm.ring();
    }

    /// Whether [`Parking::collect`] is known to have something, without asking the kernel.
    pub fn has_news(&self) -> bool {
        self.has_news.load(Relaxed)
    }

    /// Adds the drivers that may have work to `keys`.
    pub fn collect(&self, keys: &mut Vec<usize>) {
        let mut events = [MaybeUninit::uninit(); BATCH];
        let events = epoll::wait(&self.alarm.epoll, &mut events, Some(&Timespec::default()));
        let events = events.map_or(&[][..], |(events, _)| events);
        for token in events.iter().map(|event| { event.data }.u64()) {
            match token {
                Alarm::RUNG => self.alarm.silence(),
                key => keys.push(key as usize),
            }
        }
        self.has_news.store(events.len() == BATCH, SeqCst);
        keys.append(&mut locked(&self.woken));
    }
}
