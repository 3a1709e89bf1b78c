//! The layout of `fi_tostr`'s text, and the names of values.

use std::fmt::{Display, Write};
use std::ops::BitAnd;

use selvedge_ffi::names::*;
use selvedge_ffi::*;

/// Prints fields of a structure under their own names.
macro_rules! numbers {
    ($page:ident, $attr:expr, $($field:ident)*) => { $($page.field(stringify!($field), $attr.$field);)* };
}

/// Lines of `name: value`, indented by depth.
#[derive(Default)]
pub struct Page {
    text: String,
    depth: usize,
}

impl Page {
    pub fn of(fill: impl FnOnce(&mut Self)) -> String {
        let mut page = Self::default();
        fill(&mut page);
        page.text
    }

    /// The text of one section.
    pub fn titled(title: &str, fill: impl FnOnce(&mut Self)) -> String {
        Self::of(|page| page.section(title, fill))
    }

    pub fn section(&mut self, name: &str, fill: impl FnOnce(&mut Self)) {
        let _ = writeln!(self.text, "{}{name}:", "    ".repeat(self.depth));
        self.depth += 1;
        fill(self);
        self.depth -= 1;
    }

    pub fn field(&mut self, name: &str, value: impl Display) {
        let _ = writeln!(self.text, "{}{name}: {value}", "    ".repeat(self.depth));
    }

    pub fn string(&mut self, name: &str, value: &Option<String>) {
        self.field(name, value.as_deref().unwrap_or("(null)"));
    }

    pub fn hex(&mut self, name: &str, value: impl std::fmt::LowerHex) {
        self.field(name, format_args!("{value:#x}"));
    }

    pub fn pointer<T>(&mut self, name: &str, value: *const T) {
        if value.is_null() { self.field(name, "(nil)") } else { self.hex(name, value.addr()) }
    }

    pub fn bits(&mut self, name: &str, table: Names<u64>, mask: u64) {
        self.field(name, format_args!("[ {} ]", bits(table, mask)));
    }
}

/// The names of the bits in `mask`, between commas.
pub fn bits<T: Copy + PartialEq + BitAnd<Output = T>>(table: Names<T>, mask: T) -> String {
    names_in(table, mask).join(", ")
}

/// The name of an enumeration's value.
pub fn name<T: PartialEq>(table: Names<T>, value: T) -> &'static str {
    name_of(table, value).unwrap_or("Unknown")
}

pub fn protocol(value: u32) -> &'static str {
    let other = if value >> 31 == 1 { "Provider specific" } else { "Unknown" };
    name_of(PROTOCOLS, value).unwrap_or(other)
}

/// A log level or subsystem as the variables spell it, such as `warn` or `ep_ctrl`.
pub fn log_word(table: Names<u32>, value: u32) -> String {
    name(table, value).trim_start_matches("FI_LOG_").to_lowercase()
}
