//! Reading a stream that may be compressed with gzip, xz or zstd. Its first bytes say which, and its name is ignored.

use crate::base::error::invalid;
use crate::base::limits;
use crate::sys::blob::Blob;
use flate2::bufread::MultiGzDecoder;
use lzma_rust2::XzReader;
use std::io::{self, BufReader, Cursor, Read};

/// The length of the longest magic number.
const MAGIC_SIZE: u64 = 6;
const BUFFER_SIZE: usize = 128 << 10;
/// The most memory that an xz stream may ask for. `xz -9` needs 65 MiB.
const XZ_MEMORY_KIB: u32 = 256 << 10;
/// The bytes that even the smallest compressed archive may hold.
const BASE_ALLOWANCE: u64 = 256 << 20;

#[derive(Clone, Copy)]
enum Method {
    Gzip,
    Xz,
    Zstd,
}

impl Method {
    fn of(start: &[u8]) -> Option<Self> {
        match start {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Self::Zstd),
            // pzstd starts with a frame that is to be skipped.
            [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }
}

pub(crate) fn is_compressed(file: &Blob) -> bool {
    let start = file.read(0, MAGIC_SIZE.min(file.len()));
    start.is_ok_and(|start| Method::of(&start).is_some())
}

/// What `input` holds: its own bytes, unless it is compressed. The caller must bound how much it reads.
pub(crate) fn decompressed<'a>(mut input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    input.by_ref().take(MAGIC_SIZE).read_to_end(&mut start)?;
    let method = Method::of(&start);
    let whole = BufReader::with_capacity(BUFFER_SIZE, Cursor::new(start).chain(input));
    Ok(match method {
        None => Box::new(whole),
        Some(Method::Gzip) => Box::new(Decoder(MultiGzDecoder::new(whole))),
        Some(Method::Xz) => Box::new(Decoder(XzReader::new_mem_limit(whole, true, XZ_MEMORY_KIB))),
        Some(Method::Zstd) => Box::new(Decoder(zstd::Decoder::with_buffer(whole)?)),
    })
}

/// The most that a compressed archive of this size may hold.
pub(crate) fn allowance(packed_size: u64) -> u64 {
    packed_size
        .saturating_mul(limits::PACK_EXPANSION)
        .saturating_add(BASE_ALLOWANCE)
}

/// A decoder whose failures can be told from those of the disk that we write to.
struct Decoder<R>(R);

impl<R: Read> Read for Decoder<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0
            .read(into)
            .map_err(|error| invalid(format!("it is cut short or damaged ({error})")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The word `text`, as `gzip`, `xz` and `zstd` write it.
    const PACKED: [&str; 3] = [
        "1f8b08000000000000032b49ad280100c7a78b3b04000000",
        "fd377a585a0000016922de360200210116000000742fe5a30100037465787400c7a78b3b000118046be9f0a59042990d010000000001595a",
        "28b52ffd04582100007465787452afcc88",
    ];

    fn read(bytes: &[u8]) -> io::Result<String> {
        io::read_to_string(decompressed(bytes)?)
    }

    #[test]
    fn what_is_not_compressed_is_read_as_it_is() {
        for text in ["", "a", "longer than any magic number"] {
            assert_eq!(read(text.as_bytes()).unwrap(), text);
        }
    }

    #[test]
    fn each_method_is_known_by_its_first_bytes_and_is_read_to_its_last_stream() {
        for packed in PACKED {
            let packed = hex::decode(packed).unwrap();
            assert!(is_compressed(&Blob::from_bytes(packed.clone())));
            assert_eq!(read(&packed).unwrap(), "text");
            assert_eq!(read(&packed.repeat(2)).unwrap(), "texttext");
            let error = read(&packed[..packed.len() - 1]).unwrap_err();
            assert!(error.to_string().contains("cut short"), "{error}");
        }
    }
}
