//! The adapter that an `fi_info` describes. In C it is an object that copies and frees itself.

use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::Arc;

use selvedge_discovery::{Adapter, PciAddress};
use selvedge_ffi::*;

use crate::boundary::heap::{self, Heap};
use crate::boundary::*;
use crate::page::{Page, name};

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
    pub(crate) foreign: Option<Arc<OwnedNic>>,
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
                    .then(|| ManuallyDrop::new(OwnedNic::from_raw(nic)).duplicate().map(Arc::new))
                    .flatten(),
            }
        }
    }

    pub(super) fn allocate(&self) -> Result<OwnedNic> {
        let copy = self.foreign.as_ref().and_then(|own| own.duplicate());
        copy.map_or_else(|| heap::build(|heap| self.build(heap) as usize).map(OwnedNic), Ok)
    }

    pub fn print(&self, page: &mut Page) {
        page.section("nic", |page| {
            page.section("fi_device_attr", |page| {
                page.string("name", &self.name);
                page.string("device_id", &self.device_id);
                page.string("device_version", &self.device_version);
                page.string("vendor_id", &self.vendor_id);
                page.string("driver", &self.driver);
                page.string("firmware", &self.firmware);
            });
            page.section("fi_bus_attr", |page| {
                let bus = self.pci.map_or(FI_BUS_UNKNOWN, |_| FI_BUS_PCI);
                page.field("bus_type", name(BUS_TYPES, bus));
                if let Some(pci) = self.pci {
                    page.section("fi_pci_attr", |page| {
                        page.field("domain_id", format_args!("{:x}", pci.domain));
                        page.field("bus_id", format_args!("{:x}", pci.bus));
                        page.field("device_id", format_args!("{:x}", pci.device));
                        page.field("function_id", format_args!("{:x}", pci.function));
                    });
                }
            });
            page.section("fi_link_attr", |page| {
                page.string("address", &self.address);
                page.field("mtu", self.mtu);
                page.field("speed", self.bits_per_second);
                page.field("state", name(LINK_STATES, self.state));
                page.string("network_type", &self.network);
            });
        });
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

/// Anyone's `nic`, which is ours to close.
#[derive(Debug)]
pub struct OwnedNic(usize);

/// The start of an `fi_ops` that need not be ours, and so may lack slots.
#[derive(Clone, Copy)]
#[repr(C)]
struct ForeignTable {
    size: usize,
    close: Option<unsafe extern "C" fn(usize) -> i32>,
    bind: usize,
    control: Option<unsafe extern "C" fn(usize, i32, &mut usize) -> i32>,
}

// SAFETY: its fields are integers and optional functions.
unsafe impl Zeroed for ForeignTable {}

impl OwnedNic {
    /// # Safety
    /// `nic` is null or valid, and is given up.
    pub(super) unsafe fn from_raw(nic: *const fid_nic) -> Self {
        Self(nic as usize)
    }

    pub(super) fn as_ptr(&self) -> *mut fid_nic {
        self.0 as _
    }

    /// NVSHMEM's hints have a `nic` with no table at all, which is the program's own to free.
    fn table(&self) -> ForeignTable {
        // SAFETY: the `nic` is null or valid, and a table starts with its size.
        unsafe {
            let table = prefix(self.as_ptr().cast::<fid>(), usize::MAX).ops.cast::<ForeignTable>();
            prefix(table, prefix(table, size_of::<usize>()).size)
        }
    }

    /// Asks it to copy itself.
    fn duplicate(&self) -> Option<Self> {
        let mut copy = 0;
        // SAFETY: the function is the `nic`'s own, and `FI_DUP` takes a place for the copy.
        (unsafe { self.table().control?(self.0, FI_DUP, &mut copy) } == 0).then(|| Self(copy))
    }
}

impl Drop for OwnedNic {
    fn drop(&mut self) {
        // SAFETY: the function is the `nic`'s own, and nothing uses it again.
        self.table().close.map(|close| unsafe { close(self.0) });
    }
}

static OPS: fi_ops =
    fi_ops { close: slot(close), control: slot(control), tostr: slot(tostr), ..NO_OPERATIONS };

// One of our own, through whose table a call came.
argument!([P: Pointer<To = fid>] Nic = |head: P| {
    // SAFETY: the type's rule.
    unsafe { Nic::read(&fid_nic { prov_attr: null_mut(), ..*head.cast() }) }
});

fn close(head: Raw<fid>) -> Result {
    // SAFETY: this table is only in objects from `Nic::allocate`, which the program gives up.
    unsafe {
        let nic = head.as_ptr().cast::<fid_nic>().read();
        let (device, link) =
            (prefix(nic.device_attr, usize::MAX), prefix(nic.link_attr, usize::MAX));
        free!(device.name, device.device_id, device.device_version, device.vendor_id);
        free!(device.driver, device.firmware, link.address, link.network_type);
        free!(nic.device_attr, nic.bus_attr, nic.link_attr, head.as_ptr());
    }
    Ok(())
}

fn control(nic: Nic, command: Command) -> Result {
    let Command::Duplicate(result) = command else { return Err(Code(FI_ENOSYS)) };
    let copy = nic.allocate()?;
    result.put(copy.as_ptr()).map(|()| std::mem::forget(copy))
}

fn tostr(nic: Nic, buffer: Room) -> Result {
    buffer.put_text(&Page::of(|page| nic.print(page)));
    Ok(())
}
