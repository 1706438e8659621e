//! Kernel addresses. KASLR moves the kernel at each boot, so symbols from the wrong one give
//! names that look right and are not.

use crate::addr::{Address, ElfAddr, ProcessAddr};
use crate::elf::Elf;
use crate::env::Env;
use crate::error::{Context, Error, Result};
use crate::log;
use crate::perfdata::features::KERNEL;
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
}

/// `/lib/modules/…/nf-nat.ko.xz` as kallsyms calls it: `[nf_nat]`.
fn module_name(path: &Name) -> Name {
    let base = path.base();
    let Some(end) = memchr::memmem::find(&base, b".ko") else { return base };
    Name::new(
        [&b"["[..], &base[..end].iter().map(|&byte| if byte == b'-' { b'_' } else { byte }).collect::<Vec<_>>(), b"]"]
            .concat(),
    )
}

impl<'a> Kernel<'a> {
    pub fn new(env: &'a Env, replay: &'a Replay<'a>, flags: &KernelFlags) -> Result<Self> {
        let kernel = Self { env, replay, symbols: OnceCell::new() };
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
        running.chain(stored).chain(cached).flatten().find(in_place).ok_or(match current.kernel_text {
            _ if !provenance.is_same_kernel(current) => Reason::OtherKernel,
            Some(_) => Reason::OtherBoot,
            None => Reason::KernelHidden,
        })
    }

    pub fn build_id(&self) -> Option<crate::id::BuildId> {
        self.replay.provenance().kernel_build_id
    }

    fn symbols(&self) -> std::result::Result<&Symbols, Reason> {
        let symbols =
            self.symbols.get_or_init(|| self.kallsyms().map(|text| Symbols::of_list(&Kallsyms::parse(&text), 0)));
        symbols
            .as_ref()
            .map_err(|&reason| reason)
            .inspect_err(|reason| log::warn(format!("kernel frames stay unknown: {reason}; {}", reason.advice())))
    }

    /// What holds a kernel address, and its function there with that function's address.
    pub fn resolve(
        &self,
        map: Option<MapId>,
        addr: ProcessAddr,
    ) -> (Name, std::result::Result<(String, ProcessAddr), Reason>) {
        let record = map
            .map(|map| &self.replay.timeline().map(map).record)
            .filter(|record| !record.name.starts_with(KERNEL.as_bytes()));
        let find = |table: &SymbolTable, shift: u64| {
            let entry = table.find(ElfAddr(addr.0.wrapping_sub(shift))).ok_or(Reason::NoSymbol)?;
            Ok((
                table.label(entry, &Name::new("vmlinux")).into_owned(),
                ProcessAddr(entry.span.start.0.wrapping_add(shift)),
            ))
        };
        match record.map(|record| (record, record.name.strip_prefix(Timeline::SYMBOL))) {
            Some((_, Some([]))) => (Name::new(KERNEL), Err(Reason::NotMapped)),
            Some((record, Some(name))) => (Name::new("[bpf]"), Ok((Name::new(name).to_string(), record.span.start))),
            Some((record, None)) => {
                let module = module_name(&record.name);
                let table = self.symbols().and_then(|symbols| symbols.modules.get(&module).ok_or(Reason::OtherBoot));
                // A module that was loaded again since is elsewhere.
                let in_place = |table: &&SymbolTable| {
                    table.entries().first().is_some_and(|first| record.span.contains(ProcessAddr(first.span.start.0)))
                };
                (
                    module.clone(),
                    table.and_then(|table| find(Some(table).filter(in_place).ok_or(Reason::OtherBoot)?, 0)),
                )
            }
            None => (Name::new(KERNEL), self.symbols().and_then(|symbols| find(&symbols.core, symbols.shift))),
        }
    }

    /// The other names of the function at `start`.
    pub fn aliases(&self, start: ProcessAddr) -> Vec<String> {
        let Ok(symbols) = self.symbols() else { return Vec::new() };
        crate::symbols::names_at(&symbols.aliases, ElfAddr(start.0.wrapping_sub(symbols.shift)))
    }
}
