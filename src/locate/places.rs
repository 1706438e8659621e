//! The places that may have a mapped file, in the order that they are tried.

use super::folder::Folder;
use super::{Locator, Surroundings};
use crate::blob::Blob;
use crate::elf::Elf;
use crate::error::cause;
use crate::id::BuildId;
use crate::mapping::{DELETED, guest_path};
use crate::process::Process;
use crate::reason::Reason;
use crate::replay::candidate::{CACHE, Candidate, Origin, Wanted};
use crate::store::perf_cache::{BINARY, PerfCache};
use crate::sys::fs::{self, Root};
use crate::text::Name;
use std::io;

/// What a place has to go on.
#[derive(Clone, Copy)]
pub(crate) struct Query<'a> {
    pub wanted: &'a Wanted,
    pub build_id: &'a dyn Fn() -> Option<BuildId>,
    pub around: &'a Surroundings,
    /// The caches that perf may have put the file in. `None` if `around`'s process has it mapped right now.
    pub caches: Option<&'a [PerfCache]>,
}

type Candidates<'a> = Box<dyn Iterator<Item = Candidate> + 'a>;
pub(super) type Place = for<'a> fn(&'a Locator, Query<'a>) -> Candidates<'a>;

/// Those that the target controls.
pub(super) const IN_TARGET: [Place; 4] = [map_files, exe, own_root, descriptors];
pub(super) const FROM_USER: [Place; 3] = [named, folders, symfs];
pub(super) const LAST_RESORTS: [Place; 2] = [host, caches];

pub(super) fn reason_for(error: &io::Error) -> Reason {
    match error.kind() {
        io::ErrorKind::PermissionDenied => Reason::Denied,
        io::ErrorKind::TimedOut => Reason::TimedOut,
        _ => Reason::NotFound,
    }
}

/// All that the judge needs to know about a file.
pub(crate) fn examine(place: impl Into<String>, origin: Origin, file: io::Result<Blob>) -> Candidate {
    let state = file.as_ref().ok().and_then(fs::state);
    let elf = file.map_err(|error| (reason_for(&error), cause(&error))).and_then(|file| {
        let elf = Elf::parse(file).map_err(|error| (Reason::NotElf, cause(&error)))?;
        if fs::is_oversized(&elf.blob) {
            Err((Reason::TooLarge, format!("{} bytes, beyond the limit", elf.blob.len())))
        } else if !elf.has_code() {
            Err((Reason::NotElf, "it holds no code".into()))
        } else {
            Ok(elf)
        }
    });
    Candidate { place: place.into(), origin, state, elf }
}

/// The kernel's own links, which work for deleted files and memfds too.
fn map_files<'a>(_: &'a Locator, query: Query<'a>) -> Candidates<'a> {
    Box::new(query.around.process.iter().filter(move |_| query.caches.is_none()).map(|process| {
        let file = process.open_link(Process::mapping_link(query.wanted.span)).map_err(|error| match error.kind() {
            // Most users may not open these, and the other places serve them, so it is no refusal to act on.
            io::ErrorKind::PermissionDenied => io::Error::other("needs CAP_CHECKPOINT_RESTORE or CAP_SYS_ADMIN"),
            _ => error,
        });
        examine("map_files", Origin::Handle, file)
    }))
}

fn exe<'a>(_: &'a Locator, query: Query<'a>) -> Candidates<'a> {
    let is_alike = move |process: &&Process| process.link("exe").is_none_or(|exe| exe.starts_with(&query.wanted.path));
    Box::new(
        query
            .around
            .process
            .iter()
            .filter(is_alike)
            .map(|process| examine("exe", Origin::Target, process.open_link("exe"))),
    )
}

