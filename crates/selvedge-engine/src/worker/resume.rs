//! Carrying on a link from the very byte at which its connection broke.

use std::collections::VecDeque;
use std::sync::Arc;

use selvedge_memory::Buffer;
use selvedge_protocol::frame::{Header, flag, kind};
use selvedge_transport::{Fault, LaneId, Lanes};

use super::Worker;
use super::inbound::Cursor;
use super::inbound_transfer::{self, TransferKey};
use super::journal::{Frame, Leaving, Lender, Phase, has_reached};
use super::outbound_frame::{OnSent, OutboundFrame, original_kind};
use super::request::{RequestKey, Stage};

/// A link is given up after this many breaks with nothing acknowledged in between.
const MOST_BREAKS: u8 = 64;

impl<T: Lanes> Worker<T> {
    /// Has a link wait for a new connection, or returns false if it can have none.
    pub(super) fn suspend(&mut self, id: LaneId, fault: Fault) -> bool {
        let link = &self.links[id as usize];
        let can_resume =
            link.journal.as_ref().is_some_and(|it| it.keeps && it.breaks < MOST_BREAKS);
        if !can_resume || link.is_doomed {
            return false;
        }
        let offers = self.requests.find(RequestKey::Link(id), usize::MAX);
        for token in offers {
            if std::mem::take(&mut self.requests[token as usize].offered) {
                self.transport.withdraw(id, token);
            }
        }
        if !self.transport.redial(id, fault) {
            return false;
        }
        self.drop_events(id);
        let link = &mut self.links[id as usize];
        let Some(journal) = &mut link.journal else { return false };
        if journal.phase == Phase::Open {
            self.suspended.push(id);
        }
        (link.up, link.clear, journal.phase) = (false, false, Phase::Broken);
        (journal.breaks, journal.connection) =
            (journal.breaks + 1, journal.connection.wrapping_add(1));
        match std::mem::replace(&mut link.cursor, Cursor::Resuming) {
            Cursor::Between | Cursor::Resuming => {}
            cursor => journal.cut = Some(cursor),
        }
        // A frame that was begun is in the journal whole, and goes on from there.
        if link.frames.front().is_some_and(|first| first.taken.is_some())
            && let Some(begun) = link.frames.pop_front()
        {
            self.pass_frame(id, begun);
        }
        self.backlog.retain(|&other| other != id);
        self.links[id as usize].in_backlog = false;
        for token in self.transfers.find(TransferKey::Link(id), usize::MAX) {
            if self
                .transfers
                .get(token as usize)
                .is_some_and(|it| matches!(it.stage, inbound_transfer::Stage::Copying))
            {
                self.fall_back(token);
            }
        }
        true
    }

    /// Reads what opens a new connection, and says whether the link is then between frames.
    #[cold]
    pub(super) fn on_resume(&mut self, id: LaneId) -> Result<bool, Fault> {
        self.links[id as usize].cursor = Cursor::Resuming;
        while let Some(mut header) = self.transport.header(id) {
            let phase =
                self.links[id as usize].journal.as_ref().ok_or(Fault::ProtocolViolation)?.phase;
            if header.kind & kind::ASKING != 0 {
                header.kind &= !kind::ASKING;
                self.on_ask(id)?;
            }
            match (header.kind, phase, header.len) {
                (kind::RESUME, Phase::Greeting | Phase::Resuming, 0) => self.replay(id, &header)?,
                (kind::ACK, Phase::Open, 0) => self.acknowledge(id, header.id)?,
                (kind::ASK, Phase::Open, 0) => self.on_ask(id)?,
                (kind::REST, Phase::Open, _) => {}
                _ => return Err(Fault::ProtocolViolation),
            }
            let link = &mut self.links[id as usize];
            let cut = &mut link.journal.as_mut().ok_or(Fault::ProtocolViolation)?.cut;
            let missing = cut.as_ref().map_or(0, Cursor::missing);
            if header.kind == kind::REST {
                (header.len as usize == missing).then_some(()).ok_or(Fault::ProtocolViolation)?;
                link.heard = link.heard.wrapping_add(1);
                if let Some(Cursor::Reply { last, .. }) = cut {
                    *last &= header.has(flag::LAST);
                }
            } else if missing > 0 {
                continue;
            }
            link.cursor = cut.take().unwrap_or(Cursor::Between);
            return self.resume(id);
        }
        Ok(false)
    }

