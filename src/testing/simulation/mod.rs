//! Checks the resolver and the plan against the truth, in invented histories.
//!
//! A [`Story`] is a seeded series of steps: processes fork, exec and load libraries, files are replaced, and perf and
//! our scans look on. The steps change a [`world::World`], which knows the build behind every mapping. A model of perf
//! ([`perf::Perf`]) writes the recording, and [`Simulated`] gives the real resolver its evidence. Each sample is then a
//! [`Case`], whose [`Outcome`] compares the name that it got with the truth. `real` checks the model of perf against
//! real recordings.
//!
//! `HISTORIES=1000000 cargo test --release --lib simulation -- --nocapture` tries more of them.

mod builds;
mod case;
mod dice;
mod evidence;
mod perf;
mod real;
mod story;
mod world;

use crate::inject::plan::{Action, Planner, ReadWhere};
use crate::perfdata::recording::{Usage, UsageCounter};
use crate::resolve::Resolver;
use builds::Build;
use case::{Case, Named, Outcome};
use evidence::Simulated;
use perf::our_time;
use rayon::prelude::*;
use std::collections::BTreeMap;
use std::rc::Rc;
use story::{FinishedRecording, Story};

/// What became of the samples of some histories.
#[derive(Default)]
struct Outcomes {
    samples: BTreeMap<Outcome, u64>,
    /// The shortest history that shows each kind of fault.
    faults: BTreeMap<Outcome, String>,
}

impl Outcomes {
    fn count(&self, outcome: Outcome) -> u64 {
        self.samples.get(&outcome).copied().unwrap_or(0)
    }

    fn merge(mut self, more: Self) -> Self {
        for (outcome, count) in more.samples {
            *self.samples.entry(outcome).or_default() += count;
        }
        for (fault, report) in more.faults {
            let known = self.faults.get(&fault);
            if known.is_none_or(|known| report.len() < known.len()) {
                self.faults.insert(fault, report);
            }
        }
        self
    }
}

/// Which mappings have samples, if the recording's counts alone can tell.
fn usage(resolver: &Resolver<'_>) -> Option<Usage> {
    let counter = UsageCounter::of_sample_counts(&resolver.session, &mut resolver.cursor());
    if counter.needs_samples() {
        return None;
    }
    Some(Usage {
        is_complete: true,
        ..counter.finish()
    })
}

/// All that is needed to understand a fault: the sample, its name, and each step of the history.
fn describe(seed: u64, story: &Story, case: &Case<'_>, named: Option<Named>) -> String {
    let mut report = format!(
        "history {seed}: {} of pid {} at {} is {:?}, resolved as {named:?}",
        case.mapping().path,
        case.sample.pid,
        our_time(case.sample.time) / 1000,
        case.truth()
    );
    for (time, step) in &story.steps {
        report += &format!("\n{:9} {step:?}", time / 1000);
    }
    report
}

fn try_history(seed: u64) -> Outcomes {
    let mut story = dice::invent_story(seed);
    let FinishedRecording { perf, session } = story.recording.take().unwrap();
    let recording_end = session.window.map_or(0, |(_, last)| our_time(last));
    let resolver = Resolver::new(session, Rc::new(Simulated::new(&story.world, &story.cache)));
    let choice =
        Planner::default().choose(&resolver, usage(&resolver).as_ref(), None, ReadWhere::Here);
    let timeline = resolver.timeline();

    let mut outcomes = Outcomes::default();
    for sample in &perf.samples {
        let addr = story.world.mappings[sample.mapping].addr;
        let space = timeline.space_at(sample.pid, sample.time).0.unwrap();
        let id = timeline.lookup(space, addr, sample.time).owner.unwrap();
        let stated_id = resolver.stated_build_id(&timeline.map(id).record);
        let named = resolver
            .resolutions(id)
            .binaries()
            .next()
            .map(|binary| Named {
                build: Build::of(binary.elf().unwrap()),
                proof: binary.proof,
            });
        let by_perf = match choice.actions[&id] {
            Action::Keep => perf::reads(&story.world, &story.cache, sample, stated_id),
            Action::Identify(own) => perf::reads(&story.world, &story.cache, sample, Some(own)),
            Action::HandOver => named.map(|named| named.build),
            Action::Hide => None,
        };

        let case = Case {
            story: &story,
            perf: &perf,
            sample,
            stated_id,
            recording_end,
        };
        let outcome = case.outcome(named, by_perf);
        if outcome.is_fault() {
            outcomes
                .faults
                .insert(outcome, describe(seed, &story, &case, named));
        }
        *outcomes.samples.entry(outcome).or_default() += 1;
    }
    outcomes
}

#[test]
fn no_name_is_wrong_and_what_a_scan_saw_is_named() {
    let histories = std::env::var("HISTORIES").map_or(5000, |count| count.parse().unwrap());
    let outcomes = (0..histories)
        .into_par_iter()
        .map(try_history)
        .reduce(Outcomes::default, Outcomes::merge);
    println!("{:#?}", outcomes.samples);
    for (fault, report) in &outcomes.faults {
        println!("{fault:?}: {report}");
    }
    assert!(outcomes.faults.is_empty(), "{:?}", outcomes.faults.keys());
    assert!(outcomes.count(Outcome::MarkedRight) > 10 * outcomes.count(Outcome::MarkedWrong));
    assert!(
        outcomes.count(Outcome::Right) > 2 * histories && outcomes.count(Outcome::Unnamed) > 0,
        "the histories are too tame"
    );
}
