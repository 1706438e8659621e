//! From a recording to a profile.

use super::callers::{Callers, Frames};
use super::counters::Counters;
use super::recent::Recent;
use super::times::Times;
use super::{Context, EventTotal, FxIndexSet, Location, LocationId, Profile, Weight, stacks};
use crate::addr::{ProcessAddr, Span};
use crate::error::{Error, Result};
use crate::evidence::kernel::Kernel;
use crate::id::Pid;
use crate::lifetime::Lifetime;
use crate::mapping::{Backing, CONTESTED, display_name};
use crate::perfdata::Mode;
use crate::perfdata::attr::{Event, field};
use crate::perfdata::sample::Sample;
use crate::reason::{Reason, Taken};
use crate::recording::spots::{Spot, Tally, Unsteady};
use crate::recording::timeline::{Hit, ImageId, LATEST, MapId, Timeline};
use crate::recording::{Cursor, Outline, Recording, Session};
use crate::replay::Replay;
use crate::symbols::{Binary, Frame};
use crate::text::Name;
use rustc_hash::{FxHashMap, FxHashSet};
use std::hash::Hash;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

/// How much to work out for each sample.
#[derive(Clone, Copy)]
pub(crate) struct Depth {
    pub callers: bool,
    pub inlined: bool,
    pub lines: Lines,
    pub threads: bool,
    pub demangle: crate::Demangle,
    pub taken: Taken,
}

impl Depth {
    fn is_by_function(self) -> bool {
        !self.inlined && self.lines == Lines::None
    }
}

/// Which line a function gets for the code that was inlined into it, unless that has frames of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lines {
    None,
    /// The one that was executing, as in perf.
    Innermost,
    /// The one that has the call.
    Own,
}

const WHOLE: u32 = u32::MAX;

fn intern<T: Eq + Hash>(set: &mut FxIndexSet<T>, value: T) -> u32 {
    set.insert_full(value).0 as u32
}

/// Stands for "no mapping" where a sample's mode would be lost in an `Option`.
const UNMAPPED: [MapId; 3] = [MapId(u32::MAX), MapId(u32::MAX - 1), MapId(u32::MAX - 2)];

/// An event, a tid and an address space.
type Thread = (u32, Pid, Option<ImageId>);

struct Builder<'a> {
    replay: &'a Replay<'a>,
    kernel: &'a Kernel<'a>,
    depth: Depth,
    cursor: Cursor<'a>,
    finder: Callers<'a>,
    frames: Frames,
    has_cuts: bool,
    programs: FxHashMap<ImageId, Option<String>>,
    locations: FxIndexSet<Location>,
    contexts: FxIndexSet<Context>,
    /// Each address is resolved once; its locations are a range of `resolved`.
    addresses: FxHashMap<(MapId, ProcessAddr), (u32, u32)>,
    resolved: Vec<LocationId>,
    /// Each function is demangled once.
    functions: FxHashMap<(*const Binary, Name, u64), LocationId>,
    threads: FxHashMap<Thread, (Range<u64>, u32)>,
    recent: Recent,
}

/// The first file that an address space has code from, and that is no library.
fn program(timeline: &Timeline, image: ImageId) -> Option<String> {
    let first = timeline.lineage(timeline.image(image).leader.unwrap_or(image)).last()?;
    let records = timeline.image(first).maps.iter().map(|&id| &timeline.map(id).record);
    let files = records.filter(|record| record.backing() == Backing::File).map(|record| display_name(&record.name));
    files
        .into_iter()
        .find(|path| path.rsplit('/').next().is_some_and(|name| !name.contains(".so") && !name.starts_with('[')))
}

