//! What pruning removes, and in which order. Nothing here does I/O.
//!
//! While the store is too large, this goes first to last:
//!
//! 1. objects that no snapshot needs, which go at any size;
//! 2. symbol tables, oldest first, since they can be made again;
//! 3. the snapshots and logs of processes that have ended, oldest first;
//! 4. those of running processes, largest first, so that one process cannot push out all the others.
//!
//! The second and the third also go once they are too old. An object goes with the last snapshot that needs it.
//!
//! To make room for a [`Need`], the fourth go only if they are more than twice as large as that, and only as far as it
//! takes. Otherwise processes of about one size would take turns to push each other out.

use crate::base::id::{Digest, ProcessId};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::time::Duration;

#[derive(Clone, Copy)]
pub(crate) struct Policy {
    pub max_age: Duration,
    pub max_size: u64,
    /// How long the map of a dead process is kept.
    pub map_age: Duration,
    pub dry_run: bool,
}

/// Pruning reads every snapshot, so it frees a tenth of the limit at once.
pub(crate) fn size_after_pruning(max_size: u64) -> u64 {
    max_size / 10 * 9
}

/// What a writer is about to add.
#[derive(Clone, Default)]
pub(crate) struct Need {
    /// The snapshot, the directory of logs or the other file that it is for.
    pub path: PathBuf,
    pub process: Option<ProcessId>,
    pub new_bytes: u64,
    /// The size of that file with its objects, once it is written.
    pub total_bytes: u64,
    /// Those of its objects that are stored already, and so must stay.
    pub objects: Vec<Digest>,
}

impl Need {
    /// For one new file that belongs to no running process.
    pub fn of_file(path: PathBuf, size: u64) -> Self {
        Self {
            path,
            new_bytes: size,
            total_bytes: size,
            ..Self::default()
        }
    }
}

/// A file that there is no room for.
pub(crate) struct CrowdedOut {
    pub path: PathBuf,
    /// The running process that it is about.
    pub process: Option<ProcessId>,
}

/// A file that pruning may remove. The directory of a process's JIT logs counts as one file.
pub(super) struct StoredFile {
    pub path: PathBuf,
    pub size: u64,
    /// The time since it was last written.
    pub age: Duration,
}

/// A file about one process: its snapshot, its JIT logs, or the map that it left.
pub(super) struct ProcessFile {
    pub file: StoredFile,
    /// The process, if it still runs and this file is still in use for it.
    pub running: Option<ProcessId>,
    /// The objects that it needs, each once.
    pub objects: Vec<Digest>,
}

/// All that counts towards the store's size.
#[derive(Default)]
pub(super) struct Inventory {
    pub objects: FxHashMap<Digest, StoredFile>,
    pub tables: Vec<StoredFile>,
    pub process_files: Vec<ProcessFile>,
    /// Snapshots that we cannot read, such as a newer version's. They are not ours to remove.
    pub unreadable: Vec<ProcessFile>,
    /// The bytes of each boot's kernel symbols and modules.
    pub kernel_bytes: u64,
    /// Those of them that are the running kernel's.
    pub running_kernel_bytes: u64,
    /// What room is being made for.
    pub need: Option<Need>,
}

impl Inventory {
    fn size(&self) -> u64 {
        let of_processes = self
            .process_files
            .iter()
            .chain(&self.unreadable)
            .map(|owned| &owned.file);
        let files = self
            .objects
            .values()
            .chain(&self.tables)
            .chain(of_processes);
        self.kernel_bytes + self.new_bytes() + files.map(|file| file.size).sum::<u64>()
    }

    fn new_bytes(&self) -> u64 {
        self.need.as_ref().map_or(0, |need| need.new_bytes)
    }

    fn needed_objects(&self) -> &[Digest] {
        self.need.as_ref().map_or(&[], |need| &need.objects)
    }

    /// Whether a running process's file stays whatever the size, since it is not much larger than the one that needs the room.
    fn is_spared(&self, owned: &ProcessFile) -> bool {
        let Some(need) = &self.need else {
            return false;
        };
        let is_alike = size_with_objects(owned, &self.objects) / 2 <= need.total_bytes;
        owned.file.path == need.path || (owned.running.is_some() && is_alike)
    }

