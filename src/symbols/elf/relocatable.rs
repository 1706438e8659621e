//! Relocatable files that a runtime maps as they are, such as wasmtime's precompiled modules.
//!
//! Such a file has no segments, each of its sections is at address 0, and a symbol's value counts from the start of its
//! section. In memory the sections lie as they do in the file. So they get addresses that follow from their offsets, with
//! the first section of code at 0, where `objdump` shows it to `perf annotate`.

use super::Elf;
use super::headers::{Section, Segment};
use crate::base::addr::{Address, ElfAddr, FileOffset, Span};
use object::elf;

/// Gives the file its addresses, and one segment for its code. A file with no code, such as a `.dwo`, stays as it is.
pub(super) fn lay_out(file: &mut Elf) {
    if !file.sections.iter().any(Section::is_code) {
        return;
    }
    let has_unwind_relocations = [".rela.eh_frame", ".rel.eh_frame"]
        .iter()
        .any(|name| file.section(name).is_some());
    for section in &mut file.sections {
        // These describe the wrong code until a linker has filled in their addresses.
        let needs_linking = (section.has_dwarf_name() && !section.name.ends_with(".dwo"))
            || (section.name == ".eh_frame" && has_unwind_relocations);
        if needs_linking {
            section.kind = elf::SHT_NULL;
        }
    }

    let Some(code) = code_in_file(&file.sections) else {
        return;
    };
    for section in &mut file.sections {
        section.addr = ElfAddr(section.offset.since(code.start));
    }
    file.segments = vec![Segment {
        kind: elf::PT_LOAD,
        flags: elf::ProgramFlags(elf::PF_R.0 | elf::PF_X.0),
        offset: code.start,
        addr: ElfAddr(0),
        file_size: code.len(),
        memory_size: code.len(),
        align: 1,
    }];
    file.is_relocatable = true;
}

/// From the start of the first section of code to the end of the last.
fn code_in_file(sections: &[Section]) -> Option<Span<FileOffset>> {
    let code = sections
        .iter()
        .filter(|section| section.is_code() && section.has_bytes());
    Some(Span {
        start: code.clone().map(|section| section.offset).min()?,
        end: code.map(|section| section.in_file().end).max()?,
    })
}
