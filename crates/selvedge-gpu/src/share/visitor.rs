//! The side that copies. It starts each copy as soon as it can, and learns of its end by polling.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use selvedge_memory::{Segment, Source, Target};
use selvedge_process::Descriptor;
use zerocopy::FromBytes;

use super::imports::Reach;
use super::link::{Hold, Link, State};
use super::relay::{self, Relays, Slot};
use super::wire::{Message, kind};
use super::{Description, allowed};
use crate::device::{Site, Way};
use crate::queue::{Admission, Flight, PATIENCE, Queue, Round};
use crate::release;
use crate::runtime::{REFUSAL_LASTS, Runtime, Session, Use};
use crate::staging::Staged;
use crate::statistics::{Path, count, explain};

/// Bytes for pageable memory pass through pinned memory, in so many parts of this size at a time.
const HOST_PART: usize = 512 << 10;
const HOST_PARTS: usize = 4;
/// A host buffer of this length would not stay in a core's cache, and is filled sooner around it.
const UNCACHED: usize = 4 << 20;
const STAGED: &str = "a peer's GPU buffer cannot be copied directly, and is staged";

/// What has become of a copy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    Done,
    /// It touches nothing any more, and not every byte is in place.
    Failed,
    /// It waits for a kernel, and cannot be stopped. One of the others follows.
    Stalled,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Memory {
    Device,
    Pinned,
    Pageable,
}

struct Job {
    /// `None` once it has been cancelled.
    token: Option<u32>,
    /// The caller's word for the offer's validity.
    epoch: u32,
    theirs: Description,
    local: Range<usize>,
    site: Site,
    memory: Memory,
    is_pull: bool,
    is_relayed: bool,
    /// Bytes that have been given to parts, and how many of those parts have not ended.
    started: usize,
    parts: usize,
    /// Where it last asked for a key.
    asked_at: Option<usize>,
    has_failed: bool,
    has_stalled: bool,
    since: Instant,
}

impl Job {
    fn has_more(&self) -> bool {
        self.started < self.local.len() && !self.has_failed
    }

    fn question(&self, kind: u64, number: u64, (offset, len): (usize, usize)) -> Message {
        Message {
            offer: [self.theirs.token.into(), self.theirs.number],
            offset,
            len,
            ..Message::new(kind, number)
        }
    }
}

enum Stage {
    /// The peer is copying to or from the relay, and will answer this question.
    Asked(u64),
    /// It is our turn at the relay.
    Due,
    Flying(Flight),
    Fetching(Staged),
}

struct Part {
    /// Its job's place among all that there have been.
    job: usize,
    offset: usize,
    len: usize,
    stage: Stage,
    slot: Option<Slot>,
}

/// One lane's copies from and to its peer's GPU buffers. It is kept until it [has let go](Visitor::has_let_go).
pub struct Visitor {
    link: Arc<Link>,
    work: Work,
    runtime: Arc<Session>,
}

#[derive(Default)]
struct Work {
    /// The peer is this very process, whose memory needs no opening.
    is_own_process: bool,
    /// Oldest first, with `None` for those that have ended, and how many came before them.
    jobs: VecDeque<Option<Job>>,
    passed: usize,
    parts: VecDeque<Part>,
    questions: u64,
    /// The request for a key that has yet to be answered.
    wanting: Option<u64>,
    /// Memory of the peer's to which it has lately given no key.
    refusals: VecDeque<(Range<usize>, Instant)>,
    relays: Relays,
}

/// What the steps of a copy need.
struct Turn<'a> {
    runtime: &'a Runtime,
    link: &'a Link,
    state: &'a mut State,
    /// Whether offers of this epoch still stand.
    is_valid: &'a dyn Fn(u32) -> bool,
}

impl State {
    /// Whether a copy on `queue` may start now, or must be asked about again.
    pub(super) fn admit(
        &mut self,
        runtime: &Runtime,
        queue: &Arc<Queue>,
        far: Option<&Reach>,
        len: usize,
    ) -> io::Result<bool> {
        // A trial may outlive the transfer, so it reads only memory that we keep open.
        let far = far.filter(|far| far.opened.is_some());
        match queue.admit(&*runtime.device, far.map(|far| far.address), len) {
            Admission::Now => Ok(true),
            Admission::Later(trial) => {
                let _opened = far.and_then(|far| far.opened.clone());
                self.holds.extend(trial.map(|flight| Hold { flight, _opened, is_awaited: false }));
                Ok(false)
            }
            Admission::Never => Err(io::Error::other("a kernel fills the GPU")),
        }
    }
}

