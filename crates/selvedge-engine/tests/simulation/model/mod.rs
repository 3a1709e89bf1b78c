//! Random operations and faults.

mod checks;

use std::collections::{BTreeMap, BTreeSet};

use std::time::Duration;

use fastrand::Rng;
use selvedge_engine::flags::*;
use selvedge_engine::*;
use selvedge_transport::simulation::World;

use crate::memory::{Memory, pattern};
use crate::node::{NODES, Node, name};

/// What may go wrong in a run.
#[derive(Clone, Copy, Default)]
pub struct Faults {
    /// These excuse nothing.
    pub resets: bool,
    /// With resets: rails fail and come back, which excuses nothing either.
    pub outages: bool,
    /// Nodes are killed or closed, and start again.
    pub deaths: bool,
    /// Operations are abandoned, and transmit contexts closed.
    pub abandons: bool,
}

/// The size of the region that one node's ordered writes to another overlap in.
const SLATE: usize = 70_000;
const TALLY_KEY: u64 = 1 << 40;

#[derive(Clone, Copy, Debug)]
struct Wanted {
    from: u64,
    tag: u64,
    ignore: u64,
    tagged: bool,
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Send,
    Receive {
        wanted: Wanted,
        multi: bool,
    },
    Peek {
        wanted: Wanted,
        claims: bool,
    },
    /// Each has a region of its own, which is this memory.
    Write(usize),
    Read(usize),
    Add(usize),
    Overwrite,
}

#[derive(Debug)]
struct Work {
    node: usize,
    kind: Kind,
    memory: usize,
    open: bool,
    /// Whether the program has given it up.
    abandoned: bool,
}

struct Message {
    from: usize,
    to: usize,
    tag: u64,
    tagged: bool,
    len: usize,
    /// Order is promised only between messages sent with no fault in between.
    era: usize,
    /// The receive or claim that took it, and what that would accept.
    taker: Option<(usize, Wanted)>,
    received: bool,
    /// Its success means that it has arrived, and not only that it has left.
    acknowledged: bool,
    /// Nothing has happened that would excuse its loss.
    due: bool,
}

impl Wanted {
    fn accepts(&self, message: &Message) -> bool {
        self.tagged == message.tagged
            && (self.from == ANY || self.from == message.from as u64)
            && (!self.tagged || (self.tag ^ message.tag) & !self.ignore == 0)
    }
}

pub struct Run {
    // These close before any memory is freed.
    nodes: Vec<Option<Node>>,
    regions: BTreeMap<usize, (usize, Region)>,
    memory: Vec<Memory>,
    pub world: World,
    random: Rng,
    pub faults: Faults,
    /// No buffer is longer.
    pub longest: usize,
    /// For each writer and target: the region, and what it holds once every write has landed in order.
    slates: BTreeMap<(usize, usize), (usize, Vec<u8>)>,
    /// An address is missing from a vector, or was when an unread result was made.
    has_removed: bool,
    pub fast_paths: usize,
    /// Each node's number in the world, and the counter that its peers add to.
    hosts: Vec<usize>,
    tallies: Vec<usize>,
    fetched: BTreeSet<(usize, u64)>,
    work: Vec<Work>,
    messages: BTreeMap<usize, Message>,
    claims: BTreeMap<usize, usize>,
    era: usize,
    history: Vec<(usize, u64)>,
}

impl Run {
    pub fn new(seed: u64, faults: Faults) -> Self {
        let mut run = Self {
            nodes: (0..NODES).map(|_| None).collect(),
            regions: BTreeMap::new(),
            memory: Vec::new(),
            world: World::new(seed),
            random: Rng::with_seed(!seed),
            faults,
            longest: usize::MAX,
            slates: BTreeMap::new(),
            has_removed: false,
            fast_paths: 0,
            hosts: vec![0; NODES],
            tallies: vec![0; NODES],
            fetched: BTreeSet::new(),
            work: Vec::new(),
            messages: BTreeMap::new(),
            claims: BTreeMap::new(),
            era: 0,
            history: Vec::new(),
        };
        for index in 0..NODES {
            run.start(index, index);
        }
        // Results with no context belong to no operation.
        run.record(Err(Error::Again), 0, Kind::Send, 0);
        run
    }

    fn start(&mut self, index: usize, host: usize) {
        (self.nodes[index], self.hosts[index]) =
            (Some(Node::start(&self.world, index, self.random.bool())), host);
        self.tallies[index] = self.allocate(vec![0; 8]);
        self.expose(index, self.tallies[index], TALLY_KEY + self.tallies[index] as u64);
    }

    fn node(&self, index: usize) -> &Node {
        self.nodes[index].as_ref().unwrap()
    }

