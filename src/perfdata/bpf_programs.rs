//! The header's copies of BPF programs, which `perf annotate` reads.
//!
//! perf copies every program on the machine, with its name, its code and its source lines. One section has the
//! programs, and another their type information (BTF). Each section is a count, and then that many entries.

use super::fields::Fields;
use crate::base::addr::{ProcessAddr, Span};

/// The offsets of some fields of the kernel's `bpf_prog_info`.
mod info {
    pub const FUNCTION_COUNT: usize = 104;
    /// perf has replaced these two pointers by offsets into the data that follows the structure.
    pub const FUNCTION_ADDRESSES: usize = 112;
    pub const FUNCTION_SIZES: usize = 120;
    pub const BTF_ID: usize = 128;
}

struct Program<'a> {
    info: Fields<'a>,
    data: Fields<'a>,
}

impl<'a> Program<'a> {
    fn take(section: &mut Fields<'a>) -> Option<Self> {
        let info_size = section.u32()?;
        let data_size = section.u32()?;
        let _arrays = section.u64()?;
        Some(Self {
            info: Fields(section.take(info_size.into())?),
            data: Fields(section.take(data_size.into())?),
        })
    }

    fn array(&self, field: usize) -> Option<Fields<'a>> {
        let offset = self.info.at(field).u64()?;
        Some(self.data.at(offset.try_into().ok()?))
    }

    /// Where its machine code is.
    fn functions(&self) -> Option<Vec<Span<ProcessAddr>>> {
        let mut addresses = self.array(info::FUNCTION_ADDRESSES)?;
        let mut sizes = self.array(info::FUNCTION_SIZES)?;
        let mut functions = Vec::new();
        for _ in 0..self.info.at(info::FUNCTION_COUNT).u32()? {
            let start = ProcessAddr(addresses.u64()?);
            functions.push(Span::sized(start, sizes.u32()?.into()));
        }
        Some(functions)
    }
}

/// The content of the two sections.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct BpfSections {
    pub programs: Vec<u8>,
    pub types: Vec<u8>,
}

impl BpfSections {
    /// Only the programs that have a `wanted` function, and their types.
    pub fn retain(&self, wanted: impl Fn(Span<ProcessAddr>) -> bool) -> Self {
        let mut btf_ids = Vec::new();
        let programs = retain_entries(&self.programs, |section| {
            let program = Program::take(section)?;
            let functions = program.functions().unwrap_or_default();
            let is_wanted = functions.into_iter().any(&wanted);
            if is_wanted {
                btf_ids.extend(program.info.at(info::BTF_ID).u32());
            }
            Some(is_wanted)
        });
        let types = retain_entries(&self.types, |section| {
            let id = section.u32()?;
            let size = section.u32()?;
            section.take(size.into())?;
            Some(btf_ids.contains(&id))
        });
        Self { programs, types }
    }
}

/// `take_entry` takes one entry off the front and says whether it stays. A damaged entry goes, with all after it.
fn retain_entries(
    section: &[u8],
    mut take_entry: impl FnMut(&mut Fields<'_>) -> Option<bool>,
) -> Vec<u8> {
    let mut rest = Fields(section);
    let Some(count) = rest.u32() else {
        return section.to_vec();
    };
    let mut kept = Vec::new();
    for _ in 0..count {
        let from_entry = rest.0;
        match take_entry(&mut rest) {
            Some(true) => kept.push(&from_entry[..from_entry.len() - rest.0.len()]),
            Some(false) => {}
            None => break,
        }
    }
    [&(kept.len() as u32).to_le_bytes()[..], &kept.concat()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perfdata::{pair, words};

    /// A program with one function of 16 bytes.
    fn program(addr: u64, btf_id: u64) -> Vec<u8> {
        let mut entry = words(&[pair(136, 16), 0]);
        entry.resize(16 + info::FUNCTION_COUNT, 0);
        entry.extend(words(&[1, 0, 8, btf_id, addr, 16]));
        entry
    }

    fn sections(programs: &[(u64, u32)]) -> BpfSections {
        let count = (programs.len() as u32).to_le_bytes();
        let mut sections = BpfSections {
            programs: count.into(),
            types: count.into(),
        };
        for &(addr, btf_id) in programs {
            sections.programs.extend(program(addr, btf_id.into()));
            sections.types.extend(words(&[pair(btf_id, 8), addr]));
        }
        sections
    }

    #[test]
    fn only_a_wanted_program_stays_with_its_types() {
        let all = sections(&[(0x100, 1), (0x200, 2), (0x300, 3)]);
        let second = all.retain(|function| function.contains(ProcessAddr(0x20f)));
        assert_eq!(second, sections(&[(0x200, 2)]));
        assert_eq!(all.retain(|_| true), all);
        assert_eq!(all.retain(|_| false), sections(&[]));
    }
}
