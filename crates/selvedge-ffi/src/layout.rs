//! The older layouts of `fi_info`. Structures only ever grew, so each is a prefix of the newest.

use std::mem::offset_of;

use crate::{fi_domain_attr, fi_ep_attr, fi_fabric_attr, fi_info, fi_tx_attr};

/// How many bytes of each structure a caller has, given the symbol version that it linked against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub info: usize,
    pub transmit: usize,
    pub endpoint: usize,
    pub domain: usize,
    pub fabric: usize,
}

impl Layout {
    pub const ABI_1_10: Self = Self {
        info: size_of::<fi_info>(),
        transmit: size_of::<fi_tx_attr>(),
        endpoint: size_of::<fi_ep_attr>(),
        domain: size_of::<fi_domain_attr>(),
        fabric: size_of::<fi_fabric_attr>(),
    };
    pub const ABI_1_9: Self = Self {
        endpoint: offset_of!(fi_ep_attr, xpu_ctx),
        domain: offset_of!(fi_domain_attr, max_xpu_ctx_cnt),
        ..Self::ABI_1_10
    };
    pub const ABI_1_8: Self =
        Self { domain: offset_of!(fi_domain_attr, max_cntr_value), ..Self::ABI_1_9 };
    pub const ABI_1_7: Self =
        Self { domain: offset_of!(fi_domain_attr, max_group_id), ..Self::ABI_1_8 };
    pub const ABI_1_3: Self =
        Self { domain: offset_of!(fi_domain_attr, max_ep_auth_key), ..Self::ABI_1_7 };
    pub const ABI_1_2: Self = Self {
        transmit: offset_of!(fi_tx_attr, tclass),
        domain: offset_of!(fi_domain_attr, tclass),
        ..Self::ABI_1_3
    };
    pub const ABI_1_1: Self = Self { info: offset_of!(fi_info, nic), ..Self::ABI_1_2 };
    pub const ABI_1_0: Self = Self {
        endpoint: offset_of!(fi_ep_attr, auth_key_size),
        domain: offset_of!(fi_domain_attr, cntr_cnt),
        fabric: offset_of!(fi_fabric_attr, api_version),
        ..Self::ABI_1_1
    };

    /// The smallest layout that a program asking for this API version can have been built with.
    ///
    /// Calls through a function table carry no symbol version, so this is all that they may read.
    pub fn implied_by(api_version: u32) -> Self {
        match (api_version >> 16, api_version & 0xffff) {
            (0, _) | (1, 0..=4) => Self::ABI_1_0,
            (1, 5..=6) => Self::ABI_1_1,
            (1, 7..=8) => Self::ABI_1_2,
            _ => Self::ABI_1_3,
        }
    }
}
