//! Wait objects and wait sets. Every kind of wait object is a descriptor underneath.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll;
use selvedge_ffi::*;
use selvedge_process::blocking::{Sleep, Step};
use selvedge_process::{Descriptor, Lock};

use crate::boundary::*;
use crate::fabric::Fabric;

/// Something that a program can sleep on.
pub trait Waitable: Send + Sync {
    fn descriptor(&self) -> Result<RawFd>;

    /// Succeeds if the descriptor will now be quiet until there is work, or else `FI_EAGAIN`.
    fn try_wait(&self) -> Result;
}

/// When a wait must end.
#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    /// A negative timeout never ends.
    pub fn after(milliseconds: i32) -> Self {
        Self(timeout(milliseconds).map(|timeout| Instant::now() + timeout))
    }

    /// A sleep until `fd` is readable, unless the time is up.
    pub fn sleep_on(self, fd: RawFd) -> Option<Sleep> {
        let left = self.0.map(|end| end.saturating_duration_since(Instant::now()));
        (left != Some(Duration::ZERO)).then_some(Sleep::on(fd, left))
    }
}

pub fn timeout(milliseconds: i32) -> Option<Duration> {
    u64::try_from(milliseconds).ok().map(Duration::from_millis)
}

/// The wait object of a queue, a counter or a wait set.
pub struct Waiting {
    kind: u32,
    source: Arc<dyn Waitable>,
    set: Option<Held<WaitSet>>,
}

impl Waiting {
    pub fn new(kind: u32, set: Fid, source: Arc<dyn Waitable>) -> Result<Self> {
        let mut waiting = Self { kind, source, set: None };
        match kind {
            FI_WAIT_NONE | FI_WAIT_FD | FI_WAIT_POLLFD | FI_WAIT_YIELD => {}
            FI_WAIT_UNSPEC => waiting.kind = FI_WAIT_FD,
            FI_WAIT_SET => {
                let set = set.get::<WaitSet>()?;
                set.members.add(&waiting.source)?;
                waiting.set = Some(set.hold());
            }
            FI_WAIT_MUTEX_COND => return Err(Code(FI_ENOSYS)),
            _ => return Err(INVALID),
        }
        Ok(waiting)
    }

    pub fn require_blocking(&self) -> Result {
        require(self.kind != FI_WAIT_NONE, FI_ENOSYS)
    }

    /// Succeeds if the program may now sleep on it.
    pub fn try_wait(&self) -> Result {
        require(self.kind != FI_WAIT_NONE, FI_EINVAL)?;
        self.set.as_ref().map_or(self, |set| &set.waiting).source.try_wait()
    }

    pub fn control(&self, command: Command) -> Result {
        if let Some(set) = &self.set {
            return set.waiting.control(command);
        }
        let place = match command {
            Command::GetWaitKind(result) => return result.put(self.kind),
            Command::GetWait(place) => place.as_ptr(),
            _ => return Err(Code(FI_ENOSYS)),
        };
        require(matches!(self.kind, FI_WAIT_FD | FI_WAIT_POLLFD), FI_ENODATA)?;
        let fd = self.source.descriptor()?;
        // SAFETY: the program passes null, or a place for its kind of wait object.
        let list: InOut<_> = unsafe {
            if self.kind == FI_WAIT_FD {
                return convert::<Out<_>, _>(place.cast::<RawFd>())?.put(fd);
            }
            convert(place.cast::<fi_wait_pollfd>())?
        };
        let (old, first) = (**list, list.first()?);
        list.replace(fi_wait_pollfd { change_index: 1, nfds: 1, ..old })?;
        require(old.nfds > 0, FI_ETOOSMALL)?;
        first.put(libc::pollfd { fd, events: libc::POLLIN, revents: 0 })
    }
}

parts! { unsafe impl<'a> fi_wait_pollfd {
    first(fd) -> Out<'a, libc::pollfd>;
}}

impl Drop for Waiting {
    fn drop(&mut self) {
        if let Some(set) = &self.set {
            let _ = set.members.remove(&self.source);
        }
    }
}

struct Members {
    epoll: Descriptor,
    list: Lock<Vec<Arc<dyn Waitable>>>,
}

fn borrow_descriptor(member: &dyn Waitable) -> Result<BorrowedFd<'_>> {
    // SAFETY: the member keeps its descriptor open.
    member.descriptor().map(|fd| unsafe { BorrowedFd::borrow_raw(fd) })
}

impl Members {
    fn add(&self, member: &Arc<dyn Waitable>) -> Result {
        let fd = borrow_descriptor(&**member)?;
        epoll::add(&self.epoll, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        self.list.lock()?.push(member.clone());
        Ok(())
    }

    fn remove(&self, member: &Arc<dyn Waitable>) -> Result {
        self.list.lock()?.retain(|other| !Arc::ptr_eq(other, member));
        Ok(epoll::delete(&self.epoll, borrow_descriptor(&**member)?)?)
    }
}

impl Waitable for Members {
    fn descriptor(&self) -> Result<RawFd> {
        Ok(self.epoll.as_raw_fd())
    }

    fn try_wait(&self) -> Result {
        self.list.lock()?.iter().try_for_each(|member| member.try_wait())
    }
}

pub struct WaitSet {
    members: Arc<Members>,
    pub waiting: Waiting,
    _fabric: Held<Fabric>,
}

identity!(WaitSet, fid_wait);

impl Kind for WaitSet {
    fn control(this: &Object<Self>, command: Command) -> Result {
        this.waiting.control(command)
    }
}

pub fn open(
    fabric: &Object<Fabric>,
    attr: Given<fi_wait_attr>,
    result: Out<*mut fid_wait>,
) -> Result {
    static OPS: fi_ops_wait = table!(fi_ops_wait { wait });
    only(attr.flags, 0)?;
    require(!matches!(attr.wait_obj, FI_WAIT_NONE | FI_WAIT_SET), FI_EINVAL)?;
    let epoll = Descriptor::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
    let members = Arc::new(Members { epoll, list: Lock::new(Vec::new()) });
    let waiting = Waiting::new(attr.wait_obj, Fid::NULL, members.clone())?;
    let set = WaitSet { members, waiting, _fabric: fabric.hold() };
    New(result, Raw::NULL).publish(set, FI_CLASS_WAIT, |fid| fid_wait { fid, ops: &OPS })
}

fn wait(Own(set): Own<WaitSet>, timeout: i32) -> Result<impl Steps> {
    let (members, deadline) = (&set.members, Deadline::after(timeout));
    Ok(move |was_interrupted| match members.try_wait() {
        Err(Code(FI_EAGAIN)) => Step::Break(Ok(0)),
        Err(code) => Step::Break(Err(code)),
        Ok(()) if was_interrupted => Step::Break(Err(Code(FI_EINTR))),
        Ok(()) => deadline
            .sleep_on(members.epoll.as_raw_fd())
            .map_or(Step::Break(Err(Code(FI_ETIMEDOUT))), Step::Continue),
    })
}
