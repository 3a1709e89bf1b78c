//! Why providers declined each thread's last `fi_getinfo`.
//!
//! The text hangs off a POSIX key. A `thread_local!` would be freed by `exit` too, which deadlocks if a
//! signal handler has called that from inside `malloc`.

use std::ffi::{CStr, c_char};

use selvedge_process::PerProcess;

static KEY: PerProcess<Option<libc::pthread_key_t>> = PerProcess::new();

fn key() -> Option<libc::pthread_key_t> {
    *KEY.get_or_init(|| {
        let mut key = 0;
        // SAFETY: every value under the key comes from `strdup`.
        (unsafe { libc::pthread_key_create(&mut key, Some(libc::free)) } == 0).then_some(key)
    })
}

/// Replaces this thread's text. With no memory for it, the text is empty.
pub fn set(text: &CStr) {
    let Some(key) = key() else { return };
    // SAFETY: the key is live, and its value is null or a copy that only this thread uses.
    unsafe {
        let (old, new) = (libc::pthread_getspecific(key), libc::strdup(text.as_ptr()).cast());
        libc::free(if libc::pthread_setspecific(key, new) == 0 { old } else { new });
    }
}

/// This thread's text, which lasts until its next [`set`].
pub fn get() -> *const c_char {
    // SAFETY: the key is live.
    let text = key().map(|key| unsafe { libc::pthread_getspecific(key) });
    text.filter(|text| !text.is_null()).map_or(c"".as_ptr(), |text| text.cast())
}
