//! Receives that are waiting for a message.

use std::ops::Range;

use super::chains::Scatter;
use super::list::NONE;
use super::{Class, Label, Pattern, SCAN, Slot};
use crate::Fingerprint;

const FIRST_ROOM: usize = 16;
/// A collision costs a mispredicted branch, which is worth more than the memory.
const BUCKETS_A_NODE: usize = 4;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Node<T> {
    pattern: Pattern,
    /// `None` once it has been taken.
    receive: Option<T>,
    /// Its place in the index: `NONE` until it is entered, then its bucket and the next entry there.
    bucket: u32,
    next: Slot,
}

impl<T> Node<T> {
    const VACANT: Self = Self {
        pattern: Pattern { source: None, tag: 0, ignore: 0 },
        receive: None,
        bucket: NONE,
        next: NONE,
    };
}

/// Receives in the order in which they were posted.
///
/// They lie in a ring, so that adding one and taking the oldest touch a single cache line. Taking any
/// other leaves a gap, and gaps are closed when the ring fills.
// The counts that a push changes share a cache line.
#[repr(C, align(32))]
pub struct Posted<T> {
    /// The oldest entry's number, and one more than the newest's. Neither entry is a gap.
    head: usize,
    tail: usize,
    /// See [`Posted::changes`].
    changes: usize,
    /// As many as a power of two.
    nodes: Vec<Node<T>>,
    /// The oldest and the newest entry of each bucket. The index always holds the oldest entries.
    buckets: Vec<(Slot, Slot)>,
    /// By slot, the entry before it in its bucket. It means nothing for a bucket's oldest.
    before: Vec<Slot>,
    scatter: Scatter,
    /// The classes in the index, and some that have left it.
    classes: Vec<Class>,
    /// A copy of it, if there is just one.
    sole_class: Option<Class>,
    /// With more classes than this, the index is built anew to be rid of those.
    most_classes: usize,
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Self {
            nodes: Vec::new(),
            head: 0,
            tail: 0,
            buckets: Vec::new(),
            before: Vec::new(),
            scatter: Scatter::default(),
            changes: 0,
            classes: Vec::new(),
            sole_class: None,
            most_classes: 4,
        }
    }
}

impl<T: Copy> Posted<T> {
    #[inline(always)]
    fn slot_of(&self, number: usize) -> usize {
        number & self.nodes.len().wrapping_sub(1)
    }

    #[inline(always)]
    fn node(&self, number: usize) -> Option<&Node<T>> {
        self.nodes.get(self.slot_of(number))
    }