/// The path in the process's own root, or in its gofer's.
fn own_root<'a>(_: &'a Locator, Query { wanted, around, .. }: Query<'a>) -> Candidates<'a> {
    let path = around.own_path(&wanted.path);
    if around.sandbox.is_some() {
        return Box::new(around.gofers().iter().map(move |(gofer, root)| {
            examine(format!("the root of the gofer, pid {}", gofer.id.pid), Origin::Target, root.open(path.as_path()))
        }));
    }
    Box::new(around.root().into_iter().map(move |root| {
        let root = root.as_ref().map_err(|error| io::Error::new(error.kind(), cause(error)));
        examine("its own root", Origin::Target, root.and_then(|root| root.open(path.as_path())))
    }))
}

/// Files that the process, or its sentry, still has open.
fn descriptors<'a>(_: &'a Locator, query: Query<'a>) -> Candidates<'a> {
    let wanted = query.wanted.path.base();
    let alike =
        query.around.descriptors().iter().filter(move |open| open.path.without_suffix(DELETED).base() == wanted);
    Box::new(alike.map(|open| examine(open.place(), Origin::Target, open.open())))
}

fn named<'a>(locator: &'a Locator, query: Query<'a>) -> Candidates<'a> {
    Box::new(locator.hints.files.iter().map(move |file| {
        let origin = if file.path.base() == query.wanted.path.base() { Origin::Vouched } else { Origin::Named };
        examine(&file.flag, origin, Ok(file.elf.blob.clone()))
    }))
}

fn folders<'a>(locator: &'a Locator, Query { wanted, build_id, around, .. }: Query<'a>) -> Candidates<'a> {
    Box::new(locator.hints.folders.iter().flat_map(move |folder: &Folder| {
        // The same path is the best guess, and saves the search.
        let guess = Some(around.own_path(&wanted.path)).filter(|path| path.as_path().starts_with(&folder.path));
        let listed =
            std::iter::once_with(move || build_id().map_or_else(|| folder.like(wanted), |id| folder.with_build_id(id)));
        let open =
            |path: Name| examine(format!("{} ({path})", folder.flag), Origin::Folder, folder.root.open(path.as_path()));
        guess.into_iter().chain(listed.flatten()).map(open)
    }))
}

/// A copy of the target's root, read on the host whether or not the process lives.
fn symfs<'a>(locator: &'a Locator, Query { wanted, around, .. }: Query<'a>) -> Candidates<'a> {
    let mut paths = vec![wanted.path.clone(), around.own_path(&wanted.path), guest_path(&wanted.path)];
    paths.dedup();
    Box::new(locator.hints.symfs.iter().flat_map(move |(folder, root)| {
        let open = move |path: Name| {
            examine(format!("--symfs {}", folder.display()), Origin::Vouched, root.open(path.as_path()))
        };
        let paths = if super::named::symfs_layout(folder).1 { vec![wanted.path.base()] } else { paths.clone() };
        paths.into_iter().map(open)
    }))
}

/// The host's file at the same path, which is often another build.
fn host<'a>(locator: &'a Locator, Query { wanted, around, .. }: Query<'a>) -> Candidates<'a> {
    let mut paths = vec![wanted.path.clone(), around.own_path(&wanted.path)];
    paths.dedup();
    // Where the process sees what we see, the path leads into the same silent mount.
    let is_reachable = around.is_foreign() || !locator.is_stalled(wanted.inode);
    paths.retain(|path| is_reachable && path.starts_with(b"/"));
    Box::new(paths.into_iter().map(|path| examine("the host", Origin::Host, Root::HOST.open(path.as_path()))))
}

/// The copy that `perf record` kept. Under sudo, that is in root's cache.
fn caches<'a>(_: &'a Locator, query: Query<'a>) -> Candidates<'a> {
    let Some((caches, id)) = query.caches.and_then(|caches| Some((caches, (query.build_id)()?))) else {
        return Box::new(std::iter::empty());
    };
    Box::new(caches.iter().enumerate().map(move |(index, cache)| {
        let place = if index == 0 { CACHE.into() } else { format!("{CACHE} {}", cache.root.display()) };
        let mut candidate = examine(place, Origin::Cache, cache.open(id, BINARY));
        if let Err((reason @ Reason::Denied, _)) = &mut candidate.elf {
            *reason = Reason::OtherUser;
        }
        candidate
    }))
}
