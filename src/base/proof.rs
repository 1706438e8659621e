//! The one table that ranks the evidence, and the mark for a name whose evidence leaves a gap.
//!
//! A name is proven, unproven or unknown. It is unproven if there is one candidate and nothing contradicts it,
//! but the evidence does not cover the time of the sample.

use serde::{Deserialize, Serialize};
use std::borrow::Cow;

/// What follows an unproven name. It is part of the name, since folded stacks drop the library, and it has square
/// brackets, since flame graph scripts cut a name at a parenthesis.
const MARK: &str = " [unproven]";

/// How to get proof, for a summary that has given the share of marked names.
pub(crate) const HOW_TO_PROVE: &str = "for proof, record again with `perfmap-gen perf record`, or run `perfmap-gen watch` beside perf and then inject; a JIT that reuses addresses may need a jitdump";

pub(crate) fn is_marked(name: &str) -> bool {
    name.ends_with(MARK)
}

pub(crate) fn without_mark(name: &str) -> &str {
    name.strip_suffix(MARK).unwrap_or(name)
}

pub(crate) fn with_mark(name: &str) -> String {
    format!("{}{MARK}", without_mark(name))
}

/// What shows that a file is the mapped one, the strongest first. A chain of evidence counts as its weakest link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Proof {
    /// The kernel handed us the mapped file itself.
    Handle,
    /// It is the mapped inode, and nothing has written to it since.
    Inode,
    /// Its bytes are the bytes in memory.
    Content,
    /// It has the mapped file's build ID. Wrong if two builds share one.
    BuildId,
    /// It has the build ID that perf read from the path. Wrong too if perf met another file there.
    PerfBuildId,
    /// It lies where the same binary's other pages are.
    Position,
    /// Nothing contradicts it, and it fits better than any other. This and the following leave a name unproven.
    Likely,
    /// It is the inode that a scan saw at another time, and it may have been rewritten in between.
    EarlierScan,
    /// The user named it, its segments fit, and nothing more could be checked.
    Unverified,
}

/// Whose word a proof rests on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Voucher {
    Kernel,
    #[serde(rename = "look")]
    Scan,
    Perf,
    User,
}

impl Proof {
    /// What messages call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Handle => "open handle",
            Self::Inode => "inode",
            Self::Content => "content",
            Self::BuildId => "build ID",
            Self::PerfBuildId => "build ID (perf's)",
            Self::Position => "position",
            Self::Likely => "no proof",
            Self::EarlierScan => "inode (seen earlier)",
            Self::Unverified => "nothing",
        }
    }

    pub fn voucher(self) -> Voucher {
        match self {
            Self::Handle | Self::Inode | Self::BuildId => Voucher::Kernel,
            Self::Content | Self::Position | Self::Likely | Self::EarlierScan => Voucher::Scan,
            Self::PerfBuildId => Voucher::Perf,
            Self::Unverified => Voucher::User,
        }
    }

    /// A JIT's functions are proven one by one, so each has its mark in its name.
    pub fn of_jit_name(name: &str) -> Self {
        if is_marked(name) {
            Self::Likely
        } else {
            Self::Position
        }
    }

    /// Whether the names that rest on it are shown without a mark.
    pub fn proves_names(self) -> bool {
        self < Self::Likely
    }

    /// A function's name as it is shown with this evidence.
    pub fn qualify(self, name: Cow<'_, str>) -> Cow<'_, str> {
        if self.proves_names() {
            name
        } else {
            with_mark(&name).into()
        }
    }

    /// Whether it assumes nothing, so that no other evidence can be better.
    pub fn is_certain(self) -> bool {
        self <= Self::Content
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_with_a_gap_in_its_evidence_is_marked_and_only_once() {
        assert_eq!(Proof::BuildId.qualify("f".into()), "f");
        for proof in [Proof::Likely, Proof::EarlierScan, Proof::Unverified] {
            let marked = proof.qualify("f".into());
            assert_eq!(marked, "f [unproven]");
            assert_eq!(proof.qualify(marked), "f [unproven]");
        }
    }
}