impl Visitor {
    /// Fills some of `room` from a lane's socket without waiting. It gives the count, and the end of a link if
    /// [`super::Offers::open`] sent one with those bytes.
    pub fn read_lane(
        socket: &Descriptor,
        room: &mut [u8],
    ) -> rustix::io::Result<(usize, Option<Descriptor>)> {
        super::wire::receive_with(socket, room)
    }

    /// Takes that `end`, unless this process uses no GPU.
    pub fn open(end: &mut Option<Descriptor>, is_own_process: bool) -> Option<Self> {
        let mut open = || {
            let runtime = Runtime::current()?;
            let link = Link::open(&runtime, end.take().ok_or(io::ErrorKind::NotConnected)?)?;
            io::Result::Ok(Self { link, work: Work { is_own_process, ..Work::default() }, runtime })
        };
        open().inspect_err(|error| explain(STAGED, error)).ok()
    }

    pub fn is_busy(&self) -> bool {
        !self.work.jobs.is_empty()
    }

    /// Accepts the job of filling `local` from the described buffer, or unless it `is_pull` the other way round.
    /// `description` is unchecked input.
    ///
    /// # Safety
    /// `local` may be written, for a pull, until the job has ended, or has been cancelled and let go.
    pub unsafe fn accept(
        &mut self,
        (token, epoch): (u32, u32),
        local: Segment,
        description: &[u8],
        is_pull: bool,
    ) -> bool {
        let Ok(theirs) = Description::read_from_bytes(description) else { return false };
        if !(1..=theirs.len).contains(&local.len)
            || theirs.address.checked_add(theirs.len).is_none()
        {
            return false;
        }
        let (address, site, memory) = match locate(&self.runtime, local, is_pull) {
            Ok(place) => place,
            Err(error) => {
                explain(STAGED, error);
                return false;
            }
        };
        self.work.jobs.push_back(Some(Job {
            token: Some(token),
            epoch,
            theirs,
            local: address..address + local.len,
            site,
            memory,
            is_pull,
            is_relayed: false,
            started: 0,
            parts: 0,
            asked_at: None,
            has_failed: false,
            has_stalled: false,
            since: Instant::now(),
        }));
        true
    }

    fn take_turn(
        &mut self,
        is_valid: &dyn Fn(u32) -> bool,
        steps: impl FnOnce(&mut Work, &mut Turn<'_>),
    ) {
        let Self { link, work, runtime } = self;
        link.with(|state| steps(work, &mut Turn { runtime, link, state, is_valid }));
    }

    /// Starts what can be started. Each copy asks first whether its offer's epoch `is_valid`.
    pub fn start(&mut self, is_valid: &dyn Fn(u32) -> bool) {
        self.take_turn(is_valid, Work::start);
    }

    /// The same, and gives `report` each job's token as it stalls or ends.
    pub fn advance(
        &mut self,
        is_valid: &dyn Fn(u32) -> bool,
        mut report: impl FnMut(u32, Progress),
    ) {
        self.take_turn(is_valid, |work, turn| {
            work.follow(turn, &mut report);
            work.start(turn);
            work.end_jobs(&mut report);
        });
    }

    /// Stops the jobs that are wanted.
    pub fn cancel(&mut self, is_wanted: impl Fn(u32) -> bool) {
        let jobs = self.work.jobs.iter_mut().flatten();
        for job in jobs.filter(|job| job.token.is_some_and(&is_wanted)) {
            (job.token, job.has_failed) = (None, true);
        }
    }

    /// Whether those touch nothing any more.
    pub fn has_let_go(&self) -> bool {
        let Work { jobs, passed, parts, .. } = &self.work;
        let is_cancelled =
            |part: &&Part| jobs[part.job - *passed].as_ref().is_some_and(|job| job.token.is_none());
        parts.iter().filter(is_cancelled).all(|part| match &part.stage {
            Stage::Flying(flight) | Stage::Fetching(Staged { flight, .. }) => {
                flight.poll().is_ready()
            }
            Stage::Asked(_) | Stage::Due => true,
        })
    }
}

impl Drop for Visitor {
    fn drop(&mut self) {
        self.link.retire(&self.runtime);
    }
}

/// The address of our end of a copy, where the copy is to be made, and the kind of memory.
fn locate(runtime: &Runtime, local: Segment, is_pull: bool) -> io::Result<(usize, Site, Memory)> {
    if local.is_device() {
        let place = allowed(local).ok_or_else(|| io::Error::other("an option forbids that"))?;
        let site = runtime.register(place, local.len, Use::Direct)?.allocation.site;
        return Ok((place.address, site, Memory::Device));
    }
    let found =
        is_pull.then(|| runtime.device.site_for_host(local.address..local.address + local.len));
    let (site, is_pinned) =
        found.flatten().ok_or_else(|| io::Error::other("our buffer is the host's"))?;
    Ok((local.address, site, if is_pinned { Memory::Pinned } else { Memory::Pageable }))
}

impl Work {
    fn listen(&mut self, turn: &mut Turn<'_>) {
        if turn.link.read(turn.runtime, turn.state) {
            turn.runtime.keeper.wake();
        }
    }

