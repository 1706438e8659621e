//! The places that may have a mapped file, in the order that they are tried.
//!
//! Each place gives an iterator that opens a file only when it is asked for the next, since the first is usually
//! the right one.

use super::directory::SearchDirectory;
use super::images::images;
use super::locator::Locator;
use super::surroundings::Surroundings;
use super::verify::examine;
use crate::base::error::cause;
use crate::base::id::BuildId;
use crate::base::mapping::{DELETED, guest_path};
use crate::base::reason::{Miss, Reason};
use crate::base::text::Name;
use crate::proc::Process;
use crate::resolve::candidate::{CACHE, Candidate, Candidates, Found, Provider, Wanted};
use crate::store::perf_cache::{BINARY, PerfCache};
use crate::sys::deadline;
use crate::sys::fs::Root;
use std::cell::Cell;
use std::{io, iter};

/// What a place has to go on.
#[derive(Clone, Copy)]
pub(crate) struct Query<'a> {
    pub wanted: &'a Wanted,
    pub build_id: &'a dyn Fn() -> Option<BuildId>,
    pub around: &'a Surroundings,
    /// The caches that perf may have put the file in. `None` if `around`'s process has it mapped right now.
    pub caches: Option<&'a [PerfCache]>,
}

pub(super) type Offered<'a> = Box<dyn Iterator<Item = Candidate> + 'a>;
type PlaceLookup = for<'a> fn(&'a Locator, Query<'a>) -> Offered<'a>;

/// The places that the target controls.
const IN_TARGET: [PlaceLookup; 4] = [map_files, exe, own_root, descriptors];
const FROM_USER: [PlaceLookup; 4] = [named, directories, symfs, images];
const LAST_RESORTS: [PlaceLookup; 2] = [host, caches];

impl Locator {
    /// Offers `choose` the candidates of every place.
    pub fn find(
        &self,
        query: Query<'_>,
        choose: &dyn Fn(Candidates<'_>) -> Result<Found, Miss>,
    ) -> Result<Found, Miss> {
        let inode = query.wanted.inode;
        let earlier_timeouts = deadline::timeouts();
        // Once the mapped file itself has proved unusable, only the user can have a better one.
        let is_unusable = Cell::new(false);
        let in_target = IN_TARGET
            .iter()
            .take_while(|_| !self.is_stalled(inode) && !is_unusable.get());
        let last_resorts = LAST_RESORTS.iter().take_while(|_| !is_unusable.get());
        let places = in_target.chain(&FROM_USER).chain(last_resorts);
        let mut candidates = places
            .flat_map(|place| place(self, query))
            .inspect(|candidate| {
                if is_unusable_mapped_file(candidate) {
                    is_unusable.set(true);
                }
                if let Err((Reason::TimedOut, _)) = candidate.elf
                    && let Some(inode) = inode
                    && deadline::timeouts() > earlier_timeouts
                {
                    self.note_stall(inode);
                }
            });

        let mut result = choose(&mut candidates);
        if let Err(miss) = &mut result
            && self.is_stalled(inode)
        {
            miss.reason = Reason::TimedOut;
        }
        result
    }
}

fn is_unusable_mapped_file(candidate: &Candidate) -> bool {
    candidate.origin == Provider::Handle
        && matches!(candidate.elf, Err((Reason::NotElf | Reason::TooLarge, _)))
}

fn nothing<'a>() -> Offered<'a> {
    Box::new(iter::empty())
}

fn only<'a>(candidate: Candidate) -> Offered<'a> {
    Box::new(iter::once(candidate))
}

/// The kernel's own links, which work for deleted files and memfds too.
fn map_files<'a>(_: &'a Locator, query: Query<'a>) -> Offered<'a> {
    let Some(process) = &query.around.process else {
        return nothing();
    };
    let is_mapped_now = query.caches.is_none();
    if !is_mapped_now {
        return nothing();
    }
    let opened = match process.open_link(Process::mapping_link(query.wanted.span)) {
        // Most users may not open these, and the other places serve them, so it is no refusal to act on.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(io::Error::other(
            "needs CAP_CHECKPOINT_RESTORE or CAP_SYS_ADMIN",
        )),
        opened => opened,
    };
    only(examine("map_files", Provider::Handle, opened))
}

/// The process's program, unless that is known to have another path.
fn exe<'a>(_: &'a Locator, query: Query<'a>) -> Offered<'a> {
    let Some(process) = &query.around.process else {
        return nothing();
    };
    match process.link("exe") {
        Some(path) if !path.starts_with(&query.wanted.path) => nothing(),
        _ => only(examine("exe", Provider::Target, process.open_link("exe"))),
    }
}

