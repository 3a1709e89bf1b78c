//! A peer's place in its stream of frames, the frames that concern only that, and the credit that paces it.

use selvedge_protocol::credit::Pressure;
use selvedge_protocol::frame::{Header, flag, kind};
use selvedge_transport::{Fault, LaneLimits, Lanes};

use super::{MOST_UNANSWERED, Peer, PeerId, Peers};
use crate::error::check;

/// A peer that leaves this many answers unread gets no more credit until it reads them.
const MOST_FRAMES: usize = 8192;

impl Peer {
    #[inline(always)]
    pub fn is_between_frames(&self) -> bool {
        self.is_reading && self.missing.is_none()
    }

    #[inline(always)]
    pub fn is_reading(&self) -> bool {
        self.is_reading
    }

    /// Notes that the reading of a frame has stopped with `missing` bytes to come, or with `None` that it
    /// goes on.
    #[inline]
    pub fn set_missing(&mut self, missing: Option<usize>) {
        self.missing = missing.map(|missing| missing as u32);
    }

    /// How many of its frames have been read whole.
    pub fn frames_read(&self) -> u32 {
        self.heard.wrapping_sub(u32::from(self.missing.is_some()))
    }

    /// Counts frames that have been read in place.
    #[inline(always)]
    pub fn note_frames(&mut self, count: u32) {
        self.heard = self.heard.wrapping_add(count);
    }

    /// The same for messages.
    #[inline(always)]
    pub fn note_messages(&mut self, count: u32) {
        self.note_frames(count);
        self.counts.received += u64::from(count);
    }

    /// Counts messages that have gone straight into receives, and says whether credit is due. `bytes`
    /// leaves out those that need no byte credit.
    #[inline(always)]
    pub fn note_matched(&mut self, count: u32, bytes: usize) -> bool {
        self.note_messages(count);
        self.receive_window.admit_matched(count, bytes)
    }

    /// Counts writes that have been read in place, of which `unanswered` asked for no answer, and says
    /// whether credit is due.
    #[inline(always)]
    pub fn note_puts(&mut self, count: u32, unanswered: u32) -> bool {
        self.note_frames(count);
        self.receive_window.admit_matched(unanswered, 0)
    }

    /// Counts a `WRITE` with these flags, if it may send one. Only so many with data come between two that ask for
    /// an answer, since it is by keeping answers back that a crowded queue stops them.
    #[inline(always)]
    pub fn admits_write(&mut self, flags: u8) -> bool {
        if flags & flag::UNASKED == 0 {
            if flags & flag::DATA != 0 {
                self.unasked_writes.heard = 0;
            }
            return true;
        }
        let count = self.unasked_writes.heard.checked_add(1);
        let count = count.filter(|_| flags == flag::UNASKED | flag::DATA);
        count.inspect(|&count| self.unasked_writes.heard = count).is_some()
    }

    /// Whether it had the credit for a message that brings `len` bytes.
    #[inline(always)]
    pub fn has_credit_for(&self, len: u32) -> bool {
        self.receive_window.would_admit(len)
    }

    /// Takes that credit.
    #[inline(always)]
    pub fn take_credit(&mut self, len: u32) {
        let _ = self.receive_window.admit(len);
    }

    /// Notes the length of a rendezvous message.
    pub fn note_rendezvous(&mut self, len: usize) {
        let LaneLimits { eager_limit, eager_if_room, .. } = self.limits;
        if len <= eager_limit || len <= eager_if_room && self.receive_window.is_too_narrow_for(len)
        {
            self.receive_window.note_cramped();
        }
    }

    /// Keeps back the credit for the message just admitted.
    pub fn withhold_credit(&mut self) {
        self.receive_window.withhold();
    }

    #[inline(always)]
    pub fn is_credit_due(&self) -> bool {
        self.receive_window.is_due()
    }

    /// Whether one more of its one-sided requests may be served, and answered by [`Peer::start_short`].
    #[inline(always)]
    pub fn can_serve_at_once(&self) -> bool {
        self.is_between_frames() && self.frames.is_empty() && self.serving < MOST_UNANSWERED
    }

    /// Whether it has left so many of our frames unread that it gets no more that can be done without.
    pub fn is_backed_up(&self) -> bool {
        self.frames.len() > MOST_FRAMES
    }

