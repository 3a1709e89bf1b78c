//! Wait objects, wait sets and `fi_trywait`. Every kind of wait object is a descriptor underneath.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll;
use selvedge_ffi::*;
use selvedge_process::blocking::{self, Sleep, Step};
use selvedge_process::{Descriptor, Lock};

use super::completions::CompletionQueue;
use super::counter::Counter;
use super::events::EventQueue;
use crate::boundary::object::{Held, Kind, Object};
use crate::boundary::{
    Code, INVALID, Result, array, counted, given, only, put, require, shielded, status,
};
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

    fn left(self) -> Option<Duration> {
        self.0.map(|end| end.saturating_duration_since(Instant::now()))
    }

    /// A sleep until `fd` is readable, unless the time is up.
    pub fn sleep_on(self, fd: RawFd) -> Option<Sleep> {
        Some(self.left())
            .filter(|left| *left != Some(Duration::ZERO))
            .map(|left| Sleep::on(fd, left))
    }
}

/// The table's slot for a blocking call. Cancellation unwinds through such a function, which Rust
/// allows only if it is `"C-unwind"`. Each `_` stands for a parameter.
macro_rules! cancellable {
    ($function:expr, $($parameter:tt)*) => {{
        let function = $function as unsafe extern "C-unwind" fn($($parameter),*) -> _;
        // SAFETY: the two kinds of function are called alike, and only C cancels.
        unsafe { $crate::queue::wait::retype(function) }
    }};
}

pub(super) use cancellable;

/// # Safety
/// Both are pointers to functions with the same parameters and result.
pub const unsafe fn retype<From: Copy, To>(function: From) -> To {
    // SAFETY: the caller's promise.
    unsafe { std::mem::transmute_copy(&function) }
}