    /// The size of the store with what is needed, if all goes that may go.
    pub fn least_size(&self) -> u64 {
        let mut size = self.running_kernel_bytes + self.new_bytes();
        let mut needed: FxHashSet<&Digest> = self.needed_objects().iter().collect();
        let spared = self
            .process_files
            .iter()
            .filter(|owned| self.is_spared(owned));
        for owned in spared.chain(&self.unreadable) {
            size += owned.file.size;
            needed.extend(&owned.objects);
        }
        for digest in needed {
            size += self.objects.get(digest).map_or(0, |object| object.size);
        }
        size
    }

    /// How many snapshots need each object.
    fn count_users(&self) -> FxHashMap<Digest, usize> {
        let mut users = FxHashMap::default();
        for owned in self.process_files.iter().chain(&self.unreadable) {
            for &digest in &owned.objects {
                *users.entry(digest).or_default() += 1;
            }
        }
        for &digest in self.needed_objects() {
            *users.entry(digest).or_default() += 1;
        }
        users
    }

    fn sort_in_order_of_removal(&mut self) {
        self.tables.sort_by_key(|table| Reverse(table.age));
        self.process_files.sort_by_cached_key(|owned| {
            // `None` sorts first, so that the processes that have ended come before all that run.
            let size_if_running = owned
                .running
                .map(|_| Reverse(size_with_objects(owned, &self.objects)));
            (size_if_running, Reverse(owned.file.age))
        });
    }
}

fn size_with_objects(owned: &ProcessFile, objects: &FxHashMap<Digest, StoredFile>) -> u64 {
    let needed = owned
        .objects
        .iter()
        .filter_map(|digest| objects.get(digest));
    owned.file.size + needed.map(|object| object.size).sum::<u64>()
}

/// What is left after pruning.
#[derive(Default)]
pub(super) struct Remainder {
    pub size: u64,
    pub objects: FxHashSet<Digest>,
    /// The directories that still have a process's file.
    directories_in_use: FxHashSet<PathBuf>,
    /// The files of running processes that there was no room for.
    pub crowded_out: Vec<CrowdedOut>,
    /// The age of the newest file of an ended process that has gone.
    pub newest_removed: Option<Duration>,
}

impl Remainder {
    pub fn subtract(&mut self, freed: u64) {
        self.size = self.size.saturating_sub(freed);
    }

    fn keep(&mut self, file: &StoredFile) {
        if let Some(directory) = file.path.parent()
            && !self.is_in_use(directory)
        {
            self.directories_in_use.insert(directory.to_owned());
        }
    }

    pub fn is_in_use(&self, directory: &Path) -> bool {
        self.directories_in_use.contains(directory)
    }
}

impl Policy {
    /// Calls `remove` for each file that is to go. That says how many bytes it freed, so that other files go in the
    /// place of one that cannot be removed.
    pub(super) fn apply(
        &self,
        mut inventory: Inventory,
        mut remove: impl FnMut(&StoredFile) -> u64,
    ) -> Remainder {
        inventory.sort_in_order_of_removal();
        let mut users = inventory.count_users();
        let mut left = Remainder {
            size: inventory.size(),
            objects: inventory.objects.keys().copied().collect(),
            ..Remainder::default()
        };
        for owned in &inventory.unreadable {
            left.keep(&owned.file);
        }
        // A snapshot that we cannot read may need any object.
        if inventory.unreadable.is_empty() {
            for (digest, object) in &inventory.objects {
                if !users.contains_key(digest) {
                    left.objects.remove(digest);
                    left.subtract(remove(object));
                }
            }
        }
        let goal = match inventory.need {
            Some(_) => size_after_pruning(self.max_size),
            None => self.max_size,
        };
        for table in &inventory.tables {
            if table.age >= self.max_age || left.size > goal {
                left.subtract(remove(table));
            }
        }
        for owned in &inventory.process_files {
            let goes = match owned.running {
                Some(_) => left.size > self.max_size,
                None => left.size > goal || owned.file.age >= self.max_age,
            };
            if !goes || inventory.is_spared(owned) {
                left.keep(&owned.file);
                continue;
            }
            left.subtract(remove(&owned.file));
            if owned.running.is_some() {
                left.crowded_out.push(CrowdedOut {
                    path: owned.file.path.clone(),
                    process: owned.running,
                });
            } else {
                left.newest_removed = Some(owned.file.age);
            }
            for digest in &owned.objects {
                let count = users.entry(*digest).or_default();
                *count = count.saturating_sub(1);
                if *count == 0
                    && let Some(object) = inventory.objects.get(digest)
                {
                    left.objects.remove(digest);
                    left.subtract(remove(object));
                }
            }
        }
        left
    }

