//! Addresses and variables, by way of the calls that read them. Nothing here contacts a peer.

use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};

use selvedge_abi::entry::{
    fi_dupinfo, fi_fabric, fi_freeinfo, fi_freeparams, fi_getinfo, fi_getparams,
};
use selvedge_ffi::*;

/// The newest layout.
const ABI: u32 = 9;

unsafe extern "C" {
    fn strdup(text: *const std::ffi::c_char) -> *mut std::ffi::c_char;
}

fn text(bytes: &[u8]) -> CString {
    CString::new(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).unwrap()
}

/// Runs `work` on a domain of the first entry that the query gives, if it gives any.
fn with_domain(
    provider: &CStr,
    (node, service, format): (Option<&CStr>, Option<&CStr>, u32),
    work: impl FnOnce(*mut fi_info, *mut fid_domain),
) {
    let [node, service] = [node, service].map(|text| text.map_or(null(), CStr::as_ptr));
    let (mut info, mut fabric, mut domain) = (null_mut(), null_mut(), null_mut());
    // SAFETY: the calls of fi_getinfo(3), fi_fabric(3) and fi_domain(3), as a C program makes them.
    unsafe {
        let hints = fi_dupinfo::<ABI>(null());
        ((*(*hints).fabric_attr).prov_name, (*hints).addr_format) =
            (strdup(provider.as_ptr()), format);
        if fi_getinfo::<ABI>(
            API_VERSION,
            node,
            service,
            FI_SOURCE | FI_NUMERICHOST,
            hints,
            &mut info,
        ) == 0
        {
            assert_eq!(fi_fabric::<ABI>((*info).fabric_attr, &mut fabric, null_mut()), 0);
            assert_eq!(((*(*fabric).ops).domain)(fabric, info, &mut domain, null_mut()), 0);
            work(info, domain);
            close(domain);
            close(fabric);
        }
        fi_freeinfo::<ABI>(info);
        fi_freeinfo::<ABI>(hints);
    }
}

/// # Safety
/// `object` is open.
unsafe fn close<T>(object: *mut T) {
    let head = object.cast::<fid>();
    // SAFETY: every object starts with a `fid`.
    assert_eq!(unsafe { ((*(*head).ops).close)(head) }, 0);
}

pub fn addresses(input: &[u8]) {
    let Some((&choice, input)) = input.split_first() else { return };
    let (provider, node, format) = [
        (c"shm", None, FI_ADDR_STR),
        (c"tcp", Some(c"127.0.0.1"), FI_SOCKADDR_IN),
        (c"tcp", Some(c"::1"), FI_SOCKADDR_IN6),
        (c"tcp", Some(c"127.0.0.1"), FI_ADDR_STR),
    ][usize::from(choice % 4)];
    if choice & 4 != 0 {
        let (node, service) = (text(input), input.rsplit(|&byte| byte == 0).next().map(text));
        return with_domain(provider, (Some(&node), service.as_deref(), format), |_, _| ());
    }
    // A caller's address is always whole, so the input is padded to the longest.
    let address = [input, &[0; 128]].concat();
    // SAFETY: the calls of fi_av(3), with buffers as long as they are said to be.
    with_domain(provider, (node, None, format), |_, domain| unsafe {
        let (mut attributes, mut vector) = (fi_av_attr::ZERO, null_mut());
        assert_eq!(((*(*domain).ops).av_open)(domain, &mut attributes, &mut vector, null_mut()), 0);
        let (calls, mut shown, mut found) = (&*(*vector).ops, [0; 64], [0_u8; 512]);
        (calls.straddr)(vector, address.as_ptr().cast(), shown.as_mut_ptr(), &mut shown.len());
        let (mut first, mut second) = (0, 0);
        if (calls.insert)(vector, address.as_ptr().cast(), 1, &mut first, 0, null_mut()) == 1 {
            assert_eq!(
                (calls.lookup)(vector, first, found.as_mut_ptr().cast(), &mut found.len()),
                0
            );
            assert_eq!(
                (calls.insert)(vector, found.as_ptr().cast(), 1, &mut second, 0, null_mut()),
                1
            );
            assert_eq!(first, second, "an address changed on its way through the vector");
        }
        close(vector);
    });
}

/// Every variable but the two that name files, which are opened rather than parsed.
fn variable_names() -> Vec<String> {
    let (mut list, mut count) = (null_mut(), 0);
    // SAFETY: the calls of fi_getparams(3).
    unsafe {
        assert_eq!(fi_getparams(&mut list, &mut count), 0);
        let name = |index| CStr::from_ptr((*list.add(index)).name).to_string_lossy().into_owned();
        let names = (0..count as usize).map(name);
        let names =
            names.filter(|name| !name.ends_with("_DIR") && !name.ends_with("_LIBRARY")).collect();
        fi_freeparams(list);
        names
    }
}

pub fn variables(input: &[u8]) {
    use std::os::unix::ffi::OsStrExt;
    let names = variable_names();
    let settings = input.split(|&byte| byte == 0).filter_map(<[u8]>::split_first).take(3);
    let settings: Vec<_> =
        settings.map(|(&which, value)| (&names[usize::from(which) % names.len()], value)).collect();
    // SAFETY: the environment is read only by this thread, and the calls are those of fi_endpoint(3).
    unsafe {
        settings
            .iter()
            .for_each(|(name, value)| std::env::set_var(name, std::ffi::OsStr::from_bytes(value)));
        with_domain(c"selvedge", (None, None, FI_FORMAT_UNSPEC), |info, domain| {
            let mut endpoint = null_mut();
            if ((*(*domain).ops).endpoint)(domain, info, &mut endpoint, null_mut()) == 0 {
                close(endpoint);
            }
        });
        settings.iter().for_each(|(name, _)| std::env::remove_var(name));
    }
}
