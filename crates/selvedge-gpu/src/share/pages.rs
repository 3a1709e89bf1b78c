//! Host pages that two processes map, and that each has pinned for its own GPU.

use std::io;
use std::ops::Range;

use selvedge_memory::SharedMapping;
use selvedge_process::Descriptor;

use crate::device::{Block, Device, Site};

/// The size of every such run of pages.
pub const LEN: usize = 8 << 20;

/// The pin is dropped first.
pub struct Pages {
    pin: Box<dyn Block>,
    _mapping: SharedMapping,
}

impl Pages {
    /// New ones, and the file through which the peer opens them.
    pub fn create(device: &dyn Device, site: Site) -> io::Result<(Box<dyn Block>, Descriptor)> {
        let (mapping, file) = SharedMapping::create("selvedge-relay", LEN, LEN)?;
        Ok((Self::pin(device, site, mapping)?, file))
    }

    pub fn open(device: &dyn Device, site: Site, file: &Descriptor) -> io::Result<Box<dyn Block>> {
        Self::pin(device, site, SharedMapping::map(file, LEN)?)
    }

    fn pin(device: &dyn Device, site: Site, mapping: SharedMapping) -> io::Result<Box<dyn Block>> {
        let start = mapping.start().as_ptr().expose_provenance();
        // SAFETY: the result keeps the mapping for longer than the pin.
        let pin = unsafe { device.pin(site, start..start + LEN) }?;
        Ok(Box::new(Self { pin, _mapping: mapping }))
    }
}

impl Block for Pages {
    fn range(&self) -> Range<usize> {
        self.pin.range()
    }

    fn is_alive(&self) -> bool {
        self.pin.is_alive()
    }
}
