//! Whether our name for an address and perf's agree.

use crate::base::addr::{ElfAddr, ProcessAddr};
use crate::base::proof::{is_marked, without_mark};
use crate::capture::evidence::kernel::Kernel;
use crate::perfdata::CpuMode;
use crate::perfdata::recording::Cursor;
use crate::perfdata::recording::timeline::{AddressSpaceId, MapId, Timeline};
use crate::resolve::Resolver;
use crate::symbols::demangle::Demangle;
use crate::symbols::{Binary, demangled, names_at};
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum NameAgreement {
    Same,
    /// The two names are different symbols for one function.
    Alias,
    /// Both have the same function, but perf shows it without `[unproven]`, as it does before `inject`.
    MarkedOnlyByUs,
    OnlyOurs,
    OnlyPerf,
    Conflict,
    Unnamed,
    /// perf printed no line for the sample.
    NotShown,
}

/// An address of a sample or of one of its callers, with the mapping that held it at the time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct SampledAddress {
    pub mode: CpuMode,
    pub map: Option<MapId>,
    pub addr: ProcessAddr,
}

impl SampledAddress {
    /// `user_space` is the address space that the sampled process had at `time`.
    pub fn locate(
        cursor: &mut Cursor<'_>,
        user_space: Option<AddressSpaceId>,
        mode: CpuMode,
        addr: ProcessAddr,
        time: u64,
    ) -> Self {
        let space = Timeline::space_for_mode(mode, user_space);
        let map = space.and_then(|space| cursor.map(space, addr, time));
        Self { mode, map, addr }
    }
}

pub(super) struct NameComparison {
    pub agreement: NameAgreement,
    pub our_name: Option<String>,
}

/// The names that we have for one function.
struct OurNames {
    /// The name as our reports show it.
    shown: String,
    /// The name as the symbol table has it.
    stored: String,
    /// All the symbols at the function's start.
    aliases: Vec<String>,
}

pub(super) struct Comparer<'a> {
    demangle: Demangle,
    pub resolver: &'a Resolver<'a>,
    kernel: Kernel<'a>,
    /// Every symbol of each binary that has been asked about, since its table keeps only one for each function.
    symbols: FxHashMap<*const Binary, Vec<(ElfAddr, Vec<u8>)>>,
}

impl<'a> Comparer<'a> {
    pub fn new(demangle: Demangle, resolver: &'a Resolver<'a>, kernel: Kernel<'a>) -> Self {
        Self {
            demangle,
            resolver,
            kernel,
            symbols: FxHashMap::default(),
        }
    }

    /// `perf_name` is `None` if perf did not print the sample, and empty if it printed no name.
    pub fn compare(&mut self, address: SampledAddress, perf_name: Option<&str>) -> NameComparison {
        let ours = self.our_names(address);
        let agreement = match perf_name {
            Some(perf_name) => agreement(ours.as_ref(), perf_name, self.demangle),
            None => NameAgreement::NotShown,
        };
        NameComparison {
            agreement,
            our_name: ours.map(|names| names.shown),
        }
    }

    fn our_names(&mut self, address: SampledAddress) -> Option<OurNames> {
        let SampledAddress { mode, map, addr } = address;
        if mode == CpuMode::Kernel {
            let (_, function) = self.kernel.resolve(map, addr);
            let (name, start) = function.ok()?;
            return Some(OurNames {
                shown: name.clone(),
                stored: name,
                aliases: self.kernel.aliases(start),
            });
        }
        let resolutions = self.resolver.resolutions(map?);
        let (mapped, distance) = resolutions.at(addr).ok()?;
        let function = mapped.function_at(distance).ok()?;
        let symbols = self
            .symbols
            .entry(Arc::as_ptr(&mapped.binary))
            .or_insert_with(|| mapped.binary.all_symbols());
        let stored = mapped.binary.table().label(function, &mapped.name);
        let aliases = match stored.strip_suffix(PLT) {
            Some(target) => stub_aliases(symbols, target),
            None => names_at(symbols, function.span.start),
        };
        Some(OurNames {
            shown: mapped.name_of(function, self.demangle),
            stored: stored.into(),
            aliases,
        })
    }
}

