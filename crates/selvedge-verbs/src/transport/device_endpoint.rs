//! An endpoint's presence on a port: its lanes, and the completions that drive them.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use selvedge_transport::{Event, Events, Fault, LaneId, Mark};

use super::batch::{BATCH, Batch};
use super::buffers::Buffers;
use super::direct::Flusher;
use super::lane::{Lane, State, Table};
use super::outage::Suspect;
use super::outbox::{Ended, SENT};
use crate::ffi;
use crate::port::Port;

/// Idle polls between sweeps of the registration cache.
const SWEEP_EVERY: u32 = 1 << 14;
/// Shorter bursts cannot have emptied the receive queue.
const LONG_BURST: u32 = 128;

/// Fields are dropped in order: lanes before the buffers that they use.
pub struct DeviceEndpoint {
    pub lanes: Table,
    pub buffers: Buffers,
    pub port: Port,
    pub flusher: Arc<Flusher>,
    /// Lanes with unread input, with output that waits for room, and with a fault to report.
    pub readable: Vec<LaneId>,
    pub holding: Vec<LaneId>,
    pub failing: Vec<LaneId>,
    pub copied: Vec<Ended>,
    pub batch: Batch,
    idle_polls: u32,
    alarms_seen: u32,
    /// How often the port had gone down or come back when the suspects were found.
    pub port_changes: u8,
    pub suspects: HashMap<LaneId, Suspect>,
    /// A queue that all lanes share has failed, and the device endpoint must be replaced.
    pub broken: bool,
}

impl DeviceEndpoint {
    pub fn new(port: Port, buffers: Buffers) -> Self {
        Self {
            lanes: Table::default(),
            alarms_seen: buffers.device.events.alarms(),
            port_changes: buffers.device.events.changes_of(port.number),
            suspects: HashMap::default(),
            flusher: Flusher::new(&port, &buffers.device),
            buffers,
            port,
            readable: Vec::new(),
            holding: Vec::new(),
            failing: Vec::new(),
            copied: Vec::new(),
            batch: Batch::EMPTY,
            idle_polls: 0,
            broken: false,
        }
    }

    /// Runs `send` on a lane that is up, and notes what it left behind.
    #[inline(always)]
    pub fn send<T>(
        &mut self,
        id: LaneId,
        send: impl FnOnce(&mut Lane, &mut Buffers) -> T,
    ) -> Option<T> {
        let lane = self.lanes.get(id).filter(|lane| lane.state == State::Up)?;
        let result = send(lane, &mut self.buffers);
        if let Some(errno) = lane.outbox.refusal {
            self.fail(id, Fault::System(errno));
        } else if lane.outbox.is_holding() && !lane.listed_holding {
            lane.listed_holding = true;
            self.holding.push(id);
        }
        Some(result)
    }

    /// Makes sure that a completion will come for all that a lane has taken, and returns what has left.
    #[cold]
    pub fn signal(&mut self, id: LaneId) -> Mark {
        self.send(id, |lane, buffers| lane.outbox.signal(buffers));
        self.lanes.get(id).map_or(0, |lane| lane.outbox.confirmed())
    }

    #[cold]
    pub fn fail(&mut self, id: LaneId, fault: Fault) {
        if let Some(lane) = self.lanes.get(id)
            && matches!(lane.state, State::Up | State::Proposed)
        {
            lane.state = State::Failing(fault);
            self.failing.extend(lane.is_attached.then_some(id));
        }
    }

    #[inline(always)]
    pub fn poll(&mut self, events: &mut Events) {
        // Input that came before a fault was known is on the queue by now.
        let known_faults = self.failing.len();
        let count = self.poll_completions();
        if !self.copied.is_empty() {
            events.extend(self.copied.drain(..).map(|ended| ended.event));
        }
        // A lane stays listed until it has been read, because the first frame can overtake the end
        // of the handshake.
        self.readable.retain(|&id| {
            let Some(lane) = self.lanes.get(id) else { return false };
            lane.listed_readable = !lane.inbox.is_empty();
            if lane.listed_readable {
                events.push_back(Event::Readable(id));
            }
            lane.listed_readable
        });
        if count < BATCH && known_faults > 0 {
            self.report_faults(known_faults, events);
        }
        if count == 0 {
            self.idle();
        }
    }

