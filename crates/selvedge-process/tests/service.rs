//! The service thread, with clients that misbehave.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use selvedge_process::service::{Client, Registration, sleeps_through};

struct Reporter {
    panics: bool,
    reports: Sender<&'static str>,
}

impl Client for Reporter {
    fn on_ready(&self, _: bool) -> Option<Duration> {
        let _ = self.reports.send("called");
        if self.panics {
            // With no message, which would read as a failure in the log.
            std::panic::resume_unwind(Box::new(()));
        }
        None
    }
}

fn client(panics: bool) -> (Arc<Reporter>, Registration, Receiver<&'static str>) {
    let (reports, reported) = channel();
    let client = Arc::new(Reporter { panics, reports });
    let registration = Registration::new(Arc::downgrade(&client) as _).unwrap();
    (client, registration, reported)
}

const PATIENCE: Duration = Duration::from_secs(30);

#[test]
fn a_panic_costs_only_its_own_client() {
    let ((_bad, bad_registration, bad), (_good, good_registration, good)) =
        (client(true), client(false));
    bad_registration.summon();
    assert_eq!(bad.recv_timeout(PATIENCE), Ok("called"));
    assert_eq!(bad.recv_timeout(PATIENCE), Ok("called"), "it is tried again");
    good_registration.summon();
    assert_eq!(good.recv_timeout(PATIENCE), Ok("called"));
}

#[test]
fn a_turn_of_the_thread_is_noticed() {
    let (_client, registration, reported) = client(false);
    assert!(!sleeps_through(|| {
        registration.summon();
        assert_eq!(reported.recv_timeout(PATIENCE), Ok("called"));
    }));
}

#[test]
fn no_request_is_lost_while_the_last_client_comes_and_goes() {
    let come_and_go = || {
        for round in 0..500 {
            let (_client, registration, reported) = client(false);
            [Registration::summon, Registration::request, Registration::defer][round % 3](
                &registration,
            );
            assert_eq!(reported.recv_timeout(PATIENCE), Ok("called"));
            registration.summon();
        }
    };
    std::thread::scope(|scope| [scope.spawn(come_and_go), scope.spawn(come_and_go)].map(drop));
}

#[test]
fn a_client_that_keeps_deferring_does_not_put_off_another() {
    let ((_busy, busy, _), (_other, other, reported)) = (client(false), client(false));
    busy.defer();
    other.defer();
    let start = Instant::now();
    while reported.try_recv().is_err() {
        assert!(start.elapsed() < PATIENCE);
        busy.defer();
    }
}

#[test]
fn a_postponed_callback_comes_at_its_new_time_and_holds_up_no_other() {
    let ((_late, late, too_soon), (_early, early, reported)) = (client(false), client(false));
    let postpone = |registration: &Registration, delay| {
        let mut is_done = false;
        while !is_done {
            registration.postpone(|| {
                is_done = true;
                Some(delay)
            });
        }
    };
    postpone(&late, PATIENCE);
    postpone(&early, 2 * PATIENCE);
    postpone(&early, Duration::from_millis(1));
    assert_eq!(reported.recv_timeout(PATIENCE / 2), Ok("called"));
    assert!(too_soon.try_recv().is_err());
}
