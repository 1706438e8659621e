//! Where and when a recording was made, as far as it says.
//!
//! perf.data has no boot ID. What it does have can rule a boot out, but never proves one; the proof
//! for each process is its anchor (see `witness`).

use crate::addr::ProcessAddr;
use crate::id::BuildId;
use crate::perfdata::features::KERNEL;
use crate::perfdata::record::FileId;
use crate::process::boot::{self, Boot};
use crate::process::procfs::Proc;
use crate::process::recording::Session;
use crate::process::timeline::{Mapped, Timeline};
use crate::store::snapshot::Sighting;
use crate::sys::clock::{self, SECOND};
use crate::text::Name;

/// The kernel's mapping record.
pub(super) struct RecordedKernel {
    /// The symbol that `base` is the address of: `_text`, or `_stext` in old recordings.
    pub symbol: Name,
    /// Zero if the recorder was not allowed to know.
    pub base: ProcessAddr,
    pub size: u64,
}

pub(super) struct Provenance {
    pub current: Boot,
    pub kernel: Option<RecordedKernel>,
    pub kernel_build_id: Option<BuildId>,
    /// Whether the recording may be of the running kernel's boot, on this host.
    pub is_local: bool,
    os_release: Option<String>,
    written: i64,
    /// The recording's clock, unless it is perf's default.
    clock: Option<i32>,
}

impl Provenance {
    pub fn of(session: &Session, proc: &Proc) -> Self {
        let (facts, timeline) = (&session.facts, &session.timeline);
        let maps = timeline.image(Timeline::KERNEL).maps.iter().map(|&id| timeline.map(id));
        let record =
            { maps }.find_map(|Mapped { record, .. }| Some((record, record.name.strip_prefix(KERNEL.as_bytes())?)));
        let in_record =
            record.and_then(|(record, _)| if let FileId::Build(id) = record.file { Some(id) } else { None });
        let mut provenance = Self {
            current: Boot::current(proc),
            kernel: record.map(|(record, symbol)| RecordedKernel {
                symbol: Name::new(symbol),
                base: ProcessAddr(record.offset.0),
                size: record.span.len(),
            }),
            kernel_build_id: in_record.or(facts.kernel_build_id),
            is_local: false,
            os_release: facts.os_release.clone(),
            written: session.written,
            clock: facts.events.list.first().and_then(|event| event.clock),
        };
        let same_host = facts.hostname.as_ref().is_none_or(|name| *name == boot::hostname());
        // An hour allows for any drift between perf's clock and ours.
        let uptime = (clock::wall() - provenance.current.booted + 3600 * SECOND) as u64;
        let too_late = provenance.clock.is_none()
            && session.window.is_some_and(|(_, last)| last > uptime && last as i64 > provenance.now() + 3600 * SECOND);
        provenance.is_local = same_host && !too_late && provenance.may_be(&provenance.current);
        provenance
    }

    pub fn is_same_kernel(&self, boot: &Boot) -> bool {
        self.os_release.as_ref().is_none_or(|release| *release == boot.os_release)
            && self.kernel_build_id.zip(boot.kernel_build_id).is_none_or(|(ours, theirs)| ours.matches(theirs))
    }

    pub fn may_be(&self, boot: &Boot) -> bool {
        let text = self
            .kernel
            .as_ref()
            .filter(|kernel| *kernel.symbol == *b"_text" && kernel.base.0 != 0)
            .map(|kernel| kernel.base);
        self.is_same_kernel(boot)
            && text.zip(boot.kernel_text).is_none_or(|(ours, theirs)| ours == theirs)
            && self.written >= boot.booted - 2 * SECOND
    }

    /// How far the recording's clock is ahead of the snapshots' one.
    fn offset(&self, measured_then: Option<i64>) -> i64 {
        match self.clock {
            Some(id) => clock::read(id).map_or(0, |theirs| theirs - clock::now()),
            None => measured_then.or_else(clock::perf_offset).unwrap_or(0),
        }
    }

    fn now(&self) -> i64 {
        clock::now() + self.offset(None)
    }

    /// When a sighting was, by the recording's clock.
    pub fn time_of(&self, sighting: &Sighting) -> u64 {
        sighting.time.saturating_add(self.offset(sighting.perf_offset)).max(1) as u64
    }

    /// A wall time that is not before the recording's `time`, and close to it.
    pub fn wall_time(&self, time: u64) -> i64 {
        let age = self.now().saturating_sub(time as i64).max(0);
        // The clocks drift, and without a measured offset they may be a little apart as well.
        let doubt = age / 5000 + if clock::perf_offset().is_some() { SECOND / 500 } else { SECOND };
        clock::wall().saturating_sub(age).saturating_add(doubt)
    }
}
