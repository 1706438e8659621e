//! Binaries that a guest wrote, which gVisor keeps in a *pool*: its memory or its filestore.
//!
//! A file gets room in the pool as it grows, wherever there is some. So it may lie in any number of
//! pieces, in any order, and nothing in a piece says which file it is from. A page of names from
//! another build would pass every check. So we never guess, and read the sentry's own index of each file.
//!
//! ```text
//! file   | header, code  | data, symbols | names |
//! pool   | names | ..... | header, code  | ..... | data, symbols |
//! ```
//!
//! The index is a B-tree in the sentry's heap, a `FileRangeSet` in gVisor's source. The sentry is
//! stripped, so the trees are found by their shape. One counts only if it leads to a whole ELF file,
//! and the caller then compares that file with the guest's code.

use super::embedded;
use super::offer::Offer;
use super::surroundings::Surroundings;
use crate::base::addr::{Address, FileOffset, PAGE, ProcessAddr, Span};
use crate::base::limits;
use crate::base::mapping::{Backing, DELETED};
use crate::base::text::Name;
use crate::perfdata::Fields;
use crate::proc::Process;
use crate::symbols::elf::MAGIC;
use crate::symbols::elf::compare::ReadMemory;
use crate::sys::blob::{self, Blob};
use std::collections::BTreeMap;
use std::time::Instant;

/// The most pieces that one node of the tree lists.
const NODE_PIECES: usize = 5;
/// A node has four words, then three for each piece, then a pointer for each child.
const NODE_SIZE: usize = 8 * (4 + 3 * NODE_PIECES + NODE_PIECES + 1);
/// Each node below the root has at least three children, so no real tree is deeper.
const DEEPEST: usize = 16;
/// How much of the heap is read at once.
const CHUNK: u64 = 4 << 20;
/// The most binaries that are taken from one pool.
const MOST_BINARIES: usize = 1024;

/// A run of a file's pages that lie together in the pool.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Piece {
    in_file: Span<FileOffset>,
    pool_offset: u64,
}

/// A node of the tree. The pieces of `children[n]` come before `pieces[n]` in the file.
struct TreeNode {
    /// It is 0 in the root.
    parent: ProcessAddr,
    pieces: Vec<Piece>,
    /// A leaf has none.
    children: Vec<ProcessAddr>,
}

impl TreeNode {
    /// The node at the start of `bytes`, if they have the shape of one.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let mut fields = Fields(bytes);
        let count = fields.u64()?;
        if count == 0 || count > NODE_PIECES as u64 {
            return None;
        }
        let parent = ProcessAddr(fields.u64()?);
        let index_in_parent = fields.u64()?;
        let has_children = fields.u64()?;
        if index_in_parent > NODE_PIECES as u64 || has_children > 1 {
            return None;
        }

        let mut ranges = Fields(fields.take(16 * NODE_PIECES as u64)?);
        let mut pool_offsets = Fields(fields.take(8 * NODE_PIECES as u64)?);
        let mut pieces = Vec::new();
        for _ in 0..count {
            let start = ranges.u64()?;
            let end = ranges.u64()?;
            let pool_offset = pool_offsets.u64()?;
            if start >= end || !(start | end | pool_offset).is_multiple_of(PAGE) {
                return None;
            }
            pieces.push(Piece {
                in_file: Span::sized(FileOffset(start), end - start),
                pool_offset,
            });
        }

        let mut children = Vec::new();
        if has_children == 1 {
            for _ in 0..=count {
                children.push(ProcessAddr(fields.u64()?));
            }
        }
        Some(Self {
            parent,
            pieces,
            children,
        })
    }
}

/// Reads the trees in a sentry's heap.
struct TreeReader<'a> {
    read: ReadMemory<'a>,
    /// How many more nodes may be read, since a guest can fill the heap with bytes that look like trees.
    allowance: usize,
}

