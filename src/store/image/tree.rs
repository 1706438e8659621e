//! The files of an image, as they are once its layers have been applied to each other. There is no I/O here.
//!
//! A layer is a tar file of changes. Its members are added to what the layers below it left, and two kinds of name
//! remove from that: `.wh.NAME` removes `NAME`, and `.wh..wh..opq` empties its directory.

use crate::base::error::invalid;
use crate::base::limits;
use crate::base::text::Name;
use crate::store::tar_walk::{Extent, Member, MemberKind};
use rustix::io::Errno;
use std::collections::BTreeMap;
use std::io;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// The kernel follows this many symlinks in one path, and so do we.
const MAX_SYMLINKS: usize = 40;

/// What is left of the memory and the work that one file of images may cost, in bytes.
pub(super) struct Budget(u64);

impl Budget {
    /// About what an entry takes in memory, besides its name.
    const ENTRY: usize = 128;

    pub fn new() -> Self {
        Self(limits::IMAGE_LISTING)
    }

    pub fn spend(&mut self, bytes: usize) -> io::Result<()> {
        let left = self.0.checked_sub(bytes as u64);
        self.0 = left.ok_or_else(|| invalid("it has more files than the limit"))?;
        Ok(())
    }

    pub fn spend_on_member(&mut self, member: &Member) -> io::Result<()> {
        let link = match &member.kind {
            MemberKind::Symlink(link) | MemberKind::HardLink(link) => link.len(),
            _ => 0,
        };
        self.spend(Self::ENTRY + member.path.len() + link)
    }

    fn is_spent(error: &io::Error) -> bool {
        error.kind() == io::ErrorKind::InvalidData
    }
}

#[derive(Clone)]
enum Node<F> {
    /// Its place in [`Tree::directories`].
    Directory(usize),
    File(F),
    Symlink(Name),
    /// Something that hides what was there before, and cannot be read.
    Other,
}

/// A tree whose regular files are `F`s.
pub(super) struct Tree<F> {
    /// The entries of each directory. The root is the first.
    directories: Vec<BTreeMap<Name, Node<F>>>,
}

const ROOT: usize = 0;

/// A member's path, cut before its last component.
struct Placement<'a> {
    directory: &'a [u8],
    name: &'a [u8],
}

impl<'a> Placement<'a> {
    /// `None` for the root itself, and for a path with `..`, which no engine writes.
    fn of(path: &'a [u8]) -> Option<Self> {
        if components(path).any(|name| name == b"..") {
            return None;
        }
        let mut directory = path;
        loop {
            let start = memchr::memrchr(b'/', directory).map_or(0, |slash| slash + 1);
            let name = &directory[start..];
            directory = &directory[..start.saturating_sub(1)];
            if !matches!(name, b"" | b".") {
                return Some(Self { directory, name });
            }
            if start == 0 {
                return None;
            }
        }
    }
}

fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    let names = path.split(|&byte| byte == b'/');
    names.filter(|name| !matches!(*name, b"" | b"."))
}

/// A path that is being followed, as the kernel would follow it after a `chroot` to the tree.
struct Walk {
    /// The components that are left, with the next one last.
    pending: Vec<Name>,
    /// The directories below the root that lead to where the walk is.
    entered: Vec<usize>,
    symlinks: usize,
}

impl Walk {
    fn new(path: &[u8]) -> Self {
        Self {
            pending: components(path).rev().map(Name::new).collect(),
            entered: Vec::new(),
            symlinks: 0,
        }
    }

    fn here(&self) -> usize {
        self.entered.last().copied().unwrap_or(ROOT)
    }

    fn follow(&mut self, target: &[u8]) -> io::Result<()> {
        self.symlinks += 1;
        if self.symlinks > MAX_SYMLINKS {
            return Err(Errno::LOOP.into());
        }
        if target.starts_with(b"/") {
            self.entered.clear();
        }
        self.pending.extend(components(target).rev().map(Name::new));
        Ok(())
    }
}

/// Where a [`Walk`] has stopped.
enum Stop<F> {
    /// At the end of its path. This is never a symlink.
    At(Node<F>),
    /// At a name that the directory lacks.
    Missing(Name),
}

impl<F: Copy> Tree<F> {
    pub fn new() -> Self {
        Self {
            directories: vec![BTreeMap::new()],
        }
    }

