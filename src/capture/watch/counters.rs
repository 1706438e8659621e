//! What `watch` counts.

use crate::base::error::Result;
use crate::base::log;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// [`Counters::text`] describes each of them.
#[derive(Default)]
pub(crate) struct Counters {
    pub processes: AtomicU64,
    pub snapshots: AtomicU64,
    pub maps: AtomicU64,
    pub missing: AtomicU64,
    pub missed: AtomicU64,
    pub unsaved: AtomicU64,
    pub skipped: AtomicU64,
    pub lost_events: AtomicU64,
    pub injected: AtomicU64,
    pub errors: AtomicU64,
    pub store_bytes: AtomicU64,
}

impl Counters {
    pub fn add(counter: &AtomicU64, count: u64) {
        counter.fetch_add(count, Relaxed);
    }

    pub fn set(gauge: &AtomicU64, value: u64) {
        gauge.store(value, Relaxed);
    }

    /// Counts a write that failed, and warns of it. Says whether the write succeeded.
    pub(super) fn report(&self, written: Result<()>) -> bool {
        if let Err(error) = &written {
            Self::add(&self.errors, 1);
            log::warn_error(error);
        }
        written.is_ok()
    }

    /// All the counters in Prometheus's text format.
    pub(super) fn text(&self) -> String {
        let all = [
            ("processes", &self.processes, "Processes being watched."),
            ("store_bytes", &self.store_bytes, "Size of the store."),
            (
                "unsaved_processes",
                &self.unsaved,
                "Processes whose snapshot waits to be written again.",
            ),
            ("snapshots_total", &self.snapshots, "Snapshots written."),
            ("maps_total", &self.maps, "Map files written."),
            (
                "missing_total",
                &self.missing,
                "Mappings whose binary was not found.",
            ),
            (
                "missed_total",
                &self.missed,
                "Processes that ended before a scan, and scans that were never saved.",
            ),
            (
                "skipped_total",
                &self.skipped,
                "Scans of a process that were refused.",
            ),
            (
                "lost_events_total",
                &self.lost_events,
                "Records that the kernel dropped.",
            ),
            ("injected_total", &self.injected, "Recordings fixed."),
            ("errors_total", &self.errors, "Writes that failed."),
        ];
        let mut text = String::new();
        for (name, value, help) in all {
            let kind = if name.ends_with("_total") {
                "counter"
            } else {
                "gauge"
            };
            let name = format!("perfmap_gen_{name}");
            let value = value.load(Relaxed);
            text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{name} {value}\n");
        }
        text
    }
}
