//! Accesses that an adapter carries out by itself, and their place in a peer's stream of frames.
//!
//! They go on the frames' own connection, so neither overtakes the other on the way. But a frame takes effect
//! only once the peer has read it, so none is posted while a framed read, write or atomic is unanswered. Where a
//! lane needs grants they go their own way, and a write that is to be ordered is a barrier.
//!
//! When the connection breaks, each that had not completed either goes again as a frame, in its old place, or
//! is known to have taken effect, or fails. None that changes memory is ever done twice.

use std::collections::VecDeque;

use selvedge_memory::Run;
use selvedge_protocol::frame::{Header, Span};
use selvedge_transport::{Access, Aftermath, Lanes, Mark, Posting};

use super::journal::has_reached;
use super::{OutboundFrame, Peer, PeerId, Peers};

/// Stands among the frames for an access whose fate has yet to be acted on.
const PLACEHOLDER: u8 = 0;
/// The most that are in flight to one peer.
const MOST: usize = 16;

/// Whether an access that a broken connection cut short had taken effect.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    Done,
    NotDone,
    Unknown,
}

/// An access that brings no more than a word, kept without a request for as long as all goes well.
#[derive(Clone, Copy)]
pub(crate) struct Brief {
    pub sender: u32,
    pub context: usize,
    pub asked: u64,
    /// The flags of its completion.
    pub kind: u64,
    /// What its frame would have.
    pub detail: u64,
    pub span: Span,
    pub word: u64,
    pub result: Run,
}

/// Who knows what an access is.
#[derive(Clone, Copy)]
pub(crate) enum Owner {
    Request(u32),
    Itself(Brief),
}

#[derive(Clone, Copy)]
struct Posted {
    owner: Owner,
    /// How many frames went before it.
    frames: u32,
    end: Mark,
}

#[derive(Default)]
pub(super) struct Direct {
    /// Its lane takes accesses.
    is_possible: bool,
    /// Those that have not completed, each at its number.
    ring: Option<Box<[Posted; MOST]>>,
    /// How many have been posted on this connection, and how many of those have completed.
    posted: u32,
    completed: u32,
    /// That connection has ended, and the peer has yet to resume.
    is_in_doubt: bool,
    /// See [`Aftermath`].
    is_refused: bool,
    received: Mark,
    /// One for each placeholder, the last first.
    fates: Vec<(u32, Fate)>,
}

impl Direct {
    #[inline(always)]
    fn len(&self) -> u32 {
        self.posted.wrapping_sub(self.completed)
    }

    /// The place of the one that is `index` behind the oldest.
    #[inline(always)]
    fn get(&mut self, index: u32) -> &mut Posted {
        let ring = self.ring.get_or_insert_with(empty_ring);
        &mut ring[self.completed.wrapping_add(index) as usize % MOST]
    }
}

#[cold]
fn empty_ring() -> Box<[Posted; MOST]> {
    Box::new([Posted { owner: Owner::Request(0), frames: 0, end: 0 }; MOST])
}

impl Peer {
    #[inline(always)]
    pub fn is_one_sided(&self) -> bool {
        self.direct.is_possible
    }

    pub fn has_accesses(&self) -> bool {
        self.direct.len() > 0
    }

    /// Takes off the oldest access, if it is among the first `count` of its connection.
    #[inline(always)]
    pub fn next_accessed(&mut self, count: u32) -> Option<&Owner> {
        let direct = &mut self.direct;
        if has_reached(direct.completed, count) || direct.len() == 0 {
            return None;
        }
        let (ring, number) = (direct.ring.as_ref()?, direct.completed);
        direct.completed = number.wrapping_add(1);
        let owner = &ring[number as usize % MOST].owner;
        // A request accounts for its own end.
        self.order.unanswered -= u32::from(matches!(owner, Owner::Itself(_)));
        Some(owner)
    }

    /// Has `file` make a request of each access that has none.
    pub fn file_accesses(&mut self, mut file: impl FnMut(&Brief) -> u32) {
        for index in 0..self.direct.len() {
            let owner = &mut self.direct.get(index).owner;
            if let Owner::Itself(brief) = owner {
                *owner = Owner::Request(file(brief));
            }
        }
    }

    /// The `data` of our `RESUME`.
    pub(super) fn resume_data(&self) -> u64 {
        let lane = self.journal.as_ref().map_or(0, |journal| journal.lane);
        u64::from(self.direct.received) << 32 | u64::from(lane)
    }

