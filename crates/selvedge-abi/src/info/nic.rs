//! The adapter that an `fi_info` describes. In C it is an object that copies and frees itself.

use std::ffi::{c_char, c_void};
use std::mem::offset_of;
use std::ptr::null_mut;
use std::sync::Arc;

use selvedge_discovery::{Adapter, PciAddress};
use selvedge_ffi::*;

use crate::boundary::heap::Heap;
use crate::boundary::unsupported::unsupported;
use crate::boundary::{Result, heap, prefix, put, put_text, require, status, text};

/// A network adapter.
#[derive(Clone, Debug, Default)]
pub struct Nic {
    pub name: Option<String>,
    pub device_id: Option<String>,
    pub device_version: Option<String>,
    pub vendor_id: Option<String>,
    pub driver: Option<String>,
    pub firmware: Option<String>,
    pub pci: Option<PciAddress>,
    pub address: Option<String>,
    pub mtu: usize,
    pub bits_per_second: usize,
    /// `FI_LINK_UP`, `FI_LINK_DOWN` or `FI_LINK_UNKNOWN`.
    pub state: u32,
    pub network: Option<String>,
    /// Another library's own object, when it has attributes that only that library can copy.
    pub(crate) foreign: Option<Arc<Foreign>>,
}

#[derive(Debug)]
pub(crate) struct Foreign(usize);

impl Drop for Foreign {
    fn drop(&mut self) {
        // SAFETY: this value owns the copy that it was made with.
        unsafe { release(self.0 as _) }
    }
}

impl From<&Adapter> for Nic {
    fn from(adapter: &Adapter) -> Self {
        let known = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        let pci = adapter.pci();
        Self {
            name: known(&adapter.name),
            device_id: pci.and_then(|pci| pci.attribute("device")),
            device_version: pci.and_then(|pci| pci.attribute("revision")),
            vendor_id: pci.and_then(|pci| pci.attribute("vendor")),
            driver: known(&adapter.driver),
            firmware: known(&adapter.firmware),
            pci,
            address: known(&adapter.hardware_address),
            mtu: adapter.mtu,
            bits_per_second: adapter.bits_per_second,
            state: FI_LINK_UP,
            network: known(adapter.network),
            foreign: None,
        }
    }
}

impl Nic {
    /// # Safety
    /// The attributes and their strings are null or valid.
    pub(crate) unsafe fn read(nic: &fid_nic) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            let device = prefix(nic.device_attr, usize::MAX);
            let bus = prefix(nic.bus_attr, usize::MAX);
            let link = prefix(nic.link_attr, usize::MAX);
            Self {
                name: text(device.name),
                device_id: text(device.device_id),
                device_version: text(device.device_version),
                vendor_id: text(device.vendor_id),
                driver: text(device.driver),
                firmware: text(device.firmware),
                pci: (bus.bus_type == FI_BUS_PCI).then_some(PciAddress {
                    domain: bus.attr.domain_id,
                    bus: bus.attr.bus_id,
                    device: bus.attr.device_id,
                    function: bus.attr.function_id,
                }),
                address: text(link.address),
                mtu: link.mtu,
                bits_per_second: link.speed,
                state: link.state,
                network: text(link.network_type),
                foreign: (!nic.prov_attr.is_null())
                    .then(|| duplicate(nic))
                    .flatten()
                    .map(|copy| Arc::new(Foreign(copy as usize))),
            }
        }
    }

    pub(super) fn allocate(&self) -> Result<*mut fid_nic> {
        // SAFETY: a `Foreign` is a valid `nic`.
        if let Some(copy) = self.foreign.as_ref().and_then(|own| unsafe { duplicate(own.0 as _) }) {
            return Ok(copy);
        }
        heap::build(|heap| self.build(heap))
    }

    fn build(&self, heap: &Heap) -> *mut fid_nic {
        let string = |text: &Option<String>| heap.string(text.as_deref());
        heap.boxed(fid_nic {
            fid: fid { fclass: FI_CLASS_NIC, context: null_mut(), ops: &OPS },
            device_attr: heap.boxed(fi_device_attr {
                name: string(&self.name),
                device_id: string(&self.device_id),
                device_version: string(&self.device_version),
                vendor_id: string(&self.vendor_id),
                driver: string(&self.driver),
                firmware: string(&self.firmware),
            }),
            bus_attr: heap.boxed(self.pci.map_or(Zeroed::ZERO, |pci| fi_bus_attr {
                bus_type: FI_BUS_PCI,
                attr: fi_pci_attr {
                    domain_id: pci.domain,
                    bus_id: pci.bus,
                    device_id: pci.device,
                    function_id: pci.function,
                },
            })),
            link_attr: heap.boxed(fi_link_attr {
                address: string(&self.address),
                mtu: self.mtu,
                speed: self.bits_per_second,
                state: self.state,
                network_type: string(&self.network),
            }),
            prov_attr: null_mut(),
        })
    }
}

