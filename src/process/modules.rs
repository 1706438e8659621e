//! The modules that the running kernel has.

use super::procfs::Proc;
use crate::addr::{ProcessAddr, Span};
use crate::history::Look;
use crate::module::{Module, ModuleChange};
use crate::symbols::kallsyms;
use crate::sys::clock;
use crate::text::{Name, hex, lines, printable};

/// In address order. There are none if addresses are hidden from us.
pub(crate) fn loaded(proc: &Proc) -> Vec<Module> {
    let module = |line: &[u8]| {
        let [name, size, _, _, _, addr, ..] = str::from_utf8(line).ok()?.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let span = Span::sized(ProcessAddr(hex(addr.as_bytes()).filter(|&addr| addr != 0)?), size.parse().ok()?);
        let notes = std::fs::read(format!("/sys/module/{name}/notes/.note.gnu.build-id")).unwrap_or_default();
        Some(Module { name: Name::new(format!("[{name}]")), span, build_id: crate::elf::build_id_in_notes(&notes) })
    };
    let mut all: Vec<_> = lines(&proc.read("modules").unwrap_or_default()).filter_map(module).collect();
    all.sort_by_key(|module| module.span.start);
    all
}

/// One look at them.
#[derive(Clone)]
pub(crate) struct Listing {
    pub time: std::ops::Range<i64>,
    pub modules: Vec<Module>,
}

impl Listing {
    pub fn now(proc: &Proc) -> Self {
        let (start, modules) = (clock::now(), loaded(proc));
        Self { time: start..clock::now(), modules }
    }
}

/// How a recent `listing` differs from what `history` ends with.
pub(crate) fn change(proc: &Proc, history: &[ModuleChange], listing: &Listing) -> Option<ModuleChange> {
    // Another watcher may have seen a later state already.
    let is_news = history.last().is_none_or(|last| last.look.time < listing.time.start);
    let (time, mut change) = (listing.time.end, is_news.then(|| ModuleChange::between(history, &listing.modules))??);
    let list = if change.came.is_empty() { Vec::new() } else { proc.read("kallsyms").unwrap_or_default() };
    for (line, symbol) in lines(&list).filter_map(|line| Some((line, kallsyms::parse_line(line)?))) {
        let is_owner =
            |module: &Module| *module.name == *symbol.module && module.span.contains(ProcessAddr(symbol.addr.0));
        if let Some((_, text)) = change.came.iter_mut().find(|(module, _)| is_owner(module)) {
            let fields: Vec<_> = line.split(u8::is_ascii_whitespace).map(printable).collect();
            *text += &(fields.join(" ") + "\n");
        }
    }
    let (perf_offset, monotonic_offset) = (clock::perf_offset(), clock::monotonic_offset());
    Some(ModuleChange { look: Look { time, perf_offset, monotonic_offset, ..Look::default() }, ..change })
}
