//! Objects that C holds by pointer. The program has one reference, and each object that depends on
//! another has one to it, which is all that `fi_close` needs to answer `-FI_EBUSY`.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use selvedge_ffi::*;
use selvedge_process::{Generation, reserve};

use super::argument::Pointer;
use super::code::{Code, INVALID, Result, only, require};
use super::command::Command;
use super::pointer::{Context, Holds, Out, Raw};
use super::slot::{slot, unsupported};

/// What an object is and does, apart from its C head.
pub trait Kind: Identity + Send + Sync + Sized + 'static {
    /// Whether a forked child may go on using it, because it holds nothing that is the parent's alone.
    const SERVES_CHILDREN: bool = false;

    /// Whether the caller is a callback from work that is using the object, so that it cannot be closed.
    fn is_calling_back(_this: &Object<Self>) -> bool {
        false
    }

    /// Whether `fi_close` leaves one that is in use open without saying so.
    fn overlooks_use() -> bool {
        false
    }

    /// `fi_close` has been granted. Nothing else refers to the object, and it is about to be dropped.
    fn closing(_this: &Object<Self>) {}

    /// The last step before it is dropped. It is closed even if this fails.
    fn flush(_this: &Object<Self>) -> Result {
        Ok(())
    }

    fn bind(_this: &Object<Self>, _other: Fid, _flags: u64) -> Result {
        Err(Code(FI_ENOSYS))
    }

    fn control(_this: &Object<Self>, _command: Command) -> Result {
        Err(Code(FI_ENOSYS))
    }

    /// `operations` is null or the table that `name` stands for.
    fn set_operations(_this: &Object<Self>, _name: &str, _operations: Raw) -> Result {
        Err(Code(FI_ENOSYS))
    }
}

/// The C head of a kind, and the table by whose address its objects are known. See [`identity!`].
///
/// # Safety
/// The head starts with a `fid`, and no other kind has the table.
pub unsafe trait Identity {
    type Head: Copy;
    fn table() -> &'static fi_ops;
}

