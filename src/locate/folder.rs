//! Folders that the user asked us to search.

use crate::elf::Elf;
use crate::id::{BuildId, Inode};
use crate::replay::candidate::Wanted;
use crate::sys::fs::Root;
use crate::text::Name;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

struct Listed {
    path: Name,
    build_id: Option<BuildId>,
    inode: Option<Inode>,
}

pub(super) struct Folder {
    /// The flag that named it.
    pub flag: String,
    pub root: Root,
    pub path: PathBuf,
    listing: Mutex<Option<(Instant, Arc<[Listed]>)>>,
}

impl Folder {
    pub fn new(flag: String, root: Root, path: PathBuf) -> Self {
        Self { flag, root, path, listing: Mutex::default() }
    }

    /// Searched once, and again now and then for `watch`.
    fn listing(&self) -> Arc<[Listed]> {
        let mut listing = crate::sync::lock(&self.listing);
        let fresh = listing.take().filter(|(made, _)| made.elapsed() < Duration::from_secs(60));
        let list = |path: PathBuf| {
            let elf = Elf::parse(self.root.open(&path).ok()?).ok()?;
            Some(Listed {
                path: Name::of_path(&path),
                build_id: elf.build_id,
                inode: elf.blob.stamp().map(|stamp| stamp.inode),
            })
        };
        let search = || {
            let files = self.root.find_elf_files(&self.path).into_iter().filter_map(list).collect();
            (Instant::now(), files)
        };
        listing.insert(fresh.unwrap_or_else(search)).1.clone()
    }

    pub fn paths(&self) -> Vec<Name> {
        self.listing().iter().map(|file| file.path.clone()).collect()
    }

    /// The files that may be `wanted`, whose build ID is not known.
    pub fn like(&self, wanted: &Wanted) -> Vec<Name> {
        let is_likely = |file: &&Listed| {
            file.build_id.is_none() || file.inode == wanted.inode || file.path.base() == wanted.path.base()
        };
        self.listing().iter().filter(is_likely).map(|file| file.path.clone()).collect()
    }

    pub fn with_build_id(&self, id: BuildId) -> Vec<Name> {
        self.listing()
            .iter()
            .filter(|file| file.build_id.is_some_and(|own| own.matches(id)))
            .map(|file| file.path.clone())
            .collect()
    }
}
