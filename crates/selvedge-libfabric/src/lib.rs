//! `libfabric.so.1`. Each export is a jump to an entry point of `selvedge-abi`, written in assembly
//! because Rust cannot give a symbol a version.

use selvedge_abi::entry;
use selvedge_process::reserve::WithReserve;

#[global_allocator]
static ALLOCATOR: WithReserve = WithReserve;

#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    () => {
        "jmp {target}"
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! jump {
    () => {
        "b {target}"
    };
}

macro_rules! exports {
    ($($version:literal { $($name:ident $at:literal $target:path;)* })*) => {$($(
        std::arch::global_asm!(
            ".text",
            ".balign 16",
            concat!(".globl ", stringify!($name), ".", $version),
            concat!(".type ", stringify!($name), ".", $version, ", %function"),
            concat!(stringify!($name), ".", $version, ":"),
            jump!(),
            concat!(".size ", stringify!($name), ".", $version, ", . - ", stringify!($name), ".", $version),
            concat!(".symver ", stringify!($name), ".", $version, ", ", stringify!($name), $at, $version, ", remove"),
            target = sym $target,
        );
    )*)*};
}
include!("exports.rs");
