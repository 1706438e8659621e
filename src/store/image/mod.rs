//! Container images as the roots of targets: the output of `docker save`, and OCI layouts.
//!
//! [`open`] gives the [`Image`]s in a file, each with a [`Root`] that reads like the root of a container made from it.
//!
//! | File | Its job |
//! |---|---|
//! | [`package`] | Finds the parts of the directory or tar file by name |
//! | [`manifest`] | Reads which images are in it, and which layers each has |
//! | [`tree`] | Applies the layers' lists of files to each other, and follows paths through the result |
//! | [`layers`] | Lists the layers, and extracts files from them |
//!
//! Only the lists of files are read at first. Content is extracted when it is opened, into a file with no name, so no
//! path from an image ever reaches the filesystem.

mod layers;
mod manifest;
mod package;
#[cfg(test)]
mod tests;
mod tree;

use crate::base::error::{Context, Error, Result};
use crate::base::sync::lock;
use crate::base::text::Name;
use crate::sys::blob::Blob;
use crate::sys::fs::{FileTree, Root};
use layers::{LayerFile, Layers};
use manifest::Description;
use package::Package;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::{io, mem};
use tree::{Budget, Tree};

/// Listing a directory is a sign that its files will be opened, as those of a package database are. Files up to this
/// size are then extracted together.
const SMALL_FILE: u64 = 1 << 20;

pub(crate) struct Image {
    /// The flag that names this image and no other.
    pub flag: String,
    pub root: Root,
    files: Arc<ImageFiles>,
}

impl Image {
    /// Notes that `path` is likely to be opened. A compressed layer can be read only from its start, so all the files
    /// that are expected are extracted in one pass.
    pub fn expect(&self, path: &Path) {
        if let Ok(file) = self.files.tree.file(path.as_os_str().as_bytes()) {
            lock(&self.files.expected).insert(file);
        }
    }
}

struct ImageFiles {
    tree: Tree<LayerFile>,
    /// The images in one file share their layers.
    layers: Arc<Layers>,
    expected: Mutex<BTreeSet<LayerFile>>,
}

impl FileTree for ImageFiles {
    fn open(&self, path: &Path) -> io::Result<Blob> {
        let file = self.tree.file(path.as_os_str().as_bytes())?;
        if let Some(content) = self.layers.extracted(file) {
            return Ok(content);
        }
        let expected = mem::take(&mut *lock(&self.expected));
        self.layers.extract(file, expected)
    }

    fn check_directory(&self, path: &Path) -> io::Result<()> {
        self.tree.entries(path.as_os_str().as_bytes()).map(drop)
    }

    fn names(&self, directory: &Path) -> io::Result<Vec<Name>> {
        let mut names = Vec::new();
        for (name, file) in self.tree.entries(directory.as_os_str().as_bytes())? {
            names.push(name.clone());
            lock(&self.expected).extend(file.filter(|file| file.extent.size <= SMALL_FILE));
        }
        Ok(names)
    }
}

/// The images of `--image FILE[:NAME]`.
pub(crate) fn open(given: &Path) -> Result<Vec<Image>> {
    let (path, choice) = split_choice(given);
    let flag = format!("--image {}", path.display());
    let failure = || format!("cannot read {flag}");

    let mut budget = Budget::new();
    let package = Package::open(path, &mut budget).context(failure);
    let package = package.map_err(with_help)?;
    let all = manifest::read(&package, &mut budget).context(failure);
    let all = all.map_err(with_help)?;
    let mut chosen: Vec<&Description> = all.iter().collect();
    if let Some(choice) = choice {
        chosen.retain(|image| image.is_chosen_by(choice));
        if chosen.is_empty() {
            return Err(no_such_image(path, choice, &all));
        }
    }

    let stacked = Layers::stack(flag.clone(), &package, &chosen, &mut budget).context(failure);
    let (layers, trees) = stacked.map_err(with_help)?;
    let layers = Arc::new(layers);
    let mut images = Vec::new();
    for (description, tree) in chosen.into_iter().zip(trees) {
        let files = Arc::new(ImageFiles {
            tree,
            layers: layers.clone(),
            expected: Mutex::default(),
        });
        let flag = match all.len() {
            1 => flag.clone(),
            _ => format!("{flag}:{}", description.choice_among(&all)),
        };
        let root = Root::of_tree(files.clone());
        images.push(Image { flag, root, files });
    }
    Ok(images)
}

/// The two parts of `FILE[:NAME]`. Either may have colons of its own, so the file is the longest that exists.
fn split_choice(given: &Path) -> (&Path, Option<&str>) {
    if given.exists() {
        return (given, None);
    }
    let bytes = given.as_os_str().as_bytes();
    for colon in memchr::memrchr_iter(b':', bytes) {
        let path = Path::new(OsStr::from_bytes(&bytes[..colon]));
        if path.exists()
            && let Ok(choice) = str::from_utf8(&bytes[colon + 1..])
        {
            return (path, Some(choice));
        }
    }
    (given, None)
}

fn with_help(error: Error) -> Error {
    error.help(
        "give a file from `docker save -o FILE IMAGE` or `podman save`, or an OCI layout; \
         for a copy of a root, as from `docker export`, unpack it and use --symfs",
    )
}

fn no_such_image(path: &Path, choice: &str, all: &[Description]) -> Error {
    let path = path.display();
    let mut error = Error::new(format!("{path} has no image called {choice}"));
    for image in all {
        error = error.detail(format!("it has {}", image.choice_among(all)));
    }
    error.help(format!("give one of those, or only --image {path}"))
}
