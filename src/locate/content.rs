//! Code with no usable file behind it, recognized by its bytes.

use super::verify::{header_at, same_program};
use super::{Locator, Surroundings, embedded};
use crate::addr::{Address, ElfAddr, FileOffset, PAGE, ProcessAddr, Span};
use crate::blob::BlobKey;
use crate::elf::Elf;
use crate::id::Digest;
use crate::limits;
use crate::process::Process;
use crate::process::maps::{DELETED, Mapping};
use crate::reason::{Attempt, Miss, Reason};
use crate::text::Name;
use rustc_hash::FxHashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// The size of an ELF header.
pub(super) const HEADER: u64 = 64;
/// The length of `mov $number, %eax; syscall`, which systrap turns into a jump.
const SYSCALL: usize = 7;

/// A binary at an address.
#[derive(Clone)]
pub(crate) struct Load {
    pub elf: Elf,
    /// What was added to its linked addresses.
    pub bias: u64,
}

impl Load {
    /// The pages of each code segment, in memory, with the file offset of the first.
    pub fn pages(&self) -> impl Iterator<Item = (Span<ProcessAddr>, FileOffset, Span<FileOffset>)> {
        self.elf.code().filter_map(|code| {
            let start = ProcessAddr(code.addr.0.wrapping_add(self.bias));
            let lead = start.0 % PAGE;
            let pages = Span::sized(
                ProcessAddr(start.0 - lead),
                code.file_size.checked_add(lead)?.checked_next_multiple_of(PAGE)?,
            );
            Some((pages, FileOffset(code.offset.0.checked_sub(lead)?), code.in_file()))
        })
    }
}

#[derive(Default)]
pub(crate) struct Agreement {
    /// The memory that equals the file, and the offset at which each run starts.
    pub runs: Vec<(Span<ProcessAddr>, FileOffset)>,
    /// Whether any page differs.
    pub contradicted: bool,
    /// Equal bytes that are not padding.
    evidence: usize,
}

impl Agreement {
    pub fn is_strong(&self) -> bool {
        self.evidence >= 32
    }
}

fn is_syscall(code: &[u8]) -> bool {
    matches!(code, [0xb8, _, _, _, _, 0x0f, 0x05, ..])
}

/// The file's bytes for `len` bytes at `offset`, with room on both sides for a patch that crosses
/// the edge. Zeros stand for what is outside the file.
fn with_margin(elf: &Elf, offset: FileOffset, len: u64) -> io::Result<Vec<u8>> {
    let lead = offset.0.min(SYSCALL as u64);
    let part = elf.blob.slice(offset.0 - lead, lead + len + SYSCALL as u64);
    let mut bytes = vec![0; len as usize + 2 * SYSCALL];
    part.read_into(0, &mut bytes[SYSCALL - lead as usize..][..part.len() as usize])?;
    Ok(bytes)
}

/// Whether systrap has a reason to copy the page at `offset`.
pub(crate) fn has_syscall(elf: &Elf, offset: FileOffset) -> bool {
    with_margin(elf, offset, PAGE).is_ok_and(|page| page.windows(SYSCALL).any(is_syscall))
}

/// Whether `memory` is `file`, which has a margin, but for patched system calls and a few breakpoints.
fn is_same_code(memory: &[u8], file: &[u8]) -> bool {
    if memory == &file[SYSCALL..][..memory.len()] {
        return true;
    }
    let mut breakpoints = 0;
    memory.iter().enumerate().all(|(at, &byte)| {
        byte == file[SYSCALL + at] || (1..=SYSCALL).any(|start| is_syscall(&file[at + start..])) || {
            breakpoints += 1;
            byte == 0xcc && breakpoints <= 4
        }
    })
}

/// Compares the part of `span` that `load` has code for, page by page.
pub(crate) fn compare(
    process: &Process,
    load: &Load,
    span: Span<ProcessAddr>,
    stop_early: bool,
) -> io::Result<Agreement> {
    let mut agreement = Agreement::default();
    for (pages, first, code) in load.pages() {
        let Some(common) = pages.intersect(span) else { continue };
        let code = Span { start: code.start.max(FileOffset(HEADER)), ..code };
        // The first read is small, since most candidates fail at once.
        let (mut at, mut step) = (common.start, PAGE);
        while let Some(chunk) = Span::sized(at, step).intersect(common) {
            let base = first.plus(at.since(pages.start));
            let (memory, file) = (process.memory(chunk)?, with_margin(&load.elf, base, chunk.len())?);
            for page in (0..chunk.len()).step_by(PAGE as usize) {
                let offset = base.plus(page);
                let Some(part) = Span::sized(offset, PAGE.min(chunk.len() - page)).intersect(code) else { continue };
                let (from, len) = (part.start.since(base) as usize, part.len() as usize);
                let ours = &memory[from..][..len];
                if !is_same_code(ours, &file[from..][..len + 2 * SYSCALL]) {
                    agreement.contradicted = true;
                    if stop_early {
                        return Ok(agreement);
                    }
                    continue;
                }
                if !agreement.is_strong() {
                    agreement.evidence += ours.iter().filter(|byte| !matches!(byte, 0 | 0x90 | 0xcc)).count();
                }
                let page = Span::sized(at.plus(page), PAGE);
                match agreement.runs.last_mut() {
                    Some((run, start)) if run.end == page.start && start.plus(run.len()) == offset => {
                        run.end = page.end
                    }
                    _ => agreement.runs.push((page, offset)),
                }
            }
            (at, step) = (chunk.end, 1 << 20);
        }
    }
    Ok(agreement)
}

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
        let known = crate::lock(&self.files).get(&offer.elf.blob.key()).cloned();
        known.unwrap_or_else(|| {
            let (made, mut files) = (code_probes(&offer.elf), crate::lock(&self.files));
            if files.len() >= 256 {
                files.clear();
            }
            files.entry(offer.elf.blob.key()).or_insert(made).clone()
        })
    }
}

