//! Changes what Open MPI's `ofi` btl tells the layers above it.

use super::btl_frags::{self, NARROW, WIDE};
use super::opal::{Class, Component, symbol};

/// `opal_list_item_t`, in a build without `--enable-debug`.
#[repr(C)]
struct Item {
    object: [usize; 2],
    next: *mut Item,
    previous: *mut Item,
    is_free: i32,
}

/// `opal_list_t`.
#[repr(C)]
struct List {
    object: [usize; 2],
    sentinel: Item,
}

/// `mca_btl_base_selected_module_t`.
#[repr(C)]
struct Selected {
    item: Item,
    component: *mut Component,
    module: *mut Module,
}

/// The start of `mca_btl_base_module_t`.
#[repr(C)]
struct Module {
    component: *mut Component,
    /// The most in a message that goes unasked, in the first fragment of a longer one, and in its others.
    send_limits: [usize; 3],
    rdma_limits: [usize; 3],
    ranking: [u32; 3],
    flags: u32,
    atomic_flags: u32,
}

/// `MCA_BTL_FLAGS_ATOMIC_OPS` and `MCA_BTL_FLAGS_ATOMIC_FOPS`.
const ATOMICS: u32 = 0x1_8000;

/// Call once every btl has started, and before any message is sent or window made.
pub(super) fn adjust() -> Option<()> {
    let (class, ofi) = (symbol::<Class>(c"opal_list_item_t_class")?, Component::of_btl()?);
    let list = symbol::<List>(c"mca_btl_base_modules_initialized")?.as_ptr();
    // SAFETY: in these versions, and with items of that size, the layouts are those above. No other thread is in MPI.
    unsafe {
        (ofi.as_ref().is_known() && class.as_ref().size == size_of::<Item>()).then_some(())?;
        let end = &raw mut (*list).sentinel;
        let mut item = (*end).next;
        while item != end {
            let Selected { component, module, .. } = *item.cast();
            if component == ofi.as_ptr() {
                (*module).adjust();
            }
            item = (*item).next;
        }
    }
    Some(())
}

impl Module {
    fn adjust(&mut self) {
        if btl_frags::are_wide() && self.send_limits == [NARROW; 3] {
            self.send_limits = [WIDE; 3];
        }
        // Versions up to 4.1.4 put a window on any btl that has atomics, and there it hangs if it is dynamic.
        // `selvedge run` says when to take them away.
        if std::env::var_os("OMPI_SELVEDGE_BTL_ATOMICS").is_some_and(|flags| flags == "0") {
            (self.flags, self.atomic_flags) = (self.flags & !ATOMICS, 0);
        }
    }
}
