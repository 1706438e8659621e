//! `perfmap-gen gc`: removes old snapshots, the maps of dead processes and, if asked, our entries in perf's cache.

use super::{Outcome, print, print_json};
use crate::base::error::Result;
use crate::base::log;
use crate::base::text::{Name, count};
use crate::capture::env::Env;
use crate::store::gc::{self, Policy};
use indicatif::BinaryBytes;

pub(super) fn run(env: &Env, policy: Policy, prunes_cache: bool, json: bool) -> Result<Outcome> {
    let cache = prunes_cache.then_some(&env.cache);
    let pruned = gc::prune(env.store()?, cache, policy)?;
    if json {
        print_json(&pruned)?;
        return Ok(Outcome::Complete);
    }

    let paths = pruned.removed.iter().map(|path| Name::of_path(path));
    if policy.dry_run {
        let list: String = paths.map(|path| format!("{path}\n")).collect();
        print(&list)?;
    } else {
        for path in paths {
            log::debug(format!("removed {path}"));
        }
    }
    let verb = if policy.dry_run {
        "would remove"
    } else {
        "removed"
    };
    log::info(format!(
        "{verb} {} ({}); {} remain in the store",
        count(pruned.removed.len(), "file"),
        BinaryBytes(pruned.freed_bytes),
        BinaryBytes(pruned.store_bytes)
    ));
    Ok(Outcome::Complete)
}