    /// The regular file at `path`.
    pub fn file(&self, path: &[u8]) -> io::Result<F> {
        match self.find(path, &mut Budget::new())? {
            Node::File(file) => Ok(file),
            _ => Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "not a regular file",
            )),
        }
    }

    /// The names in the directory at `path`, each with its file if it is a regular one.
    pub fn entries(&self, path: &[u8]) -> io::Result<impl Iterator<Item = (&Name, Option<F>)>> {
        let directory = self.directory(path, &mut Budget::new())?;
        let entries = self.directories[directory].iter();
        Ok(entries.map(|(name, node)| match node {
            Node::File(file) => (name, Some(*file)),
            _ => (name, None),
        }))
    }

    fn directory(&self, path: &[u8], budget: &mut Budget) -> io::Result<usize> {
        match self.find(path, budget)? {
            Node::Directory(directory) => Ok(directory),
            _ => Err(Errno::NOTDIR.into()),
        }
    }

    fn find(&self, path: &[u8], budget: &mut Budget) -> io::Result<Node<F>> {
        match self.advance(&mut Walk::new(path), budget)? {
            Stop::At(node) => Ok(node),
            Stop::Missing(_) => Err(Errno::NOENT.into()),
        }
    }

    fn advance(&self, walk: &mut Walk, budget: &mut Budget) -> io::Result<Stop<F>> {
        while let Some(name) = walk.pending.pop() {
            if *name == *b".." {
                walk.entered.pop();
                continue;
            }
            match self.directories[walk.here()].get(&name) {
                None => return Ok(Stop::Missing(name)),
                Some(Node::Directory(directory)) => walk.entered.push(*directory),
                Some(Node::Symlink(target)) => {
                    budget.spend(target.len())?;
                    walk.follow(target)?;
                }
                Some(node) if walk.pending.is_empty() => return Ok(Stop::At(node.clone())),
                Some(_) => return Err(Errno::NOTDIR.into()),
            }
        }
        Ok(Stop::At(Node::Directory(walk.here())))
    }

    /// Applies a layer. Its whiteouts come first wherever they are in it, since they apply only to the layers below.
    pub fn apply(
        &mut self,
        layer: &[Member],
        file_at: impl Fn(Extent) -> F,
        budget: &mut Budget,
    ) -> io::Result<()> {
        for member in layer {
            self.apply_whiteout(&member.path);
        }
        self.add_all(layer, file_at, budget)
    }

    fn apply_whiteout(&mut self, path: &[u8]) {
        let Some(Placement { directory, name }) = Placement::of(path) else {
            return;
        };
        let Some(removed) = name.strip_prefix(WHITEOUT) else {
            return;
        };
        // No symlink is followed. Where a layer puts an opaque directory in the place of one, its target must stay.
        let mut here = ROOT;
        for name in components(directory) {
            match self.directories[here].get(&Name::new(name)) {
                Some(Node::Directory(directory)) => here = *directory,
                _ => return,
            }
        }
        if name == OPAQUE {
            self.directories[here].clear();
        } else {
            self.directories[here].remove(&Name::new(removed));
        }
    }

    /// Adds members in their order. One that could not be unpacked, as below a regular file, is left out.
    pub fn add_all(
        &mut self,
        members: &[Member],
        file_at: impl Fn(Extent) -> F,
        budget: &mut Budget,
    ) -> io::Result<()> {
        for member in members {
            budget.spend_on_member(member)?;
            if let Err(error) = self.add(member, file_at(member.extent), budget)
                && Budget::is_spent(&error)
            {
                return Err(error);
            }
        }
        Ok(())
    }

    fn add(&mut self, member: &Member, file: F, budget: &mut Budget) -> io::Result<()> {
        let Some(Placement { directory, name }) = Placement::of(&member.path) else {
            return Ok(());
        };
        if name.starts_with(WHITEOUT) {
            return Ok(());
        }
        let parent = self.make_directories(directory, budget)?;
        let name = Name::new(name);
        let node = match &member.kind {
            MemberKind::Directory => match self.directories[parent].get(&name) {
                Some(Node::Directory(_)) => return Ok(()),
                _ => self.new_directory(budget)?,
            },
            MemberKind::File => Node::File(file),
            MemberKind::Symlink(target) => Node::Symlink(target.clone()),
            MemberKind::HardLink(target) => self.linked(target, budget).unwrap_or(Node::Other),
            MemberKind::Other => Node::Other,
        };
        self.directories[parent].insert(name, node);
        Ok(())
    }

    /// What a hard link to `path` is. It stays that, even if a later layer replaces what is at `path`.
    fn linked(&self, path: &[u8], budget: &mut Budget) -> Option<Node<F>> {
        let Placement { directory, name } = Placement::of(path)?;
        let directory = self.directory(directory, budget).ok()?;
        match self.directories[directory].get(&Name::new(name))? {
            Node::Directory(_) => None,
            node => Some(node.clone()),
        }
    }

    /// The directory at `path`. A tar file need not list the directories that its files are in.
    fn make_directories(&mut self, path: &[u8], budget: &mut Budget) -> io::Result<usize> {
        let mut walk = Walk::new(path);
        loop {
            match self.advance(&mut walk, budget)? {
                Stop::At(Node::Directory(directory)) => return Ok(directory),
                Stop::At(_) => return Err(Errno::NOTDIR.into()),
                Stop::Missing(name) => {
                    let directory = self.new_directory(budget)?;
                    self.directories[walk.here()].insert(name.clone(), directory);
                    walk.pending.push(name);
                }
            }
        }
    }

    fn new_directory(&mut self, budget: &mut Budget) -> io::Result<Node<F>> {
        // A map takes room for several entries as soon as it has one.
        budget.spend(6 * Budget::ENTRY)?;
        self.directories.push(BTreeMap::new());
        Ok(Node::Directory(self.directories.len() - 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `dir/`, `file`, `symlink->target` or `link=target`.
    fn member(text: &str) -> Member {
        let (path, kind) = if let Some((path, target)) = text.split_once("->") {
            (path, MemberKind::Symlink(Name::new(target)))
        } else if let Some((path, target)) = text.split_once('=') {
            (path, MemberKind::HardLink(Name::new(target)))
        } else if text.ends_with('/') {
            (text, MemberKind::Directory)
        } else {
            (text, MemberKind::File)
        };
        let extent = Extent { offset: 0, size: 0 };
        let path = Name::new(path);
        Member { path, kind, extent }
    }

    /// The number of the layer that the file at `path` is from.
    fn layer_of(path: &str, layers: &[&str]) -> Option<usize> {
        let mut tree = Tree::new();
        for (number, layer) in layers.iter().enumerate() {
            let members: Vec<_> = layer.split(' ').map(member).collect();
            tree.apply(&members, |_| number, &mut Budget::new())
                .unwrap();
        }
        tree.file(path.as_bytes()).ok()
    }

    #[track_caller]
    fn check(cases: &[(&[&str], Option<usize>)]) {
        for (layers, expected) in cases {
            assert_eq!(layer_of("/bin/app", layers), *expected, "{layers:?}");
        }
    }

    #[test]
    fn a_later_layer_replaces_files_and_merges_directories() {
        check(&[
            (&["bin/app", "./bin/ ./bin/app"], Some(1)),
            (&["/bin//app", "./ bin/ bin/other"], Some(0)),
            (&["bin/app", "bin/app/"], None),
            (&["bin/app", "bin"], None),
            (&["bin/app", "bin", "bin/"], None),
            (&["bin", "bin/app"], None),
        ]);
    }

    #[test]
    fn a_whiteout_removes_only_from_the_layers_below() {
        check(&[
            (&["bin/app", "bin/.wh.app"], None),
            (&["bin/app", ".wh.bin"], None),
            (&["bin/app", ".wh.bin", "bin/other"], None),
            (&["bin/app", "bin/.wh.app", "bin/app"], Some(2)),
            (&["bin/app", "bin/app bin/.wh.app"], Some(1)),
            (&["bin/app", "bin/.wh.ap bin/.wh. bin/.wh.."], Some(0)),
        ]);
        assert_eq!(layer_of("/.wh.app", &[".wh.app"]), None);
    }

    #[test]
    fn an_opaque_directory_hides_all_that_was_in_it() {
        check(&[
            (&["bin/app", "bin/.wh..wh..opq"], None),
            (&["bin/app", ".wh..wh..opq bin/"], None),
            (&["bin/app", "bin/app bin/.wh..wh..opq"], Some(1)),
            (&["bin/app lib->bin", "lib/ lib/.wh..wh..opq"], Some(0)),
        ]);
    }

    #[test]
    fn a_symlink_is_followed_inside_the_merged_tree() {
        check(&[
            (&["usr/bin/app", "bin->usr/bin"], Some(0)),
            (&["bin->/usr/bin usr/bin/app", "usr/bin/app"], Some(1)),
            (&["bin->usr/bin usr/bin/app", "bin/app"], Some(1)),
            (&["bin->usr/bin usr/bin/app", "bin/"], None),
            (&["real bin/app->../../../real"], Some(0)),
            (&["a/real a/b/ c->a/b bin/app->/c/../real"], Some(0)),
            (&["bin/app->/proc/self/exe"], None),
            (&["bin/app->app"], None),
            (&["bin->bin bin/app"], None),
        ]);
    }

    #[test]
    fn a_hard_link_keeps_the_content_that_it_was_made_to() {
        check(&[
            (&["real bin/app=real", "real"], Some(0)),
            (&["real", "bin/app=./real", ".wh.real"], Some(0)),
            (&["bin/app", "bin/app=missing"], None),
            (&["real/app bin=real"], None),
            (&["real bin/app=../real"], None),
        ]);
    }

    #[test]
    fn a_path_that_climbs_is_left_out() {
        check(&[(&["bin/app", "../bin/app x/../bin/app ../.wh.bin"], Some(0))]);
    }

    #[test]
    fn directories_and_symlinks_that_multiply_the_work_use_up_the_budget() {
        let deep = "a/".repeat(500) + "file";
        let through_link = format!(
            "link->{} {}",
            "./".repeat(2000),
            ["link/file"; 50].join(" ")
        );
        for layer in [deep, through_link] {
            let members: Vec<_> = layer.split(' ').map(member).collect();
            let applied = Tree::new().apply(&members, |_| (), &mut Budget(100_000));
            assert!(applied.unwrap_err().to_string().contains("the limit"));
        }
    }
}