    /// Takes one batch of completions, and returns how many there were.
    pub fn poll_completions(&mut self) -> usize {
        self.handle_batch();
        let Some(count) = self.batch.refill(&self.buffers.queues) else {
            self.fail_all();
            return 0;
        };
        self.handle_batch();
        count
    }

    /// Acts on every completion that has been taken from the device.
    #[inline(always)]
    pub fn handle_batch(&mut self) {
        if !self.batch.is_empty() {
            self.handle_completions();
        }
    }

    #[inline(never)]
    fn handle_completions(&mut self) {
        self.put_away();
        loop {
            while self.hear_window() {}
            let Some(completion) = self.batch.take() else { break };
            if completion.status != ffi::WC_SUCCESS {
                self.on_error(&completion);
            }
            match completion.wr_id & SENT {
                0 => self.received(&completion),
                _ => self.sent(completion.qp_num, completion.wr_id),
            }
        }
        if !self.holding.is_empty() {
            self.advance();
        }
    }

    #[inline(always)]
    pub fn sent(&mut self, pair: u32, request: u64) {
        if let Some((_, lane)) = self.lanes.with_number(pair) {
            lane.outbox.retire(&mut self.buffers, request as u32, &mut self.copied);
        }
    }

    #[inline(always)]
    fn received(&mut self, completion: &ffi::Completion) {
        let lane = self.lanes.with_number(completion.qp_num).map(|(id, _)| id);
        let lane = lane.filter(|_| completion.status == ffi::WC_SUCCESS);
        self.file(lane, completion.wr_id as u32, 0..completion.byte_len);
    }

    /// Adds a receive to its lane's inbox. Only in the first can some bytes have been read.
    #[inline(always)]
    pub fn file(&mut self, lane: Option<LaneId>, slot: u32, unread: Range<u32>) {
        match lane.and_then(|id| Some((id, self.lanes.get(id)?))) {
            Some((id, lane)) if !lane.drops_input => {
                lane.inbox.push(&mut self.buffers, slot, unread.end);
                if unread.start > 0 {
                    lane.inbox.pass(&mut self.buffers, unread.start as usize);
                }
                if !lane.listed_readable {
                    lane.listed_readable = true;
                    self.readable.push(id);
                }
            }
            _ => self.buffers.discard(slot),
        }
    }

    #[cold]
    fn on_error(&mut self, completion: &ffi::Completion) {
        let Some((id, lane)) = self.lanes.with_number(completion.qp_num) else { return };
        lane.outbox.abandon();
        if completion.wr_id & SENT != 0 {
            lane.outbox.error.get_or_insert(completion.status);
        }
        if lane.state == State::Up {
            let context = self.buffers.device.domain().context();
            let status = ffi::describe(context.verbs.ibv_wc_status_str, completion.status);
            let (device, code) = (&context.name, completion.vendor_err);
            log::warn!("an RDMA connection on {device} failed: {status} (vendor code {code:#x})");
        }
        let silent = completion.status == ffi::WC_RETRY_EXC_ERR;
        // Not `Fault::TimedOut`, which is final: the peer's host may be well, with only its port down.
        self.fail(id, if silent { Fault::Silent } else { Fault::System(libc::EIO) });
    }

    /// Gives each lane that waits for room its turn.
    #[inline(never)]
    pub fn advance(&mut self) {
        let waiting = self.holding.len();
        for index in 0..waiting {
            let id = self.holding[index];
            if let Some(lane) = self.lanes.get(id) {
                lane.listed_holding = false;
            }
            self.send(id, |lane, buffers| lane.outbox.advance(buffers));
        }
        self.holding.drain(..waiting);
    }

