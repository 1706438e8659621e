//! Where a recording was made, as far as it says.
//!
//! perf.data has no boot ID. What it does have can rule a boot out, but never proves one. The proof for each process
//! is the address of its vDSO.

use super::Resolver;
use crate::base::addr::ProcessAddr;
use crate::base::id::{Boot, BuildId};
use crate::base::text::Name;
use crate::perfdata::features::KERNEL;
use crate::perfdata::record::FileId;
use crate::perfdata::recording::Session;
use crate::perfdata::recording::timeline::Timeline;
use crate::sys::clock::SECOND;

/// The kernel's mapping record.
pub(crate) struct RecordedKernel {
    /// The symbol that `base` is the address of: `_text`, or `_stext` in old recordings and on arm64.
    pub symbol: Name,
    /// Zero if the recorder was not allowed to know.
    pub base: ProcessAddr,
    pub size: u64,
}

pub(crate) struct Provenance {
    pub kernel: Option<RecordedKernel>,
    pub kernel_build_id: Option<BuildId>,
    os_release: Option<String>,
    written: i64,
}

impl Provenance {
    pub fn of(session: &Session) -> Self {
        let timeline = &session.timeline;
        let mut provenance = Self {
            kernel: None,
            kernel_build_id: session.facts.kernel_build_id,
            os_release: session.facts.os_release.clone(),
            written: session.written,
        };
        for &id in &timeline.space(Timeline::KERNEL).maps {
            let record = &timeline.map(id).record;
            let Some(symbol) = record.name.strip_prefix(KERNEL.as_bytes()) else {
                continue;
            };
            provenance.kernel = Some(RecordedKernel {
                symbol: Name::new(symbol),
                base: ProcessAddr(record.offset.0),
                size: record.span.len(),
            });
            if let FileId::Build(id) = record.file {
                provenance.kernel_build_id = Some(id);
            }
            break;
        }
        provenance
    }

    pub fn is_same_kernel(&self, boot: &Boot) -> bool {
        if let Some(release) = &self.os_release
            && *release != boot.os_release
        {
            return false;
        }
        match (self.kernel_build_id, boot.kernel_build_id) {
            (Some(recorded), Some(running)) => recorded.matches(running),
            _ => true,
        }
    }

    /// Whether nothing rules out that the recording is from `boot`.
    pub fn may_be(&self, boot: &Boot) -> bool {
        self.is_same_kernel(boot)
            && !self.has_kernel_elsewhere(boot)
            && self.written >= boot.booted - 2 * SECOND
    }

    /// KASLR moves the kernel at each boot.
    fn has_kernel_elsewhere(&self, boot: &Boot) -> bool {
        let Some(kernel) = &self.kernel else {
            return false;
        };
        kernel.base.0 != 0
            && boot
                .kernel_bases()
                .any(|(symbol, base)| *kernel.symbol == *symbol.as_bytes() && kernel.base != base)
    }
}

impl Resolver<'_> {
    pub fn provenance(&self) -> &Provenance {
        let provenance = &self.known.provenance;
        provenance.get_or_init(|| Provenance::of(&self.session))
    }

    /// Whether nothing rules out the running boot.
    pub fn may_be_local(&self) -> bool {
        self.provenance().may_be(&self.evidence.machine().boot) && !self.is_from_a_longer_boot()
    }

    /// perf's default clock counts from about the boot, so its times cannot be far beyond this boot's uptime.
    fn is_from_a_longer_boot(&self) -> bool {
        const ANY_DRIFT: i64 = 3600 * SECOND;
        let (None, Some((_, last))) = (self.clock(), self.session.window) else {
            return false;
        };
        let is_beyond = |uptime: i64| last > uptime.saturating_add(ANY_DRIFT).max(0) as u64;
        let booted = self.evidence.machine().boot.booted;
        // Measuring perf's clock takes a moment, so it is asked last.
        is_beyond(self.session.written.saturating_sub(booted))
            && is_beyond(self.clocks().now + self.clocks().offset.unwrap_or(0))
    }

    /// Whether the recording's inodes and paths are this machine's.
    pub fn is_local(&self) -> bool {
        *self.known.is_local.get_or_init(|| {
            self.may_be_local() && (self.has_our_hostname() || self.has_a_process_of_this_boot())
        })
    }

    fn has_our_hostname(&self) -> bool {
        match &self.session.facts.hostname {
            Some(name) => *name == self.evidence.machine().hostname,
            None => true,
        }
    }

    /// A sidecar has a host name of its own, so there it takes a process that both the recording and we have seen.
    fn has_a_process_of_this_boot(&self) -> bool {
        let mut snapshots = self
            .timeline()
            .space_ids()
            .flat_map(|space| self.own_snapshots(space));
        snapshots.any(|snapshot| self.is_of_this_boot(&snapshot))
    }
}
