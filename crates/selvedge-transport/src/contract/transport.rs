//! What every transport does.

use std::io;
use std::net::IpAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use rustix::event::epoll::EventFlags;
use selvedge_memory::{Source, Target};
use selvedge_process::Descriptor;
use selvedge_protocol::handshake::Role;

use crate::in_place::{Each, FrameSink, Stream};
use crate::{Arrivals, Events, Header, LaneId, LaneLimits, Mark, OneSided, Readiness};

/// The socket on which a lane's handshake runs. It stays open, so that the peer's death is seen.
pub struct Socket {
    /// A transport may keep it, and carry frames or wake-ups on it.
    pub descriptor: Arc<Descriptor>,
    /// Our address on it, if it is a TCP socket.
    pub local: Option<IpAddr>,
    /// The peer's process if it is a Unix socket, or 0 for one that we cannot see.
    pub pid: Option<i32>,
    /// What came beside the peer's lane address: its [`Transport::files`].
    pub files: Vec<OwnedFd>,
    /// From [`Transport::attach`] on: another way leads to the peer, so a short silence is
    /// [`crate::Fault::Silent`].
    pub has_spare: bool,
}

/// All of an endpoint's lanes of one kind. No call waits for a peer unless it says so.
///
/// A frame is a [`Header`], taken and given whole, then `len` bytes of payload, in any number of
/// steps. No pointer to a payload is kept after a call returns. A lane that is unknown, is not up or
/// has failed takes and gives nothing.
///
/// A lane is made by [`Transport::open`] at both ends, [`Transport::confirm`] at the dialler's, and
/// [`Transport::attach`] at both. If a step fails, the lane uses TCP where both ends allow it, and is
/// otherwise dialled again a few times. Lane addresses are at most 4096 bytes, and are unchecked input.
#[expect(unused_variables, reason = "the defaults do nothing")]
pub trait Transport: OneSided {
    // Making lanes.

    /// Comes before any lane. Unless `may_sleep`, [`Transport::arm`] serves only the service thread.
    fn prepare(&mut self, may_sleep: bool) {}

    /// Makes our half of a lane, and returns its lane address. The acceptor also joins it to `theirs`.
    fn open(
        &mut self,
        lane: LaneId,
        socket: &Socket,
        theirs: Option<&[u8]>,
    ) -> io::Result<Vec<u8>> {
        Ok(Vec::new())
    }

    /// What to send beside a half's lane address, on a Unix socket.
    fn files(&self, lane: LaneId) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// Joins the dialler's half to the acceptor's. False means that it is to be asked again soon.
    fn confirm(&mut self, lane: LaneId, socket: &Socket, theirs: &[u8]) -> io::Result<bool> {
        Ok(true)
    }

    /// The lane is up, and may be reported down from now on. If it `is_own`, it leads to this endpoint.
    fn attach(&mut self, lane: LaneId, socket: &Socket, role: Role, is_own: bool) {}

    /// A lane's transport's name and sizes.
    fn limits(&self, lane: LaneId) -> LaneLimits;

    // Frames.