    /// Starts parts of the jobs, in order, until one must wait.
    fn start(&mut self, turn: &mut Turn<'_>) {
        let waiting = self.jobs.iter().position(|job| job.as_ref().is_some_and(Job::has_more));
        for index in waiting.unwrap_or(self.jobs.len())..self.jobs.len() {
            let Some(mut job) = self.jobs[index].take() else { continue };
            while job.has_more() {
                match self.start_part(turn, &mut job) {
                    Ok(Some((len, stage, slot))) => {
                        self.parts.push_back(Part {
                            job: self.passed + index,
                            offset: job.started,
                            len,
                            stage,
                            slot,
                        });
                        (job.started, job.parts) = (job.started + len, job.parts + 1);
                    }
                    Ok(None) => break,
                    Err(error) => {
                        turn.state.explain(STAGED, error);
                        job.has_failed = true;
                    }
                }
            }
            if self.jobs[index].insert(job).has_more() {
                break;
            }
        }
    }

    /// The next part's length, stage and place in the relay. `None` means that it must wait.
    fn start_part(
        &mut self,
        turn: &mut Turn<'_>,
        job: &mut Job,
    ) -> io::Result<Option<(usize, Stage, Option<Slot>)>> {
        if turn.state.received < job.theirs.messages {
            self.listen(turn);
        }
        if !(turn.is_valid)(job.epoch) || turn.state.is_ended {
            return Err(io::Error::other("its offer has ended"));
        } else if turn.state.received < job.theirs.messages {
            return Err(io::Error::other("its owner's messages are behind"));
        }
        let (runtime, left) = (turn.runtime, job.local.len() - job.started);
        if !job.is_relayed {
            match self.reach(turn, job) {
                Ok(None) => return Ok(None),
                Ok(Some(far)) => {
                    return Ok(self.start_direct(turn, job, far)?.map(|(len, it)| (len, it, None)));
                }
                Err(error) if self.is_own_process => return Err(error),
                Err(error) => turn.state.explain(
                    "a peer's GPU buffer cannot be opened, and goes through a relay",
                    error,
                ),
            }
            job.is_relayed = true;
        }
        let (ends, place) =
            ((&mut *turn.state, &*turn.link.wire), (job.site, job.memory != Memory::Device));
        let Some(slot) = self.relays.lend(runtime, ends, place, (left, job.local.len()))? else {
            return Ok(None);
        };
        let stage = if job.is_pull {
            ask(&mut self.questions, turn, job, job.started, &slot)
        } else {
            Stage::Due
        };
        Ok(Some((slot.len, stage, Some(slot))))
    }

