//! What stock perf does when it is left alone.
//!
//! It takes a mapping's build ID from the record, the header or the file at the path, and then the
//! first symbol table among its cache's files for that ID and the file at the path.

use super::own_names::symbol_file;
use crate::base::mapping::{Backing, DELETED};
use crate::base::reason::Reason;
use crate::perfdata::map_lookup::{reads_map, reads_map_for};
use crate::perfdata::record::{FileId, Mmap};
use crate::perfdata::recording::timeline::MapId;
use crate::resolve::snapshot::Region;
use crate::resolve::{Resolution, Resolver};
use crate::symbols::elf::Elf;
use crate::symbols::elf::compare::{same_code, same_program};
use crate::symbols::mapped_binary::MappedBinary;
use crate::sys::blob::Blob;
use crate::sys::fs::Root;
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PerfVisibility {
    /// It reads the right file.
    Sees,
    /// It finds no file, or we cannot show that it does.
    Blind,
    /// It may read another file.
    Misled,
}

/// What `perf report` and `perf script` would make of a mapping if we left its record alone.
pub(crate) fn visibility(resolver: &Resolver<'_>, id: MapId) -> PerfVisibility {
    let mapped = resolver.timeline().map(id);
    let record = &mapped.record;
    if let FileId::Build(entry) = record.file
        && entry.is_derived()
    {
        return match resolver.evidence.entry(entry) {
            Some(_) => PerfVisibility::Sees,
            None => PerfVisibility::Blind,
        };
    }
    match record.backing() {
        Backing::Vdso => vdso_visibility(resolver, record),
        _ if id.is_jit() => PerfVisibility::Blind,
        _ if reads_map(record) && resolver.perf_may_misread_map(mapped.space) => {
            PerfVisibility::Misled
        }
        Backing::File if !reads_map(record) => file_visibility(resolver, id),
        _ => PerfVisibility::Blind,
    }
}

fn vdso_visibility(resolver: &Resolver<'_>, record: &Mmap) -> PerfVisibility {
    if !resolver.is_local() {
        return PerfVisibility::Blind;
    }
    // perf reads its own vDSO, for a 32-bit process too.
    if record.span.start.0 <= u64::from(u32::MAX) {
        return PerfVisibility::Misled;
    }
    match resolver.stated_build_id(record) {
        // Once it has a build ID for the vDSO, it looks only in its cache.
        Some(id) if !resolver.evidence.in_cache(id).has_vdso => PerfVisibility::Blind,
        _ => PerfVisibility::Sees,
    }
}

/// The files that perf would try for a mapping.
struct PerfSources {
    /// Whether perf is sure to go by a build ID from the record or the header.
    has_build_id: bool,
    /// Whether the host has any file at the mapping's path.
    is_path_taken: bool,
    /// That file, unless perf would refuse it for its build ID.
    on_host: Option<Elf>,
    cached_binary: Option<Elf>,
    cached_debug_file: Option<Elf>,
}

impl PerfSources {
    fn of(resolver: &Resolver<'_>, record: &Mmap) -> Self {
        let stated = resolver.stated_build_id(record);
        let at_path = resolver.evidence.on_host(&record.name);
        // Of several files that have had one path, perf gives the header's build ID to only one.
        let is_own = matches!(record.file, FileId::Build(_)) || !resolver.shares_its_path(record);
        let mut sources = Self {
            has_build_id: stated.is_some() && is_own,
            is_path_taken: at_path.is_some(),
            on_host: None,
            cached_binary: None,
            cached_debug_file: None,
        };
        let mut build_id = stated;
        if let Some(file) = &at_path
            && let Ok(elf) = &file.elf
            && stated.is_none_or(|id| elf.has_build_id(id))
        {
            build_id = stated.or(elf.build_id);
            sources.on_host = Some(elf.clone());
        }
        if let Some(id) = build_id {
            let cached = resolver.evidence.in_cache(id);
            if let Some(file) = &cached.binary {
                sources.cached_binary = file.elf.as_ref().ok().cloned();
            }
            sources.cached_debug_file = cached.debug.clone();
        }
        sources
    }

    /// Whether each of them is one of the files that we take a binary's names from.
    fn all_belong_to(&self, code: &MappedBinary) -> bool {
        let files = [&self.on_host, &self.cached_binary, &self.cached_debug_file];
        for file in files.into_iter().flatten() {
            if !code.binary.blobs().any(|ours| ours.is_copy_of(&file.blob)) {
                return false;
            }
        }
        true
    }
}

fn file_visibility(resolver: &Resolver<'_>, id: MapId) -> PerfVisibility {
    let record = &resolver.timeline().map(id).record;
    let resolutions = resolver.resolutions(id);
    let sources = PerfSources::of(resolver, record);
    if let [whole] = &resolutions.0[..]
        && let Ok(code) = &whole.outcome
    {
        return known_file_visibility(resolver, record, code, &sources);
    }
    // We cannot tell which file it was, so any that perf finds may be another.
    if sources.on_host.is_some()
        || sources.cached_binary.is_some()
        || may_open_another_in_its_root(record, &resolutions.0, &sources)
        // A cached debug file is all that perf needs, and we cannot check it without the binary.
        || resolver.has_doubtful_build_id(id)
    {
        PerfVisibility::Misled
    } else {
        PerfVisibility::Blind
    }
}