    /// Takes `header` and as much as fits of `payload`, which is all `header.len` bytes, and returns
    /// how many of those. `None` means that nothing was taken; the engine tries again after a poll.
    fn start(&mut self, lane: LaneId, header: &Header, payload: &[Source<'_>]) -> Option<usize>;

    /// Whether a frame of `len` bytes would be taken whole. See [`LaneLimits::eager_if_room`].
    fn has_room(&mut self, lane: LaneId, len: usize) -> bool {
        false
    }

    /// Comes just before [`Transport::start`] for a message that will not complete until it has departed. So it
    /// may wait for a flush even if it is the first of a burst.
    fn note_awaited(&mut self, lane: LaneId) {}

    /// Takes as much as fits of `payload`, which is all that is left of the frame.
    fn resume(&mut self, lane: LaneId, payload: &[Source<'_>]) -> usize;

    /// Pushes out whatever was gathered. Called at the end of each round of progress.
    fn flush(&mut self) {}

    /// The mark of all that a lane has taken so far.
    fn taken(&mut self, lane: LaneId) -> Mark;

    /// The mark of what no longer needs this process in order to arrive. If that is not all, the rest is
    /// hurried along, and [`Transport::arm`] covers its leaving. It may be asked until the lane is closed.
    fn departed(&mut self, lane: LaneId) -> Mark;

    /// Looks for input, finished copies and failures. The engine handles every event before it
    /// polls again.
    fn poll(&mut self, events: &mut Events);

    /// The next frame's header, once the last frame's payload has all been read.
    fn header(&mut self, lane: LaneId) -> Option<Header>;

    /// On a lane to stock libfabric: gives the `MESSAGE` that was just read as `RTS`, and pauses the lane's
    /// input until that has been answered.
    fn defer(&mut self, lane: LaneId) -> Option<Header> {
        None
    }

    /// Fills as much of `target` as has arrived, and returns how many bytes. `target` is never longer
    /// than the rest of the payload. A short count means that there is no more for now.
    fn read(&mut self, lane: LaneId, target: Target<'_>) -> usize;

    /// The engine has read all that it was given after [`crate::Event::Readable`].
    fn finish(&mut self, lane: LaneId, events: &mut Events) {}

    /// Frees a lane, and asks back the memory of its offers, copies and accesses. It may come at any step
    /// of the lane's making.
    fn close(&mut self, lane: LaneId);

    /// Whether everything taken so far would still reach its peer if all lanes closed now.
    fn is_drained(&mut self) -> bool;

    /// Prepares for sleep: from now until the next poll, anything that calls for one makes the wait
    /// descriptor readable, room on a lane that refused bytes included. False means poll first.
    fn arm(&mut self) -> bool;

    // Polling.

    /// Descriptors that become readable as [`Transport::arm`] promises, and how to watch each. They are asked for before
    /// each sleep that follows a new lane, so a device may be opened late, and stay open until the transport is dropped.
    fn wait_descriptors(&self) -> Vec<(BorrowedFd<'_>, EventFlags)> {
        Vec::new()
    }

    /// One of those descriptors is readable: the transport clears it. A poll follows.
    fn woken(&mut self) {}

    /// A lane's socket is ready. False means that the transport does not use it, and needs only
    /// [`Transport::hang_up`].
    fn on_socket(&mut self, lane: LaneId, flags: EventFlags, events: &mut Events) -> bool {
        false
    }

    /// The peer's socket has closed. Later polls deliver what had arrived, then `Down`.
    fn hang_up(&mut self, lane: LaneId) {}

    /// Housekeeping, once in a thousand polls. It `is_forced` after a sleep and at each timer.
    fn sweep(&mut self, is_forced: bool, events: &mut Events) {}

    /// When it needs a forced poll even if the program makes none, as for bytes that wait for room.
    fn next_timer(&self) -> Option<Instant> {
        None
    }

    // Fast paths, for frames that come and go in one piece. The defaults decline.

    /// A cheap check for input, which queues no event. Whatever it leaves unreported, a later poll reports.
    fn poll_ready(&mut self) -> Readiness {
        Readiness::Unsure
    }

    /// The same for an adapter, which may have more to tell, and then gives a value of its own and not `spare`.
    fn poll_arrivals<'a>(&'a mut self, spare: &'a mut Arrivals) -> &'a mut Arrivals {
        spare.readiness = self.poll_ready();
        spare
    }

    /// Moves past `passed` bytes of the run that it last gave, and gives the next run of a lane's input, in
    /// place. It serves for reading in place, where frames lie end to end.
    fn arrived(&mut self, lane: LaneId, passed: usize) -> Source<'_> {
        Source::EMPTY
    }

    /// The kind of a lane's next frame, if it has begun to arrive. Within a frame it means nothing.
    fn upcoming(&mut self, lane: LaneId) -> Option<u8> {
        self.arrived(lane, 0).first().map(|[kind]| kind)
    }

    /// Runs `sink` on a lane's input. It is called between frames, with or without an event.
    fn read_in_place_with<S: FrameSink>(&mut self, lane: LaneId, sink: S) -> S::Outcome
    where
        Self: Sized,
    {
        sink.run(Stream((self, lane)))
    }

    /// [`crate::FrameSource::read_in_place`], in the same way.
    #[inline(always)]
    fn read_in_place(&mut self, lane: LaneId, take: impl FnMut(&Header, Source<'_>) -> bool) -> u32
    where
        Self: Sized,
    {
        self.read_in_place_with(lane, Each(take))
    }

    /// Whether input that is left unread after its event costs nothing and is reported again.
    fn keeps_input(&self, lane: LaneId) -> bool {
        false
    }

    /// The header of a lane's next frame, if the next poll would report that again, even at some cost. It is called
    /// between frames, and is only a hint: the header has yet to be read and checked.
    fn preview(&mut self, lane: LaneId) -> Option<Header> {
        None
    }

    /// Comes after a frame has been answered by itself. If another is there already, they are not taking turns.
    fn note_lone_answer(&mut self, lane: LaneId) {}

    /// Spins for some microseconds until a full lane has room, which costs less than queueing if the peer
    /// is reading.
    fn await_room(&mut self, lane: LaneId) -> bool {
        false
    }

    /// As [`Transport::start`], on a lane that delivers at once, for a payload of at most 32 bytes. `fill`
    /// writes that at the start of room for that many. It takes all or nothing, and only if that is quick.
    fn start_short(&mut self, lane: LaneId, header: &Header, fill: impl FnOnce(Target<'_>)) -> bool
    where
        Self: Sized,
    {
        false
    }

    /// As [`Transport::start`], but it takes all or nothing, and only if that is quick.
    fn start_whole(&mut self, lane: LaneId, header: &Header, payload: Source<'_>) -> bool {
        false
    }

    /// [`Transport::start_whole`], for a payload that is a few words and then a `body`. It spares the caller a copy, and
    /// only shared memory has it.
    fn start_behind(
        &mut self,
        lane: LaneId,
        header: &Header,
        lead: [u64; 3],
        body: Source<'_>,
    ) -> bool {
        false
    }

    /// [`Transport::start_short`] on any other lane, for the frame in its wire form. It gives the mark behind
    /// the frame. If that `is_awaited`, [`Transport::departed`] will soon be asked about it.
    fn start_frame(&mut self, lane: LaneId, frame: Source<'_>, is_awaited: bool) -> Option<Mark> {
        None
    }
}
