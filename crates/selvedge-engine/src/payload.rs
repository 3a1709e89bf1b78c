//! Reading a frame's payload from its lane into any kind of memory, or into none.

use std::task::Poll;

use selvedge_gpu::Upload;
use selvedge_memory::{Buffer, Target};
use selvedge_transport::{LaneId, Lanes};

use crate::staging;

/// Bytes that were taken from a lane, and whether they reached their place.
pub(crate) struct Taken {
    pub count: usize,
    pub is_placed: bool,
}

/// Room for bytes that are on their way to a GPU, or are being thrown away.
pub(crate) struct Scratch {
    room: Box<[u8]>,
    /// By lane, what the GPU has yet to take of its current frame.
    uploads: Vec<Upload>,
    /// Lanes that must be read again whether or not they have input.
    landing: Vec<LaneId>,
}

impl Default for Scratch {
    fn default() -> Self {
        Self { room: vec![0; 16 << 10].into(), uploads: Vec::new(), landing: Vec::new() }
    }
}

impl Scratch {
    /// Fills as much of `buffer` as has arrived. Bytes for a GPU are in place only after [`Scratch::land`].
    #[inline]
    pub fn read_into(
        &mut self,
        (network, id): (&mut impl Lanes, LaneId),
        buffer: &Buffer,
    ) -> Taken {
        if buffer.has_device_memory() {
            return self.upload((network, id), buffer);
        }
        let mut count = 0;
        while count < buffer.len() {
            let target = buffer.target_at(count);
            let read = network.read(id, target);
            count += read;
            if read < target.len() {
                break;
            }
        }
        Taken { count, is_placed: true }
    }

    #[cold]
    fn upload(&mut self, (network, id): (&mut impl Lanes, LaneId), buffer: &Buffer) -> Taken {
        self.uploads.resize_with(self.uploads.len().max(id as usize + 1), Upload::default);
        let mut taken = Taken { count: 0, is_placed: true };
        for piece in buffer.segments() {
            let part = buffer.slice(taken.count, piece.len);
            let count = self.uploads[id as usize].fill(&part, |target| network.read(id, target));
            let count = count.unwrap_or_else(|| {
                if self.room.len() < piece.len.min(staging::FRAME) {
                    self.room = vec![0; staging::FRAME].into();
                }
                let passed = self.pass((network, id), piece.len, &part);
                taken.is_placed &= passed.is_placed;
                passed.count
            });
            taken.count += count;
            if count < piece.len {
                break;
            }
        }
        self.review(id);
        taken
    }

    fn review(&mut self, id: LaneId) {
        if self.uploads[id as usize].is_busy() {
            self.list(id);
        }
    }

    /// Puts a lane among those that wait for a GPU.
    pub fn list(&mut self, id: LaneId) {
        if !self.landing.contains(&id) {
            self.landing.push(id);
        }
    }

    /// Call when a lane's frame has been read, until it says whether all its bytes have reached their place.
    #[inline]
    pub fn land(&mut self, id: LaneId) -> Poll<bool> {
        let Some(upload) = self.uploads.get_mut(id as usize) else { return Poll::Ready(true) };
        let landed = upload.poll();
        self.review(id);
        landed
    }

    /// The lanes that wait for a GPU, or did when they were last read.
    #[inline(always)]
    pub fn landing(&self) -> &[LaneId] {
        &self.landing
    }

    /// The first of those, which is then to be read.
    pub fn next_landing(&mut self) -> Option<LaneId> {
        (!self.landing.is_empty()).then(|| self.landing.remove(0))
    }

    /// Waits until the GPU touches no buffer for a lane's frame.
    pub fn settle(&mut self, id: LaneId) {
        self.uploads.get_mut(id as usize).map(Upload::wait);
    }

    pub fn settle_all(&mut self) {
        self.uploads.iter_mut().for_each(Upload::wait);
    }

    /// The same for a lane that is not to be read now, and says whether it was waiting.
    pub fn unlist(&mut self, id: LaneId) -> bool {
        self.settle(id);
        self.landing
            .iter()
            .position(|&other| other == id)
            .map(|at| self.landing.remove(at))
            .is_some()
    }

    /// Forgets a lane that has gone.
    pub fn remove(&mut self, id: LaneId) {
        self.unlist(id);
        self.uploads.get_mut(id as usize).map(std::mem::take);
    }

    /// Throws away up to `most` bytes.
    pub fn skip(&mut self, lane: (&mut impl Lanes, LaneId), most: usize) -> Taken {
        self.pass(lane, most, &Buffer::default())
    }

    /// Reads up to `most` bytes, and copies to `buffer` those that it has room for.
    #[cold]
    fn pass(
        &mut self,
        (network, id): (&mut impl Lanes, LaneId),
        most: usize,
        buffer: &Buffer,
    ) -> Taken {
        let mut taken = Taken { count: 0, is_placed: true };
        while taken.count < most {
            let target = Target::from(&mut self.room[..]).take(most - taken.count);
            let count = network.read(id, target);
            let arrived = target.as_source().take(count);
            taken.is_placed =
                taken.is_placed && staging::write(buffer, taken.count, arrived).is_ok();
            taken.count += count;
            if count < target.len() {
                break;
            }
        }
        taken
    }
}
