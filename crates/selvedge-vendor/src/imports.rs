//! Points a loaded library's references to its own `fi_*` functions back at itself.
//!
//! The loader gives them to the first libfabric in the process, which is Selvedge. `RTLD_DEEPBIND`
//! and `dlmopen` would avoid that, but would also cut the library off from a program's own `malloc`.

use std::ffi::{CStr, c_char, c_void};
use std::io;

use goblin::elf64::dynamic::{
    DT_JMPREL, DT_NULL, DT_PLTRELSZ, DT_RELA, DT_RELASZ, DT_STRTAB, DT_SYMTAB, Dyn,
};
use goblin::elf64::reloc::{self, Rela};
use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};
use rustix::mm::{MprotectFlags, mprotect};

/// The relocations that store a symbol's address: absolute, in the global table, and in a jump slot.
#[cfg(target_arch = "x86_64")]
const ADDRESS_RELOCATIONS: [u32; 3] =
    [reloc::R_X86_64_64, reloc::R_X86_64_GLOB_DAT, reloc::R_X86_64_JUMP_SLOT];
#[cfg(target_arch = "aarch64")]
const ADDRESS_RELOCATIONS: [u32; 3] =
    [reloc::R_AARCH64_ABS64, reloc::R_AARCH64_GLOB_DAT, reloc::R_AARCH64_JUMP_SLOT];

/// The public start of the loader's `struct link_map`.
#[repr(C)]
struct LinkMap {
    base: usize,
    name: *const c_char,
    dynamic: *const Dyn,
}

/// Rebinds the library's own `fi_*` symbols, and gives each import in `replaced` a new address.
///
/// # Safety
/// `handle` is from `dlopen`, and no other thread is calling what is rebound.
pub unsafe fn rebind(handle: *mut c_void, replaced: &[(&CStr, usize)]) -> io::Result<()> {
    let mut map: *const LinkMap = std::ptr::null();
    // SAFETY: the loader has checked and mapped every table that is read here.
    unsafe {
        if libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast()) != 0 {
            return Err(io::Error::other("the loader does not know it"));
        }
        let LinkMap { base, dynamic, .. } = *map;
        let entries =
            (0..).map(|index| dynamic.add(index).read()).take_while(|entry| entry.d_tag != DT_NULL);
        let value = |wanted| {
            entries
                .clone()
                .find(|entry| entry.d_tag == wanted)
                .map_or(0, |entry| entry.d_val as usize)
        };
        // Some loaders have added the base to these already.
        let table = |tag| if value(tag) < base { base + value(tag) } else { value(tag) };
        let (symbols, strings) =
            (table(DT_SYMTAB) as *const Elf64_Sym, table(DT_STRTAB) as *const c_char);
        let segments = segments(base);
        for (start, size) in [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)] {
            for index in 0..value(size) / size_of::<Rela>() {
                let relocation = &*(table(start) as *const Rela).add(index);
                if !ADDRESS_RELOCATIONS.contains(&reloc::r_type(relocation.r_info)) {
                    continue;
                }
                let symbol = &*symbols.add(reloc::r_sym(relocation.r_info) as usize);
                let name = CStr::from_ptr(strings.add(symbol.st_name as usize));
                let is_own = symbol.st_shndx != 0 && name.to_bytes().starts_with(b"fi_");
                let own = is_own.then(|| base + symbol.st_value as usize);
                let other = replaced
                    .iter()
                    .find(|(import, _)| *import == name)
                    .map(|(_, address)| *address);
                if let Some(address) = own.or(other) {
                    let is_sealed = is_sealed(&segments, relocation.r_offset as usize);
                    store(
                        base + relocation.r_offset as usize,
                        address.wrapping_add_signed(relocation.r_addend as isize),
                        is_sealed,
                    )?;
                }
            }
        }
    }
    Ok(())
}

/// The program headers of the object loaded at `base`.
fn segments(base: usize) -> Vec<Elf64_Phdr> {
    unsafe extern "C" fn visit(object: *mut dl_phdr_info, _: usize, search: *mut c_void) -> i32 {
        // SAFETY: the loader describes a loaded object, and `search` is the pair below.
        unsafe {
            let (object, (base, found)) =
                (&*object, &mut *search.cast::<(usize, Vec<Elf64_Phdr>)>());
            if object.dlpi_addr as usize == *base {
                found
                    .extend(std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()));
            }
        }
        0
    }
    let mut search = (base, Vec::<Elf64_Phdr>::new());
    // SAFETY: `search` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.1
}

fn page_of(address: usize) -> usize {
    address & !(rustix::param::page_size() - 1)
}

/// Whether the loader made this place read-only after relocating it. It spares a last partial page.
fn is_sealed(segments: &[Elf64_Phdr], offset: usize) -> bool {
    let mut sealed = segments.iter().filter(|segment| segment.p_type == libc::PT_GNU_RELRO);
    sealed.any(|part| {
        (page_of(part.p_vaddr as usize)..page_of((part.p_vaddr + part.p_memsz) as usize))
            .contains(&offset)
    })
}

/// # Safety
/// `place` holds a relocated address that no other thread is using.
unsafe fn store(place: usize, address: usize, is_sealed: bool) -> io::Result<()> {
    // SAFETY: the page holds only data of the library's.
    let protect = |access| is_sealed.then(|| unsafe { mprotect(page_of(place) as _, 1, access) });
    protect(MprotectFlags::READ | MprotectFlags::WRITE).transpose()?;
    // SAFETY: the caller's promise, and the page is writable.
    unsafe { (place as *mut usize).write(address) };
    protect(MprotectFlags::READ).transpose()?;
    Ok(())
}