const PLT: &str = "@plt";

/// The stub of an IFUNC in the same binary has no name in its relocation, so it may go by any alias of that IFUNC.
fn stub_aliases(symbols: &[(ElfAddr, Vec<u8>)], target: &str) -> Vec<String> {
    let mut aliases = Vec::new();
    for (addr, name) in symbols {
        if name == target.as_bytes() {
            aliases.extend(
                names_at(symbols, *addr)
                    .into_iter()
                    .map(|alias| alias + PLT),
            );
        }
    }
    aliases
}

fn agreement(ours: Option<&OurNames>, perf_name: &str, demangle: Demangle) -> NameAgreement {
    let ours = match ours {
        None if perf_name.is_empty() => return NameAgreement::Unnamed,
        None => return NameAgreement::OnlyPerf,
        Some(_) if perf_name.is_empty() => return NameAgreement::OnlyOurs,
        Some(ours) => ours,
    };
    let is_same = is_same_name(&ours.shown, perf_name) || is_same_name(&ours.stored, perf_name);
    if !is_same && !is_among(&ours.aliases, perf_name, demangle) {
        NameAgreement::Conflict
    } else if is_marked(&ours.shown) && !is_marked(perf_name) {
        NameAgreement::MarkedOnlyByUs
    } else if is_same {
        NameAgreement::Same
    } else {
        NameAgreement::Alias
    }
}

fn is_among(symbols: &[String], perf_name: &str, demangle: Demangle) -> bool {
    symbols.iter().any(|symbol| {
        is_same_name(symbol, perf_name) || is_same_name(&demangled(symbol, demangle), perf_name)
    })
}

/// perf keeps a symbol's version, as in `memcpy@@GLIBC_2.14`. It may also have `[unproven]` on a name that has been
/// proven since the recording was injected.
fn is_same_name(our_name: &str, perf_name: &str) -> bool {
    let Some(suffix) = without_mark(perf_name).strip_prefix(without_mark(our_name)) else {
        return false;
    };
    suffix.is_empty() || (suffix.starts_with('@') && suffix != PLT)
}

#[cfg(test)]
mod tests {
    use super::NameAgreement::*;
    use super::*;

    #[test]
    fn a_stub_may_go_by_any_alias_of_its_target() {
        let symbols = [(1, "__find_ifunc"), (1, "find"), (2, "other")]
            .map(|(addr, name)| (ElfAddr(addr), name.as_bytes().to_vec()));
        assert_eq!(
            stub_aliases(&symbols, "find"),
            ["__find_ifunc@plt", "find@plt"]
        );
        assert!(stub_aliases(&symbols, "imported").is_empty());
    }

    #[test]
    fn versions_and_aliases_agree_but_a_plt_stub_does_not() {
        for (our_name, perf_name, expected) in [
            (Some("read"), "read", Same),
            (Some("read"), "read@@GLIBC_2.2.5", Same),
            (Some("read"), "read [unproven]", Same),
            (Some("read"), "__read", Alias),
            (Some("read [unproven]"), "read [unproven]", Same),
            (Some("read [unproven]"), "read", MarkedOnlyByUs),
            (Some("read [unproven]"), "__read", MarkedOnlyByUs),
            (Some("read"), "read@plt", Conflict),
            (Some("read"), "readv", Conflict),
            (Some("read"), "", OnlyOurs),
            (None, "read", OnlyPerf),
            (None, "", Unnamed),
        ] {
            let ours = our_name.map(|shown| OurNames {
                shown: shown.into(),
                stored: "read".into(),
                aliases: vec!["__read".into()],
            });
            let found = agreement(ours.as_ref(), perf_name, Demangle::default());
            assert_eq!(found, expected, "{our_name:?} and {perf_name}");
        }
    }
}
