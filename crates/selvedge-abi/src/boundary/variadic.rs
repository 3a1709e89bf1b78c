//! C variadic functions, which stable Rust cannot define. A stub saves the argument registers, and
//! [`Arguments`] makes a `va_list` of them as the platform's calling convention lays it out.

use std::ffi::{c_char, c_void};

#[cfg(target_arch = "x86_64")]
const INTEGER_REGISTERS: usize = 6;
#[cfg(target_arch = "aarch64")]
const INTEGER_REGISTERS: usize = 8;

/// What the stub saved.
#[repr(C)]
pub struct Arguments {
    /// The first integer and pointer arguments. A narrow one has rubbish in its upper bits.
    pub integers: [usize; INTEGER_REGISTERS],
    vectors: [u128; 8],
    stack: *const c_void,
}

/// Defines `$name`, which passes its arguments to `extern "C" fn $handler(&Arguments)`.
macro_rules! variadic {
    ($(#[$doc:meta])* $name:ident => $handler:path) => {
        $(#[$doc])*
        #[unsafe(naked)]
        pub unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(
                ".cfi_startproc",
                "sub rsp, 200",
                ".cfi_adjust_cfa_offset 200",
                "mov [rsp], rdi", "mov [rsp + 8], rsi", "mov [rsp + 16], rdx",
                "mov [rsp + 24], rcx", "mov [rsp + 32], r8", "mov [rsp + 40], r9",
                "movaps [rsp + 48], xmm0", "movaps [rsp + 64], xmm1", "movaps [rsp + 80], xmm2",
                "movaps [rsp + 96], xmm3", "movaps [rsp + 112], xmm4", "movaps [rsp + 128], xmm5",
                "movaps [rsp + 144], xmm6", "movaps [rsp + 160], xmm7",
                "lea rax, [rsp + 208]", "mov [rsp + 176], rax",
                "mov rdi, rsp",
                "call {handler}",
                "add rsp, 200",
                ".cfi_adjust_cfa_offset -200",
                "ret",
                ".cfi_endproc",
                handler = sym $handler,
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(
                "stp x29, x30, [sp, -224]!",
                "mov x29, sp",
                "stp x0, x1, [sp, 16]", "stp x2, x3, [sp, 32]",
                "stp x4, x5, [sp, 48]", "stp x6, x7, [sp, 64]",
                "stp q0, q1, [sp, 80]", "stp q2, q3, [sp, 112]",
                "stp q4, q5, [sp, 144]", "stp q6, q7, [sp, 176]",
                "add x9, sp, 224", "str x9, [sp, 208]",
                "add x0, sp, 16",
                "bl {handler}",
                "ldp x29, x30, [sp], 224",
                "ret",
                handler = sym $handler,
            );
        }
    };
}

unsafe extern "C" {
    fn vasprintf(result: *mut *mut c_char, format: *const c_char, list: *mut c_void) -> i32;
}

/// What `printf` makes of the format at a position among the arguments, and of those after it. Only
/// integers and pointers precede the format, which is null or matches the arguments.
pub struct Formatted(pub String);

argument!(['a] Formatted = |arguments: &'a Arguments, position: usize| {
    let (format, mut list) = arguments.list_after(position);
    let mut result = std::ptr::null_mut();
    // SAFETY: the type's rule; on success `result` is a string from `malloc`.
    unsafe {
        let has_failed = format.is_null() || vasprintf(&mut result, format, list.as_mut_ptr().cast()) < 0;
        let result = if has_failed { std::ptr::null_mut() } else { result };
        let text = super::pointer::text(result);
        free!(result);
        Formatted(text.unwrap_or_default())
    }
});

impl Arguments {
    /// The format at this position, and the `va_list` of what follows.
    fn list_after(&self, position: usize) -> (*const c_char, [usize; 4]) {
        let format = self.integers[position] as *const c_char;
        let used = (position + 1) * 8;
        let halves = |low: isize, high: isize| low as u32 as usize | (high as u32 as usize) << 32;
        let (integers, stack) = (&raw const *self as usize, self.stack as usize);
        let vectors = integers + INTEGER_REGISTERS * 8;
        let list = if cfg!(target_arch = "x86_64") {
            [halves(used as isize, 48), stack, integers, 0]
        } else {
            [stack, vectors, vectors + 128, halves(used as isize - 64, -128)]
        };
        (format, list)
    }
}
