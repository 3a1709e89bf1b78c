//! Event queues. Connections report here from the service thread, so reading drives nothing.

use std::collections::VecDeque;
use std::ffi::{c_char, c_void};
use std::mem::offset_of;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::null_mut;
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};
use selvedge_ffi::*;
use selvedge_process::blocking::Step;
use selvedge_process::{Descriptor, Lock};

use super::wait::{Deadline, Waitable, Waiting, blocked, cancellable};
use crate::boundary::object::{Held, Kind, Object};
use crate::boundary::{
    Code, Result, array, counted, given, only, put, put_prefix, require, status,
};
use crate::connection::RequestHandle;
use crate::fabric::Fabric;
use crate::info::list;
use crate::runtime::errors;

/// What an event is about: an object of the program's, and a context.
#[derive(Clone, Copy, Debug, Default)]
pub struct Subject {
    pub fid: usize,
    pub context: usize,
}

impl Subject {
    pub fn of<K: Kind>(object: &Object<K>) -> Self {
        Self { fid: object.fid() as usize, context: object.context() as usize }
    }
}

struct Event {
    about: usize,
    kind: u32,
    /// The entry as the program will read it.
    bytes: Vec<u8>,
    /// How many of those bytes a reader must have room for. Connection data may be cut short.
    essential: usize,
    request: Option<Unread>,
}

/// A connection request that the program has not seen. Dropping it turns the peer away.
struct Unread {
    info: usize,
    layout: Layout,
    handle: RequestHandle,
}

impl Drop for Unread {
    fn drop(&mut self) {
        let _ = self.handle.consume();
        // SAFETY: the entry is ours until it is read, and then this value is forgotten.
        unsafe { list::free(self.info as _, self.layout) };
    }
}

struct Failure {
    subject: Subject,
    code: i32,
    data: Vec<u8>,
}

#[derive(Default)]
struct Pending {
    events: VecDeque<Event>,
    failures: VecDeque<Failure>,
    /// The data of the failure last read, which the program may still be looking at.
    lent: Vec<u8>,
    /// Readable exactly while there is something to read. Made when someone first waits.
    bell: Option<Descriptor>,
    is_ringing: bool,
}

impl Pending {
    fn is_empty(&self) -> bool {
        self.events.is_empty() && self.failures.is_empty()
    }

    fn update_bell(&mut self) {
        let should_ring = !self.is_empty();
        if let Some(bell) = self.bell.as_ref().filter(|_| should_ring != self.is_ringing) {
            let _ = match should_ring {
                true => rustix::io::write(bell, &1_u64.to_ne_bytes()),
                false => rustix::io::read(bell, &mut [0; 8]),
            };
            self.is_ringing = should_ring;
        }
    }
}

/// The queue itself, which outlives its C object for as long as the service thread may report to it.
pub struct Events(Lock<Pending>);

impl Events {
    fn change<T>(&self, change: impl FnOnce(&mut Pending) -> Result<T>) -> Result<T> {
        let mut pending = self.0.lock()?;
        let result = change(&mut pending);
        pending.update_bell();
        result
    }

    fn push(&self, about: usize, kind: u32, head: &[usize], data: &[u8], request: Option<Unread>) {
        let words = head.iter().flat_map(|word| word.to_ne_bytes());
        let bytes = words.chain(data.iter().copied()).collect();
        let event = Event { about, kind, bytes, essential: size_of_val(head), request };
        let _ = self.change(|pending| {
            pending.events.push_back(event);
            Ok(())
        });
    }

    /// Reports an `fi_eq_entry`.
    pub fn completed(&self, kind: u32, subject: Subject, data: usize) {
        self.push(subject.fid, kind, &[subject.fid, subject.context, data], &[], None);
    }

    /// Reports `FI_CONNECTED` or `FI_SHUTDOWN`.
    pub fn connection(&self, kind: u32, subject: Subject, data: &[u8]) {
        self.push(subject.fid, kind, &[subject.fid, 0], data, None);
    }

    /// Reports `FI_CONNREQ`.
    pub fn request(
        &self,
        subject: Subject,
        info: &crate::Info,
        handle: RequestHandle,
        data: &[u8],
    ) {
        let layout = Layout::implied_by(info.fabric.api_version);
        let Ok(info) = info.allocate(layout).map(|info| info as usize) else {
            return log::warn!("out of memory: refusing a connection");
        };
        let unread = Some(Unread { info, layout, handle });
        self.push(subject.fid, FI_CONNREQ, &[subject.fid, info], data, unread);
    }

    pub fn failed(&self, subject: Subject, code: i32, data: &[u8]) {
        let _ = self.change(|pending| {
            pending.failures.push_back(Failure { subject, code, data: data.to_vec() });
            Ok(())
        });
    }

    /// Drops what is unread about an object that is closing, so that no event points to freed memory.
    pub fn forget(&self, fid: usize) {
        let _ = self.change(|pending| {
            pending.events.retain(|event| event.about != fid);
            pending.failures.retain(|failure| failure.subject.fid != fid);
            Ok(())
        });
    }
}

impl Waitable for Events {
    fn descriptor(&self) -> Result<RawFd> {
        self.change(|pending| {
            let bell = match pending.bell.take() {
                Some(bell) => bell,
                None => {
                    Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?
                }
            };
            Ok(pending.bell.insert(bell).as_raw_fd())
        })
    }

    fn try_wait(&self) -> Result {
        require(self.0.lock()?.is_empty(), FI_EAGAIN)
    }
}

pub struct EventQueue {
    pub events: Arc<Events>,
    pub waiting: Waiting,
    fabric: Held<Fabric>,
}

identity!(EventQueue, fid_eq);

