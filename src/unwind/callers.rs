//! Finds a sample's stack, however it was recorded.
//!
//! | `--call-graph` | What the sample has |
//! |---|---|
//! | `fp` | A call chain, which the kernel made by following frame pointers, and which we check |
//! | `fp,defer` | The kernel's part of the chain, and a cookie that leads to a later record with the user's part |
//! | `lbr` | The kernel's part of the chain, and the processor's record of the calls that have not returned |
//! | `dwarf` | The kernel's part of the chain, and a copy of the registers and the stack, which we unwind |

use super::binaries::KnownBinaries;
use super::cut::Cut;
use super::recent::RecentStates;
use super::rule::within_call;
use super::unwinder::Unwinder;
use crate::base::addr::ProcessAddr;
use crate::perfdata::chain_repair::ChainRepair;
use crate::perfdata::recording::Cursor;
use crate::perfdata::recording::timeline::AddressSpaceId;
use crate::perfdata::sample::{Sample, Stack, chain};
use crate::perfdata::{CpuMode, Fields};
use crate::resolve::Resolver;

pub(crate) struct Callers<'a> {
    resolver: &'a Resolver<'a>,
    unwinder: Unwinder<'a>,
    recent: RecentStates,
    /// The indexes of the latest sample's frames that no frame pointer has led to.
    added: Vec<usize>,
}

/// How the frames in user space were found.
enum Found {
    /// By the kernel, which followed frame pointers. The first is at index `first_user`.
    ByChain { first_user: usize },
    /// In a way that needs no check, or not at all.
    Otherwise,
}

/// An address in each frame, innermost first. It is where the frame was interrupted, or within the call that it made.
pub(crate) type Frames = Vec<(CpuMode, ProcessAddr)>;

impl<'a> Callers<'a> {
    pub fn new(resolver: &'a Resolver<'a>) -> Self {
        Self::knowing(resolver, KnownBinaries::default())
    }

    pub(super) fn knowing(resolver: &'a Resolver<'a>, known: KnownBinaries) -> Self {
        Self {
            resolver,
            unwinder: Unwinder::new(resolver, known),
            recent: RecentStates::default(),
            added: Vec::new(),
        }
    }

    pub(super) fn into_known(self) -> KnownBinaries {
        self.unwinder.into_known()
    }

    /// Fills `frames`, starting with the sample's own address. If callers are missing, the result says why.
    #[inline]
    pub fn find(
        &mut self,
        sample: &Sample<'_>,
        space: Option<AddressSpaceId>,
        cursor: &mut Cursor<'_>,
        frames: &mut Frames,
    ) -> Option<Cut> {
        match self.add_frames(sample, space, cursor, frames) {
            Ok(Found::ByChain { first_user }) => {
                let code = self.unwinder.code_at(cursor, space?, sample.time)?;
                code.check_chain(&mut self.recent, frames, first_user, &self.added)
            }
            Ok(Found::Otherwise) => None,
            Err(cut) => Some(cut),
        }
    }

    /// What is wrong with a sample's call chain, as far as the `top` of its stack and its code show that.
    pub fn chain_repair(
        &mut self,
        sample: &Sample<'_>,
        top: &Stack<'_>,
        cursor: &mut Cursor<'_>,
    ) -> ChainRepair {
        let mut runs = chain(sample.stack().entries, sample.mode);
        if let Some((_, in_user_space)) = runs.find(|(mode, _)| *mode == CpuMode::User)
            && let Some(space) = cursor.space(sample.pid, sample.time)
            && let Some(code) = self.unwinder.code_at(cursor, space, sample.time)
        {
            return code.chain_repair(&mut self.recent, in_user_space, top);
        }
        ChainRepair::default()
    }

    /// Fills `frames` as perf would, with all of a call chain, whether or not it can be trusted.
    pub fn find_unchecked(
        &mut self,
        sample: &Sample<'_>,
        space: Option<AddressSpaceId>,
        cursor: &mut Cursor<'_>,
        frames: &mut Frames,
    ) {
        _ = self.add_frames(sample, space, cursor, frames);
    }

