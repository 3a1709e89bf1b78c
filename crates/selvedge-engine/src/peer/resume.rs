//! Carrying on a peer's stream from the very byte at which its lane broke.

use std::collections::VecDeque;

use selvedge_protocol::frame::{Header, flag, kind};
use selvedge_transport::{Fault, Lanes};

use super::frame::{Lender, original_kind};
use super::journal::{Leaving, has_reached};
use super::state::Phase;
use super::{Body, OnSent, OutboundFrame, Peer, PeerId, Peers};
use crate::Error;
use crate::error::check;

/// A peer is given up after this many breaks with nothing acknowledged in between.
const MOST_BREAKS: u8 = 64;

impl Peer {
    pub fn can_resume(&self) -> bool {
        let journal = self.journal.as_ref();
        self.phase != Phase::Doomed && journal.is_some_and(|it| it.keeps && it.breaks < MOST_BREAKS)
    }

    /// What goes before an offer of ours, so that it is void on any later lane.
    pub fn offer_prefix(&self) -> Option<[u8; 4]> {
        Some(self.journal.as_ref()?.lane.to_le_bytes())
    }

    /// What its transport needs of an offer that it made, unless that is void.
    pub fn strip_offer<'a>(&self, offer: &'a [u8]) -> Option<&'a [u8]> {
        let Some(journal) = &self.journal else { return Some(offer) };
        offer.strip_prefix(&journal.peer_lane.to_le_bytes()).filter(|_| self.phase == Phase::Open)
    }
}

impl<T: Lanes> Peers<T> {
    /// Has a peer wait for a new lane, unless it is gone. It returns what a request must be told whose
    /// frame had been begun: that is in the journal whole, and goes on from there.
    pub fn suspend(&mut self, id: PeerId, fault: Fault) -> Option<OnSent> {
        self.network.redial(id, fault).then_some(())?;
        self.forget_lane(id);
        self.backlog.retain(|&other| other != id);
        let peer = &mut self.table[id as usize];
        let journal = peer.journal.as_mut()?;
        if std::mem::replace(&mut peer.phase, Phase::Broken) == Phase::Open {
            self.suspended.push(id);
        }
        (peer.is_clear, peer.is_reading, peer.in_backlog) = (false, false, false);
        (journal.breaks, journal.lane) = (journal.breaks + 1, journal.lane.wrapping_add(1));
        let is_begun = peer.frames.front().is_some_and(|first| first.taken.is_some());
        let begun = is_begun.then(|| peer.frames.pop_front()).flatten();
        Some(begun.map_or(OnSent::Nothing, |begun| self.pass_frame(id, begun)))
    }

    /// Reads what opens a new lane. Once the stream goes on, this gives the frame that let it: `RESUME`,
    /// or `REST` if one had been cut.
    #[cold]
    pub fn resume_reading(&mut self, id: PeerId) -> Result<Option<Header>, Fault> {
        while self[id].has_lane()
            && let Some(mut header) = self.network.header(id)
        {
            let (is_open, missing) = (self[id].phase == Phase::Open, self[id].missing.unwrap_or(0));
            match (self.take_unnumbered(id, &mut header)?, header.kind) {
                (true, _) if is_open => continue,
                (_, kind::RESUME) if !is_open && header.len == 0 => self.replay(id, &header)?,
                (_, kind::REST) if is_open && header.len == missing => self[id].note_frames(1),
                _ => return Err(Fault::ProtocolViolation),
            }
            if header.len == missing {
                self[id].is_reading = true;
                return Ok(Some(header));
            }
        }
        Ok(None)
    }

    /// Puts what the peer lacks in front of its queued frames.
    fn replay(&mut self, id: PeerId, resume: &Header) -> Result<(), Fault> {
        // Ours must go first. A new lane that has no room for it is as good as broken.
        self.send_acknowledgements(id);
        (self[id].phase == Phase::Resuming).then_some(()).ok_or(Fault::Reset)?;
        let (journal, begun, missing) = (self.journal(id)?, resume.id, resume.tag as usize);
        // After an earlier break, the cut frame may have been replaced by a `REST` that never came.
        let has_rest = missing > 0 && journal.acknowledged() == begun;
        let from = begun.wrapping_sub(u32::from(missing > 0 && !has_rest));
        check(has_reached(from, journal.acknowledged()) && has_reached(journal.sent, begun))?;
        self.acknowledge(id, from)?;

        let peer = &mut self.table[id as usize];
        let journal = peer.journal.as_mut().ok_or(Fault::ProtocolViolation)?;
        let arrived = journal.leaving.iter().take_while(|it| has_reached(from, it.end)).count();
        let mut lost = journal.leaving.split_off(arrived).into_iter().peekable();
        let (mut frames, mut void) = (journal.rewind(begun, &mut self.pool), Vec::new());
        if frames.is_empty() {
            journal.breaks = 0;
        }
        let last_lane = std::mem::replace(&mut journal.peer_lane, resume.data as u32);
        peer.phase = Phase::Open;
        for (index, frame) in (1..).zip(&mut frames) {
            let leaving = lost.next_if(|it| it.end == from.wrapping_add(index));
            frame.on_sent = match (leaving, &frame.body.lender) {
                (_, lender) if original_kind(&frame.header) == kind::REPLY => {
                    if matches!(lender, Lender::Region(lease) if lease.strong_count() == 0) {
                        frame.body = Body::default();
                        void.push(frame.header.id);
                    }
                    peer.serving += u32::from(frame.header.has(flag::LAST));
                    OnSent::Read { last: frame.header.has(flag::LAST) }
                }
                (Some(Leaving { token, .. }), _) => {
                    journal.repay(token);
                    OnSent::Relaunched(token)
                }
                (None, &Lender::Request(token)) => OnSent::Resent(token),
                (None, _) => OnSent::Nothing,
            };
        }
        peer.place_accesses((resume, last_lane), from, &mut frames);
        self.suspended.retain(|&other| other != id);
        self.note_backlog(id);
        self.note_unsettled(id);
        frames.append(&mut self[id].frames);
        self[id].frames = frames;
        if missing > 0 {
            self.cut_first_frame(id, missing)?;
        }
        let mut void = void.into_iter();
        void.try_for_each(|read| self.break_off_read(id, read)).map_err(Error::into_fault)
    }

    /// Leaves only the last `missing` bytes of a peer's first queued frame.
    fn cut_first_frame(&mut self, id: PeerId, missing: usize) -> Result<(), Fault> {
        let frames: &mut VecDeque<_> = &mut self.table[id as usize].frames;
        let first = frames.front_mut().filter(|first| missing <= first.header.len as usize);
        let first = first.ok_or(Fault::ProtocolViolation)?;
        let passed = first.header.len as usize - missing;
        let lead = if first.body.len < first.body_len() {
            // Its region has closed. The read fails, but the peer is waiting for this many bytes.
            first.header.flags &= !flag::LAST;
            self.pool.zeroes(missing)
        } else {
            self.pool.copy_of(first.lead.get(passed..).unwrap_or_default().into())
        };
        let from = passed.saturating_sub(first.lead.len());
        let body = first.body.slice(from, first.body_len() - from);
        let header =
            Header { kind: kind::REST, data: original_kind(&first.header).into(), ..first.header };
        *first = OutboundFrame::new(header, lead.map_err(Error::into_fault)?, body, first.on_sent);
        Ok(())
    }
}
