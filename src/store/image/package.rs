//! The directory or tar file that images come in. Its parts are manifests, which are JSON, and layers.

use super::tree::{Budget, Tree};
use crate::base::error::invalid;
use crate::base::limits;
use crate::perfdata::recording::spool;
use crate::store::decompress::is_compressed;
use crate::store::tar_walk::{Extent, MemberKind, TarFile};
use crate::sys::blob::{Blob, BlobKey};
use crate::sys::fs::Root;
use rustc_hash::FxHashMap;
use rustix::fs::{Mode, OFlags, fcntl_setfl};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

pub(super) enum Package {
    Directory(Root),
    Tar(TarPackage),
}

pub(super) struct TarPackage {
    file: Blob,
    members: Tree<Extent>,
    /// The directory that has all the members, if the tar file was made from outside the layout.
    top: Vec<u8>,
    /// The JSON members of a compressed file, each of which would otherwise take a pass over it.
    documents: FxHashMap<Extent, Vec<u8>>,
}

/// Where a layer is.
#[derive(Clone)]
pub(super) enum Part {
    File(Blob),
    /// In a tar file that is compressed as a whole.
    Compressed {
        outer: Blob,
        extent: Extent,
    },
}

/// What tells one layer from another, even if it has several names.
#[derive(PartialEq, Eq, Hash)]
pub(super) enum PartKey {
    File(BlobKey),
    Compressed(Extent),
}

impl Part {
    pub fn key(&self) -> PartKey {
        match self {
            Self::File(file) => PartKey::File(file.key()),
            Self::Compressed { extent, .. } => PartKey::Compressed(*extent),
        }
    }

    /// Its place in the order that a [`PartReader`] needs.
    pub fn position(&self) -> u64 {
        match self {
            Self::File(_) => 0,
            Self::Compressed { extent, .. } => extent.offset,
        }
    }

    /// The most that it can take on the disk.
    pub fn stored_size(&self) -> u64 {
        match self {
            Self::File(file) => file.len(),
            Self::Compressed { outer, extent } => outer.len().min(extent.size),
        }
    }
}

impl Package {
    pub fn open(path: &Path, budget: &mut Budget) -> io::Result<Self> {
        let kind = fs::metadata(path)?.file_type();
        if kind.is_dir() {
            return Ok(Self::Directory(Root::HOST.enter(path)?));
        }
        let file = if kind.is_fifo() {
            read_pipe(path)?
        } else {
            Root::HOST.open(path)?
        };
        TarPackage::read(file, budget).map(Self::Tar)
    }

    pub fn part(&self, name: &str) -> io::Result<Part> {
        match self {
            Self::Directory(root) => root.open(name.as_ref()).map(Part::File),
            Self::Tar(tar) => tar.part(name),
        }
    }

    /// The text of a manifest or the like.
    pub fn document(&self, name: &str) -> io::Result<Vec<u8>> {
        let text = match (self.part(name)?, self) {
            (Part::File(file), _) if file.len() <= limits::IMAGE_MANIFEST => {
                Some(file.read(0, file.len())?)
            }
            (Part::Compressed { extent, .. }, Self::Tar(tar)) => {
                tar.documents.get(&extent).cloned()
            }
            _ => None,
        };
        text.ok_or_else(|| invalid("it is not JSON, or is larger than the limit"))
    }
}

/// A copy of all that comes through a pipe, as with `<(docker save IMAGE)`. It is empty if the pipe has no writer.
fn read_pipe(path: &Path) -> io::Result<Blob> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let pipe = rustix::fs::open(path, flags, Mode::empty())?;
    fcntl_setfl(&pipe, OFlags::empty())?;
    spool(&mut File::from(pipe), &[])
}

impl TarPackage {
    fn read(file: Blob, budget: &mut Budget) -> io::Result<Self> {
        let mut tar = TarFile::open(&file)?;
        let mut members = Tree::new();
        let mut documents = FxHashMap::default();
        while let Some(member) = tar.next_member()? {
            let extent = member.extent;
            let may_be_document =
                member.kind == MemberKind::File && extent.size <= limits::IMAGE_MANIFEST;
            if may_be_document && tar.in_place(extent).is_none() {
                let mut text = Vec::new();
                tar.copy(extent, &mut text)?;
                if matches!(text.trim_ascii_start(), [b'{' | b'[', ..]) {
                    budget.spend(text.capacity())?;
                    documents.insert(extent, text);
                }
            }
            members.add_all(&[member], |extent| extent, budget)?;
        }
        let at_top: Vec<_> = members.entries(b"/")?.take(2).collect();
        let top = match at_top[..] {
            [(name, None)] => name.to_vec(),
            _ => Vec::new(),
        };
        Ok(Self {
            file,
            members,
            top,
            documents,
        })
    }

    fn part(&self, name: &str) -> io::Result<Part> {
        let path = [&self.top[..], b"/", name.as_bytes()].concat();
        let extent = self.members.file(&path)?;
        if is_compressed(&self.file) {
            let outer = self.file.clone();
            return Ok(Part::Compressed { outer, extent });
        }
        Ok(Part::File(self.file.slice(extent.offset, extent.size)))
    }
}

/// Reads layers in one pass over their package.
#[derive(Default)]
pub(super) struct PartReader {
    outer: Option<TarFile<'static>>,
}

impl PartReader {
    /// Opens a layer. Those in a compressed file must be opened in the order that they have there.
    pub fn open(&mut self, part: &Part) -> io::Result<TarFile<'_>> {
        match part {
            Part::File(file) => TarFile::open(file),
            Part::Compressed { outer, extent } => {
                let outer = match self.outer.take() {
                    Some(open) => open,
                    None => TarFile::open(outer)?,
                };
                self.outer.insert(outer).open_inner(*extent)
            }
        }
    }
}
