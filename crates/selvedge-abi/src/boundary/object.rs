//! Objects that C holds by pointer. The program has one reference, and each object that depends on
//! another has one to it, which is all that `fi_close` needs to answer `-FI_EBUSY`.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ops::Deref;
use std::sync::Arc;

use selvedge_ffi::*;
use selvedge_process::{Generation, reserve};

use super::unsupported::unsupported;
use super::{Code, INVALID, Result, given, put, require, status, text};

/// What an object is and does, apart from its C head.
pub trait Kind: Identity + Send + Sync + Sized + 'static {
    /// Whether a forked child may go on using it, because it holds nothing that is the parent's alone.
    const SERVES_CHILDREN: bool = false;

    /// Whether the caller is a callback from work that is using the object, so that it cannot be closed.
    fn is_calling_back(_this: &Object<Self>) -> bool {
        false
    }

    /// `fi_close` has been granted. Nothing else refers to the object, and it is about to be dropped.
    fn closing(_this: &Object<Self>) {}

    /// The last step before it is dropped. It is closed even if this fails.
    fn flush(_this: &Object<Self>) -> Result {
        Ok(())
    }

    /// # Safety
    /// `other` is a valid object, which need not be ours.
    unsafe fn bind(_this: &Object<Self>, _other: *mut fid, _flags: u64) -> Result {
        Err(Code(FI_ENOSYS))
    }

    /// # Safety
    /// `argument` is null or what `command` takes.
    unsafe fn control(_this: &Object<Self>, _command: i32, _argument: *mut c_void) -> Result {
        Err(Code(FI_ENOSYS))
    }

    /// # Safety
    /// `operations` is null or the table that `name` stands for.
    unsafe fn set_operations(
        _this: &Object<Self>,
        _name: &str,
        _operations: *mut c_void,
    ) -> Result {
        Err(Code(FI_ENOSYS))
    }
}

/// The C head of a kind, and the table by whose address its objects are known. See [`identity!`].
pub trait Identity {
    /// Starts with a `fid`.
    type Head;
    fn table() -> &'static fi_ops;
}

macro_rules! identity {
    ($kind:ty, $head:ty) => {
        impl $crate::boundary::object::Identity for $kind {
            type Head = $head;
            fn table() -> &'static selvedge_ffi::fi_ops {
                static TABLE: selvedge_ffi::fi_ops = $crate::boundary::object::table::<$kind>();
                &TABLE
            }
        }
    };
}

#[repr(C)]
pub struct Object<K: Kind> {
    head: UnsafeCell<K::Head>,
    state: K,
    generation: Generation,
}

/// A reference that keeps an object open.
pub type Held<K> = Arc<Object<K>>;

// SAFETY: the head holds static tables, and a context that only the program writes.
unsafe impl<K: Kind> Send for Object<K> {}
// SAFETY: as above.
unsafe impl<K: Kind> Sync for Object<K> {}

impl<K: Kind> Deref for Object<K> {
    type Target = K;

    #[inline(always)]
    fn deref(&self) -> &K {
        &self.state
    }
}

