//! Every fuzzing entry, on small inputs with a little damage.

use super::recordings::{Record, generate};
use super::{TEXT, dwarf, go, symbols};
use crate::fuzzing::PARSERS;
use crate::fuzzing::binaries::SEPARATOR;
use crate::fuzzing::image::FIRST;
use crate::store::snapshot::Snapshot;
use crate::symbols::{Source, SymbolTable};
use crate::text::Name;
use proptest::prelude::*;
use std::sync::LazyLock;

const SNAPSHOT: &[u8] = br#"{"version":1,"process":{"id":{"pid":7,"start":9},"nested_pids":[7],"comm":"a\\xff"},
"sightings":[{"time":1,"anchor":3}],"binaries":[],"regions":[{"mapping":{"span":{"start":1,"end":8},"offset":0,
"inode":{"major":8,"minor":1,"number":2},"name":"/a","executable":true,"writable":false},"first":0,"last":0,
"outcome":{"Err":{"reason":"denied","tried":[]}}}]}"#;

fn pack() -> Vec<u8> {
    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    for (name, text) in [("perfmap-gen-pack.json", r#"{"version":1,"members":{"perf.data":1}}"#), ("perf.data", "x")] {
        header.set_size(text.len() as u64);
        archive.append_data(&mut header, name, text.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

fn seeds(parser: &str) -> Vec<Vec<u8>> {
    vec![match parser {
        "elf" => {
            let image = symbols::stubs(2, 1, b"\0f\0").section(".gopclntab", &go::table(b"main.a\0\0"));
            symbols::with_symbols(image, object::elf::SHT_SYMTAB, &symbols::symbol(1, 8, 8), b"\0g\0").finish()
        }
        "pclntab" => [go::table(b"main.a\0\0"), go::module(FIRST)].concat(),
        "dwarf" => {
            let info = dwarf::unit(&[dwarf::entry(1), dwarf::entry(2), dwarf::entry(3), vec![0; 3]].concat());
            [dwarf::ABBREVIATIONS, &info, b"f\0"].join(SEPARATOR)
        }
        "perf-data" => {
            let records = [Record::Mapping(9, None), Record::Sample(1), Record::Trace(vec![1]), Record::Sample(2)];
            return (0..4).map(|form| generate(&records, form & 1 != 0, form & 2 != 0, false)).collect();
        }
        "table" => {
            let mut bytes = Vec::new();
            SymbolTable::new([(TEXT, "_Z1fv", Source::Symtab)]).encode(&mut bytes).unwrap();
            bytes
        }
        "snapshot" => Snapshot::parse(SNAPSHOT).and(Ok(SNAPSHOT.into())).unwrap(),
        "pack" => pack(),
        "maps" => b"1000-2000 r-xp 1000 08:02 17 /a\\012b (deleted)\n7000-8000 rw-p 0 00:00 0\n".into(),
        "map-file" => b"1000 100 outer\n0x1010 10 inner\n".into(),
        "jitdump" => {
            use crate::jit::tests::{dump, lines, load, moved};
            dump(&[lines(0x1000, 7), load(1, 0x1000, "first", 1), moved(2, 0x2000, 1), load(3, 0x1004, "second", 2)])
        }
        "jit-notes" => b"{\"stale\":9,\"guests\":[2]}\n{\"clocks\":[5,1,null]}\n[9,null,1]\n[21,7,9]\n".into(),
        "jvm-memory" => super::jvm::image(),
        "jvm-log" => b"+ 10 8 1 a/B.c([ILd;)V\n+ 20 8 0 Interpreter\n- 10\n+ 14 10 2 a/B.d()[J\n".into(),
        "kallsyms" => b"ffff8100 T _text\nffff8200 T _etext\nffffc000 t f\t[ext4]\n".into(),
        "demangle" => return vec![b"_ZN1a1fIiEEvRKT_PFS1_iE.cold".into(), b"_RINvNtC3std3mem8align_ofjE".into()],
        other => panic!("no seed for {other}"),
    }]
}

proptest! {
    #![proptest_config(crate::fuzzing::seeded())]
    #[test]
    fn every_entry_accepts_damaged_input(
        changes in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![Just(0), Just(255), any::<u8>()]), 0..5),
        cut in prop::option::weighted(0.2, any::<prop::sample::Index>()),
    ) {
        static SEEDS: LazyLock<[Vec<Vec<u8>>; PARSERS.len()]> = LazyLock::new(|| PARSERS.map(|(name, _)| seeds(name)));
        for ((_, parser), seeds) in PARSERS.iter().zip(&*SEEDS) {
            for mut bytes in seeds.iter().cloned() {
                changes.iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = *byte);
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
