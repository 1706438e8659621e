//! The JIT code that a forked child has from its parent.

use super::code::JitCode;
use super::layer::{LoadPhase, Owner, differ};
use super::scope::Delivery;
use crate::base::addr::{ProcessAddr, Span};
use crate::base::id::ProcessId;
use crate::base::lifetime::Lifetime;
use std::ops::Range;
use std::rc::Rc;

/// A parent's code, which a child has as it was at the fork.
#[derive(Clone)]
pub(crate) struct Inherited {
    pub code: Rc<JitCode>,
    /// The earliest and the latest that the fork can have been.
    pub fork: Range<u64>,
    /// Whether the child may list code in its parent's log first and open its own later. No known runtime does that.
    pub may_switch_logs: bool,
}

impl Inherited {
    /// What a process has from its `ancestors`, which are its parent, that one's parent, and so on.
    ///
    /// `code_of` gives an ancestor's code, over what it has inherited itself. `fork_of` says when a process was forked.
    pub fn from_ancestors(
        process: ProcessId,
        ancestors: &[ProcessId],
        mut code_of: impl FnMut(ProcessId, Option<Self>) -> Option<Rc<JitCode>>,
        fork_of: impl Fn(ProcessId) -> Range<u64>,
    ) -> Option<Self> {
        let mut inherited = None;
        for (index, &parent) in ancestors.iter().enumerate().rev() {
            let child = ancestors[..index].last().copied().unwrap_or(process);
            inherited = code_of(parent, inherited).map(|code| Self {
                code,
                fork: fork_of(child),
                may_switch_logs: false,
            });
        }
        inherited
    }

    /// What the parent had at `addr` when it forked. It narrows `span` to the addresses that have the same answer.
    ///
    /// The time of the fork is not exact, so the parent must have had the same function at both of its bounds.
    pub(super) fn at_fork(&self, addr: ProcessAddr, span: &mut Span<ProcessAddr>) -> Option<Owner> {
        let latest = self.code.at(addr, self.fork.end);
        let earliest = if latest.during.contains(&self.fork.start) {
            latest.clone()
        } else {
            self.code.at(addr, self.fork.start)
        };
        *span = span.intersect(latest.span).unwrap_or_default();
        *span = span.intersect(earliest.span).unwrap_or_default();

        let latest = latest.owner?;
        let earliest = earliest.owner?;
        if differ(&latest, &earliest) {
            Some(Owner::Contested)
        } else if earliest.phase() > latest.phase() {
            // The less certain of the two answers counts.
            Some(earliest)
        } else {
            Some(latest)
        }
    }

    /// The `inherited` function, which is contested if the parent's log has got another for `addr` by `time`.
    pub(super) fn since_fork(
        &self,
        inherited: Owner,
        addr: ProcessAddr,
        time: u64,
    ) -> Lifetime<Owner> {
        let mut found = self.code.at(addr, time.max(self.fork.end));
        let mut is_replaced = found
            .owner
            .take()
            .is_some_and(|later| differ(&later, &inherited));
        for layer in self.code.layers_of_children() {
            let listed = layer.at(addr, time);
            found.narrow(&listed);
            is_replaced |= listed.owner.is_some_and(|listed| match &listed {
                Owner::Function(function, _) => {
                    listed.is_listed() && function.listed_by() >= self.fork.start
                }
                Owner::Contested => true,
            });
        }
        found.owner = Some(if is_replaced {
            Owner::Contested
        } else {
            inherited
        });
        found
    }
}

/// Decides between a process's own function and the one that it inherited at the same address.
pub(super) fn own_or_inherited(own: Owner, mut inherited: Owner, delivery: Delivery) -> Owner {
    // A function that the parent listed only after the fork was never the child's.
    if inherited.is_backdated() {
        return own;
    }
    let is_other = differ(&own, &inherited);
    match own {
        // Its own function comes only later, unless that one's line was held back.
        Owner::Function(_, LoadPhase::Backdated) => {
            if let Owner::Function(function, _) = &mut inherited {
                function.is_proven &= delivery == Delivery::Prompt || !is_other;
            }
            inherited
        }
        // Its own function is taking the place of the inherited one at about this time.
        Owner::Function(mut function, LoadPhase::Arriving) if is_other => {
            if inherited.phase() == LoadPhase::Settled {
                return Owner::Contested;
            }
            // The parent's may have come only after the fork.
            function.is_proven = false;
            Owner::Function(function, LoadPhase::Arriving)
        }
        _ => own,
    }
}
