//! The fast path for a peer's read, write or atomic of one word.

use selvedge_memory::Source;
use selvedge_protocol::frame::{Header, Span, Status, flag};
use selvedge_transport::Lanes;

use crate::flags;
use crate::inbound::Inbound;
use crate::inbound::regions::Regions;
use crate::operation::{WORD, updates_word};
use crate::peer::{Body, OnSent, OutboundFrame, PeerId, Peers};

/// What a request that has been carried out is answered with.
#[derive(Clone, Copy)]
struct Answer {
    request: u32,
    /// The receive context that counts the request.
    context: u16,
    /// How many bytes of `old` go back, if the request fetches.
    fetched: Option<u8>,
    old: u64,
}

impl Answer {
    #[inline(always)]
    fn header(&self) -> Header {
        let done = Header::done(self.request, Status::Done);
        self.fetched.map_or(done, |len| Header::whole_reply(self.request, len.into()))
    }

    #[inline(never)]
    fn send_later(self, peers: &mut Peers<impl Lanes>, id: PeerId) {
        let _ = peers[id].begin_serving();
        let header = self.header();
        let lead = peers.pool().join(&[&self.old.to_ne_bytes()[..header.len as usize]]);
        peers.post(id, OutboundFrame::new(header, lead, Body::default(), OnSent::Answered), &());
    }
}

impl Inbound {
    /// Serves one request for one word, and says whether it did.
    #[inline(never)]
    pub(super) fn read_request_in_place(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        id: PeerId,
    ) -> bool {
        let Some((peer, network)) = peers.split(id).filter(|(peer, _)| peer.can_serve_at_once())
        else {
            return false;
        };
        let mut answer = None;
        network.read_in_place(
            id,
            #[inline(always)]
            |header, payload| {
                answer.is_none() && {
                    answer = serve(&self.regions, header, payload);
                    answer.is_some()
                }
            },
        );
        let Some(answer @ Answer { context, fetched, old, .. }) = answer else { return false };
        peer.note_frames(1);
        let counted = if fetched.is_some() { flags::REMOTE_READ } else { flags::REMOTE_WRITE };
        if let Some(counter) = self.contexts.bindings(context).and_then(|it| it.counter(counted)) {
            counter.count();
        }
        if !peer.start_short((network, id), &answer.header(), |room| room.put_words([old])) {
            answer.send_later(peers, id);
        }
        true
    }
}

/// Carries out a request for one word, if that is allowed and needs nothing else. Otherwise it does nothing.
#[inline(always)]
fn serve(regions: &Regions, header: &Header, payload: Source<'_>) -> Option<Answer> {
    let (ask, span) =
        (regions.decode(header).ok()?, Span::decode(&payload.first::<{ Span::LEN }>()?)?);
    let (len, operand) = (span.len as usize, payload.skip(Span::LEN));
    let fits = span.len <= WORD as u64 && operand.len() == usize::from(ask.writes()) * len;
    (fits && ask.spans == 1 && !header.has(!flag::FETCH)).then_some(())?;
    let (lease, offset) =
        regions.authorize(&ask, &span).filter(|(it, _)| it.counter().is_none())?;
    let (memory, operand) =
        (lease.buffer().first_target(offset + len)?.skip(offset), operand.to_word());
    let old = match ask.update {
        Some(update) if !updates_word(update, len) => return None,
        Some((operation, datatype)) => memory.update_word(
            #[inline(always)]
            move |old| operation.combine(datatype, old, operand),
        )?,
        None if ask.fetches() => memory.as_source().to_word(),
        None => memory.copy_from(operand.to_ne_bytes()[..].into()) as u64,
    };
    // The word goes into the peer's view even when the answer leaves it out.
    let (fetched, old) = if ask.fetches() { (Some(len as u8), old) } else { (None, 0) };
    Some(Answer { request: header.id, context: header.context, fetched, old })
}
