//! Recognizes code with no usable file behind it by its bytes. The cheapest places are tried first.

use super::locator::Locator;
use super::named::{NamedFile, Symfs};
use super::offer::Offer;
use super::probes::Probes;
use super::surroundings::{Descriptor, Surroundings};
use super::unbacked::{Support, UnbackedPage};
use super::{embedded, scattered, verify};
use crate::base::addr::{PAGE, Span};
use crate::base::error::cause;
use crate::base::id::Digest;
use crate::base::limits;
use crate::base::mapping::{Backing, DELETED};
use crate::base::reason::{Attempt, Miss, Reason};
use crate::base::text::Name;
use crate::symbols::elf::compare::Load;
use crate::sys::fs::Root;
use std::time::Instant;

/// How many of the binaries that fit equally well are listed in a message.
const MOST_LISTED: usize = 8;

/// A binary whose code is in memory, and its load bias there.
#[derive(Clone)]
pub(crate) struct Recognized {
    pub offer: Offer,
    pub bias: u64,
}

pub(crate) enum Unrecognized {
    Missing(Miss),
    /// Only a wide search could tell, and there was no time for one.
    PutOff,
}

impl From<Miss> for Unrecognized {
    fn from(miss: Miss) -> Self {
        Self::Missing(miss)
    }
}

impl Locator {
    /// The binary that the page belongs to.
    pub fn recognize(&self, page: &UnbackedPage<'_>) -> Result<Recognized, Unrecognized> {
        let around = page.around;
        let bytes = read_page(page)?;
        let mut recognizer = Recognizer {
            locator: self,
            page,
            probes: Probes::of(&bytes),
            tried: Vec::new(),
        };

        let open_files = around
            .descriptors()
            .iter()
            .filter_map(|open| offer_of_sentry(open, around));
        let program = offer_program(page);
        let named = self.hints.files.iter().map(offer_named);
        if let Some(found) = recognizer.pick(open_files.chain(program).chain(named))? {
            return Ok(found);
        }
        if let Some(found) = recognizer.pick_embedded(embedded::offers(page))? {
            return Ok(found);
        }
        let key = search_key(&bytes, around);
        let has_wide_places = around.sandbox.is_some() || !self.hints.directories.is_empty();
        if has_wide_places && !self.probes.has_failed_lately(key) {
            if !page.may_search_widely {
                return Err(Unrecognized::PutOff);
            }
            if let Some(found) =
                recognizer.pick_embedded(scattered::offers(around).iter().cloned())?
            {
                return Ok(found);
            }
            if let Some(found) = recognizer.pick(self.offers_in_directories(around))? {
                return Ok(found);
            }
            self.probes.note_failure(key);
        }
        Err(recognizer.into_miss().into())
    }

    /// Each binary in the user's directories and in a sandbox's roots, for as long as a search may take.
    fn offers_in_directories<'a>(
        &'a self,
        around: &'a Surroundings,
    ) -> impl Iterator<Item = Offer> + 'a {
        let given = self.hints.directories.iter().flat_map(|directory| {
            let offer = |path: Name| {
                Offer::new(
                    directory.root.open(path.as_path()),
                    path,
                    directory.flag.clone(),
                )
            };
            directory.paths().into_iter().filter_map(offer)
        });
        let symfs: &[Symfs] = if around.sandbox.is_some() {
            &self.hints.symfs
        } else {
            &[]
        };
        let in_symfs = symfs
            .iter()
            .flat_map(|symfs| offers_in_root(&symfs.root, symfs.flag.clone()));
        let in_gofers = around
            .gofers()
            .iter()
            .flat_map(|gofer| offers_in_root(&gofer.root, gofer.place()));
        let started = Instant::now();
        given
            .chain(in_symfs)
            .chain(in_gofers)
            .take_while(move |_| started.elapsed() < limits::SEARCH_TIME)
    }
}

fn read_page(page: &UnbackedPage<'_>) -> Result<Vec<u8>, Miss> {
    let span = Span::sized(page.mapping.span.start, PAGE);
    page.process.memory(span).map_err(|error| Miss {
        reason: verify::reason_for(&error),
        tried: vec![Attempt {
            place: "mem".into(),
            result: cause(&error),
        }],
    })
}

/// What a failed search is remembered by. Another sandbox has other files, so the same page may be found there.
fn search_key(page: &[u8], around: &Surroundings) -> Digest {
    let sentry = around
        .sandbox
        .as_ref()
        .map_or(0, |sandbox| sandbox.sentry.id.pid);
    Digest::of(&[page, &sentry.to_le_bytes()].concat())
}

