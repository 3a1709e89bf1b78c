//! One copy, straight from one process to the other, shared between both their cores.
//!
//! The side that was made an offer *drives*: it posts a job on its board and claims pieces from the
//! front. The side that made the offer *helps* if it happens to be polling, and claims from the back.
//! One job runs at a time: most of the cost is the kernel's pinning of pages, which a second would not hide.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use selvedge_gpu::share;
use selvedge_memory::{Buffer, Segment, Target};
use selvedge_process::clock::rough_nanos;
use selvedge_process::{Descriptor, PerProcess, settings};
use selvedge_protocol::frame::word;

use super::gpu::{self, GpuCopies};
use super::remote::{self, Cookie, Process};
use super::ring::Apart;
use super::vigil::{Sender, Vigil};
use crate::{Direction, Event, Events, LaneId, Offer, Outcome};

/// Two cores that each pass every byte through the pool beat two that each hand half to the kernel,
/// once the kernel's copy is this much slower than ours.
const BREAK_EVEN: f64 = 4.5;
/// The same, for a burst of payloads that are short enough to stay in the cache.
const BREAK_EVEN_IN_BURSTS: f64 = 2.5;
/// In an exchange neither core is idle, so from this size even a slow kernel's one copy beats the pool's two.
const EXCHANGED_FROM: usize = 1 << 20;
const _: () = assert!(4 + share::DESCRIPTION <= Offer::MAX);
const LARGEST_PIECE: usize = 256 << 10;
/// So that a huge copy does not starve other lanes.
const PIECES_A_POLL: u32 = 16;
const MOST_PIECES: usize = 1 << 15;
/// Set in `helped` when a piece could not be copied.
const SPOILED: u32 = 1 << 31;
/// Added to the token in a spare offer.
const SPARE: u64 = 1 << 32;
/// No likelier than any other number, so that stray bytes in a ring cannot make its reader wait.
const COPYING: u32 = 0xc09e_71b5;

#[repr(C)]
struct Posting {
    /// The job's number, then the end and the start of its unclaimed pieces, 16 bits each. Zero
    /// between jobs.
    cursor: AtomicU64,
    offer: AtomicU32,
    /// Pieces that the helper has finished with.
    helped: AtomicU32,
    address: AtomicU64,
    len: AtomicU64,
}

#[repr(C)]
struct Presence {
    /// This side may be touching the other's memory. [`COPYING`] is in the upper half, above a count that
    /// tells each touch from the next.
    copying: AtomicU64,
    /// So may its GPU, at any time until this is cleared or the other side has asked it to settle.
    copying_on_gpu: AtomicU32,
    /// This side's memory must not be touched again.
    closed: AtomicU32,
    /// How often this side has revoked its offers. Each offer starts with the count of its time.
    revocations: AtomicU32,
    /// The number of the other side's last job that this side was at hand to help with.
    seen: AtomicU32,
    /// Counts this side's polls while it has made spare offers.
    polls: AtomicU32,
}

/// One side's shared words.
#[repr(C)]
pub(super) struct Board {
    posting: Apart<Posting>,
    presence: Apart<Presence>,
}

#[derive(Clone, Copy)]
pub(super) struct Boards<'a> {
    pub ours: &'a Board,
    pub theirs: &'a Board,
}

