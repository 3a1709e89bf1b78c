//! An endpoint's names, connections and groups: fi_cm(3).

mod join;

use std::sync::Arc;

use selvedge_engine::Name;
use selvedge_ffi::*;

use crate::boundary::*;
use crate::connection::active::Connection;
use crate::connection::check_data;
use crate::endpoint::{Endpoint, Role};
use crate::events::Subject;

pub static OPS: fi_ops_cm = table!(fi_ops_cm {
    setname,
    getname,
    getpeer,
    connect,
    listen: unsupported,
    accept,
    reject: unsupported,
    shutdown,
    join: join::join
});

fn setname(this: &Object<Endpoint>, name: &[u8]) -> Result {
    this.rename(this.domain.names().decode(name).ok_or(INVALID)?)
}

fn getname(this: &Object<Endpoint>, name: Reply) -> Result {
    name.put(&this.domain.names().encode(&this.name()?))
}

fn connected(this: &Object<Endpoint>) -> Result<(&Object<Endpoint>, &Arc<Connection>)> {
    let Role::Connected(connection) = &this.base().role else { return Err(Code(FI_ENOSYS)) };
    Ok((this.base(), connection))
}

fn getpeer(this: &Object<Endpoint>, name: Reply) -> Result {
    name.put(&this.domain.names().encode(&Name::Ip(connected(this)?.1.peer()?)))
}

fn connect(this: &Object<Endpoint>, peer: Raw, data: &[u8]) -> Result {
    let ((this, connection), format) = (connected(this)?, this.domain.names());
    check_data(data)?;
    // SAFETY: the name is null or in the domain's format.
    let peer = unsafe { format.read(peer) }.next();
    let Some(Name::Ip(peer)) = peer.unwrap_or_else(|| format.decode(&this.info.destination)) else {
        return Err(INVALID);
    };
    this.enable()?;
    connection.dial(this.engine()?, (this.events()?, Subject::of(this)), peer, data)
}

fn accept(this: &Object<Endpoint>, data: &[u8]) -> Result {
    let (this, connection) = connected(this)?;
    check_data(data)?;
    this.enable()?;
    connection.accept(this.engine()?, (this.events()?, Subject::of(this)), data)
}

fn shutdown(this: &Object<Endpoint>, flags: u64) -> Result {
    let (this, connection) = connected(this)?;
    only(flags, 0)?;
    connection.shut_down(this.engine())
}
