//! Parses what a target says about its packages: os-release, a binary's own note, and the lists of dpkg and apk.

use crate::base::packaging::{Distribution, Package, PackageFormat, Packaging, Word};
use crate::base::text;
use serde::Deserialize;

pub(super) fn os_release(content: &[u8]) -> Option<Distribution> {
    Some(Distribution {
        id: os_release_value(content, b"ID=")?,
        version: os_release_value(content, b"VERSION_ID="),
    })
}

fn os_release_value(content: &[u8], key: &[u8]) -> Option<Word> {
    let value = text::lines(content).find_map(|line| line.strip_prefix(key))?;
    match value {
        [b'"', quoted @ .., b'"'] | [b'\'', quoted @ .., b'\''] => Word::new(quoted),
        _ => Word::new(value),
    }
}

/// The JSON in `.note.package`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PackageNote {
    #[serde(rename = "type")]
    format: PackageFormat,
    name: Word,
    version: Word,
    os: Option<String>,
    os_version: Option<String>,
}

/// Reads the section `.note.package`. It names the source package.
pub(super) fn package_note(section: &[u8]) -> Option<Packaging> {
    /// The note's three words are followed by its owner.
    const OWNER_AT: usize = 12;
    let json = section.get(OWNER_AT..)?.strip_prefix(b"FDO\0")?;
    let note: PackageNote = serde_json::from_slice(text::until_nul(json)).ok()?;
    let os = note.os.unwrap_or_default().to_lowercase();
    let distribution = Word::new(os.as_bytes()).map(|id| Distribution {
        id,
        version: Word::new(note.os_version.unwrap_or_default().as_bytes()),
    });
    // Debian names a debug package after the binary package, which the note does not give.
    let debug_package = match note.format {
        PackageFormat::Rpm => with_suffix(&note.name, "-debuginfo"),
        PackageFormat::Apk => with_suffix(&note.name, "-dbg"),
        PackageFormat::Deb | PackageFormat::Other => None,
    };
    let package = Some(Package {
        format: note.format,
        name: note.name,
        version: note.version,
        debug_package,
    });
    Some(Packaging::new(distribution, package))
}

fn with_suffix(name: &str, suffix: &str) -> Option<Word> {
    Word::new(format!("{name}{suffix}").as_bytes())
}

/// The paragraphs of a database, each as its lines.
fn paragraphs(content: &[u8]) -> impl Iterator<Item = Vec<&[u8]>> {
    let mut lines = content.split(|&byte| byte == b'\n').peekable();
    std::iter::from_fn(move || {
        lines.peek()?;
        Some(lines.by_ref().take_while(|line| !line.is_empty()).collect())
    })
}

fn field(paragraph: &[&[u8]], key: &[u8]) -> Option<Word> {
    let value = paragraph.iter().find_map(|line| line.strip_prefix(key))?;
    Word::new(value.trim_ascii())
}

/// The packages in dpkg's status file, each with its architecture.
pub(super) fn dpkg_status(content: &[u8]) -> impl Iterator<Item = (Package, Word)> {
    paragraphs(content).filter_map(|paragraph| {
        let name = field(&paragraph, b"Package:")?;
        let package = Package {
            format: PackageFormat::Deb,
            version: field(&paragraph, b"Version:")?,
            debug_package: deb_debug_package(&name),
            name,
        };
        Some((package, field(&paragraph, b"Architecture:")?))
    })
}

/// Debian and Ubuntu build a `-dbgsym` package for each package, except for these, which have one made by hand.
fn deb_debug_package(name: &str) -> Option<Word> {
    if name == "libc6" {
        return with_suffix(name, "-dbg");
    }
    let is_cpython = name.starts_with("python3.") || name.starts_with("libpython3.");
    if is_cpython {
        let (interpreter, _) = name.split_once('-').unwrap_or((name, ""));
        return with_suffix(interpreter, "-dbg");
    }
    with_suffix(name, "-dbgsym")
}

/// The paths in one of dpkg's `.md5sums` files, whose lines are a hash and a path.
pub(super) fn md5sums_paths(content: &[u8]) -> impl Iterator<Item = &[u8]> {
    text::lines(content).map(|line| text::word(line).1)
}

