//! Connection requests. Each is a value that accepting or rejecting consumes.
//!
//! The C handle is only a name for it in a table. The handle's memory is never freed, so using one
//! again is an error and not a use after free.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard};

use selvedge_ffi::*;
use selvedge_process::{Descriptor, PerProcess, locked};

use crate::boundary::*;

/// A spent handle names a new request only after this many others have been spent.
const QUARANTINE: usize = 1 << 16;

/// A peer that waits for an answer. Dropping it refuses the peer.
pub struct Caller {
    pub socket: Descriptor,
    pub is_stock: bool,
}

struct Request {
    caller: Caller,
    /// The local one and the peer's, until an endpoint has claimed the request.
    addresses: Option<(SocketAddr, SocketAddr)>,
    fabric: usize,
}

#[derive(Default)]
struct Table {
    live: HashMap<usize, Request>,
    spent: VecDeque<usize>,
}

fn table() -> MutexGuard<'static, Table> {
    static TABLE: PerProcess<Mutex<Table>> = PerProcess::new();
    locked(TABLE.get_or_init(Mutex::default))
}

/// The address of a request's C handle, or any other pointer that the program passes for one.
#[derive(Clone, Copy, Debug)]
pub struct RequestHandle(pub usize);

impl RequestHandle {
    pub fn issue(caller: Caller, addresses: (SocketAddr, SocketAddr), fabric: usize) -> Self {
        let mut table = table();
        let reused = if table.spent.len() > QUARANTINE { table.spent.pop_front() } else { None };
        let head = fid { fclass: FI_CLASS_CONNREQ, ops: &OPS, ..Zeroed::ZERO };
        let handle = reused.unwrap_or_else(|| Box::into_raw(Box::new(head)) as usize);
        table.live.insert(handle, Request { caller, addresses: Some(addresses), fabric });
        Self(handle)
    }

    /// Reserves the request for one endpoint, and gives its local and remote addresses.
    pub fn claim(self) -> Result<(SocketAddr, SocketAddr)> {
        table().live.get_mut(&self.0).and_then(|request| request.addresses.take()).ok_or(INVALID)
    }

    pub fn consume(self) -> Result<Caller> {
        let mut table = table();
        let request = table.live.remove(&self.0).ok_or(INVALID)?;
        table.spent.push_back(self.0);
        Ok(request.caller)
    }
}

/// Refuses the requests that a closing fabric never answered.
pub fn refuse_all_of(fabric: usize) {
    let Table { live, spent } = &mut *table();
    spent.extend(live.extract_if(|_, request| request.fabric == fabric).map(|(handle, _)| handle));
}

static OPS: fi_ops = fi_ops { close: slot(close), ..NO_OPERATIONS };

fn close(handle: Raw<fid>) -> Result {
    RequestHandle(handle.address()).consume().map(drop)
}
