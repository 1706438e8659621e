//! Whether a candidate is the file of a recorded mapping. Each rule is a function from facts to a result.
//!
//! A candidate is a binary that a scan saw in a process ([`Scanned`]), or a file that is found now ([`Searched`]).
//! Either is first checked for a contradiction. Then it gets the best [`Proof`] that its facts give, which may be
//! one that leaves its names marked as unproven.

#[cfg(test)]
mod tests;

use crate::base::proof::Proof;
use crate::resolve::candidate::{Fit, Provider};
use crate::resolve::coverage::Coverage;

/// How the candidate's inode and generation compare with the record's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum InodeMatch {
    Same,
    Different,
    NotRecorded,
}

/// Who read the build ID that a recording has for a mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reader {
    /// The kernel, from the mapped file itself.
    Kernel,
    /// perf, from the mapping's path, just after it saw the file there in the process's maps.
    PerfAtStart,
    /// perf, from the mapping's path, when the recording ended. Another file may have taken that path by then.
    PerfAtEnd,
}

/// How the candidate's build ID compares with the recording's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BuildIdMatch {
    Same(Reader),
    Different(Reader),
    /// The recording has none, or there is a sign that perf read it from another file.
    NotRecorded,
}

/// What has happened to the candidate since the mapping's last sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::resolve) enum History {
    Unchanged,
    /// Only its change time is later. A link, a rename or `chmod` does that, but so does `cp -p` over it.
    Touched,
    /// The same, and its modification time has been set by hand at some time, as `cp -p` does.
    Backdated,
    /// It was written so close to a brief use that the clocks cannot say whether that was before or after.
    Unclear,
    /// It was made or written later, or given a later time with `touch`.
    Written,
    /// Its times say nothing: it is a copy, it lies inside another file, or they were read too early.
    Unknown,
}

/// Why a candidate gives no names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rejection {
    /// Something shows that it is another file.
    Contradicted,
    /// It was written after the samples, and there is no build ID to show that the code is the same.
    Written,
    /// Nothing ties it to the mapping.
    NoEvidence,
}

/// Where a scan saw a binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// At the mapping's own addresses, in its process or in one that inherited it.
    Same(Coverage),
    /// In another process, which holds the same file.
    Elsewhere,
}

/// The facts about a binary that a scan saw.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scanned {
    pub place: Place,
    pub inode: InodeMatch,
    pub build_id: BuildIdMatch,
    pub has_same_path: bool,
    pub history: History,
    /// Whether the scanned process must have had it mapped when the record was made. That is so for its program
    /// and the libraries that came with it, which stay until the next exec.
    pub was_held: bool,
    /// Whether the scanned process is a gVisor stub. Its sentry keeps the files of its guests open.
    pub is_in_sandbox: bool,
}

/// The facts about a file that is found now.
#[derive(Clone, Copy, Debug)]
pub(super) struct Searched {
    pub origin: Provider,
    /// A file with another inode may still be a copy of the mapped one.
    pub is_mapped_inode: bool,
    pub build_id: BuildIdMatch,
    pub history: History,
    pub fit: Fit,
    /// Whether the user gave it for this mapping in particular.
    pub is_vouched_for: bool,
}

/// A chain of evidence counts as its weakest link, so the strongest proof leaves that of the scan itself as it is.
const NO_DOUBT: Proof = Proof::Handle;

/// The proof that a scan's binary is the mapped one.
pub(super) fn weigh_scanned(scanned: &Scanned) -> Result<Proof, Rejection> {
    if is_another_file(scanned) {
        return Err(Rejection::Contradicted);
    }
    if was_seen_while_mapped(scanned) || is_unchanged_since_mapped(scanned) {
        return Ok(NO_DOUBT);
    }
    if scanned.inode != InodeMatch::Same && !scanned.has_same_path {
        return Err(Rejection::NoEvidence);
    }
    match (scanned.build_id, scanned.place) {
        // The scan is not certain, so even perf's word counts against it.
        (BuildIdMatch::Different(_), _) => Err(Rejection::Contradicted),
        // The same bytes were there before the recording and after it.
        (_, Place::Same(Coverage::BothSides)) => Ok(Proof::Content),
        (BuildIdMatch::Same(Reader::PerfAtEnd), _) if is_inode_from_before(scanned) => {
            Ok(Proof::PerfBuildId)
        }
        (BuildIdMatch::Same(reader), _) => Ok(by_build_id(reader, scanned.history)),
        // From here on there is no build ID. A later write rules the file out, and otherwise it is only likely.
        _ if scanned.history == History::Written => Err(Rejection::Written),
        (_, Place::Same(Coverage::OneSide)) => Ok(Proof::EarlierScan),
        _ if scanned.is_in_sandbox => Ok(Proof::EarlierScan),
        _ => Err(Rejection::NoEvidence),
    }
}

