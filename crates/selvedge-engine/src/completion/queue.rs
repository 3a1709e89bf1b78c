//! Completion queues. None ever drops an entry: a queue grows as needed, keeps room for the operations
//! under way, and when it is full or memory is short, refuses new ones.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::time::Duration;

use selvedge_memory::Target;
use selvedge_process::blocking::{self, Step};
use selvedge_process::service::Registration;
use selvedge_process::{Lock, cold_path};

use super::drivers::Drivers;
use super::entries::{Entries, FAILED, KEPT};
use super::{Attachment, Completion, CompletionBatch, Failure, Progress};
use crate::bytes::NO_MEMORY;
use crate::{Error, Result};

/// With this many entries unread, 28 MiB of them, the program's own operations are refused. It is far
/// beyond the sizes that programs ask for, because many take those for a batch and not for a limit.
const FULL: usize = 1 << 19;
/// With this many, peers that write with completion data are held back.
const CROWDED: usize = 1 << 16;
/// So many whole entries pass through the stack at a time.
const READ_AT_ONCE: usize = 8;

/// Successes and failures, in the order in which they happened.
// The first cache line has all that adding an entry changes.
#[repr(C, align(64))]
pub struct CompletionQueue {
    /// A copy of the length, which saves taking the lock to find it empty.
    len: AtomicUsize,
    /// The length at which it is full, which is 0 while it has no memory to grow.
    most: AtomicUsize,
    entries: Lock<Entries>,
    /// What the program asked for. It raises the thresholds.
    size: usize,
    /// Reads in a row that were answered without progress.
    skipped: AtomicU32,
    /// The last progress left messages in their lanes, since the reader is busy with earlier ones.
    is_catching_up: AtomicBool,
    signalled: AtomicBool,
    drivers: Arc<Drivers>,
}

impl CompletionQueue {
    /// An empty queue. Only a `waitable` one lets its endpoints' threads sleep; others spin.
    pub fn new(waitable: bool) -> Arc<Self> {
        Self::with_size(waitable, 0)
    }

    /// One that holds nobody back before it has `size` entries.
    pub fn with_size(waitable: bool, size: usize) -> Arc<Self> {
        Arc::new(Self {
            len: AtomicUsize::new(0),
            most: AtomicUsize::new(FULL.max(size)),
            size,
            skipped: AtomicU32::new(0),
            is_catching_up: AtomicBool::new(false),
            signalled: AtomicBool::new(false),
            drivers: Drivers::new(waitable),
            entries: Lock::new(Entries::new()),
        })
    }

    pub(crate) fn is_waitable(&self) -> bool {
        self.drivers.may_sleep()
    }

    /// For how many rough nanoseconds its reader has found nothing, if that is known.
    pub(crate) fn quiet_for(&self) -> Option<u64> {
        self.drivers.quiet_for()
    }

    /// Has reads and waits drive `driver`.
    pub fn attach(&self, driver: Arc<dyn Progress>) -> Result<Attachment> {
        self.drivers.attach(driver)
    }

    #[inline(always)]
    pub(crate) fn is_full(&self) -> bool {
        self.len() >= self.most.load(Relaxed)
    }

    #[inline]
    pub(crate) fn is_crowded(&self) -> bool {
        self.len() >= CROWDED.max(self.size)
    }

    /// Whether an operation that reports here may start. [`Error::Again`] means that the queue must be
    /// read first.
    #[inline(always)]
    pub fn admit(&self) -> Result {
        if self.is_full() { self.review() } else { Ok(()) }
    }

    #[cold]
    fn review(&self) -> Result {
        if self.len() >= FULL.max(self.size) {
            log::warn!("a completion queue is full: operations are refused until it is read");
            return Err(Error::Again);
        }
        match self.has_memory() {
            true => Ok(()),
            false => Err(if self.is_empty() { NO_MEMORY } else { Error::Again }),
        }
    }

    /// Whether there is memory for an entry that has no room reserved.
    pub(crate) fn has_memory(&self) -> bool {
        self.most.load(Relaxed) != 0
            || self.entries.lock().is_ok_and(|mut entries| self.grow(&mut entries))
    }

    fn grow(&self, entries: &mut Entries) -> bool {
        let has_room = entries.make_room(1);
        self.most.store(if has_room { FULL.max(self.size) } else { 0 }, Relaxed);
        has_room
    }

    pub(super) fn reserve(&self, count: usize) -> Result {
        let mut entries = self.entries.lock()?;
        entries.make_room(count + 1).then(|| entries.reserved += count).ok_or(NO_MEMORY)
    }

    pub(super) fn release(&self, count: usize) {
        if let Ok(mut entries) = self.entries.lock() {
            entries.reserved -= count;
        }
    }

    /// Adds a success.
    #[inline(always)]
    pub fn push(&self, completion: Completion) {
        if let Some(mut entries) = self.entries.enter_if_favoured()
            && entries.has_room()
        {
            entries.completions.push(completion);
            return self.note_added(&entries);
        }
        // As words, so that it need not be put on the stack for the usual case.
        self.push_slowly(completion.words());
    }

