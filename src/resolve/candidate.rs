//! Files that may be the mapped one, and choosing among them.

use crate::base::addr::{FileOffset, PAGE, ProcessAddr, Span};
use crate::base::id::{BuildId, FileState, Inode};
use crate::base::proof::Proof;
use crate::base::reason::{Attempt, Miss, Reason};
use crate::base::text::Name;
use crate::symbols::elf::Elf;
use object::elf;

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
    /// The processors that its code ran on, if a recording says.
    pub family: Option<Family>,
}

/// A family of processors. A kernel may run the 32-bit and 64-bit programs of its own family, and no others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    X86,
    Arm,
    Other,
}

impl Family {
    /// From a recording's architecture, which is what `uname -m` prints.
    pub(super) fn of_arch(arch: &str) -> Option<Self> {
        match arch {
            "x86_64" | "i386" | "i686" => Some(Self::X86),
            "aarch64" | "armv7l" | "armv8l" => Some(Self::Arm),
            _ => None,
        }
    }

    fn of_file(file: &Elf) -> Self {
        match file.machine {
            elf::EM_X86_64 | elf::EM_386 => Self::X86,
            elf::EM_AARCH64 | elf::EM_ARM => Self::Arm,
            _ => Self::Other,
        }
    }
}

/// Where a candidate is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Provider {
    /// The kernel's link to the mapped file.
    Handle,
    /// The process's root, program or descriptors, or a relative's.
    Target,
    /// The same path on the host.
    Host,
    /// perf's cache.
    Cache,
    /// A directory that the user gave to search.
    Directory,
    /// A file that the user gave.
    Named,
    /// A file that the user gave under the mapped file's name.
    Vouched,
}

impl Provider {
    pub(super) fn is_from_user(self) -> bool {
        matches!(self, Self::Directory | Self::Named | Self::Vouched)
    }
}

/// How a mapping's size and offset fit a file's code segments. Each is better than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fit {
    No,
    /// It is a part of one, as after `mprotect`, or a second mapping of one.
    Part,
    Exact,
}

/// Why a candidate is of no use.
pub(crate) type Flaw = (Reason, String);

#[derive(Clone)]
pub(crate) struct Candidate {
    pub place: String,
    pub origin: Provider,
    pub state: Option<FileState>,
    pub elf: Result<Elf, Flaw>,
}

impl Candidate {
    pub(super) fn has_build_id(&self, id: BuildId) -> bool {
        self.elf.as_ref().is_ok_and(|elf| elf.has_build_id(id))
    }
}

pub(crate) type Candidates<'a> = &'a mut dyn Iterator<Item = Candidate>;

pub(crate) struct Found {
    pub elf: Elf,
    pub place: String,
    pub origin: Provider,
    pub proof: Proof,
    /// Its state, if it is the mapped inode and no copy.
    pub state: Option<FileState>,
}

pub(super) fn mismatch(elf: &Elf) -> Flaw {
    let why = format!("another file, with {}", elf.identity());
    (Reason::Mismatch, why)
}

pub(super) fn unproven() -> Flaw {
    let why = "its segments fit, but nothing shows that it is the same file";
    (Reason::Unproven, why.into())
}

impl Wanted {
    fn in_file(&self) -> Span<FileOffset> {
        Span::sized(self.offset, self.span.len())
    }

    /// The page size of the machine that made a recording is not known, so each usual one is tried.
    pub fn fit(&self, elf: &Elf) -> Fit {
        if self.family.is_some_and(|own| own != Family::of_file(elf)) {
            return Fit::No;
        }
        let mut best = Fit::No;
        for code in elf.code() {
            // The loader puts such a program at its own address. But a process may map a part of its text again
            // anywhere, as V8 does with its builtins.
            let is_moved =
                elf.has_fixed_address && code.addr_of(self.offset).0 != self.span.start.0;
            if is_moved && self.is_first {
                continue;
            }
            for page in [PAGE, 4 * PAGE, 16 * PAGE] {
                let pages = whole_pages(code.in_file(), page);
                if pages == self.in_file() && !is_moved {
                    return Fit::Exact;
                }
                if pages.covers(self.in_file()) {
                    best = Fit::Part;
                }
            }
        }
        best
    }

    /// Whether the user gave a file for this mapping in particular: under its name, or as the program.
    pub(super) fn is_vouched_for(&self, elf: &Elf, origin: Provider) -> bool {
        match origin {
            Provider::Vouched => true,
            Provider::Named => self.is_first && elf.is_program(),
            _ => false,
        }
    }

    fn is_loaded_from(&self, elf: &Elf) -> bool {
        elf.loads()
            .any(|segment| segment.in_file().overlaps(self.in_file()))
    }
}

fn whole_pages(span: Span<FileOffset>, page: u64) -> Span<FileOffset> {
    Span {
        start: FileOffset(span.start.0 / page * page),
        end: FileOffset(span.end.0.checked_next_multiple_of(page).unwrap_or(0)),
    }
}

/// How candidates are checked. A live process and a recording have different evidence to offer.
pub(super) trait Check {
    /// The mapped file's build ID, if that is known.
    fn build_id(&self) -> Option<BuildId>;
    fn is_mapped_inode(&self, candidate: &Candidate) -> bool;
    /// The weakest proof that ends the search.
    fn enough(&self, wanted: &Wanted) -> Proof;
    fn prove(&self, wanted: &Wanted, candidate: &Candidate, elf: &Elf) -> Result<Proof, Flaw>;
}

/// The first candidate whose proof is enough, or else the one with the best.
pub(super) fn choose(
    check: &impl Check,
    wanted: &Wanted,
    candidates: Candidates<'_>,
) -> Result<Found, Miss> {
    let mut miss = Miss::from(Reason::NotFound);
    let mut best: Option<Found> = None;
    for candidate in candidates {
        let found = match examine(check, wanted, &candidate) {
            Ok(found) => found,
            Err((reason, result)) => {
                let place = candidate.place;
                miss.add(reason, Attempt { place, result });
                continue;
            }
        };
        if found.proof <= check.enough(wanted) {
            return Ok(found);
        }
        if best.as_ref().is_none_or(|best| found.proof < best.proof) {
            best = Some(found);
        }
    }
    if let Some(found) = best {
        return Ok(found);
    }
    let identity = match (check.build_id(), wanted.inode) {
        (Some(id), _) => format!("build ID {id}"),
        (None, Some(inode)) => inode.to_string(),
        (None, None) => "no identity".into(),
    };
    let mapped = Attempt {
        place: Miss::MAPPED.into(),
        result: identity,
    };
    miss.tried.insert(0, mapped);
    Err(miss)
}

fn examine(check: &impl Check, wanted: &Wanted, candidate: &Candidate) -> Result<Found, Flaw> {
    let is_mapped_inode = check.is_mapped_inode(candidate);
    let elf = match &candidate.elf {
        Ok(elf) => elf,
        // That another file is damaged says nothing about the mapped one.
        Err((Reason::NotElf | Reason::TooLarge, why)) if !is_mapped_inode => {
            return Err((Reason::Mismatch, why.clone()));
        }
        Err(flaw) => return Err(flaw.clone()),
    };
    if is_mapped_inode && !wanted.is_loaded_from(elf) {
        let why = "the mapped part is outside its segments";
        return Err((Reason::NotElf, why.into()));
    }
    Ok(Found {
        proof: check.prove(wanted, candidate, elf)?,
        elf: elf.clone(),
        place: candidate.place.clone(),
        origin: candidate.origin,
        state: if is_mapped_inode {
            candidate.state
        } else {
            None
        },
    })
}
