//! Moving the bytes at a marked address, by the best path that works.

use std::io;
use std::io::ErrorKind::WouldBlock;

use selvedge_memory::{Buffer, Source, Target};
use selvedge_process::locked;

use crate::address::Marked;
use crate::device::{Host, Way};
use crate::runtime::{GRAIN, Runtime, Use};
use crate::staging::stage;
use crate::statistics::{Path, count};

/// Up to these sizes the CPU is quicker than starting the GPU's copy engine and waiting for it. It
/// reads across the bus far more slowly than it writes.
const MAPPED_LOAD: usize = 4 << 10;
const MAPPED_STORE: usize = 32 << 10;

/// Copies `buffer`'s bytes from `offset` on into `target`, wherever each piece lies. Returns how many.
pub fn load(buffer: &Buffer, offset: usize, target: Target<'_>) -> io::Result<usize> {
    copy(&buffer.slice(offset, target.len()), Host::Into(target), true)
}

/// Copies `source` into `buffer` at `offset`, wherever each piece lies. Returns how many bytes.
pub fn store(buffer: &Buffer, offset: usize, source: Source<'_>) -> io::Result<usize> {
    copy(&buffer.slice(offset, source.len()), Host::From(source), true)
}

/// Copies all of `buffer` and says whether it could, unless that takes the driver and a wait.
pub(crate) fn copy_at_once(buffer: &Buffer, host: Host<'_>) -> Option<bool> {
    match copy(buffer, host, false) {
        Err(error) if error.kind() == WouldBlock => None,
        result => Some(result.is_ok()),
    }
}

fn copy(slice: &Buffer, host: Host<'_>, may_wait: bool) -> io::Result<usize> {
    let mut done = 0;
    for piece in slice.segments() {
        match host.part(done, piece.len) {
            part if piece.is_device() => copy_piece(Marked::decode(piece.address), part, may_wait)?,
            Host::Into(target) => drop(slice.read(done, target)),
            Host::From(source) => drop(slice.write(done, source)),
        }
        done += piece.len;
    }
    Ok(done)
}

/// Whether the driver is the first choice for a copy of `len` bytes to or from the host.
pub(crate) fn is_staged(runtime: &Runtime, place: Marked, len: usize, way: Way) -> bool {
    let is_short = len <= if way == Way::ToHost { MAPPED_LOAD } else { MAPPED_STORE };
    place.policy.may_stage() && !(is_short && runtime.device.can_map())
}

fn copy_piece(place: Marked, host: Host<'_>, may_wait: bool) -> io::Result<()> {
    try_each_path(place, host, may_wait).inspect_err(|error| {
        if error.kind() != WouldBlock {
            log::warn!("cannot copy {} GPU bytes: {error}", host.size());
        }
    })
}

fn try_each_path(place: Marked, host: Host<'_>, may_wait: bool) -> io::Result<()> {
    let (runtime, len) = (Runtime::current()?, host.size());
    let copier = usize::from(place.policy.copier).checked_sub(1);
    if let Some(copier) = copier.and_then(|index| locked(&runtime.copiers).get(index)?.clone()) {
        let ordinal = runtime.register(place, len, Use::Direct)?.allocation.site.ordinal;
        return copier(ordinal, place.address, host).map(|()| count(Path::Overridden, len));
    }
    let mapped = || copy_mapped(&runtime, place, host).map(|()| count(Path::Mapped, len));
    let staged = || {
        may_wait.then_some(()).ok_or(WouldBlock)?;
        let registration = runtime.register(place, len, Use::Direct)?;
        stage(&runtime, registration.allocation.site, place.address, host)?;
        count(Path::Staged, len);
        io::Result::Ok(())
    };
    let way = if matches!(host, Host::Into(_)) { Way::ToHost } else { Way::ToDevice };
    match is_staged(&runtime, place, len, way) {
        _ if place.policy.no_api => mapped(),
        _ if !runtime.device.can_map() => staged(),
        false => mapped().or_else(|_| staged()),
        true if !may_wait => staged(),
        true => staged().or_else(|error| mapped().map_err(|_| error)),
    }
}

fn copy_mapped(runtime: &Runtime, place: Marked, host: Host<'_>) -> io::Result<()> {
    let mut done = 0;
    while done < host.size() {
        let address = place.address + done;
        // A mapping does not reach across a grain's end.
        let part = host.part(done, GRAIN - address % GRAIN);
        let registration = runtime.register(Marked { address, ..place }, part.size(), Use::Copy)?;
        let Some(window) = registration.window(runtime) else {
            if place.policy.no_api {
                // There is no other way, so the next copy must try again.
                runtime.forget(&registration.range);
            }
            return Err(io::Error::other("gdrcopy cannot map it"));
        };
        window.copy(address, part)?;
        done += part.size();
    }
    Ok(())
}
