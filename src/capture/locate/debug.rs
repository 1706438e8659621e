//! Finds a binary's separate debug file, its dwz supplement and its split DWARF.

use super::archives::WantedFile;
use super::named::Hints;
use super::slow::SlowSearch;
use super::surroundings::Surroundings;
use super::verify;
use crate::base::id::BuildId;
use crate::base::text::Name;
use crate::store::perf_cache::{BINARY, PerfCache, SYMBOLS};
use crate::symbols::elf::Elf;
use crate::symbols::elf::compare::same_program;
use crate::symbols::{self, DebugFiles, LazyPackaging};
use crate::sys::fs::Root;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Where distributions install debug files.
const SYSTEM: &str = "/usr/lib/debug";

/// Says whether a file is the one that is looked for.
type Accept<'a> = &'a dyn Fn(&Elf) -> bool;

/// A search that can run later, when the process may be gone, since it holds the roots open.
pub(super) struct DebugSearch {
    hints: Arc<Hints>,
    elf: Elf,
    /// The binary's path, as each of the roots may spell it.
    paths: Vec<PathBuf>,
    /// The roots to look in before the host's.
    roots: Vec<Root>,
    /// Whether perf, too, would look on the host.
    perf_uses_host: bool,
    /// The files that the user named and that have more than the binary.
    richer: Vec<Elf>,
    cache: PerfCache,
}

/// A file that has been found, and where.
struct FoundFile {
    elf: Elf,
    path: PathBuf,
    /// Whether it is in one of the host's usual places, which perf knows too.
    is_in_usual_place: bool,
}

impl DebugSearch {
    pub fn new(
        hints: &Arc<Hints>,
        cache: &PerfCache,
        elf: &Elf,
        path: &Name,
        around: &Surroundings,
    ) -> Self {
        let mut richer = hints.copies_of(elf);
        richer.retain(|copy| copy.blob.key() != elf.blob.key() && has_more_than(copy, elf));

        let mut roots = Vec::new();
        if let Some(Ok(own)) = around.root()
            && around.is_foreign()
            && around.sandbox.is_none()
        {
            roots.push(own.clone());
        }
        roots.extend(around.gofers().iter().map(|gofer| gofer.root.clone()));
        roots.extend_from_slice(&hints.sibling_roots);
        roots.extend(hints.symfs.iter().map(|symfs| symfs.root.clone()));

        let mut paths = vec![
            around.own_path(path).as_path().to_owned(),
            path.as_path().to_owned(),
        ];
        paths.dedup();
        for image in &hints.images {
            roots.push(image.root.clone());
            // Every binary is found before the first search runs, so one pass over a layer serves them all.
            let by_build_id = elf.build_id.map(build_id_path);
            for path in paths.iter().chain(&by_build_id) {
                image.expect(path);
            }
        }
        Self {
            hints: hints.clone(),
            elf: elf.clone(),
            paths,
            roots,
            perf_uses_host: !around.is_foreign(),
            richer,
            cache: cache.clone(),
        }
    }

    pub fn roots(&self) -> &[Root] {
        &self.roots
    }

    /// Adds what is missing from the debug files that have been `found` already.
    pub fn run(mut self, mut found: DebugFiles, packaging: &LazyPackaging) -> DebugFiles {
        found.perf_finds &= self.richer.is_empty();
        found.files.append(&mut self.richer);
        // The paths that a link in the DWARF may be relative to.
        let mut bases = self.paths.clone();
        let name = self.paths.first().map(|path| Name::of_path(path));
        let slow = &self.hints.slow;
        let slow = slow.for_binary(self.elf.build_id, name.unwrap_or_default(), packaging);
        if found.with_dwarf(&self.elf).is_none()
            && let Some(located) = self.separate(slow.as_ref())
            && (found.files.is_empty() || located.elf.has_dwarf())
        {
            found.perf_finds =
                found.files.is_empty() && located.is_in_usual_place && self.perf_uses_host;
            found.files.push(located.elf);
            bases.insert(0, located.path);
        }
        let Some(dwarf) = found.with_dwarf(&self.elf).cloned() else {
            return found;
        };
        if found.supplement.is_none() {
            found.supplement = self.supplement(&dwarf, &bases, slow.as_ref());
        }
        if found.split.is_empty() {
            found.split = self.split(&dwarf, &bases);
        }
        found
    }

