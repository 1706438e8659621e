//! `perfmap-gen perf top`.
//!
//! There is no recording to rewrite, so perf runs in a private mount namespace where each target's
//! maps file is covered by one that names our symbol files.

use super::super::Outcome;
use super::arguments::Arguments;
use super::{PID, select, targets};
use crate::addr::overlapping;
use crate::env::Env;
use crate::error::{Context, Result};
use crate::id::{Inode, Pid};
use crate::log;
use crate::mapping::{Backing, Mapping, UNVERIFIED};
use crate::observe::{Observation, Observer};
use crate::process::select::Selector;
use crate::stock_perf::map::MapContent;
use crate::stock_perf::naming::Naming;
use crate::stock_perf::publish::Publisher;
use crate::stock_perf::{launch, unaided};
use crate::store::perf_cache::SYMBOLS;
use crate::sys::atomic::{self, cannot_write};
use crate::sys::namespace::PrivateMounts;
use crate::sys::scratch::Scratch;
use crate::text::Name;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

struct Shadows<'a> {
    env: &'a Env,
    folder: &'a Path,
    publisher: Publisher<'a>,
    naming: Naming,
}

impl Shadows<'_> {
    /// Writes the maps file for perf to read in place of the process's own.
    fn write(&mut self, seen: &Observation) -> Result<PathBuf> {
        let (code, mut shadows) = (MapContent::of(seen).0, Vec::new());
        self.publisher.publish(code.iter().map(|(_, placed)| placed))?;
        for (span, placed) in code {
            let Some(entry) = self.publisher.entry(&placed) else { continue };
            // perf shows the link's name, and finds the code in its cache by the symbol file's build ID.
            let link =
                self.folder.join(entry.to_string()).join(self.naming.name(&placed, entry, false).base().as_path());
            let make = || {
                std::fs::create_dir_all(atomic::folder_of(&link))?;
                std::os::unix::fs::symlink(std::path::absolute(self.env.cache.link(entry).join(SYMBOLS))?, &link)
            };
            if link.exists() || make().is_ok() {
                let (offset, inode, name) = (placed.offset, Inode::default(), Name::of_path(&link));
                shadows.push(Mapping { span, offset, inode, name, executable: true, writable: false });
            }
        }
        let unknown = seen.regions.iter().map(|region| &region.mapping);
        let unknown = unknown.filter(|mapping| overlapping(&shadows, mapping.span, |shadow| shadow.span).is_empty());
        // Without its namespace, perf would take the host's files for the ones that we could not find.
        let hidden = |mapping: &Mapping| match mapping.backing() {
            Backing::File => {
                Mapping { name: Name::new([&mapping.name, UNVERIFIED.as_bytes()].concat()), ..mapping.clone() }
            }
            _ => mapping.clone(),
        };
        let mut all: Vec<_> = unknown.map(hidden).chain(shadows.iter().cloned()).collect();
        all.sort_by_key(|mapping| mapping.span);
        let file = self.folder.join(format!("maps-{}", seen.identity.id.pid));
        std::fs::write(&file, all.iter().flat_map(Mapping::line).collect::<Vec<_>>())
            .context(|| cannot_write(&file))?;
        Ok(file)
    }
}

pub(super) fn run(env: &Env, selector: &Selector, own: &[OsString], mut arguments: Arguments) -> Result<Outcome> {
    let mut processes = select(env, selector, &mut arguments)?;
    processes.extend(targets(env, &mut arguments));
    let everyone =
        selector.is_empty() && !arguments.has(PID) && !arguments.has(["t", "tid"]) && !arguments.has(["h", "help"]);
    processes.extend(Selector { all: everyone, ..Selector::default() }.list(&env.proc, false)?);
    let mut observer = Observer::default();
    let mut all: Vec<_> = processes
        .iter()
        .flat_map(|process| observer.observe(env, process).unwrap_or_default())
        .map(|seen| crate::follow::with_jit(env, seen))
        .collect();
    let is_hidden = |region: &crate::history::Region| region.outcome.is_ok() && !unaided::sees_live(region, false);
    if !all.is_empty() && !PrivateMounts::is_allowed() && !all.iter().flat_map(|seen| &seen.regions).any(is_hidden) {
        log::warn("without CAP_SYS_ADMIN, perf top reads the binaries' symbols by itself");
        all.clear();
    }
    let place = std::env::temp_dir();
    let folder = Scratch::new(&place).context(|| cannot_write(&place))?;
    let mut shadows =
        Shadows { env, folder: folder.path(), publisher: Publisher::new(env, &env.cache), naming: Naming::default() };
    let shadowed = all.into_iter().map(|seen| Ok((seen.identity.id.pid, shadows.write(&seen)?)));
    let shadowed = shadowed.collect::<Result<Vec<(Pid, PathBuf)>>>()?;
    drop((observer, processes, shadows));
    let cover = |private: &PrivateMounts| {
        shadowed.iter().try_for_each(|(pid, file)| {
            let own = PathBuf::from(format!("/proc/{pid}"));
            // An empty `ns` keeps perf out of the target's namespace, where our files are not.
            let covered = private
                .bind(file, &own.join(format!("task/{pid}/maps")))
                .and_then(|()| private.mount("tmpfs", &own.join("ns")));
            if own.exists() { covered } else { Ok(()) }
        })
    };
    let mut command = launch::command(env, own, "top", arguments.words());
    launch::run(env, &mut command, if shadowed.is_empty() { None } else { Some(&cover) }).map(Outcome::Like)
}
