//! `fi_param_*` and `fi_getparams`: the environment variables, ours and those a program defines.

use std::ffi::CString;
use std::ptr::write_unaligned as write;

use once_cell::race::OnceBox;
use selvedge_ffi::*;
use selvedge_process::settings;

use crate::boundary::*;

#[rustfmt::skip]
const BUILT_IN: &[(&str, u32, &str)] = &[
    ("FI_PROVIDER", FI_PARAM_STRING, "Providers to offer, between commas; a leading ^ lists those to hide"),
    ("FI_LOG_LEVEL", FI_PARAM_STRING, "warn (the default), trace, info or debug"),
    ("FI_LOG_PROV", FI_PARAM_STRING, "Providers to log, between commas; a leading ^ lists those to silence"),
    ("FI_LOG_SUBSYS", FI_PARAM_STRING, "Subsystems to log, between commas; a leading ^ lists those to silence"),
    ("FI_LOG_INTERVAL", FI_PARAM_INT, "Milliseconds between repeats of a rate-limited line (default 2000)"),
    ("FI_TCP_IFACE", FI_PARAM_STRING, "Interfaces, addresses or subnets for tcp and selvedge; a leading ^ inverts"),
    ("FI_SELVEDGE_IFACE", FI_PARAM_STRING, "Interfaces, addresses or subnets for selvedge alone"),
    ("FI_TCP_FIREWALL_ADDR", FI_PARAM_BOOL, "Tell peers that no call can reach this host"),
    ("FI_TCP_PORT_LOW_RANGE", FI_PARAM_INT, "The lowest port that an endpoint may choose"),
    ("FI_TCP_PORT_HIGH_RANGE", FI_PARAM_INT, "The highest port that an endpoint may choose"),
    ("FI_UDP_IFACE", FI_PARAM_STRING, "Interfaces, addresses or subnets for udp"),
    ("FI_SOCKETS_IFACE", FI_PARAM_STRING, "Interfaces, addresses or subnets for sockets"),
    ("FI_NET_IFACE", FI_PARAM_STRING, "Interfaces, addresses or subnets for net"),
    ("FI_VERBS_IFACE", FI_PARAM_STRING, "Interfaces, addresses or subnets for verbs"),
    ("FI_VERBS_DEVICE_NAME", FI_PARAM_STRING, "Use only the RDMA devices whose names start with this"),
    ("FI_VERBS_GID_IDX", FI_PARAM_INT, "The entry of an RDMA port's address table to use"),
    ("FI_VERBS_TOS", FI_PARAM_INT, "The traffic class of RoCE packets"),
    ("FI_MR_CACHE_MAX_COUNT", FI_PARAM_SIZE_T, "The most registrations to cache; 0 caches none"),
    ("FI_MR_CACHE_MAX_SIZE", FI_PARAM_SIZE_T, "The most bytes of registrations to cache"),
    ("FI_MR_CACHE_MONITOR", FI_PARAM_STRING, "disabled caches no host memory; every other monitor means userfaultfd"),
    ("FI_HMEM", FI_PARAM_STRING, "Kinds of GPU memory to use, between commas; without cuda there is none"),
    ("FI_HMEM_CUDA_USE_DMABUF", FI_PARAM_BOOL, "Give adapters GPU memory as a dma-buf (default yes)"),
    ("FI_HMEM_DISABLE_P2P", FI_PARAM_BOOL, "Keep adapters and other processes away from GPU memory"),
    ("FI_HMEM_CUDA_USE_GDRCOPY", FI_PARAM_BOOL, "Use gdrcopy for short GPU copies (default yes)"),
    ("SELVEDGE_VERBS_SERVICE_LEVEL", FI_PARAM_INT, "The service level of RDMA packets, from 0 to 15"),
    ("SELVEDGE_VERBS_PKEY", FI_PARAM_STRING, "The InfiniBand partition to use, such as 0x8001"),
    ("SELVEDGE_VERBS_WINDOWS", FI_PARAM_BOOL, "Give each long message's buffer a key that ends with it"),
    ("SELVEDGE_TRANSPORTS", FI_PARAM_STRING, "Transports that the selvedge provider may use; a leading ^ inverts"),
    ("SELVEDGE_PEER_TIMEOUT", FI_PARAM_INT, "Seconds of silence after which a host counts as dead"),
    ("SELVEDGE_SHM_DIR", FI_PARAM_STRING, "A directory where processes meet when they share no network namespace"),
    ("SELVEDGE_SHM_DIRECT", FI_PARAM_STRING, "Copy large messages between processes directly: auto, always or never"),
    ("SELVEDGE_AUTH_KEY", FI_PARAM_STRING, "A secret that every peer of a job must share"),
    ("SELVEDGE_JOB_KEY", FI_PARAM_STRING, "The secret of the endpoints that an MPI opens, which selvedge run sets"),
    ("SELVEDGE_PROGRAM_LIBRARY", FI_PARAM_STRING, "The program's own libfabric.so.1, which is the vendor's on a host with such an adapter"),
    ("SELVEDGE_VENDOR_LIBRARY", FI_PARAM_STRING, "Another libfabric.so.1, for the networks that only it can drive"),
    ("SELVEDGE_VENDOR_PROVIDER", FI_PARAM_STRING, "The provider of that library that carries selvedge traffic between hosts"),
    ("SELVEDGE_STATS", FI_PARAM_BOOL, "Print each transport's traffic as an endpoint closes"),
];