impl Builder<'_> {
    /// The thread's name, and for how long it has that.
    fn comm(&self, spot: &Spot, time: u64, image: Option<ImageId>) -> (Option<Name>, Range<u64>) {
        let timeline = self.replay.timeline();
        let ((comm, own), (guest, same)) =
            (timeline.comm(spot.tid, time), image.map_or((None, 0..u64::MAX), |image| self.replay.guest(image, time)));
        let comm = guest.and_then(|guest| guest.comm).or_else(|| comm.or(timeline.comm(spot.pid, time).0).cloned());
        (comm, own.start.max(same.start)..own.end.min(same.end))
    }

    fn context(&mut self, spot: &Spot, time: u64, image: Option<ImageId>) -> u32 {
        let key = (spot.event, spot.tid, image);
        if let Some((_, context)) = self.threads.get(&key).filter(|(during, _)| during.contains(&time)) {
            return *context;
        }
        let (comm, during) = self.comm(spot, time, image);
        let fallback = || if spot.tid == 0 { "swapper".into() } else { format!(":{}", spot.tid as i32) };
        let context = Context {
            event: spot.event as usize,
            pid: spot.pid,
            tid: self.depth.threads.then_some(spot.tid),
            program: image.and_then(|image| {
                self.programs.entry(image).or_insert_with(|| program(self.replay.timeline(), image)).clone()
            }),
            comm: comm.map_or_else(fallback, |comm| comm.to_string()),
            is_guest: image.is_some_and(|image| self.replay.is_guest(image)),
            container: image.and_then(|image| self.replay.container(image, time)),
        };
        let context = intern(&mut self.contexts, context);
        self.threads.insert(key, (during, context));
        context
    }

    fn unknown(&mut self, library: String, map: Option<MapId>, in_kernel: bool, reason: Reason) -> LocationId {
        let taken = Taken { watching: self.replay.was_watched(), ..self.depth.taken };
        let step = map.map_or_else(|| reason.next_step(taken).into(), |map| self.replay.next_step(map, reason, taken));
        let frame = Frame::named(if reason == Reason::Contested { CONTESTED } else { "[unknown]" }.into());
        intern(
            &mut self.locations,
            Location { frame, library, in_kernel, unknown: Some((reason, step)), is_nameless: false },
        )
    }

    #[cold]
    fn resolve(&mut self, mode: Mode, map: Option<MapId>, addr: ProcessAddr) -> Vec<LocationId> {
        let map = match (mode, map) {
            (Mode::Kernel, _) => {
                let (library, function) = self.kernel.resolve(map, addr);
                return vec![match function {
                    Ok((name, _)) => intern(
                        &mut self.locations,
                        Location {
                            frame: Frame::named(name),
                            library: library.to_string(),
                            in_kernel: true,
                            unknown: None,
                            is_nameless: false,
                        },
                    ),
                    Err(reason) => self.unknown(library.to_string(), None, true, reason),
                }];
            }
            (Mode::User, Some(map)) => map,
            _ => return vec![self.unknown("[unknown]".into(), None, false, Reason::NotMapped)],
        };
        let (style, verdicts) = (self.depth.demangle, self.replay.verdicts(map));
        let (placed, distance) = match verdicts.at(addr) {
            Ok(found) => found,
            Err(reason) => {
                return vec![self.unknown(
                    display_name(&self.replay.timeline().map(map).record.name),
                    Some(map),
                    false,
                    reason,
                )];
            }
        };
        let entry = match placed.entry(distance) {
            Ok(entry) => entry,
            Err(reason) => return vec![self.unknown(placed.name.to_string(), Some(map), false, reason)],
        };
        let located = |frame| Location {
            frame,
            library: placed.name.to_string(),
            in_kernel: false,
            unknown: None,
            is_nameless: !entry.is_named(),
        };
        if self.depth.is_by_function() {
            let function = self.functions.entry((Arc::as_ptr(&placed.binary), placed.name.clone(), entry.span.start.0));
            return vec![
                *function.or_insert_with(|| {
                    intern(&mut self.locations, located(Frame::named(placed.name_of(entry, style))))
                }),
            ];
        }
        let mut frames = placed.frames(distance, style).unwrap_or_default();
        if let (false, [innermost, .., outermost]) = (self.depth.inlined, &frames[..]) {
            let source = if self.depth.lines == Lines::Own { outermost } else { innermost };
            frames = vec![Frame { file: source.file.clone(), line: source.line, ..outermost.clone() }];
        }
        let strip = |frame: Frame| {
            if self.depth.lines != Lines::None { frame } else { Frame { file: None, line: None, ..frame } }
        };
        frames.into_iter().map(strip).map(located).map(|location| intern(&mut self.locations, location)).collect()
    }

    /// The addresses around `addr` that are one function, if all of it is one location. Functions are few enough
    /// for the processor's caches, and sampled addresses are not.
    fn function_around(&self, map: MapId, addr: ProcessAddr) -> Option<Span<ProcessAddr>> {
        let verdicts = self.depth.is_by_function().then(|| self.replay.verdicts(map))?;
        let verdict = verdicts.containing(addr)?;
        verdict.outcome.as_ref().ok()?.function_around(verdict.span, addr)
    }

    /// Appends the locations at an address.
    #[inline(always)]
    fn push(&mut self, mode: Mode, image: Option<ImageId>, addr: ProcessAddr, time: u64, stack: &mut Vec<u32>) {
        match Timeline::space(mode, image).and_then(|space| self.recent.get(space, addr, time)) {
            Some(location) => stack.push(location),
            None => self.push_new(mode, image, addr, time, stack),
        }
    }

    #[inline(never)]
    fn push_new(&mut self, mode: Mode, image: Option<ImageId>, addr: ProcessAddr, time: u64, stack: &mut Vec<u32>) {
        let space = Timeline::space(mode, image);
        let hit = space.map(|space| self.cursor.hit(space, addr, time).clone());
        let map = hit.as_ref().and_then(|hit| hit.owner);
        let function = map.filter(|_| mode == Mode::User).and_then(|map| self.function_around(map, addr));
        let alike = function.unwrap_or(Span::sized(addr, 1));
        let key = match map {
            Some(map) => (map, alike.start),
            // A broken frame pointer leads anywhere, and all such addresses are alike.
            None => (UNMAPPED[mode as usize], if mode == Mode::Kernel { addr } else { ProcessAddr(0) }),
        };
        let (start, end) = match self.addresses.get(&key) {
            Some(&range) => range,
            None => {
                let (locations, start) = (self.resolve(mode, map, addr), self.resolved.len() as u32);
                self.resolved.extend(locations);
                *self.addresses.entry(key).or_insert((start, self.resolved.len() as u32))
            }
        };
        let locations = &self.resolved[start as usize..end as usize];
        stack.extend(locations);
        if let (&[location], Some(space), Some(hit @ Hit { owner: Some(_), .. })) = (locations, space, hit) {
            let mut code = Lifetime { owner: Some(location), span: alike, during: 0..u64::MAX };
            code.narrow(&hit);
            self.recent.insert(space, addr, code);
        }
    }

    /// Appends the start of a stack at a spot to `key`.
    fn locate(&mut self, spot: &Spot, time: u64, key: &mut Vec<u32>) -> Option<ImageId> {
        let image = self.cursor.image(spot.pid, time);
        key.extend([self.context(spot, time, image), WHOLE]);
        self.push(spot.mode, image, spot.addr, time, key);
        image
    }

    /// Whether the samples at a spot all mean the same, so that one can stand for all.
    fn is_steady(&mut self, spot: &Spot, tally: &Tally) -> bool {
        let image = self.cursor.image(spot.pid, tally.first);
        self.context(spot, tally.first, image);
        self.cursor.is_steady(spot, tally) && self.threads[&(spot.event, spot.tid, image)].0.contains(&tally.last)
    }

    /// Appends the sample's stack to `key`, as one of `event`.
    fn describe(&mut self, sample: &Sample<'_>, event: usize, key: &mut Vec<u32>) {
        let (time, start) = (sample.time.min(LATEST), key.len());
        let image = self.locate(&Spot { event: event as u32, ..Spot::of(sample) }, time, key);
        if !self.depth.callers {
            return;
        }
        let mut frames = std::mem::take(&mut self.frames);
        if let Some(cut) = self.finder.find(sample, image, &mut self.cursor, &mut frames) {
            (key[start + 1], self.has_cuts) = (cut as u32, true);
        }
        for &(mode, addr) in &frames[1..] {
            self.push(mode, image, addr, time, key);
        }
        self.frames = frames;
    }
}

