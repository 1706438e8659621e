//! Go's pc-value lists, which give each instruction of a function a number: its stack depth, file, line or inlined call.
//!
//! A list has pairs of varints. The first is a change in the value, with its sign in the lowest bit. The second is the
//! number of instructions that have the new value. A change of 0 ends the list, except at its start.

use gimli::{EndianSlice, LittleEndian, Reader as _};

/// The value from the end of the previous run up to `end`, which counts bytes from the start of the function.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Run {
    pub end: u32,
    pub value: i32,
}

/// Decodes the list at the start of `bytes` into `runs`, and returns `None` if it is damaged. `quantum` is the size of
/// the smallest instruction. Lists can be shared and of any length, so the bytes that are read come out of `budget`.
pub(super) fn decode(
    bytes: &[u8],
    quantum: u32,
    budget: &mut usize,
    runs: &mut Vec<Run>,
) -> Option<()> {
    let affordable = &bytes[..bytes.len().min(*budget)];
    let mut rest = EndianSlice::new(affordable, LittleEndian);
    let result = read_runs(&mut rest, quantum, runs);
    *budget -= affordable.len() - rest.len();
    result
}

fn read_runs(
    list: &mut EndianSlice<'_, LittleEndian>,
    quantum: u32,
    runs: &mut Vec<Run>,
) -> Option<()> {
    let mut run = Run { end: 0, value: -1 };
    loop {
        let change = list.read_uleb128_u32().ok()?;
        if change == 0 && run.end > 0 {
            return Some(());
        }
        let size = (change >> 1).cast_signed();
        run.value = run
            .value
            .wrapping_add(if change & 1 == 0 { size } else { !size });
        let length = list.read_uleb128_u32().ok()?.checked_mul(quantum)?;
        run.end = run.end.checked_add(length)?;
        if length > 0 {
            runs.push(run);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(list: &[u8], quantum: u32, mut budget: usize) -> Option<Vec<(u32, i32)>> {
        let mut runs = Vec::new();
        decode(list, quantum, &mut budget, &mut runs)?;
        Some(runs.iter().map(|run| (run.end, run.value)).collect())
    }

    #[test]
    fn a_list_gives_each_run_of_instructions_a_value() {
        for (list, quantum, runs) in [
            (&[2, 5, 16, 7, 0][..], 1, Some(vec![(5, 0), (12, 8)])),
            (&[22, 5, 5, 7, 0], 4, Some(vec![(20, 10), (48, 7)])),
            (&[0, 0x81, 1, 0], 1, Some(vec![(129, -1)])),
            (&[2, 0, 2, 3, 0], 1, Some(vec![(3, 1)])),
            (&[2, 5], 1, None),
            (&[2, 0x85], 1, None),
        ] {
            assert_eq!(decoded(list, quantum, 100), runs, "{list:?}");
        }
    }

    #[test]
    fn a_list_beyond_the_budget_is_not_read() {
        assert_eq!(decoded(&[2, 5, 0], 1, 3), Some(vec![(5, 0)]));
        assert_eq!(decoded(&[2, 5, 0], 1, 2), None);
    }
}
