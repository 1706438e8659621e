//! The running kernel's boot.

use super::procfs::Proc;
use crate::base::addr::ProcessAddr;
use crate::base::id::{Boot, BuildId};
use crate::symbols::elf::build_id_in_notes;
use crate::symbols::kallsyms;
use crate::sys::clock::{self, SECOND};
use rustix::system::uname;
use std::fs;
use std::io::{BufRead, BufReader};

pub(crate) fn hostname() -> String {
    uname().nodename().to_string_lossy().into_owned()
}

/// The running kernel's boot ID, fit for a file name.
pub(crate) fn id(proc: &Proc) -> String {
    let text = proc.read("sys/kernel/random/boot_id").unwrap_or_default();
    let id: String = text
        .into_iter()
        .filter(u8::is_ascii_hexdigit)
        .map(char::from)
        .collect();
    if id.is_empty() {
        // gVisor has no boot ID, so the rough time of the boot stands in for one.
        return format!("{:032x}", clock::booted() / (10 * SECOND));
    }
    id
}

pub(crate) fn kernel_build_id() -> Option<BuildId> {
    build_id_in_notes(&fs::read("/sys/kernel/notes").ok()?)
}

pub(crate) fn current(proc: &Proc) -> Boot {
    let start = KernelStart::read(proc);
    // An address that is hidden from us reads as zero.
    Boot {
        id: id(proc),
        booted: clock::booted(),
        os_release: uname().release().to_string_lossy().into_owned(),
        kernel_build_id: kernel_build_id(),
        kernel_text: start.text.filter(|text| text.0 != 0),
        kernel_stext: start.stext.filter(|stext| stext.0 != 0),
    }
}

/// The addresses of the two symbols that mark the start of the kernel's code.
#[derive(Default)]
struct KernelStart {
    text: Option<ProcessAddr>,
    stext: Option<ProcessAddr>,
}

impl KernelStart {
    /// Reads only the top of kallsyms, where both are, since all of it takes a tenth of a second.
    fn read(proc: &Proc) -> Self {
        const BUFFER_SIZE: usize = 2048;
        const MOST_LINES: usize = 4096;
        let mut start = Self::default();
        let Ok(file) = proc.file("kallsyms") else {
            return start;
        };
        let lines = BufReader::with_capacity(BUFFER_SIZE, file).split(b'\n');
        for line in lines.map_while(Result::ok).take(MOST_LINES) {
            let Some(symbol) = kallsyms::parse_line(&line) else {
                continue;
            };
            let addr = ProcessAddr(symbol.addr.0);
            match symbol.name {
                b"_text" => start.text = Some(addr),
                b"_stext" => start.stext = Some(addr),
                _ if start
                    .stext
                    .is_some_and(|stext| stext.0 == 0 || stext < addr) =>
                {
                    break;
                }
                _ => {}
            }
        }
        start
    }
}
