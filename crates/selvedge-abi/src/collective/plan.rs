//! What each member does in a collective, as rounds of messages and local steps. No I/O here.

use selvedge_ffi::*;

/// One of the buffers of a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    Input,
    Output,
    Scratch,
}

/// Whole blocks of an area. A block is the `count` elements that the call names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub area: Area,
    pub first: usize,
    pub blocks: usize,
}

/// A message names the other member by its rank. `Reduce` combines `from` into `to`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Send(usize, Span),
    Receive(usize, Span),
    Copy { from: Span, to: Span },
    Reduce { from: Span, to: Span },
}

/// Each round starts when the messages of the one before have completed.
#[derive(Debug, Default)]
pub struct Plan {
    pub rounds: Vec<Vec<Step>>,
    rank: usize,
    size: usize,
}

fn span(area: Area, first: usize, blocks: usize) -> Span {
    Span { area, first, blocks }
}

impl Plan {
    /// The part of member `rank` of `size`. `None` if there is no such collective.
    pub fn new(collective: u32, rank: usize, size: usize, root: usize) -> Option<Self> {
        let mut plan = Self { rounds: Vec::new(), rank, size };
        let (input, output) = (span(Area::Input, 0, 1), span(Area::Output, 0, 1));
        match collective {
            FI_BARRIER => plan.barrier(),
            FI_BROADCAST => plan.broadcast(output, root),
            FI_SCATTER => plan.scatter(Area::Input, root),
            FI_GATHER => plan.gather(root),
            FI_ALLTOALL => plan.all_to_all(),
            FI_ALLGATHER => {
                plan.gather(0);
                plan.broadcast(span(Area::Output, 0, size), 0);
            }
            FI_REDUCE => plan.reduce(input, Some(output), root),
            // One member computes, so that all get the same bits whatever the rounding.
            FI_ALLREDUCE => {
                plan.reduce(input, Some(output), 0);
                plan.broadcast(output, 0);
            }
            FI_REDUCE_SCATTER => {
                plan.reduce(span(Area::Input, 0, size), None, 0);
                plan.scatter(Area::Scratch, 0);
            }
            _ => return None,
        }
        Some(plan)
    }

    /// How many blocks of `area` the plan touches.
    pub fn extent(&self, area: Area) -> usize {
        let spans = self.rounds.iter().flatten().flat_map(|step| match *step {
            Step::Send(_, span) | Step::Receive(_, span) => [span; 2],
            Step::Copy { from, to } | Step::Reduce { from, to } => [from, to],
        });
        let ends = spans.filter(|span| span.area == area).map(|span| span.first + span.blocks);
        ends.max().unwrap_or(0)
    }

    fn distances(&self) -> impl Iterator<Item = usize> + use<> {
        let size = self.size;
        (0..usize::BITS).map(|bit| 1 << bit).take_while(move |distance| *distance < size)
    }

    /// The parent and the children, nearest first, in a binomial tree from `root`.
    fn tree(&self, root: usize) -> (Option<usize>, Vec<usize>) {
        let place = (self.rank + self.size - root) % self.size;
        let rank_at = |place| (place + root) % self.size;
        let below = self.distances().take_while(|distance| place & distance == 0);
        let children = below.map(|distance| place + distance).filter(|child| *child < self.size);
        ((place > 0).then(|| rank_at(place & (place - 1))), children.map(rank_at).collect())
    }

    fn barrier(&mut self) {
        let nothing = span(Area::Scratch, 0, 0);
        for distance in self.distances() {
            let (ahead, behind) = (self.rank + distance, self.rank + self.size - distance);
            self.rounds.push(vec![
                Step::Receive(behind % self.size, nothing),
                Step::Send(ahead % self.size, nothing),
            ]);
        }
    }

    fn broadcast(&mut self, data: Span, root: usize) {
        let (parent, children) = self.tree(root);
        self.rounds.extend(parent.map(|parent| vec![Step::Receive(parent, data)]));
        self.rounds.push(children.into_iter().rev().map(|child| Step::Send(child, data)).collect());
    }

    /// Leaves the root's total at the start of its scratch area, and in `result` if there is one.
    fn reduce(&mut self, input: Span, result: Option<Span>, root: usize) {
        let (parent, children) = self.tree(root);
        let (total, part) =
            (span(Area::Scratch, 0, input.blocks), span(Area::Scratch, input.blocks, input.blocks));
        if let (Some(parent), []) = (parent, &children[..]) {
            return self.rounds.push(vec![Step::Send(parent, input)]);
        }
        self.rounds.push(vec![Step::Copy { from: input, to: total }]);
        for child in children {
            self.rounds.push(vec![Step::Receive(child, part)]);
            self.rounds.push(vec![Step::Reduce { from: part, to: total }]);
        }
        let send = parent.map(|parent| Step::Send(parent, total));
        let last = send.or(result.map(|to| Step::Copy { from: total, to }));
        self.rounds.extend(last.map(|step| vec![step]));
    }

