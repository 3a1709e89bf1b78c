//! libFuzzer's entry point. `FUZZ_TARGET` names the target.

#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    selvedge_fuzz::target(&name).expect("FUZZ_TARGET names no target")
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));
