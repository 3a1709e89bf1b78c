//! Error codes. Calls return them negated; error entries hold them positive.

constants! {
    // Shared with the C library.
    i32 {
        FI_ENOENT = libc::ENOENT,
        FI_EINTR = libc::EINTR,
        FI_EIO = libc::EIO,
        FI_EAGAIN = libc::EAGAIN,
        FI_ENOMEM = libc::ENOMEM,
        FI_EACCES = libc::EACCES,
        FI_EBUSY = libc::EBUSY,
        FI_ENODEV = libc::ENODEV,
        FI_EINVAL = libc::EINVAL,
        FI_ENOSPC = libc::ENOSPC,
        FI_ENOSYS = libc::ENOSYS,
        FI_ENOMSG = libc::ENOMSG,
        FI_ENODATA = libc::ENODATA,
        FI_EPROTO = libc::EPROTO,
        FI_EMSGSIZE = libc::EMSGSIZE,
        FI_ENOPROTOOPT = libc::ENOPROTOOPT,
        FI_EOPNOTSUPP = libc::EOPNOTSUPP,
        FI_EADDRINUSE = libc::EADDRINUSE,
        FI_EADDRNOTAVAIL = libc::EADDRNOTAVAIL,
        FI_ECONNABORTED = libc::ECONNABORTED,
        FI_ECONNRESET = libc::ECONNRESET,
        FI_ENOTCONN = libc::ENOTCONN,
        FI_ETIMEDOUT = libc::ETIMEDOUT,
        FI_ECONNREFUSED = libc::ECONNREFUSED,
        FI_EALREADY = libc::EALREADY,
        FI_EREMOTEIO = libc::EREMOTEIO,
        FI_ECANCELED = libc::ECANCELED,
    }
    // libfabric's own.
    i32 {
        FI_EOTHER = 256,
        FI_ETOOSMALL = 257,
        FI_EOPBADSTATE = 258,
        FI_EAVAIL = 259,
        FI_EBADFLAGS = 260,
        FI_ENOEQ = 261,
        FI_EDOMAIN = 262,
        FI_ENOCQ = 263,
        FI_ECRC = 264,
        FI_ETRUNC = 265,
        FI_ENOKEY = 266,
        FI_ENOAV = 267,
        FI_EOVERRUN = 268,
        FI_ENORX = 269,
        FI_ENOMR = 270,
        FI_EFIREWALLADDR = 271,
    }
}
