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
use crate::objects::{Owned, call, check, enter};

/// How an operation ended: its context, then the bytes received or a positive error code.
pub type Ended = (*mut c_void, Result<usize, i32>);

/// An address, and the descriptor of its registration.
pub type Place = (usize, usize);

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
            Owned::open("fi_cq_open", |out| call!(domain, ops.cq_open(&mut attr, out, null_mut())))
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
    let code = unsafe { call!(endpoint, cm.getname(name.as_mut_ptr().cast(), &mut len)) };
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
                enter(|| choice.library.open_fabric((*info).fabric_attr, out, null_mut()))
            })
        }?;
        let mut attr = fi_av_attr { r#type: av_type, ..Zeroed::ZERO };
        // SAFETY: the contracts of fi_domain(3) and fi_av(3).
        let (domain, vector) = unsafe {
            let domain =
                Owned::open("fi_domain", |out| call!(fabric, ops.domain(info, out, null_mut())))?;
            let open = |out| call!(domain, ops.av_open(&mut attr, out, null_mut()));
            let vector = Owned::open("fi_av_open", open)?;
            (domain, vector)
        };
        let (queue, wait_descriptor) = open_queue(&domain, wishes.waits)?;
        // SAFETY: the contract of fi_endpoint(3).
        let endpoint = unsafe {
            Owned::open("fi_endpoint", |out| call!(domain, ops.endpoint(info, out, null_mut())))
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
        let (start, mut address) = (padded.as_ptr().cast(), FI_ADDR_NOTAVAIL);
        // SAFETY: one address, with room for its result.
        let count =
            unsafe { call!(self.vector, ops.insert(start, 1, &mut address, 0, null_mut())) };
        check("fi_av_insert", if count == 0 { -FI_EADDRNOTAVAIL } else { count })?;
        self.peers.insert(name.to_vec(), address);
        Ok(address)
    }

    /// A registration that is ready for use.
    ///
    /// # Safety
    /// `attr` is as fi_mr(3) says.
    pub unsafe fn open_region(&self, attr: &fi_mr_attr) -> io::Result<Owned<fid_mr>> {
        // SAFETY: the caller's promise, and registering reads no memory.
        let object = unsafe {
            Owned::open("fi_mr_regattr", |out| call!(self.domain, mr.regattr(attr, 0, out)))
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
        // SAFETY: the caller's promise.
        unsafe { call!(self.endpoint, msg.inject(start as _, len, to)) }
    }

    #[inline]
    pub unsafe fn send(&self, at: Place, len: usize, to: fi_addr_t, context: *mut c_void) -> isize {
        // SAFETY: the caller's promise.
        unsafe { call!(self.endpoint, msg.send(at.0 as _, len, at.1 as _, to, context)) }
    }

    #[inline]
    pub unsafe fn receive(&self, at: Place, len: usize, context: *mut c_void) -> isize {
        // SAFETY: the caller's promise.
        unsafe {
            call!(self.endpoint, msg.recv(at.0 as _, len, at.1 as _, FI_ADDR_UNSPEC, context))
        }
    }

    pub unsafe fn transfer(&self, message: &fi_msg_rma, is_write: bool) -> isize {
        // The frame that says "done" must not overtake the data.
        let delivered = FI_COMPLETION | FI_DELIVERY_COMPLETE;
        // SAFETY: the caller's promise, which covers what the message points to.
        unsafe {
            match is_write {
                true => call!(self.endpoint, rma.writemsg(message, delivered)),
                false => call!(self.endpoint, rma.readmsg(message, FI_COMPLETION)),
            }
        }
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
        // SAFETY: one open queue.
        unsafe { call!(self.fabric, ops.trywait(&mut self.queue.fid(), 1)) != -FI_EAGAIN }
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
