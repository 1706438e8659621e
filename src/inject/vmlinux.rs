//! A stand-in for a kernel's image. perf 7.3 ignores a kallsyms in its cache, and takes the running kernel's.

use crate::base::addr::{ElfAddr, Span};
use crate::base::id::BuildId;
use crate::proc::boot::kernel_build_id;
use crate::store::perf_cache::{BINARY, KALLSYMS, PerfCache};
use crate::symbols::elf::write::{FileShape, SymbolFile};
use crate::symbols::kallsyms::Kallsyms;
use crate::symbols::{NameSource, SymbolTable};
use crate::sys::blob::Blob;
use std::io;

fn from_kallsyms(id: BuildId, kallsyms: &Kallsyms<'_>) -> Option<Blob> {
    let mut bases = Vec::new();
    for name in ["_text", "_stext"] {
        if let Some(addr) = kallsyms.address_of(name.as_bytes()) {
            bases.push((addr, name));
        }
    }
    let no_module = b"";
    image(&kallsyms.table(no_module), &bases)?.under(id)
}

/// An image with these functions. `bases` are the symbols that perf finds the shift by, the lowest first.
pub(super) fn image(table: &SymbolTable, bases: &[(ElfAddr, &str)]) -> Option<SymbolFile> {
    let &(start, _) = bases.first()?;
    let end = table.entries().last()?.span.end;
    let text = Span { start, end };
    let source = NameSource::Kallsyms as u8;
    let mut symbols = Vec::new();
    for entry in table.entries() {
        if text.covers(entry.span) {
            symbols.push((entry.span, table.name(entry).into(), source));
        }
    }
    for &(addr, name) in bases {
        symbols.push((Span::sized(addr, 0), name.into(), source));
    }
    SymbolFile::new(
        &FileShape::of_text(text),
        symbols.into_iter(),
        None,
        Vec::new(),
    )
    .ok()
}

/// Puts an image beside the cache's kallsyms for this kernel, unless that is running or has one there.
pub(crate) fn provide(cache: &PerfCache, id: BuildId) -> io::Result<()> {
    let is_running = kernel_build_id().is_some_and(|running| running.matches(id));
    if is_running || cache.link(id).join(BINARY).exists() {
        return Ok(());
    }
    let Ok(text) = cache.open(id, KALLSYMS).and_then(|file| file.read_text()) else {
        return Ok(());
    };
    match from_kallsyms(id, &Kallsyms::parse(&text)) {
        Some(image) => cache.add_kernel_image(id, &image),
        None => Ok(()),
    }
}
