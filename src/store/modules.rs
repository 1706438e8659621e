//! The modules that came and went in a boot, one change on each line.

use super::{Store, Writer};
use crate::module::ModuleChange;
use crate::process::modules::{self, Listing};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

pub(super) const FILE: &str = "modules";

impl Store {
    /// A line that was cut short is left out.
    pub fn module_changes(boot_folder: &Path) -> Vec<ModuleChange> {
        let text = fs::read(boot_folder.join(FILE)).unwrap_or_default();
        crate::text::lines(&text).filter_map(|line| serde_json::from_slice(line).ok()).collect()
    }
}

impl Writer<'_> {
    /// `before` is the caller's look before this one.
    pub fn put_modules(&self, now: &Listing, before: Option<&Listing>) -> io::Result<()> {
        let (_turn, folder) = (self.take_turn()?, self.store.boot_folder());
        let history = Store::module_changes(&folder);
        let Some(mut change) = modules::change(&self.store.proc, &history, now) else { return Ok(()) };
        let before = before.filter(|before| ModuleChange::between(&history, &before.modules).is_none());
        change.after = before.map(|before| before.time.start);
        let line = [b"\n".to_vec(), serde_json::to_vec(&change)?].concat();
        self.store.count(line.len() as u64);
        File::options().create(true).append(true).open(folder.join(FILE))?.write_all(&line)
    }
}