    /// The binary's separate debug file, or a copy of the binary that is not stripped.
    fn separate(&self, slow: Option<&SlowSearch<'_>>) -> Option<FoundFile> {
        let link = self.elf.debug_link().filter(|(name, _)| is_file_name(name));
        let paths = debug_paths(&self.paths, link.as_ref().map(|(name, _)| name.as_path()));
        if let Some(copy) = self.unstripped_copy() {
            return Some(copy);
        }
        let Some(id) = self.elf.build_id else {
            let (name, crc) = link?;
            let accept = |file: &Elf| self.is_useful(file) && verify::has_checksum(file, crc);
            return self
                .by_path(&paths, &accept)
                .or_else(|| in_slow_sources(slow?, WantedFile::Linked(&name), &accept));
        };
        let accept = |file: &Elf| {
            self.is_useful(file)
                && file.build_id == Some(id)
                && verify::may_describe(file, &self.elf)
        };
        self.by_build_id(id, &paths, &accept)
            .or_else(|| in_slow_sources(slow?, WantedFile::DebugFile(id), &accept))
            .or_else(|| self.in_perf_cache(id, &accept))
    }

    /// Whether `file` could add to the binary's names.
    fn is_useful(&self, file: &Elf) -> bool {
        let has_more = file.has_dwarf() || (file.has_symtab() && !self.elf.has_symtab());
        has_more && file.machine == self.elf.machine
    }

    /// The binary itself, unstripped, at its own path in another root.
    fn unstripped_copy(&self) -> Option<FoundFile> {
        if self.roots.is_empty() && self.hints.debug_dirs.is_empty() {
            return None;
        }
        self.by_path(&self.paths, &|file| {
            self.is_useful(file)
                && same_program(file, &self.elf)
                && verify::may_describe(file, &self.elf)
        })
    }

    fn supplement(
        &self,
        dwarf: &Elf,
        bases: &[PathBuf],
        slow: Option<&SlowSearch<'_>>,
    ) -> Option<Elf> {
        let (name, id) = dwarf.supplement_link()?;
        let directories = bases.iter().filter_map(|base| base.parent());
        let paths: Vec<_> = directories
            .map(|directory| directory.join(name.as_path()))
            .collect();
        let accept = |file: &Elf| file.supplement_id().as_ref() == Some(&id);
        let id = BuildId::new(&id)?;
        let located = self
            .by_build_id(id, &paths, &accept)
            .or_else(|| in_slow_sources(slow?, WantedFile::Supplement(id), &accept))?;
        Some(located.elf)
    }

    /// The `.dwp` package, or else each unit's `.dwo` file.
    fn split(&self, dwarf: &Elf, bases: &[PathBuf]) -> Vec<Elf> {
        let units = symbols::split_units(dwarf);
        if units.is_empty() {
            return Vec::new();
        }
        let packages: Vec<_> = bases
            .iter()
            .map(|base| base.with_added_extension("dwp"))
            .collect();
        if let Some(package) =
            self.by_path(&packages, &|file| file.section(".debug_cu_index").is_some())
        {
            return vec![package.elf];
        }
        let mut objects = Vec::new();
        for (id, path) in units {
            // It may have been moved from where it was built to beside the binary.
            let mut paths = vec![path.as_path().to_owned()];
            paths.extend(
                bases
                    .iter()
                    .map(|base| base.with_file_name(path.base().as_path())),
            );
            if let Some(object) = self.by_path(&paths, &|file| symbols::split_id(file) == Some(id))
            {
                objects.push(object.elf);
            }
        }
        objects
    }

    /// The first file at one of `paths` that `accept` takes: in each root, under each `--debug-dir`, or on the host.
    fn by_path(&self, paths: &[PathBuf], accept: Accept<'_>) -> Option<FoundFile> {
        for root in &self.roots {
            if let Some(located) = in_root(root, paths, accept) {
                return Some(located);
            }
        }
        for directory in &self.hints.debug_dirs {
            if let Some(located) = in_debug_dir(&directory.path, paths, accept) {
                return Some(located);
            }
        }
        Some(FoundFile {
            is_in_usual_place: true,
            ..in_root(&Root::HOST, paths, accept)?
        })
    }

    /// The same in `.build-id` and at `more_paths`, and then anywhere under a `--debug-dir`.
    fn by_build_id(
        &self,
        id: BuildId,
        more_paths: &[PathBuf],
        accept: Accept<'_>,
    ) -> Option<FoundFile> {
        let mut paths = vec![build_id_path(id)];
        paths.extend_from_slice(more_paths);
        if let Some(located) = self.by_path(&paths, accept) {
            return Some(located);
        }
        for directory in &self.hints.debug_dirs {
            for path in directory.with_build_id(id) {
                if let Some(located) = open_of_any_size(path.as_path(), accept) {
                    return Some(located);
                }
            }
        }
        None
    }

