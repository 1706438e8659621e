//! Turns parsed options into the types that the rest of the crate works with, and fills in the defaults that depend
//! on other options.

use super::arguments::InputArgs;
use super::arguments::{
    Command, CommonArgs, KernelArgs, MapAccessArgs, MapArgs, RecordArgs, ReportArgs, RetentionArgs,
    SelectorArgs, WatchArgs,
};
use crate::base::error::{Error, Result};
use crate::base::log::Level;
use crate::base::text::{shell_word, without_credentials};
use crate::capture::env::{Settings, Typed};
use crate::capture::evidence::kernel::KernelFlags;
use crate::capture::locate::Flags;
use crate::capture::watch::{MAP_GRACE, Upkeep};
use crate::commands::inputs::Inputs;
use crate::commands::record::RecordOptions;
use crate::commands::record::event::{CallGraph, Rate, Sampling};
use crate::commands::report::{self, ReportOptions};
use crate::proc::cgroup::Cgroup;
use crate::proc::procfs::Proc;
use crate::proc::select::Selector;
use crate::proc::wanted::WantedContainers;
use crate::report::clock;
use crate::report::output::{Format, SortKey};
use crate::report::profile::filter::Filter;
use crate::store::DEFAULT_MAX_SIZE;
use crate::store::gc::Policy;
use crate::store::perf_map::Access;
use crate::symbols::demangle::Demangle;
use clap::ValueEnum;
use std::fmt::Write;
use std::ops::Range;
use std::time::Duration;

impl CommonArgs {
    pub fn log_level(&self) -> Level {
        if self.verbose > 0 {
            Level::Debug
        } else if self.quiet {
            Level::Warning
        } else {
            Level::Info
        }
    }

    pub fn settings(self, command: Option<&Command>) -> Settings {
        let merge = match command {
            Some(Command::Inject { merge, .. } | Command::Pack { merge, .. }) => {
                merge.merge.clone()
            }
            Some(Command::Report(report)) => report.merge.merge.clone(),
            _ => Vec::new(),
        };
        let max_size = match command {
            Some(Command::Watch(_) | Command::Gc { .. }) => {
                self.max_size.or(Some(DEFAULT_MAX_SIZE))
            }
            _ => self.max_size,
        };
        let flags = Flags {
            siblings: self.binary_ns,
            binaries: self.binary,
            symfs: self.symfs,
            images: self.image,
            debug_dirs: self.debug_dir,
            debug_servers: self.debuginfod,
        };
        let mut settings = Settings {
            flags,
            proc: self.proc,
            store: self.store,
            max_size,
            buildid_dir: self.buildid_dir,
            demangle: self.demangle,
            merge,
            typed: Typed::default(),
        };
        let mut arguments = Vec::new();
        for argument in std::env::args_os().skip(1) {
            // The advice goes into reports, which people share.
            arguments.push(shell_word(without_credentials(&argument.to_string_lossy())));
        }
        settings.typed = Typed {
            arguments: arguments.join(" "),
            for_inject: options_for_inject(&settings, true),
        };
        settings
    }
}

/// The options that a later `inject` must be given too, as they would be typed, each after a space.
pub(super) fn options_for_inject(settings: &Settings, saves_snapshot: bool) -> String {
    let mut text = String::new();
    for (option, path) in [
        ("--store", &settings.store),
        ("--buildid-dir", &settings.buildid_dir),
        ("--proc", &settings.proc),
    ] {
        if let Some(path) = path {
            _ = write!(text, " {option} {}", shell_word(path));
        }
    }
    if settings.demangle != Demangle::default()
        && let Some(style) = settings.demangle.to_possible_value()
    {
        _ = write!(text, " --demangle {}", style.get_name());
    }
    // A snapshot has the binaries, so `inject` need not be told where to find them.
    if saves_snapshot {
        return text;
    }
    let flags = &settings.flags;
    for sibling in &flags.siblings {
        let path = shell_word(&sibling.path);
        _ = write!(text, " --binary-ns {}:{path}", sibling.pid);
    }
    for (option, paths) in [
        ("--binary", &flags.binaries),
        ("--symfs", &flags.symfs),
        ("--image", &flags.images),
        ("--debug-dir", &flags.debug_dirs),
    ] {
        for path in paths {
            _ = write!(text, " {option} {}", shell_word(path));
        }
    }
    text
}

