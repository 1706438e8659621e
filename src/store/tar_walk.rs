//! Walking a tar file that another program wrote, which may be compressed and may lie inside another.
//!
//! The `tar` crate decodes each header, but its reader does not do the walk. That reader loads a long name of any
//! size, and it cannot skip through a plain file and a compressed one alike.
//!
//! ```text
//! let mut tar = TarFile::open(&file)?;
//! while let Some(member) = tar.next_member()? {
//!     if member.kind == MemberKind::File && is_wanted(&member.path) {
//!         tar.copy(member.extent, &mut out)?;
//!     }
//! }
//! ```

use super::archive::BLOCK;
use super::decompress::{allowance, decompressed, is_compressed};
use crate::base::error::invalid;
use crate::base::text::{Name, until_nul};
use crate::sys::blob::Blob;
use std::io::{self, Read, Write};
use std::ops::Range;
use tar::{EntryType, GnuExtSparseHeader, Header, PaxExtensions};

/// The most bytes in a long name, or in the extended attributes of one member.
const MOST_METADATA: u64 = 1 << 20;
/// The most that is read after the end marker.
const MOST_PADDING: u64 = 1 << 20;
/// Where a header has its checksum.
const CHECKSUM: Range<usize> = 148..156;

/// Where a member's content is in its tar file, once that is decompressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Extent {
    pub offset: u64,
    pub size: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum MemberKind {
    File,
    Directory,
    Symlink(Name),
    /// Another name for the member with this path.
    HardLink(Name),
    /// A device, a FIFO, or a file that is stored without its holes.
    Other,
}

pub(crate) struct Member {
    /// As the tar file has it, so it must never be opened or created.
    pub path: Name,
    pub kind: MemberKind,
    pub extent: Extent,
}

/// What the headers before a member's own say about it.
#[derive(Default)]
struct Overrides {
    path: Option<Name>,
    link: Option<Name>,
    size: Option<u64>,
    is_sparse: bool,
}

impl Overrides {
    fn add_pax(&mut self, records: &[u8]) -> io::Result<()> {
        // The `tar` crate cannot read a record whose value has a newline, as an extended attribute may.
        for record in PaxExtensions::new(records).flatten() {
            let value = record.value_bytes();
            match record.key_bytes() {
                b"path" | b"GNU.sparse.name" => self.path = Some(Name::new(value)),
                b"linkpath" => self.link = Some(Name::new(value)),
                b"size" => {
                    let size = record.value().ok().and_then(|size| size.parse().ok());
                    self.size = Some(size.ok_or_else(damaged)?);
                }
                _ => {}
            }
            self.is_sparse |= record.key_bytes().starts_with(b"GNU.sparse.");
        }
        Ok(())
    }
}

enum Input<'a> {
    /// It can be read at any offset, so what is skipped costs nothing.
    InPlace(Blob),
    Stream(Box<dyn Read + 'a>),
}

/// A tar file, which is read from its start towards its end. Content must be asked for in that order.
pub(crate) struct TarFile<'a> {
    input: Input<'a>,
    position: u64,
    /// Where the content of the last member ends.
    content_end: u64,
    /// The most bytes that a stream may expand to.
    allowance: u64,
}

fn cut_short() -> io::Error {
    invalid("it is cut short")
}

fn damaged() -> io::Error {
    invalid("a header in it is damaged")
}

impl<'a> TarFile<'a> {
    pub fn open(file: &Blob) -> io::Result<Self> {
        let input = if is_compressed(file) {
            Input::Stream(decompressed(file.clone().into_reader())?)
        } else {
            Input::InPlace(file.clone())
        };
        Ok(Self::new(input, allowance(file.len())))
    }

    fn new(input: Input<'a>, allowance: u64) -> Self {
        Self {
            input,
            position: 0,
            content_end: 0,
            allowance,
        }
    }

