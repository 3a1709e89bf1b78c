//! Holding an endpoint's name, and accepting the peers that dial it.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, sockopt};
use selvedge_process::{Descriptor, reserve};
use selvedge_protocol::Name;

use super::unix::{self, Place};
use super::{LISTENER, Network, Settings};
use crate::Events;

/// More peers than this wait in the kernel's queue, where they cost us no descriptor.
const MOST_INCOMING: usize = 128;
/// Callers taken in one poll, so that a crowd of them cannot keep the program inside one call.
const ACCEPTS_A_POLL: usize = 32;

pub(super) struct Listeners {
    pub sockets: Vec<Descriptor>,
    pub place: Place,
    file: Option<PathBuf>,
    pub paused_until: Option<Instant>,
    /// A shortage has been logged, and nothing accepted since.
    pub warned: bool,
}

pub(super) fn family(address: SocketAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

fn listen_at(address: SocketAddr) -> io::Result<Descriptor> {
    let socket = unix::socket(family(address))?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

impl Listeners {
    /// Also puts the port that it got into the settings' name.
    pub fn bind(settings: &mut Settings) -> io::Result<Self> {
        let place = Place::from_settings();
        let mut listeners =
            Self { sockets: Vec::new(), place, file: None, paused_until: None, warned: false };
        if !settings.listen {
            return Ok(listeners);
        }
        if let Name::Ip(address) = &mut settings.name {
            let socket = crate::bind_in_range(*address, settings.ports.clone(), listen_at);
            let socket = socket.inspect_err(|e| log::warn!("cannot listen at {address}: {e}"))?;
            address.set_port(SocketAddr::try_from(net::getsockname(&socket)?)?.port());
            listeners.sockets.push(socket);
        }
        if settings.shm {
            let (socket, file) = listeners.place.bind(&settings.name)?;
            listeners.file = file;
            net::listen(&socket, i32::MAX)?;
            listeners.sockets.push(socket);
        }
        Ok(listeners)
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        if let Some(file) = &self.file {
            let _ = std::fs::remove_file(file);
        }
    }
}

impl Network {
    pub(super) fn accept(&mut self, index: usize, events: &mut Events) {
        for _ in 0..ACCEPTS_A_POLL {
            if self.listeners.paused_until.is_some() {
                return;
            }
            if self.incoming_handshakes() >= MOST_INCOMING && !self.evict_mute_caller() {
                return self.pause_listening(Duration::from_millis(10));
            }
            let (listener, flags) =
                (&self.listeners.sockets[index], SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
            let accept = || match reserve::is_needed() {
                true => Err(Errno::NOMEM),
                false => net::accept_with(listener, flags),
            };
            match Descriptor::open(accept) {
                Ok(socket) => {
                    self.listeners.warned = false;
                    self.greet(socket, events);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if !std::mem::replace(&mut self.listeners.warned, true) {
                        log::warn!("cannot accept peers for now: {}", super::wire::explain(&error));
                    }
                    self.pause_listening(Duration::from_millis(50));
                }
            }
        }
        self.schedule.force_poll();
        self.note_timer(Instant::now());
    }

    fn pause_listening(&mut self, pause: Duration) {
        let until = *self.listeners.paused_until.insert(Instant::now() + pause);
        self.listen_for(EventFlags::empty());
        self.note_timer(until);
    }

    pub(super) fn resume_listening(&mut self, now: Instant, events: &mut Events) {
        if self.listeners.paused_until.take_if(|until| *until <= now).is_some() {
            self.listen_for(EventFlags::IN);
            (0..self.listeners.sockets.len()).for_each(|index| self.accept(index, events));
        }
    }

    fn listen_for(&self, flags: EventFlags) {
        for (index, socket) in self.listeners.sockets.iter().enumerate() {
            let token = EventData::new_u64(LISTENER | index as u64);
            let _ = epoll::modify(&self.epoll, socket, token, flags);
        }
    }
}
