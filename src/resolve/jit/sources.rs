//! Which logs speak of which address space: its own, those of the processes that forked it, and its sandbox's.

use super::MapWriter;
use super::late::{FirstRun, any_is_in};
use crate::base::id::{Pid, ProcessId};
use crate::base::mapping::is_jit_marker;
use crate::base::scan::Scan;
use crate::perfdata::record::Mmap;
use crate::perfdata::recording::timeline::AddressSpaceId;
use crate::resolve::Resolver;
use crate::resolve::clocks::Moment;
use crate::resolve::evidence::SnapshotSource;
use crate::resolve::indexed::IndexedSnapshot;
use crate::runtimes::log::logs_of_stub;
use crate::runtimes::runtime::Runtime;
use crate::runtimes::{Completeness, Delivery, Inherited, JitCode, Log, LogFormat, LogScope};
use crate::sys::clock::ticks_to_nanos;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

/// How many forks before the recording are followed back.
const MOST_FORKS: usize = 7;
const ALWAYS: Range<u64> = 0..u64::MAX;

/// The process that wrote some logs.
#[derive(Clone)]
struct LogWriter {
    /// The life of its address space. A process keeps its logs across an exec.
    life: Range<u64>,
    /// A guest of gVisor has a clock of its own.
    has_our_clock: bool,
    listing: Completeness,
    inherited: Option<Inherited>,
    /// This is set if the maps that were read of it before can be taken up again.
    identity: Option<MapWriter>,
}

/// Whether two logs are readings of one file, of which the later may have more.
fn is_same_log(one: &Log, other: &Log) -> bool {
    let len = one.bytes.len().min(other.bytes.len());
    let start_of = |log: &Log| log.bytes.slice(0, len);
    one.name == other.name && len > 0 && start_of(one).is_copy_of(&start_of(other))
}

