//! Sends the `log` crate's records, and `fi_log`'s, to standard error or to the program's callbacks.

use std::ffi::{CString, c_char};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::time::{SystemTime, UNIX_EPOCH};

use log::{Level, LevelFilter};
use selvedge_ffi::*;
use selvedge_process::blocking::Uncancellable;
use selvedge_process::{PerProcess, settings, stdio};

use crate::boundary::unsupported::unsupported;
use crate::boundary::{Code, Result, given, heap, prefix, require, status, text};
use crate::print::log_word;
use crate::provider::Filter;

/// A record whose target has one of these words in it belongs to that provider.
const PROVIDERS: [&str; 5] = ["shm", "tcp", "udp", "verbs", "vendor"];

struct Settings {
    /// `None` unless the user chose a level. Warnings are printed either way.
    level: Option<u32>,
    providers: Filter,
    subsystems: Filter,
}

fn level_named(word: &str) -> Option<u32> {
    names::value_of(LOG_LEVELS, &format!("FI_LOG_{word}"))
}

fn current() -> &'static Settings {
    static SETTINGS: PerProcess<Settings> = PerProcess::new();
    SETTINGS.get_or_init(|| Settings {
        level: settings::text("FI_LOG_LEVEL").and_then(|word| level_named(&word)),
        providers: Filter::from_variable("FI_LOG_PROV"),
        subsystems: Filter::from_variable("FI_LOG_SUBSYS"),
    })
}

/// The program's callbacks. A child inherits them, as it does the program's own state.
static IMPORTED: AtomicPtr<fid_logging> = AtomicPtr::new(null_mut());

fn callbacks() -> fi_ops_log {
    // SAFETY: the program keeps what it imported until it closes it.
    unsafe { prefix(prefix(IMPORTED.load(Acquire), usize::MAX).ops, usize::MAX) }
}

/// Takes over the `log` crate, unless a Rust program has its own logger.
pub fn start() {
    if log::set_logger(&Bridge).is_ok() {
        set_ceiling();
        settings::parsed("FI_LOG_LEVEL", "warn, trace, info or debug", level_named);
    }
}

fn set_ceiling() {
    log::set_max_level(match current().level {
        Some(FI_LOG_DEBUG) => LevelFilter::Trace,
        _ if callbacks().enabled.is_some() => LevelFilter::Debug,
        Some(FI_LOG_INFO) => LevelFilter::Info,
        _ => LevelFilter::Warn,
    });
}

/// Whether someone asked for a log, and so wants to hear of failures that programs often expect.
pub fn is_wanted() -> bool {
    current().level.is_some() || callbacks().log.is_some()
}

/// Where a line comes from, and how much it matters.
pub struct Origin {
    pub provider: *const fi_provider,
    pub level: u32,
    pub subsystem: u32,
}

impl Origin {
    unsafe fn name(&self) -> String {
        // SAFETY: the caller passes a null or valid provider.
        unsafe { text(prefix(self.provider, usize::MAX).name) }.unwrap_or_else(|| "core".into())
    }

    unsafe fn filter_flags(&self) -> u64 {
        // SAFETY: the caller passes a null or valid provider.
        let name = unsafe { self.name() };
        if name == "core" || current().providers.admits(&name) { 0 } else { FI_LOG_PROV_FILTERED }
    }

    /// # Safety
    /// The provider is null or valid.
    pub unsafe fn is_enabled(&self) -> bool {
        // SAFETY: the caller's promise, and the callback takes these arguments.
        unsafe {
            let flags = self.filter_flags();
            if let Some(enabled) = callbacks().enabled {
                return enabled(self.provider, self.level, self.subsystem, flags) != 0;
            }
            flags == 0
                && self.level <= current().level.unwrap_or(FI_LOG_WARN)
                && current().subsystems.admits(&log_word(LOG_SUBSYSTEMS, self.subsystem))
        }
    }

    /// Whether a line that repeats is due again. `due` holds the time in milliseconds.
    ///
    /// # Safety
    /// The provider is null or valid.
    pub unsafe fn is_ready(&self, due: &mut u64) -> bool {
        // SAFETY: the caller's promise, and the callback takes these arguments.
        unsafe {
            if let Some(ready) = callbacks().ready {
                let flags = self.filter_flags();
                return ready(self.provider, self.level, self.subsystem, flags, due) != 0;
            }
            let now = since_epoch().as_millis() as u64;
            let is_ready = self.is_enabled() && now >= *due;
            if is_ready {
                *due = now + settings::number::<u32>("FI_LOG_INTERVAL").map_or(2000, u64::from);
            }
            is_ready
        }
    }

