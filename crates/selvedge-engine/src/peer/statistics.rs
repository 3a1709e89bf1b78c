//! Which way the traffic went.

use selvedge_protocol::frame::kind;
use selvedge_transport::RailTraffic;

#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    pub sent: u64,
    pub received: u64,
    /// The payload of the messages sent.
    pub bytes: u64,
    pub reads: u64,
    pub writes: u64,
    pub atomics: u64,
}

impl Counts {
    /// The count of one-sided requests whose frames are of this kind.
    #[inline(always)]
    pub fn of(&mut self, frame: u8) -> &mut u64 {
        match frame {
            kind::READ => &mut self.reads,
            kind::WRITE => &mut self.writes,
            _ => &mut self.atomics,
        }
    }

    /// How many operations we have started.
    pub fn operations(&self) -> u64 {
        self.sent + self.reads + self.writes + self.atomics
    }
}

/// Totals for peers that have gone, by transport.
#[derive(Clone)]
pub(super) struct Statistics {
    totals: Vec<(&'static str, Counts)>,
}

impl Statistics {
    pub fn new(transports: &[&'static str]) -> Self {
        let totals = transports.iter().map(|&name| (name, Counts::default())).collect();
        Self { totals }
    }

    pub fn add(&mut self, transport: &str, counts: &Counts) {
        if let Some((_, total)) = self.totals.iter_mut().find(|(name, _)| *name == transport) {
            total.sent += counts.sent;
            total.received += counts.received;
            total.bytes += counts.bytes;
            total.reads += counts.reads;
            total.writes += counts.writes;
            total.atomics += counts.atomics;
        }
    }

    pub fn totals(&self) -> &[(&'static str, Counts)] {
        &self.totals
    }

    /// One write, so that the lines of several ranks do not mix.
    pub fn print(&self, rails: &[RailTraffic]) {
        let line = |(name, counts): &(&str, Counts)| {
            let Counts { sent, received, bytes, reads, writes, atomics } = counts;
            format!(
                "selvedge: {name} sent={sent} received={received} bytes={bytes} \
                 reads={reads} writes={writes} atomics={atomics}\n"
            )
        };
        let rail = |RailTraffic { name, sent, received }: &RailTraffic| {
            format!("selvedge: rail {name} out={sent} in={received}\n")
        };
        let lines = self.totals.iter().map(line).chain(rails.iter().map(rail));
        selvedge_process::stdio::print_error(&lines.collect::<String>());
    }
}