/// Whether the kernel's own record rules the binary out. A build ID that perf read cannot do that against a scan,
/// since perf may have met another file at the path.
fn is_another_file(scanned: &Scanned) -> bool {
    scanned.inode == InodeMatch::Different
        || scanned.build_id == BuildIdMatch::Different(Reader::Kernel)
}

/// Whether the scan saw this very mapping, or a mapping of the same inode that stood at the same time.
fn was_seen_while_mapped(scanned: &Scanned) -> bool {
    match scanned.place {
        Place::Same(coverage) => scanned.was_held || coverage == Coverage::During,
        Place::Elsewhere => scanned.was_held && scanned.inode == InodeMatch::Same,
    }
}

/// Whether the scan saw the mapped file later, and nothing had changed that file in between.
fn is_unchanged_since_mapped(scanned: &Scanned) -> bool {
    let has_its_path_and_place = scanned.has_same_path
        && scanned.place != Place::Elsewhere
        && !matches!(scanned.build_id, BuildIdMatch::Different(_));
    let is_mapped_file = scanned.inode == InodeMatch::Same || has_its_path_and_place;
    is_mapped_file && scanned.history == History::Unchanged
}

/// Whether the scan saw the mapped inode in its place before the samples. If perf read the same build ID afterwards,
/// the two cover the samples between them.
fn is_inode_from_before(scanned: &Scanned) -> bool {
    scanned.inode == InodeMatch::Same
        && scanned.place == Place::Same(Coverage::OneSide)
        && scanned.history == History::Unknown
}

/// The proof that a file which is found now is the mapped one.
pub(super) fn weigh_searched(file: &Searched) -> Result<Proof, Rejection> {
    // The inode is the kernel's word, so it counts for more than a build ID that perf read.
    if file.is_mapped_inode && file.history == History::Unchanged {
        return Ok(Proof::Inode);
    }
    match file.build_id {
        BuildIdMatch::Different(_) => Err(Rejection::Contradicted),
        BuildIdMatch::Same(Reader::Kernel) => Ok(by_build_id(Reader::Kernel, file.history)),
        _ if file.fit == Fit::No => Err(Rejection::Contradicted),
        // The user's word and perf's are two witnesses that agree.
        BuildIdMatch::Same(_) if file.origin.is_from_user() => Ok(Proof::PerfBuildId),
        // perf touches each file that it links into its cache. The inode shows that it read the mapped one.
        BuildIdMatch::Same(_) if is_inode_with_old_content(file) => Ok(Proof::PerfBuildId),
        BuildIdMatch::Same(reader) => Ok(by_build_id(reader, file.history)),
        BuildIdMatch::NotRecorded => without_build_id(file),
    }
}

/// What a matching build ID proves. A build that only renames functions keeps its ID, so the ID proves nothing for a
/// file that was written after the samples.
fn by_build_id(reader: Reader, history: History) -> Proof {
    match reader {
        _ if matches!(history, History::Unclear | History::Written) => Proof::Likely,
        Reader::Kernel => Proof::BuildId,
        Reader::PerfAtStart => Proof::PerfBuildId,
        Reader::PerfAtEnd => Proof::Likely,
    }
}

/// Whether it is the mapped inode, and its modification time is from before the samples.
fn is_inode_with_old_content(file: &Searched) -> bool {
    file.is_mapped_inode && matches!(file.history, History::Touched | History::Backdated)
}

fn without_build_id(file: &Searched) -> Result<Proof, Rejection> {
    if file.is_mapped_inode && matches!(file.history, History::Touched | History::Unclear) {
        Ok(Proof::Likely)
    } else if file.fit != Fit::Exact {
        Err(Rejection::Contradicted)
    } else if file.is_vouched_for {
        Ok(Proof::Unverified)
    } else if file.is_mapped_inode {
        Err(Rejection::Written)
    } else {
        Err(Rejection::NoEvidence)
    }
}
