//! Completion queues. Each format is a prefix of the engine's own entry.

use std::ffi::{c_char, c_void};
use std::mem::offset_of;
use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::sync::Arc;

use selvedge_engine::{Completion, Error, Failure};
use selvedge_ffi::*;
use selvedge_process::Lock;
use selvedge_process::blocking::{Sleep, Step};

use super::wait::{self, Waitable, Waiting, cancellable};
use crate::boundary::object::{Held, Kind, Object};
use crate::boundary::{Code, INVALID, Result, counted, only, put_prefix, require, status};
use crate::domain::Domain;
use crate::mpi::open_mpi;
use crate::runtime::errors;

pub struct CompletionQueue {
    pub engine: Arc<selvedge_engine::CompletionQueue>,
    pub waiting: Waiting,
    has_threshold: bool,
    /// The data of the failure last read.
    lent: Lock<Vec<u8>>,
    pub domain: Held<Domain>,
}

identity!(CompletionQueue, fid_cq);

impl Kind for CompletionQueue {
    unsafe fn control(this: &Object<Self>, command: i32, argument: *mut c_void) -> Result {
        // SAFETY: the caller's promise.
        unsafe { this.waiting.control(command, argument) }
    }
}

impl Waitable for selvedge_engine::CompletionQueue {
    fn descriptor(&self) -> Result<RawFd> {
        Ok(self.wait_fd()?)
    }

    fn try_wait(&self) -> Result {
        Ok(self.try_wait()?)
    }
}

impl CompletionQueue {
    pub fn has_entries(&self) -> bool {
        self.engine.progress();
        !self.engine.is_empty()
    }

    /// # Safety
    /// Each array is null or has room for `count`.
    #[inline(always)]
    unsafe fn read<Entry>(
        &self,
        entries: *mut c_void,
        count: usize,
        sources: *mut fi_addr_t,
    ) -> Result<usize> {
        const { assert!(size_of::<Entry>() <= offset_of!(Completion, source)) };
        if entries.is_null() {
            selvedge_process::cold_path();
            require(count == 0, FI_EINVAL)?;
        }
        if sources.is_null() {
            let len = count.min(1 << 24) * size_of::<Entry>();
            // SAFETY: the caller's promise.
            let room = unsafe { selvedge_engine::Target::from_raw(entries.cast(), len) };
            return match self.engine.read_into(room, size_of::<Entry>()) {
                Err(Error::Again) => Err(Code(FI_EAGAIN)),
                read => Ok(read?),
            };
        }
        // SAFETY: the caller's promise, and an entry is a prefix of a completion.
        Ok(self.engine.read(count, |index, completion| unsafe {
            entries
                .cast::<Entry>()
                .add(index)
                .write_unaligned((&raw const *completion).cast::<Entry>().read());
            sources.add(index).write(completion.source);
        })?)
    }
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    result: *mut *mut fid_cq,
    context: *mut c_void,
) -> i32 {
    // SAFETY: the contract of fi_cq(3).
    status(|| unsafe {
        require(!attr.is_null(), FI_EINVAL)?;
        let (domain, fi_cq_attr { size, flags, format, wait_obj, wait_cond, wait_set, .. }) =
            (Object::<Domain>::checked(domain)?.hold(), *attr);
        only(flags, FI_AFFINITY)?;
        require(wait_cond <= FI_CQ_COND_THRESHOLD, FI_EINVAL)?;
        let ops = match format {
            FI_CQ_FORMAT_UNSPEC | FI_CQ_FORMAT_CONTEXT => &const { table::<fi_cq_entry>() },
            FI_CQ_FORMAT_MSG => &const { table::<fi_cq_msg_entry>() },
            FI_CQ_FORMAT_DATA => &const { table::<fi_cq_data_entry>() },
            FI_CQ_FORMAT_TAGGED => &const { table::<fi_cq_tagged_entry>() },
            _ => return Err(INVALID),
        };
        let engine = selvedge_engine::CompletionQueue::with_size(wait_obj != FI_WAIT_NONE, size);
        let waiting = Waiting::new(wait_obj, wait_set, engine.clone())?;
        let queue = CompletionQueue {
            engine,
            waiting,
            has_threshold: wait_cond == FI_CQ_COND_THRESHOLD,
            lent: Lock::default(),
            domain,
        };
        Object::publish(queue, FI_CLASS_CQ, context, result, |fid| fid_cq { fid, ops }).map(drop)
    })
}

const fn table<Entry>() -> fi_ops_cq {
    fi_ops_cq {
        size: size_of::<fi_ops_cq>(),
        read: read::<Entry>,
        readfrom: read_from::<Entry>,
        readerr: read_error,
        sread: cancellable!(wait_and_read::<Entry>, _ _ _ _ _),
        sreadfrom: cancellable!(wait_and_read_from::<Entry>, _ _ _ _ _ _),
        signal,
        strerror,
    }
}