impl<K: Kind> Object<K> {
    /// Gives a new object to the program. `head` completes the C structure around its `fid`.
    ///
    /// # Safety
    /// `result` is null or valid. The reference that comes back lasts until the program closes it.
    pub unsafe fn publish<'a>(
        state: K,
        class: usize,
        context: *mut c_void,
        result: *mut *mut K::Head,
        head: impl FnOnce(fid) -> K::Head,
    ) -> Result<&'a Self> {
        require(!result.is_null(), FI_EINVAL)?;
        let head = UnsafeCell::new(head(fid { fclass: class, context, ops: K::table() }));
        let object = Arc::new(Self { head, state, generation: Generation::current() });
        require(!reserve::is_needed(), FI_ENOMEM)?;
        let object = Arc::into_raw(object);
        // SAFETY: the caller's promise, and the object starts with its head.
        unsafe { put(result, object.cast_mut().cast()).map(|()| &*object) }
    }

    /// The object through whose own function table a call came.
    ///
    /// # Safety
    /// `head` is an open object of this kind.
    #[inline(always)]
    pub unsafe fn own<'a, H>(head: *const H) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*head.cast() }
    }

    /// An object that was passed as an argument, if it is of this kind and of this process.
    ///
    /// # Safety
    /// `head` is null or an open object of any kind.
    pub unsafe fn checked<'a, H>(head: *const H) -> Result<&'a Self> {
        // SAFETY: every object starts with a `fid`, and only ours of this kind have this table.
        let object = unsafe {
            require(std::ptr::eq(given(head.cast::<fid>())?.ops, K::table()), FI_EINVAL)?;
            Self::own(head)
        };
        require(K::SERVES_CHILDREN || object.generation.is_current(), FI_EOPBADSTATE)?;
        Ok(object)
    }

    pub fn hold(&self) -> Held<K> {
        // SAFETY: objects are made only by `publish`, in an `Arc`.
        unsafe {
            Arc::increment_strong_count(self);
            Arc::from_raw(self)
        }
    }

    pub fn fid(&self) -> *mut fid {
        self.head.get().cast()
    }

    pub fn context(&self) -> *mut c_void {
        // SAFETY: the head starts with a `fid`.
        unsafe { (*self.fid()).context }
    }
}

pub const fn table<K: Kind>() -> fi_ops {
    fi_ops {
        size: size_of::<fi_ops>(),
        close: close::<K>,
        bind: bind::<K>,
        control: control::<K>,
        ops_open: unsupported(),
        tostr: unsupported(),
        ops_set: set_operations::<K>,
    }
}

/// The table of an object whose closing reported a loss.
static CLOSED: fi_ops = fi_ops {
    size: size_of::<fi_ops>(),
    close: close_again,
    bind: unsupported(),
    control: unsupported(),
    ops_open: unsupported(),
    tostr: unsupported(),
    ops_set: unsupported(),
};

extern "C" fn close_again(_head: *mut fid) -> i32 {
    0
}

unsafe extern "C" fn close<K: Kind>(head: *mut fid) -> i32 {
    // SAFETY: the program gives up its reference, unless it is told that the object is busy.
    status(|| unsafe {
        let object = std::mem::ManuallyDrop::new(Arc::from_raw(head.cast::<Object<K>>()));
        // A forked child has a copy of something that is still its parent's, and leaves it be.
        if object.generation.is_current() {
            require(Arc::strong_count(&object) == 1 && !K::is_calling_back(&object), FI_EBUSY)?;
            K::closing(&object);
            let flushed = K::flush(&object);
            if flushed.is_err() {
                // A program may well try again after an error, so the head stays behind to answer it.
                (*head).ops = &CLOSED;
                std::mem::forget(Arc::downgrade(&object));
            }
            drop(std::mem::ManuallyDrop::into_inner(object));
            return flushed;
        } else if K::SERVES_CHILDREN {
            // The parent's objects hold references that are never given up, so it stays allocated.
            K::closing(&object);
        }
        Ok(())
    })
}

unsafe extern "C" fn bind<K: Kind>(head: *mut fid, other: *mut fid, flags: u64) -> i32 {
    // SAFETY: the contract of the call.
    status(|| unsafe {
        given(other)?;
        K::bind(Object::checked(head)?, other, flags)
    })
}

unsafe extern "C" fn control<K: Kind>(head: *mut fid, command: i32, argument: *mut c_void) -> i32 {
    // SAFETY: the contract of the call.
    status(|| unsafe { K::control(Object::checked(head)?, command, argument) })
}

unsafe extern "C" fn set_operations<K: Kind>(
    head: *mut fid,
    name: *const std::ffi::c_char,
    _flags: u64,
    operations: *mut c_void,
    _context: *mut c_void,
) -> i32 {
    // SAFETY: the contract of the call.
    status(|| unsafe {
        K::set_operations(Object::checked(head)?, &text(name).ok_or(INVALID)?, operations)
    })
}
