//! The bytes of a file that someone else may change while we read it.
//!
//! They are read with `pread`, and never through a pointer: a mapped file that its owner truncates raises SIGBUS.

use crate::base::error::invalid;
use crate::base::id::{Digest, Stamp};
use crate::base::limits;
use crate::base::sync::lock;
use crate::sys::held::Held;
use crate::sys::process::file_limit;
use std::collections::VecDeque;
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, OnceLock, Weak};

/// A range of a file, or of bytes in memory. Clones and slices share one descriptor.
#[derive(Clone)]
pub(crate) struct Blob {
    source: Arc<Source>,
    base: u64,
    len: u64,
    digest: Arc<OnceLock<Digest>>,
}

/// What a blob and all its slices read from.
struct Source {
    bytes: Bytes,
    stamp: Option<Stamp>,
}

enum Bytes {
    File(Held),
    Memory(Vec<u8>),
    /// Blobs that follow each other, each with its offset.
    Joined(Vec<(u64, Blob)>),
}

/// Tells blobs apart without reading a file's content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
pub(crate) enum BlobKey {
    File { stamp: Stamp, base: u64, len: u64 },
    Content(Digest),
}

/// What has happened to a file since it was opened, as far as its inode tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileChange {
    None,
    Deleted,
    /// It was linked, renamed or given another mode. Or it was overwritten and its time was set back, as by `cp -p`.
    Touched,
    Rewritten,
}

impl FileChange {
    fn since(opened: Stamp, now: &Metadata) -> Self {
        let stamp = Stamp::from(now);
        if stamp.modified != opened.modified {
            Self::Rewritten
        } else if stamp.changed == opened.changed {
            Self::None
        } else if now.nlink() == 0 {
            Self::Deleted
        } else {
            Self::Touched
        }
    }
}

/// A whole file that may lose its descriptor.
struct Spare {
    source: Weak<Source>,
    digest: Arc<OnceLock<Digest>>,
}

impl Spare {
    /// Adds this file to the queue, and takes the oldest one out if the queue has half of our descriptors.
    fn enqueue(self) -> Option<Self> {
        static QUEUE: Mutex<VecDeque<Spare>> = Mutex::new(VecDeque::new());
        let mut queue = lock(&QUEUE);
        let most = file_limit() / 2;
        if queue.len() >= most.min(queue.capacity()) {
            queue.retain(|spare| spare.source.strong_count() > 0);
        }
        let oldest = if queue.len() >= most {
            queue.pop_front()
        } else {
            None
        };
        queue.push_back(self);
        oldest
    }

    fn close(self) {
        let Some(source) = self.source.upgrade() else {
            return;
        };
        let blob = Blob {
            base: 0,
            len: source.stamp.map_or(0, |stamp| stamp.size),
            source,
            digest: self.digest,
        };
        // Without a descriptor, only its hash can show that it was rewritten.
        if let Bytes::File(held) = &blob.source.bytes
            && blob.digest().is_ok()
        {
            held.close(blob.len as usize);
        }
    }
}

/// Reads a blob from its start to its end.
struct BlobReader {
    blob: Blob,
    position: u64,
}

impl io::Read for BlobReader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = (self.blob.len - self.position).min(into.len() as u64) as usize;
        self.blob.read_into(self.position, &mut into[..len])?;
        self.position += len as u64;
        Ok(len)
    }
}

/// Fills `into` from the blobs that follow each other in `parts`, starting at the offset `at`.
fn read_joined(parts: &[(u64, Blob)], at: u64, mut into: &mut [u8]) -> io::Result<()> {
    let first = parts.partition_point(|(start, part)| start + part.len <= at);
    for (start, part) in &parts[first..] {
        let skip = at.saturating_sub(*start);
        let len = into.len().min((part.len - skip) as usize);
        let (piece, rest) = into.split_at_mut(len);
        part.read_into(skip, piece)?;
        into = rest;
        if into.is_empty() {
            break;
        }
    }
    Ok(())
}

/// A zeroed buffer, or an error where the allocator would abort.
pub(crate) fn buffer(len: u64) -> io::Result<Vec<u8>> {
    // Reserving first finds out whether there is room; `vec!` then gets untouched zero pages.
    let fits = len <= limits::IN_MEMORY && Vec::<u8>::new().try_reserve_exact(len as usize).is_ok();
    if !fits {
        return Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            format!("{len} bytes do not fit in memory"),
        ));
    }
    Ok(vec![0; len as usize])
}

impl Blob {
    fn new(bytes: Bytes, stamp: Option<Stamp>, len: u64) -> Self {
        Self {
            source: Arc::new(Source { bytes, stamp }),
            base: 0,
            len,
            digest: Arc::default(),
        }
    }

    pub fn from_file(file: File) -> io::Result<Self> {
        let stamp = Stamp::from(&file.metadata()?);
        Ok(Self::new(
            Bytes::File(Held::new(file)),
            Some(stamp),
            stamp.size,
        ))
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        let len = bytes.len() as u64;
        Self::new(Bytes::Memory(bytes), None, len)
    }

    pub fn join(parts: Vec<Self>) -> Self {
        let mut len = 0;
        let mut joined = Vec::with_capacity(parts.len());
        for part in parts {
            let start = len;
            len += part.len;
            joined.push((start, part));
        }
        Self::new(Bytes::Joined(joined), None, len)
    }

