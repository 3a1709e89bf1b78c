//! A device's asynchronous events, which the service thread reads. See ibv_get_async_event(3).

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use selvedge_process::service::{Client, Registration};
use selvedge_process::{Descriptor, Lock};

use super::{Context, set_nonblocking};
use crate::ffi;

/// Raised for good when an object breaks. Each queue's context pointer is the address of one.
#[derive(Default)]
pub struct Alarm {
    is_raised: AtomicBool,
    /// A queue pair that has stopped will take no more from its shared receive queue.
    has_let_go: AtomicBool,
}

impl Alarm {
    pub fn is_raised(&self) -> bool {
        self.is_raised.load(Acquire)
    }

    pub fn has_let_go(&self) -> bool {
        self.has_let_go.load(Acquire)
    }

    pub(super) fn as_context(&self) -> *const std::ffi::c_void {
        std::ptr::from_ref(self).cast()
    }
}

/// Watches one context for as long as it lives.
pub struct Events {
    registration: Lock<Option<Registration>>,
    context: Arc<Context>,
    /// The whole device has failed.
    pub fatal: Alarm,
    alarms: AtomicU32,
    /// By port: how often it has gone down or come back.
    changes: [AtomicU8; 256],
    bell: Descriptor,
    tells_of_letting_go: AtomicBool,
}

impl Events {
    pub fn watch(context: Arc<Context>) -> io::Result<Arc<Self>> {
        set_nonblocking(context.event_fd())?;
        let (fatal, alarms, tells_of_letting_go) = Default::default();
        let events = Arc::new(Self {
            registration: Lock::new(None),
            context,
            fatal,
            alarms,
            changes: [const { AtomicU8::new(0) }; _],
            bell: Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?,
            tells_of_letting_go,
        });
        let registration = Registration::new(Arc::downgrade(&events) as Weak<dyn Client>)?;
        registration.watch(events.context.event_fd())?;
        if let Ok(mut slot) = events.registration.lock() {
            *slot = Some(registration);
        }
        Ok(events)
    }

    /// Changes whenever an alarm is raised, or a port goes down or comes back.
    #[inline(always)]
    pub fn alarms(&self) -> u32 {
        self.alarms.load(Acquire)
    }

    /// Changes when that port does.
    pub fn changes_of(&self, port: u8) -> u8 {
        self.changes[usize::from(port)].load(Acquire)
    }

    /// Written whenever [`Events::alarms`] changes. Endpoints share it, so each watches its edges and none reads it.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    fn ring(&self) {
        self.alarms.fetch_add(1, Release);
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    /// Whether [`Alarm::has_let_go`] has been seen to come true. On older Soft-RoCE it never does.
    pub fn tells_of_letting_go(&self) -> bool {
        self.tells_of_letting_go.load(Acquire)
    }

    /// Acts on the events that are waiting. Any thread may.
    pub fn read(&self) {
        let (verbs, mut event) = (self.context.verbs, ffi::Event::default());
        // SAFETY: the context is open, and each event is acknowledged once, after its last use.
        unsafe {
            while (verbs.ibv_get_async_event)(self.context.raw.pointer, &mut event) == 0 {
                self.handle(&event);
                (verbs.ibv_ack_async_event)(&mut event);
            }
        }
    }

    /// # Safety
    /// `event` has not been acknowledged. Until then the object that it names cannot be destroyed.
    unsafe fn handle(&self, event: &ffi::Event) {
        let object = std::ptr::with_exposed_provenance::<u8>(event.element);
        let (device, name_of) = (&self.context.name, self.context.verbs.ibv_event_type_str);
        let what = ffi::describe(name_of, event.event_type);
        // SAFETY: the event's type says which kind of object it names.
        let alarm = unsafe {
            match event.event_type {
                ffi::EVENT_CQ_ERR => (*object.cast::<ffi::Cq>()).cq_context,
                ffi::EVENT_SRQ_ERR => (*object.cast::<ffi::Srq>()).srq_context,
                ffi::EVENT_QP_FATAL | ffi::EVENT_QP_REQ_ERR | ffi::EVENT_QP_ACCESS_ERR => {
                    (*object.cast::<ffi::Qp>()).qp_context
                }
                ffi::EVENT_QP_LAST_WQE_REACHED => {
                    let alarm = &*(*object.cast::<ffi::Qp>()).qp_context.cast::<Alarm>();
                    alarm.has_let_go.store(true, Release);
                    return self.tells_of_letting_go.store(true, Release);
                }
                ffi::EVENT_DEVICE_FATAL => self.fatal.as_context(),
                ffi::EVENT_PORT_ERR | ffi::EVENT_PORT_ACTIVE => {
                    let port = event.element as u8;
                    log::warn!("{device} port {port}: {what}");
                    self.changes[usize::from(port)].fetch_add(1, Release);
                    return self.ring();
                }
                _ => return log::debug!("{device}: {what}"),
            }
        };
        log::warn!("{device}: {what}");
        // SAFETY: every object of this context is given an alarm that outlives it.
        unsafe { &*alarm.cast::<Alarm>() }.is_raised.store(true, Release);
        self.ring();
    }
}

impl Client for Events {
    fn on_ready(&self, _ready: bool) -> Option<Duration> {
        self.read();
        None
    }

    fn exiting(&self) {}
}

impl Drop for Events {
    fn drop(&mut self) {
        if let Ok(registration) = self.registration.lock()
            && let Some(registration) = &*registration
        {
            registration.unwatch(self.context.event_fd());
        }
    }
}
