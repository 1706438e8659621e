//! What a run of `inject` found out about a recording, which the recording then carries. docs/formats.md describes it.
//!
//! It speaks of the records as perf wrote them. With it, they get their names where there is no other evidence.

use super::frame_layout::FrameLayout;
use super::timeline::TimedMapping;
use crate::base::addr::{FileOffset, ProcessAddr, Span};
use crate::base::id::{BuildId, Container, Pid};
use crate::base::mapping::Mapping;
use crate::base::packaging::Packaging;
use crate::base::proof::Proof;
use crate::base::text::Name;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The container of each pid, from each time on.
pub(crate) type Containers = BTreeMap<Pid, Vec<(u64, Option<Container>)>>;

/// Stands for one binary within the findings of one recording.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct BinaryNumber(pub u32);

/// A function that a sample or one of its callers is in.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FoundFunction {
    pub binary: BinaryNumber,
    pub span: Span<FileOffset>,
    /// As it is shown.
    pub name: String,
    /// Where the name came from, as in a symbol file.
    pub source: u8,
    /// Only a recording of call chains needs it.
    #[serde(default, skip_serializing_if = "FrameLayout::is_empty")]
    pub frames: FrameLayout,
}

/// Tells a mapping record from the others, wherever it is in the file.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct RecordKey {
    pid: Pid,
    time: u64,
    span: Span<ProcessAddr>,
    offset: FileOffset,
    name: Name,
}

impl RecordKey {
    pub fn of(TimedMapping { record, time, .. }: &TimedMapping) -> Self {
        Self {
            pid: record.pid,
            time: *time,
            span: record.span,
            offset: record.offset,
            name: record.name.clone(),
        }
    }
}

/// The code at some addresses of a mapping.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FoundCode {
    pub span: Span<ProcessAddr>,
    pub binary: BinaryNumber,
    pub offset: FileOffset,
    pub path: Name,
    pub proof: Proof,
    /// The binary's own ID, if the process had that binary at `path`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub build_id: Option<BuildId>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FoundMapping {
    pub record: RecordKey,
    pub code: Vec<FoundCode>,
    /// Whether perf, left alone, would have taken other code's names for it.
    pub misleads: bool,
}

/// What a JIT had at some addresses of a process, from the time of a sample on.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FoundJitCode {
    pub pid: Pid,
    pub time: u64,
    pub span: Span<ProcessAddr>,
    pub owner: JitOwner,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum JitOwner {
    Function(FoundJitFunction),
    Contested,
    Nothing,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FoundJitFunction {
    pub name: String,
    pub span: Span<ProcessAddr>,
    /// Where perf's cache has its code and lines, if it has more than the name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entry: Option<(BuildId, FileOffset)>,
}

/// The program that a gVisor stub ran from some time on.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct FoundGuest {
    pub pid: Pid,
    /// When the stub's address space began.
    pub started: u64,
    pub since: u64,
    pub comm: Option<Name>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Findings {
    /// When the recording was finished, by the wall clock, unless it is a stream. A copy of a file has another time.
    pub written: Option<i64>,
    /// How far the wall clock was ahead of the recording's, in nanoseconds.
    pub wall_offset: Option<i64>,
    /// The entry in perf's cache that has all of a binary.
    pub entries: Vec<(BinaryNumber, BuildId)>,
    /// Where the binaries that lack a sampled function's name are from.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub packages: Vec<(BinaryNumber, Packaging)>,
    pub functions: Vec<FoundFunction>,
    pub mappings: Vec<FoundMapping>,
    pub jit: Vec<FoundJitCode>,
    /// The mappings that perf left out.
    pub dropped: Vec<(Pid, Mapping)>,
    /// Each systrap worker that was there from the start, and the stub whose memory it shares.
    pub leaders: Vec<(Pid, Pid)>,
    pub guests: Vec<FoundGuest>,
    pub containers: Containers,
    /// The kernel, whose functions have their addresses for offsets.
    pub kernel: Option<BinaryNumber>,
    /// The modules that came during the recording, each from its time on. One with no name is the end of another.
    pub modules: Vec<(u64, Span<ProcessAddr>, Option<Name>)>,
}

impl Findings {
    /// Adds those of a later part of the same stream.
    pub fn extend(&mut self, later: Self) {
        self.written = self.written.max(later.written);
        self.wall_offset = self.wall_offset.or(later.wall_offset);
        self.entries.extend(later.entries);
        self.packages.extend(later.packages);
        self.functions.extend(later.functions);
        self.mappings.extend(later.mappings);
        self.jit.extend(later.jit);
        self.dropped.extend(later.dropped);
        self.leaders.extend(later.leaders);
        self.guests.extend(later.guests);
        self.containers.extend(later.containers);
        self.kernel = self.kernel.or(later.kernel);
        self.modules.extend(later.modules);
    }

    /// Whether they would add nothing to a recording.
    pub fn is_empty(&self) -> bool {
        self.functions.is_empty()
            && self.mappings.is_empty()
            && self.jit.is_empty()
            && self.entries.is_empty()
            && self.dropped.is_empty()
            && self.guests.is_empty()
            && self.containers.is_empty()
    }
}