fn shown_path(path: &Name, around: &Surroundings) -> Name {
    around.own_path(&path.without_suffix(DELETED))
}

/// A file that the sentry has open, if the process is a stub.
fn offer_of_sentry(open: &Descriptor, around: &Surroundings) -> Option<Offer> {
    if around.sandbox.is_none() || Backing::of(&open.path) == Backing::Pool {
        return None;
    }
    Offer::new(open.open(), shown_path(&open.path, around), open.place())
}

/// The process's program, unless it is a stub, whose program is gVisor.
fn offer_program(page: &UnbackedPage<'_>) -> Option<Offer> {
    let path = page.process.link("exe")?;
    if page.around.sandbox.is_some() {
        return None;
    }
    Offer::new(
        page.process.open_link("exe"),
        shown_path(&path, page.around),
        "exe".into(),
    )
}

fn offer_named(file: &NamedFile) -> Offer {
    Offer {
        elf: file.elf.clone(),
        name: file.path.clone(),
        place: file.flag.clone(),
        is_embedded: false,
        is_named: true,
    }
}

fn offers_in_root(root: &Root, place: String) -> impl Iterator<Item = Offer> {
    let paths = root.find_elf_files("/".as_ref()).into_iter();
    paths.filter_map(move |path| Offer::new(root.open(&path), Name::of_path(&path), place.clone()))
}

/// The search for one page's binary.
struct Recognizer<'a> {
    locator: &'a Locator,
    page: &'a UnbackedPage<'a>,
    probes: Probes,
    /// The binaries that fit, but could not be copied out of their larger files.
    tried: Vec<Attempt>,
}

impl Recognizer<'_> {
    /// The one offer that all the unbacked code in its reach agrees with, if there is one. It fails if several
    /// different ones do, or if there is too little code to tell.
    fn pick(&self, offers: impl IntoIterator<Item = Offer>) -> Result<Option<Recognized>, Miss> {
        let addr = self.page.mapping.span.start;
        let mut fitting = Vec::new();
        let mut has_weak_fit = false;
        for offer in offers {
            for bias in self.locator.probes.likely_biases(&offer, addr, self.probes) {
                let elf = offer.elf.clone();
                match self.page.support_for(&Load { elf, bias }) {
                    Support::Strong => fitting.push(Recognized {
                        offer: offer.clone(),
                        bias,
                    }),
                    Support::Weak => has_weak_fit = true,
                    Support::Contradicted => {}
                }
            }
        }
        if fitting.is_empty() && !has_weak_fit {
            return Ok(None);
        }
        if let Some(choice) = unanimous(fitting.iter()) {
            return Ok(Some(choice));
        }
        // Where several fit, the user's word decides.
        if let Some(choice) = unanimous(fitting.iter().filter(|fit| fit.offer.is_named)) {
            return Ok(Some(choice));
        }
        let listed = fitting.iter().take(MOST_LISTED).map(|fit| Attempt {
            place: fit.offer.name.to_string(),
            result: "holds the same bytes".into(),
        });
        Err(Miss {
            reason: Reason::Ambiguous,
            tried: listed.collect(),
        })
    }

    /// The same for binaries that lie inside a larger file. The one that is picked is copied out of it.
    fn pick_embedded(
        &mut self,
        offers: impl IntoIterator<Item = Offer>,
    ) -> Result<Option<Recognized>, Miss> {
        let Some(Recognized { offer, bias }) = self.pick(offers)? else {
            return Ok(None);
        };
        match embedded::recover(offer) {
            Ok(offer) => Ok(Some(Recognized { offer, bias })),
            Err(attempt) => {
                self.tried.push(attempt);
                Ok(None)
            }
        }
    }

    /// Why the page has no binary, once every place has been tried.
    fn into_miss(self) -> Miss {
        let mut tried = self.tried;
        if self.page.around.sandbox.is_none() {
            let reason = Reason::Anonymous;
            return Miss { reason, tried };
        }
        tried.push(Attempt {
            place: "the sentry's descriptors, the gofer's root and the flags".into(),
            result: "no binary holds these bytes".into(),
        });
        let reason = Reason::SandboxOnly;
        Miss { reason, tried }
    }
}

/// The first of `fits`, if they all give the same names at the same addresses.
fn unanimous<'a>(mut fits: impl Iterator<Item = &'a Recognized>) -> Option<Recognized> {
    let first = fits.next()?;
    let mut previous = first;
    for fit in fits {
        if fit.bias != previous.bias
            || !verify::is_interchangeable(&previous.offer.elf, &fit.offer.elf)
        {
            return None;
        }
        previous = fit;
    }
    Some(first.clone())
}
