//! Files that may be the mapped one, and choosing among them.

use crate::addr::{FileOffset, PAGE, ProcessAddr, Span};
use crate::elf::Elf;
use crate::id::{BuildId, FileState, Inode};
use crate::proof::Proof;
use crate::reason::{Attempt, Miss, Reason};
use crate::text::Name;

/// What messages call the place that perf keeps binaries in.
pub(crate) const CACHE: &str = "perf's cache";

/// A mapping whose file is looked for.
pub(crate) struct Wanted {
    pub span: Span<ProcessAddr>,
    pub offset: FileOffset,
    /// Without ` (deleted)`.
    pub path: Name,
    pub inode: Option<Inode>,
    /// Whether it is the first file of its address space, as a program is.
    pub is_first: bool,
}

/// Where a candidate is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The kernel's link to the mapped file.
    Handle,
    /// The process's root, program or descriptors, or a relative's.
    Target,
    /// The same path on the host.
    Host,
    /// perf's cache.
    Cache,
    /// A folder that the user gave to search.
    Folder,
    /// A file that the user gave.
    Named,
    /// A file that the user gave under the mapped file's name.
    Vouched,
}

/// Why a candidate is of no use.
pub(crate) type Flaw = (Reason, String);

#[derive(Clone)]
pub(crate) struct Candidate {
    pub place: String,
    pub origin: Origin,
    pub state: Option<FileState>,
    pub elf: Result<Elf, Flaw>,
}

pub(crate) type Candidates<'a> = &'a mut dyn Iterator<Item = Candidate>;

pub(crate) struct Found {
    pub elf: Elf,
    pub place: String,
    pub origin: Origin,
    pub proof: Proof,
    /// Its state, if it is the mapped inode and no copy.
    pub state: Option<FileState>,
}

pub(super) fn mismatch(elf: &Elf) -> Flaw {
    (Reason::Mismatch, format!("another file, with {}", elf.identity()))
}

impl Wanted {
    fn in_file(&self) -> Span<FileOffset> {
        Span::sized(self.offset, self.span.len())
    }

    /// The pages that `elf` would have mapped here for one of its code segments, for each page size.
    fn segments(&self, elf: &Elf) -> Vec<Span<FileOffset>> {
        let placed = elf.code().filter(|code| !elf.fixed || code.addr_of(self.offset).0 == self.span.start.0);
        let pages = placed.flat_map(|code| {
            let Span { start, end } = code.in_file();
            [PAGE, 4 * PAGE, 16 * PAGE].map(|size| Span {
                start: FileOffset(start.0 / size * size),
                end: FileOffset(end.0.checked_next_multiple_of(size).unwrap_or(0)),
            })
        });
        pages.collect()
    }

    /// Whether it could be a part of `elf`'s code.
    pub(super) fn lies_in(&self, elf: &Elf) -> bool {
        self.segments(elf).iter().any(|pages| pages.covers(self.in_file()))
    }

    /// What is left when there is no evidence: the user's word, for a file whose segments fit.
    pub(super) fn by_fit(&self, elf: &Elf, origin: Origin) -> Result<Proof, Flaw> {
        if !self.segments(elf).contains(&self.in_file()) {
            Err(mismatch(elf))
        } else if origin == Origin::Vouched || (origin == Origin::Named && self.is_first && elf.is_program()) {
            Ok(Proof::Unverified)
        } else {
            Err((Reason::Unproven, "its segments fit, but nothing shows that it is the same file".into()))
        }
    }

    /// The first candidate with a proof that is `enough`, or else the one with the best.
    /// `check` learns whether a candidate is the mapped inode.
    pub(super) fn choose(
        &self,
        candidates: Candidates<'_>,
        enough: Proof,
        build_id: &dyn Fn() -> Option<BuildId>,
        is_inode: impl Fn(&Candidate) -> bool,
        check: impl Fn(&Candidate, &Elf, bool) -> Result<Proof, Flaw>,
    ) -> Result<Found, Miss> {
        let (mut miss, mut best) = (Miss::from(Reason::NotFound), None::<Found>);
        for candidate in candidates {
            let is_inode = is_inode(&candidate);
            let checked = match &candidate.elf {
                Ok(elf) if is_inode && !elf.loads().any(|segment| segment.in_file().overlaps(self.in_file())) => {
                    Err((Reason::NotElf, "the mapped part is outside its segments".into()))
                }
                Ok(elf) => check(&candidate, elf, is_inode).map(|proof| (elf.clone(), proof)),
                // That says nothing about the mapped file.
                Err((Reason::NotElf | Reason::TooLarge, why)) if !is_inode => Err((Reason::Mismatch, why.clone())),
                Err(flaw) => Err(flaw.clone()),
            };
            let Candidate { place, origin, state, .. } = candidate;
            match checked {
                Ok((elf, proof)) => {
                    let found = Found { elf, place, origin, proof, state: state.filter(|_| is_inode) };
                    if proof <= enough {
                        return Ok(found);
                    }
                    best = best.filter(|best| best.proof <= proof).or(Some(found));
                }
                Err((reason, result)) => miss.add(reason, Attempt { place, result }),
            }
        }
        best.ok_or_else(|| {
            let identity = build_id().map(|id| format!("build ID {id}")).or(self.inode.map(|inode| inode.to_string()));
            miss.tried
                .insert(0, Attempt { place: Miss::MAPPED.into(), result: identity.unwrap_or("no identity".into()) });
            miss
        })
    }
}
