//! perf's map files: one `START SIZE name` line for each function.

use crate::addr::{ProcessAddr, Span};
use crate::text::{hex, word};

pub(crate) struct Line<'a> {
    pub span: Span<ProcessAddr>,
    pub name: &'a [u8],
    /// Whether it is spelled as by a JVM, which lists at one moment all the code that it has.
    pub is_listing: bool,
}

/// Each line, or `None` for one that is not of that form.
pub(crate) fn lines(text: &[u8]) -> impl Iterator<Item = Option<Line<'_>>> {
    crate::text::lines(text).filter(|line| !line.starts_with(b"#")).map(|line| {
        let (start, rest) = word(line);
        let (size, name) = word(rest);
        let span = Span::sized(ProcessAddr(hex(start)?), hex(size)?);
        (!name.is_empty()).then_some(Line { span, name, is_listing: size.starts_with(b"0x") && size.len() == 18 })
    })
}

pub(crate) fn write_line(out: &mut Vec<u8>, span: Span<ProcessAddr>, name: &str) {
    for number in [span.start.0, span.len()] {
        let digits = (number.max(1).ilog2() / 4) as usize + 1;
        let mut text = [b' '; 17];
        for (place, digit) in text[..digits].iter_mut().rev().enumerate() {
            *digit = b"0123456789abcdef"[(number >> (4 * place)) as usize & 15];
        }
        out.extend_from_slice(&text[..=digits]);
    }
    out.extend_from_slice(name.as_bytes());
    // perf drops a name of one or two characters.
    out.extend_from_slice(&b"   \n"[name.len().min(3)..]);
}
