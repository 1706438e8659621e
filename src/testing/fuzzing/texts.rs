//! The formats that are text.

use super::{check_names, check_table};
use crate::base::addr::{ProcessAddr, Span};
use crate::base::mapping;
use crate::base::text::printable;
use crate::symbols::demangle::{Demangle, Demangler};
use crate::symbols::kallsyms::Kallsyms;
use crate::symbols::{map_file, write_shown};

pub(super) fn maps(bytes: &[u8]) {
    let mappings = mapping::parse(bytes);
    for pair in mappings.windows(2) {
        assert!(pair[0].span.end <= pair[1].span.start);
    }
    let mut written = Vec::new();
    for mapping in &mappings {
        assert!(!mapping.span.is_empty());
        _ = mapping.backing();
        _ = mapping.in_file();
        written.extend(mapping.line());
    }
    assert_eq!(mapping::parse(&written), mappings);
}

pub(super) fn map_file(bytes: &[u8]) {
    let table = super::jit::table("merged.map", bytes);
    let mut written = Vec::new();
    check_table(&table);
    check_names(&table);
    let named: Vec<_> = table
        .entries()
        .iter()
        .filter(|entry| !table.name(entry).trim_ascii().is_empty())
        .collect();
    for entry in &named {
        let span = Span::sized(ProcessAddr(entry.span.start.0), entry.span.len());
        map_file::write_line(&mut written, span, table.name(entry));
    }
    let again = super::jit::table("merged.map", &written);
    assert!(map_file::lines(&written).all(|line| line.is_some()));
    let spans = again.entries().iter().map(|entry| entry.span);
    assert!(spans.eq(named.iter().map(|entry| entry.span)));
}

pub(super) fn kallsyms(bytes: &[u8]) {
    let symbols = Kallsyms::parse(bytes);
    assert!(symbols.lines().is_sorted_by_key(|line| line.addr));
    _ = symbols.is_zeroed();
    _ = symbols.address_of(b"_text");
    let last_modules = symbols.lines().iter().rev().take(2).map(|line| line.module);
    let kernel_itself = &b""[..];
    for module in last_modules.chain([kernel_itself]) {
        let table = symbols.table(module);
        check_table(&table);
        check_names(&table);
    }
}

/// The name in this style. It is appended to other text, which must stay as it was, and it is safe to show.
fn shown(demangler: &mut Demangler, name: &str, style: Demangle) -> String {
    const BEFORE: &str = "kept";
    let mut out = String::from(BEFORE);
    write_shown(demangler, name, style, &mut out);
    assert!(out.starts_with(BEFORE) && printable(out.as_bytes()) == out);
    out.split_off(BEFORE.len())
}

pub(super) fn demangle(bytes: &[u8]) {
    let name = printable(bytes);
    let mut demangler = Demangler::default();
    let short = shown(&mut demangler, &name, Demangle::Short);
    shown(&mut demangler, &name, Demangle::Full);
    assert_eq!(shown(&mut demangler, &name, Demangle::None), name);
    assert_eq!(
        shown(&mut demangler, &name, Demangle::Short),
        short,
        "scratch state leaked from one name into the next"
    );
}
