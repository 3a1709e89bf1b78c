//! The memory of open regions, and which of them are being used again.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use selvedge_process::locked;

use crate::registration::Registration;
use crate::runtime::{covers, overlap};

struct Claimed {
    /// It reaches beyond the region's own `range`, and may be shared with others.
    registration: Arc<Registration>,
    range: Range<usize>,
    /// Some of it has been offered or staged.
    was_sent: bool,
}

/// Oldest first.
#[derive(Default)]
pub struct Claims(Mutex<Vec<Claimed>>);

impl Claims {
    pub fn add(&self, registration: Arc<Registration>, range: Range<usize>) {
        locked(&self.0).push(Claimed { registration, range, was_sent: false });
    }

    /// Of regions that are alike, one that has been sent goes first, so that no other seems to have been.
    pub fn remove(&self, registration: &Arc<Registration>, range: &Range<usize>) {
        let mut claims = locked(&self.0);
        let alike = claims.iter().enumerate().filter(|(_, claim)| {
            Arc::ptr_eq(&claim.registration, registration) && claim.range == *range
        });
        if let Some((index, _)) = alike.max_by_key(|(_, claim)| claim.was_sent) {
            claims.remove(index);
        }
    }

    /// Whether any of them has a registration that `is_wanted`.
    pub fn any(&self, is_wanted: impl Fn(&Registration) -> bool) -> bool {
        locked(&self.0).iter().any(|claim| is_wanted(&claim.registration))
    }

    /// Whether one's registration has any of `range`.
    pub fn touch(&self, range: &Range<usize>) -> bool {
        self.any(|it| overlap(&it.range, range))
    }

    /// The newest registration that holds `range`.
    pub fn find(&self, range: &Range<usize>) -> Option<Arc<Registration>> {
        let claims = locked(&self.0);
        claims.iter().rfind(|it| it.registration.holds(range)).map(|it| it.registration.clone())
    }

    /// Whether `range` lies in a region, and each that it may have been sent from has been sent before.
    pub fn is_reused(&self, range: &Range<usize>) -> bool {
        let claims = locked(&self.0);
        claims
            .iter()
            .filter(|it| covers(&it.range, range))
            .map(|it| it.was_sent)
            .min()
            .unwrap_or(false)
    }

    /// The same, just before it is sent. That counts for the smallest such region that has not been.
    pub fn note_sent(&self, range: &Range<usize>) -> bool {
        let mut claims = locked(&self.0);
        let holders = claims.iter_mut().filter(|it| covers(&it.range, range));
        let first = holders.min_by_key(|it| (it.was_sent, it.range.len()));
        first.is_some_and(|it| std::mem::replace(&mut it.was_sent, true))
    }
}
