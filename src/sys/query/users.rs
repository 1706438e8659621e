//! Looks up users and groups. We read the files ourselves, since a static binary cannot load the name service.

use std::fs;
use std::path::PathBuf;

/// Its lines are `name:password:uid:gid:comment:home:shell`.
const USERS: &str = "/etc/passwd";
/// Its lines are `name:password:gid:members`.
const GROUPS: &str = "/etc/group";

/// The ID of a user who is given by name or by number.
pub(crate) fn user_id(name: &str) -> Option<u32> {
    id_in(USERS, name)
}

/// The ID of a group that is given by name or by number.
pub(crate) fn group_id(name: &str) -> Option<u32> {
    id_in(GROUPS, name)
}

fn id_in(database: &str, name: &str) -> Option<u32> {
    if let Ok(id) = name.parse() {
        return Some(id);
    }
    let prefix = format!("{name}:");
    for line in fs::read_to_string(database).ok()?.lines() {
        if let Some(after_name) = line.strip_prefix(&prefix) {
            return after_name.split(':').nth(1)?.parse().ok();
        }
    }
    None
}

pub(crate) fn home_of(uid: u32) -> Option<PathBuf> {
    const UID_FIELD: usize = 2;
    const HOME_FIELD: usize = 5;
    let uid = uid.to_string();
    for line in fs::read_to_string(USERS).ok()?.lines() {
        if line.split(':').nth(UID_FIELD) == Some(&uid) {
            return line.split(':').nth(HOME_FIELD).map(PathBuf::from);
        }
    }
    None
}
