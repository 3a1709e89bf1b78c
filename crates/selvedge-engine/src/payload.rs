//! Reading a frame's payload from its lane into any kind of memory, or into none.

use selvedge_memory::{Buffer, Target};
use selvedge_transport::{LaneId, Lanes};

use crate::staging;

/// Bytes that were taken from a lane, and whether they reached their place.
pub(crate) struct Taken {
    pub count: usize,
    pub is_placed: bool,
}

/// Room for bytes that are on their way to a GPU, or are being thrown away.
pub(crate) struct Scratch(Box<[u8]>);

impl Default for Scratch {
    fn default() -> Self {
        Self(vec![0; 16 << 10].into())
    }
}

impl Scratch {
    /// Fills as much of `buffer` as has arrived.
    #[inline]
    pub fn read_into(
        &mut self,
        (network, id): (&mut impl Lanes, LaneId),
        buffer: &Buffer,
    ) -> Taken {
        if buffer.has_device_memory() {
            if self.0.len() < buffer.len().min(staging::FRAME) {
                self.0 = vec![0; staging::FRAME].into();
            }
            return self.pass((network, id), buffer.len(), buffer);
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
            let target = Target::from(&mut self.0[..]).take(most - taken.count);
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