    /// The tar file that is the content of a member. One inside a compressed file gains no allowance by that.
    pub fn open_inner(&mut self, extent: Extent) -> io::Result<TarFile<'_>> {
        if let Some(content) = self.in_place(extent) {
            return TarFile::open(&content);
        }
        self.skip_to(extent.offset)?;
        let allowance = self.allowance.min(allowance(extent.size));
        let stream = decompressed(self.by_ref().take(extent.size))?;
        Ok(TarFile::new(Input::Stream(stream), allowance))
    }

    /// A member's content as a part of the file, unless that is compressed.
    pub fn in_place(&self, extent: Extent) -> Option<Blob> {
        match &self.input {
            Input::InPlace(file) => Some(file.slice(extent.offset, extent.size)),
            Input::Stream(_) => None,
        }
    }

    /// Writes a member's content to `out`.
    pub fn copy(&mut self, extent: Extent, out: &mut impl Write) -> io::Result<()> {
        self.skip_to(extent.offset)?;
        if io::copy(&mut self.by_ref().take(extent.size), out)? < extent.size {
            return Err(cut_short());
        }
        Ok(())
    }

    /// The next member, or `None` at the end. A size beyond the limit is refused before anything is expanded.
    pub fn next_member(&mut self) -> io::Result<Option<Member>> {
        let mut overrides = Overrides::default();
        while let Some(header) = self.next_header()? {
            match header.entry_type() {
                EntryType::GNULongName => {
                    overrides.path = Some(Name::new(until_nul(&self.metadata(&header)?)));
                }
                EntryType::GNULongLink => {
                    overrides.link = Some(Name::new(until_nul(&self.metadata(&header)?)));
                }
                EntryType::XHeader => overrides.add_pax(&self.metadata(&header)?)?,
                EntryType::XGlobalHeader => _ = self.metadata(&header)?,
                _ => return self.member(&header, overrides).map(Some),
            }
        }
        // A decoder checks its checksum only when it gets there, which is after the padding.
        if let Input::Stream(stream) = &mut self.input {
            io::copy(&mut stream.take(MOST_PADDING), &mut io::sink())?;
        }
        Ok(None)
    }

    fn next_header(&mut self) -> io::Result<Option<Header>> {
        self.skip_to(self.content_end)?;
        // Some writers leave out the end marker, and even the last member's padding.
        self.read_up_to(self.position.wrapping_neg() % BLOCK)?;
        let is_first = self.position == 0;
        let block = self.read_up_to(BLOCK)?;
        if block.iter().all(|&byte| byte == 0) {
            return Ok(None);
        }
        let is_whole = block.len() as u64 == BLOCK;
        if is_whole && has_right_checksum(&block) {
            return Ok(Some(Header::from_byte_slice(&block).clone()));
        }
        Err(if is_first {
            invalid("it is not a tar file, either plain or compressed with gzip, xz or zstd")
        } else if is_whole {
            damaged()
        } else {
            cut_short()
        })
    }

    /// The content of a member that describes the next.
    fn metadata(&mut self, header: &Header) -> io::Result<Vec<u8>> {
        let size = header.entry_size().map_err(|_| damaged())?;
        if size > MOST_METADATA {
            return Err(invalid("a name in it is longer than the limit"));
        }
        let extent = self.begin_content(size)?;
        let mut bytes = Vec::new();
        self.copy(extent, &mut bytes)?;
        Ok(bytes)
    }

    fn member(&mut self, header: &Header, overrides: Overrides) -> io::Result<Member> {
        let path = overrides.path.unwrap_or(Name::new(header.path_bytes()));
        let link = header.link_name_bytes().unwrap_or_default();
        let link = overrides.link.unwrap_or(Name::new(link));
        let kind = match header.entry_type() {
            EntryType::Directory => MemberKind::Directory,
            EntryType::Symlink => MemberKind::Symlink(link),
            EntryType::Link => MemberKind::HardLink(link),
            EntryType::Regular | EntryType::Continuous if !overrides.is_sparse => MemberKind::File,
            _ => MemberKind::Other,
        };
        if header.entry_type().is_gnu_sparse() {
            self.skip_list_of_holes(header)?;
        }
        let size = match (&kind, overrides.size) {
            (MemberKind::File | MemberKind::Other, Some(size)) => size,
            (MemberKind::File | MemberKind::Other, None) => {
                header.entry_size().map_err(|_| damaged())?
            }
            // The header of a link or a directory may state a size, but no content follows it.
            _ => 0,
        };
        let extent = self.begin_content(size)?;
        Ok(Member { path, kind, extent })
    }

    /// In GNU's old format, a sparse file's header may go on for more blocks.
    fn skip_list_of_holes(&mut self, header: &Header) -> io::Result<()> {
        let mut goes_on = header.as_gnu().is_some_and(|gnu| gnu.is_extended());
        while goes_on {
            let extent = self.begin_content(BLOCK)?;
            let mut block = GnuExtSparseHeader::new();
            self.copy(extent, &mut &mut block.as_mut_bytes()[..])?;
            goes_on = block.is_extended();
        }
        Ok(())
    }

    /// Notes that `size` bytes of content start here.
    fn begin_content(&mut self, size: u64) -> io::Result<Extent> {
        let offset = self.position;
        self.content_end = offset.saturating_add(size);
        match &self.input {
            Input::InPlace(file) if self.content_end > file.len() => Err(cut_short()),
            Input::Stream(_) if self.content_end > self.allowance => Err(invalid(
                "it expands beyond the limit; if you trust it, decompress it first",
            )),
            _ => Ok(Extent { offset, size }),
        }
    }

    fn skip_to(&mut self, offset: u64) -> io::Result<()> {
        if let Input::InPlace(_) = self.input {
            self.position = offset;
            return Ok(());
        }
        let Some(distance) = offset.checked_sub(self.position) else {
            return Err(io::Error::other("a stream cannot be read backwards"));
        };
        if io::copy(&mut self.by_ref().take(distance), &mut io::sink())? < distance {
            return Err(cut_short());
        }
        Ok(())
    }

    fn read_up_to(&mut self, size: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(size as usize);
        self.by_ref().take(size).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

impl Read for TarFile<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = match &mut self.input {
            Input::InPlace(file) => {
                let rest = file.slice(self.position, into.len() as u64);
                rest.into_reader().read(into)?
            }
            Input::Stream(stream) => stream.read(into)?,
        };
        self.position += len as u64;
        Ok(len)
    }
}

