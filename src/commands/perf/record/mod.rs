//! `perfmap-gen perf record`: does what `watch` does while perf runs, and then what `inject` does.
//!
//! [`RecordedProcesses`] works out which processes perf will sample, so that they are the ones that are scanned.
//! [`PerfRunner`] starts perf and runs the tracker until perf ends. A recording that goes to standard output is
//! rewritten on its way there, by [`output`]. Files are rewritten in place afterwards, and [`unfinished`] deals
//! with those that Ctrl-C leaves.
//!
//! The `record` of perf's other commands goes the same way. That of `sched` has one more step, in [`sched`].

mod output;
mod processes;
mod sched;
mod unfinished;

use super::invocation::Invocation;
use super::selection::{STARTING_AGAIN, drop_ended_pids};
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::log;
use crate::base::text::count;
use crate::capture::env::Env;
use crate::capture::evidence::Resolvers;
use crate::capture::watch::{self, Tracker, Upkeep, WHILE_RECORDING};
use crate::commands::{Outcome, catch_signals};
use crate::inject::{self, Route, Selection, launch};
use crate::perfdata::command_line::arguments::Arguments;
use crate::perfdata::command_line::options::{OUTPUT, QUIET};
use crate::proc::select::Selector;
use crate::resolve::Resolver;
use crate::sys::clock;
use crate::sys::process::Signals;
use output::{PipedOutput, files_written_since, pass_through};
use processes::RecordedProcesses;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;
use unfinished::Unfinished;

/// A file's times come from a coarse clock, which lags behind the wall clock by up to a tick.
const FILE_TIME_LAG: i64 = clock::SECOND / 50;

pub(super) fn run(env: &Env, selector: Selector, mut perf: Invocation) -> Result<Outcome> {
    let has_our_selector = !selector.is_empty();
    let mut output = perf
        .arguments
        .recording_path(OUTPUT, rustix::stdio::stdout());
    let mut recorded = RecordedProcesses::find(env, selector, &mut perf, &output)?;
    let selection = recorded.selection.take();
    if let Some(Selection { unfiltered, .. }) = &selection
        && *unfiltered != output
    {
        output = unfiltered.clone();
        perf.arguments.set(OUTPUT, output.as_os_str());
    }
    let signals = catch_signals()?;
    // If this fails, so does the injection after the recording, which says why.
    _ = env.cache.create();

    let runner = PerfRunner {
        env,
        signals: &signals,
        output: &output,
        selection: selection.as_ref(),
        samples_workload: !recorded.has_targets,
        may_drop_pids: has_our_selector,
        started: clock::wall() - FILE_TIME_LAG,
    };
    let selector = std::mem::take(&mut recorded.selector);
    let processes = std::mem::take(&mut recorded.running);
    let started = runner.started;
    let unfinished = Unfinished::new(&output, started, selection.as_ref(), recorded.sched.take());
    std::thread::scope(|scope| {
        // The kernel takes a while to list its symbols, so that is done while perf runs. A failure is reported later.
        let mut saving_kallsyms = None;
        if output != Path::new("-") {
            saving_kallsyms = Some(scope.spawn(|| env.save_kallsyms()));
        }
        // Once perf has ended, a further Ctrl-C ends us too.
        let mut interruptible = None;
        let exit = watch::with_tracker(
            env,
            selector,
            Upkeep::default(),
            WHILE_RECORDING,
            |tracker| {
                tracker.listen(&processes, runner.samples_workload);
                tracker.add_quickly(&processes);
                drop(processes);
                let exit = runner.run_until_started(tracker, &mut perf);
                interruptible = signals
                    .end_at_next_request(scope, Duration::ZERO, || unfinished.abandon(env))
                    .ok();
                exit
            },
        );
        // This comes before any error is returned, so that no file is left with the events of other processes.
        unfinished.limit_to_selected_tasks()?;
        let exit = exit?;

        // Under sudo, perf has added directories that root owns to a user's cache.
        if let Ok(cache) = env.cache.create() {
            _ = cache.give_subdirectories();
        }
        if let Err(error) = exit.piped {
            if exit.status.success() {
                return Err(error);
            }
            if error.kind != ErrorKind::BrokenPipe {
                log::error(&error);
            }
        }
        if let Some(Ok(Err(error))) = saving_kallsyms.map(|thread| thread.join())
            && !unfinished.files().is_empty()
        {
            log::warn_error(&error);
        }
        if let Ok(store) = env.store() {
            store.warn_of_lost_files();
        }
        let injected = inject_files(
            env,
            &unfinished,
            &recorded,
            started,
            perf.arguments.has(QUIET),
        );
        if exit.status.success() {
            injected?;
        }
        Ok(Outcome::ChildExited(exit.status))
    })
}

/// How one run of perf ended.
struct PerfExit {
    status: ExitStatus,
    /// An error means that what we wrote to standard output is not whole.
    piped: Result<PipedOutput>,
}

