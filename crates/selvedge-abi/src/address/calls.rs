//! The calls that open and use an address vector.

use std::ffi::{c_char, c_void};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use selvedge_engine::Name;
use selvedge_ffi::*;
use selvedge_process::Lock;

use super::journal::Journal;
use super::{AddressVector, set};
use crate::boundary::*;
use crate::domain::Domain;
use crate::info::address::fits;
use crate::info::{Format, format};
use crate::mpi::open_mpi;
use crate::provider::place;

/// Leaves 32 bits for the index.
const MAX_CONTEXT_BITS: i32 = 32;

static OPS: fi_ops_av = table!(fi_ops_av {
    insert,
    insertsvc,
    insertsym,
    remove,
    lookup,
    straddr,
    av_set: set::open,
    insert_auth_key: unsupported,
    lookup_auth_key: unsupported,
    set_user_id
});

parts! { unsafe impl<'a> fi_av_attr {
    name(name) -> Option<String>;
}}

pub fn open(domain: &Object<Domain>, attr: InOut<fi_av_attr>, result: New<fid_av>) -> Result {
    let old @ fi_av_attr { r#type, rx_ctx_bits, count, flags, map_addr, .. } = **attr;
    require(flags & FI_EVENT == 0, FI_ENOSYS)?;
    only(flags, FI_READ | FI_SYMMETRIC | FI_AV_USER_ID)?;
    require(r#type <= FI_AV_TABLE && (0..=MAX_CONTEXT_BITS).contains(&rx_ctx_bits), FI_EINVAL)?;
    let journal = match attr.name()? {
        Some(name) => Some(Lock::new(Journal::open(&name, flags & FI_READ == 0)?)),
        None if flags & FI_READ != 0 => return Err(INVALID),
        None => None,
    };
    let mapped =
        if journal.is_some() && map_addr.is_null() { count.clamp(1024, 1 << 20) } else { 0 };
    let mut indexes = Vec::new();
    indexes.try_reserve_exact(mapped).map_err(|_| Code(FI_ENOMEM))?;
    indexes.extend(0..mapped as u64);
    // Attributes that leave nothing to us may be constant.
    if mapped > 0 || r#type == FI_AV_UNSPEC {
        attr.replace(fi_av_attr {
            map_addr: if mapped > 0 { indexes.as_mut_ptr().cast() } else { map_addr },
            r#type: if r#type == FI_AV_UNSPEC { FI_AV_TABLE } else { r#type },
            ..old
        })?;
    }
    let vector = AddressVector {
        engine: selvedge_engine::AddressVector::new(),
        context_bits: rx_ctx_bits as u32,
        sets: Lock::default(),
        flags,
        journal,
        _indexes: indexes,
        domain: domain.hold(),
    };
    vector.replay(None)?;
    result.publish(vector, FI_CLASS_AV, |fid| fid_av { fid, ops: &OPS })
}

/// The last arguments of every insert: null or an array for the addresses, the flags, and with
/// `FI_SYNC_ERR` an array for the errors. Each has an element for every name that the call gives.
struct Outcomes(*mut fi_addr_t, u64, *mut i32);

argument!([] Outcomes = |addresses: *mut fi_addr_t, flags: u64, errors: *mut c_void| {
    Self(addresses, flags, errors.cast())
});

impl AddressVector {
    /// Inserts each name, and counts those that went in.
    fn insert_all(&self, names: impl Iterator<Item = Option<Name>>, to: Outcomes) -> Result<usize> {
        let Outcomes(addresses, flags, errors) = to;
        only(flags, FI_MORE | FI_SYNC_ERR | FI_AV_USER_ID | FI_FIREWALL_ADDR)?;
        require(self.flags & FI_READ == 0, FI_EACCES)?;
        require(flags & FI_SYNC_ERR == 0 || !errors.is_null(), FI_EINVAL)?;
        let (has_ids, sets_ids_later) =
            (flags & FI_AV_USER_ID != 0, self.flags & FI_AV_USER_ID != 0);
        require(!has_ids || !addresses.is_null() && !sets_ids_later, FI_EINVAL)?;
        let mut inserted = 0;
        for (index, name) in names.enumerate() {
            let name = name.filter(format::is_reachable).ok_or(Code(FI_EADDRNOTAVAIL));
            let result = name.and_then(|name| {
                let address = self.insert(&name)?;
                if flags & FI_FIREWALL_ADDR != 0 {
                    self.engine.set_firewalled(name.fingerprint())?;
                }
                Ok(address)
            });
            // SAFETY: the rule of `Outcomes`.
            unsafe {
                if let (Ok(address), true) = (result, has_ids || sets_ids_later) {
                    let id = if has_ids { *addresses.add(index) } else { FI_ADDR_NOTAVAIL };
                    self.engine.set_alias(address, id)?;
                }
                if !addresses.is_null() {
                    addresses.add(index).write(result.unwrap_or(FI_ADDR_NOTAVAIL));
                }
                if flags & FI_SYNC_ERR != 0 {
                    *errors.add(index) = result.err().map_or(0, |Code(code)| code);
                }
            }
            inserted += usize::from(result.is_ok());
        }
        Ok(inserted)
    }

    fn resolve(&self, node: Option<&str>, service: Option<&str>) -> Option<Name> {
        let Some(format) = self.domain.names().addr_format() else {
            return Format::Local.decode(place::local_name(node, service).as_bytes());
        };
        let found = place::addresses_of(node, service, false, false);
        let found = found.inspect_err(|reason| log::info!("{reason}")).ok()?;
        let fitting = found.iter().find(|address| fits(format, **address));
        fitting.or(found.first()).copied().map(Name::Ip)
    }
}

fn insert(vector: &Object<AddressVector>, names: Raw, count: usize, to: Outcomes) -> Result<usize> {
    require(!names.is_null() || count == 0, FI_EINVAL)?;
    open_mpi::note_peers();
    // SAFETY: there are `count` names, in the domain's format.
    vector.insert_all(unsafe { vector.domain.names().read(names) }.take(count), to)
}

type Text = Option<String>;

fn insertsvc(
    vector: &Object<AddressVector>,
    node: Text,
    port: Text,
    to: Outcomes,
) -> Result<usize> {
    insertsym(vector, node, 1, port, 1, to)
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

fn insertsym(
    vector: &Object<AddressVector>,
    node: Text,
    nodes: usize,
    service: Text,
    services: usize,
    to: Outcomes,
) -> Result<usize> {
    require(node.is_some() || service.is_some(), FI_EINVAL)?;
    let count = nodes.checked_mul(services).filter(|count| i32::try_from(*count).is_ok());
    let step = |text: &Text, steps| {
        text.as_deref().map_or(Some(None), |text| stepped(text, steps).map(Some))
    };
    let names = (0..count.ok_or(INVALID)?).map(|index| {
        let (node, service) = (step(&node, index / services)?, step(&service, index % services)?);
        vector.resolve(node.as_deref(), service.as_deref())
    });
    vector.insert_all(names, to)
}

fn remove(vector: &Object<AddressVector>, addresses: &[fi_addr_t], flags: u64) -> Result {
    only(flags, 0)?;
    require(vector.flags & FI_READ == 0, FI_EACCES)?;
    let mut outcome = Ok(());
    for &address in addresses {
        outcome = vector.remove(address).and(outcome);
    }
    outcome
}

/// By fi_av(3), a short buffer gets a truncated name.
fn lookup(vector: &Object<AddressVector>, address: fi_addr_t, name: Reply) -> Result {
    name.put_some(&vector.domain.names().encode(&vector.name_at(address)?)).map(drop)
}

fn straddr(Own(vector): Own<AddressVector>, name: Raw, text: Reply) -> Result<*const c_char> {
    // SAFETY: the name is null or in the domain's format.
    let name = unsafe { vector.domain.names().read(name) }.next().flatten();
    Ok(text.put_text(&format::to_text(&name.ok_or(INVALID)?))?)
}

fn set_user_id(vector: &Object<AddressVector>, address: u64, id: u64, flags: u64) -> Result {
    only(flags, 0)?;
    require(vector.flags & FI_AV_USER_ID != 0, FI_EINVAL)?;
    Ok(vector.engine.set_alias(address, id)?)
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
