//! The exported functions. `ABI` is the minor number of the symbol version, which fixes the layout
//! of the caller's `fi_info`; how a call behaves follows the API version that it passes.

#![allow(clippy::missing_safety_doc, reason = "the crate's documentation states the one contract")]

use std::cell::Cell;
use std::ffi::{CString, c_char, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use selvedge_ffi::*;
use selvedge_process::reserve;
use selvedge_vendor::Library;

use crate::boundary::variadic::Arguments;
use crate::boundary::{
    Code, INVALID, Result, only, prefix, put, put_text, require, shielded, status, text,
};
use crate::info::{Info, list};
use crate::provider::vendor;
use crate::runtime::logging::{self, Origin};
use crate::runtime::reasons;
use crate::runtime::{errors, parameters};
use crate::{Query, Survey, fabric, print, survey};

fn layout(abi: u32) -> Layout {
    match abi {
        0 => Layout::ABI_1_0,
        1 => Layout::ABI_1_1,
        2 => Layout::ABI_1_2,
        3..=6 => Layout::ABI_1_3,
        7 => Layout::ABI_1_7,
        8 => Layout::ABI_1_8,
        _ => Layout::ABI_1_9,
    }
}

/// The oldest symbol version called so far. `fi_tostr` has only one, and reads no further than this.
static OLDEST_ABI: AtomicU32 = AtomicU32::new(u32::MAX);

fn called_at(abi: u32) -> Layout {
    OLDEST_ABI.fetch_min(abi, Relaxed);
    layout(abi)
}

pub extern "C" fn fi_version() -> u32 {
    API_VERSION
}

pub extern "C" fn fi_strerror(code: i32) -> *const c_char {
    errors::describe(code)
}

pub unsafe extern "C" fn fi_getinfo<const ABI: u32>(
    api_version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    result: *mut *mut fi_info,
) -> i32 {
    // SAFETY: the contract of fi_getinfo(3).
    status(|| unsafe {
        logging::start();
        put(result, null_mut())?;
        require(api_version <= API_VERSION, FI_ENOSYS)?;
        require(!reserve::is_short(), FI_ENOMEM)?;
        only(flags, FI_SOURCE | FI_NUMERICHOST | FI_PROV_ATTR_ONLY | FI_RESCAN)?;
        let _placeholders = selvedge_process::stdio::Placeholders::new();
        let (layout, has_hints) = (called_at(ABI), !hints.is_null());
        let (node, service, hints) = (text(node), text(service), Info::read(hints, layout));
        let survey = survey(&Query {
            api_version,
            node,
            service,
            flags,
            hints,
            has_hints,
            ..Query::default()
        });
        explain(&survey);
        require(!survey.entries.is_empty(), FI_ENODATA)?;
        put(result, list::allocate(&survey.entries, layout)?)
    })
}

/// Our own addition: a line for each provider that declined this thread's last `fi_getinfo`, valid
/// until its next.
pub extern "C" fn selvedge_getinfo_reasons() -> *const c_char {
    reasons::get()
}

/// Our own addition: 1 if this provider is Selvedge's, and 0 if it would be the vendor's.
pub unsafe extern "C" fn selvedge_has_provider(name: *const c_char) -> i32 {
    // SAFETY: the name is null or a string.
    shielded(0, || unsafe { text(name) }.is_some_and(|name| vendor::is_ours(&name)).into())
}

/// Logs why providers declined: as warnings where the user has a setting to put right, or asked for
/// a log and got nothing.
fn explain(survey: &Survey) {
    let lines: String = survey.declined.iter().map(|declined| format!("{declined}\n")).collect();
    reasons::set(&CString::new(lines).unwrap_or_default());
    for declined in &survey.declined {
        let is_warning = declined.is_mistake || survey.entries.is_empty() && logging::is_wanted();
        let level = if is_warning { log::Level::Warn } else { log::Level::Info };
        log::log!(target: &declined.provider, level, "{declined}");
    }
}

pub unsafe extern "C" fn fi_dupinfo<const ABI: u32>(info: *const fi_info) -> *mut fi_info {
    shielded(null_mut(), || {
        // SAFETY: the contract of fi_getinfo(3).
        let info = unsafe { Info::read(info, called_at(ABI)) };
        info.allocate(layout(ABI)).unwrap_or(null_mut())
    })
}

pub unsafe extern "C" fn fi_freeinfo<const ABI: u32>(info: *mut fi_info) {
    // SAFETY: the contract of fi_getinfo(3).
    shielded((), || unsafe { list::free(info, layout(ABI)) });
}

pub unsafe extern "C" fn fi_fabric<const ABI: u32>(
    attr: *mut fi_fabric_attr,
    result: *mut *mut fid_fabric,
    context: *mut c_void,
) -> i32 {
    // SAFETY: the contract of fi_fabric(3).
    status(|| unsafe {
        logging::start();
        require(!attr.is_null() && !result.is_null(), FI_EINVAL)?;
        let mut attr = prefix(attr, layout(ABI).fabric);
        attr.api_version = if ABI == 0 { version(1, 0) } else { attr.api_version };
        let provider = text(attr.prov_name).ok_or(INVALID)?;
        if vendor::is_ours(&provider) {
            // Every layout but the first has the field, and a program that leaves it blank is as old.
            return fabric::open(&provider, attr.api_version.max(version(1, 0)), result, context);
        }
        let library = Library::get().and_then(|loaded| loaded.ok()).ok_or(Code(FI_ENODEV))?;
        let code = library.open_fabric(&mut attr, result, context);
        require(code == 0, -code)
    })
}

pub unsafe extern "C" fn fi_fabric2(
    info: *mut fi_info,
    result: *mut *mut fid_fabric,
    flags: u64,
    context: *mut c_void,
) -> i32 {
    if info.is_null() || flags != 0 {
        return -FI_EINVAL;
    }
    // SAFETY: the contract of fi_fabric(3).
    unsafe { fi_fabric::<8>((*info).fabric_attr, result, context) }
}

pub unsafe extern "C" fn fi_open(
    api_version: u32,
    name: *const c_char,
    _attr: *mut c_void,
    attr_len: usize,
    flags: u64,
    result: *mut *mut fid,
    context: *mut c_void,
) -> i32 {
    // SAFETY: the contract of fi_provider(3).
    status(|| unsafe {
        logging::start();
        // That includes "mr_cache": we watch memory ourselves, and need no monitor of Open MPI's.
        require(text(name).ok_or(INVALID)? == "logging", FI_ENOSYS)?;
        require(api_version >= version(1, 13) && attr_len == 0 && !result.is_null(), FI_EINVAL)?;
        only(flags, 0)?;
        put(result, logging::open(context)?)
    })
}

pub unsafe extern "C" fn fi_tostr_r(
    buffer: *mut c_char,
    room: usize,
    data: *const c_void,
    kind: u32,
) -> *mut c_char {
    // SAFETY: the contract of fi_fabric(3).
    shielded(null_mut(), || unsafe {
        match print::any(data, kind, layout(OLDEST_ABI.load(Relaxed))) {
            Some(text) if room > 0 => put_text(&text, buffer, room),
            _ => return null_mut(),
        }
        buffer
    })
}

pub unsafe extern "C" fn fi_tostr(data: *const c_void, kind: u32) -> *mut c_char {
    const ROOM: usize = 8192;
    // Never freed: the text may be read after its thread has ended, or from an exit handler.
    thread_local!(static BUFFER: Cell<*mut c_char> = const { Cell::new(null_mut()) });
    if BUFFER.get().is_null() {
        BUFFER.set(Box::into_raw(Box::new([0 as c_char; ROOM])).cast());
    }
    // SAFETY: the contract of fi_fabric(3), and the buffer is this thread's.
    unsafe { fi_tostr_r(BUFFER.get(), ROOM, data, kind) }
}

pub unsafe extern "C" fn fi_log_enabled(
    provider: *const fi_provider,
    level: u32,
    subsystem: u32,
) -> i32 {
    // SAFETY: the contract of fi_provider(3).
    shielded(0, || unsafe { Origin { provider, level, subsystem }.is_enabled().into() })
}

pub unsafe extern "C" fn fi_log_ready(
    provider: *const fi_provider,
    level: u32,
    subsystem: u32,
    due: *mut u64,
) -> i32 {
    let origin = Origin { provider, level, subsystem };
    // SAFETY: the contract of fi_provider(3).
    shielded(0, || unsafe { due.as_mut().is_some_and(|due| origin.is_ready(due)).into() })
}

variadic! {
    /// `fi_log(provider, level, subsystem, function, line, format, ...)`.
    fi_log => write_log
}

unsafe extern "C" fn write_log(arguments: &Arguments) {
    let [provider, level, subsystem, function, line, ..] = arguments.integers;
    let origin =
        Origin { provider: provider as _, level: level as u32, subsystem: subsystem as u32 };
    // SAFETY: the contract of fi_provider(3).
    shielded((), || unsafe {
        origin.write(function as _, line as i32, &arguments.formatted(5).unwrap_or_default());
    });
}

unsafe fn variable(provider: *const fi_provider, name: *const c_char) -> Result<String> {
    // SAFETY: the caller passes a null or valid provider and name.
    let (provider, name) = unsafe { (text(prefix(provider, usize::MAX).name), text(name)) };
    Ok(parameters::variable(provider.as_deref(), &name.ok_or(Code(FI_EINVAL))?))
}

variadic! {
    /// `fi_param_define(provider, name, type, help_format, ...)`.
    fi_param_define => define_parameter
}

unsafe extern "C" fn define_parameter(arguments: &Arguments) -> i32 {
    let [provider, name, kind, ..] = arguments.integers;
    // SAFETY: the contract of fi_provider(3).
    status(|| unsafe {
        let help = arguments.formatted(3).unwrap_or_default();
        parameters::define(variable(provider as _, name as _)?, kind as u32, help)
    })
}

pub unsafe extern "C" fn fi_param_get(
    provider: *const fi_provider,
    name: *const c_char,
    value: *mut c_void,
) -> i32 {
    // SAFETY: the contract of fi_provider(3).
    status(|| unsafe {
        logging::start();
        parameters::get(&variable(provider, name)?, value)
    })
}

pub unsafe extern "C" fn fi_getparams(result: *mut *mut fi_param, count: *mut i32) -> i32 {
    // SAFETY: the contract of fi_provider(3).
    status(|| unsafe {
        require(!result.is_null() && !count.is_null(), FI_EINVAL)?;
        let (entries, len) = parameters::list()?;
        put(result, entries)?;
        put(count, len as i32)
    })
}

pub unsafe extern "C" fn fi_freeparams(entries: *mut fi_param) {
    // SAFETY: the contract of fi_provider(3).
    shielded((), || unsafe { parameters::free(entries) });
}
