//! Event queues. Connections report here from the service thread, so reading drives nothing.

use std::collections::VecDeque;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};
use selvedge_ffi::*;
use selvedge_process::blocking::Step;
use selvedge_process::{Descriptor, Lock};

use crate::boundary::*;
use crate::fabric::Fabric;
use crate::info::{Info, List};
use crate::request::RequestHandle;
use crate::runtime::errors::strerror;
use crate::wait::{Deadline, Waitable, Waiting};

/// What an event is about: an object of the program's, and a context.
#[derive(Clone, Copy, Debug, Default)]
pub struct Subject {
    pub fid: usize,
    pub context: usize,
}

impl Subject {
    pub fn of<K: Kind>(object: &Object<K>) -> Self {
        Self { fid: object.address(), context: object.context() }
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
    _info: List,
    handle: RequestHandle,
}

impl Drop for Unread {
    fn drop(&mut self) {
        let _ = self.handle.consume();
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
    file: Option<Descriptor>,
    is_readable: bool,
}

impl Pending {
    fn is_empty(&self) -> bool {
        self.events.is_empty() && self.failures.is_empty()
    }

    fn update_eventfd(&mut self) {
        let has_entries = !self.is_empty();
        if let Some(file) = self.file.as_ref().filter(|_| has_entries != self.is_readable) {
            let _ = match has_entries {
                true => rustix::io::write(file, &1_u64.to_ne_bytes()),
                false => rustix::io::read(file, &mut [0; 8]),
            };
            self.is_readable = has_entries;
        }
    }
}

/// The queue itself, which outlives its C object for as long as the service thread may report to it.
pub struct Events(Lock<Pending>);

impl Events {
    fn change<T>(&self, change: impl FnOnce(&mut Pending) -> T) -> Result<T> {
        let mut pending = self.0.lock()?;
        let result = change(&mut pending);
        pending.update_eventfd();
        Ok(result)
    }

    fn push(&self, about: usize, kind: u32, head: &[usize], data: &[u8], request: Option<Unread>) {
        let words = head.iter().flat_map(|word| word.to_ne_bytes());
        let bytes = words.chain(data.iter().copied()).collect();
        let event = Event { about, kind, bytes, essential: size_of_val(head), request };
        let _ = self.change(|pending| pending.events.push_back(event));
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
    pub fn request(&self, subject: Subject, info: &Info, handle: RequestHandle, data: &[u8]) {
        let layout = Layout::implied_by(info.fabric.api_version);
        let Ok(info) = List::new(std::slice::from_ref(info), layout) else {
            return log::warn!("out of memory: refusing a connection");
        };
        let head = [subject.fid, info.as_ptr() as usize];
        self.push(subject.fid, FI_CONNREQ, &head, data, Some(Unread { _info: info, handle }));
    }

    pub fn failed(&self, subject: Subject, code: i32, data: &[u8]) {
        let failure = Failure { subject, code, data: data.to_vec() };
        let _ = self.change(|pending| pending.failures.push_back(failure));
    }

    /// Drops what is unread about an object that is closing, so that no event points to freed memory.
    pub fn forget(&self, fid: usize) {
        let _ = self.change(|pending| {
            pending.events.retain(|event| event.about != fid);
            pending.failures.retain(|failure| failure.subject.fid != fid);
        });
    }
}

impl Waitable for Events {
    fn descriptor(&self) -> Result<RawFd> {
        let open =
            || Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK));
        self.change(|pending| {
            let file = pending.file.take().map_or_else(open, Ok)?;
            Ok(pending.file.insert(file).as_raw_fd())
        })?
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
    fn control(this: &Object<Self>, command: Command) -> Result {
        this.waiting.control(command)
    }
}

parts! { unsafe impl<'a> fi_eq_attr {
    wait_set(wait_set) -> Fid<'a>;
}}

pub fn open(fabric: &Object<Fabric>, attr: Given<fi_eq_attr>, result: New<fid_eq>) -> Result {
    static OPS: fi_ops_eq = table!(fi_ops_eq { read, readerr, write, sread, strerror });
    only(attr.flags, FI_WRITE | FI_AFFINITY)?;
    let events = Arc::new(Events(Lock::new(Pending::default())));
    let waiting = Waiting::new(attr.wait_obj, attr.wait_set()?, events.clone())?;
    let queue = EventQueue { events, waiting, fabric: fabric.hold() };
    result.publish(queue, FI_CLASS_EQ, |fid| fid_eq { fid, ops: &OPS })
}

impl Events {
    fn read(&self, kind: &Out<u32>, buffer: &Room, flags: u64) -> Result<usize> {
        only(flags, FI_PEEK)?;
        self.change(|pending| {
            require(pending.failures.is_empty(), FI_EAVAIL)?;
            let event = pending.events.front().ok_or(Code(FI_EAGAIN))?;
            require(buffer.capacity()? >= event.essential, FI_ETOOSMALL)?;
            let (len, _) = (buffer.put(0, &event.bytes), kind.put(event.kind));
            if flags & FI_PEEK == 0 {
                // The request and its `fi_info` are now the program's.
                std::mem::forget(pending.events.pop_front().and_then(|event| event.request));
            }
            Ok(len)
        })?
    }
}

fn read(Own(queue): Own<EventQueue>, kind: Out<u32>, buffer: Room, flags: u64) -> Result<usize> {
    queue.events.read(&kind, &buffer, flags)
}

fn sread(
    Own(queue): Own<EventQueue>,
    kind: Out<u32>,
    buffer: Room,
    timeout: i32,
    flags: u64,
) -> Result<impl Steps> {
    queue.waiting.require_blocking()?;
    let deadline = Deadline::after(timeout);
    let sleep = move || deadline.sleep_on(queue.events.descriptor()?).ok_or(Code(FI_EAGAIN));
    Ok(move |was_interrupted: bool| match queue.events.read(&kind, &buffer, flags) {
        Err(Code(FI_EAGAIN)) if !was_interrupted => {
            sleep().map_or_else(|code| Step::Break(Err(code)), Step::Continue)
        }
        read => Step::Break(read),
    })
}

fn readerr(Own(queue): Own<EventQueue>, entry: Raw<fi_eq_err_entry>, flags: u64) -> Result<usize> {
    only(flags, FI_PEEK)?;
    let len = match queue.fabric.api_version {
        api if api < version(1, 5) => offset_of!(fi_eq_err_entry, err_data_size),
        _ => size_of::<fi_eq_err_entry>(),
    };
    // SAFETY: the entry is as long as the API version says.
    let (fill, offered) =
        unsafe { error_entry(entry, len, |old| (old.err_data, old.err_data_size))? };
    queue.events.change(|pending| {
        let &Failure { subject, code, ref data } =
            pending.failures.front().ok_or(Code(FI_EAGAIN))?;
        let (err_data, err_data_size) = offered.put_or_lend(data, &mut pending.lent);
        let (fid, context) = (subject.fid as _, subject.context as _);
        let (data, err, prov_errno) = (0, code, code);
        fill(fi_eq_err_entry { fid, context, data, err, prov_errno, err_data, err_data_size });
        if flags & FI_PEEK == 0 {
            pending.failures.pop_front();
        }
        Ok(len)
    })?
}

fn write(Own(queue): Own<EventQueue>, kind: u32, bytes: &[u8], flags: u64) -> Result<usize> {
    only(flags, 0)?;
    let event =
        Event { about: 0, kind, bytes: bytes.to_vec(), essential: bytes.len(), request: None };
    queue.events.change(|pending| pending.events.push_back(event)).map(|()| bytes.len())
}
