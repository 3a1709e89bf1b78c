//! Sends the `log` crate's records, and `fi_log`'s, to standard error or to the program's callbacks.

use std::ffi::CString;
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::time::{SystemTime, UNIX_EPOCH};

use log::{Level, LevelFilter};
use selvedge_ffi::*;
use selvedge_process::blocking::Uncancellable;
use selvedge_process::launcher::{self, Placement};
use selvedge_process::{PerProcess, settings, stdio};

use super::host::Host;
use crate::boundary::*;
use crate::page::log_word;
use crate::provider::Filter;

/// A record whose target has one of these words in it belongs to that provider.
const PROVIDERS: [&str; 5] = ["shm", "tcp", "udp", "verbs", "vendor"];

struct Settings {
    /// `None` unless the user chose a level. Warnings are printed either way.
    level: Option<u32>,
    providers: Filter,
    subsystems: Filter,
    /// The host, and the rank if a launcher gave one.
    place: String,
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
        place: place(),
    })
}

fn place() -> String {
    let rank = Placement::current().map(|it| format!(",rank={}", it.rank));
    log::escaped(&launcher::host()) + &rank.unwrap_or_default()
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
        _ if Host::get().is_some_and(|host| host.logs(FI_LOG_INFO)) => LevelFilter::Info,
        Some(FI_LOG_INFO) => LevelFilter::Info,
        _ => LevelFilter::Warn,
    });
}

/// Whether someone asked for a log, and so wants to hear of failures that programs often expect.
pub fn is_wanted() -> bool {
    current().level.is_some() || callbacks().log.is_some()
}

/// Where a line comes from, and how much it matters.
pub struct Origin<'a> {
    provider: Option<&'a fi_provider>,
    name: String,
    level: u32,
    subsystem: u32,
}

parts! { unsafe impl<'a> fi_provider {
    name(name) -> Option<String>;
}}

impl<'a> Origin<'a> {
    pub fn new(provider: &'a Option<Given<fi_provider>>, level: u32, subsystem: u32) -> Self {
        let name = provider.as_ref().and_then(|provider| provider.name().ok()?);
        let name = name.unwrap_or("core".into());
        Self { provider: provider.as_deref(), name, level, subsystem }
    }

    fn filter_flags(&self) -> u64 {
        let is_admitted = self.name == "core" || current().providers.admits(&self.name);
        if is_admitted { 0 } else { FI_LOG_PROV_FILTERED }
    }

    pub fn is_enabled(&self) -> bool {
        let flags = self.filter_flags();
        if let Some(enabled) = callbacks().enabled {
            // SAFETY: the callback takes these arguments.
            return unsafe { enabled(self.provider, self.level, self.subsystem, flags) } != 0;
        }
        flags == 0
            && self.level <= current().level.unwrap_or(FI_LOG_WARN)
            && current().subsystems.admits(&log_word(LOG_SUBSYSTEMS, self.subsystem))
    }

    /// Whether a line that repeats is due again. `due` holds the time in milliseconds.
    pub fn is_ready(&self, due: &mut u64) -> bool {
        if let Some(ready) = callbacks().ready {
            let flags = self.filter_flags();
            // SAFETY: the callback takes these arguments.
            return unsafe { ready(self.provider, self.level, self.subsystem, flags, due) } != 0;
        }
        let now = since_epoch().as_millis() as u64;
        let is_ready = self.is_enabled() && now >= *due;
        if is_ready {
            *due = now + settings::number::<u32>("FI_LOG_INTERVAL").map_or(2000, u64::from);
        }
        is_ready
    }

    pub fn write(&self, function: &str, line: i32, message: &str) {
        let Self { provider, level, subsystem, .. } = *self;
        if let Some(log) = callbacks().log {
            let _uncancellable = Uncancellable::new();
            let [function, message] = [function, message]
                .map(|text| CString::new(text.replace('\0', " ")).unwrap_or_default());
            // SAFETY: the callback takes these arguments.
            return unsafe {
                log(provider, level, subsystem, function.as_ptr(), line, message.as_ptr())
            };
        }
        stdio::print_error(&format!(
            "libfabric:{}:{}:{}:{}:{}:{function}():{line}<{}> {}\n",
            std::process::id(),
            since_epoch().as_secs(),
            current().place,
            self.name,
            log_word(LOG_SUBSYSTEMS, subsystem),
            log_word(LOG_LEVELS, level),
            message.trim_end(),
        ));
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
        let c_name = CString::new(name).unwrap_or_default();
        let provider =
            fi_provider { name: c_name.as_ptr(), fi_version: API_VERSION, ..Zeroed::ZERO };
        let level = match record.level() {
            Level::Error | Level::Warn => FI_LOG_WARN,
            Level::Info => FI_LOG_INFO,
            Level::Debug | Level::Trace => FI_LOG_DEBUG,
        };
        let origin =
            Origin { provider: Some(&provider), name: name.into(), level, subsystem: FI_LOG_CORE };
        let (module, line) = (record.module_path().unwrap_or(target), record.line().unwrap_or(0));
        let message = || format!("{}\n", record.args());
        match Host::get() {
            Some(host) if host.logs(level) => {
                let _uncancellable = Uncancellable::new();
                host.log(level, module, line as i32, &message());
            }
            // A host prints no warning unless it is asked to, and we do.
            Some(_) if current().level.is_some() => {}
            _ if origin.is_enabled() => origin.write(module, line as i32, &message()),
            _ => {}
        }
    }

    fn flush(&self) {}
}

/// The object of `fi_open("logging")`, to which the program binds its callbacks.
struct Logging;

identity!(Logging, fid_logging);

pub fn open(result: New<fid>) -> Result {
    result.publish(Logging, FI_CLASS_LOG, |fid| fid_logging { fid, ops: null() })
}

impl Kind for Logging {
    const SERVES_CHILDREN: bool = true;

    fn bind(_: &Object<Self>, other: Fid, flags: u64) -> Result {
        /// Put in the program's own object, so that closing it ends the import.
        static BORROWED: fi_ops = fi_ops { close: slot(end_import), ..NO_OPERATIONS };

        require(flags == 0 && other.read()?.fclass == FI_CLASS_LOG, FI_EINVAL)?;
        let logging = other.as_ptr().cast::<fid_logging>();
        // SAFETY: an object of that class is a `fid_logging`, which the program keeps until it closes it.
        unsafe {
            let size = prefix((*logging).ops, size_of::<usize>()).size;
            require(size >= size_of::<fi_ops_log>(), FI_EINVAL)?;
            let swap = IMPORTED.compare_exchange(null_mut(), logging, AcqRel, Acquire);
            swap.map_err(|_| Code(FI_EALREADY))?;
            (*logging).fid.ops = &BORROWED;
        }
        set_ceiling();
        Ok(())
    }
}

fn end_import(callbacks: Raw<fid>) -> Result {
    let _ = IMPORTED.compare_exchange(callbacks.as_ptr().cast(), null_mut(), AcqRel, Acquire);
    set_ceiling();
    Ok(())
}
