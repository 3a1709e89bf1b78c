//! Trying the ways to a peer in turn.

use std::time::Duration;

use crate::Fault;
use crate::rails::{Rails, Way};

/// How long each of several ways gets to connect in the first round.
const FIRST_PATIENCE: Duration = Duration::from_millis(500);

struct Candidate {
    way: Way,
    /// The peer's name says that it is there, or it has been found there. At any other address there
    /// may be another host.
    is_known: bool,
    failure: Option<Fault>,
}

#[derive(Default)]
pub(super) struct Search {
    candidates: Vec<Candidate>,
    at: usize,
    is_first_round: bool,
}

impl Search {
    /// Over `ways`, each with whether the peer is known to be there.
    pub fn new(ways: impl Iterator<Item = (Way, bool)>) -> Self {
        let candidates = ways.map(|(way, is_known)| Candidate { way, is_known, failure: None });
        Self { candidates: candidates.collect(), at: 0, is_first_round: true }
    }

    /// The one that is being tried.
    pub fn way(&self) -> Option<Way> {
        self.candidates.get(self.at).map(|it| it.way)
    }

    /// Whether whoever answers there may be somebody else.
    pub fn is_guess(&self) -> bool {
        self.candidates.get(self.at).is_some_and(|it| !it.is_known)
    }

    pub fn has_choice(&self) -> bool {
        self.candidates.len() > 1
    }

    /// How long this way gets to connect, if it has to share the time. After the first round that is `later`.
    pub fn patience(&self, later: Duration) -> Option<Duration> {
        self.has_choice().then_some(if self.is_first_round { FIRST_PATIENCE } else { later })
    }

    /// Moves on to the next way. After the last, this gives what the round has come to.
    pub fn fail(&mut self, fault: Fault) -> Option<Fault> {
        let Some(candidate) = self.candidates.get_mut(self.at) else { return Some(fault) };
        candidate.failure = Some(fault);
        self.at = (self.at + 1) % self.candidates.len();
        if self.at > 0 {
            return None;
        }
        self.is_first_round = false;
        let weight = |candidate: &&Candidate| match candidate.failure {
            Some(Fault::Unreachable) if candidate.is_known => 0,
            Some(Fault::Reset) => 1,
            Some(Fault::TimedOut) => 2,
            Some(Fault::Unreachable) => 4,
            _ => 3,
        };
        self.candidates.iter().min_by_key(weight)?.failure
    }

    /// What came of each way, for the log.
    pub fn report(&self, rails: &Rails) -> Option<String> {
        let line = |candidate: &Candidate| {
            let outcome = match candidate.failure? {
                Fault::TimedOut => "no answer".into(),
                fault => fault.to_string(),
            };
            Some(format!("{} ({outcome})", rails.describe(&candidate.way)))
        };
        let lines: Vec<_> = self.candidates.iter().filter_map(line).collect();
        (!lines.is_empty()).then(|| lines.join(", "))
    }
}
