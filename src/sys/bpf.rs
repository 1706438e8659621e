//! Lists the BPF programs that are loaded.

use crate::base::addr::{ProcessAddr, Span};
use crate::base::text::until_nul;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

// These commands and the structs below are from the kernel's `linux/bpf.h`.
const BPF_PROG_GET_NEXT_ID: u32 = 11;
const BPF_PROG_GET_FD_BY_ID: u32 = 13;
const BPF_OBJ_GET_INFO_BY_FD: u32 = 15;
/// The most functions that one program may have.
const MAX_FUNCTIONS: usize = 256;

/// `bpf_attr`, as the commands that take an ID see it.
#[repr(C)]
#[derive(Default)]
struct IdAttr {
    id: u32,
    next_id: u32,
    unused: u64,
}

/// `bpf_attr`, as `BPF_OBJ_GET_INFO_BY_FD` sees it.
#[repr(C)]
struct InfoAttr {
    fd: i32,
    info_len: u32,
    info: u64,
}

/// The start of `bpf_prog_info`.
#[repr(C)]
#[derive(Default)]
struct ProgramInfo {
    kind_and_id: u64,
    tag: [u8; 8],
    unused: [u64; 6],
    name: [u8; 16],
    device: [u64; 3],
    address_count: u32,
    length_count: u32,
    /// Where the kernel is to write the address of each function's machine code.
    addresses: u64,
    /// Where it is to write the length of each.
    lengths: u64,
}

/// Makes the system call. `None` if it fails.
///
/// # Safety
/// `attr` must have the layout that `command` takes, and any pointer in it must be valid for what `command` writes.
unsafe fn bpf<T>(command: u32, attr: &mut T) -> Option<i32> {
    // SAFETY: the kernel reads and writes no more of `attr` than its size; the caller answers for the rest.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attr, size_of::<T>()) };
    (result >= 0).then_some(result as i32)
}

/// The machine code of each program, under its name in kallsyms. The list is empty without CAP_SYS_ADMIN.
pub(crate) fn programs() -> Vec<(Span<ProcessAddr>, String)> {
    let mut programs = Vec::new();
    let mut previous = 0;
    while let Some(id) = id_after(previous) {
        programs.extend(main_function(id));
        previous = id;
    }
    programs
}

fn id_after(id: u32) -> Option<u32> {
    let mut attr = IdAttr {
        id,
        ..IdAttr::default()
    };
    // SAFETY: this is the command's layout, and there is no pointer.
    unsafe { bpf(BPF_PROG_GET_NEXT_ID, &mut attr)? };
    Some(attr.next_id)
}

fn open_program(id: u32) -> Option<OwnedFd> {
    let mut attr = IdAttr {
        id,
        ..IdAttr::default()
    };
    // SAFETY: this is the command's layout, and there is no pointer.
    let fd = unsafe { bpf(BPF_PROG_GET_FD_BY_ID, &mut attr)? };
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
    Some(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// The code and the name of a program's first function. Only kallsyms has the names of the others.
fn main_function(id: u32) -> Option<(Span<ProcessAddr>, String)> {
    let program = open_program(id)?;
    let mut addresses = [0u64; MAX_FUNCTIONS];
    let mut lengths = [0u32; MAX_FUNCTIONS];
    let mut info = ProgramInfo {
        address_count: MAX_FUNCTIONS as u32,
        length_count: MAX_FUNCTIONS as u32,
        addresses: addresses.as_mut_ptr() as u64,
        lengths: lengths.as_mut_ptr() as u64,
        ..ProgramInfo::default()
    };
    let mut attr = InfoAttr {
        fd: program.as_raw_fd(),
        info_len: size_of::<ProgramInfo>() as u32,
        info: &raw mut info as u64,
    };
    // SAFETY: this is the command's layout, and `info` and both arrays are as long as the kernel is told.
    unsafe { bpf(BPF_OBJ_GET_INFO_BY_FD, &mut attr)? };
    // The program has no machine code, or the kernel hides its addresses from us.
    if addresses[0] == 0 {
        return None;
    }
    let code = Span::sized(ProcessAddr(addresses[0]), lengths[0].into());
    let own_name = String::from_utf8_lossy(until_nul(&info.name));
    let name = format!("bpf_prog_{}_{own_name}", hex::encode(info.tag));
    Some((code, name.trim_end_matches('_').to_owned()))
}