/// The path in the process's own root, or in its gofer's.
fn own_root<'a>(_: &'a Locator, Query { wanted, around, .. }: Query<'a>) -> Offered<'a> {
    let path = around.own_path(&wanted.path);
    if around.sandbox.is_some() {
        let gofers = around.gofers().iter();
        return Box::new(gofers.map(move |gofer| {
            examine(
                gofer.place(),
                Provider::Target,
                gofer.root.open(path.as_path()),
            )
        }));
    }
    let opened = match around.root() {
        Some(Ok(root)) => root.open(path.as_path()),
        Some(Err(error)) => Err(io::Error::new(error.kind(), cause(error))),
        None => return nothing(),
    };
    only(examine("its own root", Provider::Target, opened))
}

/// Files with the same name that the process, or its sentry, still has open.
fn descriptors<'a>(_: &'a Locator, query: Query<'a>) -> Offered<'a> {
    let name = query.wanted.path.base();
    let all = query.around.descriptors().iter();
    let alike = all.filter(move |open| open.path.without_suffix(DELETED).base() == name);
    Box::new(alike.map(|open| examine(open.place(), Provider::Target, open.open())))
}

/// The files that the user named.
fn named<'a>(locator: &'a Locator, query: Query<'a>) -> Offered<'a> {
    Box::new(locator.hints.files.iter().map(move |file| {
        let has_same_name = file.path.base() == query.wanted.path.base();
        let origin = if has_same_name {
            Provider::Vouched
        } else {
            Provider::Named
        };
        examine(&file.flag, origin, Ok(file.elf.blob.clone()))
    }))
}

/// The directories that the user gave to search.
fn directories<'a>(locator: &'a Locator, query: Query<'a>) -> Offered<'a> {
    let directories = locator.hints.directories.iter();
    Box::new(directories.flat_map(move |directory| in_directory(directory, query)))
}

fn in_directory<'a>(
    directory: &'a SearchDirectory,
    query: Query<'a>,
) -> impl Iterator<Item = Candidate> + 'a {
    // The same path is the best guess, and saves listing the directory.
    let own_path = query.around.own_path(&query.wanted.path);
    let guess = own_path
        .as_path()
        .starts_with(&directory.path)
        .then_some(own_path);
    let listed = iter::once_with(move || match (query.build_id)() {
        Some(id) => directory.with_build_id(id),
        None => directory.like(query.wanted),
    });
    guess.into_iter().chain(listed.flatten()).map(|path| {
        let place = format!("{} ({path})", directory.flag);
        examine(
            place,
            Provider::Directory,
            directory.root.open(path.as_path()),
        )
    })
}

/// A mapping's path as it was recorded, as its process knows it, and as a guest would if its sandbox has gone.
pub(super) fn spellings(path: &Name, around: &Surroundings) -> Vec<Name> {
    let mut paths = vec![path.clone(), around.own_path(path), guest_path(path)];
    paths.dedup();
    paths
}

/// A copy of the target's root, read on the host whether or not the process lives.
fn symfs<'a>(locator: &'a Locator, Query { wanted, around, .. }: Query<'a>) -> Offered<'a> {
    let spellings = spellings(&wanted.path, around);
    Box::new(locator.hints.symfs.iter().flat_map(move |symfs| {
        let paths = if symfs.is_flat {
            vec![wanted.path.base()]
        } else {
            spellings.clone()
        };
        let paths = paths.into_iter();
        paths.map(|path| {
            examine(
                &symfs.flag,
                Provider::Vouched,
                symfs.root.open(path.as_path()),
            )
        })
    }))
}

/// The host's file at the same path, which is often another build.
fn host<'a>(locator: &'a Locator, Query { wanted, around, .. }: Query<'a>) -> Offered<'a> {
    // Where the process sees what we see, the path leads into the same silent mount.
    if !around.is_foreign() && locator.is_stalled(wanted.inode) {
        return nothing();
    }
    let paths = spellings(&wanted.path, around).into_iter();
    let absolute = paths.filter(|path| path.starts_with(b"/"));
    Box::new(
        absolute.map(|path| examine("the host", Provider::Host, Root::HOST.open(path.as_path()))),
    )
}

/// The copy that `perf record` kept. Under sudo, that is in root's cache.
fn caches<'a>(_: &'a Locator, query: Query<'a>) -> Offered<'a> {
    let Some(caches) = query.caches else {
        return nothing();
    };
    let Some(id) = (query.build_id)() else {
        return nothing();
    };
    Box::new(caches.iter().enumerate().map(move |(index, cache)| {
        let is_ours = index == 0;
        let place = if is_ours {
            CACHE.into()
        } else {
            format!("{CACHE} {}", cache.root.display())
        };
        let mut candidate = examine(place, Provider::Cache, cache.open(id, BINARY));
        if let Err((reason @ Reason::Denied, _)) = &mut candidate.elf {
            *reason = Reason::OtherUser;
        }
        candidate
    }))
}
