//! Reading the warnings that a loaded library writes to standard error.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use anyhow::Result;
use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};
use rustix::stdio::dup2_stderr;

/// Standard error as it was before a capture.
static ORIGINAL: OnceLock<File> = OnceLock::new();

/// Prints a line for the user, during a capture too.
pub fn tell(line: &str) {
    match ORIGINAL.get() {
        Some(mut original) => _ = original.write_all(format!("{line}\n").as_bytes()),
        None => eprintln!("{line}"),
    }
}

/// Keeps what goes to standard error until it is dropped. With `FI_LOG_LEVEL` set, that is printed then.
pub struct Capture(File);

impl Capture {
    pub fn start() -> Result<Self> {
        let file = File::from(memfd_create("log", MemfdFlags::CLOEXEC)?);
        fcntl_setfl(&file, OFlags::APPEND)?;
        let _ = ORIGINAL.set(std::io::stderr().as_fd().try_clone_to_owned()?.into());
        dup2_stderr(&file)?;
        Ok(Self(file))
    }

    fn text(&self) -> String {
        let mut bytes = vec![0; self.0.metadata().map_or(0, |it| it.len() as usize)];
        let _ = self.0.read_exact_at(&mut bytes, 0);
        String::from_utf8_lossy(&bytes).into()
    }

    pub fn last_warning_about(&self, subject: &str) -> Option<String> {
        let text = self.text();
        let mut warnings = text.lines().filter_map(|line| Some(line.split_once("<warn> ")?.1));
        warnings.rfind(|warning| warning.contains(subject)).map(Into::into)
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        let _ = ORIGINAL.get().map(dup2_stderr);
        if std::env::var_os("FI_LOG_LEVEL").is_some() || std::thread::panicking() {
            eprint!("{}", self.text());
        }
    }
}
