//! The function table of an address vector.

use std::ffi::{c_char, c_void};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use selvedge_engine::Name;
use selvedge_ffi::*;

use super::{AddressVector, Format, format, set};
use crate::boundary::object::Object;
use crate::boundary::unsupported::unsupported;
use crate::boundary::{
    Code, INVALID, Result, array, counted, only, put_bytes, put_text, require, shielded, status,
    text,
};
use crate::info::address::fits;
use crate::mpi::open_mpi;
use crate::provider::place;

pub static OPS: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert,
    insertsvc,
    insertsym,
    remove,
    lookup,
    straddr,
    av_set: set::open,
    insert_auth_key: unsupported(),
    lookup_auth_key: unsupported(),
    set_user_id,
};

impl AddressVector {
    /// Inserts each name, and counts those that went in.
    ///
    /// # Safety
    /// `addresses` is null or has room for them all, as has `context` with `FI_SYNC_ERR`.
    unsafe fn insert_all(
        &self,
        names: impl Iterator<Item = Option<Name>>,
        addresses: *mut fi_addr_t,
        flags: u64,
        context: *mut c_void,
    ) -> Result<usize> {
        only(flags, FI_MORE | FI_SYNC_ERR | FI_AV_USER_ID)?;
        require(self.flags & FI_READ == 0, FI_EACCES)?;
        require(flags & FI_SYNC_ERR == 0 || !context.is_null(), FI_EINVAL)?;
        require(
            flags & FI_AV_USER_ID == 0 || !addresses.is_null() && self.flags & FI_AV_USER_ID == 0,
            FI_EINVAL,
        )?;
        let mut inserted = 0;
        for (index, name) in names.enumerate() {
            let result = name
                .filter(format::is_reachable)
                .ok_or(Code(FI_EADDRNOTAVAIL))
                .and_then(|name| self.insert(&name));
            // SAFETY: the caller's promise.
            unsafe {
                if let (Ok(address), true) = (result, (flags | self.flags) & FI_AV_USER_ID != 0) {
                    let id = if flags & FI_AV_USER_ID != 0 {
                        *addresses.add(index)
                    } else {
                        FI_ADDR_NOTAVAIL
                    };
                    self.engine.set_alias(address, id)?;
                }
                if !addresses.is_null() {
                    addresses.add(index).write(result.unwrap_or(FI_ADDR_NOTAVAIL));
                }
                if flags & FI_SYNC_ERR != 0 {
                    context
                        .cast::<i32>()
                        .add(index)
                        .write(result.err().map_or(0, |Code(code)| code));
                }
            }
            inserted += usize::from(result.is_ok());
        }
        Ok(inserted)
    }

    fn resolve(&self, node: Option<&str>, service: Option<&str>) -> Option<Name> {
        let Format::Ip(format) = self.domain.names() else {
            return Format::Local.decode(place::local_name(node, service).as_bytes());
        };
        let found = place::addresses_of(node, service, false, false)
            .inspect_err(|reason| log::info!("{reason}"))
            .ok()?;
        found
            .iter()
            .find(|address| fits(format, **address))
            .or(found.first())
            .copied()
            .map(Name::Ip)
    }
}

