//! An endpoint with one peer and one registered arena, from which every transfer is made.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use selvedge_ffi::*;

use super::{Library, Query};

const MAX_OUTSTANDING: usize = 256;
const NAME_ROOM: usize = 256;
const PATIENCE: Duration = Duration::from_secs(20);

/// Calls a slot of one of an object's function tables, with the object as the first argument.
macro_rules! call {
    ($object:expr, $($table:ident).+ => $slot:ident($($argument:expr),*)) => {
        ((*(*$object)$(.$table)+).$slot)($object.cast(), $($argument),*)
    };
}

pub struct Endpoint<'a> {
    library: &'a Library,
    /// In the order of opening.
    objects: Vec<*mut fid>,
    endpoint: *mut fid_ep,
    queue: *mut fid_cq,
    addresses: *mut fid_av,
    peer: fi_addr_t,
    /// Datagram endpoints have no tags.
    tagged: bool,
    inject_size: usize,
    /// The library reads and writes these two behind Rust's back, so only raw pointers reach them.
    arena: Vec<u8>,
    contexts: Vec<[usize; 8]>,
    descriptor: *mut c_void,
    posted: usize,
    completed: usize,
    idle_polls: u32,
    idle_since: Instant,
}

impl<'a> Endpoint<'a> {
    pub fn open(library: &'a Library, query: &Query, arena_size: usize) -> Result<Self> {
        let list = library.list(query)?;
        let info = list.first;
        let mut this = Self {
            library,
            objects: Vec::new(),
            endpoint: null_mut(),
            queue: null_mut(),
            addresses: null_mut(),
            peer: FI_ADDR_UNSPEC,
            tagged: query.capabilities & FI_TAGGED != 0,
            // SAFETY: the list has at least one complete entry.
            inject_size: unsafe { (*(*info).tx_attr).inject_size },
            arena: vec![1; arena_size],
            contexts: vec![[0; 8]; MAX_OUTSTANDING],
            descriptor: null_mut(),
            posted: 0,
            completed: 0,
            idle_polls: 0,
            idle_since: Instant::now(),
        };
        let mut table = fi_av_attr { r#type: FI_AV_TABLE, ..Zeroed::ZERO };
        let mut queue = fi_cq_attr { format: FI_CQ_FORMAT_CONTEXT, ..Zeroed::ZERO };
        let (mut fabric, mut domain, mut region) = (null_mut(), null_mut(), null_mut());
        let (mut addresses, mut completions, mut endpoint) = (null_mut(), null_mut(), null_mut());
        let mut opened =
            |name, result, object| library.check(name, result).map(|()| this.objects.push(object));
        // SAFETY: each object is used only once it has opened, and the arena outlives its region.
        unsafe {
            let (none, arena, both) =
                (null_mut(), this.arena.as_mut_ptr().cast(), FI_SEND | FI_RECV);
            let result = (library.fabric)((*info).fabric_attr, &mut fabric, null_mut());
            opened("fi_fabric", result, fabric.cast())?;
            let result = call!(fabric, ops => domain(info, &mut domain, none));
            opened("fi_domain", result, domain.cast())?;
            if (*(*info).domain_attr).mr_mode & FI_MR_LOCAL != 0 {
                let result =
                    call!(domain, mr => reg(arena, arena_size, both, 0, 1, 0, &mut region, none));
                opened("fi_mr_reg", result, region.cast())?;
                this.descriptor = (*region).mem_desc;
            }
            let result = call!(domain, ops => av_open(&mut table, &mut addresses, none));
            opened("fi_av_open", result, addresses.cast())?;
            let result = call!(domain, ops => cq_open(&mut queue, &mut completions, none));
            opened("fi_cq_open", result, completions.cast())?;
            let result = call!(domain, ops => endpoint(info, &mut endpoint, none));
            opened("fi_endpoint", result, endpoint.cast())?;
            for (object, flags) in [(addresses.cast(), 0), (completions.cast(), both)] {
                library.check("fi_ep_bind", call!(endpoint, fid.ops => bind(object, flags)))?;
            }
            library.check("fi_enable", call!(endpoint, fid.ops => control(FI_ENABLE, none)))?;
        }
        (this.addresses, this.queue, this.endpoint) = (addresses, completions, endpoint);
        Ok(this)
    }

    pub fn name(&self) -> Result<Vec<u8>> {
        let (mut name, mut size) = (vec![0u8; NAME_ROOM], NAME_ROOM);
        // SAFETY: `name` has `size` bytes.
        let result =
            unsafe { call!(self.endpoint, cm => getname(name.as_mut_ptr().cast(), &mut size)) };
        self.library.check("fi_getname", result)?;
        name.truncate(size);
        Ok(name)
    }

    pub fn connect(&mut self, mut name: Vec<u8>) -> Result<()> {
        name.resize(NAME_ROOM, 0);
        name.push(0);
        // SAFETY: `name` is longer than an address of any format, and ends in a zero.
        let inserted = unsafe {
            call!(self.addresses, ops => insert(name.as_ptr().cast(), 1, &mut self.peer, 0, null_mut()))
        };
        ensure!(inserted == 1, "the other side's address is not usable here");
        Ok(())
    }

    fn locate(&mut self, bytes: &Range<usize>) -> *mut u8 {
        assert!(bytes.start <= bytes.end && bytes.end <= self.arena.len());
        self.arena.as_mut_ptr().wrapping_add(bytes.start)
    }

    /// Where the first and the last eight bytes are, or all of them if there are fewer.
    fn ends(&mut self, bytes: &Range<usize>) -> ([*mut u8; 2], usize) {
        let (start, width) = (self.locate(bytes), bytes.len().min(8));
        ([start, start.wrapping_add(bytes.len() - width)], width)
    }

    /// Marks both ends of a message.
    pub fn stamp(&mut self, bytes: &Range<usize>, value: u8) {
        let (ends, width) = self.ends(bytes);
        // SAFETY: both ends lie within the arena.
        ends.into_iter().for_each(|end| unsafe { end.write_bytes(value, width) });
    }

    pub fn has_stamp(&mut self, bytes: &Range<usize>, value: u8) -> bool {
        let (ends, width) = self.ends(bytes);
        // SAFETY: both ends lie within the arena.
        ends.into_iter().all(|end| (0..width).all(|at| unsafe { end.add(at).read() } == value))
    }

    fn next_context(&mut self) -> *mut c_void {
        assert!(self.posted - self.completed < MAX_OUTSTANDING);
        self.posted += 1;
        self.contexts.as_mut_ptr().wrapping_add(self.posted % MAX_OUTSTANDING).cast()
    }

    fn post(&mut self, call: &str, attempt: impl Fn() -> isize) -> Result<()> {
        loop {
            match attempt() as i32 {
                result if result == -FI_EAGAIN => self.progress()?,
                result => return self.library.check(call, result),
            }
        }
    }

    /// Injects what is small, as MPI libraries do.
    pub fn send(&mut self, bytes: &Range<usize>) -> Result<()> {
        let (data, size) = (self.locate(bytes).cast(), bytes.len());
        let Self { endpoint: ep, descriptor, peer, tagged, .. } = *self;
        let context = if size > self.inject_size { self.next_context() } else { null_mut() };
        // SAFETY: the arena and the contexts outlive the endpoint.
        self.post("send", || unsafe {
            match tagged {
                true if context.is_null() => call!(ep, tagged => inject(data, size, peer, 0)),
                true => call!(ep, tagged => send(data, size, descriptor, peer, 0, context)),
                false if context.is_null() => call!(ep, msg => inject(data, size, peer)),
                false => call!(ep, msg => send(data, size, descriptor, peer, context)),
            }
        })
    }

    /// Sends a tagged message, and waits until the peer has it.
    pub fn deliver(&mut self, bytes: &Range<usize>) -> Result<()> {
        let piece = iovec { iov_base: self.locate(bytes).cast(), iov_len: bytes.len() };
        let (endpoint, mut descriptor) = (self.endpoint, self.descriptor);
        let (desc, addr, context) = (&raw mut descriptor, self.peer, self.next_context());
        let message =
            fi_msg_tagged { msg_iov: &piece, desc, iov_count: 1, addr, context, ..Zeroed::ZERO };
        let flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
        // SAFETY: the arena and the contexts outlive the endpoint, and the rest is read during the call.
        let posted =
            self.post("send", || unsafe { call!(endpoint, tagged => sendmsg(&message, flags)) });
        self.idle_polls = 0;
        let delivered = posted.and_then(|()| self.drain());
        self.completed = self.posted;
        delivered
    }

    pub fn receive(&mut self, bytes: &Range<usize>) -> Result<()> {
        let (data, size, context) = (self.locate(bytes).cast(), bytes.len(), self.next_context());
        let Self { endpoint, descriptor, tagged, .. } = *self;
        // SAFETY: the arena and the contexts outlive the endpoint.
        self.post("receive", || unsafe {
            match tagged {
                true => call!(endpoint, tagged => recv(data, size, descriptor, FI_ADDR_UNSPEC, 0, 0, context)),
                false => call!(endpoint, msg => recv(data, size, descriptor, FI_ADDR_UNSPEC, context)),
            }
        })
    }

    /// Waits until everything posted has completed.
    pub fn drain(&mut self) -> Result<()> {
        while self.completed < self.posted {
            self.progress()?;
        }
        self.idle_polls = 0;
        Ok(())
    }

    pub fn progress(&mut self) -> Result<()> {
        let mut entries = [null::<c_void>(); 16];
        // SAFETY: an entry of this queue's format is one pointer.
        let count =
            unsafe { call!(self.queue, ops => read(entries.as_mut_ptr().cast(), entries.len())) };
        match -count as i32 {
            ..0 => {
                self.completed = self.posted.min(self.completed + count as usize);
                self.idle_polls = 0;
                Ok(())
            }
            FI_EAGAIN => self.idle(),
            FI_EAVAIL => {
                let mut failure = fi_cq_err_entry::ZERO;
                // SAFETY: `failure` is as long as any version's error entry.
                unsafe { call!(self.queue, ops => readerr(&mut failure, 0)) };
                Err(self.library.error("a transfer failed", failure.err))
            }
            code => Err(self.library.error("fi_cq_read", code)),
        }
    }

    /// Spins at first, then shares the CPU, in case the other side needs this very one.
    fn idle(&mut self) -> Result<()> {
        const SPINS: u32 = 1024;
        self.idle_polls += 1;
        if self.idle_polls == SPINS {
            self.idle_since = Instant::now();
        } else if self.idle_polls.is_multiple_of(SPINS) {
            ensure!(self.idle_since.elapsed() < PATIENCE, "nothing arrived for {PATIENCE:?}");
            std::thread::yield_now();
        }
        Ok(())
    }
}

impl Drop for Endpoint<'_> {
    fn drop(&mut self) {
        while let Some(object) = self.objects.pop() {
            // SAFETY: the object is open, and those that depend on it have been closed.
            unsafe { call!(object, ops => close()) };
        }
    }
}
