//! Code with no usable file behind it, recognized by its bytes.

use super::unplaced::{Offer, UnplacedPage};
use super::{Locator, Surroundings, embedded};
use crate::addr::{Address, ElfAddr, PAGE, ProcessAddr, Span};
use crate::blob::BlobKey;
use crate::elf::Elf;
use crate::elf::compare::{Agreement, Extent, Load, compare, header_at, same_program};
use crate::id::Digest;
use crate::limits;
use crate::mapping::DELETED;
use crate::reason::{Attempt, Miss, Reason};
use crate::text::Name;
use rustc_hash::FxHashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// Samples of a page. Several are near its start, since a segment's last page may be nearly empty.
type Probes = [u64; 6];
type FileProbes = Arc<[(ElfAddr, Probes)]>;

fn probes(page: &[u8]) -> Probes {
    [0, 24, 48, 320, 1536, 3072]
        .map(|at| page.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |bytes| u64::from_le_bytes(*bytes)))
}

fn code_probes(elf: &Elf) -> FileProbes {
    let mut all = Vec::new();
    for (pages, offset, _) in (Load { elf: elf.clone(), bias: 0 }).pages() {
        let mut addr = ElfAddr(pages.start.0);
        _ = elf.blob.slice(offset.0, pages.len()).for_each_chunk(|chunk| {
            for page in chunk.chunks(PAGE as usize) {
                all.push((addr, probes(page)));
                addr = addr.plus(PAGE);
            }
            Ok(())
        });
    }
    all.into()
}

#[derive(Default)]
pub(super) struct ProbeCache {
    files: Mutex<FxHashMap<BlobKey, FileProbes>>,
    /// Pages that no search of a whole root could place, and when.
    hopeless: Mutex<FxHashMap<Digest, Instant>>,
}

impl ProbeCache {
    fn of(&self, offer: &Offer) -> FileProbes {
        if offer.embedded {
            return code_probes(&offer.elf);
        }
        let known = crate::sync::lock(&self.files).get(&offer.elf.blob.key()).cloned();
        known.unwrap_or_else(|| {
            let (made, mut files) = (code_probes(&offer.elf), crate::sync::lock(&self.files));
            if files.len() >= 256 {
                files.clear();
            }
            files.entry(offer.elf.blob.key()).or_insert(made).clone()
        })
    }
}

impl Locator {
    /// The binary that the page belongs to, and its bias.
    pub fn recognize(&self, unplaced: &UnplacedPage<'_>) -> Result<(Offer, u64), Miss> {
        let UnplacedPage { process, around, mapping, .. } = *unplaced;
        let page = process.memory(Span::sized(mapping.span.start, PAGE));
        let page = page.map_err(|error| Miss {
            reason: super::places::reason_for(&error),
            tried: vec![Attempt { place: "mem".into(), result: crate::error::cause(&error) }],
        })?;
        let pick = |offers: &mut dyn Iterator<Item = Offer>| self.pick(unplaced, probes(&page), offers);

        let named = self.hints.files.iter().map(|file| Offer {
            elf: file.elf.clone(),
            name: file.path.clone(),
            place: file.flag.clone(),
            embedded: false,
            named: true,
        });
        let shown = |path: &Name| around.own_path(&path.without_suffix(DELETED));
        let held = around.descriptors().iter().filter(|_| around.sandbox.is_some()).filter_map(|open| {
            let is_pool = crate::mapping::Backing::of(&open.path) == crate::mapping::Backing::Pool;
            Offer::new((!is_pool).then(|| open.open())?, shown(&open.path), open.place())
        });
        let exe = process
            .link("exe")
            .filter(|_| around.sandbox.is_none())
            .and_then(|path| Offer::new(process.open_link("exe"), shown(&path), "exe".into()));
        if let Some(found) = pick(&mut held.chain(exe).chain(named))? {
            return Ok(found);
        }
        let mut tried = Vec::new();
        let mut recovered = |offers: &mut dyn Iterator<Item = Offer>| {
            let picked = pick(offers)?.map(|(offer, bias)| embedded::recover(offer).map(|offer| (offer, bias)));
            Ok::<_, Miss>(picked.and_then(|picked| picked.map_err(|attempt| tried.push(attempt)).ok()))
        };
        if let Some(found) = recovered(&mut embedded::offers(unplaced))? {
            return Ok(found);
        }
        let key = Digest::of(
            &[&page[..], &around.sandbox.as_ref().map_or(0, |sandbox| sandbox.sentry.id.pid).to_le_bytes()].concat(),
        );
        let lately = |searched: &Instant| searched.elapsed() < Duration::from_secs(300);
        if !crate::sync::lock(&self.probes.hopeless).get(&key).is_some_and(lately) {
            if let Some(found) = recovered(&mut around.sandbox.iter().flat_map(|_| embedded::stored(around)).cloned())?
            {
                return Ok(found);
            } else if let Some(found) = pick(&mut self.offers_in_folders(around))? {
                return Ok(found);
            } else if let Some(found) =
                recovered(&mut around.sandbox.iter().filter_map(|_| super::scattered::offer(unplaced)))?
            {
                return Ok(found);
            }
            let mut hopeless = crate::sync::lock(&self.probes.hopeless);
            hopeless.retain(|_, searched| lately(searched));
            hopeless.insert(key, Instant::now());
        }
        if around.sandbox.is_none() {
            return Err(Miss { reason: Reason::Anonymous, tried });
        }
        let result = "no binary holds these bytes".into();
        tried.push(Attempt { place: "the sentry's descriptors, the gofer's root and the flags".into(), result });
        Err(Miss { reason: Reason::SandboxOnly, tried })
    }

