//! Calls the command that the parsed arguments ask for.

use super::arguments::InputArgs;
use super::arguments::{Cli, Command, MapArgs, WatchArgs};
use super::convert::options_for_inject;
use crate::base::error::{Error, Result};
use crate::capture::env::{Env, Settings};
use crate::commands::parity::ParityOptions;
use crate::commands::watch::WatchOptions;
use crate::commands::{
    Outcome, explain, gc, inject, map, pack, parity, perf, print, record, report, unpack, watch,
};
use crate::store::gc::Policy;
use crate::store::perf_cache::PerfCache;
use clap::CommandFactory;
use clap_complete::Shell;
use std::time::Duration;

pub(super) fn run(cli: Cli) -> Result<Outcome> {
    let json = cli.common.json;
    let settings = cli.common.settings(cli.command.as_ref());
    let Some(command) = cli.command else {
        return run_map(&settings, cli.map, json);
    };
    if !cli.map.is_empty() {
        return Err(Error::usage(
            "an option that belongs after the command's name is given before it",
        )
        .help("put options such as --pid and -o after the command's name"));
    }
    run_command(&settings, command, json)
}

fn run_command(settings: &Settings, command: Command, json: bool) -> Result<Outcome> {
    match command {
        Command::Explain { input, span, .. } if !input.is_empty() => {
            let inputs = InputArgs { input, span }.inputs()?;
            explain::recording::run(&Env::new(settings)?, &inputs, json)
        }
        Command::Explain { span, .. } if span.since.is_some() || span.until.is_some() => {
            Err(Error::usage("--since and --until choose among recordings")
                .help("give those with -i"))
        }
        Command::Explain { select, .. } => {
            let env = Env::new(settings)?;
            let selector = select.required_selector(", or a recording with -i")?;
            explain::live::run(&env, &selector, json)
        }
        Command::Inject {
            input,
            output,
            mode,
            undo,
            ..
        } => {
            let env = Env::new(settings)?;
            if undo {
                inject::undo(&env, &input.inputs()?, output.as_deref())
            } else {
                inject::run(&env, &input.inputs()?, output.as_deref(), mode, json)
            }
        }
        Command::Perf { select, arguments } => perf::run(settings, select.selector()?, arguments),
        Command::Pack {
            input,
            output,
            symbols_only,
            ..
        } => {
            let env = Env::new(settings)?;
            pack::run(&env, &input.inputs()?, &output, symbols_only, json)
        }
        Command::Unpack { pack, output } => {
            let cache = PerfCache::new(settings.buildid_dir.as_deref());
            unpack::run(&cache, &pack, &output, json)
        }
        Command::Watch(args) => run_watch(settings, args),
        Command::Gc {
            retention,
            cache,
            dry_run,
        } => {
            let policy = Policy {
                dry_run,
                ..retention.policy(settings, Duration::ZERO)
            };
            gc::run(&Env::new(settings)?, policy, cache, json)
        }
        Command::Record(args) => {
            let options = args.options(json)?;
            record::run(&Env::new(settings)?, &options)
        }
        Command::Report(args) => report::run(settings, &args.options(json)?),
        Command::Parity {
            input,
            threshold,
            stacks,
            kernel,
        } => {
            let options = ParityOptions {
                input,
                threshold,
                stacks,
                kernel: kernel.into(),
                json,
            };
            parity::run(&Env::new(settings)?, &options)
        }
        Command::Completions { shell } => print_completions(shell),
    }
}

/// With no command, the program writes maps: of running processes or, with `--base`, of one file.
fn run_map(settings: &Settings, args: MapArgs, json: bool) -> Result<Outcome> {
    let access = args.access.access();
    if let Some(bias) = args.base {
        let ([binary], Some(output)) = (&settings.flags.binaries[..], &args.output) else {
            return Err(Error::usage("--base takes one --binary and an output")
                .help("perfmap-gen --binary FILE --base ADDR -o -"));
        };
        return map::from_file(&Env::new(settings)?, binary, bias, output, access);
    }
    let saves_snapshot = !args.no_save;
    let request = map::MapOptions {
        selector: args.select.required_selector(", or --binary with --base")?,
        output: args.output,
        access,
        save: saves_snapshot,
        merge: args.merge,
        json,
        shared_options: options_for_inject(settings, saves_snapshot),
    };
    map::run(&Env::new(settings)?, &request)
}

fn run_watch(settings: &Settings, args: WatchArgs) -> Result<Outcome> {
    let upkeep = args.upkeep(settings);
    let options = WatchOptions {
        selector: args.select.required_selector("")?,
        once: args.once,
        interval: args.interval,
        inject_dir: args.inject_dir,
    };
    watch::run(&Env::new(settings)?, &options, upkeep)
}

fn print_completions(shell: Shell) -> Result<Outcome> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "perfmap-gen", &mut script);
    print(&String::from_utf8_lossy(&script))?;
    Ok(Outcome::Complete)
}
