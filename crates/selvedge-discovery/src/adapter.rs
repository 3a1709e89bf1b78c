//! Facts about the device behind an interface.
//!
//! They come from ioctls on a socket, because `/sys/class/net` shows the namespace that mounted it,
//! which need not be ours.

use std::ffi::CStr;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use crate::PciAddress;

const GET_SETTINGS: u32 = 1;
const GET_DRIVER: u32 = 3;

/// What the kernel tells about a network device. Whatever it does not tell is empty or zero.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Adapter {
    pub name: String,
    pub driver: String,
    pub firmware: String,
    /// Where the device is attached. Empty for a device that exists only in software.
    pub bus: String,
    pub hardware_address: String,
    /// `Ethernet`, `InfiniBand` or `Loopback`.
    pub network: &'static str,
    pub mtu: usize,
    pub bits_per_second: usize,
}

impl Adapter {
    /// Asks the kernel about the interface with this name.
    pub fn query(name: &str) -> Self {
        let mut adapter = Self { name: name.to_owned(), ..Self::default() };
        if let Ok(socket) = UnixDatagram::unbound() {
            adapter.read(&Device { socket, name });
        }
        adapter
    }

    /// The adapter's place on the PCI bus, if it has one.
    pub fn pci(&self) -> Option<PciAddress> {
        PciAddress::parse(&self.bus)
    }

    fn read(&mut self, device: &Device) {
        let reply = device.ethtool(GET_DRIVER);
        let text = |at: usize| match CStr::from_bytes_until_nul(&reply[at..at + 32]) {
            Ok(text) if text != c"N/A" => text.to_string_lossy().into_owned(),
            _ => String::new(),
        };
        (self.driver, self.firmware, self.bus) = (text(4), text(68), text(100));
        let reply = device.ethtool(GET_SETTINGS);
        let megabits = i32::from_le_bytes([reply[12], reply[13], reply[28], reply[29]]);
        self.bits_per_second = usize::try_from(megabits).unwrap_or(0) * 1_000_000;
        if let Some(reply) = device.ask(libc::SIOCGIFMTU, std::ptr::null_mut()) {
            // SAFETY: this request fills the union's MTU.
            self.mtu = unsafe { reply.ifr_ifru.ifru_mtu } as usize;
        }
        if let Some(reply) = device.ask(libc::SIOCGIFHWADDR, std::ptr::null_mut()) {
            // SAFETY: this request fills the union's hardware address.
            let address = unsafe { reply.ifr_ifru.ifru_hwaddr };
            self.network = match address.sa_family {
                libc::ARPHRD_ETHER => "Ethernet",
                libc::ARPHRD_INFINIBAND => "InfiniBand",
                libc::ARPHRD_LOOPBACK => "Loopback",
                _ => "",
            };
            if address.sa_family == libc::ARPHRD_ETHER {
                let bytes = address.sa_data[..6].iter().map(|byte| format!("{byte:02x}"));
                self.hardware_address = bytes.collect::<Vec<_>>().join(":");
            }
        }
    }
}

struct Device<'a> {
    socket: UnixDatagram,
    name: &'a str,
}

impl Device<'_> {
    fn ask(&self, request: libc::c_ulong, data: *mut u8) -> Option<libc::ifreq> {
        // SAFETY: `ifreq` is integers and pointers, for which zero is valid.
        let mut message: libc::ifreq = unsafe { std::mem::zeroed() };
        let slots = message.ifr_name[..libc::IFNAMSIZ - 1].iter_mut();
        slots.zip(self.name.bytes()).for_each(|(slot, byte)| *slot = byte as _);
        message.ifr_ifru.ifru_data = data.cast();
        // SAFETY: these requests write only to `message`, and to `data` within `ethtool`'s buffer.
        let status = unsafe { libc::ioctl(self.socket.as_raw_fd(), request as _, &mut message) };
        (status == 0).then_some(message)
    }

    /// The reply to an ethtool command, which is all zeros past the command if the driver has none.
    fn ethtool(&self, command: u32) -> [u8; 256] {
        let mut buffer = [0; 256];
        buffer[..4].copy_from_slice(&command.to_ne_bytes());
        self.ask(libc::SIOCETHTOOL, buffer.as_mut_ptr());
        buffer
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_is_described_and_a_missing_device_is_blank() {
        let loopback = Adapter::query("lo");
        assert_eq!((loopback.network, loopback.pci()), ("Loopback", None));
        assert!(loopback.mtu > 0);
        assert_eq!(Adapter::query("no such device").mtu, 0);
    }
}
