//! What Selvedge keeps for a whole process, built so that `fork` cannot corrupt it.
//!
//! Everything here knows which process made it ([`Generation`]). A forked child builds its own
//! [`PerProcess`] state, closes its copies of our [`Descriptor`]s, and is refused by every inherited
//! [`Lock`], so it can neither use nor release what its parent holds.

pub mod blocking;
pub mod clock;
mod descriptor;
mod fork;
mod gate;
pub mod launcher;
pub mod limits;
pub mod loader;
mod lock;
pub mod reserve;
pub mod responder;
pub mod service;
pub mod settings;
pub mod stack;
pub mod stdio;
mod sync;
mod thread;
pub mod yama;

pub use descriptor::Descriptor;
pub use fork::{Generation, PerProcess};
pub use gate::{between_forks, opening_between_forks};
pub use lock::{Guard, Lock, Refused};
pub use sync::allow_bias;

/// Bytes from the kernel's generator, fit for keys and nonces.
pub fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    let mut filled = 0;
    while filled < N {
        filled += rustix::io::retry_on_intr(|| {
            rustix::rand::getrandom(&mut bytes[filled..], rustix::rand::GetRandomFlags::empty())
        })?;
    }
    Ok(bytes)
}

/// The branch that calls this is rare, or slow anyway. The compiler then keeps registers for the others.
#[cold]
#[inline(always)]
pub fn cold_path() {}

/// No mutex here guards anything that a panic could leave half changed.
pub fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
