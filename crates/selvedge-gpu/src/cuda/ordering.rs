//! Coming after the program's own blocking copies.
//!
//! `cudaMemcpy` and `cudaMemset` may return while their work is still queued on the default stream,
//! and nothing that we do is ordered against that stream. `SYNC_MEMOPS` makes later ones finish first.
//! Earlier ones are waited for, and so are all of them where it cannot be set.

use std::collections::VecDeque;
use std::io::{self, Result};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use selvedge_process::{blocking, locked};

use super::context::Home;
use super::driver::{self, Context, Driver, call};
use crate::device::Allocation;
use crate::statistics::explain;

/// A kernel that keeps the default stream for this long may be waiting for the very transfer that
/// waits for it.
const PATIENCE: Duration = Duration::from_secs(5);
const REMEMBERED: usize = 128;

#[derive(Default)]
pub struct Ordering {
    /// Held from setting a flag until the copies before it have landed.
    flagging: Mutex<()>,
    /// The ids of the allocations that have had that done, latest first.
    ordered: Mutex<VecDeque<u64>>,
    /// Contexts whose default stream has outlasted our patience, and has not been seen idle since.
    stalled: Mutex<Vec<Context>>,
}

impl Ordering {
    /// See [`crate::device::Device::order`].
    pub fn order(&self, driver: &'static Driver, allocation: &Allocation) -> bool {
        if locked(&self.ordered).contains(&allocation.id) {
            return true;
        }
        let _alone = locked(&self.flagging);
        let flagged = in_each_context(driver, allocation, |context| {
            let was_set = match allocation.site.context {
                0 => set_on_context(driver),
                _ => set_on_memory(driver, allocation).or_else(|_| set_on_context(driver)),
            }?;
            if was_set { Ok(()) } else { self.await_default_stream(driver, context) }
        });
        let Err(error) = flagged else {
            let mut ordered = locked(&self.ordered);
            ordered.truncate(REMEMBERED - 1);
            ordered.push_front(allocation.id);
            return true;
        };
        explain("each operation on a GPU buffer first waits for the default stream", error);
        let wait = |context| self.await_default_stream(driver, context);
        if let Err(error) = in_each_context(driver, allocation, wait) {
            log::warn!("cannot wait for the program's own copies: {error}");
        }
        false
    }

    fn await_default_stream(&self, driver: &Driver, context: Context) -> Result<()> {
        let (start, was_stalled) = (Instant::now(), locked(&self.stalled).contains(&context));
        while is_default_stream_busy(driver)? {
            if was_stalled {
                return Ok(());
            }
            if start.elapsed() > PATIENCE {
                log::warn!(
                    "the GPU's default stream has been busy for {PATIENCE:?}, so transfers will \
                     not wait for it until it is next idle"
                );
                locked(&self.stalled).push(context);
                return Ok(());
            }
            blocking::sleep((start.elapsed() / 8).min(Duration::from_millis(1)));
        }
        locked(&self.stalled).retain(|&other| other != context);
        Ok(())
    }
}

/// Runs `work` in the allocation's context. Virtual and pooled memory has none, and the program may
/// copy it in the primary one or in this thread's.
fn in_each_context(
    driver: &'static Driver,
    allocation: &Allocation,
    work: impl Fn(Context) -> Result<()>,
) -> Result<()> {
    let (home, mut current) = (Home::of(driver, allocation.site)?, 0);
    home.enter().and_then(|_entered| work(home.context))?;
    if allocation.site.context == 0 {
        // SAFETY: the call writes one value.
        unsafe { call!(driver, cuCtxGetCurrent(&mut current)) }?;
        if current != 0 && current != home.context {
            return driver.enter(current).and_then(|_entered| work(current));
        }
    }
    Ok(())
}

/// Says whether it was set already.
fn set_on_memory(driver: &Driver, allocation: &Allocation) -> Result<bool> {
    let (mut was, on, at) = (0_u32, 1_u32, allocation.range.start);
    let which = driver::POINTER_SYNC_MEMOPS;
    // SAFETY: one call writes no more than an integer, and the other reads one.
    unsafe {
        if (driver.cuPointerGetAttribute)((&raw mut was).cast(), which, at) == 0 && was != 0 {
            return Ok(true);
        }
        call!(driver, cuPointerSetAttribute((&raw const on).cast(), which, at)).map(|()| false)
    }
}

/// The same for the current context, which needs CUDA 12.1.
fn set_on_context(driver: &Driver) -> Result<bool> {
    let mut flags = 0;
    // SAFETY: the call writes one integer.
    unsafe { call!(driver, cuCtxGetFlags(&mut flags)) }?;
    if flags & driver::CONTEXT_SYNC_MEMOPS != 0 {
        return Ok(true);
    }
    let set = driver.cuCtxSetFlags.ok_or_else(|| io::Error::other("CUDA is older than 12.1"))?;
    // The call overwrites every flag. `MAP_HOST` is always reported, and is not among those it takes.
    let flags = flags & !driver::CONTEXT_MAP_HOST | driver::CONTEXT_SYNC_MEMOPS;
    // SAFETY: the call takes no pointer.
    driver.check("cuCtxSetFlags", unsafe { set(flags) }).map(|()| false)
}

fn is_default_stream_busy(driver: &Driver) -> Result<bool> {
    // SAFETY: the one call writes an integer, and the other takes no pointer.
    unsafe {
        // While a graph is being recorded beside it, the stream cannot be used, and asking about its
        // work would spoil the graph.
        if (driver.cuStreamIsCapturing)(driver::DEFAULT_STREAM, &mut 0) == driver::CAPTURE_IMPLICIT
        {
            return Ok(false);
        }
        match (driver.cuStreamQuery)(driver::DEFAULT_STREAM) {
            driver::NOT_READY => Ok(true),
            status => driver.check("cuStreamQuery", status).map(|()| false),
        }
    }
}
