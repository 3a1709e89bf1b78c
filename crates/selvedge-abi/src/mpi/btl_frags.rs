//! Widens the fragments in which Open MPI's `ofi` btl sends and receives.
//!
//! They are compiled to hold 4 KiB, and those of its TCP transport hold 64. A message in between would take four
//! trips and not one, and `MPI_Send` would wait for a receive where it does not by default.

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::caller::Caller;
use super::opal::{Class, Component, replace, symbol};

/// What a fragment holds, as compiled and once widened.
pub(super) const NARROW: usize = 4 << 10;
/// That has room for 64 KiB and their headers. More would be quicker still, but nothing bounds what `ob1` holds of
/// messages that come unasked.
pub(super) const WIDE: usize = 65 << 10;
/// The btl's own header, which precedes that.
const HEADER: usize = 16;
/// Its list grows by this many, and not by 1,024.
const AT_A_TIME: c_int = 16;

static ARE_WIDE: AtomicBool = AtomicBool::new(false);

pub(super) fn are_wide() -> bool {
    ARE_WIDE.load(Relaxed)
}

/// `opal_free_list_init`: the list, the size, alignment and class of an item, the same two of a separate buffer,
/// the counts to start with, to stop at and to grow by, and five words on registration.
#[rustfmt::skip]
type ListInit = unsafe extern "C" fn(
    usize, usize, usize, *const Class, usize, usize, c_int, c_int, c_int, usize, c_int, usize, usize, usize,
) -> c_int;

static LIST_INIT: OnceLock<ListInit> = OnceLock::new();

/// Call as the btl opens an endpoint, which is before it makes that one's list. If it is linked so that the call
/// cannot be redirected, its fragments stay narrow.
pub(super) fn widen(btl: &Caller) -> Option<()> {
    let (component, theirs) = (Component::of_btl()?, symbol::<c_void>(c"opal_free_list_init")?);
    // SAFETY: in these versions the function has that type, and each receive is of one fragment. No other thread
    // is in MPI.
    unsafe {
        component.as_ref().is_known().then_some(())?;
        LIST_INIT.get_or_init(|| std::mem::transmute::<*mut c_void, ListInit>(theirs.as_ptr()));
        replace(&btl.path, c"opal_free_list_init", list_init as ListInit as _);
    }
    Some(())
}

#[rustfmt::skip]
unsafe extern "C" fn list_init(
    list: usize, mut size: usize, align: usize, class: *const Class, buffer: usize, buffer_align: usize,
    mut first: c_int, most: c_int, mut step: c_int, pool: usize, flags: c_int, cache: usize, init: usize, data: usize,
) -> c_int {
    // SAFETY: the arguments are Open MPI's own, and larger items do no harm.
    unsafe {
        if class.as_ref().is_some_and(|class| {
            CStr::from_ptr(class.name) == c"mca_btl_ofi_base_frag_t" && size == class.size + NARROW
        }) {
            (size, first, step) = (size + WIDE - NARROW, AT_A_TIME, AT_A_TIME);
            ARE_WIDE.store(true, Relaxed);
        }
        LIST_INIT.get().map_or(-1, |theirs| {
            theirs(list, size, align, class, buffer, buffer_align, first, most, step, pool, flags, cache, init, data)
        })
    }
}

/// What the buffer of one of the btl's receives holds, if the btl says `len`.
pub fn room(len: usize) -> usize {
    if len == HEADER + NARROW && are_wide() { HEADER + WIDE } else { len }
}