    fn allocate(&mut self, content: Vec<u8>) -> usize {
        self.memory.push(Memory::new(content));
        self.memory.len() - 1
    }

    fn buffer(&mut self, memory: usize) -> Buffer {
        self.memory[memory].buffer((self.random.usize(..4) == 0).then(|| self.random.usize(..)))
    }

    fn expose(&mut self, node: usize, memory: usize, key: u64) {
        let (buffer, access) = (self.memory[memory].buffer(None), REMOTE_READ | REMOTE_WRITE);
        let region = self.node(node).domain.register(buffer, 100, access, Some(key)).unwrap();
        self.regions.insert(memory, (node, region));
    }

    fn close_region(&mut self, memory: usize) {
        self.regions.remove(&memory);
        self.memory[memory].poison();
    }

    fn length(&mut self) -> usize {
        let most = match self.random.usize(..400) {
            0 => 3 << 20,
            1..12 => 200_000,
            12..150 => 5000,
            _ => 50,
        };
        self.random.usize(..self.longest.min(most))
    }

    fn flag(&mut self, flag: u64, one_in: usize) -> u64 {
        if self.random.usize(..one_in) == 0 { flag } else { 0 }
    }

    fn record(&mut self, accepted: Result, node: usize, kind: Kind, memory: usize) -> bool {
        let is_excused = self.faults.deaths && matches!(accepted, Err(Error::Peer(_)));
        assert!(matches!(accepted, Ok(()) | Err(Error::Again)) || is_excused, "{accepted:?}");
        self.work.push(Work { node, kind, memory, open: accepted.is_ok(), abandoned: false });
        accepted.is_ok()
    }

    fn send(&mut self, from: usize, to: usize) {
        let (id, len, tag) = (self.work.len(), self.length(), self.random.u64(..4));
        let memory = self.allocate(pattern(id as u64, len));
        let level =
            [0, 0, TRANSMIT_COMPLETE, DELIVERY_COMPLETE, MATCH_COMPLETE][self.random.usize(..5)];
        let copied = if len <= INJECT_SIZE { self.flag(INJECT, 3) } else { 0 };
        let kind = TAGGED ^ self.flag(TAGGED, 4);
        let is_inject = copied != 0 && self.random.bool();
        let flags = REMOTE_CQ_DATA
            | kind
            | if is_inject { SILENT } else { COMPLETION | level | copied | self.flag(FENCE, 30) };
        let mut send = Send {
            buffer: self.buffer(memory),
            to: to as u64,
            tag,
            data: id as u64,
            context: id,
            flags,
        };
        let (sender, label) = (&self.node(from).sender, (send.to, tag, send.data));
        let bytes = self.memory[memory].content().into();
        let is_quick = sender.try_send::<false>(bytes, label, id, flags)
            || len <= INJECT_SIZE && sender.try_send::<true>(bytes, label, id, flags);
        let accepted = match is_inject {
            _ if is_quick => Ok(()),
            true => sender.inject(bytes, send.to, tag, send.data, flags),
            false => sender.send(&mut send),
        };
        self.fast_paths += usize::from(is_quick);
        if self.record(accepted, from, Kind::Send, memory) {
            self.work[id].open = !is_inject;
            let acknowledged = flags & level != 0;
            let (tagged, era, taker) = (kind != 0, self.era, None);
            let message = Message {
                from,
                to,
                tag,
                tagged,
                len,
                era,
                taker,
                received: false,
                acknowledged,
                // It may take a link to an earlier life of the receiver's.
                due: acknowledged || self.hosts[to] == to,
            };
            self.messages.insert(id, message);
        }
        if copied != 0 {
            self.memory[memory].poison();
        }
    }

    fn wanted(&mut self) -> Wanted {
        let from = if self.random.bool() { ANY } else { self.random.u64(..NODES as u64) };
        let (tag, ignore) = (self.random.u64(..4), [0, 0, 1, 3][self.random.usize(..4)]);
        Wanted { from, tag, ignore, tagged: self.random.usize(..4) > 0 }
    }

    fn post(&mut self, node: usize, wanted: Wanted, len: usize, flags: u64) {
        let (context, memory) = (self.work.len(), self.allocate(vec![0; len]));
        let (multi, claims) = (flags & MULTI_RECV != 0, flags & CLAIM != 0);
        let kind = if flags & PEEK != 0 {
            Kind::Peek { wanted, claims }
        } else {
            Kind::Receive { wanted, multi }
        };
        let buffer = if multi { self.memory[memory].buffer(None) } else { self.buffer(memory) };
        let (Wanted { from, tag, ignore, .. }, tagged) =
            (wanted, u64::from(wanted.tagged) * TAGGED);
        let mut receive =
            Receive { buffer, from, tag, ignore, context, flags: flags | COMPLETION | tagged };
        let (receiver, label) =
            (&self.node(node).receiver, (Some(from).filter(|&it| it != ANY), tag, ignore));
        let flags = receive.flags;
        let is_quick = selvedge_memory::Run::offer(&mut receive.buffer, |run| {
            receiver.try_post(run, label, context, flags)
        });
        let accepted = if is_quick { Ok(()) } else { receiver.post(&mut receive) };
        self.record(accepted, node, kind, memory);
    }