/// The result of a blocking call: a count or a negated code. `pthread_cancel` can end it.
///
/// # Safety
/// The caller is a [`cancellable!`] entry point, and has nothing to drop.
pub unsafe fn blocked(mut step: impl FnMut(bool) -> Step<Result<usize>>) -> isize {
    let step = move |was_interrupted| {
        let next = shielded(Step::Break(Err(Code(FI_EOTHER))), || step(was_interrupted));
        next.map_break(|result| counted(|| result))
    };
    // SAFETY: the caller's promise, and the step stops its panics.
    unsafe { blocking::wait_cancellably(step) }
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
    /// # Safety
    /// With `FI_WAIT_SET`, `set` is null or an open object.
    pub unsafe fn new(kind: u32, set: *mut fid_wait, source: Arc<dyn Waitable>) -> Result<Self> {
        let mut waiting = Self { kind, source, set: None };
        match kind {
            FI_WAIT_NONE | FI_WAIT_FD | FI_WAIT_POLLFD | FI_WAIT_YIELD => {}
            FI_WAIT_UNSPEC => waiting.kind = FI_WAIT_FD,
            FI_WAIT_SET => {
                // SAFETY: the caller's promise.
                let set = unsafe { Object::<WaitSet>::checked(set)? };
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

    /// # Safety
    /// `argument` is null or what `command` takes.
    pub unsafe fn control(&self, command: i32, argument: *mut c_void) -> Result {
        // SAFETY: the caller's promise.
        unsafe {
            match (command, self.kind, &self.set) {
                (_, _, Some(set)) => set.waiting.control(command, argument),
                (FI_GETWAITOBJ, kind, _) => put(argument.cast(), kind),
                (FI_GETWAIT, FI_WAIT_FD, _) => put(argument.cast(), self.source.descriptor()?),
                (FI_GETWAIT, FI_WAIT_POLLFD, _) => {
                    let list = argument.cast::<fi_wait_pollfd>().as_mut().ok_or(INVALID)?;
                    let room = std::mem::replace(&mut list.nfds, 1);
                    list.change_index = 1;
                    require(room > 0, FI_ETOOSMALL)?;
                    put(
                        list.fd,
                        libc::pollfd {
                            fd: self.source.descriptor()?,
                            events: libc::POLLIN,
                            revents: 0,
                        },
                    )
                }
                (FI_GETWAIT, ..) => Err(Code(FI_ENODATA)),
                _ => Err(Code(FI_ENOSYS)),
            }
        }
    }
}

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

impl Members {
    fn add(&self, member: &Arc<dyn Waitable>) -> Result {
        // SAFETY: the member keeps its descriptor open.
        let fd = unsafe { BorrowedFd::borrow_raw(member.descriptor()?) };
        epoll::add(&self.epoll, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        self.list.lock()?.push(member.clone());
        Ok(())
    }

    fn remove(&self, member: &Arc<dyn Waitable>) -> Result {
        self.list.lock()?.retain(|other| !Arc::ptr_eq(other, member));
        // SAFETY: the member keeps its descriptor open.
        Ok(epoll::delete(&self.epoll, unsafe { BorrowedFd::borrow_raw(member.descriptor()?) })?)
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
    waiting: Waiting,
    _fabric: Held<Fabric>,
}

identity!(WaitSet, fid_wait);

impl Kind for WaitSet {
    unsafe fn control(this: &Object<Self>, command: i32, argument: *mut c_void) -> Result {
        // SAFETY: the caller's promise.
        unsafe { this.waiting.control(command, argument) }
    }
}

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    attr: *mut fi_wait_attr,
    result: *mut *mut fid_wait,
) -> i32 {
    static OPS: fi_ops_wait =
        fi_ops_wait { size: size_of::<fi_ops_wait>(), wait: cancellable!(wait, _ _) };
    // SAFETY: the contract of fi_poll(3).
    status(|| unsafe {
        let (fabric, attr) = (Object::<Fabric>::checked(fabric)?.hold(), given(attr)?);
        only(attr.flags, 0)?;
        require(!matches!(attr.wait_obj, FI_WAIT_NONE | FI_WAIT_SET), FI_EINVAL)?;
        let epoll = Descriptor::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
        let members = Arc::new(Members { epoll, list: Lock::new(Vec::new()) });
        let waiting = Waiting::new(attr.wait_obj, std::ptr::null_mut(), members.clone())?;
        let set = WaitSet { members, waiting, _fabric: fabric };
        Object::publish(set, FI_CLASS_WAIT, std::ptr::null_mut(), result, |fid| fid_wait {
            fid,
            ops: &OPS,
        })
        .map(drop)
    })
}

unsafe extern "C-unwind" fn wait(set: *mut fid_wait, timeout: i32) -> i32 {
    // SAFETY: the contract of fi_poll(3).
    let members = &unsafe { Object::<WaitSet>::own(set) }.members;
    let deadline = Deadline::after(timeout);
    let step = |was_interrupted| match members.try_wait() {
        Err(Code(FI_EAGAIN)) => Step::Break(Ok(0)),
        Err(code) => Step::Break(Err(code)),
        Ok(()) if was_interrupted => Step::Break(Err(Code(FI_EINTR))),
        Ok(()) => deadline
            .sleep_on(members.epoll.as_raw_fd())
            .map_or(Step::Break(Err(Code(FI_ETIMEDOUT))), Step::Continue),
    };
    // SAFETY: there are only references here.
    unsafe { blocked(step) as i32 }
}

pub unsafe extern "C" fn try_wait(_: *mut fid_fabric, objects: *mut *mut fid, count: i32) -> i32 {
    // SAFETY: the contract of fi_poll(3).
    status(|| unsafe {
        for &object in array(objects, usize::try_from(count).map_err(|_| INVALID)?)? {
            let waiting = match given(object)?.fclass {
                FI_CLASS_CQ => &Object::<CompletionQueue>::checked(object)?.waiting,
                FI_CLASS_CNTR => &Object::<Counter>::checked(object)?.waiting,
                FI_CLASS_EQ => &Object::<EventQueue>::checked(object)?.waiting,
                _ => &Object::<WaitSet>::checked(object)?.waiting,
            };
            require(waiting.kind != FI_WAIT_NONE, FI_EINVAL)?;
            waiting.set.as_ref().map_or(waiting, |set| &set.waiting).source.try_wait()?;
        }
        Ok(())
    })
}
