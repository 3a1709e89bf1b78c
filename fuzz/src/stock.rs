//! A stock peer that has been greeted, and then says anything at all, to an engine that keeps its own rules.

use std::collections::VecDeque;

use selvedge_protocol::frame::{Access, Header, Span, Status, flag, kind};
use selvedge_protocol::stock::Translator;

/// The first eight bytes steer the engine, and the rest is the peer's stream.
pub fn frames(input: &[u8]) {
    let Some((&dice, mut stream)) = input.split_first_chunk() else { return };
    let mut dice = u64::from_le_bytes(dice);
    let mut roll = |sides: u64| {
        dice = dice.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        (dice >> 33) % sides
    };
    let mut translator = Translator::default();
    let mut awaited = vec![(kind::DONE, 1), (kind::REPLY, 2), (kind::DONE, 3)];
    for (id, kind) in [(1, kind::MESSAGE), (2, kind::READ), (3, kind::PUT)] {
        let header = Header { kind, id, flags: flag::ACKNOWLEDGE, ..Header::default() };
        assert!(translator.head_for(&header).is_some());
        translator.note_started(&header);
    }
    let (mut answers, mut requests, mut acks) = (VecDeque::new(), 0, 0);
    loop {
        let most = 1 + roll(200) as usize;
        let read = |room: &mut [u8]| {
            let (piece, rest) = stream.split_at(room.len().min(most).min(stream.len()));
            room[..piece.len()].copy_from_slice(piece);
            stream = rest;
            piece.len()
        };
        let Ok(header) = translator.header(read) else { return };
        if let Some(mut header) = header {
            if header.kind == kind::MESSAGE && roll(3) == 0 {
                header = translator.defer();
            }
            let prefix = translator.take_prefix(usize::MAX).to_vec();
            let left =
                (header.len as usize).checked_sub(prefix.len()).expect("a prefix is payload");
            let Some(rest) = stream.get(left..) else { return };
            stream = rest;
            requests += u32::from(matches!(header.kind, kind::MESSAGE | kind::RTS | kind::WRITE));
            let done = Header::done(header.id, Status::Done);
            match header.kind {
                kind::DONE | kind::REPLY => {
                    let place = awaited.iter().position(|&it| it == (header.kind, header.id));
                    awaited.remove(place.expect("each request is answered once"));
                }
                kind::RTS if roll(2) == 0 => {
                    let (tag, data) = (roll(100), header.id.into());
                    answers.push_back(Header { kind: kind::CTS, tag, data, ..done });
                }
                kind::READ | kind::WRITE => {
                    let spans = Access::decode(header.tag).expect("few enough spans").spans;
                    assert_eq!(prefix.len(), usize::from(spans) * Span::LEN);
                    answers.extend((header.kind == kind::WRITE).then_some(done));
                }
                kind::MESSAGE if !header.has(flag::ACKNOWLEDGE) => {}
                _ => answers.push_back(done),
            }
        } else if answers.is_empty() {
            return assert!(stream.is_empty() || translator.is_paused(), "input is left unread");
        }
        if (header.is_none() || roll(2) == 0)
            && let Some(answer) = answers.pop_front()
        {
            assert_eq!(translator.take_signal(&answer), Ok(true));
        }
        translator.send_acks(|_| {
            acks += 1;
            true
        });
        assert!(acks <= requests, "stock would crash on an acknowledgement too many");
    }
}