    #[inline]
    fn add_frames(
        &mut self,
        sample: &Sample<'_>,
        space: Option<AddressSpaceId>,
        cursor: &mut Cursor<'_>,
        frames: &mut Frames,
    ) -> Result<Found, Cut> {
        let stack = sample.stack();
        frames.clear();
        self.added.clear();
        frames.push((sample.mode, sample.ip));
        add_chain(frames, &mut self.added, stack.entries, sample.mode);
        if let Some(cookie) = stack.cookie() {
            let deferred = self.resolver.session.deferred.get(sample.tid, cookie);
            let (time, chain) = deferred.ok_or(Cut::Undelivered)?;
            // If there was an exec before the chain was taken, the chain is the new program's.
            if cursor.space(sample.pid, sample.time.max(time)) != space {
                return Err(Cut::Undelivered);
            }
            add_chain(frames, &mut self.added, Fields(chain), CpuMode::User);
        }
        if stack.calls().next().is_some() {
            add_branch_records(frames, &stack);
            return Ok(Found::Otherwise);
        }
        let Some(space) = space else {
            return Ok(Found::Otherwise);
        };
        if stack.is_copied {
            self.add_unwound(frames, &stack, cursor, space, sample.time)?;
            return Ok(Found::Otherwise);
        }
        // With `--kernel-callchains`, a sample in user space has no chain.
        let has_chain = !stack.entries.0.is_empty() || stack.cookie().is_some();
        let Some(first_user) = first_user_frame(frames) else {
            return Ok(Found::Otherwise);
        };
        if !has_chain {
            return Ok(Found::Otherwise);
        }
        if stack.has_registers()
            && let Some(mut code) = self.unwinder.code_at(cursor, space, sample.time)
            && let Some(return_address) = code.unsaved_return_address(&stack, frames[first_user].1)
        {
            frames.insert(first_user + 1, (CpuMode::User, within_call(return_address)));
            self.added.push(first_user + 1);
        }
        Ok(Found::ByChain { first_user })
    }

    /// Replaces the user-space frames with those that unwinding the copy of the stack finds.
    fn add_unwound(
        &mut self,
        frames: &mut Frames,
        stack: &Stack<'_>,
        cursor: &mut Cursor<'_>,
        space: AddressSpaceId,
        time: u64,
    ) -> Result<(), Cut> {
        let Some(mut code) = self.unwinder.code_at(cursor, space, time) else {
            return Err(Cut::Unsupported);
        };
        let kernel_frames = first_user_frame(frames).unwrap_or(frames.len());
        let mut is_first = true;
        code.unwind(stack, |addr| {
            if is_first {
                is_first = false;
                if kernel_frames == 0 {
                    // The sample itself is in user space, and its own address is the more precise one.
                    frames.truncate(1);
                    return;
                }
                frames.truncate(kernel_frames);
            }
            frames.push((CpuMode::User, addr));
        })
    }
}

fn first_user_frame(frames: &Frames) -> Option<usize> {
    frames.iter().position(|(mode, _)| *mode == CpuMode::User)
}

/// Appends a call chain to `frames`, which already has the sample's own address. The index of each caller that our
/// recorder has added goes to `added`.
#[inline]
fn add_chain(
    frames: &mut Frames,
    added: &mut Vec<usize>,
    entries: Fields<'_>,
    first_mode: CpuMode,
) {
    let mode_so_far = frames.last().map(|(mode, _)| *mode);
    let mut previous_mode = None;
    for (mode, run) in chain(entries, first_mode) {
        let mut addrs = run.words().map(ProcessAddr);
        if previous_mode == Some(mode) {
            added.push(frames.len());
        } else if let Some(interrupted) = addrs.next() {
            // The first address in each mode is where that mode was interrupted. The others are return addresses.
            let repeats_sample = previous_mode.is_none() && mode_so_far == Some(mode);
            if !repeats_sample {
                frames.push((mode, interrupted));
            }
        }
        frames.extend(addrs.map(|addr| (mode, within_call(addr))));
        previous_mode = Some(mode);
    }
}

/// Puts the processor's record of calls in place of all user-space frames but the first.
fn add_branch_records(frames: &mut Frames, stack: &Stack<'_>) {
    if let Some(first) = first_user_frame(frames) {
        frames.truncate(first + 1);
    } else if let Some((_, callee)) = stack.calls().next() {
        frames.push((CpuMode::User, callee));
    }
    frames.extend(stack.calls().map(|(call, _)| (CpuMode::User, call)));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perfdata::CpuMode::{Kernel, User};
    use crate::perfdata::words;
    use crate::sys::perf_event::sys::{PERF_CONTEXT_KERNEL, PERF_CONTEXT_USER};

    #[test]
    fn only_the_first_address_in_each_mode_is_not_a_return_address() {
        for (mode, entries, expected) in [
            (
                User,
                &[PERF_CONTEXT_USER, 10, 20][..],
                &[(User, 10), (User, 19)][..],
            ),
            (
                User,
                &[10, PERF_CONTEXT_USER, 20],
                &[(User, 10), (User, 19)],
            ),
            (
                Kernel,
                &[PERF_CONTEXT_KERNEL, 10, 20, PERF_CONTEXT_USER, 30, 40],
                &[(Kernel, 10), (Kernel, 19), (User, 30), (User, 39)],
            ),
            (
                Kernel,
                &[PERF_CONTEXT_USER, 30],
                &[(Kernel, 10), (User, 30)],
            ),
        ] {
            let mut frames = vec![(mode, ProcessAddr(10))];
            add_chain(&mut frames, &mut Vec::new(), Fields(&words(entries)), mode);
            let found: Vec<_> = frames.iter().map(|(mode, addr)| (*mode, addr.0)).collect();
            assert_eq!(found, expected);
        }
    }
}
