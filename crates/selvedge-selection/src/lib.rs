//! Which transports an endpoint gets. The C interface and the Rust API both ask here, so a new
//! transport is added in this one place.

#![forbid(unsafe_code)]

use std::io;

use selvedge_process::settings;
use selvedge_transport::Transports;
use selvedge_vendor::{Choice, Vendor};
use selvedge_verbs::{Port, Verbs};

/// A transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Shm,
    Vendor,
    Verbs,
    Tcp,
}

impl Kind {
    const ALL: [Self; 4] = [Self::Shm, Self::Vendor, Self::Verbs, Self::Tcp];

    fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Vendor => "vendor",
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
        }
    }

    /// Whether `SELVEDGE_TRANSPORTS` admits it.
    pub fn is_allowed(self) -> bool {
        let parse = |text: &str| {
            let list = settings::List::new(text);
            let is_known = |name: &String| Self::ALL.iter().any(|kind| kind.name() == name);
            list.names.iter().all(is_known).then(|| list.admits(self.name()))
        };
        let expected = "a list of shm, tcp, verbs and vendor, after ^ to leave them out";
        settings::parsed("SELVEDGE_TRANSPORTS", expected, parse).unwrap_or(true)
    }
}

/// What an endpoint asks for. The default is all that the host has and `SELVEDGE_TRANSPORTS` admits.
#[derive(Clone, Copy, Debug, Default)]
pub struct Selection<'a> {
    /// This one alone, whatever the variable says.
    pub only: Option<Kind>,
    /// None of these.
    pub excluded: &'a [Kind],
    /// The libfabric domain, which may name an adapter.
    pub domain: &'a str,
    /// Whether the adapter should reach GPU memory.
    pub gpu: bool,
    /// That of the adapter's packets, in place of the site's.
    pub traffic_class: Option<u8>,
}

impl Selection<'_> {
    /// The transports, best first.
    pub fn open(&self) -> io::Result<Transports> {
        let (shm, tcp) = (self.wants(Kind::Shm), self.wants(Kind::Tcp));
        let mut transports = Transports { shm, adapters: Vec::new(), tcp };
        if let Some(choice) = self.wants(Kind::Vendor).then(Choice::get).flatten() {
            let vendor = Vendor::new(choice, self.domain, self.gpu)?;
            transports.adapters.push((Kind::Vendor.name(), Box::new(vendor)));
        }
        if let Some(verbs) = self.verbs()? {
            transports.adapters.push((Kind::Verbs.name(), Box::new(verbs)));
        }
        Ok(transports)
    }

    fn wants(&self, kind: Kind) -> bool {
        !self.excluded.contains(&kind)
            && self.only.map_or_else(|| kind.is_allowed(), |only| only == kind)
    }

    fn verbs(&self) -> io::Result<Option<Verbs>> {
        let named =
            |ports: Vec<Port>| ports.into_iter().find(|port| domain_name(port) == self.domain);
        if !self.wants(Kind::Verbs) {
            return Ok(None);
        }
        // With nothing to fall back on, a port that cannot be opened is reported at once.
        if self.only.is_some() {
            let absent = || {
                io::Error::new(io::ErrorKind::NotFound, format!("{} is not active", self.domain))
            };
            let mut verbs = Verbs::new(
                Some(named(selvedge_verbs::ports()?).ok_or_else(absent)?),
                self.traffic_class,
            );
            verbs.open_device()?;
            return Ok(Some(verbs));
        }
        // Only the domains for GPU memory name a port.
        let port = || self.gpu.then(selvedge_verbs::ports).and_then(Result::ok).and_then(named);
        Ok(selvedge_verbs::has_devices().then(|| Verbs::new(port(), self.traffic_class)))
    }
}

/// libfabric names a domain after its device. A later port must be told apart.
pub fn domain_name(port: &Port) -> String {
    match port.number {
        1 => port.device.clone(),
        number => format!("{}:{number}", port.device),
    }
}
