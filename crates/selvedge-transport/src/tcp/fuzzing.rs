//! A lane whose stream comes in arbitrary pieces, and is read in others.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use selvedge_memory::Target;
use selvedge_process::Descriptor;

use super::lane::Lane;
use super::stage::Common;
use crate::in_place::Stream;
use crate::{FrameSource, Header};

/// A lane, and the other end of its socket.
fn open() -> std::io::Result<(Lane, UnixStream)> {
    let (near, far) = UnixStream::pair()?;
    far.set_nonblocking(true)?;
    Ok((Lane::new(Descriptor::open(|| std::io::Result::Ok(near.into()))?.into(), false), far))
}

/// What the reader has yet to see.
#[derive(Default)]
struct Due {
    headers: VecDeque<Header>,
    bytes: VecDeque<u8>,
    /// Of the current frame's payload.
    left: usize,
}

impl Due {
    fn see_header(&mut self, header: &Header) {
        assert_eq!(self.headers.pop_front().as_ref(), Some(header));
        self.left = header.len as usize;
    }

    fn see_bytes(&mut self, bytes: &[u8]) {
        assert!(self.bytes.drain(..bytes.len()).eq(bytes.iter().copied()));
        self.left -= bytes.len();
    }

    /// One turn of a reader that takes up to `most` bytes at a time, and gives up after `steps`.
    fn turn(&mut self, lane: &mut Lane, common: &mut Common, most: usize, steps: usize) {
        if !lane.begin(common) {
            return;
        }
        for step in 0..steps {
            if self.left > 0 {
                let mut room = vec![0; most.min(self.left)];
                let count = lane.read(common, Target::from(&mut room[..]));
                self.see_bytes(&room[..count]);
                if count < room.len() {
                    break;
                }
            } else if (most + step) % 2 == 1 {
                Stream(&mut *lane).read_in_place(|header, payload| {
                    let mut bytes = vec![0; payload.len()];
                    Target::from(&mut bytes[..]).copy_from(payload);
                    self.see_header(header);
                    self.see_bytes(&bytes);
                    true
                });
            } else {
                let Some(header) = lane.header(common) else { break };
                self.see_header(&header);
            }
        }
        lane.finish(common);
    }
}

/// Each step is three bytes, and sends a frame, lets some of the stream through, or reads. Every frame
/// arrives whole and in order.
pub fn stream(script: &[u8]) {
    let (mut writer, mut tap) = open().expect("a socket");
    let (mut reader, mut feed) = open().expect("a socket");
    let (mut common, mut due, mut on_the_way) = (Common::default(), Due::default(), Vec::new());
    let mut let_through = |on_the_way: &mut Vec<u8>, most: usize| {
        let count = feed.write(&on_the_way[..most.min(on_the_way.len())]).unwrap_or(0);
        on_the_way.drain(..count);
    };
    for (id, &[step, low, high]) in script.as_chunks().0.iter().take(64).enumerate() {
        let amount = usize::from(u16::from_le_bytes([low, high]));
        match step % 3 {
            0 => {
                let header = Header { id: id as u32, len: amount as u32, ..Header::default() };
                let payload: Vec<_> = (0..amount).map(|at| ((at + id) % 251) as u8).collect();
                assert_eq!(writer.start(&mut common, &header, &[payload[..].into()]), Some(amount));
                writer.flush(&mut common);
                let _ = tap.read_to_end(&mut on_the_way);
                due.headers.push_back(header);
                due.bytes.extend(payload);
            }
            1 => let_through(&mut on_the_way, amount),
            _ => due.turn(&mut reader, &mut common, amount + 1, usize::from(step / 3)),
        }
    }
    for _ in 0..1000 {
        if due.headers.is_empty() && due.left == 0 {
            return;
        }
        let_through(&mut on_the_way, usize::MAX);
        due.turn(&mut reader, &mut common, 1 << 16, usize::MAX);
    }
    panic!("the reader is stuck with {} frames to come", due.headers.len());
}
