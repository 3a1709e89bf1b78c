use selvedge_memory::Target;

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
    let header = Header { len: payload.len() as u32, ..Header::default() };
    assert_eq!(writer.start(common, &header, &[payload.into()]), Some(payload.len()));
    let mut room = vec![0; payload.len()];
    if in_place {
        let take = |_: &Header, bytes: Source<'_>| {
            Target::from(&mut room[..]).copy_from(bytes) == payload.len()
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
