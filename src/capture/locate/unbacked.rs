//! Code with no usable file behind it, and whether a binary agrees with it.

use super::surroundings::Surroundings;
use crate::base::addr::{ProcessAddr, overlapping};
use crate::base::mapping::Mapping;
use crate::proc::Process;
use crate::symbols::elf::compare::{Agreement, Extent, Load, compare, header_at};

/// One page of unbacked code, in its process.
pub(crate) struct UnbackedPage<'a> {
    pub process: &'a Process,
    pub around: &'a Surroundings,
    /// All the process's mappings, in address order.
    pub mappings: &'a [Mapping],
    /// The part of a mapping that starts with the page.
    pub mapping: &'a Mapping,
    /// All the process's unbacked code, in address order.
    pub unbacked: &'a [Mapping],
    /// Whether there is time to search whole directories and a sentry's memory.
    pub may_search_widely: bool,
}

/// What the process's memory says about a binary at one load bias.
pub(super) enum Support {
    /// Something differs, or cannot be read.
    Contradicted,
    /// Nothing differs, but there is too little code to tell.
    Weak,
    Strong,
}

impl UnbackedPage<'_> {
    /// Compares `load` with all the unbacked code in its reach.
    pub(super) fn support_for(&self, load: &Load) -> Support {
        let read = |span| self.process.memory(span);
        let mut total = Agreement::default();
        for (pages, ..) in load.pages() {
            for code in overlapping(self.unbacked, pages, |code| code.span) {
                match compare(&read, load, code.span, Extent::FirstDifference) {
                    Ok(agreement) if !agreement.contradicted => {
                        total.evidence += agreement.evidence
                    }
                    _ => return Support::Contradicted,
                }
            }
        }
        // The first page is there only if the program has touched it.
        if let Some(first) = load.elf.loads().find(|segment| segment.offset.0 == 0)
            && let Some(header) =
                header_at(&read, ProcessAddr(first.addr.0.wrapping_add(load.bias)))
            && header.build_id != load.elf.build_id
        {
            return Support::Contradicted;
        }
        if total.is_strong() {
            Support::Strong
        } else {
            Support::Weak
        }
    }
}