    /// Whether to remove a boot that has no process's files. Its kernel symbols may still serve a recording.
    pub(super) fn removes_boot(&self, boot: UnusedBoot, store_size: u64) -> bool {
        if store_size > self.max_size {
            return true;
        }
        match boot {
            UnusedBoot::Running => false,
            UnusedBoot::Earlier {
                kallsyms_age: Some(age),
            } => age >= self.max_age,
            UnusedBoot::Earlier { kallsyms_age: None } => true,
        }
    }

    /// Whether to remove a link of the index. `target` is `None` if the link is damaged.
    pub(super) fn removes_link(
        &self,
        age: Duration,
        target: Option<Digest>,
        left: &Remainder,
    ) -> bool {
        age >= self.max_age || target.is_none_or(|digest| !left.objects.contains(&digest))
    }
}

/// A boot whose directory has no process's files.
#[derive(Clone, Copy, Debug)]
pub(super) enum UnusedBoot {
    Running,
    Earlier { kallsyms_age: Option<Duration> },
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEVER: u64 = u64::MAX;

    fn policy(max_age: u64, max_size: u64) -> Policy {
        Policy {
            max_age: Duration::from_secs(max_age),
            max_size,
            map_age: Duration::ZERO,
            dry_run: false,
        }
    }

    fn file(name: &str, size: u64, age: u64) -> StoredFile {
        StoredFile {
            path: Path::new("boot").join(name),
            size,
            age: Duration::from_secs(age),
        }
    }

    fn digest(name: &str) -> Digest {
        Digest::of(name.as_bytes())
    }

    /// A snapshot of 10 bytes. A `pid` means that its process runs.
    fn snapshot(name: &str, age: u64, pid: Option<u32>, objects: &[&str]) -> ProcessFile {
        ProcessFile {
            file: file(name, 10, age),
            running: pid.map(|pid| ProcessId { pid, start: 0 }),
            objects: objects.iter().map(|name| digest(name)).collect(),
        }
    }

    /// A store of 565 bytes: 500 in objects, 20 in tables, 40 in snapshots and 5 of a kernel.
    fn inventory() -> Inventory {
        let objects = ["unused", "libc", "cron", "db", "db-debug"];
        Inventory {
            objects: objects
                .map(|name| (digest(name), file(name, 100, 999)))
                .into_iter()
                .collect(),
            tables: vec![file("new-table", 10, 1), file("old-table", 10, 50)],
            process_files: vec![
                snapshot("small-running", 99, Some(1), &["libc"]),
                snapshot("large-running", 0, Some(2), &["libc", "db", "db-debug"]),
                snapshot("new-ended", 5, None, &["libc"]),
                snapshot("old-ended", 60, None, &["libc", "cron"]),
            ],
            unreadable: Vec::new(),
            kernel_bytes: 5,
            ..Inventory::default()
        }
    }

    /// The names of the files that are removed, in order, and what is left. The file called `stuck` frees nothing.
    fn prune(policy: Policy, inventory: Inventory, stuck: &str) -> (String, Remainder) {
        let mut removed = Vec::new();
        let left = policy.apply(inventory, |file| {
            if file.path.ends_with(stuck) {
                return 0;
            }
            removed.push(file.path.file_name().unwrap().display().to_string());
            file.size
        });
        (removed.join(" "), left)
    }

    #[test]
    fn age_removes_tables_and_ended_processes_and_never_a_running_one() {
        for (max_age, expected) in [
            (NEVER, "unused"),
            (61, "unused"),
            (60, "unused old-ended cron"),
            (50, "unused old-table old-ended cron"),
            (0, "unused old-table new-table old-ended cron new-ended"),
        ] {
            let (removed, left) = prune(policy(max_age, NEVER), inventory(), "none");
            assert_eq!(removed, expected, "{max_age}");
            assert!(left.crowded_out.is_empty() && left.is_in_use("boot".as_ref()));
        }
    }