/// A file that unplaced code may be from.
#[derive(Clone)]
pub(crate) struct Offer {
    pub elf: Elf,
    /// The path to show.
    pub name: Name,
    pub place: String,
    /// Whether it lies inside a file that keeps changing.
    pub(super) embedded: bool,
    named: bool,
}

impl Offer {
    pub(super) fn new(file: io::Result<crate::blob::Blob>, name: Name, place: String) -> Option<Self> {
        let elf =
            Elf::parse(file.ok()?).ok().filter(|elf| elf.has_code() && !crate::sys::fs::is_oversized(&elf.blob))?;
        Some(Self { elf, name, place, embedded: false, named: false })
    }
}

/// One page of unplaced code, in its process.
pub(crate) struct Puzzle<'a> {
    pub process: &'a Process,
    pub around: &'a Surroundings,
    pub mappings: &'a [Mapping],
    /// The mapping that starts with the page.
    pub mapping: &'a Mapping,
    /// All the code that is still unplaced, in address order.
    pub loose: &'a [Mapping],
}

impl Locator {
    /// The binary that the page belongs to, and its bias.
    pub fn recognize(&self, puzzle: &Puzzle<'_>) -> Result<(Offer, u64), Miss> {
        let Puzzle { process, around, mapping, .. } = *puzzle;
        let page = process.memory(Span::sized(mapping.span.start, PAGE));
        let page = page.map_err(|error| Miss {
            reason: super::reason_for(&error),
            tried: vec![Attempt { place: "mem".into(), result: crate::error::cause(&error) }],
        })?;
        let pick = |offers: &mut dyn Iterator<Item = Offer>| self.pick(puzzle, probes(&page), offers);

        let named = self.hints.files.iter().map(|file| Offer {
            elf: file.elf.clone(),
            name: file.path.clone(),
            place: file.flag.clone(),
            embedded: false,
            named: true,
        });
        let shown = |path: &Name| around.own_path(&path.without_suffix(DELETED));
        let held = around.descriptors().iter().filter(|_| around.sandbox.is_some()).filter_map(|open| {
            let is_pool = crate::process::maps::Backing::of(&open.path) == crate::process::maps::Backing::Pool;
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
        if let Some((offer, bias)) = pick(&mut embedded::offers(puzzle))? {
            match embedded::recover(offer) {
                Ok(offer) => return Ok((offer, bias)),
                Err(attempt) => tried.push(attempt),
            }
        }
        let key = Digest::of(
            &[&page[..], &around.sandbox.as_ref().map_or(0, |sandbox| sandbox.sentry.id.pid).to_le_bytes()].concat(),
        );
        let lately = |searched: &Instant| searched.elapsed() < Duration::from_secs(300);
        if !crate::lock(&self.probes.hopeless).get(&key).is_some_and(lately) {
            if let Some(found) = pick(&mut self.offers_in_folders(around))? {
                return Ok(found);
            }
            let mut hopeless = crate::lock(&self.probes.hopeless);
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
        puzzle: &Puzzle<'_>,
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
                biases.iter().map(|(addr, theirs)| (votes(theirs), puzzle.mapping.span.start.0.wrapping_sub(addr.0)));
            let mut biases: Vec<_> =
                biases.filter(|&(votes, bias)| votes > 0 && (bias == 0 || !offer.elf.fixed)).collect();
            biases.sort_unstable_by(|a, b| b.cmp(a));
            for (_, bias) in biases.into_iter().take(8) {
                match support(puzzle, &Load { elf: offer.elf.clone(), bias }) {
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
fn support(puzzle: &Puzzle<'_>, load: &Load) -> Option<bool> {
    let mut evidence = 0;
    for (pages, ..) in load.pages() {
        for loose in crate::addr::overlapping(puzzle.loose, pages, |loose| loose.span) {
            let agreement =
                compare(puzzle.process, load, loose.span, true).ok().filter(|agreement| !agreement.contradicted)?;
            evidence += agreement.evidence;
        }
    }
    // The first page is there only if the program has touched it.
    let first = load
        .elf
        .loads()
        .find(|segment| segment.offset.0 == 0)
        .map(|segment| ProcessAddr(segment.addr.0.wrapping_add(load.bias)));
    let header = first.and_then(|addr| header_at(puzzle.process, addr));
    header
        .is_none_or(|header| header.build_id == load.elf.build_id)
        .then_some(Agreement { evidence, ..Agreement::default() }.is_strong())
}