    #[cold]
    fn report_faults(&mut self, count: usize, events: &mut Events) {
        for id in self.failing.drain(..count).collect::<Vec<_>>() {
            if let Some(lane) = self.lanes.get(id)
                && let State::Failing(fault) = lane.state
            {
                (lane.state, lane.drops_input) = (State::Down, true);
                self.halt(id);
                events.push_back(Event::Down(id, fault));
            }
        }
    }

    #[inline(always)]
    pub fn idle(&mut self) {
        self.idle_polls += 1;
        let burst = std::mem::take(&mut self.batch.backlog);
        if burst >= LONG_BURST {
            self.buffers.after_burst(burst, self.lanes.len());
        }
        if self.idle_polls >= SWEEP_EVERY || self.buffers.device.events.alarms() != self.alarms_seen
        {
            self.sweep();
            self.end_stalled_lanes();
        }
    }

    /// Does what can wait for an idle moment.
    #[cold]
    pub fn sweep(&mut self) {
        self.idle_polls = 0;
        self.buffers.post_spent(None);
        self.buffers.device.cache.sweep();
        let events = &self.buffers.device.events;
        let alarms = events.alarms();
        if std::mem::replace(&mut self.alarms_seen, alarms) == alarms {
            return;
        }
        if events.fatal.is_raised() || self.buffers.queues.alarm.is_raised() {
            return self.fail_all();
        }
        for id in self.lanes.ids() {
            if self.lanes.get(id).is_some_and(|lane| lane.outbox.pair.alarm.is_raised()) {
                self.fail(id, Fault::System(libc::EIO));
            }
        }
    }

    #[cold]
    pub fn fail_all(&mut self) {
        self.broken = true;
        for id in self.lanes.ids() {
            self.fail(id, Fault::System(libc::EIO));
        }
    }

    /// The engine has read a lane's input.
    pub fn finish(&mut self, id: LaneId) {
        self.refill(id);
        if let Some(lane) =
            self.lanes.get(id).filter(|lane| lane.listed_readable && lane.inbox.is_empty())
        {
            lane.listed_readable = false;
            self.readable.retain(|&listed| listed != id);
        }
    }

    /// Slots that a lane has read go back to its own queue, if it has one, before another lane is read.
    #[inline(always)]
    pub fn refill(&mut self, id: LaneId) {
        if !self.buffers.is_shared()
            && self.lanes.get(id).is_some_and(|lane| !self.buffers.refill(&lane.outbox.pair))
        {
            self.fail(id, Fault::System(libc::EIO));
        }
    }

    /// Ends a lane whose input makes no sense. Nothing more is read from it.
    #[cold]
    pub fn protocol_violation(&mut self, id: LaneId) {
        if let Some(lane) = self.lanes.get(id) {
            lane.inbox.discard(&mut self.buffers);
            lane.drops_input = true;
        }
        self.fail(id, Fault::ProtocolViolation);
    }

    /// Whether a poll would report nothing, unless the device has more.
    pub fn is_quiet(&mut self) -> bool {
        let unread = |id: &LaneId| self.lanes.get(*id).is_some_and(|lane| !lane.inbox.is_empty());
        self.copied.is_empty() && self.failing.is_empty() && !self.readable.iter().any(unread)
    }

    /// Polls until `done` holds or `limit` has passed. It is for what the device does with no help from a peer.
    pub fn poll_until(
        &mut self,
        id: LaneId,
        limit: Duration,
        done: impl Fn(&Lane) -> bool,
    ) -> bool {
        let start = Instant::now();
        loop {
            let expired = self.broken || start.elapsed() > limit;
            let count = self.poll_completions();
            if self.lanes.get(id).is_none_or(|lane| done(lane)) {
                return true;
            }
            if expired && count < BATCH {
                return false;
            }
            if count == 0 {
                std::thread::yield_now();
            }
        }
    }
}
