//! Connection requests. Each is a value that accepting or rejecting consumes.
//!
//! The C handle is only a name for it in a table. The handle's memory is never freed, so using one
//! again is an error and not a use after free.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use selvedge_ffi::*;
use selvedge_process::{Descriptor, PerProcess};
use selvedge_transport::connection;

use crate::boundary::{INVALID, NO_OPERATIONS, Raw, Result, require, slot};

/// A spent handle names a new request only after this many others have been spent.
const QUARANTINE: usize = 1 << 16;

/// A peer that waits for an answer. Dropping it refuses the peer.
pub struct Request {
    pub socket: Descriptor,
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

impl Request {
    pub fn reject(self, data: &[u8]) {
        // A peer that has gone needs no answer.
        let _ = connection::send(&self.socket, connection::REJECT, data);
    }
}

struct Entry {
    request: Request,
    fabric: usize,
    has_endpoint: bool,
}

#[derive(Default)]
struct Table {
    live: HashMap<usize, Entry>,
    spent: VecDeque<usize>,
}

fn table() -> MutexGuard<'static, Table> {
    static TABLE: PerProcess<Mutex<Table>> = PerProcess::new();
    TABLE.get_or_init(Mutex::default).lock().unwrap_or_else(PoisonError::into_inner)
}

/// The address of a request's C handle, or any other pointer that the program passes for one.
#[derive(Clone, Copy, Debug)]
pub struct RequestHandle(pub usize);

impl RequestHandle {
    pub fn issue(request: Request, fabric: usize) -> Self {
        let mut table = table();
        let reused = if table.spent.len() > QUARANTINE { table.spent.pop_front() } else { None };
        let handle = reused.unwrap_or_else(|| {
            Box::into_raw(Box::new(fid { fclass: FI_CLASS_CONNREQ, ops: &OPS, ..Zeroed::ZERO }))
                as usize
        });
        table.live.insert(handle, Entry { request, fabric, has_endpoint: false });
        Self(handle)
    }

    /// Reserves the request for one endpoint, and gives its local and remote addresses.
    pub fn claim(self) -> Result<(SocketAddr, SocketAddr)> {
        let mut table = table();
        let entry = table.live.get_mut(&self.0).ok_or(INVALID)?;
        require(!std::mem::replace(&mut entry.has_endpoint, true), FI_EINVAL)?;
        Ok((entry.request.local, entry.request.peer))
    }

    pub fn consume(self) -> Result<Request> {
        let mut table = table();
        let entry = table.live.remove(&self.0).ok_or(INVALID)?;
        table.spent.push_back(self.0);
        Ok(entry.request)
    }
}

/// Refuses the requests that a closing fabric never answered.
pub fn refuse_all_of(fabric: usize) {
    let table = &mut *table();
    table
        .spent
        .extend(table.live.extract_if(|_, entry| entry.fabric == fabric).map(|(handle, _)| handle));
}

static OPS: fi_ops = fi_ops { close: slot(close), ..NO_OPERATIONS };

fn close(handle: Raw<fid>) -> Result {
    RequestHandle(handle.address()).consume().map(drop)
}
