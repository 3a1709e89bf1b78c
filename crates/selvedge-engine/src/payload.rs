//! Reading a frame's payload from its lane into any kind of memory, or into none.

use std::task::Poll;

use selvedge_gpu::{Landing, Upload};
use selvedge_memory::{Buffer, Target};
use selvedge_transport::{LaneId, Lanes};

/// Room for bytes that are on their way to a GPU, or are being thrown away.
pub(crate) struct Scratch {
    room: Vec<u8>,
    /// By lane, what the GPU has yet to take of its current frame.
    uploads: Vec<Upload>,
    /// Lanes that must be read again whether or not they have input.
    landing: Vec<LaneId>,
}

impl Default for Scratch {
    fn default() -> Self {
        Self { room: vec![0; 16 << 10], uploads: Vec::new(), landing: Vec::new() }
    }
}

impl Scratch {
    /// Fills as much of `buffer` as has arrived, and returns how much. Bytes for a GPU are in place only after [`Scratch::land`].
    #[inline]
    pub fn read_into(
        &mut self,
        (network, id): (&mut impl Lanes, LaneId),
        buffer: &Buffer,
    ) -> usize {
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
        count
    }

    #[cold]
    fn upload(&mut self, (network, id): (&mut impl Lanes, LaneId), buffer: &Buffer) -> usize {
        self.uploads.resize_with(self.uploads.len().max(id as usize + 1), Upload::default);
        let (upload, mut done) = (&mut self.uploads[id as usize], 0);
        for piece in buffer.segments() {
            let read = |target: Target<'_>| network.read(id, target);
            let count = upload.fill(&buffer.slice(done, piece.len), &mut self.room, read);
            done += count;
            if count < piece.len {
                break;
            }
        }
        self.review(id);
        done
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

    /// The copies of what has been read from a lane, unless they have ended.
    pub fn recall(&mut self, id: LaneId) -> Option<Landing> {
        self.uploads.get_mut(id as usize)?.landing()
    }

    /// Takes a lane off the list, and says whether it was waiting.
    pub fn unlist(&mut self, id: LaneId) -> bool {
        self.landing.extract_if(.., |other| *other == id).count() > 0
    }

    /// Forgets a lane that has gone.
    pub fn remove(&mut self, id: LaneId) {
        self.unlist(id);
        self.uploads.get_mut(id as usize).map(std::mem::take);
    }

    /// Throws away up to `most` bytes, and returns how many.
    #[cold]
    pub fn skip(&mut self, (network, id): (&mut impl Lanes, LaneId), most: usize) -> usize {
        let mut done = 0;
        while done < most {
            let target = Target::from(&mut self.room[..]).take(most - done);
            let count = network.read(id, target);
            done += count;
            if count < target.len() {
                break;
            }
        }
        done
    }
}
