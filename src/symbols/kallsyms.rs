//! The kernel's symbol list, as /proc/kallsyms and System.map give it.

use super::{Source, SymbolTable};
use crate::addr::{Address, ElfAddr, PAGE, Span};
use crate::text::{hex, lines, word};

pub(crate) struct Line<'a> {
    pub addr: ElfAddr,
    kind: u8,
    pub name: &'a [u8],
    /// `[ext4]` or `[bpf]`; empty for the kernel itself.
    pub module: &'a [u8],
}

pub(crate) fn parse_line(line: &[u8]) -> Option<Line<'_>> {
    let (addr, rest) = word(line);
    let (&[kind], rest) = word(rest) else { return None };
    let (name, module) = word(rest);
    // On arm64, a module lists the assembler's marks too.
    let is_mark = name.is_empty() || name.starts_with(b"$") || name.starts_with(b".L");
    Some(Line { addr: ElfAddr(hex(addr)?), kind, name, module }).filter(|_| !is_mark)
}

pub(crate) struct Kallsyms<'a>(Vec<Line<'a>>);

impl<'a> Kallsyms<'a> {
    pub fn parse(text: &'a [u8]) -> Self {
        let mut symbols: Vec<_> = lines(text).filter_map(parse_line).collect();
        let underscores = |name: &[u8]| name.iter().take_while(|&&byte| byte == b'_').count();
        // The list is nearly in order, which a sort by address alone finds out in one pass.
        symbols.sort_by_key(|line| line.addr);
        for aliases in symbols.chunk_by_mut(|a, b| a.addr == b.addr) {
            aliases.sort_by_key(|line| (line.kind != b'T', line.kind != b't', underscores(line.name), line.name));
        }
        Self(symbols)
    }

    pub fn lines(&self) -> &[Line<'a>] {
        &self.0
    }

    /// Whether the addresses were withheld.
    pub fn is_zeroed(&self) -> bool {
        self.0.last().is_some_and(|last| last.addr == ElfAddr(0))
    }

    pub fn address_of(&self, name: &[u8]) -> Option<ElfAddr> {
        self.0.iter().find(|line| line.name == name && line.module.is_empty()).map(|line| line.addr)
    }

    /// The functions of one module. The list has no sizes, so each runs to the next symbol.
    pub fn table(&self, module: &[u8]) -> SymbolTable {
        let mut groups = self.0.chunk_by(|a, b| a.addr == b.addr).map(|aliases| &aliases[0]).peekable();
        let functions = std::iter::from_fn(|| Some((groups.next()?, groups.peek().copied())));
        let is_code = |line: &Line<'_>| {
            matches!(line.kind, b't' | b'T' | b'w' | b'W') && !matches!(line.name, b"_etext" | b"_einittext")
        };
        SymbolTable::new(functions.filter(|(line, _)| line.module == module && is_code(line)).map(|(line, next)| {
            let page_end = ElfAddr(line.addr.0 | (PAGE - 1)).plus(1);
            let end =
                next.map_or(page_end, |next| if next.module == module { next.addr } else { next.addr.min(page_end) });
            (Span { start: line.addr, end }, line.name, Source::Kallsyms)
        }))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_assembler_s_mark_neither_names_nor_cuts_a_function() {
        let list = b"1000 t $x\t[m]\n1000 t hash\t[m]\n1040 t $d\t[m]\n1080 t next\t[m]\n";
        let table = super::Kallsyms::parse(list).table(b"[m]");
        assert_eq!(table.find(crate::addr::ElfAddr(0x1050)).map(|entry| table.name(entry)), Some("hash"));
    }
}