/// The times of the first and the last sample.
fn sample_times(session: &Session) -> Option<RangeInclusive<u64>> {
    let timed = session.spots.roughly().map(|(_, tally)| tally).filter(|tally| tally.last < LATEST);
    Some(timed.clone().map(|tally| tally.first).min()?..=timed.map(|tally| tally.last).max()?)
}

/// Reads the tables that the samples will need, side by side.
fn load_symbols(replay: &Replay<'_>, kernel: &Kernel<'_>) {
    let (outline, mut started) = (Outline::of(&replay.session), FxHashSet::default());
    rayon::in_place_scope(|scope| {
        for (&map, &addr) in &outline.mappings {
            let binary = replay.verdicts(map).at(addr).map(|(placed, _)| placed.binary.clone());
            if let Some(binary) = binary.ok().filter(|binary| started.insert(Arc::as_ptr(binary))) {
                scope.spawn(move |_| _ = binary.table());
            }
        }
        if outline.has_kernel {
            kernel.load();
        }
    });
}

pub(crate) fn build(
    recording: &Recording,
    replay: &Replay<'_>,
    kernel: &Kernel<'_>,
    depth: Depth,
    wanted: Option<&Times>,
) -> Result<Profile> {
    let (session, timeline) = (&replay.session, replay.timeline());
    let (layouts, times) = (&session.facts.events, sample_times(session));
    let ranges = match (wanted, &times) {
        (Some(_), None) if session.samples > 0 => {
            return Err(Error::new(format!("--time needs timestamps, and {} has none", recording.name))
                .help("record with `perf record --timestamp`"));
        }
        _ => wanted.zip(times.as_ref()).map(|(wanted, all)| wanted.within(all)),
    };
    let has_callers = depth.callers && layouts.list.iter().any(Event::has_callers);
    let (addresses, resolved, functions, threads, frames, programs, recent) = Default::default();
    let (cursor, finder, locations, contexts) =
        (replay.cursor(), Callers::new(replay), FxIndexSet::default(), FxIndexSet::default());
    let depth = Depth { callers: has_callers, ..depth };
    let mut builder = Builder {
        replay,
        kernel,
        depth,
        cursor,
        finder,
        has_cuts: false,
        frames,
        programs,
        locations,
        contexts,
        addresses,
        resolved,
        functions,
        threads,
        recent,
    };
    let total = |event: &Event| EventTotal {
        name: event.name.clone(),
        is_time: event.is_time,
        weight: Weight::default(),
        kept: Weight::default(),
    };
    let mut events: Vec<_> = session.facts.events.list.iter().map(total).collect();
    let needs_each = has_callers || ranges.is_some() || layouts.list.iter().any(|event| event.has(field::READ));
    load_symbols(replay, kernel);
    let (read, stacks) = stacks::add_up(|stacks| {
        let take = |spot: &Spot, tally: &Tally| {
            let (is_steady, weight) =
                (builder.is_steady(spot, tally), Weight { period: tally.period, samples: tally.samples });
            if is_steady {
                events[spot.event as usize].weight += weight;
                stacks.add(weight, |key| _ = builder.locate(spot, tally.first, key));
            }
            is_steady
        };
        let unsteady = if needs_each { Unsteady::All } else { session.spots.take_steady(take) };
        if unsteady.is_none() {
            return Ok(());
        }
        let mut counters = Counters::default();
        recording.for_each_sample(session, "resolving", |sample, _| {
            counters.split(sample, layouts, |event, period| {
                let is_wanted = ranges.as_ref().is_none_or(|all| all.iter().any(|range| range.contains(&sample.time)));
                if is_wanted && unsteady.has(sample) {
                    events[event].weight += Weight { period, samples: 1 };
                    stacks.add(Weight { period, samples: 1 }, |key| builder.describe(sample, event, key));
                }
            });
        })
    });
    read?;
    events.iter_mut().for_each(|event| event.kept = event.weight);
    // Newer perf repeats at the end, as lost samples, what the kernel reported as lost records.
    let lost = timeline.lost_records.max(timeline.lost_samples);
    let (first, last) = session.window.unwrap_or_default();
    let ranges = ranges.unwrap_or(vec![first..=last]);
    let clamped = ranges.iter().map(|range| ((*range.start()).clamp(first, last), (*range.end()).clamp(first, last)));
    let duration = clamped.clone().map(|(start, end)| end.saturating_sub(start) as i64).fold(0, i64::saturating_add);
    let started = session.written.saturating_sub(clamped.map(|(start, _)| (last - start) as i64).max().unwrap_or(0));
    Ok(Profile {
        started,
        duration,
        events,
        locations: builder.locations.into_iter().collect(),
        contexts: builder.contexts.into_iter().collect(),
        stacks,
        has_callers,
        has_cuts: builder.has_cuts,
        lost,
        times,
    })
}