/// The packages in apk's database, each with the paths of its files.
pub(super) fn apk_installed(content: &[u8]) -> impl Iterator<Item = (Package, Vec<Vec<u8>>)> {
    paragraphs(content)
        .filter_map(|paragraph| Some((apk_package(&paragraph)?, apk_paths(&paragraph))))
}

fn apk_package(paragraph: &[&[u8]]) -> Option<Package> {
    let name = field(paragraph, b"P:")?;
    // All the packages that are built from one source share a debug package.
    let source = field(paragraph, b"o:").unwrap_or(name.clone());
    Some(Package {
        format: PackageFormat::Apk,
        name,
        version: field(paragraph, b"V:")?,
        debug_package: with_suffix(&source, "-dbg"),
    })
}

/// A line `F:` gives the directory of the files in the lines `R:` after it.
fn apk_paths(paragraph: &[&[u8]]) -> Vec<Vec<u8>> {
    /// A longer directory would be repeated for each of its files.
    const LONGEST_DIRECTORY: usize = 256;
    let mut paths = Vec::new();
    let mut directory: &[u8] = b"";
    for line in paragraph {
        if let Some(next) = line.strip_prefix(b"F:") {
            directory = next;
        } else if let Some(file) = line.strip_prefix(b"R:")
            && directory.len() <= LONGEST_DIRECTORY
        {
            paths.push([directory, b"/", file].concat());
        }
    }
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn os_release_may_quote_its_values() {
        for (content, expected) in [
            (
                "VERSION_ID=\"12\"\nID_LIKE=x\nID=debian\n",
                Some("debian 12"),
            ),
            ("\u{feff}ID='arch'\r\n", Some("arch")),
            ("ID=\"$(reboot)\"\n", None),
            ("ID=\"", None),
        ] {
            let found = os_release(content.as_bytes()).map(|found| found.to_string());
            assert_eq!(found.as_deref(), expected, "{content}");
        }
    }

    #[test]
    fn a_note_gives_its_package_but_never_a_server() {
        let json = r#"{"type":"rpm","os":"Fedora","name":"zlib","version":"1.3-2.fc41","debugInfoUrl":"http://x"}"#;
        let section = [&[0; 12], &b"FDO\0"[..], json.as_bytes(), &[0; 3]].concat();
        let packaging = package_note(&section).unwrap();
        assert_eq!(
            packaging.description().unwrap(),
            "package zlib 1.3-2.fc41 of fedora, debug package zlib-debuginfo"
        );
        assert_eq!(
            packaging.debuginfod_server(),
            Some("https://debuginfod.fedoraproject.org")
        );
        assert_eq!(package_note(&section[..20]), None);
    }

    #[test]
    fn debian_s_debug_packages() {
        for (name, debug) in [
            ("zlib1g", "zlib1g-dbgsym"),
            ("libc6", "libc6-dbg"),
            ("python3.11-minimal", "python3.11-dbg"),
            ("libpython3.11-stdlib", "libpython3.11-dbg"),
            ("python3-numpy", "python3-numpy-dbgsym"),
        ] {
            assert_eq!(deb_debug_package(name).as_deref(), Some(debug));
        }
    }

    #[test]
    fn a_paragraph_that_lacks_a_field_is_skipped() {
        let status = b"Package: a\nArchitecture: all\n\nPackage: b\nDescription: x\n Version: 9\nVersion: 1\nArchitecture: amd64";
        let packages: Vec<_> = dpkg_status(status).collect();
        let [(package, architecture)] = &packages[..] else {
            panic!("{packages:?}");
        };
        assert_eq!(
            [&*package.name, &*package.version, &**architecture],
            ["b", "1", "amd64"]
        );
    }

    #[test]
    fn apk_lists_files_by_directory() {
        let installed =
            b"P:libssl3\nV:3.3.2-r0\no:openssl\nF:usr/lib\nR:libssl.so.3\nF:etc\nR:a\n\nP:x\n";
        let packages: Vec<_> = apk_installed(installed).collect();
        let [(package, paths)] = &packages[..] else {
            panic!("{packages:?}");
        };
        assert_eq!(package.debug_package.as_deref(), Some("openssl-dbg"));
        assert_eq!(paths, &[&b"usr/lib/libssl.so.3"[..], b"etc/a"]);
    }
}
