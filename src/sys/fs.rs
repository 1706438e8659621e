//! Opening files whose paths a hostile target chose: inside its root, regular files only, and in
//! bounded time.

use super::clock::SECOND;
use super::{deadline, query};
use crate::blob::Blob;
use crate::id::{FileState, FileTimes, Filesystem};
use crate::limits;
use rustix::fs::{self as raw, AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::Errno;
use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const FUSE: u64 = 0x6573_5546;
const OVERLAY: u64 = 0x794c_7630;
const BTRFS: u64 = 0x9123_683e;
const NFS: u64 = 0x6969;

/// A folder that paths cannot leave, or the host's own view of the world.
#[derive(Clone)]
pub(crate) struct Root {
    jail: Option<Arc<OwnedFd>>,
}

/// Opens a path with the given flags, by the rules of one kind of root.
type Opener = dyn Fn(OFlags) -> io::Result<OwnedFd> + Send;

impl Root {
    pub const HOST: Self = Self { jail: None };

    /// The folder at `path` below `dir`. Symlinks in it resolve as they would after a chroot.
    pub fn jail(dir: impl AsFd, path: &Path) -> io::Result<Self> {
        let (dir, path) = (dir.as_fd().try_clone_to_owned()?, path.to_owned());
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let open = move || Ok(raw::openat(dir, path, flags, Mode::empty())?);
        Ok(Self { jail: Some(Arc::new(deadline::within(limits::ANSWER_TIME, open)?)) })
    }

    fn open_raw(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let flags = flags | OFlags::CLOEXEC;
        let Some(jail) = &self.jail else { return Ok(raw::openat(CWD, path, flags, Mode::empty())?) };
        let inside = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        match raw::openat2(jail, path, flags, Mode::empty(), inside) {
            // gVisor and kernels before 5.6 lack openat2, seccomp may refuse it, and a rename
            // elsewhere may interrupt it.
            Err(Errno::NOSYS | Errno::PERM | Errno::AGAIN) => walk(jail, path, flags),
            result => Ok(result?),
        }
    }

    pub fn open(&self, path: &Path) -> io::Result<Blob> {
        let (root, path) = (self.clone(), path.to_owned());
        open_regular(Box::new(move |flags| root.open_raw(&path, flags)))
    }

    /// The folder at `path` in this root, as a root of its own.
    pub fn enter(&self, path: &Path) -> io::Result<Self> {
        let (root, path) = (self.clone(), path.to_owned());
        let open = move || root.open_raw(&path, OFlags::PATH | OFlags::DIRECTORY);
        Ok(Self { jail: Some(Arc::new(deadline::within(limits::ANSWER_TIME, open)?)) })
    }

    /// The names in this folder, as far as the search limit reaches.
    pub fn names(&self) -> Vec<crate::text::Name> {
        let root = self.clone();
        let list = move || {
            let entries = raw::Dir::new(root.open_raw(".".as_ref(), OFlags::RDONLY | OFlags::DIRECTORY)?)?;
            let entries = entries.map_while(Result::ok).take(limits::SEARCH_ENTRIES);
            Ok(entries.map(|entry| crate::text::Name::new(entry.file_name().to_bytes())).collect())
        };
        deadline::within(limits::ANSWER_TIME, list).unwrap_or_default()
    }

    /// The ELF files below `folder`, shallowest first, as far as the search limits reach.
    pub fn find_elf_files(&self, folder: &Path) -> Vec<PathBuf> {
        let found = Arc::new(Mutex::new(Vec::new()));
        let (root, folder, into) = (self.clone(), folder.to_owned(), found.clone());
        let search = move || root.search(folder, &into);
        if let Err(error) = deadline::within(limits::SEARCH_TIME + Duration::from_secs(1), search) {
            crate::log::warn(format!("a search for binaries ended early: {error}"));
        }
        std::mem::take(&mut crate::sync::lock(&found))
    }

    fn search(&self, top: PathBuf, found: &Mutex<Vec<PathBuf>>) -> io::Result<()> {
        // proc, sysfs, devpts, cgroup, cgroup2, debugfs, tracefs: reading there has side effects.
        const VIRTUAL: [u64; 7] = [0x9fa0, 0x6265_6572, 0x1cd1, 0x27_e0eb, 0x6367_7270, 0x6462_6720, 0x7472_6163];
        let (started, mut entries) = (Instant::now(), 0);
        let mut folders = VecDeque::from([(top, 0)]);
        while let Some((folder, depth)) = folders.pop_front() {
            let Ok(dir) = self.open_raw(&folder, OFlags::RDONLY | OFlags::DIRECTORY) else { continue };
            if VIRTUAL.contains(&filesystem(&dir)) {
                continue;
            }
            for entry in raw::Dir::read_from(&dir).into_iter().flatten().map_while(Result::ok) {
                entries += 1;
                if entries > limits::SEARCH_ENTRIES || started.elapsed() > limits::SEARCH_TIME {
                    return Err(io::Error::other("the folder is too large; name a smaller one"));
                }
                let name = entry.file_name();
                let path = folder.join(OsStr::from_bytes(name.to_bytes()));
                let open =
                    |flags| Ok(raw::openat(&dir, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?);
                let kind = entry.file_type();
                if matches!(name.to_bytes(), b"." | b"..") {
                    continue;
                }
                if matches!(kind, FileType::Directory | FileType::Unknown) && depth < limits::SEARCH_DEPTH {
                    folders.push_back((path.clone(), depth + 1));
                }
                let mut magic = [0; 4];
                if matches!(kind, FileType::RegularFile | FileType::Unknown)
                    && reopen(&open).is_ok_and(|file| rustix::io::pread(&file, &mut magic, 0).is_ok())
                    && magic == *b"\x7fELF"
                {
                    crate::sync::lock(found).push(path);
                }
            }
        }
        Ok(())
    }
}

/// Opens what a link in /proc, such as `exe` or `fd/3`, leads to.
pub(crate) fn open_link(dir: &Arc<OwnedFd>, link: String) -> io::Result<Blob> {
    let dir = dir.clone();
    open_regular(Box::new(move |flags| Ok(raw::openat(&*dir, &link, flags | OFlags::CLOEXEC, Mode::empty())?)))
}

fn open_regular(open: Box<Opener>) -> io::Result<Blob> {
    let (blob, remote) = deadline::within(limits::ANSWER_TIME, move || {
        let file = reopen(&open).inspect_err(|error| {
            if error.raw_os_error() == Some(libc::EMFILE) {
                crate::log::warn(format!(
                    "too many open files, so some binaries are missed; {}",
                    crate::error::MORE_FILES
                ));
            }
        })?;
        let remote = matches!(filesystem(&file), FUSE | NFS);
        Ok((Blob::from_file(file)?, remote))
    })?;
    if !remote || blob.len() > limits::SUSPECT_FILE {
        return Ok(blob);
    }
    // Any later read could hang too, so take all of it now, while there is a deadline.
    let allowance = Duration::from_millis(blob.len() / (20 << 10));
    deadline::within(limits::ANSWER_TIME + allowance, move || blob.detach())
}

/// Looks before it opens: opening a FIFO blocks, and opening a device may act on it.
fn reopen(open: &dyn Fn(OFlags) -> io::Result<OwnedFd>) -> io::Result<File> {
    let handle = open(OFlags::PATH)?;
    let seen = raw::fstat(&handle)?;
    if FileType::from_raw_mode(seen.st_mode) != FileType::RegularFile {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file"));
    }
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = match raw::open(format!("/proc/self/fd/{}", handle.as_raw_fd()), flags, Mode::empty()) {
        Err(Errno::NOENT) => File::from(open(flags)?),
        result => File::from(result?),
    };
    let opened = file.metadata()?;
    if !opened.is_file() || opened.ino() != seen.st_ino {
        return Err(io::Error::other("it was replaced while it was opened"));
    }
    Ok(file)
}

/// What `RESOLVE_IN_ROOT` does, one component at a time. The kernel never follows a link or `..`.
fn walk(jail: &OwnedFd, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    let split = |path: &[u8]| -> Vec<Vec<u8>> {
        let parts = path.rsplit(|&byte| byte == b'/').filter(|part| !matches!(*part, b"" | b"."));
        parts.map(<[u8]>::to_vec).collect()
    };
    let (mut pending, mut links) = (split(path.as_os_str().as_bytes()), 0);
    let mut trail: Vec<OwnedFd> = Vec::new();
    while let Some(part) = pending.pop() {
        let here = trail.last().unwrap_or(jail);
        if part == b".." {
            trail.pop();
        } else if let Ok(target) = raw::readlinkat(here, &part[..], Vec::new()) {
            links += 1;
            if links > 40 {
                return Err(Errno::LOOP.into());
            }
            if target.to_bytes().starts_with(b"/") {
                trail.clear();
            }
            pending.extend(split(target.to_bytes()));
        } else if pending.is_empty() {
            return Ok(raw::openat(here, &part[..], flags | OFlags::NOFOLLOW, Mode::empty())?);
        } else {
            let step = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            trail.push(raw::openat(here, &part[..], step, Mode::empty())?);
        }
    }
    Ok(raw::openat(trail.last().unwrap_or(jail), ".", flags, Mode::empty())?)
}

fn filesystem(fd: impl AsFd) -> u64 {
    raw::fstatfs(fd).map_or(0, |stat| stat.f_type as u64)
}

pub(crate) fn state(blob: &Blob) -> Option<FileState> {
    let (stamp, file) = (blob.stamp()?, blob.file());
    let file = file.as_deref();
    let stat =
        file.and_then(|file| raw::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::ALL | StatxFlags::MNT_ID).ok());
    let born = stat.filter(|stat| stat.stx_mask & StatxFlags::BTIME.bits() != 0).map(|stat| stat.stx_btime);
    Some(FileState {
        inode: stamp.inode,
        generation: file.and_then(query::generation).unwrap_or(0),
        times: FileTimes { modified: stamp.modified, changed: stamp.changed },
        born: born.map(|born| born.tv_sec.saturating_mul(SECOND).saturating_add(born.tv_nsec.into())),
        owner: stat.map_or(u32::MAX, |stat| stat.stx_uid),
        mount: stat.map_or(0, |stat| stat.stx_mnt_id),
        filesystem: match file.map(filesystem) {
            Some(OVERLAY) => Filesystem::Overlay,
            Some(BTRFS) => Filesystem::Btrfs,
            _ => Filesystem::Other,
        },
    })
}

/// Whether reading all of `blob` would be an unreasonable amount of work.
pub(crate) fn is_oversized(blob: &Blob) -> bool {
    let allocated = blob.file().and_then(|file| file.metadata().ok()).map(|meta| meta.blocks() * 512);
    let sparse = allocated.is_some_and(|allocated| blob.len() / 32 > allocated);
    let remote = blob.file().is_some_and(|file| matches!(filesystem(file), FUSE | NFS));
    blob.len() > if sparse || remote { limits::SUSPECT_FILE } else { limits::FILE }
}

/// The parts of a sparse file that hold data.
pub(crate) fn data_ranges(file: &File) -> impl Iterator<Item = std::ops::Range<u64>> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let start = raw::seek(file, raw::SeekFrom::Data(at)).ok()?;
        at = raw::seek(file, raw::SeekFrom::Hole(start)).ok().filter(|&end| end > start)?;
        Some(start..at)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::symlink;

    #[test]
    fn the_walk_without_openat2_stays_inside_the_root() {
        let outside = tempfile::tempdir().unwrap();
        let inside = outside.path().join("root");
        std::fs::create_dir_all(inside.join("bin")).unwrap();
        std::fs::write(outside.path().join("file"), "outside").unwrap();
        std::fs::write(inside.join("file"), "inside").unwrap();
        symlink("../../file", inside.join("bin/up")).unwrap();
        symlink("/file", inside.join("bin/absolute")).unwrap();
        symlink(outside.path().join("file"), inside.join("bin/host")).unwrap();
        symlink("loop", inside.join("loop")).unwrap();
        let jail = Root::HOST.enter(&inside).unwrap().jail.unwrap();
        let read = |path: &str| io::read_to_string(File::from(walk(&jail, path.as_ref(), OFlags::RDONLY)?));
        for path in ["/bin/up", "bin/absolute", "/../file", "/bin/../../file"] {
            assert_eq!(read(path).unwrap(), "inside", "{path}");
        }
        assert_eq!(read("/bin/host").unwrap_err().kind(), io::ErrorKind::NotFound);
        assert_eq!(read("/loop").unwrap_err().raw_os_error(), Some(libc::ELOOP));
    }
}
