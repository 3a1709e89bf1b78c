//! From a provider and an `fi_info` to the engine's configuration.

use std::sync::atomic::Ordering::Relaxed;

use selvedge_discovery::{InterfaceList, sockaddr};
use selvedge_engine::{Config, Name, Options, RailChoice, Transports};
use selvedge_ffi::*;
use selvedge_selection::{Kind, Selection};

use super::{Endpoint, Role};
use crate::boundary::{INVALID, Result};
use crate::domain::{self, Domain};
use crate::info::{Format, Info, address};
use crate::provider::offer::WRITE_ORDERS;
use crate::provider::place;
use crate::region::rights;
use crate::socket;

/// The name that an endpoint takes unless the program sets another.
pub fn first_name(domain: &Domain, info: &Info) -> Result<Name> {
    if domain.names().addr_format().is_some() {
        // An entry that the program has emptied still belongs to the domain's interface.
        let mut address =
            address::source_or_any(if info.source.is_empty() { &domain.info } else { info })?;
        if info.source.is_empty() {
            address.set_port(0);
        }
        return Ok(Name::Ip(address));
    }
    let mut name = address::string_in(&info.source);
    if name.is_empty() {
        name = place::local_name(None, None);
    }
    // fi_shm(7): we make these unique. MPICH needs all to have one length, and a pid proves nothing.
    if name.strip_prefix("fi_shm://").is_some_and(|rest| !rest.contains(':')) {
        name = format!("{name}:{:016x}", u64::from_ne_bytes(selvedge_process::random()?));
    }
    Format::Local.decode(name.as_bytes()).ok_or(INVALID)
}

/// The traffic class of an endpoint's IP packets, if it asks for one. Labels get RFC 4594's code points.
pub fn traffic_class(endpoint: &Endpoint) -> Option<u8> {
    let asked =
        [endpoint.info.tx.tclass, endpoint.info.domain.tclass, endpoint.domain.info.domain.tclass];
    let code_point = match asked.into_iter().find(|&class| class != FI_TC_UNSPEC)? {
        FI_TC_BEST_EFFORT => 0,
        FI_TC_SCAVENGER => 8,
        FI_TC_BULK_DATA => 10,
        FI_TC_LOW_LATENCY => 18,
        FI_TC_DEDICATED_ACCESS => 46,
        FI_TC_NETWORK_CTRL => 48,
        class => (class & !63 == FI_TC_DSCP).then_some(class as u8)?,
    };
    Some(code_point << 2)
}

fn rails(endpoint: &Endpoint, name: &Name) -> Result<RailChoice> {
    let (info, domain) = (&endpoint.info, &endpoint.domain);
    let source = if info.source.is_empty() { &domain.info.source } else { &info.source };
    let is_default = sockaddr::is_default(source) && *name == first_name(domain, info)?;
    let list = InterfaceList::from_settings(domain.fabric.provider.interface_variables);
    Ok(RailChoice { is_open: is_default || matches!(name, Name::Multihomed(..)), list })
}

fn transports(endpoint: &Endpoint, may_use_shm: bool, remote_access: u64) -> Result<Transports> {
    let domain = &endpoint.domain;
    let Some(selection) = domain::selection(domain.fabric.provider.path, &domain.info) else {
        return Ok(Transports::default());
    };
    let selection = Selection {
        excluded: if may_use_shm { &[] } else { &[Kind::Shm] },
        traffic_class: traffic_class(endpoint),
        regions: domain.regions.as_ref().map(|regions| (regions, rights(remote_access))),
        ..selection
    };
    Ok(selection.open().map_err(selvedge_engine::Error::from)?)
}

pub fn config(endpoint: &Endpoint, name: Name, may_use_shm: bool) -> Result<Config> {
    let (info, domain) = (&endpoint.info, &endpoint.domain.info);
    let caps = if info.caps == 0 { domain.caps } else { info.caps };
    // fi_getinfo(3): a capability with no modifier has them all.
    let has_modifier = caps & (FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE) != 0;
    let mut remote = if caps & (FI_RMA | FI_ATOMIC) != 0 && !has_modifier { !0 } else { caps };
    // The NCCL plug-in asks only to read, and flushes by reading its own regions.
    if caps & FI_HMEM != 0 && caps & FI_READ != 0 {
        remote |= FI_REMOTE_READ;
    }
    let is_connected = matches!(endpoint.role, Role::Connected(_));
    let options = Options {
        remote_access: remote & (FI_REMOTE_READ | FI_REMOTE_WRITE),
        ordered_writes: (info.tx.msg_order | info.rx.msg_order) & WRITE_ORDERS != 0,
        report_sources: caps & FI_SOURCE != 0,
        report_strangers: caps & FI_SOURCE != 0 && caps & FI_SOURCE_ERR != 0,
        enrol_peers: false,
        mpi: endpoint.mpi,
        auto_progress: domain.domain.data_progress == FI_PROGRESS_AUTO,
        may_block: matches!(endpoint.role, Role::Scalable)
            || is_connected && endpoint.domain.endpoints.is_crowded()
            || caps & (FI_RMA_EVENT | FI_TRIGGER) != 0
                && endpoint.domain.has_sleepers.load(Relaxed),
    };
    let key = if info.endpoint_key.is_empty() { &domain.domain_key } else { &info.endpoint_key };
    Ok(Config {
        rails: rails(endpoint, &name)?,
        traffic_class: traffic_class(endpoint),
        name,
        listen: !is_connected,
        ports: socket::port_range(),
        transports: transports(endpoint, may_use_shm, options.remote_access)?,
        auth_key: key.clone(),
        options,
    })
}
