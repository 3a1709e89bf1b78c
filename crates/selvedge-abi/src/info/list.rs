//! Reads, builds and frees the C lists. What we build always has the newest layout, of which an
//! older program sees a prefix; what we read or free is taken at the program's own layout.

use std::mem::offset_of;
use std::ptr::null_mut;

use selvedge_ffi::*;

use super::Info;
use super::nic::{Nic, OwnedNic};
use crate::boundary::heap::{self, Heap};
use crate::boundary::*;

fn has_nic(layout: Layout) -> bool {
    layout.info > offset_of!(fi_info, nic)
}

impl Info {
    /// Copies one entry. Attributes that it lacks read as unspecified.
    ///
    /// # Safety
    /// `entry` is null or a well-formed `fi_info` of `layout`.
    pub unsafe fn read(entry: *const fi_info, layout: Layout) -> Self {
        // SAFETY: the caller's promise covers everything that the entry points to.
        unsafe {
            let bytes = |start: *const u8, len| array(start, len).unwrap_or_default().to_vec();
            let entry = prefix(entry, layout.info);
            let endpoint = prefix(entry.ep_attr, layout.endpoint);
            let domain = prefix(entry.domain_attr, layout.domain);
            let fabric = prefix(entry.fabric_attr, layout.fabric);
            Self {
                caps: entry.caps,
                mode: entry.mode,
                addr_format: entry.addr_format,
                source: bytes(entry.src_addr.cast(), entry.src_addrlen),
                destination: bytes(entry.dest_addr.cast(), entry.dest_addrlen),
                handle: entry.handle,
                tx: prefix(entry.tx_attr, layout.transmit),
                rx: prefix(entry.rx_attr, size_of::<fi_rx_attr>()),
                endpoint: fi_ep_attr { auth_key: null_mut(), ..endpoint },
                endpoint_key: bytes(endpoint.auth_key, endpoint.auth_key_size),
                domain: fi_domain_attr { name: null_mut(), auth_key: null_mut(), ..domain },
                domain_name: text(domain.name),
                domain_key: bytes(domain.auth_key, domain.auth_key_size),
                fabric: fi_fabric_attr { name: null_mut(), prov_name: null_mut(), ..fabric },
                fabric_name: text(fabric.name),
                provider: text(fabric.prov_name),
                nic: entry.nic.as_ref().map(|nic| Nic::read(nic)),
            }
        }
    }

    /// Builds an entry that owns nothing beyond what a list at this layout frees.
    fn build(&self, heap: &Heap, next: &List, nic: *mut fid_nic) -> *mut fi_info {
        let layout = next.layout;
        let key = |key| if layout == Layout::ABI_1_0 { null_mut() } else { heap.bytes(key) };
        heap.boxed(fi_info {
            next: next.as_ptr(),
            caps: self.caps,
            mode: self.mode,
            addr_format: self.addr_format,
            src_addrlen: self.source.len(),
            dest_addrlen: self.destination.len(),
            src_addr: heap.bytes(&self.source).cast(),
            dest_addr: heap.bytes(&self.destination).cast(),
            handle: self.handle,
            tx_attr: heap.boxed(self.tx),
            rx_attr: heap.boxed(self.rx),
            ep_attr: heap.boxed(fi_ep_attr { auth_key: key(&self.endpoint_key), ..self.endpoint }),
            domain_attr: heap.boxed(fi_domain_attr {
                name: heap.string(self.domain_name.as_deref()),
                auth_key: key(&self.domain_key),
                ..self.domain
            }),
            fabric_attr: heap.boxed(fi_fabric_attr {
                name: heap.string(self.fabric_name.as_deref()),
                prov_name: heap.string(self.provider.as_deref()),
                ..self.fabric
            }),
            nic,
        })
    }
}

/// A C list that is ours to free.
pub struct List {
    first: usize,
    layout: Layout,
}

impl List {
    pub fn new(entries: &[Info], layout: Layout) -> Result<Self> {
        let mut list = Self { first: 0, layout };
        for entry in entries.iter().rev() {
            let nic =
                entry.nic.as_ref().filter(|_| has_nic(layout)).map(Nic::allocate).transpose()?;
            let head = nic.as_ref().map_or(null_mut(), OwnedNic::as_ptr);
            list.first = heap::build(|heap| entry.build(heap, &list, head))? as usize;
            std::mem::forget(nic);
        }
        Ok(list)
    }

    /// # Safety
    /// `first` is null or a list of `layout`, all from `malloc`, that is not used again.
    pub unsafe fn from_raw(first: *mut fi_info, layout: Layout) -> Self {
        Self { first: first as usize, layout }
    }

    pub fn as_ptr(&self) -> *mut fi_info {
        self.first as _
    }

    /// Leaves it to the program.
    pub fn into_raw(self) -> *mut fi_info {
        std::mem::ManuallyDrop::new(self).as_ptr()
    }
}

impl Drop for List {
    fn drop(&mut self) {
        let (mut next, layout) = (self.as_ptr(), self.layout);
        while !next.is_null() {
            // SAFETY: this value owns the list, and all that it points to.
            unsafe {
                let entry = prefix(next, layout.info);
                let endpoint = prefix(entry.ep_attr, layout.endpoint);
                let domain = prefix(entry.domain_attr, layout.domain);
                let fabric = prefix(entry.fabric_attr, layout.fabric);
                free!(endpoint.auth_key, domain.auth_key, domain.name);
                free!(fabric.name, fabric.prov_name);
                free!(entry.tx_attr, entry.rx_attr, entry.ep_attr, entry.domain_attr);
                free!(entry.fabric_attr, entry.src_addr, entry.dest_addr, next);
                drop(OwnedNic::from_raw(entry.nic));
                next = entry.next;
            }
        }
    }
}
