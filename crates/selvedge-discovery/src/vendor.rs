//! Adapters that only their vendor's libfabric can drive.

use std::fs;

/// Kernel drivers, and the networks that they mean.
const DRIVERS: [(&str, &str); 3] = [("cxi", "Slingshot"), ("efa", "EFA"), ("hfi1", "Omni-Path")];

/// The name of such a network, if this host has an adapter for one.
pub fn vendor_network() -> Option<&'static str> {
    let devices = ["/sys/class/cxi", "/sys/class/infiniband"].into_iter().flat_map(fs::read_dir);
    devices.flatten().flatten().find_map(|device| {
        let driver = fs::read_link(device.path().join("device/driver")).ok()?;
        let driver = driver.file_name()?.to_str()?;
        DRIVERS.iter().find(|(name, _)| driver.starts_with(name)).map(|(_, network)| *network)
    })
}
