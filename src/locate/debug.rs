//! Separate debug files, dwz supplements and split DWARF.

use super::{Hints, Surroundings, debuginfod};
use crate::elf::Elf;
use crate::elf::compare::{same_code, same_program};
use crate::id::BuildId;
use crate::store::perf_cache::{BINARY, PerfCache, SYMBOLS};
use crate::symbols::{self, DebugFiles};
use crate::sys::fs::{self, Root};
use crate::text::Name;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const SYSTEM: &str = "/usr/lib/debug";

/// A search that can run later, when the process may be gone: it holds the roots open.
pub(super) struct Search {
    hints: Arc<Hints>,
    elf: Elf,
    /// The binary's path, as each of the roots may spell it.
    paths: Vec<PathBuf>,
    /// The host's comes last.
    roots: Vec<Root>,
    /// Whether perf, too, would look on the host.
    perf_uses_host: bool,
    /// The files that the user named and that have more than the binary.
    richer: Vec<Elf>,
    cache: PerfCache,
}

/// Where a file was found.
struct Hit {
    elf: Elf,
    path: PathBuf,
    on_host: bool,
}

impl Search {
    pub fn new(hints: &Arc<Hints>, cache: &PerfCache, elf: &Elf, path: &Name, around: &Surroundings) -> Self {
        let copies = hints.copies_of(elf).into_iter().filter(|copy| copy.blob.key() != elf.blob.key());
        let richer: Vec<_> = copies
            .filter(|copy| (copy.has_symtab() && !elf.has_symtab()) || (copy.has_dwarf() && !elf.has_dwarf()))
            .collect();
        let own = around
            .root()
            .filter(|_| around.is_foreign() && around.sandbox.is_none())
            .and_then(|root| root.as_ref().ok());
        let gofers = around.gofers().iter().map(|(_, root)| root);
        let given = hints.sibling_roots.iter().chain(hints.symfs.iter().map(|(_, root)| root));
        let roots = own.into_iter().chain(gofers).chain(given).cloned().chain([Root::HOST]).collect();
        let mut paths = vec![around.own_path(path).as_path().to_owned(), path.as_path().to_owned()];
        paths.dedup();
        let (hints, cache, perf_uses_host) = (hints.clone(), cache.clone(), !around.is_foreign());
        Self { hints, elf: elf.clone(), paths, roots, perf_uses_host, richer, cache }
    }

    pub fn run(mut self, mut found: DebugFiles) -> DebugFiles {
        found.perf_finds &= self.richer.is_empty();
        found.files.append(&mut self.richer);
        let mut homes = self.paths.clone();
        if found.with_dwarf(&self.elf).is_none()
            && let Some(hit) = self.separate()
            && (found.files.is_empty() || hit.elf.has_dwarf())
        {
            found.perf_finds = found.files.is_empty() && hit.on_host && self.perf_uses_host;
            found.files.push(hit.elf);
            homes.insert(0, hit.path);
        }
        let Some(dwarf) = found.with_dwarf(&self.elf).cloned() else { return found };
        if found.supplement.is_none() {
            found.supplement = self.supplement(&dwarf, &homes);
        }
        if found.split.is_empty() {
            found.split = self.split(&dwarf, &homes);
        }
        found
    }

