//! A stand-in for a kernel's image. perf 7.3 ignores a kallsyms in its cache, and takes the running kernel's.

use crate::addr::Span;
use crate::blob::Blob;
use crate::elf::write::{Shape, SymbolFile};
use crate::id::BuildId;
use crate::store::perf_cache::{BINARY, KALLSYMS, PerfCache};
use crate::symbols::Source;
use crate::symbols::kallsyms::Kallsyms;
use crate::sys::atomic::Draft;
use std::io;

fn make(id: BuildId, list: &Kallsyms<'_>) -> Option<Blob> {
    let table = list.table(b"");
    // perf finds the shift by one of these.
    let bases: Vec<_> = ["_text", "_stext"]
        .into_iter()
        .filter_map(|name| Some((Span::sized(list.address_of(name.as_bytes())?, 0), name)))
        .collect();
    let text = Span { start: bases.first()?.0.start, end: table.entries().last()?.span.end };
    let functions =
        table.entries().iter().map(|entry| (entry.span, table.name(entry))).filter(|(span, _)| text.covers(*span));
    let all = functions.chain(bases).map(|(span, name)| (span, name.into(), Source::Kallsyms as u8));
    SymbolFile::new(&Shape::of_text(text), all, None, Vec::new()).ok()?.under(id)
}

/// Puts one beside the cache's kallsyms for this kernel, unless that is running or has an image there.
pub(crate) fn provide(cache: &PerfCache, id: BuildId) -> io::Result<()> {
    let path = cache.link(id).join(BINARY);
    if path.exists() || crate::process::boot::kernel_build_id().is_some_and(|running| running.matches(id)) {
        return Ok(());
    }
    let text = cache.open(id, KALLSYMS).and_then(|file| file.read_text()).unwrap_or_default();
    let Some(image) = make(id, &Kallsyms::parse(&text)) else { return Ok(()) };
    let mut draft = Draft::beside(&path)?;
    image.copy_to(draft.file())?;
    draft.file().sync_data()?;
    draft.create(&path).map(drop)
}
