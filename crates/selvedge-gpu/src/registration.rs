//! The one owner of everything that has been made for a range of GPU memory.

use std::any::Any;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use selvedge_process::{Descriptor, locked};

use crate::device::{Allocation, Device, Handle, Window};

/// What an adapter has made of the memory.
struct Attachment {
    adapter: Weak<()>,
    rights: u64,
    /// `None` if it was tried and failed.
    made: Option<Arc<dyn Any + Send + Sync>>,
}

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
    pub(crate) supplied: Option<(Descriptor, usize)>,
    pub(crate) allocation: Allocation,
    /// What [`Device::adopt`] said.
    pub(crate) is_ordered: bool,
    pub(crate) range: Range<usize>,
    pub(crate) device: Arc<dyn Device>,
}

impl Registration {
    pub(crate) fn new(
        device: Arc<dyn Device>,
        allocation: Allocation,
        is_ordered: bool,
        range: Range<usize>,
        supplied: Option<(Descriptor, usize)>,
    ) -> Self {
        let (attachments, window, handle) = Default::default();
        Self { attachments, window, handle, supplied, allocation, is_ordered, range, device }
    }

    pub(crate) fn holds(&self, range: &Range<usize>) -> bool {
        self.range.start <= range.start && range.end <= self.range.end
    }

    pub(crate) fn window(&self) -> Option<&dyn Window> {
        let map = || optional("gdrcopy", self.device.map(&self.allocation, self.range.clone()));
        self.window.get_or_init(|| self.allocation.resident.then(map)?).as_deref()
    }

    pub(crate) fn handle(&self) -> Option<&Handle> {
        let export = || optional("CUDA IPC", self.device.export(&self.allocation));
        self.handle.get_or_init(|| self.allocation.shareable.then(export)?).as_ref()
    }

    /// What `make` makes of this memory, which is asked once for each adapter and set of rights.
    pub(crate) fn attach<T: Any + Send + Sync>(
        &self,
        adapter: &Arc<()>,
        rights: u64,
        make: impl FnOnce() -> io::Result<T>,
    ) -> Option<Arc<T>> {
        let mut attachments = locked(&self.attachments);
        let wanted = |known: &&Attachment| {
            known.adapter.as_ptr() == Arc::as_ptr(adapter) && known.rights == rights
        };
        if let Some(known) = attachments.iter().find(wanted) {
            return known.made.clone()?.downcast().ok();
        }
        attachments.retain(|known| known.adapter.strong_count() > 0);
        let made = optional("GPUDirect RDMA", self.allocation.resident.then(make)?).map(Arc::new);
        let adapter = Arc::downgrade(adapter);
        attachments.push(Attachment { adapter, rights, made: made.clone().map(|made| made as _) });
        made
    }
}

/// Every direct path has staging to fall back on.
pub(crate) fn optional<T>(path: &str, result: io::Result<T>) -> Option<T> {
    result.inspect_err(|error| log::info!("{path} is not used for a buffer: {error}")).ok()
}
