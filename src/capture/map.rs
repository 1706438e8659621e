//! Writes a process's perf map file, without getting in the way of a runtime that writes its own.

use crate::base::addr::{PAGE, ProcessAddr, Span};
use crate::base::error::Error;
use crate::base::error::{Context, Result};
use crate::base::id::{Digest, Pid};
use crate::capture::env::Env;
use crate::capture::scan::ProcessScan;
use crate::perfdata::map_lookup::reads_map_for;
use crate::proc::Process;
use crate::store::gc::Need;
use crate::store::perf_map::{self, Access, MapSlot};
use crate::symbols::mapped_binary::{MappedBinary, distinct};
use crate::symbols::{Binary, map_file};
use crate::sys::atomic::{AtomicFile, OutputFile, cannot_write, write_output};
use crate::sys::clock;
use crate::sys::fs::Root;
use rayon::prelude::*;
use serde::Serialize;
use std::io::{self, Write};
use std::path::Path;

/// The text is written out in pieces of about this size.
const CHUNK: usize = 256 << 10;

/// What goes into one map: code that does not overlap, in address order.
pub(crate) struct MapContent(pub Vec<(Span<ProcessAddr>, MappedBinary)>);

/// What has become of a map that was to be written.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum MapState {
    Written,
    Unchanged,
    /// Another program writes it.
    LeftAlone,
    /// We may not give it to the process's user, and a file of ours there would make a runtime fail.
    Withheld,
}

/// Why a map is withheld, and what to do about it.
pub(crate) const WITHHELD: &str = "a map that belongs to another user would make a runtime in the process fail; \
                                   run with CAP_CHOWN and CAP_FOWNER, or write the map elsewhere with -o";

impl MapContent {
    pub fn of(scan: &ProcessScan) -> Self {
        let mut code = Vec::new();
        for region in &scan.regions {
            if let Ok(mapped) = scan.named(region) {
                code.push((region.mapping.span, mapped));
            }
        }
        Self(code)
    }

    /// Whether stock perf would read the map of this process, which it does only for anonymous code.
    pub fn is_read_by_perf(scan: &ProcessScan) -> bool {
        let mut regions = scan.regions.iter();
        regions.any(|region| reads_map_for(&region.mapping) && scan.named(region).is_ok())
    }

    /// A hash of all that decides the map's text, which is much cheaper than the text.
    fn recipe(&self, env: &Env) -> Option<Digest> {
        let mut parts = Vec::with_capacity(self.0.len());
        for (span, mapped) in &self.0 {
            let mut names = blake3::Hasher::new();
            if let Binary::Names(table) = &*mapped.binary {
                _ = table.encode(&mut names);
            }
            let names = Digest::from(names.finalize());
            let files: Vec<_> = mapped.binary.blobs().map(|blob| blob.key()).collect();
            parts.push((span, mapped.offset, &mapped.name, files, names));
        }
        let recipe = serde_json::to_vec(&(env.edition(), parts)).ok()?;
        Some(Digest::of(&recipe))
    }

    pub fn write(&self, env: &Env, out: &mut dyn Write) -> io::Result<()> {
        // Each binary keeps its table, so they can all be made at once beforehand.
        let binaries = distinct(self.0.iter().map(|(_, mapped)| mapped));
        binaries
            .par_iter()
            .for_each(|mapped| _ = env.demangled_table(&mapped.binary));

        let mut text = Vec::with_capacity(CHUNK + CHUNK / 4);
        let mut functions = self
            .0
            .iter()
            .flat_map(|(span, mapped)| mapped.functions(env.demangled_table(&mapped.binary), *span))
            .peekable();
        while let Some((mut span, name)) = functions.next() {
            // A function may lie in two mappings, as around a page that gVisor has patched.
            while let Some((next, _)) = functions.next_if(|(next, next_name)| {
                meet_at_page_boundary(span, *next) && *next_name == name
            }) {
                span.end = next.end;
            }
            map_file::write_line(&mut text, span, &name);
            if text.len() >= CHUNK {
                out.write_all(&text)?;
                text.clear();
            }
        }
        out.write_all(&text)
    }

    /// Writes the map to a file that the user named. `process` is the one that it describes, if any.
    pub fn publish_at(
        &self,
        env: &Env,
        path: &Path,
        process: Option<&Process>,
        access: Access,
    ) -> Result<MapState> {
        if OutputFile::is_stream(path) {
            write_output(path, |out| self.write(env, out))?;
            return Ok(MapState::Written);
        }
        if let Some(process) = process {
            if perf_map::is_place_for(path, process) {
                return self.publish_for_runtime(env, path, process.id.pid, Some(process), access);
            }
            if perf_map::is_open_in(path, process) {
                return Ok(MapState::LeftAlone);
            }
        }
        let recipe = self.recipe(env);
        if is_current(path, recipe, access) {
            return Ok(MapState::Unchanged);
        }
        let mut atomic_file = self.write_beside(env, path)?;
        perf_map::seal(&mut atomic_file, recipe, access).context(|| cannot_write(path))?;
        atomic_file.replace(path).context(|| cannot_write(path))?;
        Ok(MapState::Written)
    }