unsafe extern "C" fn read<Entry>(queue: *mut fid_cq, entries: *mut c_void, count: usize) -> isize {
    // SAFETY: the contract of fi_cq(3).
    counted(|| unsafe {
        Object::<CompletionQueue>::own(queue).read::<Entry>(entries, count, null_mut())
    })
}

unsafe extern "C" fn read_from<Entry>(
    queue: *mut fid_cq,
    entries: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
) -> isize {
    // SAFETY: the contract of fi_cq(3).
    counted(|| unsafe {
        Object::<CompletionQueue>::own(queue).read::<Entry>(entries, count, sources)
    })
}

unsafe extern "C-unwind" fn wait_and_read<Entry>(
    queue: *mut fid_cq,
    entries: *mut c_void,
    count: usize,
    condition: *const c_void,
    timeout: i32,
) -> isize {
    // SAFETY: the contract of fi_cq(3).
    unsafe { wait_and_read_from::<Entry>(queue, entries, count, null_mut(), condition, timeout) }
}

unsafe extern "C-unwind" fn wait_and_read_from<Entry>(
    head: *mut fid_cq,
    entries: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
    condition: *const c_void,
    timeout: i32,
) -> isize {
    // SAFETY: the contract of fi_cq(3).
    let queue = unsafe { Object::<CompletionQueue>::own(head) };
    if let Err(Code(code)) = queue.waiting.require_blocking() {
        return -code as isize;
    }
    // Some programs pass the threshold and some a pointer to it. It is only a hint, so any will do.
    let is_threshold = queue.has_threshold && condition.addr() <= count;
    let threshold = if is_threshold { condition.addr().max(1) } else { 1 };
    let mut waiting = queue.engine.waiting(threshold, wait::timeout(timeout));
    let step = move |was_interrupted| {
        let has_ended = match waiting(was_interrupted) {
            Step::Continue(sleep) => return Step::Continue(sleep),
            Step::Break(Ok(())) => was_interrupted,
            Step::Break(Err(Error::TimedOut | Error::Interrupted)) => true,
            Step::Break(Err(error)) => return Step::Break(Err(error.into())),
        };
        // SAFETY: as above.
        match -unsafe { read_from::<Entry>(head, entries, count, sources) } as i32 {
            // Another thread took what there was.
            FI_EAGAIN if !has_ended => Step::Continue(Sleep::NONE),
            code @ 1.. => Step::Break(Err(Code(code))),
            negated => Step::Break(Ok(-negated as usize)),
        }
    };
    // SAFETY: the steps are moved, and all else is a reference.
    unsafe { wait::blocked(step) }
}

unsafe extern "C" fn read_error(
    queue: *mut fid_cq,
    entry: *mut fi_cq_err_entry,
    flags: u64,
) -> isize {
    // SAFETY: the contract of fi_cq(3), and the entry is as long as the API version says.
    counted(|| unsafe {
        only(flags, 0)?;
        require(!entry.is_null(), FI_EINVAL)?;
        let queue = Object::<CompletionQueue>::own(queue);
        let (len, offered) = match queue.domain.fabric.api_version {
            api if api < version(1, 5) => {
                (offset_of!(fi_cq_err_entry, err_data_size), (null_mut(), 0))
            }
            api if api < version(1, 20) => {
                (offset_of!(fi_cq_err_entry, src_addr), ((*entry).err_data, (*entry).err_data_size))
            }
            _ => (size_of::<fi_cq_err_entry>(), ((*entry).err_data, (*entry).err_data_size)),
        };
        let Failure { completion, error, overflow, source_name } = queue.engine.read_failure()?;
        require(!open_mpi::would_overlook(completion.context, &error), error.code())?;
        let name = source_name.map(|name| queue.domain.names().encode(&name)).unwrap_or_default();
        let (err_data, err_data_size) = super::error_data(&name, offered, &mut *queue.lent.lock()?);
        let filled = fi_cq_err_entry {
            op_context: completion.context as _,
            flags: completion.flags,
            len: completion.len,
            buf: completion.buf as _,
            data: completion.data,
            tag: completion.tag,
            olen: overflow,
            err: error.code(),
            prov_errno: error.code(),
            err_data,
            err_data_size,
            src_addr: completion.source,
        };
        put_prefix(entry, filled, len);
        Ok(1)
    })
}

unsafe extern "C" fn signal(queue: *mut fid_cq) -> i32 {
    status(|| {
        // SAFETY: the contract of fi_cq(3).
        let queue = unsafe { Object::<CompletionQueue>::own(queue) };
        queue.waiting.require_blocking()?;
        Ok(queue.engine.signal()?)
    })
}

unsafe extern "C" fn strerror(
    _: *mut fid_cq,
    code: i32,
    _: *const c_void,
    buffer: *mut c_char,
    room: usize,
) -> *const c_char {
    // SAFETY: the contract of fi_cq(3).
    unsafe { errors::describe_into(code, buffer, room) }
}