    #[cold]
    fn push_slowly(&self, words: [u64; 7]) {
        let completion = Completion::from_words(words);
        if let Ok(mut entries) = self.entries.lock() {
            if !entries.has_room() {
                self.grow(&mut entries);
            }
            entries.completions.push(completion);
            self.note_added(&entries);
        }
    }

    #[inline(always)]
    fn note_added(&self, entries: &Entries) {
        self.len.store(entries.completions.len() - entries.head, Relaxed);
        self.drivers.wake();
    }

    /// Adds a failure.
    pub fn push_failure(&self, failure: Failure) {
        if let Ok(mut entries) = self.entries.lock() {
            self.grow(&mut entries);
            entries.failures.push_back(failure);
            entries.completions.push(Completion::new(0, FAILED));
            self.note_added(&entries);
        }
    }

    /// Turns the unread failure of what we started with this context into a cancellation.
    pub(crate) fn blame_cancellation(&self, context: usize) {
        let Ok(mut entries) = self.entries.lock() else { return };
        let is_ours =
            |done: &Completion| done.context == context && done.flags & crate::flags::RECV == 0;
        for failure in entries.failures.iter_mut().filter(|failure| is_ours(&failure.completion)) {
            failure.error = Error::Cancelled;
        }
    }

    /// How many entries wait, with no progress made.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    /// Whether none do.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Drives the queue's endpoints.
    #[inline(always)]
    pub fn progress(&self) {
        self.drivers.progress(&|| !self.is_empty());
    }

    /// Makes progress, then hands up to `most` successes to `take`, each with its position.
    ///
    /// With none, it gives [`Error::Again`], or [`Error::Available`] if a failure comes next.
    #[inline(always)]
    pub fn read(&self, most: usize, mut take: impl FnMut(usize, &Completion)) -> Result<usize> {
        if most == 0 {
            self.progress();
            return self.take(0, take);
        }
        let (mut entries, mut count) = ([[[0; 8]; 7]; READ_AT_ONCE], 0);
        loop {
            let entries = &mut entries[..READ_AT_ONCE.min(most - count)];
            let room = entries.as_flattened_mut().as_flattened_mut().into();
            let read = match self.read_into(room, size_of::<Completion>()) {
                Err(_) if count > 0 => 0,
                read => read?,
            };
            for words in &entries[..read] {
                take(count, &Completion::from_words(words.map(u64::from_ne_bytes)));
                count += 1;
            }
            if read < READ_AT_ONCE || count == most {
                return Ok(count);
            }
        }
    }

    /// [`CompletionQueue::read`], into an array of entries as [`CompletionBatch`] describes them.
    #[inline(always)]
    pub fn read_into(&self, room: Target<'_>, entry_size: usize) -> Result<usize> {
        let mut batch = CompletionBatch::new(self, room, entry_size);
        // What is queued goes first, so that progress can put what it finds straight behind.
        if !self.is_empty() {
            batch.room = self.hand_over(room, entry_size);
            if self.is_catching_up.load(Relaxed) && self.rests(batch.room.len() < room.len()) {
                return Ok((room.len() - batch.room.len()) / entry_size);
            }
        }
        if !batch.is_full() {
            self.drivers.progress_into(&mut batch, || !self.is_empty());
        } else if !self.can_skip_progress(room.len()) {
            self.progress_when_served(!room.is_empty());
        }
        match room.len() - batch.room.len() {
            0 if self.is_empty() => self.drivers.check_process().and(Err(Error::Again)),
            0 => self.take_into(room, entry_size),
            filled => Ok(filled / entry_size),
        }
    }

    #[inline(never)]
    fn progress_when_served(&self, has_results: bool) {
        let mut batch =
            if has_results { CompletionBatch::served() } else { CompletionBatch::none() };
        self.drivers.progress_into(&mut batch, || true);
    }

