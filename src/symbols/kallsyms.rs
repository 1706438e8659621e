//! The kernel's symbol list, as /proc/kallsyms and System.map give it.

use super::elf::symtab::leading_underscores;
use super::source::NameSource;
use super::table::SymbolTable;
use crate::base::addr::{Address, ElfAddr, PAGE, Span};
use crate::base::text::{hex, lines, word};

pub(crate) struct KernelSymbol<'a> {
    pub addr: ElfAddr,
    /// The letter that `nm` would show: `T` for global code, `t` for local code, and so on.
    kind: u8,
    pub name: &'a [u8],
    /// `[ext4]` or `[bpf]`; empty for the kernel itself.
    pub module: &'a [u8],
}

impl<'a> KernelSymbol<'a> {
    fn is_function(&self) -> bool {
        let marks_end_of_code = matches!(self.name, b"_etext" | b"_einittext");
        matches!(self.kind, b't' | b'T' | b'w' | b'W') && !marks_end_of_code
    }

    /// Among aliases, global code comes first, then local code, and then the name with the fewest underscores.
    fn alias_rank(&self) -> impl Ord + use<'a> {
        (
            self.kind != b'T',
            self.kind != b't',
            leading_underscores(self.name),
            self.name,
        )
    }

    /// The list has no sizes, so a function runs to the next symbol. The last one of a module stays within its page.
    fn span(&self, next: Option<&KernelSymbol<'_>>) -> Span<ElfAddr> {
        let page_end = ElfAddr(self.addr.0 | (PAGE - 1)).plus(1);
        let end = match next {
            Some(next) if next.module == self.module => next.addr,
            Some(next) => next.addr.min(page_end),
            None => page_end,
        };
        Span {
            start: self.addr,
            end,
        }
    }
}

fn are_aliases(one: &KernelSymbol<'_>, other: &KernelSymbol<'_>) -> bool {
    one.addr == other.addr
}

pub(crate) fn parse_line(line: &[u8]) -> Option<KernelSymbol<'_>> {
    let (addr, rest) = word(line);
    let (&[kind], rest) = word(rest) else {
        return None;
    };
    let (name, module) = word(rest);
    // On arm64, a module lists the assembler's marks too.
    if name.is_empty() || name.starts_with(b"$") || name.starts_with(b".L") {
        return None;
    }
    Some(KernelSymbol {
        addr: ElfAddr(hex(addr)?),
        kind,
        name,
        module,
    })
}

/// The symbols in address order, with the best alias first at each address.
pub(crate) struct Kallsyms<'a>(Vec<KernelSymbol<'a>>);

impl<'a> Kallsyms<'a> {
    pub fn parse(text: &'a [u8]) -> Self {
        let mut symbols: Vec<_> = lines(text).filter_map(parse_line).collect();
        // The list is nearly in order, which a sort by address alone finds out in one pass.
        symbols.sort_by_key(|line| line.addr);
        for aliases in symbols.chunk_by_mut(are_aliases) {
            aliases.sort_by_key(KernelSymbol::alias_rank);
        }
        Self(symbols)
    }

    pub fn lines(&self) -> &[KernelSymbol<'a>] {
        &self.0
    }

    /// Whether the addresses were withheld.
    pub fn is_zeroed(&self) -> bool {
        self.0.last().is_some_and(|last| last.addr == ElfAddr(0))
    }

    pub fn address_of(&self, name: &[u8]) -> Option<ElfAddr> {
        self.0
            .iter()
            .find(|line| line.name == name && line.module.is_empty())
            .map(|line| line.addr)
    }

    /// The functions of one module, or those of the kernel itself if `module` is empty.
    pub fn table(&self, module: &[u8]) -> SymbolTable {
        let mut symbols = self
            .0
            .chunk_by(are_aliases)
            .map(|aliases| &aliases[0])
            .peekable();
        let functions = std::iter::from_fn(|| {
            let line = symbols.find(|line| line.module == module && line.is_function())?;
            let span = line.span(symbols.peek().copied());
            Some((span, line.name, NameSource::Kallsyms))
        });
        SymbolTable::new(functions)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_assembler_s_mark_neither_names_nor_cuts_a_function() {
        let list = b"1000 t $x\t[m]\n1000 t hash\t[m]\n1040 t $d\t[m]\n1080 t next\t[m]\n";
        let table = super::Kallsyms::parse(list).table(b"[m]");
        assert_eq!(
            table
                .find(crate::base::addr::ElfAddr(0x1050))
                .map(|entry| table.name(entry)),
            Some("hash")
        );
    }
}