    /// The first file that `accept` takes: at `paths` in each root, or under a `--debug-dir`.
    fn find(&self, paths: &[PathBuf], accept: &dyn Fn(&Elf) -> bool) -> Option<Hit> {
        let open = |root: &Root, path: PathBuf, on_host: bool| {
            let elf = Elf::parse(root.open(&path).ok()?).ok();
            Some(Hit { elf: elf.filter(|elf| !fs::is_oversized(&elf.blob) && accept(elf))?, path, on_host })
        };
        let in_root = |root: &Root, on_host: bool| {
            paths.iter().filter(|path| path.is_absolute()).find_map(|path| open(root, path.clone(), on_host))
        };
        let (host, others) = self.roots.split_last()?;
        let in_debug_dir = |folder: &Path| {
            let relative = |path: &'_ PathBuf| {
                [
                    path.strip_prefix(SYSTEM).or(path.strip_prefix("/")).ok().map(Path::to_owned),
                    path.file_name().map(PathBuf::from),
                ]
            };
            paths.iter().flat_map(relative).flatten().find_map(|path| open(host, folder.join(path), false))
        };
        (others.iter().find_map(|root| in_root(root, false)))
            .or_else(|| self.hints.debug_dirs.iter().find_map(|folder| in_debug_dir(&folder.path)))
            .or_else(|| in_root(host, true))
    }

    /// By build ID, in every way that one can be looked up.
    fn by_build_id(&self, id: BuildId, more: &[PathBuf], accept: &dyn Fn(&Elf) -> bool) -> Option<Hit> {
        let paths = [&[format!("{SYSTEM}/.build-id/{}.debug", id.as_path()).into()], more].concat();
        self.find(&paths, accept).or_else(|| {
            let listed = self
                .hints
                .debug_dirs
                .iter()
                .flat_map(|folder| folder.with_build_id(id))
                .map(|path| path.as_path().to_owned());
            let mut paths = listed.chain(std::iter::once_with(|| debuginfod::fetch(id)).flatten());
            paths.find_map(|path| {
                Some(Hit { elf: Elf::parse(Root::HOST.open(&path).ok()?).ok().filter(accept)?, path, on_host: false })
            })
        })
    }

    fn separate(&self) -> Option<Hit> {
        let link = self.elf.debug_link().filter(|(name, _)| !name.is_empty() && !name.contains(&b'/'));
        let beside = |(name, _): &(Name, u32)| {
            let folders = self.paths.iter().filter_map(|path| path.parent());
            let folders = folders.flat_map(|folder| {
                [
                    folder.into(),
                    folder.join(".debug"),
                    Path::new(SYSTEM).join(folder.strip_prefix("/").unwrap_or(folder)),
                ]
            });
            folders.map(|folder: PathBuf| folder.join(name.as_path())).collect::<Vec<_>>()
        };
        // Where Fedora, Ubuntu and OpenEmbedded put them, and so where perf looks too.
        let by_path = self.paths.iter().flat_map(|path| {
            let below = Path::new(SYSTEM).join(path.strip_prefix("/").unwrap_or(path));
            let beside = path.with_file_name(".debug").join(path.file_name().unwrap_or_default());
            [below.with_added_extension("debug"), below, beside]
        });
        let linked: Vec<_> = link.iter().flat_map(beside).chain(by_path).collect();
        let useful = |file: &Elf| {
            (file.has_dwarf() || (file.has_symtab() && !self.elf.has_symtab())) && file.machine == self.elf.machine
        };
        // Another root may have the binary itself, unstripped.
        let elsewhere = self.roots.len() > 1 || !self.hints.debug_dirs.is_empty();
        let copy = elsewhere
            .then(|| {
                self.find(&self.paths, &|file| {
                    useful(file) && same_program(file, &self.elf) && may_describe(file, &self.elf)
                })
            })
            .flatten();
        copy.or_else(|| match self.elf.build_id {
            Some(id) => {
                let is_it = |file: &Elf| useful(file) && file.build_id == Some(id) && may_describe(file, &self.elf);
                let cached = || [BINARY, SYMBOLS].into_iter().find_map(|name| self.cache.elf(id, name).filter(is_it));
                let in_cache = |elf| Hit { elf, path: self.cache.link(id).join(SYMBOLS), on_host: true };
                self.by_build_id(id, &linked, &is_it).or_else(|| cached().map(in_cache))
            }
            None => self.find(&linked, &|file| {
                useful(file) && link.as_ref().is_some_and(|(_, sum)| checksum(file) == Some(*sum))
            }),
        })
    }

    fn supplement(&self, dwarf: &Elf, homes: &[PathBuf]) -> Option<Elf> {
        let (name, id) = dwarf.supplement_link()?;
        let paths: Vec<_> = homes.iter().filter_map(|home| Some(home.parent()?.join(name.as_path()))).collect();
        Some(self.by_build_id(BuildId::new(&id)?, &paths, &|file| file.supplement_id().as_ref() == Some(&id))?.elf)
    }

    fn split(&self, dwarf: &Elf, homes: &[PathBuf]) -> Vec<Elf> {
        let units = symbols::split_units(dwarf);
        let packages: Vec<_> =
            homes.iter().filter(|_| !units.is_empty()).map(|home| home.with_added_extension("dwp")).collect();
        if let Some(package) = self.find(&packages, &|file| file.section(".debug_cu_index").is_some()) {
            return vec![package.elf];
        }
        let object = |(id, path): (_, Name)| {
            let moved = homes.iter().map(|home| home.with_file_name(path.base().as_path()));
            let paths: Vec<_> = [path.as_path().to_owned()].into_iter().chain(moved).collect();
            Some(self.find(&paths, &|file| symbols::split_id(file) == Some(id))?.elf)
        };
        units.into_iter().filter_map(object).collect()
    }
}

/// Builds can share an ID, so a debug file must have the binary's code too, or at least its layout.
fn may_describe(file: &Elf, binary: &Elf) -> bool {
    let text = |elf: &Elf| elf.sections.iter().find(|section| section.name == ".text").map(|text| text.size);
    if file.has_code() { same_code(file, binary) } else { text(binary).is_none() || text(file) == text(binary) }
}

fn checksum(file: &Elf) -> Option<u32> {
    let mut hasher = crc32fast::Hasher::new();
    let add = |chunk: &[u8]| {
        hasher.update(chunk);
        Ok(())
    };
    file.blob.whole_file().for_each_chunk(add).ok()?;
    Some(hasher.finalize())
}
