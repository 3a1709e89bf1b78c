//! Ending the connections that an outage of their port has stalled.
//!
//! A connection outlives a short outage, and should fail by itself when its retries run out. Soft-RoCE in Linux 6.1
//! stops retrying, and reports nothing, if one request finds no route while an earlier one awaits its answer.

use std::time::Instant;

use selvedge_transport::{Fault, LaneId};

use super::device_endpoint::DeviceEndpoint;
use crate::ffi;

/// A lane that had requests in flight when its port went down or came back, and has got no further.
pub struct Suspect {
    /// The number of the oldest.
    oldest: u32,
    /// Present once it awaits a completion: when its retries should have run out.
    pub due: Option<Instant>,
}

impl DeviceEndpoint {
    /// Follows a poll that found no completion.
    #[cold]
    pub(super) fn end_stalled_lanes(&mut self) {
        let changes = self.buffers.device.events.changes_of(self.port.number);
        if std::mem::replace(&mut self.port_changes, changes) != changes {
            self.find_suspects();
        }
        let Self { suspects, lanes, .. } = self;
        let mut stalled: Vec<LaneId> = Vec::new();
        suspects.retain(|&id, Suspect { oldest, due }| {
            let Some(lane) = lanes.get(id).filter(|it| it.outbox.oldest() == Some(*oldest)) else {
                return false;
            };
            let now = Instant::now();
            let is_overdue = lane.outbox.awaits_completion()
                && *due.get_or_insert(now + lane.half.patience()) <= now;
            stalled.extend(is_overdue.then_some(id));
            !is_overdue
        });
        for id in stalled {
            let device = &self.port.device;
            log::warn!("an RDMA connection on {device} has stalled since its port went down");
            self.fail(id, Fault::Silent);
        }
    }

    fn find_suspects(&mut self) {
        let port = self.buffers.device.domain().context().port(self.port.number);
        let is_back = port.is_ok_and(|port| port.state == ffi::PORT_ACTIVE);
        for id in self.lanes.ids() {
            // Only a completion clears an idle lane. To ask for one while the port is down would end it.
            if is_back {
                self.signal(id);
            }
            if let Some(oldest) = self.lanes.get(id).and_then(|lane| lane.outbox.oldest()) {
                self.suspects.insert(id, Suspect { oldest, due: None });
            }
        }
    }
}