struct PerfRunner<'a> {
    env: &'a Env,
    signals: &'a Signals,
    output: &'a Path,
    selection: Option<&'a Selection>,
    /// If perf has another target, its workload only sets the length of the recording.
    samples_workload: bool,
    /// Whether any pids in `--pid` come from our selector, and not from the user.
    may_drop_pids: bool,
    /// The earliest modification time that a file from this perf can have.
    started: i64,
}

impl PerfRunner<'_> {
    /// If perf does not start because a selected process has ended, it is started again without that one.
    fn run_until_started(
        &self,
        tracker: &mut Tracker<'_>,
        perf: &mut Invocation,
    ) -> Result<PerfExit> {
        self.drop_ended_pids(&mut perf.arguments);
        loop {
            let mut command = perf.command(self.env);
            if self.output == Path::new("-") {
                command.stdout(Stdio::piped());
            }
            let exit = self.run_once(tracker, &mut command)?;
            if !self.failed_to_start(&exit) || !self.drop_ended_pids(&mut perf.arguments) {
                return Ok(exit);
            }
            log::info(STARTING_AGAIN);
        }
    }

    fn failed_to_start(&self, exit: &PerfExit) -> bool {
        exit.status.code().is_some_and(|code| code != 0)
            && matches!(exit.piped, Ok(PipedOutput::Nothing))
            && files_written_since(self.output, self.started).is_empty()
    }

    fn drop_ended_pids(&self, arguments: &mut Arguments) -> bool {
        self.may_drop_pids && drop_ended_pids(self.env, arguments)
    }

    /// Runs perf to its end. Meanwhile this thread runs the tracker, and another passes perf's output on.
    fn run_once(&self, tracker: &mut Tracker<'_>, command: &mut Command) -> Result<PerfExit> {
        let env = self.env;
        let selection = self.selection;
        let mut perf = launch::spawn(env, command, None)?;
        self.signals.forward_to(Some(perf.id()));
        tracker.follow_children_of(perf.id(), self.samples_workload);
        std::thread::scope(|scope| {
            // A process may have ended by the time its samples come, and then only the store knows it.
            let flush = tracker.flusher();
            let mut passing = None;
            if let Some(stream) = perf.stdout.take() {
                let pass = move || pass_through(env, stream, selection, &flush);
                passing = Some(scope.spawn(pass));
            }
            let status = self.track_until_exit(tracker, &mut perf)?;
            self.signals.forward_to(None);
            let piped = match passing.map(|thread| thread.join()) {
                None => Ok(PipedOutput::Nothing),
                Some(Ok(piped)) => piped,
                Some(Err(_panic)) => Err(Error::new("cannot pass perf's output on")),
            };
            Ok(PerfExit { status, piped })
        })
    }

    fn track_until_exit(&self, tracker: &mut Tracker<'_>, perf: &mut Child) -> Result<ExitStatus> {
        loop {
            // This only takes the pending signals. perf gets them too, and we go on until it ends.
            self.signals.stop_requested();
            if let Some(status) = perf.try_wait().context(|| "cannot wait for perf".into())? {
                return Ok(status);
            }
            tracker.step(&[self.signals.as_fd()], WHILE_RECORDING);
        }
    }
}

/// Rewrites the files that perf has written. A file that only lacks our names is as good as perf's own, so that
/// failure is just reported. One that has other processes than the selected ones is not what was asked for.
fn inject_files(
    env: &Env,
    unfinished: &Unfinished<'_>,
    recorded: &RecordedProcesses,
    started: i64,
    is_quiet: bool,
) -> Result<()> {
    let mut files = unfinished.files();
    let selection = unfinished.selection;
    if let Some(selection) = selection {
        for path in files.extract_if(.., |path| selection.remove_if_headless(path)) {
            log::warn(format!(
                "{} is removed, since it lists other processes and perf did not get to make it readable",
                path.display()
            ));
        }
    }
    let mut resolvers = Resolvers::new(env);
    for path in &files {
        let check = |resolver: &Resolver<'_>| {
            if Some(path) == files.last() {
                recorded.warn_of_missed_stubs(resolver.timeline(), started);
            }
            Ok(())
        };
        let injected = inject::in_place(&mut resolvers, path, Route::Cache, selection, check);
        unfinished.note_finished(path);
        let current_path = match selection {
            Some(selection) if !path.exists() => selection.destination_of(path),
            _ => path.clone(),
        };
        let name = current_path.display();
        match injected {
            Ok(summary) if summary.samples == 0 && recorded.children_left_out > 0 => {
                log::warn(format!(
                    "{name} has no samples: the process was idle, and -p leaves out its {}; select with \
                     `perfmap-gen perf --pid` or `--container`, which take them too",
                    count(recorded.children_left_out, "child process")
                ));
            }
            Ok(summary) if summary.samples > 0 && is_quiet => {}
            Ok(summary) => summary.tell(&name.to_string()),
            Err(error) => log::error(&error.detail(format!("{name} is as perf left it"))),
        }
    }
    if let Some(selection) = selection
        && let Some(path) = files.iter().find(|path| !selection.has_published(path))
    {
        let destination = selection.destination_of(path);
        return Err(Error::new(format!(
            "no recording of only the selected processes was written to {}",
            destination.display()
        )));
    }
    Ok(())
}
