//! Our maps of this machine's own ELF files, against nm, llvm-symbolizer and go tool nm.
//!
//! The classes of difference, each of which is checked for what it is:
//! - nm lists every alias, and we one for each address.
//! - nm gives a version (`@@GLIBC_2.2.5`), and we do not.
//! - A symbol that lies inside a longer one, with no size of its own, is a label and not a function.
//! - llvm-symbolizer prefers a label with no type, in the code or even in `.debug_info`, to the function around it.
//! - We also have PLT stubs, functions from debug files, and `file+0x…` for unnamed ones.
//! - Go's symbol table has `.abi0` on assembly functions and markers that are no functions; its
//!   pclntab has neither, and spells type arguments and `·` its own way.

use crate::lab;
use crate::support::{Lab, MapLine, gos, name_at, parse_hex, starts_at};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;

#[derive(Debug)]
struct Alias {
    name: String,
    size: u64,
}

/// Each code address, with the symbols that nm has for it.
type NmSymbols = BTreeMap<u64, Vec<Alias>>;

fn by_nm(lab: &Lab, file: &str) -> NmSymbols {
    let listing = lab.run(&format!(
        "nm -f sysv --defined-only '{file}'; nm -f sysv --defined-only -D '{file}'"
    ));
    let mut symbols = NmSymbols::new();
    for line in listing.stdout.lines() {
        let fields: Vec<_> = line.split('|').map(str::trim).collect();
        let [name, addr, "t" | "T" | "W" | "w" | "i", kind, size, _, _] = fields[..] else {
            continue;
        };
        // nm shows the type of an ifunc by its number, which is 10.
        if kind == "FUNC" || kind.contains("10") {
            symbols.entry(parse_hex(addr)).or_default().push(Alias {
                name: without_version(name).to_owned(),
                size: u64::from_str_radix(size, 16).unwrap_or(0),
            });
        }
    }
    symbols
}

fn without_version(name: &str) -> &str {
    name.split('@').next().unwrap()
}

fn largest_size(aliases: &[Alias]) -> u64 {
    aliases.iter().map(|alias| alias.size).max().unwrap()
}

fn has_alias(aliases: &[Alias], name: &str) -> bool {
    aliases.iter().any(|alias| alias.name == name)
}

fn is_elf(path: &str) -> bool {
    let mut magic = [0; 4];
    let read = File::open(path).and_then(|mut file| file.read_exact(&mut magic));
    read.is_ok() && magic == *b"\x7fELF"
}

/// Each of nm's functions starts one of ours, under one of its aliases.
fn assert_same_starts(lab: &Lab, file: &str, ours: &[MapLine], theirs: &NmSymbols) {
    for (&addr, aliases) in theirs {
        let Some(name) = name_at(ours, addr) else {
            panic!("{file}: nothing at {addr:#x}, where nm has {aliases:?}")
        };
        let starts_here = starts_at(ours, addr);
        assert!(
            starts_here || largest_size(aliases) == 0,
            "{file}: {name} runs over {aliases:?} at {addr:#x}"
        );
        if starts_here && !has_alias(aliases, name) {
            // Then it must be an alias that only the separate debug file has.
            let debug_file = format!(
                "/usr/lib/debug/.build-id/$(readelf -n '{file}' | sed -n 's/.*Build ID: \\(..\\)/\\1\\//p').debug"
            );
            lab.sh(&format!(
                "nm {debug_file} | grep -F '{addr:08x} ' | grep -F ' {name}'"
            ));
        }
    }
}

/// The last byte of a function that has no other symbol inside it.
struct Probe<'a> {
    start: u64,
    last_byte: u64,
    aliases: &'a [Alias],
}

fn probes(symbols: &NmSymbols) -> Vec<Probe<'_>> {
    let mut probes = Vec::new();
    for (&start, aliases) in symbols {
        let size = largest_size(aliases);
        if size > 1 && symbols.range(start + 1..start + size).next().is_none() {
            probes.push(Probe {
                start,
                last_byte: start + size - 1,
                aliases,
            });
        }
    }
    probes
}

