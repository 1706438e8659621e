//! Rules for code that has no unwind entry, from what its instructions and its runtime show.

use super::machine::Machine;
use super::rule::{Habit, Row, Rule, Value};
use crate::profile::Cut;

/// What is known of the code at an address.
#[derive(Default)]
pub(super) struct Site<'a> {
    pub function: &'a str,
    /// How far into the function it is, and the function's size.
    pub position: Option<(u64, u64)>,
    /// Some bytes at the function's start, before the address, and from it on. Empty if they are not known.
    pub start: Vec<u8>,
    pub before: Vec<u8>,
    pub ahead: Vec<u8>,
    pub was_interrupted: bool,
    /// Whether a runtime made it that gives its functions frames.
    pub has_frames: bool,
}

/// CPython's trampoline is a call within a frame of 16 bytes, which its last 7 bytes of code have.
/// Some builds make that with `push rbp`, and others with `sub rsp, 8`.
fn trampoline(site: &Site<'_>) -> Option<Rule> {
    let (offset, size) = site.position?;
    let (left, pushes) = (size.checked_sub(offset)?, size.is_multiple_of(4));
    Some(Rule::Row(match left {
        _ if ![8, 11, 12, 15].contains(&size) => return None,
        2..=7 if pushes => Row::new(Value::Register(7, 16), [(6, Value::Saved(-16)), (16, Value::Saved(-8))], 16),
        2..=7 => Machine::X86.frameless(8),
        _ => Machine::X86.frameless(0),
    }))
}

pub(super) fn rule(machine: Machine, site: &Site<'_>, cause: Cut) -> Rule {
    if machine == Machine::X86
        && site.function.starts_with("py::")
        && let Some(rule) = trampoline(site)
    {
        return rule;
    }
    let prologue = machine.prologue(&site.start).zip(site.position);
    if site.was_interrupted {
        match prologue {
            _ if machine.is_leaving(&site.ahead, site.function.ends_with("@plt")) => {
                return Rule::Row(machine.frameless(0));
            }
            Some((pushed, (offset, _))) if offset <= pushed => {
                return Rule::Row(machine.frameless(if offset == pushed { 8 } else { 0 }));
            }
            None if site.position.is_some_and(|(offset, _)| offset < 4) => {
                return Rule::FramePointer(Habit::Unknown, cause);
            }
            _ if machine.ends_with_epilogue(&site.before) => return Rule::FramePointer(Habit::Unknown, cause),
            _ => {}
        }
    }
    let habit = match prologue {
        Some(_) => Habit::Seen,
        None if site.has_frames => Habit::Usual,
        None => Habit::Unknown,
    };
    Rule::FramePointer(habit, cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// At each instruction, how far the CFA is above the stack pointer, or 0 for a frame pointer that is surely set.
    fn frames(function: &str, instructions: &str, has_code: bool) -> Vec<Option<i64>> {
        let instructions: Vec<_> = instructions.split(' ').map(|bytes| hex::decode(bytes).unwrap()).collect();
        let at = |index: usize| {
            let (before, ahead) = (instructions[..index].concat(), instructions[index..].concat());
            let position = Some((before.len() as u64, (before.len() + ahead.len()) as u64));
            let code = if has_code {
                Site { start: instructions.concat(), before, ahead, ..Site::default() }
            } else {
                Site::default()
            };
            match rule(Machine::X86, &Site { function, position, was_interrupted: true, ..code }, Cut::NoTable) {
                Rule::Row(Row { cfa: Value::Register(7, offset), .. }) => Some(offset),
                Rule::FramePointer(Habit::Seen, _) => Some(0),
                _ => None,
            }
        };
        (0..instructions.len()).map(at).collect()
    }

    #[test]
    fn prologues_epilogues_and_trampolines() {
        assert_eq!(frames("f", "f30f1efa 55 4889e5 90 5d c3", true), [8, 8, 16, 0, 0, 8].map(Some));
        assert_eq!(frames("f", "55 4889e5 5d ffe0", true), [Some(8), Some(16), Some(0), None]);
        assert_eq!(frames("f", "4883ec08 ffd1 4883c408 c3", true), [None, None, None, Some(8)]);
        assert_eq!(frames("py::f", "4883ec08 ffd1 4883c408 c3", false), [8, 16, 16, 8].map(Some));
        assert_eq!(frames("py::f", "f30f1efa 55 4889e5 ffd1 5d c3", false), [8, 8, 16, 16, 16, 8].map(Some));
    }
}
