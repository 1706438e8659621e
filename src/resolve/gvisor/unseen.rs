//! Pages of gVisor's pool that no scan saw.

use super::{EXEC_TIME, is_same_code};
use crate::base::addr::{Address, FileOffset, PAGE, ProcessAddr, Span};
use crate::base::mapping::{Backing, VDSO};
use crate::base::proof::Proof;
use crate::perfdata::recording::timeline::MapId;
use crate::resolve::Resolver;
use crate::resolve::indexed::is_random;
use crate::resolve::snapshot::Region;
use crate::symbols::elf::compare::{Load, has_syscall};
use crate::symbols::mapped_binary::MappedBinary;

const LARGEST_VDSO: u64 = 16 * PAGE;
/// A file that is mapped further away than this is no part of the same binary.
const FURTHEST: u64 = 1 << 30;
/// How many records on each side are looked at.
const MOST_NEIGHBOURS: usize = 256;

/// What a mapping of a file says about some pages near it.
enum Claim {
    /// They lie in the midst of its binary's text, at this place.
    Inside(MappedBinary),
    /// They are not its binary's, although they would have to be.
    Against,
    Nothing,
}

/// The part of `region` that is at `wanted` in the pool, if the region is the guest's vDSO.
fn part_of_vdso(region: &Region, wanted: Span<FileOffset>) -> Option<MappedBinary> {
    let code = region.outcome.as_ref().ok()?;
    let is_there = *code.name == *VDSO.as_bytes()
        && region.mapping.backing() == Backing::Pool
        && region.mapping.in_file().covers(wanted);
    is_there.then(|| code.advanced(wanted.start.since(region.mapping.offset)))
}

impl Resolver<'_> {
    /// The code at `span` in the mapping `id`.
    pub(super) fn unseen_pages(&self, id: MapId, span: Span<ProcessAddr>) -> Option<MappedBinary> {
        self.guest_vdso(id, span)
            .or_else(|| self.by_position(id, span))
    }

    /// The guest's vDSO keeps its place in the pool for as long as the sandbox lives, so any stub's scan shows it.
    fn guest_vdso(&self, id: MapId, span: Span<ProcessAddr>) -> Option<MappedBinary> {
        let mapped = self.timeline().map(id);
        if span.len() > LARGEST_VDSO || !mapped.record.name.starts_with(b"/memfd:") {
            return None;
        }
        let wanted = Span::sized(mapped.record.part(span).offset, span.len());
        let nearest = self.nearest_snapshot(mapped.space);
        for stub in nearest.into_iter().chain(self.fellow_stubs(mapped.space)) {
            for seen in &stub.regions {
                if let Some(part) = part_of_vdso(&seen.region, wanted) {
                    return Some(part);
                }
            }
        }
        None
    }

    /// gVisor copies a page of a file to its pool when it patches a system call there, or when the page is a
    /// segment's last. Pages in the midst of a binary's text are very likely such copies, but nothing proves it.
    fn by_position(&self, id: MapId, span: Span<ProcessAddr>) -> Option<MappedBinary> {
        let timeline = self.timeline();
        let made = timeline.map(id).time;
        let maps = &timeline.space(timeline.map(id).space).maps;
        let (earlier, later) =
            maps.split_at(maps.partition_point(|&map| timeline.map(map).time <= made));
        let mut claims = Vec::new();
        for &map in earlier.iter().rev().take(MOST_NEIGHBOURS) {
            let claim = self.claim(map, span);
            if !matches!(claim, Claim::Nothing) {
                claims.push(claim);
                break;
            }
        }
        // If another program's text follows at once, the pages may be that program's.
        for &map in later.iter().take(MOST_NEIGHBOURS) {
            if made == 0 || timeline.map(map).time > made.saturating_add(EXEC_TIME) {
                break;
            }
            claims.push(self.claim(map, span));
        }
        only_candidate(claims)
    }

    fn claim(&self, map: MapId, pages: Span<ProcessAddr>) -> Claim {
        let record = &self.timeline().map(map).record;
        let is_near = record.span.start.0.abs_diff(pages.start.0) < FURTHEST;
        if !is_near || record.backing() != Backing::File {
            return Claim::Nothing;
        }
        let resolutions = self.resolutions(map);
        let claim = match resolutions.at(record.span.start) {
            Ok((file, _)) => claim_of_file(file, record.span, pages),
            Err(_) => None,
        };
        match claim {
            Some(claim) => claim,
            None if is_random(pages.start) => Claim::Nothing,
            // Among fixed addresses, any other file means another program.
            None => Claim::Against,
        }
    }
}

/// What `file`, which is mapped at `span`, says about `pages`. `None` if its text does not reach there.
fn claim_of_file(
    file: &MappedBinary,
    span: Span<ProcessAddr>,
    pages: Span<ProcessAddr>,
) -> Option<Claim> {
    let elf = file.elf()?;
    let load = Load::of_code(elf, file.offset, span)?;
    let (text, first, code) = load.pages().find(|(text, ..)| text.covers(pages))?;
    let offset = first.plus(pages.start.since(text.start));
    // Any program may have a page at a fixed address, so there gVisor must have had a reason to copy each one.
    if !is_random(pages.start) {
        for distance in (0..pages.len()).step_by(PAGE as usize) {
            let page = offset.plus(distance);
            if page.plus(PAGE) < code.end && !has_syscall(elf, page) {
                return Some(Claim::Against);
            }
        }
    }
    Some(Claim::Inside(MappedBinary {
        proof: file.proof.max(Proof::Likely),
        in_root: false,
        ..file.at(offset)
    }))
}

/// The binary that all the claims agree on.
fn only_candidate(claims: Vec<Claim>) -> Option<MappedBinary> {
    let mut candidate: Option<MappedBinary> = None;
    for claim in claims {
        match (claim, &candidate) {
            (Claim::Nothing, _) => {}
            (Claim::Inside(file), None) => candidate = Some(file),
            (Claim::Inside(file), Some(first)) if is_same_code(first, &file) => {}
            _ => return None,
        }
    }
    candidate
}
