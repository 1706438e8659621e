//! Packs as `.tar.zst` and `.tar.gz`.

use super::archive::{self, BLOCK, TarIndex, TarInput};
use super::decompress::{allowance, decompressed};
use crate::base::error::invalid;
use crate::sys::atomic::AtomicFile;
use crate::sys::blob::Blob;
use flate2::write::GzEncoder;
use std::collections::BTreeMap;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

const BUFFER_SIZE: usize = 256 << 10;

#[derive(Clone, Copy)]
pub(crate) enum Compression {
    Zstd,
    Gzip,
}

impl Compression {
    pub fn of_name(path: &Path) -> Option<Self> {
        match &*path.extension()?.to_str()?.to_lowercase() {
            "zst" | "tzst" => Some(Self::Zstd),
            "gz" | "tgz" => Some(Self::Gzip),
            _ => None,
        }
    }

    /// Compresses what `write` writes. It fails if the result is one that we would refuse to read.
    pub fn compress(
        self,
        out: &mut dyn Write,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut packed = CountingWriter::new(out);
        let plain_size = match self {
            Self::Zstd => {
                let mut encoder = zstd::Encoder::new(&mut packed, zstd::DEFAULT_COMPRESSION_LEVEL)?;
                encoder.include_checksum(true)?;
                let size = count_written(&mut encoder, write)?;
                encoder.finish()?;
                size
            }
            Self::Gzip => {
                let mut encoder = GzEncoder::new(&mut packed, flate2::Compression::default());
                let size = count_written(&mut encoder, write)?;
                encoder.finish()?;
                size
            }
        };
        if plain_size > allowance(packed.written) {
            return Err(invalid(
                "it would expand beyond the limit for reading one; name it .tar",
            ));
        }
        Ok(())
    }
}

/// The members of a compressed tar file, which is expanded into a nameless temporary file.
pub(super) fn expand(file: &Blob) -> io::Result<BTreeMap<String, Blob>> {
    let mut copy = AtomicFile::new(&std::env::temp_dir())?;
    let mut expansion = TarExpansion {
        decoder: decompressed(file.clone().into_reader())?,
        out: BufWriter::with_capacity(BUFFER_SIZE, copy.file()),
        allowance: allowance(file.len()),
    };
    let index = TarIndex::read(&mut expansion)?;
    // The decoder checks its checksum only when it gets there, which is after tar's padding.
    archive::check_padding(expansion.decoder)?;
    let expanded = Blob::from_file(expansion.out.into_inner()?.try_clone()?)?;
    Ok(index.members_in(&expanded))
}

/// Copies a tar file out of a decoder as it is walked. Each member's size is checked before its content is expanded.
struct TarExpansion<W> {
    decoder: Box<dyn Read>,
    out: W,
    /// How many more bytes may be written.
    allowance: u64,
}

impl<W: Write> TarInput for TarExpansion<W> {
    fn read_header(&mut self, offset: u64) -> io::Result<Vec<u8>> {
        let mut block = Vec::new();
        self.decoder.by_ref().take(BLOCK).read_to_end(&mut block)?;
        if offset == 0 && !archive::has_magic(&block) {
            return Err(invalid(
                "it is compressed, and no pack; if it is a recording, decompress it first",
            ));
        }
        Ok(block)
    }

    fn pass_content(&mut self, header: &[u8], padded_size: u64) -> io::Result<()> {
        let needed = padded_size.checked_add(BLOCK);
        let Some(left) = needed.and_then(|needed| self.allowance.checked_sub(needed)) else {
            return Err(invalid(
                "it expands beyond the limit; if you trust it, decompress it first",
            ));
        };
        self.allowance = left;
        self.out.write_all(header)?;
        io::copy(&mut self.decoder.by_ref().take(padded_size), &mut self.out)?;
        Ok(())
    }
}

/// Lets `write` write to `out`, and says how many bytes that was.
fn count_written(
    out: &mut dyn Write,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<u64> {
    let mut counting = CountingWriter::new(out);
    write(&mut counting)?;
    Ok(counting.written)
}

struct CountingWriter<W> {
    out: W,
    written: u64,
}

impl<W> CountingWriter<W> {
    fn new(out: W) -> Self {
        Self { out, written: 0 }
    }
}

impl<W: Write> Write for CountingWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = self.out.write(bytes)?;
        self.written += len as u64;
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A tar file with 600 bytes in `a` and 3 in `b`.
    fn two_members() -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for (name, content) in [("a", &[1; 600][..]), ("b", b"two")] {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            builder.append_data(&mut header, name, content).unwrap();
        }
        builder.into_inner().unwrap()
    }

    fn sizes(members: BTreeMap<String, Blob>) -> Vec<u64> {
        members.values().map(Blob::len).collect()
    }

    #[test]
    fn a_file_is_walked_as_far_as_it_goes_whether_it_is_compressed_or_not() {
        let whole = two_members();
        for (length, expected) in [
            (whole.len(), &[600, 3][..]),
            (2050, &[600, 2]),
            (1600, &[600]),
            (1000, &[488]),
            (300, &[]),
        ] {
            let mut file = Blob::from_bytes(whole[..length].to_vec());
            let index = TarIndex::read(&mut file).unwrap();
            assert_eq!(sizes(index.members_in(&file)), expected, "{length}");

            for method in [Compression::Zstd, Compression::Gzip] {
                let mut packed = Vec::new();
                method
                    .compress(&mut packed, |out| out.write_all(&whole[..length]))
                    .unwrap();
                let members = expand(&Blob::from_bytes(packed)).unwrap();
                assert_eq!(sizes(members), expected, "{length}");
            }
        }
    }

    #[test]
    fn a_compressed_file_is_refused_by_its_header_before_it_is_expanded() {
        let mut huge = tar::Header::new_gnu();
        huge.set_size(u64::MAX);
        for (content, message) in [
            (&huge.as_bytes()[..], "beyond the limit"),
            (b"PERFILE2", "no pack"),
        ] {
            let mut packed = Vec::new();
            Compression::Zstd
                .compress(&mut packed, |out| out.write_all(content))
                .unwrap();
            let error = expand(&Blob::from_bytes(packed)).err().unwrap();
            assert!(error.to_string().contains(message), "{error}");
        }
    }
}