/// The checksum is the sum of the header's bytes, with spaces in its own place.
fn has_right_checksum(block: &[u8]) -> bool {
    let mut sum = 0;
    for (index, &byte) in block.iter().enumerate() {
        sum += u32::from(if CHECKSUM.contains(&index) {
            b' '
        } else {
            byte
        });
    }
    Header::from_byte_slice(block).cksum().ok() == Some(sum)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tar_of(files: &[(&str, &[u8])]) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for (name, content) in files {
            let mut header = Header::new_gnu();
            header.set_size(content.len() as u64);
            builder.append_data(&mut header, name, *content).unwrap();
        }
        builder.into_inner().unwrap()
    }

    fn compressed(bytes: &[u8]) -> Vec<u8> {
        zstd::encode_all(bytes, 1).unwrap()
    }

    /// Each member as `PATH=CONTENT`.
    fn listing(tar: &mut TarFile<'_>) -> io::Result<Vec<String>> {
        let mut lines = Vec::new();
        while let Some(member) = tar.next_member()? {
            let mut content = Vec::new();
            tar.copy(member.extent, &mut content)?;
            lines.push(format!("{}={}", member.path, Name::new(content)));
        }
        Ok(lines)
    }

    /// The listing or the error, which must be the same whether the file is compressed or not.
    fn outcome(bytes: &[u8]) -> Result<Vec<String>, String> {
        let [plain, packed] = [bytes.to_vec(), compressed(bytes)].map(|bytes| {
            let mut tar = TarFile::open(&Blob::from_bytes(bytes)).unwrap();
            listing(&mut tar).map_err(|error| error.to_string())
        });
        assert_eq!(plain, packed);
        plain
    }

    #[test]
    fn a_long_name_is_read_in_either_format() {
        let long = "long/".repeat(40) + "name";
        let expected = [format!("{long}=one"), "short=two".into()];
        let gnu = tar_of(&[(&long, b"one"), ("short", b"two")]);
        assert_eq!(outcome(&gnu).unwrap(), expected);

        let mut builder = tar::Builder::new(Vec::new());
        let records = [("path", long.as_bytes()), ("size", b"3")];
        builder.append_pax_extensions(records).unwrap();
        let mut pax = builder.get_ref().clone();
        pax.extend(tar_of(&[("cut", b"one and more"), ("short", b"two")]));
        assert_eq!(outcome(&pax).unwrap(), expected);
    }

    #[test]
    fn only_the_end_marker_and_the_last_padding_may_be_missing() {
        let whole = tar_of(&[("a", b"one"), ("b", b"two")]);
        for length in [2048, 1539] {
            assert_eq!(outcome(&whole[..length]).unwrap(), ["a=one", "b=two"]);
        }
        for length in [1538, 1100] {
            assert_eq!(outcome(&whole[..length]).unwrap_err(), "it is cut short");
        }
    }

    #[test]
    fn a_header_with_a_wrong_checksum_is_refused() {
        for (offset, message) in [(0, "not a tar file"), (1024, "damaged")] {
            let mut bytes = tar_of(&[("a", b"one"), ("b", b"two")]);
            bytes[offset] += 1;
            assert!(outcome(&bytes).unwrap_err().contains(message));
        }
    }

    #[test]
    fn a_size_beyond_the_limit_is_refused_by_its_header() {
        for kind in [EntryType::Regular, EntryType::GNULongName] {
            let mut header = Header::new_gnu();
            header.set_entry_type(kind);
            header.set_size(1 << 40);
            header.set_cksum();
            let mut tar = TarFile::open(&Blob::from_bytes(compressed(header.as_bytes()))).unwrap();
            let error = tar.next_member().err().unwrap();
            assert!(error.to_string().contains("the limit"), "{error}");
        }
    }

    #[test]
    fn a_tar_file_inside_another_is_read_whichever_is_compressed() {
        let inner = tar_of(&[("a", b"one")]);
        let outer = tar_of(&[("plain", &inner), ("packed", &compressed(&inner))]);
        for outer in [compressed(&outer), outer] {
            let mut outer = TarFile::open(&Blob::from_bytes(outer)).unwrap();
            for _ in 0..2 {
                let member = outer.next_member().unwrap().unwrap();
                let mut inner = outer.open_inner(member.extent).unwrap();
                assert_eq!(listing(&mut inner).unwrap(), ["a=one"]);
            }
            assert!(outer.next_member().unwrap().is_none());
        }
    }
}
