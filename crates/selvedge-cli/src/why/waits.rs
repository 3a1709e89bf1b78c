//! What one process waits for, as far as the library can see.

use selvedge_inspect::{Message, Receive, Sort};

use super::tags::{Layout, Meaning};
use crate::look::report::{Endpoint, Process};

#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Message(Meaning),
    /// The peer has to post a receive for this.
    Receive(Meaning),
    Credit,
    Connection,
    /// The peer has to take or answer so many operations.
    Progress(u64),
}

pub struct Wait<'a> {
    pub endpoint: &'a Endpoint,
    /// `None` for any.
    pub peer: Option<&'a str>,
    pub need: Need,
    /// An unexpected message that a receive misses by its tag alone, or by its sender alone.
    pub near_miss: Option<(&'a Message, Meaning)>,
}

fn near_miss<'a>(
    endpoint: &'a Endpoint,
    layout: Layout,
    receive: &Receive,
) -> Option<(&'a Message, Meaning)> {
    let messages = endpoint.messages.iter().map(|it| (it, layout.decode(it.tag, 0)));
    let is_from_sender = |it: &Message| receive.from.as_ref().is_none_or(|from| *from == it.from);
    let has_tag =
        |it: &Message| it.tag.zip(receive.tag).is_some_and(|(a, b)| (a ^ b) & !receive.ignore == 0);
    let near =
        messages.filter(|(it, _)| is_from_sender(it) || has_tag(it) && receive.ignore != u64::MAX);
    let near = near.filter(|(it, meaning)| meaning.is_the_programs() || is_from_sender(it));
    near.min_by_key(|(it, meaning)| (!meaning.is_the_programs(), !is_from_sender(it)))
}

fn waits_of(endpoint: &Endpoint) -> Vec<Wait<'_>> {
    let (layout, mut waits) = (Layout::of(endpoint), Vec::new());
    let plain = |peer, need| Wait { endpoint, peer, need, near_miss: None };
    for peer in &endpoint.peers {
        let need = peer.is_cut_off.then_some(Need::Connection);
        let need = need.or(peer.seen.lacks_credit.then_some(Need::Credit));
        waits.extend(need.map(|need| plain(Some(peer.seen.name.as_str()), need)));
    }
    let is_explained = Vec::from_iter(waits.iter().map(|wait| wait.peer));
    // Untagged receives from anyone are buffers that are always posted.
    for receive in endpoint.receives.iter().filter(|it| it.tag.is_some() || it.from.is_some()) {
        let peer = receive.from.as_deref();
        waits.push(match layout.decode(receive.tag, receive.ignore) {
            meaning @ Meaning::Acknowledgement { .. } => plain(peer, Need::Receive(meaning)),
            meaning => Wait {
                near_miss: near_miss(endpoint, layout, receive),
                ..plain(peer, Need::Message(meaning))
            },
        });
    }
    for operation in endpoint.operations.iter().filter(|it| !is_explained.contains(&Some(&it.to))) {
        let need = match operation.sort {
            Sort::Rendezvous => Need::Receive(layout.decode(operation.tag, 0)),
            Sort::Send | Sort::Access => Need::Progress(operation.count),
        };
        waits.push(plain(Some(&operation.to), need));
    }
    waits
}

/// The most telling first.
pub fn waits(process: &Process) -> Vec<Wait<'_>> {
    let mut waits: Vec<_> = process.endpoints.iter().flat_map(waits_of).collect();
    waits.sort_by_key(|wait| {
        !(wait.is_mismatch() || matches!(wait.need, Need::Credit | Need::Connection))
    });
    waits
}

/// Whether it may be waiting for something that is not among `waits`, or for anyone at all.
pub fn is_open_ended(process: &Process, waits: &[Wait<'_>]) -> bool {
    let hides_some = |endpoint: &Endpoint| {
        let listed = endpoint.receives.iter().fold(0, |sum: u64, it| sum.saturating_add(it.count));
        listed < endpoint.queues.posted
    };
    waits.is_empty()
        || process.uses_ob1()
        || waits.iter().any(|it| it.peer.is_none())
        || process.endpoints.iter().any(hides_some)
}

impl Wait<'_> {
    /// Whether the program has sent one thing and asked for another.
    pub fn is_mismatch(&self) -> bool {
        matches!((self.need, self.near_miss), (Need::Message(asked), Some((_, sent)))
            if asked.is_the_programs() && sent.is_the_programs())
    }
}
