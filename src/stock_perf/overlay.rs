//! Records that come just before the first sample that needs them: a mapping for each of a JIT's
//! functions, and a comm for each gVisor guest.

use super::jit_file;
use super::naming::Naming;
use super::plan::{HIDDEN_MEMORY, Plan, records_at};
use super::publish::Publisher;
use crate::addr::{Address, FileOffset, ProcessAddr, SpanMap};
use crate::error::Result;
use crate::id::{BuildId, Digest, Pid};
use crate::mapping::JIT;
use crate::perfdata::record::{Mmap, write_comm};
use crate::perfdata::sample::Sample;
use crate::perfdata::{Fields, Mode};
use crate::recording::timeline::{Hit, ImageId, LATEST, Origin};
use crate::recording::{Cursor, OuterFrames};
use crate::replay::Replay;
use crate::replay::guests::STUB_COMM;
use crate::symbols::{Binary, JitFunction};
use crate::text::Name;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// The earliest sample with an address in some range.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Need {
    time: u64,
    origin: Origin,
    pid: Pid,
    tid: Pid,
}

/// A place in one of our symbol files.
type Home = (Name, BuildId, FileOffset);

#[derive(Default)]
pub(super) struct Overlays {
    needs: FxHashMap<(ImageId, Hit), Need>,
    outer: OuterFrames,
    /// For each thread and each of its guests, by when that began.
    comms: FxHashMap<(Pid, ImageId, u64), (Need, Name)>,
    /// The last sample's address space, and the time in which that has the same `guest`.
    recent: Option<(ImageId, Range<u64>)>,
    guest: Option<Name>,
    has_renamed: bool,
    /// The addresses that have been given a name, in any process.
    covered: SpanMap<ProcessAddr, ()>,
    /// The functions that a symbol file has already, by their content.
    homes: FxHashMap<Digest, Home>,
    label: Option<Home>,
}

fn content(function: &JitFunction) -> Digest {
    Digest::of(&[&function.size.to_le_bytes(), function.name().as_bytes(), b"\0", &function.code].concat())
}

impl Overlays {
    #[inline]
    pub fn add(&mut self, replay: &Replay<'_>, sample: &Sample<'_>, origin: Origin, cursor: &mut Cursor<'_>) {
        let Some(image) = cursor.image(sample.pid, sample.time) else { return };
        let need = Need { time: sample.time, origin, pid: sample.pid, tid: sample.tid };
        if self.recent.as_ref().is_none_or(|(known, during)| *known != image || !during.contains(&need.time)) {
            let (guest, during) = replay.guest(image, need.time.min(LATEST));
            self.recent = Some((image, during));
            self.guest = guest.map(|guest| guest.comm.unwrap_or(Name::new(STUB_COMM)));
        }
        if let Some((comm, (_, during))) = self.guest.as_ref().zip(self.recent.as_ref()) {
            let first =
                &mut self.comms.entry((need.tid, image, during.start)).or_insert_with(|| (need, comm.clone())).0;
            *first = need.min(*first);
        }
        let mut note = |addr: u64| {
            let (hit, has_jit) = cursor.find(image, ProcessAddr(addr), sample.time);
            if has_jit {
                self.needs.entry((image, hit.clone())).and_modify(|first| *first = need.min(*first)).or_insert(need);
            }
            (has_jit && hit.span.start.0 == addr, hit.during.end)
        };
        // Which words of a stack copy are return addresses, only unwinding would tell. Too many do no harm.
        let mut look = |word: u64| match (1 << 12..1 << 57).contains(&word).then(|| note(word)) {
            // A call may be the last thing in its function.
            Some((true, until)) => until.min(note(word - 1).1),
            Some((false, until)) => until,
            None => u64::MAX,
        };
        look(sample.ip.0);
        self.outer.skip(sample.rest(), image, sample.time, &mut look);
        let deferred = &replay.session.deferred;
        if !deferred.is_empty()
            && let Some((_, chain)) = sample.stack().cookie().and_then(|cookie| deferred.get(sample.tid, cookie))
        {
            Fields(chain).words().for_each(|word| _ = look(word));
        }
    }

