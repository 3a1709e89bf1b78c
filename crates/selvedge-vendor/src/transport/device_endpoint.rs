//! One RDM endpoint of the vendor's, and the few calls that the transport makes on it.

use std::collections::HashMap;
use std::ffi::c_void;
use std::io;
use std::os::fd::RawFd;
use std::ptr::null_mut;

use selvedge_ffi::*;
use selvedge_process::stdio::Placeholders;

use super::regions::Regions;
use crate::choice::{Choice, Wishes};
use crate::objects::{Owned, check, enter};

/// How an operation ended: its context, then the bytes received or a positive error code.
pub type Ended = (*mut c_void, Result<usize, i32>);

/// Fields drop in order, which is the order in which the objects must close.
pub struct DeviceEndpoint {
    endpoint: Owned<fid_ep>,
    pub regions: Regions,
    queue: Owned<fid_cq>,
    vector: Owned<fid_av>,
    domain: Owned<fid_domain>,
    fabric: Owned<fid_fabric>,
    /// Entries stay: several providers mishandle the removal of a peer that was connected.
    peers: HashMap<Vec<u8>, fi_addr_t>,
    pub name: Vec<u8>,
    pub wait_descriptor: Option<RawFd>,
    pub inject_size: usize,
    pub max_size: usize,
    pub receive_depth: usize,
    /// A provider may open a file at any time, even on a thread of its own.
    _placeholders: Placeholders,
}

/// A completion queue, with a wait descriptor if one is wanted and the provider has them.
fn open_queue(
    domain: &Owned<fid_domain>,
    waits: bool,
) -> io::Result<(Owned<fid_cq>, Option<RawFd>)> {
    let open = |wait_obj| {
        let mut attr =
            fi_cq_attr { size: 4096, format: FI_CQ_FORMAT_MSG, wait_obj, ..Zeroed::ZERO };
        // SAFETY: the contract of fi_cq(3).
        unsafe {
            Owned::open("fi_cq_open", |out| {
                ((*(*domain.get()).ops).cq_open)(domain.get(), &mut attr, out, null_mut())
            })
        }
    };
    let Some(Ok(queue)) = waits.then(|| open(FI_WAIT_FD)) else {
        return Ok((open(FI_WAIT_NONE)?, None));
    };
    let mut fd: RawFd = -1;
    // SAFETY: for this kind of wait object, the command writes one descriptor.
    let answered = unsafe { queue.control(FI_GETWAIT, (&raw mut fd).cast()) }.is_ok();
    Ok((queue, (answered && fd >= 0).then_some(fd)))
}

fn name_of(endpoint: &Owned<fid_ep>) -> io::Result<Vec<u8>> {
    let (mut name, mut len) = (vec![0_u8; 1024], 1024);
    // SAFETY: there is room for `len` bytes.
    let code = enter(|| unsafe {
        ((*(*endpoint.get()).cm).getname)(endpoint.fid(), name.as_mut_ptr().cast(), &mut len)
    });
    name.truncate(len);
    check("fi_getname", code).map(|()| name)
}

