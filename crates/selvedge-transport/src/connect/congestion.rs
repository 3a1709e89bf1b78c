//! Keeping BBR off connections that cross no router.
//!
//! It paces each burst at the rate that it has lately seen, which halves the speed of long messages on a short
//! link. Any other choice of the host's is left alone, and so is a route's, which the kernel puts first.

use std::os::fd::AsFd;

use rustix::net::{SocketType, sockopt};
use selvedge_process::Descriptor;
use selvedge_protocol::rails::Rails;

use super::socket::{local_address, open, peer_address};

/// Every kernel has it, and lets every user choose it.
const UNPACED: &str = "reno";

/// A new socket's congestion control, if that is a version of BBR.
fn bbr_of(socket: impl AsFd) -> Option<String> {
    sockopt::tcp_congestion(socket).ok().filter(|name| name.starts_with("bbr"))
}

/// Comes before a socket connects or listens, since one that has begun with BBR is paced for good.
pub(super) fn start_unpaced(socket: &Descriptor) {
    if bbr_of(socket).is_some() {
        let _ = sockopt::set_tcp_congestion(socket, UNPACED);
    }
}

/// Undoes that, unless the peer has turned out to be on this host or on one of its subnets.
pub(super) fn settle(socket: &Descriptor, rails: &Rails) -> Option<()> {
    let (ours, theirs) = (local_address(socket).ok()?, peer_address(socket).ok()?);
    let is_routed = ours.ip() != theirs.ip() && !rails.is_near(theirs.ip().to_canonical());
    (is_routed && sockopt::tcp_congestion(socket).ok()? == UNPACED).then_some(())?;
    sockopt::set_tcp_congestion(socket, &bbr_of(open(ours, SocketType::STREAM).ok()?)?).ok()
}
