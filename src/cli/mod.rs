//! From the command line to a command, and from its outcome to an exit status.

mod arguments;
mod values;

use crate::env::{Env, Settings};
use crate::error::{Error, ErrorKind, Result};
use crate::evidence::kernel::KernelFlags;
use crate::locate::Flags;
use crate::log::{self, Level};
use crate::ops::record::sampler::{CallGraph, Rate};
use crate::ops::{self, Outcome};
use crate::output::{Format, Key};
use crate::process::cgroup::Cgroup;
use crate::process::procfs::Proc;
use crate::process::select::Selector;
use crate::process::wanted::Wanted;
use crate::profile::filter::Filter;
use crate::store::gc::Policy;
use crate::store::perf_cache::PerfCache;
use crate::store::perf_map::Access;
use crate::text::shell_word;
use crate::watch::Upkeep;
use arguments::{Cli, Command, Common, KernelFiles, Map, MapAccess, Report, Retention, Select};
use clap::{CommandFactory, Parser, ValueEnum};
use std::process::ExitCode;
use std::time::Duration;

/// The command line's definition, for man pages.
pub fn command() -> clap::Command {
    Cli::command()
}

/// Runs the program.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let Common { json, strict, quiet, verbose, .. } = cli.common;
    log::enable(
        if verbose > 0 {
            Level::Debug
        } else if quiet {
            Level::Warning
        } else {
            Level::Info
        },
        json,
    );
    crate::sys::process::prepare();
    ExitCode::from(match run(cli) {
        Ok(Outcome::Incomplete) if strict => 3,
        Ok(Outcome::Complete | Outcome::Incomplete) => 0,
        Ok(Outcome::Mismatch) => 3,
        Ok(Outcome::Like(status)) => crate::sys::process::mirror(status),
        Err(error) if error.kind == ErrorKind::BrokenPipe => 0,
        Err(error) => {
            log::error(&error);
            if error.kind == ErrorKind::Usage { 2 } else { 1 }
        }
    })
}

impl Select {
    fn is_empty(&self) -> bool {
        self.pid.is_empty()
            && self.cgroup.is_empty()
            && self.container.is_empty()
            && self.pod.is_empty()
            && self.name.is_empty()
            && !self.all
    }

    fn selector(self) -> Result<Selector> {
        let cgroups = self.cgroup.iter().map(|path| Cgroup::find(&Proc::open(None)?, path)).collect::<Result<_>>()?;
        Ok(Selector {
            pids: self.pid,
            cgroups,
            wanted: Wanted { containers: self.container, pods: self.pod },
            runtime_roots: self.runtime_root,
            names: self.name,
            all: self.all,
        })
    }

    /// `otherwise` names what else the command could have been given.
    fn required(self, otherwise: &str) -> Result<Selector> {
        if self.is_empty() {
            return Err(Error::usage("no process is given")
                .help(format!("give --pid, --cgroup, --container, --pod, --name or --all{otherwise}")));
        }
        self.selector()
    }
}

impl MapAccess {
    fn access(&self) -> Access {
        let (owner, group) = self.map_owner.unwrap_or_default();
        Access { mode: self.map_mode.unwrap_or(Access::default().mode), owner, group }
    }
}

impl Retention {
    fn policy(&self, map_age: Duration, dry_run: bool) -> Policy {
        Policy { max_age: self.max_age, max_size: self.max_size, map_age, dry_run }
    }
}

impl From<KernelFiles> for KernelFlags {
    fn from(files: KernelFiles) -> Self {
        Self { vmlinux: files.vmlinux, kallsyms: files.kallsyms }
    }
}

impl Report {
    fn request(self, json: bool) -> ops::report::Request {
        let is_comparison = self.baseline.is_some();
        ops::report::Request {
            format: match self.format {
                None | Some(Format::Table) if json => Format::Json,
                format => format.or(Format::of_file(&self.output)).unwrap_or_default(),
            },
            input: self.input.input,
            baseline: self.baseline,
            output: self.output,
            event: self.event,
            sort: match self.sort[..] {
                [] if is_comparison => vec![Key::Symbol],
                [] => vec![Key::Comm, Key::Dso, Key::Symbol],
                _ => self.sort,
            },
            times: self.time,
            filter: Filter {
                comms: self.comms,
                pids: self.pid,
                tids: self.tid,
                wanted: Wanted { containers: self.container, pods: self.pod },
                libraries: self.dsos,
                symbols: self.symbols,
                focus: self.focus,
                ignore: self.ignore,
            },
            children: self.children || !(self.no_children || is_comparison),
            inlined: self.inline,
            lines: self.lines,
            limit: self.percent_limit,
            kernel: self.kernel.into(),
        }
    }
}

impl Common {
    fn settings(self, command: Option<&Command>) -> Settings {
        let merge = match command {
            Some(Command::Inject { merge, .. } | Command::Pack { merge, .. }) => merge.merge.clone(),
            Some(Command::Report(report)) => report.merge.merge.clone(),
            _ => Vec::new(),
        };
        let flags =
            Flags { siblings: self.binary_ns, binaries: self.binary, symfs: self.symfs, debug_dirs: self.debug_dir };
        Settings {
            flags,
            proc: self.proc,
            store: self.store,
            buildid_dir: self.buildid_dir,
            demangle: self.demangle,
            merge,
        }
    }
}

