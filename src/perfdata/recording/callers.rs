//! The addresses that perf or our own report may look up for a sample, besides the one that was executing.

use super::outer::OuterFrames;
use super::seen_words::SeenWords;
use super::session::Session;
use super::timeline::AddressSpaceId;
use crate::perfdata::Fields;
use crate::perfdata::sample::{Sample, Stack};
use std::env::consts::ARCH;

/// arm64 may keep a signature in the bits of a return address above these.
const ARM_ADDRESS_BITS: u64 = (1 << 48) - 1;

/// How else a 64-bit word of a stack may hold an address, besides being one.
#[derive(Clone, Copy)]
enum WordForm {
    Plain,
    /// The code is 32-bit, so each half may be one.
    TwoHalves,
    /// It may be one with a signature.
    Signed,
}

impl WordForm {
    #[inline]
    fn of(stack: &Stack<'_>, session: &Session) -> Self {
        if stack.is_copied && !stack.has_registers() {
            Self::TwoHalves
        } else if session.facts.arch.as_deref().unwrap_or(ARCH) == "aarch64" {
            Self::Signed
        } else {
            Self::Plain
        }
    }

    /// Gives `scan` each address that `word` may hold, and returns the earliest of its answers.
    #[inline]
    fn scan_word(self, word: u64, scan: &mut impl FnMut(u64) -> u64) -> u64 {
        let until = scan(word);
        match self {
            Self::TwoHalves => until
                .min(scan(word >> 32))
                .min(scan(word & u64::from(u32::MAX))),
            Self::Signed if word > ARM_ADDRESS_BITS => until.min(scan(word & ARM_ADDRESS_BITS)),
            Self::Signed | Self::Plain => until,
        }
    }
}

/// Goes through the stacks of a recording's samples.
#[derive(Default)]
pub(crate) struct CallerScan {
    outer: OuterFrames,
    seen: SeenWords,
}

impl CallerScan {
    /// Gives `scan` each word of a sample that may be an address of code, unless an earlier sample had it with the
    /// same meaning. `scan` answers until when that meaning holds.
    ///
    /// Only unwinding would tell which words of a stack copy are return addresses, and too many do no harm.
    #[inline]
    pub fn scan(
        &mut self,
        session: &Session,
        sample: &Sample<'_>,
        space: AddressSpaceId,
        mut scan: impl FnMut(u64) -> u64,
    ) {
        let stack = sample.stack();
        if !session.facts.events.have_addresses_outside_call_chain() {
            self.outer
                .scan_new(stack.entries, space, sample.time, |word| {
                    self.seen.scan_once(space, sample.time, word, &mut scan)
                });
            return;
        }
        let form = WordForm::of(&stack, session);
        for word in stack.before_memory.words() {
            form.scan_word(word, &mut scan);
        }
        if let Some(cookie) = stack.cookie()
            && let Some((_, chain)) = session.deferred.get(sample.tid, cookie)
        {
            for word in Fields(chain).words() {
                form.scan_word(word, &mut scan);
            }
        }
        let memory = Fields(stack.memory);
        self.outer.scan_new(memory, space, sample.time, |word| {
            form.scan_word(word, &mut scan)
        });
    }
}
