//! One datagram to or from the program's scattered memory, which is never made into a slice.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use selvedge_discovery::sockaddr;
use selvedge_engine::{Buffer, Error, Result};
use selvedge_process::Descriptor;

fn header(buffer: &Buffer, name: *const u8, name_len: usize) -> libc::msghdr {
    // SAFETY: `msghdr` is integers and pointers, for which zero is valid.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    (header.msg_name, header.msg_namelen) = (name as _, name_len as _);
    (header.msg_iov, header.msg_iovlen) =
        (buffer.segments().as_ptr() as _, buffer.segments().len() as _);
    header
}

/// libc's own `sendmsg` and `recvmsg` are cancellation points.
pub fn send(socket: &Descriptor, buffer: &Buffer, to: SocketAddr) -> Result {
    let name = sockaddr::encode(to);
    // SAFETY: the buffer's pieces are valid, and are laid out like `iovec`s.
    if unsafe {
        libc::syscall(
            libc::SYS_sendmsg,
            socket.as_raw_fd(),
            &header(buffer, name.as_ptr(), name.len()),
            libc::MSG_NOSIGNAL,
        )
    } >= 0
    {
        return Ok(());
    }
    match Error::from(std::io::Error::last_os_error()) {
        Error::System(libc::EAGAIN | libc::EINTR | libc::ENOBUFS) => Err(Error::Again),
        error => Err(error),
    }
}

/// The datagram's whole length, which may be more than fitted, and its sender.
pub fn receive(socket: &Descriptor, buffer: &Buffer) -> Option<(usize, SocketAddr)> {
    let mut name = [0_u8; size_of::<libc::sockaddr_in6>()];
    // SAFETY: as for sending, and the kernel writes no more of the name than there is room for.
    let len = unsafe {
        libc::syscall(
            libc::SYS_recvmsg,
            socket.as_raw_fd(),
            &mut header(buffer, name.as_mut_ptr(), name.len()),
            libc::MSG_TRUNC,
        )
    };
    usize::try_from(len).ok().zip(sockaddr::decode(&name))
}
