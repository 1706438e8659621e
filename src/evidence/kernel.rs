//! Kernel addresses. KASLR moves the kernel at each boot, so symbols from the wrong one give
//! names that look right and are not.

use super::Memo;
use crate::addr::{Address, ElfAddr, ProcessAddr, Span};
use crate::elf::Elf;
use crate::env::Env;
use crate::error::{Context, Error, Result};
use crate::log;
use crate::perfdata::features::KERNEL;
use crate::perfdata::record::FileId;
use crate::reason::Reason;
use crate::recording::timeline::{MapId, Timeline};
use crate::replay::Replay;
use crate::store::{Store, perf_cache};
use crate::symbols::kallsyms::Kallsyms;
use crate::symbols::{Binary, SymbolTable};
use crate::sys::fs::Root;
use crate::text::Name;
use rustc_hash::FxHashMap;
use std::cell::OnceCell;
use std::path::PathBuf;
use std::sync::Arc;

/// `--vmlinux` and `--kallsyms`.
#[derive(Clone, Debug, Default)]
pub(crate) struct KernelFlags {
    pub vmlinux: Option<PathBuf>,
    pub kallsyms: Option<PathBuf>,
}

struct Symbols {
    core: Arc<SymbolTable>,
    /// What KASLR added to the addresses in `core`.
    shift: u64,
    /// Empty unless the list is from the recording's boot: each module moves by itself.
    modules: FxHashMap<Name, SymbolTable>,
    aliases: Vec<(ElfAddr, Vec<u8>)>,
}

impl Symbols {
    fn of_list(list: &Kallsyms<'_>, shift: u64) -> Self {
        let mut names: Vec<_> =
            list.lines().iter().map(|line| line.module).filter(|module| shift == 0 && !module.is_empty()).collect();
        names.sort_unstable();
        names.dedup();
        let shared = list.lines().chunk_by(|a, b| a.addr == b.addr).filter(|aliases| aliases.len() > 1).flatten();
        Self {
            core: Arc::new(list.table(b"")),
            shift,
            modules: names.into_iter().take(4096).map(|module| (Name::new(module), list.table(module))).collect(),
            aliases: shared.map(|line| (line.addr, line.name.to_vec())).collect(),
        }
    }
}

pub(crate) struct Kernel<'a> {
    env: &'a Env,
    replay: &'a Replay<'a>,
    symbols: OnceCell<std::result::Result<Symbols, Reason>>,
    modules: Memo<MapId, std::result::Result<Arc<SymbolTable>, Reason>>,
}

/// The library of kernel code that is in no list.
const UNLISTED: &str = "[seccomp or unlisted code]";

/// The functions of a module at `span`, by their distance from its start.
fn relative(table: &SymbolTable, span: Span<ProcessAddr>) -> SymbolTable {
    let own = table.entries().iter().filter(|entry| span.contains(ProcessAddr(entry.span.start.0)));
    SymbolTable::new(own.map(|entry| {
        (Span::sized(ElfAddr(entry.span.start.0 - span.start.0), entry.span.len()), table.name(entry), entry.source)
    }))
}

impl<'a> Kernel<'a> {
    pub fn new(env: &'a Env, replay: &'a Replay<'a>, flags: &KernelFlags) -> Result<Self> {
        let kernel = Self { env, replay, symbols: OnceCell::new(), modules: Memo::default() };
        let open = |path: &PathBuf| Root::HOST.open(path).context(|| format!("cannot open {}", path.display()));
        let given = match (&flags.vmlinux, &flags.kallsyms) {
            (Some(path), _) => kernel.of_image(
                Elf::parse(open(path)?)
                    .context(|| format!("cannot use {} as an uncompressed vmlinux", path.display()))?,
            ),
            (None, Some(path)) => {
                let text = open(path)?.read_text().context(|| format!("cannot read {}", path.display()))?;
                let list = Kallsyms::parse(&text);
                if list.lines().is_empty() {
                    return Err(Error::new(format!("{} lists no symbols", path.display()))
                        .help("give a copy of /proc/kallsyms, or a System.map"));
                }
                let shift = if list.is_zeroed() {
                    Err(Reason::KernelHidden)
                } else {
                    kernel.shift(|name| list.address_of(name))
                };
                shift.map(|shift| Symbols::of_list(&list, shift))
            }
            (None, None) => return Ok(kernel),
        };
        Ok(Self { symbols: given.into(), ..kernel })
    }