impl Boards<'_> {
    /// Runs `copy` unless the peer has closed, or has revoked an offer made at `revocations`.
    fn touch(self, count: u32, revocations: Option<u32>, copy: impl FnOnce() -> bool) -> bool {
        self.ours.presence.0.copying.store(u64::from(COPYING) << 32 | u64::from(count), SeqCst);
        let copied = self.is_valid(revocations) && copy();
        self.ours.presence.0.copying.store(0, Release);
        copied
    }

    pub fn is_valid(self, revocations: Option<u32>) -> bool {
        let theirs = &self.theirs.presence.0;
        theirs.closed.load(SeqCst) == 0
            && revocations.is_none_or(|count| count == theirs.revocations.load(SeqCst))
    }

    pub fn set_copying_on_gpu(self, is_copying: bool) {
        self.ours.presence.0.copying_on_gpu.store(if is_copying { COPYING } else { 0 }, SeqCst);
    }

    pub fn is_peer_copying_on_gpu(self) -> bool {
        self.theirs.presence.0.copying_on_gpu.load(SeqCst) == COPYING
    }

    /// What tells the peer's present touch from others, if it is in one.
    fn peer_touch(self) -> Option<u64> {
        Some(self.theirs.presence.0.copying.load(SeqCst)).filter(|it| (it >> 32) as u32 == COPYING)
    }
}

#[derive(Clone, Copy)]
struct Offered {
    lane: LaneId,
    memory: Segment,
    direction: Direction,
}

/// What an endpoint's lanes share.
pub(crate) struct Shared {
    cookie: Box<u64>,
    policy: Option<bool>,
    /// By token.
    offers: Vec<Option<Offered>>,
}

impl Shared {
    pub(super) fn new() -> io::Result<Self> {
        let parse = |value: &str| match value {
            "auto" => Some(None),
            "always" => Some(Some(true)),
            "never" => Some(Some(false)),
            _ => None,
        };
        let policy =
            settings::parsed("SELVEDGE_SHM_DIRECT", "auto, always or never", parse).flatten();
        if policy != Some(false) {
            selvedge_process::yama::allow_cross_process_copy();
        }
        let cookie = Box::new(u64::from_ne_bytes(selvedge_process::random()?));
        Ok(Self { cookie, policy, offers: Vec::new() })
    }

    pub(super) fn cookie(&self) -> Cookie {
        Cookie {
            address: (&raw const *self.cookie).expose_provenance() as u64,
            value: *self.cookie,
        }
    }

    pub(super) fn is_allowed(&self) -> bool {
        self.policy != Some(false)
    }

    pub(super) fn is_forced(&self) -> bool {
        self.policy == Some(true)
    }

    /// Whether direct copies are allowed here, and faster than the pool.
    pub(super) fn pays(&self) -> bool {
        self.is_quicker_than(BREAK_EVEN)
    }

    pub(super) fn pays_in_bursts(&self) -> bool {
        self.is_quicker_than(BREAK_EVEN_IN_BURSTS)
    }

    fn is_quicker_than(&self, break_even: f64) -> bool {
        static SLOWDOWN: PerProcess<Option<f64>> = PerProcess::new();
        self.policy.unwrap_or_else(|| {
            let slowdown = SLOWDOWN.get_or_init(|| {
                let slowdown = remote::slowdown();
                log::info!("cross-process copy takes {slowdown:.1?} times as long as memcpy");
                slowdown
            });
            slowdown.is_some_and(|slowdown| slowdown < break_even)
        })
    }
}

struct Job {
    token: u32,
    local: Segment,
    remote: u64,
    offer: u32,
    revocations: u32,
    direction: Direction,
    is_spare: bool,
}

/// How far the oldest job has got.
#[derive(Clone, Copy)]
struct Running {
    claimed: u32,
    failed: bool,
}

/// One lane's direct copies.
pub(super) struct Direct {
    process: Process,
    denied: bool,
    offers: usize,
    /// Some of those are, or were, spare.
    has_spares: bool,
    vigil: Vigil,
    has_granted: bool,
    jobs: VecDeque<Job>,
    running: Option<Running>,
    posted: u32,
    seen: u32,
    revocations: u32,
    touches: u32,
    /// The touch that the peer was in when memory was last asked back.
    awaited_touch: Option<u64>,
    /// How many pieces it had claimed of a job that has been cancelled. No other starts until they are over.
    awaited_help: u32,
    /// Present once either side has offered GPU memory.
    gpu: Option<Box<GpuCopies>>,
    /// Open offers of that, and whether it has copies of ours under way.
    gpu_offers: usize,
    pub is_driving_gpu: bool,
}

