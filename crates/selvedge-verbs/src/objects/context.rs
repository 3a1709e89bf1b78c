//! The list of devices, and an open one.

use std::io;
use std::os::fd::BorrowedFd;

use selvedge_process::opening_between_forks;

use super::Owned;
use crate::failure::{check, created};
use crate::ffi::{self, Verbs};

/// The host's RDMA devices at one moment.
pub struct Listing {
    verbs: &'static Verbs,
    devices: *mut *mut ffi::Device,
    count: usize,
}

impl Listing {
    pub fn new() -> io::Result<Self> {
        let (verbs, mut count) = (Verbs::get()?, 0);
        // SAFETY: `count` is valid for the write.
        let list =
            || created("ibv_get_device_list", unsafe { (verbs.ibv_get_device_list)(&mut count) });
        let devices = opening_between_forks(list)?;
        Ok(Self { verbs, devices, count: count.max(0) as usize })
    }

    fn devices(&self) -> impl Iterator<Item = *mut ffi::Device> {
        // SAFETY: the list has `count` entries, which live until it is freed.
        (0..self.count).map(|index| unsafe { *self.devices.add(index) })
    }

    /// Each device's name and transport type.
    pub fn names(&self) -> impl Iterator<Item = (String, i32)> {
        // SAFETY: as in `devices`.
        self.devices()
            .map(|device| unsafe { (ffi::text(&(*device).name), (*device).transport_type) })
    }

    /// A context of our own, shared with no other library and no other process.
    pub fn open(&self, name: &str) -> io::Result<Context> {
        let Some((device, _)) = self.devices().zip(self.names()).find(|(_, (n, _))| n == name)
        else {
            return Err(io::Error::new(io::ErrorKind::NotFound, format!("{name} has gone")));
        };
        let verbs = self.verbs;
        // SAFETY: the device is in a list that is still allocated.
        let open = || unsafe { (verbs.ibv_open_device)(device) };
        let raw = Owned::new("ibv_open_device", verbs.ibv_close_device, open)?;
        let mut limits = ffi::DeviceAttributes::default();
        // SAFETY: the context is open, and `limits` is valid for the write.
        check("ibv_query_device", unsafe { (verbs.ibv_query_device)(raw.pointer, &mut limits) })?;
        Ok(Context { raw, verbs, limits, name: name.to_owned() })
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        // SAFETY: this value owns the list. Open contexts keep their own devices.
        unsafe { (self.verbs.ibv_free_device_list)(self.devices) }
    }
}

/// An open device.
pub struct Context {
    pub(super) raw: Owned<ffi::Context>,
    pub verbs: &'static Verbs,
    pub limits: ffi::DeviceAttributes,
    pub name: String,
}

impl Context {
    pub fn port(&self, number: u8) -> io::Result<ffi::PortAttributes> {
        let mut port = ffi::PortAttributes::default();
        // SAFETY: the context is open, and `port` is at least as large as any version writes.
        let status = unsafe { (self.verbs.ibv_query_port)(self.raw.pointer, number, &mut port) };
        check("ibv_query_port", status).map(|()| port)
    }

    /// An entry of a port's partition table, or zero.
    pub fn partition_key(&self, port: u8, index: u16) -> u16 {
        let mut key = 0;
        // SAFETY: the context is open, and `key` is valid for the write.
        unsafe { (self.verbs.ibv_query_pkey)(self.raw.pointer, port, index.into(), &mut key) };
        u16::from_be(key)
    }

    /// An entry of a port's address table, unless it is empty.
    pub fn gid(&self, port: u8, index: u32) -> Option<ffi::GidEntry> {
        let (mut entry, query) = (ffi::GidEntry::default(), self.verbs._ibv_query_gid_ex);
        let size = size_of_val(&entry);
        // SAFETY: the context is open, and `entry` has the size that is given.
        let status = unsafe { query(self.raw.pointer, port.into(), index, &mut entry, 0, size) };
        (status == 0).then_some(entry)
    }

    /// A port's addresses. The table has hundreds of places, so they are asked for in one call if the
    /// device's ports have no more than is usual between them.
    pub fn gids(&self, port: u8, places: u32) -> Vec<ffi::GidEntry> {
        let mut entries: Vec<_> = std::iter::repeat_with(ffi::GidEntry::default).take(64).collect();
        let (query, size) = (self.verbs._ibv_query_gid_table, size_of::<ffi::GidEntry>());
        // SAFETY: the context is open, and `entries` has the length and the size that are given.
        let count =
            unsafe { query(self.raw.pointer, entries.as_mut_ptr(), entries.len(), 0, size) };
        let Ok(count) = usize::try_from(count) else {
            return (0..places).filter_map(|index| self.gid(port, index)).collect();
        };
        entries.truncate(count);
        entries.retain(|entry| entry.port_num == port.into() && entry.gid_index < places);
        entries
    }

    /// Readable when the device has an asynchronous event.
    pub(super) fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open for as long as the context.
        unsafe { BorrowedFd::borrow_raw(self.raw.get().async_fd) }
    }
}