    #[test]
    fn size_removes_what_costs_least_to_lose_until_the_rest_fits() {
        let order = "unused old-table new-table old-ended cron new-ended large-running db db-debug small-running libc";
        for (max_size, last_removed, size, crowded_out) in [
            (465, "unused", 465, &[][..]),
            (464, "old-table", 455, &[]),
            (445, "new-table", 445, &[]),
            (444, "cron", 335, &[]),
            (334, "new-ended", 325, &[]),
            (324, "db-debug", 115, &[2]),
            (0, "libc", 5, &[2, 1]),
        ] {
            let (removed, left) = prune(policy(NEVER, max_size), inventory(), "none");
            assert!(
                order.starts_with(&removed) && removed.ends_with(last_removed),
                "{max_size}: {removed}"
            );
            assert_eq!(left.size, size);
            let pids: Vec<_> = left
                .crowded_out
                .iter()
                .map(|file| file.process.unwrap().pid)
                .collect();
            assert_eq!(pids, crowded_out);
            assert_eq!(left.is_in_use("boot".as_ref()), max_size != 0);
        }
    }

    #[test]
    fn another_file_goes_in_the_place_of_one_that_cannot_be_removed() {
        let (removed, left) = prune(policy(NEVER, 455), inventory(), "old-table");
        assert_eq!(removed, "unused new-table");
        assert_eq!(left.size, 455);
    }

    #[test]
    fn an_unreadable_snapshot_stays_with_every_object_that_it_may_need() {
        let mut inventory = inventory();
        inventory
            .unreadable
            .push(snapshot("newer", 999, None, &["libc"]));
        let (removed, left) = prune(policy(0, 0), inventory, "none");
        assert_eq!(
            removed,
            "old-table new-table old-ended cron new-ended large-running db db-debug small-running"
        );
        assert_eq!(
            left.objects,
            ["unused", "libc"].map(digest).into_iter().collect()
        );
        assert!(left.is_in_use("boot".as_ref()));
    }

    #[test]
    fn an_unused_boot_stays_while_it_runs_or_its_symbols_are_recent() {
        let earlier = |age: Option<u64>| UnusedBoot::Earlier {
            kallsyms_age: age.map(Duration::from_secs),
        };
        for (boot, store_size, is_removed) in [
            (UnusedBoot::Running, 100, false),
            (UnusedBoot::Running, 101, true),
            (earlier(Some(59)), 100, false),
            (earlier(Some(59)), 101, true),
            (earlier(Some(60)), 0, true),
            (earlier(None), 0, true),
        ] {
            assert_eq!(
                policy(60, 100).removes_boot(boot, store_size),
                is_removed,
                "{boot:?} {store_size}"
            );
        }
    }

    #[test]
    fn a_link_goes_when_it_is_old_or_its_object_is_gone() {
        let policy = policy(60, NEVER);
        let (_, left) = prune(policy, inventory(), "none");
        for (age, target, is_removed) in [
            (59, Some("libc"), false),
            (60, Some("libc"), true),
            (0, Some("cron"), true),
            (0, Some("never there"), true),
            (0, None, true),
        ] {
            let age = Duration::from_secs(age);
            assert_eq!(
                policy.removes_link(age, target.map(digest), &left),
                is_removed,
                "{target:?}"
            );
        }
    }

    fn needing(new_bytes: u64, objects: &[&str]) -> Inventory {
        let need = Need {
            objects: objects.iter().map(|name| digest(name)).collect(),
            ..Need::of_file("boot/new".into(), new_bytes)
        };
        Inventory {
            need: Some(need),
            ..inventory()
        }
    }

    #[test]
    fn room_is_made_at_the_cost_of_a_running_process_only_for_a_much_smaller_one() {
        let ended = "unused old-table new-table old-ended cron new-ended";
        let (removed, left) = prune(policy(NEVER, 400), needing(70, &[]), "none");
        assert_eq!((&*removed, left.size), (ended, 395));
        let (removed, _) = prune(policy(NEVER, 400), needing(80, &[]), "none");
        assert_eq!(removed, format!("{ended} large-running db db-debug"));

        // The running processes have 110 and 310 bytes, of which they share 100.
        assert_eq!(needing(50, &[]).least_size(), 50);
        assert_eq!(needing(80, &[]).least_size(), 80 + 110);
        assert_eq!(needing(200, &[]).least_size(), 200 + 320);
    }

    #[test]
    fn an_object_that_the_new_snapshot_needs_is_not_pruned_for_it() {
        let (removed, _) = prune(policy(NEVER, 500), needing(10, &["unused", "cron"]), "none");
        assert_eq!(
            removed,
            "old-table new-table old-ended new-ended large-running db db-debug"
        );
    }
}
