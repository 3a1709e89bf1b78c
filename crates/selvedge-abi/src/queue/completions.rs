//! Completion queues. Each format is a prefix of the engine's own entry.

use std::mem::offset_of;
use std::os::fd::RawFd;
use std::sync::Arc;

use selvedge_engine::{Completion, Error, Failure};
use selvedge_ffi::*;
use selvedge_process::Lock;
use selvedge_process::blocking::{Sleep, Step};

use crate::boundary::*;
use crate::domain::Domain;
use crate::mpi::open_mpi;
use crate::runtime::errors::strerror;
use crate::wait::{self, Waitable, Waiting};

/// Null, or an array with as much room as that for the entries.
type Sources<'a> = Raw<'a, fi_addr_t>;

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
    fn control(this: &Object<Self>, command: Command) -> Result {
        this.waiting.control(command)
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

    #[inline(always)]
    fn read<Entry: Zeroed>(&self, entries: &Room<Entry>, sources: Sources) -> Result<usize> {
        const { assert!(size_of::<Entry>() <= offset_of!(Completion, source)) };
        if sources.is_null() {
            return outcome(self.engine.read_into(entries.target()?, size_of::<Entry>()));
        }
        self.read_with_sources(entries, sources)
    }

    #[inline(never)]
    fn read_with_sources<Entry: Zeroed>(
        &self,
        entries: &Room<Entry>,
        sources: Sources,
    ) -> Result<usize> {
        // SAFETY: both arrays have room for `index`, and an entry is a prefix of a completion.
        outcome(self.engine.read(entries.capacity()?, |index, completion| unsafe {
            let entry = (&raw const *completion).cast::<Entry>().read();
            entries.as_ptr().add(index).write_unaligned(entry);
            sources.as_ptr().add(index).write(completion.source);
        }))
    }
}

parts! { unsafe impl<'a> fi_cq_attr {
    wait_set(wait_set) -> Fid<'a>;
}}

pub fn open(domain: &Object<Domain>, attr: Given<fi_cq_attr>, result: New<fid_cq>) -> Result {
    let fi_cq_attr { size, flags, format, wait_obj, wait_cond, .. } = *attr;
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
    let queue = CompletionQueue {
        waiting: Waiting::new(wait_obj, attr.wait_set()?, engine.clone())?,
        engine,
        has_threshold: wait_cond == FI_CQ_COND_THRESHOLD,
        lent: Lock::default(),
        domain: domain.hold(),
    };
    result.publish(queue, FI_CLASS_CQ, |fid| fid_cq { fid, ops })
}

const fn table<Entry: Zeroed>() -> fi_ops_cq {
    table!(fi_ops_cq {
        read: Either(is_empty::<Entry>, only_progress::<Entry>, read::<Entry, ()>),
        readfrom: read::<Entry, Sources>,
        readerr,
        sread: wait_and_read::<Entry, ()>,
        sreadfrom: wait_and_read::<Entry, Sources>,
        signal,
        strerror
    })
}

#[inline(always)]
fn is_empty<Entry: Zeroed>(_: Own<CompletionQueue>, entries: Room<Entry>) -> bool {
    entries.is_empty()
}

/// A read of no entries, by which a program drives progress.
#[inline(always)]
fn only_progress<Entry: Zeroed>(Own(queue): Own<CompletionQueue>, _: Room<Entry>) -> Result<usize> {
    outcome(queue.engine.read(0, |_, _| {}))
}

/// The usual error is spared the search for its code.
#[inline(always)]
fn outcome(read: selvedge_engine::Result<usize>) -> Result<usize> {
    match read {
        Err(Error::Again) => Err(Code(FI_EAGAIN)),
        read => Ok(read?),
    }
}

#[inline(always)]
fn read<'a, Entry: Zeroed, S: Into<Sources<'a>>>(
    Own(queue): Own<CompletionQueue>,
    entries: Room<Entry>,
    sources: S,
) -> Result<usize> {
    queue.read(&entries, sources.into())
}

fn wait_and_read<'a, Entry: Zeroed, S: Into<Sources<'a>> + Copy>(
    Own(queue): Own<CompletionQueue>,
    entries: Room<Entry>,
    sources: S,
    condition: Raw,
    timeout: i32,
) -> Result<impl Steps> {
    queue.waiting.require_blocking()?;
    // Some programs pass the threshold and some a pointer to it. It is only a hint, so any will do.
    let is_threshold = queue.has_threshold && condition.address() <= entries.capacity()?;
    let threshold = if is_threshold { condition.address().max(1) } else { 1 };
    let mut waiting = None;
    Ok(move |was_interrupted| {
        // A read has fast paths that a wait lacks.
        if waiting.is_none() && threshold == 1 && !entries.is_empty() {
            match queue.read(&entries, sources.into()) {
                Err(Code(FI_EAGAIN)) => {}
                read => return Step::Break(read),
            }
        }
        let waiting =
            waiting.get_or_insert_with(|| queue.engine.waiting(threshold, wait::timeout(timeout)));
        let has_ended = match waiting(was_interrupted) {
            Step::Continue(sleep) => return Step::Continue(sleep),
            Step::Break(Ok(())) => was_interrupted,
            Step::Break(Err(Error::TimedOut | Error::Interrupted)) => true,
            Step::Break(Err(error)) => return Step::Break(Err(error.into())),
        };
        match queue.read(&entries, sources.into()) {
            // Another thread took what there was.
            Err(Code(FI_EAGAIN)) if !has_ended => Step::Continue(Sleep::NONE),
            read => Step::Break(read),
        }
    })
}

fn readerr(
    Own(queue): Own<CompletionQueue>,
    entry: Raw<fi_cq_err_entry>,
    flags: u64,
) -> Result<usize> {
    only(flags, 0)?;
    let len = match queue.domain.fabric.api_version {
        api if api < version(1, 5) => offset_of!(fi_cq_err_entry, err_data_size),
        api if api < version(1, 20) => offset_of!(fi_cq_err_entry, src_addr),
        _ => size_of::<fi_cq_err_entry>(),
    };
    // SAFETY: the entry is as long as the API version says.
    let (fill, offered) =
        unsafe { error_entry(entry, len, |old| (old.err_data, old.err_data_size))? };
    let Failure { completion, error, overflow, source_name } = queue.engine.read_failure()?;
    require(!open_mpi::would_overlook(completion.context, &error), error.code())?;
    let name = source_name.map(|name| queue.domain.names().encode(&name)).unwrap_or_default();
    let (err_data, err_data_size) = offered.put_or_lend(&name, &mut *queue.lent.lock()?);
    fill(fi_cq_err_entry {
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
    });
    Ok(1)
}

fn signal(Own(queue): Own<CompletionQueue>) -> Result {
    queue.waiting.require_blocking()?;
    Ok(queue.engine.signal()?)
}