impl DeviceEndpoint {
    pub fn open(choice: &Choice, wishes: &Wishes) -> io::Result<Self> {
        let _placeholders = Placeholders::new();
        let entries = choice.best_entries(wishes)?;
        let info = entries.iter().next().ok_or(io::ErrorKind::NotFound)?;
        // SAFETY: the entry is the library's own, and lasts while the list is held. Only fields that
        // every layout has are read.
        let (regions, av_type, inject_size, max_size, receive_depth) = unsafe {
            let domain = (*info).domain_attr;
            (
                Regions::new((*domain).mr_mode, (*domain).mr_key_size, (*info).caps)?,
                (*domain).av_type,
                (*(*info).tx_attr).inject_size,
                (*(*info).ep_attr).max_msg_size,
                (*(*info).rx_attr).size,
            )
        };
        // SAFETY: the contract of fi_fabric(3).
        let fabric = unsafe {
            Owned::open("fi_fabric", |out| {
                choice.library.open_fabric((*info).fabric_attr, out, null_mut())
            })
        }?;
        // SAFETY: the contract of fi_domain(3).
        let domain = unsafe {
            Owned::open("fi_domain", |out| {
                ((*(*fabric.get()).ops).domain)(fabric.get(), info, out, null_mut())
            })
        }?;
        let mut attr = fi_av_attr { r#type: av_type, ..Zeroed::ZERO };
        // SAFETY: the contract of fi_av(3).
        let vector = unsafe {
            Owned::open("fi_av_open", |out| {
                ((*(*domain.get()).ops).av_open)(domain.get(), &mut attr, out, null_mut())
            })
        }?;
        let (queue, wait_descriptor) = open_queue(&domain, wishes.waits)?;
        // SAFETY: the contract of fi_endpoint(3).
        let endpoint = unsafe {
            Owned::open("fi_endpoint", |out| {
                ((*(*domain.get()).ops).endpoint)(domain.get(), info, out, null_mut())
            })
        }?;
        endpoint.bind(&vector, 0)?;
        endpoint.bind(&queue, FI_SEND | FI_RECV)?;
        endpoint.enable()?;
        Ok(Self {
            name: name_of(&endpoint)?,
            endpoint,
            regions,
            queue,
            vector,
            domain,
            fabric,
            peers: HashMap::new(),
            wait_descriptor,
            inject_size,
            max_size,
            receive_depth,
            _placeholders,
        })
    }

    pub fn address_of(&mut self, name: &[u8]) -> io::Result<fi_addr_t> {
        if let Some(address) = self.peers.get(name) {
            return Ok(*address);
        }
        // The name is a peer's, and the library reads as much as its own format takes.
        let mut padded = name.to_vec();
        padded.resize(name.len() + self.name.len() + 128, 0);
        let (vector, mut address) = (self.vector.get(), FI_ADDR_NOTAVAIL);
        // SAFETY: one address, with room for its result.
        let count = enter(|| unsafe {
            ((*(*vector).ops).insert)(
                vector,
                padded.as_ptr().cast(),
                1,
                &mut address,
                0,
                null_mut(),
            )
        });
        check("fi_av_insert", if count == 0 { -FI_EADDRNOTAVAIL } else { count })?;
        self.peers.insert(name.to_vec(), address);
        Ok(address)
    }

    /// A registration that is ready for use.
    ///
    /// # Safety
    /// `attr` is as fi_mr(3) says.
    pub unsafe fn open_region(&self, attr: &fi_mr_attr) -> io::Result<Owned<fid_mr>> {
        let domain = self.domain.get();
        // SAFETY: the caller's promise, and registering reads no memory.
        let object = unsafe {
            Owned::open("fi_mr_regattr", |out| {
                ((*(*domain).mr).regattr)(domain.cast(), attr, 0, out)
            })
        }?;
        if self.regions.demand(FI_MR_ENDPOINT) {
            object.bind(&self.endpoint, 0)?;
            object.enable()?;
        }
        Ok(object)
    }

    /// Each of these gives 0 or a negated code.
    ///
    /// # Safety
    /// For all four: the memory is valid, and has this descriptor, until the operation has ended or
    /// the endpoint is dropped. So is the context, which starts with a `fi_context2`.
    #[inline]
    pub unsafe fn inject(&self, start: usize, len: usize, to: fi_addr_t) -> isize {
        let endpoint = self.endpoint.get();
        // SAFETY: the caller's promise.
        enter(|| unsafe { ((*(*endpoint).msg).inject)(endpoint, start as _, len, to) })
    }

    #[inline]
    pub unsafe fn send(
        &self,
        start: usize,
        len: usize,
        descriptor: usize,
        to: fi_addr_t,
        context: *mut c_void,
    ) -> isize {
        let endpoint = self.endpoint.get();
        // SAFETY: the caller's promise.
        enter(|| unsafe {
            ((*(*endpoint).msg).send)(endpoint, start as _, len, descriptor as _, to, context)
        })
    }

    #[inline]
    pub unsafe fn receive(
        &self,
        start: usize,
        len: usize,
        descriptor: usize,
        context: *mut c_void,
    ) -> isize {
        let endpoint = self.endpoint.get();
        // SAFETY: the caller's promise.
        enter(|| unsafe {
            ((*(*endpoint).msg).recv)(
                endpoint,
                start as _,
                len,
                descriptor as _,
                FI_ADDR_UNSPEC,
                context,
            )
        })
    }

    pub unsafe fn transfer(&self, message: &fi_msg_rma, is_write: bool) -> isize {
        let endpoint = self.endpoint.get();
        // SAFETY: the caller's promise, which covers what the message points to.
        enter(|| unsafe {
            match is_write {
                // The frame that says "done" must not overtake the data.
                true => ((*(*endpoint).rma).writemsg)(
                    endpoint,
                    message,
                    FI_COMPLETION | FI_DELIVERY_COMPLETE,
                ),
                false => ((*(*endpoint).rma).readmsg)(endpoint, message, FI_COMPLETION),
            }
        })
    }

    /// Drives the provider, and adds what has ended to `ended`.
    #[inline]
    pub fn poll(&self, ended: &mut Vec<Ended>) {
        let queue = self.queue.get();
        let mut entries = [const { std::mem::MaybeUninit::<fi_cq_msg_entry>::uninit() }; 16];
        // SAFETY: there is room for the entries, and the count says how many were filled.
        enter(|| unsafe {
            let count = ((*(*queue).ops).read)(queue, entries.as_mut_ptr().cast(), entries.len());
            if count > 0 {
                let filled =
                    entries.iter().take(count as usize).map(|entry| entry.assume_init_ref());
                ended.extend(filled.map(|entry| (entry.op_context, Ok(entry.len))));
            } else if count == -(FI_EAVAIL as isize) {
                let mut entry = [fi_cq_err_entry::ZERO; 2];
                if ((*(*queue).ops).readerr)(queue, entry.as_mut_ptr(), 0) > 0 {
                    ended.push((entry[0].op_context, Err(entry[0].err.saturating_abs())));
                }
            }
        });
    }

    /// Whether the wait descriptor will be quiet until there is work.
    pub fn try_wait(&self) -> bool {
        let fabric = self.fabric.get();
        // SAFETY: one open queue.
        enter(|| unsafe { ((*(*fabric).ops).trywait)(fabric, &mut self.queue.fid(), 1) })
            != -FI_EAGAIN
    }
}

impl Drop for DeviceEndpoint {
    fn drop(&mut self) {
        // `ofi_rxm` acts on unread completions after it has freed their connection, and may crash. Some
        // of them are its own, so one empty read does not show that there are none.
        let (mut ended, mut empty_reads) = (Vec::new(), 0);
        for _ in 0..256 {
            self.poll(&mut ended);
            empty_reads = if ended.drain(..).count() == 0 { empty_reads + 1 } else { 0 };
            if empty_reads == 4 {
                break;
            }
        }
        // Regions that are bound to the endpoint must close before it. Others must outlive its operations.
        if self.regions.demand(FI_MR_ENDPOINT) {
            self.regions.close_all();
        }
    }
}
