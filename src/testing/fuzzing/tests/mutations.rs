//! Every fuzzing entry, on small inputs with a little damage.

use super::recordings::{Encoding, TestRecord, generate};
use super::{TEXT, dwarf, go, symbols};
use crate::base::text::Name;
use crate::runtimes::tests::{dump, lines, load, moved};
use crate::store::snapshot::StoredSnapshot;
use crate::symbols::{NameSource, SymbolTable};
use crate::testing::fuzzing::PARSERS;
use crate::testing::fuzzing::binaries::SEPARATOR;
use crate::testing::fuzzing::elf_builder::FIRST;
use proptest::prelude::*;
use std::sync::LazyLock;

const SNAPSHOT: &[u8] = br#"{"version":1,"process":{"id":{"pid":7,"start":9},"nested_pids":[7],"comm":"a\\xff"},
"sightings":[{"time":1,"anchor":3}],"binaries":[],"regions":[{"mapping":{"span":{"start":1,"end":8},"offset":0,
"inode":{"major":8,"minor":1,"number":2},"name":"/a","executable":true,"writable":false},"first":0,"last":0,
"outcome":{"Err":{"reason":"denied","tried":[]}}}]}"#;

const APPENDIX: &[u8] = br#"{"journals":[{"replacements":[],"checksum":0}],"findings":{
"functions":[{"binary":0,"span":{"start":16,"end":32},"name":"f","source":0}],
"jit":[{"pid":7,"time":9,"span":{"start":16,"end":32},"owner":"contested"}],"leaders":[[7,8]],
"guests":[{"pid":7,"started":0,"since":1,"comm":"a"}],"modules":[[1,{"start":64,"end":96},"m"]]}}"#;

fn pack() -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    let mut header = tar::Header::new_gnu();
    for (name, text) in [
        (
            "perfmap-gen-pack.json",
            r#"{"version":1,"members":{"perf.data":1}}"#,
        ),
        ("perf.data", "x"),
    ] {
        header.set_size(text.len() as u64);
        archive
            .append_data(&mut header, name, text.as_bytes())
            .unwrap();
    }
    archive.into_inner().unwrap()
}

/// A file with PLT stubs, a Go table and a symbol table.
fn elf() -> Vec<u8> {
    let image = symbols::stubs(2, 1, b"\0f\0").section(".gopclntab", &go::table(b"main.a\0\0"));
    let symbol = symbols::symbol(1, 8, 8);
    symbols::with_symbols(image, object::elf::SHT_SYMTAB, &symbol, b"\0g\0").finish()
}

fn dwarf_sections() -> Vec<u8> {
    let entries = [
        dwarf::entry(dwarf::UNIT),
        dwarf::entry(dwarf::FUNCTION),
        dwarf::entry(dwarf::INLINED_CALL),
        vec![0; 3],
    ];
    let info = dwarf::unit(&entries.concat());
    [dwarf::ABBREVIATIONS, &info, b"f\0"].join(SEPARATOR)
}

/// The same records as a file and as a pipe, each with and without compression.
fn recordings() -> Vec<Vec<u8>> {
    let records = [
        TestRecord::Mapping(9, None),
        TestRecord::Sample(1),
        TestRecord::Trace(vec![1]),
        TestRecord::Sample(2),
    ];
    let mut recordings = Vec::new();
    for compressed in [false, true] {
        for pipe in [false, true] {
            recordings.push(generate(&records, Encoding { pipe, compressed }));
        }
    }
    recordings
}

fn appendix() -> Vec<u8> {
    let encoding = Encoding {
        pipe: true,
        compressed: false,
    };
    [
        &generate(&[TestRecord::Sample(1)], encoding),
        SEPARATOR,
        APPENDIX,
    ]
    .concat()
}

fn table() -> Vec<u8> {
    let table = SymbolTable::new([(TEXT, "_Z1fv", NameSource::Symtab)]);
    let mut bytes = Vec::new();
    table.encode(&mut bytes).unwrap();
    bytes
}

