//! The one owner of everything that has been made for a range of GPU memory.

use std::any::Any;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;

use selvedge_process::{Descriptor, locked};

use crate::device::{Allocation, Device, Window};
use crate::runtime::{REFUSAL_LASTS, Runtime};
use crate::statistics::explain;

/// What an adapter has made of the memory.
struct Attachment {
    adapter: Weak<()>,
    rights: u64,
    /// Or when it was tried and failed.
    made: Result<Arc<dyn Any + Send + Sync>, Instant>,
}

/// A range of one allocation, with its pin, mapping and adapter registrations. Each is made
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
    window: OnceLock<Box<dyn Window>>,
    /// When there was last no window to be had.
    refused: Mutex<Option<Instant>>,
    /// A dma-buf that was supplied at registration, and the address of its first byte.
    pub(crate) supplied: Option<(Descriptor, usize)>,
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
        let (attachments, window, refused) = Default::default();
        Self { attachments, window, refused, supplied, allocation, range, device }
    }

    pub(crate) fn holds(&self, range: &Range<usize>) -> bool {
        crate::runtime::covers(&self.range, range)
    }

    pub(crate) fn window(&self, runtime: &Runtime) -> Option<&dyn Window> {
        if self.window.get().is_none() && self.allocation.resident {
            let mut refused = locked(&self.refused);
            if self.window.get().is_none() && refused.is_none_or(|at| at.elapsed() > REFUSAL_LASTS)
            {
                let map = || self.device.map(&self.allocation, self.range.clone());
                match self.make(runtime, "gdrcopy is not used for a buffer", map) {
                    Ok(window) => _ = self.window.set(window),
                    Err(now) => *refused = Some(now),
                }
            }
        }
        self.window.get().map(Box::as_ref)
    }

    /// What `make` makes of this memory, which is done once for each adapter and set of rights.
    pub(crate) fn attach<T: Any + Send + Sync>(
        &self,
        runtime: &Runtime,
        (adapter, rights): (&Arc<()>, u64),
        make: impl Fn() -> io::Result<T>,
    ) -> Option<Arc<T>> {
        const OUTCOME: &str = "GPUDirect RDMA is not used for a buffer";
        if !self.allocation.resident {
            explain(OUTCOME, "it is managed memory, or its pages are the host's");
            return None;
        }
        let mut attachments = locked(&self.attachments);
        attachments.retain(|known| {
            known.adapter.strong_count() > 0
                && !known.made.as_ref().is_err_and(|at| at.elapsed() > REFUSAL_LASTS)
        });
        let wanted = |known: &&Attachment| {
            known.adapter.as_ptr() == Arc::as_ptr(adapter) && known.rights == rights
        };
        if let Some(known) = attachments.iter().find(wanted) {
            return known.made.clone().ok()?.downcast().ok();
        }
        let made = self.make(runtime, OUTCOME, make).map(Arc::new);
        let adapter = Arc::downgrade(adapter);
        attachments.push(Attachment { adapter, rights, made: made.clone().map(|made| made as _) });
        made.ok()
    }

    /// Pins take space in the GPU's window on the bus. If that is full, those that are only cached make way.
    fn make<T>(
        &self,
        runtime: &Runtime,
        outcome: &'static str,
        make: impl Fn() -> io::Result<T>,
    ) -> Result<T, Instant> {
        let made = make().or_else(|error| match error.kind() {
            io::ErrorKind::OutOfMemory | io::ErrorKind::StorageFull => {
                runtime.evict(|known| !std::ptr::eq(known, self));
                make()
            }
            _ => Err(error),
        });
        made.inspect_err(|error| explain(outcome, error)).map_err(|_| Instant::now())
    }
}