impl TreeReader<'_> {
    /// Appends the pieces in and below the node at `addr`, in the file's order. It gives `None` if
    /// this is not a tree after all, or if the sentry was changing it.
    fn collect(
        &mut self,
        addr: ProcessAddr,
        node: &TreeNode,
        depth: usize,
        pieces: &mut Vec<Piece>,
    ) -> Option<()> {
        for index in 0..=node.pieces.len() {
            if let Some(&child_addr) = node.children.get(index) {
                let child = self.node_at(child_addr)?;
                if child.parent != addr || depth == DEEPEST {
                    return None;
                }
                self.collect(child_addr, &child, depth + 1, pieces)?;
            }
            if let Some(&piece) = node.pieces.get(index) {
                let end_so_far = pieces.last().map_or(FileOffset(0), |last| last.in_file.end);
                if piece.in_file.start < end_so_far {
                    return None;
                }
                pieces.push(piece);
            }
        }
        Some(())
    }

    fn node_at(&mut self, addr: ProcessAddr) -> Option<TreeNode> {
        self.allowance = self.allowance.checked_sub(1)?;
        let bytes = (self.read)(Span::sized(addr, NODE_SIZE as u64)).ok()?;
        TreeNode::parse(&bytes)
    }

    /// The pieces of each file whose tree has its root in `span`.
    fn files_in(&mut self, span: Span<ProcessAddr>) -> Vec<Vec<Piece>> {
        let bytes = (self.read)(span).unwrap_or_default();
        let mut files = Vec::new();
        for (at, window) in bytes.windows(NODE_SIZE).enumerate().step_by(8) {
            let Some(node) = TreeNode::parse(window) else {
                continue;
            };
            if node.parent != ProcessAddr(0) {
                continue;
            }
            let addr = span.start.plus(at as u64);
            let mut pieces = Vec::new();
            if self.collect(addr, &node, 0, &mut pieces).is_some() {
                files.push(pieces);
            }
        }
        files
    }
}

/// The parts of the sentry's memory that may be its heap. They overlap, so that each node is whole in one.
fn heap_chunks(sentry: &Process) -> Vec<Span<ProcessAddr>> {
    let mut chunks = Vec::new();
    let mut allowance = limits::SENTRY_HEAP;
    for mapping in sentry.mappings().unwrap_or_default() {
        if !mapping.writable || mapping.backing() != Backing::Anonymous {
            continue;
        }
        let len = mapping.span.len().min(allowance);
        allowance -= len;
        for at in (0..len).step_by(CHUNK as usize) {
            let size = (CHUNK + NODE_SIZE as u64 - 8).min(len - at);
            chunks.push(Span::sized(mapping.span.start.plus(at), size));
        }
    }
    chunks
}

/// The pieces of each file that the sentry has an index of. Other data that looks like an index is among them.
fn indexed_files(sentry: &Process) -> Vec<Vec<Piece>> {
    let mut reader = TreeReader {
        read: &|span| sentry.memory(span),
        allowance: limits::SENTRY_NODES,
    };
    let started = Instant::now();
    let mut files = Vec::new();
    for chunk in heap_chunks(sentry) {
        if started.elapsed() > limits::SEARCH_TIME || files.len() > limits::SENTRY_NODES {
            break;
        }
        files.extend(reader.files_in(chunk));
    }
    files.sort_unstable();
    files.dedup();
    files
}

/// The binary that these pieces of `pool` make, if they make a whole one.
fn assemble(pieces: &[Piece], pool: &Blob, pool_name: &Name) -> Option<Offer> {
    let first = pieces.first()?;
    if first.in_file.start != FileOffset(0) || pool.read(first.pool_offset, 4).ok()? != MAGIC {
        return None;
    }
    let mut parts = Vec::new();
    let mut holes = Vec::new();
    let mut end = FileOffset(0);
    for piece in pieces {
        let part = pool.slice(piece.pool_offset, piece.in_file.len());
        if part.len() < piece.in_file.len() || piece.in_file.end.0 > limits::IN_MEMORY {
            return None;
        }
        let hole = Span::sized(end, piece.in_file.start.since(end));
        if !hole.is_empty() {
            parts.push(Blob::from_bytes(blob::buffer(hole.len()).ok()?));
            holes.push(hole);
        }
        parts.push(part);
        end = piece.in_file.end;
    }

    let pool_name = pool_name.without_suffix(DELETED).base();
    let place = match pieces.len() {
        1 => format!("offset {:#x} of {pool_name}", first.pool_offset),
        count => format!("{count} pieces of {pool_name}"),
    };
    let offer = embedded::whole_binary(Blob::join(parts), place)?;
    // A linker may skip the padding between sections. But a hole inside a section may mean that this
    // is the index of a cache, which lacks the pages that nobody has read yet.
    for section in &offer.elf.sections {
        let is_cut = holes.iter().any(|hole| hole.overlaps(section.in_file()));
        if section.has_bytes() && is_cut {
            return None;
        }
    }
    Some(offer)
}

