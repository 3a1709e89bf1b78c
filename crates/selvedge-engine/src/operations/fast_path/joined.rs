//! The fast path for a write with queue data, and for any atomic of one span. Their frames start with that span, so
//! it is joined to their bytes.

use selvedge_memory::{Source, Target};
use selvedge_protocol::atomic::Operation;
use selvedge_protocol::frame::{Access, Header, Span, flag, kind};
use selvedge_transport::Lanes;

use super::Short;
use crate::operations::Operations;
use crate::operations::request::header_for;
use crate::peer::{PeerId, Peers};
use crate::{INJECT_SIZE, flags};

impl Short<'_> {
    /// Its frame's kind and tag, if its parts agree with each other and with what it is to `compare`.
    #[inline(always)]
    fn frame(&self, compare: Source<'_>) -> Option<(u8, Access)> {
        let &Self { update, operand, result, span, flags: asked, .. } = self;
        let (len, access) = (span.len as usize, Access { spans: 1, ..Access::default() });
        let Some((how, what)) = update else {
            let is_sound = result.is_none() && operand.len() == len;
            return (is_sound && asked & flags::REMOTE_CQ_DATA != 0)
                .then_some((kind::WRITE, access));
        };
        let needs_result = how == Operation::Read || how.compares();
        let is_sound = how.applies_to(what)
            && len.is_multiple_of(what.size())
            && operand.len() == usize::from(how != Operation::Read) * len
            && compare.len() == usize::from(how.compares()) * len
            && result.map_or(!needs_result, |result| result.source().len() == len);
        let access = Access { operation: how as u8, datatype: what as u8, ..access };
        is_sound.then_some((kind::ATOMIC, access))
    }
}

impl Operations {
    #[inline(always)]
    pub fn start_joined(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        sender: u32,
        short: &Short<'_>,
        (compare, data): (Source<'_>, u64),
    ) -> bool {
        let &Short { operand, result, to, span, flags: asked, .. } = short;
        let is_short = span.len <= INJECT_SIZE as u64 && asked & flags::FENCE == 0;
        let Some((frame, access)) = is_short.then(|| short.frame(compare)).flatten() else {
            return false;
        };
        let Some(id) = peers.known_route(to) else { return false };
        let Some((peer, network)) = peers.split(id) else { return false };
        let Some(bindings) = self.senders.get(sender as usize) else { return false };
        let can = peer.takes_access_at_once()
            && !(peer.is_one_sided() || peer.is_stock())
            && !bindings.is_full()
            && self.has_room();
        if !can {
            return false;
        }
        let is_silent =
            frame == kind::WRITE && short.is_unwatched(bindings) && peer.takes_unasked_write();
        let mut header = Header {
            len: (Span::LEN + operand.len() + compare.len()) as u32,
            id: if is_silent { sender } else { self.requests.vacant_key() as u32 },
            ..header_for(frame, to, access.encode(), data, asked)
        };
        header.flags |=
            (u8::from(result.is_some()) * flag::FETCH) | (u8::from(is_silent) * flag::UNASKED);
        let is_sent = if operand.len() <= 8 && compare.is_empty() {
            let [address, len, key] = span.to_words();
            let payload = [address, len, key, operand.to_word()];
            peer.start_short((network, id), &header, |room| room.put_words(payload))
        } else {
            compare.is_empty() && network.start_behind(id, &header, span.to_words(), operand)
                || join_and_start(peers, id, header, (span, [operand, compare]))
        };
        if !is_sent {
            return false;
        }
        if frame == kind::WRITE {
            peers[id].note_write_with_data(is_silent);
        }
        match is_silent {
            true => peers[id].note_put_sent(),
            false => self.await_answer(peers, (id, sender), frame, short),
        }
        true
    }
}

#[inline(always)]
fn join_and_start(
    peers: &mut Peers<impl Lanes>,
    id: PeerId,
    header: Header,
    (span, arrays): (Span, [Source<'_>; 2]),
) -> bool {
    let join = |room: Target<'_>| {
        room.put_words(span.to_words());
        let [first, second] = arrays;
        room.skip(Span::LEN + room.skip(Span::LEN).copy_from(first)).copy_from(second);
    };
    if let Some(payload) = [0; 64].get_mut(..header.len as usize) {
        join(payload.into());
        return peers.start_whole(id, &header, (&*payload).into());
    }
    let Ok(mut payload) = peers.pool().take_memory(header.len as usize) else { return false };
    join((&mut payload[..]).into());
    let is_sent = peers.start_whole(id, &header, payload[..header.len as usize].into());
    peers.pool().keep(payload);
    is_sent
}
