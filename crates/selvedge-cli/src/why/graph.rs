//! Who waits for whom, and which of them nothing can release.
//!
//! The library cannot tell which of its posted receives a program is blocked on. So a process counts as
//! deadlocked only if none of them can be served.

use std::collections::VecDeque;

/// Whether each node has a way to one that `is_free`. `edges` lists what each waits for.
pub fn released(edges: &[Vec<usize>], mut is_free: Vec<bool>) -> Vec<bool> {
    let mut waiters = vec![Vec::new(); edges.len()];
    for (waiter, targets) in edges.iter().enumerate() {
        targets.iter().for_each(|&target| waiters[target].push(waiter));
    }
    let mut queue: VecDeque<_> = (0..edges.len()).filter(|&node| is_free[node]).collect();
    while let Some(node) = queue.pop_front() {
        for &waiter in &waiters[node] {
            if !std::mem::replace(&mut is_free[waiter], true) {
                queue.push_back(waiter);
            }
        }
    }
    is_free
}

/// The rings that come of following `next` from each node. Each starts at its lowest node.
pub fn rings(next: &[Option<usize>]) -> Vec<Vec<usize>> {
    let (mut is_seen, mut rings) = (vec![false; next.len()], Vec::new());
    for start in 0..next.len() {
        let (mut path, mut at) = (Vec::new(), Some(start));
        while let Some(node) = at.filter(|&node| !std::mem::replace(&mut is_seen[node], true)) {
            path.push(node);
            at = next[node];
        }
        if let Some(entry) = path.iter().position(|&node| Some(node) == at) {
            let mut ring = path.split_off(entry);
            let lowest = (0..ring.len()).min_by_key(|&place| ring[place]).unwrap_or(0);
            ring.rotate_left(lowest);
            rings.push(ring);
        }
    }
    rings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_way_out_releases_a_ring() {
        let edges = [vec![1], vec![0, 2], vec![], vec![4], vec![3], vec![3]];
        let is_free = [false, false, true, false, false, false];
        assert_eq!(released(&edges, is_free.into()), [true, true, true, false, false, false]);
    }

    #[test]
    fn those_that_wait_for_a_ring_are_not_in_it() {
        let next = [Some(3), Some(2), Some(3), Some(1), None, Some(5), Some(4)];
        assert_eq!(rings(&next), [vec![1, 2, 3], vec![5]]);
    }
}
