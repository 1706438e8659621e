//! The moment at which a process was scanned, by each clock that a recording or a file may go by.

use super::addr::ProcessAddr;
use serde::{Deserialize, Serialize};

/// One scan of a process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Scan {
    /// CLOCK_MONOTONIC_RAW.
    pub time: i64,
    /// How far perf's clock was ahead of that, where it was worth measuring.
    pub perf_offset: Option<i64>,
    /// The same for CLOCK_MONOTONIC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub monotonic_offset: Option<i64>,
    /// The address of the vDSO, or of gVisor's stub code. It is random and fixed at exec, so it
    /// tells this address space from every other that has had the pid, on any machine.
    #[serde(rename = "anchor")]
    pub vdso_base: Option<ProcessAddr>,
    /// The same moment by the wall clock, which files go by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wall: Option<i64>,
    /// For how long after it the kernel reported no mapping in the place of a file's code, where we were listening.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quiet_for: Option<i64>,
}

/// Whether a process with its vDSO at this address had its addresses chosen at random. Otherwise, as under gdb,
/// every program has its vDSO at about the same place, and that address tells no two apart.
pub(crate) fn is_randomized(vdso_base: ProcessAddr) -> bool {
    /// Where x86-64 and arm64 begin to place mappings, downwards, with the usual limit on the stack.
    const TOPS: [u64; 2] = [0x7fff_f800_0000, 0xffff_f800_0000];
    /// The dynamic linker and the vDSO come first, so they are within this distance of the top.
    const NEAR: u64 = 1 << 20;
    !TOPS
        .iter()
        .any(|&top| (top - NEAR..top).contains(&vdso_base.0))
}

impl Scan {
    pub fn is_randomized(&self) -> bool {
        self.vdso_base.is_none_or(is_randomized)
    }
}
