//! Memory that peers read and write without the program's taking part.

use std::time::{Duration, Instant};

use selvedge_engine::{
    self as engine, Attachment, Buffer, Counter, Gate, Region, Span, flags, staging,
};

use crate::error::During;
use crate::{Endpoint, Memory, MemoryMut, Peer, Pending, Result};

/// What peers may do to exposed memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Read it.
    Read,
    /// Write it.
    Write,
    /// Both, which atomics need.
    ReadWrite,
}

/// What a peer needs in order to reach an [`Exposed`]. Whoever has it has the access, and it cannot be
/// guessed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteMemory {
    key: u64,
    len: u64,
}

impl RemoteMemory {
    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A form to send in a message.
    pub fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.len) << 64 | u128::from(self.key)).to_le_bytes()
    }

    /// Undoes [`RemoteMemory::to_bytes`].
    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        let both = u128::from_le_bytes(bytes);
        Self { key: both as u64, len: (both >> 64) as u64 }
    }

    pub(crate) fn span(self, offset: usize, len: usize) -> [Span; 1] {
        [Span { address: offset as u64, len: len as u64, key: self.key }]
    }
}

/// A buffer that peers can reach until this is dropped or [`Exposed::into_inner`] is called.
///
/// They may change it at any moment, so it lends no slice. A copy in or out that overlaps a peer's write
/// may get a mixture of old and new bytes.
pub struct Exposed<B> {
    /// First, so that peers lose the memory before it is freed.
    region: Region,
    view: Buffer,
    /// Just one, on the heap because an array would move with this.
    memory: Vec<B>,
    gate: Gate,
    writes: std::sync::Arc<Counter>,
    _driven: Attachment,
}

impl<B: MemoryMut> Exposed<B> {
    /// Puts `bytes` at `offset`.
    pub fn write_at(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let written =
            self.with_part((offset, bytes.len()), |part| match part.first_target(part.len()) {
                Some(target) => Ok(target.copy_volatile_from(bytes.into())),
                None => staging::write(part, 0, bytes.into()),
            });
        written.during("copy into exposed memory")
    }
}

impl<B: Memory> Exposed<B> {
    /// What to give to peers.
    pub fn remote(&self) -> RemoteMemory {
        RemoteMemory { key: self.region.key(), len: self.view.len() as u64 }
    }

    /// Runs `copy` on a part, and for host memory while no thread here serves a peer. A peer's own process
    /// or adapter may still reach that meanwhile, so its copies are volatile.
    fn with_part(
        &self,
        (offset, len): (usize, usize),
        copy: impl FnOnce(&Buffer) -> engine::Result<usize>,
    ) -> engine::Result {
        let part = Some(self.view.slice(offset, len)).filter(|part| part.len() == len);
        let part = part.filter(|_| offset <= self.view.len()).ok_or(engine::Error::Lengths)?;
        match part.has_device_memory() {
            true => copy(&part).map(drop),
            false => self.gate.exclusively(|| copy(&part))?.map(drop),
        }
    }

    /// Fills `bytes` from `offset` on.
    pub fn read_at(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let read = self.with_part((offset, bytes.len()), |part| match part.as_source() {
            Some(source) => Ok(engine::Target::from(bytes).copy_volatile_from(source)),
            None => staging::read(part, 0, bytes.into()),
        });
        read.during("copy out of exposed memory")
    }

    /// Makes progress, and returns how many writes and atomics peers have finished here.
    pub fn writes(&self) -> u64 {
        self.writes.read()
    }

    /// Blocks until [`Exposed::writes`] reaches `count`, or for at most `timeout`.
    pub fn wait_for_writes(&self, count: u64, timeout: Option<Duration>) -> Result<()> {
        let start = Instant::now();
        loop {
            let left = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
            match self.writes.wait(count, left) {
                Err(engine::Error::Interrupted) => {}
                waited => return waited.during("wait for writes"),
            }
        }
    }

    /// Shuts peers out, and gives the buffer back. Whatever they had in flight fails.
    pub fn into_inner(mut self) -> B {
        drop(self.region);
        self.memory.remove(0)
    }
}

/// Each of these ends once the peer has carried it out.
impl Endpoint {
    /// Lets peers that are given its [`Exposed::remote`] reach `buffer`.
    pub fn expose<B: MemoryMut>(&self, buffer: B, access: Access) -> Result<Exposed<B>> {
        let rights = match access {
            Access::Read => flags::REMOTE_READ,
            Access::Write => flags::REMOTE_WRITE,
            Access::ReadWrite => flags::REMOTE_READ | flags::REMOTE_WRITE,
        };
        self.register(buffer, rights)
    }

    /// Lets peers read bytes that the program may go on sharing, such as a `Bytes` or an `Arc<[u8]>`. Nothing
    /// is copied.
    pub fn expose_read_only<B: Memory>(&self, buffer: B) -> Result<Exposed<B>> {
        self.register(buffer, flags::REMOTE_READ)
    }

    fn register<B: Memory>(&self, buffer: B, rights: u64) -> Result<Exposed<B>> {
        let mut memory = vec![buffer];
        // SAFETY: the value that is returned keeps the memory until its region has closed. Only a
        // `MemoryMut` comes with the right to write.
        let (shared, view) =
            unsafe { (B::lend(memory.as_mut_ptr()), B::lend(memory.as_mut_ptr())) };
        let writes = Counter::new(true);
        let _driven = writes.attach(self.0.engine.driver()).during("expose memory")?;
        let region = self.0.domain.register(shared, 0, rights, None).during("expose memory")?;
        region.bind_counter(writes.clone()).during("expose memory")?;
        Ok(Exposed { region, view, memory, gate: self.0.engine.gate(), writes, _driven })
    }

    /// Fills `buffer` from the peer's memory at `offset`.
    pub fn read<B: MemoryMut>(
        &self,
        from: Peer,
        memory: RemoteMemory,
        offset: usize,
        buffer: B,
    ) -> Pending<'_, B> {
        Pending::lending(self, "read a peer's memory", (buffer, B::IS_INLINE), |buffer| {
            // SAFETY: the operation keeps the buffer until it has ended.
            self.access(from, memory, offset, unsafe { B::lend(buffer) }, engine::Sender::read)
        })
    }

    /// Puts all of `buffer` in the peer's memory at `offset`.
    pub fn write<B: Memory>(
        &self,
        to: Peer,
        memory: RemoteMemory,
        offset: usize,
        buffer: B,
    ) -> Pending<'_, B> {
        Pending::lending(self, "write a peer's memory", (buffer, B::IS_INLINE), |buffer| {
            // SAFETY: the operation keeps the buffer until it has ended, and only reads it.
            self.access(to, memory, offset, unsafe { B::lend(buffer) }, engine::Sender::write)
        })
    }

    fn access(
        &self,
        Peer(to): Peer,
        memory: RemoteMemory,
        offset: usize,
        buffer: Buffer,
        start: fn(&engine::Sender, &mut engine::Rma, &[Span]) -> engine::Result,
    ) -> engine::Result<usize> {
        let (spans, flags) = (memory.span(offset, buffer.len()), flags::COMPLETION);
        let mut rma = engine::Rma { buffer, to, flags, ..Default::default() };
        self.0.tracker.transmit(to, move |sender, context| {
            rma.context = context;
            start(sender, &mut rma, &spans)
        })
    }
}