    fn collect_claim(&mut self, context: usize) {
        let len = self.messages[&self.claims[&context]].len;
        let (memory, node) = (self.allocate(vec![0; len]), self.work[context].node);
        let Kind::Peek { wanted, .. } = self.work[context].kind else { unreachable!() };
        self.work[context] = Work {
            kind: Kind::Receive { wanted, multi: false },
            memory,
            open: true,
            ..self.work[context]
        };
        let flags = CLAIM | COMPLETION;
        let mut receive =
            Receive { buffer: self.buffer(memory), context, flags, ..Receive::default() };
        self.node(node).receiver.post(&mut receive).unwrap();
        self.claims.remove(&context);
    }

    fn access(&mut self, node: usize, target: usize, writes: bool) {
        let (context, len) = (self.work.len(), self.length() + 1);
        let (full, empty) =
            (self.allocate(pattern(context as u64, len)), self.allocate(vec![0; len]));
        let (local, remote) = if writes { (full, empty) } else { (empty, full) };
        let (key, cut) = (remote as u64, self.random.u64(..=len as u64));
        self.expose(target, remote, key);
        let span = |start, end| Span { address: 100 + start, len: end - start, key };
        let spans = match self.random.bool() {
            true => vec![span(0, len as u64)],
            false => vec![span(0, cut), span(cut, len as u64)],
        };
        let flags = COMPLETION
            | self.flag(FENCE, 10)
            | if len <= INJECT_SIZE { self.flag(INJECT, 3) } else { 0 };
        let mut rma =
            Rma { buffer: self.buffer(local), to: target as u64, context, flags, ..Rma::default() };
        let sender = &self.node(node).sender;
        match writes {
            true => self.record(sender.write(&mut rma, &spans), node, Kind::Write(remote), local),
            false => self.record(sender.read(&mut rma, &spans), node, Kind::Read(remote), local),
        };
    }

    fn add(&mut self, node: usize, target: usize) {
        let (one, old) = (self.allocate(1_u64.to_ne_bytes().into()), self.allocate(vec![0; 8]));
        let spans = [Span { address: 100, len: 8, key: TALLY_KEY + self.tallies[target] as u64 }];
        let mut atomic = Atomic {
            operation: Operation::Sum,
            datatype: Datatype::U64,
            operand: self.buffer(one),
            compare: Buffer::default(),
            result: Some(self.buffer(old)),
            to: target as u64,
            data: 0,
            context: self.work.len(),
            flags: COMPLETION,
        };
        self.record(
            self.node(node).sender.atomic(&mut atomic, &spans),
            node,
            Kind::Add(self.tallies[target]),
            old,
        );
    }

    /// Writes the start of a region that earlier writes may still be on their way to.
    fn overwrite(&mut self, node: usize, target: usize) {
        if !self.slates.contains_key(&(node, target)) {
            let region = self.allocate(vec![0; SLATE]);
            self.expose(target, region, region as u64);
            self.slates.insert((node, target), (region, vec![0; SLATE]));
        }
        let (context, most) = (self.work.len(), SLATE.min(self.longest));
        let len = if self.random.bool() { self.random.usize(1..=most) } else { 8 };
        let memory = self.allocate(pattern(context as u64, len));
        let key = self.slates[&(node, target)].0 as u64;
        let (buffer, spans) = (self.buffer(memory), [Span { address: 100, len: len as u64, key }]);
        let is_inject = len <= INJECT_SIZE && self.random.bool();
        let flags = if is_inject { INJECT | SILENT } else { COMPLETION };
        let mut rma = Rma { buffer, to: target as u64, context, flags, ..Rma::default() };
        if self.record(
            self.node(node).sender.write(&mut rma, &spans),
            node,
            Kind::Overwrite,
            memory,
        ) {
            let slate = &mut self.slates.get_mut(&(node, target)).unwrap().1;
            slate[..len].copy_from_slice(self.memory[memory].content());
            self.work[context].open = !is_inject;
        }
        if is_inject {
            self.memory[memory].poison();
        }
    }

