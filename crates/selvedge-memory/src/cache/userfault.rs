//! The kernel's userfaultfd, used only for its news of unmapping: write-protect mode, with no page
//! ever protected. See ioctl_userfaultfd(2).

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, poll};
use selvedge_process::Descriptor;

/// Lets a user other than root have one.
const USER_MODE_ONLY: libc::c_int = 1;
const API_VERSION: u64 = 0xaa;
/// Write-protect mode, and events for `mremap`, `madvise` and `munmap`.
const FEATURES: u64 = 1 << 0 | 1 << 2 | 1 << 3 | 1 << 6;
const MODE_WRITE_PROTECT: u64 = 2;

const API: u32 = 0x3f;
const REGISTER: u32 = 0x00;
const UNREGISTER: u32 = 0x01;
const WRITE_PROTECT: u32 = 0x06;

const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;
const EVENT_UNMAP: u8 = 0x16;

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
        let file = Self(Descriptor::open(|| open(USER_MODE_ONLY).or_else(|_| open(0)))?);
        file.control(API, [API_VERSION, FEATURES, 0])?;
        Ok(file)
    }

    /// Each request's argument is a structure of `N` 64-bit words.
    fn control<const N: usize>(&self, number: u32, mut words: [u64; N]) -> io::Result<()> {
        let request = libc::_IOWR::<[u64; N]>(API_VERSION as u32, number);
        // SAFETY: the request's number carries the size of `words`, so the kernel stays inside it.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), request, words.as_mut_ptr()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Asks for events about whole pages. It fails for memory that another userfaultfd watches.
    pub fn watch(&self, pages: &Range<usize>) -> io::Result<()> {
        self.control(REGISTER, [pages.start as u64, pages.len() as u64, MODE_WRITE_PROTECT, 0])
    }

    /// Stops events about whole pages, unless they are another userfaultfd's, which older kernels
    /// would let us take.
    pub fn unwatch(&self, pages: &Range<usize>) {
        let range = [pages.start as u64, pages.len() as u64];
        let request = libc::_IOR::<[u64; 2]>(API_VERSION as u32, UNREGISTER);
        if self.watch(pages).is_ok() {
            // SAFETY: the kernel reads the two words.
            unsafe { libc::ioctl(self.0.as_raw_fd(), request, range.as_ptr()) };
        }
    }

    /// Whether watched memory has changed, or is changing, and the event has not yet been read. The
    /// kernel checks for that before it finds fault with an empty request.
    pub fn is_changing(&self) -> bool {
        self.control(WRITE_PROTECT, [0; 3]).map_err(|e| e.raw_os_error()) != Err(Some(libc::EINVAL))
    }

    /// Sleeps until there is an event. False if the descriptor has been closed behind our back.
    pub fn wait(&self) -> bool {
        let mut file = [PollFd::new(&self.0, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut file, None)).is_ok()
            && file[0].revents() == PollFlags::IN
    }

    /// The ranges named by the events that are waiting. Reading them lets their threads go on.
    pub fn read(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        const MESSAGE: usize = 32;
        let mut bytes = [0; 16 * MESSAGE];
        let len = rustix::io::read(&self.0, &mut bytes).unwrap_or(0);
        (0..len / MESSAGE).filter_map(move |index| {
            let (words, _) = bytes[index * MESSAGE..].as_chunks::<8>();
            let word = |at: usize| u64::from_ne_bytes(words[at]) as usize;
            match words[0][0] {
                EVENT_REMOVE | EVENT_UNMAP => Some(word(1)..word(2)),
                EVENT_REMAP => Some(word(1)..word(1) + word(3)),
                _ => None,
            }
        })
    }
}
