//! Answers the questions that come up while a recording is resolved. It does the I/O, and decides nothing.
//!
//! - [`Opened`] opens a recording or a pack.
//! - [`resolver`] makes a resolver for it, which asks a [`gatherer::Gatherer`] about live processes, files, caches and
//!   the snapshots that are [`stored`].
//! - [`kernel::Kernel`] finds the symbols of the recorded kernel and its modules.

mod gatherer;
pub(crate) mod kernel;
mod kernel_symbols;
mod memo;
mod needed;
mod source;
mod stored;

use crate::base::error::Result;
use crate::capture::env::Env;
use crate::capture::locate::NeededBinaries;
use crate::perfdata::recording::timeline::LATEST;
use crate::perfdata::recording::{Recording, Session};
use crate::resolve::Resolver;
use gatherer::Gatherer;
pub(crate) use source::Opened;

/// A resolver of a whole recording, with the evidence that this machine has.
pub(crate) fn resolver<'a>(
    env: &'a Env,
    recording: &Recording,
    session: Session,
) -> Result<Resolver<'a>> {
    let slow = &env.locator.hints.slow;
    let gatherer = Gatherer::new(env, session.owner);
    if slow.is_empty() {
        return Ok(Resolver::new(session, gatherer));
    }
    // Those that were scanned during the recording have had their search for debug files, without the slow sources.
    env.locator.forget_binaries();
    slow.use_only_for(NeededBinaries::default());
    let resolver = Resolver::new(session, gatherer);
    slow.use_only_for(needed::binaries(recording, &resolver)?);
    Ok(resolver)
}

/// A resolver of a stream. Its mappings must be given their names before it is known which have samples.
pub(crate) fn stream_resolver(env: &Env) -> Resolver<'_> {
    env.locator.hints.slow.use_for_all();
    Resolver::new(Session::default(), Gatherer::new(env, None))
}

/// Fails if a file that the user named is in none of the mappings of the sampled processes.
pub(crate) fn check_named_files(env: &Env, resolver: &Resolver<'_>) -> Result<()> {
    let hints = &env.locator.hints;
    let timeline = resolver.timeline();
    // A file counts as matched once a mapping of it is resolved, and that may be a mapping with no samples.
    for &id in timeline
        .space_ids()
        .flat_map(|space| &timeline.space(space).maps)
    {
        if !hints.has_unmatched() {
            break;
        }
        resolver.resolutions(id);
    }
    env.merged
        .check(|pid| timeline.space_at(pid, LATEST).0.is_some())?;
    hints.check_matched("a sampled process in the recording", &resolver.identities())
}
