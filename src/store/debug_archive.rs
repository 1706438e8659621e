//! Debug packages and tar files of debug files, as given to `--debug-dir`.

use super::tar_walk::{MemberKind, TarFile};
use crate::base::error::invalid;
use crate::base::id::BuildId;
use crate::base::limits;
use crate::base::text::{self, Name};
use crate::symbols::elf::MAGIC;
use crate::sys::blob::Blob;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

const DEB_MAGIC: &[u8] = b"!<arch>\n";
const RPM_MAGIC: &[u8] = b"\xed\xab\xee\xdb";
const LARGEST_CONTROL_FILE: u64 = 16 << 20;
/// A `.deb` has three members, and perhaps a signature.
const MOST_DEB_MEMBERS: usize = 16;
const EXTENSIONS: [&str; 10] = [
    ".deb", ".ddeb", ".apk", ".tar", ".tgz", ".txz", ".tzst", ".tar.gz", ".tar.xz", ".tar.zst",
];

/// What an archive says of its debug files before it is unpacked.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Listed {
    BuildIds(Vec<BuildId>),
    /// It is a package, and its name is not that of a debug package.
    NoDebugPackage,
    Nothing,
}

pub(crate) struct DebugArchive {
    /// The tar file, which may be compressed and may be a part of a package.
    tar: Blob,
    pub listed: Listed,
}

/// An ELF file that has been taken out of an archive.
pub(crate) struct Unpacked {
    /// Its path in the archive.
    pub member: Name,
    pub path: PathBuf,
}

impl DebugArchive {
    /// Whether a file in a directory is taken for an archive.
    pub fn has_extension(name: &Name) -> bool {
        let name = name.to_ascii_lowercase();
        EXTENSIONS.iter().any(|end| name.ends_with(end.as_bytes()))
    }

    /// Reads only enough to see that it is one.
    pub fn open(file: Blob) -> io::Result<Self> {
        let start = file.read(0, file.len().min(DEB_MAGIC.len() as u64))?;
        if start == DEB_MAGIC {
            return Self::open_deb(&file);
        }
        if start.starts_with(RPM_MAGIC) {
            return Err(invalid("it is an RPM package; convert it with rpm2archive"));
        }
        if start.starts_with(MAGIC) {
            return Err(invalid("it is an ELF file; give its directory"));
        }
        if TarFile::open(&file)?.next_member()?.is_none() {
            return Err(invalid("it is empty"));
        }
        Ok(Self {
            tar: file,
            listed: Listed::Nothing,
        })
    }

    fn open_deb(file: &Blob) -> io::Result<Self> {
        let control = control_file(&deb_member(file, b"control.tar")?)?;
        Ok(Self {
            tar: deb_member(file, b"data.tar")?,
            listed: listed_in(&control),
        })
    }

    /// Writes its ELF files to `directory` under numbers, and adds them to `unpacked`. If the archive is damaged,
    /// `unpacked` has those before the damage.
    pub fn unpack(&self, directory: &Path, unpacked: &mut Vec<Unpacked>) -> io::Result<()> {
        let mut tar = TarFile::open(&self.tar)?;
        while let Some(member) = tar.next_member()? {
            let size = member.extent.size;
            if member.kind != MemberKind::File || size < MAGIC.len() as u64 || size > limits::FILE {
                continue;
            }
            let mut start = [0; MAGIC.len()];
            tar.read_exact(&mut start)?;
            if start != *MAGIC {
                continue;
            }
            if unpacked.len() >= limits::SEARCH_ENTRIES {
                return Err(invalid("it has more files than the limit"));
            }
            let path = directory.join(unpacked.len().to_string());
            let mut out = File::create_new(&path)?;
            out.write_all(MAGIC)?;
            let rest = size - MAGIC.len() as u64;
            if io::copy(&mut tar.by_ref().take(rest), &mut out)? < rest {
                fs::remove_file(&path)?;
                return Err(invalid("it is cut short"));
            }
            unpacked.push(Unpacked {
                member: member.path,
                path,
            });
        }
        Ok(())
    }
}

/// The member of a `.deb` whose name starts with `prefix`.
fn deb_member(file: &Blob, prefix: &[u8]) -> io::Result<Blob> {
    // A member's header has its name first, and its size in decimal at these bytes.
    const HEADER_SIZE: u64 = 60;
    const SIZE: std::ops::Range<usize> = 48..58;
    let mut offset = DEB_MAGIC.len() as u64;
    for _ in 0..MOST_DEB_MEMBERS {
        let Ok(header) = file.read(offset, HEADER_SIZE) else {
            break;
        };
        let Ok(size) = String::from_utf8_lossy(&header[SIZE]).trim().parse::<u64>() else {
            break;
        };
        let content = file.slice(offset + HEADER_SIZE, size);
        if content.len() < size {
            return Err(invalid("it is cut short"));
        }
        if header.starts_with(prefix) {
            return Ok(content);
        }
        offset += HEADER_SIZE + size.next_multiple_of(2);
    }
    Err(invalid("it is not a whole Debian package"))
}

fn control_file(control_tar: &Blob) -> io::Result<Vec<u8>> {
    let mut tar = TarFile::open(control_tar)?;
    let mut content = Vec::new();
    while let Some(member) = tar.next_member()? {
        if *member.path.base() == *b"control" && member.extent.size <= LARGEST_CONTROL_FILE {
            tar.copy(member.extent, &mut content)?;
            break;
        }
    }
    Ok(content)
}

fn listed_in(control: &[u8]) -> Listed {
    let field = |key: &[u8]| text::lines(control).find_map(|line| line.strip_prefix(key));
    if let Some(list) = field(b"Build-Ids:") {
        let ids = list.split(u8::is_ascii_whitespace);
        return Listed::BuildIds(ids.filter_map(parse_build_id).collect());
    }
    let name = String::from_utf8_lossy(field(b"Package:").unwrap_or_default());
    if name.contains("dbg") || name.contains("debug") {
        Listed::Nothing
    } else {
        Listed::NoDebugPackage
    }
}

fn parse_build_id(digits: &[u8]) -> Option<BuildId> {
    BuildId::new(&hex::decode(digits).ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_control_file_says_whether_unpacking_is_worth_it() {
        let ids = [[0xab; 20], [0x01; 20]].map(|bytes| BuildId::new(&bytes).unwrap());
        let with_ids = format!("Package: a-dbgsym\nBuild-Ids: {} {}\n", ids[0], ids[1]);
        for (control, listed) in [
            (&*with_ids, Listed::BuildIds(ids.into())),
            ("Package: a-dbg\n", Listed::Nothing),
            ("Package: a\n", Listed::NoDebugPackage),
        ] {
            assert_eq!(listed_in(control.as_bytes()), listed);
        }
    }

    #[test]
    fn what_is_no_archive_is_refused_with_its_cause() {
        let huge_member = format!("!<arch>\n{:48}9999999999`\n", "control.tar");
        for (content, cause) in [
            (&b""[..], "empty"),
            (b"\x7fELF....", "ELF"),
            (b"\xed\xab\xee\xdb", "RPM"),
            (b"<html>404</html>", "not a tar file"),
            (b"!<arch>\n", "not a whole Debian package"),
            (huge_member.as_bytes(), "cut short"),
        ] {
            let error = DebugArchive::open(Blob::from_bytes(content.into())).err();
            assert!(error.unwrap().to_string().contains(cause), "{cause}");
        }
    }
}