    fn add_comms(&mut self, replay: &Replay<'_>, plan: &mut Plan) -> u64 {
        let mut comms: Vec<_> = self.comms.drain().map(|(_, needed)| needed).collect();
        comms.sort_unstable();
        // A thread inherits its comm, so once any has one of ours the recording's own records no longer say.
        let is_needed = |(need, comm): &(Need, Name)| replay.timeline().comm(need.tid, need.time).0 != Some(comm);
        self.has_renamed |= comms.iter().any(is_needed);
        comms.retain(|_| self.has_renamed);
        for (Need { time, origin, pid, tid }, comm) in &comms {
            let out = records_at(plan, *origin);
            write_comm(out, *pid, *tid, comm, &replay.session.facts.events.trailer(*pid, *tid, *time));
        }
        comms.len() as u64
    }

    /// Publishes the functions that no symbol file has yet.
    fn publish(
        &mut self,
        functions: &[(Digest, &JitFunction)],
        publisher: &mut Publisher<'_>,
        naming: &mut Naming,
    ) -> Result<()> {
        let new: Vec<_> = functions.iter().filter(|(key, _)| !self.homes.contains_key(key)).collect();
        if new.is_empty() && self.label.is_some() {
            return Ok(());
        }
        let file =
            publisher.publish_jit(|| jit_file::make(&new.iter().map(|(_, function)| *function).collect::<Vec<_>>()))?;
        let id = file.entry.symbols.id;
        let name = naming.unique(JIT, id);
        self.homes.extend(new.iter().zip(file.offsets).map(|((key, _), offset)| (*key, (name.clone(), id, offset))));
        self.label.get_or_insert((name, id, file.label));
        Ok(())
    }

    /// Adds the records for the samples since the last call, and says how many those are.
    pub fn finish(
        &mut self,
        replay: &Replay<'_>,
        publisher: &mut Publisher<'_>,
        naming: &mut Naming,
        plan: &mut Plan,
    ) -> Result<u64> {
        (self.recent, self.outer) = Default::default();
        let mut needs: Vec<_> =
            self.needs.drain().filter_map(|((_, hit), need)| Some((need, hit.span, hit.owner?))).collect();
        needs.sort_unstable();
        let verdicts: FxHashMap<_, _> =
            needs.iter().filter(|(.., id)| id.is_jit()).map(|&(.., id)| (id, replay.verdicts(id))).collect();
        let functions: FxHashMap<_, _> = (verdicts.iter())
            .filter_map(|(id, verdicts)| match &*verdicts.placements().next()?.binary {
                Binary::Jit(function) => Some((*id, (content(function), &**function))),
                _ => None,
            })
            .collect();
        if !verdicts.is_empty() {
            self.publish(&functions.values().copied().collect::<Vec<_>>(), publisher, naming)?;
        }
        needs.iter().filter(|(.., id)| id.is_jit()).for_each(|(_, span, _)| _ = self.covered.insert(*span, ()));
        let mut added = self.add_comms(replay, plan);
        for (Need { time, origin, pid, tid }, span, id) in needs {
            let trailer = replay.session.facts.events.trailer(pid, tid, time);
            let mut record =
                Mmap::new(pid, Mode::User, span, FileOffset(span.start.0), Name::new(HIDDEN_MEMORY), &trailer);
            record.tid = tid;
            let record = match (functions.get(&id), &self.label) {
                (Some((key, _)), _) => {
                    let (name, file, offset) = self.homes[key].clone();
                    record.of_file(span, offset.plus(span.start.since(verdicts[&id].0[0].span.start)), name, file)
                }
                (None, Some((name, file, offset))) if id.is_jit() => record.of_file(span, *offset, name.clone(), *file),
                // perf would go on using the name that an earlier record gave this code.
                _ if self.covered.within(span).next().is_some() && replay.verdicts(id).at(span.start).is_err() => {
                    record
                }
                _ => continue,
            };
            added += u64::from(record.write(records_at(plan, origin)));
        }
        Ok(added)
    }
}
