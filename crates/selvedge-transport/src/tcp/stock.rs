//! TCP lanes to stock libfabric. They are polled and gathered as the others are, and each has a
//! [`Translator`] between its socket and the engine.

use rustix::event::epoll::EventFlags;
use selvedge_memory::{Source, Target};
use selvedge_protocol::stock::{self, Breach, Translator};

use super::Tcp;
use super::lane::{IN_PLACE, Lane};
use super::stage::Common;
use crate::{Events, Fault, Header, LaneId, LaneLimits, Mark, OneSided, Transport};

/// The transport for such lanes. It has no state of its own.
pub(crate) struct Stock<'a>(pub &'a mut Tcp);

impl Stock<'_> {
    /// Takes over a lane that has just been attached.
    pub fn adopt(&mut self, id: LaneId) {
        self.0.translators.insert(id, Translator::default());
        self.0.lanes.get_mut(id).into_iter().for_each(Lane::keep_all_input);
    }

    /// Those of a stock lane, from those of any other.
    pub fn narrow(limits: LaneLimits) -> LaneLimits {
        let (eager_limit, direct_from) = (stock::LONGEST, stock::LONGEST + 1);
        LaneLimits { eager_limit, direct_from, is_stock: true, ..limits }
    }

    /// Runs `work` on a lane that has not been breached, and then does what that has made due.
    #[inline(never)]
    fn with<R>(
        &mut self,
        id: LaneId,
        work: impl FnOnce(&mut Translator, &mut Lane, &mut Common) -> Result<Option<R>, Breach>,
    ) -> Option<R> {
        let Tcp { lanes, translators, common, .. } = &mut *self.0;
        let (lane, translator) = lanes.get_mut(id).zip(translators.get_mut(id))?;
        let taken = lane.taken();
        let result = work(translator, lane, common);
        translator.send_acks(|ack| lane.start_frame(common, ack.into()));
        let (has_written, resumes) =
            (lane.taken() != taken, lane.is_paused && !translator.is_paused());
        if let Err(breach) = result {
            log::warn!("ending the connection to stock libfabric at {}: {breach}", lane.peer());
            lane.flush(common);
            lane.fault = Some(Fault::ProtocolViolation);
            translators.remove(id);
        }
        if has_written || lane.blocked {
            self.0.after_write(id);
        }
        if resumes || result.is_err() {
            self.0.heat(id);
        }
        result.ok()?
    }
}

impl OneSided for Stock<'_> {
    fn revoke(&mut self, _: LaneId) -> bool {
        true
    }
}

impl Transport for Stock<'_> {
    fn limits(&self, id: LaneId) -> LaneLimits {
        Self::narrow(self.0.limits(id))
    }

    fn start(&mut self, id: LaneId, header: &Header, payload: &[Source<'_>]) -> Option<usize> {
        self.with(id, |translator, lane, common| {
            if translator.take_signal(header)? {
                return Ok(Some(0));
            }
            let start = |head: stock::Head| {
                lane.start_behind(common, (head.bytes(), 0), header.len as usize, payload)
            };
            Ok(translator.head_for(header).and_then(start).inspect(|&taken| {
                translator.note_started(header);
                translator.note_taken(taken);
            }))
        })
    }

    fn resume(&mut self, id: LaneId, payload: &[Source<'_>]) -> usize {
        let taken = self.with(id, |translator, lane, common| {
            let taken = lane.resume(common, payload);
            translator.note_taken(taken);
            Ok(Some(taken))
        });
        taken.unwrap_or(0)
    }

    #[inline(never)]
    fn start_whole(&mut self, id: LaneId, header: &Header, payload: Source<'_>) -> bool {
        payload.len() < IN_PLACE && self.start(id, header, &[payload]).is_some()
    }

    #[inline(never)]
    fn start_frame(&mut self, id: LaneId, frame: Source<'_>, _: bool) -> Option<Mark> {
        let start =
            |header| self.start_whole(id, &Header::decode(&header), frame.skip(Header::LEN));
        frame.first().is_some_and(start).then(|| self.taken(id))
    }

    #[inline(never)]
    fn header(&mut self, id: LaneId) -> Option<Header> {
        self.with(id, |translator, lane, common| {
            let header = translator.header(|room| lane.read(common, room.into()))?;
            Ok(header.inspect(|header| lane.expect(header.len as usize)))
        })
    }

    fn defer(&mut self, id: LaneId) -> Option<Header> {
        self.0.translators.get_mut(id).map(Translator::defer)
    }

    fn read(&mut self, id: LaneId, target: Target<'_>) -> usize {
        let count = self.with(id, |translator, lane, common| {
            let count = target.copy_from(translator.take_prefix(target.len()).into());
            lane.pass(count);
            Ok(Some(count + lane.read(common, target.skip(count))))
        });
        count.unwrap_or(0)
    }

    fn finish(&mut self, id: LaneId, events: &mut Events) {
        self.0.finish(id, events);
        if self.0.translators.get(id).is_some_and(Translator::is_paused) {
            self.0.pause(id);
        }
    }

    fn on_socket(&mut self, id: LaneId, flags: EventFlags, events: &mut Events) -> bool {
        let is_paused = self.0.lanes.get(id).is_some_and(|lane| lane.is_paused);
        if is_paused && flags.intersects(EventFlags::ERR | EventFlags::HUP) {
            self.0.lanes.get_mut(id).into_iter().for_each(|lane| lane.fault = Some(Fault::Reset));
        }
        self.0.on_socket(id, flags, events);
        // There may be room for acknowledgements now.
        self.with(id, |_, _, _| Ok(Some(())));
        true
    }

    #[inline(never)]
    fn taken(&mut self, id: LaneId) -> Mark {
        self.0.taken(id)
    }

    fn departed(&mut self, id: LaneId) -> Mark {
        self.0.departed(id)
    }

    fn poll(&mut self, events: &mut Events) {
        self.0.poll(events);
    }

    fn close(&mut self, id: LaneId) {
        self.0.close(id);
    }

    fn is_drained(&mut self) -> bool {
        self.0.is_drained()
    }

    fn arm(&mut self) -> bool {
        self.0.arm()
    }
}
