//! The exported functions. `ABI` is the minor number of the symbol version, which fixes the layout
//! of the caller's `fi_info`; how a call behaves follows the API version that it passes.
//!
//! # Safety
//! Each has the contract of its manual page.

#![allow(clippy::missing_safety_doc, reason = "the module's documentation states the one contract")]

use std::cell::Cell;
use std::ffi::{CString, c_char, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use selvedge_ffi::*;
use selvedge_process::reserve;
use selvedge_vendor::Library;

use crate::boundary::variadic::{Arguments, Formatted};
use crate::boundary::*;
use crate::fabric::Fabric;
use crate::info::{Info, List};
use crate::provider::{Provider, Query, Survey, survey};
use crate::runtime::logging::{self, Origin};
use crate::runtime::{errors, parameters, reasons};
use crate::{print, tables};

macro_rules! exported {
    ($($(#[$doc:meta])* $name:ident $(<$abi:ident>)? ($($argument:ident: $type:ty),*) -> $result:ty
        = $entry:expr;)*) => {$(
        $(#[$doc])*
        #[allow(clippy::unused_unit)]
        pub unsafe extern "C" fn $name$(<const $abi: u32>)?($($argument: $type),*) -> $result {
            // SAFETY: the contract of the manual page.
            unsafe { enter($entry, list!($($argument),*; ())) }
        }
    )*};
}

type Text = *const c_char;
type Opaque = *mut c_void;
type Source = *const fi_provider;

exported! {
    fi_getinfo<ABI>(
        api: u32, node: Text, service: Text, flags: u64, hints: *const fi_info, result: *mut *mut fi_info
    ) -> i32 = get_info::<ABI>;
    fi_dupinfo<ABI>(info: *const fi_info) -> *mut fi_info = duplicate_info::<ABI>;
    fi_freeinfo<ABI>(info: *mut fi_info) -> () = free_info::<ABI>;
    fi_fabric<ABI>(attr: *mut fi_fabric_attr, result: *mut *mut fid_fabric, context: Opaque) -> i32
        = open_fabric::<ABI>;
    fi_fabric2(info: *mut fi_info, result: *mut *mut fid_fabric, flags: u64, context: Opaque) -> i32
        = open_fabric_of;
    fi_open(
        api: u32, name: Text, attr: Opaque, len: usize, flags: u64, result: *mut *mut fid, context: Opaque
    ) -> i32 = open;
    fi_tostr(data: *const c_void, kind: u32) -> *mut c_char = print_for_thread;
    fi_tostr_r(buffer: *mut c_char, room: usize, data: *const c_void, kind: u32) -> *mut c_char
        = print_into;
    fi_log_enabled(provider: Source, level: u32, subsystem: u32) -> i32 = is_log_enabled;
    fi_log_ready(provider: Source, level: u32, subsystem: u32, due: *mut u64) -> i32 = is_log_ready;
    fi_param_get(provider: Source, name: Text, value: Opaque) -> i32 = parameters::get;
    fi_getparams(result: *mut *mut fi_param, count: *mut i32) -> i32 = parameters::list;
    fi_freeparams(entries: *mut fi_param) -> () = parameters::free;
    /// Our own addition: 1 if this provider is Selvedge's, and 0 if it would be the vendor's.
    selvedge_has_provider(name: Text) -> i32 = has_provider;
}

fn layout(abi: u32) -> Layout {
    match abi {
        0 => Layout::ABI_1_0,
        1 => Layout::ABI_1_1,
        2 => Layout::ABI_1_2,
        3..=6 => Layout::ABI_1_3,
        7 => Layout::ABI_1_7,
        8 => Layout::ABI_1_8,
        9 => Layout::ABI_1_9,
        _ => Layout::ABI_1_10,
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
    errors::describe(code).as_ptr()
}

/// Our own addition: a line for each provider that declined this thread's last `fi_getinfo`, valid
/// until its next.
pub extern "C" fn selvedge_getinfo_reasons() -> *const c_char {
    reasons::get()
}

fn has_provider(name: Option<String>) -> Result<bool> {
    Ok(name.as_deref().and_then(Provider::named).is_some())
}

/// Null, or a well-formed `fi_info` at the layout of this symbol version.
struct Hints<const ABI: u32>(Option<Info>);

argument!([const ABI: u32] Hints<ABI> = |info: *const fi_info| {
    let layout = called_at(ABI);
    // SAFETY: the type's rule.
    Hints((!info.is_null()).then(|| unsafe { Info::read(info, layout) }))
});

fn get_info<const ABI: u32>(
    api_version: u32,
    node: Option<String>,
    service: Option<String>,
    flags: u64,
    Hints(hints): Hints<ABI>,
    result: Out<*mut fi_info>,
) -> Result {
    logging::start();
    result.put(null_mut())?;
    require(api_version <= API_VERSION, FI_ENOSYS)?;
    require(!reserve::is_short(), FI_ENOMEM)?;
    only(flags, FI_SOURCE | FI_NUMERICHOST | FI_PROV_ATTR_ONLY | FI_RESCAN)?;
    let _placeholders = selvedge_process::stdio::Placeholders::new();
    let (has_hints, hints) = (hints.is_some(), hints.unwrap_or_default());
    let query = Query { api_version, node, service, flags, hints, has_hints, ..Query::default() };
    let survey = survey(&query);
    explain(&survey);
    require(!survey.entries.is_empty(), FI_ENODATA)?;
    result.put(List::new(&survey.entries, layout(ABI))?.into_raw())
}

/// Logs why providers declined: as warnings where the user has a setting to put right, or asked for
/// a log and got nothing.
pub(crate) fn explain(survey: &Survey) {
    let lines: String = survey.declined.iter().map(|declined| format!("{declined}\n")).collect();
    reasons::set(&CString::new(lines).unwrap_or_default());
    for declined in &survey.declined {
        let is_warning = declined.is_mistake || survey.entries.is_empty() && logging::is_wanted();
        let level = if is_warning { log::Level::Warn } else { log::Level::Info };
        log::log!(target: &declined.provider, level, "{declined}");
    }
}

fn duplicate_info<const ABI: u32>(Hints(info): Hints<ABI>) -> Result<*mut fi_info> {
    List::new(&[info.unwrap_or_default()], layout(ABI)).map(List::into_raw)
}

fn free_info<const ABI: u32>(info: Raw<fi_info>) -> Result {
    // SAFETY: the program gives up null or a list at the layout of this symbol version.
    drop(unsafe { List::from_raw(info.as_ptr(), layout(ABI)) });
    Ok(())
}

pub(crate) fn open_fabric<const ABI: u32>(
    attr: Raw<fi_fabric_attr>,
    result: New<fid_fabric>,
) -> Result {
    logging::start();
    result.0.check()?;
    // SAFETY: the attributes are null, or well formed at the layout of this symbol version.
    let (mut attr, name) = unsafe {
        let attr = prefix(attr.as_ptr(), layout(ABI).fabric);
        (attr, text(attr.prov_name).ok_or(INVALID)?)
    };
    attr.api_version = if ABI == 0 { version(1, 0) } else { attr.api_version };
    if let Some(provider) = Provider::named(&name) {
        // Every layout but the first has the field, and a program that leaves it blank is as old.
        let api_version = attr.api_version.max(version(1, 0));
        return tables::open_fabric(Fabric { provider, api_version }, result);
    }
    let library = Library::get().and_then(|loaded| loaded.ok()).ok_or(Code(FI_ENODEV))?;
    let mut fabric = null_mut();
    // SAFETY: the attributes are a copy of the program's.
    let code = unsafe { library.open_fabric(&mut attr, &mut fabric, result.1.as_ptr()) };
    require(code == 0, -code).and_then(|()| result.0.put(fabric))
}

fn open_fabric_of(
    info: Given<fi_info>,
    result: Out<*mut fid_fabric>,
    flags: u64,
    context: Context,
) -> Result {
    require(flags == 0, FI_EINVAL)?;
    open_fabric::<8>(info.fabric()?, New(result, context))
}

parts! { unsafe impl<'a> fi_info {
    fabric(fabric_attr) -> Raw<'a, fi_fabric_attr>;
}}

fn open(
    api_version: u32,
    name: Option<String>,
    _attr: Raw,
    attr_len: usize,
    flags: u64,
    result: New<fid>,
) -> Result {
    logging::start();
    let name = name.ok_or(INVALID)?;
    // We watch memory ourselves, so only a vendor's library has a use for Open MPI's monitor.
    let vendor = (name == "mr_cache").then(Library::get).flatten().and_then(|loaded| loaded.ok());
    require(name == "logging" || vendor.is_some(), FI_ENOSYS)?;
    require(api_version >= version(1, 13) && attr_len == 0, FI_EINVAL)?;
    only(flags, 0)?;
    let Some(library) = vendor else { return logging::open(result) };
    result.0.check()?;
    result.0.put(library.open_cache(api_version, result.1.address()).map_err(Code)?)
}

/// A value and its `fi_type`, as text.
struct Printed(String);

argument!([P: Pointer] Printed = |data: P, kind: u32| {
    // SAFETY: the type's rule, and no structure is shorter than at the oldest symbol version.
    Printed(unsafe { print::any(data.cast(), kind, layout(OLDEST_ABI.load(Relaxed))) }.ok_or(INVALID)?)
});

fn print_into(buffer: Room, Printed(text): Printed) -> Result<*mut c_char> {
    require(buffer.capacity()? > 0, FI_EINVAL).map(|()| buffer.put_text(&text))
}

fn print_for_thread(text: Printed) -> Result<*mut c_char> {
    // Never freed: the text may be read after its thread has ended, or from an exit handler.
    thread_local!(static BUFFER: Cell<Option<&'static mut [u8]>> = const { Cell::new(None) });
    let buffer = BUFFER.take().unwrap_or_else(|| vec![0; 8192].leak());
    let printed = print_into(Room::from(&mut *buffer), text);
    BUFFER.set(Some(buffer));
    printed
}

type MaybeProvider<'a> = Option<Given<'a, fi_provider>>;

fn is_log_enabled(provider: MaybeProvider, level: u32, subsystem: u32) -> Result<bool> {
    Ok(Origin::new(&provider, level, subsystem).is_enabled())
}

fn is_log_ready(provider: MaybeProvider, level: u32, part: u32, due: InOut<u64>) -> Result<bool> {
    let mut next = **due;
    let is_ready = Origin::new(&provider, level, part).is_ready(&mut next);
    due.replace(next).map(|()| is_ready)
}

variadic! {
    /// `fi_log(provider, level, subsystem, function, line, format, ...)`.
    fi_log => write_log
}

unsafe extern "C" fn write_log(arguments: &Arguments) {
    fn write(
        provider: MaybeProvider,
        level: u32,
        subsystem: u32,
        function: Option<String>,
        line: i32,
        Formatted(message): Formatted,
    ) -> Result {
        let origin = Origin::new(&provider, level, subsystem);
        origin.write(&function.unwrap_or_default(), line, &message);
        Ok(())
    }
    let [provider, level, subsystem, function, line, ..] = arguments.integers;
    let (provider, level, subsystem) = (provider as Source, level as u32, subsystem as u32);
    let (function, line) = (function as Text, line as i32);
    // SAFETY: the contract of fi_provider(3).
    unsafe { enter(write, list!(provider, level, subsystem, function, line, arguments, 5; ())) }
}

variadic! {
    /// `fi_param_define(provider, name, type, help_format, ...)`.
    fi_param_define => define_parameter
}

unsafe extern "C" fn define_parameter(arguments: &Arguments) -> i32 {
    fn define(provider: MaybeProvider, name: Option<String>, kind: u32, help: Formatted) -> Result {
        parameters::define(parameters::variable(provider, name)?, kind, help.0)
    }
    let [provider, name, kind, ..] = arguments.integers;
    let (provider, name, kind) = (provider as Source, name as Text, kind as u32);
    // SAFETY: the contract of fi_provider(3).
    unsafe { enter(define, list!(provider, name, kind, arguments, 3; ())) }
}
