//! A transport's lanes, by number.

use crate::LaneId;

/// Numbers are shared by all of an endpoint's transports, so most places may be empty.
pub struct LaneTable<T> {
    lanes: Vec<Option<Box<T>>>,
}

impl<T> Default for LaneTable<T> {
    fn default() -> Self {
        Self { lanes: Vec::new() }
    }
}

impl<T> LaneTable<T> {
    #[inline(always)]
    pub fn get(&self, id: LaneId) -> Option<&T> {
        self.lanes.get(id as usize)?.as_deref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: LaneId) -> Option<&mut T> {
        self.lanes.get_mut(id as usize)?.as_deref_mut()
    }

    pub fn insert(&mut self, id: LaneId, lane: T) {
        self.lanes.resize_with(self.lanes.len().max(id as usize + 1), || None);
        self.lanes[id as usize] = Some(Box::new(lane));
    }

    pub fn remove(&mut self, id: LaneId) -> Option<Box<T>> {
        self.lanes.get_mut(id as usize)?.take()
    }

    /// Every lane's number is below this.
    pub fn bound(&self) -> LaneId {
        self.lanes.len() as LaneId
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.lanes.iter_mut().flatten().map(Box::as_mut)
    }
}
