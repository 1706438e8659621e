//! Reads a root's dpkg or apk database, and says which package has a path.

use super::formats;
use crate::base::limits;
use crate::base::packaging::Package;
use crate::base::sync::lock;
use crate::base::text::{self, Name};
use crate::sys::blob::{Blob, BlobKey};
use crate::sys::deadline;
use crate::sys::fs::Root;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use std::hash::BuildHasher;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Instant;

const DPKG_STATUS: &str = "/var/lib/dpkg/status";
const DPKG_LISTS: &str = "/var/lib/dpkg/info";
/// Distroless images have a status file and an `.md5sums` file here for each package.
const DPKG_PARTS: &str = "/var/lib/dpkg/status.d";
const APK_INSTALLED: [&str; 2] = ["/lib/apk/db/installed", "/usr/lib/apk/db/installed"];

/// Most of a system's files are in these directories, and no binary is.
const WITHOUT_BINARIES: [&[u8]; 4] = [b"share/", b"include/", b"src/", b"etc/"];
const MOST_CACHED: usize = 32;

/// The packages of one root.
#[derive(Default)]
pub(super) struct PackageDatabase {
    packages: Vec<Package>,
    /// Indexes into `packages`, by the hash of a path.
    owners: FxHashMap<u64, usize>,
    /// Whether all of it could be read within the limits.
    pub is_whole: bool,
}

/// A package may list as `/lib/x` what a process maps as `/usr/lib/x`, since `/lib` is a link.
fn without_prefix(path: &[u8]) -> &[u8] {
    let path = path.strip_prefix(b"/").unwrap_or(path);
    path.strip_prefix(b"usr/").unwrap_or(path)
}

impl PackageDatabase {
    pub fn owner_of(&self, path: &[u8]) -> Option<&Package> {
        let hash = FxBuildHasher.hash_one(without_prefix(path));
        self.packages.get(*self.owners.get(&hash)?)
    }

    fn add(&mut self, package: Package, paths: impl Iterator<Item = impl AsRef<[u8]>>) {
        for path in paths {
            let path = without_prefix(path.as_ref());
            if !WITHOUT_BINARIES.iter().any(|start| path.starts_with(start)) {
                let hash = FxBuildHasher.hash_one(path);
                self.owners.insert(hash, self.packages.len());
            }
        }
        self.packages.push(package);
    }
}

/// The databases that have been read, by the file that changes when a package is installed.
#[derive(Default)]
pub(in crate::capture::locate) struct PackageDatabases(
    Mutex<FxHashMap<BlobKey, Arc<PackageDatabase>>>,
);

impl PackageDatabases {
    /// The database of `root`, if it has one that we can read.
    pub(super) fn of(&self, root: &Root) -> Option<Arc<PackageDatabase>> {
        let layout = Layout::of(root)?;
        let key = layout.first_file()?.key();
        if let Some(known) = lock(&self.0).get(&key) {
            return Some(known.clone());
        }
        // dpkg has a file for each package, and binaries wait to be saved meanwhile.
        let root = root.clone();
        let limit = limits::PACKAGE_DATABASE_TIME + limits::ANSWER_TIME;
        let database =
            deadline::within(limit, move || Ok(DatabaseReader::new(&root).read(&layout)));
        let database = Arc::new(database.unwrap_or_default());
        let mut cached = lock(&self.0);
        if cached.len() >= MOST_CACHED {
            cached.clear();
        }
        cached.insert(key, database.clone());
        Some(database)
    }
}

enum Layout {
    Dpkg {
        status: Blob,
    },
    Distroless {
        first: Option<Blob>,
        names: Vec<String>,
    },
    Apk {
        installed: Blob,
    },
}

impl Layout {
    fn of(root: &Root) -> Option<Self> {
        if let Ok(status) = root.open(DPKG_STATUS.as_ref()) {
            return Some(Self::Dpkg { status });
        }
        for path in APK_INSTALLED {
            if let Ok(installed) = root.open(path.as_ref()) {
                return Some(Self::Apk { installed });
            }
        }
        let parts = root.enter(DPKG_PARTS.as_ref()).ok()?;
        let mut names: Vec<_> = parts.names().iter().map(ToString::to_string).collect();
        names.retain(|name| !name.starts_with('.') && !name.ends_with(".md5sums"));
        let first = parts.open(names.first()?.as_ref()).ok();
        Some(Self::Distroless { first, names })
    }

    fn first_file(&self) -> Option<&Blob> {
        match self {
            Self::Dpkg { status: file } | Self::Apk { installed: file } => Some(file),
            Self::Distroless { first, .. } => first.as_ref(),
        }
    }
}

/// Reads the files of one database, within the limits on size and time.
struct DatabaseReader<'a> {
    root: &'a Root,
    started: Instant,
    bytes_left: u64,
    has_met_limit: bool,
}

impl<'a> DatabaseReader<'a> {
    fn new(root: &'a Root) -> Self {
        Self {
            root,
            started: Instant::now(),
            bytes_left: limits::PACKAGE_DATABASE,
            has_met_limit: false,
        }
    }

    fn read(mut self, layout: &Layout) -> PackageDatabase {
        let mut database = PackageDatabase::default();
        match layout {
            Layout::Dpkg { status } => self.read_dpkg(status, &mut database),
            Layout::Distroless { names, .. } => self.read_distroless(names, &mut database),
            Layout::Apk { installed } => {
                let installed = self.content(installed).unwrap_or_default();
                for (package, paths) in formats::apk_installed(&installed) {
                    database.add(package, paths.iter());
                }
            }
        }
        database.is_whole = !self.has_met_limit;
        database
    }

    fn read_dpkg(&mut self, status: &Blob, database: &mut PackageDatabase) {
        let status = self.content(status).unwrap_or_default();
        let lists = self.root.enter(DPKG_LISTS.as_ref());
        let lists = FxHashSet::from_iter(lists.iter().flat_map(Root::names));
        for (package, architecture) in formats::dpkg_status(&status) {
            let mut name = format!("{}:{architecture}.list", package.name);
            if !lists.contains(&Name::new(&name)) {
                name = format!("{}.list", package.name);
            }
            if let Some(list) = self.content_at(&format!("{DPKG_LISTS}/{name}")) {
                database.add(package, text::lines(&list));
            }
        }
    }

    fn read_distroless(&mut self, names: &[String], database: &mut PackageDatabase) {
        for name in names {
            if let Some(status) = self.content_at(&format!("{DPKG_PARTS}/{name}"))
                && let Some((package, _)) = formats::dpkg_status(&status).next()
                && let Some(sums) = self.content_at(&format!("{DPKG_PARTS}/{name}.md5sums"))
            {
                database.add(package, formats::md5sums_paths(&sums));
            }
        }
    }

    fn content_at(&mut self, path: &str) -> Option<Vec<u8>> {
        self.has_met_limit |= self.started.elapsed() > limits::PACKAGE_DATABASE_TIME;
        if self.has_met_limit {
            return None;
        }
        let file = self.root.open(Path::new(path)).ok()?;
        self.content(&file)
    }

    fn content(&mut self, file: &Blob) -> Option<Vec<u8>> {
        let Some(left) = self.bytes_left.checked_sub(file.len()) else {
            self.has_met_limit = true;
            return None;
        };
        self.bytes_left = left;
        file.read(0, file.len()).ok()
    }
}
