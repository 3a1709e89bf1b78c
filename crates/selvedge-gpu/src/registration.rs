//! The one owner of everything that has been made for a range of GPU memory.

use std::any::Any;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use selvedge_process::Descriptor;

use crate::device::{Allocation, Device, Handle, Window};

/// How an adapter is to reach GPU memory.
#[derive(Clone, Debug)]
pub enum Reach<'a> {
    /// The file's bytes from `offset` on are to be known by the addresses in `range`.
    DmaBuf {
        /// Open only for the call.
        file: BorrowedFd<'a>,
        /// Where `range` starts in the file.
        offset: u64,
        /// Device addresses.
        range: Range<usize>,
    },
    /// By device address, through a kernel module such as nvidia-peermem.
    PeerMemory(Range<usize>),
}

/// An adapter's registration, or `None` if it was tried and failed.
type Attachment = (u64, Option<Arc<dyn Any + Send + Sync>>);

/// A range of one allocation, with its pin, mapping, handle and adapter registrations. Each is made
/// when it is first needed, and all are released when the last reference goes.
///
/// It is handed out only by shared reference, and has no method that releases anything. So a holder
/// cannot release it under another:
///
/// ```compile_fail,E0507
/// fn release(shared: std::sync::Arc<selvedge_gpu::Registration>) {
///     drop(*shared);
/// }
/// ```
///
/// nor make a second owner:
///
/// ```compile_fail,E0277
/// fn duplicate(one: &selvedge_gpu::Registration) -> selvedge_gpu::Registration {
///     Clone::clone(one)
/// }
/// ```
///
/// nor let go twice:
///
/// ```compile_fail,E0382
/// fn close_twice(claim: selvedge_gpu::Claim) {
///     drop(claim);
///     drop(claim);
/// }
/// ```
pub struct Registration {
    attachments: Mutex<Vec<Attachment>>,
    window: OnceLock<Option<Box<dyn Window>>>,
    handle: OnceLock<Option<Handle>>,
    /// A dma-buf that the program supplied, and the address of its first byte.
    supplied: Option<(Descriptor, usize)>,
    pub(crate) allocation: Allocation,
    pub(crate) range: Range<usize>,
    pub(crate) device: Arc<dyn Device>,
}

impl Registration {
    pub(crate) fn new(
        device: Arc<dyn Device>,
        allocation: Allocation,
        range: Range<usize>,
        supplied: Option<(Descriptor, usize)>,
    ) -> Self {
        let (attachments, window, handle) = Default::default();
        Self { attachments, window, handle, supplied, allocation, range, device }
    }

    pub(crate) fn holds(&self, range: &Range<usize>) -> bool {
        self.range.start <= range.start && range.end <= self.range.end
    }

    pub(crate) fn window(&self) -> Option<&dyn Window> {
        let map = || optional("gdrcopy", self.device.map(self.range.clone()));
        self.window.get_or_init(|| self.allocation.resident.then(map)?).as_deref()
    }

    pub(crate) fn handle(&self) -> Option<&Handle> {
        let export = || optional("CUDA IPC", self.device.export(&self.allocation));
        self.handle.get_or_init(|| self.allocation.shareable.then(export)?).as_ref()
    }

    /// What `register` made of this memory for `key`, which names an adapter and its rights. It is
    /// offered a dma-buf first, and the bare addresses second.
    pub(crate) fn attach<T: Any + Send + Sync>(
        &self,
        key: u64,
        may_call_api: bool,
        register: impl Fn(Reach<'_>) -> io::Result<T>,
    ) -> Option<Arc<T>> {
        let mut attachments = self.attachments.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, known)) = attachments.iter().find(|(known, _)| *known == key) {
            return known.clone()?.downcast().ok();
        }
        let page = rustix::param::page_size();
        let pages =
            self.range.start - self.range.start % page..self.range.end.next_multiple_of(page);
        let through_file = match &self.supplied {
            Some((file, base)) => {
                let (offset, range) = ((self.range.start - base) as u64, self.range.clone());
                register(Reach::DmaBuf { file: file.as_fd(), offset, range })
            }
            // The adapter keeps its own reference to the dma-buf, so the file can close.
            None if may_call_api => {
                self.device.dma_buf(&self.allocation, pages.clone()).and_then(|file| {
                    register(Reach::DmaBuf { file: file.as_fd(), offset: 0, range: pages.clone() })
                })
            }
            None => Err(io::ErrorKind::Unsupported.into()),
        };
        let made = through_file.or_else(|_| register(Reach::PeerMemory(self.range.clone())));
        let made = optional("GPUDirect RDMA", made).map(Arc::new);
        attachments.push((key, made.clone().map(|made| made as _)));
        made
    }
}

/// Every direct path has staging to fall back on.
pub(crate) fn optional<T>(path: &str, result: io::Result<T>) -> Option<T> {
    result.inspect_err(|error| log::info!("{path} is not used for a buffer: {error}")).ok()
}
