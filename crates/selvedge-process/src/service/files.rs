//! What a service thread sleeps on.

use std::io;
use std::mem::MaybeUninit;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use crate::Descriptor;

/// No client has it.
const WAKE_TOKEN: u64 = 0;

pub(super) struct Files {
    pub epoll: Descriptor,
    wake: Descriptor,
    /// Unlike a timeout, it can be changed without waking the thread.
    timer: Descriptor,
}

impl Files {
    pub fn open() -> io::Result<Self> {
        let files = Self {
            epoll: Descriptor::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?,
            wake: Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?,
            timer: Descriptor::open(|| {
                timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
            })?,
        };
        let edge = EventFlags::IN | EventFlags::ET;
        for file in [&files.wake, &files.timer] {
            epoll::add(&files.epoll, file, EventData::new_u64(WAKE_TOKEN), edge)?;
        }
        // The last wake-up may have gone to files that have since been closed.
        files.wake();
        Ok(files)
    }

    pub fn wake(&self) {
        let _ = rustix::io::write(&self.wake, &1_u64.to_ne_bytes());
    }

    /// Has the thread wake after `delay` or never, in place of any earlier time.
    pub fn set_timer(&self, delay: Option<Duration>) {
        // Zero stops the timer.
        let delay = delay.and_then(|delay| delay.max(Duration::from_nanos(1)).try_into().ok());
        let once =
            Itimerspec { it_interval: Timespec::default(), it_value: delay.unwrap_or_default() };
        let _ = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
    }

    pub fn wait(&self, may_sleep: bool, ready_tokens: &mut Vec<u64>) -> io::Result<()> {
        let timeout = (!may_sleep).then(Timespec::default);
        Ok(rustix::io::retry_on_intr(|| {
            let mut events = [MaybeUninit::uninit(); 64];
            let (events, _) = epoll::wait(&self.epoll, &mut events, timeout.as_ref())?;
            ready_tokens.extend(events.iter().map(|event| { event.data }.u64()));
            Ok(())
        })?)
    }
}
