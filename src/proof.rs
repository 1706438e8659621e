//! The one table that ranks the evidence.

use serde::{Deserialize, Serialize};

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
    #[serde(rename = "build-id", skip_deserializing)]
    PerfBuildId,
    /// It lies where the same binary's other pages are.
    Position,
    /// It is the inode that a look saw at another time. Wrong if it was rewritten and left no trace of that.
    #[serde(rename = "inode", skip_deserializing)]
    EarlierLook,
    /// The user named it, its segments fit, and nothing more could be checked.
    Unverified,
}

/// Whose word a proof rests on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Voucher {
    Kernel,
    Look,
    Perf,
    User,
}

impl Proof {
    fn row(self) -> (&'static str, Voucher) {
        match self {
            Self::Handle => ("open handle", Voucher::Kernel),
            Self::Inode => ("inode", Voucher::Kernel),
            Self::Content => ("content", Voucher::Look),
            Self::BuildId => ("build ID", Voucher::Kernel),
            Self::PerfBuildId => ("build ID (perf's)", Voucher::Perf),
            Self::Position => ("position", Voucher::Look),
            Self::EarlierLook => ("inode (seen earlier)", Voucher::Look),
            Self::Unverified => ("nothing", Voucher::User),
        }
    }

    pub fn name(self) -> &'static str {
        self.row().0
    }

    pub fn voucher(self) -> Voucher {
        self.row().1
    }

    /// Whether it assumes nothing, so that no other evidence can be better.
    pub fn is_certain(self) -> bool {
        self <= Self::Content
    }
}