    /// The job's next bytes in the peer's memory. `None` means that it must wait.
    fn reach(&mut self, turn: &mut Turn<'_>, job: &mut Job) -> io::Result<Option<Reach>> {
        let (address, len) = (job.theirs.address + job.started, job.local.len() - job.started);
        if self.is_own_process {
            turn.runtime.locate(&(address..address + len))?;
            return Ok(Some(Reach { address, len, opened: None, is_on_host: false }));
        }
        self.refusals.retain(|(_, at)| at.elapsed() < REFUSAL_LASTS);
        let is_refused = self.refusals.iter().any(|(range, _)| range.contains(&address));
        match turn.state.imports.is_open(job.site, address) {
            None if job.theirs.may_open == 0 => {
                return Err(io::Error::other("it is in no region that has been used before"));
            }
            None if self.wanting.is_some() => return Ok(None),
            None if !is_refused && job.asked_at.replace(job.started) != Some(job.started) => {
                self.questions += 1;
                self.wanting = Some(self.questions);
                turn.link.wire.send(job.question(kind::WANT, self.questions, (job.started, len)));
                return Ok(None);
            }
            // The driver refuses memory while what lay there before is still open.
            Some(false) if release::backlog().is_behind() && job.since.elapsed() < PATIENCE => {
                return Ok(None);
            }
            _ => {}
        }
        let far = turn.state.imports.reach(turn.runtime, job.site, address)?;
        (!far.is_on_host).then_some(()).ok_or(io::ErrorKind::InvalidData)?;
        Ok(Some(Reach { len: far.len.min(len), ..far }))
    }

    fn start_direct(
        &self,
        turn: &mut Turn<'_>,
        job: &Job,
        far: Reach,
    ) -> io::Result<Option<(usize, Stage)>> {
        let (runtime, own, mut len) = (turn.runtime, job.local.start + job.started, far.len);
        let (flight, stage) = if job.memory == Memory::Pageable {
            if self.parts.iter().filter(|it| matches!(it.stage, Stage::Fetching(_))).count()
                >= HOST_PARTS
            {
                return Ok(None);
            }
            len = len.min(HOST_PART);
            let staged = Staged::fetch(runtime, job.site, (far.address, len), false)?;
            staged.flight.mark();
            (staged.flight.clone(), Stage::Fetching(staged))
        } else {
            let way = if job.memory == Memory::Pinned { Way::ToHost } else { Way::OnDevice };
            let queue = runtime.queue(job.site, way)?;
            if way == Way::OnDevice && !turn.state.admit(runtime, &queue, Some(&far), len)? {
                return Ok(None);
            }
            let (to, from) = if job.is_pull { (own, far.address) } else { (far.address, own) };
            // SAFETY: the promise that came with the job, which does not end before its parts have.
            let flight = unsafe { queue.start(to, from, len) }?;
            (flight.clone(), Stage::Flying(flight))
        };
        turn.state.holds.push_back(Hold { flight, _opened: far.opened, is_awaited: true });
        Ok(Some((len, stage)))
    }

    /// Takes in the peer's answers, and moves each part along.
    fn follow(&mut self, turn: &mut Turn<'_>, report: &mut impl FnMut(u32, Progress)) {
        if self.wanting.is_some() || self.parts.iter().any(|it| matches!(it.stage, Stage::Asked(_)))
        {
            turn.link.wire.flush();
            self.listen(turn);
        }
        for answer in turn
            .state
            .answers
            .iter()
            .filter(|it| self.wanting.take_if(|n| *n == it.number).is_some())
        {
            if answer.kind == kind::REFUSED {
                self.refusals.truncate(63);
                self.refusals.push_front((
                    answer.address..answer.address.saturating_add(answer.len),
                    Instant::now(),
                ));
            }
        }
        let (Self { jobs, passed, parts, questions, relays, .. }, mut round) =
            (self, Round::default());
        let mut may_start = true;
        parts.retain_mut(|part| {
            let Some(job) = &mut jobs[part.job - *passed] else { return false };
            let mut is_stalled = false;
            let step = match &part.stage {
                Stage::Asked(number) => {
                    let answers = turn.state.answers.iter().filter(|it| it.number == *number);
                    match answers.map(|it| it.kind).next_back() {
                        Some(kind::DONE) => Poll::Ready(Ok(())),
                        Some(answer @ (kind::REFUSED | kind::UNREACHABLE)) => {
                            let slot = part.slot.as_ref().filter(|_| answer == kind::UNREACHABLE);
                            slot.inspect(|slot| relays.note_unreachable(slot));
                            Poll::Ready(Err(io::Error::other("the peer cannot use our relay")))
                        }
                        _ if turn.state.is_ended => {
                            Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()))
                        }
                        answer => {
                            is_stalled = answer.is_some();
                            Poll::Pending
                        }
                    }
                }
                Stage::Due => Poll::Ready(Ok(())),
                Stage::Flying(flight) | Stage::Fetching(Staged { flight, .. }) => {
                    let step = round.poll(flight);
                    is_stalled = step.is_pending() && !job.has_stalled && flight.is_stalled();
                    step
                }
            };
            if is_stalled && !std::mem::replace(&mut job.has_stalled, true) {
                turn.state.explain(
                    "a copy between GPU buffers is staged as well",
                    "it waits for a kernel",
                );
                job.has_failed = true;
                job.token.inspect(|&token| report(token, Progress::Stalled));
            }
            let Poll::Ready(result) = step else { return true };
            let goes_on =
                result.and_then(|()| next_stage(turn, (job, part), questions, &mut may_start));
            let goes_on = goes_on.unwrap_or_else(|error| {
                turn.state.explain(STAGED, error);
                job.has_failed = true;
                false
            });
            job.parts -= usize::from(!goes_on);
            goes_on
        });
        turn.state.answers.clear();
        turn.state.reap(&mut round);
    }

    fn end_jobs(&mut self, report: &mut impl FnMut(u32, Progress)) {
        for place in &mut self.jobs {
            if let Some(Job { token: Some(token), has_failed, .. }) =
                place.take_if(|it| it.parts == 0 && !it.has_more())
            {
                report(token, if has_failed { Progress::Failed } else { Progress::Done });
            }
        }
        while let Some(None) = self.jobs.front() {
            self.jobs.pop_front();
            self.passed += 1;
        }
    }
}

