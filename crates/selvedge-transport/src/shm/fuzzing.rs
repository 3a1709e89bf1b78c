//! A lane whose peer writes arbitrary cells.

use selvedge_memory::{Source, Target};

use super::ring::BODY;
use super::{Common, Lane, LaneAddress};
use crate::FrameSource;

/// Each step is a byte that says who moves and how, and for the peer a cell's body. Whatever the cells
/// say, the reader stays within its mappings and within the frame's length.
pub fn ring(mut script: &[u8]) {
    let _ = LaneAddress::decode(script);
    let common = Common::new().expect("shared memory");
    let (mut reader, mut peer) = Lane::pair(&common).expect("a lane");
    let (mut room, mut left) = (vec![0; 32 << 10], 0);
    while let Some((&step, rest)) = script.split_first().filter(|_| !reader.protocol_violation) {
        script = rest;
        let amount = usize::from(step >> 2);
        match step % 4 {
            0 => {
                let (body, rest) = script.split_at(BODY.min(script.len()));
                peer.forge_cell(amount as u32 % 8, body);
                script = rest;
            }
            _ if left > 0 => {
                let wanted = left.min(8 * amount * amount + 1);
                let count = reader.read(Target::from(&mut room[..wanted]));
                assert!(count <= wanted);
                left -= count;
            }
            1 => left = reader.header().map_or(0, |header| header.len as usize),
            2 => _ = reader.read_in_place(|header, payload| take(header.len, payload, &mut room)),
            _ => reader.finish(),
        }
    }
}

fn take(len: u32, payload: Source<'_>, room: &mut [u8]) -> bool {
    assert_eq!(payload.len(), len as usize);
    let end = payload.skip(payload.len().saturating_sub(room.len()));
    Target::from(room).copy_from(end);
    len % 7 != 6
}