    fn of_image(&self, image: Elf) -> std::result::Result<Symbols, Reason> {
        if self
            .replay
            .provenance()
            .kernel_build_id
            .is_some_and(|recorded| !image.build_id.is_some_and(|own| own.matches(recorded)))
        {
            return Err(Reason::OtherKernel);
        }
        let binary = Binary::alone(image);
        let aliases = binary.all_symbols();
        let shift = self.shift(|name| aliases.iter().find(|(_, own)| own == name).map(|(addr, _)| *addr))?;
        Ok(Symbols { core: binary.table().clone(), shift, modules: FxHashMap::default(), aliases })
    }

    /// How far the recorded kernel was from where a symbol file has it.
    fn shift(&self, address_of: impl Fn(&[u8]) -> Option<ElfAddr>) -> std::result::Result<u64, Reason> {
        let recorded =
            self.replay.provenance().kernel.as_ref().filter(|kernel| kernel.base.0 != 0).ok_or(Reason::KernelHidden)?;
        let base = address_of(&recorded.symbol).ok_or(Reason::OtherKernel)?;
        // A list has no build ID, but the recorded mapping ends at one of these, if at any.
        let sizes: Vec<_> =
            [&b"_etext"[..], b"_edata"].into_iter().filter_map(|name| Some(address_of(name)?.since(base))).collect();
        let checkable = recorded.size < 1 << 29 && !sizes.is_empty();
        let shift = recorded.base.0.wrapping_sub(base.0);
        if (checkable && !sizes.contains(&recorded.size)) || shift % crate::addr::PAGE != 0 {
            Err(Reason::OtherKernel)
        } else {
            Ok(shift)
        }
    }

    /// The symbol list of the recording's own boot: the running kernel's, the store's or a pack's.
    pub fn kallsyms(&self) -> std::result::Result<Vec<u8>, Reason> {
        let (provenance, env) = (self.replay.provenance(), self.env);
        let current = &self.replay.evidence.machine().boot;
        let recorded = provenance.kernel.as_ref().filter(|kernel| kernel.base.0 != 0).ok_or(Reason::KernelHidden)?;
        let running = std::iter::once_with(|| provenance.may_be(current).then(|| env.proc.read("kallsyms").ok())?);
        let boots = env.store().map(Store::boots).unwrap_or_default();
        let stored =
            boots.iter().filter(|(boot, _)| provenance.may_be(boot)).map(|(_, folder)| Store::kallsyms(folder));
        let cached = provenance
            .kernel_build_id
            .into_iter()
            .map(|id| env.cache.open(id, perf_cache::KALLSYMS).and_then(|file| file.read_text()).ok());
        let in_place = |text: &Vec<u8>| {
            let mut symbols = crate::text::lines(text).filter_map(crate::symbols::kallsyms::parse_line);
            symbols.find(|line| *line.name == *recorded.symbol).is_some_and(|line| line.addr.0 == recorded.base.0)
        };
        running.chain(stored).chain(cached).flatten().find(in_place).ok_or(match current.kernel_base() {
            _ if !provenance.is_same_kernel(current) => Reason::OtherKernel,
            Some(_) => Reason::OtherBoot,
            None => Reason::KernelHidden,
        })
    }

    pub fn build_id(&self) -> Option<crate::id::BuildId> {
        let (provenance, current) = (self.replay.provenance(), &self.replay.evidence.machine().boot);
        provenance.kernel_build_id.or(current.kernel_build_id.filter(|_| self.replay.is_local()))
    }

