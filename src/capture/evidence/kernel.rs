//! Finds the symbols for a recording's kernel addresses.
//!
//! KASLR moves the kernel at each boot, so symbols from the wrong boot give names that look right and are not.

use super::kernel_symbols::ListedModules;
use super::kernel_symbols::{KernelPosition, KernelSymbols, marked, relative};
use super::memo::Memo;
use crate::base::addr::Span;
use crate::base::addr::{ElfAddr, ProcessAddr};
use crate::base::error::{self, Context, Error};
use crate::base::id::BuildId;
use crate::base::log;
use crate::base::reason::Reason;
use crate::base::sync::lock;
use crate::base::text::Name;
use crate::capture::env::Env;
use crate::perfdata::features::KERNEL;
use crate::perfdata::record::FileId;
use crate::perfdata::recording::timeline::{MapId, Timeline};
use crate::resolve::{Resolver, module};
use crate::store::{Store, perf_cache};
use crate::symbols::elf::Elf;
use crate::symbols::kallsyms::Kallsyms;
use crate::symbols::{Binary, SymbolTable, names_at};
use crate::sys::blob::Blob;
use crate::sys::fs::Root;
use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::Mutex;

/// What is shown as the library of kernel code that is in no list.
const UNLISTED: &str = "[seccomp or unlisted code]";

/// A function's name and address, or why they are not known.
type KernelFunction = Result<(String, ProcessAddr), Reason>;

/// `--vmlinux` and `--kallsyms`.
#[derive(Clone, Debug, Default)]
pub(crate) struct KernelFlags {
    pub vmlinux: Option<PathBuf>,
    pub kallsyms: Option<PathBuf>,
}

/// One build of the kernel, at one place in one machine's memory.
#[derive(PartialEq, Eq)]
struct LoadedKernel {
    hostname: Option<String>,
    os_release: Option<String>,
    build_id: Option<BuildId>,
    span: Span<ProcessAddr>,
}

/// The kernel of one recording. Its symbols are read when they are first needed.
pub(crate) struct Kernel<'a> {
    env: &'a Env,
    resolver: &'a Resolver<'a>,
    symbols: OnceCell<Result<Arc<KernelSymbols>, Reason>>,
    listed_modules: OnceCell<ListedModules>,
    modules: Memo<MapId, Result<Arc<SymbolTable>, Reason>>,
}

impl<'a> Kernel<'a> {
    /// The kernel with the symbols that can be found without the user's help.
    pub fn found_here(env: &'a Env, resolver: &'a Resolver<'a>) -> Self {
        Self {
            env,
            resolver,
            symbols: OnceCell::new(),
            listed_modules: OnceCell::new(),
            modules: Memo::new(),
        }
    }

    /// The kernel with the symbols that the user gave, if any. A file that cannot be read is an error, while one of
    /// another kernel only leaves the kernel's frames unknown.
    pub fn new(
        env: &'a Env,
        resolver: &'a Resolver<'a>,
        flags: &KernelFlags,
    ) -> error::Result<Self> {
        let mut kernel = Self::found_here(env, resolver);
        if let Some(path) = &flags.vmlinux {
            let image = Elf::parse(open_given(path)?)
                .context(|| format!("cannot use {} as an uncompressed vmlinux", path.display()))?;
            kernel.symbols = kernel.symbols_of_image(image).map(Arc::new).into();
            kernel.listed_modules = ListedModules::default().into();
        } else if let Some(path) = &flags.kallsyms {
            let text = open_given(path)?
                .read_text()
                .context(|| format!("cannot read {}", path.display()))?;
            let list = Kallsyms::parse(&text);
            if list.lines().is_empty() {
                return Err(Error::new(format!("{} lists no symbols", path.display()))
                    .help("give a copy of /proc/kallsyms, or a System.map"));
            }
            let symbols = kernel.symbols_of_list(&list);
            kernel.listed_modules = match &symbols {
                Ok(symbols) if symbols.shift == 0 => ListedModules::of(&list).into(),
                _ => ListedModules::default().into(),
            };
            kernel.symbols = symbols.map(Arc::new).into();
        }
        Ok(kernel)
    }

    fn symbols_of_list(&self, list: &Kallsyms<'_>) -> Result<KernelSymbols, Reason> {
        if list.is_zeroed() {
            return Err(Reason::KernelHidden);
        }
        let shift = self.position()?.shift_from(|name| list.address_of(name))?;
        Ok(KernelSymbols::of_list(list, shift))
    }

