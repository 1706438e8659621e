//! The BPF programs that are loaded now.

use crate::addr::{ProcessAddr, Span};
use crate::text::until_nul;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

const PROG_GET_NEXT_ID: u32 = 11;
const PROG_GET_FD_BY_ID: u32 = 13;
const OBJ_GET_INFO_BY_FD: u32 = 15;
/// The most functions that one program may have.
const FUNCTIONS: usize = 256;

/// The head of `bpf_prog_info`.
#[repr(C)]
#[derive(Default)]
struct Info {
    kind_and_id: u64,
    tag: [u8; 8],
    unused: [u64; 6],
    name: [u8; 16],
    device: [u64; 3],
    address_count: u32,
    length_count: u32,
    addresses: u64,
    lengths: u64,
}

/// Makes a call whose `bpf_attr` is two 32-bit numbers and a pointer.
///
/// # Safety
/// `attr[1]` is zero, or points to what `command` writes.
unsafe fn bpf(command: u32, attr: &mut [u64; 2]) -> Option<i32> {
    // SAFETY: the kernel reads and writes 16 bytes at `attr`; the caller answers for the rest.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attr.as_mut_ptr(), 16) };
    (result >= 0).then_some(result as i32)
}

/// The machine code of each program, under its name in kallsyms. Empty without CAP_SYS_ADMIN.
pub(crate) fn programs() -> Vec<(Span<ProcessAddr>, String)> {
    let (mut found, mut id) = (Vec::new(), 0);
    loop {
        let mut attr = [id, 0];
        // SAFETY: there is no pointer.
        if unsafe { bpf(PROG_GET_NEXT_ID, &mut attr) }.is_none() {
            return found;
        }
        id = attr[0] >> 32;
        found.extend(functions(id).into_iter().flatten());
    }
}

fn functions(id: u64) -> Option<Vec<(Span<ProcessAddr>, String)>> {
    // SAFETY: there is no pointer, and the descriptor that comes back is new.
    let program = unsafe { OwnedFd::from_raw_fd(bpf(PROG_GET_FD_BY_ID, &mut [id, 0])?) };
    let (mut addresses, mut lengths) = ([0u64; FUNCTIONS], [0u32; FUNCTIONS]);
    let mut info = Info {
        address_count: FUNCTIONS as u32,
        length_count: FUNCTIONS as u32,
        addresses: addresses.as_mut_ptr() as u64,
        lengths: lengths.as_mut_ptr() as u64,
        ..Default::default()
    };
    let mut attr = [program.as_raw_fd() as u64 | (size_of::<Info>() as u64) << 32, &raw mut info as u64];
    // SAFETY: `info` and both arrays are as long as the kernel is told.
    unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut attr)? };
    let name = format!("bpf_prog_{}_{}", hex::encode(info.tag), String::from_utf8_lossy(until_nul(&info.name)));
    // The first function is the program's own; only kallsyms has the names of the others.
    let main = Span::sized(ProcessAddr(addresses[0]), lengths[0].into());
    (addresses[0] != 0).then(|| vec![(main, name.trim_end_matches('_').to_owned())])
}