    fn scatter(&mut self, from: Area, root: usize) {
        let (part, to) = (|rank| span(from, rank, 1), span(Area::Output, 0, 1));
        if self.rank != root {
            return self.rounds.push(vec![Step::Receive(root, to)]);
        }
        let mut round: Vec<_> = (0..self.size).map(|rank| Step::Send(rank, part(rank))).collect();
        round[root] = Step::Copy { from: part(root), to };
        self.rounds.push(round);
    }

    fn gather(&mut self, root: usize) {
        let (from, slot) = (span(Area::Input, 0, 1), |rank| span(Area::Output, rank, 1));
        if self.rank != root {
            return self.rounds.push(vec![Step::Send(root, from)]);
        }
        let mut round: Vec<_> =
            (0..self.size).map(|rank| Step::Receive(rank, slot(rank))).collect();
        round[root] = Step::Copy { from, to: slot(root) };
        self.rounds.push(round);
    }

    fn all_to_all(&mut self) {
        let (input, output) =
            (|rank| span(Area::Input, rank, 1), |rank| span(Area::Output, rank, 1));
        let others = (1..self.size).map(|distance| (self.rank + distance) % self.size);
        let mut round = vec![Step::Copy { from: input(self.rank), to: output(self.rank) }];
        round.extend(others.clone().map(|rank| Step::Receive(rank, output(rank))));
        round.extend(others.map(|rank| Step::Send(rank, input(rank))));
        self.rounds.push(round);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, VecDeque};

    use super::*;

    /// A member's output, by its rank.
    type Expected<'a> = &'a dyn Fn(usize) -> Vec<usize>;

    /// Runs every member's plan with one number to a block, and gives each member's output.
    fn run(collective: u32, size: usize, root: usize) -> Vec<Vec<usize>> {
        let plans: Vec<_> =
            (0..size).map(|rank| Plan::new(collective, rank, size, root).unwrap()).collect();
        let mut memory: Vec<[Vec<usize>; 3]> = (0..size)
            .map(|rank| {
                let input = (0..size).map(|block| value(rank, block)).collect();
                [
                    input,
                    vec![rank; plans[rank].extent(Area::Output)],
                    vec![0; plans[rank].extent(Area::Scratch)],
                ]
            })
            .collect();
        let mut steps: Vec<VecDeque<Step>> = plans
            .iter()
            .map(|plan| {
                let sends_first = |round: &Vec<Step>| {
                    let mut round = round.clone();
                    round.sort_by_key(|step| matches!(step, Step::Receive(..)));
                    round
                };
                plan.rounds.iter().flat_map(sends_first).collect()
            })
            .collect();
        let mut mail: HashMap<(usize, usize), VecDeque<Vec<usize>>> = HashMap::new();
        for rank in (0..size).cycle().take(size * size * 8 + 8) {
            let own = &mut memory[rank];
            let read = |span: Span| own[span.area as usize][span.first..][..span.blocks].to_vec();
            let (to, data) = match steps[rank].front().copied() {
                None => continue,
                Some(Step::Send(peer, from)) => {
                    mail.entry((rank, peer)).or_default().push_back(read(from));
                    (from, read(from))
                }
                Some(Step::Receive(peer, to)) => {
                    match mail.entry((peer, rank)).or_default().pop_front() {
                        Some(data) => (to, data),
                        None => continue,
                    }
                }
                Some(Step::Copy { from, to }) => (to, read(from)),
                Some(Step::Reduce { from, to }) => {
                    (to, read(from).iter().zip(read(to)).map(|(a, b)| a + b).collect())
                }
            };
            own[to.area as usize][to.first..][..to.blocks].copy_from_slice(&data);
            steps[rank].pop_front();
        }
        assert!(steps.iter().all(VecDeque::is_empty) && mail.values().all(VecDeque::is_empty));
        memory.into_iter().map(|[_, output, _]| output).collect()
    }

    fn value(rank: usize, block: usize) -> usize {
        100 * (rank + 1) + block
    }

    #[test]
    fn every_collective_is_right_for_every_size_and_root() {
        for (size, root) in (1..=11).flat_map(|size| (0..size).map(move |root| (size, root))) {
            let column = |block| (0..size).map(|rank| value(rank, block)).collect::<Vec<_>>();
            let sum = |block| vec![column(block).iter().sum()];
            let at_root = |rank, data| if rank == root { data } else { vec![] };
            let cases: [(u32, Expected<'_>); 9] = [
                (FI_BARRIER, &|_| vec![]),
                (FI_BROADCAST, &|_| if size > 1 { vec![root] } else { vec![] }),
                (FI_SCATTER, &|rank| vec![value(root, rank)]),
                (FI_GATHER, &|rank| at_root(rank, column(0))),
                (FI_ALLGATHER, &|_| column(0)),
                (FI_ALLTOALL, &column),
                (FI_REDUCE, &|rank| at_root(rank, sum(0))),
                (FI_ALLREDUCE, &|_| sum(0)),
                (FI_REDUCE_SCATTER, &sum),
            ];
            for (collective, expected) in cases {
                let expected: Vec<_> = (0..size).map(expected).collect();
                assert_eq!(
                    run(collective, size, root),
                    expected,
                    "{collective} of {size} from {root}"
                );
            }
        }
    }
}
