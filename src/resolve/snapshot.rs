//! What scans of a process have shown.

use crate::base::addr::{ProcessAddr, Span};
use crate::base::id::{Container, Pid, ProcessId};
use crate::base::mapping::Mapping;
use crate::base::reason::Miss;
use crate::base::scan::Scan;
use crate::base::text::Name;
use crate::symbols::Binary;
use crate::symbols::mapped_binary::MappedBinary;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::sync::Arc;

/// A stub that is reused for days must not make each save slower than the last. The oldest go first.
const MOST_SCANS: usize = 4096;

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
    /// For a systrap worker, the stub whose memory it shares and whose snapshot has the regions.
    pub leader: Option<ProcessId>,
    /// Whether a path may mean another file to it than to us.
    #[serde(default)]
    pub foreign: bool,
    /// The processes whose JIT code it may have inherited: the one that forked it, then that one's, and so on.
    #[serde(rename = "forebears", default, skip_serializing_if = "Vec::is_empty")]
    pub ancestors: Vec<ProcessId>,
    /// Whether it still runs the program that it was forked in. The process that forked it may be gone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_forked: bool,
    /// Whether it is a JIT that we do not know, and has been seen with a child that runs the same program.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_forks: bool,
    /// Whether its runtime was asked to list its JIT code.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lists_code: bool,
    /// Whether its runtime was asked to list only some of that code.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub omits_code: bool,
    /// For a stub with JIT code, the start of a command that runs in its sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guest_command: Option<String>,
}

impl Identity {
    /// Takes in what a later scan of the process found, and keeps what only an earlier one could see.
    /// The later one may have had fewer privileges or options, or have met a process that was exiting.
    pub fn update(&mut self, later: Self) {
        let earlier = std::mem::replace(self, later);
        if self.container.is_none() || self.container == earlier.container {
            self.container = earlier.container;
            self.container_name = self.container_name.take().or(earlier.container_name);
            self.pod = self.pod.take().or(earlier.pod);
        }
        if self.ancestors.len() < earlier.ancestors.len() {
            self.ancestors = earlier.ancestors;
        }
        self.sentry = self.sentry.or(earlier.sentry);
        self.leader = self.leader.or(earlier.leader);
        self.guest_command = self.guest_command.take().or(earlier.guest_command);
        self.foreign |= earlier.foreign;
        self.is_forked |= earlier.is_forked;
        self.has_forks |= earlier.has_forks;
        self.lists_code |= earlier.lists_code;
        self.omits_code |= earlier.omits_code;
    }

    pub fn container(&self) -> Option<Container> {
        Some(Container {
            id: self.container.clone()?,
            name: self.container_name.clone(),
            pod: self.pod.clone(),
        })
    }
}

/// Some executable memory, and what is known of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Region<B = Arc<Binary>> {
    pub mapping: Mapping,
    pub outcome: Result<MappedBinary<B>, Miss>,
}

impl<B> Region<B> {
    pub fn with_binary<C>(
        &self,
        convert: impl FnOnce(&MappedBinary<B>) -> Result<C, Miss>,
    ) -> Region<C> {
        let outcome = self.outcome.as_ref().map_err(Clone::clone);
        Region {
            mapping: self.mapping.clone(),
            outcome: outcome.and_then(|old| Ok(old.with_binary(convert(old)?))),
        }
    }
}

/// A region, and the run of scans that saw it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Seen<B = Arc<Binary>> {
    #[serde(flatten)]
    pub region: Region<B>,
    pub first: usize,
    pub last: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Snapshot<B = Arc<Binary>> {
    pub process: Identity,
    #[serde(rename = "sightings")]
    pub scans: Vec<Scan>,
    pub regions: Vec<Seen<B>>,
}

impl<B> Snapshot<B> {
    pub fn new(process: Identity) -> Self {
        Self {
            process,
            scans: Vec::new(),
            regions: Vec::new(),
        }
    }

    pub fn of_one(process: Identity, scan: Scan, regions: Vec<Region<B>>) -> Self {
        let regions = regions
            .into_iter()
            .map(|region| Seen {
                region,
                first: 0,
                last: 0,
            })
            .collect();
        Self {
            process,
            scans: vec![scan],
            regions,
        }
    }

    /// Notes that no file's code was replaced between the times `from` and `until`. The scans in between hold until then.
    pub fn was_quiet(&mut self, from: i64, until: i64) {
        for scan in &mut self.scans {
            if (from..until).contains(&scan.time) {
                scan.quiet_for = scan.quiet_for.max(Some(until - scan.time));
            }
        }
    }
}

impl<B: PartialEq> Snapshot<B> {
    /// Adds a scan. One that shows nothing new is dropped, unless the kernel has reported a mapping:
    /// then the same pages may have been mapped anew, and only the time tells the two records apart.
    pub fn add(&mut self, scan: Scan, regions: Vec<Region<B>>, remapped: bool) {
        let now = self.scans.len();
        let previous = self.seen_by_last_scan();
        let mut continued = Vec::with_capacity(regions.len());
        for region in &regions {
            let index = previous.get(&region.mapping.span).copied();
            continued.push(index.filter(|&index| self.regions[index].region == *region));
        }
        if let Some(last) = self.scans.last() {
            let shows_the_same = last.vdso_base == scan.vdso_base
                && previous.len() == regions.len()
                && continued.iter().all(Option::is_some);
            // A save that failed halfway brings the same scan again.
            let is_repeated = last.time == scan.time;
            if shows_the_same && (!remapped || is_repeated) {
                return;
            }
        }
        self.scans.push(scan);
        for (region, continued) in regions.into_iter().zip(continued) {
            match continued {
                Some(index) => self.regions[index].last = now,
                None => self.regions.push(Seen {
                    region,
                    first: now,
                    last: now,
                }),
            }
        }
        if self.scans.len() > MOST_SCANS {
            self.drop_oldest_scans(MOST_SCANS / 4);
        }
    }

    /// The index of each region that the last scan saw, by its addresses.
    fn seen_by_last_scan(&self) -> HashMap<Span<ProcessAddr>, usize> {
        let mut indexes = HashMap::new();
        for (index, seen) in self.regions.iter().enumerate() {
            if seen.last + 1 == self.scans.len() {
                indexes.insert(seen.region.mapping.span, index);
            }
        }
        indexes
    }

    fn drop_oldest_scans(&mut self, count: usize) {
        self.scans.drain(..count);
        self.regions.retain(|seen| seen.last >= count);
        for seen in &mut self.regions {
            seen.first = seen.first.saturating_sub(count);
            seen.last -= count;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_container(id: Option<&str>, name: Option<&str>) -> Identity {
        let pod = name.map(|name| format!("shop/{name}"));
        Identity {
            container: id.map(Into::into),
            container_name: name.map(Into::into),
            pod,
            ..Identity::default()
        }
    }

    #[test]
    fn a_later_scan_adds_to_what_is_known_of_a_container_and_never_erases_it() {
        let named = in_container(Some("c0ffee"), Some("web"));
        let unnamed = in_container(Some("c0ffee"), None);
        let another = in_container(Some("decade"), None);
        for (earlier, later, expected) in [
            (&named, &in_container(None, None), &named),
            (&named, &unnamed, &named),
            (&unnamed, &named, &named),
            (&named, &another, &another),
        ] {
            let mut known = earlier.clone();
            known.update(later.clone());
            assert_eq!(known, *expected);
        }
    }
}