/// The binaries among `files` that lie in this pool.
fn binaries_in(pool: &Blob, pool_name: &Name, files: &[Vec<Piece>]) -> Vec<Offer> {
    let mut by_first_page: BTreeMap<u64, Vec<Offer>> = BTreeMap::new();
    let started = Instant::now();
    let mut count = 0;
    for pieces in files {
        if count == MOST_BINARIES || started.elapsed() > limits::SEARCH_TIME {
            break;
        }
        if let Some(first) = pieces.first()
            && let Some(offer) = assemble(pieces, pool, pool_name)
        {
            let rivals = by_first_page.entry(first.pool_offset).or_default();
            rivals.push(offer);
            count += 1;
        }
    }
    // A page belongs to one file. Where two indexes start with the same page and give different
    // bytes, one of them is not an index, and we cannot tell which.
    let mut binaries = Vec::new();
    for mut rivals in by_first_page.into_values() {
        if let Some(offer) = rivals.pop()
            && rivals
                .iter()
                .all(|rival| rival.elf.blob.is_copy_of(&offer.elf.blob))
        {
            binaries.push(offer);
        }
    }
    binaries
}

fn search(around: &Surroundings) -> Vec<Offer> {
    let Some(sandbox) = &around.sandbox else {
        return Vec::new();
    };
    let files = indexed_files(&sandbox.sentry);
    let mut binaries = Vec::new();
    // An index does not say which pool it is for, so each is tried with all of them.
    for descriptor in around.descriptors() {
        if Backing::of(&descriptor.path) == Backing::Pool
            && let Ok(pool) = descriptor.open()
        {
            binaries.extend(binaries_in(&pool, &descriptor.path, &files));
        }
    }
    binaries
}

/// The binaries in the pools of the sandbox, if the process is a stub of one.
pub(super) fn offers(around: &Surroundings) -> &[Offer] {
    around.stored.get_or_init(|| search(around))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perfdata::words;

    const HEAP: u64 = 0xc0_0000_0000;
    const SECOND: u64 = HEAP + NODE_SIZE as u64;
    const THIRD: u64 = SECOND + NODE_SIZE as u64;

    /// A node with one piece, which is the page of this number.
    fn node(parent: u64, page: u64, children: &[u64]) -> Vec<u8> {
        let mut fields = [0; NODE_SIZE / 8];
        fields[..4].copy_from_slice(&[1, parent, 0, u64::from(!children.is_empty())]);
        fields[4..6].copy_from_slice(&[page * PAGE, (page + 1) * PAGE]);
        fields[14] = (100 - page) * PAGE;
        fields[19..][..children.len()].copy_from_slice(children);
        words(&fields)
    }

    /// The pages of the pool that each file in a heap of these nodes has.
    fn files_in(nodes: &[Vec<u8>]) -> Vec<Vec<u64>> {
        let heap = Blob::from_bytes(nodes.concat());
        let mut reader = TreeReader {
            read: &|span| heap.read(span.start.0.wrapping_sub(HEAP), span.len()),
            allowance: 100,
        };
        let mut files = Vec::new();
        for pieces in reader.files_in(Span::sized(ProcessAddr(HEAP), heap.len())) {
            let pages = pieces.iter().map(|piece| piece.pool_offset / PAGE);
            files.push(pages.collect());
        }
        files
    }

    #[test]
    fn a_tree_gives_its_pieces_in_the_order_of_the_file() {
        let root = node(0, 1, &[THIRD, SECOND]);
        let heap = [root, node(HEAP, 2, &[]), node(HEAP, 0, &[])];
        assert_eq!(files_in(&heap), [[100, 99, 98]]);
    }

    #[test]
    fn a_tree_that_is_inconsistent_gives_nothing() {
        let root = node(0, 1, &[THIRD, SECOND]);
        let out_of_order = [root.clone(), node(HEAP, 0, &[]), node(HEAP, 2, &[])];
        assert!(files_in(&out_of_order).is_empty());
        let child_of_another = [root, node(HEAP, 2, &[]), node(SECOND, 0, &[])];
        assert!(files_in(&child_of_another).is_empty());
        assert!(files_in(&[node(0, 1, &[HEAP, HEAP])]).is_empty());
        assert!(files_in(&[node(0, 1, &[u64::MAX, 8])]).is_empty());
    }
}