    /// Puts what the peer lacks in front of a link's queued frames.
    fn replay(&mut self, id: LaneId, resume: &Header) -> Result<(), Fault> {
        // Ours must go first. A new connection that has no room for it is as good as broken.
        self.send_acknowledgements(id);
        let (begun, missing) = (resume.id, resume.tag as usize);
        let link = &mut self.links[id as usize];
        let journal = link.journal.as_mut().ok_or(Fault::ProtocolViolation)?;
        (journal.phase == Phase::Resuming).then_some(()).ok_or(Fault::Reset)?;
        // After an earlier break, the cut frame may have been replaced by a `REST` that never came.
        let has_rest = missing > 0 && journal.acknowledged() == begun;
        let from = begun.wrapping_sub(u32::from(missing > 0 && !has_rest));
        (has_reached(from, journal.acknowledged()) && has_reached(journal.sent, begun))
            .then_some(())
            .ok_or(Fault::ProtocolViolation)?;
        self.acknowledge(id, from)?;

        let journal = self.links[id as usize].journal.as_mut().ok_or(Fault::ProtocolViolation)?;
        let arrived = journal.leaving.iter().take_while(|it| has_reached(from, it.end)).count();
        let mut lost = journal.leaving.split_off(arrived);
        let kept = journal.rewind(begun, &mut self.buffer_pool);
        if kept.is_empty() {
            journal.breaks = 0;
        }
        (journal.phase, journal.peer_connection) = (Phase::Open, resume.data as u32);
        let (mut frames, mut void) = (VecDeque::new(), Vec::new());
        for (index, frame) in kept.into_iter().enumerate() {
            let end = from.wrapping_add(index as u32 + 1);
            let leaving =
                lost.front().is_some_and(|it| it.end == end).then(|| lost.pop_front()).flatten();
            frames.push_back(self.requeue(id, frame, leaving, &mut void));
        }
        self.suspended.retain(|&other| other != id);
        self.note_backlog(id);
        self.note_leaving(id);
        let link = &mut self.links[id as usize];
        frames.append(&mut link.frames);
        link.frames = frames;
        if missing > 0 {
            let first =
                link.frames.front_mut().filter(|first| missing <= first.header.len as usize);
            let first = first.ok_or(Fault::ProtocolViolation)?;
            let passed = first.header.len as usize - missing;
            let lead = match first.lead.get(passed..).unwrap_or_default() {
                // Its region has closed. The read fails, but the peer is waiting for this many bytes.
                _ if first.lead.len() + first.body.len() < first.header.len as usize => {
                    first.header.flags &= !flag::LAST;
                    self.buffer_pool.take(missing).map(|mut zeroes| {
                        zeroes.fill(0);
                        zeroes
                    })
                }
                rest => self.buffer_pool.copy_of(rest.into()),
            };
            let body =
                first.frame_body().slice(passed.saturating_sub(first.lead.len()), usize::MAX);
            let header = Header {
                kind: kind::REST,
                data: original_kind(&first.header).into(),
                ..first.header
            };
            *first = OutboundFrame::new(header, lead.map_err(Self::shortage)?, body, first.on_sent);
        }
        void.into_iter().try_for_each(|read| self.break_off_read(id, read)).map_err(Self::shortage)
    }

    /// Makes a lost frame ready to queue again. A read whose region has closed is added to `void`.
    fn requeue(
        &mut self,
        id: LaneId,
        frame: Frame,
        leaving: Option<Leaving>,
        void: &mut Vec<u32>,
    ) -> OutboundFrame {
        let header = frame.header;
        if original_kind(&header) == kind::REPLY {
            let (last, counts) = (header.has(flag::LAST), false);
            self.links[id as usize].serving += u32::from(last);
            let Lender::Region(key, region) = &frame.lender else {
                return frame.into_outbound_frame(OnSent::Read { key: None, last, counts });
            };
            let is_open =
                self.regions.get(key).is_some_and(|open| Arc::as_ptr(open) == region.as_ptr());
            let on_sent = OnSent::Read { key: is_open.then_some(*key), last, counts };
            let mut frame = frame.into_outbound_frame(on_sent);
            if !is_open {
                frame.body = Buffer::default();
                void.push(header.id);
            }
            return frame;
        }
        let on_sent = match (leaving, &frame.lender) {
            (Some(Leaving { token, .. }), _) => {
                let request = &mut self.requests[token as usize];
                (request.stage, request.loans) = (Stage::Sending, 0);
                OnSent::Relaunched(token)
            }
            (None, &Lender::Request(token)) => OnSent::Resent(token),
            (None, _) => OnSent::Nothing,
        };
        frame.into_outbound_frame(on_sent)
    }
}
