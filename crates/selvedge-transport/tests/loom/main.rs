//! The library's own ring and doorbell under every interleaving that the memory model allows.
//!
//! Each model is also run with an ordering weakened, to show that it would notice.

#![expect(dead_code, reason = "the models use only part of each file")]

#[path = "../../src/shm/doorbell.rs"]
mod doorbell;
#[path = "../../src/shm/ring.rs"]
mod ring;
mod sync;

mod direct {
    pub struct Board([u8; 256]);
}

use std::ptr::NonNull;
use std::rc::Rc;

use doorbell::Doorbell;
use loom::cell::Cell;
use ring::{CELLS, Reader, Ring, Writer};
use sync::Weaken;

type LaneId = u32;

struct Shared {
    ring: Ring,
    doorbell: Doorbell,
}

fn lane() -> (Rc<Shared>, Writer, Reader) {
    // SAFETY: all zeroes is the empty state, and each model keeps the memory until its threads end.
    unsafe {
        let shared = Rc::new(std::mem::zeroed::<Shared>());
        let ring = NonNull::from(&shared.ring);
        (shared, Writer::new(ring), Reader::new(ring))
    }
}

fn fill(writer: &mut Writer, cells: u32) {
    for _ in 0..cells {
        writer.reserve().unwrap();
        writer.publish(0);
    }
}

fn holds(model: fn(), weaken: Weaken) -> bool {
    let check = move || {
        let mut builder = loom::model::Builder::new();
        builder.max_branches = 10_000;
        builder.check(move || {
            sync::begin_execution(weaken);
            model();
        });
    };
    std::thread::spawn(check).join().is_ok()
}

fn check(model: fn(), needed: [Weaken; 2]) {
    assert!(holds(model, Weaken::Nothing));
    for weaken in needed {
        assert!(!holds(model, weaken), "the model missed {weaken:?}");
    }
}

/// Loom fails a model in which two accesses to a `Cell` are not ordered.
#[test]
fn a_published_cell_is_read_whole() {
    fn model() {
        let ((_shared, mut writer, mut reader), bodies) =
            (lane(), Rc::new([Cell::new(0), Cell::new(0)]));
        let written = bodies.clone();
        let thread = loom::thread::spawn(move || {
            for (body, value) in written.iter().zip([1, 2]) {
                writer.reserve().unwrap();
                body.set(value);
                writer.publish(value);
            }
        });
        for body in bodies.iter() {
            let Some((sort, _)) = reader.peek() else { break };
            assert_eq!(body.get(), sort);
            reader.advance();
        }
        thread.join().unwrap();
    }
    check(model, [Weaken::Stores, Weaken::Loads]);
}

#[test]
fn a_cell_is_not_reused_while_it_is_read() {
    fn model() {
        let ((_shared, mut writer, mut reader), first) = (lane(), Rc::new(Cell::new(1)));
        fill(&mut writer, CELLS);
        let read = first.clone();
        let thread = loom::thread::spawn(move || {
            reader.peek().unwrap();
            assert_eq!(read.get(), 1);
            reader.advance();
            reader.release();
        });
        if writer.reserve().is_some() {
            first.set(2);
        }
        thread.join().unwrap();
    }
    check(model, [Weaken::Stores, Weaken::Loads]);
}

#[test]
fn claiming_ahead_spares_cells_that_are_unread() {
    fn model() {
        let (_shared, mut writer, mut reader) = lane();
        for _ in 0..CELLS {
            // SAFETY: a reserved body is ours.
            unsafe { writer.reserve().unwrap().write(7) };
            writer.publish(0);
            writer.claim(0..8);
        }
        for _ in 0..CELLS {
            // SAFETY: a published body is readable.
            assert_eq!(unsafe { reader.peek().unwrap().1.read() }, 7);
            reader.advance();
            reader.release();
            writer.claim(0..8);
        }
    }
    assert!(holds(model, Weaken::Nothing));
}

const EITHER_FENCE: [Weaken; 2] = [Weaken::Fences { main: true }, Weaken::Fences { main: false }];

#[test]
fn a_reader_never_sleeps_through_a_frame() {
    fn model() {
        let (shared, mut writer, reader) = lane();
        let bell = shared.clone();
        let wakes = loom::thread::spawn(move || {
            fill(&mut writer, 1);
            writer.finds_parked(true) && bell.doorbell.ring(70)
        });
        reader.set_parked(true);
        shared.doorbell.fall_asleep();
        let sleeps = reader.peek().is_none();
        let woken = wakes.join().unwrap();
        assert!(woken || !sleeps);
        let mut rang = Vec::new();
        shared.doorbell.answer(100, &mut rang);
        assert!(!woken || rang == [70]);
    }
    check(model, EITHER_FENCE);
}

#[test]
fn a_writer_never_sleeps_through_room() {
    fn model() {
        let (shared, mut writer, mut reader) = lane();
        fill(&mut writer, CELLS);
        let bell = shared.clone();
        let wakes = loom::thread::spawn(move || {
            reader.advance();
            reader.release();
            reader.finds_writer_waiting() && bell.doorbell.ring(0)
        });
        writer.ask_for_room();
        shared.doorbell.fall_asleep();
        let sleeps = !writer.look();
        assert!(wakes.join().unwrap() || !sleeps);
    }
    check(model, EITHER_FENCE);
}