fn known_file_visibility(
    resolver: &Resolver<'_>,
    record: &Mmap,
    code: &MappedBinary,
    sources: &PerfSources,
) -> PerfVisibility {
    if !sources.all_belong_to(code) {
        return PerfVisibility::Misled;
    }
    // While a container runs, perf opens the path there. Only a build ID keeps it from a file that has come since.
    let is_at_path = sources.on_host.is_some()
        && (sources.has_build_id || !resolver.is_in_container(record.pid));
    // perf 7.3 unwinds nothing if the host has another file at the path.
    let breaks_unwinding = resolver.session.facts.events.copy_stacks()
        && sources.is_path_taken
        && sources.on_host.is_none();
    // perf's own copy serves whether or not the container still runs.
    let is_cached = sources.has_build_id
        && sources.cached_binary.is_some()
        && code.name == record.name
        && !breaks_unwinding;
    if (is_at_path || is_cached) && code.in_root && code.offset == record.offset {
        PerfVisibility::Sees
    } else {
        PerfVisibility::Blind
    }
}

/// While a process lives, perf opens the path in its mount namespace. We may have found a file there that is not, or
/// may not be, the mapped one.
fn may_open_another_in_its_root(
    record: &Mmap,
    resolutions: &[Resolution],
    sources: &PerfSources,
) -> bool {
    if record.name.ends_with(DELETED.as_bytes()) {
        return false;
    }
    resolutions.iter().any(|part| match &part.outcome {
        Err(miss) if miss.reason == Reason::Mismatch => !sources.has_build_id,
        Err(miss) => miss.reason == Reason::Unproven,
        Ok(_) => false,
    })
}

/// Whether perf would read the right names for a running process's region. `has_map` is whether it
/// will read a map that has them.
pub(crate) fn sees_live(region: &Region, has_map: bool) -> bool {
    let by_map = has_map && reads_map_for(&region.mapping);
    match &region.outcome {
        Ok(code) => code.in_root || by_map,
        Err(_) => false,
    }
}

/// What `perf top` makes of a running process's region.
///
/// Unlike `perf report`, it never reads symbols in the process's mount namespace. It tries to, but on
/// a thread that shares its root directory with another, and the kernel refuses `setns` to such a
/// thread. It then opens the host's file at the mapping's path.
pub(crate) fn top_visibility(region: &Region) -> PerfVisibility {
    match region.mapping.backing() {
        Backing::File => {}
        Backing::Vdso if sees_live(region, false) => return PerfVisibility::Sees,
        _ => return PerfVisibility::Blind,
    }
    let Ok(on_host) = Root::HOST.open(region.mapping.name.as_path()) else {
        return PerfVisibility::Blind;
    };
    match region.outcome.as_ref().ok().and_then(MappedBinary::elf) {
        Some(mapped) if has_names_for(&on_host, &mapped.blob.whole_file()) => PerfVisibility::Sees,
        _ => PerfVisibility::Misled,
    }
}

/// Whether the names that perf reads from `on_host` are right for the code of `mapped`.
pub(crate) fn has_names_for(on_host: &Blob, mapped: &Blob) -> bool {
    if on_host.is_copy_of(mapped) {
        return true;
    }
    let Ok(on_host) = Elf::parse(on_host.clone()) else {
        return false;
    };
    let Ok(mapped) = Elf::parse(mapped.clone()) else {
        return false;
    };
    // One may be a stripped copy of the other. Two builds that differ only in their names can share
    // a build ID, so the ID shows nothing if each has a symbol table.
    let one_is_stripped = on_host.has_symtab() != mapped.has_symtab();
    one_is_stripped
        && mapped.build_id.is_some()
        && same_program(&on_host, &mapped)
        && same_code(&on_host, &mapped)
}

/// The binaries for which perf would take the file at `path` as a debug file, going by their paths alone.
pub(crate) fn binaries_served_by(path: &Path) -> Vec<PathBuf> {
    let mut binaries = Vec::new();
    if let Ok(rest) = path.strip_prefix("/usr/lib/debug") {
        let binary = Path::new("/").join(rest);
        if binary.extension().is_some_and(|end| end == "debug") {
            binaries.push(binary.with_extension(""));
        }
        binaries.push(binary);
    }
    if let Some(directory) = path.parent()
        && directory.ends_with(".debug")
        && let Some(name) = path.file_name()
    {
        binaries.push(directory.with_file_name(name));
    }
    binaries
}

/// Whether we have a source of names that perf cannot read, or cannot find.
pub(crate) fn perf_lacks_names(code: &MappedBinary) -> bool {
    let Some(file) = symbol_file(&code.binary) else {
        return false;
    };
    if file.has_symtab() {
        return false;
    }
    file.section(".go.buildinfo").is_some()
        || file.section(".gnu_debugdata").is_some()
        || file.has_dwarf()
        || !code.binary.debug().files.is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn perf_finds_debug_files_by_a_binary_s_path() {
        let app = PathBuf::from("/bin/app");
        for debug_file in [
            "/usr/lib/debug/bin/app",
            "/usr/lib/debug/bin/app.debug",
            "/bin/.debug/app",
        ] {
            assert!(binaries_served_by(debug_file.as_ref()).contains(&app));
        }
        assert!(binaries_served_by(&app).is_empty());
    }
}