    /// Counts one of its one-sided requests until that is answered.
    pub fn begin_serving(&mut self) -> Result<(), Fault> {
        self.serving += 1;
        check(self.serving <= MOST_UNANSWERED)
    }
}

impl<T: Lanes> Peers<T> {
    /// Counts a frame whose header has just been read, and says whether that was all that it needed.
    /// [`Fault::Closed`] means that both ends have agreed to part.
    #[inline]
    pub fn begin_frame(&mut self, id: PeerId, header: &mut Header) -> Result<bool, Fault> {
        if header.kind >= kind::ASK && self.take_unnumbered(id, header)? {
            return Ok(true);
        }
        let peer = &mut self.table[id as usize];
        peer.note_frames(1);
        match header.kind {
            kind::MESSAGE | kind::RTS => {
                let len = if header.kind == kind::MESSAGE { header.len } else { 0 };
                check(peer.is_stock() || peer.receive_window.admit(len))?;
                peer.counts.received += 1;
                if let Some(vector) = self.routes.addresses().filter(|_| peer.enrols) {
                    peer.known_as(vector);
                }
                return Ok(false);
            }
            kind::PUT | kind::WRITE => {
                let has_credit = !header.is_silent_write() || peer.receive_window.admit(0);
                let is_sound = header.kind == kind::PUT || peer.admits_write(header.flags);
                return check(has_credit && is_sound).map(|()| false);
            }
            kind::CREDIT if header.len == 0 => {
                peer.send_credit.refill(header);
                peer.review_clearance();
                self.stall.end_if(true);
            }
            kind::PART if header.len == 0 => self.on_part(id, header)?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Acts on `ASK`, `ACK` and the mark that stands for `ASK`, and says whether the frame was no more.
    #[cold]
    pub(super) fn take_unnumbered(
        &mut self,
        id: PeerId,
        header: &mut Header,
    ) -> Result<bool, Fault> {
        if header.kind & kind::ASKING != 0 {
            header.kind &= !kind::ASKING;
            self.on_asking(id)?;
        }
        if header.kind == kind::ASK {
            self.on_ask(id)?;
        }
        if header.kind & kind::ACKING != 0 {
            header.kind &= !kind::ACKING;
            self.acknowledge_in_passing(id, header.id)?;
        } else if header.kind == kind::ACK {
            self.acknowledge(id, header.id)?;
        }
        let is_all = matches!(header.kind, kind::ASK | kind::ACK);
        check(!is_all || header.len == 0).map(|()| is_all)
    }

    /// Gives a peer the credit that `pressure` allows, and the rest once that has eased.
    pub fn grant_credit(&mut self, id: PeerId, pressure: Pressure) {
        self.last_pressure = self.last_pressure.or(pressure);
        if !self.grant(id, pressure) && !std::mem::replace(&mut self[id].is_credit_withheld, true) {
            self.credit_withheld.push(id);
            self.ensure_callbacks();
        }
    }

    /// Gives what credit can be given, and says whether that was all of it.
    fn grant(&mut self, id: PeerId, pressure: Pressure) -> bool {
        let peer = &mut self.table[id as usize];
        if peer.is_stock() || peer.is_backed_up() {
            return peer.is_stock();
        }
        if let Some(credit) = peer.receive_window.grant(pressure, &mut self.window_pool) {
            self.signal(id, credit);
        }
        pressure.is_none()
    }

    #[inline]
    pub fn withholds_credit(&self) -> bool {
        !self.credit_withheld.is_empty()
    }

    /// Receives may have made room since credit was kept back.
    pub fn release_credit(&mut self, pressure: Pressure) {
        if std::mem::replace(&mut self.last_pressure, pressure) == pressure && !pressure.is_none() {
            return;
        }
        let mut withheld = std::mem::take(&mut self.credit_withheld);
        withheld.retain(|&id| {
            self[id].is_credit_withheld = !self.grant(id, pressure);
            self[id].is_credit_withheld
        });
        self.credit_withheld = withheld;
    }
}

#[test]
fn a_peer_must_ask_for_an_answer_to_one_write_with_data_in_256() {
    let mut peer = Peer::default();
    for _ in 0..2 {
        assert_eq!((0..300).filter(|_| peer.admits_write(flag::DATA | flag::UNASKED)).count(), 255);
        assert!(peer.admits_write(0) && !peer.admits_write(flag::DATA | flag::UNASKED));
        assert!(peer.admits_write(flag::DATA) && !peer.admits_write(flag::UNASKED));
    }
}