    fn is_outgoing(&self, id: usize) -> bool {
        self.work[id].open
            && !matches!(self.work[id].kind, Kind::Receive { .. } | Kind::Peek { .. })
    }

    fn abandon(&mut self, id: usize) {
        let node = self.work[id].node;
        self.work[id].abandoned = true;
        self.node(node).sender.abandon(id).unwrap();
        self.poll(node);
        assert!(!self.work[id].open, "{id} outlived its abandonment");
    }

    /// Closes a node's transmit context, and opens another.
    pub fn replace_sender(&mut self, node: usize) {
        self.nodes[node].as_mut().unwrap().replace_sender();
        self.poll(node);
        for id in 0..self.work.len() {
            if self.work[id].node == node && self.is_outgoing(id) {
                self.work[id].open = false;
                self.memory[self.work[id].memory].poison();
                self.messages.entry(id).and_modify(|message| message.due = false);
            }
        }
    }

    /// Takes an address out of a node's vector for a while.
    fn remove_address(&mut self, node: usize, peer: usize) {
        self.has_removed = true;
        self.node(node).addresses.remove(peer as u64).unwrap();
        for _ in 0..self.random.usize(..40) {
            let host = self.hosts[self.random.usize(..NODES)];
            self.world.run_service(host, Duration::from_millis(300));
        }
        assert_eq!(self.node(node).addresses.insert(&name(peer)), Ok(peer as u64));
    }

    /// Kills or closes a node, and starts it again.
    pub fn restart(&mut self, node: usize, is_killed: bool) {
        self.era += 1;
        let host = self.hosts[node];
        if is_killed {
            self.world.kill(host);
        }
        let closed = self.world.meanwhile(host, || self.node(node).endpoint.close());
        self.nodes[node] = None;
        for (id, message) in &mut self.messages {
            let is_inject = !self.work[*id].open && !self.history.iter().any(|(it, _)| it == id);
            let has_left = !self.work[*id].open && !(is_inject && (is_killed || closed.is_err()));
            let is_safe = has_left && (message.acknowledged || !self.faults.resets);
            message.due &= message.to != node && (message.from != node || is_safe);
        }
        for work in self.work.iter_mut().filter(|work| work.node == node && work.open) {
            work.open = false;
            self.memory[work.memory].poison();
        }
        self.claims.retain(|context, _| self.work[*context].node != node);
        let regions = self.regions.iter().filter(|(_, (owner, _))| *owner == node);
        regions
            .map(|(memory, _)| *memory)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|m| self.close_region(m));
        self.start(node, self.hosts.iter().max().unwrap() + 1);
    }

    pub fn act(&mut self) {
        let (node, other) = (self.random.usize(..NODES), self.random.usize(..NODES));
        let recent = self.work.len().saturating_sub(self.random.usize(1..30));
        match self.random.usize(..1000) {
            0..220 => self.send(node, other),
            220..400 => {
                let (wanted, len) =
                    (self.wanted(), self.length().max(self.length()).max(self.length()));
                self.post(node, wanted, len, 0);
            }
            400..410 => {
                let wanted = self.wanted();
                self.post(node, wanted, 12_000, MULTI_RECV);
            }
            410..450 => {
                let (wanted, claim) = (self.wanted(), self.flag(CLAIM, 2));
                self.post(node, wanted, 0, PEEK | claim);
            }
            450..470 => {
                self.claims.keys().next().copied().into_iter().for_each(|id| self.collect_claim(id))
            }
            470..500 if recent < self.work.len() => {
                _ = self.node(self.work[recent].node).receiver.cancel(recent)
            }
            500..570 => self.access(node, other, recent.is_multiple_of(2)),
            570..600 => self.add(node, other),
            600..640 if recent < self.work.len() => {
                if let Kind::Write(region) | Kind::Read(region) = self.work[recent].kind {
                    self.close_region(region);
                }
            }
            640..646 if self.faults.deaths => self.restart(node, other == 0),
            646..658 if self.faults.outages => self.world.switch_a_rail(),
            646..666 if self.faults.resets => self.world.reset(self.hosts[node]),
            666..690 if self.faults.abandons && self.is_outgoing(recent) => self.abandon(recent),
            690..694 if self.faults.abandons => self.replace_sender(node),
            694..698 => self.remove_address(node, other),
            698..710 => self.world.run_service(self.hosts[node], Duration::from_millis(200)),
            710..730 if self.is_exact() && self.node(node).orders_writes => {
                self.overwrite(node, other)
            }
            _ => _ = self.poll(node),
        }
    }

    /// Whether every operation must take effect.
    fn is_exact(&self) -> bool {
        !(self.faults.deaths || self.faults.abandons)
    }
}
