//! One RDM endpoint of the vendor's, and the few calls that the carrier makes on it.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::c_void;
use std::io;
use std::net::IpAddr;
use std::ops::Range;
use std::os::fd::RawFd;
use std::ptr::null_mut;

use selvedge_ffi::*;
use selvedge_memory::{Access, Registrar};

use crate::Choice;
use crate::objects::{Owned, check, enter};

/// A registration. It must be dropped before its station.
pub struct Region {
    _object: Owned<fid_mr>,
    pub descriptor: usize,
    pub key: u64,
    /// What a peer calls the first byte.
    pub base: u64,
}

/// How an operation ended: its context, then the bytes received or a positive error code.
pub type Ended = (*mut c_void, Result<usize, i32>);

/// Fields drop in order, which is the order in which the objects must close.
pub struct Station {
    endpoint: Owned<fid_ep>,
    /// The registrations of the packet pool.
    lasting: RefCell<Vec<Region>>,
    queue: Owned<fid_cq>,
    vector: Owned<fid_av>,
    domain: Owned<fid_domain>,
    fabric: Owned<fid_fabric>,
    /// Entries stay: several providers mishandle the removal of a peer that was connected.
    peers: HashMap<Vec<u8>, fi_addr_t>,
    modes: i32,
    key_mask: u64,
    last_key: Cell<u64>,
    pub name: Vec<u8>,
    pub wait_descriptor: Option<RawFd>,
    pub inject_size: usize,
    pub max_size: usize,
    pub receive_depth: usize,
}

impl Station {
    pub fn open(choice: &Choice, local: IpAddr) -> io::Result<Self> {
        let entries = choice.entries_near(local)?;
        let info = entries.iter().next().ok_or(io::ErrorKind::NotFound)?;
        // SAFETY: the entry is the library's own, and each call is as its manual page says.
        unsafe {
            let fabric = Owned::open("fi_fabric", |out| {
                choice.library.open_fabric((*info).fabric_attr, out, null_mut())
            })?;
            let domain = Owned::open("fi_domain", |out| {
                ((*(*fabric.get()).ops).domain)(fabric.get(), info, out, null_mut())
            })?;
            let ops = (*domain.get()).ops;
            let mut attr = fi_av_attr { r#type: (*(*info).domain_attr).av_type, ..Zeroed::ZERO };
            let vector = Owned::open("fi_av_open", |out| {
                ((*ops).av_open)(domain.get(), &mut attr, out, null_mut())
            })?;
            let open_queue = |wait_obj| {
                let mut attr =
                    fi_cq_attr { size: 4096, format: FI_CQ_FORMAT_MSG, wait_obj, ..Zeroed::ZERO };
                Owned::open("fi_cq_open", |out| {
                    ((*ops).cq_open)(domain.get(), &mut attr, out, null_mut())
                })
            };
            let queue = open_queue(FI_WAIT_FD).or_else(|_| open_queue(FI_WAIT_NONE))?;
            let mut fd: RawFd = -1;
            let wait_descriptor =
                queue.control(FI_GETWAIT, (&raw mut fd).cast()).ok().and((fd >= 0).then_some(fd));
            let endpoint = Owned::open("fi_endpoint", |out| {
                ((*ops).endpoint)(domain.get(), info, out, null_mut())
            })?;
            endpoint.bind(&vector, 0)?;
            endpoint.bind(&queue, FI_SEND | FI_RECV)?;
            endpoint.enable()?;
            let (mut name, mut len) = (vec![0_u8; 1024], 1024);
            check(
                "fi_getname",
                enter(|| {
                    ((*(*endpoint.get()).cm).getname)(
                        endpoint.fid(),
                        name.as_mut_ptr().cast(),
                        &mut len,
                    )
                }),
            )?;
            name.truncate(len);
            let key_bits = (*(*info).domain_attr).mr_key_size.clamp(1, 8) * 8;
            Ok(Self {
                endpoint,
                lasting: RefCell::default(),
                queue,
                vector,
                domain,
                fabric,
                peers: HashMap::new(),
                modes: match (*(*info).domain_attr).mr_mode {
                    FI_MR_BASIC => FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY,
                    modes => modes,
                },
                // Without the top bit, which keeps clear of `FI_KEY_NOTAVAIL`.
                key_mask: u64::MAX >> (65 - key_bits),
                last_key: Cell::new(u64::from_ne_bytes(selvedge_process::random()?)),
                name,
                wait_descriptor,
                inject_size: (*(*info).tx_attr).inject_size,
                max_size: (*(*info).ep_attr).max_msg_size,
                receive_depth: (*(*info).rx_attr).size,
            })
        }
    }

    pub fn needs_local_registration(&self) -> bool {
        self.modes & FI_MR_LOCAL != 0
    }

    /// Raw keys do not fit in an offer, so such a provider's large messages go as packets too.
    pub fn can_expose(&self) -> bool {
        self.modes & FI_MR_RAW == 0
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

    pub fn pin(&self, range: Range<usize>, access: u64) -> io::Result<Region> {
        let (domain, start) = (self.domain.get(), range.start as *const c_void);
        self.last_key.set(self.last_key.get().wrapping_add(1));
        let key = self.last_key.get() & self.key_mask;
        // SAFETY: registering reads no memory, and the object is open when its fields are read.
        unsafe {
            let object = Owned::open("fi_mr_reg", |out| {
                ((*(*domain).mr).reg)(
                    domain.cast(),
                    start,
                    range.len(),
                    access,
                    0,
                    key,
                    0,
                    out,
                    null_mut(),
                )
            })?;
            if self.modes & FI_MR_ENDPOINT != 0 {
                object.bind(&self.endpoint, 0)?;
                object.enable()?;
            }
            let fid_mr { mem_desc, key, .. } = *object.get();
            let base = if self.modes & FI_MR_VIRT_ADDR != 0 { range.start as u64 } else { 0 };
            Ok(Region { _object: object, descriptor: mem_desc as usize, key, base })
        }
    }

    /// Each of these gives 0 or a negated code.
    ///
    /// # Safety
    /// For all four: the memory is valid, and has this descriptor, until the operation has ended or
    /// the station is dropped. So is the context, which starts with a `fi_context2`.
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

    /// Whether regions must close before the endpoint. Otherwise they must outlive its operations.
    pub fn binds_regions(&self) -> bool {
        self.modes & FI_MR_ENDPOINT != 0
    }

    /// Closes the endpoint, which ends every operation, and `regions` in the order that it needs.
    pub fn close(self, mut regions: Vec<Region>) {
        let binds_regions = self.binds_regions();
        regions.append(&mut self.lasting.borrow_mut());
        if binds_regions {
            regions.clear();
        }
        *self.lasting.borrow_mut() = regions;
    }
}

impl Registrar for Station {
    /// The descriptor. The station keeps the registration, to close it at the right moment.
    type Registration = usize;

    fn register(&self, range: Range<usize>, _: Access) -> io::Result<usize> {
        if !self.needs_local_registration() {
            return Ok(0);
        }
        let region = self.pin(range, FI_SEND | FI_RECV)?;
        let descriptor = region.descriptor;
        self.lasting.borrow_mut().push(region);
        Ok(descriptor)
    }
}
