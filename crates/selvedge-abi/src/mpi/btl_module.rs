//! Keeps the windows of Open MPI up to 4.1.4 off its `ofi` btl, while long messages use that btl's RMA.
//!
//! Those versions put a window on any btl that has atomics, and there it hangs if it is dynamic. `selvedge run`
//! says when to take the btl's away.

use super::open_mpi::{Component, symbol};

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

/// The start of version 4's `mca_btl_base_module_t`.
#[repr(C)]
struct Module {
    component: *mut Component,
    limits: [usize; 6],
    ranking: [u32; 3],
    flags: u32,
    atomic_flags: u32,
}

/// `MCA_BTL_FLAGS_ATOMIC_OPS` and `MCA_BTL_FLAGS_ATOMIC_FOPS`.
const ATOMICS: u32 = 0x1_8000;

/// The start of `opal_class_t`.
#[repr(C)]
struct Class {
    pointers: [usize; 4],
    numbers: [i32; 2],
    arrays: [usize; 2],
    size: usize,
}

/// Call once every btl has started, and before any window is made.
pub(super) fn drop_atomics() -> Option<()> {
    std::env::var_os("OMPI_SELVEDGE_BTL_ATOMICS").filter(|flags| flags == "0")?;
    let (class, ofi) = (symbol::<Class>(c"opal_list_item_t_class")?, Component::of_btl()?);
    let list = symbol::<List>(c"mca_btl_base_modules_initialized")?.as_ptr();
    // SAFETY: in that version, and with items of that size, the layouts are those above, and no other thread is in MPI.
    unsafe {
        (ofi.as_ref().version[0] == 4 && class.as_ref().size == size_of::<Item>()).then_some(())?;
        let end = &raw mut (*list).sentinel;
        let mut item = (*end).next;
        while item != end {
            let Selected { component, module, .. } = *item.cast();
            if component == ofi.as_ptr() {
                (*module).flags &= !ATOMICS;
                (*module).atomic_flags = 0;
            }
            item = (*item).next;
        }
    }
    Some(())
}