impl Resolver<'_> {
    /// What names the JIT code of an address space, if anything does.
    pub(super) fn jit_code(&self, space: AddressSpaceId) -> Option<Rc<JitCode>> {
        if let Some(known) = self.jits.of_spaces.borrow().get(&space) {
            return known.clone();
        }
        let timeline = self.timeline();
        let code = match timeline.space(space).leader {
            Some(leader) if timeline.space(leader).leader.is_none() => self.jit_code(leader),
            _ if self.is_stub(space) => self.guest_code(space),
            _ => self.code_of_lineage(space),
        };
        self.jits.of_spaces.borrow_mut().insert(space, code.clone());
        code
    }

    /// Works from the eldest process down, since each inherits its parent's code.
    fn code_of_lineage(&self, space: AddressSpaceId) -> Option<Rc<JitCode>> {
        let lineage: Vec<AddressSpaceId> = self.timeline().lineage(space).collect();
        let mut code = None;
        for &space in lineage.iter().rev() {
            let known = self.jits.of_spaces.borrow().get(&space).cloned();
            code = known.unwrap_or_else(|| self.own_code(space, code));
            self.jits.of_spaces.borrow_mut().insert(space, code.clone());
        }
        code
    }

    fn own_code(&self, id: AddressSpaceId, parent: Option<Rc<JitCode>>) -> Option<Rc<JitCode>> {
        let space = self.timeline().space(id);
        let snapshots = self.jit_snapshots(id);
        let mut logs = self.own_logs(id, &snapshots);
        if !logs.is_empty() {
            let shared = self.lives_of_workers(id, &snapshots);
            for log in &mut logs {
                log.facts.shared.clone_from(&shared);
            }
        }
        let mut inherited = match space.parent {
            Some(_) => parent.map(|code| Inherited {
                code,
                fork: space.since..space.since,
                may_switch_logs: false,
            }),
            None => snapshots
                .iter()
                .find_map(|own| self.inherited_before(own, self.expected_delivery(id))),
        };
        if let Some(inherited) = &mut inherited {
            inherited.may_switch_logs = !self.is_known_jit(id);
        }
        if logs.is_empty() && inherited.is_none() {
            self.note_unlisted(id);
            return None;
        }
        let writer = LogWriter {
            life: space.since..self.end_of_listing(id),
            has_our_clock: true,
            listing: self.listing(id, &snapshots, &logs),
            inherited,
            identity: self.map_writer(id, &snapshots),
        };
        self.read_with_samples(id, logs, writer)
    }

    /// The latest that a child can have begun to list code in a log of its own. Its parent's names depend on this, so
    /// the logs are read without what it has inherited.
    pub(super) fn first_listed_by(&self, child: AddressSpaceId) -> Option<u64> {
        if let Some(&known) = self.jits.first_listings.borrow().get(&child) {
            return Some(known);
        }
        let logs = self.own_logs(child, &self.jit_snapshots(child));
        let writer = LogWriter {
            life: self.timeline().space(child).since..self.end_of_listing(child),
            has_our_clock: true,
            listing: Completeness::Complete,
            inherited: None,
            identity: None,
        };
        let code = self.read(logs, writer, Delivery::Prompt, &[])?;
        let time = code.first_listed_by()?;
        self.jits.first_listings.borrow_mut().insert(child, time);
        Some(time)
    }

    /// The logs that go by the pid of an address space, which has these `snapshots`.
    fn own_logs(&self, id: AddressSpaceId, snapshots: &[Rc<IndexedSnapshot>]) -> Vec<Log> {
        let mut logs = self.logs_of(snapshots, |snapshot| Some(snapshot.process.id));
        self.forget_times_of_shared_logs(id, &mut logs);
        logs.extend(snapshots.iter().filter_map(|own| own.jit_map.clone()));
        logs.extend(self.merged_logs(self.timeline().space(id).pid));
        if !snapshots.iter().any(|snapshot| snapshot.is_live()) {
            logs.extend(self.left_logs(id, snapshots));
        }
        logs
    }

    /// Two processes in pid namespaces of their own may have one pid and one /tmp, and so append to one log. Without
    /// address randomization they have the same addresses too. A later line at an address is then no sign that the
    /// earlier function has gone. Without its times, such a log leaves those addresses contested.
    fn forget_times_of_shared_logs(&self, id: AddressSpaceId, logs: &mut [Log]) {
        if logs.is_empty() || self.is_randomized(id) != Some(false) {
            return;
        }
        let timeline = self.timeline();
        let own = timeline.space(id);
        for other_id in timeline.space_ids() {
            let other = timeline.space(other_id);
            let lived_together =
                other.since < timeline.end_of(id) && own.since < timeline.end_of(other_id);
            if other.pid == own.pid
                || !lived_together
                || self.is_randomized(other_id) != Some(false)
            {
                continue;
            }
            let snapshots = self.jit_snapshots(other_id);
            let other_logs = self.logs_of(&snapshots, |snapshot| Some(snapshot.process.id));
            for log in logs.iter_mut() {
                if other_logs.iter().any(|other| is_same_log(log, other)) {
                    log.series.clear();
                }
            }
        }
    }

    /// From when on a log under the process's pid may be another program's.
    fn end_of_listing(&self, id: AddressSpaceId) -> u64 {
        let space = self.timeline().space(id);
        let (_, life) = self.timeline().space_at(space.pid, space.since);
        // An exec after the recording has no record. That matters only if the next program has the same addresses.
        match self.session.window {
            Some((_, last)) if self.is_randomized(id) == Some(false) && space.exited.is_none() => {
                life.end.min(last)
            }
            _ => life.end,
        }
    }

    /// Whether `logs` have all the code that the process itself made.
    fn listing(
        &self,
        space: AddressSpaceId,
        snapshots: &[Rc<IndexedSnapshot>],
        logs: &[Log],
    ) -> Completeness {
        let omits_code = snapshots.iter().any(|snapshot| snapshot.process.omits_code);
        let has_unread_log = logs.is_empty()
            && (self.announces_jitdump(space) || self.is_unscanned_in_container(space, snapshots));
        if omits_code || has_unread_log || self.may_have_hidden_exec(space) {
            Completeness::Partial
        } else {
            Completeness::Complete
        }
    }

    /// A child that was forked before the recording has its parent's marker too, so only a new one counts.
    fn announces_jitdump(&self, space: AddressSpaceId) -> bool {
        let timeline = self.timeline();
        let mut own = timeline
            .space(space)
            .maps
            .iter()
            .map(|&id| timeline.map(id));
        own.any(|mapped| mapped.time != 0 && is_jit_marker(&mapped.record.name))
    }

    /// A child in a container has its log in that container's /tmp, which only a scan of the child would open.
    fn is_unscanned_in_container(
        &self,
        space: AddressSpaceId,
        snapshots: &[Rc<IndexedSnapshot>],
    ) -> bool {
        snapshots.is_empty()
            && self
                .nearest_snapshot(space)
                .is_some_and(|ancestor| ancestor.process.foreign)
    }

    /// What a process inherited in forks before the recording.
    fn inherited_before(
        &self,
        snapshot: &IndexedSnapshot,
        delivery: Delivery,
    ) -> Option<Inherited> {
        let ancestors = &snapshot.process.ancestors;
        Inherited::from_ancestors(
            snapshot.process.id,
            &ancestors[..ancestors.len().min(MOST_FORKS)],
            |ancestor, inherited| self.code_of_ancestor(ancestor, snapshot, inherited, delivery),
            |child| self.start_of(child, snapshot).bounds(),
        )
    }

    /// When a process started, going by the snapshot of itself or of a descendant.
    fn start_of(&self, process: ProcessId, snapshot: &IndexedSnapshot) -> Moment {
        let older_by = ticks_to_nanos(snapshot.process.id.start.saturating_sub(process.start));
        let started = snapshot.started.saturating_sub(older_by);
        // A start time is rounded down to a tick, as a file's time is.
        self.clocks().of_file(started, snapshot.scans.last())
    }

    fn code_of_ancestor(
        &self,
        ancestor: ProcessId,
        descendant: &IndexedSnapshot,
        inherited: Option<Inherited>,
        delivery: Delivery,
    ) -> Option<Rc<JitCode>> {
        if let Some(known) = self.jits.of_ancestors.borrow().get(&ancestor) {
            return known.clone();
        }
        let mut logs = self.evidence.jit_logs(ancestor, &descendant.from);
        logs.extend(self.merged_logs(ancestor.pid));
        let writer = LogWriter {
            life: ALWAYS,
            has_our_clock: true,
            listing: Completeness::Complete,
            inherited,
            identity: None,
        };
        let code = self.read(logs, writer, delivery, &[]);
        let mut known = self.jits.of_ancestors.borrow_mut();
        known.insert(ancestor, code.clone());
        code
    }

    fn guest_code(&self, id: AddressSpaceId) -> Option<Rc<JitCode>> {
        let timeline = self.timeline();
        let snapshots = self.jit_snapshots(id);
        let stub_of = |snapshot: &IndexedSnapshot| {
            Some(snapshot.process.leader.unwrap_or(snapshot.process.id))
        };
        let mut logs = Vec::new();
        // Any pid that the user has seen for the guest will do for `--merge`.
        let mut pids = BTreeSet::new();
        if let Some(first) = snapshots.first()
            && let Some(stub) = stub_of(first)
        {
            let of_sandbox = self.logs_of(&snapshots, |snapshot| snapshot.process.sentry);
            logs = logs_of_stub(of_sandbox, stub.pid);
            pids.insert(stub.pid);
            pids.extend(first.process.sentry.map(|sentry| sentry.pid));
        }
        // A JVM or a Node is walked through its stub's memory.
        logs.extend(self.logs_of(&snapshots, stub_of));
        logs.extend(snapshots.iter().filter_map(|own| own.jit_map.clone()));
        for other in timeline.space_ids() {
            if other == id || timeline.space(other).leader == Some(id) {
                pids.insert(timeline.space(other).pid);
            }
        }
        for pid in pids {
            logs.extend(self.merged_logs(pid));
        }
        let writer = LogWriter {
            life: ALWAYS,
            has_our_clock: false,
            listing: Completeness::Complete,
            inherited: None,
            identity: self.map_writer(id, &snapshots),
        };
        self.read_with_samples(id, logs, writer)
    }

    /// When the lines of an address space's map are written, as far as its runtime tells.
    pub(super) fn expected_delivery(&self, space: AddressSpaceId) -> Delivery {
        if self.runtime(space).is_some_and(Runtime::lists_promptly) {
            Delivery::Prompt
        } else {
            Delivery::Unknown
        }
    }

    /// Reads the logs of an address space, and once more if its samples then show that lines were held back.
    fn read_with_samples(
        &self,
        space: AddressSpaceId,
        logs: Vec<Log>,
        writer: LogWriter,
    ) -> Option<Rc<JitCode>> {
        let is_map = |log: &Log| LogFormat::of(&log.name) == LogFormat::Map;
        if !logs.iter().any(is_map) {
            return self.read(logs, writer, Delivery::Prompt, &[]);
        }
        let runs = self.first_runs(space);
        // V8 may list WebAssembly a moment late, and give one piece of code two names. Neither is a sign.
        if self.expected_delivery(space) == Delivery::Prompt {
            return self.read(logs, writer, Delivery::Prompt, runs);
        }
        let mut all = self.jits.lateness.borrow_mut();
        let lateness = all.entry(space).or_default();
        if !lateness.is_seen {
            let Some(code) = self.read(logs.clone(), writer.clone(), Delivery::Unknown, runs)
            else {
                lateness.add_unlisted(runs);
                return None;
            };
            lateness.is_seen =
                lateness.finds_early_sample(runs, &code) || code.shows_holding_back();
            if !lateness.is_seen {
                return Some(code);
            }
        }
        self.read(logs, writer, Delivery::HeldBack, runs)
    }

    fn read(
        &self,
        logs: Vec<Log>,
        writer: LogWriter,
        delivery: Delivery,
        runs: &[FirstRun],
    ) -> Option<Rc<JitCode>> {
        // Without timestamps, no time of a log can be compared with a sample's.
        let window = self.session.window;
        let of_ours = |scan: &Scan, time: i64| {
            window?;
            Some(self.clocks().of_ours(time, scan).bounds())
        };
        let of_monotonic = |scan: Option<&Scan>, time: i64| {
            window?;
            Some(self.clocks().of_monotonic(time, scan)?.bounds())
        };
        let scope = LogScope {
            life: writer.life,
            listing: writer.listing,
            delivery,
            is_sampled: &|span| any_is_in(runs, span),
            samples: match window {
                Some((first, last)) if writer.has_our_clock => Some(first..last),
                _ => None,
            },
            has_stacks: self.session.facts.events.have_stacks(),
            demangle: self.evidence.machine().demangle,
            of_ours: &of_ours,
            of_monotonic: &of_monotonic,
        };
        let Some(identity) = writer.identity else {
            return JitCode::new(logs, &scope, writer.inherited);
        };
        let mut maps = self
            .jits
            .maps
            .borrow_mut()
            .0
            .remove(&identity)
            .unwrap_or_default();
        let code = JitCode::resumed(logs, &scope, writer.inherited, &mut maps);
        self.jits.maps.borrow_mut().0.insert(identity, maps);
        code
    }

    /// Without address randomization, the times of a map's lines depend on what else is in the recording.
    fn map_writer(
        &self,
        id: AddressSpaceId,
        snapshots: &[Rc<IndexedSnapshot>],
    ) -> Option<MapWriter> {
        let snapshot = snapshots.first()?;
        if self.session.window.is_none() || self.is_randomized(id) == Some(false) {
            return None;
        }
        let boot = match &snapshot.from {
            SnapshotSource::Stored { boot } => boot,
            SnapshotSource::Live => &self.evidence.machine().boot.id,
        };
        Some(MapWriter {
            process: snapshot.process.id,
            boot: boot.clone(),
            since: self.timeline().space(id).since,
            clock: self.clock(),
        })
    }

    /// What the user gave with `--merge`. A file's time means nothing for another machine's recording.
    fn merged_logs(&self, pid: Pid) -> Vec<Log> {
        let mut logs = self.evidence.merged_logs(pid);
        for log in &mut logs {
            if !self.is_local() {
                log.series.clear();
            }
        }
        logs
    }

    /// The logs of the process or sentry that `owner_of` gives for each snapshot.
    fn logs_of(
        &self,
        snapshots: &[Rc<IndexedSnapshot>],
        owner_of: impl Fn(&IndexedSnapshot) -> Option<ProcessId>,
    ) -> Vec<Log> {
        let mut owners = BTreeMap::new();
        for snapshot in snapshots {
            if let Some(owner) = owner_of(snapshot) {
                owners.insert(owner, &snapshot.from);
            }
        }
        let mut logs = Vec::new();
        for (owner, from) in owners {
            logs.extend(self.evidence.jit_logs(owner, from));
        }
        logs
    }

    /// The snapshots of an address space, or the last that there were.
    pub(super) fn jit_snapshots(&self, space: AddressSpaceId) -> Vec<Rc<IndexedSnapshot>> {
        let now = self.own_snapshots(space);
        let mut known = self.jits.snapshots.borrow_mut();
        let kept = known.entry(space).or_default();
        if !now.is_empty() {
            *kept = now.iter().map(|own| own.without_regions()).collect();
        }
        kept.clone()
    }

    /// The records of all the code that an address space has mapped, inherited or shared.
    pub(in crate::resolve) fn records(&self, space: AddressSpaceId) -> impl Iterator<Item = &Mmap> {
        let timeline = self.timeline();
        let spaces = timeline.lineage(space).chain(timeline.space(space).leader);
        spaces
            .flat_map(|space| &timeline.space(space).maps)
            .map(|&id| &timeline.map(id).record)
    }
}
