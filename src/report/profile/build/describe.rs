//! Turns a sample into the words of its stack, in the layout that `profile/stacks.rs` describes.

use super::addresses::AddressNamer;
use super::contexts::ContextTable;
use super::depth::Depth;
use super::naming::LocationTable;
use crate::capture::evidence::kernel::Kernel;
use crate::perfdata::recording::Cursor;
use crate::perfdata::recording::sample_counts::{SampleCount, SampleKey};
use crate::perfdata::recording::timeline::{AddressSpaceId, LATEST};
use crate::perfdata::sample::Sample;
use crate::report::profile::stacks::{CUT, NOT_CUT};
use crate::resolve::Resolver;
use crate::unwind::{Callers, Frames};

pub(super) struct SampleDescriber<'a> {
    pub contexts: ContextTable<'a>,
    pub addresses: AddressNamer<'a>,
    /// Whether any stack so far was cut.
    pub has_cuts: bool,
    cursor: Cursor<'a>,
    wants_callers: bool,
    callers: Callers<'a>,
    /// A buffer that is used again for each sample.
    frames: Frames,
}

impl<'a> SampleDescriber<'a> {
    pub fn new(resolver: &'a Resolver<'a>, kernel: &'a Kernel<'a>, depth: Depth) -> Self {
        Self {
            contexts: ContextTable::new(resolver, depth.threads),
            addresses: AddressNamer::new(LocationTable::new(resolver, kernel, depth)),
            has_cuts: false,
            cursor: resolver.cursor(),
            wants_callers: depth.callers,
            callers: Callers::new(resolver),
            frames: Frames::new(),
        }
    }

    /// Whether all the samples that were counted under `key` have the same context and mapping, so that the first can
    /// stand for them all.
    pub fn is_steady(&mut self, key: &SampleKey, count: &SampleCount) -> bool {
        let space = self.cursor.space(key.pid, count.first);
        let context = self.contexts.find(key, space, count.first);
        self.cursor.is_steady(key, count) && context.during.contains(&count.last)
    }

    /// Appends a stack that has no callers to `words`. Returns the address space of the sampled process.
    pub fn append_leaf(
        &mut self,
        key: &SampleKey,
        time: u64,
        words: &mut Vec<u32>,
    ) -> Option<AddressSpaceId> {
        let space = self.cursor.space(key.pid, time);
        let context = self.contexts.find(key, space, time);
        words.extend([context.id, NOT_CUT]);
        self.addresses
            .append(&mut self.cursor, key.mode, space, key.addr, time, words);
        space
    }

    /// Appends the sample's stack to `words`, as a stack of `event`.
    pub fn append_stack(&mut self, sample: &Sample<'_>, event: usize, words: &mut Vec<u32>) {
        let start = words.len();
        let time = sample.time.min(LATEST);
        let key = SampleKey {
            event: event as u32,
            ..SampleKey::of(sample)
        };
        let space = self.append_leaf(&key, time, words);
        if !self.wants_callers {
            return;
        }
        if let Some(cut) = self
            .callers
            .find(sample, space, &mut self.cursor, &mut self.frames)
        {
            words[start + CUT] = cut as u32;
            self.has_cuts = true;
        }
        for &(mode, addr) in &self.frames[1..] {
            self.addresses
                .append(&mut self.cursor, mode, space, addr, time, words);
        }
    }
}