struct Defined {
    variable: String,
    kind: u32,
    help: String,
    next: OnceBox<Defined>,
}

/// A list that only grows, so that it needs no lock and a forked child can keep using it.
static DEFINED: OnceBox<Defined> = OnceBox::new();

fn all() -> Vec<(&'static str, u32, &'static str)> {
    let defined = std::iter::successors(DEFINED.get(), |entry| entry.next.get());
    let defined = defined.map(|entry| (&*entry.variable, entry.kind, &*entry.help));
    BUILT_IN.iter().copied().chain(defined).collect()
}

/// The variable behind a provider's parameter.
pub fn variable(provider: Option<Given<fi_provider>>, name: Option<String>) -> Result<String> {
    let name = name.ok_or(INVALID)?;
    Ok(match provider.map_or(Ok(None), |provider| provider.name())?.as_deref() {
        None | Some("core") => format!("FI_{name}").to_uppercase(),
        Some(provider) => format!("FI_{provider}_{name}").to_uppercase(),
    })
}

pub fn define(variable: String, kind: u32, help: String) -> Result {
    require(!help.is_empty() && kind <= FI_PARAM_SIZE_T, FI_EINVAL)?;
    let (mut end, mut new) =
        (&DEFINED, Box::new(Defined { variable, kind, help, next: OnceBox::new() }));
    while let Err(refused) = end.set(new) {
        (end, new) = (end.get().map_or(end, |entry| &entry.next), refused);
    }
    Ok(())
}

/// `fi_param_get`.
pub fn get(provider: Option<Given<fi_provider>>, name: Option<String>, value: Raw) -> Result {
    super::logging::start();
    let variable = &variable(provider, name)?;
    let known = all().into_iter().rfind(|known| known.0 == variable).ok_or(Code(FI_ENOENT))?;
    let name = CString::new(known.0).map_err(|_| INVALID)?;
    require(std::env::var_os(variable).is_some(), FI_ENODATA)?;
    require(!value.is_null(), FI_EINVAL)?;
    let integer = || settings::parsed(variable, "a whole number", parse_integer).ok_or(INVALID);
    // SAFETY: the program has room for the type with which the variable was defined. A string result
    // is the environment's own, as in libfabric.
    unsafe {
        let (text, int, size) =
            (value.as_ptr().cast(), value.as_ptr().cast(), value.as_ptr().cast());
        match known.1 {
            FI_PARAM_STRING => write(text, libc::getenv(name.as_ptr())),
            FI_PARAM_BOOL => write(int, i32::from(settings::switch(variable).ok_or(INVALID)?)),
            FI_PARAM_INT => write(int, i32::try_from(integer()?).map_err(|_| INVALID)?),
            _ => write(size, usize::try_from(integer()?).map_err(|_| INVALID)?),
        }
    }
    Ok(())
}

fn parse_integer(text: &str) -> Option<i128> {
    text.strip_prefix("0x").map_or(text.parse(), |digits| i128::from_str_radix(digits, 16)).ok()
}

/// The value to list. People paste these lists into reports, so secrets are left out.
fn shown(variable: &str) -> Option<String> {
    let value = std::env::var(variable).ok()?;
    let is_secret = ["SELVEDGE_AUTH_KEY", "SELVEDGE_JOB_KEY"].contains(&variable);
    Some(if is_secret { "(hidden)".into() } else { value })
}

/// `fi_getparams`: every parameter, in an array that ends with a blank one, and their number.
pub fn list(result: Out<*mut fi_param>, count: Out<i32>) -> Result {
    result.check().and(count.check())?;
    let (entries, len) = heap::build(|heap| {
        let describe = |(name, kind, help)| fi_param {
            name: heap.string(Some(name)),
            r#type: kind,
            help_string: heap.string(Some(help)),
            value: heap.string(shown(name).as_deref()),
        };
        let entries: Vec<_> = all().into_iter().map(describe).collect();
        (heap.terminated(&entries), entries.len())
    })?;
    result.put(entries).and(count.put(len as i32))
}

/// `fi_freeparams`.
pub fn free(entries: Raw<fi_param>) -> Result {
    let mut next = entries.as_ptr();
    // SAFETY: the program gives up null or an array from `list`, which a blank entry ends.
    unsafe {
        while let Some(entry) = next.as_ref().filter(|entry| !entry.name.is_null()) {
            free!(entry.name, entry.help_string, entry.value);
            next = next.add(1);
        }
        free!(entries.as_ptr());
    }
    Ok(())
}
