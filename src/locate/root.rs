//! The mapping's path in the process's own root, or in its gofer's.

use super::{Candidate, Candidates, Search};

pub(super) fn candidates(search: Search<'_>) -> Candidates<'_> {
    let Search { wanted, around, .. } = search;
    let path = around.own_path(&wanted.path);
    if around.sandbox.is_some() {
        let in_gofer = move |(gofer, root): &(crate::process::Process, crate::sys::fs::Root)| {
            Candidate::new(format!("the root of the gofer, pid {}", gofer.id.pid), root.open(path.as_path()))
        };
        return Box::new(around.gofers().iter().map(in_gofer));
    }
    Box::new(around.root().into_iter().map(move |root| {
        let root = root.as_ref().map_err(|error| std::io::Error::new(error.kind(), crate::error::cause(error)));
        Candidate::new("its own root", root.and_then(|root| root.open(path.as_path())))
    }))
}
