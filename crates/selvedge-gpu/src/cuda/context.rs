//! The program's contexts, in which our streams and imports live. Only an allocation of our own starts one.

use std::ffi::c_int;
use std::io;

use selvedge_process::stdio::Placeholders;

use super::driver::{Context, Driver, Entered, call};
use crate::device::Site;

/// A context, remembered well enough to tell if the program has since destroyed it.
pub struct Home {
    pub driver: &'static Driver,
    pub context: Context,
    id: Option<u64>,
    /// The GPU whose primary context this is, if we hold a reference to it.
    retained: Option<c_int>,
}

impl Home {
    /// Memory from a pool or the virtual-memory API belongs to no context, and uses the primary one.
    pub fn of(driver: &'static Driver, site: Site) -> io::Result<Self> {
        Self::new(driver, site.ordinal, site.context)
    }

    /// A GPU's primary context, which is started if need be and then stays, as CUDA's runtime leaves it.
    pub fn lasting(driver: &'static Driver, ordinal: c_int) -> io::Result<Self> {
        let mut home = Self::new(driver, ordinal, 0)?;
        home.retained = None;
        Ok(home)
    }

    fn new(driver: &'static Driver, ordinal: c_int, mut context: Context) -> io::Result<Self> {
        let mut retained = None;
        if context == 0 {
            // Starting a context opens the GPU's files.
            let (device, _placeholders) = (retained.insert(0), Placeholders::new());
            // SAFETY: each call writes one value.
            unsafe {
                call!(driver, cuDeviceGet(device, ordinal))?;
                call!(driver, cuDevicePrimaryCtxRetain(&mut context, *device))?;
            }
        }
        Ok(Self { driver, context, id: id_of(driver, context), retained })
    }

    /// False if the context has gone, and taken everything in it along. `cudaDeviceReset` leaves a new one at
    /// the same address.
    pub fn is_alive(&self) -> bool {
        self.id.is_none() || id_of(self.driver, self.context) == self.id
    }

    pub fn enter(&self) -> io::Result<Entered> {
        if !self.is_alive() {
            return Err(io::Error::other("the CUDA context has been destroyed"));
        }
        self.driver.enter(self.context)
    }

    /// A failure here is a leak and cannot be reported, so it is tried twice.
    pub fn enter_to_release(&self) -> Option<Entered> {
        self.enter().or_else(|_| self.enter()).ok()
    }
}

fn id_of(driver: &Driver, context: Context) -> Option<u64> {
    let mut id = 0;
    // SAFETY: the call writes one value, and reports a context that has been destroyed.
    (unsafe { driver.cuCtxGetId?(context, &mut id) } == 0).then_some(id)
}

impl Drop for Home {
    fn drop(&mut self) {
        if let Some((device, release)) = self.retained.zip(self.driver.cuDevicePrimaryCtxRelease_v2)
        {
            // SAFETY: this undoes the call in `new`.
            unsafe { release(device) };
        }
    }
}
