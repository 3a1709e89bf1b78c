//! A named address vector's file. Processes that replay the same changes give the same indexes.

use std::fs::OpenOptions;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use selvedge_ffi::*;
use selvedge_process::{Descriptor, settings};

use crate::boundary::{Code, Result, require};

/// A record is a length and that many bytes, padded to this size.
const RECORD: usize = 512;
/// Bytes whose locks mean "I have it open" and "I am changing it". The kernel frees a dead user's.
const IN_USE: i64 = 0;
const CHANGING: i64 = 1;

pub struct Journal {
    file: Descriptor,
    path: PathBuf,
    replayed: u64,
}

impl Journal {
    /// What users that have all died left behind counts as not there.
    pub fn open(name: &str, may_create: bool) -> Result<Self> {
        require(!name.is_empty(), FI_EINVAL)?;
        // SAFETY: the call has no preconditions.
        let user = unsafe { libc::geteuid() };
        let escaped = name.replace('%', "%25").replace('/', "%2f");
        let folder = PathBuf::from(settings::text("SELVEDGE_SHM_DIR").unwrap_or("/dev/shm".into()));
        let path = folder.join(format!("selvedge-av-{user}-{escaped}"));
        let mut options = OpenOptions::new();
        options
            .read(true)
            .write(true)
            .create(may_create)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW);
        loop {
            let file = Descriptor::open(|| options.open(&path).map(OwnedFd::from))?;
            let status = rustix::fs::fstat(&file)?;
            require(status.st_uid == user, FI_EACCES)?;
            lock(&file, CHANGING, libc::F_WRLCK, true)?;
            // Its last user may have removed it while we waited.
            if std::fs::symlink_metadata(&path).is_ok_and(|now| now.ino() == status.st_ino) {
                let journal = Self { file, path, replayed: 0 };
                if lock(&journal.file, IN_USE, libc::F_WRLCK, false).is_ok() {
                    require(may_create, FI_ENOENT)?;
                    rustix::fs::ftruncate(&journal.file, 0)?;
                }
                lock(&journal.file, IN_USE, libc::F_RDLCK, true)?;
                lock(&journal.file, CHANGING, libc::F_UNLCK, false)?;
                return Ok(journal);
            }
        }
    }

    /// Appends `record` if there is one, then gives all that have not been given, in order.
    pub fn exchange(&mut self, record: Option<&[u8]>) -> Result<Vec<Vec<u8>>> {
        lock(&self.file, CHANGING, libc::F_WRLCK, true)?;
        let records = self.exchange_locked(record);
        lock(&self.file, CHANGING, libc::F_UNLCK, false)?;
        records
    }

    fn exchange_locked(&mut self, record: Option<&[u8]>) -> Result<Vec<Vec<u8>>> {
        let (mut records, mut end, mut bytes) = (Vec::new(), self.replayed, [0; RECORD]);
        while rustix::io::pread(&self.file, &mut bytes, end)? == RECORD {
            let len = usize::from(u16::from_ne_bytes([bytes[0], bytes[1]]));
            records.push(bytes[2..].get(..len).ok_or(Code(FI_EIO))?.to_vec());
            end += RECORD as u64;
        }
        if let Some(record) = record {
            let mut bytes = [&(record.len() as u16).to_ne_bytes(), record].concat();
            require(bytes.len() <= RECORD, FI_EINVAL)?;
            bytes.resize(RECORD, 0);
            require(rustix::io::pwrite(&self.file, &bytes, end)? == RECORD, FI_ENOSPC)?;
            records.push(record.to_vec());
            end += RECORD as u64;
        }
        self.replayed = end;
        Ok(records)
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        let is_last = lock(&self.file, CHANGING, libc::F_WRLCK, true)
            .and_then(|()| lock(&self.file, IN_USE, libc::F_WRLCK, false));
        if is_last.is_ok() {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

fn lock(file: &Descriptor, byte: i64, kind: i32, waits: bool) -> Result {
    let range = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: byte,
        l_len: 1,
        l_pid: 0,
    };
    let command = if waits { libc::F_OFD_SETLKW } else { libc::F_OFD_SETLK };
    // SAFETY: the call only reads `range`.
    while unsafe { libc::fcntl(file.as_raw_fd(), command, &range) } != 0 {
        let code = Code::from(std::io::Error::last_os_error());
        if code != Code(FI_EINTR) {
            return Err(code);
        }
    }
    Ok(())
}
