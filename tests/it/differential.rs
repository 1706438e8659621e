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
use crate::support::{Lab, gos, name_at};
use std::collections::BTreeMap;

/// Each code address, with the names and sizes that nm has for it.
fn by_nm(lab: &Lab, file: &str) -> BTreeMap<u64, Vec<(String, u64)>> {
    let listing = lab.run(&format!("nm -f sysv --defined-only '{file}'; nm -f sysv --defined-only -D '{file}'")).stdout;
    let mut symbols = BTreeMap::<_, Vec<_>>::new();
    for fields in listing.lines().map(|line| line.split('|').map(str::trim).collect::<Vec<_>>()) {
        if let [name, addr, "t" | "T" | "W" | "w" | "i", kind, size, _, _] = fields[..]
            && (kind == "FUNC" || kind.contains("10"))
        {
            let name = name.split('@').next().unwrap().to_owned();
            symbols
                .entry(u64::from_str_radix(addr, 16).unwrap())
                .or_default()
                .push((name, u64::from_str_radix(size, 16).unwrap_or(0)));
        }
    }
    symbols
}

#[test]
fn several_hundred_files_agree_with_nm_and_llvm_symbolizer() {
    let lab = lab!("llvm-symbolizer");
    let files = lab.sh("find /usr/lib/x86_64-linux-gnu /usr/lib/gcc /usr/lib32 /usr/bin -maxdepth 3 -type f -size +20k -size -3000k \
        \\( -name '*.so*' -o -perm -100 \\) 2> /dev/null | sort || true").stdout;
    let is_elf = |file: &&str| {
        std::fs::File::open(file).is_ok_and(|file| std::io::Read::bytes(file).take(4).flatten().eq(*b"\x7fELF"))
    };
    let files: Vec<_> = files.lines().filter(is_elf).collect();
    let (mut compared, mut functions) = (0, 0);
    for file in files.iter().step_by((files.len() / 500).max(1)) {
        let theirs = by_nm(&lab, file);
        if theirs.is_empty() {
            continue;
        }
        let ours = lab.map(&format!("--binary '{file}' --base 0 --demangle none"));
        let mut probes = Vec::new();
        for (&addr, aliases) in &theirs {
            let name = name_at(&ours, addr)
                .unwrap_or_else(|| panic!("{file}: nothing at {addr:#x}, where nm has {aliases:?}"));
            let size = aliases.iter().map(|(_, size)| *size).max().unwrap();
            let starts_here = ours.binary_search_by_key(&addr, |(start, ..)| *start).is_ok();
            assert!(starts_here || size == 0, "{file}: {name} runs over {aliases:?} at {addr:#x}");
            if starts_here && !aliases.iter().any(|(alias, _)| alias == name) {
                // An alias that only the separate debug file has.
                let id = format!(
                    "/usr/lib/debug/.build-id/$(readelf -n '{file}' | sed -n 's/.*Build ID: \\(..\\)/\\1\\//p').debug"
                );
                lab.sh(&format!("nm {id} | grep -F '{addr:08x} ' | grep -F ' {name}'"));
            }
            probes.extend(
                (size > 1 && theirs.range(addr + 1..addr + size).next().is_none())
                    .then_some((addr + size - 1, aliases)),
            );
        }
        // The last byte of each function, by another implementation.
        lab.write("probes", probes.iter().map(|(addr, _)| format!("{addr:#x}\n")).collect::<String>());
        let answers = lab
            .sh(&format!(
                "llvm-symbolizer --no-demangle --no-inlines --debug-file-directory=/none -e '{file}' < probes"
            ))
            .stdout;
        for ((addr, aliases), answer) in probes.iter().zip(answers.lines().step_by(3)) {
            let (name, first) = (name_at(&ours, *addr), name_at(&ours, *theirs.range(..=addr).next_back().unwrap().0));
            assert_eq!(name, first, "{file}: the function ends before {addr:#x}");
            let known = answer == "??"
                || name == Some(answer)
                || aliases.iter().any(|(alias, _)| answer.split('@').next() == Some(alias));
            let is_label =
                || lab.run(&format!("nm -f sysv '{file}' | grep -F '{answer}' | grep -F NOTYPE")).status == 0;
            assert!(known || is_label(), "{file}: {addr:#x} is in {name:?} for us and in {answer} for llvm-symbolizer");
        }
        (compared, functions) = (compared + 1, functions + theirs.len());
    }
    println!("{functions} functions in {compared} files");
    assert!(compared >= 200, "only {compared} files");
}

#[test]
fn stripped_go_agrees_with_go_tool_nm() {
    let lab = lab!("go");
    for go in gos() {
        lab.sh(&format!("{go} build -o full $F/split.go; strip full -o app"));
        let ours = lab.map("--binary app --base 0 --demangle none");
        let theirs = lab.sh(&format!("{go} tool nm -size full")).stdout;
        let mut compared = 0;
        for line in theirs.lines() {
            let [addr, size, "T" | "t", name @ ..] = &line.split_whitespace().collect::<Vec<_>>()[..] else { continue };
            let (name, addr) = (name.join(" "), u64::from_str_radix(addr, 16).unwrap());
            if *size == "0" {
                continue;
            }
            let plain = |name: &str| name.trim_end_matches(".abi0").split('[').next().unwrap().replace('·', ".");
            assert_eq!(name_at(&ours, addr).map(plain), Some(plain(&name)), "{go}: at {addr:#x}");
            assert!(ours.binary_search_by_key(&addr, |(start, ..)| *start).is_ok());
            compared += 1;
        }
        assert!(compared > 1000);
    }
}
