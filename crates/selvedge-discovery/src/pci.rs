//! Devices on the PCI bus, and how far apart they are.

use std::path::{Path, PathBuf};

/// A function on the PCI bus.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PciAddress {
    pub domain: u16,
    pub bus: u8,
    pub device: u8,
    pub function: u8,
}

/// What lies between two devices. Less is nearer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    /// So many bridges, below one host bridge.
    Bridges(usize),
    /// A processor.
    Socket,
    /// The link between two processors.
    AcrossSockets,
}

impl PciAddress {
    /// Reads the kernel's spelling, such as `0000:3b:00.1`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split([':', '.']);
        let domain = u16::from_str_radix(parts.next()?, 16).ok()?;
        let mut byte = || u8::from_str_radix(parts.next()?, 16).ok();
        Some(Self { domain, bus: byte()?, device: byte()?, function: byte()? })
    }

    fn folder(self, sys: &Path) -> PathBuf {
        let Self { domain, bus, device, function } = self;
        sys.join(format!("bus/pci/devices/{domain:04x}:{bus:02x}:{device:02x}.{function:x}"))
    }

    /// One of the device's identifiers in sysfs: `vendor`, `device` or `revision`.
    pub fn attribute(self, name: &str) -> Option<String> {
        read(self.folder(Path::new("/sys")).join(name))
    }

    /// `None` if the kernel does not show both.
    pub fn distance_to(self, other: Self) -> Option<Distance> {
        self.distance_in(Path::new("/sys"), other)
    }

    fn distance_in(self, sys: &Path, other: Self) -> Option<Distance> {
        // A device's folder lies inside those of the bridges above it.
        let [ours, theirs] = [self, other].map(|it| it.folder(sys).canonicalize().ok());
        let (ours, theirs) = (ours?, theirs?);
        let shared: Vec<_> = ours.iter().zip(&theirs).take_while(|(a, b)| a == b).collect();
        if shared.iter().any(|(name, _)| name.to_str().is_some_and(is_host_bridge)) {
            let steps = ours.iter().count() + theirs.iter().count() - 2 * shared.len();
            return Some(Distance::Bridges(steps.saturating_sub(1)));
        }
        Some(match socket_of(sys, &ours).zip(socket_of(sys, &theirs)) {
            Some((ours, theirs)) if ours != theirs => Distance::AcrossSockets,
            _ => Distance::Socket,
        })
    }
}

fn is_host_bridge(name: &str) -> bool {
    name.starts_with("pci") && name.contains(':')
}

fn read(file: PathBuf) -> Option<String> {
    Some(std::fs::read_to_string(file).ok()?.trim().to_owned())
}

/// Its NUMA node will not do, since one socket may have several.
fn socket_of(sys: &Path, device: &Path) -> Option<String> {
    read(device.join("numa_node")).filter(|node| node != "-1")?;
    let cpus = read(device.join("local_cpulist"))?;
    let cpu = cpus.split([',', '-']).next()?;
    read(sys.join(format!("devices/system/cpu/cpu{cpu}/topology/physical_package_id")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_parse() {
        let expected = PciAddress { domain: 1, bus: 0x3b, device: 2, function: 7 };
        assert_eq!(PciAddress::parse("0001:3b:02.7"), Some(expected));
        assert_eq!(PciAddress::parse("virtio0"), None);
    }

    #[test]
    fn a_switch_is_nearer_than_a_socket_and_that_than_another() {
        let sys = tempfile::tempdir().unwrap();
        let write = |file: PathBuf, text: &str| {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, format!("{text}\n")).unwrap();
        };
        for (cpu, socket) in [(0, "0"), (8, "0"), (16, "1")] {
            let topology = sys.path().join(format!("devices/system/cpu/cpu{cpu}/topology"));
            write(topology.join("physical_package_id"), socket);
        }
        std::fs::create_dir_all(sys.path().join("bus/pci/devices")).unwrap();
        let add = |path: &str, node, cpus| {
            let folder = sys.path().join("devices").join(path);
            let address = PciAddress::parse(path.rsplit('/').next().unwrap()).unwrap();
            write(folder.join("numa_node"), node);
            write(folder.join("local_cpulist"), cpus);
            std::os::unix::fs::symlink(folder, address.folder(sys.path())).unwrap();
            address
        };
        let switch = "pci0000:80/0000:80:01.0/0000:81:00.0";
        let gpu = add(&format!("{switch}/0000:82:00.0/0000:83:00.0"), "2", "16-23,48-55");
        let other_gpu = add("pci0000:00/0000:00:01.0/0000:01:00.0", "0", "0-7");
        let adapters = [
            add(&format!("{switch}/0000:82:04.0/0000:84:00.0"), "2", "16-23"),
            add("pci0000:80/0000:80:02.0/0000:90:00.0", "2", "16-23"),
            add("pci0000:c0/0000:c0:01.0/0000:c1:00.0", "-1", "0-63"),
            add("pci0000:40/0000:40:01.0/0000:41:00.0", "1", "8,40"),
        ];
        use Distance::*;
        let distances = adapters.map(|adapter| gpu.distance_in(sys.path(), adapter).unwrap());
        assert_eq!(distances, [Bridges(3), Bridges(5), Socket, AcrossSockets]);
        assert!(distances.is_sorted());
        assert_eq!(other_gpu.distance_in(sys.path(), adapters[3]), Some(Socket));
        assert_eq!(gpu.distance_in(sys.path(), PciAddress { bus: 7, ..gpu }), None);
    }
}