fn piece_len(len: usize) -> usize {
    let piece = len.div_ceil(2).min(LARGEST_PIECE).max(len.div_ceil(MOST_PIECES));
    piece.next_multiple_of(4096).max(4096)
}

fn piece_count(len: usize) -> u32 {
    len.div_ceil(piece_len(len)) as u32
}

/// The unclaimed pieces.
fn unclaimed(cursor: u64) -> Range<u32> {
    u32::from(cursor as u16)..u32::from((cursor >> 16) as u16)
}

impl Direct {
    pub fn new(pid: i32, cookie: Cookie) -> Self {
        let (process, jobs) = (Process::new(pid, cookie), VecDeque::new());
        Self {
            process,
            denied: false,
            offers: 0,
            has_spares: false,
            vigil: Vigil::default(),
            has_granted: false,
            jobs,
            running: None,
            posted: 0,
            seen: 0,
            revocations: 0,
            touches: 0,
            awaited_touch: None,
            awaited_help: 0,
            gpu: None,
            gpu_offers: 0,
            is_driving_gpu: false,
        }
    }

    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        self.offers > 0 || self.is_driving()
    }

    #[inline(always)]
    pub fn is_driving(&self) -> bool {
        !self.jobs.is_empty() | self.is_driving_gpu
    }

    /// See [`gpu::read_socket`].
    pub fn read_socket(&mut self, socket: &Descriptor) -> rustix::io::Result<usize> {
        gpu::read_socket(socket, &mut self.gpu)
    }

    pub fn offer(
        &mut self,
        (shared, socket): (&mut Shared, &Descriptor),
        (lane, token): (LaneId, u32),
        buffer: &Buffer,
        (direction, is_spare): (Direction, bool),
    ) -> Option<Offer> {
        let &[memory] = buffer.segments() else { return None };
        let mut content = [0; Offer::MAX];
        let mut join = |rest: &[u8]| {
            let revocations = self.revocations.to_le_bytes();
            Target::from(&mut content[..]).gather(&[revocations[..].into(), rest.into()])
        };
        let len = if memory.is_device() {
            (shared.is_allowed() && share::is_allowed(buffer)).then_some(())?;
            let gpu = self.gpu.get_or_insert_default();
            let description = gpu.offer(socket, (token, memory), direction)?;
            self.gpu_offers += 1;
            join(&description)
        } else {
            self.has_spares |= is_spare;
            let token = u64::from(token) | if is_spare { SPARE } else { 0 };
            join([token, memory.address as u64].map(u64::to_le_bytes).as_flattened())
        };
        if shared.offers.len() <= token as usize {
            shared.offers.resize(token as usize + 1, None);
        }
        shared.offers[token as usize] = Some(Offered { lane, memory, direction });
        self.offers += 1;
        Offer::new(&content[..len])
    }

    pub fn withdraw(&mut self, shared: &mut Shared, token: u32) {
        let Some(offered) = shared.offers.get_mut(token as usize).and_then(Option::take) else {
            return;
        };
        self.offers = self.offers.saturating_sub(1);
        self.has_spares &= self.offers > 0;
        if let Some(gpu) = self.gpu.as_mut().filter(|_| offered.memory.is_device()) {
            self.gpu_offers = self.gpu_offers.saturating_sub(1);
            gpu.withdraw(token);
        }
    }

    pub fn copy(
        &mut self,
        (shared, boards, socket): (&Shared, Boards<'_>, &Descriptor),
        token: u32,
        local: &Buffer,
        offer: &[u8],
        direction: Direction,
    ) -> bool {
        let Some((&revocations, offer)) = offer.split_first_chunk() else { return false };
        let revocations = u32::from_le_bytes(revocations);
        if offer.len() == share::DESCRIPTION {
            return shared.is_allowed()
                && self.copy_on_gpu(
                    (boards, socket),
                    (token, revocations),
                    (local, offer),
                    direction,
                );
        } else if local.has_device_memory() {
            return false;
        }
        let (&[local], Some(offer), Some(remote)) =
            (local.segments(), word(offer, 0), word(offer, 8))
        else {
            return false;
        };
        if self.denied || !shared.is_allowed() {
            return false;
        }
        if self.jobs.is_empty() {
            self.vigil.end();
        }
        self.jobs.push_back(Job {
            token,
            local,
            remote,
            offer: offer as u32,
            revocations,
            direction,
            is_spare: offer & SPARE != 0,
        });
        true
    }

    pub fn grant(&mut self, buffer: &Buffer) -> Option<Offer> {
        let address = buffer.as_source()?.as_ptr().expose_provenance() as u64;
        self.has_granted = true;
        Offer::new([self.revocations.into(), address].map(u64::to_le_bytes).as_flattened())
    }

    pub fn read_granted(
        &mut self,
        boards: Boards<'_>,
        grant: &[u8],
        offset: u64,
        target: Target<'_>,
    ) -> bool {
        let (Some(revocations), Some(remote)) = (word(grant, 0), word(grant, 8)) else {
            return false;
        };
        let local = Segment { address: target.as_ptr().expose_provenance(), len: target.len() };
        let ends = (local, remote.wrapping_add(offset), Some(revocations as u32));
        !self.denied && self.copy_range(boards, ends, Direction::Pull)
    }

    #[cold]
    fn copy_on_gpu(
        &mut self,
        (boards, socket): (Boards<'_>, &Descriptor),
        ids: (u32, u32),
        (local, offer): (&Buffer, &[u8]),
        direction: Direction,
    ) -> bool {
        // The invitation was sent before the offer.
        while !self.gpu.as_ref().is_some_and(|gpu| gpu.is_invited())
            && matches!(self.read_socket(socket), Ok(1..))
        {}
        let (&[local], Some(gpu)) = (local.segments(), &mut self.gpu) else { return false };
        let is_started = gpu.copy((boards, self.process.is_ours()), ids, (local, offer), direction);
        self.is_driving_gpu |= is_started;
        is_started
    }

    /// Copies some pieces of a job, as far as [`Boards::touch`] allows.
    fn copy_pieces(
        &mut self,
        boards: Boards<'_>,
        (local, remote, revocations): (Segment, u64, Option<u32>),
        pieces: Range<u32>,
        direction: Direction,
    ) -> bool {
        let offset = (piece_len(local.len) * pieces.start as usize).min(local.len);
        let len = (piece_len(local.len) * pieces.len()).min(local.len - offset);
        let piece = Segment { address: local.address + offset, len };
        self.copy_range(boards, (piece, remote.wrapping_add(offset as u64), revocations), direction)
    }

    fn copy_range(
        &mut self,
        boards: Boards<'_>,
        (piece, remote, revocations): (Segment, u64, Option<u32>),
        direction: Direction,
    ) -> bool {
        self.touches = self.touches.wrapping_add(1);
        boards.touch(self.touches, revocations, || {
            // SAFETY: the piece lies in a buffer that the engine lent for a copy in this direction.
            let Err(error) = (unsafe { self.process.copy(piece, remote, direction) }) else {
                return true;
            };
            // Memory that the kernel cannot pin, such as a device's, is no sign that other buffers fail.
            if error.raw_os_error() != Some(libc::EFAULT) {
                log::info!("cross-process copy is denied ({error}); using shared buffers");
                self.denied = true;
            }
            false
        })
    }

    /// Declines the spare offers that come next if their sender is polling. It says whether the oldest job can
    /// start. `cells` counts those that have been read.
    fn weigh_spares(&mut self, boards: Boards<'_>, cells: u32, events: &mut Events) -> bool {
        let suits_pool =
            |job: &Job| job.is_spare && (self.offers == 0 || job.local.len < EXCHANGED_FROM);
        if self.running.is_some() || !self.jobs.front().is_some_and(suits_pool) {
            return true;
        }
        let polls = boards.theirs.presence.0.polls.load(Relaxed);
        let sender = self.vigil.look(polls, cells, rough_nanos());
        while sender == Sender::Polling
            && let Some(&Job { token, is_spare: true, .. }) = self.jobs.front()
        {
            self.jobs.pop_front();
            events.push_back(Event::Copied(token, Outcome::Declined));
        }
        sender == Sender::Away
    }

    /// Works on the oldest job, and reports it once every piece is in place.
    pub fn drive(&mut self, boards: Boards<'_>, cells: u32, events: &mut Events) {
        if let Some(gpu) = &mut self.gpu {
            gpu.drive(boards, events);
            self.is_driving_gpu = gpu.is_driving();
            if self.gpu_offers > 0 {
                gpu.help();
            }
        }
        if !self.weigh_spares(boards, cells, events) || self.is_still_helped(boards) {
            return;
        }
        let Some(&Job { token, local, remote, offer, revocations, direction, .. }) =
            self.jobs.front()
        else {
            return;
        };
        let ends = (local, remote, Some(revocations));
        let (posting, pieces) = (&boards.ours.posting.0, piece_count(local.len));
        let mut running = self.running.unwrap_or_else(|| {
            self.posted = self.posted.wrapping_add(1);
            posting.offer.store(offer, Relaxed);
            posting.helped.store(0, Relaxed);
            posting.address.store(local.address as u64, Relaxed);
            posting.len.store(local.len as u64, Relaxed);
            // The first piece is ours from the start. So are the next few if no help is likely, which saves
            // system calls: the peer was not there for the last job, or has copies of its own to make.
            let was_there =
                boards.theirs.presence.0.seen.load(Relaxed) == self.posted.wrapping_sub(1);
            let is_alone = !was_there || self.offers > 0;
            let claimed = if is_alone { pieces.min(PIECES_A_POLL) } else { 1 };
            let cursor =
                u64::from(self.posted) << 32 | u64::from(pieces) << 16 | u64::from(claimed);
            posting.cursor.store(cursor, Release);
            Running { claimed, failed: !self.copy_pieces(boards, ends, 0..claimed, direction) }
        });
        let claim = |cursor| (!unclaimed(cursor).is_empty()).then(|| cursor + 1);
        for _ in 0..PIECES_A_POLL {
            if running.claimed == pieces
                || posting.cursor.fetch_update(AcqRel, Acquire, claim).is_err()
            {
                break;
            }
            running.failed = running.failed
                || !self.copy_pieces(boards, ends, running.claimed..running.claimed + 1, direction);
            running.claimed += 1;
        }
        self.running = Some(running);
        let helped = posting.helped.load(Acquire);
        if running.claimed + (helped & !SPOILED) >= pieces {
            let mut failed = running.failed;
            if helped & SPOILED != 0 {
                failed =
                    failed || !self.copy_pieces(boards, ends, running.claimed..pieces, direction);
            }
            posting.cursor.store(0, Relaxed);
            self.running = None;
            self.jobs.pop_front();
            self.vigil.review(boards.theirs.presence.0.polls.load(Relaxed));
            let outcome = if failed { Outcome::Declined } else { Outcome::Done };
            events.push_back(Event::Copied(token, outcome));
        }
    }

    /// Copies pieces of the peer's job, if it is for one of our offers.
    pub fn help(&mut self, shared: &Shared, lane: LaneId, boards: Boards<'_>) {
        let (posting, polls) = (&boards.theirs.posting.0, &boards.ours.presence.0.polls);
        if self.has_spares {
            polls.store(polls.load(Relaxed).wrapping_add(1), Relaxed);
        }
        for _ in 0..PIECES_A_POLL {
            let cursor = posting.cursor.load(Acquire);
            let job = (cursor >> 32) as u32;
            if self.offers > 0 && job != 0 && std::mem::replace(&mut self.seen, job) != job {
                boards.ours.presence.0.seen.store(self.seen, Relaxed);
            }
            if self.offers == 0 || self.denied || unclaimed(cursor).is_empty() {
                return;
            }
            let (remote, len) = (posting.address.load(Relaxed), posting.len.load(Relaxed) as usize);
            let Some(&Some(offered)) = shared.offers.get(posting.offer.load(Relaxed) as usize)
            else {
                return;
            };
            if offered.lane != lane || offered.memory.is_device() || len > offered.memory.len {
                return;
            }
            if posting.cursor.compare_exchange(cursor, cursor - (1 << 16), AcqRel, Relaxed).is_ok()
            {
                let direction = match offered.direction {
                    Direction::Pull => Direction::Push,
                    Direction::Push => Direction::Pull,
                };
                let (local, index) = (Segment { len, ..offered.memory }, unclaimed(cursor).end - 1);
                if !self.copy_pieces(boards, (local, remote, None), index..index + 1, direction) {
                    posting.helped.fetch_or(SPOILED, Relaxed);
                }
                posting.helped.fetch_add(1, Release);
            }
        }
    }

    /// Drops a job.
    pub fn cancel(&mut self, boards: Boards<'_>, token: u32) {
        self.gpu.iter_mut().for_each(|gpu| gpu.cancel(token));
        let Some(position) = self.jobs.iter().position(|job| job.token == token) else { return };
        if position == 0 && self.running.take().is_some() {
            let cursor = boards.ours.posting.0.cursor.swap(u64::from(self.posted) << 32, AcqRel);
            self.awaited_help =
                piece_count(self.jobs[0].local.len).saturating_sub(unclaimed(cursor).end);
        }
        self.jobs.remove(position);
    }

    fn is_still_helped(&mut self, boards: Boards<'_>) -> bool {
        let helped = || boards.ours.posting.0.helped.load(Acquire) & !SPOILED;
        if self.awaited_help > 0 && helped() >= self.awaited_help {
            self.awaited_help = 0;
        }
        self.awaited_help > 0
    }

    /// Makes void the offers so far. The peer's copies of them are declined.
    pub fn revoke(&mut self, boards: Boards<'_>) {
        self.revocations = self.revocations.wrapping_add(1);
        boards.ours.presence.0.revocations.store(self.revocations, SeqCst);
        self.gpu.iter_mut().for_each(|gpu| gpu.revoke(boards));
        self.awaited_touch = boards.peer_touch();
    }

    /// Asks back all our memory.
    pub fn close(&mut self, shared: &mut Shared, lane: LaneId, boards: Boards<'_>) {
        boards.ours.presence.0.closed.store(1, SeqCst);
        self.gpu.iter_mut().for_each(|gpu| gpu.close(boards));
        // A helper that has yet to begin its touch will find us closed.
        let was_helped = std::mem::take(&mut self.awaited_help) > 0;
        if self.is_busy() || self.has_granted || was_helped {
            self.awaited_touch = boards.peer_touch();
            for offer in &mut shared.offers {
                offer.take_if(|offer| offer.lane == lane);
            }
        }
    }

    /// See [`crate::OneSided::has_let_go`].
    pub fn has_let_go(&mut self, boards: Boards<'_>, is_peer_alive: impl Fn() -> bool) -> bool {
        self.awaited_touch.take_if(|touch| boards.peer_touch() != Some(*touch));
        let is_touched = self.awaited_touch.is_some() || self.is_still_helped(boards);
        !(is_touched && is_peer_alive())
            && self.gpu.as_mut().is_none_or(|gpu| gpu.has_let_go(boards, is_peer_alive))
    }
}
