//! Staging: a stream of our own, and two pinned buffers. The GPU fills or empties one while the CPU
//! works on the other.

use selvedge_memory::{Mapping, Source, Target};
use std::io;

use super::context::Home;
use super::driver::{self, Stream, call};

const HALF: usize = 128 << 10;

pub struct StagingStream {
    stream: Stream,
    /// Our own mapping, so that it outlives the context if the program destroys that.
    memory: Mapping,
    pinned: bool,
    /// A wait has failed, so the GPU may still be using the memory.
    pub unsettled: bool,
    /// It serves virtual or pooled memory, whose pages may be the host's.
    has_any_pages: bool,
    pub home: Home,
}

#[derive(Clone, Copy)]
enum Direction {
    ToHost,
    ToDevice,
    OnDevice,
}

/// Every method that copies must be called with the stream's context current.
impl StagingStream {
    pub fn new(home: Home, has_any_pages: bool) -> io::Result<Self> {
        let (driver, _entered) = (home.driver, home.enter()?);
        let memory = Mapping::private(2 * HALF, false)?;
        let mut staging =
            Self { stream: 0, memory, pinned: false, unsettled: false, has_any_pages, home };
        // SAFETY: it owns the mapping, and a forked child never uses a staging stream.
        unsafe {
            // Non-blocking, or it would wait for kernels that may be waiting for this message.
            call!(driver, cuStreamCreate(&mut staging.stream, driver::STREAM_NON_BLOCKING))?;
            let flags = driver::HOST_REGISTER_PORTABLE;
            let pinned = call!(driver, cuMemHostRegister_v2(staging.half(0), 2 * HALF, flags));
            staging.pinned =
                pinned.inspect_err(|error| log::info!("staging is slower: {error}")).is_ok();
        }
        Ok(staging)
    }

    /// The buffer for the piece that starts `offset` bytes into a copy.
    fn half(&self, offset: usize) -> *mut u8 {
        self.memory.start().as_ptr().wrapping_add(offset % (2 * HALF))
    }

    fn wait(&mut self) -> io::Result<()> {
        let driver = self.home.driver;
        // SAFETY: the stream is alive.
        let result = unsafe { call!(driver, cuStreamSynchronize(self.stream)) };
        self.unsettled = result.is_err();
        result
    }

    /// # Safety
    /// A half that is named stays untouched until the next wait has returned. The driver checks the rest.
    unsafe fn start(&self, way: Direction, to: usize, from: usize, len: usize) -> io::Result<()> {
        let (driver, stream) = (self.home.driver, self.stream);
        // SAFETY: the caller's promise.
        unsafe {
            match way {
                _ if self.has_any_pages => call!(driver, cuMemcpyAsync(to, from, len, stream)),
                Direction::ToHost => call!(driver, cuMemcpyDtoHAsync_v2(to, from, len, stream)),
                Direction::ToDevice => call!(driver, cuMemcpyHtoDAsync_v2(to, from, len, stream)),
                Direction::OnDevice => call!(driver, cuMemcpyDtoDAsync_v2(to, from, len, stream)),
            }
        }
    }

    pub fn load(&mut self, from: usize, to: Target<'_>) -> io::Result<()> {
        let fetch = |staging: &Self, offset: usize| match to.skip(offset).take(HALF).len() {
            0 => Ok(()),
            // SAFETY: that half is idle, and the driver checks the device address.
            len => unsafe {
                staging.start(Direction::ToHost, staging.half(offset).addr(), from + offset, len)
            },
        };
        fetch(self, 0)?;
        for offset in (0..to.len()).step_by(HALF) {
            self.wait()?;
            fetch(self, offset + HALF)?;
            // SAFETY: this half has been filled, and the GPU is now at the other.
            to.skip(offset).copy_from(unsafe { Source::from_raw(self.half(offset), HALF) });
        }
        Ok(())
    }

    pub fn store(&mut self, to: usize, from: Source<'_>) -> io::Result<()> {
        for offset in (0..from.len()).step_by(HALF) {
            // SAFETY: the GPU is at the other half, if at either.
            let len =
                unsafe { Target::from_raw(self.half(offset), HALF) }.copy_from(from.skip(offset));
            if offset > 0 {
                self.wait()?;
            }
            // SAFETY: the half stays untouched until the next wait has returned.
            unsafe { self.start(Direction::ToDevice, to + offset, self.half(offset).addr(), len) }?;
        }
        self.wait()
    }

    pub fn copy(&mut self, to: usize, from: usize, len: usize) -> io::Result<()> {
        // SAFETY: the driver checks both device addresses.
        unsafe { self.start(Direction::OnDevice, to, from, len) }?;
        self.wait()
    }
}

impl Drop for StagingStream {
    fn drop(&mut self) {
        let Some(_entered) = self.home.enter_to_release() else { return };
        let driver = self.home.driver;
        // SAFETY: this owns the stream and the pin.
        unsafe {
            if self.stream != 0 {
                (driver.cuStreamSynchronize)(self.stream);
                (driver.cuStreamDestroy_v2)(self.stream);
            }
            if self.pinned {
                (driver.cuMemHostUnregister)(self.half(0));
            }
        }
    }
}