    /// Whether [`Posted::push`] would need no memory.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.tail - self.head < self.nodes.len()
    }

    /// How many receives it has memory for.
    pub fn capacity(&self) -> usize {
        self.nodes.len()
    }

    /// How many receives there are, with the gaps between them.
    pub fn span(&self) -> usize {
        self.tail - self.head
    }

    /// A wrapping count. If it has risen by `n`, only the [newest](Posted::newest) `n` are new in their slots.
    pub fn changes(&self) -> usize {
        self.changes
    }

    /// Gets the memory for one more receive, if there is any. Slots may change.
    #[inline]
    pub fn make_room(&mut self) -> bool {
        self.has_room() || self.rearrange()
    }

    /// Closes the gaps in a full ring, and doubles it unless that has freed half.
    #[cold]
    fn rearrange(&mut self) -> bool {
        let (mut len, oldest) = (self.nodes.len(), self.slot_of(self.head));
        self.nodes.rotate_left(oldest);
        self.nodes.retain(|node| node.receive.is_some());
        (self.head, self.tail) = (0, self.nodes.len());
        self.changes = self.changes.wrapping_add(self.tail);
        let wanted = FIRST_ROOM.max(2 * len);
        if 2 * self.tail >= len && self.nodes.try_reserve_exact(wanted - self.tail).is_ok() {
            len = wanted;
        }
        self.nodes.resize(len, Node::VACANT);
        self.clear_index();
        self.has_room()
    }

    /// Adds a receive behind all the others, if there [is room](Posted::has_room), and says if it did.
    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, receive: T) -> bool {
        let (slot, has_room) = (self.slot_of(self.tail), self.has_room());
        let Some(node) = self.nodes.get_mut(slot).filter(|_| has_room) else { return false };
        *node = Node { pattern, receive: Some(receive), ..Node::VACANT };
        (self.tail, self.changes) = (self.tail + 1, self.changes.wrapping_add(1));
        true
    }

    /// Takes out the oldest receive that accepts `label`, if `suits` makes something of it. Unless it `searches`, that
    /// must be the oldest of all.
    #[inline(always)]
    pub fn take<R>(
        &mut self,
        label: Label,
        searches: bool,
        suits: impl Fn(&T) -> Option<R>,
    ) -> Option<R> {
        let slot = self.slot_of(self.head);
        let oldest = self.nodes.get_mut(slot)?;
        let receive = oldest.receive.as_ref()?;
        if !oldest.pattern.accepts(label) {
            let slot = if searches { self.find_deeper(label)? } else { return None };
            let taken = suits(self.get(slot)?)?;
            self.remove(slot);
            return Some(taken);
        }
        let taken = suits(receive)?;
        oldest.receive = None;
        if let Some((first, _)) = self.buckets.get_mut(oldest.bucket as usize) {
            *first = oldest.next;
        }
        self.pass_oldest();
        Some(taken)
    }

    /// The oldest receive that accepts `label`.
    #[inline(always)]
    pub fn find(&mut self, label: Label) -> Option<Slot> {
        let oldest = self.node(self.head).filter(|node| node.receive.is_some())?;
        match oldest.pattern.accepts(label) {
            true => Some(self.slot_of(self.head) as Slot),
            false => self.find_deeper(label),
        }
    }

    #[inline(always)]
    fn find_deeper(&mut self, label: Label) -> Option<Slot> {
        match self.sole_class {
            Some(class) if self.node(self.tail - 1)?.bucket != NONE => self.oldest_of(class, label),
            _ if self.span() == 1 => None,
            _ => self.search(label),
        }
    }

    #[inline(always)]
    fn oldest_of(&self, class: Class, label: Label) -> Option<Slot> {
        let mut slot = self.buckets.get(self.scatter.bucket(class.key(label)))?.0;
        loop {
            // Whatever else in the bucket accepts the label is older, and so as good.
            let node = self.nodes.get(slot as usize)?;
            if node.pattern.accepts(label) {
                return Some(slot);
            }
            slot = node.next;
        }
    }

    #[cold]
    fn search(&mut self, label: Label) -> Option<Slot> {
        if self.tail - self.head <= SCAN || !self.fit_index() {
            return self.entries().find(|(_, node)| node.pattern.accepts(label)).map(|e| e.0);
        }
        let is_stale = self.classes.len() > self.most_classes;
        if is_stale {
            self.clear_index();
        }
        self.extend_index();
        if is_stale {
            self.most_classes = 2 * self.classes.len() + 2;
        }
        let oldest = self.classes.iter().filter_map(|&class| self.oldest_of(class, label));
        oldest.min_by_key(|&slot| self.slot_of((slot as usize).wrapping_sub(self.head)))
    }

    /// False if there is no memory for the index.
    fn fit_index(&mut self) -> bool {
        let wanted = BUCKETS_A_NODE * self.nodes.len();
        if self.buckets.len() < wanted {
            if self.buckets.try_reserve_exact(wanted - self.buckets.len()).is_err()
                || self.before.try_reserve_exact(self.nodes.len() - self.before.len()).is_err()
            {
                return false;
            }
            self.before.resize(self.nodes.len(), NONE);
            self.buckets.resize(wanted, (NONE, NONE));
            self.scatter.set_buckets(wanted);
        }
        true
    }

    fn clear_index(&mut self) {
        self.buckets.fill((NONE, NONE));
        self.nodes.iter_mut().for_each(|node| node.bucket = NONE);
    }

    /// Enters the receives that were posted since the last search.
    fn extend_index(&mut self) {
        let is_entered = |number| self.node(number).is_some_and(|node| node.bucket != NONE);
        let mut first = self.head;
        if is_entered(first) {
            first = (first..self.tail).rfind(|&number| is_entered(number)).map_or(first, |n| n + 1);
        } else {
            self.classes.clear();
        }
        let (start, count) = (self.slot_of(first), self.tail - first);
        let end = self.nodes.len().min(start + count);
        self.enter(start..end);
        self.enter(0..start + count - end);
        self.sole_class = self.classes.first().copied().filter(|_| self.classes.len() == 1);
    }

    #[inline(never)]
    fn enter(&mut self, slots: Range<usize>) {
        let (nodes, buckets) = (&mut self.nodes[..], &mut self.buckets[..]);
        let (scatter, mut known) = (self.scatter, self.classes.last().copied());
        for slot in slots {
            let node = &mut nodes[slot];
            let (class, bucket) = (node.pattern.class(), scatter.bucket(node.pattern.key()));
            (node.bucket, node.next) = (bucket as u32, NONE);
            if node.receive.is_none() {
                continue;
            }
            let (oldest, newest) = &mut buckets[bucket];
            let before = std::mem::replace(newest, slot as Slot);
            match *oldest {
                NONE => *oldest = slot as Slot,
                _ => (nodes[before as usize].next, self.before[slot]) = (slot as Slot, before),
            }
            if known != Some(class) {
                known = Some(class);
                note(&mut self.classes, class);
            }
        }
    }

    /// The receive in `slot`.
    #[inline(always)]
    pub fn get(&self, slot: Slot) -> Option<&T> {
        self.nodes.get(slot as usize)?.receive.as_ref()
    }

    /// Takes out the receive in `slot`.
    #[inline(always)]
    pub fn remove(&mut self, slot: Slot) -> Option<T> {
        let node = self.nodes.get_mut(slot as usize)?;
        let (receive, bucket, next) = (node.receive.take()?, node.bucket as usize, node.next);
        match self.buckets.get_mut(bucket) {
            Some((first, _)) if *first == slot => *first = next,
            Some(_) => self.unchain(bucket, slot, next),
            None => {}
        }
        if slot as usize == self.slot_of(self.head) {
            self.pass_oldest();
        } else {
            while self.node(self.tail - 1).is_some_and(|node| node.receive.is_none()) {
                self.tail -= 1;
            }
        }
        Some(receive)
    }

    /// Takes out of its bucket an entry that is not the first there.
    #[cold]
    fn unchain(&mut self, bucket: usize, slot: Slot, next: Slot) {
        let before = self.before[slot as usize];
        self.nodes[before as usize].next = next;
        match self.before.get_mut(next as usize) {
            Some(theirs) => *theirs = before,
            None => self.buckets[bucket].1 = before,
        }
    }

    /// A queue that empties starts again at the front, so that it keeps to lines that are in the cache.
    #[inline(always)]
    fn pass_oldest(&mut self) {
        let mut head = self.head + 1;
        if head == self.tail {
            (head, self.tail) = (0, 0);
        } else {
            while self.node(head).is_some_and(|node| node.receive.is_none()) {
                head += 1;
            }
        }
        self.head = head;
    }

    fn entries(&self) -> impl Iterator<Item = (Slot, &Node<T>)> {
        let slots = (self.head..self.tail).map(|number| self.slot_of(number));
        slots.map(|slot| (slot as Slot, &self.nodes[slot])).filter(|e| e.1.receive.is_some())
    }

    /// The receives in the last `count` places.
    pub fn newest(&self, count: usize) -> impl Iterator<Item = (Slot, &T)> {
        let slots =
            (self.tail - count.min(self.span())..self.tail).map(|n| self.slot_of(n) as Slot);
        slots.filter_map(|slot| Some((slot, self.get(slot)?)))
    }

    /// The receives that accept only messages from `source`.
    pub fn directed_at(&self, source: Fingerprint) -> impl Iterator<Item = Slot> {
        self.entries().filter(move |(_, node)| node.pattern.source == Some(source)).map(|e| e.0)
    }

    /// What every receive accepts, oldest first.
    pub fn patterns(&self) -> impl Iterator<Item = Pattern> {
        self.entries().map(|(_, node)| node.pattern)
    }

    /// Every receive, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Slot, &T)> {
        self.entries().filter_map(|(slot, node)| Some((slot, node.receive.as_ref()?)))
    }
}

#[cold]
fn note(classes: &mut Vec<Class>, class: Class) {
    if !classes.contains(&class) {
        classes.push(class);
    }
}
