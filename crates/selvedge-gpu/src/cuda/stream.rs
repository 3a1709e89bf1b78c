//! A stream of our own, with events for its marks.

use std::collections::VecDeque;
use std::io::{self, Result};
use std::sync::Arc;

use super::context::Home;
use super::driver::{self, Entered, Event, call};
use crate::device::{Stream, Waiter, Way};

struct Handle {
    stream: driver::Stream,
    home: Home,
}

impl Handle {
    fn enter(&self) -> Result<Entered> {
        self.home.enter_to_release().ok_or_else(|| io::Error::other("the CUDA context has gone"))
    }

    fn wait(&self) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the stream is alive.
        unsafe { call!(self.home.driver, cuStreamSynchronize(self.stream)) }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let Ok(_entered) = self.enter() else { return };
        // SAFETY: this owns the stream.
        unsafe { (self.home.driver.cuStreamDestroy_v2)(self.stream) };
    }
}

pub struct CudaStream {
    handle: Arc<Handle>,
    /// Oldest first, each with its number. One that could not be recorded has no event.
    marks: VecDeque<(Option<Event>, u64)>,
    spare: Vec<Event>,
    /// It serves virtual or pooled memory, whose pages may be the host's.
    has_any_pages: bool,
}

impl CudaStream {
    pub fn new(home: Home, has_any_pages: bool) -> Result<Self> {
        let (_entered, mut stream) = (home.enter()?, 0);
        // SAFETY: the call writes one value. A stream that blocks would wait for the program's kernels.
        unsafe { call!(home.driver, cuStreamCreate(&mut stream, driver::STREAM_NON_BLOCKING)) }?;
        let handle = Arc::new(Handle { stream, home });
        Ok(Self { handle, marks: VecDeque::new(), spare: Vec::new(), has_any_pages })
    }

    fn record(&mut self) -> Result<Event> {
        let (driver, _entered) = (self.handle.home.driver, self.handle.enter()?);
        let mut event = self.spare.pop().unwrap_or(0);
        // SAFETY: the first call writes one value, and the second is given a live event and stream.
        unsafe {
            if event == 0 {
                call!(driver, cuEventCreate(&mut event, driver::EVENT_DISABLE_TIMING))?;
            }
            call!(driver, cuEventRecord(event, self.handle.stream))
                .inspect_err(|_| self.spare.push(event))
        }
        .map(|()| event)
    }
}

impl Stream for CudaStream {
    fn is_alive(&self) -> bool {
        self.handle.home.is_alive()
    }

    unsafe fn start(&mut self, way: Way, to: usize, from: usize, len: usize) -> Result<()> {
        let (driver, stream, _entered) =
            (self.handle.home.driver, self.handle.stream, self.handle.home.enter()?);
        // SAFETY: the caller's promise for host memory. The driver checks the rest.
        unsafe {
            match way {
                _ if self.has_any_pages => call!(driver, cuMemcpyAsync(to, from, len, stream)),
                Way::ToHost => call!(driver, cuMemcpyDtoHAsync_v2(to, from, len, stream)),
                Way::ToDevice => call!(driver, cuMemcpyHtoDAsync_v2(to, from, len, stream)),
                Way::OnDevice => call!(driver, cuMemcpyDtoDAsync_v2(to, from, len, stream)),
            }
        }
    }

    fn mark(&mut self, number: u64) {
        let event = self.record().ok();
        self.marks.push_back((event, number));
    }

    fn passed(&mut self) -> Result<Option<u64>> {
        let Some(&(event, number)) = self.marks.front() else { return Ok(None) };
        let (driver, _entered) = (self.handle.home.driver, self.handle.enter()?);
        let is_answer = |status: &_| matches!(*status, 0 | driver::NOT_READY);
        // SAFETY: the event and the stream are alive. An idle stream has passed every mark.
        let status = unsafe {
            let status = event.map(|event| (driver.cuEventQuery)(event)).filter(is_answer);
            status.unwrap_or_else(|| (driver.cuStreamQuery)(self.handle.stream))
        };
        if status == driver::NOT_READY {
            return Ok(None);
        }
        driver.check("cuStreamQuery", status)?;
        self.marks.pop_front();
        self.spare.extend(event);
        Ok(Some(number))
    }

    fn wait(&mut self) -> Result<()> {
        self.spare.extend(self.marks.drain(..).filter_map(|(event, _)| event));
        self.handle.wait()
    }

    fn waiter(&self) -> Waiter {
        let handle = self.handle.clone();
        Box::new(move || handle.wait())
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        let Ok(_entered) = self.handle.enter() else { return };
        let _ = self.wait();
        let driver = self.handle.home.driver;
        // SAFETY: this owns the events.
        self.spare.iter().for_each(|&event| _ = unsafe { (driver.cuEventDestroy_v2)(event) });
    }
}
