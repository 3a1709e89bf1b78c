//! Copies that the program makes for us.

use std::io;
use std::sync::Arc;

use selvedge_process::locked;

use crate::Gpu;
use crate::address::COPIERS;
use crate::device::Host;

impl Gpu {
    /// Makes `copier` do the copies of every buffer whose policy has the result's number.
    pub fn add_override(&self, copier: Arc<Copier>) -> io::Result<Override> {
        let runtime = self.runtime()?;
        let mut copiers = locked(&runtime.copiers);
        let index = copiers.iter().position(Option::is_none).unwrap_or(copiers.len());
        if index + 1 >= COPIERS {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let len = copiers.len().max(index + 1);
        copiers.resize(len, None);
        copiers[index] = Some(copier);
        Ok(Override { index, gpu: Self::holding(runtime.clone()) })
    }
}

/// The program's own way to copy, given a GPU's number and an address there.
pub type Copier = dyn Fn(i32, usize, Host<'_>) -> io::Result<()> + Send + Sync;

/// Keeps a [`Copier`] in use.
pub struct Override {
    index: usize,
    gpu: Gpu,
}

impl Override {
    /// The value for [`crate::Policy::copier`].
    pub fn number(&self) -> u16 {
        self.index as u16 + 1
    }
}

impl Drop for Override {
    fn drop(&mut self) {
        if let Ok(runtime) = self.gpu.runtime() {
            locked(&runtime.copiers)[self.index] = None;
        }
    }
}
