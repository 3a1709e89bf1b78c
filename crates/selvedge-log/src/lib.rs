//! The `log` crate as the library uses it. The other crates import this one under that name.
//!
//! Its macros differ in three ways. A warning that repeats is counted, so that no peer or shortage can
//! flood the log. Control characters are escaped, since names come from peers. And a line that is raised
//! under an endpoint's lock is written after it, because a logger may call back in.

#![forbid(unsafe_code)]

mod repeats;

use std::cell::Cell;
use std::fmt::{Arguments, Write};
use std::panic::catch_unwind;
use std::sync::OnceLock;

pub use log::{Level, LevelFilter, Log, Metadata, Record, max_level, set_logger, set_max_level};
pub use repeats::Repeats;

/// One call of a macro in the source.
pub struct Site {
    pub module: &'static str,
    pub line: u32,
    pub repeats: Repeats,
}

/// A line on its way to the logger.
pub struct Line {
    site: &'static Site,
    target: String,
    level: Level,
    text: String,
}

static GATE: OnceLock<fn(Line)> = OnceLock::new();

thread_local!(static IS_WRITING: Cell<bool> = const { Cell::new(false) });

/// Has every line go to `gate`, which calls [`Line::write`] as soon as that is safe.
pub fn set_gate(gate: fn(Line)) {
    let _ = GATE.set(gate);
}

/// Whether the caller is a logger that has called back in.
pub fn is_inside_logger() -> bool {
    IS_WRITING.get()
}

impl Line {
    /// Gives it to the logger. A logger that panics loses the line, and harms nothing else.
    pub fn write(self) {
        let before = IS_WRITING.replace(true);
        let _ = catch_unwind(|| {
            log::logger().log(
                &Record::builder()
                    .args(format_args!("{}", self.text))
                    .level(self.level)
                    .target(&self.target)
                    .module_path_static(Some(self.site.module))
                    .line(Some(self.site.line))
                    .build(),
            );
        });
        IS_WRITING.set(before);
    }
}

/// What the macros call.
#[cold]
#[doc(hidden)]
pub fn emit(site: &'static Site, target: &str, level: Level, text: Arguments<'_>) {
    let mut text = escaped(&text.to_string());
    if level <= Level::Warn {
        match site.repeats.admit(&text) {
            None => return,
            Some(0) => {}
            Some(hidden) => _ = write!(text, " ({hidden} more like this were not shown)"),
        }
    }
    let line = Line { site, target: target.into(), level, text };
    GATE.get().copied().unwrap_or(Line::write)(line);
}

/// False for what could start a line, drive a terminal or turn the line around.
pub fn is_plain(character: char) -> bool {
    !character.is_control()
        && !matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` with every other character spelt out.
pub fn escaped(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for character in text.chars() {
        match is_plain(character) {
            true => plain.push(character),
            false => plain.extend(character.escape_default()),
        }
    }
    plain
}

/// Logs at a level that is chosen as the program runs.
#[macro_export]
macro_rules! log {
    (target: $target:expr, $level:expr, $($text:tt)+) => {{
        static SITE: $crate::Site =
            $crate::Site { module: module_path!(), line: line!(), repeats: $crate::Repeats::new() };
        let level = $level;
        if level <= $crate::max_level() {
            $crate::emit(&SITE, $target, level, format_args!($($text)+));
        }
    }};
    ($level:expr, $($text:tt)+) => { $crate::log!(target: module_path!(), $level, $($text)+) };
}

#[macro_export]
macro_rules! error {
    ($($text:tt)+) => { $crate::log!($crate::Level::Error, $($text)+) };
}

#[macro_export]
macro_rules! warn {
    ($($text:tt)+) => { $crate::log!($crate::Level::Warn, $($text)+) };
}

#[macro_export]
macro_rules! info {
    ($($text:tt)+) => { $crate::log!($crate::Level::Info, $($text)+) };
}

#[macro_export]
macro_rules! debug {
    ($($text:tt)+) => { $crate::log!($crate::Level::Debug, $($text)+) };
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_cannot_start_a_line_or_drive_a_terminal() {
        assert_eq!(super::escaped("é\n\u{1b}[2J\u{9b}"), r"é\n\u{1b}[2J\u{9b}");
        assert_eq!(super::escaped("a\u{202e}b\u{2028}"), r"a\u{202e}b\u{2028}");
    }
}