    /// Moves successes into `room` if that is quick, and returns what is left of it.
    #[inline(always)]
    pub(super) fn hand_over<'a>(&self, mut room: Target<'a>, entry_size: usize) -> Target<'a> {
        let Some(mut entries) = self.entries.enter_if_favoured() else {
            cold_path();
            return room;
        };
        let Entries { completions, head, .. } = &mut *entries;
        let (all, mut at) = (&completions[..], *head);
        while let Some(&next) = all.get(at) {
            if next.flags == FAILED || room.len() < entry_size {
                cold_path();
                break;
            }
            (room, at) = (next.put(room, entry_size), at + 1);
        }
        if at < all.len() || at >= KEPT {
            self.leave_rest(&mut entries, at);
            return room;
        }
        completions.clear();
        *head = 0;
        self.len.store(0, Relaxed);
        room
    }

    #[cold]
    fn leave_rest(&self, entries: &mut Entries, at: usize) {
        self.len.store(entries.pass(at - entries.head), Relaxed);
    }

    #[inline(never)]
    fn take_into(&self, mut room: Target<'_>, entry_size: usize) -> Result<usize> {
        self.take(room.len() / entry_size, |_, completion| room = completion.put(room, entry_size))
    }

    /// [`CompletionQueue::read`], for one success.
    #[inline(always)]
    pub fn read_one(&self) -> Result<Completion> {
        let mut words = [[0; 8]; 7];
        self.read_into(words.as_flattened_mut().into(), size_of::<Completion>())?;
        Ok(Completion::from_words(words.map(u64::from_ne_bytes)))
    }

    /// A reader that is behind gains nothing from progress, but must not put it off for ever.
    #[inline(always)]
    fn can_skip_progress(&self, wanted: usize) -> bool {
        !self.is_empty() && wanted > 0 && self.skips()
    }

    pub(super) fn note_catching_up(&self) {
        self.is_catching_up.store(true, Relaxed);
    }

    /// The same for one that is catching up with unexpected messages.
    #[cold]
    fn rests(&self, has_results: bool) -> bool {
        let rests = has_results && self.skips();
        self.is_catching_up.store(rests, Relaxed);
        rests
    }

    #[inline(always)]
    fn skips(&self) -> bool {
        let skipped = self.skipped.load(Relaxed) + 1;
        self.skipped.store(skipped % 8, Relaxed);
        skipped < 8
    }

    /// [`CompletionQueue::read`], with no progress made.
    #[inline(always)]
    pub fn take(&self, most: usize, mut take: impl FnMut(usize, &Completion)) -> Result<usize> {
        if self.is_empty() {
            self.drivers.check_process()?;
            return Err(Error::Again);
        }
        let entries = &mut *self.entries.lock()?;
        let mut count = 0;
        for next in entries.unread().iter().take(most).take_while(|next| next.flags != FAILED) {
            take(count, next);
            count += 1;
        }
        self.len.store(entries.pass(count), Relaxed);
        match entries.unread().first() {
            _ if count > 0 => Ok(count),
            Some(next) if next.flags == FAILED => Err(Error::Available),
            Some(_) => Ok(0),
            None => Err(Error::Again),
        }
    }

    /// Takes the failure that comes next, if one does.
    pub fn read_failure(&self) -> Result<Failure> {
        let entries = &mut *self.entries.lock()?;
        entries.unread().first().filter(|next| next.flags == FAILED).ok_or(Error::Again)?;
        self.len.store(entries.pass(1), Relaxed);
        entries.take_failure().ok_or(Error::Again)
    }

    /// The lock orders this against a push on another thread, which then sees that we wait.
    fn holds(&self, count: usize) -> bool {
        self.len() >= count
            || self.entries.lock().map_or(true, |entries| {
                entries.unread().len() >= count || !entries.failures.is_empty()
            })
    }

    /// Blocks until there are `count` entries or a failure. It gives [`Error::TimedOut`], or
    /// [`Error::Interrupted`] after [`CompletionQueue::signal`] or a signal handler.
    pub fn wait(&self, count: usize, timeout: Option<Duration>) -> Result {
        blocking::wait(self.waiting(count, timeout))
    }

    /// The steps of [`CompletionQueue::wait`].
    pub fn waiting(
        &self,
        count: usize,
        timeout: Option<Duration>,
    ) -> impl FnMut(bool) -> Step<Result> {
        let is_over = move || self.signalled.load(SeqCst) || self.holds(count);
        let mut step = self.drivers.waiting(timeout, is_over);
        move |was_interrupted| {
            step(was_interrupted).map_break(|waited| {
                waited?;
                let is_signalled = !self.holds(count) && self.signalled.swap(false, SeqCst);
                if is_signalled { Err(Error::Interrupted) } else { Ok(()) }
            })
        }
    }

    /// Blocks until there is an entry or `done`. Whoever makes that true calls [`CompletionQueue::wake`].
    pub fn wait_unless(&self, timeout: Option<Duration>, done: impl Fn() -> bool) -> Result {
        self.drivers.wait(timeout, || self.holds(1) || done())
    }

    /// Has blocked threads look again.
    pub fn wake(&self) {
        self.drivers.wake();
    }

    /// Ends one wait, now or the next that would block.
    pub fn signal(&self) -> Result {
        self.signalled.store(true, SeqCst);
        self.drivers.signal()
    }

    /// The descriptor to block on after [`CompletionQueue::try_wait`]. The queue owns it.
    pub fn wait_fd(&self) -> Result<RawFd> {
        self.drivers.sleeper().map(|sleeper| sleeper.descriptor())
    }

    /// Has a service thread's client called back, now and whenever that descriptor would turn readable. The
    /// queue then has no descriptor.
    pub fn add_client(&self, registration: Registration) -> Result {
        self.drivers.add_client(registration)
    }

    /// Ends those callbacks for good.
    pub fn dismiss_client(&self) {
        self.drivers.dismiss_client();
    }

    /// Prepares to block. [`Error::Again`] means that the caller must read the queue first.
    pub fn try_wait(&self) -> Result {
        self.progress();
        let armed = self.drivers.arm(|| self.holds(1))?;
        if self.signalled.swap(false, SeqCst) || !armed { Err(Error::Again) } else { Ok(()) }
    }
}