    fn offers_in_folders<'a>(&'a self, around: &'a Surroundings) -> impl Iterator<Item = Offer> + 'a {
        let given = self.hints.folders.iter().flat_map(|folder| {
            folder
                .paths()
                .into_iter()
                .filter_map(|path| Offer::new(folder.root.open(path.as_path()), path, folder.flag.clone()))
        });
        let symfs = self.hints.symfs.iter().map(|(path, root)| (format!("--symfs {}", path.display()), root));
        let gofers =
            around.gofers().iter().map(|(gofer, root)| (format!("the root of the gofer, pid {}", gofer.id.pid), root));
        let roots = symfs.filter(|_| around.sandbox.is_some()).chain(gofers).flat_map(|(place, root)| {
            let paths = root.find_elf_files("/".as_ref()).into_iter();
            paths.filter_map(move |path| Offer::new(root.open(&path), Name::of_path(&path), place.clone()))
        });
        let started = Instant::now();
        given.chain(roots).take_while(move |_| started.elapsed() < limits::SEARCH_TIME)
    }

    /// The one offer that all the unplaced code in its reach agrees with, if there is one.
    fn pick(
        &self,
        unplaced: &UnplacedPage<'_>,
        page: Probes,
        offers: &mut dyn Iterator<Item = Offer>,
    ) -> Result<Option<(Offer, u64)>, Miss> {
        let (mut fitting, mut weak) = (Vec::<(Offer, u64)>::new(), false);
        for offer in offers {
            let votes = |theirs: &Probes| {
                page.iter().zip(theirs).filter(|(ours, theirs)| ours == theirs && **ours != 0).count()
            };
            let biases = self.probes.of(&offer);
            let biases =
                biases.iter().map(|(addr, theirs)| (votes(theirs), unplaced.mapping.span.start.0.wrapping_sub(addr.0)));
            let mut biases: Vec<_> =
                biases.filter(|&(votes, bias)| votes > 0 && (bias == 0 || !offer.elf.fixed)).collect();
            biases.sort_unstable_by(|a, b| b.cmp(a));
            for (_, bias) in biases.into_iter().take(8) {
                match support(unplaced, &Load { elf: offer.elf.clone(), bias }) {
                    Some(true) => fitting.push((offer.clone(), bias)),
                    Some(false) => weak = true,
                    None => {}
                }
            }
        }
        let agree = |all: &[&(Offer, u64)]| {
            all.windows(2).all(|pair| pair[0].1 == pair[1].1 && is_interchangeable(&pair[0].0.elf, &pair[1].0.elf))
        };
        let (all, named): (Vec<_>, Vec<_>) =
            (fitting.iter().collect(), fitting.iter().filter(|(offer, _)| offer.named).collect());
        if let Some(choice) = [all, named].iter().find(|group| !group.is_empty() && agree(group)) {
            return Ok(Some(choice[0].clone()));
        }
        let tried = fitting
            .iter()
            .take(8)
            .map(|(offer, _)| Attempt { place: offer.name.to_string(), result: "holds the same bytes".into() });
        if fitting.is_empty() && !weak {
            Ok(None)
        } else {
            Err(Miss { reason: Reason::Ambiguous, tried: tried.collect() })
        }
    }
}

/// Two programs without build IDs can have the same code under different names.
fn is_interchangeable(one: &Elf, other: &Elf) -> bool {
    let same_names = || !one.has_symtab() || !other.has_symtab() || one.data_of(".strtab") == other.data_of(".strtab");
    same_program(one, other) && (one.build_id.is_some() || same_names())
}

/// `None` if anything in memory speaks against `load`; otherwise whether enough speaks for it.
fn support(unplaced: &UnplacedPage<'_>, load: &Load) -> Option<bool> {
    let (mut evidence, read) = (0, |span| unplaced.process.memory(span));
    for (pages, ..) in load.pages() {
        for code in crate::addr::overlapping(unplaced.all, pages, |code| code.span) {
            let agreement = compare(&read, load, code.span, Extent::FirstDifference)
                .ok()
                .filter(|agreement| !agreement.contradicted)?;
            evidence += agreement.evidence;
        }
    }
    // The first page is there only if the program has touched it.
    let first = load
        .elf
        .loads()
        .find(|segment| segment.offset.0 == 0)
        .map(|segment| ProcessAddr(segment.addr.0.wrapping_add(load.bias)));
    let header = first.and_then(|addr| header_at(&read, addr));
    header
        .is_none_or(|header| header.build_id == load.elf.build_id)
        .then_some(Agreement { evidence, ..Agreement::default() }.is_strong())
}
