//! A named address vector's file. Processes that replay the same changes give the same indexes.

use std::fs::OpenOptions;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use selvedge_ffi::*;
use selvedge_process::{Descriptor, settings};

use super::{nameless, range_lock};
use crate::boundary::{Code, Result, require};

/// A record is a length and that many bytes, padded to this size.
const RECORD: usize = 512;
/// Bytes whose locks mean "I have it open" and "I am changing it".
const IN_USE: i64 = 0;
const CHANGING: i64 = 1;

pub struct Journal {
    /// Lets others find a nameless file. First, so that nobody is sent to a file that is closed.
    _notice: Option<Descriptor>,
    /// A file in `SELVEDGE_SHM_DIR` serves processes that cannot see each other.
    path: Option<PathBuf>,
    file: Descriptor,
    replayed: u64,
}

impl Journal {
    pub fn open(name: &str, may_create: bool) -> Result<Self> {
        require(!name.is_empty(), FI_EINVAL)?;
        let user = rustix::process::geteuid().as_raw();
        if let Some(folder) = settings::text("SELVEDGE_SHM_DIR") {
            let escaped = name.replace('%', "%25").replace('/', "%2f");
            let path = Path::new(&folder).join(format!("selvedge-av-{user}-{escaped}"));
            return Self::open_listed(user, path, may_create);
        }
        let (file, notice) = nameless::open(user, name, may_create)?;
        Ok(Self { _notice: Some(notice), path: None, file, replayed: 0 })
    }

    /// What users that have all died left behind counts as not there.
    fn open_listed(user: u32, path: PathBuf, may_create: bool) -> Result<Self> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(may_create);
        options.mode(0o600).custom_flags(libc::O_NOFOLLOW);
        loop {
            let file = Descriptor::open(|| options.open(&path).map(OwnedFd::from))?;
            let status = rustix::fs::fstat(&file)?;
            require(status.st_uid == user, FI_EACCES)?;
            range_lock::take(&file, CHANGING)?;
            // Its last user may have removed it while we waited.
            if std::fs::symlink_metadata(&path).is_ok_and(|now| now.ino() == status.st_ino) {
                let journal = Self { _notice: None, path: Some(path), file, replayed: 0 };
                if range_lock::try_take(&journal.file, IN_USE) {
                    require(may_create, FI_ENOENT)?;
                    rustix::fs::ftruncate(&journal.file, 0)?;
                }
                range_lock::share(&journal.file, IN_USE)?;
                range_lock::release(&journal.file, CHANGING)?;
                return Ok(journal);
            }
        }
    }

    /// Appends `record` if there is one, then gives all that have not been given, in order.
    pub fn exchange(&mut self, record: Option<&[u8]>) -> Result<Vec<Vec<u8>>> {
        range_lock::take(&self.file, CHANGING)?;
        let records = self.exchange_locked(record);
        range_lock::release(&self.file, CHANGING)?;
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
        if let Some(path) = &self.path
            && range_lock::take(&self.file, CHANGING).is_ok()
            && range_lock::try_take(&self.file, IN_USE)
        {
            let _ = std::fs::remove_file(path);
        }
    }
}