impl SelectorArgs {
    fn is_empty(&self) -> bool {
        self.pid.is_empty()
            && self.cgroup.is_empty()
            && self.container.is_empty()
            && self.pod.is_empty()
            && self.name.is_empty()
            && !self.all
    }

    pub fn selector(self) -> Result<Selector> {
        let mut cgroups = Vec::new();
        for path in &self.cgroup {
            cgroups.push(Cgroup::find(&Proc::open(None)?, path)?);
        }
        Ok(Selector {
            pids: self.pid,
            cgroups,
            wanted: WantedContainers {
                containers: self.container,
                pods: self.pod,
            },
            runtime_roots: self.runtime_root,
            names: self.name,
            all: self.all,
        })
    }

    /// Fails if nothing is selected. `alternatives` ends the error's help with what else the command takes.
    pub fn required_selector(self, alternatives: &str) -> Result<Selector> {
        if self.is_empty() {
            return Err(Error::usage("no process is given").help(format!(
                "give --pid, --cgroup, --container, --pod, --name or --all{alternatives}"
            )));
        }
        self.selector()
    }
}

impl MapArgs {
    pub fn is_empty(&self) -> bool {
        self.select.is_empty()
            && self.select.runtime_root.is_empty()
            && self.output.is_none()
            && self.base.is_none()
            && self.merge.is_empty()
            && !self.no_save
            && self.access.map_mode.is_none()
            && self.access.map_owner.is_none()
    }
}

impl MapAccessArgs {
    pub fn access(&self) -> Access {
        let owner = self.map_owner.unwrap_or_default();
        Access {
            mode: self.map_mode.unwrap_or(Access::default().mode),
            owner: owner.user,
            group: owner.group,
        }
    }
}

impl RetentionArgs {
    /// `map_age` is how long the map of a dead process is kept.
    pub fn policy(&self, settings: &Settings, map_age: Duration) -> Policy {
        Policy {
            max_age: self.max_age,
            max_size: settings.max_size.unwrap_or(DEFAULT_MAX_SIZE),
            map_age,
            dry_run: false,
        }
    }
}

/// The time between two options, if either is given. `prefix` is what their names have before `since` and `until`.
fn span(since: Option<i64>, until: Option<i64>, prefix: &str) -> Result<Option<Range<i64>>> {
    if since.is_none() && until.is_none() {
        return Ok(None);
    }
    let span = since.unwrap_or(i64::MIN)..until.unwrap_or(i64::MAX);
    if span.is_empty() {
        let message = format!(
            "{prefix}since, {}, is not before {prefix}until, {}",
            clock::shown(span.start),
            clock::shown(span.end)
        );
        return Err(Error::usage(message).help("a time with no date is today's; for a span over midnight, start it with 'yesterday 23:00'"));
    }
    Ok(Some(span))
}

impl InputArgs {
    pub fn inputs(self) -> Result<Inputs> {
        Ok(Inputs {
            paths: self.input,
            span: span(self.span.since, self.span.until, "--")?,
        })
    }
}

impl From<KernelArgs> for KernelFlags {
    fn from(args: KernelArgs) -> Self {
        Self {
            vmlinux: args.vmlinux,
            kallsyms: args.kallsyms,
        }
    }
}

impl WatchArgs {
    pub fn upkeep(&self, settings: &Settings) -> Upkeep {
        let maps = if self.no_map {
            None
        } else {
            Some(self.access.access())
        };
        Upkeep {
            maps,
            all_maps: self.all_maps,
            pruning: Some(self.retention.policy(settings, MAP_GRACE)),
            metrics: self.metrics_file.clone(),
            warn_of_missing: true,
        }
    }
}

impl RecordArgs {
    pub fn options(self, json: bool) -> Result<RecordOptions> {
        let selector = if self.command.is_empty() {
            self.select.required_selector(", or a command after --")?
        } else {
            self.select.selector()?
        };
        let rate = match self.count {
            Some(period) => Rate::Period(period),
            None => Rate::Hertz(self.freq),
        };
        let call_graph = match self.call_graph {
            None if self.frame_pointers => Some(CallGraph::FramePointers),
            given => given,
        };
        Ok(RecordOptions {
            selector,
            sampling: Sampling {
                events: self.event,
                rate,
                call_graph,
                buffer_pages: self.mmap_pages,
            },
            duration: self.duration,
            output: self.output,
            command: self.command,
            json,
        })
    }
}

