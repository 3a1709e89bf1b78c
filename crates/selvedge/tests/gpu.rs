//! Operations on GPU buffers that are dropped while their copies are in flight. The simulated driver aborts
//! if one touches freed memory, and a debug build if one is waited for with the endpoint locked.

mod common;

use std::time::Duration;

use common::*;
use selvedge::*;

const LENGTHS: [usize; 4] = [100, 20_000, 200_000, 6 << 20];

fn on_gpu(bytes: &[u8]) -> GpuBuffer {
    let mut buffer = GpuBuffer::new(0, bytes.len()).unwrap();
    buffer.write_at(0, bytes).unwrap();
    buffer
}

fn drop_after<T: Send + 'static>(mut pending: Pending<'_, T>, micros: u64) {
    pending.wait_for(Duration::from_micros(micros)).unwrap();
}

fn each_moment() -> impl Iterator<Item = (usize, u64)> {
    LENGTHS.into_iter().flat_map(|len| [0, 30, 100, 300, 1000, 3000].map(|micros| (len, micros)))
}

#[test]
#[ignore = "`make test-gpu` runs it"]
fn dropped_reads_and_writes_leave_the_lane_in_order() {
    each_transport(|here, peer, there| {
        for (len, micros) in each_moment() {
            let exposed = there.expose(on_gpu(&bytes(len)), Access::ReadWrite).unwrap();
            drop_after(here.read(peer, exposed.remote(), 0, on_gpu(&bytes(len))), micros);
            drop_after(here.write(peer, exposed.remote(), 0, on_gpu(&bytes(len))), micros);
            let read = finish(here.read(peer, exposed.remote(), 0, vec![0; len])).unwrap();
            assert!(read == bytes(len));
        }
    });
}

#[test]
#[ignore = "`make test-gpu` runs it"]
fn a_dropped_send_arrives_whole_or_not_at_all() {
    each_transport(|here, peer, there| {
        for (tag, (len, micros)) in (0..).zip(each_moment()) {
            let mut receiving = there.receive(Filter::tag(tag), vec![0; len]);
            drop_after(here.send(peer, tag, on_gpu(&bytes(len))), micros);
            let last = there.receive(Filter::tag(u64::MAX), vec![]);
            finish(here.send(peer, u64::MAX, vec![])).unwrap();
            finish(last).unwrap();
            if receiving.is_done() {
                assert!(receiving.wait().map_or(true, |message| message.bytes() == bytes(len)));
            }
        }
    });
}

#[test]
#[ignore = "`make test-gpu` runs it"]
fn a_region_that_closes_in_mid_read_gives_its_bytes_or_an_error() {
    each_transport(|here, peer, there| {
        for (len, micros) in each_moment() {
            let exposed = there.expose(on_gpu(&bytes(len)), Access::Read).unwrap();
            let mut reading = here.read(peer, exposed.remote(), 0, vec![0; len]);
            reading.wait_for(Duration::from_micros(micros)).unwrap();
            drop(exposed);
            match finish(reading) {
                Ok(read) => assert!(read == bytes(len)),
                Err(error) => assert_eq!(error.kind(), ErrorKind::Denied),
            }
        }
    });
}
