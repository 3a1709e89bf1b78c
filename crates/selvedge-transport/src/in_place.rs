//! Reading whole frames in place.
//!
//! The engine's tightest loops are compiled once for each kind of lane, so a transport hands its lane to
//! the loop, and not the other way round.

use selvedge_memory::Source;

use crate::{Header, LaneId, Transport};

/// One lane's input, between two frames.
pub trait FrameSource {
    /// Shows `take` the next frame, if all of it has arrived in one piece, and so on for as long as it
    /// returns true, and returns how many that was. A frame that it refuses may be shown again.
    fn read_in_place(self, take: impl FnMut(&Header, Source<'_>) -> bool) -> u32;
}

/// Something to be done with a [`FrameSource`] of any kind.
pub trait FrameSink {
    /// What comes of it. The default stands for a lane that has no input.
    type Outcome: Default;

    /// Does it.
    fn run(self, source: impl FrameSource) -> Self::Outcome;
}

/// The sink that only calls [`FrameSource::read_in_place`].
pub(crate) struct Each<F>(pub F);

impl<F: FnMut(&Header, Source<'_>) -> bool> FrameSink for Each<F> {
    type Outcome = u32;

    #[inline(always)]
    fn run(self, source: impl FrameSource) -> u32 {
        source.read_in_place(self.0)
    }
}

/// Input that comes as runs of bytes, in which frames lie end to end.
pub(crate) trait Runs {
    /// The longest payload that follows its header directly.
    const LONGEST: usize = usize::MAX;

    /// As [`Transport::arrived`].
    fn arrived(&mut self, passed: usize) -> Source<'_>;
}

impl<T: Transport + ?Sized> Runs for (&mut T, LaneId) {
    #[inline(always)]
    fn arrived(&mut self, passed: usize) -> Source<'_> {
        self.0.arrived(self.1, passed)
    }
}

/// The frame source for [`Runs`].
pub(crate) struct Stream<R>(pub R);

impl<R: Runs> FrameSource for Stream<R> {
    #[inline(always)]
    fn read_in_place(mut self, mut take: impl FnMut(&Header, Source<'_>) -> bool) -> u32 {
        let (mut count, mut run) = (0, self.0.arrived(0));
        while let Some(header) = run.first()
            && let (header, rest) = (Header::decode(&header), run.skip(Header::LEN))
            && let len = header.len as usize
            && len <= rest.len().min(R::LONGEST)
            && take(&header, rest.take(len))
        {
            (count, run) = (count + 1, self.0.arrived(Header::LEN + len));
        }
        count
    }
}
