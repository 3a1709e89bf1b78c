//! Which of the vendor's providers carries `selvedge` traffic between hosts.

use std::ffi::{CStr, CString};
use std::io;
use std::net::IpAddr;
use std::ptr::null_mut;

use selvedge_ffi::*;
use selvedge_process::{PerProcess, settings};

use crate::objects::check;
use crate::{Entries, Library};

/// Providers for hardware that Selvedge has no driver for, best first. `psm3` is not among them:
/// it offers itself on verbs devices and plain Ethernet.
const HARDWARE: [&CStr; 4] = [c"cxi", c"efa", c"opx", c"psm2"];

/// Every demand that the transport can meet.
const MODES: u64 = FI_CONTEXT | FI_CONTEXT2 | FI_ASYNC_IOV | FI_RX_CQ_DATA;
const REGISTRATION_MODES: i32 = FI_MR_LOCAL
    | FI_MR_RAW
    | FI_MR_VIRT_ADDR
    | FI_MR_ALLOCATED
    | FI_MR_PROV_KEY
    | FI_MR_MMU_NOTIFY
    | FI_MR_RMA_EVENT
    | FI_MR_ENDPOINT
    | FI_MR_HMEM;

/// What one endpoint would like of the provider. It does without whatever is refused.
#[derive(Clone, Default)]
pub struct Wishes {
    /// Chooses the adapter of a provider that does not speak IP.
    pub domain: Option<CString>,
    /// Chooses the adapter of one that does.
    pub source: Option<IpAddr>,
    pub gpu: bool,
    /// A wait descriptor, which can cost the provider a system call for each message.
    pub waits: bool,
}

/// A provider that has answered the transport's hints.
#[derive(Debug)]
pub struct Choice {
    pub library: &'static Library,
    pub provider: CString,
}

impl Choice {
    /// The one that `SELVEDGE_VENDOR_PROVIDER` names, or else the first that has hardware here.
    pub fn get() -> Option<&'static Self> {
        static CHOSEN: PerProcess<Option<Choice>> = PerProcess::new();
        let library = Library::get()?.ok()?;
        let choose = || {
            let Some(name) = settings::text("SELVEDGE_VENDOR_PROVIDER") else {
                let mut choices =
                    HARDWARE.into_iter().map(|name| Self { library, provider: name.into() });
                let found = choices.find(|choice| choice.entries(&Wishes::default()).is_ok());
                if let (None, Some(network)) = (&found, selvedge_discovery::vendor_network()) {
                    log::warn!(
                        "{} does not drive this host's {network} adapter; set SELVEDGE_VENDOR_LIBRARY to the vendor's libfabric.so.1",
                        library.path
                    );
                }
                return found;
            };
            let choice = Self { library, provider: CString::new(&*name).ok()? };
            let refusal = choice.entries(&Wishes::default()).err();
            refusal.iter().for_each(|error| {
                log::warn!("SELVEDGE_VENDOR_PROVIDER={name} offers no reliable messages and RMA in {}: {error}", library.path);
            });
            refusal.is_none().then_some(choice)
        };
        CHOSEN.get_or_init(choose).as_ref()
    }

    /// Whether `provider` is one of those for hardware that only a vendor drives.
    pub fn is_for_hardware(provider: &str) -> bool {
        HARDWARE.iter().any(|name| name.to_bytes() == provider.as_bytes())
    }

    /// Entries that name its adapters. `None` if it speaks IP, so that they are the host's interfaces.
    pub fn adapters(&self) -> Option<Entries> {
        self.entries(&Wishes::default()).ok().filter(|entries| !speaks_ip(entries))
    }

    /// Its entries, of which the first is the one to open.
    pub(crate) fn best_entries(&self, wishes: &Wishes) -> io::Result<Entries> {
        let anywhere = self.entries(&Wishes::default())?;
        let near = match speaks_ip(&anywhere) {
            true => Wishes { domain: None, ..*wishes },
            false => Wishes { source: None, ..wishes.clone() },
        };
        let far = Wishes { gpu: wishes.gpu, ..Wishes::default() };
        let mut tries = vec![near.clone()];
        tries.extend(
            wishes.gpu.then_some([Wishes { gpu: false, ..near }, far]).into_iter().flatten(),
        );
        Ok(tries.iter().find_map(|wishes| self.entries(wishes).ok()).unwrap_or(anywhere))
    }

    fn entries(&self, wishes: &Wishes) -> io::Result<Entries> {
        let node = wishes
            .source
            .map(|source| CString::new(source.to_canonical().to_string()))
            .transpose()?;
        // At a lesser level, a send that has completed may still be lost when its process ends.
        let op_flags = FI_TRANSMIT_COMPLETE;
        let mut tx = fi_tx_attr { msg_order: FI_ORDER_SAS, op_flags, ..Zeroed::ZERO };
        let mut rx = fi_rx_attr { msg_order: FI_ORDER_SAS, ..Zeroed::ZERO };
        // Zeros follow the structures that a newer library may take to be longer.
        let mut endpoint = [fi_ep_attr { r#type: FI_EP_RDM, ..Zeroed::ZERO }, Zeroed::ZERO];
        let domain = fi_domain_attr {
            name: wishes.domain.as_ref().map_or(null_mut(), |name| name.as_ptr().cast_mut()),
            threading: FI_THREAD_DOMAIN,
            data_progress: FI_PROGRESS_MANUAL,
            resource_mgmt: FI_RM_ENABLED,
            mr_mode: REGISTRATION_MODES,
            ..Zeroed::ZERO
        };
        let mut domain = [domain, Zeroed::ZERO];
        let mut fabric =
            fi_fabric_attr { prov_name: self.provider.as_ptr().cast_mut(), ..Zeroed::ZERO };
        let hints = fi_info {
            caps: FI_MSG | FI_RMA | if wishes.gpu { FI_HMEM } else { 0 },
            mode: MODES,
            tx_attr: &mut tx,
            rx_attr: &mut rx,
            ep_attr: endpoint.as_mut_ptr(),
            domain_attr: domain.as_mut_ptr(),
            fabric_attr: &mut fabric,
            ..Zeroed::ZERO
        };
        let flags = if node.is_some() { FI_SOURCE | FI_NUMERICHOST } else { 0 };
        // SAFETY: the hints and all that they point to outlive the call.
        let entries =
            unsafe { self.library.get_info(API_VERSION, node.as_deref(), None, flags, &hints) };
        entries.map_err(|code| check("fi_getinfo", -code.max(1)).unwrap_err())
    }
}

fn speaks_ip(entries: &Entries) -> bool {
    // SAFETY: the list is valid while it is held.
    let format = entries.iter().next().map(|entry| unsafe { (*entry).addr_format });
    matches!(format, Some(FI_SOCKADDR | FI_SOCKADDR_IN | FI_SOCKADDR_IN6 | FI_SOCKADDR_IP))
}
