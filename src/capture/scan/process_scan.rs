//! The result of a scan, and the questions that it answers.

use crate::base::addr::{ProcessAddr, containing};
use crate::base::id::ProcessId;
use crate::base::mapping::{Backing, Mapping};
use crate::base::reason::{Miss, Reason};
use crate::base::scan::Scan;
use crate::base::text::Name;
use crate::proc::Process;
use crate::resolve::snapshot::{Identity, Region};
use crate::runtimes::advice::{PythonUse, Situation};
use crate::runtimes::runtime::Runtime;
use crate::symbols::Binary;
use crate::symbols::elf::compare::Load;
use crate::symbols::mapped_binary::MappedBinary;
use std::sync::Arc;

/// One scan of a process. [`ProcessScan::of`] makes it.
#[derive(Clone)]
pub(crate) struct ProcessScan {
    pub process: Process,
    pub identity: Identity,
    /// When the scan began.
    pub scan: Scan,
    /// All its executable memory, in address order.
    pub regions: Vec<Region>,
    /// The mappings that announce a jitdump.
    pub markers: Vec<Mapping>,
    /// Whether it has written a map file.
    pub has_map: bool,
    /// The names that its JIT code has, once they have been asked for.
    pub jit: Option<Arc<Binary>>,
    /// Whether it exited during the scan, so that some regions may be missing.
    pub exited: bool,
    /// Whether it skipped some code that takes long to recognize.
    pub is_partial: bool,
}

impl ProcessScan {
    /// The process whose memory this is. For a systrap worker, that is its leader.
    pub fn memory_owner(&self) -> ProcessId {
        self.identity.leader.unwrap_or(self.identity.id)
    }

    /// Whether it has code that only a JIT's log could name, or has had some and has unmapped it.
    pub fn may_have_jit(&self) -> bool {
        let suggests_jit = |region: &Region| {
            region.outcome.is_err() || region.mapping.name.ends_with(b"/libjvm.so")
        };
        self.has_map || !self.markers.is_empty() || self.regions.iter().any(suggests_jit)
    }

    /// What names a region: its binary, or else the JIT's names if any are in it.
    pub fn named(&self, Region { mapping, outcome }: &Region) -> Result<MappedBinary, Miss> {
        let miss = match outcome {
            Ok(mapped) => return Ok(mapped.clone()),
            Err(miss) => miss,
        };
        if let Some(names) = &self.jit
            && let Some(mapped) = MappedBinary::in_jit_names(names, mapping.span)
        {
            return Ok(mapped);
        }
        Err(miss.clone().shown_for(&mapping.name))
    }

    fn paths(&self) -> impl Iterator<Item = &Name> {
        self.regions.iter().map(|region| &region.mapping.name)
    }

    pub(super) fn runtime(&self) -> Option<&'static Runtime> {
        Runtime::of(self.paths())
    }

    /// What to do about a mapping that has no names for this reason, if that depends on the runtime.
    pub fn runtime_advice(&self, mapping: &Name, reason: Reason) -> Option<String> {
        if !matches!(reason, Reason::Anonymous | Reason::Assembly) {
            return None;
        }
        let situation = Situation {
            runtimes: Runtime::all_of(self.paths()),
            pid: self.memory_owner().pid,
            has_logs: self.jit.is_some(),
            is_asked: self.identity.lists_code,
            was_watched: true,
            was_seen: true,
            guest_command: self.identity.guest_command.clone(),
        };
        Some(situation.advice(mapping, reason))
    }

    /// How to see the Python functions of a CPython that does not list them.
    pub fn python_advice(&self) -> Option<String> {
        let may_have_trampolines = self
            .paths()
            .any(|path| Backing::of(path) == Backing::Anonymous);
        let mut python = PythonUse::of(self.paths())?;
        python.lists_functions =
            may_have_trampolines && (self.identity.lists_code || self.jit.is_some());
        python.advice()
    }

    /// The 64-bit library whose soname starts with `prefix`, as it is loaded.
    pub fn library(&self, prefix: &str) -> Option<Load> {
        for Region { mapping, outcome } in &self.regions {
            if let Ok(mapped) = outcome
                && let Some(elf) = mapped.elf()
                && elf.is_64_bit
                && elf
                    .soname()
                    .is_some_and(|soname| soname.starts_with(prefix.as_bytes()))
                && let Some(load) = Load::of_code(elf, mapped.offset, mapping.span)
            {
                return Some(load);
            }
        }
        None
    }

    pub fn binaries(&self) -> impl Iterator<Item = &MappedBinary> {
        self.regions
            .iter()
            .filter_map(|region| region.outcome.as_ref().ok())
    }

    /// The code at `addr`, and how far into it that is.
    pub fn at(&self, addr: ProcessAddr) -> Result<(MappedBinary, u64), Reason> {
        let region = containing(&self.regions, addr, |region| region.mapping.span)
            .ok_or(Reason::NotMapped)?;
        let mapped = self.named(region).map_err(|miss| miss.reason)?;
        Ok((mapped, addr.0 - region.mapping.span.start.0))
    }

    /// Whether there is more to name than gVisor's own code. Idle stubs wait in a pool.
    pub fn runs_code(&self) -> bool {
        self.regions.iter().any(|region| match &region.outcome {
            Ok(mapped) => mapped.elf().is_some(),
            Err(_) => true,
        })
    }
}
