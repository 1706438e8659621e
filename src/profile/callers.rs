//! A sample's stack, however it was recorded.

use super::Cut;
use super::unwind::Unwinder;
use crate::addr::{Address, ProcessAddr};
use crate::perfdata::sample::{Sample, Stack, chain};
use crate::perfdata::{Fields, Mode};
use crate::recording::Cursor;
use crate::recording::timeline::ImageId;
use crate::replay::Replay;

pub(crate) struct Callers<'a> {
    replay: &'a Replay<'a>,
    unwinder: Unwinder<'a>,
}

/// An address in each frame, innermost first: where it was interrupted, or within its call.
pub(crate) type Frames = Vec<(Mode, ProcessAddr)>;

/// Appends a call chain to `frames`, which has the sample's own address.
#[inline]
fn add_chain(frames: &mut Frames, entries: Fields<'_>, first: Mode) {
    let (own, mut previous) = (frames.last().map(|(mode, _)| *mode), None);
    for (mode, run) in chain(entries, first) {
        // Each mode's first address is where it was interrupted. The others are return
        // addresses, which may be past the end of a function that ends with a call.
        let mut addrs = run.words().map(ProcessAddr);
        match previous.replace(mode) {
            None if own == Some(mode) => _ = addrs.next(),
            Some(before) if before == mode => {}
            _ => frames.extend(addrs.next().map(|addr| (mode, addr))),
        }
        frames.extend(addrs.map(|addr| (mode, addr.plus(u64::MAX))));
    }
}

/// The processor's record of calls stands for all of the user-space chain but its start.
fn add_branches(frames: &mut Frames, stack: &Stack<'_>) {
    match frames.iter().position(|(mode, _)| *mode == Mode::User) {
        Some(first) => frames.truncate(first + 1),
        None => frames.extend(stack.calls().next().map(|(_, callee)| (Mode::User, callee))),
    }
    frames.extend(stack.calls().map(|(call, _)| (Mode::User, call)));
}

impl<'a> Callers<'a> {
    pub fn new(replay: &'a Replay<'a>) -> Self {
        Self { replay, unwinder: Unwinder::new(replay) }
    }

    /// Fills `frames`, starting with the sample's own address, and says why if callers are missing.
    #[inline]
    pub fn find(
        &mut self,
        sample: &Sample<'_>,
        image: Option<ImageId>,
        cursor: &mut Cursor<'_>,
        frames: &mut Frames,
    ) -> Option<Cut> {
        let stack = sample.stack();
        frames.clear();
        frames.push((sample.mode, sample.ip));
        add_chain(frames, stack.entries, sample.mode);
        if let Some(cookie) = stack.cookie() {
            // After an exec, the chain is the new program's.
            let deferred = self.replay.session.deferred.get(sample.tid, cookie);
            let deferred = deferred.filter(|(time, _)| cursor.image(sample.pid, sample.time.max(*time)) == image);
            let Some((_, chain)) = deferred else { return Some(Cut::Undelivered) };
            add_chain(frames, Fields(chain), Mode::User);
        }
        if stack.calls().next().is_some() {
            add_branches(frames, &stack);
        } else if let Some(image) = image.filter(|_| stack.is_copied) {
            let (kernel, mut user) = (frames.iter().take_while(|(mode, _)| *mode != Mode::User).count(), 0);
            let add = |addr| {
                // Where the sample itself is in user space, its own address is the more precise.
                if user == 0 {
                    frames.truncate(kernel.max(1));
                }
                if user > 0 || kernel > 0 {
                    frames.push((Mode::User, addr));
                }
                user += 1;
            };
            return self.unwinder.unwind(&stack, cursor, (image, sample.time), add).err();
        } else if let Some(image) = image.filter(|_| stack.has_registers())
            && let Some(leaf) = frames.iter().position(|(mode, _)| *mode == Mode::User)
            && let Some(caller) = self.unwinder.unsaved_caller(&stack, cursor, (image, sample.time), frames[leaf].1)
        {
            frames.insert(leaf + 1, (Mode::User, caller.plus(u64::MAX)));
        }
        None
    }
}