    fn in_perf_cache(&self, id: BuildId, accept: Accept<'_>) -> Option<FoundFile> {
        let mut cached = [BINARY, SYMBOLS]
            .into_iter()
            .filter_map(|name| self.cache.elf(id, name));
        Some(FoundFile {
            elf: cached.find(accept)?,
            path: self.cache.link(id).join(SYMBOLS),
            is_in_usual_place: true,
        })
    }
}

fn in_slow_sources(
    slow: &SlowSearch<'_>,
    wanted: WantedFile<'_>,
    accept: Accept<'_>,
) -> Option<FoundFile> {
    for path in slow.in_archives(wanted) {
        if let Some(located) = open_of_any_size(path, accept) {
            return Some(located);
        }
    }
    match wanted {
        WantedFile::DebugFile(id) | WantedFile::Supplement(id) => {
            open_of_any_size(&slow.fetch(id)?, accept)
        }
        WantedFile::Linked(_) => None,
    }
}

fn has_more_than(copy: &Elf, binary: &Elf) -> bool {
    (copy.has_symtab() && !binary.has_symtab()) || (copy.has_dwarf() && !binary.has_dwarf())
}

fn is_file_name(name: &Name) -> bool {
    !name.is_empty() && !name.contains(&b'/')
}

fn build_id_path(id: BuildId) -> PathBuf {
    format!("{SYSTEM}/.build-id/{}.debug", id.as_path()).into()
}

/// The same path below [`SYSTEM`].
fn below_system(path: &Path) -> PathBuf {
    Path::new(SYSTEM).join(path.strip_prefix("/").unwrap_or(path))
}

/// Where the debug file of a binary at one of `paths` may be. `link` is the name in its `.gnu_debuglink`.
fn debug_paths(paths: &[PathBuf], link: Option<&Path>) -> Vec<PathBuf> {
    let mut all = Vec::new();
    if let Some(link) = link {
        for directory in paths.iter().filter_map(|path| path.parent()) {
            all.push(directory.join(link));
            all.push(directory.join(".debug").join(link));
            all.push(below_system(directory).join(link));
        }
    }
    // These are where Fedora, Ubuntu and OpenEmbedded put them, and so where perf looks too.
    for path in paths {
        let name = path.file_name().unwrap_or_default();
        all.push(below_system(path).with_added_extension("debug"));
        all.push(below_system(path));
        all.push(path.with_file_name(".debug").join(name));
    }
    all
}

fn in_root(root: &Root, paths: &[PathBuf], accept: Accept<'_>) -> Option<FoundFile> {
    let mut absolute = paths.iter().filter(|path| path.is_absolute());
    absolute.find_map(|path| open(root, path, accept))
}

/// A `--debug-dir` may stand for [`SYSTEM`] or for a root, or it may hold the files with no directories.
fn in_debug_dir(directory: &Path, paths: &[PathBuf], accept: Accept<'_>) -> Option<FoundFile> {
    for path in paths {
        let relative = path.strip_prefix(SYSTEM).or(path.strip_prefix("/")).ok();
        let name = path.file_name().map(Path::new);
        for inside in relative.into_iter().chain(name) {
            if let Some(located) = open(&Root::HOST, &directory.join(inside), accept) {
                return Some(located);
            }
        }
    }
    None
}

fn open(root: &Root, path: &Path, accept: Accept<'_>) -> Option<FoundFile> {
    let file = root.open(path).ok()?;
    if_accepted(verify::elf_file(Ok(file)).ok()?, path, accept)
}

/// Opens a file on the host that the user or debuginfod has offered for this very build ID.
fn open_of_any_size(path: &Path, accept: Accept<'_>) -> Option<FoundFile> {
    let elf = Root::HOST.open(path).and_then(Elf::parse).ok()?;
    if_accepted(elf, path, accept)
}

fn if_accepted(elf: Elf, path: &Path, accept: Accept<'_>) -> Option<FoundFile> {
    if !accept(&elf) {
        return None;
    }
    Some(FoundFile {
        elf,
        path: path.to_owned(),
        is_in_usual_place: false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_debug_link_is_tried_before_the_distributions_paths() {
        let expected = [
            "/bin/app.dbg",
            "/bin/.debug/app.dbg",
            "/usr/lib/debug/bin/app.dbg",
            "/usr/lib/debug/bin/app.debug",
            "/usr/lib/debug/bin/app",
            "/bin/.debug/app",
        ]
        .map(PathBuf::from);
        let paths = [PathBuf::from("/bin/app")];
        assert_eq!(debug_paths(&paths, Some(Path::new("app.dbg"))), expected);
        assert_eq!(debug_paths(&paths, None), expected[3..]);
    }
}
