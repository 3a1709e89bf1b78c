#![allow(dead_code, reason = "each test program uses its own part")]

use std::time::Duration;

use selvedge::*;

pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn local() -> Builder {
    Endpoint::builder().listen(([127, 0, 0, 1], 0)).without(Transport::Verbs)
}

pub fn each_builder() -> [Builder; 2] {
    [local(), local().without(Transport::Shm)]
}

/// Both ends make progress by themselves, so that one thread can play both.
pub fn each_transport(test: impl Fn(Endpoint, Peer, Endpoint)) {
    for builder in each_builder() {
        let [here, there] = [(); 2].map(|()| builder.clone().background_progress().open().unwrap());
        let peer = here.peer(there.address()).unwrap();
        test(here, peer, there);
    }
}

pub fn bytes(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

pub fn kind<T>(result: Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

/// [`Pending::wait`], which fails the test in place of hanging.
pub fn finish<T: Send + 'static>(mut pending: Pending<'_, T>) -> Result<T> {
    assert!(pending.wait_for(PATIENCE)?, "the operation never ended");
    pending.wait()
}
