//! The formats that are text.

use super::{check_names, check_table};
use crate::addr::{ProcessAddr, Span};
use crate::demangle::{Demangle, Demangler};
use crate::mapping;
use crate::symbols::kallsyms::Kallsyms;
use crate::symbols::{map_file, write_shown};
use crate::text::printable;

pub(super) fn maps(bytes: &[u8]) {
    let mappings = mapping::parse(bytes);
    assert!(mappings.iter().all(|mapping| !mapping.span.is_empty()));
    assert!(mappings.windows(2).all(|pair| pair[0].span.end <= pair[1].span.start));
    mappings.iter().for_each(|mapping| _ = (mapping.backing(), mapping.in_file()));
    let again = mapping::parse(&mappings.iter().flat_map(mapping::Mapping::line).collect::<Vec<_>>());
    assert_eq!(again, mappings);
}

pub(super) fn map_file(bytes: &[u8]) {
    let (table, mut written) = (super::jit::table("merged.map", bytes), Vec::new());
    check_table(&table);
    check_names(&table);
    let named: Vec<_> = table.entries().iter().filter(|entry| !table.name(entry).trim_ascii().is_empty()).collect();
    for entry in &named {
        let span = Span::sized(ProcessAddr(entry.span.start.0), entry.span.len());
        map_file::write_line(&mut written, span, table.name(entry));
    }
    let again = super::jit::table("merged.map", &written);
    assert!(map_file::lines(&written).all(|line| line.is_some()));
    assert!(again.entries().iter().map(|entry| entry.span).eq(named.iter().map(|entry| entry.span)));
}

pub(super) fn kallsyms(bytes: &[u8]) {
    let symbols = Kallsyms::parse(bytes);
    assert!(symbols.lines().is_sorted_by_key(|line| line.addr));
    _ = (symbols.is_zeroed(), symbols.address_of(b"_text"));
    for module in symbols.lines().iter().rev().take(2).map(|line| line.module).chain([&b""[..]]) {
        let table = symbols.table(module);
        check_table(&table);
        check_names(&table);
    }
}

pub(super) fn demangle(bytes: &[u8]) {
    let (name, mut demangler) = (printable(bytes), Demangler::default());
    let mut show = |style| {
        let mut out = String::from("kept");
        write_shown(&mut demangler, &name, style, &mut out);
        assert!(out.starts_with("kept") && printable(out.as_bytes()) == out);
        out.split_off(4)
    };
    let short = show(Demangle::Short);
    show(Demangle::Full);
    assert_eq!(show(Demangle::None), name);
    assert_eq!(show(Demangle::Short), short, "scratch state leaked from one name into the next");
}
