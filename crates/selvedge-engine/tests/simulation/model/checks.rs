//! What must be true of the results.

use super::*;

impl Run {
    pub(super) fn poll(&mut self, node: usize) -> usize {
        let results = self.node(node).poll();
        results
            .iter()
            .for_each(|(completion, failure)| self.check(node, completion, failure.as_ref()));
        results.len()
    }

    fn check(&mut self, node: usize, completion: &Completion, failure: Option<&Failure>) {
        let (id, error) = (completion.context, failure.map(|failure| failure.error));
        if id == 0 {
            return assert!(
                self.faults.deaths && matches!(error, Some(Error::Peer(_))),
                "{error:?}"
            );
        }
        let Work { kind, memory, open, abandoned, .. } = self.work[id];
        assert!(open && self.work[id].node == node, "operation {id} has a result too many");
        self.history.push((id, completion.data));
        let excusable = match (error, kind) {
            (None, _) | (Some(Error::NoMessage), Kind::Peek { .. }) => true,
            (Some(Error::Cancelled | Error::Truncated), Kind::Receive { .. }) => true,
            (Some(Error::Cancelled), _) => abandoned,
            (Some(Error::Remote), Kind::Receive { .. }) => !self.is_exact(),
            (Some(Error::Denied), Kind::Write(region) | Kind::Read(region) | Kind::Add(region)) => {
                !self.regions.contains_key(&region) || self.faults.deaths
            }
            (Some(error), _) => {
                self.faults.deaths && matches!(error, Error::Peer(_) | Error::Remote)
            }
        };
        assert!(excusable, "operation {id} failed: {error:?}");
        let content = self.memory[memory].content();
        match (kind, error) {
            (Kind::Send, Some(_)) => self.messages.get_mut(&id).unwrap().due = false,
            (
                Kind::Receive { wanted, .. } | Kind::Peek { wanted, .. },
                None | Some(Error::Truncated),
            ) => {
                let message = self.messages.get_mut(&(completion.data as usize)).unwrap();
                assert!(message.to == node && wanted.accepts(message));
                assert!(
                    completion.source == message.from as u64
                        || self.has_removed && completion.source == ANY
                );
                assert_eq!(completion.tag, if message.tagged { message.tag } else { 0 });
                assert_eq!(
                    completion.len + failure.map_or(0, |failure| failure.overflow),
                    message.len
                );
                if !matches!(kind, Kind::Peek { claims: false, .. }) {
                    assert!(
                        message.taker.replace((id, wanted)).is_none_or(|(first, _)| first == id)
                    );
                }
                if let Kind::Receive { .. } = kind {
                    assert!(!std::mem::replace(&mut message.received, true), "received twice");
                    let start = completion.buf.saturating_sub(self.memory[memory].address());
                    assert!(
                        content[start..][..completion.len]
                            == pattern(completion.data, completion.len)
                    );
                } else if let Kind::Peek { claims: true, .. } = kind {
                    self.claims.insert(id, completion.data as usize);
                }
            }
            (Kind::Write(region), None) if self.regions.contains_key(&region) => {
                assert!(self.memory[region].content() == pattern(id as u64, content.len()));
            }
            (Kind::Read(_), None) => assert!(content == pattern(id as u64, content.len())),
            (Kind::Add(tally), None) => {
                assert!(
                    self.fetched.insert((tally, u64::from_ne_bytes(content.try_into().unwrap())))
                );
            }
            _ => {}
        }
        if !matches!(kind, Kind::Receive { multi: true, .. }) || completion.flags & MULTI_RECV != 0
        {
            self.work[id].open = false;
            self.memory[memory].poison();
        }
    }

    fn settle(&mut self) {
        let mut calm = 0;
        for _ in 0..100_000 {
            let results: usize = (0..NODES).map(|node| self.poll(node)).sum();
            calm = if results == 0 && self.world.is_quiet() { calm + 1 } else { 0 };
            if calm == 12 {
                return;
            }
        }
        panic!("the network never fell quiet");
    }

    /// Has every lock favour this thread, as the fast paths need.
    fn warm_up(&self) {
        selvedge_process::allow_bias();
        for node in self.nodes.iter().flatten() {
            (0..1100).for_each(|_| node.queue.progress());
        }
    }

    /// Returns the results in the order in which they came.
    pub fn play(&mut self, steps: usize) -> Vec<(usize, u64)> {
        if steps > 1000 {
            self.warm_up();
        }
        (0..steps).for_each(|_| self.act());
        self.world.restore_rails();
        self.settle();
        self.claims
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.collect_claim(id));
        let left: Vec<_> =
            self.messages.values().filter(|m| !m.received).map(|m| (m.to, m.tagged)).collect();
        for (node, tagged) in left {
            let len = self.length();
            self.post(node, Wanted { from: ANY, tag: 0, ignore: u64::MAX, tagged }, len, 0);
        }
        self.settle();
        (0..NODES).for_each(|node| self.node(node).receiver.cancel_all().unwrap());
        self.settle();
        let open = self.work.iter().enumerate().find(|(_, work)| work.open);
        assert!(open.is_none(), "an operation has no result: {open:?}");
        assert!(self.memory.iter().all(Memory::is_untouched), "a buffer was written too late");
        self.check_messages();
        for (id, work) in self.work.iter().enumerate() {
            let Kind::Write(region) = work.kind else { continue };
            let content = self.memory[region].content();
            let mut pairs = content.iter().zip(pattern(id as u64, content.len()));
            let is_clean = !self.regions.contains_key(&region)
                || pairs.all(|(&is, sent)| is == 0 || is == sent);
            assert!(is_clean, "write {id} was read too late");
        }
        for (region, expected) in self.slates.values().filter(|_| self.is_exact()) {
            assert!(self.memory[*region].content() == expected, "writes landed out of order");
        }
        if self.is_exact() {
            let total = |&tally: &usize| {
                u64::from_ne_bytes(self.memory[tally].content().try_into().unwrap())
            };
            assert_eq!(self.tallies.iter().map(total).sum::<u64>(), self.fetched.len() as u64);
        }
        std::mem::take(&mut self.history)
    }

    fn check_messages(&self) {
        for (id, message) in &self.messages {
            assert!(message.received || !(message.due || self.is_exact()), "{id} was lost");
            let Some((taker, wanted)) = message.taker else { continue };
            for (earlier, first) in self.messages.range(..id) {
                let same_stream =
                    (first.from, first.to, first.era) == (message.from, message.to, message.era);
                if let Some((first_taker, _)) =
                    first.taker.filter(|_| same_stream && wanted.accepts(first))
                {
                    assert!(first_taker <= taker, "{id} overtook {earlier}");
                }
            }
        }
    }
}
