//! What is shown of our operations from outside.

use selvedge_inspect::{Endpoint, Operation, Sort};
use selvedge_protocol::frame::{flag, kind};
use selvedge_transport::Lanes;

use super::Operations;
use super::request::{Request, Stage};
use crate::inspect::tally;
use crate::peer::{self, Peers};

impl Operations {
    pub fn inspect(&self, peers: &Peers<impl Lanes>, view: &mut Endpoint) {
        let outline = |(_, request): (usize, &Request)| {
            let Request { peer, header, stage, demand, .. } = request;
            let sort = match demand.sort {
                peer::Sort::OneSided => Sort::Access,
                _ if header.kind == kind::RTS && *stage == Stage::Rendezvous => Sort::Rendezvous,
                _ => Sort::Send,
            };
            (*peer, sort, (sort != Sort::Access && header.has(flag::TAGGED)).then_some(header.tag))
        };
        for ((id, sort, tag), count) in tally(self.requests.iter().map(outline)) {
            let to = peers.get(id).and_then(|peer| peer.name()).map(ToString::to_string);
            view.operations.extend(to.map(|to| Operation { to, sort, tag, count }));
        }
        view.queues.operations = (self.requests.len() + self.briefs) as u64;
    }
}