    fn symbols_of_image(&self, image: Elf) -> Result<KernelSymbols, Reason> {
        if let Some(recorded) = self.resolver.provenance().kernel_build_id
            && !image.build_id.is_some_and(|own| own.matches(recorded))
        {
            return Err(Reason::OtherKernel);
        }
        let binary = Binary::alone(image);
        let all_symbols = binary.all_symbols();
        let shift = self.position()?.shift_from(|name| {
            let (addr, _) = all_symbols.iter().find(|(_, own)| own == name)?;
            Some(*addr)
        })?;
        Ok(KernelSymbols {
            core: binary.table().clone(),
            shift,
            aliases: all_symbols,
        })
    }

    /// Where the recording has the kernel, if the recorder was allowed to know.
    fn position(&self) -> Result<KernelPosition<'a>, Reason> {
        match &self.resolver.provenance().kernel {
            Some(kernel) if kernel.base.0 != 0 => Ok(KernelPosition {
                symbol: &kernel.symbol,
                base: kernel.base,
                size: kernel.size,
            }),
            _ => Err(Reason::KernelHidden),
        }
    }

    /// The symbol list of the recording's own boot: the running kernel's, the store's or a pack's.
    pub fn kallsyms(&self) -> Result<Vec<u8>, Reason> {
        let provenance = self.resolver.provenance();
        let current = &self.resolver.evidence.machine().boot;
        let position = self.position()?;
        if provenance.may_be(current)
            && let Ok(running) = self.env.proc.read("kallsyms")
            && position.is_same_in(&running)
        {
            return Ok(running);
        }
        if let Some(stored) = self.stored_kallsyms() {
            return Ok(stored);
        }
        if let Some(id) = provenance.kernel_build_id
            && let Ok(file) = self.env.cache.open(id, perf_cache::KALLSYMS)
            && let Ok(cached) = file.read_text()
            && position.is_same_in(&cached)
        {
            return Ok(cached);
        }
        if !provenance.is_same_kernel(current) {
            Err(Reason::OtherKernel)
        } else if current.kernel_base().is_some() {
            Err(Reason::OtherBoot)
        } else {
            Err(Reason::KernelHidden)
        }
    }

    fn stored_kallsyms(&self) -> Option<Vec<u8>> {
        for (boot, directory) in self.env.store().ok()?.boots() {
            if self.resolver.provenance().may_be(&boot)
                && let Some(list) = Store::kallsyms(&directory)
                && self
                    .position()
                    .is_ok_and(|position| position.is_same_in(&list))
            {
                return Some(list);
            }
        }
        None
    }

    /// The functions of the kernel itself, at the recorded addresses.
    pub fn core(&self) -> Option<Arc<SymbolTable>> {
        match self.symbols() {
            Ok(symbols) if symbols.shift == 0 => Some(symbols.core.clone()),
            _ => None,
        }
    }

    /// The recording's build ID for the kernel, or else the running kernel's if the recording is from this boot.
    pub fn build_id(&self) -> Option<BuildId> {
        let recorded = self.resolver.provenance().kernel_build_id;
        let running = self.resolver.evidence.machine().boot.kernel_build_id;
        if running.is_some() && self.resolver.is_local() {
            return recorded.or(running);
        }
        recorded
    }

    fn symbols(&self) -> Result<&KernelSymbols, Reason> {
        let symbols = self.symbols.get_or_init(|| self.find_symbols());
        symbols.as_deref().map_err(|&reason| reason)
    }

    fn find_symbols(&self) -> Result<Arc<KernelSymbols>, Reason> {
        match self.listed_symbols() {
            Ok(symbols) => Ok(symbols),
            Err(reason) => {
                let carried = self.resolver.carried_kernel().ok_or(reason)?;
                Ok(Arc::new(KernelSymbols::of_table(carried)))
            }
        }
    }

    /// The kernel's own symbols, from a list of the recording's boot. The files of a long recording all need the same.
    fn listed_symbols(&self) -> Result<Arc<KernelSymbols>, Reason> {
        static LATEST: Mutex<Option<(LoadedKernel, Arc<KernelSymbols>)>> = Mutex::new(None);
        let position = self.position()?;
        let facts = &self.resolver.session.facts;
        let kernel = LoadedKernel {
            hostname: facts.hostname.clone(),
            os_release: facts.os_release.clone(),
            build_id: self.resolver.provenance().kernel_build_id,
            span: Span::sized(position.base, position.size),
        };
        if let Some((known, symbols)) = &*lock(&LATEST)
            && *known == kernel
        {
            return Ok(symbols.clone());
        }

        // Only modules change during a boot, and the store's list is much quicker to read than the kernel's.
        let list = match self.stored_kallsyms() {
            Some(list) => list,
            None => self.kallsyms()?,
        };
        let symbols = Arc::new(KernelSymbols::of_list(&Kallsyms::parse(&list), 0));
        if kernel.build_id.is_some() || kernel.os_release.is_some() {
            *lock(&LATEST) = Some((kernel, symbols.clone()));
        }
        Ok(symbols)
    }

    fn listed_modules(&self) -> &ListedModules {
        self.listed_modules.get_or_init(|| match self.kallsyms() {
            Ok(list) => ListedModules::of(&Kallsyms::parse(&list)),
            Err(_) => ListedModules::default(),
        })
    }

    /// Reads the symbols now, and not when the first is needed.
    pub fn load(&self) {
        _ = self.symbols();
    }

    /// The functions of a module, by their distance from its start.
    pub fn module(&self, id: MapId) -> Result<Arc<SymbolTable>, Reason> {
        self.modules.get(id, || self.find_module(id))
    }

    fn find_module(&self, id: MapId) -> Result<Arc<SymbolTable>, Reason> {
        let record = &self.resolver.timeline().map(id).record;
        // An earlier run of ours has given the module an entry in perf's cache.
        if let FileId::Build(build_id) = record.file
            && build_id.is_derived()
        {
            let entry = self
                .resolver
                .evidence
                .entry(build_id)
                .ok_or(Reason::OtherMachine)?;
            return Ok(entry.table().clone());
        }
        let name = module::name_of(&record.name);
        let scanned = self.resolver.module_symbols(id);
        let carried = self.resolver.carried_module(id);
        match (scanned, carried) {
            (Some(Ok(scanned)), _) => {
                let table = Kallsyms::parse(scanned.lines.as_bytes()).table(&name);
                let table = relative(&table, record.span);
                Ok(Arc::new(if scanned.is_proven {
                    table
                } else {
                    marked(&table)
                }))
            }
            (_, Some(carried)) => Ok(carried),
            (Some(Err(reason)), None) => Err(reason),
            (None, None) => {
                // If the kernel itself has no symbols, that is the more telling reason.
                self.symbols()?;
                let table = self
                    .listed_modules()
                    .at(&name, record.span)
                    .ok_or(Reason::OtherBoot)?;
                Ok(Arc::new(relative(table, record.span)))
            }
        }
    }

    /// The library that holds a kernel address, and the function there.
    pub fn resolve(&self, map: Option<MapId>, addr: ProcessAddr) -> (Name, KernelFunction) {
        let Some(id) = map else {
            return self.resolve_in_core(addr);
        };
        let mapped = self.resolver.timeline().map(id);
        let start = mapped.record.span.start;
        // Code that came to be at run time has its symbol in its record, and none once it has been removed.
        match mapped.record.name.strip_prefix(Timeline::SYMBOL) {
            Some([]) => unlisted(),
            Some(symbol) => (
                Name::new("[bpf]"),
                Ok((Name::new(symbol).to_string(), start)),
            ),
            None if mapped.is_module() => {
                let function = self
                    .module(id)
                    .and_then(|table| function_at(&table, start.0, addr));
                (module::name_of(&mapped.record.name), function)
            }
            None => self.resolve_in_core(addr),
        }
    }

    fn resolve_in_core(&self, addr: ProcessAddr) -> (Name, KernelFunction) {
        let symbols = match self.symbols() {
            Ok(symbols) => symbols,
            Err(reason) => {
                log::warn(format!(
                    "kernel frames stay unknown: {reason}; {}",
                    reason.advice()
                ));
                return (Name::new(KERNEL), Err(reason));
            }
        };
        match function_at(&symbols.core, symbols.shift, addr) {
            Err(_) if !symbols.spans(addr) => unlisted(),
            function => (Name::new(KERNEL), function),
        }
    }

    /// The other names of the function at `start`.
    pub fn aliases(&self, start: ProcessAddr) -> Vec<String> {
        let Ok(symbols) = self.symbols() else {
            return Vec::new();
        };
        names_at(
            &symbols.aliases,
            ElfAddr(start.0.wrapping_sub(symbols.shift)),
        )
    }
}

fn open_given(path: &Path) -> error::Result<Blob> {
    Root::HOST
        .open(path)
        .context(|| format!("cannot open {}", path.display()))
}

/// The function at `addr`, in a table whose addresses are `shift` lower than the recording's.
fn function_at(table: &SymbolTable, shift: u64, addr: ProcessAddr) -> KernelFunction {
    let entry = table
        .find(ElfAddr(addr.0.wrapping_sub(shift)))
        .ok_or(Reason::NoSymbol)?;
    let name = table.label(entry, &Name::new("vmlinux")).into_owned();
    Ok((name, ProcessAddr(entry.span.start.0.wrapping_add(shift))))
}

fn unlisted() -> (Name, KernelFunction) {
    (Name::new(UNLISTED), Err(Reason::UnseenKernelCode))
}