macro_rules! identity {
    ($kind:ty, $head:ty) => {
        const _: fn($head) -> selvedge_ffi::fid = |head| head.fid;
        // SAFETY: libfabric puts each `fid` first, and the table is a static of its own.
        unsafe impl $crate::boundary::Identity for $kind {
            type Head = $head;
            fn table() -> &'static selvedge_ffi::fi_ops {
                static TABLE: selvedge_ffi::fi_ops = $crate::boundary::operations::<$kind>();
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

/// Null or the place for a new object's pointer, and the program's context for that object.
pub struct New<'a, Head>(pub Out<'a, *mut Head>, pub Context<'a>);

argument!(['a, Head] New<'a, Head> = |place: *mut *mut Head, context: *mut c_void| {
    Self(Out(Raw(place, PhantomData)), Raw(context, PhantomData))
});

// Newer calls have flags between the two, and none of those applies here.
argument!(['a, Head] New<'a, Head> = |place: *mut *mut Head, flags: u64, context: *mut c_void| {
    only(flags, 0).map(|()| Self(Out(Raw(place, PhantomData)), Raw(context, PhantomData)))?
});

impl<'a, Head> New<'a, Head> {
    /// Gives an object to the program. `head` completes the C structure around its `fid`.
    pub fn publish<K: Kind>(
        self,
        state: K,
        class: usize,
        head: impl FnOnce(fid) -> K::Head,
    ) -> Result {
        self.publish_at(state, class, |fid, _| head(fid)).map(drop)
    }

    /// The same, for a head that holds the object's own address or a caller that needs the object.
    pub fn publish_at<K: Kind>(
        self,
        state: K,
        class: usize,
        head: impl FnOnce(fid, *mut c_void) -> K::Head,
    ) -> Result<&'a Object<K>> {
        self.0.check()?;
        let fid = fid { fclass: class, context: self.1.as_ptr(), ops: K::table() };
        let object = Arc::new_cyclic(|itself| {
            let head = head(fid, itself.as_ptr() as _).into();
            Object { head, state, generation: Generation::current() }
        });
        require(!reserve::is_needed(), FI_ENOMEM)?;
        let object = Arc::into_raw(object);
        // SAFETY: it lasts until the program closes it, which is after this call.
        self.0.put(object.cast_mut().cast()).map(|()| unsafe { &*object })
    }
}

impl<K: Kind> Object<K> {
    pub fn hold(&self) -> Held<K> {
        // SAFETY: objects are made only by `publish`, in an `Arc`.
        unsafe {
            Arc::increment_strong_count(self);
            Arc::from_raw(self)
        }
    }

    /// The program's pointer, as a number that stands for the object.
    pub fn address(&self) -> usize {
        self.head.get() as usize
    }

    pub fn context(&self) -> usize {
        self.fid().read().map_or(0, |head| head.context as usize)
    }

    /// The head as it is now.
    pub fn head(&self) -> K::Head {
        // SAFETY: it is not written during a call on the object.
        unsafe { *self.head.get() }
    }

    pub fn fid(&self) -> Fid<'_> {
        Fid(self.head.get().cast(), PhantomData)
    }
}

/// The open object through whose own function table a call came, so that it needs no check.
pub struct Own<'a, K: Kind>(pub &'a Object<K>);

argument!(['a, K: Kind, P: Pointer<To = K::Head>] Own<'a, K> = |head: P| {
    let object = head.cast::<Object<K>>();
    // SAFETY: the type's rule. Untold, the compiler takes null for a failure and tests for it.
    unsafe {
        std::hint::assert_unchecked(!object.is_null());
        Own(&*object)
    }
});

/// Null, or an open object of any kind, which need not be ours.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Fid<'a>(*mut fid, PhantomData<&'a ()>);

argument!(['a, P: Pointer] Fid<'a> = |head: P| Fid(head.cast(), PhantomData));

impl Holds<Fid<'_>> for *mut fid {}

// As a `Fid`, and it is refused unless it is of this kind and of this process.
argument!(['a, K: Kind, P: Pointer] &'a Object<K> = |head: P| Fid(head.cast(), PhantomData).get()?);

impl<'a> Fid<'a> {
    pub const NULL: Self = Self(std::ptr::null_mut(), PhantomData);

    pub fn as_ptr(self) -> *mut fid {
        self.0
    }

    pub fn read(self) -> Result<fid> {
        // SAFETY: the type's rule, and every object starts with a `fid`.
        unsafe { self.0.as_ref() }.copied().ok_or(INVALID)
    }

    /// The object, if it is of this kind and of this process.
    pub fn get<K: Kind>(self) -> Result<&'a Object<K>> {
        require(std::ptr::eq(self.read()?.ops, K::table()), FI_EINVAL)?;
        // SAFETY: the type's rule, and only objects of this kind have this table.
        let object = unsafe { &*self.0.cast::<Object<K>>() };
        require(K::SERVES_CHILDREN || object.generation.is_current(), FI_EOPBADSTATE)?;
        Ok(object)
    }

    pub fn hold<K: Kind>(self) -> Result<Held<K>> {
        self.get().map(Object::hold)
    }
}

pub const NO_OPERATIONS: fi_ops = table!(fi_ops {
    close: unsupported,
    bind: unsupported,
    control: unsupported,
    ops_open: unsupported,
    tostr: unsupported,
    ops_set: unsupported,
});

pub const fn operations<K: Kind>() -> fi_ops {
    fi_ops {
        close: slot(close::<K>),
        bind: slot(bind::<K>),
        control: slot(K::control),
        ops_set: slot(
            |this: &Object<K>, name: Option<String>, _flags: u64, table: Raw, _: Context| {
                K::set_operations(this, &name.ok_or(INVALID)?, table)
            },
        ),
        ..NO_OPERATIONS
    }
}

fn close<K: Kind>(head: Raw<fid>) -> Result {
    /// The table of an object whose closing reported a loss.
    static CLOSED: fi_ops = fi_ops { close: slot(|_: Raw<fid>| Ok(())), ..NO_OPERATIONS };

    // SAFETY: the program gives up its reference, unless it is told that the object is busy.
    let object = ManuallyDrop::new(unsafe { Arc::from_raw(head.as_ptr().cast::<Object<K>>()) });
    // A forked child has a copy of something that is still its parent's, and leaves it be. The
    // parent's objects hold references that are never given up, so it stays allocated.
    if !object.generation.is_current() {
        if K::SERVES_CHILDREN {
            K::closing(&object);
        }
        return Ok(());
    }
    if Arc::strong_count(&object) > 1 || K::is_calling_back(&object) {
        return require(K::overlooks_use(), FI_EBUSY);
    }
    K::closing(&object);
    let flushed = K::flush(&object);
    if flushed.is_err() {
        // A program may well try again after an error, so the head stays behind to answer it.
        // SAFETY: nothing else refers to the object.
        unsafe { (*head.as_ptr()).ops = &CLOSED };
        std::mem::forget(Arc::downgrade(&object));
    }
    drop(ManuallyDrop::into_inner(object));
    flushed
}

fn bind<K: Kind>(this: &Object<K>, other: Fid, flags: u64) -> Result {
    other.read().and_then(|_| K::bind(this, other, flags))
}
