//! Directories that the user asked us to search.

use crate::base::id::{BuildId, Inode};
use crate::base::sync::lock;
use crate::base::text::Name;
use crate::resolve::candidate::Wanted;
use crate::symbols::elf::Elf;
use crate::sys::fs::Root;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// A listing is made again after this long, since `watch` runs while new files appear.
const LISTING_LIFETIME: Duration = Duration::from_secs(60);

struct ListedFile {
    path: Name,
    build_id: Option<BuildId>,
    inode: Option<Inode>,
}

pub(super) struct SearchDirectory {
    /// The flag that named it.
    pub flag: String,
    pub root: Root,
    pub path: PathBuf,
    /// The ELF files in and below it, and when they were listed.
    listing: Mutex<Option<(Instant, Arc<[ListedFile]>)>>,
}

impl SearchDirectory {
    pub fn new(flag: String, root: Root, path: PathBuf) -> Self {
        Self {
            flag,
            root,
            path,
            listing: Mutex::default(),
        }
    }

    fn listing(&self) -> Arc<[ListedFile]> {
        let mut listing = lock(&self.listing);
        if let Some((made, files)) = &*listing
            && made.elapsed() < LISTING_LIFETIME
        {
            return files.clone();
        }
        let paths = self.root.find_elf_files(&self.path);
        let files: Arc<[ListedFile]> = paths
            .iter()
            .filter_map(|path| self.describe(path))
            .collect();
        *listing = Some((Instant::now(), files.clone()));
        files
    }

    fn describe(&self, path: &Path) -> Option<ListedFile> {
        let elf = self.root.open(path).and_then(Elf::parse).ok()?;
        Some(ListedFile {
            path: Name::of_path(path),
            build_id: elf.build_id,
            inode: elf.blob.stamp().map(|stamp| stamp.inode),
        })
    }

    fn paths_where(&self, is_wanted: impl Fn(&ListedFile) -> bool) -> Vec<Name> {
        let listing = self.listing();
        let files = listing.iter().filter(|file| is_wanted(file));
        files.map(|file| file.path.clone()).collect()
    }

    pub fn paths(&self) -> Vec<Name> {
        self.paths_where(|_| true)
    }

    /// The files that may be `wanted`, whose build ID is not known.
    pub fn like(&self, wanted: &Wanted) -> Vec<Name> {
        self.paths_where(|file| {
            file.build_id.is_none()
                || file.inode == wanted.inode
                || file.path.base() == wanted.path.base()
        })
    }

    pub fn with_build_id(&self, id: BuildId) -> Vec<Name> {
        self.paths_where(|file| file.build_id.is_some_and(|own| own.matches(id)))
    }
}