fn snapshot() -> Vec<u8> {
    // A seed that the parser refuses as it is would test nothing.
    StoredSnapshot::parse(SNAPSHOT).unwrap();
    SNAPSHOT.into()
}

fn jitdump() -> Vec<u8> {
    dump(&[
        lines(0x1000, 7),
        load(1, 0x1000, "first", 1),
        moved(2, 0x2000, 1),
        load(3, 0x1004, "second", 2),
    ])
}

/// Sound inputs for the entry of this name.
fn seeds(parser: &str) -> Vec<Vec<u8>> {
    vec![match parser {
        "elf" => elf(),
        "pclntab" => {
            return vec![
                [go::table(b"main.a\0\0"), go::module(FIRST)].concat(),
                go::with_lines(1, 0, go::INLINED_CALL),
            ];
        }
        "dwarf" => dwarf_sections(),
        "perf-data" => return recordings(),
        "appendix" => appendix(),
        "table" => table(),
        "snapshot" => snapshot(),
        "pack" => pack(),
        "maps" => {
            b"1000-2000 r-xp 1000 08:02 17 /a\\012b (deleted)\n7000-8000 rw-p 0 00:00 0\n".into()
        }
        "map-file" => b"1000 100 outer\n0x1010 10 inner\n".into(),
        "jitdump" => jitdump(),
        "jit-notes" => {
            b"{\"stale\":9,\"guests\":[2]}\n{\"clocks\":[5,1,null]}\n[9,null,1]\n[21,7,9]\n".into()
        }
        "jvm-memory" => super::jvm::image(),
        "jvm-log" => {
            b"+ 10 8 1 a/B.c([ILd;)V\n+ 20 8 0 Interpreter\n- 10\n+ 14 10 2 a/B.d()[J\n".into()
        }
        "v8-memory" => super::v8::Process::new().bytes,
        "v8-log" => {
            b"version 1\n= a 0\n+ 10 8 a o1 JS:*f a.js:1:1\n- 10\n= a 1\n+ 14 10 a r8 RegExp\n@ a 1 4 5\nx a\n"
                .into()
        }
        "kallsyms" => b"ffff8100 T _text\nffff8200 T _etext\nffffc000 t f\t[ext4]\n".into(),
        "demangle" => {
            return vec![
                b"_ZN1a1fIiEEvRKT_PFS1_iE.cold".into(),
                b"_RINvNtC3std3mem8align_ofjE".into(),
            ];
        }
        other => panic!("no seed for {other}"),
    }]
}

proptest! {
    #![proptest_config(crate::base::seeded())]
    #[test]
    fn every_entry_accepts_damaged_input(
        changes in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![Just(0), Just(255), any::<u8>()]), 0..5),
        cut in prop::option::weighted(0.2, any::<prop::sample::Index>()),
    ) {
        static SEEDS: LazyLock<[Vec<Vec<u8>>; PARSERS.len()]> = LazyLock::new(|| PARSERS.map(|(name, _)| seeds(name)));
        for ((_, parser), seeds) in PARSERS.iter().zip(&*SEEDS) {
            for mut bytes in seeds.iter().cloned() {
                for (place, byte) in &changes {
                    *place.get_mut(&mut bytes) = *byte;
                }
                bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
                parser(&bytes);
            }
        }
    }

    #[test]
    fn a_name_survives_being_stored(
        parts in prop::collection::vec(prop_oneof![
            prop::collection::vec(any::<u8>(), 1..3),
            any::<char>().prop_map(|c| c.to_string().into_bytes()),
            prop::sample::select(vec![&b"\\"[..], b"\\x", b"\\x5c", b"41"]).prop_map(Vec::from),
        ], 0..12),
    ) {
        let name = Name::new(parts.concat());
        prop_assert_eq!(serde_json::from_str::<Name>(&serde_json::to_string(&name).unwrap()).unwrap(), name);
    }
}