    /// A copy in memory that keeps the file's identity and no longer depends on its filesystem.
    pub fn detach(&self) -> io::Result<Self> {
        Ok(Self::new(
            Bytes::Memory(self.read(0, self.len)?),
            self.stamp(),
            self.len,
        ))
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// The file's identity when it was opened.
    pub fn stamp(&self) -> Option<Stamp> {
        if self.base == 0 {
            self.source.stamp
        } else {
            None
        }
    }

    pub fn file(&self) -> Option<Arc<File>> {
        match &self.source.bytes {
            Bytes::File(held) => held.file(),
            _ => None,
        }
    }

    /// Lets a whole file that should no longer change lose its descriptor, once newer ones have half of all.
    pub fn spare_descriptor(self) -> Self {
        const LARGEST: u64 = 256 << 20;
        let is_whole_file =
            self.file().is_some() && self.stamp().is_some_and(|stamp| stamp.size == self.len);
        if self.len > LARGEST || !is_whole_file {
            return self;
        }
        let spare = Spare {
            source: Arc::downgrade(&self.source),
            digest: self.digest.clone(),
        };
        if let Some(oldest) = spare.enqueue() {
            oldest.close();
        }
        self
    }

    pub fn key(&self) -> BlobKey {
        match self.source.stamp {
            Some(stamp) => BlobKey::File {
                stamp,
                base: self.base,
                len: self.len,
            },
            None => BlobKey::Content(self.digest().unwrap_or(Digest([0; 32]))),
        }
    }

    /// A part of this blob, cut short where the blob ends.
    pub fn slice(&self, offset: u64, len: u64) -> Self {
        let offset = offset.min(self.len);
        let len = len.min(self.len - offset);
        if len == self.len {
            return self.clone();
        }
        Self {
            source: self.source.clone(),
            base: self.base + offset,
            len,
            digest: Arc::default(),
        }
    }

    /// All of the file that this is a part of.
    pub fn whole_file(&self) -> Self {
        let len = self
            .source
            .stamp
            .map_or(self.base + self.len, |stamp| stamp.size);
        Self {
            source: self.source.clone(),
            base: 0,
            len,
            digest: Arc::default(),
        }
    }

    fn check(&self, offset: u64, len: u64) -> io::Result<()> {
        let inside = offset.checked_add(len).is_some_and(|end| end <= self.len);
        if inside {
            Ok(())
        } else {
            Err(invalid("the file is cut short"))
        }
    }

    pub fn read_into(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.check(offset, into.len() as u64)?;
        let at = self.base + offset;
        match &self.source.bytes {
            Bytes::File(file) => file
                .read_exact_at(into, at)
                .map_err(|error| match error.kind() {
                    io::ErrorKind::UnexpectedEof => invalid("the file shrank while it was read"),
                    _ => error,
                }),
            Bytes::Memory(bytes) => {
                into.copy_from_slice(&bytes[at as usize..][..into.len()]);
                Ok(())
            }
            Bytes::Joined(parts) => read_joined(parts, at, into),
        }
    }

    pub fn read(&self, offset: u64, len: u64) -> io::Result<Vec<u8>> {
        self.check(offset, len)?;
        let mut bytes = buffer(len)?;
        self.read_into(offset, &mut bytes)?;
        Ok(bytes)
    }

    /// The whole of a map file, kallsyms copy or the like.
    pub fn read_text(&self) -> io::Result<Vec<u8>> {
        if self.len > limits::TEXT_FILE {
            return Err(invalid(format!(
                "it is larger than the limit of {} bytes",
                limits::TEXT_FILE
            )));
        }
        self.read(0, self.len)
    }

    pub fn for_each_chunk(&self, mut each: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        const CHUNK: u64 = 256 << 10;
        let mut chunk = vec![0; self.len.min(CHUNK) as usize];
        for offset in (0..self.len).step_by(CHUNK as usize) {
            let chunk = &mut chunk[..(self.len - offset).min(CHUNK) as usize];
            self.read_into(offset, chunk)?;
            each(chunk)?;
        }
        Ok(())
    }

    pub fn into_reader(self) -> impl io::Read {
        BlobReader {
            blob: self,
            position: 0,
        }
    }

    /// Copies the content, and returns the hash of exactly what was written.
    pub fn copy_to(&self, out: &mut impl Write) -> io::Result<Digest> {
        let mut hasher = blake3::Hasher::new();
        self.for_each_chunk(|chunk| {
            hasher.update(chunk);
            out.write_all(chunk)
        })?;
        let digest = hasher.finalize().into();
        if self.was_rewritten() || *self.digest.get_or_init(|| digest) != digest {
            return Err(invalid("the file changed while it was read"));
        }
        Ok(digest)
    }

    pub fn change(&self) -> FileChange {
        let (Some(file), Some(opened)) = (self.file(), self.source.stamp) else {
            return FileChange::None;
        };
        match file.metadata() {
            Ok(now) => FileChange::since(opened, &now),
            Err(_) => FileChange::None,
        }
    }

    pub fn was_rewritten(&self) -> bool {
        self.change() == FileChange::Rewritten
    }

    pub fn digest(&self) -> io::Result<Digest> {
        match self.known_digest() {
            Some(digest) => Ok(digest),
            None => self.copy_to(&mut io::sink()),
        }
    }

    /// Whether the two are the same bytes. A build ID would not show that, since builds can share one.
    pub fn is_copy_of(&self, other: &Self) -> bool {
        if self.len != other.len {
            return false;
        }
        if self.key() == other.key() {
            return true;
        }
        let Ok(digest) = self.digest() else {
            return false;
        };
        other.digest().ok() == Some(digest)
    }

    pub fn known_digest(&self) -> Option<Digest> {
        self.digest.get().copied()
    }

    /// Records a hash that the store already has for this very file.
    pub fn assume_digest(&self, digest: Digest) {
        _ = self.digest.set(digest);
    }
}