    /// # Safety
    /// The provider is null or valid, and `function` is null or a string.
    pub unsafe fn write(&self, function: *const c_char, line: i32, message: &str) {
        // SAFETY: the caller's promise, and the callback takes these arguments.
        unsafe {
            if let Some(log) = callbacks().log {
                let _uncancellable = Uncancellable::new();
                let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
                return log(
                    self.provider,
                    self.level,
                    self.subsystem,
                    function,
                    line,
                    message.as_ptr(),
                );
            }
            let line = format!(
                "libfabric:{}:{}::{}:{}:{}():{line}<{}> {}\n",
                std::process::id(),
                since_epoch().as_secs(),
                self.name(),
                log_word(LOG_SUBSYSTEMS, self.subsystem),
                text(function).unwrap_or_default(),
                log_word(LOG_LEVELS, self.level),
                message.trim_end(),
            );
            stdio::print_error(&line);
        }
    }
}

fn since_epoch() -> std::time::Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

struct Bridge;

impl log::Log for Bridge {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let target = record.target();
        let name = PROVIDERS.into_iter().find(|name| target.contains(name)).unwrap_or("core");
        let name = CString::new(name).unwrap_or_default();
        let provider = fi_provider { name: name.as_ptr(), fi_version: API_VERSION, ..Zeroed::ZERO };
        let level = match record.level() {
            Level::Error | Level::Warn => FI_LOG_WARN,
            Level::Info => FI_LOG_INFO,
            Level::Debug | Level::Trace => FI_LOG_DEBUG,
        };
        let origin = Origin { provider: &provider, level, subsystem: FI_LOG_CORE };
        // SAFETY: the provider and the strings outlive the calls.
        unsafe {
            if origin.is_enabled() {
                let module =
                    CString::new(record.module_path().unwrap_or(target)).unwrap_or_default();
                let line = record.line().unwrap_or(0) as i32;
                origin.write(module.as_ptr(), line, &format!("{}\n", record.args()));
            }
        }
    }

    fn flush(&self) {}
}

/// The object of `fi_open("logging")`, to which the program binds its callbacks.
pub fn open(context: *mut std::ffi::c_void) -> Result<*mut fid> {
    heap::build(|heap| heap.boxed(fid { fclass: FI_CLASS_LOG, context, ops: &OPENED }))
}

static OPENED: fi_ops = fi_ops {
    size: size_of::<fi_ops>(),
    close,
    bind: import,
    control: unsupported(),
    ops_open: unsupported(),
    tostr: unsupported(),
    ops_set: unsupported(),
};

/// Put in the program's own object, so that closing it ends the import.
static BORROWED: fi_ops = fi_ops { close: end_import, bind: unsupported(), ..OPENED };

unsafe extern "C" fn close(object: *mut fid) -> i32 {
    // SAFETY: `open` allocated it.
    unsafe { heap::free(object) };
    0
}

unsafe extern "C" fn import(_: *mut fid, callbacks: *mut fid, flags: u64) -> i32 {
    // SAFETY: the program passes its `fid_logging`, and keeps it until it closes it.
    status(|| unsafe {
        require(flags == 0 && given(callbacks)?.fclass == FI_CLASS_LOG, FI_EINVAL)?;
        let logging = callbacks.cast::<fid_logging>();
        require(given((*logging).ops)?.size >= size_of::<fi_ops_log>(), FI_EINVAL)?;
        let swap = IMPORTED.compare_exchange(null_mut(), logging, AcqRel, Acquire);
        swap.map_err(|_| Code(FI_EALREADY))?;
        (*callbacks).ops = &BORROWED;
        set_ceiling();
        Ok(())
    })
}

unsafe extern "C" fn end_import(callbacks: *mut fid) -> i32 {
    status(|| {
        let _ = IMPORTED.compare_exchange(callbacks.cast(), null_mut(), AcqRel, Acquire);
        set_ceiling();
        Ok(())
    })
}
