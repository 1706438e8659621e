//! The place that `--image` adds: the file at a mapping's path in each image.

use super::locator::Locator;
use super::places::{Offered, Query, spellings};
use super::surroundings::Surroundings;
use super::verify::{examine, is_interchangeable};
use crate::base::log;
use crate::base::text::Name;
use crate::resolve::candidate::{Candidate, Fit, Provider, Wanted};
use crate::symbols::elf::Elf;

impl Locator {
    /// Notes that the file of a mapping with this path may soon be looked for.
    pub fn expect(&self, path: &Name) {
        for image in &self.hints.images {
            for path in spellings(path, &Surroundings::default()) {
                image.expect(path.as_path());
            }
        }
    }
}

pub(super) fn images<'a>(locator: &'a Locator, query: Query<'a>) -> Offered<'a> {
    let spellings = spellings(&query.wanted.path, query.around);
    let candidates = locator.hints.images.iter().flat_map(move |image| {
        let paths = spellings.clone().into_iter();
        paths.map(|path| {
            let opened = image.root.open(path.as_path());
            examine(&image.flag, Provider::Vouched, opened)
        })
    });
    if locator.hints.images.len() < 2 || (query.build_id)().is_some() {
        return Box::new(candidates);
    }
    let mut candidates: Vec<Candidate> = candidates.collect();
    withhold_rivals(query.wanted, &mut candidates);
    Box::new(candidates.into_iter())
}

/// With no build ID, a name rests on the user's word alone. Where several images have different files that fit, as two
/// versions of a program often do, that word is for none of them.
fn withhold_rivals(wanted: &Wanted, candidates: &mut [Candidate]) {
    let fits = |elf: &Elf| wanted.fit(elf) == Fit::Exact;
    let mut rivals: Vec<&mut Candidate> = candidates.iter_mut().collect();
    rivals.retain(|candidate| candidate.elf.as_ref().is_ok_and(fits));
    let files: Vec<&Elf> = rivals.iter().flat_map(|rival| &rival.elf).collect();
    if give_the_same_names(&files) {
        return;
    }
    let flags: Vec<&str> = rivals.iter().map(|rival| rival.place.as_str()).collect();
    log::warn(format!(
        "{}: several images have a file that fits, and the recording has no build ID to tell them apart; give only the one that ran: {}",
        wanted.path,
        flags.join(" or ")
    ));
    for rival in rivals {
        // It is then like a file that a search has found, which counts only if its content proves it.
        rival.origin = Provider::Directory;
    }
}

fn give_the_same_names(files: &[&Elf]) -> bool {
    // A stripped file goes with any build of its code, so the others are compared with one that is not stripped.
    let Some(richest) = files.iter().max_by_key(|file| file.has_symtab()) else {
        return true;
    };
    files.iter().all(|file| is_interchangeable(richest, file))
}
