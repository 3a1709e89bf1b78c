//! The question that `fi_getinfo` asks, and its answer.

use std::fmt;

use selvedge_ffi::*;
use selvedge_process::settings;

use crate::info::Info;

/// The arguments of `fi_getinfo`.
#[derive(Clone, Debug)]
pub struct Query {
    pub api_version: u32,
    pub node: Option<String>,
    pub service: Option<String>,
    pub flags: u64,
    pub hints: Info,
    /// False for a null pointer, which the vendor's library tells from blank hints.
    pub has_hints: bool,
    /// A list in the manner of `FI_PROVIDER`, which is its default.
    pub providers: Option<String>,
}

impl Default for Query {
    fn default() -> Self {
        let providers = settings::text("FI_PROVIDER");
        Self {
            api_version: API_VERSION,
            node: None,
            service: None,
            flags: 0,
            hints: Info::default(),
            has_hints: false,
            providers,
        }
    }
}

impl Query {
    pub(super) fn has_name(&self) -> bool {
        self.node.is_some() || self.service.is_some()
    }
}

/// A provider that offered nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Declined {
    pub provider: String,
    pub reason: String,
    /// Whether the user must change a setting. Programs try hints in turn, and expect other refusals.
    pub is_mistake: bool,
}

impl fmt::Display for Declined {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}", self.provider, self.reason)
    }
}

/// The answer to a [`Query`].
#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// Best first.
    pub entries: Vec<Info>,
    pub declined: Vec<Declined>,
}
