//! The source lines of a function, from a JIT_CODE_DEBUG_INFO record.

use super::records;
use crate::base::limits;
use crate::base::text::Name;
use crate::perfdata::Fields;
use crate::symbols::SourceLine;

/// V8 and LLVM add to each address the size of the ELF header that `perf inject --jit` will put before the code.
const ELF_HEADER_BIAS: u8 = 0x40;
/// Node 20 frees the name of a file before it writes it, which spoils this many bytes at its start.
const SPOILED_BYTES: usize = 16;
/// An entry has this for a name if its file is that of the entry before.
const SAME_FILE: &[u8] = b"\xff";

/// Works out how much the writer of a jitdump adds to the addresses of its source lines.
///
/// Nothing in LLVM's header tells it from other writers. But it has a line for the first byte of each function, so
/// its tables start exactly at the bias. Another writer's do that only now and then, by chance.
#[derive(Default)]
pub(super) struct BiasVotes {
    tables: usize,
    starting_at_bias: usize,
}

impl BiasVotes {
    pub fn add(&mut self, mut record: Fields<'_>) {
        let start = record.u64();
        let _count = record.u64();
        if let (Some(start), Some(first)) = (start, record.u64()) {
            self.tables += 1;
            if first.wrapping_sub(start) == u64::from(ELF_HEADER_BIAS) {
                self.starting_at_bias += 1;
            }
        }
    }

    pub fn bias(&self, dump: &[u8]) -> u8 {
        if records::is_from_v8(dump) || self.starting_at_bias > self.tables / 2 {
            ELF_HEADER_BIAS
        } else {
            0
        }
    }
}

/// The source lines in a record of `dump`, by their distance from the start of a function of this name and size.
/// The writer has added `bias` to their addresses.
pub(crate) fn lines(
    dump: &[u8],
    record: &[u8],
    bias: u8,
    function: &[u8],
    size: u64,
) -> Vec<SourceLine> {
    let mut rest = Fields(record);
    let (Some(start), Some(count)) = (rest.u64(), rest.u64()) else {
        return Vec::new();
    };
    let mut parser = DebugEntries {
        rest,
        is_v8: records::is_from_v8(dump),
        function,
        start: start.wrapping_add(bias.into()),
        size,
        stated_file: b"",
        file: Name::default(),
    };
    (0..count).map_while(|_| parser.next_line()).collect()
}

struct DebugEntries<'a> {
    rest: Fields<'a>,
    is_v8: bool,
    /// The name, the address and the size of the function. The address has the same bias as those of the lines.
    function: &'a [u8],
    start: u64,
    size: u64,
    /// The latest file's name as the record has it, and as it was meant.
    stated_file: &'a [u8],
    file: Name,
}

impl<'a> DebugEntries<'a> {
    fn next_line(&mut self) -> Option<SourceLine> {
        let addr = self.rest.u64()?;
        let line = self.rest.u32()?;
        let _discriminator = self.rest.u32()?;
        let stated_file = self.take_file_name()?;
        if stated_file != SAME_FILE && stated_file != self.stated_file {
            self.stated_file = stated_file;
            self.file = if self.is_v8 {
                repaired_file_name(stated_file, self.function)
            } else {
                Name::new(stated_file)
            };
        }
        Some(SourceLine {
            // Erlang's first line starts in a header before the function, and holds until the next one.
            offset: addr.saturating_sub(self.start),
            file: self.file.clone(),
            line,
        })
    }

    fn take_file_name(&mut self) -> Option<&'a [u8]> {
        let len = memchr::memchr_iter(0, self.rest.0).find(|&nul| self.ends_name(nul))?;
        if len > limits::NAME {
            return None;
        }
        let name = self.rest.take(len as u64)?;
        let _nul = self.rest.take(1)?;
        Some(name)
    }

    /// A name that V8 has spoiled may hold a NUL, so it ends only where the next entry or the padding begins.
    fn ends_name(&self, nul: usize) -> bool {
        if !self.is_v8 {
            return true;
        }
        match self.rest.at(nul + 1).u64() {
            Some(next_addr) => next_addr.wrapping_sub(self.start) <= self.size,
            None => self.rest.0[nul..].iter().all(|&byte| byte == 0),
        }
    }
}

/// The file that V8 meant by `stated`. If that is spoiled, the name of the function may have it intact.
fn repaired_file_name(stated: &[u8], function: &[u8]) -> Name {
    if str::from_utf8(stated).is_ok_and(|name| !name.contains(char::is_control)) {
        return Name::new(stated);
    }
    let intact_end = stated.get(SPOILED_BYTES..).unwrap_or_default();
    // A function is called `NAME FILE:LINE:COLUMN`.
    let parts = function.rsplitn(3, |&byte| byte == b':');
    let name_and_file = parts.last().unwrap_or_default();
    if let Some(blank) = name_and_file.len().checked_sub(stated.len() + 1)
        && let [b' ', file @ ..] = &name_and_file[blank..]
        && file.ends_with(intact_end)
    {
        return Name::new(file);
    }
    Name::new([b"...", intact_end].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The body of a record for a function at 0x1000, whose Nth line starts at the Nth of `addrs`.
    fn record(addrs: &[u64]) -> Vec<u8> {
        let mut record = [0x1000, addrs.len() as u64].map(u64::to_le_bytes).concat();
        for (index, &addr) in addrs.iter().enumerate() {
            record.extend([addr, index as u64 + 1].map(u64::to_le_bytes).concat());
            record.extend(b"a.c\0");
        }
        record
    }

    #[test]
    fn a_writer_has_a_bias_if_most_of_its_tables_start_there() {
        for (firsts, expected) in [
            (&[0x1040][..], 0x40),
            (&[0x1040, 0x1020, 0x1040], 0x40),
            (&[0x1040, 0x1000], 0),
            (&[0x1050, 0x1048], 0),
            (&[0xfd0], 0),
            (&[], 0),
        ] {
            let mut votes = BiasVotes::default();
            for &first in firsts {
                votes.add(Fields(&record(&[first])));
            }
            assert_eq!(votes.bias(&[]), expected, "{firsts:x?}");
        }
    }

    #[test]
    fn a_line_is_placed_without_the_bias_and_never_before_its_function() {
        for (addrs, bias) in [
            ([0x1000, 0x1010], 0),
            ([0x1040, 0x1050], 0x40),
            ([0xfd0, 0x1010], 0),
        ] {
            let lines = lines(&[], &record(&addrs), bias, b"f", 0x20);
            let found: Vec<_> = lines.iter().map(|line| (line.offset, line.line)).collect();
            assert_eq!(found, [(0, 1), (0x10, 2)], "{addrs:x?}");
        }
    }

    #[test]
    fn a_spoiled_file_name_is_taken_from_the_function_s_name_if_that_agrees() {
        let spoiled = [&[1; SPOILED_BYTES][..], b"a.js"].concat();
        for (stated, function, expected) in [
            (&b"/b.js"[..], "f /a.js:1:2", "/b.js"),
            (
                &spoiled,
                "f /srv/app/source/a.js:1:2",
                "/srv/app/source/a.js",
            ),
            (&spoiled, "f /srv/app/source/b.js:1:2", "...a.js"),
            (&spoiled, "f", "...a.js"),
        ] {
            let file = repaired_file_name(stated, function.as_bytes());
            assert_eq!(&*file, expected.as_bytes());
        }
    }
}
