//! Which way the traffic went.

use std::time::Instant;

use crate::Error;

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

/// Totals for links that have closed, by transport.
#[derive(Clone)]
pub(super) struct Statistics {
    totals: Vec<(&'static str, Counts)>,
    silent_failures: u64,
    shortage: Option<Instant>,
}

impl Statistics {
    pub fn new(transports: &[&'static str]) -> Self {
        let totals = transports.iter().map(|&name| (name, Counts::default())).collect();
        Self { totals, silent_failures: 0, shortage: None }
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

    /// Logs the first, and then ever fewer.
    #[cold]
    pub fn note_silent_failure(&mut self, error: Error) {
        self.silent_failures += 1;
        if self.silent_failures.is_power_of_two() {
            log::warn!(
                "an injected operation has failed ({} so far): {error}",
                self.silent_failures
            );
        }
    }

    /// Logs at most once a minute.
    pub fn note_shortage(&mut self) {
        if self.shortage.is_none_or(|last| last.elapsed().as_secs() >= 60) {
            self.shortage = Some(Instant::now());
            log::warn!("out of memory for unexpected messages: their senders must wait");
        }
    }

    /// One write, so that the lines of several ranks do not mix.
    pub fn print(&self) {
        let line = |(name, counts): &(&str, Counts)| {
            let Counts { sent, received, bytes, reads, writes, atomics } = counts;
            format!(
                "selvedge: {name} sent={sent} received={received} bytes={bytes} \
                 reads={reads} writes={writes} atomics={atomics}\n"
            )
        };
        selvedge_process::stdio::print_error(&self.totals.iter().map(line).collect::<String>());
    }
}
