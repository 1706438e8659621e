//! perf's map files: one `START SIZE name` line for each function.

use crate::base::addr::{ProcessAddr, Span};
use crate::base::text::{self, hex, word};

/// perf drops a line whose name is shorter than this.
const MIN_NAME_LEN: usize = 3;

pub(crate) struct MapLine<'a> {
    pub span: Span<ProcessAddr>,
    pub name: &'a [u8],
    /// Whether it is spelled as by a JVM, which lists at one moment all the code that it has.
    pub is_listing: bool,
}

/// Each line that is not a comment, or `None` for one that is malformed.
pub(crate) fn lines(text: &[u8]) -> impl Iterator<Item = Option<MapLine<'_>>> {
    text::lines(text)
        .filter(|line| !line.starts_with(b"#"))
        .map(parse_line)
}

fn parse_line(line: &[u8]) -> Option<MapLine<'_>> {
    let (start, rest) = word(line);
    let (size, name) = word(rest);
    if name.is_empty() {
        return None;
    }
    Some(MapLine {
        span: Span::sized(ProcessAddr(hex(start)?), hex(size)?),
        name,
        // A JVM writes `0x` and all 16 digits.
        is_listing: size.starts_with(b"0x") && size.len() == 18,
    })
}

pub(crate) fn write_line(out: &mut Vec<u8>, span: Span<ProcessAddr>, name: &str) {
    write_hex_field(out, span.start.0);
    write_hex_field(out, span.len());
    out.extend_from_slice(name.as_bytes());
    for _ in name.len()..MIN_NAME_LEN {
        out.push(b' ');
    }
    out.push(b'\n');
}

/// Does what `write!(out, "{number:x} ")` does, without the formatting machinery. A map may have millions of lines.
fn write_hex_field(out: &mut Vec<u8>, number: u64) {
    let digits = (number.max(1).ilog2() / 4) as usize + 1;
    let mut text = [b' '; 17];
    for (place, digit) in text[..digits].iter_mut().rev().enumerate() {
        *digit = b"0123456789abcdef"[(number >> (4 * place)) as usize & 15];
    }
    out.extend_from_slice(&text[..=digits]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_is_padded_so_that_perf_keeps_it() {
        for (start, size, name, expected) in [
            (0, 0x10, "f", "0 10 f  \n"),
            (0xabc, 0xf, "run", "abc f run\n"),
            (1 << 63, 1, "main", "8000000000000000 1 main\n"),
        ] {
            let mut line = Vec::new();
            write_line(&mut line, Span::sized(ProcessAddr(start), size), name);
            assert_eq!(line, expected.as_bytes());
        }
    }
}
