//! The modules that the running kernel has.

use super::procfs::Proc;
use crate::base::addr::{ProcessAddr, Span};
use crate::base::scan::Scan;
use crate::base::text::{Name, hex, lines, printable};
use crate::resolve::module::{Module, ModuleChange};
use crate::symbols::elf::build_id_in_notes;
use crate::symbols::kallsyms;
use crate::sys::clock;
use std::fs;
use std::ops::Range;

/// The loaded modules, in address order. There are none if addresses are hidden from us.
pub(crate) fn loaded(proc: &Proc) -> Vec<Module> {
    let text = proc.read("modules").unwrap_or_default();
    let mut modules: Vec<_> = lines(&text).filter_map(module_on_line).collect();
    modules.sort_by_key(|module| module.span.start);
    modules
}

/// The module on a line of /proc/modules, with its build ID from /sys.
fn module_on_line(line: &[u8]) -> Option<Module> {
    let fields: Vec<_> = str::from_utf8(line).ok()?.split(' ').collect();
    let [name, size, _references, _users, _state, addr, ..] = fields[..] else {
        return None;
    };
    let addr = hex(addr.as_bytes())?;
    if addr == 0 {
        return None;
    }
    let span = Span::sized(ProcessAddr(addr), size.parse().ok()?);
    let notes =
        fs::read(format!("/sys/module/{name}/notes/.note.gnu.build-id")).unwrap_or_default();
    Some(Module {
        name: Name::new(format!("[{name}]")),
        span,
        build_id: build_id_in_notes(&notes),
    })
}

/// One scan of the loaded modules.
#[derive(Clone)]
pub(crate) struct ModuleScan {
    /// From just before the scan until just after it.
    pub time: Range<i64>,
    pub modules: Vec<Module>,
}

impl ModuleScan {
    pub fn now(proc: &Proc) -> Self {
        let start = clock::now();
        let modules = loaded(proc);
        Self {
            time: start..clock::now(),
            modules,
        }
    }
}

/// How a recent `listing` differs from the state that `snapshot` ends with.
pub(crate) fn change(
    proc: &Proc,
    snapshot: &[ModuleChange],
    listing: &ModuleScan,
) -> Option<ModuleChange> {
    // Another watcher may have seen a later state already.
    if snapshot
        .last()
        .is_some_and(|last| last.scan.time >= listing.time.start)
    {
        return None;
    }
    let mut change = ModuleChange::between(snapshot, &listing.modules)?;
    if !change.came.is_empty() {
        add_symbols(&mut change, &proc.read("kallsyms").unwrap_or_default());
    }
    change.scan = Scan {
        time: listing.time.end,
        perf_offset: clock::perf_offset(),
        monotonic_offset: clock::monotonic_offset(),
        ..Scan::default()
    };
    Some(change)
}

/// Gives each module that came its own lines of kallsyms.
fn add_symbols(change: &mut ModuleChange, kallsyms: &[u8]) {
    for line in lines(kallsyms) {
        let Some(symbol) = kallsyms::parse_line(line) else {
            continue;
        };
        for (module, text) in &mut change.came {
            if *module.name == *symbol.module && module.span.contains(ProcessAddr(symbol.addr.0)) {
                let fields: Vec<_> = line.split(u8::is_ascii_whitespace).map(printable).collect();
                text.push_str(&fields.join(" "));
                text.push('\n');
                break;
            }
        }
    }
}
