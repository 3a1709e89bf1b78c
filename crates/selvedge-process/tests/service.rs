//! The service thread, with clients that misbehave.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use selvedge_process::service::{Client, Ticket};

struct Reporter {
    panics: bool,
    reports: Sender<&'static str>,
}

impl Client for Reporter {
    fn visit(&self, _: bool) -> Option<Duration> {
        assert!(!self.panics, "a visit panics");
        self.reports.send("visited").ok().and(None)
    }

    fn panicked(&self) {
        let _ = self.reports.send("panicked");
        panic!("so does its clean-up");
    }

    fn exiting(&self) {}
}

fn client(panics: bool) -> (Arc<Reporter>, Ticket, Receiver<&'static str>) {
    let (reports, reported) = channel();
    let client = Arc::new(Reporter { panics, reports });
    let ticket = Ticket::new(Arc::downgrade(&client) as _).unwrap();
    (client, ticket, reported)
}

const PATIENCE: Duration = Duration::from_secs(30);

#[test]
fn a_panic_costs_only_its_own_client() {
    let ((_bad, bad_ticket, bad), (_good, good_ticket, good)) = (client(true), client(false));
    bad_ticket.summon();
    assert_eq!(bad.recv_timeout(PATIENCE), Ok("panicked"));
    good_ticket.summon();
    assert_eq!(good.recv_timeout(PATIENCE), Ok("visited"));
}

#[test]
fn no_request_is_lost_while_the_last_client_comes_and_goes() {
    let come_and_go = || {
        for round in 0..500 {
            let (_client, ticket, reported) = client(false);
            if round % 2 == 0 {
                ticket.summon()
            } else {
                ticket.request()
            }
            assert_eq!(reported.recv_timeout(PATIENCE), Ok("visited"));
            ticket.summon();
        }
    };
    std::thread::scope(|scope| [scope.spawn(come_and_go), scope.spawn(come_and_go)].map(drop));
}
