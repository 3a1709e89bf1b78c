//! The `selvedge` provider as a plug-in of stock libfabric, which calls these two functions and then uses our
//! objects as any program would.

use std::ffi::{c_char, c_void};
use std::ptr::null_mut;

use selvedge_ffi::*;
use selvedge_process::reserve;
use selvedge_vendor::Library;

use crate::boundary::*;
use crate::entry::{explain, open_fabric};
use crate::info::{Info, List};
use crate::provider::offer::provider_version;
use crate::provider::{Query, survey};
use crate::runtime::host::Host;
use crate::runtime::logging;

const NAME: &str = "selvedge";
/// The host's own flags. With them it asks on behalf of `ofi_rxm` or another layer.
const PRIVATE_FLAGS: u64 = 0b1111 << 58;

type Text = *const c_char;
type GetInfo = unsafe extern "C" fn(u32, Text, Text, u64, *const fi_info, *mut *mut fi_info) -> i32;
type OpenFabric =
    unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> i32;

/// `fi_prov_ini`. It runs in every process, under the host's start-up lock, and so opens nothing.
pub fn describe() -> *mut fi_provider {
    extern "C" fn clean_up() {}
    let (getinfo, fabric): (GetInfo, OpenFabric) = (slot(get_info), slot(open_fabric::<1>));
    // The host writes to it, and keeps it to the end.
    let provider = Box::into_raw(Box::new(fi_provider {
        version: provider_version(),
        fi_version: API_VERSION,
        name: c"selvedge".as_ptr(),
        getinfo: getinfo as _,
        fabric: fabric as _,
        cleanup: clean_up as _,
        ..Zeroed::ZERO
    }));
    Library::forgo();
    // SAFETY: it is never freed.
    if let Some(host) = unsafe { Host::find(provider) } {
        host.define_text(c"iface", c"Interfaces, addresses or subnets to use; a leading ^ inverts");
    }
    provider
}

fn get_info(
    api_version: u32,
    node: Option<String>,
    service: Option<String>,
    flags: u64,
    hints: Raw<fi_info>,
    result: Out<*mut fi_info>,
) -> Result {
    require(flags & PRIVATE_FLAGS == 0, FI_ENODATA)?;
    logging::start();
    result.put(null_mut())?;
    require(!reserve::is_short(), FI_ENOMEM)?;
    only(flags, FI_SOURCE | FI_NUMERICHOST | FI_RESCAN)?;
    let _placeholders = selvedge_process::stdio::Placeholders::new();
    // SAFETY: they are null or well formed, at the layout of a host that has this API version.
    let read = unsafe { Info::read(hints.as_ptr(), Layout::implied_by(api_version)) };
    // The host has applied `prov_name` and `FI_PROVIDER`.
    let (has_hints, hints) = (!hints.is_null(), Info { provider: None, ..read });
    let providers = Some(NAME.into());
    let mut survey =
        survey(&Query { api_version, node, service, flags, hints, has_hints, providers });
    survey.declined.retain(|declined| declined.provider == NAME);
    explain(&survey);
    require(!survey.entries.is_empty(), FI_ENODATA)?;
    // The host would take a name for that of a lower layer.
    survey.entries.iter_mut().for_each(|entry| entry.provider = None);
    result.put(List::new(&survey.entries, Layout::ABI_1_10)?.into_raw())
}
