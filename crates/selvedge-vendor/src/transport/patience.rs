//! Limits on waiting for the vendor's provider, which may answer "try again" for ever.

use std::time::{Duration, Instant};

use selvedge_process::settings;

/// For a new lane's first packet to get through.
pub const PROBE: Duration = Duration::from_secs(10);
/// For a packet that later ones have overtaken.
pub const GAP: Duration = Duration::from_secs(2);
/// For a peer's last packets, which may come after its socket has closed or a send to it has failed.
pub const LAST_PACKETS: Duration = Duration::from_millis(200);
/// For a send or a transfer to be taken.
pub const REFUSAL: Duration = Duration::MAX;

/// When something began to be waited for, if it is.
#[derive(Default)]
pub struct Wait(Option<Instant>);

impl Wait {
    /// Begins it if need be, and says whether it has outlasted `limit` or the peer timeout.
    pub fn is_over(&mut self, limit: Duration) -> bool {
        let waited = self.0.get_or_insert_with(Instant::now).elapsed();
        // No limit is shorter, and a provider that is only busy costs no look at the environment.
        waited > Duration::from_secs(1) && waited > limit.min(settings::peer_timeout())
    }

    #[inline]
    pub fn end(&mut self) {
        self.0 = None;
    }
}
