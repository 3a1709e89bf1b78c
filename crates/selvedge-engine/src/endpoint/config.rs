//! What an endpoint is opened with, and the variables that have a say in it.

use std::ops::RangeInclusive;
use std::time::Duration;

use selvedge_process::settings;
use selvedge_transport::Settings;
pub use selvedge_transport::{RailChoice, Transports};

use crate::{Mpi, Name, Options};

/// How to open an endpoint.
pub struct Config {
    /// Where to listen. Port 0 takes any free port.
    pub name: Name,
    /// False for a connected endpoint, whose one lane is adopted.
    pub listen: bool,
    /// The ports to choose from when the name has none.
    pub ports: Option<RangeInclusive<u16>>,
    /// How peers are reached.
    pub transports: Transports,
    /// What a peer must prove that it has. If it is empty, `SELVEDGE_AUTH_KEY` is used.
    pub auth_key: Vec<u8>,
    /// Which interfaces it may use.
    pub rails: RailChoice,
    /// That of its IP packets.
    pub traffic_class: Option<u8>,
    /// The rest.
    pub options: Options,
}

impl Config {
    /// Listens at `name`, with the default options.
    pub fn new(name: Name, transports: Transports) -> Self {
        let (ports, auth_key, rails, traffic_class, options) = Default::default();
        Self { name, listen: true, ports, transports, auth_key, rails, traffic_class, options }
    }

    /// Whether the user says that no call can reach this host.
    pub fn is_firewalled() -> bool {
        settings::switch("FI_TCP_FIREWALL_ADDR") == Some(true)
    }

    /// How long a peer may stay silent before it is given up.
    pub fn peer_timeout() -> Duration {
        settings::peer_timeout()
    }

    /// Also gives the transports' names.
    pub(super) fn into_settings(self) -> (Settings, Vec<&'static str>) {
        let Self {
            name,
            listen,
            ports,
            transports,
            auth_key: mut key,
            rails,
            traffic_class,
            options,
        } = self;
        let names = transports.names();
        if key.is_empty() {
            key = std::env::var_os("SELVEDGE_AUTH_KEY").unwrap_or_default().into_encoded_bytes();
        }
        let (peer_timeout, is_firewalled) = (Self::peer_timeout(), Self::is_firewalled());
        (
            Settings {
                name,
                listen,
                ports,
                transports,
                key,
                peer_timeout,
                rails,
                traffic_class,
                is_firewalled,
                // That btl exits when a peer dies.
                shares_fate: options.mpi == Some(Mpi::OpenMpiBtl),
            },
            names,
        )
    }
}