    fn symbols(&self) -> std::result::Result<&Symbols, Reason> {
        let symbols =
            self.symbols.get_or_init(|| self.kallsyms().map(|text| Symbols::of_list(&Kallsyms::parse(&text), 0)));
        symbols.as_ref().map_err(|&reason| reason)
    }

    /// Reads the symbols now, and not when the first is needed.
    pub fn load(&self) {
        _ = self.symbols();
    }

    /// The functions of a module, by their distance from its start.
    pub fn module(&self, id: MapId) -> std::result::Result<Arc<SymbolTable>, Reason> {
        let record = &self.replay.timeline().map(id).record;
        let name = crate::module::name_of(&record.name);
        self.modules.get(id, || {
            if let FileId::Build(ours) = record.file
                && ours.is_derived()
            {
                return Ok(self.replay.evidence.entry(ours).ok_or(Reason::OtherMachine)?.table().clone());
            }
            let table = match self.replay.module_symbols(id) {
                Some(lines) => relative(&Kallsyms::parse(lines?.as_bytes()).table(&name), record.span),
                None => {
                    // A module that was loaded again since is elsewhere.
                    let in_place = |table: &&SymbolTable| {
                        table
                            .entries()
                            .first()
                            .is_some_and(|first| record.span.contains(ProcessAddr(first.span.start.0)))
                    };
                    relative(self.symbols()?.modules.get(&name).filter(in_place).ok_or(Reason::OtherBoot)?, record.span)
                }
            };
            Ok(Arc::new(table))
        })
    }

    /// What holds a kernel address, and its function there with that function's address.
    pub fn resolve(
        &self,
        map: Option<MapId>,
        addr: ProcessAddr,
    ) -> (Name, std::result::Result<(String, ProcessAddr), Reason>) {
        let mapped = map.map(|map| (map, self.replay.timeline().map(map)));
        let find = |table: &SymbolTable, shift: u64| {
            let entry = table.find(ElfAddr(addr.0.wrapping_sub(shift))).ok_or(Reason::NoSymbol)?;
            Ok((
                table.label(entry, &Name::new("vmlinux")).into_owned(),
                ProcessAddr(entry.span.start.0.wrapping_add(shift)),
            ))
        };
        match mapped.map(|(id, mapped)| (id, mapped, mapped.record.name.strip_prefix(Timeline::SYMBOL))) {
            Some((.., Some([]))) => (Name::new(UNLISTED), Err(Reason::UnseenKernelCode)),
            Some((_, mapped, Some(name))) => {
                (Name::new("[bpf]"), Ok((Name::new(name).to_string(), mapped.record.span.start)))
            }
            Some((id, mapped, None)) if mapped.is_module() => {
                let record = &mapped.record;
                (
                    crate::module::name_of(&record.name),
                    self.module(id).and_then(|table| find(&table, record.span.start.0)),
                )
            }
            _ => {
                let warn =
                    |reason: &Reason| log::warn(format!("kernel frames stay unknown: {reason}; {}", reason.advice()));
                match self.symbols().inspect_err(warn).and_then(|symbols| find(&symbols.core, symbols.shift)) {
                    Err(Reason::NoSymbol) if !self.is_in_image(addr) => {
                        (Name::new(UNLISTED), Err(Reason::UnseenKernelCode))
                    }
                    found => (Name::new(KERNEL), found),
                }
            }
        }
    }

    fn is_in_image(&self, addr: ProcessAddr) -> bool {
        self.symbols().is_ok_and(|Symbols { core, shift, .. }| {
            let ends = core.entries().first().zip(core.entries().last());
            ends.is_some_and(|(first, last)| {
                (first.span.start.0..last.span.end.0).contains(&addr.0.wrapping_sub(*shift))
            })
        })
    }

    /// The other names of the function at `start`.
    pub fn aliases(&self, start: ProcessAddr) -> Vec<String> {
        let Ok(symbols) = self.symbols() else { return Vec::new() };
        crate::symbols::names_at(&symbols.aliases, ElfAddr(start.0.wrapping_sub(symbols.shift)))
    }
}
