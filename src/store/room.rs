//! Keeps the store within its limit, by making room before anything large is written.
//!
//! Measuring the store takes long, so all its writers keep one [`Account`] of its size. A writer says what it is about
//! to add, as a [`Need`]. If that does not fit, the store is pruned first. If pruning cannot make it fit, nothing is
//! pruned and nothing is written.

use super::gc::{self, CrowdedOut, Need};
use super::handle::{Store, StoreWriter, open_for_update};
use super::layout::ACCOUNT;
use crate::base::error::{Context, Result};
use crate::base::log;
use crate::base::sync::lock;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

pub(crate) const DEFAULT_MAX_SIZE: u64 = 10 << 30;

/// How long a file that did not fit stays out. Each try would cost a reading of all the snapshots.
pub(crate) const EXCLUSION: Duration = Duration::from_secs(300);

/// The account is padded to this size, so that it can be changed on a full disk.
const ACCOUNT_SIZE: usize = 80;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Account {
    /// The bytes that are stored, and those that writers have reserved.
    size: u64,
    /// The limit of the latest `watch`. It holds for each writer that was given none.
    max_size: u64,
}

/// The files that did not fit, and when that was.
#[derive(Default)]
pub(super) struct Exclusions(FxHashMap<PathBuf, Instant>);

impl Exclusions {
    fn add(&mut self, path: PathBuf, now: Instant) {
        self.0.retain(|_, since| now < *since + EXCLUSION);
        self.0.insert(path, now);
    }

    fn has(&self, path: &Path, now: Instant) -> bool {
        self.0
            .get(path)
            .is_some_and(|since| now < *since + EXCLUSION)
    }
}

impl Store {
    /// A writer for which there is room to add what `need` describes, or `None` if no room can be made.
    pub fn writer_with_room(&self, need: &Need) -> Result<Option<StoreWriter<'_>>> {
        if self.is_excluded(&need.path) {
            return Ok(None);
        }
        if let Some(writer) = self.reserve(need.new_bytes, |max_size| max_size)? {
            return Ok(Some(writer));
        }

        let account = self.change_account(|account| *account);
        let max_size = self.max_size(account.context(|| self.failure())?);
        let pruned = gc::make_room(self, need, max_size)?;
        self.exclude(pruned.crowded_out);
        if pruned
            .newest_removed
            .is_some_and(|age| age < self.opened.elapsed())
        {
            self.has_lost_new_files.store(true, Ordering::Relaxed);
        }
        let writer = self.reserve(need.new_bytes, |max_size| max_size)?;
        if writer.is_none() {
            self.exclude([CrowdedOut {
                path: need.path.clone(),
                process: need.process,
            }]);
        }
        Ok(writer)
    }

    /// A writer for a shortcut of this size, unless the next pruning would only remove that again.
    pub fn writer_for_shortcut(&self, bytes: u64) -> Option<StoreWriter<'_>> {
        self.reserve(bytes, gc::size_after_pruning).ok()?
    }

    /// Adds `bytes` to the account if the store then stays within a size, which `bound` works out from its limit.
    fn reserve(&self, bytes: u64, bound: fn(u64) -> u64) -> Result<Option<StoreWriter<'_>>> {
        // The writer's lock keeps a pruning from taking the reserved bytes for a mistake in the account.
        let mut writer = self.writer()?;
        let fits = self.change_account(|account| {
            let size = account.size.saturating_add(bytes);
            let fits = size <= bound(self.max_size(*account));
            if fits {
                account.size = size;
            }
            fits
        });
        if !fits.context(|| self.failure())? {
            return Ok(None);
        }
        writer.reserved = bytes;
        Ok(Some(writer))
    }

    fn max_size(&self, account: Account) -> u64 {
        self.given_max_size.unwrap_or(account.max_size)
    }

    pub(super) fn is_excluded(&self, path: &Path) -> bool {
        lock(&self.exclusions).has(path, Instant::now())
    }

    /// Warns of the files that there is no room for, and keeps them out for a while.
    pub fn exclude(&self, files: impl IntoIterator<Item = CrowdedOut>) {
        for CrowdedOut { path, process } in files {
            let what = match process {
                Some(process) => format!("pid {}, which is running", process.pid),
                None => path.display().to_string(),
            };
            log::warn(format!(
                "the store has no room for {what}; raise --max-size"
            ));
            lock(&self.exclusions).add(path, Instant::now());
        }
    }

    /// For a command that reads back what it has saved: warns if some of that has had to make room for the rest.
    pub fn warn_of_lost_files(&self) {
        if self.has_lost_new_files.load(Ordering::Relaxed) {
            log::warn(
                "the store had no room to keep every process that ended during the recording; raise --max-size",
            );
        }
    }

    /// Makes this the limit of the store's other writers too. Returns the store's size.
    pub fn share_max_size(&self, max_size: u64) -> io::Result<u64> {
        self.change_account(|account| {
            account.max_size = max_size;
            account.size
        })
    }

    /// Corrects the account, which a writer that was killed may have left too high.
    pub fn note_size(&self, size: u64) {
        // If this fails, so does the next write, which says why.
        _ = self.change_account(|account| account.size = size);
    }

    /// Replaces what a writer has reserved with what it has added.
    pub(super) fn settle(&self, reserved: u64, added: u64) {
        if added != reserved {
            _ = self.change_account(|account| {
                account.size = account.size.saturating_add(added).saturating_sub(reserved);
            });
        }
    }

    fn change_account<T>(&self, change: impl FnOnce(&mut Account) -> T) -> io::Result<T> {
        let file = open_for_update(&self.root.join(ACCOUNT))?;
        file.lock()?;
        let mut text = Vec::new();
        (&file).take(ACCOUNT_SIZE as u64).read_to_end(&mut text)?;
        let before: Option<Account> = serde_json::from_slice(&text).ok();

        let mut account = before.unwrap_or_else(|| self.first_account());
        let result = change(&mut account);
        if before != Some(account) {
            let text = format!("{:<ACCOUNT_SIZE$}", serde_json::to_string(&account)?);
            file.write_all_at(text.as_bytes(), 0)?;
        }
        Ok(result)
    }

    /// A store that is larger than the default has had a higher limit, so it is not cut down to the default.
    fn first_account(&self) -> Account {
        let (size, _) = gc::measure(self);
        Account {
            size,
            max_size: size.max(DEFAULT_MAX_SIZE),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_did_not_fit_stays_out_for_a_while() {
        let mut exclusions = Exclusions::default();
        let start = Instant::now();
        exclusions.add("7-1.json".into(), start);
        let almost = start + EXCLUSION - Duration::from_secs(1);
        assert!(exclusions.has("7-1.json".as_ref(), almost));
        assert!(!exclusions.has("7-1.jit".as_ref(), almost));
        assert!(!exclusions.has("7-1.json".as_ref(), start + EXCLUSION));
    }
}
