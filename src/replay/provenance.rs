//! Where a recording was made, as far as it says.
//!
//! perf.data has no boot ID. What it does have can rule a boot out, but never proves one; the proof
//! for each process is its anchor (see `witness`).

use crate::addr::ProcessAddr;
use crate::id::{Boot, BuildId};
use crate::perfdata::features::KERNEL;
use crate::perfdata::record::FileId;
use crate::recording::Session;
use crate::recording::timeline::{Mapped, Timeline};
use crate::sys::clock::SECOND;
use crate::text::Name;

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
        let (facts, timeline) = (&session.facts, &session.timeline);
        let mut maps = timeline.image(Timeline::KERNEL).maps.iter().map(|&id| timeline.map(id));
        let record =
            maps.find_map(|Mapped { record, .. }| Some((record, record.name.strip_prefix(KERNEL.as_bytes())?)));
        let in_record =
            record.and_then(|(record, _)| if let FileId::Build(id) = record.file { Some(id) } else { None });
        Self {
            kernel: record.map(|(record, symbol)| RecordedKernel {
                symbol: Name::new(symbol),
                base: ProcessAddr(record.offset.0),
                size: record.span.len(),
            }),
            kernel_build_id: in_record.or(facts.kernel_build_id),
            os_release: facts.os_release.clone(),
            written: session.written,
        }
    }

    pub fn is_same_kernel(&self, boot: &Boot) -> bool {
        self.os_release.as_ref().is_none_or(|release| *release == boot.os_release)
            && self.kernel_build_id.zip(boot.kernel_build_id).is_none_or(|(ours, theirs)| ours.matches(theirs))
    }

    pub fn may_be(&self, boot: &Boot) -> bool {
        let is_elsewhere = |(symbol, addr): (&str, ProcessAddr)| {
            self.kernel
                .as_ref()
                .is_some_and(|own| *own.symbol == *symbol.as_bytes() && ![0, addr.0].contains(&own.base.0))
        };
        self.is_same_kernel(boot) && !boot.kernel_bases().any(is_elsewhere) && self.written >= boot.booted - 2 * SECOND
    }
}