    /// Writes `/tmp/perf-PID.map`. `process` is the one that has the pid now, if any.
    pub fn publish(
        &self,
        env: &Env,
        pid: Pid,
        process: Option<&Process>,
        access: Access,
    ) -> Result<MapState> {
        self.publish_for_runtime(env, &perf_map::path(pid), pid, process, access)
    }

    /// Writes the map to a file that can then take the place of `path`.
    fn write_beside(&self, env: &Env, path: &Path) -> Result<AtomicFile> {
        let mut atomic_file = AtomicFile::beside(path).context(|| cannot_write(path))?;
        self.write(env, atomic_file.file())
            .context(|| cannot_write(path))?;
        Ok(atomic_file)
    }

    /// Writes the map at a path that a runtime may open at any moment, and that it must then be able to write to.
    fn publish_for_runtime(
        &self,
        env: &Env,
        path: &Path,
        pid: Pid,
        process: Option<&Process>,
        given: Access,
    ) -> Result<MapState> {
        let access = match process {
            Some(process) => access_for(process, path, given),
            None => given,
        };
        let recipe = self.recipe(env);
        if perf_map::occupant(path, process) == MapSlot::InUse {
            return Ok(MapState::LeftAlone);
        }
        if is_current(path, recipe, access) {
            return Ok(MapState::Unchanged);
        }
        let mut atomic_file = self.write_beside(env, path)?;
        match perf_map::seal(&mut atomic_file, recipe, access) {
            Err(error) if given.owner.is_none() && is_refusal(&error) => {
                return Ok(MapState::Withheld);
            }
            sealed => sealed.context(|| cannot_write(path))?,
        }
        // A JIT may have started its map while we were busy.
        match perf_map::occupant(path, process) {
            MapSlot::InUse => return Ok(MapState::LeftAlone),
            MapSlot::Abandoned => keep_abandoned(env, path, pid, process)?,
            MapSlot::Replaceable => {}
        }
        match put_in_place(atomic_file, path, process) {
            // Without CAP_FOWNER, a file that we have given away can no longer be given a name.
            Err(error) if access.owner != given.owner && is_refusal(&error) => {
                Ok(MapState::Withheld)
            }
            result => result.context(|| cannot_write(path)),
        }
    }
}

fn meet_at_page_boundary(first: Span<ProcessAddr>, second: Span<ProcessAddr>) -> bool {
    second.start == first.end && first.end.0.is_multiple_of(PAGE)
}

fn is_current(path: &Path, recipe: Option<Digest>, access: Access) -> bool {
    recipe.is_some_and(|recipe| perf_map::is_current(path, recipe, access))
}

/// Gives the map its name. Where there was no file, one that appears at the last moment is not replaced.
fn put_in_place(
    atomic_file: AtomicFile,
    path: &Path,
    process: Option<&Process>,
) -> io::Result<MapState> {
    if path.symlink_metadata().is_ok() {
        atomic_file.replace(path)?;
        Ok(MapState::Written)
    } else if atomic_file.create(path)? {
        Ok(MapState::Written)
    } else if perf_map::occupant(path, process) == MapSlot::InUse {
        Ok(MapState::LeftAlone)
    } else {
        // Another run of ours came first.
        Ok(MapState::Unchanged)
    }
}

/// The access for a map that a runtime in `process` can replace with its own.
fn access_for(process: &Process, path: &Path, given: Access) -> Access {
    let we = rustix::process::geteuid();
    let Some((user, group)) = process.file_owner() else {
        return given;
    };
    if given.owner.is_some() || user == we.as_raw() {
        return given;
    }
    // In a pid namespace of its own, a runtime gives its map another name, so a file that stays ours is not in its way.
    let own_pid = process.nested_pids.last();
    let is_in_its_way =
        own_pid.is_some_and(|&pid| path.file_name() == perf_map::path(pid).file_name());
    if !we.is_root() && !is_in_its_way {
        return given;
    }
    Access {
        owner: Some(user),
        group: given.group.or(Some(group)),
        ..given
    }
}

/// Whether we lack the privilege to give a file away, or our user namespace has no number for its new owner.
fn is_refusal(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EPERM | libc::EINVAL))
}

/// Copies a dead JIT's map to the store. It may be the only source of names for a recording.
fn keep_abandoned(env: &Env, path: &Path, pid: Pid, successor: Option<&Process>) -> Result<()> {
    let ended_by = match successor {
        Some(process) => process.started(),
        None => clock::wall(),
    };
    copy_to_store(env, path, pid, ended_by).map_err(|error| {
        let path = path.display();
        error.detail(format!(
            "so {path}, which an earlier process left, is not replaced"
        ))
    })
}

fn copy_to_store(env: &Env, path: &Path, pid: Pid, ended_by: i64) -> Result<()> {
    let store = env.store()?;
    let map = Root::HOST
        .open(path)
        .context(|| format!("cannot read {}", path.display()))?;
    let Some(writer) = store.writer_with_room(&Need::of_file(path.into(), map.len()))? else {
        return Err(Error::new("the store is full").help("raise --max-size"));
    };
    writer
        .keep_map(pid, &map, ended_by)
        .context(|| store.failure())
}
