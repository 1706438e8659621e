//! Folders that the user asked us to search.

use super::{Candidate, Candidates, Search};
use crate::elf::Elf;
use crate::id::{BuildId, Inode};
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
        let mut listing = crate::lock(&self.listing);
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

    pub fn with_build_id(&self, id: BuildId) -> Vec<Name> {
        self.listing().iter().filter(|file| file.build_id == Some(id)).map(|file| file.path.clone()).collect()
    }
}

pub(super) fn candidates(search: Search<'_>) -> Candidates<'_> {
    let wanted = search.wanted;
    Box::new(search.locator.hints.folders.iter().flat_map(move |folder| {
        let likely = move |file: &&Listed| match wanted.build_id() {
            Some(id) => file.build_id.is_some_and(|own| own.matches(id)),
            None => file.build_id.is_none() || file.inode == wanted.inode || file.path.base() == wanted.path.base(),
        };
        let open =
            move |path: Name| Candidate::new(format!("{} ({path})", folder.flag), folder.root.open(path.as_path()));
        // The same path is the best guess, and saves the search.
        let guess = Some(search.around.own_path(&wanted.path)).filter(|path| path.as_path().starts_with(&folder.path));
        let searched = std::iter::once_with(move || {
            folder.listing().iter().filter(likely).map(|file| file.path.clone()).collect::<Vec<_>>()
        });
        guess.into_iter().chain(searched.flatten()).map(open)
    }))
}