fn is_label(lab: &Lab, file: &str, name: &str) -> bool {
    lab.succeeds(&format!(
        "nm -f sysv '{file}' | grep -F '{name}' | grep -F NOTYPE"
    ))
}

/// The last byte of each function is still in that function, for us and for llvm-symbolizer.
fn assert_same_ends(lab: &Lab, file: &str, ours: &[MapLine], theirs: &NmSymbols) {
    let probes = probes(theirs);
    let addresses = probes
        .iter()
        .map(|probe| format!("{:#x}\n", probe.last_byte));
    lab.write("probes", addresses.collect::<String>());
    let answers = lab.sh(&format!(
        "llvm-symbolizer --no-demangle --no-inlines --debug-file-directory=/none -e '{file}' < probes"
    ));
    // Each answer has three lines: the function, the source line, and a blank one.
    for (probe, answer) in probes.iter().zip(answers.stdout.lines().step_by(3)) {
        let addr = probe.last_byte;
        let name = name_at(ours, addr);
        assert_eq!(
            name,
            name_at(ours, probe.start),
            "{file}: the function ends before {addr:#x}"
        );
        let agrees = answer == "??"
            || name == Some(answer)
            || has_alias(probe.aliases, without_version(answer));
        assert!(
            agrees || is_label(lab, file, answer),
            "{file}: {addr:#x} is in {name:?} for us and in {answer} for llvm-symbolizer"
        );
    }
}

#[test]
fn several_hundred_files_agree_with_nm_and_llvm_symbolizer() {
    let lab = lab!("llvm-symbolizer");
    let files = lab.sh("find /usr/lib/x86_64-linux-gnu /usr/lib/gcc /usr/lib32 /usr/bin -maxdepth 3 -type f -size +20k -size -3000k \
        \\( -name '*.so*' -o -perm -100 \\) 2> /dev/null | sort || true").stdout;
    let files: Vec<_> = files.lines().filter(|file| is_elf(file)).collect();
    let mut compared = 0;
    let mut functions = 0;
    for file in files.iter().step_by((files.len() / 300).max(1)) {
        let theirs = by_nm(&lab, file);
        if theirs.is_empty() {
            continue;
        }
        let ours = lab.map(&format!("--binary '{file}' --base 0 --demangle none"));
        assert_same_starts(&lab, file, &ours, &theirs);
        assert_same_ends(&lab, file, &ours, &theirs);
        compared += 1;
        functions += theirs.len();
    }
    println!("{functions} functions in {compared} files");
    assert!(compared >= 200, "only {compared} files");
}

/// A Go function's name, without the parts that its symbol table and its pclntab spell differently.
fn plain(name: &str) -> String {
    let name = name.trim_end_matches(".abi0");
    let without_type_arguments = name.split('[').next().unwrap();
    without_type_arguments.replace('·', ".")
}

#[test]
fn stripped_go_agrees_with_go_tool_nm() {
    let lab = lab!("go");
    for go in gos() {
        lab.sh(&format!(
            "{go} build -o full $F/split.go; strip full -o app"
        ));
        let ours = lab.map("--binary app --base 0 --demangle none");
        let theirs = lab.sh(&format!("{go} tool nm -size full")).stdout;
        let mut compared = 0;
        for line in theirs.lines() {
            let [addr, size, "T" | "t", name @ ..] =
                &line.split_whitespace().collect::<Vec<_>>()[..]
            else {
                continue;
            };
            let name = name.join(" ");
            let addr = parse_hex(addr);
            if *size == "0" {
                continue;
            }

            assert_eq!(
                name_at(&ours, addr).map(plain),
                Some(plain(&name)),
                "{go}: at {addr:#x}"
            );
            assert!(starts_at(&ours, addr));
            compared += 1;
        }
        assert!(compared > 1000);
    }
}
