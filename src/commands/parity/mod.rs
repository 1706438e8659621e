//! `perfmap-gen parity`: compares our name for each sample with stock perf's.
//!
//! [`PerfScript`] runs `perf script` and collects the names that it prints. The [`Comparer`] decides whether our name
//! and perf's agree for one address. [`SampleParity`] sums that up over the sampled addresses and, with `--stacks`,
//! [`StackParity`] over the call chains.

mod compare;
mod samples;
mod script;
mod stacks;

use super::{Outcome, print, print_json};
use crate::base::error::{Error, Result};
use crate::capture::env::Env;
use crate::capture::evidence;
use crate::capture::evidence::kernel::{Kernel, KernelFlags};
use crate::perfdata::attr::field::TIME;
use crate::perfdata::recording::Recording;
use crate::sys::atomic::OutputFile;
use compare::Comparer;
use samples::SampleParity;
use script::{PerfNames, PerfScript};
use stacks::StackParity;
use std::path::PathBuf;

pub(super) struct ParityOptions {
    pub input: PathBuf,
    /// The percentage of samples for which perf may have a name that we lack, or a different one.
    pub threshold: f64,
    pub stacks: bool,
    pub kernel: KernelFlags,
    pub json: bool,
}

pub(super) fn run(env: &Env, options: &ParityOptions) -> Result<Outcome> {
    if OutputFile::is_stream(&options.input) {
        return Err(
            Error::usage("parity reads the recording twice, so it needs a file")
                .help("save the stream, and give its name to -i"),
        );
    }
    let (recording, session) = Recording::open(&options.input)?;
    let resolver = evidence::resolver(env, &recording, session)?;
    let events = &resolver.session.facts.events.list;
    let has_times = events.iter().all(|event| event.has(TIME));
    if options.stacks && !has_times {
        return Err(Error::new(
            "--stacks tells samples apart by their times, and the recording has none",
        )
        .help("record with `perf record --timestamp`"));
    }
    let kernel = Kernel::new(env, &resolver, &options.kernel)?;
    let mut comparer = Comparer::new(env.demangle, &resolver, kernel);

    let perf = PerfScript {
        env,
        input: &options.input,
        kernel: &options.kernel,
    };
    let mut names = PerfNames::default();
    let perf_samples = perf.samples(has_times, &mut names)?;
    let mut stacks = None;
    if options.stacks {
        let perf_stacks = perf.stacks(&mut names)?;
        let parity = StackParity::of(&recording, &mut comparer, &perf_stacks, &names)?;
        stacks = Some(parity);
    }
    let samples = SampleParity::of(&recording, &mut comparer, &perf_samples, &names)?;
    print_result(&samples, stacks.as_ref(), options.json)?;

    let mut mismatch_percent = samples.mismatch_percent;
    if let Some(stacks) = &stacks {
        mismatch_percent = mismatch_percent.max(stacks.mismatch_percent);
    }
    if mismatch_percent > options.threshold {
        Ok(Outcome::Mismatch)
    } else {
        Ok(Outcome::Complete)
    }
}

fn print_result(samples: &SampleParity, stacks: Option<&StackParity>, json: bool) -> Result<()> {
    if json {
        return print_json(&serde_json::json!({
            "samples": samples.total,
            "counts": samples.counts,
            "mismatch_percent": samples.mismatch_percent,
            "examples": samples.examples,
            "stacks": stacks,
        }));
    }
    let mut text = samples.text();
    if let Some(stacks) = stacks {
        text += &stacks.text();
    }
    print(&text)
}
