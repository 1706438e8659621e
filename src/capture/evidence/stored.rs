//! Reads snapshots from the store, and opens the binaries that they refer to.

use super::memo::Memo;
use crate::base::id::{Boot, Digest, Pid};
use crate::base::log;
use crate::base::reason::{Attempt, Miss, Reason};
use crate::base::text::Name;
use crate::capture::env::Env;
use crate::resolve::evidence::{FoundSnapshot, SnapshotSource};
use crate::resolve::snapshot::{Region, Seen, Snapshot};
use crate::runtimes::Log;
use crate::store::snapshot::{SavedBinary, StoredSnapshot};
use crate::store::{Store, read_snapshot};
use crate::symbols::Binary;
use crate::symbols::elf::Elf;
use crate::sys::blob::Blob;
use crate::sys::clock;
use rustc_hash::FxHashMap;
use std::cell::OnceCell;
use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

/// A boot that the store has a directory for.
pub(super) struct StoredBoot {
    pub boot: Boot,
    pub directory: PathBuf,
    snapshots_by_pid: OnceCell<FxHashMap<Pid, Vec<PathBuf>>>,
}

impl StoredBoot {
    fn snapshots_of(&self, pid: Pid) -> &[PathBuf] {
        let by_pid = self
            .snapshots_by_pid
            .get_or_init(|| Store::snapshots(&self.directory));
        by_pid.get(&pid).map_or(&[], Vec::as_slice)
    }
}

pub(super) struct SnapshotReader<'a> {
    env: &'a Env,
    boots: RefCell<Option<Rc<[StoredBoot]>>>,
    binaries: Memo<SavedBinary, Option<Arc<Binary>>>,
}

impl<'a> SnapshotReader<'a> {
    pub fn new(env: &'a Env) -> Self {
        Self {
            env,
            boots: RefCell::default(),
            binaries: Memo::new(),
        }
    }

    pub fn boots(&self) -> Rc<[StoredBoot]> {
        let mut boots = self.boots.borrow_mut();
        boots
            .get_or_insert_with(|| list_boots(self.env).into())
            .clone()
    }

    /// Makes the next question list the store again, and closes the binaries that nothing else has.
    pub fn forget(&self) {
        self.boots.take();
        self.binaries.retain(|binary| {
            binary
                .as_ref()
                .is_some_and(|binary| Arc::strong_count(binary) > 1)
        });
    }

    /// The snapshots of all that have had this pid, in the boots that are `wanted`.
    pub fn snapshots(&self, pid: Pid, wanted: &dyn Fn(&Boot) -> bool) -> Vec<FoundSnapshot> {
        let mut all = Vec::new();
        for stored in self.boots().iter().filter(|stored| wanted(&stored.boot)) {
            for path in stored.snapshots_of(pid) {
                match read_snapshot(path) {
                    Ok(snapshot) => all.push(self.open_snapshot(snapshot, &stored.boot)),
                    Err(error) => log::warn(format!(
                        "the snapshot {} is skipped: {error}",
                        path.display()
                    )),
                }
            }
        }
        all
    }

    fn open_snapshot(&self, stored: StoredSnapshot, boot: &Boot) -> FoundSnapshot {
        let mut regions = Vec::with_capacity(stored.snapshot.regions.len());
        for seen in &stored.snapshot.regions {
            regions.push(Seen {
                region: self.open_region(&seen.region, &stored.binaries),
                first: seen.first,
                last: seen.last,
            });
        }
        let snapshot = Snapshot {
            regions,
            process: stored.snapshot.process,
            scans: stored.snapshot.scans,
        };
        let jit_map = stored.jit_map.and_then(|digest| self.object(digest));
        let since_boot = clock::ticks_to_nanos(snapshot.process.id.start);
        FoundSnapshot {
            snapshot,
            from: SnapshotSource::Stored {
                boot: boot.id.clone(),
            },
            started: boot.booted.saturating_add(since_boot),
            jit_map: jit_map.map(|file| Log::new("saved.map", file)),
        }
    }

    /// The same region with its binary in place of an index into `binaries`.
    fn open_region(&self, region: &Region<usize>, binaries: &[SavedBinary]) -> Region {
        let mut region = region.with_binary(|mapped| {
            let saved = &binaries[mapped.binary];
            let binary = self
                .binaries
                .get(saved.clone(), || self.open_binary(saved, &mapped.name));
            binary.ok_or_else(copy_is_gone)
        });
        if let Ok(mapped) = &mut region.outcome {
            mapped.found_in = format!("the store (from {})", mapped.found_in);
        }
        region
    }

    fn open_binary(&self, saved: &SavedBinary, name: &Name) -> Option<Arc<Binary>> {
        let known = self.env.store().ok()?.debug_files(saved);
        let elf = Elf::parse(self.object(saved.file)?).ok()?;
        let packaging = saved.packaging.clone();
        Some(self.env.locator.saved_binary(elf, name, known, packaging))
    }

    fn object(&self, digest: Digest) -> Option<Blob> {
        self.env.store().ok()?.object(digest).ok()
    }
}

fn list_boots(env: &Env) -> Vec<StoredBoot> {
    let store = match env.store() {
        Ok(store) => store,
        Err(error) => {
            log::warn_error(&error);
            return Vec::new();
        }
    };
    let boots = store
        .boots()
        .into_iter()
        .map(|(boot, directory)| StoredBoot {
            boot,
            directory,
            snapshots_by_pid: OnceCell::new(),
        });
    boots.collect()
}

fn copy_is_gone() -> Miss {
    Miss {
        reason: Reason::NotFound,
        tried: vec![Attempt {
            place: "the store".into(),
            result: "its copy is gone".into(),
        }],
    }
}
