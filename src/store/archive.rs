//! Walking a tar file, from one member's header to the next.
//!
//! The `tar` crate decodes each header, but its reader does not do the walk. That reader loads a long name of any
//! size, unless it is in raw mode, and in any mode it fails at a header that is cut short. A pack that is cut short
//! must be walked as far as it goes, so that its manifest can say what is missing.

use crate::base::error::invalid;
use crate::sys::blob::Blob;
use std::collections::BTreeMap;
use std::io;
use std::io::Read;
use std::ops::Range;

/// The size of a header. Each member's content is padded to a multiple of it.
pub(super) const BLOCK: u64 = 512;
/// Where a header has the format's magic word.
const MAGIC: Range<usize> = 257..262;

/// Where the bytes of a tar file come from.
pub(super) trait TarInput {
    /// The block at `offset`, which is the next one. It is short or empty if the file ends there.
    fn read_header(&mut self, offset: u64) -> io::Result<Vec<u8>>;

    /// Gets past the content that follows `header`, whose size includes its padding.
    fn pass_content(&mut self, header: &[u8], padded_size: u64) -> io::Result<()>;
}

/// A file that can be read at any offset, so that no content need be read.
impl TarInput for Blob {
    fn read_header(&mut self, offset: u64) -> io::Result<Vec<u8>> {
        Ok(self.read(offset, BLOCK).unwrap_or_default())
    }

    fn pass_content(&mut self, _: &[u8], _: u64) -> io::Result<()> {
        Ok(())
    }
}

/// Where a member's content is, going by its header. The file may end before that does.
struct MemberExtent {
    offset: u64,
    size: u64,
}

/// The regular files in a tar file, by name.
pub(super) struct TarIndex {
    members: BTreeMap<String, MemberExtent>,
    /// Where the last member ends.
    pub end: u64,
}

impl TarIndex {
    /// Walks up to the end marker, or as far as the file goes. Of two members with one name, the later counts.
    pub fn read(input: &mut impl TarInput) -> io::Result<Self> {
        let mut members = BTreeMap::new();
        let mut offset = 0;
        loop {
            let block = input.read_header(offset)?;
            if block.len() as u64 != BLOCK || block.iter().all(|&byte| byte == 0) {
                return Ok(Self {
                    members,
                    end: offset,
                });
            }
            let header = tar::Header::from_byte_slice(&block);
            let size = header.entry_size()?;
            let padded_size = size.checked_next_multiple_of(BLOCK).unwrap_or(u64::MAX);
            input.pass_content(&block, padded_size)?;
            offset = offset.saturating_add(BLOCK);
            if header.entry_type().is_file() {
                let path = header.path_bytes();
                let name = String::from_utf8_lossy(&path)
                    .trim_start_matches("./")
                    .to_owned();
                members.insert(name, MemberExtent { offset, size });
            }
            offset = offset.saturating_add(padded_size);
        }
    }

    /// The content of each member, as a part of the tar file that was walked.
    pub fn members_in(self, file: &Blob) -> BTreeMap<String, Blob> {
        let members = self.members.into_iter();
        members
            .map(|(name, extent)| (name, file.slice(extent.offset, extent.size)))
            .collect()
    }
}

/// Whether the first bytes of a file are those of a tar file.
pub(super) fn has_magic(start: &[u8]) -> bool {
    start.get(MAGIC) == Some(b"ustar")
}

/// Whether a file is a tar file. A recording may have the magic word there by chance, but has its own at the start.
pub(super) fn is_tar(file: &Blob) -> bool {
    file.read(0, MAGIC.end as u64)
        .is_ok_and(|start| has_magic(&start) && !start.starts_with(b"PERF"))
}

/// Reads what follows the last member of a tar file, and fails if another file begins there.
pub(super) fn check_padding(rest: impl Read) -> io::Result<()> {
    const MOST_PADDING: u64 = 1 << 20;
    let mut padding = Vec::new();
    rest.take(MOST_PADDING).read_to_end(&mut padding)?;
    if padding.iter().all(|&byte| byte == 0) {
        return Ok(());
    }
    Err(invalid(
        "another file follows it, as after `cat`; give -i the separate files",
    ))
}
