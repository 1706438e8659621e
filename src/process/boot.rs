//! The running kernel's boot.

use super::procfs::Proc;
use crate::addr::ProcessAddr;
use crate::id::{Boot, BuildId};
use crate::symbols::kallsyms;
use std::io::{BufRead, BufReader};

pub(crate) fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The running kernel's boot ID, fit for a file name.
pub(crate) fn id(proc: &Proc) -> String {
    let id = proc.read("sys/kernel/random/boot_id").unwrap_or_default();
    let id: String = id.into_iter().filter(u8::is_ascii_hexdigit).map(char::from).collect();
    // gVisor has none.
    if id.is_empty() { format!("{:032x}", crate::sys::clock::booted() / (10 * crate::sys::clock::SECOND)) } else { id }
}

pub(crate) fn kernel_build_id() -> Option<BuildId> {
    crate::elf::build_id_in_notes(&std::fs::read("/sys/kernel/notes").ok()?)
}

pub(crate) fn current(proc: &Proc) -> Boot {
    // Both are near the top, and reading all of the list takes a tenth of a second.
    let head = proc.file("kallsyms").into_iter().flat_map(|file| BufReader::with_capacity(2048, file).split(b'\n'));
    let (mut text, mut stext) = (None, None);
    for line in head.map_while(Result::ok).take(4096) {
        let Some(symbol) = kallsyms::parse_line(&line) else { continue };
        match symbol.name {
            b"_text" => text = Some(ProcessAddr(symbol.addr.0)),
            b"_stext" => stext = Some(ProcessAddr(symbol.addr.0)),
            _ if stext.is_some_and(|stext| stext.0 == 0 || stext.0 < symbol.addr.0) => break,
            _ => {}
        }
    }
    Boot {
        id: id(proc),
        booted: crate::sys::clock::booted(),
        os_release: rustix::system::uname().release().to_string_lossy().into_owned(),
        kernel_build_id: kernel_build_id(),
        kernel_text: text.filter(|text| text.0 != 0),
        kernel_stext: stext.filter(|stext| stext.0 != 0),
    }
}
