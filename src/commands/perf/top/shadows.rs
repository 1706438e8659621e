//! Names for the code that is mapped when perf top starts.
//!
//! perf learns of that code from `/proc/PID/task/PID/maps`. A *shadow* is a file of ours that covers
//! that one in perf's namespace, and has the path of a symbol file for each binary.

use crate::base::addr::overlapping;
use crate::base::error::{Context, Result};
use crate::base::id::{Inode, Pid};
use crate::base::mapping::{Backing, Mapping, UNVERIFIED};
use crate::base::text::Name;
use crate::capture::env::Env;
use crate::capture::map::MapContent;
use crate::capture::scan::ProcessScan;
use crate::commands::temporary_directory;
use crate::inject::dso_names::DsoNames;
use crate::inject::publish::Publisher;
use crate::resolve::snapshot::Region;
use crate::store::perf_cache::SYMBOLS;
use crate::store::perf_map;
use crate::symbols::mapped_binary::MappedBinary;
use crate::sys::atomic::cannot_write;
use crate::sys::fs::Root;
use crate::sys::namespace::PrivateMounts;
use crate::sys::scratch::Scratch;
use std::io;
use std::path::{Path, PathBuf};

pub(super) struct Shadows {
    directory: Scratch,
    pub pids: Vec<Pid>,
    /// perf would take names for anonymous code from these, although their processes do not write them.
    stale_maps: Vec<PathBuf>,
}

impl Shadows {
    pub fn write(env: &Env, scans: Vec<ProcessScan>) -> Result<Self> {
        let directory = temporary_directory()?;
        let mut writer = ShadowWriter {
            env,
            directory: directory.path().to_owned(),
            publisher: Publisher::new(env, &env.cache),
            dso_names: DsoNames::default(),
        };
        // This is the slow part. It comes first, so that the shadows are fresh when perf reads them.
        for scan in &scans {
            let MapContent(code) = MapContent::of(scan);
            let binaries = code.iter().map(|(_, binary)| binary);
            writer.publisher.publish(binaries)?;
        }

        let mut shadows = Self {
            directory,
            pids: Vec::new(),
            stale_maps: Vec::new(),
        };
        for scan in &scans {
            let pid = scan.identity.id.pid;
            let file = shadows.file_for(pid);
            std::fs::write(&file, writer.maps_text(scan)).context(|| cannot_write(&file))?;
            shadows.pids.push(pid);

            let map = perf_map::path(pid);
            let is_file = map.symlink_metadata().is_ok_and(|meta| meta.is_file());
            if is_file && !perf_map::is_foreign(&scan.process) {
                shadows.stale_maps.push(map);
            }
        }
        Ok(shadows)
    }

    fn file_for(&self, pid: Pid) -> PathBuf {
        self.directory.path().join(format!("maps-{pid}"))
    }

    /// Puts the shadows in place in perf's namespace.
    pub fn mount(&self, private: &PrivateMounts) -> io::Result<()> {
        for map in &self.stale_maps {
            if map.exists() {
                private.bind(Path::new("/dev/null"), map)?;
            }
        }
        for &pid in &self.pids {
            let in_proc = PathBuf::from(format!("/proc/{pid}"));
            // A process that has exited needs no shadow.
            if let Err(error) = self.cover(private, pid, &in_proc)
                && in_proc.exists()
            {
                return Err(error);
            }
        }
        Ok(())
    }

    fn cover(&self, private: &PrivateMounts, pid: Pid, in_proc: &Path) -> io::Result<()> {
        let maps = in_proc.join(format!("task/{pid}/maps"));
        private.bind(&self.file_for(pid), &maps)?;
        // While it starts, perf reads build IDs in the target's namespace, where our files are not.
        // An empty `ns` keeps it out.
        private.mount("tmpfs", &in_proc.join("ns"))
    }
}

/// Makes the text of each shadow, and the links to symbol files that the text names.
struct ShadowWriter<'a> {
    env: &'a Env,
    directory: PathBuf,
    publisher: Publisher<'a>,
    dso_names: DsoNames,
}

impl ShadowWriter<'_> {
    /// What perf is to read in place of the process's maps.
    fn maps_text(&mut self, scan: &ProcessScan) -> Vec<u8> {
        // The process may have opened a library, or even run another program, since the scan.
        let current = scan.process.mappings().unwrap_or_default();
        let mut scanned = Vec::new();
        for region in &scan.regions {
            if is_still_mapped(&region.mapping, &current) {
                scanned.push(self.shadow_of(scan, region));
            }
        }
        let mut lines = scanned.clone();
        for mapping in &current {
            let known = overlapping(&scanned, mapping.span, |line| line.span);
            if !mapping.executable || !known.is_empty() {
                continue;
            }
            if Root::HOST.inode_at(mapping.name.as_path()).ok() == Some(mapping.inode) {
                lines.push(mapping.clone());
            } else {
                lines.push(hidden(mapping));
            }
        }
        lines.sort_by_key(|line| line.span);
        lines.iter().flat_map(Mapping::line).collect()
    }

    /// A mapping of our symbol file for the region, or else one that gives perf no names.
    fn shadow_of(&mut self, scan: &ProcessScan, region: &Region) -> Mapping {
        if let Ok(binary) = scan.named(region)
            && let Some(link) = self.link_to_symbols(&binary)
        {
            return Mapping {
                span: region.mapping.span,
                offset: binary.offset,
                inode: Inode::default(),
                name: Name::of_path(&link),
                executable: true,
                writable: false,
            };
        }
        hidden(&region.mapping)
    }

    /// perf shows the link's name, and finds the code in its cache by the symbol file's build ID.
    fn link_to_symbols(&mut self, binary: &MappedBinary) -> Option<PathBuf> {
        let entry = self.publisher.entry(binary)?;
        let directory = self.directory.join(entry.to_string());
        let name = self.dso_names.name(binary, entry, false).base();
        let link = directory.join(name.as_path());
        if !link.exists() {
            let symbols = std::path::absolute(self.env.cache.link(entry).join(SYMBOLS)).ok()?;
            std::fs::create_dir_all(&directory).ok()?;
            std::os::unix::fs::symlink(symbols, &link).ok()?;
        }
        Some(link)
    }
}

/// The mapping, under a name that no file on the host has.
fn hidden(mapping: &Mapping) -> Mapping {
    let mut hidden = mapping.clone();
    if mapping.backing() == Backing::File {
        hidden.name = Name::new([&mapping.name, UNVERIFIED.as_bytes()].concat());
    }
    hidden
}

/// Whether the address space, as `current` shows it, still has the scanned mapping.
fn is_still_mapped(scanned: &Mapping, current: &[Mapping]) -> bool {
    for now in overlapping(current, scanned.span, |mapping| mapping.span) {
        let is_same = match (scanned.backing(), now.backing()) {
            (Backing::File, Backing::File) => {
                now.inode == scanned.inode && now.offset_at(scanned.span.start) == scanned.offset
            }
            // gVisor moves the pages of a running program between its file and the pool.
            (Backing::File, Backing::Pool) | (Backing::Pool, Backing::File) => true,
            (before, after) => before == after,
        };
        if !is_same {
            return false;
        }
    }
    // Code that is gone keeps its line: it has no samples, and gVisor may only have unmapped it for a moment.
    true
}