impl ReportArgs {
    pub fn options(self, json: bool) -> Result<ReportOptions> {
        let format = self.chosen_format(json);
        let sort = self.sort_keys();
        let children = self.children || (!self.no_children && !self.compares());
        let compares = self.compares();
        let inputs = self.input.inputs()?;
        let mut baseline = None;
        if compares {
            let paths = if self.baseline.is_empty() {
                inputs.paths.clone()
            } else {
                self.baseline
            };
            let own_span = span(self.baseline_since, self.baseline_until, "--baseline-")?;
            baseline = Some(Inputs {
                paths,
                span: own_span.or(inputs.span.clone()),
            });
        }
        report::check_output(&self.output, &inputs, baseline.as_ref())?;
        Ok(ReportOptions {
            inputs,
            baseline,
            output: self.output,
            format: format?,
            event: self.event,
            sort,
            times: self.time,
            filter: Filter {
                comms: self.comms,
                pids: self.pid,
                tids: self.tid,
                wanted: WantedContainers {
                    containers: self.container,
                    pods: self.pod,
                },
                libraries: self.dsos,
                symbols: self.symbols,
                focus: self.focus,
                ignore: self.ignore,
            },
            children,
            inlined: self.inline,
            merge_threads: self.merge_threads,
            percent_limit: self.percent_limit,
            kernel: self.kernel.into(),
        })
    }

    fn compares(&self) -> bool {
        !self.baseline.is_empty() || self.baseline_since.is_some() || self.baseline_until.is_some()
    }

    fn chosen_format(&self, json: bool) -> Result<Format> {
        match self.format {
            None | Some(Format::Table) if json => Ok(Format::Json),
            Some(format) => Ok(format),
            None => Format::of_file(&self.output),
        }
    }

    fn sort_keys(&self) -> Vec<SortKey> {
        let mut keys = if !self.sort.is_empty() {
            self.sort.clone()
        } else if self.compares() {
            vec![SortKey::Symbol]
        } else {
            vec![SortKey::Comm, SortKey::Dso, SortKey::Symbol]
        };
        if self.lines && !keys.contains(&SortKey::Srcline) {
            keys.push(SortKey::Srcline);
        }
        keys
    }
}

#[cfg(test)]
mod tests {
    use super::super::arguments::Cli;
    use super::*;
    use clap::Parser;

    fn parse(line: &str) -> Cli {
        Cli::parse_from(["perfmap-gen"].into_iter().chain(line.split_whitespace()))
    }

    fn report_options(line: &str) -> ReportOptions {
        let cli = parse(&format!("report {line}"));
        let Some(Command::Report(args)) = cli.command else {
            panic!("{line}");
        };
        args.options(cli.common.json).unwrap()
    }

    #[test]
    fn the_format_follows_json_and_the_output_s_name() {
        for (line, format) in [
            ("", Format::Table),
            ("-o a.svg", Format::Flamegraph),
            ("-o a.svg --format tree", Format::Tree),
            ("-o a.svg --json", Format::Json),
            ("--format table --json", Format::Json),
            ("--format folded --json", Format::Folded),
        ] {
            assert!(report_options(line).format == format, "{line}");
        }
    }

    #[test]
    fn a_baseline_changes_the_default_keys_and_columns() {
        use SortKey::*;
        for (line, keys, children) in [
            ("", &[Comm, Dso, Symbol][..], true),
            ("--no-children -s dso --lines", &[Dso, Srcline], false),
            ("-s srcline --lines", &[Srcline], true),
            ("--baseline old", &[Symbol], false),
            ("--baseline old --children", &[Symbol], true),
        ] {
            let options = report_options(line);
            assert!(options.sort == keys, "{line}");
            assert_eq!(options.children, children, "{line}");
        }
    }

    #[test]
    fn inject_is_told_where_binaries_are_only_without_a_snapshot() {
        let cli = parse("--binary a*b --binary-ns 7:/bin/app --store s");
        let settings = cli.common.settings(None);
        assert_eq!(options_for_inject(&settings, true), " --store s");
        assert_eq!(
            options_for_inject(&settings, false),
            " --store s --binary-ns 7:/bin/app --binary 'a*b'"
        );
    }
}
