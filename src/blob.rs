//! The bytes of a file that someone else may change while we read it.
//!
//! They are read with `pread`, and never through a pointer: a mapped file that its owner truncates raises SIGBUS.

use crate::error::invalid;
use crate::id::{Digest, Stamp};
use crate::limits;
use crate::sys::held::Held;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, Mutex, OnceLock, Weak};

#[derive(Clone)]
pub(crate) struct Blob {
    source: Arc<Source>,
    base: u64,
    len: u64,
    digest: Arc<OnceLock<Digest>>,
}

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

/// A zeroed buffer, or an error where the allocator would abort.
pub(crate) fn buffer(len: u64) -> io::Result<Vec<u8>> {
    // Reserving first finds out whether there is room; `vec!` then gets untouched zero pages.
    let fits = len <= limits::IN_MEMORY && Vec::<u8>::new().try_reserve_exact(len as usize).is_ok();
    if !fits {
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, format!("{len} bytes do not fit in memory")));
    }
    Ok(vec![0; len as usize])
}

impl Blob {
    fn new(bytes: Bytes, stamp: Option<Stamp>, len: u64) -> Self {
        Self { source: Arc::new(Source { bytes, stamp }), base: 0, len, digest: Arc::default() }
    }

    pub fn from_file(file: File) -> io::Result<Self> {
        let stamp = Stamp::from(&file.metadata()?);
        Ok(Self::new(Bytes::File(Held::new(file)), Some(stamp), stamp.size))
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        let len = bytes.len() as u64;
        Self::new(Bytes::Memory(bytes), None, len)
    }

    pub fn join(parts: Vec<Self>) -> Self {
        let mut len = 0;
        let parts = parts.into_iter().map(|part| {
            len += part.len;
            (len - part.len, part)
        });
        Self::new(Bytes::Joined(parts.collect()), None, len)
    }

    /// A copy in memory that keeps the file's identity and no longer depends on its filesystem.
    pub fn detach(&self) -> io::Result<Self> {
        Ok(Self::new(Bytes::Memory(self.read(0, self.len)?), self.stamp(), self.len))
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// The file's identity when it was opened.
    pub fn stamp(&self) -> Option<Stamp> {
        self.source.stamp.filter(|_| self.base == 0)
    }

    pub fn file(&self) -> Option<Arc<File>> {
        match &self.source.bytes {
            Bytes::File(held) => held.file(),
            _ => None,
        }
    }

    /// Lets a whole file that should no longer change lose its descriptor, once newer ones have half of all.
    pub fn spare_descriptor(self) -> Self {
        type Spare = (Weak<Source>, Arc<OnceLock<Digest>>);
        static OPEN: Mutex<VecDeque<Spare>> = Mutex::new(VecDeque::new());
        if self.len > 256 << 20 || self.file().and(self.stamp()).is_none_or(|stamp| stamp.size != self.len) {
            return self;
        }
        let (mut open, most) = (crate::sync::lock(&OPEN), crate::sys::process::file_limit() / 2);
        if open.len() >= most.min(open.capacity()) {
            open.retain(|(source, _)| source.strong_count() > 0);
        }
        let oldest = if open.len() >= most { open.pop_front() } else { None };
        open.push_back((Arc::downgrade(&self.source), self.digest.clone()));
        drop(open);
        if let Some((source, digest)) = oldest.and_then(|(source, digest)| Some((source.upgrade()?, digest))) {
            let oldest = Self { base: 0, len: source.stamp.map_or(0, |stamp| stamp.size), source, digest };
            // From now on only its hash can show that it was rewritten.
            if let (Bytes::File(held), Ok(_)) = (&oldest.source.bytes, oldest.digest()) {
                held.close(oldest.len as usize);
            }
        }
        self
    }

    pub fn key(&self) -> BlobKey {
        match (self.source.stamp, &self.source.bytes) {
            (Some(stamp), _) => BlobKey::File { stamp, base: self.base, len: self.len },
            (None, _) => BlobKey::Content(self.digest().unwrap_or(Digest([0; 32]))),
        }
    }

    /// A part of this blob, cut short where the blob ends.
    pub fn slice(&self, offset: u64, len: u64) -> Self {
        let offset = offset.min(self.len);
        let len = len.min(self.len - offset);
        if len == self.len {
            return self.clone();
        }
        Self { source: self.source.clone(), base: self.base + offset, len, digest: Arc::default() }
    }

    /// All of the file that this is a part of.
    pub fn whole_file(&self) -> Self {
        let len = self.source.stamp.map_or(self.base + self.len, |stamp| stamp.size);
        Self { source: self.source.clone(), base: 0, len, digest: Arc::default() }
    }

    fn check(&self, offset: u64, len: u64) -> io::Result<()> {
        let inside = offset.checked_add(len).is_some_and(|end| end <= self.len);
        if inside { Ok(()) } else { Err(invalid("the file is cut short")) }
    }

    pub fn read_into(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.check(offset, into.len() as u64)?;
        let at = self.base + offset;
        match &self.source.bytes {
            Bytes::File(file) => file.read_exact_at(into, at).map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => invalid("the file shrank while it was read"),
                _ => error,
            }),
            Bytes::Memory(bytes) => {
                into.copy_from_slice(&bytes[at as usize..][..into.len()]);
                Ok(())
            }
            Bytes::Joined(parts) => {
                let (mut rest, first) = (into, parts.partition_point(|(start, part)| start + part.len <= at));
                for (start, part) in &parts[first..] {
                    let skip = at.saturating_sub(*start);
                    let (piece, later) = rest.split_at_mut(rest.len().min((part.len - skip) as usize));
                    part.read_into(skip, piece)?;
                    rest = later;
                    if rest.is_empty() {
                        break;
                    }
                }
                Ok(())
            }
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
            return Err(invalid(format!("it is larger than the limit of {} bytes", limits::TEXT_FILE)));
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
        struct Cursor(Blob, u64);
        impl io::Read for Cursor {
            fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
                let len = (self.0.len - self.1).min(into.len() as u64);
                self.0.read_into(self.1, &mut into[..len as usize])?;
                self.1 += len;
                Ok(len as usize)
            }
        }
        Cursor(self, 0)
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

    /// Whether the file's content changed since it was opened. Being unlinked does not count.
    fn was_rewritten(&self) -> bool {
        let now = self.file().and_then(|file| file.metadata().ok()).map(|meta| Stamp::from(&meta));
        now.zip(self.source.stamp).is_some_and(|(now, then)| now.modified != then.modified)
    }

    pub fn digest(&self) -> io::Result<Digest> {
        self.known_digest().map_or_else(|| self.copy_to(&mut io::sink()), Ok)
    }

    /// Whether the two are the same bytes. A build ID would not show that, since builds can share one.
    pub fn is_copy_of(&self, other: &Self) -> bool {
        self.len == other.len
            && (self.key() == other.key() || self.digest().is_ok_and(|digest| other.digest().ok() == Some(digest)))
    }

    pub fn known_digest(&self) -> Option<Digest> {
        self.digest.get().copied()
    }

    /// Records a hash that the store already has for this very file.
    pub fn assume_digest(&self, digest: Digest) {
        _ = self.digest.set(digest);
    }
}
