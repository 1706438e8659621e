//! What the store keeps of each boot's kernel: its identity, its symbols, and the modules that came and went.

use super::gc::Need;
use super::handle::{Store, StoreWriter};
use super::layout::{BOOT_FILE, BOOTS, KALLSYMS, MODULES, entries};
use crate::base::error::{Context, Result};
use crate::base::id::Boot;
use crate::base::text::lines;
use crate::proc::boot;
use crate::proc::modules::{self, ModuleScan};
use crate::resolve::module::ModuleChange;
use crate::sys::atomic;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

impl Store {
    /// Each boot that has snapshots, and its directory.
    pub fn boots(&self) -> Vec<(Boot, PathBuf)> {
        let mut boots = Vec::new();
        for (_, directory) in entries(&self.root.join(BOOTS)) {
            if let Ok(text) = fs::read(directory.join(BOOT_FILE))
                && let Ok(boot) = serde_json::from_slice(&text)
            {
                boots.push((boot, directory));
            }
        }
        boots
    }

    /// Keeps the running kernel's symbols for after a reboot, unless their addresses are hidden from us.
    pub fn keep_kallsyms(&self) -> Result<()> {
        // A store that cannot be written to is a failure even if there is nothing to write.
        drop(self.writer()?);
        let path = self.boot_directory().join(KALLSYMS);
        if path.exists() || self.is_excluded(&path) {
            return Ok(());
        }
        let boot = boot::current(&self.proc);
        if boot.kernel_base().is_none() {
            return Ok(());
        }
        let text = self.proc.read("kallsyms").context(|| self.failure())?;
        match self.writer_with_room(&Need::of_file(path, text.len() as u64))? {
            Some(writer) => writer.put_kallsyms(&text, &boot).context(|| self.failure()),
            None => Ok(()),
        }
    }

    pub fn kallsyms(boot_directory: &Path) -> Option<Vec<u8>> {
        fs::read(boot_directory.join(KALLSYMS)).ok()
    }

    /// The file has one change on each line. A line that was cut short is left out.
    pub fn module_changes(boot_directory: &Path) -> Vec<ModuleChange> {
        let text = fs::read(boot_directory.join(MODULES)).unwrap_or_default();
        lines(&text)
            .filter_map(|line| serde_json::from_slice(line).ok())
            .collect()
    }
}

impl StoreWriter<'_> {
    fn put_kallsyms(&self, text: &[u8], boot: &Boot) -> io::Result<()> {
        let directory = self.store.boot_directory();
        atomic::write_synced(&directory.join(KALLSYMS), text)?;
        self.count_added(text.len() as u64);
        // A run with fewer privileges may have written the boot's file without the kernel's address.
        atomic::write(&directory.join(BOOT_FILE), &serde_json::to_vec(boot)?)
    }

    /// Notes how the modules have changed, if they have. `before` is the caller's scan before this one.
    pub fn put_modules(&self, now: &ModuleScan, before: Option<&ModuleScan>) -> io::Result<()> {
        let _lock = self.lock_boot_directory()?;
        let directory = self.store.boot_directory();
        let stored = Store::module_changes(&directory);
        let Some(mut change) = modules::change(&self.store.proc, &stored, now) else {
            return Ok(());
        };
        // If the earlier scan still saw what is stored, the change came after that scan.
        change.after = match before {
            Some(before) if ModuleChange::between(&stored, &before.modules).is_none() => {
                Some(before.time.start)
            }
            _ => None,
        };
        // The newline comes first, so that it ends a line that was cut short.
        let mut line = b"\n".to_vec();
        serde_json::to_writer(&mut line, &change)?;
        self.count_added(line.len() as u64);
        let mut file = File::options()
            .create(true)
            .append(true)
            .open(directory.join(MODULES))?;
        file.write_all(&line)
    }
}
