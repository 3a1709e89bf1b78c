//! What peers, loggers, wakers and forks can do to a program that has no `unsafe`.

mod common;

use std::panic::resume_unwind;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};

use common::*;
use selvedge::*;
use selvedge_engine as engine;

#[test]
fn a_peers_completion_data_ends_no_operation() {
    let here = local().background_progress().open().unwrap();
    let mut receive = here.receive(Filter::ANY, vec![0; 8]);

    let transports = engine::Transports { tcp: true, ..Default::default() };
    let config = engine::Config::new(engine::Name::Ip(([127, 0, 0, 1], 0).into()), transports);
    let (addresses, queue) = (engine::AddressVector::new(), engine::CompletionQueue::new(true));
    let to = addresses.insert(&engine::Name::Ip(here.address())).unwrap();
    let peer = engine::Endpoint::open(&engine::Domain::new(), config).unwrap();
    let bindings = engine::CompletionBindings { queue: Some(queue.clone()), ..Default::default() };
    let sender = engine::Sender::new(&peer, bindings).unwrap();
    peer.enable(addresses).unwrap();
    let flags = engine::flags::REMOTE_CQ_DATA | engine::flags::COMPLETION;
    let spans = &[engine::Span::default()];
    sender
        .write(&mut engine::Rma { to, data: 1, context: 1, flags, ..Default::default() }, spans)
        .unwrap();
    queue.wait(1, Some(PATIENCE)).unwrap();
    queue.read_one().unwrap();

    assert!(!receive.is_done());
    sender.inject(b"intended"[..].into(), to, 0, 0, engine::flags::TAGGED).unwrap();
    assert_eq!(finish(receive).unwrap().bytes(), b"intended");
}

/// Runs each job at the next line, whichever thread raises it.
struct Logger;
static JOBS: Mutex<Vec<Box<dyn FnOnce() + Send>>> = Mutex::new(Vec::new());

impl log_facade::Log for Logger {
    fn enabled(&self, _: &log_facade::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, _: &log_facade::Record<'_>) {
        let jobs = std::mem::take(&mut *JOBS.lock().unwrap());
        jobs.into_iter().for_each(|job| job());
    }

    fn flush(&self) {}
}

#[test]
fn a_logger_may_take_back_exposed_memory_and_may_panic() {
    log_facade::set_logger(&Logger).unwrap();
    log_facade::set_max_level(log_facade::LevelFilter::Debug);
    each_transport(|here, peer, there| {
        let exposed = there.expose(vec![0; 8], Access::ReadWrite).unwrap();
        let (remote, (taken, memory)) = (exposed.remote(), std::sync::mpsc::channel());
        finish(here.write(peer, remote, 0, vec![1; 8])).unwrap();
        JOBS.lock().unwrap().push(Box::new(move || {
            let readable = exposed.read_at(0, &mut [0]).is_ok();
            taken.send((readable, exposed.into_inner())).unwrap();
            resume_unwind(Box::new("as a logger may"));
        }));
        // A caller that is no peer is worth a line, which the endpoint raises with its lock held.
        let mut caller = std::net::TcpStream::connect(there.address()).unwrap();
        std::io::Write::write_all(&mut caller, b"nonsense").unwrap();
        let (readable, memory) = memory.recv_timeout(PATIENCE).unwrap();
        assert_eq!(kind(finish(here.write(peer, remote, 0, vec![2; 8]))), Some(ErrorKind::Denied));
        assert!(readable && memory == [1; 8]);
    });
}

#[test]
fn a_copy_out_of_exposed_memory_never_overlaps_a_write_that_is_being_served() {
    each_transport(|here, peer, there| {
        let exposed = there.expose(vec![0; 2048], Access::Write).unwrap();
        let remote = exposed.remote();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                (0..2000).for_each(|round| {
                    _ = finish(here.write(peer, remote, 0, vec![round as u8; 2048])).unwrap()
                });
            });
            let mut copy = [0; 2048];
            while !writer.is_finished() {
                exposed.read_at(0, &mut copy).unwrap();
                assert!(copy.iter().all(|&byte| byte == copy[0]));
                std::thread::yield_now();
            }
        });
    });
}

#[test]
fn a_waker_that_panics_leaves_no_other_task_asleep() {
    struct Task(Option<std::sync::mpsc::Sender<()>>);
    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            let Some(woken) = &self.0 else { resume_unwind(Box::new("as a waker may")) };
            woken.send(()).unwrap();
        }
    }
    let (here, there) = (local().open().unwrap(), local().open().unwrap());
    let (wake, woken) = std::sync::mpsc::channel();
    let receives = [Task(None), Task(Some(wake))].map(|task| {
        let mut receive = Box::pin(there.receive(Filter::ANY, vec![0]));
        assert!(
            receive
                .as_mut()
                .poll(&mut Context::from_waker(&Waker::from(Arc::new(task))))
                .is_pending()
        );
        receive
    });
    let peer = here.peer(there.address()).unwrap();
    receives.iter().for_each(|_| _ = finish(here.deliver(peer, 0, vec![1])).unwrap());
    woken.recv_timeout(PATIENCE).unwrap();
}

#[test]
fn a_forked_child_keeps_no_listener_open() {
    let listener = local().listener("127.0.0.1:0").unwrap();
    let (address, (mut heard, mut tell)) = (listener.address().unwrap(), std::io::pipe().unwrap());
    let fork::Fork::Parent(child) = fork::fork().unwrap() else {
        let is_refused = kind(listener.accept()) == Some(ErrorKind::Inherited);
        std::io::Write::write_all(&mut tell, &[is_refused.into()]).unwrap();
        loop {
            std::thread::sleep(PATIENCE);
        }
    };
    let mut is_refused = [0];
    std::io::Read::read_exact(&mut heard, &mut is_refused).unwrap();
    drop(listener);
    let called = std::net::TcpStream::connect(address).map_err(|error| error.kind());
    let child = rustix::process::Pid::from_raw(child).unwrap();
    rustix::process::kill_process(child, rustix::process::Signal::KILL).unwrap();
    rustix::process::waitpid(Some(child), rustix::process::WaitOptions::empty()).unwrap();
    assert_eq!((is_refused, called.err()), ([1], Some(std::io::ErrorKind::ConnectionRefused)));
}
