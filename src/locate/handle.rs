//! The kernel's own links to mapped files, which work for deleted files and memfds too.

use super::{Candidate, Candidates, Search, Trust};
use crate::process::Process;

pub(super) fn map_files(search: Search<'_>) -> Candidates<'_> {
    Box::new(search.wanted.live.into_iter().map(move |(process, _)| {
        let file = process.open_link(Process::mapping_link(search.wanted.span));
        // Most users may not open these, and the other places serve them, so it is no refusal to act on.
        let denied = file.as_ref().is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied);
        let file =
            if denied { Err(std::io::Error::other("needs CAP_CHECKPOINT_RESTORE or CAP_SYS_ADMIN")) } else { file };
        Candidate::new("map_files", file).trusted(Trust::Handle)
    }))
}

pub(super) fn exe(search: Search<'_>) -> Candidates<'_> {
    let named_alike =
        move |process: &&Process| process.link("exe").is_none_or(|exe| exe.starts_with(&search.wanted.path));
    Box::new(
        search.around.process.iter().filter(named_alike).map(|process| Candidate::new("exe", process.open_link("exe"))),
    )
}
