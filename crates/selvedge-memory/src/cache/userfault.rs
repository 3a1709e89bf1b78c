//! The kernel's userfaultfd, used only for its news of unmapping: write-protect mode, with no page
//! ever protected. See ioctl_userfaultfd(2).

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use linux_raw_sys::general::{
    _IOC_SIZEMASK, _IOC_SIZESHIFT, UFFD_API, UFFD_EVENT_REMAP, UFFD_EVENT_REMOVE, UFFD_EVENT_UNMAP,
    UFFD_FEATURE_EVENT_REMAP, UFFD_FEATURE_EVENT_REMOVE, UFFD_FEATURE_EVENT_UNMAP,
    UFFD_FEATURE_PAGEFAULT_FLAG_WP, UFFD_USER_MODE_ONLY, UFFDIO_REGISTER_MODE_WP, uffd_msg,
    uffdio_api, uffdio_range, uffdio_register, uffdio_writeprotect,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WRITEPROTECT};
use rustix::event::{PollFd, PollFlags, poll};
use selvedge_process::Descriptor;

/// Write-protect mode, and events for `mremap`, `madvise` and `munmap`.
const FEATURES: u32 = UFFD_FEATURE_PAGEFAULT_FLAG_WP
    | UFFD_FEATURE_EVENT_REMAP
    | UFFD_FEATURE_EVENT_REMOVE
    | UFFD_FEATURE_EVENT_UNMAP;

fn range(pages: &Range<usize>) -> uffdio_range {
    uffdio_range { start: pages.start as u64, len: pages.len() as u64 }
}

pub struct Userfault(Descriptor);

impl Userfault {
    pub fn open() -> io::Result<Self> {
        let open = |extra: libc::c_int| {
            let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | extra;
            // SAFETY: the call takes no pointer.
            match unsafe { libc::syscall(libc::SYS_userfaultfd, flags) } {
                -1 => Err(io::Error::last_os_error()),
                // SAFETY: the descriptor is new, so nothing else owns it.
                fd => Ok(unsafe { OwnedFd::from_raw_fd(fd as _) }),
            }
        };
        // The flag lets a user other than root have one.
        let file = Self(Descriptor::open(|| open(UFFD_USER_MODE_ONLY as _).or_else(|_| open(0)))?);
        file.control::<UFFDIO_API, _>(uffdio_api {
            api: UFFD_API.into(),
            features: FEATURES.into(),
            ioctls: 0,
        })?;
        Ok(file)
    }

    /// Each request's argument is a structure of integers.
    fn control<const REQUEST: u32, T>(&self, mut argument: T) -> io::Result<()> {
        const { assert!((REQUEST >> _IOC_SIZESHIFT & _IOC_SIZEMASK) as usize == size_of::<T>()) };
        // SAFETY: the request's number carries the size of `argument`, so the kernel stays inside it.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), REQUEST as _, &raw mut argument) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Asks for events about whole pages. It fails for memory that another userfaultfd watches.
    pub fn watch(&self, pages: &Range<usize>) -> io::Result<()> {
        let mode = UFFDIO_REGISTER_MODE_WP.into();
        self.control::<UFFDIO_REGISTER, _>(uffdio_register { range: range(pages), mode, ioctls: 0 })
    }

    /// Stops events about whole pages, unless they are another userfaultfd's, which older kernels
    /// would let us take.
    pub fn unwatch(&self, pages: &Range<usize>) {
        if self.watch(pages).is_ok() {
            let _ = self.control::<UFFDIO_UNREGISTER, _>(range(pages));
        }
    }

    /// Whether watched memory has changed, or is changing, and the event has not yet been read. The
    /// kernel checks for that before it finds fault with an empty request.
    pub fn is_changing(&self) -> bool {
        let empty = uffdio_writeprotect { range: range(&(0..0)), mode: 0 };
        self.control::<UFFDIO_WRITEPROTECT, _>(empty).map_err(|e| e.raw_os_error())
            != Err(Some(libc::EINVAL))
    }

    /// Sleeps until there is an event. False if the descriptor has been closed behind our back.
    pub fn wait(&self) -> bool {
        let mut file = [PollFd::new(&self.0, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut file, None)).is_ok()
            && file[0].revents() == PollFlags::IN
    }

    /// The ranges named by up to `MOST` events that are waiting. Reading them lets their threads go on.
    pub fn read<const MOST: usize>(&self) -> impl Iterator<Item = Range<usize>> + use<MOST> {
        const MESSAGE: usize = size_of::<uffd_msg>();
        let mut bytes = [[0_u8; MESSAGE]; MOST];
        let len = rustix::io::read(&self.0, bytes.as_flattened_mut()).unwrap_or(0);
        (0..len / MESSAGE).filter_map(move |index| {
            // SAFETY: a whole message lies there, and it and each arm of its union are plain integers.
            let (start, end) = unsafe {
                let uffd_msg { event, arg, .. } =
                    bytes.as_ptr().cast::<uffd_msg>().add(index).read_unaligned();
                match event.into() {
                    UFFD_EVENT_REMOVE | UFFD_EVENT_UNMAP => (arg.remove.start, arg.remove.end),
                    UFFD_EVENT_REMAP => (arg.remap.from, arg.remap.from + arg.remap.len),
                    _ => return None,
                }
            };
            Some(start as usize..end as usize)
        })
    }
}
