//! Finds who was running when a sample was taken: the thread's name, its program and its container.

use crate::base::id::Pid;
use crate::base::mapping::{Backing, display_name};
use crate::perfdata::recording::sample_counts::SampleKey;
use crate::perfdata::recording::timeline::{AddressSpaceId, Timeline};
use crate::report::profile::location::file_name;
use crate::report::profile::{FxIndexSet, SampleContext};
use crate::resolve::Resolver;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// Numbers the distinct contexts.
pub(super) struct ContextTable<'a> {
    resolver: &'a Resolver<'a>,
    tells_threads_apart: bool,
    contexts: FxIndexSet<SampleContext>,
    /// The context of each thread's latest sample, which its next one is likely to have too. Without it, folding the
    /// benchmark's recordings takes 1.4 to 1.7 times as long.
    latest: FxHashMap<ThreadKey, ContextLifetime>,
    programs: FxHashMap<AddressSpaceId, Option<String>>,
}

#[derive(PartialEq, Eq, Hash)]
struct ThreadKey {
    event: u32,
    tid: Pid,
    space: Option<AddressSpaceId>,
}

/// A context's number, and the time in which a thread has that context.
#[derive(Clone)]
pub(super) struct ContextLifetime {
    pub id: u32,
    pub during: Range<u64>,
}

impl<'a> ContextTable<'a> {
    pub fn new(resolver: &'a Resolver<'a>, tells_threads_apart: bool) -> Self {
        Self {
            resolver,
            tells_threads_apart,
            contexts: FxIndexSet::default(),
            latest: FxHashMap::default(),
            programs: FxHashMap::default(),
        }
    }

    /// The contexts, in the order of their numbers.
    pub fn into_contexts(self) -> Vec<SampleContext> {
        self.contexts.into_iter().collect()
    }

    #[inline]
    pub fn find(
        &mut self,
        sample: &SampleKey,
        space: Option<AddressSpaceId>,
        time: u64,
    ) -> ContextLifetime {
        let thread = ThreadKey {
            event: sample.event,
            tid: sample.tid,
            space,
        };
        if let Some(latest) = self.latest.get(&thread)
            && latest.during.contains(&time)
        {
            return latest.clone();
        }
        let found = self.add(sample, space, time);
        self.latest.insert(thread, found.clone());
        found
    }

    fn add(
        &mut self,
        sample: &SampleKey,
        space: Option<AddressSpaceId>,
        time: u64,
    ) -> ContextLifetime {
        let (comm, during) = self.comm(sample, space, time);
        let mut context = SampleContext {
            event: self
                .resolver
                .session
                .facts
                .events
                .first_namesake(sample.event as usize),
            pid: sample.pid,
            tid: self.tells_threads_apart.then_some(sample.tid),
            comm,
            program: None,
            container: None,
        };
        if let Some(space) = space {
            context.program = self.program(space);
            context.container = self.resolver.container(space, time);
        }
        let id = self.contexts.insert_full(context).0 as u32;
        ContextLifetime { id, during }
    }

    /// The thread's name, and the time in which it has that name.
    fn comm(
        &self,
        sample: &SampleKey,
        space: Option<AddressSpaceId>,
        time: u64,
    ) -> (String, Range<u64>) {
        let timeline = self.resolver.timeline();
        let (thread_comm, mut during) = timeline.comm(sample.tid, time);
        // Under gVisor, the name that matters is that of the sandboxed process which the host's thread runs.
        if let Some(space) = space {
            let (guest, guest_during) = self.resolver.guest(space, time);
            during = during.start.max(guest_during.start)..during.end.min(guest_during.end);
            if let Some(guest) = guest
                && let Some(comm) = guest.comm
            {
                return (comm.to_string(), during);
            }
        }
        let (process_comm, _) = timeline.comm(sample.pid, time);
        let comm = match thread_comm.or(process_comm) {
            Some(comm) => comm.to_string(),
            // These are the names that perf gives to the idle task, and to a thread that it knows nothing of.
            None if sample.tid == 0 => "swapper".into(),
            None => format!(":{}", sample.tid as i32),
        };
        (comm, during)
    }

    fn program(&mut self, space: AddressSpaceId) -> Option<String> {
        let timeline = self.resolver.timeline();
        let known = self.programs.entry(space);
        known
            .or_insert_with(|| find_program(timeline, space))
            .clone()
    }
}

/// The path of the first file that an address space has code from, and that is not a library.
fn find_program(timeline: &Timeline, space: AddressSpaceId) -> Option<String> {
    let leader = timeline.space(space).leader.unwrap_or(space);
    let oldest_ancestor = timeline.lineage(leader).last()?;
    for &map in &timeline.space(oldest_ancestor).maps {
        let record = &timeline.map(map).record;
        if record.backing() != Backing::File {
            continue;
        }
        let path = display_name(&record.name);
        let name = file_name(&path);
        if !name.contains(".so") && !name.starts_with('[') {
            return Some(path);
        }
    }
    None
}