/// Asks the peer to copy between `slot` and `offset` in its buffer.
fn ask(questions: &mut u64, turn: &Turn<'_>, job: &Job, offset: usize, slot: &Slot) -> Stage {
    *questions += 1;
    let question = job.question(kind::RELAY, *questions, (offset, slot.len));
    turn.link.wire.send(Message { address: slot.address, ..question });
    Stage::Asked(*questions)
}

/// A part's stage has ended well. This says whether it has another. Once one has had to wait for its turn at
/// the relay, no other `may_start`.
fn next_stage(
    turn: &mut Turn<'_>,
    (job, part): (&Job, &mut Part),
    questions: &mut u64,
    may_start: &mut bool,
) -> io::Result<bool> {
    let own = job.local.start + part.offset;
    let fill_host = |source: Source<'_>| {
        // SAFETY: the promise that came with the job, which has not been cancelled.
        let target =
            unsafe { Target::from_raw(std::ptr::with_exposed_provenance_mut(own), part.len) };
        let cached = if job.local.len() < UNCACHED { part.len } else { own.wrapping_neg() % 64 };
        let head = target.take(cached).copy_from(source);
        target.skip(head).stream_from(source.skip(head));
    };
    match (&part.stage, &part.slot) {
        _ if job.has_failed => return Ok(false),
        (Stage::Fetching(staged), _) => fill_host(staged.bounce.source()),
        (Stage::Asked(_), Some(slot)) if job.memory != Memory::Device => {
            let start = std::ptr::with_exposed_provenance(slot.address);
            // SAFETY: such a job's relay is on the host, and the slot keeps it.
            fill_host(unsafe { Source::from_raw(start, slot.len) });
        }
        (Stage::Flying(_), Some(slot)) if !job.is_pull => {
            part.stage = ask(questions, turn, job, part.offset, slot);
            return Ok(true);
        }
        (Stage::Asked(_) | Stage::Due, Some(slot))
            if job.is_pull || matches!(part.stage, Stage::Due) =>
        {
            let way = relay::way(slot.memory().is_on_host, !job.is_pull);
            let queue = turn.runtime.queue(job.site, way)?;
            *may_start = *may_start
                && (way != Way::OnDevice
                    || turn.state.admit(turn.runtime, &queue, None, part.len)?);
            part.stage = Stage::Due;
            if *may_start {
                let (to, from) =
                    if job.is_pull { (own, slot.address) } else { (slot.address, own) };
                // SAFETY: the part keeps its slot until the copy has ended.
                let flight = unsafe { queue.start(to, from, part.len) }?;
                flight.mark();
                part.stage = Stage::Flying(flight);
            }
            return Ok(true);
        }
        _ => {}
    }
    count(if part.slot.is_some() { Path::Relayed } else { Path::Shared }, part.len);
    Ok(false)
}