unsafe extern "C" fn insert(
    vector: *mut fid_av,
    mut next: *const c_void,
    count: usize,
    addresses: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> i32 {
    // SAFETY: the contract of fi_av(3).
    counted(|| unsafe {
        require(!next.is_null() || count == 0, FI_EINVAL)?;
        let vector = Object::<AddressVector>::checked(vector)?;
        open_mpi::note_peers();
        let format = vector.domain.names();
        let names = (0..count).map(|_| {
            let bytes = format.bytes_at(next);
            next = next.byte_add(bytes.len());
            format.decode(bytes)
        });
        vector.insert_all(names, addresses, flags, context)
    }) as i32
}

unsafe extern "C" fn insertsvc(
    vector: *mut fid_av,
    node: *const c_char,
    service: *const c_char,
    address: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> i32 {
    // SAFETY: the contract of fi_av(3).
    unsafe { insertsym(vector, node, 1, service, 1, address, flags, context) }
}

/// The node or service `steps` after `text`: the next addresses, or the next numbers at its end.
fn stepped(text: &str, steps: usize) -> Option<String> {
    let stem = text.trim_end_matches(|letter: char| letter.is_ascii_digit());
    let digits = &text[stem.len()..];
    Some(match text.parse() {
        _ if steps == 0 => text.to_owned(),
        Ok(IpAddr::V4(ip)) => {
            Ipv4Addr::from_bits(ip.to_bits().checked_add(steps.try_into().ok()?)?).to_string()
        }
        Ok(IpAddr::V6(ip)) => {
            Ipv6Addr::from_bits(ip.to_bits().checked_add(steps as u128)?).to_string()
        }
        Err(_) => {
            format!("{stem}{:01$}", digits.parse::<usize>().ok()?.checked_add(steps)?, digits.len())
        }
    })
}

unsafe extern "C" fn insertsym(
    vector: *mut fid_av,
    node: *const c_char,
    nodes: usize,
    service: *const c_char,
    services: usize,
    addresses: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> i32 {
    // SAFETY: the contract of fi_av(3).
    counted(|| unsafe {
        let (vector, node, service) =
            (Object::<AddressVector>::checked(vector)?, text(node), text(service));
        require(node.is_some() || service.is_some(), FI_EINVAL)?;
        let count = nodes
            .checked_mul(services)
            .filter(|count| i32::try_from(*count).is_ok())
            .ok_or(INVALID)?;
        let step = |text: &Option<String>, steps| {
            text.as_deref().map_or(Some(None), |text| stepped(text, steps).map(Some))
        };
        let names = (0..count).map(|index| {
            vector.resolve(
                step(&node, index / services)?.as_deref(),
                step(&service, index % services)?.as_deref(),
            )
        });
        vector.insert_all(names, addresses, flags, context)
    }) as i32
}

unsafe extern "C" fn remove(
    vector: *mut fid_av,
    addresses: *mut fi_addr_t,
    count: usize,
    flags: u64,
) -> i32 {
    // SAFETY: the contract of fi_av(3).
    status(|| unsafe {
        only(flags, 0)?;
        let vector = Object::<AddressVector>::checked(vector)?;
        require(vector.flags & FI_READ == 0, FI_EACCES)?;
        let mut outcome = Ok(());
        for &address in array(addresses, count)? {
            outcome = vector.remove(address).and(outcome);
        }
        outcome
    })
}

unsafe extern "C" fn lookup(
    vector: *mut fid_av,
    address: fi_addr_t,
    name: *mut c_void,
    room: *mut usize,
) -> i32 {
    // SAFETY: the contract of fi_av(3), by which a short buffer gets a truncated name.
    status(|| unsafe {
        let vector = Object::<AddressVector>::checked(vector)?;
        put_bytes(&vector.domain.names().encode(&vector.name_at(address)?), name, room).map(drop)
    })
}

unsafe extern "C" fn straddr(
    vector: *mut fid_av,
    name: *const c_void,
    buffer: *mut c_char,
    room: *mut usize,
) -> *const c_char {
    // SAFETY: the contract of fi_av(3).
    shielded(std::ptr::null(), || unsafe {
        let format = Object::<AddressVector>::own(vector).domain.names();
        let name = (!name.is_null()).then(|| format.decode(format.bytes_at(name))).flatten();
        let (Some(name), Some(room)) = (name, room.as_mut()) else { return std::ptr::null() };
        let text = format::to_text(&name);
        put_text(&text, buffer, std::mem::replace(room, text.len() + 1));
        buffer
    })
}

unsafe extern "C" fn set_user_id(
    vector: *mut fid_av,
    address: fi_addr_t,
    id: fi_addr_t,
    flags: u64,
) -> i32 {
    status(|| {
        only(flags, 0)?;
        // SAFETY: the contract of fi_av(3).
        let vector = unsafe { Object::<AddressVector>::checked(vector)? };
        require(vector.flags & FI_AV_USER_ID != 0, FI_EINVAL)?;
        Ok(vector.engine.set_alias(address, id)?)
    })
}

#[cfg(test)]
mod tests {
    use super::stepped;

    #[test]
    fn names_count_on_from_their_last_number() {
        assert_eq!(stepped("node098", 3).unwrap(), "node101");
        assert_eq!(stepped("10.0.0.255", 1).unwrap(), "10.0.1.0");
        assert_eq!((stepped("head", 0).as_deref(), stepped("head", 1)), (Some("head"), None));
    }
}
