//! Objects, which are copies of binaries under the hash of their content, and finished symbol tables.
//!
//! Hashing a large binary is slow, so the index remembers hashes. Each of its entries is a symbolic link whose target
//! is an object's hash, and whose name is the hash of one of three keys:
//!
//! - the stamp of a target's file, which says that the file has this object's content;
//! - the stamp of the object itself, which says that it has been checked in this boot;
//! - a size, which says that some object has that size.

use super::handle::{Store, StoreWriter};
use super::layout::{INDEX, OBJECTS, TABLES};
use crate::base::error::invalid;
use crate::base::id::{BuildId, Digest};
use crate::base::log;
use crate::symbols::SymbolTable;
use crate::sys::atomic::AtomicFile;
use crate::sys::blob::{Blob, BlobKey};
use crate::sys::clock::{self, SECOND};
use crate::sys::query;
use serde::Serialize;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

/// The hash that a link of the index gives.
pub(super) fn link_target(link: &Path) -> Option<Digest> {
    fs::read_link(link).ok()?.to_str()?.parse().ok()
}

/// `link` is `None` for a file that has no usable key.
fn read_link(link: Option<PathBuf>) -> Option<Digest> {
    link_target(&link?)
}

/// A failure is ignored, since a link is only a shortcut and is usually there already.
fn make_link(link: Option<PathBuf>, digest: Digest) {
    if let Some(link) = link {
        _ = symlink(digest.to_string(), link);
    }
}

impl Store {
    pub fn object_path(&self, digest: Digest) -> PathBuf {
        self.root.join(OBJECTS).join(digest.to_string())
    }

    /// Opens an object. It is hashed once in each boot, since a power cut may have left it with the wrong bytes.
    pub fn object(&self, digest: Digest) -> io::Result<Blob> {
        let blob = Blob::from_file(File::open(self.object_path(digest))?)?;
        if read_link(self.link_of_checked(&blob)) == Some(digest) {
            blob.assume_digest(digest);
        } else if blob.digest()? == digest {
            make_link(self.link_of_checked(&blob), digest);
        } else {
            _ = fs::remove_file(self.object_path(digest));
            log::warn(format!(
                "the store's object {digest} was damaged, and is dropped; the next scan of its binary saves it anew"
            ));
            return Err(invalid("it is damaged"));
        }
        Ok(blob)
    }

    fn has_object(&self, digest: Digest) -> bool {
        self.object(digest).is_ok()
    }

    /// The hash of `blob`, if it is known without reading the file.
    pub fn recall_digest(&self, blob: &Blob) -> Option<Digest> {
        if let Some(digest) = blob.known_digest() {
            return Some(digest);
        }
        let digest = read_link(self.link_by_stamp(blob))?;
        blob.assume_digest(digest);
        Some(digest)
    }

    /// The hash of `blob`, if the store may have that content. Each container has its own stamp for
    /// one binary, so a file that has the size of an object is hashed; that is cheaper than copying it.
    pub fn known_digest(&self, blob: &Blob) -> Option<Digest> {
        if let Some(digest) = self.recall_digest(blob) {
            return Some(digest);
        }
        if blob.file().is_some() && read_link(self.link_by_size(blob)).is_none() {
            return None;
        }
        blob.digest().ok()
    }

    fn index_link(&self, key: &impl Serialize) -> Option<PathBuf> {
        let name = Digest::of(&serde_json::to_vec(key).ok()?);
        Some(self.root.join(INDEX).join(name.to_string()))
    }

    /// The link that says that an object has been checked. Its key leaves out the change time, since a hard link
    /// from perf's cache moves that.
    fn link_of_checked(&self, object: &Blob) -> Option<PathBuf> {
        let stamp = object.stamp()?;
        self.index_link(&(&self.boot_id, stamp.inode, stamp.size, stamp.modified))
    }

    fn link_by_size(&self, blob: &Blob) -> Option<PathBuf> {
        self.index_link(&blob.len())
    }

    /// The link that says which object a file is, where its stamp can be trusted to change with its content.
    fn link_by_stamp(&self, blob: &Blob) -> Option<PathBuf> {
        let key = blob.key();
        let BlobKey::File { stamp, .. } = key else {
            return None;
        };
        let file = blob.file()?;
        let mut mount = 0;
        if stamp.changed % SECOND == 0 {
            // Where times are whole seconds, a file that was just written may be written again with the same stamp.
            if clock::wall().saturating_sub(stamp.changed) <= 2 * SECOND {
                return None;
            }
            // Two images with such times can also have the same stamps, but never the same mount.
            mount = query::unique_mount(&file)?;
        }
        self.index_link(&(&self.boot_id, key, mount))
    }

    fn table_path(&self, key: Digest) -> PathBuf {
        self.root.join(TABLES).join(key.to_string())
    }

    pub fn has_table(&self, key: Digest) -> bool {
        self.table_path(key).exists()
    }

    /// A damaged table is removed, to make way for a new one.
    pub fn table(&self, key: Digest) -> Option<SymbolTable> {
        let path = self.table_path(key);
        let file = Blob::from_file(File::open(&path).ok()?).ok()?;
        let table = SymbolTable::decode(&file);
        if table.is_none() {
            _ = fs::remove_file(path);
        }
        table
    }

    /// The ID of the entry in perf's cache that was made from the inputs that `key` stands for.
    pub fn entry_id(&self, key: Digest) -> Option<BuildId> {
        BuildId::new(&fs::read(self.table_path(key)).ok()?)
    }
}

impl StoreWriter<'_> {
    /// Stores the content of `blob`, unless it is there already.
    pub fn put(&self, blob: &Blob) -> io::Result<Digest> {
        let store = self.store;
        let digest = match store.known_digest(blob) {
            Some(digest) if store.has_object(digest) => digest,
            _ => self.copy_in(blob)?,
        };
        make_link(store.link_by_stamp(blob), digest);
        if blob.file().is_some() {
            make_link(store.link_by_size(blob), digest);
        }
        Ok(digest)
    }

    /// The hash is known only once the copy is made, which is dropped if the store turns out to have that object.
    fn copy_in(&self, blob: &Blob) -> io::Result<Digest> {
        let store = self.store;
        let mut atomic_file = AtomicFile::new(&store.root.join(OBJECTS))?;
        let digest = blob.copy_to(atomic_file.file())?;
        if !store.has_object(digest) {
            let copy = Blob::from_file(atomic_file.file().try_clone()?)?;
            atomic_file.replace(&store.object_path(digest))?;
            make_link(store.link_of_checked(&copy), digest);
            self.count_added(blob.len());
        }
        Ok(digest)
    }

    pub fn put_table(&self, key: Digest, table: &SymbolTable) -> io::Result<()> {
        let mut atomic_file = AtomicFile::new(&self.store.root.join(TABLES))?;
        table.encode(atomic_file.file())?;
        self.count_added(atomic_file.file().metadata()?.len());
        atomic_file.replace(&self.store.table_path(key))
    }

    pub fn put_entry_id(&self, key: Digest, id: BuildId) -> io::Result<()> {
        let mut atomic_file = AtomicFile::new(&self.store.root.join(TABLES))?;
        atomic_file.file().write_all(id.as_bytes())?;
        atomic_file.replace(&self.store.table_path(key))
    }
}