/// A slot of a table that need not be ours: NVSHMEM's hints have a `nic` with no table at all.
unsafe fn slot<F: Copy>(nic: *const fid_nic, offset: usize) -> Option<F> {
    // SAFETY: the caller passes a null or valid `nic`, and the type of the slot at `offset`.
    unsafe {
        let table = nic.as_ref()?.fid.ops;
        let is_there = !table.is_null() && (*table).size > offset;
        is_there.then(|| table.byte_add(offset).cast::<Option<F>>().read())?
    }
}

/// Asks a `nic` to copy itself.
unsafe fn duplicate(nic: *const fid_nic) -> Option<*mut fid_nic> {
    type Control = unsafe extern "C" fn(*const fid_nic, i32, *mut *mut fid_nic) -> i32;
    let mut copy = null_mut();
    // SAFETY: the caller passes a valid `nic`.
    unsafe {
        (slot::<Control>(nic, offset_of!(fi_ops, control))?(nic, FI_DUP, &mut copy) == 0)
            .then_some(copy)
    }
}

/// Frees anyone's `nic`, unless it has no table, and so is the program's own.
pub(super) unsafe fn release(nic: *mut fid_nic) {
    type Close = unsafe extern "C" fn(*mut fid_nic) -> i32;
    // SAFETY: the caller gives up a null or valid `nic`.
    unsafe { slot::<Close>(nic, offset_of!(fi_ops, close)).map(|close| close(nic)) };
}

static OPS: fi_ops = fi_ops {
    size: size_of::<fi_ops>(),
    close,
    bind: unsupported(),
    control,
    ops_open: unsupported(),
    tostr,
    ops_set: unsupported(),
};

unsafe extern "C" fn close(object: *mut fid) -> i32 {
    // SAFETY: this table is only in objects from `Nic::allocate`.
    unsafe {
        let nic = object.cast::<fid_nic>().read();
        let device = prefix(nic.device_attr, usize::MAX);
        let link = prefix(nic.link_attr, usize::MAX);
        let fi_device_attr { name, device_id, device_version, vendor_id, driver, firmware } =
            device;
        for string in [name, device_id, device_version, vendor_id, driver, firmware] {
            heap::free(string);
        }
        heap::free(link.address);
        heap::free(link.network_type);
        heap::free(nic.device_attr);
        heap::free(nic.bus_attr);
        heap::free(nic.link_attr);
        heap::free(object);
    }
    0
}

unsafe extern "C" fn control(object: *mut fid, command: i32, argument: *mut c_void) -> i32 {
    status(|| {
        require(command == FI_DUP, FI_ENOSYS)?;
        require(!argument.is_null(), FI_EINVAL)?;
        // SAFETY: this table is only in a `nic`, and `FI_DUP` takes a place for the copy.
        unsafe {
            put(
                argument.cast(),
                Nic::read(&fid_nic { prov_attr: null_mut(), ..*object.cast() }).allocate()?,
            )
        }
    })
}

unsafe extern "C" fn tostr(object: *const fid, buffer: *mut c_char, room: usize) -> i32 {
    status(|| {
        // SAFETY: this table is only in a `nic`, and the buffer has `room` bytes.
        unsafe { put_text(&Nic::read(&*object.cast()).to_string(), buffer, room) };
        Ok(())
    })
}
