use selvedge_memory::Target;
use selvedge_protocol::frame::kind::MESSAGE;

use super::*;
use crate::FrameSource;
use crate::shm::ring::CELLS;

const LONGEST_INLINE: usize = HEAD_ROOM + (LONGEST_RUN * LINE) as usize;

/// Sends `payload`, and checks that it comes out whole and alone.
fn pass(
    common: &mut Common,
    (writer, reader): (&mut Lane, &mut Lane),
    payload: &[u8],
    in_place: bool,
) {
    let (len, count) = (payload.len() as u32, u64::from(writer.writer.count()));
    let (tag, data) = (count.wrapping_mul(0x9e37_79b9_7f4a_7c15), count % 3);
    let header = Header { kind: MESSAGE, flags: count as u8, len, tag, data, ..Header::default() };
    assert_eq!(writer.start(common, &header, &[payload.into()]), Some(payload.len()));
    let mut room = vec![0; payload.len()];
    if in_place {
        let take = |read: &Header, bytes: Source<'_>| {
            *read == header && Target::from(&mut room[..]).copy_from(bytes) == payload.len()
        };
        assert_eq!(reader.read_in_place(take), 1);
    } else {
        assert_eq!(reader.header(), Some(header));
        assert_eq!(reader.read(room.as_mut_slice().into()), payload.len());
        reader.finish();
    }
    assert_eq!(room, payload);
    assert!(!reader.is_readable(), "a payload was taken for a stamp");
}

#[test]
fn a_burst_of_any_length_arrives_whole_at_any_place_in_the_ring() {
    let mut common = Common::new().unwrap();
    let (mut writer, mut reader) = Lane::pair(&common).unwrap();
    for (len, round) in (0..2 * LONGEST_INLINE).flat_map(|len| (0..CELLS).map(move |it| (len, it)))
    {
        let payload = Vec::from_iter((0..len).map(|at| (at as u32 + round) as u8));
        pass(&mut common, (&mut writer, &mut reader), &payload, round % 2 == 0);
    }
    assert!(
        writer.writer.count() > 2 * CELLS * LONGEST_INLINE as u32 + 100 * CELLS,
        "few were runs"
    );
}

#[test]
fn a_payload_that_looks_like_a_stamp_of_the_next_lap_is_no_frame() {
    let mut common = Common::new().unwrap();
    let (mut writer, mut reader) = Lane::pair(&common).unwrap();
    for len in HEAD_ROOM + 1..=LONGEST_INLINE {
        for ahead in 1..=2 {
            let stamp = (writer.writer.count() + ahead + CELLS + 1) << 3 | HEAD;
            let payload = Vec::from_iter(stamp.to_ne_bytes().into_iter().cycle().take(len));
            pass(&mut common, (&mut writer, &mut reader), &payload, true);
            (0..CELLS + 2).for_each(|_| pass(&mut common, (&mut writer, &mut reader), &[], true));
        }
    }
}

#[test]
fn a_message_with_only_a_tag_takes_one_cell_for_up_to_48_bytes() {
    let mut common = Common::new().unwrap();
    let (mut writer, _reader) = Lane::pair(&common).unwrap();
    for (count, len) in (1..).zip(0..=48) {
        let header = Header { kind: MESSAGE, len, tag: u64::MAX, ..Header::default() };
        assert!(writer.start(&mut common, &header, &[[7; 48][..len as usize].into()]).is_some());
        assert_eq!((writer.writer.count(), writer.next_written.is_empty()), (count, true));
    }
}

#[test]
fn a_run_in_each_turn_is_no_burst_and_the_next_is_watched_for() {
    let mut common = Common::new().unwrap();
    let (mut near, mut far) = Lane::pair(&common).unwrap();
    for payload in [&[7; 64][..], &[7; LONGEST_INLINE]] {
        let before = near.writer.count();
        for _ in 0..4 {
            pass(&mut common, (&mut near, &mut far), payload, true);
            assert!(!near.predictor.is_writing_burst(near.writer.count()));
            pass(&mut common, (&mut far, &mut near), payload, true);
        }
        assert_eq!(near.writer.count() - before, 4 * (1 + more_cells(payload.len() as u32)));
        assert!(
            near.predictor.was_lone() && !near.predictor.in_burst && !near.next_read.is_empty()
        );
    }
}

#[test]
fn a_burst_of_pieces_arrives_whole_whether_spaced_timed_or_neither() {
    let mut common = Common::new().unwrap();
    let (mut writer, mut reader) = Lane::pair(&common).unwrap();
    for len in (LONGEST_INLINE..1200).chain([4095, 4096, 4097, 9000]) {
        let payload = Vec::from_iter((0..len).map(|at| (at + len) as u8 | 1));
        // A piece that is timed is never read in place.
        pass(&mut common, (&mut writer, &mut reader), &payload, len < 1024 && len % 2 == 0);
    }
}
