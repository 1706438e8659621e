//! `perfmap-gen perf top`.
//!
//! There is no recording to rewrite, so perf runs in a private mount namespace where each target's
//! maps file is covered by one that names our symbol files.

use super::super::capture::{MapContent, Observer};
use super::super::rows::{Row, Rows};
use super::super::{Outcome, cannot_write};
use super::arguments::Arguments;
use super::{PID, launch, targets};
use crate::addr::overlapping;
use crate::error::{Context, Result};
use crate::id::{Inode, Pid};
use crate::process::maps::Mapping;
use crate::process::select::Selector;
use crate::resolve::{Observation, Resolver};
use crate::store::perf_cache::SYMBOLS;
use crate::sys::atomic;
use crate::sys::namespace::PrivateMounts;
use crate::text::Name;
use rustc_hash::FxHashMap;
use std::path::{Path, PathBuf};

/// A link with the binary's own name, which is what perf shows, to its symbol file. By that file's
/// build ID, perf then finds the code in its cache.
type Links = FxHashMap<(Vec<crate::blob::BlobKey>, Name), Option<PathBuf>>;

fn shadow_maps(resolver: &Resolver, seen: &Observation, folder: &Path, links: &mut Links) -> Result<Vec<u8>> {
    let (cache, mut shadows) = (&resolver.locator.cache, Vec::new());
    for (span, placed) in MapContent::of(seen).0 {
        let key = (placed.binary.blobs().map(|blob| blob.key()).collect(), placed.name.base());
        if !links.contains_key(&key) {
            let link = folder.join(links.len().to_string()).join(placed.name.base().as_path());
            let make = |id| {
                std::fs::create_dir(atomic::folder_of(&link))?;
                std::os::unix::fs::symlink(std::path::absolute(cache.link(id).join(SYMBOLS))?, &link)
                    .map(|()| link.clone())
            };
            links.insert(key.clone(), resolver.publish(&placed, cache, false)?.and_then(|id| make(id).ok()));
        }
        let name = links[&key].as_deref().map(Name::of_path);
        shadows.extend(name.map(|name| Mapping {
            span,
            offset: placed.offset,
            inode: Inode::default(),
            name,
            executable: true,
            writable: false,
        }));
    }
    // Without its namespace, perf would take the host's files for the ones that we could not find.
    let unknown = seen
        .regions
        .iter()
        .map(|region| &region.mapping)
        .filter(|mapping| overlapping(&shadows, mapping.span, |shadow| shadow.span).is_empty());
    let defuse = |mapping: &Mapping| match mapping.backing() {
        crate::process::maps::Backing::File => Mapping {
            name: Name::new([&mapping.name, crate::resolve::replay::UNVERIFIED.as_bytes()].concat()),
            ..mapping.clone()
        },
        _ => mapping.clone(),
    };
    let mut all: Vec<_> = unknown.map(defuse).chain(shadows.iter().cloned()).collect();
    all.sort_by_key(|mapping| mapping.span);
    Ok(all.iter().flat_map(Mapping::line).collect())
}

pub(super) fn run(resolver: &Resolver, mut arguments: Arguments) -> Result<Outcome> {
    let mut processes = targets(resolver, &mut arguments);
    let everyone = !arguments.has(PID) && !arguments.has(["t", "tid"]) && !arguments.has(["h", "help"]);
    processes.extend(Selector { all: everyone, ..Selector::default() }.list(&resolver.proc, false)?);
    let place = std::env::temp_dir();
    let folder = atomic::temp_dir_in(&place).context(|| cannot_write(&place))?;
    let (mut observer, mut links, mut shadowed) = (Observer::default(), Links::default(), Vec::<(Pid, PathBuf)>::new());
    for process in &processes {
        let all = observer.observe(resolver, process).unwrap_or_default();
        for seen in all.iter().filter(|seen| Rows::of(seen, false).list.iter().any(Row::needs_inject)) {
            let (pid, maps) = (seen.identity.id.pid, shadow_maps(resolver, seen, folder.path(), &mut links)?);
            let file = folder.path().join(format!("maps-{pid}"));
            std::fs::write(&file, maps).context(|| cannot_write(&file))?;
            shadowed.push((pid, file));
        }
    }
    drop((observer, processes));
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
    let mut command = launch::command(resolver, "top", arguments.words());
    launch::run(resolver, &mut command, if shadowed.is_empty() { None } else { Some(&cover) }).map(Outcome::Like)
}
