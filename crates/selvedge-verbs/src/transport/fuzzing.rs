//! A fuzz target for what a peer says about its queue pair and its memory.

use selvedge_memory::Segment;
use zerocopy::IntoBytes;

use super::direct::Plan;
use super::lane_address::LaneAddress;

/// A lane address that is accepted is the one that was sent, and no offer leads outside the local
/// buffer.
pub fn lane_addresses(bytes: &[u8]) {
    if let Ok(lane_address) = LaneAddress::decode(bytes) {
        assert_eq!(lane_address.as_bytes(), bytes);
    }
    let Some((lens, offer)) = bytes.split_first_chunk::<2>() else { return };
    let first = Segment { address: 4096, len: lens[0].into() };
    let second = Segment { address: first.address + first.len, len: lens[1].into() };
    let Some(plan) = Plan::new([(first, 1), (second, 2)].into_iter(), offer, 100) else { return };
    let mut next = first.address as u64;
    for (piece, far) in plan {
        assert!(piece.addr == next && (1..=100).contains(&piece.length));
        assert!(far.address.checked_add(piece.length.into()).is_some());
        next += u64::from(piece.length);
    }
    assert_eq!(next, (second.address + second.len) as u64);
}
