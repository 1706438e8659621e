//! The archives that `--debug-dir` names. Each is unpacked when a file that it may hold is first looked for.

use crate::base::error::{Context, Result, cause};
use crate::base::id::BuildId;
use crate::base::log;
use crate::base::text::Name;
use crate::store::debug_archive::{DebugArchive, Listed};
use crate::symbols::elf::Elf;
use crate::sys::fs::Root;
use crate::sys::scratch::Scratch;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// Which file is looked for.
#[derive(Clone, Copy)]
pub(super) enum WantedFile<'a> {
    DebugFile(BuildId),
    /// A dwz file, whose ID a package does not list.
    Supplement(BuildId),
    /// The debug file of a binary that has no build ID, by the name in its debuglink.
    Linked(&'a Name),
}

struct UnpackedFile {
    name: Name,
    build_id: Option<BuildId>,
    path: PathBuf,
}

/// The files of an archive, which are removed when this is dropped.
#[derive(Default)]
struct UnpackedFiles {
    files: Vec<UnpackedFile>,
    _directory: Option<Scratch>,
}

pub(super) struct GivenArchive {
    path: PathBuf,
    archive: DebugArchive,
    unpacked: OnceLock<UnpackedFiles>,
}

impl GivenArchive {
    pub fn open(path: &Path) -> Result<Self> {
        let shown = path.display();
        let file = Root::HOST
            .open(path)
            .context(|| format!("cannot open --debug-dir {shown}"))?;
        let archive = DebugArchive::open(file)
            .context(|| format!("cannot use --debug-dir {shown}"))
            .map_err(|error| error.help("give a directory, or a whole .deb, .ddeb or tar file"))?;
        Ok(Self {
            path: path.into(),
            archive,
            unpacked: OnceLock::new(),
        })
    }

    /// The archives that are directly in a directory, except for ordinary packages.
    pub fn all_in(directory: &Root, path: &Path) -> Vec<Self> {
        let mut names = directory.names();
        names.retain(DebugArchive::has_extension);
        names.sort();
        let mut archives = Vec::new();
        for name in names {
            match Self::open(&path.join(name.as_path())) {
                Ok(given) if given.archive.listed == Listed::NoDebugPackage => {}
                Ok(given) => archives.push(given),
                Err(error) => log::warn_error(&error),
            }
        }
        archives
    }

    /// Where the files that may be the `wanted` one have been unpacked.
    pub fn find(&self, wanted: WantedFile<'_>) -> Vec<&Path> {
        if !self.may_hold(wanted) {
            return Vec::new();
        }
        let mut paths = Vec::new();
        for file in &self.unpacked.get_or_init(|| self.unpack()).files {
            let is_wanted = match wanted {
                WantedFile::DebugFile(id) | WantedFile::Supplement(id) => {
                    file.build_id.is_some_and(|own| own.matches(id))
                }
                WantedFile::Linked(name) => file.name == *name,
            };
            if is_wanted {
                paths.push(&*file.path);
            }
        }
        paths
    }

    fn may_hold(&self, wanted: WantedFile<'_>) -> bool {
        match (&self.archive.listed, wanted) {
            (Listed::BuildIds(ids), WantedFile::DebugFile(id)) => {
                ids.iter().any(|listed| listed.matches(id))
            }
            _ => true,
        }
    }

    pub fn is_unpacked(&self) -> bool {
        self.unpacked.get().is_some()
    }

    fn unpack(&self) -> UnpackedFiles {
        let shown = self.path.display();
        log::info(format!("unpacking {shown}"));
        let temporary = std::env::temp_dir();
        let warn = |error| {
            log::warn(format!(
                "cannot unpack all of {shown} into {}: {}",
                temporary.display(),
                cause(&error)
            ))
        };
        let directory = match Scratch::new(&temporary) {
            Ok(directory) => directory,
            Err(error) => {
                warn(error);
                return UnpackedFiles::default();
            }
        };
        let mut unpacked = Vec::new();
        if let Err(error) = self.archive.unpack(directory.path(), &mut unpacked) {
            warn(error);
        }
        let mut files = Vec::new();
        for file in unpacked {
            if let Ok(elf) = Root::HOST.open(&file.path).and_then(Elf::parse) {
                files.push(UnpackedFile {
                    name: file.member.base(),
                    build_id: elf.build_id,
                    path: file.path,
                });
            }
        }
        UnpackedFiles {
            files,
            _directory: Some(directory),
        }
    }
}
