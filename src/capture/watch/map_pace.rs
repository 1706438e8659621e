//! How often the map of a process with a JIT is written again.
//!
//! That takes a reading of the JIT's whole log, and a JIT may map or protect memory many times a second. So after each
//! reading the map rests for a time in proportion to that cost, unless something other than JIT code has changed.

use crate::base::addr::{ProcessAddr, Span};
use crate::base::id::ProcessId;
use crate::capture::env::Env;
use crate::capture::follow::with_lasting_jit;
use crate::capture::scan::ProcessScan;
use crate::sys::deadline::time_spent;
use rustc_hash::FxHashMap;
use std::time::{Duration, Instant};

/// Reading one process's logs may take one part in this many of a processor's time.
const SHARE: u32 = 400;
pub(super) const LONGEST_REST: Duration = Duration::from_secs(60);

/// What a map follows from, besides the JIT's logs.
#[derive(PartialEq, Eq)]
struct Basis {
    binaries: Vec<(Span<ProcessAddr>, u64)>,
    owner: Option<(u32, u32)>,
}

impl Basis {
    fn of(scan: &ProcessScan) -> Self {
        let mut binaries = Vec::new();
        for region in &scan.regions {
            if region.outcome.is_ok() {
                binaries.push((region.mapping.span, region.mapping.inode.number));
            }
        }
        Self {
            binaries,
            owner: scan.process.file_owner(),
        }
    }
}

struct Rest {
    until: Instant,
    basis: Basis,
    /// The latest scan that has had to wait.
    postponed: Option<ProcessScan>,
}

#[derive(Default)]
pub(super) struct MapPace(FxHashMap<ProcessId, Rest>);

impl MapPace {
    /// The scan with the names of its JIT code. This starts a rest.
    pub fn with_jit(&mut self, env: &Env, scan: &ProcessScan) -> ProcessScan {
        self.0.remove(&scan.identity.id);
        let before = time_spent();
        let named = with_lasting_jit(env, scan.clone());
        if named.jit.is_some() {
            let cost = time_spent().saturating_sub(before);
            let rest = Rest {
                until: Instant::now() + (cost * SHARE).min(LONGEST_REST),
                basis: Basis::of(scan),
                postponed: None,
            };
            self.0.insert(scan.identity.id, rest);
        }
        named
    }

    /// Keeps the scan for later if its map is resting, and says whether it did.
    pub fn postpones(&mut self, scan: &ProcessScan) -> bool {
        match self.0.get_mut(&scan.identity.id) {
            Some(rest) if Instant::now() < rest.until && rest.basis == Basis::of(scan) => {
                rest.postponed = Some(scan.clone());
                true
            }
            _ => false,
        }
    }

    /// Ends the rests that are over by `time`, and returns the postponed scans of the processes that still run.
    pub fn take_due(&mut self, time: Instant) -> Vec<ProcessScan> {
        let ended = self.0.extract_if(|_, rest| rest.until <= time);
        let postponed = ended.filter_map(|(_, rest)| rest.postponed);
        postponed.filter(|scan| scan.process.is_alive()).collect()
    }
}
