//! Packs as `.tar.zst` and `.tar.gz`.

use crate::blob::Blob;
use crate::error::invalid;
use crate::limits;
use crate::sys::atomic::Draft;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

const BLOCK: u64 = 512;

#[derive(Clone, Copy)]
pub(crate) enum Compression {
    Zstd,
    Gzip,
}

/// The most that a compressed pack of this size may hold.
fn allowance(packed: u64) -> u64 {
    packed.saturating_mul(limits::PACK_EXPANSION).saturating_add(256 << 20)
}

struct Counted<W>(W, u64);

impl<W: Write> Write for Counted<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&len| self.1 += len as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Tells a decoder's failures from those of the disk that we write to.
struct Decoded<R>(R);

impl<R: Read> Read for Decoded<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into).map_err(|error| invalid(format!("it is cut short or damaged ({error})")))
    }
}

impl Compression {
    pub fn of_name(path: &Path) -> Option<Self> {
        match &*path.extension()?.to_str()?.to_lowercase() {
            "zst" | "tzst" => Some(Self::Zstd),
            "gz" | "tgz" => Some(Self::Gzip),
            _ => None,
        }
    }

    pub fn of_content(file: &Blob) -> Option<Self> {
        match file.read(0, 4).ok()?[..] {
            // pzstd starts with a frame that is to be skipped.
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Some(Self::Zstd),
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            _ => None,
        }
    }

    /// Compresses what `write` writes.
    pub fn compress(self, out: &mut dyn Write, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
        let fill = |encoder: &mut dyn Write| {
            let mut plain = Counted(encoder, 0);
            write(&mut plain).map(|()| plain.1)
        };
        let (plain, Counted(_, packed)) = match self {
            Self::Zstd => {
                let mut encoder = zstd::Encoder::new(Counted(out, 0), zstd::DEFAULT_COMPRESSION_LEVEL)?;
                encoder.include_checksum(true)?;
                (fill(&mut encoder)?, encoder.finish()?)
            }
            Self::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(Counted(out, 0), flate2::Compression::default());
                (fill(&mut encoder)?, encoder.finish()?)
            }
        };
        if plain > allowance(packed) {
            return Err(invalid("it would expand beyond the limit for reading one; name it .tar"));
        }
        Ok(())
    }

    /// The tar file, as a nameless temporary one. A member's header is checked before its content is expanded.
    pub fn expand(self, file: &Blob) -> io::Result<Blob> {
        let packed = file.clone().into_reader();
        let mut input: Decoded<Box<dyn Read>> = Decoded(match self {
            Self::Zstd => Box::new(zstd::Decoder::new(packed)?),
            Self::Gzip => Box::new(flate2::read::MultiGzDecoder::new(packed)),
        });
        let (mut copy, mut left) = (Draft::new(&std::env::temp_dir())?, allowance(file.len()));
        let mut out = BufWriter::with_capacity(256 << 10, copy.file());
        for members in 0.. {
            let mut block = Vec::new();
            input.by_ref().take(BLOCK).read_to_end(&mut block)?;
            if members == 0 && block.get(257..262) != Some(b"ustar") {
                return Err(invalid("it is compressed, and no pack; if it is a recording, decompress it first"));
            } else if block.len() < BLOCK as usize || block.iter().all(|&byte| byte == 0) {
                break;
            }
            let size = tar::Header::from_byte_slice(&block).entry_size()?.checked_next_multiple_of(BLOCK);
            let rest = size.and_then(|size| left.checked_sub(size)?.checked_sub(BLOCK));
            left = rest.ok_or_else(|| invalid("it expands beyond the limit; if you trust it, decompress it first"))?;
            out.write_all(&block)?;
            io::copy(&mut input.by_ref().take(size.unwrap_or(0)), &mut out)?;
        }
        // The checksum comes after tar's padding.
        io::copy(&mut input.take(1 << 20), &mut io::sink())?;
        Blob::from_file(out.into_inner()?.try_clone()?)
    }
}
