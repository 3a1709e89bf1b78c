//! Reads, builds and frees the C lists. What we build always has the newest layout, of which an
//! older program sees a prefix; what we read or free is taken at the program's own layout.

use std::mem::offset_of;
use std::ptr::null_mut;

use selvedge_ffi::*;

use super::{Info, Nic, nic};
use crate::boundary::heap::Heap;
use crate::boundary::{Result, array, heap, prefix, text};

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

    /// Builds an entry that owns nothing beyond what [`free`] at `layout` will release.
    pub fn allocate(&self, layout: Layout) -> Result<*mut fi_info> {
        let nic = self.nic.as_ref().filter(|_| has_nic(layout));
        let nic = nic.map_or(Ok(null_mut()), Nic::allocate)?;
        // SAFETY: no entry was built to own it.
        heap::build(|heap| self.build(heap, layout, nic))
            .inspect_err(|_| unsafe { nic::release(nic) })
    }

    fn build(&self, heap: &Heap, layout: Layout, nic: *mut fid_nic) -> *mut fi_info {
        let key = |key| if layout == Layout::ABI_1_0 { null_mut() } else { heap.bytes(key) };
        heap.boxed(fi_info {
            next: null_mut(),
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

/// Builds a list of the entries, in order.
pub fn allocate(entries: &[Info], layout: Layout) -> Result<*mut fi_info> {
    entries.iter().try_rfold(null_mut(), |next, entry| {
        // SAFETY: the entry and the list behind it are fresh, and ours alone.
        unsafe {
            let entry = entry.allocate(layout).inspect_err(|_| free(next, layout))?;
            (*entry).next = next;
            Ok(entry)
        }
    })
}

/// Frees a whole list.
///
/// # Safety
/// `next` is null or a list of `layout`, all from `malloc`, that is not used again.
pub unsafe fn free(mut next: *mut fi_info, layout: Layout) {
    while !next.is_null() {
        // SAFETY: the caller's promise.
        unsafe {
            let entry = prefix(next, layout.info);
            let domain = prefix(entry.domain_attr, layout.domain);
            let fabric = prefix(entry.fabric_attr, layout.fabric);
            heap::free(prefix(entry.ep_attr, layout.endpoint).auth_key);
            heap::free(domain.auth_key);
            heap::free(domain.name);
            heap::free(fabric.name);
            heap::free(fabric.prov_name);
            heap::free(entry.src_addr);
            heap::free(entry.dest_addr);
            heap::free(entry.tx_attr);
            heap::free(entry.rx_attr);
            heap::free(entry.ep_attr);
            heap::free(entry.domain_attr);
            heap::free(entry.fabric_attr);
            nic::release(entry.nic);
            heap::free(next);
            next = entry.next;
        }
    }
}