impl Kind for EventQueue {
    unsafe fn control(this: &Object<Self>, command: i32, argument: *mut c_void) -> Result {
        // SAFETY: the caller's promise.
        unsafe { this.waiting.control(command, argument) }
    }
}

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    attr: *mut fi_eq_attr,
    result: *mut *mut fid_eq,
    context: *mut c_void,
) -> i32 {
    // SAFETY: the contract of fi_eq(3).
    status(|| unsafe {
        let (fabric, attr) = (Object::<Fabric>::checked(fabric)?.hold(), given(attr)?);
        only(attr.flags, FI_WRITE | FI_AFFINITY)?;
        let events = Arc::new(Events(Lock::new(Pending::default())));
        let waiting = Waiting::new(attr.wait_obj, attr.wait_set, events.clone())?;
        let queue = EventQueue { events, waiting, fabric };
        Object::publish(queue, FI_CLASS_EQ, context, result, |fid| fid_eq { fid, ops: &OPS })
            .map(drop)
    })
}

static OPS: fi_ops_eq = fi_ops_eq {
    size: size_of::<fi_ops_eq>(),
    read,
    readerr,
    write,
    sread: cancellable!(sread, _ _ _ _ _ _),
    strerror,
};

impl EventQueue {
    unsafe fn read(
        &self,
        kind: *mut u32,
        buffer: *mut c_void,
        room: usize,
        flags: u64,
    ) -> Result<usize> {
        only(flags, FI_PEEK)?;
        self.events.change(|pending| {
            require(pending.failures.is_empty(), FI_EAVAIL)?;
            let event = pending.events.front().ok_or(Code(FI_EAGAIN))?;
            require(room >= event.essential, FI_ETOOSMALL)?;
            require(!buffer.is_null(), FI_EINVAL)?;
            let len = event.bytes.len().min(room);
            // SAFETY: the caller's buffer has `room` bytes.
            unsafe {
                buffer.cast::<u8>().copy_from(event.bytes.as_ptr(), len);
                let _ = put(kind, event.kind);
            }
            if flags & FI_PEEK == 0 {
                std::mem::forget(pending.events.pop_front().and_then(|event| event.request));
            }
            Ok(len)
        })
    }
}

unsafe extern "C" fn read(
    queue: *mut fid_eq,
    kind: *mut u32,
    buffer: *mut c_void,
    room: usize,
    flags: u64,
) -> isize {
    // SAFETY: the contract of fi_eq(3).
    counted(|| unsafe { Object::<EventQueue>::own(queue).read(kind, buffer, room, flags) })
}

unsafe extern "C-unwind" fn sread(
    queue: *mut fid_eq,
    kind: *mut u32,
    buffer: *mut c_void,
    room: usize,
    timeout: i32,
    flags: u64,
) -> isize {
    // SAFETY: the contract of fi_eq(3).
    let (queue, deadline) = (unsafe { Object::<EventQueue>::own(queue) }, Deadline::after(timeout));
    let attempt = |was_interrupted: bool| {
        queue.waiting.require_blocking()?;
        // SAFETY: as above.
        match unsafe { queue.read(kind, buffer, room, flags) } {
            Err(Code(FI_EAGAIN)) if !was_interrupted => {
                let sleep = deadline.sleep_on(queue.events.descriptor()?);
                sleep.map(Step::Continue).ok_or(Code(FI_EAGAIN))
            }
            read => Ok(Step::Break(read)),
        }
    };
    // SAFETY: there are only references here.
    unsafe { blocked(|signalled| attempt(signalled).unwrap_or_else(|code| Step::Break(Err(code)))) }
}

unsafe extern "C" fn readerr(queue: *mut fid_eq, entry: *mut fi_eq_err_entry, flags: u64) -> isize {
    // SAFETY: the contract of fi_eq(3).
    counted(|| unsafe {
        only(flags, FI_PEEK)?;
        require(!entry.is_null(), FI_EINVAL)?;
        let queue = Object::<EventQueue>::own(queue);
        let is_old = queue.fabric.api_version < version(1, 5);
        let len = if is_old {
            offset_of!(fi_eq_err_entry, err_data_size)
        } else {
            size_of::<fi_eq_err_entry>()
        };
        queue.events.change(|pending| {
            let Failure { subject, code, data } =
                pending.failures.front().ok_or(Code(FI_EAGAIN))?;
            let offered =
                if is_old { (null_mut(), 0) } else { ((*entry).err_data, (*entry).err_data_size) };
            let (err_data, err_data_size) = super::error_data(data, offered, &mut pending.lent);
            let (fid, context) = (subject.fid as _, subject.context as _);
            let filled = fi_eq_err_entry {
                fid,
                context,
                data: 0,
                err: *code,
                prov_errno: *code,
                err_data,
                err_data_size,
            };
            put_prefix(entry, filled, len);
            if flags & FI_PEEK == 0 {
                pending.failures.pop_front();
            }
            Ok(len)
        })
    })
}

unsafe extern "C" fn write(
    queue: *mut fid_eq,
    kind: u32,
    buffer: *const c_void,
    len: usize,
    flags: u64,
) -> isize {
    // SAFETY: the contract of fi_eq(3).
    counted(|| unsafe {
        only(flags, 0)?;
        let event = Event {
            about: 0,
            kind,
            bytes: array(buffer.cast(), len)?.to_vec(),
            essential: len,
            request: None,
        };
        Object::<EventQueue>::own(queue).events.change(|pending| {
            pending.events.push_back(event);
            Ok(len)
        })
    })
}

unsafe extern "C" fn strerror(
    _: *mut fid_eq,
    code: i32,
    _: *const c_void,
    buffer: *mut c_char,
    room: usize,
) -> *const c_char {
    // SAFETY: the contract of fi_eq(3).
    unsafe { errors::describe_into(code, buffer, room) }
}
