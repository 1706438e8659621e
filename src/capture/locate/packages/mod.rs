//! Finds out which distribution and package a binary is from.
//!
//! That decides only where its debug file is asked for, and what we advise. A debug file is checked by its build ID,
//! so a target that lies about its packages gains nothing.

mod database;
mod formats;

use crate::base::packaging::{Distribution, Packaging};
use crate::base::text::Name;
use crate::symbols::elf::Elf;
use crate::sys::fs::Root;
pub(super) use database::PackageDatabases;
use std::sync::Arc;

const OS_RELEASE: [&str; 2] = ["/etc/os-release", "/usr/lib/os-release"];
/// The most bytes in os-release or in a package note.
const LARGEST_DESCRIPTION: u64 = 64 << 10;

/// A search that can run later, when the process may be gone, since it holds the roots open.
pub(super) struct PackageSearch {
    pub databases: Arc<PackageDatabases>,
    pub elf: Elf,
    /// The binary's path in the roots.
    pub path: Name,
    /// The root of the process that has mapped it.
    pub own_root: Option<Root>,
    /// The roots that may have a copy of it.
    pub other_roots: Vec<Root>,
}

impl PackageSearch {
    pub fn run(self) -> Packaging {
        let noted = self.note().unwrap_or_default();
        let mut roots = self.own_root.iter().chain(&self.other_roots);
        let (root, has_this_build) = match roots.find(|root| self.is_in(root)) {
            Some(root) => (root, true),
            // An upgrade has replaced the file. The distribution is still the same, but the package's version is not.
            None => match &self.own_root {
                Some(root) => (root, false),
                None => return noted,
            },
        };
        let Some(database) = self.databases.of(root) else {
            let distribution = noted.distribution.or_else(|| distribution_of(root));
            return Packaging::new(distribution, noted.package);
        };
        let package = match database.owner_of(&self.path) {
            None if database.is_whole => return noted,
            Some(package) if has_this_build => Some(package.clone()),
            _ => noted.package,
        };
        Packaging::new(distribution_of(root).or(noted.distribution), package)
    }

    fn note(&self) -> Option<Packaging> {
        let section = self.elf.section(".note.package")?;
        let size = section.size.min(LARGEST_DESCRIPTION);
        formats::package_note(&self.elf.blob.read(section.offset.0, size).ok()?)
    }

    /// Whether `root` has this very build at the binary's path.
    fn is_in(&self, root: &Root) -> bool {
        let Ok(file) = root.open(self.path.as_path()).and_then(Elf::parse) else {
            return false;
        };
        match self.elf.build_id {
            Some(id) => file.has_build_id(id),
            None => file.blob.key() == self.elf.blob.key(),
        }
    }
}

fn distribution_of(root: &Root) -> Option<Distribution> {
    let file = OS_RELEASE
        .iter()
        .find_map(|path| root.open(path.as_ref()).ok())?;
    let content = file.read(0, file.len().min(LARGEST_DESCRIPTION)).ok()?;
    formats::os_release(&content)
}
