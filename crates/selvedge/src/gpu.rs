//! Buffers in GPU memory.

use selvedge_engine::{self as engine, Buffer, staging};

use crate::error::During;
use crate::memory::sealed::Lend;
use crate::{Memory, MemoryMut, Result};

/// Bytes on a CUDA GPU. It can be sent, received, read, written and exposed like a `Vec<u8>`.
pub struct GpuBuffer(selvedge_gpu::Owned);

impl GpuBuffer {
    /// `Ok` if this process can use a GPU, and otherwise the reason why not.
    pub fn availability() -> std::result::Result<(), String> {
        selvedge_gpu::availability()
    }

    /// `len` zeroed bytes on GPU number `gpu`, in its primary context.
    pub fn new(gpu: u16, len: usize) -> Result<Self> {
        selvedge_gpu::Owned::new(gpu.into(), len).map(Self).during("allocate GPU memory")
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.0.buffer().len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its `CUdeviceptr`, for kernels. They must have finished before an operation is given the buffer.
    pub fn device_address(&self) -> u64 {
        self.0.buffer().unmarked_address() as u64
    }

    fn part(&self, offset: usize, len: usize) -> engine::Result<Buffer> {
        let mut rest = self.0.buffer();
        rest.split_to(offset);
        let part = rest.split_to(len);
        if part.len() == len { Ok(part) } else { Err(engine::Error::Lengths) }
    }

    /// Fills `bytes` from `offset` on.
    pub fn read_at(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let read =
            self.part(offset, bytes.len()).and_then(|part| staging::read(&part, 0, bytes.into()));
        read.map(drop).during("copy out of GPU memory")
    }

    /// Puts `bytes` at `offset`.
    pub fn write_at(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let written =
            self.part(offset, bytes.len()).and_then(|part| staging::write(&part, 0, bytes.into()));
        written.map(drop).during("copy into GPU memory")
    }
}

impl std::fmt::Debug for GpuBuffer {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "GpuBuffer({} bytes at {:#x})", self.len(), self.device_address())
    }
}

// SAFETY: the bytes are on the GPU, and this value is their only owner.
unsafe impl Lend for GpuBuffer {
    unsafe fn lend(this: *mut Self) -> Buffer {
        // SAFETY: the caller's promise.
        unsafe { (*this).0.buffer() }
    }
}

impl Memory for GpuBuffer {}
/// The compiler suggests only `Vec<u8>` to someone who has passed the wrong kind of bytes.
#[diagnostic::do_not_recommend]
impl MemoryMut for GpuBuffer {}
