//! `perfmap-gen gc`.

use super::{Outcome, print, print_json};
use crate::env::Env;
use crate::error::Result;
use crate::log;
use crate::store::gc::{self, Policy};
use crate::text::{Name, count};

pub(crate) fn run(env: &Env, policy: Policy, cache: bool, json: bool) -> Result<Outcome> {
    let pruned = gc::prune(env.store()?, cache.then_some(&env.cache), policy)?;
    if json {
        return print_json(&pruned).map(|()| Outcome::Complete);
    }
    let paths = pruned.removed.iter().map(|path| Name::of_path(path));
    if policy.dry_run {
        print(&paths.map(|path| format!("{path}\n")).collect::<String>())?;
    } else {
        paths.for_each(|path| log::debug(format!("removed {path}")));
    }
    let (verb, size) = (if policy.dry_run { "would remove" } else { "removed" }, indicatif::BinaryBytes);
    log::info(format!(
        "{verb} {} ({}); {} remain in the store",
        count(pruned.removed.len(), "file"),
        size(pruned.freed_bytes),
        size(pruned.store_bytes)
    ));
    Ok(Outcome::Complete)
}