/// The options that a later `inject` cannot learn from a snapshot, as they would be typed.
fn shared_options(settings: &Settings, saved: bool) -> String {
    let mut options = Vec::new();
    for (flag, path) in [("store", &settings.store), ("buildid-dir", &settings.buildid_dir), ("proc", &settings.proc)] {
        options.extend(path.iter().map(|path| (flag, shell_word(path))));
    }
    let style = settings.demangle.to_possible_value().filter(|_| settings.demangle != Default::default());
    options.extend(style.map(|style| ("demangle", style.get_name().into())));
    if !saved {
        let Flags { siblings, binaries, symfs, debug_dirs } = &settings.flags;
        options.extend(
            siblings.iter().map(|sibling| ("binary-ns", format!("{}:{}", sibling.pid, shell_word(&sibling.path)))),
        );
        for (flag, paths) in [("binary", binaries), ("symfs", symfs), ("debug-dir", debug_dirs)] {
            options.extend(paths.iter().map(|path| (flag, shell_word(path))));
        }
    }
    options.into_iter().map(|(flag, value)| format!(" --{flag} {value}")).collect()
}

fn map(settings: &Settings, map: Map, json: bool) -> Result<Outcome> {
    let access = map.access.access();
    if let Some(bias) = map.base {
        let ([binary], Some(output)) = (&settings.flags.binaries[..], &map.output) else {
            return Err(Error::usage("--base takes one --binary and an output")
                .help("perfmap-gen --binary FILE --base ADDR -o -"));
        };
        return ops::map::from_file(&Env::new(settings)?, binary, bias, output, access);
    }
    let (selector, save) = (map.select.required(", or --binary with --base")?, !map.no_save);
    let request = ops::map::Request {
        selector,
        output: map.output,
        access,
        save,
        merge: map.merge,
        json,
        shared_options: shared_options(settings, save),
    };
    ops::map::run(&Env::new(settings)?, &request)
}

fn run(cli: Cli) -> Result<Outcome> {
    let (json, settings) = (cli.common.json, cli.common.settings(cli.command.as_ref()));
    let Some(command) = cli.command else { return map(&settings, cli.map, json) };
    let Map { select, output, base, merge, no_save, access } = &cli.map;
    if !select.is_empty()
        || output.is_some()
        || base.is_some()
        || !merge.is_empty()
        || *no_save
        || access.map_mode.is_some()
        || access.map_owner.is_some()
    {
        return Err(Error::usage("an option of the map command stands before another command")
            .help("put options such as --pid and -o after the command's name"));
    }
    let env = || Env::new(&settings);
    match command {
        Command::Explain { input: Some(input), .. } => ops::explain::recording(&settings, &input, json),
        Command::Explain { select, .. } => {
            ops::explain::process(&env()?, &select.required(", or a recording with -i")?, json)
        }
        Command::Inject { input, output, mode, .. } => {
            ops::inject::run(&env()?, &input.input, output.as_deref(), mode, json)
        }
        Command::Perf { select, arguments } => ops::perf::run(&settings, select.selector()?, arguments),
        Command::Pack { input, output, symbols_only, .. } => {
            ops::pack::pack(&env()?, &input.input, &output, symbols_only, json)
        }
        Command::Unpack { pack, output } => {
            ops::pack::unpack(&PerfCache::new(settings.buildid_dir.as_deref()), &pack, &output, json)
        }
        Command::Watch(watch) => {
            // A recording that is still going on may need the map of a process that has ended.
            let pruning = Some(watch.retention.policy(watch.retention.max_age, false));
            let upkeep = Upkeep {
                maps: (!watch.no_map).then(|| watch.access.access()),
                pruning,
                metrics: watch.metrics_file,
                narrate: true,
            };
            let selector = watch.select.required("")?;
            ops::watch::run(
                &env()?,
                ops::watch::Request {
                    selector,
                    upkeep,
                    once: watch.once,
                    interval: watch.interval,
                    inject_dir: watch.inject_dir,
                },
            )
        }
        Command::Gc { retention, cache, dry_run } => {
            ops::gc::run(&env()?, retention.policy(Duration::ZERO, dry_run), cache, json)
        }
        Command::Record(record) => {
            let request = ops::record::Request {
                selector: if record.command.is_empty() {
                    record.select.required(", or a command after --")?
                } else {
                    record.select.selector()?
                },
                events: record.event,
                rate: record.count.map_or(Rate::Hertz(record.freq), Rate::Period),
                call_graph: record.call_graph.or(record.frame_pointers.then_some(CallGraph::FramePointers)),
                pages: record.mmap_pages,
                duration: record.duration,
                output: record.output,
                command: record.command,
                json,
            };
            ops::record::run(&env()?, &request)
        }
        Command::Report(report) => ops::report::run(&settings, report.request(json)),
        Command::Parity { input, threshold, stacks, kernel } => {
            let request = ops::parity::Request { input: input.input, threshold, stacks, kernel: kernel.into(), json };
            ops::parity::run(&env()?, &request)
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "perfmap-gen", &mut script);
            ops::print(&String::from_utf8_lossy(&script)).map(|()| Outcome::Complete)
        }
    }
}