    /// Works out the fates of the accesses, which have been filed, from the peer's `resume`, and holds their places among the `frames` that
    /// are to go again. Those follow frame number `from`. `last_lane` is its number for the lane that broke.
    pub(super) fn place_accesses(
        &mut self,
        (resume, last_lane): (&Header, u32),
        from: u32,
        frames: &mut VecDeque<OutboundFrame>,
    ) {
        let direct = &mut self.direct;
        // After a second break, its mark is of another connection than the one that they went by.
        let is_ours = resume.data as u32 == last_lane.wrapping_add(1);
        let received = Some((resume.data >> 32) as Mark).filter(|&mark| is_ours && mark != 0);
        let is_refused = std::mem::take(&mut direct.is_refused);
        // The rest of a frame that was cut must come first.
        let first = usize::from(resume.tag > 0);
        for index in (0..direct.len()).rev() {
            let Posted { owner: Owner::Request(token), frames: before, end } = *direct.get(index)
            else {
                continue;
            };
            let fate = match received {
                _ if end == 0 => Fate::Unknown,
                _ if !has_reached(before, resume.id) => Fate::Done,
                _ if is_refused => Fate::NotDone,
                Some(mark) if has_reached(mark, end) => Fate::Done,
                Some(_) => Fate::NotDone,
                None => Fate::Unknown,
            };
            let place = (before.wrapping_sub(from) as i32).max(0) as usize;
            frames.insert(place.max(first).min(frames.len()), OutboundFrame::default());
            direct.fates.push((token, fate));
        }
        (direct.posted, direct.completed, direct.is_in_doubt) = (0, 0, false);
    }

    /// The next access whose fate has been worked out. [`Peer::fill_place`] must follow.
    pub fn next_fate(&mut self) -> Option<(u32, Fate)> {
        self.direct.fates.pop()
    }

    /// Puts a frame where that access was, or nothing.
    pub fn fill_place(&mut self, frame: Option<OutboundFrame>) {
        let place = self.frames.iter().position(|it| it.header.kind == PLACEHOLDER);
        match (place, frame) {
            (Some(place), Some(frame)) => self.frames[place] = frame,
            (Some(place), None) => _ = self.frames.remove(place),
            (None, _) => {}
        }
    }
}

impl<T: Lanes> Peers<T> {
    /// A lane has come up. One that cannot resume takes no access, since a wrong key would end it.
    pub fn review_one_sided(&mut self, id: PeerId) {
        let Some((peer, network)) = self.split(id) else { return };
        let can_resume = peer.journal.as_ref().is_some_and(|journal| journal.keeps);
        peer.direct.is_possible = can_resume && network.is_one_sided(id, None);
    }

    /// Posts an access whose turn it is, and accounts for it.
    #[inline(always)]
    pub fn post_access(
        &mut self,
        id: PeerId,
        (access, len, asked): (&Access<'_>, usize, u64),
        owner: impl FnOnce() -> Owner,
    ) -> Posting {
        let Some((peer, network)) = self.split(id) else { return Posting::Declined };
        let Peer { journal: Some(journal), order, direct, .. } = peer else {
            return Posting::Declined;
        };
        // The peer can keep answers waiting for ever, so those are not waited for.
        if !peer.frames.is_empty() {
            return Posting::Declined;
        }
        if order.unanswered > direct.len() {
            // A long one gains by waiting, and lets those behind it be accesses again.
            let waits =
                len >= peer.limits.direct_from && network.is_one_sided(id, Some(access.key));
            return if waits { Posting::Busy } else { Posting::Declined };
        }
        // Until it has given credit the peer may not have the lane up, and could not tell what had arrived.
        if !peer.send_credit.is_open
            || order.is_fenced(asked)
            || order.barriers > 0
            || order.unanswered as usize >= MOST
        {
            return Posting::Busy;
        }
        let posting = network.access(id, access);
        if let Posting::Posted(end) = posting {
            order.unanswered += 1;
            *direct.get(direct.len()) = Posted { owner: owner(), frames: journal.sent, end };
            direct.posted = direct.posted.wrapping_add(1);
        }
        posting
    }

    /// Takes in how a peer's connection has ended, and says how many accesses had completed on it.
    pub fn end_accesses(&mut self, id: PeerId) -> Option<u32> {
        let aftermath = self.network.aftermath(id);
        let direct = &mut self.table.get_mut(id as usize)?.direct;
        let Aftermath { is_refused, received, .. } = aftermath.unwrap_or_default();
        (direct.is_refused, direct.received) = (direct.is_refused | is_refused, received);
        // Those that are in doubt from an earlier break are not this connection's.
        let is_first = !std::mem::replace(&mut direct.is_in_doubt, true);
        aftermath.map(|it| it.completed).filter(|_| is_first)
    }
}
