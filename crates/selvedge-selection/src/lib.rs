//! Which transports an endpoint gets. The C interface and the Rust API both ask here, so a new
//! transport is added in this one place.

#![forbid(unsafe_code)]

use std::io;
use std::sync::Arc;

use selvedge_process::settings;
use selvedge_transport::{Rights, Transports};
use selvedge_vendor::{Choice, Vendor};
use selvedge_verbs::{Atomics, Port, Preferences, Regions, Verbs};

/// What the handshake calls verbs on an endpoint's second port.
const SECOND_PORT: &str = "second verbs";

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
#[derive(Clone, Copy, Default)]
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
    /// The pages of its domain's regions stay in place, and no access to them is counted.
    pub pins_regions: bool,
    /// Its domain's [`Selection::regions`], and what peers may do to them by this endpoint.
    pub regions: Option<(&'a Arc<Regions>, Rights)>,
}

impl Selection<'_> {
    /// The transports, best first.
    pub fn open(&self) -> io::Result<Transports> {
        let (shm, tcp) = (self.wants(Kind::Shm), self.wants(Kind::Tcp));
        let mut transports = Transports { shm, tcp, ..Transports::default() };
        if let Some(choice) = self.vendor() {
            let vendor = Vendor::new(choice, self.domain, self.gpu, self.pins_regions)?;
            transports.adapters.push((Kind::Vendor.name(), Box::new(vendor)));
        }
        if self.may_use_verbs() {
            self.add_verbs(&mut transports)?;
        }
        Ok(transports)
    }

    fn wants(&self, kind: Kind) -> bool {
        !self.excluded.contains(&kind)
            && self.only.map_or_else(|| kind.is_allowed(), |only| only == kind)
    }

    fn vendor(&self) -> Option<&'static Choice> {
        self.wants(Kind::Vendor).then(Choice::get)?
    }

    /// Whether any adapter may reach regions by itself.
    pub fn may_be_one_sided(&self) -> bool {
        self.may_use_verbs() || self.vendor().is_some()
    }

    /// Whether an RDMA adapter may carry its traffic. This opens none.
    pub fn may_use_verbs(&self) -> bool {
        self.wants(Kind::Verbs) && (self.only.is_some() || selvedge_verbs::has_devices())
    }

    /// Where a domain registers its regions with an adapter, if its endpoints may use one.
    pub fn regions(&self, has_atomics: bool) -> io::Result<Option<Arc<Regions>>> {
        // A vendor's provider comes first, and has keys of its own.
        if !self.may_use_verbs() || self.vendor().is_some() {
            return Ok(None);
        }
        let atomics = match has_atomics {
            false => Atomics::Never,
            // Those of peers on this host must not have to go through the adapter.
            true if self.wants(Kind::Shm) => Atomics::IfCoherent,
            true => Atomics::Always,
        };
        Regions::new(self.port().ok().flatten(), atomics).map(Some)
    }

    /// The port that its domain names. `selvedge`'s do so only for GPU memory.
    fn port(&self) -> io::Result<Option<Port>> {
        let ports = (self.only.is_some() || self.gpu).then(selvedge_verbs::ports).transpose()?;
        Ok(ports.into_iter().flatten().find(|port| domain_name(port) == self.domain))
    }

    fn add_verbs(&self, transports: &mut Transports) -> io::Result<()> {
        let mut port = if self.only.is_some() { self.port()? } else { self.port().ok().flatten() };
        let is_free = self.only.is_none() && port.is_none() && transports.adapters.is_empty();
        let twins = is_free.then(selvedge_verbs::twin_ports).flatten();
        let has_spare = transports.tcp || twins.is_some();
        let preferences = Preferences { traffic_class: self.traffic_class, has_spare };
        if self.only.is_some() && port.is_none() {
            return Err(io::Error::new(
                io::ErrorKind::NotFound,
                format!("{} is not active", self.domain),
            ));
        }
        port = port.or_else(|| twins.as_ref().map(|[first, _]| first.clone()));
        let regions = self.regions.map(|(regions, rights)| (regions.clone(), rights));
        let mut verbs = Verbs::new(port, preferences, regions);
        // With nothing to fall back on, a port that cannot be opened is reported at once.
        self.only.map(|_| verbs.open_device()).transpose()?;
        transports.adapters.push((Kind::Verbs.name(), Box::new(verbs)));
        if let Some([first, second]) = twins {
            transports.twins = Some([
                (Kind::Verbs.name(), domain_name(&first)),
                (SECOND_PORT, domain_name(&second)),
            ]);
            // A region's key holds the first port's.
            transports
                .adapters
                .push((SECOND_PORT, Box::new(Verbs::new(Some(second), preferences, None))));
        }
        Ok(())
    }
}

/// libfabric names a domain after its device. A later port must be told apart.
pub fn domain_name(port: &Port) -> String {
    match port.number {
        1 => port.device.clone(),
        number => format!("{}:{number}", port.device),
    }
}
