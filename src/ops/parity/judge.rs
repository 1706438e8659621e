//! Whether our name for an address and perf's agree.

use crate::addr::{ElfAddr, ProcessAddr};
use crate::evidence::kernel::Kernel;
use crate::perfdata::Mode;
use crate::recording::timeline::MapId;
use crate::replay::Replay;
use crate::symbols::{Binary, demangled, names_at};
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Verdict {
    Same,
    Alias,
    OnlyOurs,
    OnlyPerf,
    Conflict,
    Unnamed,
    /// perf printed no line for the sample.
    NotShown,
}

pub(super) struct Judge<'a> {
    demangle: crate::Demangle,
    pub replay: &'a Replay<'a>,
    kernel: Kernel<'a>,
    symbols: FxHashMap<*const Binary, Vec<(ElfAddr, Vec<u8>)>>,
}

impl<'a> Judge<'a> {
    pub fn new(demangle: crate::Demangle, replay: &'a Replay<'a>, kernel: Kernel<'a>) -> Self {
        Self { demangle, replay, kernel, symbols: FxHashMap::default() }
    }

    /// Our name as shown and as stored, and the other symbols at the start of that function.
    fn ours(&mut self, mode: Mode, map: Option<MapId>, addr: ProcessAddr) -> Option<([String; 2], Vec<String>)> {
        if mode == Mode::Kernel {
            let (name, start) = self.kernel.resolve(map, addr).1.ok()?;
            return Some(([name.clone(), name], self.kernel.aliases(start)));
        }
        let verdicts = self.replay.verdicts(map?);
        let (placed, distance) = verdicts.at(addr).ok()?;
        let entry = placed.entry(distance).ok()?;
        let symbols = self.symbols.entry(Arc::as_ptr(&placed.binary)).or_insert_with(|| placed.binary.all_symbols());
        let names = [placed.name_of(entry, self.demangle), placed.binary.table().label(entry, &placed.name).into()];
        Some((names, names_at(symbols, entry.span.start)))
    }

    /// The verdict, and our name.
    pub fn judge(
        &mut self,
        mode: Mode,
        map: Option<MapId>,
        addr: ProcessAddr,
        theirs: Option<&str>,
    ) -> (Verdict, Option<String>) {
        let ours = self.ours(mode, map, addr);
        // perf keeps a symbol's version.
        let is = |name: &String, theirs: &str| {
            theirs
                .strip_prefix(&**name)
                .is_some_and(|rest| rest.is_empty() || (rest.starts_with('@') && rest != "@plt"))
        };
        let verdict = match (&ours, theirs) {
            (_, None) => Verdict::NotShown,
            (None, Some("")) => Verdict::Unnamed,
            (None, _) => Verdict::OnlyPerf,
            (_, Some("")) => Verdict::OnlyOurs,
            (Some((names, _)), Some(theirs)) if names.iter().any(|name| is(name, theirs)) => Verdict::Same,
            (Some((_, aliases)), Some(theirs))
                if aliases.iter().any(|name| is(name, theirs) || is(&demangled(name, self.demangle), theirs)) =>
            {
                Verdict::Alias
            }
            _ => Verdict::Conflict,
        };
        (verdict, ours.map(|([shown, _], _)| shown))
    }
}
