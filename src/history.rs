//! What looks at a process have shown.

use crate::addr::ProcessAddr;
use crate::id::{Container, Pid, ProcessId};
use crate::mapping::Mapping;
use crate::placement::Placement;
use crate::reason::Miss;
use crate::symbols::Binary;
use crate::text::Name;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::sync::Arc;

/// A stub that is reused for days must not make each save slower than the last. The oldest go first.
const MOST_LOOKS: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub id: ProcessId,
    /// Its pid in each namespace, outermost first.
    pub nested_pids: Vec<Pid>,
    pub comm: Name,
    pub container: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container_name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    /// For a gVisor stub, its sentry.
    pub sentry: Option<ProcessId>,
    /// For a systrap worker, the stub whose memory it shares and whose history has the regions.
    pub leader: Option<ProcessId>,
    /// Whether a path may mean another file to it than to us.
    #[serde(default)]
    pub foreign: bool,
    /// The processes whose JIT code it may have inherited: the one that forked it, then that one's, and so on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub forebears: Vec<ProcessId>,
    /// Whether its runtime was asked to list its JIT code.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lists_code: bool,
    /// For a stub with JIT code, the start of a command that runs in its sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guest_command: Option<String>,
}

impl Identity {
    pub fn container(&self) -> Option<Container> {
        Some(Container { id: self.container.clone()?, name: self.container_name.clone(), pod: self.pod.clone() })
    }
}

/// One look at a process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Look {
    /// CLOCK_MONOTONIC_RAW.
    pub time: i64,
    /// How far perf's clock was ahead of that, where it was worth measuring.
    pub perf_offset: Option<i64>,
    /// The same for CLOCK_MONOTONIC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub monotonic_offset: Option<i64>,
    /// The address of the vDSO, or of gVisor's stub code. It is random and fixed at exec, so it
    /// tells this address space from every other that has had the pid, on any machine.
    pub anchor: Option<ProcessAddr>,
    /// The same moment by the wall clock, which files go by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wall: Option<i64>,
    /// For how long after it the kernel reported no new mapping of a file, where we were listening.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quiet_for: Option<i64>,
}

/// Some executable memory, and what is known of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Region<B = Arc<Binary>> {
    pub mapping: Mapping,
    pub outcome: Result<Placement<B>, Miss>,
}

impl<B> Region<B> {
    pub fn with_binary<C>(&self, convert: impl FnOnce(&Placement<B>) -> Result<C, Miss>) -> Region<C> {
        let outcome = self.outcome.as_ref().map_err(Clone::clone);
        Region { mapping: self.mapping.clone(), outcome: outcome.and_then(|old| Ok(old.with_binary(convert(old)?))) }
    }
}

/// A region, and the run of looks that saw it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Seen<B = Arc<Binary>> {
    #[serde(flatten)]
    pub region: Region<B>,
    pub first: usize,
    pub last: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct History<B = Arc<Binary>> {
    pub process: Identity,
    #[serde(rename = "sightings")]
    pub looks: Vec<Look>,
    pub regions: Vec<Seen<B>>,
}

impl<B> History<B> {
    pub fn new(process: Identity) -> Self {
        Self { process, looks: Vec::new(), regions: Vec::new() }
    }

    pub fn of_one(process: Identity, look: Look, regions: Vec<Region<B>>) -> Self {
        let regions = regions.into_iter().map(|region| Seen { region, first: 0, last: 0 }).collect();
        Self { process, looks: vec![look], regions }
    }

    /// Notes that no file was mapped between the times `from` and `until`, which extends the latest look if it was between.
    pub fn was_quiet(&mut self, from: i64, until: i64) {
        if let Some(look) = self.looks.last_mut().filter(|look| (from..until).contains(&look.time)) {
            look.quiet_for = look.quiet_for.max(Some(until - look.time));
        }
    }
}

impl<B: PartialEq> History<B> {
    /// Adds a look. One that shows nothing new is dropped, unless the kernel has reported a mapping:
    /// then the same pages may have been mapped anew, and only the time tells the two records apart.
    pub fn add(&mut self, look: Look, regions: Vec<Region<B>>, remapped: bool) {
        let now = self.looks.len();
        let previous = self.regions.iter().enumerate().filter(|(_, seen)| seen.last + 1 == now);
        let previous: HashMap<_, _> = previous.map(|(index, seen)| (seen.region.mapping.span, index)).collect();
        let continued = |region: &Region<B>| {
            previous.get(&region.mapping.span).copied().filter(|&index| self.regions[index].region == *region)
        };
        let continued: Vec<_> = regions.iter().map(continued).collect();
        let same_space = self.looks.last().is_some_and(|last| last.anchor == look.anchor);
        // A save that failed halfway brings the same look again.
        let remapped = remapped && self.looks.last().is_none_or(|last| last.time != look.time);
        if same_space && !remapped && previous.len() == regions.len() && continued.iter().all(Option::is_some) {
            return;
        }
        self.looks.push(look);
        for (region, continued) in regions.into_iter().zip(continued) {
            match continued {
                Some(index) => self.regions[index].last = now,
                None => self.regions.push(Seen { region, first: now, last: now }),
            }
        }
        if self.looks.len() > MOST_LOOKS {
            let dropped = MOST_LOOKS / 4;
            self.looks.drain(..dropped);
            self.regions.retain(|seen| seen.last >= dropped);
            for seen in &mut self.regions {
                (seen.first, seen.last) = (seen.first.saturating_sub(dropped), seen.last - dropped);
            }
        }
    }
}
